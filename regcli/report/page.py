"""The HTML report: one file that needs no network. `align`'s is here, with what all jobs' share."""

from __future__ import annotations

import base64
import gzip
from collections.abc import Container
from html import escape

import regcli
from regcli.core.arrays import Array
from regcli.core.result import Result, percent
from regcli.core.sim3 import Sim3
from regcli.report import charts, content, control_points, document, wording
from regcli.report.charts import Json
from regcli.report.content import Heading
from regcli.report.scene import Scene
from regcli.report.views import viewer
from regcli.report.views.overlay import NO_SECTION
from regcli.report.views.shaded import Shaded

TURN_HINT = "Drag to turn, with Shift to slide; scroll to zoom; double-click to go back."
ZOOM_HINT = "Drag to zoom, and double-click to go back."

_MAX_WARNINGS = 20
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
#before, #after, #accuracy, #completeness, #plan, #paths, #top, #section, [id^=loop-],
[id^=group-] { height: 480px }
#map, #shaded { height: min(760px, 90vw) }
.list td { padding: 0 16px 0 0; font-size: 13px; vertical-align: top; overflow-wrap: normal }
.list { display: block; overflow-x: auto }
.drawn { position: relative; display: flex; flex-direction: column; font-size: 13px }
.drawn canvas { flex: 1; min-height: 0; width: 100%; cursor: grab; touch-action: pan-y }
.controls, .controls span, .controls label { display: flex; flex-wrap: wrap; align-items: center }
.controls label { margin-right: 10px }
.look { font-weight: 600 }
.cut { margin-left: auto }
.cut input { width: 70px; accent-color: #57606a }
.ruler, .scale { position: absolute; background: #fffb; pointer-events: none; white-space: nowrap }
.ruler { left: 0; bottom: 0; border-bottom: 2px solid; text-align: center }
.scale { right: 0; top: 25% }
.scale div { display: flex; flex-direction: column-reverse; justify-content: space-between;
  height: 200px; margin-top: 4px; padding-left: 4px; border-left: 12px solid; line-height: 1 }
.numbers td, .numbers thead th { padding: 0 0 0 20px; text-align: right; white-space: nowrap }
.numbers { display: block; overflow-x: auto; font-variant-numeric: tabular-nums }
"""

# plotly.js is nearly 5 MB, so the page holds it gzipped.
_SCRIPT = """
async function unpack(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = Uint8Array.from(text, c => c.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).text();
}
async function drawShaded() {
  const data = JSON.parse(await unpack("views"));
  if (data) drawViews(data);
}
async function drawCharts() {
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
}
Promise.allSettled([drawShaded(), drawCharts()]).then(outcomes => {
  const error = outcomes.find(outcome => outcome.status === "rejected")?.reason;
  document.body.dataset.state = error ? "failed" : "drawn";
  for (const figure of document.querySelectorAll(".figure:not(.js-plotly-plot, .drawn)"))
    figure.textContent = `This browser cannot draw the figure (${error}). ` +
      "Use a newer one, or the flag --plot.";
});
"""


def render(scene: Scene) -> bytes:
    result = scene.result
    views = {"before": scene.before} | ({"after": scene.after} if scene.after else {})
    figures = figures_of(scene)
    drawn = {*views, *figures}
    facts = facts_html(content.facts(result, scene.transform))
    transform = transform_html(result, scene.transform)
    after = content.after_title(result)
    after_note = scene.after.camera.note if scene.after else ""
    body = f"""<div class="wide"><section><h2>Result</h2>{facts}</section>
<section>{transform}{_alternatives_html(result)}</section></div>
{control_points.section(result.control_points)}
{section(drawn, "before", "Before", note=f"{TURN_HINT} {scene.before_note}")}
{section(drawn, "after", after, content.NO_FIT, after_note)}"""
    if scene.overlay:
        body += f"""
{section(drawn, "top", f"{after}, from above", note=f"{content.TOP_NOTE} {ZOOM_HINT}")}
{section(drawn, "section", f"{after}, in section", NO_SECTION)}"""
    body += f"""
{section(drawn, "histogram", "Residuals", content.NO_RESIDUALS)}
{section(drawn, "convergence", "Convergence", content.NO_STEPS)}"""
    footer = f"{scene.sampling_note} The figures under Result and Residuals count all points."
    return whole(Heading.of(result), body, figures, footer, views)


def figures_of(scene: Scene) -> dict[str, Json]:
    """The charts that have something to show, by the id of their element."""
    found = charts.of_overlay(scene.overlay) if scene.overlay else {}
    if scene.result.residuals:
        found["histogram"] = charts.histogram(scene.result.residuals)
    if curves := content.curves(scene.result):
        found["convergence"] = charts.convergence(curves)
    return found


def whole(
    heading: Heading,
    body: str,
    figures: dict[str, Json],
    footer: str,
    views: dict[str, Shaded] | None = None,
) -> bytes:
    """The page around the HTML `body`, whose elements get the figures and views of their ids."""
    from plotly.offline import get_plotlyjs

    verdict, colour = heading.verdict, heading.colour
    names = escape(heading.names())
    reason = f'<p id="reason">{escape(content.text(heading.reason))}</p>' if heading.reason else ""
    shaded = document.encode(viewer.encode(views) if views else None)
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_SECURITY_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{verdict}: {names}</title><style>{_STYLE}</style></head><body>
<header style="background: {colour}"><h1>{verdict}</h1><p id="names">{names}</p>{reason}</header>
{_warnings_html(heading.warnings)}
<main>
{body}
</main>
<footer>{footer}
Made by regcli {regcli.__version__}.</footer>
<script type="text/plain" id="library">{_gzip_base64(get_plotlyjs().encode())}</script>
<script type="text/plain" id="figures">{_gzip_base64(document.encode(figures))}</script>
<script type="text/plain" id="views">{_gzip_base64(shaded)}</script>
<script>{viewer.script() if views else ""}{_SCRIPT}</script></body></html>
""".encode()


def section(
    drawn: Container[str], name: str, title: str, otherwise: str = "", note: str = ""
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
