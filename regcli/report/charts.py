"""The page's charts, as the JSON that plotly.js takes.

No text of the user's goes into them, because Plotly interprets tags in it.
"""

from __future__ import annotations

import base64
from typing import Any

import numpy as np

from regcli.core.arrays import Array
from regcli.core.result import Residuals
from regcli.report import content
from regcli.report.content import View
from regcli.report.views.overlay import Overlay
from regcli.report.views.top import Top
from regcli.report.views.upright import Frame

Json = dict[str, Any]

_EYE = np.array([0.9, -1.45, 0.9])  # the camera's position, with z up
_LAYOUT = {
    "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#24292f"},
    "showlegend": True,
    "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "itemsizing": "constant"},
}
LAYOUT_2D = _LAYOUT | {"margin": {"l": 70, "r": 20, "t": 30, "b": 60}}
_LAYOUT_3D = _LAYOUT | {"margin": {"l": 0, "r": 0, "t": 30, "b": 0}}


def typed_array(values: Array) -> Json:
    return {"dtype": "f4", "bdata": base64.b64encode(values.astype("<f4").tobytes()).decode()}


def axis(label: str) -> Json:
    # Plotly's default would write a thousandth as "1m".
    return {"title": {"text": label}, "exponentformat": "e", "automargin": True, "zeroline": False}


def from_above(top: Top, frame: Frame, traces: list[Json]) -> Json:
    """The traces over the image, with equal scales."""
    (left, bottom), (right, far) = top.low, top.high
    image = {
        "source": f"data:image/png;base64,{base64.b64encode(top.png()).decode()}",
        "xref": "x",
        "yref": "y",
        "x": left,
        "y": far,
        "sizex": right - left,
        "sizey": far - bottom,
        "sizing": "stretch",
        "layer": "below",
    }
    # An image does not count for the axes' range, so two unseen points do.
    corners = {"x": [left, right], "y": [bottom, far], "mode": "markers", "opacity": 0}
    corners |= {"showlegend": False, "hoverinfo": "skip"}
    layout = {
        "images": [image],
        "xaxis": axis(frame.labels[0]) | {"showgrid": False},
        "yaxis": axis(frame.labels[1]) | {"showgrid": False, "scaleanchor": "x"},
    }
    return {"data": [corners, *traces], "layout": LAYOUT_2D | layout}


def of_overlay(overlay: Overlay) -> dict[str, Json]:
    """The view from above and, if there is one, the section; by the id of their element."""
    found = {"top": from_above(overlay.top, overlay.frame, section_line(overlay))}
    if overlay.section:
        found["section"] = section(overlay)
    return found


def section_line(overlay: Overlay) -> list[Json]:
    """The trace that marks the section on the view from above, if there is one."""
    if overlay.section is None:
        return []
    x, y = overlay.section.ends.T
    trace = {"name": "section", "x": x, "y": y, "text": ["A", "B"], "hoverinfo": "skip"}
    trace |= {"mode": "lines+text", "textposition": "top center"}
    trace |= {"line": {"color": content.BAD, "width": 1.5}}
    return [trace | {"textfont": {"color": content.BAD, "size": 14}, "showlegend": False}]


def section(overlay: Overlay) -> Json:
    traces = [
        {
            "type": "scattergl",
            "mode": "markers",
            "name": name,
            "x": typed_array(points[:, 0]),
            "y": typed_array(points[:, 1]),
            "marker": {"color": colour, "size": size},
            "hoverinfo": "x+y",
        }
        # The first is larger, so that it still shows where the second covers it.
        for (name, colour, points), size in zip(overlay.cuts, (5, 3), strict=True)
    ]
    layout = {
        "xaxis": axis(overlay.section_label),
        "yaxis": axis(overlay.frame.labels[2]) | {"scaleanchor": "x"},
    }
    return {"data": traces, "layout": LAYOUT_2D | layout}


def _xyz(vector: Array) -> Json:
    return dict(zip("xyz", vector.tolist(), strict=True))


def figure_3d(traces: list[Json], view: View, up: str) -> Json:
    roll = "zxy".index(up)  # rolling a vector's components by this takes z to the up axis
    upward = np.roll([0, 0, 1], roll)
    scene = {
        "aspectmode": "manual",
        "aspectratio": _xyz(1.5 * view.proportions / np.linalg.norm(view.proportions)),
        "camera": {
            "eye": _xyz(np.roll(_EYE, roll)),
            "up": _xyz(upward),
            "center": _xyz(-0.17 * upward),
        },
        "dragmode": "turntable" if up == "z" else "orbit",
    }
    for name, label, low, high in zip("xyz", view.axis_labels, view.low, view.high, strict=True):
        scene[f"{name}axis"] = {
            "title": {"text": label},
            "range": [low, high],
            "showspikes": False,
            "nticks": 6,
        }
    return {"data": traces, "layout": _LAYOUT_3D | {"scene": scene}}


def histogram(
    residuals: Residuals, label: str = content.RESIDUAL_LABEL, of: str = "points"
) -> Json:
    bars = content.bars(residuals)
    hover_texts = [
        f"{count:,} from {bars.edges[i]} to {bars.edges[i + 1]}"
        for i, count in enumerate(bars.counts)
    ]
    trace = {
        "type": "bar",
        "x": bars.centres,
        "y": bars.counts,
        "width": 0.94,
        "marker": {"color": bars.colours},
        "hovertext": hover_texts,
        "hoverinfo": "text",
    }
    positions, labels = bars.ticks
    layout: Json = {
        "xaxis": {
            "title": {"text": label},
            "tickvals": positions,
            "ticktext": labels,
            "range": [-0.3, len(bars.counts) + 0.3],
        },
        "yaxis": {"title": {"text": of}},
        "showlegend": False,
    }
    if bars.threshold is not None:
        x = bars.threshold
        line = {"x0": x, "x1": x, "y0": 0, "y1": 1, "yref": "paper"}
        layout["shapes"] = [{"type": "line", "line": {"dash": "dot"}, **line}]
        place = {"x": x, "y": 1, "yref": "paper", "yanchor": "bottom", "showarrow": False}
        layout["annotations"] = [{"text": f"inliers: within {residuals.threshold:.3g}", **place}]
    return {"data": [trace], "layout": LAYOUT_2D | layout}


def convergence(curves: list[content.Curve]) -> Json:
    traces = [
        {
            "type": "scatter",
            "mode": "lines+markers",
            "name": curve.name,
            "x": curve.steps,
            "y": curve.moves,
            "line": {"color": curve.colour},
        }
        for curve in curves
    ]
    x_axis = {
        "title": {"text": "step"},
        "dtick": content.step_spacing(curves),
        "range": [0.5, curves[-1].steps[-1] + 0.5],
    }
    y_axis: Json = {
        "title": {"text": content.MOVE_LABEL},
        "type": "linear",
        "exponentformat": "e",
        "automargin": True,
    }
    exponents = content.log_range(curves)
    if exponents is not None:
        y_axis |= {"type": "log", "dtick": 1, "range": exponents}
    return {"data": traces, "layout": LAYOUT_2D | {"xaxis": x_axis, "yaxis": y_axis}}
