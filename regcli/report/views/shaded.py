"""A shaded view: layers of coloured surfels, and the camera that it opens with.

`splats.py` draws one as an image, and `viewer.js` on the page. Both take z as up, and use no
perspective, so that one scale bar holds everywhere.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array, lengths
from regcli.core.sim3 import Sim3
from regcli.report.content import bulk, robust_bounds
from regcli.report.views.surfels import Surfels

# Eleven even steps of Matplotlib's viridis and turbo, the latter without its dark ends.
VIRIDIS = (
    *("#440154", "#482475", "#414487", "#355f8d", "#2a788e", "#21918c"),
    *("#22a884", "#44bf70", "#7ad151", "#bddf26", "#fde725"),
)
TURBO = (
    *("#4559cb", "#448ffe", "#25c0e7", "#1de7b2", "#59fb73", "#a4fc3c"),
    *("#d7e535", "#f8be39", "#fc8725", "#ea4e0d", "#c32503"),
)

_ELEVATION = math.radians(38)
_AZIMUTHS = np.radians(np.arange(8) * 45 + 25)  # from a wall's normal
_CELLS = 48  # across the coarse depth image that says what is in view
_CEILING_BAND = 0.3  # the top share of the height, in which a ceiling is looked for
_LEAST_COVERED = 0.4  # of the scene's lower half; a table covers less


class Scale(NamedTuple):
    """Colours for the values from `low` to `high`."""

    title: str
    colours: Sequence[str]
    low: float
    high: float
    labels: Sequence[str]  # at even steps

    def codes(self, values: Array) -> Array:
        """1 to 255 along the scale, and 0 for NaN."""
        shares = np.clip((values - self.low) / (self.high - self.low or 1.0), 0, 1)
        return np.nan_to_num(1 + 254 * shares).round().astype(np.uint8)


@dataclass(frozen=True, eq=False)
class Layer:
    """The page holds each `surfels` once, however many layers place and colour it."""

    name: str
    surfels: Surfels
    placement: Sim3
    colour: str | Scale
    codes: Array | None = None  # for each surfel: 0 hides it; else see `Scale.codes`

    @property
    def palette(self) -> Array:
        """RGB for each of the 256 codes."""
        colours = [self.colour] if isinstance(self.colour, str) else self.colour.colours
        steps, known = np.linspace(1, 255, len(colours)), np.array([rgb(c) for c in colours])
        return np.column_stack([np.interp(np.arange(256), steps, each) for each in known.T])

    def shown(self) -> tuple[Surfels, Array]:
        """The surfels where they are drawn, and their colours."""
        codes = np.ones(len(self.surfels), np.uint8) if self.codes is None else self.codes
        rows = np.flatnonzero(codes)
        return self.surfels[rows].moved(self.placement), self.palette[codes[rows]]


def rgb(colour: str) -> Array:
    return np.frombuffer(bytes.fromhex(colour[1:]), np.uint8) / 255


@dataclass(frozen=True, eq=False)
class Camera:
    azimuth: float  # of the eye, from x
    elevation: float
    centre: Array
    half: Array  # the half width and half height that must be in view
    heights: tuple[float, float]  # the scene's lowest and highest
    cut: float  # nothing higher is drawn

    @classmethod
    def on(cls, layers: Sequence[Layer], azimuth: float | None = None) -> Camera:
        """Looks down under any ceiling, from `azimuth` or from the side that shows most."""
        surfels = Surfels.joined(layer.shown()[0] for layer in layers)
        low, high = robust_bounds(surfels.points)
        surfels = surfels[bulk(surfels.points)]
        if not (high > low).any():
            return cls(0.0, _ELEVATION, low, np.ones(2), (low[2] - 1, low[2] + 1), low[2] + 1)
        surfels = surfels[:: len(surfels) // 30_000 + 1]
        cut = _under_ceiling(surfels, float((high - low).max()) / _CELLS) or high[2]
        points = surfels.points[surfels.points[:, 2] <= cut]
        camera = cls(0.0, _ELEVATION, low, np.ones(2), (low[2], high[2]), cut)
        if azimuth is None:
            sides = [replace(camera, azimuth=side) for side in _AZIMUTHS + surfels.wall_angle()]
            # Between sides that show about as much, the one that has y pointing away wins.
            scores = [
                _in_view(points @ side.axes.T, high - low) - 0.03 * math.sin(side.azimuth)
                for side in sides
            ]
            camera = sides[int(np.argmax(scores))]
        else:
            camera = replace(camera, azimuth=azimuth)
        low, high = np.quantile(points @ camera.axes.T, [0.002, 0.998], axis=0)
        half = np.maximum(0.555 * (high - low)[:2], 0.05 * (high - low).max() or 1.0)
        return replace(camera, centre=(low + high) / 2 @ camera.axes, half=half)

    @property
    def axes(self) -> Array:
        """As rows: right, up, and towards the eye."""
        level = np.array([math.cos(self.azimuth), math.sin(self.azimuth), 0])
        eye = math.cos(self.elevation) * level + [0, 0, math.sin(self.elevation)]
        right = np.array([-level[1], level[0], 0])
        return np.array([right, np.cross(eye, right), eye])

    @property
    def note(self) -> str:
        return "The ceiling is cut away." if self.cut < self.heights[1] else ""


class Shaded(NamedTuple):
    camera: Camera
    looks: dict[str, list[Layer]]  # by name; the view opens with the first


def _in_view(points: Array, size: Array) -> float:
    """The share of the points, in the camera's axes, that nothing hides."""
    cell = float(lengths(size)) / _CELLS
    pixels = _cell_numbers(points, cell)
    nearest = np.full(pixels.max() + 1, -np.inf)
    np.maximum.at(nearest, pixels, points[:, 2])
    return float(np.mean(points[:, 2] > nearest[pixels] - 2 * cell))


def _under_ceiling(surfels: Surfels, cell: float) -> float | None:
    """A height just under a horizontal surface near the top that covers much of the rest."""
    heights = surfels.points[:, 2]
    bottom, top = np.quantile(heights, [0.01, 0.99])
    ceiling = np.abs(surfels.normals[:, 2]) > 0.95
    ceiling &= heights > top - _CEILING_BAND * (top - bottom)
    lower = heights < (top + bottom) / 2
    if min(ceiling.mean(), lower.mean()) < 0.02:
        return None
    cells = _cell_numbers(surfels.points, cell)
    if np.isin(cells[lower], cells[ceiling]).mean() < _LEAST_COVERED:
        return None
    return float(np.quantile(heights[ceiling], 0.1) - 0.05 * (top - bottom))


def _cell_numbers(points: Array, cell: float) -> Array:
    """The cell of each point on a grid over x and y."""
    column, row = ((points[:, :2] - points[:, :2].min(axis=0)) / cell).astype(np.int64).T
    return column * (row.max() + 1) + row
