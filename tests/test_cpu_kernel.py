"""The CPU's fused steps against the torch code, and their elementary functions against float64."""

import ctypes
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

import ccnn
from ccnn.simulators import simulator
from ccnn.simulators.cpu.compiler import ARRAY_NAMES, CompiledFunction
from ccnn.simulators.fusion import backend
from ccnn.simulators.fusion.tracer import BINARY_FUNCTIONS, UNARY_FUNCTIONS, Tracer

SCHEMES = ["splitting", "euler", "tamed_euler", "heun"]
SPECIAL_VALUES = [0, -0.0, 1, -1, 2, -3, 0.5, 1e-40, 89, -100, np.inf, -np.inf, np.nan]
EPS = np.finfo(np.float32).eps


def evaluate_compiled(function, *columns):
    """Apply a torch function of NumPy columns, through the tracer and the compiler."""
    like, dtype = torch.from_numpy(columns[0]), columns[0].dtype
    tracer, constants, count = Tracer(7, like.dtype), {}, len(like)
    names = [f"x[{n}]" for n in range(len(columns))]
    x = tracer.declare_input(like.new_ones(7, len(columns)), names, is_per_particle=True)
    with tracer.trace_operations():
        result = function(*x.split(1, -1))
    nodes = tracer.get_output_nodes(result)
    compiled = CompiledFunction(tracer.graph, nodes, [], constants, dtype.name, dtype.name)
    arrays = {name: np.zeros((2, count + -count % 16), dtype) for name in ARRAY_NAMES}
    arrays["x"][: len(columns), :count] = columns
    arrays["constants"] = np.array([*constants], dtype)
    addresses = np.array([array.ctypes.data for array in arrays.values()])
    compiled.callback.ctypes(addresses.ctypes.data_as(ctypes.POINTER(ctypes.c_int64)), count)
    return torch.from_numpy(arrays["out"][0, :count])


def sample_arguments(count, max_exponent, seed=0):
    generator = np.random.default_rng(seed)
    sizes = 10 ** generator.uniform(-6, max_exponent, count) * generator.choice([-1, 1], count)
    return np.float32([*sizes, *generator.uniform(-5, 5, count)])


def assert_matches_float64(function, *columns, rtol=4 * EPS, atol=1e-37):
    expected = function(*(torch.from_numpy(column).double() for column in columns)).float()
    actual = evaluate_compiled(function, *columns)
    assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


OTHER_FUNCTIONS = ["sigmoid", "exp2", "log2", "log10", "asin", "acos", "asinh", "atanh", "sign"]


@pytest.mark.parametrize("name", UNARY_FUNCTIONS + OTHER_FUNCTIONS)
def test_elementary_functions_match_float64(name):
    is_periodic = name in ("sin", "cos", "tan")
    x = np.append(sample_arguments(5000, 4 if is_periodic else 30), np.float32(SPECIAL_VALUES))
    rtol = {"exp2": 64 * EPS, "tan": 100 * EPS}.get(name, 4 * EPS)
    assert_matches_float64(getattr(torch, name), x, rtol=rtol, atol=1e-10 if is_periodic else 1e-37)


@pytest.mark.parametrize("name", UNARY_FUNCTIONS + OTHER_FUNCTIONS + BINARY_FUNCTIONS)
def test_elementary_functions_in_float64_match_torch(name):
    is_periodic, is_binary = name in ("sin", "cos", "tan"), name in BINARY_FUNCTIONS
    generator = np.random.default_rng(0)
    extremes = [] if is_periodic or is_binary else [5e-324, 1e-310, 709.7, 710.1, -745, 1e150]
    samples = sample_arguments(5000, 1 if is_binary else 4) * generator.uniform(1, 2, 10_000)
    x = np.concatenate([samples, SPECIAL_VALUES, extremes])
    columns = [x, generator.permutation(x)][: 1 + is_binary]
    function, eps = getattr(torch, name), np.finfo(float).eps
    rtol = {"exp2": 1000, "tan": 100, "pow": 300, "erf": 12}.get(name, 6) * eps
    expected = function(*map(torch.from_numpy, columns))
    actual = evaluate_compiled(function, *columns)
    assert_close(actual, expected, rtol=rtol, atol=1e-307, equal_nan=True)


@pytest.mark.parametrize(
    "function", [functional.softplus, partial(functional.softplus, beta=3), functional.gelu]
)
def test_activations_match_float64(function):
    assert_matches_float64(function, sample_arguments(5000, 10), atol=1e-6)


