"""Every explorer in a real JupyterLab. Set SCREENSHOTS to a directory to save images."""

import os
import re
from pathlib import Path

import pytest

import ccnn
from tools.browser import (
    collect_page_errors,
    launch_chromium,
    reload_notebook,
    run_all_cells,
    start_jupyter_lab,
    time_key_press,
)

pytestmark = pytest.mark.browser

SETUP = """
import ccnn
from ccnn import explore
from ccnn.explorers import *

quick = dict(effort="quick", progress=False)
well = ccnn.models.double_well()
plane = ccnn.models.ou_2d()
ten = ccnn.models.ou_10d()
net = ccnn.fit(well, **quick)
psi = ccnn.fit_functional(ccnn.networks.moment_functional, net, well, **quick)
game = ccnn.Game(
    lambda t, x, mu, a: a,
    lambda t, x, mu, a: (a**2 + (x - mu.mean / 2) ** 2).sum(-1),
    sigma=0.5,
    initial=ccnn.Gaussian(1.0, std=0.3),
)
"""
# anywidget logs this for a widget that takes over 2 s to initialise. Figures do not depend on it.
INITIALISATION_TIMEOUT = "[anywidget] Failed to initialize model"
# The data and the axis ranges that each figure has drawn.
GET_PLOTS = """box => [...box.querySelectorAll(".js-plotly-plot")].map(plot => [
    plot.data.map(trace => [trace.x, trace.y]), plot.layout.yaxis.range,
    plot.querySelectorAll(".cartesianlayer .trace").length])"""
# The SVG of each curve and marker, before and after a complete redraw.
COMPARE_WITH_REDRAW = """async box => {
    const getShapes = () => [...box.querySelectorAll(".scatterlayer path")].map(
        path => [path.getAttribute("d"), path.getAttribute("transform")]);
    const before = getShapes(), Plotly = await ccnnPlotly;
    for (const plot of box.querySelectorAll(".js-plotly-plot")) await Plotly.redraw(plot);
    return [before, getShapes()]}"""
# Each explorer's call, and a slider that changes its figures.
CELLS = {
    "network": ("explore(net, well)", "shock's end"),
    "plane": ("explore(ccnn.fit(plane, **quick), plane)", "scenario"),
    "ten": ("explore(ccnn.fit(ten, at='all', effort=0.02, progress=False), ten)", "time"),
    "functional": (
        "explore(psi, net, well, ccnn.networks.moment_functional)",
        "scenario",
    ),
    "training": ("explore_training(well)", "scenario"),
    "models": ("explore()", "time"),
    "equation": ("explore(plane)", "scenario"),
    "features": ("explore('features')", "Legendre terms"),
    "law": ("explore(net(well.sample(5, seed=1)))", "quantile level"),
    "distances": ("explore('distances')", "shift b"),
    "rates": ("explore('rates')", "dimension"),
    "game": ("explore('game')", "running cost"),
    "simulator": ("explore_simulator()", "particles"),
    "encoder": ("explore_encoder()", "initial shift"),
    "mdn": ("explore_mdn()", "scenario"),
    "cylindrical": ("explore_cylindrical(psi, net, well)", "test function"),
    "ipm": ("explore_ipm()", "shift b"),
    "general": ("explore(game)", None),
}


@pytest.fixture(scope="module")
def lab():
    cells = [SETUP, *(call for call, _ in CELLS.values())]
    with start_jupyter_lab(cells) as address, launch_chromium(1400, 1300) as page:
        page_errors = collect_page_errors(page, address.split("/lab/")[0])
        run_all_cells(page, address)
        yield page, page_errors


@pytest.fixture
def get_output(lab):
    """Yield a function that finds an explorer by name; then assert that no error was logged."""
    page, page_errors = lab

    def find_output(name):
        output_area = (
            page.locator(".jp-CodeCell").nth(1 + list(CELLS).index(name)).locator(".jp-OutputArea")
        )
        output_area.locator(".cartesianlayer .trace").first.wait_for(state="attached")
        return output_area.first

    yield find_output
    assert page.evaluate("kernelErrors.splice(0)") == []
    errors = [error for error in page_errors if INITIALISATION_TIMEOUT not in error]
    page_errors.clear()
    assert not errors, "\n".join(errors)


def save_screenshot(output_area, name):
    if output_directory := os.environ.get("SCREENSHOTS"):
        output_area.screenshot(path=Path(output_directory) / f"{name}.png")


