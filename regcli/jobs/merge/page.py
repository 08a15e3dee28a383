"""A merge as an HTML page."""

from __future__ import annotations

import os
from collections.abc import Sequence
from html import escape

import numpy as np

from regcli.core.result import percent
from regcli.jobs.merge import content
from regcli.jobs.merge.content import Edge, Links, Overview, Path, Sheet
from regcli.report import charts, page
from regcli.report.charts import Json
from regcli.report.content import text

_MAX_ROWS = 20
_HALO = "1px 1px 1px white, -1px -1px 1px white, 1px -1px 1px white, -1px 1px 1px white"
_MAP_NOTE = f"{page.ZOOM_HINT} Point at a link for its figures, and click a name to hide it."


def render(overview: Overview) -> bytes:
    figures: dict[str, Json] = {}
    views = {}
    parts = [_wide(f"<section><h2>Result</h2>{page.facts_html(overview.facts)}</section>")]
    parts.append(_unattached_html(overview))

    def add(name: str, title: str, figure: Json, note: str = "") -> str:
        figures[name] = figure
        return page.section(figures, name, title, note=note)

    if overview.sheets:
        main, *others = overview.sheets
        parts.append(_wide(add("map", main.title, _map(overview, main), _MAP_NOTE)))
        parts += [
            add(f"group-{k}", each.title, _map(overview, each)) for k, each in enumerate(others)
        ]
        for k, (title, top) in enumerate(overview.close_ups.items()):
            close_up = charts.from_above(top, main.group.frame, [])
            parts.append(add(f"loop-{k}", title, close_up, content.LOOP_NOTE))
        if overview.has_path:
            parts.append(add("heights", "Height along the path", _heights(main)))
        if confidences := _confidences(overview):
            parts.append(add("confidences", "Confidence of the links", confidences))
        views["shaded"] = main.group.shaded
        note = f"{page.TURN_HINT} {main.group.shaded.camera.note}"
        parts.append(_wide(page.section(views, "shaded", "In 3D", note=note)))
    else:
        parts.append(_wide(f"<section>{content.NO_POINTS}</section>"))
    parts.append(_doubtful_html(overview))
    return page.whole(overview.heading, "\n".join(parts), figures, overview.sampling_note, views)


def _wide(section: str) -> str:
    return f'<div class="wide">{section}</div>'


def _map(overview: Overview, sheet: Sheet) -> Json:
    *earlier, final = (_path(overview, sheet, path) for path in sheet.paths)
    links = [trace for each in sheet.links for trace in _links(each)]
    numbers, places = sheet.numbered
    marks = {"x": places[:, 0], "y": places[:, 1], "text": numbers, "mode": "markers+text"}
    marks |= {"textposition": "top right", "marker": {"color": sheet.paths[-1].colour, "size": 6}}
    marks |= {"textfont": {"color": sheet.paths[-1].colour, "size": 13, "shadow": _HALO}}
    marks |= {"showlegend": False, "hoverinfo": "skip"}
    return charts.from_above(sheet.top, sheet.group.frame, [*earlier, final, marks, *links])


def _path(overview: Overview, sheet: Sheet, path: Path) -> Json:
    is_final = path is sheet.paths[-1]
    return {
        "name": path.name,
        "mode": "markers" if overview.plan.unordered else "lines",
        "x": charts.typed_array(path.places[:, 0]),
        "y": charts.typed_array(path.places[:, 1]),
        "line": {"color": path.colour, "width": 2.5 if is_final else 1.5},
        "marker": {"color": path.colour, "size": 7},
        "text": list(sheet.group.scans),
        "hovertemplate": "scan %{text}",
    }


def _links(links: Links) -> list[Json]:
    """The lines, and a mark on each, since a link between neighbours is too short to see."""
    x, y = map(charts.typed_array, links.lines)
    refused = links.name == "refused"
    line = {
        "color": links.colour,
        "width": 1 if refused else 2,
        "dash": "dot" if refused else "solid",
    }
    lines = {
        "mode": "lines",
        "x": x,
        "y": y,
        "line": line,
        "hoverinfo": "skip",
        "showlegend": False,
    }
    x, y = map(charts.typed_array, links.ends.mean(axis=1).T)
    marks = _marks(links.name, links.edges) | {"x": x, "y": y}
    return [lines | {"legendgroup": links.name}, marks]


