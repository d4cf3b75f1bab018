"""Split a plotly figure into panels and slider states, which `figures.js` lays out for any width.

Plotly neither wraps titles nor rearranges subplots, so the page does both with HTML and CSS.
"""

import html
import json
from typing import Any

Json = dict[str, Any]

PANEL_HEIGHT = 280  # pixels, without the legend: one subplot of `ccnn.plots.panels` and its axes
SIGNIFICANT_DIGITS = 7  # the precision of float32; more digits only enlarge the page


def _get_text(title: Json) -> str:
    """Return a plotly title or annotation as plain text on one line."""
    return html.unescape(title.get("text", "").replace("<br>", " ")).strip()


def _extract_axis(axis: Json) -> Json:
    """Return a subplot's axis without its position in the grid."""
    axis = {key: value for key, value in axis.items() if key not in ("domain", "anchor")}
    return axis | ({"scaleanchor": "x"} if axis.get("scaleanchor") else {})


def _split_panels(layout: Json, traces: list[Json], visible: list[bool]) -> Json:
    """Return the caption, the column count, and each panel's title, layout and trace indices."""
    indices = [index for index, is_visible in enumerate(visible) if is_visible]
    caption = _get_text(layout.pop("title", {}))
    if "domain" not in layout.get("xaxis", {}):  # not made of subplots
        panel = {"title": "", "layout": layout, "traces": indices}
        return {"caption": caption, "columnCount": 1, "panels": [panel]}
    panels = []
    for number, title in enumerate(layout["annotations"], 1):
        suffix = str(number) if number > 1 else ""
        axes = {key: _extract_axis(layout[key + suffix]) for key in ("xaxis", "yaxis")}
        panels.append(
            {
                "title": _get_text(title),
                "layout": axes | {"height": PANEL_HEIGHT},
                "traces": [i for i in indices if traces[i].get("xaxis", "x") == f"x{suffix}"],
            }
        )
    column_count = len({title["x"] for title in layout["annotations"]})
    return {"caption": caption, "columnCount": column_count, "panels": panels}


def split_figure(figure: Json) -> Json:
    """Return the traces of `figure`, and its panels at each step of its slider, if it has one."""
    from plotly.graph_objects import Layout

    traces, layout = figure["data"], dict(figure["layout"])
    template = layout.pop("template", {})
    (slider,) = layout.pop("sliders", [{}])
    default_step = {"args": [{"visible": [True] * len(traces)}, {}]}
    states = []
    for step in slider.get("steps", [default_step]):
        trace_update, layout_update = step["args"]
        step_layout = Layout(layout).update(layout_update).to_plotly_json()
        state = _split_panels(step_layout, traces, trace_update["visible"])
        states.append(state | {"label": html.unescape(step.get("label", ""))})
    return {
        "traces": [trace | {"xaxis": "x", "yaxis": "y", "visible": True} for trace in traces],
        "template": template,
        "states": states,
        "activeIndex": slider.get("active", 0),
        "prefix": html.unescape(slider.get("currentvalue", {}).get("prefix", "")),
    }


def render_figure_script(figures: list[Json]) -> str:
    """Return the script that draws `figures` in the page's `.figure-group` elements, in order."""
    rounded = json.loads(
        json.dumps([split_figure(figure) for figure in figures]),
        parse_float=lambda text: float(f"{float(text):.{SIGNIFICANT_DIGITS}g}"),
    )
    return f"drawFigures({json.dumps(rounded, separators=(',', ':'))});\n"