def test_the_cells_cover_every_explorer():
    modules = Path(ccnn.explorers.__file__).parent.glob("*.py")
    names = re.findall(r"^def explore_(\w+)", "".join(m.read_text("utf-8") for m in modules), re.M)
    assert names and set(names) <= set(CELLS)


@pytest.mark.parametrize("name", [name for name, (_, label) in CELLS.items() if label])
def test_a_slider_changes_the_figure(get_output, name):
    output_area = get_output(name)
    slider = output_area.locator(".widget-slider").filter(has_text=CELLS[name][1]).first
    time_key_press(
        slider.locator(".noUi-handle"), "ArrowLeft" if CELLS[name][1] == "time" else "ArrowRight"
    )
    save_screenshot(output_area, name)
    actual, expected = output_area.evaluate(COMPARE_WITH_REDRAW)
    assert actual == expected


def test_selecting_a_model_replaces_the_sliders(get_output):
    output_area = get_output("models")
    output_area.get_by_label("model").select_option("ou_2d")
    output_area.get_by_text("correlation").wait_for()
    output_area.locator(".ytitle", has_text="x2").wait_for()
    assert output_area.locator(".scatterlayer .point").count() == 500


@pytest.mark.parametrize(
    ("name", "button", "expected_text"),
    [("training", "Fit", "W2 error"), ("general", "Measure the gap", "one can save")],
)
def test_a_button_runs_its_action_and_redraws(get_output, name, button, expected_text):
    output_area = get_output(name)
    last_plot = output_area.locator(".cartesianlayer").last
    before = last_plot.inner_html()
    output_area.get_by_role("button", name=button, exact=True).click()
    output_area.get_by_text(expected_text).wait_for()
    output_area.page.wait_for_function(
        "([g, old]) => g.innerHTML !== old", arg=[last_plot.element_handle(), before]
    )
    save_screenshot(output_area, name)


def wait_for_plots(output_area, plot_count):
    """The state of the figures in `box`, once `plot_count` of them have drawn their traces."""
    output_area.locator(".js-plotly-plot:has(.trace)").nth(plot_count - 1).wait_for()
    return output_area.evaluate(GET_PLOTS)


def test_a_reload_restores_the_figures(get_output):
    output_area = get_output("network")
    opening = wait_for_plots(output_area, 2)
    for label, key in (("scenario", "ArrowRight"), ("shock's end", "End")):
        time_key_press(
            output_area.locator(".widget-slider", has_text=label).locator(".noUi-handle"), key
        )
    expected = wait_for_plots(output_area, 2)
    assert expected != opening
    output_area.page.evaluate("jupyterapp.commands.execute('docmanager:save')")
    reload_notebook(output_area.page)
    assert wait_for_plots(output_area, 2) == expected


@pytest.mark.parametrize("name", ["network", "functional"])
def test_a_wrapped_legend_does_not_overlap_the_title_at_390_px(get_output, name):
    output_area = get_output(name)
    output_area.page.evaluate("jupyterapp.shell.collapseLeft()")  # the file browser
    output_area.page.set_viewport_size({"width": 390, "height": 844})
    output_area.page.wait_for_function(  # raises on timeout
        """area => {
            const getBounds = selector => area.querySelector(selector).getBoundingClientRect();
            const legend = getBounds(".legend .bg");
            return legend.height > 60 && legend.top >= getBounds(".gtitle").bottom;
        }""",
        arg=output_area.element_handle(),
    )
    output_area.page.set_viewport_size({"width": 1400, "height": 1300})


def test_panels_stack_and_captions_wrap_at_390_px(get_output):
    output_area = get_output("distances")
    output_area.page.evaluate("jupyterapp.shell.collapseLeft()")  # the file browser
    output_area.page.set_viewport_size({"width": 390, "height": 844})
    output_area.page.wait_for_function(
        """box => [...box.querySelectorAll(".main-svg, p, .widget-slider")].every(
            element => element.getBoundingClientRect().right <= 390)""",
        arg=output_area.element_handle(),
    )
    bounds = [plot.bounding_box() for plot in output_area.locator(".js-plotly-plot").all()]
    output_area.page.set_viewport_size({"width": 1400, "height": 1300})
    assert len(bounds) == 3 and len({bound["x"] for bound in bounds}) == 1
    assert min(bound["width"] for bound in bounds) > 200
