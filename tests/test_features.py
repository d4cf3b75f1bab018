"""Features against esig, quadrature and their invariances."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.polynomial.legendre import legvander
from scipy import integrate, special
from scipy.signal import lfilter
from torch.testing import assert_close

import ccnn
from ccnn.features.blocks import make_pair_block
from ccnn.features.encoder import Encoder
from ccnn.features.fourier import LawFeatures
from ccnn.features.path_statistics import PATH_STATISTIC_IDS

DATA = Path(__file__).parent / "data"
ENGINES = ["pysiglib", "torch", "esig"]


@pytest.fixture
def engine(request):
    """The name of a signature engine; the test is skipped if it is not installed."""
    pytest.importorskip(request.param)
    return request.param


def sample_random_walk(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return (
        torch.randn(shape, generator=generator, dtype=torch.float64).cumsum(-2) / shape[-2] ** 0.5
    )


@pytest.mark.parametrize("engine", ENGINES, indirect=True)
def test_signature_matches_the_oracle(engine, oracles):
    case = oracles["signature_level3"]
    values = ccnn.signature(np.array(case["inputs"]["path"]), 3, engine)
    np.testing.assert_allclose(values, case["expected"], rtol=1e-10)
    assert ccnn.features.signature_words("tw", 3) == case["inputs"]["words"]


def test_signature_words_match_esig():
    esig = pytest.importorskip("esig")
    assert ccnn.features.signature_words(3, 3) == esig.sigkeys(3, 3).split()[1:]


@pytest.mark.parametrize("peer", ["pysiglib", "esig"])
@given(st.integers(1, 210), st.integers(1, 4), st.integers(1, 4))
def test_signature_is_equal_across_engines(peer, point_count, channel_count, depth):
    pytest.importorskip(peer)
    path = sample_random_walk(2, point_count, channel_count, seed=point_count)
    assert_close(ccnn.signature(path, depth, "torch"), ccnn.signature(path, depth, peer))


@pytest.mark.parametrize("point_count", [50, 99, 104, 108, 197])
def test_signature_with_esig_handles_lengths_that_esig_rejects(point_count):
    pytest.importorskip("esig")
    path = sample_random_walk(point_count, 2)
    assert_close(ccnn.signature(path, 2, "esig"), ccnn.signature(path, 2, "torch"))


@pytest.mark.parametrize("engine", ["pysiglib", "torch"], indirect=True)
def test_signature_gradients_match_finite_differences(engine):
    path = sample_random_walk(2, 5, 2).requires_grad_()
    assert torch.autograd.gradcheck(lambda p: ccnn.signature(p, 3, engine), [path])
    assert torch.autograd.gradgradcheck(lambda p: ccnn.signature(p, 3, engine), [path])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("engine", ENGINES, indirect=True)
def test_signature_is_unchanged_by_torch_modes(engine):
    path = sample_random_walk(3, 40, 2).float()
    expected = ccnn.signature(path, 3, engine)
    for mode in (torch.no_grad(), torch.inference_mode()):
        with mode:
            assert_close(ccnn.signature(path.clone().requires_grad_(), 3, engine), expected)
    with torch.autocast("cpu"):
        assert_close(ccnn.signature(path, 3, engine), expected)
    assert ccnn.signature(path[:0], 3, engine).shape == (0, 14)
    assert ccnn.signature(path.half(), 3, engine).dtype == torch.float32


def test_signature_with_esig_raises_on_a_path_with_gradients():
    pytest.importorskip("esig")
    with pytest.raises(ValueError, match="no gradients"):
        ccnn.signature(sample_random_walk(4, 2).requires_grad_(), 2, "esig")


def test_ito_lift_subtracts_half_the_time_for_each_noise():
    path = torch.cat([torch.linspace(0, 3, 9)[:, None], sample_random_walk(9, 2)], 1)
    levels = ccnn.signature(path, 2)
    difference = (levels - ccnn.features.ito_lift(levels))[3:].view(3, 3)
    assert_close(difference, torch.tensor([0, 1.5, 1.5]).double().diag())


def test_legendre_matches_quadrature_on_an_uneven_grid():
    times, path = np.array([1, 1.1, 1.7, 2.2, 4]), sample_random_walk(5, 1)

    def integrate_term(k):
        segments = zip(times, times[1:], path.diff(dim=0)[:, 0].numpy() / np.diff(times))
        polynomial = special.legendre(k) * ((2 * k + 1) / 3) ** 0.5
        return sum(
            v * integrate.quad(lambda s: polynomial((2 * s - 5) / 3), a, b)[0]
            for a, b, v in segments
        )

    np.testing.assert_allclose(
        ccnn.features.legendre(path, times, 7)[:, 0], [integrate_term(k) for k in range(7)]
    )


@given(
    noise_count=st.integers(1, 3),
    depth=st.integers(1, 3),
    term_count=st.integers(0, 4),
    pair_count=st.integers(0, 3),
    any_time=st.booleans(),
    volatility=st.booleans(),
)
def test_encoder_ids_label_the_matching_columns(
    noise_count, depth, term_count, pair_count, any_time, volatility
):
    path, times = sample_random_walk(2, 9, noise_count), np.linspace(0, 1, 9)
    laws = ccnn.Gaussian(np.array([[-1.0], [1.0]]), std=2.0)
    scenarios = ccnn.Scenarios(laws, path - path[:, :1], times)
    initial = LawFeatures.from_laws(laws, torch.ones(1, 1))
    settings = depth, term_count, pair_count, any_time, volatility
    encoder = pickle.loads(pickle.dumps(Encoder(initial, noise_count, 0, 1, *settings)))
    features, ids = encoder(scenarios, times[-1:])[0], encoder.get_feature_names()

    def select_columns(feature_id):
        return features[:, torch.tensor([name == feature_id for name in ids])]

    assert_close(select_columns("initial_mean"), laws.mean / 2)
    assert_close(select_columns("path_end_point"), path[:, -1] - path[:, 0])
    assert select_columns("path_amplitude").shape == (2, term_count * noise_count)
    if volatility:
        assert_close(select_columns("path_volatility").exp(), path.diff(dim=1).norm(dim=1) + 0.1)


@pytest.mark.parametrize(
    "name", ["format-1/any-time", "format-1/planar", "format-2/lawnet", "format-3/tied"]
)
def test_load_converts_stored_labels_to_feature_ids(name):
    net = ccnn.load(DATA / f"{name}.safetensors")
    assert net.limits.names == net.encoder.get_feature_names()
    assert net.path_limits is None or net.path_limits.names == PATH_STATISTIC_IDS


def test_load_converts_the_labels_of_dependent_features():
    dependence = ccnn.load(DATA / "format-3" / "tied.safetensors").dependence
    assert dependence.dependent_features == ["mean", "std"]
    assert dependence.limits.names == ["mean_given_other_features", "std_given_other_features"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ccnn.signature([[0, 0], [1, np.nan]], 2), r"index \(1, 1\)"),
        (lambda: ccnn.signature(torch.tensor([[0, 0], [1, np.inf], [2, 2]]), 1), r"index \(1, 1\)"),
        (lambda: ccnn.signature(torch.tensor([[0], [1e30]]), 2), "overflows"),
        (lambda: ccnn.signature(sample_random_walk(4, 2), 0), "depth"),
        (lambda: ccnn.signature(sample_random_walk(4, 2), 2, "other"), "torch"),
        (lambda: ccnn.signature(torch.zeros(0, 2), 2), "points, channels"),
        (lambda: ccnn.features.ito_lift(torch.zeros(14)), "depth=2"),
        (lambda: ccnn.features.legendre(sample_random_walk(4, 1), [0, 1], 3), "expected"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_feature_functions_raise_on_invalid_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 6), st.integers(1, 3), st.floats(0.1, 32), st.floats(0.1, 1))
def test_decaying_pairs_match_a_riemann_sum(step_count, noise_count, decay, end_time):
    generator = np.random.default_rng(step_count)
    grid = np.r_[0, generator.uniform(0.2, 1, step_count).cumsum()]
    grid *= end_time / grid[-1]
    path = generator.normal(size=(step_count + 1, noise_count))
    fine = np.linspace(0, end_time, 40_001)
    steps = np.diff([np.interp(fine, grid, values) for values in path.T]).T
    polynomials = legvander((fine[1:] + fine[:-1]) / end_time - 1, 2) * np.sqrt([1, 3, 5])
    expected = []
    for factor in np.exp(-fine[1] * np.array([0, decay])):
        memory = lfilter([1], [1, -factor], steps, axis=0) - steps / 2
        expected.append(np.einsum("sk,si,sj->kij", polynomials, memory, steps))
    block, path = make_pair_block(noise_count, 2, False, decay), torch.tensor(path)[None]
    actual = block.compute(path, path.diff(dim=1), grid)[0]
    np.testing.assert_allclose(actual, np.ravel(expected), atol=2e-3)
