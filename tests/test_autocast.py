"""No public result changes under `torch.autocast`: each is compared bit for bit."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import ccnn
from ccnn import features, metrics

DATA_DIRECTORY = Path(__file__).parent / "data" / "format-1"
CENTRE = torch.tensor([100.0, 50.0])
NOISE = torch.from_numpy(np.random.default_rng(0).normal(size=(2, 30, 2))).float()
X, Y = CENTRE + 0.15 * NOISE
COVARIANCE = torch.tensor([[0.03, 0.01], [0.01, 0.02]])
LAWS = {
    "empirical": lambda: ccnn.Empirical(X),
    "weighted": lambda: ccnn.Empirical(X, NOISE[1, :, 0].exp()),
    "gaussian": lambda: ccnn.Gaussian(CENTRE, cov=COVARIANCE),
    "mixture": lambda: ccnn.GaussianMixture([0.4, 0.6], X[:2], COVARIANCE.expand(2, 2, 2)),
    "uniform": lambda: ccnn.Uniform(CENTRE - 0.3, CENTRE + 0.2),
    "grid": lambda: ccnn.GridLaw(torch.linspace(99, 101, 50), torch.hann_window(50)),
}


def assert_unchanged_by_autocast(compute):
    expected = compute()
    with torch.autocast("cpu"):
        actual = compute()
        assert torch.is_autocast_enabled("cpu")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def compute_law_outputs(law):
    x = X[:5, : law.dim]
    return {
        "moments": [law.mean, law.std, law.variance, law.covariance],
        "atoms": law.atoms(),
        "sample": law.sample(5, seed=0),
        "expect": law.expect(lambda x: (x @ torch.full((law.dim,), 0.37)).sin()),
        "cdf": [law.cdf(x), ccnn.tail_probability(law, above=x)],
        "log_prob": [] if type(law) is ccnn.Empirical else law.log_prob(x),
        "quantile": [law.quantile(0.3), ccnn.value_at_risk(law), ccnn.expected_shortfall(law)],
        "characteristic": [law.characteristic(x / 77), features.fourier_moments(law, x / 77)],
        "project": law.project([0.3, 0.7][: law.dim]).std,
        "standardised": law.standardised().covariance,
        "pairwise": ccnn.pairwise(lambda x, y: (x - y).cos(), x, law),
        "attraction": ccnn.attraction(lambda r: (-r).exp(), x, law),
        "transport_constant": metrics.transport_constant(law),
    }


@pytest.mark.parametrize("make_law", LAWS.values(), ids=LAWS)
def test_law_methods_are_unchanged_by_autocast(make_law):
    assert_unchanged_by_autocast(lambda: compute_law_outputs(make_law()))


def compute_gram(x, y):
    return (x @ y.T / 1e4).exp()


def compute_projected_difference(a, b):
    return ((a.mean - b.mean) @ CENTRE).abs()


METRICS = {
    "wasserstein": ccnn.wasserstein,
    "sliced_wasserstein": ccnn.sliced_wasserstein,
    "barron": ccnn.barron,
    "mmd": ccnn.mmd,
    "custom-kernel": partial(ccnn.mmd, kernel=compute_gram),
    "unbiased": partial(metrics.mmd_squared, kernel=compute_gram, unbiased=True),
    "gram": metrics.CustomKernel(compute_gram).gram,
    "flow": metrics.Flow(starts=2, steps=2),
    "parametric": metrics.Parametric(lambda theta, x: x @ theta, 2, starts=2, steps=2),
    "witness": lambda a, b: metrics.mmd_witness(a, b, compute_gram)(X),
    "median_length": metrics.median_length,
    "two_sample_test": lambda a, b: (
        ccnn.two_sample_test(a, b, compute_projected_difference, 5).null
    ),
    "sup_distance": lambda a, b: metrics.sup_distance(
        a[:, None], b[:, None], compute_projected_difference
    ),
    "rademacher": lambda a, b: metrics.rademacher(a, metrics.CustomKernel(compute_gram), 4),
    "dudley_bound": lambda a, b: metrics.dudley_bound(a),
    "fit_density": lambda a, b: metrics.fit_density(a, b, ccnn.GaussianKernel(0.2)).function(X),
}


@pytest.mark.parametrize("metric", METRICS.values(), ids=METRICS)
def test_metrics_are_unchanged_by_autocast(metric):
    assert_unchanged_by_autocast(lambda: metric(X, Y))


def test_features_are_unchanged_by_autocast():
    times = np.linspace(0, 1, len(X))
    assert_unchanged_by_autocast(
        lambda: [
            features.ito_lift(ccnn.signature(X, 2, "torch")),
            features.legendre_path(features.legendre(X, times, 4), times),
        ]
    )


def test_networks_are_unchanged_by_autocast():
    names = ("planar", "planar-scenarios", "conditional", "scenarios")
    planar, planar_scenarios, conditional, scenarios = (
        ccnn.load(DATA_DIRECTORY / f"{name}.safetensors") for name in names
    )
    assert_unchanged_by_autocast(
        lambda: [
            planar(planar_scenarios).covariance,
            conditional([0.1], scenarios, extrapolate=True),
            ccnn.sensitivities(conditional.law, scenarios, ccnn.value_at_risk).increments,
        ]
    )


@pytest.mark.parametrize("name", ["double_well", "ou_2d", "shimizu_yamada", "cucker_smale"])
def test_equations_are_unchanged_by_autocast(name):
    problem = getattr(ccnn.models, name)()

    def compute_laws():
        scenarios = problem.sample(2, seed=0).coarsen(10)
        laws = [ccnn.simulate(problem.sde, scenarios, 16, seed=0, quiet=True)]
        laws += [ccnn.solve(problem.sde, scenarios)] if problem.sde.dim == 1 else []
        laws += [problem.exact(scenarios)] if problem.exact else []
        return [scenarios.path, *(law.covariance for law in laws)]

    assert_unchanged_by_autocast(compute_laws)
