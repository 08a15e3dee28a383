"""A comparison as an HTML page: the paths, and the ATE, the RPE and the drift along them."""

from __future__ import annotations

from typing import Any

import numpy as np

from regcli.jobs.traj import content
from regcli.jobs.traj.comparison import Comparison
from regcli.jobs.traj.content import Curves
from regcli.report import charts, page
from regcli.report.charts import Json
from regcli.report.content import BAD, NO_FIT, TARGET, Heading, View

_PLAN_NOTE = f"A dot marks each start. {page.ZOOM_HINT}"
_FOOTER = "The tables count every pair. A long run is drawn as a sample, with its largest errors."


def render(comparison: Comparison) -> bytes:
    result = comparison.result
    curves = Curves.of(comparison)
    view = View.of(curves.estimate.points, curves.reference.points)
    drawn = _figures(comparison, curves, view)

    facts = page.facts_html([("model", content.method(comparison)), *content.facts(comparison)])
    summary = f"<section><h2>Result</h2>{facts}</section>"
    if comparison.fit:
        summary = f"<section><h2>Errors</h2>{_errors_html(comparison)}</section>{summary}"

    title = (
        "Paths" if result.ok else f"Paths, {'at the refused fit' if comparison.fit else 'as read'}"
    )
    rpe_note = f"Over steps of {result.settings['rpe_delta']} in the paired poses."
    sections = [
        page.section(drawn, "plan", title, note=f"{_PLAN_NOTE} {view.shift_note}"),
        page.section(drawn, "paths", f"{title}, in 3D", note="Drag to turn, and scroll to zoom."),
        page.section(drawn, "ate", "Absolute error (ATE)", NO_FIT),
        page.section(
            drawn,
            "rpe",
            "Relative error (RPE)",
            content.no_rpe(comparison),
            rpe_note * ("rpe" in drawn),
        ),
    ]
    for name, heading in (("histogram", "ATE, by size"), ("drift", "Drift, as KITTI measures it")):
        if name in drawn:
            sections.append(page.section(drawn, name, heading))
    if result.model != "none":
        transform = page.transform_html(result, comparison.fit, "reference = s R estimate + t")
        sections.append(f"<section>{transform}</section>")
    body = "\n".join([f'<div class="wide">{summary}</div>', *sections])
    return page.whole(Heading.of(result, content.headline(comparison)), body, drawn, _FOOTER)


def _errors_html(comparison: Comparison) -> str:
    titles = "".join(f"<th>{name}</th>" for name in content.STATISTICS)
    rows = ""
    for label, values in content.statistics(comparison).items():
        cells = "".join(f"<td>{values[name]:.4g}</td>" for name in content.STATISTICS)
        rows += f"<tr><th>{label}</th>{cells}</tr>"
    return (
        f'<table class="numbers" id="errors"><thead><tr><td></td>{titles}</tr></thead>{rows}'
        f"</table>{page.facts_html(content.remarks(comparison))}"
        '<p class="note">Lengths are in the reference\'s units.</p>'
    )


def _figures(comparison: Comparison, curves: Curves, view: View) -> dict[str, Json]:
    """The figures that have something to show, by the id of their element."""
    labels = [
        name + label[1:] for name, label in zip(curves.axis_names, view.axis_labels, strict=True)
    ]
    found = {"plan": _plan(curves, view, labels), "paths": _paths(curves, view, labels)}
    for name in ("ATE", "RPE"):
        if name in curves.errors:
            found[name.lower()] = _errors(curves, name)
    if comparison.result.residuals:
        found["histogram"] = charts.histogram(comparison.result.residuals, "ATE", "poses")
    if comparison.drift:
        found["drift"] = _drift(comparison.drift["lengths"])
    return found


def _plan(curves: Curves, view: View, labels: list[str]) -> Json:
    across, up = curves.plan
    traces = []
    for path, points in ((curves.reference, view.target), (curves.estimate, view.source)):
        line = _line(path.name, points[:, across], points[:, up], path.colour)
        line["line"]["width"] = 3.5 if path is curves.reference else 1.5
        start = _line(path.name, points[:1, across], points[:1, up], path.colour)
        traces += [line, start | {"mode": "markers", "marker": {"size": 10}, "showlegend": False}]
    axes = {
        "xaxis": charts.axis(labels[across]),
        "yaxis": charts.axis(labels[up]) | {"scaleanchor": "x"},
    }
    return {"data": traces, "layout": charts.LAYOUT_2D | axes}


def _paths(curves: Curves, view: View, labels: list[str]) -> Json:
    traces = [
        {
            "type": "scatter3d",
            "mode": "lines",
            "name": path.name,
            **dict(zip("xyz", map(charts.typed_array, points.T), strict=True)),
            "line": {"color": path.colour, "width": 4},
            "hoverinfo": "skip",
        }
        for path, points in ((curves.reference, view.target), (curves.estimate, view.source))
    ]
    figure = charts.figure_3d(traces, view, "xyz"[3 - sum(curves.plan)])
    for axis, label, share in zip("xyz", labels, view.proportions, strict=True):
        ticks = max(round(6 * share), 2)
        figure["layout"]["scene"][f"{axis}axis"] |= {"title": {"text": label}, "nticks": ticks}
    return figure


def _errors(curves: Curves, name: str) -> Json:
    degrees = curves.errors.get(f"{name}, degrees")
    return _two_scales(
        curves.along_label,
        ("translation", *curves.errors[name]),
        ("rotation, degrees", *degrees) if degrees else None,
    )


def _drift(lengths: list[dict[str, Any]]) -> Json:
    metres, percents, degrees = (
        np.array([each[key] for each in lengths])
        for key in ("length", "translation_percent", "rotation_degrees_per_100m")
    )
    return _two_scales(
        "length of the segments, m",
        ("translation, %", metres, percents),
        ("rotation, degrees per 100 m", metres, degrees),
    )


def _two_scales(
    along_label: str, left: tuple[str, Any, Any], right: tuple[str, Any, Any] | None
) -> Json:
    """One curve, or two with an axis each. A curve is a name, x and y."""
    from_zero = {"rangemode": "tozero"}
    traces = [_line(*left, BAD)]
    layout = charts.LAYOUT_2D | {
        "xaxis": charts.axis(along_label),
        "yaxis": charts.axis(left[0]) | from_zero,
    }
    if right:
        traces.append(_line(*right, TARGET) | {"yaxis": "y2", "opacity": 0.6})
        beside = {"overlaying": "y", "side": "right", "showgrid": False, "tickmode": "auto"}
        layout["yaxis2"] = charts.axis(right[0]) | from_zero | beside
    return {"data": traces, "layout": layout}


def _line(name: str, x: Any, y: Any, colour: str) -> Json:
    return {
        "type": "scatter",
        "mode": "lines+markers" if len(x) < 40 else "lines",
        "name": name,
        "legendgroup": name,
        "x": charts.typed_array(x),
        "y": charts.typed_array(y),
        "line": {"color": colour, "width": 1.5},
    }
