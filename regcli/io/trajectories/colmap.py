"""COLMAP's images.txt: for each image a line with `T_camera_world`, then a line of 2D points."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from regcli.core.errors import InputError
from regcli.core.quaternions import quaternions_of, rotations_of
from regcli.core.trajectory import Image, Trajectory
from regcli.io.text import number

_STAMP = re.compile(r"(?:.*[/\\])?(\d+\.\d+|\d{18,19})\.[A-Za-z]\w*")
_FILE = re.compile(r".*\.[A-Za-z]\w{1,3}")


def _pose(line: str) -> tuple[list[float], list[str]] | None:
    words = line.split(None, 9)
    if len(words) < 10 or not (words[0].isdecimal() and words[8].isdecimal()):
        return None
    values = [value for word in words[1:8] if (value := number(word)) is not None]
    if len(values) < 7 or not abs(np.hypot.reduce(values[:4]) - 1) < 0.01:
        return None
    return values, [words[0], words[8], words[9].strip()]


def recognise(head: str) -> bool:
    if re.search(r"(?m)^\s*#\s*IMAGE_ID,\s*QW,", head):
        return True
    first = _pose(
        next((line for line in head.splitlines() if line.strip()[:1] not in ("", "#")), "")
    )
    return bool(first and _FILE.fullmatch(first[1][2]))


def read(content: str) -> Trajectory:
    """In the order of the names, since COLMAP's own is arbitrary. Names that are times give the stamps."""
    found: list[tuple[Image, list[float]]] = []
    awaited = False
    for index, line in enumerate(map(str.strip, content.splitlines()), 1):
        if line[:1] in ("", "#", "\x1a"):
            continue
        words, pose = line.split(), _pose(line)
        if awaited and len(words) % 3 == 0 and words[-1].lstrip("-").isdecimal():
            found[-1], awaited = (found[-1][0]._replace(points=line), found[-1][1]), False
        elif pose:
            found.append((Image(pose[1][0], pose[1][1], pose[1][2], ""), pose[0]))
            awaited = True
        else:
            raise InputError(
                f"line {index} is neither an image (IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME, with a unit "
                "quaternion) nor its 2D points; export the model again with `colmap model_converter`"
            )
    if not found:
        raise InputError("this COLMAP model has no registered images; check the reconstruction")
    found.sort(
        key=lambda each: re.sub(r"(?<![\d.])\d+", lambda digits: digits[0].zfill(24), each[0].name)
    )
    images, values = tuple(each[0] for each in found), np.array([each[1] for each in found])
    rotations = rotations_of(values[:, [1, 2, 3, 0]]).swapaxes(1, 2)
    times = [match[1] for image in images if (match := _STAMP.fullmatch(image.name))]
    stamps = (
        np.array([float(t) / (1 if "." in t else 1e9) for t in times])
        if len(times) == len(images)
        else None
    )
    return Trajectory(
        -np.einsum("nij,nj->ni", rotations, values[:, 4:]),
        rotations,
        stamps,
        "colmap",
        images=images,
    )


def lines(trajectory: Trajectory) -> Iterator[str]:
    inverse = trajectory.rotations.swapaxes(1, 2)
    shifts = -np.einsum("nij,nj->ni", inverse, trajectory.positions)
    rows = np.column_stack([quaternions_of(inverse)[:, [3, 0, 1, 2]], shifts]).tolist()
    yield "# Image list with two lines of data per image:"
    yield "#   IMAGE_ID, QW, QX, QY, QZ, TX, TY, TZ, CAMERA_ID, NAME"
    yield "#   POINTS2D[] as (X, Y, POINT3D_ID)"
    for image, row in zip(trajectory.images, rows, strict=True):
        yield " ".join([image.id, *map(repr, row), image.camera, image.name])
        yield image.points
