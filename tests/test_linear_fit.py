"""Linear equations: the moment solver, and regression in many dimensions."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import ccnn
from ccnn.simulators.moments import integrate_moments, solve_moments
from ccnn.simulators.reference import compute_reference_laws

HORIZON = np.array([1.0])


def sample_scenario(sde, std=0.3, steps=1):
    initial = ccnn.Gaussian(torch.ones(sde.dim), std=std)
    return ccnn.Problem(sde, initial, 1, steps).sample(1, seed=0)


def compute_lyapunov_covariance(matrix, noise, std):
    """Return the covariance at time 1, by Van Loan's formula."""
    blocks = torch.block_diag(-matrix, matrix.T)
    blocks[: len(matrix), len(matrix) :] = noise @ noise.T
    upper, lower = blocks.matrix_exp()[:, len(matrix) :].chunk(2)
    return std**2 * lower.T @ lower + lower.T @ upper


@settings(max_examples=4)
@given(st.integers(2, 12), st.integers(1, 3), st.sampled_from([0.0, 0.3]), st.integers(0, 99))
def test_moments_match_the_lyapunov_equation(dim, noise_count, std, seed):
    values = torch.randn(dim, dim + noise_count, generator=torch.Generator().manual_seed(seed))
    matrix, noise = (values / dim**0.5).split([dim, noise_count], 1)
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: x @ matrix.T.to(x), noise, dim=dim)
    law = integrate_moments(sde, sample_scenario(sde, std), HORIZON, step_count=16)[0, 0]
    expected = compute_lyapunov_covariance(matrix, noise, std)
    assert (law.covariance - expected).norm() < 1e-3 * expected.norm()
    assert_close(law.mean, matrix.matrix_exp().sum(1), atol=1e-3, rtol=1e-3)


def test_error_is_of_order_three():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: -x, 1.0, dim=2)
    scenario, expected = sample_scenario(sde, 0.5).to(torch.float64), 0.5 - math.exp(-2) / 4
    laws = [integrate_moments(sde, scenario, HORIZON, count) for count in (8, 16)]
    coarse, fine = ((law.variance - expected).abs().max() for law in laws)
    assert math.log2(coarse / fine) == pytest.approx(3, abs=0.25)


def test_sigma_that_reads_the_law_matches_the_variance_equation():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: -x, ccnn.Diagonal(lambda t, x, mu: 2 * mu.std), dim=3)
    law, _ = solve_moments(sde, sample_scenario(sde), np.array([0.333, 1]))
    assert_close(law.std[:, 0, 0], 0.3 * torch.tensor([0.333, 1]).exp(), atol=0, rtol=1e-3)


@pytest.mark.parametrize(
    ("drift", "expected"),
    [
        (lambda t, x, mu: mu.expect(lambda y: (y - mu.mean) ** 4) + 0 * x, 1 + 3 * 0.5**4),
        (lambda t, x, mu: x.std(0) + 0 * x, 1.5),
    ],
)
def test_drift_that_reads_more_than_two_moments_gets_particles(drift, expected):
    sde = ccnn.MeanFieldSDE(drift, 0, dim=3)
    laws, _ = compute_reference_laws(sde, sample_scenario(sde, 0.5), HORIZON, 0)
    assert laws.mean.mean().item() == pytest.approx(expected, abs=0.02)


@pytest.mark.slow
def test_fit_learns_the_correlations_in_ten_dimensions():
    problem = ccnn.models.ou_10d()
    net, scenarios = ccnn.fit(problem, effort=0.1, progress=False), problem.sample(16, seed=1)
    actual, expected = net(scenarios, extrapolate=True), problem.exact(scenarios)
    assert (actual.covariance - expected.covariance).abs().max() < 1e-3
    assert (actual.mean - expected.mean).abs().max() < 1e-3
