"""Fine registration: ICP from a coarse voxel down to the finest that the clouds resolve."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from regcli.backends.unpaired.base import IcpSettings, Surface
from regcli.core.arrays import Array, lengths
from regcli.core.losses import LOSSES
from regcli.core.options import Options
from regcli.core.procrustes import Model
from regcli.core.result import Descended
from regcli.core.sim3 import Sim3
from regcli.registration.unpaired.icp import icp
from regcli.registration.unpaired.level import Level
from regcli_kernels import layout

METHODS = {"gicp": layout.GICP, "plane": layout.PLANE, "point": layout.POINT}

Trace = list[Descended] | None  # if a list, each run of ICP adds its steps to it

_POINTS, _MOST_POINTS = 100_000, 2_000_000
_LARGEST_STRIDE = 5.0  # between the voxels of two levels in a row
_STRAY = 5.0  # points further out than this many of the cloud's units would dominate an RMS
_SURFACE_GROWTH = (
    2.3  # halving the voxel gives 4 times the points on a surface, and 2 times on a LiDAR's rings
)


def finest_level(coarse: Level, options: Options) -> Level:
    """As fine as the clouds still look like surfaces, within a budget of points; or as `--voxel` says."""
    if not isinstance(
        options.voxel, str
    ):  # however little they are thinned, neighbourhoods must span their points
        asked = options.voxel / coarse.target.unit
        voxel = max(asked, coarse.scale * coarse.source.spacing, coarse.target.spacing)
        return replace(coarse, voxel=voxel, grain=max(asked / voxel, 1 / 16))
    level = Level.of(coarse.source, coarse.target, coarse.scale, _POINTS, _MOST_POINTS)
    while 2 * level.voxel < coarse.voxel:
        if (
            np.divide(level.counts, level.resized(2 * level.voxel).counts) >= _SURFACE_GROWTH
        ).all():
            break
        level = level.resized(1.3 * level.voxel)
    return level.resized(min(level.voxel, coarse.voxel))


def walk_in(coarse: Level, start: Array, model: Model) -> tuple[Array, float, float]:
    """A start's nearest good pose, with its purity and overlap.

    Larger voxels reach further, but can lead away where the overlap is small, so they are the second attempt.
    """
    poses = coarse.roughly_refined(start[None], model, 25)
    hits, purity, overlap, _ = coarse.contact(poses)
    if (
        not plainly_right(purity[0], overlap[0])
        and min((wide := coarse.resized(2.5 * coarse.voxel)).counts) > 100
    ):
        others = coarse.roughly_refined(wide.roughly_refined(start[None], model, 15), model, 25)
        other = coarse.contact(others)
        if other.hits[0] * other.purity[0] ** 4 > 1.1 * hits[0] * purity[0] ** 4:
            poses, purity, overlap = others, other.purity, other.overlap
    return poses[0], float(purity[0]), float(overlap[0])


def plainly_right(purity: float, overlap: float) -> bool:
    """Whether a fit needs no second opinion."""
    return bool(purity >= 0.95 and overlap >= 0.75)


def refine(
    coarse: Level, finest: Level, pose: Array, model: Model, options: Options, trace: Trace = None
) -> tuple[Array, IcpSettings]:
    """The pose, with its steps and status at the finest level, and how that level was run."""
    between = max(
        int(np.ceil(np.log(coarse.voxel / finest.voxel) / np.log(_LARGEST_STRIDE))) - 1, 0
    )
    for voxel in np.geomspace(coarse.voxel, finest.voxel, between + 2)[1:-1].tolist():
        level = coarse.resized(voxel)
        descent = replace(level.descent(model), tolerance=voxel / 30)
        pose = _descend(level, descent, pose, 2 * voxel, 8, trace)
    descent = _as_asked(finest, model, options)
    width = max(2 * finest.voxel if isinstance(options.delta, str) else 0, descent.widths[1])
    return _descend(finest, descent, pose, width, options.max_iters, trace), descent


def _descend(
    level: Level,
    descent: IcpSettings,
    pose: Array,
    width: float,
    most_steps: int,
    trace: Trace,
    name: str = "",
) -> Array:
    path: list[Sim3] = []
    pose = icp(
        level.source.backend,
        descent,
        pose[None],
        width,
        most_steps,
        None if trace is None else path,
    )[0]
    if trace is not None:
        points, unit = level.source.sample, level.target.unit
        name = name or f"voxel {level.voxel * level.grain * unit:.3g}"
        trace.append(Descended.along(name, path, points[lengths(points) <= _STRAY], unit))
    return pose


def _as_asked(level: Level, model: Model, options: Options) -> IcpSettings:
    descent, loss, unit = level.descent(model), LOSSES[options.loss], level.target.unit
    descent = replace(
        descent, method=METHODS[options.method], loss=loss, tolerance=options.tolerance
    )
    if options.method == "point":  # its errors include the gaps between points
        descent = replace(descent, widths=(descent.widths[0], 2 * level.voxel))
    if not isinstance(options.max_distance, str):
        descent = replace(descent, max_distance=min(descent.max_distance, options.max_distance / unit))
    if not isinstance(options.delta, str):
        descent = replace(descent, widths=(options.delta / unit / loss.delta_share,) * 2)
    return descent


def on_every_point(finest: Level, pose: Array, descent: IcpSettings, trace: Trace = None) -> Array:
    """Point-to-point ICP without thinning, which is exact where both clouds hold the same points."""
    backend, reach = finest.source.backend, finest.target.spacing / 2
    onto = backend.grid(finest.target.points, reach, stable=False)
    source, target = (
        Surface(grid, grid.points, reach)
        for grid in (onto._replace(points=finest.source.points), onto)
    )
    exact = replace(
        descent,
        source=source,
        target=target,
        method=layout.POINT,
        max_distance=reach,
        widths=(reach / 50, reach),
    )
    return _descend(finest, exact, pose, reach, 8, trace, "every point")
