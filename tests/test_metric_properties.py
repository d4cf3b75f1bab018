"""Properties that every metric must satisfy."""

import math
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import ccnn

EXACT = {
    "w1": partial(ccnn.wasserstein, p=1),
    "w2": ccnn.wasserstein,
    "sliced": ccnn.sliced_wasserstein,
    "gaussian": ccnn.GaussianKernel(0.7),
    "laplacian": ccnn.LaplacianKernel(0.7),
    "matern": ccnn.MaternKernel(0.7),
    "arccos": ccnn.metrics.ArcCosineKernel(),
    "tangent": ccnn.metrics.NeuralTangentKernel(),
    "barron": ccnn.barron,
}
SEARCHED = {
    "flow": ccnn.metrics.Flow(starts=4, steps=4),
    "deep": ccnn.metrics.DeepBarron(starts=4, steps=4),
}
METRICS = EXACT | SEARCHED | {"median": ccnn.mmd}
every_metric = pytest.mark.parametrize("metric", METRICS.values(), ids=METRICS)


@st.composite
def generate_empirical_laws(draw, count):
    dim = draw(st.integers(1, 2))
    number = st.integers(-12, 12).map(lambda k: k / 4)
    atom = st.tuples(*[number] * dim, st.integers(1, 5))
    tables = (np.array(draw(st.lists(atom, min_size=1, max_size=6))) for _ in range(count))
    return [ccnn.Empirical(table[:, :-1], table[:, -1]) for table in tables]


def make_laws(dim):
    """Return one law of each type, each with batch shape (2,)."""
    rng = np.random.default_rng(dim)
    covariances = rng.uniform(0.2, 1, (2, 2, 1, 1)) * (np.eye(dim) + 0.3)
    mixture = ccnn.GaussianMixture([1, 2], rng.normal(size=(2, 2, dim)), covariances)
    laws = [ccnn.Empirical(rng.normal(size=(6, 2, dim)), rng.uniform(size=6)), mixture]
    if dim > 1:
        return laws
    nodes = np.linspace(-7, 7, 60)
    grid = ccnn.GridLaw(
        np.tile(nodes[:, None, None], (1, 2, 1)), mixture[[1, 0]].log_prob(nodes).exp()
    )
    return [*laws, grid, ccnn.Uniform(-rng.uniform(size=(2, 1)), 1)]


@pytest.mark.parametrize("metric", EXACT.values(), ids=EXACT)
@given(generate_empirical_laws(3))
def test_metric_is_symmetric_and_satisfies_triangle_inequality(metric, laws):
    a, b, c = laws
    assert metric(a, b).item() == pytest.approx(metric(b, a).item(), abs=1e-7)
    assert metric(a, c) <= metric(a, b) + metric(b, c) + 1e-7


@settings(max_examples=15)
@given(generate_empirical_laws(2))
def test_flow_ipm_lies_between_barron_and_w1(pair):
    a, b = pair
    mean_distance, neuron, flow = (a.mean - b.mean).norm(), ccnn.barron(a, b), ccnn.flow_ipm(a, b)
    assert max(mean_distance, neuron) - 1e-12 <= flow <= ccnn.wasserstein(a, b, 1) + 1e-12
    assert flow.item() == pytest.approx(ccnn.flow_ipm(b, a).item(), rel=1e-3)
    kernel = ccnn.mmd(a, b, ccnn.metrics.ArcCosineKernel())
    assert max(mean_distance / 2, kernel / math.sqrt(2 * a.dim + 2)) <= neuron + 1e-7


@every_metric
@pytest.mark.parametrize("dim", [1, 3])
def test_metric_of_broadcast_laws_matches_single_pairs(metric, dim):
    laws = make_laws(dim)
    for a, b in zip(laws, laws[1:] + laws[:1]) if dim == 1 else [laws]:
        if dim > 1 and metric in (EXACT["w1"], EXACT["w2"]):
            with pytest.raises(ValueError, match="sliced_wasserstein"):
                metric(a, b)
            continue
        table = metric(a[:, None], b)
        assert table.shape == (2, 2)
        assert table[1, 0].item() == pytest.approx(metric(a[1], b[0]).item(), rel=1e-4)


@every_metric
@pytest.mark.parametrize("dim", [1, 2, 3])
def test_metric_of_identical_samples_is_zero_with_finite_gradient(metric, dim):
    x = torch.randn(20, dim, generator=torch.Generator().manual_seed(0)).requires_grad_()
    value = metric(x, x.detach())
    assert value == 0 and value.dtype == torch.float32
    assert torch.autograd.grad(value, x)[0].isfinite().all()
    assert metric(x.detach(), x.detach().flip(0)) < 1e-7


@every_metric
def test_metric_of_identical_mixtures_is_zero_with_finite_gradient(metric):
    means = torch.tensor([[0.0], [1.0]], requires_grad=True)
    variances = torch.tensor([[[0.5]], [[0.0]]], requires_grad=True)
    law = ccnn.GaussianMixture([1, 3], means, variances)
    assert (value := metric(law, law.detach())) == 0
    assert all(
        g.isfinite().all()
        for g in torch.autograd.grad(value, (means, variances), retain_graph=True)
    )
    other = ccnn.Gaussian(2, std=1)
    gradients = torch.autograd.grad(metric(law, other), (means, variances))
    assert gradients[0].sum() < 0 and gradients[1].isfinite().all()


