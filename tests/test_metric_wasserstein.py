"""Wasserstein distances, against POT, adaptive quadrature and closed forms."""

import math

import numpy as np
import ot
import pytest
import torch
from scipy import integrate, optimize, special

import ccnn
from ccnn.metrics.quantile_integrals import integrate_on_cells


def as_float64(values):
    return torch.tensor(values, dtype=torch.float64)


def make_mixture(weights, means, stds):
    weights, means, stds = (torch.as_tensor(v, dtype=torch.float64) for v in (weights, means, stds))
    return ccnn.GaussianMixture(weights, means[..., None], stds[..., None, None] ** 2)


def make_grid_law(law, low, high, count):
    nodes = torch.linspace(low, high, count, dtype=torch.float64)
    return ccnn.GridLaw(nodes, law.log_prob(nodes).exp())


def integrate_wasserstein(first, second, p):
    """Return W_p between two mixtures, each given as weights, means and standard deviations."""

    def compute_quantile(u, w, m, s):
        cdf = lambda x: np.dot(w, special.ndtr((x - np.array(m)) / s)) - u  # noqa: E731
        return optimize.brentq(cdf, -1e3, 1e3, xtol=1e-12)

    jumps = sorted({*np.cumsum(first[0])[:-1], *np.cumsum(second[0])[:-1]})
    integrand = lambda u: abs(compute_quantile(u, *first) - compute_quantile(u, *second)) ** p  # noqa: E731
    return integrate.quad(integrand, 0, 1, points=jumps, epsrel=1e-6, limit=200)[0] ** (1 / p)


def test_w2_of_sample_and_mixture_matches_oracle(oracles):
    case = oracles["w2_sample_vs_mixture"]
    law = make_mixture(*(case["inputs"][key] for key in ("weights", "means", "sds")))
    for pair in ((case["inputs"]["x"], law), (law, case["inputs"]["x"])):
        assert ccnn.wasserstein(*pair).item() == pytest.approx(case["expected"], rel=1e-10)


@pytest.mark.parametrize("p", [1, 2, 3.5])
@pytest.mark.parametrize("sizes", [(9, 9), (1, 7), (12, 8)])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dim", [1, 3])
def test_wasserstein_of_samples_matches_linear_programming(p, sizes, weighted, dim):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(sizes[0], 2, 1, dim)), rng.normal(size=(sizes[1], 3, dim))
    u, v = (rng.dirichlet(np.ones(n)) if weighted else None for n in sizes)
    actual = ccnn.wasserstein(ccnn.Empirical(x, u), ccnn.Empirical(y, v), p)
    assert actual.shape == (2, 3)
    for i, j in np.ndindex(2, 3):
        cost = ot.dist(x[:, i, 0], y[:, j], "euclidean") ** p
        expected = ot.emd2(*(w if weighted else [] for w in (u, v)), cost) ** (1 / p)
        assert actual[i, j].item() == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (([0.3, 0.7], [-1, 0.5], [0.4, 0.6]), ([0.5, 0.5], [-0.5, 1], [1, 0.2])),
        (([0.3, 0.7], [-100, 100], [1, 1]), ([0.3001, 0.6999], [-100, 100], [1, 1])),
        (([0.95, 0.05], [-3, 3], [0.3, 0.3]), ([0.94, 0.06], [-3, 3.1], [0.3, 0.4])),
        (
            ([0.2] * 5, range(5), [0.1] * 5),
            ([0.201, 0.199, 0.2, 0.1998, 0.2002], range(5), [0.1] * 5),
        ),
    ],
)
def test_wasserstein_of_mixtures_and_grids_matches_adaptive_quadrature(first, second, p):
    expected = integrate_wasserstein(first, second, p)
    a, b = make_mixture(*first), make_mixture(*second)
    assert ccnn.wasserstein(a, b, p).item() == pytest.approx(expected, rel=1e-5)
    grids = [make_grid_law(law, min(first[1]) - 8, max(first[1]) + 8, 8000) for law in (a, b)]
    assert ccnn.wasserstein(a, grids[1], p).item() == pytest.approx(expected, rel=1e-3)
    assert ccnn.wasserstein(*grids, p).item() == pytest.approx(expected, rel=1e-3)


