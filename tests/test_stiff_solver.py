"""`solve` under a strong pull, against closed forms and stationary laws."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ccnn
from ccnn.simulators.stepping.splitting import SplittingIntegrator

SIGMA, SIGMA0 = 0.5, 0.3


def sample_scenarios(sde, count=2):
    return ccnn.Problem(sde, ccnn.GaussianFamily((-1, 1), (0.2, 0.5)), 1, 100).sample(count, seed=0)


def compute_exact_law(scenarios, rate, t):
    """The law under the drift -rate (x - 1), along the piecewise linear path."""
    times = np.append(scenarios.grid[scenarios.grid < t], t)
    mean, path = scenarios.initial.mean.double(), scenarios.path_at(times).double()
    for h, increment in zip(np.diff(times), path.diff(dim=1).unbind(1)):
        level = 1 + SIGMA0 * increment / (h * rate)
        mean = level + (mean - level) * np.exp(-rate * h)
    decay = np.exp(-2 * rate * t)
    variance = scenarios.initial.variance.double() * decay + SIGMA**2 * (1 - decay) / (2 * rate)
    return ccnn.Gaussian(mean, std=variance.sqrt())


def compute_relative_error(law, expected):
    return (ccnn.wasserstein(law.to(torch.float64), expected) / expected.std[:, 0]).max()


@settings(max_examples=10)
@given(st.floats(1, 4), st.floats(-3, 0))
def test_linear_pull_matches_the_closed_form_at_any_time(rate_exponent, time_exponent):
    rate, t = 10**rate_exponent, 10**time_exponent
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: -rate * (x - 1), SIGMA, SIGMA0)
    scenarios = sample_scenarios(sde)
    law = ccnn.solve(sde, scenarios, t)
    assert compute_relative_error(law, compute_exact_law(scenarios, rate, t)) < 5e-4


@pytest.mark.parametrize("rate", [60, 10_000])
def test_output_within_the_first_steps_has_the_exact_variance(rate):
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: -rate * (x - 1), SIGMA, SIGMA0)
    scenarios = sample_scenarios(sde)
    expected = compute_exact_law(scenarios, rate, 0.05)
    assert compute_relative_error(ccnn.solve(sde, scenarios, 0.05), expected) < 5e-4


def test_particles_within_the_first_steps_have_the_exact_variance():
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: -60 * (x - 1), SIGMA, SIGMA0)
    scenarios = sample_scenarios(sde)
    particles = ccnn.simulate(sde, scenarios, 2000, at=0.05, seed=0, quiet=True)
    assert particles.std == pytest.approx(compute_exact_law(scenarios, 60, 0.05).std, rel=0.01)


def test_linear_pull_needs_no_more_steps_as_it_grows(monkeypatch):
    step_counts, initialise = [], SplittingIntegrator.__init__

    def record_steps(self, batch, grid, times, *args):
        step_counts.append(len(times) - 1)
        initialise(self, batch, grid, times, *args)

    monkeypatch.setattr(SplittingIntegrator, "__init__", record_steps)
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: -1000 * (x - 1), SIGMA, SIGMA0)
    ccnn.solve(sde, sample_scenarios(sde))
    assert max(step_counts) == 200


@pytest.mark.parametrize(
    ("drift", "sigma"),
    [
        (lambda x: -300 * x.expm1(), lambda x: 2 + 0 * x),
        (lambda x: -200 * x, lambda x: 1 + 0.8 * x.tanh()),
    ],
)
def test_nonlinear_pull_reaches_its_stationary_law(drift, sigma):
    x = torch.linspace(-1, 1, 20_001, dtype=torch.float64)
    potential = torch.cumulative_trapezoid(2 * drift(x) / sigma(x) ** 2, x)
    expected = ccnn.Empirical(x[1:, None, None], (potential - 2 * sigma(x[1:]).log()).softmax(0))
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: drift(x), lambda t, x, mu: sigma(x))
    law = ccnn.solve(sde, sample_scenarios(sde, 1), 0.2)
    assert compute_relative_error(law, expected) < 1e-3
    gaussian = ccnn.Gaussian(expected.mean, std=expected.std)
    assert compute_relative_error(gaussian, expected) > 5e-3  # so the shape is tested
