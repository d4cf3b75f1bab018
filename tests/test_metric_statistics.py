"""Bounds, the permutation test, and the fits of Theorem 2.8."""

import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from scipy import integrate, optimize, stats

import ccnn

METRICS = {
    "mmd": ccnn.mmd,
    "barron": ccnn.barron,
    "barron class": ccnn.metrics.Barron(),
    "wasserstein": ccnn.wasserstein,
    "kolmogorov": ccnn.kolmogorov,
}


@pytest.mark.parametrize("metric", METRICS.values(), ids=METRICS)
def test_two_sample_test_has_nominal_level_and_power(metric):
    samples = np.random.default_rng(0).exponential(size=(400, 22))
    p = np.array(
        [ccnn.two_sample_test(z[:9], z[9:], metric, 19, i).p_value for i, z in enumerate(samples)]
    )
    for level in (0.05, 0.25):
        low, high = stats.binom.interval(0.999, len(p), level)
        assert low * (metric is not ccnn.kolmogorov) <= (p <= level + 1e-9).sum() <= high
    result = ccnn.two_sample_test(samples[:, 0], samples[:80, 1] + 1, metric)
    assert result.p_value == 1 / 200
    assert result.statistic.item() == pytest.approx(
        metric(samples[:, 0], samples[:80, 1] + 1).item(), rel=1e-3
    )


def test_two_sample_test_counts_ties_and_raises_on_invalid_input():
    assert ccnn.two_sample_test([1, 1, 1], [1, 1]).p_value == 1
    assert ccnn.two_sample_test([[0, 1, 2]], [[1, 0, 4]], ccnn.flow_ipm, 9).p_value == 1
    with pytest.raises(ValueError, match="one sample"):
        ccnn.two_sample_test(ccnn.Gaussian(0, std=1), [1, 2])
    with pytest.raises(MemoryError, match="permutations"):
        ccnn.two_sample_test([0, 1], [1, 2], permutations=1e12)


def test_rademacher_of_kernel_matches_enumeration():
    x = np.random.default_rng(0).normal(size=(8, 3))
    kernel = ccnn.MaternKernel(2)
    gram = kernel.gram(x, x).numpy()
    signs = np.array(list(itertools.product([-1, 1], repeat=8)))
    expected = np.sqrt(((signs @ gram) * signs).sum(1)).mean() / 8
    assert ccnn.metrics.rademacher(x, kernel).item() == pytest.approx(expected)
    assert ccnn.metrics.rademacher(x, kernel, draws=100).item() == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(
    "functions",
    [ccnn.metrics.Barron(), ccnn.metrics.Flow(starts=4), ccnn.metrics.DeepBarron(starts=4)],
)
def test_rademacher_is_below_a3_bound(functions):
    x = np.random.default_rng(0).normal(size=(30, 2))
    unit = math.sqrt((x**2 + 0.5).sum()) / 30
    assert (
        0.3 * unit < ccnn.metrics.rademacher(x, functions, draws=8) < functions.constants.A3 * unit
    )


def test_dudley_bound_matches_infimum_of_its_formula():
    def compute_bound(eps):
        return 4 * eps + 12 / 20 * integrate.quad(lambda t: math.sqrt(3 / t), eps, 2)[0]

    expected = optimize.minimize_scalar(compute_bound, bounds=(1e-6, 2)).fun
    assert ccnn.metrics.dudley_bound(np.zeros(400), lambda t: 3 / t, 2).item() == pytest.approx(
        expected, rel=1e-5
    )


def test_bounds_match_their_formulas():
    law = ccnn.Gaussian(np.array([1.0, 0]), std=[1, 2])
    bounds = ccnn.metrics.SamplingBounds(law, ccnn.GaussianKernel(0.5))
    mean = 2 * math.sqrt(7 / 100)
    assert bounds.mean([100, 400]).tolist() == pytest.approx([mean, mean / 2])
    assert bounds.mean_square(100).item() == pytest.approx(4 * 5 / 100 + mean**2)
    assert bounds.tail(100, [-1, 0.8]).tolist() == pytest.approx([1, math.exp(-64 / 32)])
    assert bounds.tail(100, bounds.radius(100, 0.9) - mean).item() == pytest.approx(0.1)
    n = bounds.particles(0.05, 0.9)
    assert bounds.radius(n, 0.9) <= 0.05 < bounds.radius(n - 1, 0.9)
    dates = ccnn.metrics.SamplingBounds(law.expand(5), ccnn.GaussianKernel(0.5)).over_dates(100)
    assert dates.item() == pytest.approx(mean + 0.4 * math.sqrt(2 * math.log(5)))
    n, a, b = 50, 0.25, 0.7
    expected = 2 * (10 / n**0.5 + 8 * math.sqrt(math.log(4**a * n) / (2 * a * n))) * 2
    expected += 2 * 1.5 * 2**a / n**0.5 * (math.log(16**a * n) / (2 * a)) ** b
    assert ccnn.metrics.process_bound(
        ccnn.metrics.Barron(), n, 3, 1.5, 2, a, b
    ).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    "kernel", [ccnn.LaplacianKernel(1), ccnn.metrics.NeuralTangentKernel(), ccnn.GaussianKernel()]
)
def test_sampling_bounds_without_a1_bound_only_the_mean(kernel):
    bounds = ccnn.metrics.SamplingBounds(ccnn.Uniform(0, 1), kernel)
    assert bounds.mean(10) > 0
    with pytest.raises(ValueError, match="needs A1"):
        bounds.particles(0.1)


