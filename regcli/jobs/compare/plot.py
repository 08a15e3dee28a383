"""A comparison as a PNG."""

from __future__ import annotations

from typing import Any

from regcli.jobs.compare.report import facts
from regcli.jobs.compare.scene import DISTANCES, THRESHOLD_LABEL, TITLES, Scene
from regcli.report import panels, plot
from regcli.report.views.overlay import NO_SECTION

_MAX_FACTS = 14  # lines; more would leave the maps no room


def render(scene: Scene) -> bytes:
    heading, overlay = scene.heading, scene.overlay
    lines = facts(scene.comparison)
    if len(lines) > _MAX_FACTS:
        lines[_MAX_FACTS - 1 :] = [("", f"and {len(lines) - _MAX_FACTS + 1} more thresholds")]
    with plot.sheet((15, 12.5), 110, heading) as figure:
        top = plot.draw_facts(figure, plot.draw_notes(figure, heading), lines) - 0.03
        grid = figure.add_gridspec(1, 2, left=0.01, right=0.93, bottom=0.44, top=top, wspace=0.14)
        for place, (key, (camera, looks)) in zip(grid, scene.maps.items(), strict=True):
            panels.shaded(figure.add_subplot(place), TITLES[key], looks[DISTANCES], camera)

        margins = {"left": 0.06, "right": 0.98, "bottom": 0.06, "top": 0.39}
        grid = figure.add_gridspec(1, 3, wspace=0.22, **margins)
        scores, above, section = (figure.add_subplot(place) for place in grid)
        _draw_scores(scores, scene)
        panels.from_above(above, "From above", overlay.top, overlay.frame)
        if overlay.section is None:
            panels.placeholder(section, NO_SECTION)
        else:
            panels.section(section, above, "In section", overlay)
            for name, colour, _ in overlay.cuts:
                section.plot([], [], "o", color=colour, label=name)
            section.legend(frameon=False)
        notes = dict.fromkeys([scene.note, *(view.camera.note for view in scene.maps.values())])
        figure.text(0.02, 0.006, " ".join(notes), color=panels.NOTE_COLOUR)
        return plot.png(figure)


def _draw_scores(axes: Any, scene: Scene) -> None:
    for name, colour, percents in scene.curves:
        axes.plot(scene.thresholds, percents, color=colour, label=name)
    for score in scene.comparison.thresholds:
        axes.axvline(score.threshold, color="black", linestyle=":", linewidth=1)
    axes.set(xscale="log", xlabel=THRESHOLD_LABEL, ylabel="per cent", ylim=(-2, 102))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_title("F-score, by threshold", weight="bold")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
