"""The page's figures, in the form that plotly.js takes. No text of the user's goes in, as Plotly reads tags in it."""

from __future__ import annotations

import base64
from typing import Any

import numpy as np

from regcli.core.arrays import Array
from regcli.core.result import Residuals, Result
from regcli.report import content
from regcli.report.scene import Scene, View

Figure = dict[str, Any]

_EYE = np.array([0.9, -1.45, 0.9])  # with z up
_COMMON = {
    "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#24292f"},
    "showlegend": True,
}
_LEGEND = {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "itemsizing": "constant"}
_FLAT = _COMMON | {"margin": {"l": 70, "r": 20, "t": 30, "b": 60}, "legend": _LEGEND}


def figures(result: Result, scene: Scene) -> dict[str, Figure]:
    """Those that there is something to draw for."""
    up, before = result.settings.get("up", "z"), scene.before
    clouds = [
        _dots("source", before.source, content.SOURCE),
        _dots("target", before.target, content.TARGET),
    ]
    found = {"before": _space(clouds, before, up)}
    if scene.after:
        found["after"] = _space(
            _shaded(content.shading(result, scene), scene.after), scene.after, up
        )
    if result.residuals:
        found["histogram"] = _histogram(result.residuals)
    if curves := content.curves(result):
        found["convergence"] = _convergence(curves)
    return found


def _packed(values: Array) -> dict[str, str]:
    return {"dtype": "f4", "bdata": base64.b64encode(values.astype("<f4").tobytes()).decode()}


def _dots(name: str, points: Array, colour: Any, size: float = 1.2) -> Figure:
    return {
        "type": "scatter3d",
        "mode": "markers",
        "name": name,
        **{axis: _packed(values) for axis, values in zip("xyz", points.T, strict=True)},
        # A square is two triangles, and a circle many.
        "marker": {"symbol": "square", "size": size, "color": colour},
        "hoverinfo": "skip",
    }


def _shaded(shading: content.Shading, view: View) -> list[Figure]:
    traces = [_dots(name, view.source[mask], colour, 1.1) for name, colour, mask in shading.others]
    if len(shading.logs):
        inliers, (places, labels) = (
            _dots("inliers", view.source[shading.inliers], _packed(shading.logs), 1.4),
            shading.ticks,
        )
        bar = {
            "title": {"text": "residual"},
            "tickvals": places,
            "ticktext": labels,
            "thickness": 12,
            "len": 0.7,
        }
        inliers["marker"] |= {
            "colorscale": "Viridis",
            "cmin": shading.low,
            "cmax": shading.high,
            "colorbar": bar,
        }
        traces.insert(0, inliers)
    return [*traces, _dots("target", view.target, content.BACKDROP, 1.0)]


def _space(traces: list[Figure], view: View, up: str) -> Figure:
    def xyz(values: Array) -> dict[str, float]:
        return dict(zip("xyz", values.tolist(), strict=True))

    for trace in traces:
        trace["marker"]["size"] *= float(np.clip((10_000 / max(len(view.source), 1)) ** 0.3, 1, 4))
    turn = "zxy".index(up)
    upward = np.roll([0, 0, 1], turn)
    axes = {
        f"{axis}axis": {
            "title": {"text": title},
            "range": [low, high],
            "showspikes": False,
            "nticks": 6,
        }
        for axis, title, low, high in zip("xyz", view.axes, view.low, view.high, strict=True)
    }
    scene = {
        "aspectmode": "manual",
        "aspectratio": xyz(1.5 * view.proportions / np.linalg.norm(view.proportions)),
        "camera": {
            "eye": xyz(np.roll(_EYE, turn)),
            "up": xyz(upward),
            "center": xyz(-0.17 * upward),
        },
        "dragmode": "turntable" if up == "z" else "orbit",
    }
    layout = {"scene": scene | axes, "margin": {"l": 0, "r": 0, "t": 30, "b": 0}, "legend": _LEGEND}
    return {"data": traces, "layout": _COMMON | layout}


def _histogram(residuals: Residuals) -> Figure:
    counts, colours, edges, threshold = content.bars(residuals)
    trace = {
        "type": "bar",
        "x": np.arange(len(counts)) + 0.5,
        "y": counts,
        "width": 0.94,
        "marker": {"color": colours},
        "hovertext": [
            f"{count:,} from {edges[i]} to {edges[i + 1]}" for i, count in enumerate(counts)
        ],
        "hoverinfo": "text",
    }
    places = list(range(0, len(edges), 2 if len(edges) > 8 else 1))
    layout: Figure = {
        "xaxis": {
            "title": {"text": content.RESIDUAL},
            "tickvals": places,
            "ticktext": [edges[i] for i in places],
        },
        "yaxis": {"title": {"text": "points"}},
        "showlegend": False,
    }
    if threshold is not None:
        line = {
            "x0": threshold,
            "x1": threshold,
            "y0": 0,
            "y1": 1,
            "yref": "paper",
            "line": {"dash": "dot"},
        }
        label = {"x": threshold, "y": 1, "yref": "paper", "yanchor": "bottom", "showarrow": False}
        layout["shapes"] = [line | {"type": "line"}]
        layout["annotations"] = [label | {"text": f"inliers: within {residuals.threshold:.3g}"}]
    layout["xaxis"]["range"] = [-0.3, len(counts) + 0.3]
    return {"data": [trace], "layout": _FLAT | layout}


def _convergence(curves: list[content.Curve]) -> Figure:
    traces = [
        {
            "type": "scatter",
            "mode": "lines+markers",
            "name": name,
            "x": steps,
            "y": moves,
            "line": {"color": colour},
        }
        for name, colour, steps, moves in curves
    ]
    kind, last = "log" if content.logarithmic(curves) else "linear", curves[-1].steps[-1]
    layout = {
        "xaxis": {"title": {"text": "step"}, "dtick": -(-last // 12), "range": [0.5, last + 0.5]},
        "yaxis": {
            "title": {"text": content.MOVES},
            "type": kind,
            "exponentformat": "e",
            "automargin": True,
        },
    }
    if kind == "log":
        moves = np.log10([move for curve in curves for move in curve.moves])
        layout["yaxis"] |= {
            "dtick": 1,
            "range": [np.floor(moves.min()) - 0.1, np.ceil(moves.max()) + 0.1],
        }
    return {"data": traces, "layout": _FLAT | layout}
