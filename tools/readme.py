"""Write README.md from nbs/index.ipynb. Code cells are copied, and not run."""

import argparse
import os
import re
import sys
from pathlib import Path

from pages import read_cells

ROOT = Path(__file__).resolve().parent.parent
HEADER = "<!-- Made from nbs/index.ipynb by `python tools/readme.py`. Edit the notebook. -->"


def _rebase_link(link: re.Match[str]) -> str:
    return "](" + Path(os.path.normpath(f"nbs/{link[1]}")).as_posix()


def render_readme() -> str:
    blocks = []
    for cell_type, source, directives in read_cells(ROOT / "nbs" / "index.ipynb"):
        if cell_type == "markdown":
            blocks.append(re.sub(r"\]\((?!\w+:|#)([^)\s]+)", _rebase_link, source.strip()))
        elif cell_type == "code" and "hide" not in directives and directives.get("echo") != "false":
            blocks.append(f"```python\n{source.strip()}\n```")
    return "\n\n".join([*blocks, HEADER]) + "\n"


def draw_picture() -> None:
    """Write nbs/picture.png: three common-noise paths of the double well, and their laws."""
    from browser import launch_chromium

    import ccnn
    from ccnn.plots import colour, densities, line, panels, paths

    problem = ccnn.models.double_well()
    scenarios = problem.sample(32, seed=1)
    net = ccnn.fit(problem, seed=0, progress=False)
    scenarios = ccnn.Scenarios(ccnn.Gaussian(0, std=0.45), scenarios.path, scenarios.times)
    order = net(scenarios).mean[:, 0].argsort()
    selected = scenarios[order[[3, 16, 29]]]
    law = net(selected)
    reference_laws = ccnn.solve(problem.sde, selected)
    path_figure = paths(
        selected.times, selected.path[..., 0].T, title="Three shocks to the same population"
    )
    path_figure.update_traces(showlegend=False)
    law_figure = densities(
        {str(i): law[i] for i in range(3)}, title="The laws that the network predicts"
    )
    law_figure.update_traces(showlegend=False, line_dash="solid", line_width=4, opacity=0.75)
    for trace in densities(reference_laws, xlim=law_figure.layout.xaxis.range).data:
        law_figure.add_trace(line(trace.x, trace.y, "true law", colour(-1), width=1.2, dash="dot"))
    figure = panels([path_figure, law_figure]).update_layout(
        width=900, height=320, margin_t=36, legend={"x": 0.74, "y": 0.88}
    )
    with launch_chromium() as page:
        page.set_content(figure.to_html(config={"staticPlot": True}))
        page.locator(".main-svg").first.screenshot(path=ROOT / "nbs" / "picture.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if README.md is out of date")
    parser.add_argument("--picture", action="store_true", help="draw nbs/picture.png instead")
    arguments = parser.parse_args()
    readme_path = ROOT / "README.md"
    if arguments.picture:
        draw_picture()
    elif not arguments.check:
        readme_path.write_text(render_readme(), "utf-8")
    elif readme_path.read_text("utf-8") != render_readme():
        sys.exit("README.md differs from nbs/index.ipynb. Run `python tools/readme.py`.")
