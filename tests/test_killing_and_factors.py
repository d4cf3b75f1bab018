"""Killing rates, common factors, and the survival and factor values that laws carry."""

import math
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest
import torch
from test_boundaries import SCHEMES, make_constant, make_scenario, sample_scenarios
from torch.testing import assert_close

import ccnn
from ccnn import CommonFactor, MeanFieldSDE
from ccnn.laws.base import concatenate_laws


def run_verb(verb, sde, scenarios, particles=4000, **options):
    if verb == "solve":
        return ccnn.solve(sde, scenarios, **options)
    return ccnn.simulate(sde, scenarios, particles, verb, seed=0, **options)


@pytest.mark.parametrize(("verb", "atol"), [("solve", 1e-4), ("splitting", 0.01), ("heun", 0.01)])
@pytest.mark.parametrize(
    ("rate", "variance", "expected"),
    [
        (lambda x: 1 + 0.5 * x, 0.04, [0.333708, -0.026330, 0.074587]),
        (lambda x: 3 * x**2, 1 / 15, [0.699810, -0.038145, 1 / 15]),
        (lambda x: 1 + 0.5 * x + 3 * x**2, 0.04, [0.242561, -0.049233, 0.064953]),
    ],
)
def test_quadratic_killing_matches_the_riccati_equations(verb, atol, rate, variance, expected):
    sde = MeanFieldSDE(lambda t, x, mu: -x, 0.4, 0.3, killing_rate=lambda t, x, mu: rate(x))
    law = run_verb(verb, sde, make_scenario(0.5, variance**0.5, slope=-1), 10_000)
    actual = [law.survival_probability.item(), law.mean.item(), law.variance.item()]
    assert actual == pytest.approx(expected, abs=atol)


@pytest.mark.parametrize("verb", ["solve", "splitting", "euler"])
def test_killing_rate_reads_time_and_survival(verb):
    sde = MeanFieldSDE(
        make_constant(0), 1, killing_rate=lambda t, x, mu: 2 * t * mu.survival_probability
    )
    flow = run_verb(verb, sde, make_scenario(0), 10, at=[0.333, 1])
    assert flow.survival_probability.flatten().tolist() == pytest.approx(
        [1 / (1 + 0.333**2), 0.5], abs=3e-4
    )


@pytest.mark.parametrize("verb", ["solve", "splitting"])
def test_extreme_and_invalid_killing_rates(verb):
    scenario, drift = make_scenario(0, std=1), make_constant(0)
    law = run_verb(verb, MeanFieldSDE(drift, 1, killing_rate=1e6), scenario)
    assert law.survival_probability == 0 and law.mean.isfinite()
    with pytest.raises(ValueError, match="`killing_rate` must not be negative"):
        run_verb(verb, MeanFieldSDE(drift, 1, killing_rate=lambda t, x, mu: 1 + x), scenario)
    with pytest.raises(ValueError, match="`killing_rate` is NaN"):
        run_verb(verb, MeanFieldSDE(drift, 1, killing_rate=lambda t, x, mu: x.sqrt()), scenario)
    with pytest.raises(ValueError, match="`killing_rate` must not be negative"):
        MeanFieldSDE(drift, 1, killing_rate=-0.1)


def test_weighted_particles_reject_an_unweighted_mean():
    sde = MeanFieldSDE(lambda t, x, mu: x.mean(0) - x, 1, killing_rate=1)
    with pytest.raises(ValueError, match="particles have weights"):
        ccnn.simulate(sde, make_scenario(0))


@pytest.mark.parametrize(
    ("verb", "atol"), [("solve", 1e-5), ("splitting", 0.012), ("euler", 0.012)]
)
def test_delayed_contagion_matches_the_volterra_solution(verb, atol):
    problem = ccnn.models.credit_portfolio(drift=-0.2, sigma0=0)
    flow = run_verb(verb, problem.sde, make_scenario(0.6, slope=0), 20_000, at=[0.5, 1])
    actual = [*(1 - flow.survival_probability).flatten().tolist(), flow.mean[1].item()]
    assert actual == pytest.approx([0.072129, 0.333644, 0.497499], abs=atol)


