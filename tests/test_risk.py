"""Risk metrics against their definitions, and their gradients against the solver."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from test_laws import CASES, make_law
from torch.testing import assert_close

import ccnn
from ccnn import expected_shortfall, models, reverse_stress_test, tail_probability, value_at_risk

INITIAL_LAW = ccnn.Gaussian(0.1, std=0.4)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize(("tail", "sign"), [("lower", -1), ("upper", 1)])
def test_risk_metrics_match_quantiles_and_their_averages(case, tail, sign):
    law, level = make_law(*case), 0.9013
    u = (np.arange(4000) + 0.5) / 4000
    tail_levels = np.append(1 - level, (1 - level) * u**2)  # denser towards the end of the tail
    losses = sign * law.quantile(tail_levels if sign < 0 else 1 - tail_levels)
    average = torch.tensordot(torch.tensor(u / u.sum()), losses[1:], 1)
    assert_close(value_at_risk(law, level, tail), losses[0])
    assert_close(expected_shortfall(law, level, tail), average, atol=2e-4, rtol=0)
    assert_close(expected_shortfall(law, [0.5, level], tail)[1], average, atol=2e-4, rtol=0)
    assert expected_shortfall(law.to(torch.float32), level, tail).dtype == torch.float32


@pytest.mark.parametrize("case", CASES, ids=str)
def test_tail_probability_matches_the_cdf(case):
    law = make_law(*case)
    x = law.mean + 0.3
    assert_close(tail_probability(law, below=x), law.cdf(x))
    assert_close(tail_probability(law, above=x), 1 - law.cdf(x))


@given(st.lists(st.integers(-3, 3), min_size=1, max_size=12), st.integers(50, 99))
def test_expected_shortfall_with_ties_is_the_mean_of_the_largest_losses(values, percent):
    losses = np.sort(-np.repeat(np.array(values, float), 100))
    largest_losses = losses[percent * len(values) :]
    points = np.array(values, float)
    atoms = ccnn.GaussianMixture(1 + 0 * points, points[:, None], 0 * points[:, None, None])
    for law in (points, atoms):
        assert expected_shortfall(law, percent / 100).item() == pytest.approx(
            largest_losses.mean(), abs=1e-8
        )
        assert tail_probability(law, above=1).item() == pytest.approx((points >= 1).mean())
    assert value_at_risk(points, percent / 100).item() == losses[-len(largest_losses) - 1]


def test_risk_metrics_are_precise_in_extreme_tails():
    law, z = ccnn.Gaussian(np.ones(1), std=2.0), stats.norm.isf(1e-9)
    exact = 1 + 2 * stats.norm.pdf(z) / 1e-9
    assert expected_shortfall(law, 1 - 1e-9, "upper").item() == pytest.approx(exact, rel=1e-7)
    assert tail_probability(law, above=21).item() == pytest.approx(stats.norm.sf(10), 1e-9, 0)


@pytest.mark.parametrize("kind", ["weighted", "mixture", "uniform"])
@pytest.mark.parametrize("metric", [value_at_risk, expected_shortfall])
def test_risk_metric_gradients_match_finite_differences(kind, metric):
    law = make_law(kind, (2,), 1)
    name, tensor = next(iter(law._get_state().items()))

    def compute_risk(tensor):
        return metric(type(law)._from_state(**law._get_state() | {name: tensor}), 0.9)

    assert torch.autograd.gradcheck(compute_risk, tensor.clone().requires_grad_(), fast_mode=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: value_at_risk(INITIAL_LAW, 95), "0.95"),
        (lambda: value_at_risk(INITIAL_LAW, 0.05), "confidence"),
        (lambda: expected_shortfall(INITIAL_LAW, 1), "below 1"),
        (lambda: expected_shortfall(INITIAL_LAW, tail="left"), "`tail`"),
        (lambda: tail_probability(INITIAL_LAW), "exactly one"),
        (lambda: tail_probability(INITIAL_LAW, above=math.nan), "`above`"),
    ],
)
def test_risk_metrics_raise_on_invalid_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.fixture(scope="module")
def fitted_default_network():
    problem = models.double_well()
    return ccnn.fit(problem, progress=False), problem


@pytest.fixture(scope="module")
def fitted_linear_model():
    problem = models.shimizu_yamada()
    return ccnn.fit(problem, effort="quick", progress=False), problem


@pytest.mark.slow
def test_sensitivities_match_finite_differences_of_the_solver(fitted_default_network):
    net, problem = fitted_default_network
    scenarios = problem.sample(8, seed=3, dtype=torch.float64)
    ramps = (torch.arange(201) / 20 - torch.arange(10)[:, None]).clamp(0, 1)[..., None]

    def solve_perturbed(path=0, mean=0, std=0):
        initial = ccnn.Gaussian(scenarios.initial.mean + mean, std=scenarios.initial.std + std)
        return ccnn.solve(
            problem.sde, ccnn.Scenarios(initial, scenarios.path + path, scenarios.grid)
        )

    perturbations = [*(("path", 0.02 * ramp) for ramp in ramps), ("mean", 0.02), ("std", 0.02)]
    pairs = [
        (solve_perturbed(**{name: perturbation}), solve_perturbed(**{name: -perturbation}))
        for name, perturbation in perturbations
    ]
    for metric in (
        value_at_risk,
        expected_shortfall,
        lambda law: tail_probability(law, below=-0.5),
    ):
        expected = torch.cat([(metric(up) - metric(down)) / 0.04 for up, down in pairs], 1)
        result = ccnn.sensitivities(net, scenarios, metric)
        actual = result.increments.view(8, 10, 20).mean(-1)
        assert ((actual - expected[:, :10]).norm(dim=1) < 0.05 * expected[:, :10].norm(dim=1)).all()
        actual = torch.cat([result.mean, result.std], 1)
        assert (actual - expected[:, 10:]).norm() < 0.05 * expected[:, 10:].norm()


@pytest.mark.parametrize("level", [1e-3, 1e-4, 1e-5, 2e-6])
def test_sensitivities_of_rare_events_match_the_solver(fitted_default_network, level):
    net, problem = fitted_default_network
    scenarios = problem.sample(12, seed=3, dtype=torch.float64)
    thresholds = ccnn.solve(problem.sde, scenarios).quantile(level)
    ramps = (torch.arange(201) / 20 - torch.arange(10)[:, None]).clamp(0, 1)[..., None]

    def compute_metric(law):
        return tail_probability(law, below=thresholds)

    def solve_perturbed(perturbation):
        perturbed = ccnn.Scenarios(scenarios.initial, scenarios.path + perturbation, scenarios.grid)
        return compute_metric(ccnn.solve(problem.sde, perturbed)).log()

    expected = (
        level
        * torch.cat([solve_perturbed(0.02 * r) - solve_perturbed(-0.02 * r) for r in ramps], 1)
        / 0.04
    )
    actual = ccnn.sensitivities(net, scenarios, compute_metric).increments.view(12, 10, 20).mean(-1)
    assert (actual - expected).norm() < (0.05 if level > 5e-6 else 0.1) * expected.norm()


@pytest.mark.parametrize(
    "metric",
    [
        lambda law: tail_probability(law, below=-2.3),
        lambda law: tail_probability(law.project([2.0]), above=4.6).log(),
        lambda law: value_at_risk(law, 1 - 1e-10),
        lambda law: expected_shortfall(law, 1 - 1e-10),
        lambda law: law.log_prob(-2.3),
        lambda law: law.expect(lambda x: (-2.3 - x).relu()),
    ],
)
def test_sensitivities_raises_on_an_unvalidated_tail(fitted_default_network, metric):
    net, problem = fitted_default_network
    scenarios = problem.sample(2, seed=3)
    with pytest.raises(ccnn.OutOfRangeError, match=r"tail rarer than 1e-0[67]"):
        ccnn.sensitivities(net, scenarios, metric)
    assert ccnn.sensitivities(net, scenarios, metric, extrapolate=True).increments.any()


def test_sensitivities_accepts_a_negligible_unvalidated_tail(fitted_default_network):
    net, problem = fitted_default_network
    scenarios, thresholds = problem.sample(2, seed=3), torch.tensor([[-1.0], [-2.3]])
    for metric in (
        lambda law: tail_probability(law, below=thresholds),
        lambda law: ccnn.wasserstein(law, INITIAL_LAW),
        lambda law: ccnn.wasserstein(law, INITIAL_LAW, p=1),
        lambda law: law.expect(lambda x: x**4),
        lambda law: law.mean + tail_probability(law, below=-2.3),
    ):
        checked, unchecked = (
            ccnn.sensitivities(net, scenarios, metric, extrapolate=e) for e in (0, 1)
        )
        assert torch.equal(checked.increments, unchecked.increments)


def test_fit_law_validates_only_the_tail_that_the_samples_cover():
    problem = models.ou_gaussian()
    scenarios = problem.sample(400, seed=0)
    net = ccnn.fit_law(scenarios, problem.exact(scenarios).sample(100, seed=0), progress=False)
    assert net.report["tail"] == 0.01  # of 6,000 held-out points, 6 lie beyond the next level
    ccnn.sensitivities(net, scenarios[:2], lambda law: expected_shortfall(law, 0.99))
    with pytest.raises(ccnn.OutOfRangeError, match="more `effort` or data"):
        ccnn.sensitivities(net, scenarios[:2], lambda law: value_at_risk(law, 0.9999))


@pytest.mark.parametrize("name", ["ou_gaussian", "ou_mixture"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_sensitivities_of_a_closed_form_are_exact(name, mode):
    problem = getattr(models, name)()
    with mode():
        scenarios = problem.sample(3, seed=0)
        result = ccnn.sensitivities(
            problem.exact, scenarios, lambda law: law.mean + law.variance, 0.5
        )
    assert_close(result.mean, torch.ones(3, 1))
    assert_close(result.std, 2 * math.exp(-1) * scenarios.initial.std)
    assert_close(result.increments[..., 0], 0.3 * (torch.arange(100) < 50).expand(3, -1))
    assert result.path[0, [0, 20, 50], 0].tolist() == pytest.approx([-0.3, 0, 0.3], abs=1e-6)


def test_sensitivities_std_raises_if_it_was_constant_in_training():
    family = ccnn.GaussianFamily(mean=(-1, 1), std=0.4)
    problem = ccnn.Problem(models.ou_gaussian().sde, family, 1, 10)
    net = ccnn.fit(problem, effort=0.02, progress=False)
    result = ccnn.sensitivities(net, problem.sample(2, seed=0), value_at_risk)
    assert result.mean.flatten().tolist() == pytest.approx([-1, -1], abs=0.01)
    with pytest.raises(ValueError, match="`std` did not vary"):
        _ = result.std


@pytest.mark.parametrize("size", [0.5, 3.0, 5.0])
@pytest.mark.parametrize("kind", ["var", "shortfall", "probability", "mean"])
def test_reverse_stress_test_matches_the_closed_form_path(fitted_linear_model, kind, size):
    net, problem = fitted_linear_model
    noise_std, mean = 0.5 * math.sqrt((1 - math.exp(-6)) / 3), 0.1 * math.exp(-3)
    std = math.sqrt(0.16 * math.exp(-10) + 0.16 * (1 - math.exp(-10)) / 5)
    law = stats.norm(mean - size * noise_std, std)
    metric, threshold = {
        "var": (value_at_risk, {"above": -law.ppf(0.05)}),
        "shortfall": (expected_shortfall, {"above": -law.mean() + 2.0627128 * std}),
        "probability": (lambda mu: tail_probability(mu, below=law.ppf(0.2)), {"above": 0.2}),
        "mean": (lambda mu: mu.mean, {"below": law.mean()}),
    }[kind]
    result = reverse_stress_test(net, problem, metric, initial=INITIAL_LAW, **threshold)
    expected_path = (
        -size * 0.5 / noise_std * math.exp(-3) * (1.5 * result.scenario.times).expm1() / 1.5
    )
    assert (result.path[:, 0] - expected_path).norm() < 0.01 * expected_path.norm()
    assert result.size == pytest.approx(size, abs=0.01)
    assert result.probability == pytest.approx(stats.norm.sf(size), rel=0.05)


def test_reverse_stress_test_reaches_the_threshold_and_perturbed_paths_do_not(
    fitted_default_network,
):
    net, problem = fitted_default_network
    result = reverse_stress_test(net, problem, value_at_risk, above=1.4, initial=INITIAL_LAW)
    assert 1.4 <= value_at_risk(ccnn.solve(problem.sde, result.scenario)) < 1.401
    times = result.scenario.times
    perturbed_paths = result.path + ccnn.features.legendre_path(
        0.5 * torch.cat([torch.eye(4), -torch.eye(4)])[..., None], times
    )
    perturbed_paths *= result.size / (perturbed_paths.diff(dim=1).norm(dim=1, keepdim=True) / 0.1)
    assert (
        value_at_risk(
            ccnn.solve(problem.sde, ccnn.Scenarios(INITIAL_LAW, perturbed_paths, times))
        ).max()
        < 1.4
    )


def test_reverse_stress_test_finds_the_shorter_of_two_paths_from_a_zero_gradient():
    problem, initial = models.ou_gaussian(), ccnn.Gaussian(0.0, std=0.4)

    def compute_asymmetric_metric(law):
        return law.mean.square() * torch.where(law.mean < 0, 4, 1)

    result = reverse_stress_test(
        problem.exact, problem, compute_asymmetric_metric, above=0.36, initial=initial, at=0.25
    )
    assert (result.size, result.path[-1].item()) == pytest.approx((2, -1), abs=2e-3)


@pytest.mark.parametrize("beta", [0, 1e-3], ids=["Gaussian", "nearly Gaussian"])
def test_reverse_stress_test_with_several_noises_is_confirmed_by_particles(beta):
    exact, problem = models.cucker_smale(beta=0).exact, models.cucker_smale(beta=beta)

    def compute_shifted_metric(law):
        return value_at_risk(law.project([0.6, 0.8, 0, 0]))

    initial = ccnn.Gaussian(torch.zeros(4), std=0.5)
    result = reverse_stress_test(
        exact, problem, compute_shifted_metric, above=1.4, initial=initial, particles=256
    )
    assert result.size == pytest.approx((1.4 - result.calm) / (0.3 / 3**0.5), rel=1e-3)
    assert (result.path[-1, 1] / result.path[-1, 0]).item() == pytest.approx(0.8 / 0.6)
    assert (result.standard_error > 0) == (beta > 0)
    assert abs(result.confirmed - 1.4) < max(4 * result.standard_error, 1e-4) < 0.1
    assert "particles give" in repr(result)


def test_reverse_stress_test_returns_the_zero_path_if_the_threshold_is_exceeded(
    fitted_linear_model,
):
    result = reverse_stress_test(
        *fitted_linear_model, value_at_risk, above=0.1, initial=INITIAL_LAW
    )
    assert result.size == 0
    assert result.confirmed == pytest.approx(result.calm, abs=1e-3)


@pytest.mark.parametrize(
    ("metric", "options", "message"),
    [
        (value_at_risk, {"above": 30}, "No path of up to 10"),
        (lambda law: law.std, {"above": 3}, "No path of up to 10"),
        (value_at_risk, {}, "exactly one"),
        (value_at_risk, {"above": [1, 2]}, "one number"),
        (value_at_risk, {"above": 1, "initial": None}, "`initial` must be the one law"),
        (value_at_risk, {"above": 1, "at": 1.0}, "horizon 2 only"),
        (value_at_risk, {"above": 1, "initial": ccnn.Gaussian(9.0, std=0.4)}, "training range"),
        (lambda law: law.quantile([0.1, 0.9]), {"above": 1}, "one number for each law"),
        (lambda law: law.mean.detach(), {"above": 1}, "no gradient"),
        (0.95, {"above": 1}, "function of a law"),
    ],
)
def test_reverse_stress_test_raises_on_invalid_input(fitted_linear_model, metric, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        reverse_stress_test(*fitted_linear_model, metric, **{"initial": INITIAL_LAW} | options)


def test_reverse_stress_test_raises_for_a_network_of_another_equation(fitted_linear_model):
    other = models.shimizu_yamada(sigma0=-0.5)
    with pytest.raises(ValueError, match=r"check gives|training range|No path"):
        reverse_stress_test(
            fitted_linear_model[0], other, value_at_risk, above=0.6, initial=INITIAL_LAW
        )
