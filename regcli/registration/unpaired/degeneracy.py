"""What the geometry at a pose says about each direction of motion."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from regcli.backends.unpaired import poses as pose_rows
from regcli.backends.unpaired.base import Surface
from regcli.core.arrays import Array, lengths
from regcli.core.losses import LOSSES
from regcli.core.procrustes import Model
from regcli.core.sim3 import Sim3, skew
from regcli.registration.unpaired.level import Level
from regcli.registration.unpaired.pyramid import Scan
from regcli_kernels import layout

# A motion is held if at least this share of the squared distance by which it moves the points leaves their surfaces.
_HELD = 0.003
_NOISE = 0.012  # the share that noise alone may give, when it is measured with one cloud's normals
_FADING = 1.07  # thinning moves an evenly sampled cloud's mean range by 3% at most, and a raw sweep's outward by more
_UNKNOWNS = {"shift": [3, 4, 5], "turn": [0, 1, 2], "scale": [6]}


class Motion(NamedTuple):
    kind: str
    step: Array  # in ICP's unknowns
    firmness: float  # under 1, the surfaces do not hold it

    @property
    def axis(self) -> list[float] | None:
        """In the target's frame."""
        own = self.step[_UNKNOWNS[self.kind]]
        unit = own / np.linalg.norm(own) * np.sign(own[np.abs(own).argmax()])
        return None if self.kind == "scale" else (unit.round(4) + 0.0).tolist()

    def as_dict(self) -> dict[str, Any]:
        return {"motion": self.kind, "axis": self.axis}

    def __str__(self) -> str:
        axis = ", ".join(f"{round(x, 2) + 0.0:g}" for x in self.axis or ())
        return {
            "shift": f"a shift along ({axis})",
            "turn": f"a turn about ({axis})",
            "scale": "the scale",
        }[self.kind]


def motions(level: Level, pose: Array, model: Model) -> list[Motion]:
    """The principal shifts, the principal turns that `model` allows, and the scale, whether it is free or not."""
    resisted, noisy, moved = _systems(
        level, pose, model, 1, [layout.CROSSED, layout.PLANE, layout.POINT]
    )[:, :7, :7]
    if moved[3, 3] < 3:
        return []
    free, found, earlier = pose_rows.free_unknowns(model), [], list[int]()
    firm = resisted + moved * _HELD / 10
    for kind, unknowns in _UNKNOWNS.items():
        # Each motion is joined by the earlier ones that hide it best: a cylinder turns about its own axis.
        own = [k for k in unknowns if free[k] or kind == "scale"]
        basis = np.eye(7)[:, own]
        basis[earlier] = -np.linalg.solve(firm[earlier][:, earlier], firm[earlier][:, own])
        sizes, axes = np.linalg.eigh(basis.T @ moved @ basis)
        basis = basis @ axes / np.sqrt(np.maximum(sizes, 1e-6 * abs(sizes[-1]) + 1e-30))
        shares, axes = np.linalg.eigh(basis.T @ resisted @ basis)
        for share, step in zip(shares, (basis @ axes).T, strict=True):
            found.append(
                Motion(kind, step, float(max(share, step @ noisy @ step - _NOISE) / _HELD))
            )
        earlier += own
    return found


def unheld(found: list[Motion], model: Model) -> list[Motion]:
    return [
        motion
        for motion in found
        if motion.firmness < 1 and not (motion.kind == "scale" and model.holds_scale)
    ]


def bare_corner(found: list[Motion]) -> bool:
    """Three planes that meet in a point hold every rigid motion, and fit any other three. They leave the scale free."""
    return any(motion.kind == "scale" and motion.firmness < 3 for motion in found)


def outlines_are_the_sensors(level: Level, pose: Array, start: Array) -> bool:
    """Whether ICP has only drawn two sensors together. A sweep ends where its sensor's range does, wherever it is."""
    source, target = level.source, level.target
    origins = -source.origin / source.unit, -target.origin / target.unit
    gap, gap_at_start = (
        np.linalg.norm(pose_rows.sim3(one).apply(origins[0]) - origins[1]) for one in (pose, start)
    )
    return bool(gap < gap_at_start) and all(map(_is_sweep, (source, target), level.surfaces))


def _is_sweep(scan: Scan, surface: Surface) -> bool:
    """It surrounds its frame's origin, or thins out with the distance from there."""
    sensor = -scan.origin / scan.unit
    even = scan.backend.host(surface.grid.points)
    fading = lengths(even - sensor).mean() > _FADING * lengths(scan.sample - sensor).mean()
    return bool(fading or np.linalg.norm(sensor) < 1)


def slid_back(level: Level, pose: Array, start: Array, loose: list[Motion]) -> Array:
    """`pose`, brought as near to `start` as the `loose` motions can. Along them, ICP follows outlines and noise."""
    points, found = level.source.sample[lengths(level.source.sample) < 3][::4], pose_rows.sim3(pose)
    generators, pivot = np.zeros((len(loose), 4, 4)), Sim3(translation=found.translation)
    for generator, (_, step, _) in zip(generators, loose, strict=True):
        generator[:3, :3], generator[:3, 3] = skew(step[:3]) + step[6] * np.eye(3), step[3:6]
    generators = pivot.matrix @ generators @ pivot.inverse().matrix
    for _ in range(2):
        moved = found.apply(points)
        fields = np.column_stack([moved, np.ones(len(moved))]) @ generators[:, :3].swapaxes(1, 2)
        gaps = pose_rows.sim3(start).apply(points) - moved
        amounts = np.linalg.lstsq(fields.reshape(len(loose), -1).T, gaps.ravel())[0]
        small = np.eye(4) + np.tensordot(amounts, generators, 1) / 2**24
        found = Sim3.from_matrix(np.linalg.matrix_power(small, 2**24)) @ found
    return np.r_[pose_rows.of([found])[0, : layout.WIDTH], pose[layout.WIDTH :]]


def scale_pulls(level: Level, pose: Array, model: Model) -> bool:
    """Whether one Gauss-Newton step says that freeing the scale would change it and lower the cost noticeably."""
    (system,) = _systems(level, pose, model, 2, [layout.GICP])
    h = system[:7, :7] + np.diag(layout.DAMPING * system.diagonal()[:7] + 1e-30)
    with_scale, without = (
        np.linalg.solve(h, system[:7, 7]),
        np.linalg.solve(h[:6, :6], system[:6, 7]),
    )
    return bool(
        abs(with_scale[6]) > 1e-3
        and with_scale @ system[:7, 7] - without @ system[:6, 7] > 0.02 * system[7, 7]
    )


def _systems(level: Level, pose: Array, model: Model, reach: float, methods: list[int]) -> Array:
    """Unweighted normal equations over the partners within `reach` voxels."""
    descent = replace(level.descent(model), loss=LOSSES["l2"], max_distance=reach * level.voxel)
    running = np.append(pose[: layout.WIDTH], (1, 0, layout.RUNNING))
    return pose_rows.normal_equations(level.source.backend.sums(descent, running, methods))
