"""The kinds and keys in saved files are part of the format: no rename may change them."""

import json
from pathlib import Path

import safetensors
import torch
from game_files import make_game_objects

import ccnn
from ccnn.cylindrical.context import FunctionalContext
from ccnn.features.parameters import ParameterSpace
from ccnn.laws.grid import GradedGridLaw
from ccnn.loading import _COMPONENT_TYPES, _LOADABLE_TYPES
from ccnn.mdn.error_bound import ErrorBound
from ccnn.mdn.factor_head import FactorHead
from ccnn.mdn.support import Support
from ccnn.mdn.survival import SurvivalHead

DATA = Path(__file__).parent / "data"
STORED_KEYS = {
    "Affine": "centre matrix offset",
    "BoundedMixture": "means weights cov lower upper smoothing survival factors",
    "ConditionalNet": "law functional",
    "CylindricalNet": "features dim fence scaler trunk output shape history report ties "
    "shape_features shape_ellipsoid min_particles context",
    "Empirical": "points weights survival factors",
    "Encoder": "initial noises start horizon depth legendre pairs any_time volatility units "
    "midpoints parameter_space noise_gains step filters pair_decay",
    "ErrorBound": "model scores",
    "FactorHead": "minimums trunk output",
    "Fence": "low high names",
    "FunctionalContext": "parameter_space factors survival",
    "Gaussian": "means weights cov survival factors",
    "GaussianMixture": "means weights cov survival factors",
    "GradedGridLaw": "points weights survival factors",
    "GridLaw": "points weights survival factors",
    "Head": "components dim full",
    "LawFeatures": "frequencies centre scale",
    "LawNet": "encoder fence scaler linear trunk head history report shocks ties required_grid "
    "support survival_head factor_head error_bound sample_network is_chainable",
    "ParameterSpace": "defaults ranges",
    "Perceptron": "weights biases skip",
    "PlanarGridLaw": "points weights survival factors",
    "Scenarios": "initial parameters path times",
    "Support": "lower upper smoothing",
    "SurvivalHead": "step filters centre gain unit trunk",
    "Ties": "scaling misfit fence locked",
    "Uniform": "low high survival factors",
    # The kinds in a saved equilibrium.
    "Equilibrium": "game method cost residual converged times solution stable exploitability",
    "FlowSolution": "flow is_grid functions action_matrices radii",
    "Frame": "centre radius scale",
    "LastLayer": "net time standardise weights",
    "LawTrajectory": "times points weights",
    "MasterSolution": "times frames functions action_matrices min_std coverage_radius is_grid flow",
    "NetworkFunction": "net weights",
    "PiecewiseLinear": "nodes values",
    "RiccatiSolution": "game",
    "Standardiser": "mean scale",
    "TableFunction": "nodes coefficients knot_count",
}


def read_stored_keys(path):
    """Return the keys of each kind in a file, parsed without ccnn's reader."""
    keys = {}

    def record_node(node):
        if "kind" in node:
            keys[node["kind"]] = keys.get(node["kind"], set()) | set(node["state"])
        return node

    with safetensors.safe_open(path, "pt") as file:
        json.loads(file.metadata()["object"], object_hook=record_node)
    return keys


def test_schemas_declare_the_pinned_kinds_and_keys():
    actual = {
        cls._schema.kind: set(cls._schema.keys.values())
        for cls in (*_LOADABLE_TYPES, *_COMPONENT_TYPES)
    }
    assert actual == {kind: set(keys.split()) for kind, keys in STORED_KEYS.items()}


def make_objects_with_optional_keys():
    space = ParameterSpace({"rate": 1.0})
    net = ccnn.load(DATA / "format-1" / "conditional.safetensors")
    net.law.encoder.parameter_space = space
    net.law.encoder.noise_gains = [[1.0]]
    net.law.encoder.pair_decay = 6.0
    net.functional.context = FunctionalContext(space)
    net.law.encoder.step, net.law.encoder.filters = 0.1, 4
    net.law.support = Support([0.0], [None], [0.1])
    net.law.survival_head = SurvivalHead(0.1, 4, torch.zeros(1), torch.ones(1), 1.0, net.law.mlp)
    net.law.factor_head = FactorHead({"rate": None}, net.law.mlp, net.law.linear)
    net.law.error_bound = ErrorBound(net.law.linear, torch.zeros(1))
    net.law.sample_network = ccnn.load(DATA / "format-3" / "tied.safetensors")
    net.law.is_chainable = True
    lattice = ccnn.PlanarGridLaw([[[0, 0], [0, 1]], [[1, 0], [1, 1]]], torch.ones(2, 2))
    return [net, net.law.support.push_forward(ccnn.Gaussian(0, std=1)), lattice]


def test_save_writes_the_pinned_kinds_and_keys(tmp_path):
    net = ccnn.load(DATA / "format-3" / "tied.safetensors")
    net.required_grid = [0.0, net.horizon]  # the key is omitted while this is None
    scenarios = ccnn.Scenarios(ccnn.Gaussian(0, std=1), [0, 1], [0, 1], {"rate": 2})
    actual = {}
    loaded = map(ccnn.load, sorted(DATA.glob("format-1/*.safetensors")))
    graded = GradedGridLaw([0.0, 1.0])
    for value in [
        *loaded,
        net,
        scenarios,
        graded,
        *make_objects_with_optional_keys(),
        *make_game_objects(),
    ]:
        if isinstance(value, ccnn.Law):  # these keys are omitted too
            ones = value.survival_probability
            value = value._with_population(ones / 2, {"rate": ones})
        value.save(tmp_path / "file")
        for kind, keys in read_stored_keys(tmp_path / "file").items():
            actual[kind] = actual.get(kind, set()) | keys
    assert actual == {kind: set(keys.split()) for kind, keys in STORED_KEYS.items()}


def test_subclass_is_saved_as_its_ccnn_base_class(tmp_path):
    class Subclass(ccnn.Gaussian):
        pass

    Subclass(1.0, std=2.0).save(tmp_path / "law")
    assert type(ccnn.load(tmp_path / "law")) is ccnn.Gaussian
