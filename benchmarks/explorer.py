"""The network explorer's redraw time in JupyterLab: `python -m benchmarks.explorer`.

It runs from a key press on a slider to the frame that shows the result, in headless Chromium. Every
press requests a scenario that has not been drawn before. The solver prefetches nearby slider
positions, so the slowest presses are those that call it.
"""

from statistics import median

from tools.browser import launch_chromium, run_all_cells, start_jupyter_lab, time_key_press

PROBLEMS = {name: f"ccnn.models.{name}()" for name in ("double_well", "multiplicative", "ou_2d")}
PROBLEMS["a typed-in equation"] = (
    "ccnn.Problem(ccnn.MeanFieldSDE(lambda t, x, mu: (mu.mean - x).tanh() - 0.3 * x**3 + 0.2 * t, "
    "0.4, lambda t, x, mu: 0.3 + 0.1 * x.cos()), ccnn.GaussianFamily((-1, 1), (0.2, 0.5)), 1, 100)"
)
SLIDERS = ("scenario", "shock's end", "initial shift")
CELL = "import ccnn; p = {}; ccnn.explore(ccnn.fit(p, effort=0.3, progress=False), p)"


def main() -> None:
    with (
        start_jupyter_lab([*map(CELL.format, PROBLEMS.values())]) as address,
        launch_chromium() as page,
    ):
        run_all_cells(page, address)
        for index, model in enumerate(PROBLEMS):
            cell = page.locator(".jp-CodeCell").nth(index)
            durations_ms = []
            cell.locator(".cartesianlayer .trace").first.wait_for(state="attached")
            for label in SLIDERS:
                handle = cell.locator(".widget-slider", has_text=label).locator(".noUi-handle")
                durations_ms += [time_key_press(handle, "ArrowRight") for _ in range(7)]
            print(
                f"{model}: median {median(durations_ms):.0f} ms, slowest {max(durations_ms):.0f} ms"
            )


if __name__ == "__main__":
    main()
