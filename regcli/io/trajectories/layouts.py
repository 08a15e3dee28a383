"""Whether a table holds poses, and in which columns. A count of columns proves nothing: the rotations must be valid."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.io.table import Table, key, key_without_unit

_TIMES = {
    "t",
    "time",
    "times",
    "timestamp",
    "timestamps",
    "stamp",
    "ts",
    "sec",
    "secs",
    "seconds",
    "nanoseconds",
}
_TIMES |= {"timestampns", "timens", "timesec", "fieldheaderstamp"}
_POSE = ("pose", "posepose", "fieldpose", "fieldposepose", "")
_POSITIONS = ("t", "p", "", "pos", "prsr", "translation", *(stem + "position" for stem in _POSE))
_QUATERNIONS = (
    "q",
    "qrs",
    "quat",
    "quaternion",
    "rot",
    "rotation",
    *(stem + "orientation" for stem in _POSE),
)
USUAL = _TIMES | {stem + axis for stem in (*_POSITIONS, *_QUATERNIONS) for axis in "xyzw"}
ROUNDING = 0.02  # how far from a rotation two decimals can leave one
_MOST = 0.8  # of the rows: a tracker that is lost writes zeros or NaN


class Layout(NamedTuple):
    format: str
    pose: list[int]  # x y z qx qy qz qw, or the 12 or 16 of a matrix
    time: int | None = None
    per_second: float = 1.0
    doubt: str | None = None  # why this might be a cloud
    note: str | None = None  # what had to be assumed


def recognise(table: Table, told: str | None = None) -> Layout | None:
    """`told` is a format that the user named."""
    width = len(table.names)
    while width and not (table.named and table.names[width - 1]) and _empty(table, width - 1):
        width -= 1
    if told in (None, "tum", "euroc") and table.named and (layout := _by_name(table, told)):
        return layout
    if told in (None, "kitti", "da3") and width in (12, 16):
        values = columns(table, list(range(width)))
        if _mostly(similar(values), values):
            return Layout("kitti" if width == 12 else "da3", list(range(width)))
    if told in (None, "tum", "euroc") and width >= 8:
        return _by_place(table, width, told)
    return None


def columns(table: Table, which: list[int]) -> Array:
    return np.column_stack([table.column(index) for index in which])


@np.errstate(all="ignore")
def similar(rows: Array) -> Array:
    """Which rows of 12 or 16 numbers are a rotation, perhaps scaled, and a shift."""
    linear = rows[:, :12].reshape(-1, 3, 4)[:, :, :3]
    square = linear @ linear.swapaxes(1, 2)
    square = 3 * square / np.trace(square, axis1=1, axis2=2)[:, None, None]
    valid = (np.abs(square - np.eye(3)).max(axis=(1, 2)) < 2 * ROUNDING) & (
        np.linalg.det(linear) > 0
    )
    return (
        valid
        if rows.shape[1] == 12
        else valid & (np.abs(rows[:, 12:] - (0, 0, 0, 1)).max(axis=1) < 1e-6)
    )


@np.errstate(all="ignore")
def unit(vectors: Array, within: float = ROUNDING) -> Array:
    return np.abs(np.linalg.norm(vectors, axis=1) - 1) < within


def _mostly(valid: Array, values: Array) -> bool:
    filled = np.isfinite(values).all(axis=1) & values.any(axis=1)
    return bool(valid.any() and valid.sum() >= _MOST * filled.sum())


def _empty(table: Table, index: int) -> bool:
    cells = table.texts(index)
    return bool(cells) and not "".join(cells).strip()


def _rising(stamps: Array) -> bool:
    return bool(np.count_nonzero(np.diff(stamps) > 0) >= _MOST * (len(stamps) - 1))


def _per_second(stamps: Array) -> float:
    """A Unix time shows its unit by its size."""
    size = float(np.median(np.nan_to_num(stamps)))
    return (
        1e9 if size > 1e17 else next((unit for unit in (1e6, 1e3) if 9e8 < size / unit < 3e9), 1.0)
    )


def _by_name(table: Table, told: str | None) -> Layout | None:
    keys = [key_without_unit(name.lstrip("%#")) for name in table.names]

    def group(stems: tuple[str, ...], axes: str) -> list[int]:
        whole = (stem for stem in stems if all(keys.count(stem + axis) == 1 for axis in axes))
        return next(([keys.index(stem + axis) for axis in axes] for stem in whole), [])

    pose = group(_POSITIONS, "xyz") + group(_QUATERNIONS, "xyzw")
    if len(pose) < 7:
        return None
    time = next((index for index, name in enumerate(keys) if name in _TIMES), None)
    if time is None and len(keys) == 8 and 0 not in pose:
        time = 0
    if time is None:
        return Layout("kitti", pose, doubt="its rows have quaternions, but no time")
    stamps, title = table.column(time), table.names[time].lower()
    euroc = told == "euroc" or "prsrx" in keys
    units = {r"nano|(\b|_)ns\b": 1e9, r"(\b|_)us\b": 1e6, r"(\b|_)ms\b": 1e3, r"(\b|_)s\b": 1.0}
    per_second = next((unit for word, unit in units.items() if re.search(word, title)), None)
    per_second = per_second or (1e9 if euroc else _per_second(stamps))
    doubt = (
        None
        if _rising(stamps) or len(keys) == 8
        else "its rows have quaternions, but their times do not rise"
    )
    return Layout(
        "euroc" if euroc or (per_second == 1e9 and pose[6] < pose[3]) else "tum",
        pose,
        time,
        per_second,
        doubt,
    )


def _by_place(table: Table, width: int, told: str | None) -> Layout | None:
    values = columns(table, list(range(8)))
    stamps, turns = values[:, 0], values[:, 4:]
    if not _mostly(unit(turns), turns):
        return None
    per_second, doubt, note = _per_second(stamps), None, None
    if told is None:
        keys = [key(name.lstrip("%#")) for name in table.names]
        if table.named and (
            keys[0] not in _TIMES or {"nx", "normalx", "intensity", "red"} & set(keys)
        ):
            return None
        dated = np.median(np.nan_to_num(stamps)) > 9e8
        normals = [
            three for three in (turns[:, :3], turns[:, 1:]) if _mostly(unit(three, 1e-3), three)
        ]
        # A vehicle on level ground has such quaternions too, but they turn about one axis only.
        surface = any(np.ptp(three[unit(three)], axis=0).min() > 0.2 for three in normals)
        if (
            not dated
            and not _rising(stamps)
            and (normals or width > 8 or unit(turns, 1e-3).mean() < _MOST)
        ):
            return None
        if not dated and not _rising(stamps):
            doubt = "columns 5 to 8 are quaternions, but the first does not rise as a time does"
        elif surface or (not dated and (normals or width > 8)):
            doubt = "columns 5 to 8 may be quaternions, or normals and another field"
    euroc = told == "euroc" or (
        told is None and per_second == 1e9 and (table.separator in ",;" or width > 8)
    )
    if (
        told is None
        and not euroc
        and (table.named or width > 8 or per_second != 1 or table.separator in ",;")
    ):
        note = "no header names the quaternion, so it is read as TUM's, with w last; name the format if that is wrong"
    if euroc:
        return Layout("euroc", [1, 2, 3, 5, 6, 7, 4], 0, 1e9, doubt)
    return Layout("tum", [1, 2, 3, 4, 5, 6, 7], 0, per_second, doubt, note)
