"""The view from above, as an image in which walls are dark and floors pale.

A pixel's ink grows with the number of heights at which it holds a point. So no roof or ceiling
hides anything, and a sensor's dense surroundings are no darker than the rest.
"""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.report.views.shaded import rgb

_HEIGHT_STEPS = 40
# Halving the pixels' size doubles the number that a line fills, and leaves that of lone points.
_LEAST_GROWTH = 2.0
_LEAST_DOTS = 200  # along the longer side
_MAX_DOT = 3  # in pixels
_FLOOR_INK = 0.22
_INK_STEPS = 15  # so that two clouds' blends fit a PNG's palette


class Top(NamedTuple):
    pixels: Array  # RGB bytes, with the greatest y first
    low: Array  # x and y at the lower left corner
    high: Array

    @classmethod
    def of(cls, clouds: Sequence[tuple[Array, str]], low: Array, high: Array, most: int) -> Top:
        """Each cloud's points and colour, between two corners, with up to `most` pixels a side.

        The inks multiply: where two clouds coincide, the line is darker than either.
        """
        low, high = low[:2], high[:2]
        size = float((high - low).max()) or 1.0
        inside = [
            points[((points[:, :2] >= low) & (points[:, :2] <= high)).all(axis=1)]
            for points, _ in clouds
        ]
        fullest = max(inside, key=len)
        side = most
        while side > _LEAST_DOTS and _is_sparse(fullest, low, size / side):
            side = round(side / 1.3)
        # A sparse cloud gets larger dots, and not a coarser grid.
        dot = min(round(most / side), _MAX_DOT)
        cell = size / side / dot
        width, height = ((high - low) / cell).astype(int) + dot

        counts = [_heights_held(points, low, cell, dot, (height, width)) for points in inside]
        held = np.concatenate([count[count > 0] for count in counts])
        floor, wall = np.quantile(held, [0.5, 0.97]) if len(held) else (1, 1)
        pixels = np.full((height, width, 3), 255, np.float32)
        for count, (_, colour) in zip(counts, clouds, strict=True):
            # Where nothing stands, as in a 2D scan, every point gets the full ink.
            share = np.clip((count - floor) / (wall - floor), 0, 1) ** 0.7 if wall > floor else 1
            ink = np.round(_INK_STEPS * (_FLOOR_INK + (1 - _FLOOR_INK) * share) * (count > 0))
            inks = 1 - np.outer(np.linspace(0, 1, _INK_STEPS + 1), 1 - rgb(colour))
            pixels *= inks.astype(np.float32)[ink.astype(np.uint8)]
        corner = low - cell * (dot - 1) / 2
        far_corner = corner + cell * np.array([width, height])
        return cls(pixels.round().astype(np.uint8)[::-1], corner, far_corner)

    def png(self) -> bytes:
        from PIL import Image

        file = io.BytesIO()
        Image.fromarray(self.pixels).quantize(256).save(file, "png")
        return file.getvalue()


def _is_sparse(points: Array, low: Array, cell: float) -> bool:
    """Whether the surfaces would break up into dots at pixels of this size."""
    pixels = ((points[:, :2] - low) / cell).astype(np.int64)
    fine, coarse = (len(_distinct((pixels // size) @ [1, 1 << 20])) for size in (1, 2))
    return fine <= _LEAST_GROWTH * coarse


def _distinct(numbers: Array) -> Array:
    numbers = np.sort(numbers)
    return numbers[np.diff(numbers, prepend=-1) > 0]


def _heights_held(
    points: Array, low: Array, cell: float, dot: int, shape: tuple[int, int]
) -> Array:
    """For each pixel, the number of steps of height in which a point's dot covers it."""
    if len(points) == 0:
        return np.zeros(shape, int)
    bottom, top = np.quantile(points[:, 2], [0.01, 0.99])
    # On a hill, the map's height says nothing about a wall's, and the dot's size bounds the step.
    step = np.clip((top - bottom) / _HEIGHT_STEPS, dot * cell / 2, 4 * dot * cell)
    levels = np.clip((points[:, 2] - bottom) / step + 2**19, 0, 2**20 - 1).astype(np.int64)
    pixels = ((points[:, :2] - low) / cell).astype(np.int64) @ [1, shape[1]]
    offsets = np.add.outer(np.arange(dot) * shape[1], np.arange(dot)).ravel()
    voxels = _distinct(np.add.outer(offsets << 20, _distinct(pixels << 20 | levels)).ravel())
    return np.bincount(voxels >> 20, minlength=shape[0] * shape[1]).reshape(shape)
