"""Execute a notebook, and turn it into a Markdown page whose figures need no kernel."""

import html
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

from figures import render_figure_script

PLOTLY_MIME_TYPE = "application/vnd.plotly.v1+json"
OMITTED_CONTROLS_MIME_TYPE = "text/x-omitted-controls"
SLIDER_STEP_COUNT = 9  # precomputed states of an explorer; each adds to the build time
SHARED_SCRIPTS = ("plotly.min.js", "figures.js")  # in the root directory of the site
DIRECTIVE = re.compile(r"^#\| *([\w-]+):? *(.*)\n?", re.M)
NOTEBOOK_LINK = re.compile(r"(\]\((?!\w+:)[^)\s]+)\.ipynb\b")
# An "Explore" section that opens by telling the reader to operate a control.
INSTRUCTION = re.compile(
    r"(?<=^## Explore\n\n)(Add|Bend|Change|Choose|Drag|Increase|Move|Perturb|Pick|Press|Raise"
    r"|Select|Shift|Step|Switch|Vary)\b",
    re.M,
)


def read_cells(path: Path) -> list[tuple[str, str, dict[str, str]]]:
    """Return each cell's type, its source without directives, and those directives."""
    cells = []
    for cell in json.loads(path.read_text("utf-8"))["cells"]:
        cell_type, source = cell["cell_type"], "".join(cell["source"])
        directives = dict(DIRECTIVE.findall(source)) if cell_type == "code" else {}
        cells.append((cell_type, DIRECTIVE.sub("", source) if directives else source, directives))
    return cells


def render_front_matter(title: str, summary: str) -> str:
    return f"---\ntitle: {json.dumps(title)}\nsubtitle: {json.dumps(summary)}\n---\n"


def _render_opening(text: str) -> str:
    """Return the first cell, with its title and quoted summary as Quarto front matter."""
    if not (match := re.match(r"# (.*)\n*((?:> .*\n?)*)", text)):
        raise ValueError(f"A notebook must start with `# Title`; got {text[:40]!r}.")
    summary = " ".join(line[2:] for line in match[2].splitlines())
    return render_front_matter(match[1], summary) + "\n" + text[match.end() :]


def _render_raw_html(markup: str) -> str:
    return f"````{{=html}}\n{markup}\n````"


def _render_code(source: str, directives: dict[str, str]) -> str:
    """Return a code block, folded if the cell is exported or has `#| code-fold: true`."""
    block = f"````python\n{source.strip()}\n````"
    if "export" not in directives and directives.get("code-fold") != "true":
        return block
    names = re.findall(r"^(?:def|class) (\w+)", source, re.M)
    name_list = ", ".join(f"<code>{name}</code>" for name in names)
    label = f"Source of {name_list}" if names else "Imports" if "import " in source else "Source"
    opening = _render_raw_html(f'<details class="source"><summary>{label}</summary>')
    return f"{opening}\n\n{block}\n\n{_render_raw_html('</details>')}"


def _render_static_explorer(explorer: Any) -> dict[str, Any]:
    """Return a figure with a slider for the first control, and the other controls' labels."""
    _, *labels = (control.description for control in explorer.controls.values())
    labels += [f"the {explorer.button.description} button"] if explorer.action else []
    figure = json.loads(explorer.to_figure(steps=SLIDER_STEP_COUNT).to_json())
    return {PLOTLY_MIME_TYPE: figure, OMITTED_CONTROLS_MIME_TYPE: ", ".join(labels)}


def _qualify_instructions(text: str) -> str:
    """Prefix the instruction in `text` with "In JupyterLab", where every control exists."""
    return INSTRUCTION.sub(lambda verb: f"In JupyterLab, {verb[0].lower()}", text)


def _start_shell() -> Any:
    """Return an IPython shell that displays figures and explorers as plotly JSON."""
    import plotly.io
    from IPython.core.interactiveshell import InteractiveShell
    from plotly.basedatatypes import BaseFigure
    from traitlets.config import Config

    from ccnn.explorers import Explorer

    config = Config(HistoryManager={"enabled": False})
    shell = InteractiveShell.instance(config=config, colors="nocolor")
    formatter = shell.display_formatter
    formatter.active_types = [*formatter.format_types, PLOTLY_MIME_TYPE, OMITTED_CONTROLS_MIME_TYPE]
    formatter.formatters["text/plain"].float_precision = "%.5g"
    formatter.ipython_display_formatter.enabled = False
    formatter.mimebundle_formatter.for_type(Explorer, _render_static_explorer)
    formatter.mimebundle_formatter.for_type(
        BaseFigure, lambda figure: {PLOTLY_MIME_TYPE: json.loads(figure.to_json())}
    )
    plotly.io.renderers.default = "plotly_mimetype"
    return shell


