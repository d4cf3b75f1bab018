"""Parameters that vary by scenario, in `simulate` and `solve`."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import ccnn
from ccnn.equations.analysis import CrossScenarioError

DEFAULTS = {"coupling": 0.25, "volatility": 0.5, "exposure": 0.25}
RANGES = {"coupling": (0, 30), "volatility": (0.35, 0.8), "exposure": (0.1, 0.4)}
INITIAL = ccnn.Gaussian(0.2, std=0.4)


def make_double_well(is_multiplicative=False, constants=None):
    """Return the equation with declared parameters, or with `constants` as plain numbers."""

    def compute_drift(t, x, mu, coupling):
        return x - x**3 + coupling * (mu.mean - x)

    def compute_sigma(t, x, mu, volatility):
        return volatility * (1 + 0.3 * x.sin()) if is_multiplicative else volatility

    def compute_sigma0(t, x, mu, *, exposure):
        return exposure * (1 + 0.3 * x.cos()) if is_multiplicative else exposure

    if constants is None:
        return ccnn.MeanFieldSDE(compute_drift, compute_sigma, compute_sigma0, parameters=DEFAULTS)
    coupling, volatility, exposure = constants
    return ccnn.MeanFieldSDE(
        lambda t, x, mu: compute_drift(t, x, mu, coupling),
        lambda t, x, mu: compute_sigma(t, x, mu, volatility),
        lambda t, x, mu: compute_sigma0(t, x, mu, exposure=exposure),
    )


def make_problem(sde=None, ranges=RANGES):
    return ccnn.Problem(sde or make_double_well(), INITIAL, 1, 40, parameter_ranges=ranges)


@pytest.mark.parametrize("is_multiplicative", [False, True])
@pytest.mark.parametrize("scheme", ["solve", "splitting", "tamed_euler"])
def test_each_scenario_matches_the_equation_with_its_constants(scheme, is_multiplicative):
    def compute_laws(sde, scenarios):
        if scheme == "solve":
            return ccnn.solve(sde, scenarios)
        return ccnn.simulate(sde, scenarios, 64, scheme, seed=0)

    sde = make_double_well(is_multiplicative)
    scenarios = make_problem(sde).sample(2, seed=1).replace(parameters={"coupling": [0.1, 20]})
    laws = compute_laws(sde, scenarios)
    plain = ccnn.Scenarios(scenarios.initial, scenarios.path, scenarios.times)
    for index in range(2):
        constants = [values[index].item() for values in scenarios.parameters.values()]
        fixed = make_double_well(is_multiplicative, constants)
        expected = compute_laws(fixed, plain)[index]
        assert ccnn.wasserstein(laws[index], expected) < 1e-3 * expected.std


@pytest.mark.parametrize(
    "sigma",
    [
        lambda t, x, mu, volatility: volatility,
        lambda t, x, mu, volatility: volatility[..., None] * torch.eye(2),
        ccnn.Diagonal(lambda t, x, mu, volatility: volatility * torch.ones(2)),
    ],
)
def test_a_parameter_scales_planar_noise(sigma):
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: 0 * x, sigma, dim=2, parameters={"volatility": 1})
    scenario = ccnn.Problem(sde, ccnn.Gaussian([0, 0], std=0), 1, 4).sample(1, seed=0)
    laws = ccnn.simulate(sde, scenario.replace(parameters={"volatility": [1, 3]}), 8000, seed=0)
    assert_close(laws.std, torch.tensor([[1.0, 1], [3, 3]]), rtol=0.04, atol=0)


def test_a_frequency_parameter_is_resolved_where_its_default_hides_it():
    def compute_forcing(t, x, mu, amplitude, frequency):
        return amplitude * frequency * torch.cos(frequency * t)

    sde = ccnn.MeanFieldSDE(compute_forcing, 0.2, parameters={"amplitude": 0, "frequency": 1})
    scenarios = make_problem(sde, {"amplitude": (0.5, 1), "frequency": (1, 60)}).sample(10, seed=0)
    expected = 0.2 + scenarios.parameters["amplitude"] * scenarios.parameters["frequency"].sin()
    assert_close(ccnn.solve(sde, scenarios).mean[:, 0], expected, rtol=0, atol=1e-3)


def test_a_jump_that_the_default_hides_is_resolved():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu, pull: -pull * x.sign(), 1, parameters={"pull": 0})
    scenario = ccnn.Problem(sde, ccnn.Gaussian(0, std=0.5), 4, 100).sample(1, seed=0)
    laws = ccnn.solve(sde, scenario.replace(parameters={"pull": [0, 2]}))
    expected = torch.tensor([4.25**0.5, math.sqrt(2) / 4])  # the second is a Laplace law's
    assert_close(laws.std[:, 0], expected, rtol=0.01, atol=0)


@settings(max_examples=10, derandomize=True, deadline=None)
@given(first=st.integers(0, 600), count=st.integers(1, 40))
def test_sampled_parameters_depend_on_the_index_alone(first, count):
    problem = make_problem()
    expected = problem.sample(first + count, seed=3)[first:].parameters
    assert_close(problem.sample(count, seed=3, first=first).parameters, expected, rtol=0, atol=0)
    assert all(low <= expected[name].min() <= high for name, (low, high) in RANGES.items())


def test_scenarios_keep_their_parameters(tmp_path):
    scenarios = make_problem().sample(3, seed=0)
    scenarios.save(tmp_path / "scenarios.ccnn")
    loaded = ccnn.load(tmp_path / "scenarios.ccnn")
    for derived in (loaded, scenarios.coarsen(2), scenarios.replace(path=-scenarios.path)):
        assert_close(derived.parameters, scenarios.parameters)
    replaced = scenarios.replace(parameters=pd.DataFrame({"coupling": np.arange(3)}))
    assert_close(replaced.parameters, scenarios.parameters | {"coupling": torch.arange(3.0)})


def test_an_executor_gives_the_same_laws():
    problem = make_problem(ranges={"coupling": (0, 1), "volatility": (0.3, 0.8)})
    scenarios = problem.sample(3, seed=0)
    with ThreadPoolExecutor(1) as executor:
        remote = ccnn.solve(problem.sde, scenarios, executor=executor)
    assert torch.equal(remote.weights, ccnn.solve(problem.sde, scenarios).weights)


def test_a_module_receives_parameters_and_other_keywords_are_left_alone():
    class Drift(torch.nn.Module):
        def forward(self, t, x, mu, speed, factor=2):
            return factor * speed

    sde = ccnn.MeanFieldSDE(Drift(), 0.1, parameters={"speed": 0.4})
    assert ccnn.solve(sde, make_problem(sde, None).sample(1)).mean.item() == pytest.approx(1, 1e-3)


def solve_with_drift(drift):
    sde = ccnn.MeanFieldSDE(drift, 0.1, parameters={"rate": 0})
    return ccnn.solve(sde, make_problem(sde, None).sample(2, seed=0))


@pytest.mark.parametrize(
    ("call", "error", "pattern"),
    [
        (lambda: ccnn.MeanFieldSDE(lambda t, x, mu, k: x, 1), TypeError, "requires .* `k`"),
        (lambda: solve_with_drift(lambda t, x, mu: x), ValueError, "No coefficient takes"),
        (lambda: make_problem(ranges={"copling": (0, 1)}), ValueError, "unknown parameter"),
        (lambda: make_problem(ranges={"coupling": (1, 0)}), ValueError, "low < high"),
        (
            lambda: make_problem().sample(3).replace(parameters={"coupling": [1, 2]}),
            ValueError,
            "2 values; expected one, or 3",
        ),
        (
            lambda: ccnn.solve(
                make_double_well(), make_problem().sample(1).replace(parameters={"other": 1})
            ),
            ValueError,
            "unknown parameter 'other'",
        ),
        (
            lambda: solve_with_drift(lambda t, x, mu, rate: -rate.mean() * x),
            CrossScenarioError,
            "parameters of other scenarios",
        ),
        (
            lambda: solve_with_drift(lambda t, x, mu, rate: rate * (x.mean(0) - x)),
            ValueError,
            "depends on the other points",
        ),
    ],
)
def test_misuse_names_its_cause(call, error, pattern):
    with pytest.raises(error, match=pattern):
        call()
