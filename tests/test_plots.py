"""What the plots draw, against closed forms."""

import json
import math
import subprocess
import sys

import numpy as np
import pandas as pd
import plotly.io
import pytest
import torch
from scipy import stats

import ccnn
from ccnn import plots
from ccnn.plots.style import combine_with_slider

GRID = torch.linspace(-6, 6, 300)
LAWS_1D = {
    "gaussian": (ccnn.Gaussian(1.0, std=0.5), stats.norm(1, 0.5)),
    "uniform": (ccnn.Uniform(-1, 3), stats.uniform(-1, 4)),
    "grid": (ccnn.GridLaw(GRID, (-(GRID**2) / 2).exp()), stats.norm()),
    "sample": (stats.norm.ppf((np.arange(5000) + 0.5) / 5000), stats.norm()),
    "far and narrow": (ccnn.Gaussian(np.float64(1e4), std=1e-4), stats.norm(1e4, 1e-4)),
}


@pytest.mark.parametrize("kind", LAWS_1D)
def test_densities_match_scipy_cell_masses(kind):
    law, reference = LAWS_1D[kind]
    trace = plots.densities({kind: law}).data[0]
    x = np.array(trace.x)
    half_cell = (trace.x[1] - trace.x[0]) / 2
    expected = reference.cdf(x + half_cell) - reference.cdf(x - half_cell)
    assert np.array(trace.y) * 2 * half_cell == pytest.approx(expected, abs=3e-4)
    assert expected.sum() > 0.998


def test_densities_components_sum_to_the_mixture():
    law = ccnn.GaussianMixture([0.7, 0.3], [[-1.0], [2.0]], [[[0.25]], [[1.0]]])
    mixture_trace, component_trace = plots.densities(law, components=True).data
    x, indices = np.unique(component_trace.x, return_inverse=True)
    heights = np.array(component_trace.y, dtype=float)
    assert np.isnan(heights).sum() == 2  # a gap after each component
    is_drawn = np.bincount(indices, np.isfinite(heights)) > 0
    total = np.bincount(indices, np.nan_to_num(heights))
    expected = np.interp(x, mixture_trace.x, mixture_trace.y)
    assert total[is_drawn] == pytest.approx(expected[is_drawn], abs=2e-3)


def test_densities_draw_a_point_mass_and_truncate_a_large_batch():
    assert max(plots.densities(ccnn.Gaussian(0.0, std=0)).data[0].y) > 100
    figure = plots.densities(ccnn.Gaussian(torch.zeros(50, 20, 1), std=1))
    assert figure.data[0].name == "(first 8 of 1,000)"


@pytest.mark.parametrize("pair", [(0, 1), (2, 0)])
def test_ellipses_lie_at_one_and_two_sigma_and_fade_with_weight(pair):
    root = np.random.default_rng(0).normal(size=(2, 3, 3))
    means, covariances = np.array([[0.0, 1, 2], [3, 4, 5]]), root @ root.transpose(0, 2, 1)
    figure = plots.ellipses(ccnn.GaussianMixture([0.8, 0.2], means, covariances), pair)
    for trace, mean, cov in zip(figure.data, means, covariances):
        z = np.array([p for p in zip(trace.x, trace.y) if p[0] is not None]) - mean[list(pair)]
        radii = np.einsum("ni,ij,nj->n", z, np.linalg.inv(cov[np.ix_(pair, pair)]), z) ** 0.5
        assert radii == pytest.approx(np.repeat([1, 2], len(z) // 2))
    first_opacity, second_opacity = (
        float(trace.line.color.split(",")[-1][:-1]) for trace in figure.data
    )
    assert first_opacity > 2 * second_opacity


def test_heat_map_peaks_at_the_mean_of_each_time():
    times = torch.linspace(0, 1, 5)
    trace = plots.heat_map(times, ccnn.Gaussian(3 * times[:, None], std=0.2)).data[0]
    assert np.array(trace.y)[np.argmax(trace.z, 0)] == pytest.approx(3 * times.numpy(), abs=0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_plots_accept_tensors_that_require_gradients(dtype):
    x = torch.linspace(0, 1, 6, dtype=dtype, requires_grad=True)
    law = ccnn.Gaussian(torch.stack([x, x], -1), std=0.3)
    figures = [
        plots.densities({"law": law[0], "points": x}),
        plots.ellipses({"law": law[0], "points": law.sample(5, seed=0)[:, 0]}),
        plots.heat_map(x, law),
        plots.paths(x, x),
        plots.lines(x, {"list": list(x), "series": pd.Series(range(6))}, errors={"list": x}),
        plots.bars("abcdef", {"x": x}, "letter"),
    ]
    for figure in [*figures, plots.panels(figures)]:
        assert json.loads(figure.to_json())["data"]
        assert figure.layout.xaxis.title.text and figure.layout.yaxis.title.text
        assert figure.layout.template.layout.colorway == plots.COLOURS


def test_plots_escape_markup_in_labels():
    markup = '<a href="x">y</a>'
    figures = [
        plots.lines([0], {markup: [1]}, markup, markup, title=markup),
        plots.bars([markup], {markup: [1]}),
        plots.densities({markup: ccnn.Uniform(0, 1)}),
    ]
    figure = combine_with_slider({markup: plots.panels(figures, title=markup)}, markup)
    assert "<a" not in str(json.loads(figure.to_json()))


def test_curves_leave_gaps_at_infinite_values_and_at_the_best_loss():
    assert plots.lines([1, 2], {"y": [math.inf, 1]}).data[0].y == (None, 1)
    history = {"step": [0, 1, 2], "validation": [3.0, -0.5, -1.0]}
    assert plots.training_curves(history).layout.yaxis.type is None
    assert plots.training_curves(history, above_best=True).data[0].y == (4, 0.5, None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plots.densities({}), "empty"),
        (lambda: plots.densities(ccnn.Uniform(0, 1), coordinate=1), "`coordinate`"),
        (lambda: plots.ellipses(ccnn.Uniform(0, 1)), "`densities`"),
        (lambda: plots.heat_map([0, 1], ccnn.Uniform(0, 1)), "each time"),
        (lambda: plots.paths([0, 1], torch.zeros(3, 5)), "`values`"),
        (lambda: plots.lines([0, 1], {"y": [1]}), "each x"),
        (lambda: plots.training_curves(None), "`history`"),
    ],
)
def test_plots_raise_value_error_naming_the_invalid_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_plotly_is_imported_lazily_and_keeps_its_default_template():
    code = "import ccnn, sys; sys.exit(bool({'plotly', 'ipywidgets'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
    plots.figure()
    assert plotly.io.templates.default == "plotly"


def test_panels_keep_each_figures_shapes():
    figures = [ccnn.plots.lines([0, 1], {"y": [0, 1]}).add_vline(x) for x in (0.2, 0.7)]
    shapes = ccnn.plots.panels(figures).layout.shapes
    actual = [(shape.x0, shape.xref, shape.yref) for shape in shapes]
    assert actual == [(0.2, "x", "y domain"), (0.7, "x2", "y2 domain")]
