"""Draws a shaded view as an image, with a depth buffer. `viewer.js` follows the same rules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.report.views.shaded import Camera, Layer
from regcli.report.views.surfels import Surfels


class Shading(NamedTuple):
    """In the camera's axes, and in pixels."""

    light: tuple[float, float, float] = (-0.37, 0.56, 0.74)
    ambient: float = 0.5
    least_facing: float = 0.35  # a disc seen from its edge keeps about this share of its width
    radii: tuple[float, float] = (1.0, 10.0)
    outline: float = 0.42  # how much a pixel darkens beside a far nearer one
    outline_depth: float = 40.0  # the step in depth that gives most of that


SHADING = Shading()


def pixels_per_unit(camera: Camera, width: int, height: int) -> float:
    return float(min(width / camera.half[0], height / camera.half[1]) / 2)


def image(layers: Sequence[Layer], camera: Camera, width: int, height: int) -> Array:
    """RGB from 0 to 1 on white, with the top row first."""
    parts, colours = zip(*(layer.shown() for layer in layers), strict=True)
    surfels = Surfels.joined(parts)
    zoom = pixels_per_unit(camera, width, height)
    points = (surfels.points - camera.centre) @ camera.axes.T * zoom + [width / 2, height / 2, 0]
    seen = (np.abs(points) < 1e5).all(axis=1) & (surfels.points[:, 2] <= camera.cut)
    normals = surfels.normals[seen] @ camera.axes.T
    normals[normals[:, 2] < 0] *= -1
    light = SHADING.ambient + (1.1 - SHADING.ambient) * np.maximum(normals @ SHADING.light, 0)
    lit = np.concatenate(colours)[seen] * light[:, None]

    discs = Surfels(points[seen], normals, np.clip(zoom * surfels.radii[seen], *SHADING.radii))
    nearest, depths = _rasterise(discs, width, height)
    covered = nearest >= 0
    pixels = np.ones((height, width, 3))
    pixels[covered] = lit[nearest[covered]] * _outlines(depths, covered)[covered, None]
    return np.minimum(pixels, 1)[::-1]


def _rasterise(discs: Surfels, width: int, height: int) -> tuple[Array, Array]:
    """For each pixel: the nearest disc, or -1, and its depth, which grows towards the eye."""
    order = np.argsort(-discs.radii)
    discs = discs[order]
    columns, rows = np.floor(discs.points[:, :2]).astype(np.int64).T
    slopes = -discs.normals[:, :2] / np.maximum(discs.normals[:, 2:], SHADING.least_facing)
    # A depth above a disc's number, so that one maximum finds both.
    empty = np.iinfo(np.int64).min
    keys = np.full(height * width, empty)
    reach = int(discs.radii.max(initial=0))
    for right in range(-reach, reach + 1):
        for up in range(-reach, reach + 1):
            large = slice(np.searchsorted(-discs.radii, -np.hypot(right, up), "right"))
            rise = slopes[large] @ [right, up]
            x, y = columns[large] + right, rows[large] + up
            inside = right**2 + up**2 + rise**2 <= discs.radii[large] ** 2
            hit = np.flatnonzero(inside & (x >= 0) & (x < width) & (y >= 0) & (y < height))
            depths = (256 * (discs.points[hit, 2] + rise[hit])).astype(np.int64)
            np.maximum.at(keys, y[hit] * width + x[hit], depths << 32 | order[hit])
    grid = keys.reshape(height, width)
    return np.where(grid == empty, -1, grid & 0xFFFFFFFF), (grid >> 32) / 256


def _outlines(depths: Array, covered: Array) -> Array:
    """Eye-dome lighting: the share of its light that each pixel keeps."""
    padded = np.pad(depths, 2, mode="edge")
    around = padded[4:, 2:-2], padded[:-4, 2:-2], padded[2:-2, 4:], padded[2:-2, :-4]
    steps = sum(np.maximum(other - depths, 0) * covered for other in around)
    return 1 - SHADING.outline * (1 - np.exp(-steps / SHADING.outline_depth))