def test_w2_of_grid_law_resolves_small_distances():
    law = make_mixture([0.3, 0.7], [-1, 0.5], [0.4, 0.6])
    grid = make_grid_law(law, -5, 5, 400)
    assert ccnn.wasserstein(law, grid) < 1e-6
    shifted = make_mixture([0.3, 0.7], [-1 + 1e-5, 0.5 + 1e-5], [0.4, 0.6])
    assert ccnn.wasserstein(shifted, grid).item() == pytest.approx(1e-5, rel=0.01)


def test_wasserstein_matches_closed_forms():
    unit, normal = ccnn.Uniform(as_float64(0), 1), ccnn.Gaussian(as_float64(0), std=1)
    assert ccnn.wasserstein(unit, [0.25, 0.75]).item() == pytest.approx(48**-0.5, rel=1e-8)
    expected = math.sqrt(4 / 3 - 1 / math.sqrt(math.pi))
    assert ccnn.wasserstein(unit, normal).item() == pytest.approx(expected, rel=1e-8)
    assert ccnn.wasserstein(normal, [0], 1).item() == pytest.approx((2 / math.pi) ** 0.5, rel=1e-8)
    diracs = make_mixture([0.25, 0.75], [0, 2], [0, 0])
    assert ccnn.wasserstein(diracs, [0, 2]).item() == pytest.approx(1, rel=1e-8)
    assert ccnn.wasserstein(diracs, [0, 2], 1).item() == pytest.approx(0.5, rel=1e-8)
    means = np.array([[0.0, 1], [2, 0]])
    covs = np.array([[[2, 1], [1, 3.0]], [[1, -0.5], [-0.5, 1]]])
    actual = ccnn.wasserstein(*ccnn.Gaussian(means, cov=covs))
    assert actual.item() == pytest.approx(ot.gaussian.bures_wasserstein_distance(*means, *covs))


