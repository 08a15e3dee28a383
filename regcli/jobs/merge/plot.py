"""A merge as a PNG."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from regcli.jobs.merge import content
from regcli.jobs.merge.content import Overview, Sheet
from regcli.report import panels, plot

_MAX_SMALL = 4  # panels in the lower row
_MARKS = {
    "refused": ("x", 7),
    "kept": (".", 3),
    "loop": ("o", 4),
    "weak": ("D", 5),
    "dropped": ("X", 8),
}


def render(overview: Overview) -> bytes:
    heading = overview.heading
    with plot.sheet((16, 13), 110, heading) as figure:
        top = plot.draw_facts(figure, plot.draw_notes(figure, heading), overview.facts) - 0.025
        if not overview.sheets:
            panels.placeholder(figure.add_subplot(), content.NO_POINTS)
            return plot.png(figure)
        main = overview.sheets[0]
        _draw_map(figure.add_axes((0.05, 0.34, 0.52, top - 0.34)), overview, main)
        camera, looks = main.group.shaded
        name, layers = next(iter(looks.items()))
        panels.shaded(
            figure.add_axes((0.58, 0.34, 0.37, top - 0.34)), f"In 3D, {name}", layers, camera
        )

        small = _small_panels(overview)[:_MAX_SMALL]
        margins = {"left": 0.05, "right": 0.98, "bottom": 0.06, "top": 0.275}
        grid = figure.add_gridspec(1, max(len(small), 2), wspace=0.28, **margins)
        for place, draw in zip(grid, small, strict=False):
            draw(figure.add_subplot(place))
        note = f"{overview.sampling_note} {camera.note}"
        figure.text(0.02, 0.006, note, color=panels.NOTE_COLOUR)
        return plot.png(figure)


def _small_panels(overview: Overview) -> list[Callable[[Any], None]]:
    """The most telling first."""
    main, *others = overview.sheets
    found: list[Callable[[Any], None]] = [
        partial(_draw_map, overview=overview, sheet=sheet) for sheet in others
    ]
    if len(found) + len(overview.close_ups) <= _MAX_SMALL:
        found += [
            partial(panels.from_above, title=title, top=top, frame=main.group.frame)
            for title, top in overview.close_ups.items()
        ]
    if overview.rated:
        found.append(partial(_draw_confidences, overview=overview))
    if overview.has_path:
        found.append(partial(_draw_heights, sheet=main))
    return found


def _draw_map(axes: Any, overview: Overview, sheet: Sheet) -> None:
    panels.from_above(axes, sheet.title, sheet.top, sheet.group.frame)
    final = sheet.paths[-1]
    for path in sheet.paths:
        style = "o" if overview.plan.unordered else "-"
        width = 1.8 if path is final else 1.2
        axes.plot(*path.places.T[:2], style, color=path.colour, linewidth=width, label=path.name)
    numbers, places = sheet.numbered
    axes.plot(*places.T, "o", color=final.colour, markersize=4)
    for number, place in zip(numbers, places, strict=True):
        label = axes.annotate(number, place, (5, 5), textcoords="offset points", color=final.colour)
        label.set_bbox({"facecolor": "white", "alpha": 0.75, "linewidth": 0, "pad": 0.5})
    for links in sheet.links:
        style, width = (":", 0.8) if links.name == "refused" else ("-", 1.4)
        axes.plot(*links.lines, style, color=links.colour, linewidth=width)
        _draw_marks(axes, links.name, *links.ends.mean(axis=1).T)
    if sheet is overview.sheets[0]:
        axes.legend(framealpha=0.85)


def _draw_marks(axes: Any, name: str, x: Any, y: Any) -> None:
    marker, size = _MARKS[name]
    axes.plot(x, y, marker, color=content.LINKS[name], markersize=size, label=name)


def _draw_confidences(axes: Any, overview: Overview) -> None:
    for name, edges in overview.rated.items():
        _draw_marks(
            axes, name, *([edge[key] for edge in edges] for key in ("source", "confidence"))
        )
    axes.set(xlabel="scan", ylabel="confidence", ylim=(-0.05, 1.05))
    axes.locator_params(axis="x", integer=True)
    axes.set_title("Confidence of the links", weight="bold")


def _draw_heights(axes: Any, sheet: Sheet) -> None:
    for path in sheet.paths:
        axes.plot(sheet.group.scans, path.places[:, 2], color=path.colour)
    axes.set(xlabel="scan", ylabel=sheet.group.frame.labels[2])
    axes.locator_params(axis="x", integer=True)
    axes.set_title("Height along the path", weight="bold")
