"""Pose graphs as g2o text and as Open3D's JSON."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.sim3 import Sim3, skew


class Constraint(NamedTuple):
    source: int
    target: int
    transform: Sim3  # T_target_source
    information: Array  # as Open3D defines it
    uncertain: bool


def numbers(values: Iterable[float]) -> str:
    return " ".join(f"{value:.17g}" for value in values)


def encode_g2o(poses: Mapping[int, Sim3], constraints: Sequence[Constraint], scaled: bool) -> bytes:
    kind, values, camera = (
        ("SIM3:EXPMAP", _logarithm, " 1 1 0 0") if scaled else ("SE3:QUAT", _quaternion_form, "")
    )
    lines = [
        f"VERTEX_{kind} {node} {numbers(values(pose))}{camera}" for node, pose in poses.items()
    ]
    lines.append(f"FIX {min(poses)}")
    for one in constraints:
        information = _g2o_information(one, scaled)
        upper = numbers(information[np.triu_indices(len(information))])
        lines.append(
            f"EDGE_{kind} {one.target} {one.source} {numbers(values(one.transform))} {upper}"
        )
    return "".join(line + "\n" for line in lines).encode()


def encode_open3d(poses: Mapping[int, Sim3], constraints: Sequence[Constraint]) -> bytes:
    """Open3D numbers its nodes by position, so gaps in `poses` close up."""

    def entry(name: str, **content: Any) -> dict[str, Any]:
        flat = {
            key: v.ravel("F").tolist() if isinstance(v, np.ndarray) else v
            for key, v in content.items()
        }
        return {"class_name": name, "version_major": 1, "version_minor": 0, **flat}

    place = {node: k for k, node in enumerate(poses)}
    edges = [
        entry(
            "PoseGraphEdge",
            source_node_id=place[one.source],
            target_node_id=place[one.target],
            transformation=one.transform.matrix,
            information=one.information,
            uncertain=one.uncertain,
            confidence=1.0,
        )
        for one in constraints
    ]
    nodes = [entry("PoseGraphNode", pose=pose.matrix) for pose in poses.values()]
    return (
        json.dumps(entry("PoseGraph", nodes=nodes, edges=edges), allow_nan=False) + "\n"
    ).encode()


def _quaternion_form(transform: Sim3) -> Array:
    return np.concatenate([transform.translation, transform.quaternion_xyzw])


def _logarithm(transform: Sim3) -> Array:
    """Rotation vector, translation tangent and log scale."""
    from scipy.linalg import expm

    axis, growth = transform.quaternion_xyzw[:3], np.log(transform.scale)
    turn = axis * np.radians(transform.degrees) / max(float(np.linalg.norm(axis)), 1e-300)
    generator = np.block([[skew(turn) + growth * np.eye(3), np.eye(3)], [np.zeros((3, 6))]])
    return np.concatenate(
        [turn, np.linalg.solve(expm(generator)[:3, 3:], transform.translation), [growth]]
    )


def _g2o_information(one: Constraint, scaled: bool) -> Array:
    """Open3D's step is taken in the target's frame, and g2o's in the source's. For SE3, g2o puts the translation
    first and measures a turn by its quaternion, which is half the angle."""
    given, move = one.information, one.transform
    full, adjoint = np.zeros((7, 7)), np.eye(7)
    full[:6, :6], full[6, 6] = given, np.trace(given[:3, :3]) / 2
    full[6, 3:6] = full[3:6, 6] = given[2, 4], given[0, 5], given[1, 3]
    adjoint[:3, :3], adjoint[3:6, 3:6] = move.rotation, move.linear
    adjoint[3:6, :3], adjoint[3:6, 6] = skew(move.translation) @ move.rotation, -move.translation
    if not scaled:
        adjoint = np.hstack([adjoint[:, 3:6], 2 * adjoint[:, :3]])
    return adjoint.T @ full @ adjoint
