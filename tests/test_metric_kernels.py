"""The MMD and its kernels, against explicit Gram matrices and closed forms."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist, pdist

import ccnn


def as_float64(values):
    return torch.as_tensor(values, dtype=torch.float64)


def compute_arc_cosine_gram(x, y, tangent):
    u, v = (np.c_[z, np.ones(len(z))] for z in (x, y))
    sizes = np.outer(np.linalg.norm(u, axis=1), np.linalg.norm(v, axis=1))
    angle = np.arccos((u @ v.T / sizes).clip(-1, 1))
    return (sizes * np.sin(angle) + (1 + tangent) * (np.pi - angle) * (u @ v.T)) / np.pi


def make_radial_gram(profile):
    return lambda x, y: profile(cdist(x, y) / 0.8)


def compute_cauchy_gram(x, y):
    return 1 / (1 + (x[:, None] - y).square().sum(-1))


KERNELS = {
    "gaussian": (ccnn.GaussianKernel(0.8), make_radial_gram(lambda r: np.exp(-r * r / 2))),
    "laplacian": (ccnn.LaplacianKernel(0.8), make_radial_gram(lambda r: np.exp(-r))),
    "matern": (
        ccnn.MaternKernel(0.8),
        make_radial_gram(lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r)),
    ),
    "matern52": (
        ccnn.MaternKernel(0.8, nu=2.5),
        make_radial_gram(lambda r: (1 + 5**0.5 * r + 5 * r * r / 3) * np.exp(-(5**0.5) * r)),
    ),
    "arccos": (ccnn.metrics.ArcCosineKernel(), lambda x, y: compute_arc_cosine_gram(x, y, 0)),
    "tangent": (ccnn.metrics.NeuralTangentKernel(), lambda x, y: compute_arc_cosine_gram(x, y, 1)),
    "custom": (compute_cauchy_gram, lambda x, y: 1 / (1 + cdist(x, y) ** 2)),
}
every_kernel = pytest.mark.parametrize(("kernel", "gram"), KERNELS.values(), ids=KERNELS)


def make_random_mixture(rng, dim, components=2):
    roots = rng.normal(size=(components, dim, dim)) * 0.2 + 0.5 * np.eye(dim)
    means = rng.normal(size=(components, dim))
    return ccnn.GaussianMixture(rng.uniform(0.5, 1, components), means, roots @ roots.mT)


def test_mmd_matches_oracles(oracles):
    for name, kernel in (
        ("arccos", ccnn.metrics.ArcCosineKernel()),
        ("ntk", ccnn.metrics.NeuralTangentKernel()),
    ):
        case = oracles[f"mmd2_{name}_1d"]
        actual = ccnn.mmd(as_float64(case["inputs"]["x"]), case["inputs"]["y"], kernel) ** 2
        assert actual.item() == pytest.approx(case["expected"], rel=1e-10)
    case = oracles["mmd2_laplacian_sample_vs_mixture_1d"]
    x, w, m, s = (as_float64(case["inputs"][key]) for key in ("x", "weights", "means", "sds"))
    law = ccnn.GaussianMixture(w, m[:, None], s[:, None, None] ** 2)
    actual = ccnn.metrics.mmd_squared(x, law, ccnn.LaplacianKernel(case["inputs"]["l"]))
    assert actual.item() == pytest.approx(case["expected"], rel=1e-8)


def test_mmd_squared_has_oracle_mean_and_unbiased_estimate_has_mean_zero(oracles):
    case = oracles["expected_mmd2_iid"]
    atoms, probs = as_float64(case["inputs"]["atoms"]), as_float64(case["inputs"]["probs"])
    indices = torch.tensor(list(itertools.product(range(3), repeat=4))).T
    samples = atoms[indices, None]
    sample_probabilities = probs[indices].prod(0)
    kernel = ccnn.GaussianKernel(1)
    actual = sample_probabilities @ ccnn.mmd(samples, ccnn.Empirical(atoms, probs), kernel) ** 2
    assert actual.item() == pytest.approx(case["expected"], rel=1e-10)
    law = ccnn.GaussianMixture(probs, atoms[:, None], torch.zeros(3, 1, 1))
    for weights in (None, [1, 2, 3, 4]):
        estimates = ccnn.metrics.mmd_squared(
            ccnn.Empirical(samples, weights), law, kernel, unbiased=True
        )
        assert abs(sample_probabilities @ estimates) < 1e-12 < estimates.abs().max()


@every_kernel
@pytest.mark.parametrize(("n", "dim"), [(7, 1), (7, 4), (600, 2)])
def test_mmd_of_samples_matches_full_gram_matrix(kernel, gram, n, dim):
    rng = np.random.default_rng(0)
    x, y, w = rng.normal(size=(n, dim)), rng.normal(0.3, 1, (9, dim)), rng.dirichlet(np.ones(n))
    xx, xy, yy = gram(x, x), gram(x, y), gram(y, y)
    expected = w @ xx @ w - 2 * w @ xy.mean(1) + yy.mean()
    assert ccnn.mmd(ccnn.Empirical(x, w), y, kernel).item() ** 2 == pytest.approx(
        expected, rel=1e-6
    )
    expected = sum(k[~np.eye(len(k), dtype=bool)].mean() for k in (xx, yy)) - 2 * xy.mean()
    assert ccnn.metrics.mmd_squared(x, y, kernel, unbiased=True).item() == pytest.approx(
        expected, abs=1e-7
    )
    if kernel is not compute_cauchy_gram:
        np.testing.assert_allclose(kernel.gram(x, y), xy, rtol=1e-7, atol=1e-10)


@every_kernel
@pytest.mark.parametrize("dim", [1, 2])
def test_mmd_of_mixtures_matches_fine_lattice(kernel, gram, dim):
    rng = np.random.default_rng(1)
    a, b = make_random_mixture(rng, dim), ccnn.Gaussian(np.zeros(dim), std=np.linspace(0.6, 1, dim))
    axis = np.linspace(-5, 5, 600 if dim == 1 else 36)
    nodes = np.stack(np.meshgrid(*[axis] * dim), -1).reshape(-1, dim)
    p, q = (law.log_prob(nodes).softmax(0).numpy() for law in (a, b))
    matrix = gram(nodes, nodes)
    x = rng.normal(size=(3, dim))
    rel = 2e-4 if dim == 1 else 1e-2  # the lattice's own error
    expected = math.sqrt((p - q) @ matrix @ (p - q))
    assert ccnn.mmd(a, b, kernel).item() == pytest.approx(expected, rel=rel)
    expected = math.sqrt(p @ matrix @ p - 2 * p @ gram(nodes, x).mean(1) + gram(x, x).mean())
    result = ccnn.metrics.mmd_witness(a, x, kernel)
    assert result.lower.item() == pytest.approx(expected, rel=rel)
    assert p @ result(nodes).numpy() - result(x).mean().item() == pytest.approx(
        expected, rel=2 * rel
    )


@every_kernel
def test_mmd_of_grid_law_matches_its_smooth_law(kernel, gram):
    law = ccnn.Gaussian(as_float64(0), std=1)
    nodes = torch.linspace(-7, 7, 140).double()
    grid = ccnn.GridLaw(nodes, law.log_prob(nodes).exp())
    shifted = ccnn.Gaussian(as_float64(1e-3), std=1)
    assert ccnn.mmd(grid, shifted, kernel).item() == pytest.approx(
        ccnn.mmd(law, shifted, kernel).item(), rel=2e-3
    )


@every_kernel
def test_mmd_gradients_in_points_weights_and_covariances_pass_gradcheck(kernel, gram):
    rng = np.random.default_rng(2)
    inputs = [
        as_float64(v).requires_grad_() for v in (rng.normal(size=(3, 2)), [1, 2, 3], np.eye(2))
    ]
    y = rng.normal(size=(4, 2))

    def compute_distance(x, w, root):
        # Against a Gaussian, the tangent kernel has no derivative in the points.
        sample_only = kernel is compute_cauchy_gram or isinstance(
            kernel, ccnn.metrics.NeuralTangentKernel
        )
        other = y if sample_only else ccnn.Gaussian(y[0], cov=root @ root.T)
        empirical = ccnn.Empirical(x, w)
        return ccnn.mmd(empirical, other, kernel) + ccnn.mmd(empirical, y, kernel) + 0 * root.sum()

    assert torch.autograd.gradcheck(compute_distance, inputs, eps=1e-7, atol=1e-5, fast_mode=True)


def test_mmd_gradient_across_blocks_saves_no_gram_matrix():
    x = torch.randn(1500, 2, generator=torch.Generator().manual_seed(0)).requires_grad_()
    y = x.detach()[:500] * 2
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()) or t, lambda t: t
    ):
        value = ccnn.mmd(x, y, ccnn.GaussianKernel(1))
    assert sum(saved) < 2000**2 / 5
    pool, c = torch.cat([x, y]).double(), as_float64([1 / 1500] * 1500 + [-1 / 500] * 500)
    expected = (c @ (torch.cdist(pool, pool).square() / -2).exp() @ c).sqrt()
    gradients = (torch.autograd.grad(v, x)[0] for v in (value, expected))
    torch.testing.assert_close(*gradients, atol=1e-8, rtol=1e-3)


@pytest.mark.parametrize("shift", [1e-4, 1.0])
@pytest.mark.parametrize("separation", [0, 10, 512_695])
@pytest.mark.parametrize("dim", [3, 12])
def test_mmd_of_large_float32_samples_matches_float64(shift, separation, dim):
    x = torch.randn(700, dim, generator=torch.Generator().manual_seed(0))
    x[::2] += separation
    y = x + shift
    kernel = ccnn.GaussianKernel(1)
    expected = ccnn.mmd(
        x.double(), y.double(), lambda s, t: ((s[:, None] - t).square().sum(-1) / -2).exp()
    )
    assert ccnn.mmd(x, y, kernel).item() == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_mmd_is_independent_of_thread_count(dtype):
    x, y = torch.randn(2, 1800, 2, generator=torch.Generator().manual_seed(0), dtype=dtype)
    values = []
    thread_count = torch.get_num_threads()
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            values.append(ccnn.mmd(x, y, ccnn.GaussianKernel(1)).item())
    finally:
        torch.set_num_threads(thread_count)
    assert values[0] == pytest.approx(values[1], rel=1e-6)


def test_median_length_matches_median_of_positive_distances():
    x, y = np.random.default_rng(3).normal(size=(2, 40, 3))
    expected = np.median(pdist(np.r_[x, y[:9]]))
    assert ccnn.metrics.median_length(x, y[:9]).item() == pytest.approx(expected)
    assert ccnn.metrics.median_length(x).item() == pytest.approx(np.median(pdist(x)))
    assert ccnn.mmd(x, y[:9]).item() == pytest.approx(
        ccnn.mmd(x, y[:9], ccnn.GaussianKernel(expected)).item()
    )
    large_sample = np.random.default_rng(3).normal(size=100_000)
    assert ccnn.metrics.median_length(large_sample).item() == pytest.approx(
        0.6745 * math.sqrt(2), rel=0.1
    )
    for coinciding in (90_000, 99_999, 100_000):
        assert (
            ccnn.metrics.median_length(np.where(np.arange(100_000) < coinciding, 0, large_sample))
            > 0
        )


@pytest.mark.parametrize(("kernel", "gram"), list(KERNELS.values())[:-1], ids=list(KERNELS)[:-1])
def test_kernel_constants_are_attained(kernel, gram):
    ratios = [ccnn.mmd(as_float64([0]), [shift], kernel).item() / shift for shift in (1e-2, 1e-4)]
    if kernel.constants.A1 is None:
        assert ratios[1] > 9 * ratios[0]
    else:
        assert ratios[0] <= kernel.constants.A1 == pytest.approx(ratios[1], rel=1e-3)
    at_zero = math.sqrt(gram(np.zeros((1, 1)), np.zeros((1, 1))).item())
    assert pytest.approx((at_zero, at_zero)) == (kernel.constants.A2, kernel.constants.A3)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("gaussian", "must be a kernel"),
        (ccnn.GaussianKernel, "must be a kernel"),
        (lambda x, y: (x - y).sum(-1), "one value for each pair"),
        (lambda x, y: torch.cdist(x, y), "positive definite"),
        (lambda x, y: 1 / torch.cdist(x, y), "must be finite"),
    ],
)
def test_mmd_with_invalid_kernel_raises(kernel, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ccnn.mmd([0, 1], [2, 4], kernel)


@pytest.mark.parametrize("tangent", [0, 1])
@pytest.mark.parametrize(
    ("dim", "shift", "scale"), [(2, 0, 1), (2, 300, 1), (3, 1, 1e-3), (20, 0, 1)]
)
def test_arc_cosine_mmd_of_point_mass_mixture_matches_sample(tangent, dim, shift, scale):
    x, y = (
        shift + scale * (z - z.mean(0)) for z in np.random.default_rng(0).normal(size=(2, 4, dim))
    )
    kernel = KERNELS["tangent" if tangent else "arccos"][0]
    diracs = ccnn.GaussianMixture(np.ones(4), x, np.zeros((4, dim, dim)))
    assert ccnn.mmd(diracs, y, kernel).item() == pytest.approx(ccnn.mmd(x, y, kernel).item(), 3e-3)


def test_mmd_by_multivariate_quadrature_is_accurate_or_raises():
    def compute_gaussian_gram(x, y):
        return (torch.cdist(x, y).square() / -2).exp()

    law = ccnn.Gaussian(np.zeros(2), std=1)
    x = law.sample(30, seed=0)
    expected = ccnn.mmd(law, x, ccnn.GaussianKernel(1)).item()
    assert ccnn.mmd(law, x, compute_gaussian_gram).item() == pytest.approx(expected, rel=3e-3)
    box = ccnn.Uniform(torch.zeros(20), 1)
    with pytest.raises(ValueError, match="sample"):
        ccnn.mmd(box, box.sample(100, seed=0), ccnn.GaussianKernel(0.1))


def test_median_length_of_periodic_data_matches_full_median():
    x = np.tile([0.0, 0.01, 5, 9], 512) + np.random.default_rng(0).normal(0, 1e-3, 2048)
    expected = np.median(pdist(x[:, None]))
    assert ccnn.metrics.median_length(x).item() == pytest.approx(expected, rel=0.3)


def test_mmd_under_autocast_matches_float64():
    x, y = torch.randn(2, 600, 8, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu"):
        actual = ccnn.mmd(x, y + 0.1)
    assert actual.item() == pytest.approx(ccnn.mmd(x.double(), y.double() + 0.1).item(), rel=1e-5)