@pytest.mark.parametrize("offset", [1, 50])
@pytest.mark.parametrize("kind", ["empirical", "mixture", "grid"])
def test_w2_gradients_of_mixture_match_finite_differences(offset, kind):
    other = make_mixture([0.4, 0.6], [-offset, offset + 0.3], [0.5, 0.7])
    other = {
        "empirical": other.sample(9, 0),
        "mixture": other,
        "grid": make_grid_law(other, -56, 56, 2000),
    }
    inputs = [as_float64(v).requires_grad_() for v in ([0.3, 0.7], [-offset, offset], [0.4, 0.6])]
    distance = lambda *v: ccnn.wasserstein(make_mixture(*v), other[kind])  # noqa: E731
    assert torch.autograd.gradcheck(distance, inputs, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("dim", [1, 2])
def test_w2_gradients_of_weighted_samples_match_finite_differences(dim):
    rng = np.random.default_rng(1)
    inputs = [as_float64(rng.uniform(0.1, 1, shape)).requires_grad_() for shape in ((5, dim), 5)]
    other = rng.normal(size=(4, dim))
    assert torch.autograd.gradcheck(lambda *v: ccnn.wasserstein(ccnn.Empirical(*v), other), inputs)


def test_sliced_matches_pot_on_even_angles_and_broadcasts():
    rng = np.random.default_rng(2)
    x, y = rng.normal(size=(30, 16, 2)), rng.normal(size=(20, 2))
    angles = np.arange(16) * np.pi / 16
    lines = np.stack([np.cos(angles), np.sin(angles)])
    expected = [ot.sliced_wasserstein_distance(x[:, i], y, projections=lines) for i in range(16)]
    np.testing.assert_allclose(ccnn.sliced_wasserstein(x, y, directions=16), expected)
    np.testing.assert_allclose(ccnn.sliced_wasserstein(x, y, directions=3 * lines.T), expected)


def test_sliced_w2_of_translation_is_exact_with_complete_frames():
    origin, shifted = ccnn.Gaussian(torch.zeros(8), std=1), ccnn.Gaussian(torch.ones(8), std=1)
    assert ccnn.sliced_wasserstein(origin, shifted).item() == pytest.approx(1, rel=1e-6)


@pytest.mark.parametrize("dim", [3, 10, 100])
def test_sliced_w2_defaults_to_complete_frames(dim):
    origin, shifted = (ccnn.Gaussian(s * torch.eye(dim)[0], std=1) for s in (0, 1))
    assert ccnn.sliced_wasserstein(origin, shifted).item() == pytest.approx(dim**-0.5, rel=1e-6)


@pytest.mark.parametrize("p", [1, 2, 10])
def test_wasserstein_with_outlier_keeps_its_accuracy(p):
    x, y = np.random.default_rng(0).normal(size=(2, 39, 2))
    outlier = np.full((1, 2), 1e12)
    expected = ccnn.wasserstein(x, y, p).item()
    weightless = ccnn.Empirical(np.r_[x, outlier], [1] * 39 + [0])
    assert ccnn.wasserstein(weightless, y, p).item() == pytest.approx(expected)
    shared = ccnn.wasserstein(np.r_[x, outlier], np.r_[outlier, y], p).item()
    assert shared == pytest.approx(expected * (39 / 40) ** (1 / p))
    with pytest.raises(ValueError, match="from 1 to 10"):
        ccnn.wasserstein(x, y, 50)


def test_metrics_accept_large_and_empty_batches():
    x, y = np.random.default_rng(0).normal(size=(2, 4000, 3, 50, 1))
    expected = np.sqrt(((np.sort(x, 0) - np.sort(y, 0)) ** 2).mean(0))[..., 0]
    np.testing.assert_allclose(ccnn.wasserstein(x, y), expected)
    for metric in (ccnn.wasserstein, ccnn.mmd, ccnn.barron):
        assert metric(x[:, :0], y[:, 0]).shape == (0, 50)


def sum_over_fine_cells(grid, weights, means, stds, p):
    """Return W_p by the midpoint rule on 200,000 cells, with the mixture's CDF tabulated."""
    x = np.linspace(grid.points[0].item() - 0.2, grid.points[-1].item() + 0.2, 400_001)
    levels = grid.cdf(x).numpy()[:, 0]
    y = np.linspace(-12, 12, 400_001)
    cdf = special.ndtr((y[:, None] - means) / stds) @ weights
    quantiles = np.interp(levels[1::2], cdf, y)
    return (np.diff(levels[::2]) @ abs(x[1::2] - quantiles) ** p) ** (1 / p)


@pytest.mark.parametrize("p", [2, 3])
def test_grid_rule_and_adaptive_rule_share_a_batch_and_match_brute_force(p):
    grid = make_grid_law(make_mixture([0.3, 0.7], [-1, 0.5], [0.4, 0.6]), -4, 4.5, 400)
    weights = np.array([[0.301, 0.699], [0.3, 0.7], [0.5, 0.5]])
    means = np.array([[-1, 0.501], [-4, 4], [0, 1]])
    stds = np.array([[0.401, 0.6], [0.6, 0.6], [0.7, 0.8]])
    mixtures = make_mixture(weights, means, stds)
    assert integrate_on_cells(grid.expand(3), mixtures, p).isfinite().tolist() == [
        True,
        False,
        True,
    ]
    expected = [sum_over_fine_cells(grid, *row, p) for row in zip(weights, means, stds)]
    np.testing.assert_allclose(ccnn.wasserstein(mixtures, grid, p), expected, rtol=1e-5)


def test_w2_to_a_grid_counts_a_distant_component_below_its_first_level():
    grid = make_grid_law(make_mixture([1.0], [0], [1]), -6, 6, 400)
    mixture = make_mixture([1e-11, 1], [-1e4, 0.01], [1, 1])
    expected = math.sqrt(1e-11 * (1e4 - 6) ** 2 + 0.01**2)
    assert ccnn.wasserstein(mixture, grid).item() == pytest.approx(expected, rel=1e-3)


def test_adaptive_rule_resolves_ripples_on_a_flat_density():
    x = torch.linspace(-5, 5, 600, dtype=torch.float64)[:, None, None]
    means = torch.linspace(-1.5, 1.5, 4, dtype=torch.float64)
    mixture = make_mixture([1] * 4, means, [0.5] * 4)
    frequencies = torch.linspace(15, 40, 12)
    ripples = 1 + 0.01 * (x[..., 0] * frequencies).sin()
    grids = ccnn.GridLaw(x.expand(-1, 12, 1), mixture.log_prob(x).exp() * ripples)
    levels = torch.special.ndtr(torch.linspace(-7.5, 7.5, 30_000, dtype=torch.float64))
    squares = (grids.quantile(levels)[..., 0] - mixture.quantile(levels)).square()
    expected = torch.trapezoid(squares, levels, dim=0).sqrt()
    means.requires_grad_()  # a derivative selects the adaptive rule
    actual = ccnn.wasserstein(make_mixture([1] * 4, means, [0.5] * 4), grids)
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=0)