def _run_cell(shell: Any, source: str) -> list[dict[str, Any]]:
    """Run a cell, and return a MIME bundle for its printed text and for each display."""
    from IPython.utils.capture import capture_output

    with shell.display_trap, capture_output() as captured:
        result = shell.run_cell(source)
    # IPython prints the errors of formatters, such as `_render_static_explorer`, and continues.
    if not result.success or "Traceback (most recent call last)" in captured.stdout:
        raise RuntimeError(f"This cell failed:\n{source}\n{captured.stdout}")
    printed = [{"text/plain": captured.stdout}] if captured.stdout.strip() else []
    is_silenced = source.rstrip().endswith(";")
    return printed + ([] if is_silenced else [output.data for output in captured.outputs])


def _render_output(data: dict[str, Any], page_name: str) -> str:
    if PLOTLY_MIME_TYPE in data:
        markup = '<figure class="figure-group"></figure>'
        if labels := data.get(OMITTED_CONTROLS_MIME_TYPE):
            markup += (
                '<p class="notebook-only">This page has one precomputed slider. Run '
                f"<code>nbs/{page_name}.ipynb</code> for the other controls: "
                f"{html.escape(labels)}.</p>"
            )
        return _render_raw_html(markup)
    if "text/markdown" in data:
        return str(data["text/markdown"])
    if "text/html" in data:
        return _render_raw_html(f'<div class="output">{data["text/html"]}</div>')
    if "image/png" in data:
        return _render_raw_html(f'<img src="data:image/png;base64,{data["image/png"]}">')
    return _render_raw_html(
        f'<pre class="output">{html.escape(data.get("text/plain", "").rstrip())}</pre>'
    )


def write_page(notebook: Path, page_name: str, project_directory: Path) -> float:
    """Write `page_name.qmd` and its figures, and return the seconds taken.

    Call it in a new process: it changes the working directory and runs the notebook's code.
    """
    start_time, shell = time.perf_counter(), _start_shell()
    os.chdir(notebook.parent)
    sys.path.insert(0, "")
    blocks: list[str] = []
    figures: list[Any] = []
    prose_index = None  # the index in `blocks` of the last Markdown cell
    for cell_type, source, directives in read_cells(notebook):
        if cell_type == "markdown":
            prose_index = len(blocks)
            blocks.append(source if blocks else _render_opening(source))
        if cell_type != "code" or not source.strip():
            continue
        is_skipped = directives.get("eval") == "false" or "slow" in directives
        outputs = [] if is_skipped else _run_cell(shell, source)
        if "hide" in directives:
            continue
        if directives.get("output") == "false":
            outputs = []
        if prose_index and any(data.get(OMITTED_CONTROLS_MIME_TYPE) for data in outputs):
            blocks[prose_index] = _qualify_instructions(blocks[prose_index])
        figures += [data[PLOTLY_MIME_TYPE] for data in outputs if PLOTLY_MIME_TYPE in data]
        results = [_render_output(data, page_name) for data in outputs]
        code = [] if directives.get("echo") == "false" else [_render_code(source, directives)]
        blocks += results + code if directives.get("code-fold") == "true" else code + results
    page = project_directory / f"{page_name}.qmd"
    page.parent.mkdir(parents=True, exist_ok=True)
    if figures:
        script = page.with_suffix(".figures.js")
        script.write_text(render_figure_script(figures), "utf-8")
        urls = [*("../" * page_name.count("/") + name for name in SHARED_SCRIPTS), script.name]
        blocks.append(
            _render_raw_html("".join(f'<script defer src="{url}"></script>' for url in urls))
        )
    page.write_text(NOTEBOOK_LINK.sub(r"\1.qmd", "\n\n".join(blocks)) + "\n", "utf-8")
    return time.perf_counter() - start_time
