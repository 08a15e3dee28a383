"""The HTML page's table of control points."""

from __future__ import annotations

from html import escape

from regcli.core.result import ControlPoint
from regcli.report import content, wording


def section(points: list[ControlPoint]) -> str:
    """Empty without control points."""
    if not points:
        return ""
    headings = "".join(f"<th>{heading}</th>" for heading in wording.POINT_HEADINGS)
    return (
        '<div class="wide"><section id="control-points"><h2>Control points</h2>'
        f"<table><tr>{headings}</tr>{''.join(map(_row, points))}</table>"
        '<p class="note">The moved source less the target, in target units.</p></section></div>'
    )


def _row(point: ControlPoint) -> str:
    colour = f' style="color: {content.BAD}"' if point.doubted else ""
    cells = "".join(
        f'<td style="padding-right: 16px">{escape(content.text(cell))}</td>'
        for cell in wording.point_cells(point)
    )
    return f"<tr{colour}>{cells}</tr>"
