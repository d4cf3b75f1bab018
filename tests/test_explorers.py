"""Every explorer, without a browser: each control changes what is shown, inside the axes."""

import json
import re

import ipywidgets
import numpy as np
import plotly.graph_objects as go
import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

import ccnn
from ccnn.explorers import Explorer, View, explore_training, slider
from ccnn.explorers.base import list_control_values


def fit_quickly(problem, **options):
    return ccnn.fit(problem, effort=0.03, progress=False, **options), problem


def make_custom_problem(dim=1, sigma0=None, initial=None, horizon=1.0):
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: mu.mean - x - x.sin(), 0.4, sigma0, dim=dim)
    initial = ccnn.GaussianFamily((-1, 1), (0.3, 0.6)) if initial is None else initial
    return ccnn.Problem(sde, initial, horizon, steps=20)


def make_functional_arguments(problem, V, is_given=True):
    net, _ = fit_quickly(problem)
    psi = ccnn.fit_functional(V, net, problem, effort=0.03, progress=False)
    return (psi, net, problem, V) if is_given else (ccnn.networks.ConditionalNet(net, psi), problem)


def load_network_arguments():
    net, problem = fit_quickly(make_custom_problem(sigma0=0.3))
    return net, problem.sample(3, seed=1)


def sample_empirical_laws(count, generator):
    return ccnn.Empirical(torch.randn(30, count, 1, generator=generator))


def make_general_game():
    return ccnn.Game(
        lambda t, x, mu, a: a,
        lambda t, x, mu, a: (a**2 + (x - mu.mean / 2) ** 2).sum(-1) / 2,
        sigma=0.5,
        initial=ccnn.Gaussian(1.0, std=0.3),
    )


def make_samples(*shape):
    return np.random.default_rng(shape).normal(size=shape)


CASES = {
    "models": lambda: (),
    "features": lambda: ("features",),
    "distances": lambda: ("distances",),
    "rates": lambda: ("rates",),
    "game": lambda: ("game",),
    "network": lambda: fit_quickly(ccnn.models.double_well()),
    "network, 2 dimensions": lambda: fit_quickly(ccnn.models.ou_2d()),
    "network, 3 dimensions and noises": lambda: fit_quickly(make_custom_problem(3, 0.3)),
    "network, no common noise": lambda: fit_quickly(make_custom_problem()),
    "network, one initial law": lambda: fit_quickly(
        make_custom_problem(1, 0.3, ccnn.Gaussian(0.5, std=0))
    ),
    "network, empirical laws": lambda: fit_quickly(
        make_custom_problem(1, [[0.3, 0.1]], sample_empirical_laws)
    ),
    "network, any time": lambda: fit_quickly(make_custom_problem(1, 0.3), at="all"),
    "network, early time": lambda: fit_quickly(make_custom_problem(1, 0.3, horizon=2.0), at=1.9),
    "network alone": load_network_arguments,
    "functional": lambda: make_functional_arguments(
        ccnn.models.ou_mixture(), ccnn.networks.quantile_functional
    ),
    "vector functional": lambda: make_functional_arguments(
        make_custom_problem(2, 0.3), lambda x, mu: x * mu.mean, False
    ),
    "problem in 3 dimensions": lambda: (make_custom_problem(3),),
    "equation": lambda: (
        make_custom_problem(1, 0.3).sde,
        make_custom_problem(1, 0.3).sample(2, seed=0),
    ),
    "scenarios": lambda: (make_custom_problem(2, 0.3).sample(4, seed=0),),
    "law": lambda: (ccnn.Uniform([[0.0], [1.0]], [[2.0], [4.0]]),),
    "sample": lambda: (make_samples(50, 3),),
    "two samples": lambda: (make_samples(900, 3), make_samples(40, 3) + 1),
    "systemic risk": lambda: (ccnn.games.SystemicRisk(),),
    "general game": lambda: (make_general_game(),),
}


def get_trace_data(explorer):
    return [[t | {"uid": None} for t in figure.to_dict()["data"]] for figure in explorer.figures]


def get_browser_state(explorer):
    """The figures that a newly loaded page receives."""
    return [json.loads(figure._snapshot.value) for figure in explorer.figures]