@every_metric
def test_metric_accepts_array_types_and_raises_on_invalid_input(metric):
    x, y = np.arange(8) ** 2 / 10, np.array([3, 1, 2])
    expected = metric(x[:, None], y[:, None])
    for equivalent in (
        x,
        x[::-1],
        list(x),
        pd.Series(x),
        pd.DataFrame(x),
        ccnn.Empirical(x, [5] * 8),
    ):
        assert metric(equivalent, y.astype(float)).item() == pytest.approx(expected.item())
    assert expected.shape == () and metric([1.5], x) > 0
    for invalid, message in (([], "empty"), ([0, math.nan], "finite"), ([[0, 1]], "dimension")):
        with pytest.raises(ValueError, match=message):
            metric(invalid, y)
    with pytest.raises(ValueError, match="broadcast"):
        metric(np.zeros((4, 2, 1)), np.zeros((4, 3, 1)))


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_metrics_of_large_float32_coordinates_match_closed_forms(dim):
    x, y = torch.zeros(2, 1, dim)
    x[0, 0], y[0, 0] = 512_695, 512_804
    r = 109 / 100
    for metric, expected in [
        (ccnn.wasserstein, 109),
        (partial(ccnn.sliced_wasserstein, directions=6), 109 / math.sqrt(dim)),
        (ccnn.GaussianKernel(100), math.sqrt(2 - 2 * math.exp(-r * r / 2))),
        (ccnn.LaplacianKernel(100), math.sqrt(2 - 2 * math.exp(-r))),
        (ccnn.metrics.ArcCosineKernel(), 109),
        (ccnn.metrics.NeuralTangentKernel(), math.sqrt(2 * 109**2 + 2 * 109 / math.pi)),
        (ccnn.barron, 109),
        (ccnn.flow_ipm, 109),
    ]:
        assert metric(x, y).item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("shift", "scale"), [(1e4, 1), (0, 1e-4), (1e4, 1e-4)])
@pytest.mark.parametrize("metric", [ccnn.wasserstein, ccnn.mmd, ccnn.kolmogorov])
def test_metric_is_equivariant_under_translation_and_scaling(metric, shift, scale):
    x = np.random.default_rng(0).normal(size=30)

    def compute_distances(shift, scale):
        a, b = (ccnn.Gaussian(np.array([shift]), std=scale * s) for s in (1, 1.5))
        return torch.stack([metric(a, b), metric(a, shift + scale * x)])

    factor = scale if metric is ccnn.wasserstein else 1
    torch.testing.assert_close(
        compute_distances(shift, scale), factor * compute_distances(0.0, 1), rtol=1e-5, atol=0
    )


CLASSES = {k: v for k, v in METRICS.items() if isinstance(v, ccnn.metrics.FunctionClass)}
CLASSES |= {
    "barron": ccnn.metrics.Barron(),
    "median": ccnn.GaussianKernel(),
    "w1": ccnn.metrics.Lipschitz(),
}


@pytest.mark.parametrize("functions", CLASSES.values(), ids=CLASSES)
def test_witness_attains_ipm_and_satisfies_constants(functions):
    a, b = make_laws(1)[0], ccnn.Empirical(np.linspace(-1, 2, 5))
    result = ccnn.metrics.witness(a, b, functions)
    torch.testing.assert_close(a.expect(result) - result(b.points).mean(0), functions(a, b))
    assert (result.lower <= result.upper).all()
    line = np.linspace(-4, 4, 801)
    if functions.constants.A1 is not None:
        assert result(line).diff(dim=0).abs().max() <= 0.01 * functions.constants.A1 + 1e-9
    assert result(0).abs().max() <= functions.constants.A2 + 1e-9


def test_divergences_match_scipy_and_closed_forms():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=40).round(1), rng.normal(size=25).round(1)
    normal, wide = (ccnn.Gaussian(np.zeros(1), std=std) for std in (1, 2))
    assert ccnn.kolmogorov(x, y).item() == pytest.approx(stats.ks_2samp(x, y).statistic)
    assert ccnn.kolmogorov(normal, x).item() == pytest.approx(stats.kstest(x, "norm").statistic)
    assert ccnn.metrics.Lipschitz()(x, y).item() == pytest.approx(stats.wasserstein_distance(x, y))
    crossing = math.sqrt(8 * math.log(2) / 3)
    max_difference = stats.norm.cdf(crossing) - stats.norm.cdf(crossing / 2)
    nodes = np.linspace(-13, 13, 400)
    for other in (wide, ccnn.GridLaw(nodes, wide.log_prob(nodes).exp())):
        assert ccnn.kolmogorov(normal, other).item() == pytest.approx(max_difference, rel=1e-5)
        assert ccnn.metrics.total_variation(normal, other).item() == pytest.approx(
            2 * max_difference, rel=1e-5
        )
        assert ccnn.metrics.relative_entropy(normal, other).item() == pytest.approx(
            math.log(2) - 3 / 8, rel=1e-5
        )
        assert ccnn.metrics.relative_entropy(wide, other) < 1e-7
    short, long = ccnn.Uniform(0, 1), ccnn.Uniform(0, 4)
    assert ccnn.metrics.relative_entropy(short, long).item() == pytest.approx(math.log(4))
    assert ccnn.metrics.relative_entropy(long, short) == math.inf
    with pytest.raises(TypeError, match="`b` has atoms"):
        ccnn.metrics.total_variation(normal, x)
    with pytest.raises(ValueError, match="dimension 1; got dimension 2"):
        ccnn.kolmogorov([[0, 1]], [[1, 0]])


def test_sup_distance_reduces_first_batch_axis():
    means = torch.tensor([[0.0, 1.0], [3.0, 0.5], [2.0, 0.0]])[..., None]
    flow, constant = ccnn.Gaussian(means, std=1), ccnn.Gaussian(0, std=1)
    torch.testing.assert_close(
        ccnn.metrics.sup_distance(flow, constant, ccnn.wasserstein), torch.tensor([3.0, 1.0])
    )
    with pytest.raises(ValueError, match="at="):
        ccnn.metrics.sup_distance(constant, constant)
