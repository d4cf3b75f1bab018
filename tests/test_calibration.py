"""`calibrate` against exact likelihoods, and its standard errors against repeated data sets."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from exact_network import (
    PROBLEM,
    RANGES,
    TRUTH,
    ExactNet,
    compute_exact_law,
    compute_responses,
    sample_cohort,
    sample_scenarios,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import ccnn
from benchmarks.families import make_double_well_family

NET = ExactNet()
SCENARIOS = sample_scenarios(20)
POINTS = compute_exact_law(SCENARIOS).sample(50, seed=0)
DATES = np.linspace(0.1, 1, 10)


def maximise_likelihood(compute_log_likelihood, start=TRUTH):
    """Return SciPy's estimate, the log-likelihood there, and the inverse of autograd's Hessian."""

    def compute_loss(values):
        return -compute_log_likelihood(dict(zip(start, values)))

    def compute_loss_and_gradient(values):
        loss = compute_loss(leaf := torch.tensor(values, requires_grad=True))
        return loss.item(), torch.autograd.grad(loss, leaf)[0].numpy()

    bounds = [RANGES[name] for name in start]
    result = optimize.minimize(
        compute_loss_and_gradient, list(start.values()), jac=True, bounds=bounds
    )
    hessian = torch.autograd.functional.hessian(compute_loss, torch.tensor(result.x))
    return result.x, -result.fun, hessian.inverse().numpy()


def make_log_likelihood(scenarios, points, at=None):
    def compute_log_likelihood(values):
        return compute_exact_law(scenarios.replace(parameters=values), at).log_prob(points).sum()

    return compute_log_likelihood


def get_estimates(result):
    return np.array([result.parameters[name] for name in result.standard_errors])


def get_errors(result):
    return np.array(list(result.standard_errors.values()))


def measure_z_scores(calibrate_data_set, count=30):
    """Return the root mean square of the errors, in standard errors, over `count` data sets."""
    results = [calibrate_data_set(seed) for seed in range(count)]
    truth = [TRUTH[name] for name in results[0].standard_errors]
    return np.sqrt(np.mean([((get_estimates(r) - truth) / get_errors(r)) ** 2 for r in results]))


@pytest.mark.parametrize("at", [None, [0.3, 0.65, 1]])
def test_calibration_matches_the_exact_likelihood(at):
    scenarios = sample_scenarios(100)
    points = compute_exact_law(scenarios, at).sample(40, seed=0)
    result = ccnn.calibrate(NET, PROBLEM.sample(100, 0, dtype=torch.float64), points, at)
    expected, log_likelihood, covariance = maximise_likelihood(
        make_log_likelihood(scenarios, points, at)
    )
    errors = np.sqrt(covariance.diagonal())
    assert np.abs((get_estimates(result) - expected) / errors).max() < 0.01
    assert result.log_likelihood == pytest.approx(log_likelihood, abs=0.01)
    assert get_errors(result) == pytest.approx(errors, rel=0.15)
    assert np.abs(result.correlations - covariance / np.outer(errors, errors)).max(axis=None) < 0.25
    assert result.on_bound == result.unidentified == []


def test_unobserved_shock_matches_the_exact_marginal_likelihood():
    dates = torch.tensor([0.5, 1.0], dtype=torch.float64)
    points = compute_exact_law(SCENARIOS, dates).sample(10, seed=0)
    grid = np.linspace(0, 1, 33)

    def compute_log_likelihood(values):  # all the points of a population are jointly Gaussian
        law = compute_exact_law(
            SCENARIOS.replace(path=0 * SCENARIOS.path, parameters=values), dates
        )
        responses = values["sigma0"] * compute_responses(values["rate"][None], dates, grid)[:, 0]
        common = (responses @ responses.T / 32).repeat(10, 10)
        covariance = common + law.variance[..., 0].T.repeat(1, 10).diag_embed()
        joint = torch.distributions.MultivariateNormal(law.mean[..., 0].T.repeat(1, 10), covariance)
        return joint.log_prob(points.flatten(0, 1)[..., 0].T).sum()

    expected, log_likelihood, covariance = maximise_likelihood(compute_log_likelihood)
    errors = np.sqrt(covariance.diagonal())
    result = ccnn.calibrate(NET, SCENARIOS.initial, points, dates)
    assert np.abs((get_estimates(result) - expected) / errors).max() < 0.2
    assert (get_errors(result) > 0.9 * errors).all() and (get_errors(result) < 1.4 * errors).all()
    assert result.log_likelihood == pytest.approx(log_likelihood, abs=1)


@settings(max_examples=4)
@given(st.integers(0, 1000), st.sampled_from(["likelihood", "mmd"]))
def test_equivalent_layouts_give_one_calibration(seed, loss):
    generator = torch.Generator().manual_seed(seed)
    is_present = torch.rand(POINTS.shape[:2], generator=generator) < 0.7
    padded = POINTS.where(is_present[..., None], math.nan)
    expected = ccnn.calibrate(NET, SCENARIOS, padded, loss=loss)
    shuffled = padded[torch.randperm(50, generator=generator)].numpy()
    weighted = ccnn.Empirical(POINTS.where(is_present[..., None], 99), 7.0 * is_present)
    for observations in shuffled, pd.DataFrame(shuffled[..., 0]), weighted:
        result = ccnn.calibrate(NET, SCENARIOS, observations, loss=loss)
        assert get_estimates(result) == pytest.approx(get_estimates(expected), rel=1e-3)
        assert get_errors(result) == pytest.approx(get_errors(expected), rel=1e-2)


def test_histogram_with_sample_sizes_equals_its_repeated_points():
    counts = torch.arange(50) % 4
    expected = ccnn.calibrate(NET, SCENARIOS[:3], POINTS[:, :3].repeat_interleave(counts, 0))
    histogram = ccnn.Empirical(POINTS[:, :3], counts)
    result = ccnn.calibrate(NET, SCENARIOS[:3], histogram, sample_sizes=counts.sum())
    assert get_errors(result) == pytest.approx(get_errors(expected), rel=1e-2)
    assert result.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-3)


@pytest.mark.parametrize("loss", ["likelihood", "mmd"])
def test_exact_laws_give_the_true_parameters(loss):
    result = ccnn.calibrate(NET, SCENARIOS, compute_exact_law(SCENARIOS, DATES), DATES, loss=loss)
    assert result.parameters == pytest.approx(TRUTH, rel=1e-3)
    assert get_errors(result).max() < 1e-3


def test_standard_errors_allow_for_the_same_members_at_each_date():
    def calibrate_cohort(seed, **options):
        scenarios = sample_scenarios(1, seed)
        points = sample_cohort(scenarios, DATES, 200, seed)[:, :, 0]
        return ccnn.calibrate(NET, scenarios, points, DATES, **options)

    assert 0.7 < measure_z_scores(calibrate_cohort, 15) < 1.2
    assert measure_z_scores(lambda seed: calibrate_cohort(seed, same_members=False), 10) > 1.4


@pytest.mark.slow
def test_standard_errors_allow_for_survey_weights():
    def calibrate_survey(seed):
        scenarios = sample_scenarios(1, seed)
        law = compute_exact_law(scenarios)
        design = ccnn.Gaussian(law.mean + law.std, std=1.5 * law.std)  # oversamples one side
        points = design.sample(500, seed=seed)
        survey = ccnn.Empirical(points, (law.log_prob(points) - design.log_prob(points)).exp())
        return ccnn.calibrate(NET, scenarios, survey, fixed={"rate": 1.2, "sigma0": 0.4})

    assert 0.5 < measure_z_scores(calibrate_survey) < 1.2


@pytest.mark.slow
def test_standard_errors_allow_for_an_omitted_common_factor():
    def calibrate_with_factor(seed):
        scenarios = sample_scenarios(30, seed)
        law = compute_exact_law(scenarios)
        factor = 0.1 * ccnn.Gaussian(0 * law.mean, std=1).sample(seed=seed + 100)
        points = law.sample(100, seed=seed) + factor
        return ccnn.calibrate(NET, scenarios, points, fixed={"rate": 1.2, "sigma": 0.5})

    assert 0.7 < measure_z_scores(calibrate_with_factor) < 1.35


def test_standard_errors_include_the_error_of_the_network():
    scenario = sample_scenarios(1, seed=3)
    points = compute_exact_law(scenario).sample(200_000, seed=0)
    result = ccnn.calibrate(
        ExactNet(error=0.03), scenario, points, fixed={"rate": 1.2, "sigma": 0.5}
    )
    z_score = (result.parameters["sigma0"] - 0.4) / result.standard_errors["sigma0"]
    assert 0.5 < abs(z_score) < 1.2  # sampling error alone would give 13


def test_mmd_resists_outliers_that_bias_the_likelihood():
    points = POINTS.clone()
    points[0] = 8
    result = ccnn.calibrate(NET, SCENARIOS, points, loss="mmd")
    assert (np.abs(get_estimates(result) - list(TRUTH.values())) < 3 * get_errors(result)).all()
    assert ccnn.calibrate(NET, SCENARIOS, points).parameters["sigma"] > 0.7


def test_mmd_estimate_minimises_the_public_metric():
    kernel = ccnn.LaplacianKernel(0.5)
    fixed = {"rate": 1.2, "sigma0": 0.4}
    result = ccnn.calibrate(
        NET, SCENARIOS[:4], POINTS[:, :4], loss="mmd", kernel=kernel, fixed=fixed
    )

    def compute_loss(sigma):
        law = compute_exact_law(SCENARIOS[:4].replace(parameters={"sigma": sigma}))
        return ccnn.mmd(law, POINTS[:, :4], kernel).square().sum().item()

    expected = optimize.minimize_scalar(compute_loss, bounds=RANGES["sigma"]).x
    assert result.parameters["sigma"] == pytest.approx(expected, abs=1e-3)


def test_calibration_reports_a_bound_and_an_unidentified_pair():
    net = ExactNet(RANGES | {"sigma0": (0.1, 0.3), "extra_sigma": (-0.2, 0.2)})
    result = ccnn.calibrate(net, SCENARIOS, POINTS)
    assert result.on_bound == ["sigma0"] and result.parameters["sigma0"] == 0.3
    assert result.unidentified == ["sigma", "extra_sigma"]
    assert result.correlations["sigma"]["extra_sigma"] < -0.95
    assert result.compute_intervals()["extra_sigma"] == (-0.2, 0.2)
    assert "On a bound: ['sigma0']" in repr(result) and "Not identified: ['sigma'," in repr(result)
    assert ccnn.calibrate(net, SCENARIOS, POINTS, fixed={"extra_sigma": 0}).unidentified == []


def test_fixed_values_may_differ_by_scenario():
    rates = torch.linspace(0.6, 1.9, 20, dtype=torch.float64)
    laws = compute_exact_law(SCENARIOS.replace(parameters={"rate": rates}))
    result = ccnn.calibrate(NET, SCENARIOS, laws, fixed={"rate": rates})
    assert get_estimates(result) == pytest.approx([0.5, 0.4], rel=1e-3)
    assert torch.equal(SCENARIOS.replace(parameters=result.parameters).parameters["rate"], rates)


def test_survivor_counts_give_the_binomial_estimate_of_the_hazard():
    net = ExactNet({"hazard": (0.1, 1)})
    scenario = sample_scenarios(1, hazard=0.5)
    points = compute_exact_law(scenario).sample(600, seed=0)
    assert ccnn.calibrate(net, scenario, points).unidentified == ["hazard"]
    padded = torch.cat([points, torch.full_like(points[:100], math.nan)])
    summary = {"observations": compute_exact_law(scenario), "sample_sizes": 600}
    for arguments in {"observations": points}, {"observations": padded}, summary:
        result = ccnn.calibrate(net, scenario, population_sizes=1000, **arguments)
        assert result.parameters["hazard"] == pytest.approx(-math.log(0.6), rel=1e-3)
        assert result.standard_errors["hazard"] == pytest.approx((0.4 / 600) ** 0.5, rel=0.01)
    with pytest.raises(ValueError, match="100 short"):
        ccnn.calibrate(net, scenario, points, population_sizes=500)


def test_survivor_counts_at_several_dates_are_not_counted_twice():
    scenario = sample_scenarios(1, hazard=0.5)
    lifetimes = torch.tensor(stats.expon(scale=2).ppf(np.random.default_rng(0).random(4000)))
    is_alive = lifetimes[:, None] > torch.tensor(DATES)
    points = sample_cohort(scenario, DATES, 4000, 0).where(is_alive[..., None, None], math.nan)
    net = ExactNet({"hazard": (0.1, 1)})
    result = ccnn.calibrate(net, scenario, points, DATES, population_sizes=4000)
    efficient_error = 0.5 / (~is_alive[:, -1]).sum().item() ** 0.5  # from the exact lifetimes
    assert 0.95 < result.standard_errors["hazard"] / efficient_error < 1.2
    assert abs(result.parameters["hazard"] - 0.5) < 3 * efficient_error


def make_windows(seed, stride, member_count=30):
    """Return windows of 4 steps of one long simulation, whose members' rows are shuffled."""
    generator = np.random.default_rng(seed)
    decay = math.exp(-TRUTH["rate"] / 4)
    changes = generator.normal(0, 0.5, 161)
    noise_std = TRUTH["sigma"] * math.sqrt((1 - decay**2) / (2 * TRUTH["rate"]))
    shocks = TRUTH["sigma0"] * changes * (1 - decay) * 4 / TRUTH["rate"]
    states = [generator.normal(0, 0.3, member_count)]
    for shock in shocks[1:]:
        states.append(decay * states[-1] + shock + generator.normal(0, noise_std, member_count))
    panel = pd.DataFrame(generator.permuted(states, axis=1))
    return ccnn.panel_windows(panel, pd.Series(changes), 4, stride=stride, driver_kind="changes")


