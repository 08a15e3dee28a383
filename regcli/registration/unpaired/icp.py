"""Iterative closest points: the loop, rough runs on many poses, and fine registration of one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from regcli.backends.unpaired import poses as pose_rows
from regcli.backends.unpaired.base import IcpSettings, ScanBackend, Surface
from regcli.backends.unpaired.poses import Pose
from regcli.core.arrays import Array, lengths
from regcli.core.losses import LOSSES
from regcli.core.options import ICP_METHODS, Options
from regcli.core.procrustes import Model
from regcli.core.result import Descended
from regcli.core.sim3 import Sim3
from regcli.registration.unpaired.pyramid import STRAY_RADIUS, Level
from regcli_kernels import layout

Trace = list[Descended] | None  # if a list, each run of ICP adds its steps to it

FEWEST_WIDE_POINTS = 100  # at a large voxel; on fewer, normals are noise and ICP strays
_ROUGH_POINTS = 800  # suffice to bring a pose into its basin
_SCALE_LEEWAY = 1.5
_FINE_POINTS = 100_000
_MOST_FINE_POINTS = 2_000_000
_LARGEST_VOXEL_RATIO = 5.0  # between two levels in a row
# Halving the voxel gives 4 times the points on a surface, and 2 times on a LiDAR's rings.
_SURFACE_GROWTH = 2.3
_COARSER = 1.3  # each next voxel that is tried


def icp(
    backend: ScanBackend,
    settings: IcpSettings,
    starts: Array,
    width: float,
    most_steps: int,
    path: list[Sim3] | None = None,
) -> Array:
    """Refine packed poses until all have stopped or taken `most_steps`.

    The loss is `width` wide at first. `path` is given the first start and its pose after each
    step, at the cost of reading the poses after every step.
    """
    poses = pose_rows.restarted(pose_rows.in_plane(starts, settings.model), width)
    backend.begin(settings, poses)
    queued = backend.steps_per_readback
    if path is not None:
        path.append(Pose(poses[0]).transform)
        queued = 1
    while most_steps and pose_rows.any_running(poses):
        for _ in range(min(most_steps, queued)):
            backend.step()
            most_steps -= 1
        poses = backend.poses()
        if path is not None and Pose(poses[0]).steps >= len(path):
            path.append(Pose(poses[0]).transform)
    return poses


def ends_at_limit(level: Level, pose: Pose) -> bool:
    """Whether ICP took a free scale as far as it may, so that the scale is no estimate."""
    ratio = pose.scale / level.scale
    return max(ratio, 1 / ratio) > 0.999 * _SCALE_LEEWAY


def default_settings(level: Level, model: Model) -> IcpSettings:
    """GICP with Tukey's loss on all of the level's points.

    A free scale stays near the level's, so that no cloud can collapse onto a point.
    """
    bounds = level.scale / _SCALE_LEEWAY, level.scale * _SCALE_LEEWAY
    low, high = (min(max(bound, model.scale_low), model.scale_high) for bound in bounds)
    return IcpSettings(
        *level.surfaces,
        model=replace(model, scale_low=low, scale_high=high),
        method=ICP_METHODS["gicp"],
        loss=LOSSES["tukey"],
        max_distance=layout.CELL_VOXELS * level.voxel,
        widths=(level.voxel / 5, level.voxel),
        tolerance=level.voxel / 500,
    )


def refine_roughly(level: Level, starts: Sequence[Pose], model: Model, steps: int) -> list[Pose]:
    """A few steps with a wide loss, on a subset of the points."""
    settings = default_settings(level, model)
    smaller = min(len(settings.source), len(settings.target))
    settings = replace(
        settings,
        stride=max(smaller // _ROUGH_POINTS, 1),
        widths=(level.voxel, 1.5 * level.voxel),
        tolerance=level.voxel / 30,
    )
    rows = icp(level.backend, settings, pose_rows.stack(starts), settings.max_distance, steps)
    return pose_rows.unstack(rows)


def refine(level: Level, start: Pose, model: Model) -> Pose:
    """To convergence at one level, from a pose that may be some voxels off."""
    (rough,) = refine_roughly(level, [start], model, 25)
    return _run(level, default_settings(level, model), rough, level.voxel, 15, None)


def finest_level(coarse: Level, options: Options) -> Level:
    """As `--voxel` says; or as fine as the clouds still look like surfaces, within a budget."""
    if not isinstance(options.voxel, str):
        # A voxel below the point spacing only downsamples: normals need neighbours within reach.
        asked = options.voxel / coarse.target.unit
        voxel = max(asked, coarse.scale * coarse.source.spacing, coarse.target.spacing)
        return replace(coarse, voxel=voxel, grain=max(asked / voxel, 1 / 16))
    level = Level.of(coarse.source, coarse.target, coarse.scale, _FINE_POINTS, _MOST_FINE_POINTS)
    while 2 * level.voxel < coarse.voxel:
        growth = np.divide(level.counts, level.resized(2 * level.voxel).counts)
        if (growth >= _SURFACE_GROWTH).all():
            break
        level = level.resized(level.target.preferred(_COARSER * level.voxel))
    return level.resized(min(level.voxel, coarse.voxel))


def refine_finely(
    coarse: Level, finest: Level, pose: Pose, model: Model, options: Options, trace: Trace = None
) -> tuple[Pose, IcpSettings]:
    """ICP from the coarse level down to the finest. Also returns the settings of the last run."""
    steps_down = int(np.ceil(np.log(coarse.voxel / finest.voxel) / np.log(_LARGEST_VOXEL_RATIO)))
    voxels = np.geomspace(coarse.voxel, finest.voxel, max(steps_down, 1) + 1)
    for voxel in voxels[1:-1].tolist():
        level = coarse.resized(voxel)
        settings = replace(default_settings(level, model), tolerance=voxel / 30)
        pose = _run(level, settings, pose, 2 * voxel, 8, trace)
    settings = _user_settings(finest, model, options)
    width = settings.widths[1]
    if options.delta == "auto":
        width = max(2 * finest.voxel, width)
    return _run(finest, settings, pose, width, options.max_iters, trace), settings


def refine_on_every_point(
    finest: Level, pose: Pose, settings: IcpSettings, trace: Trace = None
) -> Pose:
    """Point-to-point ICP without downsampling: exact where both clouds hold the same points."""
    radius = finest.target.spacing / 2
    target_grid = finest.backend.grid(finest.target.points, radius, stable=False)
    source_grid = target_grid._replace(points=finest.source.points)
    # This method reads no normals, so the points stand in for them.
    exact = replace(
        settings,
        source=Surface(source_grid, source_grid.points, radius),
        target=Surface(target_grid, target_grid.points, radius),
        method=ICP_METHODS["point"],
        max_distance=radius,
        widths=(radius / 50, radius),
    )
    return _run(finest, exact, pose, radius, 8, trace, "every point")


def _run(
    level: Level,
    settings: IcpSettings,
    start: Pose,
    width: float,
    most_steps: int,
    trace: Trace,
    name: str = "",
) -> Pose:
    path: list[Sim3] | None = None if trace is None else []
    (row,) = icp(level.backend, settings, pose_rows.stack([start]), width, most_steps, path)
    if trace is not None and path is not None:
        points = level.source.sample[lengths(level.source.sample) <= STRAY_RADIUS]
        name = name or f"voxel {level.voxel * level.grain * level.target.unit:.3g}"
        trace.append(Descended.along(name, path, points, level.target.unit))
    return Pose(row)


def _user_settings(level: Level, model: Model, options: Options) -> IcpSettings:
    """The default settings, with the user's flags applied."""
    default = default_settings(level, model)
    loss = LOSSES[options.loss]
    max_distance = default.max_distance
    if not isinstance(options.max_distance, str):
        max_distance = min(max_distance, options.max_distance / level.target.unit)
    widths = default.widths
    if not isinstance(options.delta, str):
        width = options.delta / level.target.unit / loss.delta_share
        widths = width, width
    elif options.method == "point":  # its errors include the gaps between points
        widths = widths[0], 2 * level.voxel
    return replace(
        default,
        method=ICP_METHODS[options.method],
        loss=loss,
        max_distance=max_distance,
        widths=widths,
        tolerance=options.tolerance,
    )