def get_axes(figures):
    """The declared range, title and plotted values of each axis, in the units of its range."""
    axes = {}
    for index, figure in enumerate(figures):
        for letter in "xy":
            axis = figure["layout"][f"{letter}axis"]
            if "range" in axis:
                values = np.array([v for trace in figure["data"] for v in trace[letter]], float)
                values = np.log10(values[values > 0]) if axis.get("type") == "log" else values
                axes[index, letter] = axis["range"], axis["title"], values[np.isfinite(values)]
    return axes


def contains(interval, values):
    low, high = interval
    return bool(np.all(np.abs(values - (low + high) / 2) <= (high - low) * (0.5 + 1e-6)))


def assert_data_inside_axes(explorer, context):
    figures = get_browser_state(explorer)
    for key, (interval, _, values) in get_axes(figures).items():
        assert contains(interval, values), (context, key)
    # A density that was evaluated on too short an interval fits the axes, but loses mass.
    for figure in figures:
        for trace in figure["data"]:
            if trace["type"] == "heatmap":
                masses = np.sum(trace["z"], 0) * (trace["y"][1] - trace["y"][0])
                assert masses.min() > 0.99, context
            elif figure["layout"]["yaxis"]["title"]["text"] == "density":
                is_component = trace["line"].get("dash") == "dot"
                spacing = trace["x"][1] - trace["x"][0]
                assert is_component or np.sum(trace["y"]) * spacing > 0.99, context


def drive_to_both_ends(explorer, name):
    """Set a control to each end, and check the axes; return whether the figures changed."""
    control = explorer.controls[name]
    has_changed = False
    opening_value = control.value
    for value in list_control_values(control, 2):
        before = get_browser_state(explorer)
        control.value = value
        after = get_browser_state(explorer)
        has_changed |= after != before
        assert_data_inside_axes(explorer, (name, value))
        assert "nan" not in explorer.caption.value
        old_axes = get_axes(before)
        for key, (interval, title, values) in get_axes(after).items():
            old_interval, old_title, _ = old_axes[key]
            is_same_quantity = title == old_title and name not in ("across", "up", "output")
            if is_same_quantity and contains(old_interval, values):
                assert interval == old_interval or np.ptp(old_interval) > 5 * np.ptp(interval)
    if name in ("across", "up"):  # leave two different coordinates for the next control
        control.value = opening_value
    return has_changed


@pytest.mark.parametrize("case", CASES)
def test_every_control_redraws_with_all_data_inside_the_axes(case):
    explorer = ccnn.explore(*CASES[case]())
    assert isinstance(explorer, ipywidgets.Box)
    for figure in explorer.figures:
        assert isinstance(figure, go.FigureWidget)
        assert figure.layout.xaxis.title.text and figure.layout.yaxis.title.text
    assert_data_inside_axes(explorer, "opening state")
    for name in [name for name in explorer.controls if name != "model"]:
        assert drive_to_both_ends(explorer, name), name
    assert get_trace_data(explorer) == get_trace_data(explorer.draw(**explorer.values))


@pytest.fixture(scope="module")
def planar_functional():
    return make_functional_arguments(ccnn.models.ou_2d(), ccnn.networks.moment_functional)


@pytest.mark.parametrize("component", ["simulator", "encoder", "mdn", "cylindrical", "ipm"])
def test_a_component_explorer_has_both_views_with_all_data_inside_the_axes(component, request):
    arguments = request.getfixturevalue("planar_functional") if component == "cylindrical" else ()
    explorer = getattr(ccnn.explorers, f"explore_{component}")(*arguments)
    assert {"density", "x2"} <= {figure.layout.yaxis.title.text for figure in explorer.figures}
    for name in explorer.controls:
        assert drive_to_both_ends(explorer, name) == (name not in ("effort", "components")), name


def test_explore_cylindrical_first_test_function_matches_the_closed_form(planar_functional):
    psi, net, problem, _ = planar_functional
    explorer = ccnn.explorers.explore_cylindrical(psi, net, problem)
    law = net(problem.sample(32, seed=0))[0]
    frequency = psi.features.frequencies[0].float()
    curve = explorer.figures[2].data[0]
    z = (np.array(curve.x) - law.mean[0].item()) / law.std[0].item()
    assert curve.y == pytest.approx(np.cos(frequency[0].item() * z), abs=1e-4)
    expected = (((law.sample(20_000, seed=0) - law.mean) / law.std) @ frequency).cos().mean()
    reported = re.search(r"integral (-?[\d.]+)\.", explorer.caption.value)[1]
    assert float(reported) == pytest.approx(expected.item(), abs=0.02)