@pytest.mark.slow
def test_standard_errors_allow_for_overlapping_windows():
    assert (
        0.8 < measure_z_scores(lambda seed: ccnn.calibrate(NET, make_windows(seed, 1)), 150) < 1.25
    )


def test_windows_give_the_exact_estimate_and_count_their_overlap():
    windows = make_windows(0, 1)
    result = ccnn.calibrate(NET, windows)
    log_likelihood = make_log_likelihood(windows.scenarios, windows.laws.points)
    expected, _, independent_covariance = maximise_likelihood(log_likelihood)
    assert get_estimates(result) == pytest.approx(expected, rel=1e-3)
    assert (get_errors(result) ** 2 / independent_covariance.diagonal()).mean() > 1.3
    with pytest.raises(ValueError, match="Increase `stride`"):
        ccnn.calibrate(NET, make_windows(0, 1)[:4])


COHORT = sample_cohort(SCENARIOS, DATES, 30, 0)
PACKED = COHORT.where(
    torch.arange(30).view(-1, 1, 1, 1) < torch.arange(30, 20, -1).view(-1, 1, 1), math.nan
)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observations": POINTS[:, :5]}, r"expected \(N, scenarios, d\) = \(N, 20, 1\)"),
        ({"observations": POINTS / 0}, "`observations` must be finite"),
        ({"observations": POINTS * math.nan}, "all of its values are NaN"),
        ({"observations": None}, r"calibrate\(net, windows\)"),
        ({"observations": COHORT.sort(0).values, "at": DATES}, "sorted at each date"),
        ({"observations": PACKED, "at": DATES}, "missing values last"),
        ({"observations": COHORT, "at": DATES, "sample_sizes": 30}, "summaries, not members"),
        ({"fixed": {"rates": 1}}, "unknown parameter 'rates'"),
        ({"fixed": TRUTH}, "Leave one free"),
        ({"loss": "wasserstein"}, "`loss` must be one of"),
        ({"kernel": ccnn.GaussianKernel()}, "`kernel` is for"),
        ({"scenarios": SCENARIOS.initial, "loss": "mmd"}, "unobserved shock needs"),
        ({"sample_sizes": [1, 2]}, "`sample_sizes` must be one positive number"),
        ({"population_sizes": 100}, "no absorption or killing"),
        ({"net": ExactNet({})}, "no parameter to estimate"),
    ],
)
def test_calibration_raises_on_invalid_input(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ccnn.calibrate(**{"net": NET, "scenarios": SCENARIOS, "observations": POINTS} | arguments)


def test_calibration_is_unchanged_by_inference_mode():
    arguments = NET, SCENARIOS.initial[:4], POINTS[:, :4]
    with torch.inference_mode():
        result = ccnn.calibrate(*arguments, fixed={"rate": 1.2, "sigma": 0.5})
    assert (
        result.parameters
        == ccnn.calibrate(*arguments, fixed={"rate": 1.2, "sigma": 0.5}).parameters
    )


@pytest.mark.slow
def test_fitted_network_is_within_a_fifth_of_a_standard_error_of_the_exact_estimate():
    net = ccnn.fit(PROBLEM, progress=False)
    for seed in range(10):
        scenarios = sample_scenarios(50, seed)
        points = compute_exact_law(scenarios).sample(200, seed=seed)
        expected, _, covariance = maximise_likelihood(make_log_likelihood(scenarios, points))
        differences = get_estimates(ccnn.calibrate(net, scenarios, points)) - expected
        assert np.abs(differences / np.sqrt(covariance.diagonal())).max() < 0.2
    with pytest.raises(ccnn.OutOfRangeError):
        ccnn.calibrate(net, scenarios, points, fixed={"rate": 5})
    result = ccnn.calibrate(net, make_windows(0, 4, member_count=200))
    assert (np.abs(get_estimates(result) - list(TRUTH.values())) < 3 * get_errors(result)).all()
    assert result.unidentified == []


@pytest.mark.slow
def test_intervals_cover_the_parameters_of_the_double_well():
    problem = make_double_well_family()
    net = ccnn.fit(problem, progress=False)
    generator = np.random.default_rng(0)
    is_covered = []
    for seed in range(200):
        truth = {name: generator.uniform(*ends) for name, ends in problem.parameter_ranges.items()}
        scenarios = problem.sample(50, seed).replace(parameters=truth)
        result = ccnn.calibrate(
            net, scenarios, ccnn.solve(problem.sde, scenarios).sample(200, seed=seed)
        )
        intervals = result.compute_intervals()
        is_covered.append([low <= truth[name] <= high for name, (low, high) in intervals.items()])
    coverage = np.mean(is_covered, 0)
    assert ((coverage >= 0.92) & (coverage <= 0.98)).all(), coverage


@pytest.mark.slow
def test_fitted_network_calibrates_survivors_and_their_number():
    sde = ccnn.MeanFieldSDE(
        lambda t, x, mu, trend: trend, 0.4, 0.2, parameters={"trend": 0}, lower=ccnn.Absorbing(0)
    )
    start = ccnn.Gaussian(0.6, std=0)
    problem = ccnn.Problem(sde, start, 1, 16, parameter_ranges={"trend": (-0.3, 0.3)})
    net = ccnn.fit(problem, effort=0.2, progress=False)
    scenarios = problem.sample(30, seed=1).replace(parameters={"trend": -0.1})
    law = ccnn.solve(sde, scenarios)
    uniforms = torch.rand(300, 30, generator=torch.Generator().manual_seed(0))
    points = law.sample(300, seed=0).where(
        (uniforms < law.survival_probability)[..., None], math.nan
    )
    results = [
        ccnn.calibrate(net, scenarios, points),
        ccnn.calibrate(net, scenarios, points, population_sizes=300),
        ccnn.calibrate(net, scenarios, points, loss="mmd"),
        ccnn.calibrate(net, scenarios.initial, points, population_sizes=300),
    ]
    for result in results:
        assert abs(result.parameters["trend"] + 0.1) < 3 * result.standard_errors["trend"] < 0.15
    assert results[1].standard_errors["trend"] < 0.85 * results[0].standard_errors["trend"]
    points[0, 0] = -0.1
    with pytest.raises(ValueError, match="density is 0"):
        ccnn.calibrate(net, scenarios, points)
