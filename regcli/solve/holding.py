"""What the geometry at a pose says about each direction of motion."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from regcli.core import poses as pose_rows
from regcli.core.arrays import Array
from regcli.core.losses import LOSSES
from regcli.core.procrustes import Model
from regcli.solve.level import Level
from regcli_kernels import layout

# A motion is held if at least this share of the squared distance by which it moves the points leaves their surfaces.
# Measured with one cloud's normals alone, noise counts as relief, so that takes a larger share.
_HELD, _HELD_WITH_NOISE = 0.003, 0.015
_TURN, _SHIFT, _SCALE = [0, 1, 2], [3, 4, 5], [6]


def unheld(level: Level, pose: Array, model: Model) -> list[dict[str, Any]]:
    """The motions that the model allows and the overlapping surfaces do not resist, with axes in the target's frame."""
    methods = layout.CROSSED, layout.PLANE, layout.POINT
    resisted, noisy, moved = (_system(level, pose, model, method)[:7, :7] for method in methods)
    if moved[3, 3] < 3:
        return []
    free, found, earlier = pose_rows.free_unknowns(model), [], list[int]()
    for motion, unknowns in (("shift", _SHIFT), ("turn", _TURN), ("scale", _SCALE)):
        if own := [k for k in unknowns if free[k]]:
            # Each motion is joined by the earlier ones that hide it best: a cylinder turns about its own axis.
            firm = resisted + moved * _HELD / 10
            motions = np.zeros((7, len(own)))
            motions[own] = np.eye(len(own))
            motions[earlier] = -np.linalg.pinv(firm[np.ix_(earlier, earlier)]) @ firm[np.ix_(earlier, own)]
            size = motions.T @ moved @ motions
            whiten = np.linalg.inv(np.linalg.cholesky(size + 1e-6 * np.trace(size) * np.eye(len(own))))
            shares, vectors = np.linalg.eigh(whiten @ motions.T @ resisted @ motions @ whiten.T)
            for vector in (motions @ whiten.T @ vectors).T[shares < _HELD]:
                if vector @ noisy @ vector > _HELD_WITH_NOISE * (vector @ moved @ vector):
                    continue
                found.append({"motion": motion, "axis": _axis(vector[unknowns]) if motion != "scale" else None})
            earlier += own
    return found


def in_words(motions: list[dict[str, Any]]) -> str:
    verbs = {"shift": "a shift along ({})", "turn": "a turn about ({})", "scale": "the scale"}
    return " or ".join(verbs[m["motion"]].format(", ".join(f"{x:.2f}" for x in m["axis"] or ())) for m in motions)


def scale_pulls(level: Level, pose: Array, model: Model) -> bool:
    """Whether one Gauss-Newton step says that freeing the scale would change it and lower the cost noticeably."""
    system = _system(level, pose, model, layout.GICP)
    h = system[:7, :7] + np.diag(layout.DAMPING * system.diagonal()[:7] + 1e-30)
    with_scale, without = np.linalg.solve(h, system[:7, 7]), np.linalg.solve(h[:6, :6], system[:6, 7])
    return bool(
        abs(with_scale[6]) > 1e-3 and with_scale @ system[:7, 7] - without @ system[:6, 7] > 0.02 * system[7, 7]
    )


def _system(level: Level, pose: Array, model: Model, method: int) -> Array:
    reach, backend = (2 if method == layout.GICP else 1) * level.voxel, level.source.backend
    backend.begin(
        replace(level.descent(model), method=method, loss=LOSSES["l2"], reach=reach),
        np.r_[pose[: layout.WIDTH], 1, 0, layout.RUNNING][None],
    )
    return pose_rows.normal_equations(backend.sums()[0])


def _axis(vector: Array) -> list[float]:
    unit = vector / np.linalg.norm(vector) * np.sign(vector[np.abs(vector).argmax()])
    return (unit.round(4) + 0.0).tolist()