@pytest.mark.parametrize("name", ["pow", "hypot", "atan2", "logaddexp", "maximum", "minimum"])
def test_binary_functions_match_float64(name):
    special = np.float32(np.meshgrid(SPECIAL_VALUES, SPECIAL_VALUES)).reshape(2, -1)
    x, y = (np.append(sample_arguments(3000, 1, n), special[n]) for n in range(2))
    if name == "hypot":  # C defines hypot(inf, NaN) as inf
        x, y = (column[~np.isnan(x + 0 * y.clip(-1, 1))] for column in (x, y))
    rtol, atol = {"pow": (100 * EPS, 1e-37), "logaddexp": (4 * EPS, EPS)}.get(
        name, (4 * EPS, 1e-37)
    )
    assert_matches_float64(getattr(torch, name), x, y, rtol=rtol, atol=atol)


def simulate_fused(*args, fuses=True, **kwargs):
    """Simulate with fusion enabled at any size, and check whether a kernel ran."""
    fused, select_kernel = [], backend.FusedBackend.select_kernel

    def record_selection(*args):
        fused.append((kernel := select_kernel(*args)) is not None)
        return kernel

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend.FusedBackend, "select_kernel", record_selection)
        patch.setattr(simulator, "MIN_FUSED_UPDATE_COUNT", 0)
        law = ccnn.simulate(*args, seed=0, **kwargs)
    assert set(fused) == {fuses}
    return law


def assert_fused_matches_torch(*args, fuses=True, tolerance=2e-5, **kwargs):
    actual = simulate_fused(*args, fuses=fuses, **kwargs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(simulator, "MIN_FUSED_UPDATE_COUNT", np.inf)
        expected = ccnn.simulate(*args, seed=0, **kwargs)
    assert_close(actual.points, expected.points, atol=tolerance, rtol=tolerance)


def sample_scenarios(sde, steps=20, count=3, std=0.5, dtype=torch.float32):
    start = ccnn.Gaussian(torch.full((sde.dim,), 0.3), std=std)
    return ccnn.Problem(sde, start, 0.5, steps).sample(count, seed=0, dtype=dtype)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_fused_schemes_match_torch_on_a_custom_equation(scheme):
    def drift(t, x, mu, rate):
        pull = torch.where(x > 0, -x, -2 * x).clamp(-3, 3) + (mu.variance * t).tanh()
        return rate * pull + mu.expect(torch.sin).flip(-1) - x.abs() ** 1.5 * x.sign()

    sigma = ccnn.Diagonal(lambda t, x, mu: 0.3 + 0.1 * (x - mu.mean).sigmoid())
    sde = ccnn.MeanFieldSDE(
        drift, sigma, lambda t, x, mu: 0.2 * x.cos()[..., None], dim=2, parameters={"rate": 1}
    )
    scenarios = sample_scenarios(sde).replace(parameters={"rate": [0.2, 0.9, 1.5]})
    assert_fused_matches_torch(sde, scenarios, 70, scheme, at=[0.5, 0.222], tolerance=2e-4)


@settings(max_examples=6)
@given(st.integers(1, 6000), st.integers(1, 8))
def test_any_particle_and_scenario_count_matches_torch(particle_count, scenario_count):
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: (mu.mean - x).tanh() + x.sum(0) / len(x), 0.4, 0.3)
    scenarios = sample_scenarios(sde, 4, scenario_count)
    assert_fused_matches_torch(sde, scenarios, particle_count, "euler")


def make_population_sde():
    def drift(t, x, mu, level, rate):
        return rate * (mu.mean - x) + level - 2 * (1 - mu.survival_probability[:, None])

    factor = ccnn.CommonFactor(0.5, lambda t, y, mu: -y, lambda t, y, mu: 0.3 * y)
    return ccnn.MeanFieldSDE(
        drift,
        0.5,
        lambda t, x, mu, level: 0.3 * level + 0.1 * x.sin(),
        parameters={"rate": 1},
        lower=ccnn.Absorbing(-1),
        killing_rate=lambda t, x, mu: x.square(),
        factors={"level": factor},
    )


def test_boundary_killing_and_factors_match_torch():
    sde = make_population_sde()
    scenarios = sample_scenarios(sde, count=10, std=0.3).replace(
        parameters={"rate": np.arange(10) / 5}
    )
    assert_fused_matches_torch(sde, scenarios, 100, tolerance=2e-4)


