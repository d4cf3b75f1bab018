"""The applied models against their formulas, and pairwise interaction against brute force."""

import math

import numpy as np
import pytest
import torch
from scipy import special
from torch.testing import assert_close

import ccnn
from ccnn import models


def sample_normals(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@pytest.mark.parametrize("name", ["shimizu_yamada", "law_dependent_noise", "burgers"])
def test_solve_matches_the_closed_form(name):
    problem = getattr(models, name)()
    scenarios, at = problem.sample(4, seed=0), [0.333, problem.horizon]
    exact = problem.exact(scenarios, at)
    error = ccnn.wasserstein(ccnn.solve(problem.sde, scenarios, at), exact)
    assert exact.dtype == torch.float32
    assert (error / exact.std[..., 0]).max() < 2e-3
    assert_close(problem.exact(scenarios, 0).mean, scenarios.initial.mean)


def test_shimizu_yamada_matches_its_formulas_on_an_uneven_grid():
    times, initial = [0, 0.1, 0.15, 1.3, 2], ccnn.Gaussian(0.7, std=0.3)
    path = 0.8 * torch.tensor(times, dtype=torch.float64)[None, :, None] + 5
    law = models.shimizu_yamada().exact(ccnn.Scenarios(initial, path, times))
    mean = 0.7 * math.exp(-3) + 0.5 * 0.8 * (1 - math.exp(-3)) / 1.5
    variance = 0.09 * math.exp(-10) + 0.16 * (1 - math.exp(-10)) / 5
    assert (law.mean.item(), law.variance.item()) == pytest.approx((mean, variance), rel=1e-6)


def test_shimizu_yamada_with_zero_rate_equals_ou_mixture():
    scenarios = models.ou_mixture().sample(3, seed=0, dtype=torch.float64)
    law = models.shimizu_yamada(rate=0, sigma0=0.3).exact(scenarios)
    assert ccnn.wasserstein(law, models.ou_mixture().exact(scenarios)).max() < 1e-7


@pytest.mark.parametrize(("sigma", "t"), [(0.2**0.5, 1.0), (0.05, 1.0), (1.0, 0.01)])
def test_burgers_has_the_cole_hopf_distribution_function(sigma, t):
    problem = models.burgers(sigma)
    scenarios, s = problem.sample(1, seed=0, dtype=torch.float64), sigma * t**0.5
    y = np.linspace(-2 * s, t + 2 * s, 9)
    logit = (t / 2 - y) / sigma**2 + special.log_ndtr((y - t) / s) - special.log_ndtr(-y / s)
    x = y + 0.3 * scenarios.path[0, round(100 * t), 0].item()
    assert problem.exact(scenarios, t).cdf(x).flatten() == pytest.approx(
        special.expit(logit), abs=1e-6
    )


def test_burgers_exact_raises_unless_the_initial_law_is_a_point_mass():
    with pytest.raises(ValueError, match="point mass"):
        models.burgers().exact(models.ou_gaussian().sample(2, seed=0))


def test_interacting_drifts_equal_the_sums_over_pairs():
    mu, x = (
        ccnn.Empirical(sample_normals(30, 2, 4), sample_normals(30, 2).abs()),
        sample_normals(7, 2, 4, seed=1),
    )
    difference, weights = mu.points[:, None] - x, mu.weights[:, None, :, None]
    interaction_weight = (1 + difference[..., :2].square().sum(-1, keepdim=True)) ** -0.5
    flock = torch.cat([x[..., 2:], (weights * interaction_weight * difference[..., 2:]).sum(0)], -1)
    assert_close(models.cucker_smale().sde.drift(0, x, mu), flock)
    phases = (weights * (-4 * difference.sin() + (2 * difference).sin())).sum(0)[..., :1]
    phase_law = ccnn.Empirical(mu.points[..., :1], mu.weights)
    assert_close(models.kuramoto().sde.drift(0, x[..., :1], phase_law), phases)


def test_simulate_of_linear_cucker_smale_matches_the_closed_form():
    problem = models.cucker_smale(beta=0)
    scenarios = problem.sample(2, seed=0)
    flock = ccnn.simulate(problem.sde, scenarios, 64, at=[0.37, 1], seed=0, quiet=True)
    exact = problem.exact(scenarios, [0.37, 1])
    assert_close(flock.mean, exact.mean, atol=1e-4, rtol=0)
    assert_close(flock.covariance, exact.covariance, atol=1e-3, rtol=0)
    assert models.cucker_smale().exact is None


SHAPES = [((5,), 9, (), 1), ((2,), 2, (2,), 2), ((3, 2), 40, (4, 2), 3), ((700,), 900, (2,), 2)]
SHAPES += [((), 6, (3,), 2), ((20,), 20, (500,), 2), ((0,), 5, (2,), 2)]


@pytest.mark.parametrize(("sample", "count", "batch", "dim"), SHAPES, ids=str)
@pytest.mark.parametrize("weighted", [False, True])
def test_interaction_equals_brute_force(sample, count, batch, dim, weighted):
    mu = ccnn.Empirical(
        sample_normals(count, *batch, dim),
        sample_normals(count, *batch).abs() if weighted else None,
    )
    x, sample_axes = (
        sample_normals(*sample, *batch, dim, seed=1),
        (slice(None), *(None,) * len(sample)),
    )
    difference, weights = mu.points[sample_axes] - x, mu.weights[sample_axes][..., None]
    squares = difference.square().sum(-1, keepdim=True)
    force = ccnn.attraction(lambda r2: (-r2).exp(), x, mu)
    assert_close(force, (weights * (-squares).exp() * difference).sum(0))
    distance = ccnn.pairwise(lambda x, y: (x - y).norm(dim=-1, keepdim=True), x, mu)
    assert_close(distance, (weights * squares.sqrt()).sum(0))


def test_pairwise_accepts_continuous_laws_and_lists():
    law = ccnn.Uniform([[0.0], [1.0]], [[1.0], [3.0]])
    squares = ccnn.pairwise(lambda x, y: (x - y) ** 2, [0, 2], law)
    assert_close(squares, (torch.tensor([0, 2]).view(2, 1, 1) - law.mean) ** 2 + law.variance)


@pytest.mark.parametrize(
    ("strength", "std", "centre"),
    [
        (lambda r2: 1 / r2, 1, 0),
        (lambda r2: 1 / (1 + r2) ** 2, 300, 0),
        (lambda r2: 1 / (1 + r2), 1, 1e4),
    ],
    ids=["singular", "narrow", "far"],
)
def test_attraction_keeps_its_precision_in_float32(strength, std, centre):
    x = (centre + std * sample_normals(300, 2)).float()
    difference = x.double()[:, None] - x.double()
    exact = (strength(difference.square().sum(-1, keepdim=True)) * difference).nan_to_num().mean(0)
    assert (ccnn.attraction(strength, x, ccnn.Empirical(x)) - exact).norm() < 1e-4 * exact.norm()


def test_interaction_tile_size_is_bounded():
    sizes, mu = [], ccnn.Empirical(sample_normals(3000, 2))
    ccnn.attraction(lambda r2: sizes.append(r2.numel()) or 1 / (1 + r2), mu.points, mu)
    ccnn.pairwise(lambda x, y: sizes.append((x - y).numel()) or x - y, mu.points, mu)
    assert max(sizes) <= 2**17


def test_interaction_passes_gradcheck():
    def compute_interactions(x, y, w):
        mu = ccnn.Empirical(y, w.exp())
        force = ccnn.attraction(lambda r2: 1 / (1 + r2), x, mu)
        return force + ccnn.pairwise(lambda a, b: (a * b).sin(), x, mu)

    inputs = sample_normals(3, 2, 2), sample_normals(4, 2, 2, seed=1), sample_normals(4, 2)
    assert torch.autograd.gradcheck(compute_interactions, [t.requires_grad_() for t in inputs])


def test_interaction_raises_descriptive_errors_for_invalid_arguments():
    mu = ccnn.Empirical(sample_normals(5, 2))
    with pytest.raises(ValueError, match="keepdim"):
        ccnn.pairwise(lambda x, y: (x - y).norm(dim=-1), mu.points, mu)
    with pytest.raises(ValueError, match="`x` has shape"):
        ccnn.attraction(torch.ones_like, sample_normals(5, 3), mu)
    with pytest.raises(TypeError, match="Empirical"):
        ccnn.pairwise(torch.sub, mu.points, mu.points)


@pytest.mark.parametrize(("sigma", "t"), [(0.4, 1), (0.4, 0.002), (0.01, 1)])
def test_ou_uniform_exact_matches_the_convolved_density_under_weak_noise(sigma, t):
    problem = ccnn.models.ou_uniform(sigma=sigma, sigma0=0.0)
    noiseless = ccnn.Scenarios(ccnn.Uniform(-1, 1), torch.zeros(1, 2, 1).double(), [0, 1])
    x, decay = torch.linspace(-1, 1, 201).double(), math.exp(-t)
    noise = torch.distributions.Normal(0, sigma * math.sqrt((1 - decay**2) / 2))
    density = (noise.cdf(x + decay) - noise.cdf(x - decay)) / (2 * decay)
    actual = problem.exact(noiseless, t).log_prob(x).exp().flatten()
    torch.testing.assert_close(actual, density, atol=1e-4, rtol=0)