def test_training_controls_keep_all_data_inside_the_axes():
    explorer = explore_training(ccnn.models.ou_gaussian())
    changed = [name for name in explorer.controls if drive_to_both_ends(explorer, name)]
    assert changed == ["scenario"]


@pytest.mark.slow
def test_every_model_opens_with_its_own_parameters_inside_the_axes():
    explorer = ccnn.explore("ou_gaussian")
    assert explorer.controls["model_rate"].value == 1
    for model in explorer.controls["model"].options:
        before = get_trace_data(explorer)
        explorer.controls["model"].value = model
        assert get_trace_data(explorer) != before, model
        assert "No result" not in explorer.caption.value
        explorer.controls["particles"].value = 20
        parameters = [c for name, c in explorer.controls.items() if name.startswith("model_")]
        for control in parameters:  # move them together: each redraw solves the equation
            control.unobserve(explorer.redraw, "value")
        for end in ("min", "max"):
            before = get_trace_data(explorer)
            for control in parameters:
                control.value = getattr(control, end)
            explorer.redraw()
            assert get_trace_data(explorer) != before, (model, end)
            assert_data_inside_axes(explorer, (model, end))


def make_peak_explorer():
    def draw(peak):
        return View([ccnn.plots.lines([0, 1], {"y": [0, peak]}, ylim=(-1, 1))])

    return Explorer("", draw, {"peak": slider("peak", 0, -100, 100)})


@hypothesis_settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.floats(-4, 4), max_size=5))
def test_an_axis_moves_only_when_the_data_leaves_it(peaks):
    explorer = make_peak_explorer()
    for peak in peaks:
        old_low, old_high = explorer.figures[0].layout.yaxis.range
        explorer.controls["peak"].value = peak
        low, high = explorer.figures[0].layout.yaxis.range
        assert low <= old_low and old_high <= high and contains((low, high), peak)
        assert ((low, high) == (old_low, old_high)) == contains((old_low, old_high), peak)


def test_an_axis_returns_to_its_declared_range_after_a_spike():
    explorer = make_peak_explorer()
    explorer.controls["peak"].value = 100
    explorer.controls["peak"].value = 0.5
    assert explorer.figures[0].layout.yaxis.range == (-1, 1)


def test_every_step_of_a_static_figure_contains_its_data():
    explorer = make_peak_explorer()
    steps = explorer.to_figure(steps=3).layout.sliders[0].steps
    for step, peak in zip(steps, (-100, 0, 100), strict=True):
        assert contains(step.args[1]["yaxis.range"], peak)
    assert explorer.figures[0].layout.yaxis.range == (-1, 1)


def test_figure_edits_are_sent_to_the_browser_and_survive_a_redraw():
    explorer = make_peak_explorer()
    figure = explorer.figures[0]
    figure.update_layout(title_text="edited")
    explorer.controls["peak"].value = 0.5
    figure.add_scatter(x=[0], y=[0.25])
    figure.data = figure.data[::-1]
    (state,) = get_browser_state(explorer)
    assert state["layout"]["title"]["text"] == "edited"
    assert [trace["y"] for trace in state["data"]] == [[0.25], [0, 0.5]]


def test_figures_share_one_copy_of_plotly():
    states = [make_peak_explorer().figures[0].get_state() for _ in range(2)]
    assert states[0]["_plotly_source"] == states[1]["_plotly_source"]
    assert len(json.dumps(states[0])) < 10_000


def test_explore_models_in_2d_draws_and_reports_the_exact_law():
    problem = ccnn.models.ou_2d()
    explorer = ccnn.explore("ou_2d")
    explorer.controls["particles"].value = 20
    expected = problem.exact(problem.sample(32, seed=0)[0])[0]
    reported = re.search(r"standard deviation ([\d.]+)\.", explorer.caption.value)[1]
    assert float(reported) == pytest.approx(expected.std[0].item(), rel=0.005)
    assert [trace.name for trace in explorer.figures[0].data if trace.name] == [
        "true law",
        "particles",
    ]
    assert "among the 500 particles" in ccnn.explore(make_custom_problem(3)).caption.value


