"""Poses in JSON: NeRF's transforms.json, a merge's report, Open3D's pose graph, or a bare list."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.trajectory import Image, Trajectory
from regcli.io.colmap.images import stamps_from_names
from regcli.io.poses import stacked
from regcli.io.poses.found import (
    Stored,
    Unusable,
    is_a_transform,
    matrices_of,
    motion_of,
    native_of,
    was_scaled,
)

_TRANSFORM_KEYS = {"matrix", "transform", "qw"}


class Scene(NamedTuple):
    """A transforms.json, whose other keys are written back."""

    document: dict[str, Any]


def parse(content: str) -> Stored | None:
    """None if `content` holds no poses."""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        if content.lstrip().startswith("["):  # rows as NumPy prints them
            return None
        raise Unusable(f"the JSON is damaged: {error}") from None

    if isinstance(document, list):
        return _from_list(document)
    if isinstance(document.get("frames"), list):
        return _from_scene(document)
    if isinstance(document.get("poses"), list):
        return stacked.from_matrices(_matrices(document["poses"], "pose"), "matrices")
    if document.get("class_name") == "PoseGraph" and isinstance(document.get("nodes"), list):
        flat = [_member(node, "pose") for node in document["nodes"]]
        return stacked.from_matrices(_matrices(flat, "node", column_major=True), "matrices")
    if document.keys() & _TRANSFORM_KEYS:
        raise is_a_transform()
    return None


def _from_list(document: list[Any]) -> Stored | None:
    try:
        array = np.array(document, np.float64)
    except (TypeError, ValueError, OverflowError):
        return None
    stacked.refuse_transform(np.atleast_2d(array))
    if array.shape[1:] not in ((3, 4), (4, 4)):
        return None
    return stacked.from_matrices(_matrices(document, "pose"), "matrices")


def _from_scene(document: dict[str, Any]) -> Stored:
    frames = document["frames"]
    matrices = _matrices([_member(frame, "transform_matrix") for frame in frames], "frame")
    if not all(isinstance(frame, dict) for frame in frames):
        raise Unusable("each of its frames must be an object with a transform_matrix")
    trajectory = stacked.from_matrices(matrices, "nerf", Scene(document))
    names = [frame.get("file_path") for frame in frames]
    if not all(isinstance(name, str) for name in names):
        return trajectory
    images = tuple(Image(str(index + 1), "", name, "") for index, name in enumerate(names))
    return replace(trajectory, images=images, stamps=stamps_from_names(images))


def _member(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def _matrices(values: list[Any], noun: str, column_major: bool = False) -> Array:
    """(N, 4, 4), with NaN for a null, as a merge writes for a scan that it could not attach."""
    matrices = np.tile(np.eye(4), (len(values), 1, 1))
    for index, value in enumerate(values):
        try:
            matrix = np.full((4, 4), np.nan) if value is None else np.array(value, np.float64)
            if matrix.shape not in ((3, 4), (4, 4), (12,), (16,)):
                raise InputError
        except (TypeError, ValueError, OverflowError):
            raise Unusable(f"{noun} {index} is not a 4x4 matrix of numbers") from None
        matrices[index, : matrix.size // 4] = matrix.reshape(-1, 4)
    if column_major:
        matrices = matrices.swapaxes(1, 2)
    if not values or not stacked.are_poses(matrices):
        raise Unusable(f"no {noun} of this JSON has a matrix with a valid rotation")
    return matrices


def scene_lines(trajectory: Trajectory) -> Iterator[str]:
    """The transforms.json that was read, with the trajectory's poses."""
    document = native_of(trajectory).document
    frames = []
    for frame, matrix in zip(document["frames"], matrices_of(trajectory), strict=True):
        if np.isfinite(matrix).all():  # an invalid frame stays as it was
            shape = np.shape(frame["transform_matrix"])
            written = matrix.ravel()[: np.prod(shape)].reshape(shape)
            frame = frame | {"transform_matrix": written.tolist()}
        frames.append(frame)
    yield json.dumps(document | {"frames": frames}, indent=4)


def outdated_keys(trajectory: Trajectory) -> list[str]:
    """The keys of a transforms.json that still describe the old frame."""
    document = native_of(trajectory).document
    names = ["ply_file_path", "applied_transform", "aabb"] if motion_of(trajectory) else []
    if was_scaled(trajectory):
        names += ["depth_file_path", "depth_path"]
    return [name for name in names if name in document or name in document["frames"][0]]
