"""images.bin and images.txt: for each image its `T_camera_world`, its name and its 2D points."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.quaternions import quaternions_of, rotations_of
from regcli.core.trajectory import Image, Trajectory
from regcli.io import colmap, text
from regcli.io.colmap import records
from regcli.io.files import Buffer

POINTS_2D = "2D points"  # in `Trajectory.unread`: only a text file's are kept
_HEAD = struct.Struct("<I7dI")  # the image's id, its pose and its camera's id
_POINT_BYTES = 24


class Entry(NamedTuple):
    image: Image
    pose: Sequence[float]  # qw qx qy qz tx ty tz


def is_binary(data: Buffer, name: str) -> bool:
    if colmap.named_part(name) == "images" and ".bin" in name[-7:].lower():
        return True
    if not records.count_fits(data, _HEAD.size + 1 + records.COUNT.size):
        return False
    try:
        return bool(_binary_entries(data))
    except InputError:
        return False


def is_text(head: bytes) -> bool:
    content = text.decode(head)
    if re.search(r"(?m)^\s*#\s*IMAGE_ID,\s*QW,", content):
        return True
    first = _parse_image(next(records.numbered_rows(content), (0, ""))[1])
    return bool(first and re.fullmatch(r".*\.[A-Za-z]\w{1,3}", first.image.name))  # a file's name


def parse_binary(data: Buffer) -> Trajectory:
    return replace(trajectory_of(_binary_entries(data)), unread=(POINTS_2D,))


def _binary_entries(data: Buffer) -> list[Entry]:
    entries = []
    offset = records.COUNT.size
    try:
        for _ in range(records.COUNT.unpack_from(data)[0]):
            image_id, *pose, camera_id = _HEAD.unpack_from(data, offset)
            name_end = data.find(b"\0", offset + _HEAD.size)
            if name_end < 0 or not _has_unit_quaternion(pose):
                raise records.damaged()
            name = data[offset + _HEAD.size : name_end].decode(errors="replace")
            entries.append(Entry(Image(str(image_id), str(camera_id), name, ""), pose))
            (points,) = records.COUNT.unpack_from(data, name_end + 1)
            offset = name_end + 1 + records.COUNT.size + points * _POINT_BYTES
    except (struct.error, OverflowError):
        raise records.damaged() from None
    if offset != len(data):
        raise records.damaged()
    return entries


def parse_text(content: str) -> Trajectory:
    entries: list[Entry] = []
    expects_points = False
    for line_number, line in records.numbered_rows(content):
        words = line.split()
        if expects_points and len(words) % 3 == 0 and words[-1].lstrip("-").isdecimal():
            image, pose = entries[-1]
            entries[-1] = Entry(image._replace(points=line), pose)
            expects_points = False
            continue
        entry = _parse_image(line)
        if entry is None:
            raise InputError(
                f"line {line_number} is neither an image (IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID "
                "NAME, with a unit quaternion) nor its 2D points; "
                "export the model again with `colmap model_converter`"
            )
        entries.append(entry)
        expects_points = True
    return replace(trajectory_of(entries), notes=records.count_notes(content, len(entries)))


def _parse_image(line: str) -> Entry | None:
    words = line.split(None, 9)
    if len(words) < 10:
        return None
    image_id, *pose_words, camera_id, name = words
    pose = [value for value in map(text.number, pose_words) if value is not None]
    if not image_id.isdecimal() or not camera_id.isdecimal() or len(pose) < 7:
        return None
    if not _has_unit_quaternion(pose):
        return None
    return Entry(Image(image_id, camera_id, name.strip(), ""), pose)


def _has_unit_quaternion(pose: Sequence[float]) -> bool:
    return abs(math.hypot(*pose[:4]) - 1) < 0.01


def trajectory_of(entries: Iterable[Entry]) -> Trajectory:
    """Sorted by the images' names, since COLMAP's own order is arbitrary."""
    in_order = sorted(entries, key=lambda entry: _natural_sort_key(entry.image.name))
    if not in_order:
        raise InputError("this COLMAP model has no registered images; check the reconstruction")
    images = tuple(entry.image for entry in in_order)
    poses = np.array([entry.pose for entry in in_order])
    rotations = rotations_of(poses[:, [1, 2, 3, 0]]).swapaxes(1, 2)
    positions = -np.einsum("nij,nj->ni", rotations, poses[:, 4:])
    return Trajectory(positions, rotations, stamps_from_names(images), "colmap", images=images)


def _natural_sort_key(name: str) -> str:
    """Puts frame9 before frame10. Digits after a decimal point are left as they are."""
    return re.sub(r"(?<![\d.])\d+", lambda digits: digits[0].zfill(24), name)


def stamps_from_names(images: Sequence[Image]) -> Array | None:
    """Seconds, if every image is named by its time: in seconds as in TUM, or in nanoseconds."""
    stamps = []
    for image in images:
        match = re.fullmatch(r"(?:.*[/\\])?(\d+\.\d+|\d{18,19})\.[A-Za-z]\w*", image.name)
        if not match:
            return None
        stamps.append(float(match[1]) if "." in match[1] else float(match[1]) / 1e9)
    return np.array(stamps)


def lines(trajectory: Trajectory) -> Iterator[str]:
    """Those of images.txt."""
    rotations = trajectory.rotations.swapaxes(1, 2)
    translations = -np.einsum("nij,nj->ni", rotations, trajectory.positions)
    poses = np.column_stack([quaternions_of(rotations)[:, [3, 0, 1, 2]], translations])
    yield "# Image list with two lines of data per image:"
    yield "#   IMAGE_ID, QW, QX, QY, QZ, TX, TY, TZ, CAMERA_ID, NAME"
    yield "#   POINTS2D[] as (X, Y, POINT3D_ID)"
    for image, pose in zip(trajectory.images, poses.tolist(), strict=True):
        name = " ".join(image.name.splitlines())
        yield f"{image.id} {' '.join(map(repr, pose))} {image.camera} {name}"
        yield image.points
