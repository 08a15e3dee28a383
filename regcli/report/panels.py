"""The views of clouds, drawn on Matplotlib's axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from regcli.report import content
from regcli.report.views import splats
from regcli.report.views.overlay import Overlay
from regcli.report.views.shaded import Camera, Layer, Scale
from regcli.report.views.top import Top
from regcli.report.views.upright import Frame

NOTE_COLOUR = "#57606a"

_OVERSAMPLING = 1.5


def placeholder(axes: Any, message: str) -> None:
    axes.set_axis_off()
    axes.text(0.5, 0.5, message, ha="center", color=NOTE_COLOUR, size=12)


def shaded(axes: Any, title: str, layers: Sequence[Layer], camera: Camera) -> None:
    """With a legend, a scale bar, and the colour bar of a layer that has one."""
    width, height = (max(round(_OVERSAMPLING * side), 1) for side in axes.bbox.size)
    pixels = (255 * splats.image(layers, camera, width, height)).astype(np.uint8)
    axes.imshow(pixels, extent=(0, width, 0, height), aspect="auto")
    axes.set_axis_off()
    axes.set_autoscale_on(False)
    axes.set_title(title, weight="bold")

    zoom = splats.pixels_per_unit(camera, width, height)
    length = content.round_length(0.2 * width / zoom)
    axes.plot([10, 10 + zoom * length], [4, 4], color="black")
    axes.text(10 + zoom * length / 2, 12, f"{length:g}", ha="center")

    for layer in layers:
        if isinstance(layer.colour, Scale):
            _colour_bar(axes, layer, layer.colour)
        else:
            axes.plot([], [], "o", color=layer.colour, label=layer.name)
    if axes.get_legend_handles_labels()[0]:
        place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 0}
        axes.legend(ncols=4, frameon=False, handletextpad=0, columnspacing=1, **place)


def _colour_bar(axes: Any, layer: Layer, scale: Scale) -> None:
    bar = axes.inset_axes((1.01, 0.2, 0.025, 0.5))
    bar.imshow(layer.palette[1:, None], aspect="auto", origin="lower", extent=(0, 1, 0, 1))
    bar.set_yticks(np.linspace(0, 1, len(scale.labels)), scale.labels)
    bar.set_xticks([])
    bar.yaxis.tick_right()
    bar.set_title(scale.title, size=9.5, loc="left")


def from_above(axes: Any, title: str, top: Top, frame: Frame) -> None:
    axes.imshow(top.pixels, extent=(top.low[0], top.high[0], top.low[1], top.high[1]))
    axes.set_autoscale_on(True)
    axes.use_sticky_edges = False
    axes.margins(0.02)
    axes.set_aspect("equal", "datalim")
    axes.set(xlabel=frame.labels[0], ylabel=frame.labels[1])
    axes.set_title(title, weight="bold")


def section(axes: Any, top_axes: Any, title: str, overlay: Overlay) -> None:
    """The section, and its line on the view from above."""
    assert overlay.section is not None
    top_axes.plot(*overlay.section.ends.T, color=content.BAD, linewidth=1)
    for name, end in zip("AB", overlay.section.ends, strict=True):
        top_axes.text(*end, name, color=content.BAD, weight="bold", ha="center", va="bottom")

    points = np.concatenate([points for _, _, points in overlay.cuts])
    colours = np.concatenate([np.full(len(points), colour) for _, colour, points in overlay.cuts])
    order = np.random.default_rng(0).permutation(len(points))  # so that neither lies on top
    size = float(np.clip(6000 / max(len(points), 1), 2, 12))
    axes.scatter(*points[order].T, s=size, c=colours[order], linewidths=0)
    axes.set_aspect("equal", "datalim")
    axes.set(xlabel=overlay.section_label, ylabel=overlay.frame.labels[2])
    axes.set_title(title, weight="bold")