def drift_by_nested_pairs(t, x, mu):
    force = ccnn.pairwise(lambda x, y: (y - x - t).sin(), x, mu)
    spread = ccnn.attraction(lambda r2: (1 + r2) ** -0.3, x, mu, over=[0])
    return spread + ccnn.pairwise(lambda x, y: (x * y).tanh(), force + mu.mean, mu) - force.flip(-1)


@pytest.mark.parametrize(("scheme", "count"), [("splitting", 70), ("euler", 1), ("heun", 33)])
def test_pairs_match_torch(scheme, count):
    sde = ccnn.MeanFieldSDE(drift_by_nested_pairs, 0.3, 0.2, dim=2)
    assert_fused_matches_torch(sde, sample_scenarios(sde), count, scheme, tolerance=1e-4)


def assert_solver_matches_torch(sde, scenarios, tolerance=2e-3, **kwargs):
    actual = ccnn.solve(sde, scenarios, tolerance=tolerance, **kwargs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend.FusedBackend, "select_kernel", lambda *args: None)
        expected = ccnn.solve(sde, scenarios, tolerance=tolerance, **kwargs)
    for name in ("mean", "std", "survival_probability"):
        assert_close(getattr(actual, name), getattr(expected, name), atol=2e-5, rtol=0)


SOLVED_EQUATIONS = {
    "population": make_population_sde(),
    "multiplicative": ccnn.models.multiplicative().sde,
    "pairs": ccnn.MeanFieldSDE(drift_by_nested_pairs, 0.3, 0.2),
    "expectation": ccnn.MeanFieldSDE(lambda t, x, mu: mu.expect(torch.sin) - x**3, 0.3, 0.2),
    "deferred diffusion": ccnn.MeanFieldSDE(lambda t, x, mu: mu.mean - x**3, 0.004, 0.2),
    "stiff": ccnn.MeanFieldSDE(lambda t, x, mu: 40 * (mu.mean - x) - x**3, 0.3, 0.2),
}


@pytest.mark.parametrize("name", SOLVED_EQUATIONS)
def test_fused_solver_matches_torch(name, caplog):
    caplog.set_level("INFO", "ccnn")
    sde = SOLVED_EQUATIONS[name]
    assert_solver_matches_torch(sde, sample_scenarios(sde, std=0.3))
    assert not caplog.text  # so no kernel was rejected


@settings(max_examples=8)
@given(st.integers(1, 900), st.floats(0, 0.5), st.sampled_from([torch.float32, torch.float64]))
def test_grid_kernel_matches_torch_on_any_grid_and_output_time(step_count, t, dtype):
    sde = ccnn.MeanFieldSDE(
        lambda t, x, mu: t - x**3,
        lambda t, x, mu, volatility: volatility,
        0.2,
        parameters={"volatility": 0.3},
    )
    scenarios = sample_scenarios(sde, step_count, dtype=dtype)
    scenarios = scenarios.replace(parameters={"volatility": [0.1, 0.6, 0.3]})
    assert_solver_matches_torch(sde, scenarios, at=[t, 0.5])


def test_law_under_an_expectation_does_not_depend_on_the_other_output_times():
    sde = SOLVED_EQUATIONS["expectation"]
    scenarios = sample_scenarios(sde)
    flow = ccnn.solve(sde, scenarios, [0.026, 0.3, 0.5])
    assert_close(flow[-1].mean, ccnn.solve(sde, scenarios).mean, atol=2e-7, rtol=0)


def test_expectation_that_is_taken_on_grids_only_runs_in_torch(caplog):
    def drift(t, x, mu):
        return (mu.mean if mu.is_discrete else mu.expect(lambda y: (200 * y).tanh())) - x

    caplog.set_level("INFO", "ccnn")
    sde = ccnn.MeanFieldSDE(drift, 0.6, 0.21)
    assert_solver_matches_torch(sde, sample_scenarios(sde, std=0.3))
    assert "sum over the nodes" in caplog.text


def test_expectation_that_the_nodes_stop_resolving_leaves_the_kernel():
    def drift(t, x, mu):
        return 3 * mu.expect(lambda y: ((y - 0.3) * (1 + 4000 * t**3)).tanh()) - x

    sde = ccnn.MeanFieldSDE(drift, 0.6, 0.2)
    assert_solver_matches_torch(sde, sample_scenarios(sde, 100, std=0.3), 2e-4)


