"""Networks for equations with boundaries, killing and common factors."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ccnn

START, SIGMA, SIGMA0 = 0.6, 0.4, 0.2


def make_barrier_problem(**options):
    sde = ccnn.MeanFieldSDE(
        lambda t, x, mu, trend: trend,
        SIGMA,
        SIGMA0,
        parameters={"trend": 0.1},
        lower=ccnn.Absorbing(0),
    )
    return ccnn.Problem(sde, ccnn.Gaussian(START, std=0), horizon=1, steps=16, **options)


def compute_mean_survival(trend, t=1.0):
    """Return the closed form of the survival, averaged over Brownian shocks."""
    variance = SIGMA**2 + SIGMA0**2
    upper, lower = (
        torch.special.ndtr((x + trend * t) / (variance * t) ** 0.5) for x in (START, -START)
    )
    return upper - (-2 * trend * START / variance).exp() * lower


def compute_loss(law):
    return 1 - law.survival_probability


PROBLEM = make_barrier_problem(parameter_ranges={"trend": (-0.1, 0.3)})
SCENARIOS = PROBLEM.sample(32, seed=1)


@pytest.fixture(scope="module")
def net():
    return ccnn.fit(PROBLEM, effort=0.06, progress=False)


@pytest.fixture(scope="module")
def flow_net():
    return ccnn.fit(make_barrier_problem(), effort=0.1, at="all", progress=False)


def test_mean_survival_and_its_gradient_match_the_closed_form(net):
    trend = torch.tensor(0.15, requires_grad=True)
    scenarios = PROBLEM.sample(1000, seed=2)
    scenarios = ccnn.Scenarios(
        PROBLEM.initial,
        torch.cat([scenarios.path, -scenarios.path]),
        scenarios.times,
        {"trend": 0.15},
    )
    result = ccnn.sensitivities(net, scenarios, lambda law: law.survival_probability)
    expected = compute_mean_survival(trend)
    assert result.value.mean().item() == pytest.approx(expected.item(), abs=0.003)
    (gradient,) = torch.autograd.grad(expected, trend)
    assert result.parameters["trend"].mean().item() == pytest.approx(gradient.item(), rel=0.04)


def test_validation_scores_the_law_and_the_survival(net):
    report = ccnn.validate(net, PROBLEM, count=32)
    assert report.error < 0.02 * report.width
    assert 0 < report.survival_error < 0.003
    assert "Survival probability error" in repr(report)


def test_hazards_keep_the_survival_from_rising(net):
    scenarios = SCENARIOS.replace(path=4 * SCENARIOS.path)
    survival = net.survival_head(net.encoder, scenarios, np.linspace(0, 1, 38))
    assert (survival.diff(dim=0) <= 0).all() and survival[-1].min() < 0.1
    assert (net(scenarios, extrapolate=True).cdf(0.0) == 0).all()


@pytest.mark.slow
@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.floats(0, 5), st.integers(3, 70))
def test_survival_never_rises_and_no_mass_crosses_the_barrier(flow_net, seed, size, steps):
    problem = ccnn.Problem(PROBLEM.sde, PROBLEM.initial, horizon=1, steps=steps)
    scenarios = problem.sample(3, seed, dtype=torch.float64)
    scenarios = scenarios.replace(path=size * scenarios.path)
    flow = flow_net(scenarios, np.linspace(0, 1, 38), extrapolate=True)
    assert (flow.survival_probability[0] == 1).all()
    assert (flow.survival_probability.diff(dim=0) <= 0).all()
    assert (flow.cdf(0.0) == 0).all() and (flow.quantile(1e-9) >= 0).all()


@pytest.mark.slow
def test_network_for_all_times_follows_the_solver(flow_net):
    scenarios = make_barrier_problem().sample(16, seed=1)
    for t in 0.3, 0.75:
        actual, expected = flow_net(scenarios, t), ccnn.solve(PROBLEM.sde, scenarios, t)
        assert (compute_loss(actual) - compute_loss(expected)).abs().mean() < 0.005
        assert (ccnn.wasserstein(actual, expected) / expected.std[:, 0]).mean() < 0.1


def test_paths_are_read_at_the_times_of_the_problem(net):
    fine = ccnn.Problem(PROBLEM.sde, PROBLEM.initial, horizon=1, steps=64).sample(4, seed=0)
    actual, expected = net(fine), net(fine.coarsen(4))
    torch.testing.assert_close(actual.survival_probability, expected.survival_probability)
    torch.testing.assert_close(actual.mean, expected.mean)


def test_file_keeps_the_support_and_the_survival(net, tmp_path):
    net.save(tmp_path / "net")
    actual, expected = ccnn.load(tmp_path / "net")(SCENARIOS), net(SCENARIOS)
    assert torch.equal(actual.survival_probability, expected.survival_probability)
    assert torch.equal(actual.quantile(0.01), expected.quantile(0.01))


def test_sensitivities_of_the_survivors_match_finite_differences_of_the_solver(net):
    scenarios = SCENARIOS[:8].to(torch.float64)
    actual = ccnn.sensitivities(net, scenarios, lambda law: law.quantile(0.5)).parameters["trend"]
    trend = scenarios.parameters["trend"]
    up, down = (
        ccnn.solve(PROBLEM.sde, scenarios.replace(parameters={"trend": trend + h})).quantile(0.5)
        for h in (0.01, -0.01)
    )
    assert (actual - (up - down)[:, 0] / 0.02).norm() < 0.1 * actual.norm()
    with pytest.raises(ccnn.OutOfRangeError, match="density at a point"):
        ccnn.sensitivities(net, scenarios, lambda law: law.log_prob(0.6))


def test_reverse_stress_test_reaches_a_loss(net):
    result = ccnn.reverse_stress_test(net, PROBLEM, compute_loss, above=0.5)
    assert compute_loss(ccnn.solve(PROBLEM.sde, result.scenario)).item() == pytest.approx(
        0.5, abs=1e-3
    )
    line = result.scenario.replace(path=-result.size * result.scenario.times)  # equally likely
    assert compute_loss(ccnn.solve(PROBLEM.sde, line)) < 0.5


@pytest.mark.slow
def test_functional_can_read_the_survival(net):
    def compute_value(x, mu):
        return x[..., 0] + 2 * mu.survival_probability

    psi = ccnn.fit_functional(compute_value, net, PROBLEM, effort=0.03, progress=False)
    law = net(SCENARIOS)
    changed = law._with_population(0.9 * law.survival_probability, None)
    actual = psi(law.mean, law) - psi(law.mean, changed)
    torch.testing.assert_close(actual, 0.2 * law.survival_probability, atol=0.05, rtol=0)


@pytest.mark.slow
def test_explorer_shows_the_loss_over_time(net):
    explorer = ccnn.explore(net, PROBLEM)
    explorer.controls["end"].value = -1.5
    predicted, solved = (np.array(trace.y) for trace in explorer.figures[1].data)
    assert solved[-1] > 0.1 and abs(predicted - solved).max() < 0.02
    assert "Survival" in explorer.caption.value
    near = ccnn.Problem(PROBLEM.sde, ccnn.Gaussian(0.3, std=0), horizon=1, steps=16)
    explorer = ccnn.explore(net, near)
    explorer.controls["shift"].value = -2
    assert "Start inside the domain" in explorer.caption.value


def test_supplied_laws_with_losses_are_refused(net):
    laws = ccnn.solve(PROBLEM.sde, SCENARIOS)
    with pytest.raises(ValueError, match="survival probabilities down to"):
        ccnn.fit_law(SCENARIOS, laws, progress=False)
    with pytest.raises(ValueError, match="whole population"):
        net(SCENARIOS.replace(initial=laws), extrapolate=True)


def test_killing_at_a_stochastic_rate_matches_the_closed_form(tmp_path):
    sde = ccnn.MeanFieldSDE(
        lambda t, x, mu: -x,
        sigma=0.4,
        killing_rate=lambda t, x, mu, rate: rate,
        factors={"rate": ccnn.CommonFactor(0.8, sigma0=0.05)},
    )
    problem = ccnn.Problem(sde, ccnn.Gaussian(1, std=0.08**0.5), horizon=1, steps=20)
    ccnn.fit(problem, effort=0.04, progress=False).save(tmp_path / "net")
    scenarios = problem.sample(32, seed=1)
    law = ccnn.load(tmp_path / "net")(scenarios)
    rates = 0.8 + 0.05 * scenarios.path[..., 0]
    expected = (-torch.trapezoid(rates, scenarios.times)).exp()
    assert (law.survival_probability - expected).abs().mean() < 0.001
    assert (law.factors["rate"] - rates[:, -1]).abs().mean() < 0.002
    assert ccnn.wasserstein(law, ccnn.Gaussian(1 / math.e, std=0.08**0.5)).mean() < 0.005


@pytest.mark.slow
def test_fit_resumes_its_heads_and_runs_on_an_executor(tmp_path):
    problem = ccnn.models.credit_portfolio()
    options = {"effort": 0.01, "progress": False, "checkpoint": tmp_path / "run"}
    first = ccnn.fit(problem, **options)(scenarios := problem.sample(3, seed=1))
    with ThreadPoolExecutor(1) as executor:
        resumed = ccnn.fit(problem, executor=executor, **options)(scenarios)
    assert {path.name for path in tmp_path.iterdir()} == {"run", "run.survival", "run.factors"}
    assert torch.equal(first.survival_probability, resumed.survival_probability)
    assert torch.equal(first.factors["delayed_loss"], resumed.factors["delayed_loss"])


@pytest.mark.slow
def test_population_that_dies_out_has_no_survivors_and_a_finite_law():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: -6, 0.2, 0.3, lower=ccnn.Absorbing(0))
    problem = ccnn.Problem(sde, ccnn.Gaussian(0.5, std=0.05), horizon=1, steps=20)
    net = ccnn.fit(problem, effort=0.02, progress=False)
    law = net(problem.sample(8, seed=1))
    assert law.survival_probability.max() < 1e-9 and law.std.isfinite().all()
    assert net.report["relative"] == 0


@pytest.mark.slow
def test_planar_barrier_matches_the_closed_form():
    sde = ccnn.MeanFieldSDE(
        lambda t, x, mu: 0.1, SIGMA, [[SIGMA0], [0.1]], dim=2, lower=[ccnn.Absorbing(0), None]
    )
    problem = ccnn.Problem(sde, ccnn.Gaussian([START, 0], std=0), horizon=1, steps=8)
    net = ccnn.fit(problem, effort=0.05, progress=False)
    law = net(problem.sample(4000, seed=1))
    expected = compute_mean_survival(torch.tensor(0.1)).item()
    assert law.survival_probability.mean().item() == pytest.approx(expected, abs=0.008)
    assert net.report["survival_error"] < 0.01 and (law.cdf([0.0, 0.0])[:, 0] == 0).all()
    result = ccnn.reverse_stress_test(net, problem, compute_loss, above=0.3)
    assert 0 < result.standard_error < 0.01
    assert result.confirmed == pytest.approx(0.3, abs=0.02)
