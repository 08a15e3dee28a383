"""The HTML report: one file that needs no network, with figures drawn by plotly.js."""

from __future__ import annotations

import base64
import gzip
from html import escape
from typing import Any

import numpy as np

import regcli
from regcli.core.arrays import Array
from regcli.core.result import Residuals, Result, percent
from regcli.core.sim3 import Sim3
from regcli.report import content, control_points, document, wording
from regcli.report.content import Scene, View

_MAX_WARNINGS = 20
_MOUSE_HINT = "Drag to turn, scroll to zoom, click a name to hide its points."
_SECURITY_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; "
    "style-src 'unsafe-inline'; img-src data: blob:"
)

_STYLE = """
body { margin: 0 auto; max-width: 1400px; padding: 16px; font: 15px/1.45 system-ui, sans-serif;
  color: #24292f; background: #f4f5f7; overflow-wrap: anywhere }
header { padding: 14px 18px; border-radius: 8px; color: white; print-color-adjust: exact }
h1 { margin: 0; font-size: 24px }
h2 { margin: 0 0 6px; font-size: 16px }
p { margin: 4px 0 }
main { display: grid; grid-template-columns: repeat(2, minmax(0, 1fr)); gap: 12px; margin: 12px 0 }
@media (max-width: 860px) { main { grid-template-columns: minmax(0, 1fr) } }
.wide { grid-column: 1 / -1; display: flex; flex-wrap: wrap; gap: 12px }
.wide section { flex: auto; min-width: 0 }
section { padding: 12px 16px; border-radius: 8px; background: white }
th { padding: 0 16px 0 0; text-align: left; vertical-align: top; white-space: nowrap }
td { white-space: pre-wrap }
pre { margin: 8px 0; padding: 10px; font-size: 12px; background: #f4f5f7; overflow-x: auto;
  user-select: all }
.warning { margin-top: 8px; padding: 8px 18px; border-radius: 8px; background: #fff3cd }
.note, footer { color: #57606a; font-size: 13px }
.figure { height: 320px }
#before, #after, #plan, #paths { height: 480px }
.numbers td, .numbers thead th { padding: 0 0 0 20px; text-align: right; white-space: nowrap }
.numbers { display: block; overflow-x: auto; font-variant-numeric: tabular-nums }
"""

# plotly.js is nearly 5 MB, so the page holds it gzipped. Turning one 3D view turns the other.
_SCRIPT = """
async function unpack(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = Uint8Array.from(text, c => c.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).text();
}
async function draw() {
  document.head.appendChild(document.createElement("script")).textContent = await unpack("library");
  const config = {
    responsive: true,
    displaylogo: false,
    showSendToCloud: false,
    modeBarButtonsToRemove: ["select2d", "lasso2d", "sendChartToCloud", "resetCameraDefault3d"],
  };
  for (const [id, figure] of Object.entries(JSON.parse(await unpack("figures")))) {
    document.getElementById(id).textContent = "";
    await Plotly.newPlot(id, figure.data, figure.layout, config);
  }
  const views = [...document.querySelectorAll("#before, #after")];
  let following = false;
  for (const view of views) view.on("plotly_relayout", async change => {
    const other = views.find(each => each !== view);
    const camera = change["scene.camera"];
    if (following || !other || !camera) return;
    following = true;
    try {
      await Plotly.relayout(other, {"scene.camera": structuredClone(camera)});
    } finally {
      following = false;
    }
  });
}
draw().then(() => { document.body.dataset.state = "drawn"; }, error => {
  document.body.dataset.state = "failed";
  for (const figure of document.querySelectorAll(".figure:not(.js-plotly-plot)"))
    figure.textContent = `This browser cannot draw the figure (${error}). ` +
      "Use a newer one, or the flag --plot.";
});
"""


def render(result: Result, scene: Scene) -> bytes:
    drawn = figures(result, scene)
    after_note = scene.after.note if scene.after else ""
    facts = facts_html(content.facts(result, scene.transform))
    transform = transform_html(result, scene.transform)
    body = f"""<div class="wide"><section><h2>Result</h2>{facts}</section>
<section>{transform}{_alternatives_html(result)}</section></div>
{control_points.section(result.control_points)}
{section(drawn, "before", "Before", note=f"{_MOUSE_HINT} {scene.before.note}")}
{section(drawn, "after", content.after_title(result), content.NO_FIT, after_note)}
{section(drawn, "histogram", "Residuals", content.NO_RESIDUALS)}
{section(drawn, "convergence", "Convergence", content.NO_STEPS)}"""
    footer = f"{scene.sampling_note} The figures under Result and Residuals count all points."
    return whole(result, content.verdict(result), body, drawn, footer)


