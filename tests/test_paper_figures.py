"""The papers' figures draw the numbers in the shipped tables."""

import pytest

from ccnn.plots import paper
from ccnn.studies.paper_cases import select_example_scenarios
from ccnn.studies.runner import published
from ccnn.studies.trials import MODELS, Experiment


def get_trace_values(figure):
    return [list(trace.y) for trace in figure.data if trace.y is not None]


def contains_values(figure, values):
    return any(y == pytest.approx(list(values), rel=1e-4) for y in get_trace_values(figure))


@pytest.mark.parametrize(
    ("figure", "measure", "unit"),
    [(paper.plot_figure_2, "w2", 1), (paper.plot_figure_5, "moment", 100)],
)
def test_error_figures_plot_table_means_by_model(figure, measure, unit):
    table = published("paper-tables")
    rows = table.query("recipe == 'default' and channel == 'network' and against == 'truth'")
    means = rows[rows.measure == measure].groupby("model").value.mean()
    assert contains_values(figure(table), unit * means[list(MODELS)])


@pytest.mark.parametrize(
    ("figure", "sweep"),
    [(paper.plot_figure_6, "signature"), (paper.plot_figure_7, "mixture-frequencies")],
)
def test_sweep_figures_plot_table_means_by_setting(figure, sweep):
    table = published("paper-sweeps")
    rows = table.query("recipe == 'paper' and measure == 'w2' and against == 'reference'")
    assert contains_values(figure(table), rows[rows.sweep == sweep].groupby("setting").value.mean())


def test_curve_figures_plot_table_values():
    curves = published("paper-curves").query("recipe == 'paper' and step > 0")
    assert contains_values(paper.plot_figure_1(curves), curves.w2.dropna())
    times = published("paper-time")
    rows = times.query("recipe == 'default' and model == 'double_well' and against == 'truth'")
    assert contains_values(paper.plot_error_against_time(times), rows.value)


def test_figure_3_plots_predicted_density():
    split = select_example_scenarios(Experiment("ou_mixture", "paper", seed=0, quick=True))
    peak = max(map(max, get_trace_values(paper.plot_figure_3(split, {"default": split.true_laws}))))
    assert peak >= split.true_laws.log_prob(split.true_laws.mean).exp().max() * 0.99
