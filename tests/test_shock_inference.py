"""`infer_common_noise` against the exact Gaussian posterior, and against brute force."""

import numpy as np
import pytest
import torch
from exact_network import (
    TRUTH,
    ExactNet,
    compute_exact_law,
    compute_responses,
    sample_cohort,
    sample_scenarios,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import ccnn

NET = ExactNet()
DATES = np.linspace(0.1, 1, 10)


def compute_gain(dates, grid, noise_variances, rate=TRUTH["rate"], sigma0=TRUTH["sigma0"]):
    """Return the maps from standard increments to the means and to the path, and Kalman's gain."""
    scales = torch.tensor(np.diff(grid) ** 0.5)
    responses = (
        sigma0 * scales * compute_responses(torch.tensor([rate]), torch.tensor(dates), grid)[:, 0]
    )
    gain = responses.T @ (responses @ responses.T + noise_variances.diag()).inverse()
    return responses, scales.expand(len(scales), -1).tril(), gain


def assert_matches_exact_posterior(posterior, calm_law, points, dates, tolerance, **parameters):
    variances = calm_law.variance.flatten().double() / len(points)
    responses, to_path, gain = compute_gain(
        dates, posterior.scenarios.grid, variances, **parameters
    )
    mean = to_path @ gain @ (points.mean(0) - calm_law.mean).flatten().double()
    std = (to_path @ (to_path.T - gain @ responses @ to_path.T)).diagonal().sqrt()
    assert ((posterior.path[0, 1:, 0] - mean) / std).abs().max() < tolerance
    assert (posterior.std[0, 1:, 0] / std - 1).abs().max() < tolerance


@settings(max_examples=5)
@given(st.sets(st.integers(1, 37), min_size=1, max_size=4), st.sampled_from([1, 30, 5000]))
def test_posterior_matches_the_exact_gaussian_posterior(indices, point_count):
    dates = np.array(sorted(indices)) / 37
    truth = sample_scenarios(1, seed=len(indices))
    points = compute_exact_law(truth, dates).sample(point_count, seed=0)
    posterior = ccnn.infer_common_noise(
        NET, truth.initial, points, dates, steps=20, same_members=False
    )
    calm_law = compute_exact_law(truth.replace(path=0 * truth.path), dates)
    assert_matches_exact_posterior(posterior, calm_law, points, dates, 0.01)


def test_posterior_deviation_is_the_true_error_for_the_same_members():
    truth = sample_scenarios(1, sigma0=0.8)
    points = sample_cohort(truth, DATES, 600, 0)
    options = {"parameters": {"sigma0": 0.8}, "steps": 10}
    posterior = ccnn.infer_common_noise(NET, truth.initial, points, DATES, **options)
    variances = compute_exact_law(truth, DATES).variance.flatten() / 600
    dates = torch.tensor(DATES)
    earlier = torch.arange(10).minimum(torch.arange(10)[:, None])
    noise = variances[earlier] * (-TRUTH["rate"] * (dates - dates[:, None]).abs()).exp()
    responses, to_path, gain = compute_gain(DATES, posterior.scenarios.grid, variances, sigma0=0.8)
    residual = torch.eye(10) - gain @ responses
    covariance = to_path @ (residual @ residual.T + gain @ noise @ gain.T) @ to_path.T
    expected = covariance.diagonal().sqrt()
    assert_close(posterior.std[0, 1:, 0], expected, rtol=0.08, atol=0)
    increments = posterior.sample(500, seed=0).path[:, 1:, 0].diff()
    assert_close(
        increments.std(0), covariance.diff().diff(dim=0).diagonal().sqrt(), rtol=0.15, atol=0
    )


def test_samples_and_bands_follow_each_scenario():
    truth = sample_scenarios(2, seed=1, rate=[0.6, 1.9])
    points = compute_exact_law(truth).sample(100, seed=0)
    posterior = ccnn.infer_common_noise(
        NET, truth.initial, points, parameters=truth.parameters, steps=10
    )
    samples = posterior.sample(1000, seed=0)
    paths = samples.path.unflatten(0, (2, 1000))
    assert_close(paths.mean(1), posterior.path, atol=0.06, rtol=0)
    assert_close(paths.std(1), posterior.std, atol=0, rtol=0.1)
    low, high = (limit[:, None, 1:] for limit in posterior.compute_band(0.8))
    assert ((low < paths[:, :, 1:]) & (paths[:, :, 1:] < high)).double().mean() == pytest.approx(
        0.8, abs=0.03
    )
    assert samples.parameters["rate"][[999, 1000]].tolist() == pytest.approx([0.6, 1.9])
    assert torch.equal(posterior.sample(3, seed=1).path, posterior.sample(3, seed=1).path)


class SquaredShockNet(ExactNet):
    """The mean is the square of the shock's last value, so the posterior has two modes."""

    def forward(self, scenarios, at=None, extrapolate=False):
        return ccnn.Gaussian(scenarios.path[None, :, -1].square(), std=1)


def test_posterior_keeps_both_modes_of_a_symmetric_model():
    points = ccnn.Gaussian(2.0, std=1).sample(50, seed=0)
    posterior = ccnn.infer_common_noise(SquaredShockNet(), ccnn.Gaussian(0, std=1), points, steps=4)
    values = torch.linspace(-4, 4, 2001)
    weights = (-25 * (values**2 - points.mean()) ** 2 - values**2 / 2).softmax(0)
    assert posterior.std[0, -1].item() == pytest.approx(
        (weights @ values**2).sqrt().item(), rel=0.05
    )
    assert posterior.sample(200, seed=0).path[:, -1].abs().min() > 1


def test_posterior_of_a_fitted_double_well_matches_brute_force(fitted_double_well):
    problem, net = fitted_double_well
    truth = problem.sample(1, seed=1)
    points = ccnn.solve(problem.sde, truth).sample(20, seed=0)
    posterior = ccnn.infer_common_noise(net, truth.initial, points, steps=20)
    prior = problem.sample(10_000, seed=2).replace(initial=truth.initial).coarsen(10)
    weights = net(prior, extrapolate=True).log_prob(points).sum(0).softmax(0)
    paths = prior.path[:, 1:, 0]
    std = (weights @ (paths - weights @ paths).square()).sqrt()
    assert ((posterior.path[0, 1:, 0] - weights @ paths) / std).abs().max() < 0.15
    assert (posterior.std[0, 1:, 0] / std - 1).abs().max() < 0.1
    with pytest.raises(ccnn.OutOfRangeError):
        ccnn.infer_common_noise(net, ccnn.Gaussian(5, std=0.4), points)
    with pytest.raises(ValueError, match='at="all"'):
        ccnn.infer_common_noise(net, truth.initial, points, at=1)


def test_posterior_has_no_silent_derivative():
    points = torch.zeros(5, 1, requires_grad=True)
    posterior = ccnn.infer_common_noise(NET, ccnn.Gaussian(0, std=0.4), points, steps=2)
    with pytest.raises(RuntimeError, match="has no derivative"):
        posterior.path.sum().backward()
    with pytest.raises(ValueError, match="Write 95% as"):
        posterior.compute_band(95)


@pytest.mark.slow
def test_fitted_shimizu_yamada_posterior_is_within_five_percent():
    problem = ccnn.models.shimizu_yamada()
    net = ccnn.fit(problem, at="all", progress=False)
    dates = 2 * DATES
    for seed in range(5):
        truth = problem.sample(1, seed=seed)
        points = problem.exact(truth, dates).sample(200, seed=seed)
        posterior = ccnn.infer_common_noise(net, truth.initial, points, dates)
        calm_law = problem.exact(truth.replace(path=0 * truth.path), dates)
        assert_matches_exact_posterior(
            posterior, calm_law, points, dates, 0.05, rate=1.5, sigma0=0.5
        )