@pytest.mark.slow
def test_default_intensities_agree_between_grid_and_particles():
    problem = ccnn.models.default_intensities()
    scenarios = problem.sample(2, seed=0)
    law, particles = (
        ccnn.solve(problem.sde, scenarios, tolerance=8e-4),
        ccnn.simulate(problem.sde, scenarios, 4000, seed=0),
    )
    assert_close(particles.survival_probability, law.survival_probability, rtol=0, atol=3e-3)
    decay = np.diff(np.exp(scenarios.grid - 1)) * problem.steps
    expected = scenarios.path[..., 0].diff() @ torch.tensor(decay).float()
    assert_close(law.factors["systematic"], expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("verb", ["solve", *SCHEMES])
def test_noisy_factors_follow_itos_formula(verb):
    factors = {
        "level": CommonFactor(0, sigma0=1),
        "price": CommonFactor(1, sigma0=lambda t, y, mu: 0.5 * y),
    }
    sde = MeanFieldSDE(make_constant(0), 0, lambda t, x, mu, level: level, factors=factors)
    scenarios = sample_scenarios(sde, 0.0, 3, steps=50)
    law, w = run_verb(verb, sde, scenarios, 1), scenarios.path[:, -1, 0]
    assert_close(law.mean[:, 0], (w**2 - 1) / 2, rtol=0, atol=6e-3 if "tamed" in verb else 1e-3)
    assert_close(law.factors["price"], (0.5 * w - 0.125).exp(), rtol=1e-3, atol=0)


def test_factor_has_its_own_common_noise_and_sets_the_volatility():
    volatility = CommonFactor(0.3, sigma0=[0, 0.05])
    sde = MeanFieldSDE(
        make_constant(0),
        lambda t, x, mu, volatility: volatility,
        [[0.2, 0]],
        factors={"volatility": volatility},
    )
    scenarios = sample_scenarios(sde, 0.0, 2, steps=100)
    law, values = ccnn.solve(sde, scenarios), 0.3 + 0.05 * scenarios.path[..., 1]
    assert_close(law.mean[:, 0], 0.2 * scenarios.path[:, -1, 0], rtol=0, atol=1e-5)
    assert_close(law.variance[:, 0], torch.trapezoid(values**2, dx=0.01), rtol=2e-4, atol=0)


def test_stiff_factor_gets_enough_steps():
    rate = CommonFactor(0, lambda t, y, mu: 200 * (1 - y))
    sde = MeanFieldSDE(lambda t, x, mu, rate: rate, 0, factors={"rate": rate})
    assert ccnn.simulate(sde, make_scenario(0), 1).mean.item() == pytest.approx(0.995, abs=1e-3)


def test_invalid_factors_raise():
    drift = make_constant(0)
    with pytest.raises(TypeError, match="CommonFactor"):
        MeanFieldSDE(drift, 1, factors={"rate": 0.03})
    with pytest.raises(ValueError, match="one for each common noise"):
        MeanFieldSDE(
            drift, 1, 0.1, factors={"rate": CommonFactor(0, sigma0=[0, 1])}
        ).common_noises()
    loss = CommonFactor(0, lambda t, y, mu: mu.survival_probability - y)
    with pytest.raises(ValueError, match=r"survival_probability\[:, None\]"):
        MeanFieldSDE(drift, 1, factors={"loss": loss}).common_noises()
    root = CommonFactor(0.1, -1, lambda t, y, mu: y.sqrt())
    with pytest.raises(ValueError, match="minimum=0"):
        ccnn.simulate(MeanFieldSDE(drift, 1, factors={"root": root}), make_scenario(0, slope=0), 2)


def test_simulate_differentiates_killing_and_factors():
    inputs = torch.tensor([0.7, 0.2, 1.5], dtype=torch.float64, requires_grad=True)
    intensity, initial, reversion = inputs
    factors = {"rate": CommonFactor(initial, lambda t, y, mu: -reversion * y)}
    sde = MeanFieldSDE(
        make_constant(0),
        1,
        parameters={"intensity": intensity},
        factors=factors,
        killing_rate=lambda t, x, mu, intensity, rate: intensity + rate,
    )
    law = ccnn.simulate(sde, make_scenario(0), 10, seed=0)
    expected = (-intensity + initial * (-reversion).expm1() / reversion).exp()
    actual, expected = (
        torch.autograd.grad(v.sum(), inputs, retain_graph=True)[0]
        for v in (law.survival_probability, expected)
    )
    assert_close(actual, expected, rtol=3e-3, atol=0)


def test_gradient_of_the_survivors_mean_passes_through_the_weights():
    rate = torch.tensor(1.0, requires_grad=True)
    sde = MeanFieldSDE(make_constant(0), 0, killing_rate=lambda t, x, mu: rate * x**2 / 2)
    law = ccnn.simulate(sde, make_scenario(1, std=1), 20_000, "euler", seed=0)
    assert torch.autograd.grad(law.mean.sum(), rate)[0].item() == pytest.approx(-0.25, abs=0.01)


@pytest.fixture(scope="module")
def credit_flow():
    problem = ccnn.models.credit_portfolio()
    scenarios = problem.sample(3, seed=0).coarsen(5)
    return problem, scenarios, ccnn.solve(problem.sde, scenarios, [0.5, 1], tolerance=5e-3)


def assert_same_population(actual, expected):
    assert_close(actual.survival_probability, expected.survival_probability)
    assert_close(actual.factors, expected.factors)


def test_survival_and_factors_follow_the_law(credit_flow, tmp_path):
    flow = credit_flow[2]
    assert flow.survival_probability.shape == flow.factors["delayed_loss"].shape == (2, 3)
    assert flow[1, 2].survival_probability == flow.survival_probability[1, 2] < 1
    assert flow.to(torch.float64).factors["recent_loss"].dtype == torch.float64
    flow.save(tmp_path / "law")
    joined = concatenate_laws([flow[:, :1], flow[:, 1:]], axis=1)
    for law in (ccnn.load(tmp_path / "law"), joined, flow.standardised(), flow.project([1.0])[0]):
        assert_same_population(law, flow)
    plain = ccnn.Uniform([[0.0], [0.5]], 1)
    assert plain.survival_probability.tolist() == [1, 1] and plain.factors == {}


def test_a_result_continues_as_an_initial_law(credit_flow):
    problem, scenarios, flow = credit_flow
    rest = ccnn.Scenarios(flow[0], scenarios.path[:, 5:], scenarios.grid[5:])
    actual = ccnn.solve(problem.sde, rest, tolerance=5e-3).survival_probability
    assert_close(actual, flow.survival_probability[1], rtol=0, atol=2e-3)


def test_results_do_not_depend_on_the_batch_or_the_executor(credit_flow):
    problem, scenarios, flow = credit_flow
    sde = cloudpickle.loads(cloudpickle.dumps(problem.sde))
    with ThreadPoolExecutor(1) as executor:
        alone = ccnn.solve(sde, scenarios[2:], [0.5, 1], tolerance=5e-3, executor=executor)
    assert_same_population(alone, flow[:, 2:])
    whole, first = (ccnn.simulate(sde, s, 50, seed=0) for s in (scenarios, scenarios[:1]))
    assert_same_population(first, whole[:1])


def test_inference_mode_gives_the_same_result(credit_flow):
    problem, scenarios, flow = credit_flow
    plain = MeanFieldSDE(make_constant(0), lambda t, x, mu: x, 0.1)
    with torch.inference_mode():
        assert_same_population(ccnn.solve(problem.sde, scenarios, 1, tolerance=5e-3), flow[1])
        actual = ccnn.simulate(plain, scenarios, 20, seed=0).points
    assert_close(actual, ccnn.simulate(plain, scenarios, 20, seed=0).points)


@pytest.mark.slow
def test_explorer_shows_the_barrier_and_the_loss():
    problem = ccnn.models.credit_portfolio()
    explorer = ccnn.explore(problem.sde, problem.sample(1, seed=0).coarsen(5))
    law_plot, _, loss_plot, *_ = explorer.figures
    assert [shape.x0 for shape in law_plot.layout.shapes] == [0]
    expected = (
        1 - ccnn.solve(problem.sde, problem.sample(1, seed=0).coarsen(5)).survival_probability
    )
    assert math.isclose(loss_plot.data[0].y[-1], expected.item(), abs_tol=1e-4)
