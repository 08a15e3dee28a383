"""A comparison as an HTML page."""

from __future__ import annotations

from regcli.jobs.compare.report import facts
from regcli.jobs.compare.scene import THRESHOLD_LABEL, TITLES, Scene
from regcli.report import charts, content, page
from regcli.report.charts import Json
from regcli.report.views.overlay import NO_SECTION


def render(scene: Scene) -> bytes:
    figures = {"scores": _scores(scene), **charts.of_overlay(scene.overlay)}
    drawn = {*figures, *scene.maps}
    sections = [
        f"<section><h2>Result</h2>{page.facts_html(facts(scene.comparison))}</section>",
        page.section(drawn, "scores", "F-score, by threshold"),
        *(
            page.section(drawn, key, TITLES[key], note=f"{page.TURN_HINT} {view.camera.note}")
            for key, view in scene.maps.items()
        ),
        page.section(drawn, "top", "From above", note=f"{content.TOP_NOTE} {page.ZOOM_HINT}"),
        page.section(drawn, "section", "In section", NO_SECTION),
    ]
    return page.whole(scene.heading, "\n".join(sections), figures, scene.note, scene.maps)


def _scores(scene: Scene) -> Json:
    traces = [
        {
            "type": "scatter",
            "mode": "lines",
            "name": name,
            "x": scene.thresholds,
            "y": percents,
            "line": {"color": colour},
        }
        for name, colour, percents in scene.curves
    ]
    upright = {
        "type": "line",
        "y0": 0,
        "y1": 1,
        "yref": "paper",
        "line": {"dash": "dot", "width": 1},
    }
    layout = {
        "xaxis": charts.axis(THRESHOLD_LABEL) | {"type": "log", "hoverformat": ".3g"},
        "yaxis": charts.axis("per cent") | {"range": [-2, 102], "hoverformat": ".1f"},
        "hovermode": "x unified",
        "shapes": [
            upright | {"x0": score.threshold, "x1": score.threshold}
            for score in scene.comparison.thresholds
        ],
    }
    return {"data": traces, "layout": charts.LAYOUT_2D | layout}