def _marks(name: str, edges: list[Edge]) -> Json:
    symbol = {"refused": "x", "dropped": "x", "weak": "diamond"}.get(name, "circle")
    size = {"kept": 4, "loop": 6, "refused": 8}.get(name, 9)
    return {
        "name": name,
        "legendgroup": name,
        "mode": "markers",
        "marker": {"color": content.LINKS[name], "symbol": symbol, "size": size},
        "hovertext": [
            f"{edge['source']} onto {edge['target']}: "
            + ", ".join(f"{key} {value}" for key, value in _figures(edge).items() if value)
            for edge in edges
        ],
        "hoverinfo": "text+name",
    }


def _figures(edge: Edge) -> dict[str, str]:
    return {
        "confidence": "" if edge["confidence"] is None else percent(edge["confidence"]),
        **{key: "" if edge[key] is None else f"{edge[key]:.3g}" for key in ("weight", "residual")},
        "code": edge["code"] or "",
    }


def _heights(sheet: Sheet) -> Json:
    traces = [
        {
            "name": path.name,
            "mode": "lines",
            "x": list(sheet.group.scans),
            "y": charts.typed_array(path.places[:, 2]),
            "line": {"color": path.colour},
        }
        for path in sheet.paths
    ]
    axes = {
        "xaxis": _scan_axis(len(sheet.group.scans)),
        "yaxis": charts.axis(sheet.group.frame.labels[2]),
    }
    return {"data": traces, "layout": charts.LAYOUT_2D | axes}


def _confidences(overview: Overview) -> Json | None:
    traces = [
        _marks(name, edges)
        | {"x": [edge["source"] for edge in edges]}
        | {"y": charts.typed_array(np.array([edge["confidence"] for edge in edges]))}
        for name, edges in overview.rated.items()
    ]
    y_axis = charts.axis("confidence") | {"range": [-0.05, 1.05]}
    axes = {"xaxis": _scan_axis(len(overview.merged.poses)), "yaxis": y_axis}
    return {"data": traces, "layout": charts.LAYOUT_2D | axes} if traces else None


def _scan_axis(count: int) -> Json:
    return charts.axis("scan") | ({"dtick": 1} if count < 12 else {})


def _unattached_html(overview: Overview) -> str:
    scans = overview.report["scans"]
    rows = [[str(k), overview.name(k), scans[k]["reason"]] for k in overview.merged.unattached]
    return _table("unattached", "Scans that are not attached", ("scan", "file", "why"), rows)


def _doubtful_html(overview: Overview) -> str:
    rows = []
    for name in content.DOUBTFUL:
        for edge in sorted(overview.edges[name], key=_urgency):
            ends = [
                f"{edge[end]}: {text(os.path.basename(overview.name(edge[end])), 40)}"
                for end in ("source", "target")
            ]
            *figures, _ = _figures(edge).values()
            rows.append(
                [
                    f"{name} {edge['kind']}",
                    *ends,
                    *figures,
                    edge["reason"] or content.weakness(edge) or "",
                ]
            )
    headings = ("link", "source", "target", "confidence", "weight", "residual", "why")
    return _table("doubtful", "Dropped, weak and refused links", headings, rows)


def _urgency(edge: Edge) -> tuple[bool, float]:
    """The least sure first. A refused loop is only a guess that did not hold, so it comes last."""
    return edge["status"] == "refused" and edge["kind"] == "loop", edge["confidence"] or 0.0


def _table(name: str, title: str, headings: Sequence[str], rows: list[list[str]]) -> str:
    """Empty without rows."""
    if not rows:
        return ""
    lines = ["".join(f"<th>{heading}</th>" for heading in headings)]
    lines += ["".join(f"<td>{escape(text(cell))}</td>" for cell in row) for row in rows[:_MAX_ROWS]]
    table = "".join(f"<tr>{line}</tr>" for line in lines)
    more = f"report.json has {len(rows) - _MAX_ROWS:,} more." if len(rows) > _MAX_ROWS else ""
    return _wide(
        f'<section id="{name}"><h2>{title}</h2><table class="list">{table}</table>'
        f'<p class="note">{more}</p></section>'
    )
