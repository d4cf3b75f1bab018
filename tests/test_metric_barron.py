"""The Barron, flow and parametric IPMs, against enumeration and closed forms."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, optimize

import ccnn
from ccnn.metrics.relu.exact_search import _search_1d_vectorised


def as_float64(values):
    return torch.as_tensor(values, dtype=torch.float64)


def whiten_points(x):
    x = x - x.mean(0)
    return x @ np.linalg.inv(np.linalg.cholesky(x.T @ x / len(x))).T


def make_2d_case(index):
    """Return one of ten kinds of 2-D pair. Kinds 3 to 9 nearly match in their first two moments."""
    rng = np.random.default_rng([7, index])
    kind = index % 10
    (n, m), k = rng.integers(5, 150, 2), rng.integers(4, 14)
    x, y, u, v = rng.normal(size=(n, 2)), rng.normal(size=(m, 2)), None, None
    if kind == 1:  # heavy tails against a skewed law
        x, y = rng.standard_t(2, (n, 2)), rng.exponential(size=(m, 2)) - 1
    elif kind == 2:
        u, v = rng.dirichlet(np.ones(n)), rng.dirichlet(np.ones(m))
    elif kind == 3:  # two interleaved polygons
        angles = np.arange(2 * k) * np.pi / k + rng.uniform()
        z = np.c_[np.cos(angles), np.sin(angles)] + 0.3 * x[0]
        x, y = z[::2], z[1::2]
    elif kind == 4:  # a comb: the k-th difference along a line
        z = np.linspace(-1, 1, k + 1)[:, None] * x[0] + y[0]
        w = [math.comb(k, i) for i in range(k + 1)]
        x, y, u, v = z[::2], z[1::2], w[::2], w[1::2]
    elif kind == 5:  # a sheared chessboard
        cells = np.indices((k, k)).reshape(2, -1).T
        z, black = (2 * cells / k - 1) @ x[:2], cells.sum(1) % 2 == 0
        x, y = z[black], z[~black]
    elif kind >= 6:  # whitened; then translated, scaled or stretched
        shift = x[0] * 10 ** rng.uniform(1, 5) * (kind == 7)
        matrix = {8: np.eye(2) * 10 ** rng.uniform(-4, 4), 9: [[5, 1], [0, 0.2]]}.get(
            kind, np.eye(2)
        )
        x, y = (whiten_points(z) @ matrix + shift for z in (x, rng.uniform(size=(m, 2))))
    return ccnn.Empirical(x, u), ccnn.Empirical(y, v)


def enumerate_best_neuron(x, c):
    """Project the sum over every subset of points onto every face of the arrangement."""
    u = np.c_[x, np.ones(len(x))]
    subsets = (np.arange(2 ** len(x))[:, None] >> np.arange(len(x))) & 1
    gradients = (subsets * c) @ u
    thetas = [gradients] + [gradients - np.outer(gradients @ row, row) / (row @ row) for row in u]
    if u.shape[1] == 3:
        thetas.append(np.cross(u[:, None], u).reshape(-1, 3))
    thetas = np.concatenate(thetas)
    thetas = thetas / np.linalg.norm(thetas, axis=1, keepdims=True).clip(1e-9)
    return np.abs((np.r_[thetas, -thetas] @ u.T).clip(0) @ c).max()


@pytest.mark.parametrize("name", ["1d_diracs", "1d_kink", "2d_diracs", "2d_weighted"])
def test_barron_of_samples_matches_oracle(oracles, name):
    case = oracles[f"barron_{name}"]
    inputs = case["inputs"]
    a, b = (ccnn.Empirical(as_float64(inputs[x]), inputs.get(w)) for x, w in ("xp", "yq"))
    result = ccnn.metrics.barron_witness(a, b)
    assert result.exact
    for value in (ccnn.barron(a, b), result.lower, result.upper):
        assert value.item() == pytest.approx(case["expected"], rel=1e-10)


def test_barron_of_gaussians_and_rademacher_match_oracles(oracles):
    case = oracles["barron_2d_gaussians"]
    laws = (
        ccnn.Gaussian([0, 0], cov=as_float64(case["inputs"][key])) for key in ("cov_x", "cov_y")
    )
    assert ccnn.barron(*laws).item() == pytest.approx(case["expected"], rel=1e-8)
    case = oracles["rademacher_barron_1d"]
    actual = ccnn.metrics.rademacher(as_float64(case["inputs"]["x"]), ccnn.metrics.Barron())
    assert actual.item() == pytest.approx(case["expected"], rel=1e-10)


@pytest.mark.parametrize("dim", [1, 2])
@pytest.mark.parametrize("lattice", [False, True], ids=["general", "ties and lines"])
def test_barron_of_small_samples_matches_enumeration(dim, lattice):
    rng = np.random.default_rng(0)
    for trial in range(150):
        n, m = rng.integers(1, 5, 2)
        z = rng.integers(-1, 2, (n + m, dim)) if lattice else rng.normal(size=(n + m, dim))
        z = z * rng.choice([0.1, 1, 5]) + rng.choice([0, 0, 2])
        u, v = (rng.dirichlet(np.ones(k)) if trial % 2 else None for k in (n, m))
        a, b = ccnn.Empirical(z[:n], u), ccnn.Empirical(z[n:], v)
        expected = enumerate_best_neuron(z, np.r_[a.weights, -b.weights])
        assert ccnn.barron(a, b).item() == pytest.approx(expected, rel=1e-9, abs=1e-12)


@pytest.mark.parametrize("index", range(50))
def test_barron_by_gradient_ascent_is_within_one_percent_of_exact(index):
    a, b = make_2d_case(index)
    exact = ccnn.barron(a, b)
    result = ccnn.metrics.witness(a, b, ccnn.metrics.Barron(exact_up_to=0))
    assert 0.99 * exact <= result.lower <= exact * (1 + 1e-6) <= result.upper * (1 + 1e-5)


@pytest.mark.parametrize("dim", [3, 20])
def test_barron_of_two_points_matches_closed_form(dim):
    rng = np.random.default_rng(1)
    x, y = rng.normal(size=(2, 1, 6, dim))
    for value, s, t in zip(ccnn.barron(x, y), x[0], y[0]):
        v, u = sorted((np.append(s, 1), np.append(t, 1)), key=np.linalg.norm)
        expected = np.linalg.norm(u - np.clip(u @ v / (v @ v), 0, 1) * v)
        assert value.item() == pytest.approx(expected, rel=1e-5)


def test_barron_of_smooth_1d_laws_matches_search_over_angles():
    a = ccnn.GaussianMixture(as_float64([0.3, 0.7]), [[-1], [0.5]], [[[0.16]], [[0.36]]])
    nodes = torch.linspace(-5, 5, 20_001).double()
    masses = a.log_prob(nodes).softmax(0)
    x = as_float64([-1, 0.3, 0.8])
    uniform_nodes = as_float64(np.linspace(-1.5, 1.6, 20_001)[1::2])
    grid = ccnn.GridLaw(nodes[::50], masses[::50])
    for other, points in ((x, x), (ccnn.Uniform(as_float64(-1.5), 1.6), uniform_nodes)):

        def compute_loss(angle, points=points):
            first, second = (
                (math.cos(angle) * z + math.sin(angle)).relu() for z in (nodes, points)
            )
            return -abs(masses @ first - second.mean()).item()

        start = min(np.linspace(0, 2 * np.pi, 400), key=compute_loss)
        expected = -optimize.minimize_scalar(
            compute_loss, bracket=(start - 0.02, start, start + 0.02), tol=1e-12
        ).fun
        assert ccnn.barron(a, other).item() == pytest.approx(expected, rel=1e-5)
        assert ccnn.barron(grid, other).item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_barron_gradient_with_kink_at_a_point_matches_finite_differences(dim):
    rng = np.random.default_rng(2)
    for _ in range(4):
        x, y = rng.normal(size=(2, 5, dim))
        x = as_float64(x - 0.8 * (x - y).mean(0)).requires_grad_()
        step = as_float64(rng.normal(size=x.shape))
        derivative = (torch.autograd.grad(ccnn.barron(x, y), x)[0] * step).sum().item()
        above, below = (ccnn.barron(x.detach() + h * step, y).item() for h in (2e-3, -2e-3))
        assert derivative == pytest.approx((above - below) / 4e-3, abs=5e-3)


EVEN = ccnn.Empirical(as_float64([-0.6, 0, 0.6]), [1, 6, 1])
ODD = as_float64([-0.3, 0.3])


def test_flow_witness_of_fourth_difference_exceeds_barron_and_solves_its_ode():
    result = ccnn.metrics.flow_witness(EVEN, ODD)
    assert ccnn.barron(EVEN, ODD).item() == pytest.approx(0.075)
    assert 0.08 < result.lower < result.upper == ccnn.wasserstein(EVEN, ODD, 1)
    normals, vectors = (result.parameters[name].numpy() for name in ("normals", "vectors"))
    np.testing.assert_allclose(np.linalg.norm(normals, axis=1), 1)
    for x in (-0.6, -0.3, 0, 0.3, 0.6):
        z = np.array([x, 1, 0])
        for w, v in zip(normals, vectors):
            field = lambda _, z, w=w, v=v: v * max(w @ z, 0)  # noqa: E731
            z = integrate.solve_ivp(field, (0, 1), z, rtol=1e-10, atol=1e-12).y[:, -1]
        expected = max(normals[-1] @ z, 0) / math.exp(np.linalg.norm(vectors, axis=1).sum())
        assert (result(x) * result.parameters["sign"]).item() == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("depth", [2, 3])
def test_deep_barron_of_fourth_difference_lies_between_barron_and_w1(depth):
    assert 0.08 < ccnn.metrics.DeepBarron(depth)(EVEN, ODD) < ccnn.wasserstein(EVEN, ODD, 1)


def test_parametric_class_of_neurons_matches_barron():
    neurons = ccnn.metrics.Parametric(
        lambda t, x: (x @ t[:2] + t[2]).relu(), 3, lambda t: t / t.norm()
    )
    a, b = make_2d_case(6)
    with torch.inference_mode():
        assert ccnn.metrics.ipm(a, b, neurons).item() == pytest.approx(
            ccnn.barron(a, b).item(), rel=0.01
        )
    assert ccnn.metrics.witness(a, b, neurons).upper == math.inf
    with pytest.raises(ValueError, match="one value for each point"):
        ccnn.metrics.ipm(a, b, ccnn.metrics.Parametric(lambda t, x: x * t, 2))


def test_flow_witness_of_2d_mixtures_exceeds_barron_and_matches_sampling():
    def make_narrow_mixture(points, weights):
        means = torch.nn.functional.pad(as_float64(points)[:, None], (0, 1))
        return ccnn.GaussianMixture(weights, means, 1e-4 * torch.eye(2).expand(len(means), 2, 2))

    a, b = make_narrow_mixture([-0.6, 0, 0.6], [1, 6, 1]), make_narrow_mixture([-0.3, 0.3], [1, 1])
    result = ccnn.metrics.flow_witness(a, b)
    assert result.lower > 1.08 * ccnn.barron(a, b)
    x, y = (law.sample(200_000, seed=0) for law in (a, b))
    assert result.lower.item() == pytest.approx(
        float(result(x).mean() - result(y).mean()), abs=1.5e-3
    )
    standard_mixture = ccnn.GaussianMixture([1, 2], torch.zeros(2, 2), torch.eye(2).expand(2, 2, 2))
    assert ccnn.flow_ipm(standard_mixture, ccnn.Gaussian([0, 0], std=1)) < 1e-9


@pytest.mark.parametrize("balanced", [False, True])
def test_vectorised_1d_search_matches_enumeration(balanced):
    rng = np.random.default_rng(3)
    x = np.r_[rng.normal(size=(40, 6)), rng.integers(-1, 2, (40, 6))] + rng.choice([0, 3], (80, 1))
    c = rng.normal(size=x.shape)
    c -= balanced * c.mean(1, keepdims=True)
    value, neuron = _search_1d_vectorised(as_float64(x), as_float64(c))
    np.testing.assert_allclose(value, list(map(enumerate_best_neuron, x, c)), atol=1e-12)
    attained = ((neuron[:, :1] * as_float64(x) + neuron[:, 1:]).relu() * as_float64(c)).sum(1).abs()
    np.testing.assert_allclose(attained, value, atol=1e-12)