def whole(
    result: Result, headline: tuple[str, str], body: str, drawn: dict[str, Json], footer: str
) -> bytes:
    """The page around the HTML `body`: the verdict and its colour, the warnings, the figures."""
    from plotly.offline import get_plotlyjs

    verdict, colour = headline
    names = escape(content.names(result))
    reason = f'<p id="reason">{escape(content.text(result.reason))}</p>' if result.reason else ""
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_SECURITY_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{verdict}: {names}</title><style>{_STYLE}</style></head><body>
<header style="background: {colour}"><h1>{verdict}</h1><p id="names">{names}</p>{reason}</header>
{_warnings_html(result.warnings)}
<main>
{body}
</main>
<footer>{footer}
Made by regcli {regcli.__version__}.</footer>
<script type="text/plain" id="library">{_gzip_base64(get_plotlyjs().encode())}</script>
<script type="text/plain" id="figures">{_gzip_base64(document.encode(drawn))}</script>
<script>{_SCRIPT}</script></body></html>
""".encode()


def section(
    drawn: dict[str, Json], name: str, title: str, otherwise: str = "", note: str = ""
) -> str:
    """The place of the figure `name`, or the text `otherwise` if that is not among `drawn`."""
    placeholder = f'<div class="figure" id="{name}">Drawing; this needs JavaScript.</div>'
    body = placeholder if name in drawn else escape(otherwise)
    return f'<section><h2>{title}</h2>{body}<p class="note">{escape(note)}</p></section>'


def facts_html(facts: wording.Rows) -> str:
    rows = (f"<tr><th>{label}</th><td>{escape(value)}</td></tr>" for label, value in facts)
    return f"<table>{''.join(rows)}</table>"


def _gzip_base64(data: bytes) -> str:
    return base64.b64encode(gzip.compress(data, 6, mtime=0)).decode()


def _warnings_html(warnings: list[str]) -> str:
    shown = warnings[:_MAX_WARNINGS]
    if len(warnings) > _MAX_WARNINGS:
        shown.append(f"{len(warnings) - _MAX_WARNINGS} more are not shown")
    return "".join(
        f'<p class="warning"><b>Warning:</b> {escape(content.text(warning))}</p>'
        for warning in shown
    )


def transform_html(
    result: Result, transform: Sim3 | None, equation: str = "target = s R source + t"
) -> str:
    if transform is None:
        return f"<h2>Transform</h2>{content.NO_FIT}"
    matrix = _matrix_text(transform.matrix)
    title = "Transform" if result.ok else "Refused transform: do not rely on it"
    return (
        f'<h2>{title}</h2><pre id="matrix">{matrix}</pre>'
        f'<p class="note">{equation}, as the matrix [sR t; 0 0 0 1].<br>'
        "Saved as text, it is a file for <code>regcli apply</code>.</p>"
    )


def _alternatives_html(result: Result) -> str:
    return "".join(
        '<details class="alternative"><summary>'
        f"Another pose, with a confidence of {percent(other.confidence)}</summary>"
        f"<pre>{_matrix_text(other.matrix)}</pre></details>"
        for other in result.alternatives
    )


def _matrix_text(matrix: Array) -> str:
    cells = [[f"{value:.17g}" for value in row] for row in matrix]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(" ".join(map(str.rjust, row, widths)) for row in cells)


# The figures, as the JSON that plotly.js takes. No text of the user's goes into them, because
# Plotly interprets tags in it.

Json = dict[str, Any]

_EYE = np.array([0.9, -1.45, 0.9])  # the camera's position, with z up
_LAYOUT = {
    "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#24292f"},
    "showlegend": True,
    "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "itemsizing": "constant"},
}
LAYOUT_2D = _LAYOUT | {"margin": {"l": 70, "r": 20, "t": 30, "b": 60}}
_LAYOUT_3D = _LAYOUT | {"margin": {"l": 0, "r": 0, "t": 30, "b": 0}}


def figures(result: Result, scene: Scene) -> dict[str, Json]:
    """The figures that have something to show, by the id of their element."""
    up = result.settings.get("up", "z")
    clouds = [
        scatter_3d("source", scene.before.source, content.SOURCE),
        scatter_3d("target", scene.before.target, content.TARGET),
    ]
    found = {"before": figure_3d(clouds, scene.before, up)}
    if scene.after:
        clouds = _coloured_by_residual(content.shading(result, scene), scene.after)
        found["after"] = figure_3d(clouds, scene.after, up)
    if result.residuals:
        found["histogram"] = histogram(result.residuals)
    curves = content.curves(result)
    if curves:
        found["convergence"] = _convergence(curves)
    return found


def typed_array(values: Array) -> Json:
    return {"dtype": "f4", "bdata": base64.b64encode(values.astype("<f4").tobytes()).decode()}


def _xyz(vector: Array) -> Json:
    return dict(zip("xyz", vector.tolist(), strict=True))


def scatter_3d(name: str, points: Array, colour: str | Json, size: float = 1.2) -> Json:
    return {
        "type": "scatter3d",
        "mode": "markers",
        "name": name,
        "x": typed_array(points[:, 0]),
        "y": typed_array(points[:, 1]),
        "z": typed_array(points[:, 2]),
        # A square costs two triangles to draw, and a circle many.
        "marker": {"symbol": "square", "size": size, "color": colour},
        "hoverinfo": "skip",
    }


def _coloured_by_residual(shading: content.Shading, view: View) -> list[Json]:
    traces = []
    if len(shading.logs):
        inliers = scatter_3d(
            "inliers", view.source[shading.inliers], typed_array(shading.logs), 1.4
        )
        positions, labels = shading.ticks
        inliers["marker"] |= {
            "colorscale": "Viridis",
            "cmin": shading.low,
            "cmax": shading.high,
            "colorbar": {
                "title": {"text": "residual"},
                "tickvals": positions,
                "ticktext": labels,
                "thickness": 12,
                "len": 0.7,
            },
        }
        traces.append(inliers)
    for group in shading.others:
        traces.append(scatter_3d(group.name, view.source[group.mask], group.colour, 1.1))
    traces.append(scatter_3d("target", view.target, content.BACKDROP, 1.0))
    return traces


def figure_3d(traces: list[Json], view: View, up: str) -> Json:
    # Sparse clouds get larger markers.
    enlargement = float(np.clip((10_000 / max(len(view.source), 1)) ** 0.3, 1, 4))
    for trace in traces:
        trace["marker"]["size"] *= enlargement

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
    for axis, label, low, high in zip("xyz", view.axis_labels, view.low, view.high, strict=True):
        scene[f"{axis}axis"] = {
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


def _convergence(curves: list[content.Curve]) -> Json:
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