def test_quiet_particles_and_matrices_match_torch_in_float64():
    def drift(t, x, mu):
        return (mu.covariance @ x[..., None])[..., [1, 0], 0] - x**3

    sde = ccnn.MeanFieldSDE(drift, [[0.3, 0, 0.1], [0.1, 0.2, 0]], dim=2)
    scenarios = sample_scenarios(sde, std=2, dtype=torch.float64)  # stiff: steps are halved
    assert_fused_matches_torch(sde, scenarios, 30, quiet=True, tolerance=1e-9)


@pytest.mark.parametrize(
    "drift",
    [
        lambda t, x, mu: mu.cdf(x),
        lambda t, x, mu: -x if t < 0.45 else x,
    ],
)
def test_unsupported_drift_runs_in_torch(drift):
    sde = ccnn.MeanFieldSDE(drift, 0.3, 0.2)
    assert_fused_matches_torch(sde, sample_scenarios(sde), 12, "euler", fuses=False, tolerance=0)


def read_time_or_zero(t, x, mu):
    try:
        return x * float(t)
    except Exception:
        return 0 * x


def assign_columns(t, x, mu):
    y = torch.ones_like(x)
    y[..., 0] = t
    return y.mul_(x).clamp_(-1, 1)


@pytest.mark.parametrize(
    ("term", "fuses"),
    [
        (assign_columns, True),
        (lambda t, x, mu: x.relu().any(-1, keepdim=True) * x.clamp(1, -1), True),
        (lambda t, x, mu: torch.rsub(x, 1, alpha=2) * torch.stack([t.cos(), t.sin()]), True),
        (lambda t, x, mu: (mu.weights[..., None] * x).sum(0) + x.roll(1, -1), True),
        (read_time_or_zero, False),
        (lambda t, x, mu: torch.tensor([t.sin()]), False),
        (lambda t, x, mu: x.new_tensor([t > 0.45]), False),
        (lambda t, x, mu: torch.Tensor([t > 0.45]), False),
        (lambda t, x, mu: torch.full_like(x, t), False),
        (lambda t, x, mu: (x > 0).to(x).sum(0) / 12, False),
        (lambda t, x, mu: x / len(x) ** 0.2, False),
        (lambda t, x, mu: (mu.points[:, None] - x).sin().mean(0), False),
        (lambda t, x, mu: x[:, None].expand(-1, *x.shape).mean(1), False),
        (lambda t, x, mu: x.roll(1, 0), False),
        (lambda t, x, mu: x[:1], False),
    ],
)
def test_term_that_starts_after_the_self_test_is_traced_or_rejected(term, fuses):
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: (t > 0.4) * term(t, x, mu) - x, 0.3, 0.2, dim=2)
    assert_fused_matches_torch(sde, sample_scenarios(sde), 12, "euler", fuses=fuses)


def test_elementary_function_in_float64_matches_torch():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: -x.sin(), 0.3)
    scenarios = sample_scenarios(sde, dtype=torch.float64)
    assert_fused_matches_torch(sde, scenarios, 12, "euler", tolerance=1e-13)


def test_too_many_pairs_run_in_torch(caplog):
    caplog.set_level("INFO", "ccnn")
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: ccnn.pairwise(lambda x, y: y - x, x, mu), 0.3)
    simulate_fused(sde, sample_scenarios(sde, 1, 1), 4100, "euler", fuses=False)
    assert "pairs" in caplog.text


def test_cached_kernel_follows_changed_constants():
    strike, values = torch.tensor(5.0), {"rate": 1.5}
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: (x - strike).relu() * values["rate"], 0.3)
    scenarios = sample_scenarios(sde, std=9)
    for change in (lambda: None, lambda: strike.add_(2), lambda: values.update(rate=-1.5)):
        change()
        assert_fused_matches_torch(sde, scenarios, 40, "euler")
    sde.sigma = 0.7
    assert_fused_matches_torch(sde, scenarios, 40, "euler")


@pytest.mark.parametrize("scheme", ["splitting", "euler"])
def test_fused_blow_up_error_gives_the_time(scheme):
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: (0.46 - t).sqrt(), 0.1)
    with pytest.raises(ccnn.BlowUpError, match=r"t = 0\.(4[5-9]|5 )"):
        simulate_fused(sde, sample_scenarios(sde), 8, scheme)


def test_differentiable_run_is_not_fused():
    rate = torch.tensor(1.0, requires_grad=True)
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: rate + 0 * x, 0.3)
    simulate_fused(sde, sample_scenarios(sde), 8, "euler", fuses=False).mean.mean().backward()
    assert rate.grad == pytest.approx(0.5, rel=1e-5)
