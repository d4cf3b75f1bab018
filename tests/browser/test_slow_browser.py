"""Explorers in a JupyterLab whose browser is short of CPU."""

import pytest

from tools.browser import launch_chromium, run_all_cells, start_jupyter_lab, time_key_press

pytestmark = pytest.mark.browser

CELLS = ["import ccnn; ccnn.explore(ccnn.Uniform(0, 1))", "ccnn.explore(ccnn.Gaussian(0, std=1))"]
# Delays each module that anywidget imports past its 2 s timeout, whatever the machine's speed, and
# counts the scripts that are large enough to be plotly.
DELAY_WIDGET_MODULES = """
    window.largeScriptCount = 0;
    window.Blob = class extends Blob {
        constructor(parts, options) {
            const isScript = options?.type === "text/javascript";
            const delay = "await new Promise(resolve => setTimeout(resolve, 2100));";
            super(isScript ? [delay, ...parts] : parts, options);
            largeScriptCount += isScript && this.size > 1e6;
        }
    };
"""


def test_run_all_draws_every_figure_under_cpu_throttling():
    with start_jupyter_lab(CELLS) as address, launch_chromium() as page:
        page.add_init_script(DELAY_WIDGET_MODULES)
        run_all_cells(page, address, cpu_slowdown=10)
        page.locator(".js-plotly-plot:has(.trace)").nth(3).wait_for()
        assert page.evaluate("largeScriptCount") == 1
        # raises unless a figure changes
        time_key_press(page.locator(".noUi-handle").first, "ArrowRight")
        assert page.evaluate("kernelErrors") == []
