"""The HTML report: one file that needs no network."""

from __future__ import annotations

import base64
import gzip
from html import escape

import regcli
from regcli.core.result import Result
from regcli.report import content, document
from regcli.report.figures import figures
from regcli.report.scene import Scene

_MOST_WARNINGS = 20
_HANDLING = "Drag to turn, scroll to zoom, click a name to hide its points."
_POLICY = "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; img-src data: blob:"

_STYLE = """
body { margin: 0 auto; max-width: 1400px; padding: 16px; font: 15px/1.45 system-ui, sans-serif; color: #24292f;
  background: #f4f5f7; overflow-wrap: anywhere }
header { padding: 14px 18px; border-radius: 8px; color: white; print-color-adjust: exact }
h1 { margin: 0; font-size: 24px } h2 { margin: 0 0 6px; font-size: 16px } p { margin: 4px 0 }
main { display: grid; grid-template-columns: repeat(2, minmax(0, 1fr)); gap: 12px; margin: 12px 0 }
@media (max-width: 860px) { main { grid-template-columns: minmax(0, 1fr) } }
.wide { grid-column: 1 / -1; display: flex; flex-wrap: wrap; gap: 12px } .wide section { flex: auto; min-width: 0 }
section { padding: 12px 16px; border-radius: 8px; background: white }
th { padding: 0 16px 0 0; text-align: left; vertical-align: top; white-space: nowrap } td { white-space: pre-wrap }
pre { margin: 8px 0; padding: 10px; font-size: 12px; background: #f4f5f7; overflow-x: auto; user-select: all }
.warning { margin-top: 8px; padding: 8px 18px; border-radius: 8px; background: #fff3cd }
.note, footer { color: #57606a; font-size: 13px }
.figure { height: 320px } #before, #after { height: 480px }
"""

# plotly.js is nearly 5 MB as it comes, so it travels gzipped. Turning one 3D view turns the other.
_SCRIPT = """
async function unpack(id) {
  const bytes = Uint8Array.from(atob(document.getElementById(id).textContent), c => c.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}
async function draw() {
  document.head.appendChild(document.createElement("script")).textContent = await unpack("library");
  const config = {responsive: true, displaylogo: false, showSendToCloud: false,
                  modeBarButtonsToRemove: ["select2d", "lasso2d", "sendChartToCloud", "resetCameraDefault3d"]};
  for (const [id, figure] of Object.entries(JSON.parse(await unpack("figures")))) {
    document.getElementById(id).textContent = "";
    await Plotly.newPlot(id, figure.data, figure.layout, config);
  }
  const views = [...document.querySelectorAll("#before, #after")];
  let following = false;
  for (const view of views) view.on("plotly_relayout", async change => {
    const other = views.find(each => each !== view), camera = change["scene.camera"];
    if (following || !other || !camera) return;
    following = true;
    try { await Plotly.relayout(other, {"scene.camera": structuredClone(camera)}); } finally { following = false; }
  });
}
draw().then(() => { document.body.dataset.state = "drawn"; }, error => {
  document.body.dataset.state = "failed";
  for (const figure of document.querySelectorAll(".figure:not(.js-plotly-plot)"))
    figure.textContent = `This browser cannot draw the figure (${error}). Use a newer one, or regcli align --plot.`;
});
"""


def render(result: Result, scene: Scene) -> bytes:
    from plotly.offline import get_plotlyjs

    drawn, (verdict, colour), names = (
        figures(result, scene),
        content.verdict(result),
        escape(content.names(result)),
    )

    def figure(name: str, title: str, otherwise: str = "", note: str = "") -> str:
        body = (
            f'<div class="figure" id="{name}">Drawing; this needs JavaScript.</div>'
            if name in drawn
            else otherwise
        )
        return f'<section><h2>{title}</h2>{body}<p class="note">{escape(note)}</p></section>'

    facts = "".join(
        f"<tr><th>{label}</th><td>{escape(value)}</td></tr>"
        for label, value in content.facts(result, scene.transform)
    )
    reason = f'<p id="reason">{escape(content.text(result.reason))}</p>' if result.reason else ""
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{verdict}: {names}</title><style>{_STYLE}</style></head><body>
<header style="background: {colour}"><h1>{verdict}</h1><p id="names">{names}</p>{reason}</header>
{_warnings(result.warnings)}
<main>
<div class="wide"><section><h2>Result</h2><table>{facts}</table></section>
<section>{_transform(result, scene)}</section></div>
{figure("before", "Before", note=f"{_HANDLING} {scene.before.note}")}
{figure("after", content.after_title(result), content.NO_FIT, scene.after.note if scene.after else "")}
{figure("histogram", "Residuals", content.NO_RESIDUALS)}
{figure("convergence", "Convergence", content.NO_STEPS)}
</main>
<footer>{content.sampling(scene)} The figures under Result and Residuals count all points.
Made by regcli {regcli.__version__}.</footer>
<script type="text/plain" id="library">{_packed(get_plotlyjs().encode())}</script>
<script type="text/plain" id="figures">{_packed(document.encode(drawn))}</script>
<script>{_SCRIPT}</script></body></html>
""".encode()


def _packed(data: bytes) -> str:
    return base64.b64encode(gzip.compress(data, 6, mtime=0)).decode()


def _warnings(warnings: list[str]) -> str:
    shown = warnings[:_MOST_WARNINGS]
    if more := len(warnings) - len(shown):
        shown.append(f"{more} more are not shown")
    return "".join(
        f'<p class="warning"><b>Warning:</b> {escape(content.text(warning))}</p>'
        for warning in shown
    )


def _transform(result: Result, scene: Scene) -> str:
    if scene.transform is None:
        return f"<h2>Transform</h2>{content.NO_FIT}"
    cells = [[f"{value:.17g}" for value in row] for row in scene.transform.matrix]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    matrix = "\n".join(" ".join(map(str.rjust, row, widths)) for row in cells)
    return (
        f"<h2>{'Transform' if result.ok else 'Refused transform: do not rely on it'}</h2>"
        f'<pre id="matrix">{matrix}</pre><p class="note">target = s R source + t, as the matrix [sR t; 0 0 0 1].<br>'
        "Saved as text, it is a file for <code>regcli apply</code>.</p>"
    )
