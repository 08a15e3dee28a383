"""Pose graphs as g2o text and as Open3D's JSON."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.sim3 import Sim3, rotation_about, skew


class Constraint(NamedTuple):
    source: int
    target: int
    transform: Sim3  # T_target_source
    information: Array  # as Open3D defines it
    uncertain: bool


def numbers(values: Iterable[float]) -> str:
    """With enough digits to read back exactly."""
    return " ".join(f"{value:.17g}" for value in values)


def encode_g2o(poses: Mapping[int, Sim3], constraints: Sequence[Constraint], scaled: bool) -> bytes:
    kind = "SIM3:EXPMAP" if scaled else "SE3:QUAT"
    parameters = _sim3_log if scaled else _translation_and_quaternion
    camera = " 1 1 0 0" if scaled else ""  # a Sim3 vertex has focal lengths and a principal point

    lines = []
    for node, pose in poses.items():
        lines.append(f"VERTEX_{kind} {node} {numbers(parameters(pose))}{camera}")
    lines.append(f"FIX {min(poses)}")
    for edge in constraints:
        measurement = numbers(parameters(edge.transform))
        information = _g2o_information(edge, scaled)
        upper_triangle = numbers(information[np.triu_indices(len(information))])
        lines.append(f"EDGE_{kind} {edge.target} {edge.source} {measurement} {upper_triangle}")
    return "".join(line + "\n" for line in lines).encode()


def encode_open3d(poses: Mapping[int, Sim3], constraints: Sequence[Constraint]) -> bytes:
    """Open3D numbers its nodes by position, so gaps in `poses` close up."""
    node_ids = {node: index for index, node in enumerate(poses)}
    nodes = [
        _open3d_object("PoseGraphNode", pose=_column_major(pose.matrix)) for pose in poses.values()
    ]
    edges = [
        _open3d_object(
            "PoseGraphEdge",
            source_node_id=node_ids[edge.source],
            target_node_id=node_ids[edge.target],
            transformation=_column_major(edge.transform.matrix),
            information=_column_major(edge.information),
            uncertain=edge.uncertain,
            confidence=1.0,
        )
        for edge in constraints
    ]
    graph = _open3d_object("PoseGraph", nodes=nodes, edges=edges)
    return (json.dumps(graph, allow_nan=False) + "\n").encode()


def _open3d_object(class_name: str, **members: Any) -> dict[str, Any]:
    return {"class_name": class_name, "version_major": 1, "version_minor": 0, **members}


def _column_major(matrix: Array) -> list[float]:
    return matrix.ravel("F").tolist()


def _translation_and_quaternion(transform: Sim3) -> Array:
    return np.concatenate([transform.translation, transform.quaternion_xyzw])


def _sim3_log(transform: Sim3) -> Array:
    """The rotation vector, the translation's tangent and the log of the scale."""
    axis = transform.quaternion_xyzw[:3]
    axis_length = max(float(np.linalg.norm(axis)), 1e-300)
    rotation_vector = axis * np.radians(transform.degrees) / axis_length
    log_scale = np.log(transform.scale)
    tangent = np.linalg.solve(_tangent_map(rotation_vector, log_scale), transform.translation)
    return np.concatenate([rotation_vector, tangent, [log_scale]])


def sim3_exp(logarithm: Array) -> Sim3:
    """The transform of the seven numbers that g2o stores."""
    rotation_vector, tangent, log_scale = logarithm[:3], logarithm[3:6], logarithm[6]
    translation = _tangent_map(rotation_vector, log_scale) @ tangent
    return Sim3(float(np.exp(log_scale)), rotation_about(rotation_vector), translation)


def _tangent_map(rotation_vector: Array, log_scale: float) -> Array:
    """The matrix that maps the translation's tangent to the translation."""
    from scipy.linalg import expm

    generator = np.zeros((6, 6))
    generator[:3, :3] = skew(rotation_vector) + log_scale * np.eye(3)
    generator[:3, 3:] = np.eye(3)
    return expm(generator)[:3, 3:]


def _g2o_information(edge: Constraint, scaled: bool) -> Array:
    """Open3D's step is taken in the target's frame, and g2o's in the source's."""
    # Open3D's matrix is a sum over points, and holds the sums that the scale's row needs: of the
    # squared lengths and of the coordinates.
    open3d = edge.information
    information = np.zeros((7, 7))
    information[:6, :6] = open3d
    information[6, 6] = np.trace(open3d[:3, :3]) / 2
    information[6, 3:6] = information[3:6, 6] = open3d[2, 4], open3d[0, 5], open3d[1, 3]

    transform = edge.transform
    adjoint = np.eye(7)
    adjoint[:3, :3] = transform.rotation
    adjoint[3:6, :3] = skew(transform.translation) @ transform.rotation
    adjoint[3:6, 3:6] = transform.linear
    adjoint[3:6, 6] = -transform.translation
    if not scaled:
        # For SE3, g2o puts the translation first, and measures a rotation by its quaternion,
        # which is half the angle.
        adjoint = np.hstack([adjoint[:, 3:6], 2 * adjoint[:, :3]])
    return adjoint.T @ information @ adjoint