@pytest.mark.parametrize(
    "law",
    [
        ccnn.Gaussian(1, std=2),
        ccnn.Uniform(0, 3),
        ccnn.Empirical([0, 2]),
        ccnn.GaussianMixture([1, 1], [[-2], [2]], [[[1]], [[0.5]]]),
    ],
)
def test_transport_constant_bounds_moment_generating_function(law):
    kappa = ccnn.metrics.transport_constant(law)
    law = law.to(torch.float64)
    t = torch.linspace(-2, 2, 40).double()
    ratios = law.expect(lambda x: (t * (x - law.mean)).exp()).log() / (kappa * t).square() * 2
    assert 0.5 < ratios.max() <= 1 + 1e-6


NODES = np.linspace(-2, 2, 41)
BUMP = ccnn.GaussianKernel(0.7)


def evaluate_bump(x):
    return BUMP.gram(x, [0.5])[:, 0]


@pytest.mark.parametrize(
    ("functions", "potential"),
    [(ccnn.metrics.Barron(), torch.abs), (BUMP, lambda x: -2 * evaluate_bump(x))],
)
def test_fit_bias_potential_recovers_law_and_satisfies_inequalities(functions, potential):
    values = potential(torch.tensor(NODES)[:, None]).flatten()
    true_law = ccnn.Empirical(NODES, (-values).exp())
    exact = ccnn.metrics.fit_bias_potential(true_law, NODES, functions, tolerance=1e-6)
    assert ccnn.wasserstein(exact, true_law, 1) < 1e-4
    sample = true_law.sample(1000, seed=0)
    law = ccnn.metrics.fit_bias_potential(sample, NODES, functions)
    checks = law.check(potential)
    assert isinstance(law, ccnn.Law) and law.gap <= 1e-4
    assert list(checks) == [49, 51] and all(check.holds for check in checks.values())
    assert checks[49].left < 0.02
    torch.testing.assert_close(law.weights, (-law.function(NODES)).softmax(0))
    true_loss = potential(sample).mean() + (-values).exp().mean().log()
    assert law.loss - law.gap <= true_loss


@pytest.mark.parametrize(
    ("functions", "shape"),
    [(ccnn.metrics.Barron(), torch.abs), (BUMP, lambda x: evaluate_bump(x) / 0.42)],
)
def test_fit_density_recovers_law_and_satisfies_inequalities(functions, shape):
    values = shape(torch.tensor(NODES)[:, None]).flatten()
    true_law = ccnn.Empirical(NODES, values)
    assert ccnn.metrics.fit_density(true_law, NODES, functions).loss < 2e-4
    sample = true_law.sample(1000, seed=0)
    law = ccnn.metrics.fit_density(sample, NODES, functions)
    checks = law.check(lambda x: shape(x) / values.mean())
    assert list(checks) == [53, 54, 56] and all(check.holds for check in checks.values())
    assert law.gap <= 1e-4 and law.loss == pytest.approx(functions(law, sample).item(), rel=1e-4)
    torch.testing.assert_close(law.weights, law.function(NODES) / 41, atol=1e-7, rtol=0)
    with pytest.raises(ValueError, match="`radius`"):
        ccnn.metrics.fit_density(sample, NODES, functions, radius=0.5)


def test_fitted_law_is_saved_and_copied_as_empirical(tmp_path):
    law = ccnn.metrics.fit_bias_potential([0.0, 0.5], ccnn.Uniform(-1, 1))
    law.save(tmp_path / "law")
    for copy in (ccnn.load(tmp_path / "law"), pickle.loads(pickle.dumps(law)), law[None][0]):
        assert type(copy) is ccnn.Empirical
        torch.testing.assert_close(copy.weights, law.weights)


@pytest.mark.parametrize("fit", [ccnn.metrics.fit_bias_potential, ccnn.metrics.fit_density])
def test_fit_with_too_few_rounds_raises(fit):
    with pytest.raises(ValueError, match="`rounds`"):
        fit(np.random.default_rng(0).normal(size=50) / 2, NODES, rounds=2)


def test_two_sample_test_with_shared_outlier_has_no_false_ties():
    x, y = np.r_[np.arange(20.0), 1e9], np.r_[np.arange(20.0) + 30, 1e9]
    result = ccnn.two_sample_test(x, y, ccnn.wasserstein)
    assert 0.35 < result.p_value < 0.65  # only the splits that pair the outliers are farther