def test_explore_network_reports_a_horizon_mismatch():
    net, problem = fit_quickly(make_custom_problem(1, 0.3))
    assert "horizon" not in ccnn.explore(net, problem).caption.value
    caption = ccnn.explore(net, make_custom_problem(1, 0.3, horizon=2.0)).caption.value
    assert "Shown at t = 1: the network's horizon is 1, and the scenarios' is 2." in caption


def test_explore_distances_states_the_unit_of_the_shift():
    explorer = ccnn.explore(ccnn.Gaussian(0.0, std=3), ccnn.Gaussian(0.0, std=3))
    explorer.controls["shift"].value = 1
    assert "s.d. of 3" in explorer.controls["shift"].description
    assert "W2 3." in explorer.caption.value


def test_explore_network_reports_the_w2_error_of_the_perturbed_scenario():
    net, problem = fit_quickly(ccnn.models.double_well())
    explorer = ccnn.explore(net, problem)
    explorer.controls["scenario"].value = 5
    explorer.controls["end"].value = 0.7
    explorer.controls["end"].value = 1  # prefetched with the previous position
    scenario = problem.sample(32, seed=0)[5]
    perturbed = ccnn.Scenarios(
        scenario.initial, scenario.path + scenario.times[:, None] / 2**0.5, scenario.times
    )
    expected = ccnn.wasserstein(net(perturbed), ccnn.solve(problem.sde, perturbed)).item()
    reported = re.search(r"network ([\d.e-]+),", explorer.caption.value)[1]
    assert float(reported) == pytest.approx(expected, rel=0.06)


def test_explore_network_flags_a_scenario_outside_the_training_range():
    explorer = ccnn.explore(*fit_quickly(make_custom_problem(1, 0.3, ccnn.Gaussian(0.0, std=0.5))))
    assert "outside" not in explorer.caption.value
    explorer.controls["shift"].value = 2
    assert "outside the training range" in explorer.caption.value


def test_explore_training_refits_only_when_the_button_is_clicked():
    explorer = explore_training(ccnn.models.ou_gaussian())
    before = get_trace_data(explorer)
    explorer.controls["effort"].value = 0.1
    assert get_trace_data(explorer) == before
    explorer.button.click()
    assert explorer.figures[1].data[0].x[-1] > before[1][0]["x"][-1]


def test_explore_game_button_measures_the_nash_gap_of_a_general_game():
    equilibrium = ccnn.solve_game(make_general_game())
    explorer = ccnn.explore(equilibrium)
    assert not any(trace.x for trace in explorer.figures[2].data if trace.name)
    explorer.controls["players"].value = 4
    explorer.button.click()
    assert explorer.figures[2].data[0].y[-1] == pytest.approx(float(ccnn.nash_gap(equilibrium, 4)))


def test_explorer_shows_a_blow_up_error_as_escaped_text():
    def draw(x):
        if x > 0.5:
            raise ccnn.BlowUpError("<script>")
        return View([ccnn.plots.lines([0, 1], {"y": [0, x]})])

    explorer = Explorer("<img>", draw, {"x": slider("x", 0, 0, 1)})
    explorer.controls["x"].value = 1
    assert "&lt;script&gt;" in explorer.caption.value
    assert "<img>" not in explorer.children[0].value
    assert len(explorer.to_figure(steps=5).layout.sliders[0].steps) == 3


def test_to_figure_has_the_same_traces_as_the_live_explorer():
    explorer = ccnn.explore("game")
    figure = explorer.to_figure("time", steps=3)
    explorer.controls["time"].value = 1
    visible = figure.layout.sliders[0].steps[2].args[0]["visible"]
    static_values = {trace.y for trace, is_visible in zip(figure.data, visible) if is_visible}
    assert static_values == {trace.y for live in explorer.figures for trace in live.data}


@pytest.mark.parametrize("arguments", [(3,), (ccnn.models.double_well().sde,), (None, None)])
def test_explore_raises_type_error_for_unsupported_arguments(arguments):
    with pytest.raises(TypeError, match="expected"):
        ccnn.explore(*arguments)
