"""Error bounds, starts from samples, and rollouts, against the solver and closed forms."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import ccnn
from ccnn.training.augmentation import augment_paths

FAMILY = ccnn.GaussianFamily(mean=(-0.5, 0.5), std=(0.3, 0.6))
SDE = ccnn.MeanFieldSDE(lambda t, x, mu: 0.3 * (mu.mean - x) - x.tanh(), 0.5, 0.3)
PROBLEM = ccnn.Problem(SDE, FAMILY, horizon=1, steps=40)


@pytest.fixture(scope="module")
def default_net():
    return ccnn.fit(PROBLEM, progress=False)


def measure_errors(net, sde, scenarios, at=None):
    return ccnn.wasserstein(net(scenarios, at), ccnn.solve(sde, scenarios, at))


def sample_starts(point_count, count=60, problem=PROBLEM):
    scenarios = problem.sample(count, seed=point_count)
    return scenarios.replace(initial=ccnn.Empirical(scenarios.initial.sample(point_count, seed=1)))


def test_a_default_network_bounds_its_errors_and_accepts_samples(default_net, tmp_path):
    default_net.save(tmp_path / "net")
    net = ccnn.load(tmp_path / "net")
    scenarios = PROBLEM.sample(300, seed=1)
    errors = measure_errors(net, SDE, scenarios)
    ratios = net.estimate_error(scenarios) / errors
    assert (ratios >= 1).float().mean() >= 0.93 and ratios.median() < 3
    assert 0.4 < (net.estimate_error(scenarios, confidence=0.5) >= errors).float().mean() < 0.7
    assert 0.5 < net.report["percentile_99"] / errors.quantile(0.99) < 2

    for point_count in (100, 5000):
        observed = sample_starts(point_count)
        observed = observed[~net.outside(observed)]
        errors = measure_errors(net, SDE, observed)
        assert (errors < 0.01 * net(observed).std[:, 0]).sum() >= 54
        assert (errors <= net.estimate_error(observed)).float().mean() >= 0.9

    peaks = ccnn.GaussianMixture([0.5, 0.5], [[-0.4], [0.4]], [[[0.02]], [[0.02]]])
    with pytest.raises(ccnn.OutOfRangeError, match="initial_shape"):
        net(scenarios[0].replace(initial=ccnn.Empirical(peaks.sample(200, seed=0))))


@pytest.mark.slow
def test_the_bound_covers_large_shocks(default_net):
    large = augment_paths(PROBLEM.sample(300, seed=2), 1, seed=0, every=1)
    large = large[~default_net.outside(large)]
    errors = measure_errors(default_net, SDE, large)
    assert (errors <= default_net.estimate_error(large)).float().mean() >= 0.87


@pytest.mark.slow
def test_a_linear_equation_stays_gaussian_and_accepts_samples():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: 0.5 * (mu.mean - x), 0.4, 0.3)
    problem = ccnn.Problem(sde, ccnn.GaussianFamily(mean=(-0.5, 0.5), std=0.5), 1, 40)
    net = ccnn.fit(problem, progress=False)
    assert net(problem.sample(1, seed=0)).weights.shape == (1, 1)
    scenarios = sample_starts(100, count=20, problem=problem)
    points, decay = scenarios.initial.points.movedim(0, 1), np.exp(-0.5)
    centres = scenarios.initial.mean[:, None]
    means = centres + decay * (points - centres) + 0.3 * scenarios.path[:, -1:]
    variances = torch.full((20, 100, 1, 1), 0.16 * (1 - decay**2))
    exact = ccnn.GaussianMixture(torch.ones(20, 100) / 100, means, variances)
    assert (ccnn.wasserstein(net(scenarios), exact) / exact.std[:, 0]).mean() < 0.005


@pytest.mark.slow
def test_a_network_for_all_times_accepts_samples_after_its_first_steps():
    net = ccnn.fit(PROBLEM, at="all", progress=False)
    observed, times = sample_starts(100, count=100), [0.05, 0.3, 1]
    observed = observed[~net.outside(observed, times)]
    errors = measure_errors(net, SDE, observed, times)
    assert (errors[1:] < 0.01 * net(observed, times).std[1:, :, 0]).sum(1).min() >= 90
    assert (errors <= net.estimate_error(observed, times)).float().mean(1).min() >= 0.85
    assert not net.outside(PROBLEM.sample(5, seed=0), 0.01).any()
    with pytest.raises(ccnn.OutOfRangeError, match=r"not accurate before t = 0\.05"):
        net(observed, 0.01)


@pytest.mark.slow
def test_a_network_with_a_barrier_and_a_factor_accepts_samples():
    level = ccnn.CommonFactor(0.0, drift=lambda t, y, mu: mu.mean - 1.5 - y, sigma0=0.1)
    sde = ccnn.MeanFieldSDE(
        lambda t, x, mu, level: 0.3 * level - 0.2 * x,
        0.5,
        0.3,
        lower=ccnn.Absorbing(0.0),
        factors={"level": level},
    )
    problem = ccnn.Problem(sde, ccnn.GaussianFamily(mean=(1.1, 1.8), std=(0.25, 0.45)), 1, 40)
    net = ccnn.fit(problem, progress=False)
    observed = sample_starts(100, count=100, problem=problem)
    observed = observed[(observed.initial.points > 0).all(0)[:, 0] & ~net.outside(observed)]
    actual, expected = net(observed), ccnn.solve(sde, observed)
    assert (ccnn.wasserstein(actual, expected) < 0.01 * expected.std[:, 0]).sum() >= 85
    assert (actual.survival_probability - expected.survival_probability).abs().mean() < 0.003
    factor_errors = actual.factors["level"] - expected.factors["level"]
    assert factor_errors.abs().mean() < 0.03 * expected.factors["level"].std()


def test_a_network_that_has_not_learned_samples_says_so(fitted_double_well):
    problem, net = fitted_double_well
    with pytest.raises(ccnn.OutOfRangeError, match="has not learned starts that are samples"):
        net(sample_starts(100, count=5, problem=problem))
    scenarios = problem.sample(5, seed=0)
    with pytest.raises(ccnn.OutOfRangeError, match=r"extrapolate=True`\.$"):
        net(scenarios.replace(initial=ccnn.Uniform(-0.8, 0.8)))


def test_validate_reports_the_coverage(fitted_double_well):
    problem, net = fitted_double_well
    report = ccnn.validate(net, problem, count=100)
    expected = report.errors <= net.estimate_error(report.scenarios)
    assert report.coverage == pytest.approx(expected.float().mean().item())
    assert report.coverage > 0.85 and "bound covers" in repr(report)


def test_estimate_error_names_what_it_cannot_do(fitted_double_well):
    problem, net = fitted_double_well
    scenarios = problem.sample(2, seed=0)
    with pytest.raises(ValueError, match="`confidence` must be above 0 and at most"):
        net.estimate_error(scenarios, confidence=95)
    with pytest.raises(ccnn.OutOfRangeError):
        net.estimate_error(scenarios.replace(path=10 * scenarios.path))
    old = ccnn.load(Path(__file__).parent / "data" / "format-3" / "tied.safetensors")
    with pytest.raises(ValueError, match="no error bound"):
        old.estimate_error(ccnn.Scenarios(scenarios.initial, [0, 0], [0, old.horizon]))


def make_reverting_problem(horizon, steps):
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: -x, 0.4, 0.3)
    return ccnn.Problem(sde, FAMILY, horizon, steps)


def compute_reverting_law(scenarios, t):
    """Return the closed form on a piecewise-linear path."""
    grid = np.union1d(scenarios.grid[scenarios.grid < t], [t])
    weights = np.diff(np.exp(grid - t)) / np.diff(grid)
    shock = scenarios.regrid(grid).path.diff(dim=1).mT @ torch.tensor(weights).float()
    variance = (scenarios.initial.variance - 0.08) * np.exp(-2 * t) + 0.08
    return ccnn.Gaussian(scenarios.initial.mean * np.exp(-t) + 0.3 * shock, std=variance.sqrt())


@pytest.mark.parametrize(
    ("at", "times"),
    [(None, [15, 0.5, 4]), pytest.param("all", [7.3, 0.2, 4], marks=pytest.mark.slow)],
)
def test_a_rollout_matches_the_closed_form(at, times, tmp_path):
    net = ccnn.fit(make_reverting_problem(0.5, 20), effort=0.1, at=at, rollout=True, progress=False)
    net.save(tmp_path / "net")
    scenarios = make_reverting_problem(15, 700).sample(8, seed=1)  # horizons end between steps
    laws = ccnn.rollout(ccnn.load(tmp_path / "net"), scenarios, at=times)
    for law, t in zip(laws, times):
        expected = compute_reverting_law(scenarios, t)
        assert (ccnn.wasserstein(law, expected) / expected.std[:, 0]).mean() < 0.01
    assert_close(ccnn.rollout(net, scenarios, at=4).mean, laws[2].mean)
    with pytest.raises(ccnn.OutOfRangeError, match="In the horizon from t = "):
        ccnn.rollout(
            net, scenarios.replace(path=scenarios.path + 2 * scenarios.times[:, None] ** 2)
        )
    if at is None:
        with pytest.raises(ValueError, match="positive multiple"):
            ccnn.rollout(net, scenarios, at=1.2)


@pytest.mark.slow
def test_a_rollout_of_gaussian_laws_ignores_the_noise_in_their_shape():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu, rate: -rate * x, 0.4, 0.3, parameters={"rate": 1.0})
    short, long = (
        ccnn.Problem(sde, FAMILY, horizon, 20 * horizon, parameter_ranges={"rate": (0.5, 1.5)})
        for horizon in (1, 100)
    )
    net = ccnn.fit(short, effort=0.1, rollout=True, progress=False)
    scenarios = long.sample(100, seed=1)
    stationary_std = 0.4 / (2 * scenarios.parameters["rate"]).sqrt()
    assert_close(ccnn.rollout(net, scenarios).std[:, 0], stationary_std, rtol=0.03, atol=0)


def test_rollout_rejects_what_it_cannot_chain(fitted_double_well):
    problem, net = fitted_double_well
    with pytest.raises(ValueError, match="rollout=True"):
        ccnn.rollout(net, problem.sample(1, seed=0))
    forced = ccnn.MeanFieldSDE(lambda t, x, mu: t.sin() - x, 0.4, 0.3)
    with pytest.raises(ValueError, match="do not read `t`"):
        ccnn.fit(ccnn.Problem(forced, FAMILY, 1, 20), rollout=True)
