"""The interface that every type of law implements, then the behaviour of each type."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

import ccnn
from ccnn.laws.base import concatenate_laws
from ccnn.laws.grid import GradedGridLaw
from ccnn.laws.numerics.soft_clamp import SoftClamp


def make_law(kind, batch, dim):
    generator = torch.Generator().manual_seed(0)

    def sample_normals(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    centre = sample_normals(*batch, dim)
    if kind == "points":
        return ccnn.Empirical(sample_normals(500, *batch, dim) + centre)
    if kind == "weighted":
        return ccnn.Empirical(sample_normals(500, *batch, dim), sample_normals(500, *batch).abs())
    if kind == "diagonal":
        return ccnn.Gaussian(centre, std=sample_normals(*batch, dim).abs() + 0.3)
    if kind == "uniform":
        return ccnn.Uniform(centre, centre + sample_normals(*batch, dim).abs() + 0.3)
    if kind == "grid":
        z = torch.linspace(-6, 6, 200, dtype=torch.float64)
        return ccnn.GridLaw(z.view(-1, *[1] * centre.ndim) + centre, (-(z**2) / 2).exp())
    root = sample_normals(*batch, 3, dim, dim) / 2
    cov = root @ root.mT + 0.1 * torch.eye(dim)
    if kind == "gaussian":
        return ccnn.Gaussian(centre, cov=cov[..., 0, :, :])
    return ccnn.GaussianMixture(
        sample_normals(*batch, 3).abs(), sample_normals(*batch, 3, dim), cov
    )


KINDS = ["points", "weighted", "diagonal", "gaussian", "mixture", "uniform"]
CASES = [(kind, b, d) for kind in KINDS for b, d in [((), 1), ((2,), 2), ((2, 3), 1), ((), 3)]]
CASES += [("grid", (), 1), ("grid", (2, 3), 1)]


@pytest.fixture(params=CASES, ids=str)
def law(request):
    return make_law(*request.param)


def test_law_statistics_match_a_large_sample(law):
    x = law.sample((40_000,), seed=0)
    assert x.shape == (40_000, *law.batch_shape, law.dim)
    centred = x - x.mean(0)
    assert_close(law.mean, x.mean(0), atol=0.04, rtol=0)
    outer = (centred[..., None] * centred[..., None, :]).mean(0)
    assert_close(law.covariance, outer, atol=0.06, rtol=0.04)
    assert_close(law.variance, law.covariance.diagonal(0, -2, -1))
    assert_close(law.expect(torch.cos), x.cos().mean(0), atol=0.02, rtol=0)
    assert_close(law.cdf(x[:4]), (x[:, None] <= x[:4]).double().mean(0), atol=0.012, rtol=0)
    k = torch.linspace(-1, 1, 2 * law.dim).view(2, law.dim).double()
    characteristic = (1j * (x @ k.T)).exp().mean(0).movedim(-1, 0)
    assert_close(law.characteristic(k), characteristic, atol=0.02, rtol=0)


def test_quantile_inverts_cdf(law):
    levels = torch.tensor([0.01, 0.5, 0.93], dtype=torch.float64)
    quantiles = law.quantile(levels)
    assert quantiles.shape == (3, *law.batch_shape, law.dim)
    x = quantiles if law.batch_shape or law.dim > 1 else quantiles[:, 0]
    excess = law.cdf(x).movedim(0, -1) - levels
    assert excess.min() > -1e-9
    assert excess.max() < (0.01 if type(law) is ccnn.Empirical else 1e-9)


def test_project_has_the_projected_mean_and_variance(law):
    u = torch.linspace(-2, 1, 2 * law.dim).view(2, law.dim).double()
    projected = law.project(u)
    assert (projected.batch_shape, projected.dim) == ((2, *law.batch_shape), 1)
    assert_close(projected.mean[..., 0], (law.mean @ u.T).movedim(-1, 0))
    assert_close(
        projected.variance[..., 0], torch.einsum("ki,...ij,kj->k...", u, law.covariance, u)
    )
    assert (projected.quantile(0.2) < projected.quantile(0.8)).all()


def test_standardised_rescales_quantiles_and_covariance(law):
    standard, std = law.standardised(), law.std
    assert_close(standard.quantile([0.3]), (law.quantile([0.3]) - law.mean) / std)
    assert_close(standard.covariance, law.covariance / (std[..., None] * std[..., None, :]))


def test_indexing_concatenated_laws_recovers_each_law(law):
    pair = concatenate_laws([law[None], law[None]])
    assert_close(pair[1].mean, law.mean)
    assert_close(pair[[1, 0], ...].quantile([0.3])[:, 0], law.quantile([0.3]))
    assert_close(pair[torch.tensor([False, True])].variance[0], law.variance)
    assert law.to(torch.float32).quantile(0.5).dtype == torch.float32
    with pytest.raises(IndexError):
        pair[2]


def test_sample_is_repeatable_and_leaves_the_global_generator_unchanged(law):
    state = torch.get_rng_state()
    assert torch.equal(law.sample((3,), seed=1), law.sample((3,), seed=1))
    assert not torch.equal(law.sample((30,)), law.sample((30,)))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("kind", ["diagonal", "mixture", "uniform", "grid"])
def test_log_prob_matches_the_derivative_of_cdf(kind):
    law = make_law(kind, (2,), 1)
    x = law.quantile([0.1, 0.6])
    derivative = (law.cdf(x + 1e-6) - law.cdf(x - 1e-6)) / 2e-6
    assert_close(law.log_prob(x).exp(), derivative[..., 0], atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize(
    ("law", "is_discrete", "has_density"),
    [
        (ccnn.Empirical([0, 1]), True, False),
        (ccnn.GridLaw([0, 1, 2]), False, True),
        (ccnn.Uniform(0, 1), False, True),
        (ccnn.Gaussian([0, 0], cov=[[2, 1], [1, 1]]), False, True),
        (ccnn.Gaussian([0, 0], cov=[[1, 1], [1, 1]]), False, False),
        (ccnn.Gaussian(0, std=[[1], [0]]), False, False),
    ],
)
def test_has_density_is_true_exactly_where_log_prob_is_defined(law, is_discrete, has_density):
    assert (law.is_discrete, law.has_density) == (is_discrete, has_density)
    if has_density:
        assert law.log_prob(law.mean[None]).isfinite().all()
    else:
        with pytest.raises((TypeError, ValueError), match="no density"):
            law.log_prob(law.mean[None])


def test_log_prob_with_full_covariance_matches_scipy():
    law = make_law("gaussian", (), 3)
    x = law.sample((5,), seed=0)
    expected = stats.multivariate_normal(law.mean, law.covariance).logpdf(x)
    assert_close(law.log_prob(x), torch.tensor(expected))


def test_mixture_quantile_matches_the_oracle(oracles):
    case = oracles["mixture_quantiles"]
    w, m, s = (np.array(case["inputs"][key]) for key in ("weights", "means", "sds"))
    law = ccnn.GaussianMixture(w, m[:, None], s[:, None, None] ** 2)
    np.testing.assert_allclose(law.quantile(case["inputs"]["probs"])[:, 0], case["expected"], 1e-9)


@given(st.floats(0.01, 0.99), st.floats(0, 200), st.floats(1e-3, 3), st.floats(1e-6, 1 - 1e-6))
def test_mixture_quantile_inverts_cdf_for_any_separation(weight, separation, std, level):
    law = ccnn.GaussianMixture(
        np.array([weight, 1 - weight]), [[-separation / 2], [separation / 2]], [[[1]], [[std**2]]]
    )
    assert law.cdf(law.quantile(level)).item() == pytest.approx(level, rel=1e-8)


def test_mixture_quantile_passes_gradcheck():
    def compute_quantiles(weights, means, stds):
        law = ccnn.GaussianMixture(weights, means[:, None], stds[:, None, None] ** 2)
        return law.quantile([0.05, 0.9])

    values = torch.tensor([[0.3, 0.7], [-1, 0.5], [0.4, 0.6]], dtype=torch.float64)
    assert torch.autograd.gradcheck(compute_quantiles, [v.requires_grad_() for v in values.clone()])


def test_mixture_with_zero_variances_has_step_cdf_and_quantiles():
    law = ccnn.GaussianMixture([0.25, 0.75], [[1.0], [2.0]], torch.zeros(2, 1, 1))
    assert_close(law.quantile([0.1, 0.3, 0.9])[:, 0], torch.tensor([1.0, 2, 2]))
    assert law.cdf([0.9, 1, 2])[:, 0].tolist() == [0, 0.25, 1]
    assert ccnn.Gaussian(3, std=0).quantile([0, 0.5, 1])[:, 0].tolist() == [3, 3, 3]


@pytest.mark.parametrize(
    "points",
    [
        [3, 1, 2],
        np.array([2, 1, 3])[::-1],
        pd.Series([3, 1, 2], dtype="Int64"),
        pd.DataFrame({"x": [3.0, 1.0, 2.0]}),
        torch.tensor([[3], [1], [2]]),
    ],
)
def test_empirical_accepts_every_array_type(points):
    assert ccnn.Empirical(points, [2, 1, 1]).mean.tolist() == [2.25]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ccnn.Empirical(np.zeros(101), np.ones(100)), "one weight for each point"),
        (lambda: ccnn.Empirical([0, 1], [1, -1]), "negative"),
        (lambda: ccnn.Empirical([0, 1], [0, 0]), "all 0"),
        (lambda: ccnn.Empirical([]), "empty"),
        (lambda: ccnn.Empirical([0, np.inf]), r"inf at index \(1,\)"),
        (lambda: ccnn.Empirical(["a"]), "real numbers"),
        (lambda: ccnn.Empirical([0, 1]).log_prob(0), "no density"),
        (lambda: ccnn.Empirical([0, 1]).to(torch.bfloat16), "float32 or float64"),
        (lambda: ccnn.Gaussian(0, std=1e25), "Rescale"),
        (lambda: ccnn.Gaussian([0, 0], cov=[[1e6, 0], [0, -1]]), "semi-definite"),
        (lambda: ccnn.Gaussian(0), "exactly one"),
        (lambda: ccnn.Gaussian(0, std=-1), "negative"),
        (lambda: ccnn.Gaussian([0, 0], cov=[[1, 2], [2, 1]]), "semi-definite"),
        (lambda: ccnn.Gaussian([0, 0], cov=[[1, 0], [0.5, 1]]), "symmetric"),
        (lambda: ccnn.Gaussian(0, std=1).quantile(95), "0.95"),
        (lambda: ccnn.Gaussian(0, std=1).expect(lambda x: x.sum()), "one value for each"),
        (lambda: ccnn.Gaussian(np.zeros((3, 1)), std=1).cdf(np.zeros((5, 1))), "every law"),
        (lambda: ccnn.GaussianMixture([1, 1], [0, 1], [1, 1]), "Keep the last axes"),
        (lambda: ccnn.Uniform(np.zeros((3, 1)), np.ones(3)), "last axis"),
        (lambda: ccnn.GaussianFamily(mean=(1, 0), std=1), "low <= high"),
    ],
)
def test_laws_raise_descriptive_errors_for_invalid_arguments(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_empirical_quantile_is_exact_at_rounded_levels_and_for_many_points():
    tenths = ccnn.Empirical(np.arange(10.0))
    assert tenths.quantile(torch.tensor([0.1, 0.3, 0.6]))[:, 0].tolist() == [0, 2, 5]
    assert ccnn.Empirical(torch.arange(9e6)).quantile(1).item() == 9e6 - 1


def test_empirical_covariance_of_many_float32_points_matches_float64():
    x = torch.randn(2_000_000, 1, generator=torch.Generator().manual_seed(0))
    assert ccnn.Empirical(x).covariance.item() == pytest.approx(x.double().var().item(), rel=2e-6)


def test_expect_is_exact_for_a_batch_with_singular_covariances():
    factors = torch.randn(3, 6, 6, generator=torch.Generator().manual_seed(0))
    factors[1, :, 2:], factors[2] = 0, 0
    cov = (factors @ factors.mT).requires_grad_()
    laws = ccnn.Gaussian(torch.zeros(6), cov=cov)
    actual = laws.expect(lambda x: x[..., None] * x[..., None, :])
    assert_close(actual, cov, atol=1e-4, rtol=0)
    gradient = torch.autograd.grad(actual.diagonal(0, 1, 2).sum(), cov)[0]
    assert gradient.isfinite().all()
    assert_close((gradient + gradient.mT)[0] / 2, torch.eye(6), atol=1e-3, rtol=0)


def test_quadrature_rule_cached_in_inference_mode_supports_gradients():
    std = torch.ones(7, dtype=torch.float64, requires_grad=True)
    law = ccnn.Gaussian(0, std=std)
    with torch.inference_mode():
        law.atoms(90), law.detach().expect(torch.square)
    total = law.atoms(90)[0].square().mean(0) + law.expect(torch.square)
    assert_close(torch.autograd.grad(total.sum(), std)[0], 4 * std)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_mixture_sample_is_equal_with_and_without_gradients(dtype):
    means = torch.arange(12, dtype=dtype).view(3, 4, 1)
    parts = [1, 0, 2, 0], torch.linspace(0, 1, 4, dtype=dtype).view(4, 1, 1)
    constant = ccnn.GaussianMixture(parts[0], means, parts[1]).expand(2, 3)
    differentiable = ccnn.GaussianMixture(
        parts[0], means.clone().requires_grad_(), parts[1]
    ).expand(2, 3)
    assert_close(constant.sample((50, 2), seed=0), differentiable.sample((50, 2), seed=0))
    assert constant[:0].sample(3).shape == (3, 0, 3, 1)


@pytest.mark.parametrize("kind", ["sample", "grid", "mixture", "bounded", "box"])
def test_a_batch_in_chunks_matches_each_law_alone(kind, monkeypatch):
    means = torch.linspace(-1, 1, 14, dtype=torch.float64).view(2, 7, 1)
    nodes = means + torch.linspace(-5, 5, 41).view(-1, 1, 1, 1)
    mixture = ccnn.GaussianMixture([1, 2], torch.stack([means, 2 * means], -2), [[[1]], [[0.2]]])
    law = {
        "sample": ccnn.Empirical(nodes),
        "grid": ccnn.GridLaw(nodes, mixture.log_prob(nodes).exp()),
        "mixture": mixture,
        "bounded": ccnn.BoundedMixture._from_parts(mixture, SoftClamp(*torch.tensor([-2, 3, 0.3]))),
        "box": ccnn.Uniform(means, means + 2),
    }[kind]
    methods = [
        lambda law: law.cdf(law.mean + torch.tensor([-0.3, 0.4]).view(2, *[1] * law.mean.ndim)),
        lambda law: law.log_prob([0.5, 0.7]) if law.has_density else law.quantile([0.5]),
        lambda law: law.quantile([0.1, 0.8]),
        lambda law: law.characteristic([0.5, 2.0]),
        lambda law: ccnn.expected_shortfall(law, [0.9]),
        lambda law: law.expect(lambda x: (x - law.mean - 0.3).relu())[None],
    ]
    expected = [method(law[1, 5]) for method in methods], law.sample(3, seed=0)
    monkeypatch.setattr("ccnn.laws.base.CPU_CHUNK_ELEMENTS", 12)
    monkeypatch.setattr("ccnn.laws.numerics.integration._CPU_CHUNK_ELEMENTS", 1000)
    actual = [method(law)[:, 1, 5] for method in methods], law.sample(3, seed=0)
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-8)


@given(st.integers(0, 1000), st.booleans())
def test_grid_cdf_at_its_own_nodes_matches_the_interpolant(seed, is_graded):
    generator = torch.Generator().manual_seed(seed)
    points = torch.randint(30, (20, 3, 1), generator=generator).sort(0).values / 7  # with ties
    law_type = GradedGridLaw if is_graded else ccnn.GridLaw
    law = law_type(points, torch.rand(20, 3, generator=generator))
    assert_close(law.cdf(points), law.cdf(points.flip(0)).flip(0))


@pytest.mark.parametrize("dim", [1, 2])
def test_results_on_huge_pages_equal_ordinary_ones(dim, monkeypatch, tmp_path):
    def compute_results():
        points, weights = law.atoms(64)
        projected = ccnn.Empirical(points, weights).project(torch.ones(3, dim))
        projected.save(tmp_path / "law")
        return points, weights, ccnn.load(tmp_path / "law").points

    means = torch.randn(5, dim, generator=torch.Generator().manual_seed(0))
    law = ccnn.Gaussian(means, cov=torch.eye(dim) + 0.5)
    expected = compute_results()
    monkeypatch.setattr("ccnn.utils.memory.MIN_HUGE_PAGE_BYTES", 1)
    assert_close(compute_results(), expected)
    law = ccnn.Gaussian(means.requires_grad_(), std=1)
    assert law.atoms(64)[0].requires_grad
