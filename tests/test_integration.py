"""`expect` on non-smooth functions, and its gradients, against closed forms."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from torch.testing import assert_close

import ccnn

STRIKES = torch.tensor([-1.0, 0.0, 0.3, 2.5], dtype=torch.float64)


def make_leaf_tensors(*values):
    return [torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in values]


def make_mixture(weights, means, stds):
    return ccnn.GaussianMixture(weights, means[..., None], stds[..., None, None] ** 2)


def make_grid_law(shift, scale, cubic=0.0):
    z = torch.linspace(-7, 7, 141, dtype=torch.float64)
    return ccnn.GridLaw(shift + scale * (z + cubic * z**3), (-(z**2) / 2).exp())


KINDS = {
    "gaussian": (lambda m, s: ccnn.Gaussian(m, std=s), ([[0.0], [0.7]], [[1.0], [0.2]])),
    "mixture": (make_mixture, ([0.3, 0.7], [-100, 0.5], [0.4, 0.6])),
    "uniform": (ccnn.Uniform, (-1.5, 1.0)),
    "grid": (make_grid_law, (0.0, 0.8)),
    "uneven grid": (lambda m, s: make_grid_law(m, s, 0.02), (0.13, 0.8)),
}


@pytest.mark.parametrize(("build", "values"), KINDS.values(), ids=KINDS)
def test_expect_of_an_indicator_matches_cdf_and_its_gradient(build, values):
    law = build(*(inputs := make_leaf_tensors(*values)))
    actual, expected = law.expect(lambda x: x <= STRIKES), law.cdf(STRIKES)[..., 0].movedim(0, -1)
    assert_close(actual, expected, atol=1e-9, rtol=0)
    gradients = [
        torch.autograd.grad(v.sum(), inputs, retain_graph=True) for v in (actual, expected)
    ]
    assert_close(*gradients, atol=2e-4 if isinstance(law, ccnn.GridLaw) else 1e-7, rtol=0)
    actual32 = law.detach().to(torch.float32).expect(lambda x: x <= STRIKES.float())
    assert_close(actual32, expected.float(), atol=2e-6, rtol=0)


@pytest.mark.parametrize(("build", "values"), KINDS.values(), ids=KINDS)
def test_expect_resolves_narrow_bins_and_butterflies(build, values):
    law = build(*(inputs := make_leaf_tensors(*values)))
    low, width = torch.linspace(-0.9, 0.9, 7, dtype=torch.float64) + 0.0137, 0.003
    actual = law.expect(lambda x: (x > low) & (x <= low + width))
    expected = (law.cdf(low + width) - law.cdf(low))[..., 0].movedim(0, -1)
    assert_close(actual, expected, atol=1e-10, rtol=0)
    gradients = [
        torch.autograd.grad(v.sum(), inputs, retain_graph=True) for v in (actual, expected)
    ]
    assert_close(*gradients, atol=2e-4 if isinstance(law, ccnn.GridLaw) else 1e-7, rtol=0)
    butterfly = law.expect(lambda x: (1 - (2 * (x - low) / width - 1).abs()).relu())
    assert_close(butterfly, expected / 2, atol=1e-7, rtol=1e-3)  # a triangle is half of its box


def test_expect_matches_black_scholes_price_delta_and_gamma():
    spot, strike, vol = *make_leaf_tensors([100.0], [110.0]), 0.3
    law = ccnn.Gaussian(spot.log() - vol**2 / 2, std=vol)
    price = law.expect(lambda x: (x.exp() - strike).relu())
    delta, dual = torch.autograd.grad(price, (spot, strike), create_graph=True)
    d = math.log(100 / 110) / vol + vol / 2
    up, down = stats.norm.cdf([d, d - vol])
    actual = [v.item() for v in (price, delta, torch.autograd.grad(delta, spot)[0])]
    assert actual == pytest.approx([100 * up - 110 * down, up, stats.norm.pdf(d) / 30], rel=1e-7)
    assert dual.item() == pytest.approx(-down, rel=1e-4)


NORMAL, UNIT = ccnn.Gaussian(np.zeros(1), std=1), ccnn.Uniform(np.zeros(1), 1)


@pytest.mark.parametrize(
    ("law", "f", "expected"),
    [
        (NORMAL, lambda x: x > 9, stats.norm.sf(9)),
        (NORMAL, lambda x: (7 * x).exp(), math.exp(24.5)),
        (NORMAL, lambda x: (x - 0.5).abs() < 0.02, np.diff(stats.norm.cdf([0.48, 0.52]))[0]),
        (NORMAL, lambda x: x.abs().log(), -(np.euler_gamma + math.log(2)) / 2),
        (NORMAL, lambda x: (10 * x).floor(), -0.5),
        (NORMAL, lambda x: (2j * x).exp(), math.exp(-2)),
        (UNIT, torch.log, -1),
        (UNIT, torch.rsqrt, 2),
        (UNIT, lambda x: (1 - x).log(), -1),
        (ccnn.Gaussian(np.ones(1), std=0), lambda x: x >= 1, 1),
    ],
)
def test_expect_of_singular_integrands_matches_closed_forms(law, f, expected):
    assert law.expect(f).item() == pytest.approx(expected, rel=1e-7, abs=0)


def test_expect_handles_a_large_float32_mean_and_an_empty_batch():
    law = ccnn.Gaussian(1e4, std=1)
    expected = stats.norm.pdf(0.5) - 0.5 * stats.norm.sf(0.5)
    assert law.expect(lambda x: (x - 10_000.5).relu()).item() == pytest.approx(expected, rel=3e-4)
    assert law.expand(0).expect(torch.sin).shape == (0, 1)


def test_expect_raises_for_undefined_or_non_convergent_integrands():
    with pytest.raises(ValueError, match="must be finite"):
        NORMAL.expect(torch.log)
    with pytest.raises(ValueError, match="does not converge"):
        NORMAL.expect(lambda x: (1e9 * x).sin())


def test_grid_expect_is_accurate_for_smooth_and_non_smooth_outputs():
    law = make_grid_law(0.0, 1.0)
    actual = law.expect(lambda x: torch.cat([x.cos(), x.abs()], -1))
    assert actual[0].item() == pytest.approx(math.exp(-0.5), abs=1e-10)
    assert actual[1].item() == pytest.approx(math.sqrt(2 / math.pi), abs=2e-6)


@pytest.mark.parametrize("dim", [2, 3, 10])
def test_multivariate_expect_of_jumps_and_kinks_matches_closed_forms(dim):
    rng = np.random.default_rng(dim)
    u = torch.tensor(rng.normal(size=dim) / dim**0.5)
    inputs = make_leaf_tensors(
        [1, 2], rng.normal(size=(2, dim)) / 2, rng.normal(size=(2, dim, dim)) / dim
    )
    w, m, root = inputs
    law = ccnn.GaussianMixture(w, m, root @ root.mT + 0.3 * torch.eye(dim))
    centre, std = m @ u - 0.3, (u @ law.covariances @ u).sqrt()
    probability, density = torch.special.ndtr(centre / std), (-((centre / std) ** 2) / 2).exp()
    call = centre * probability + std * density / math.sqrt(2 * math.pi)
    for f, component_means in (
        (lambda x: x @ u > 0.3, probability),
        (lambda x: (x @ u - 0.3).relu(), call),
    ):
        actual, expected = law.expect(f), law.weights @ component_means
        assert_close(actual, expected, atol=2e-3, rtol=0)
        gradients = [torch.autograd.grad(v, inputs, retain_graph=True) for v in (actual, expected)]
        assert_close(*gradients, atol=1e-2, rtol=0)


def test_multivariate_expect_resolves_a_rare_orthant_and_a_simplex():
    law_2d = ccnn.Gaussian(np.zeros(2), std=1)
    corner = law_2d.expect(lambda x: (x > 2.5).all(-1))
    assert corner.item() == pytest.approx(stats.norm.sf(2.5) ** 2, rel=0.1)
    low, high = make_leaf_tensors([0, 0, 0], [1, 1, 1])
    box = ccnn.Uniform(low, high)
    assert box.detach().expect(lambda x: x.sum(-1) < 1).item() == pytest.approx(1 / 6, abs=1e-3)
    with pytest.raises(ValueError, match="sigmoid"):
        box.expect(lambda x: x.sum(-1) < 1)


@pytest.mark.parametrize("dim", [2, 5, 30])
def test_uniform_project_matches_irwin_hall(dim):
    projected, x = ccnn.Uniform(np.zeros(dim), 1).project(np.ones(dim)), np.linspace(0, dim, 41)
    np.testing.assert_allclose(projected.cdf(x)[:, 0], stats.irwinhall(dim).cdf(x), atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tail_probability_gradients_are_accurate_in_the_far_tail(dtype):
    mean, std = (torch.tensor([v], dtype=dtype, requires_grad=True) for v in (1.0, 2.0))
    for z in (5, 9):
        law, density = ccnn.Gaussian(mean, std=std), stats.norm.pdf(z) / 2
        for sign, side in ((1, "above"), (-1, "below")):
            probability = ccnn.tail_probability(law, **{side: 1 + 2 * sign * z})
            actual = torch.cat(torch.autograd.grad(probability, (mean, std), retain_graph=True))
            np.testing.assert_allclose(actual, [sign * density, z * density], rtol=2e-5)


@pytest.mark.parametrize(("build", "values"), KINDS.values(), ids=KINDS)
def test_w1_equals_the_area_between_the_cdfs(build, values):
    law = build(*make_leaf_tensors(*values)).detach()
    law = law[0] if law.batch_shape else law
    x = np.r_[np.linspace(-104, -12, 20_001), np.linspace(-12, 12, 240_001)]
    smooth = ccnn.GaussianMixture(np.ones(2), [[-0.6], [0.4]], [[[0.1]], [[0.7]]])
    for other, rel in ((smooth, 1e-7), (ccnn.Empirical([-0.50005, 0.10005, 0.20005]), 1e-6)):
        expected = integrate.trapezoid((law.cdf(x) - other.cdf(x)).abs()[:, 0], x)
        assert ccnn.wasserstein(law, other, 1).item() == pytest.approx(expected, rel=rel)


@pytest.mark.parametrize(("build", "values"), KINDS.values(), ids=KINDS)
def test_w1_passes_gradcheck(build, values):
    def compute_distance(x, w, *inputs):
        law, other = build(*inputs), ccnn.Gaussian(x[0], std=w[0])
        return ccnn.wasserstein(law, ccnn.Empirical(x, w), 1) + ccnn.wasserstein(law, other, 1)

    inputs = make_leaf_tensors([-0.53, 0.11, 0.27], [0.5, 2, 3], *values)
    assert torch.autograd.gradcheck(compute_distance, inputs, atol=1e-4, rtol=1e-4)


def test_solve_is_equal_for_an_indicator_drift_and_a_cdf_drift():
    scenarios = ccnn.Problem(
        ccnn.MeanFieldSDE(lambda t, x, mu: -x, 0.5, 0.2), NORMAL, 1, 10
    ).sample(2, 0)
    drifts = lambda t, x, mu: mu.expect(lambda y: y <= 0) - x, lambda t, x, mu: mu.cdf(0) - x
    laws = (ccnn.solve(ccnn.MeanFieldSDE(drift, 0.5, 0.2), scenarios) for drift in drifts)
    assert ccnn.wasserstein(*laws).max() < 1e-6


@pytest.mark.parametrize("dim", [1, 3])
@pytest.mark.parametrize("is_singular", [False, True])
def test_mixture_sample_has_unbiased_weight_gradients(dim, is_singular):
    rng = np.random.default_rng(dim)
    means = rng.normal(size=(2, dim)) / 4 + [[-0.5], [0.5]]
    w, m, root = make_leaf_tensors([1, 2], means, rng.normal(size=(2, dim, dim)) / dim)
    cov = root @ root.mT + 0.5 * torch.eye(dim)
    if is_singular:  # one more coordinate, with zero variance
        m, cov = torch.nn.functional.pad(m, (1, 0)), torch.nn.functional.pad(cov, (1, 0, 1, 0))
    law, u = ccnn.GaussianMixture(w, m, cov), torch.ones_like(m[0]) / dim
    samples = law.sample(200_000, seed=0)
    assert_close(samples, law.detach().sample(200_000, seed=0))
    actual, expected = (
        (samples @ u).sin().mean(),
        law.weights @ ((m @ u).sin() * (-u @ cov @ u / 2).exp()),
    )
    gradients = [
        torch.autograd.grad(v, (w, m, root), retain_graph=True) for v in (actual, expected)
    ]
    assert gradients[1][0].abs().max() > 0.01
    assert_close(gradients[0][0], gradients[1][0], atol=0, rtol=0.05)
    assert_close(*gradients, atol=1e-2, rtol=0)


def test_cells_integrated_one_at_a_time_match_closed_forms(monkeypatch):
    monkeypatch.setattr("ccnn.laws.numerics.integration._CPU_CHUNK_ELEMENTS", 1)
    means = torch.linspace(-3, 3, 5, dtype=torch.float64)[:, None]
    law, sizes = ccnn.Gaussian(means, std=1), set()

    def compute_payoffs(x):
        sizes.add(len(x))
        return torch.cat([x > 1, 1000 + x.square()], -1)

    expected = torch.cat([torch.special.ndtr(means - 1), 1001 + means.square()], -1)
    torch.testing.assert_close(law.expect(compute_payoffs), expected, rtol=1e-8, atol=0)
    assert max(sizes) == 9  # the nodes of one cell
