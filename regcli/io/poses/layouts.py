"""Finding the poses among a table's columns.

The number of columns proves nothing, as a cloud may have as many: the rotations must be valid.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from regcli.core.arrays import Array, finite_rows, lengths
from regcli.core.errors import InputError
from regcli.io.poses.checks import MIN_VALID_FRACTION, is_similarity, is_unit, mostly_valid
from regcli.io.poses.found import Unusable
from regcli.io.table import key, key_without_unit
from regcli.io.text import NUMERAL

_MIN_UNIX_TIME = 9e8  # seconds; in 1998
_MAX_UNIX_TIME = 3e9
_MAX_PATH_STEP = 0.3  # a path's step, over the distance between rows that are far apart
_MAX_LEADING_COLUMNS = 2  # before a matrix: a frame's number or name, and a time

# Column names, as `table.key` gives them. A stem is followed by x, y, z or w.
TIME_NAMES = {
    *("t", "time", "times", "timestamp", "timestamps", "stamp", "ts", "sec", "secs", "seconds"),
    *("nanoseconds", "timestampns", "timens", "timesec", "fieldheaderstamp"),
}
_ROS_PREFIXES = ("pose", "posepose", "fieldpose", "fieldposepose", "")
POSITION_STEMS = (
    *("t", "p", "", "pos", "prsr", "translation"),
    *(f"{prefix}position" for prefix in _ROS_PREFIXES),
)
_QUATERNION_STEMS = (
    *("q", "qrs", "quat", "quaternion", "rot", "rotation"),
    *(f"{prefix}orientation" for prefix in _ROS_PREFIXES),
)
_MATRIX_STEMS = ("r", "m", "t", "rot", "pose")  # followed by a row and a column
USUAL_NAMES = TIME_NAMES | {
    stem + axis for stem in (*POSITION_STEMS, *_QUATERNION_STEMS) for axis in "xyzw"
}
# A unit in the name of the time column, and its ticks per second.
_TIME_UNITS = {r"nano|(\b|_)ns\b": 1e9, r"(\b|_)us\b": 1e6, r"(\b|_)ms\b": 1e3, r"(\b|_)s\b": 1.0}

_MAY_BE_NORMALS = "columns 5 to 8 may be quaternions, or normals and another field"
LIKELY_A_SURFACE = "columns 5 to 8 may be quaternions, or a surface's normals and another field"


class Columns(Protocol):
    """A `Table`, or an array that stands for one."""

    names: list[str]
    named: bool
    separator: str

    def column(self, which: int, /) -> Array: ...

    def texts(self, index: int, /) -> list[str]: ...


class Layout(NamedTuple):
    """Where a table holds its poses."""

    format: str
    pose_columns: list[int]  # x y z qx qy qz qw, or the 12 or 16 of a matrix
    time_column: int | None = None
    ticks_per_second: float = 1.0
    doubt: str | None = None  # why this might be a cloud
    note: str | None = None  # what had to be assumed


def find_layout(table: Columns, format: str | None) -> Layout | None:
    """Here and below, `format` is the one that the user named, if any."""
    width = len(table.names)
    while width and _is_padding(table, width - 1):
        width -= 1
    layout = None
    if format in (None, "tum", "euroc", "xyzq") and table.named:
        layout = _layout_by_name(table, format)
    if not layout and format in (None, "kitti", "da3", "stamped"):
        layout = _matrix_layout_by_name(table) or _matrix_layout(table, width)
    if not layout and format in (None, "tum", "euroc") and width >= 8:
        layout = _layout_by_position(table, width, format)
    if not layout and format in (None, "xyzq") and width == 7:
        layout = _layout_without_time(table, format)
    if not layout and format is None and not table.named:
        _refuse_leading_rotations(table, width)
    return layout


def _keys(table: Columns) -> list[str]:
    return [key_without_unit(name.lstrip("%#")) for name in table.names] if table.named else []


def _find_columns(keys: list[str], stems: Sequence[str], endings: Sequence[str]) -> list[int]:
    for stem in stems:
        if all(keys.count(stem + ending) == 1 for ending in endings):
            return [keys.index(stem + ending) for ending in endings]
    return []


def _matrix_layout_by_name(table: Columns) -> Layout | None:
    """Columns such as r11 to r33 beside tx ty tz, or m00 to m23, in any order."""
    keys = _keys(table)
    for digits, last in (("012", "3"), ("123", "4")):
        rotation = _find_columns(keys, _MATRIX_STEMS, [i + j for i in digits for j in digits])
        position = _find_columns(keys, _MATRIX_STEMS, [i + last for i in digits])
        position = position or _find_columns(keys, POSITION_STEMS, "xyz")
        if not rotation or not position:
            continue
        pose = np.column_stack([np.reshape(rotation, (3, 3)), position]).ravel().tolist()
        values = columns(table, pose)
        if not mostly_valid(is_similarity(values), values):
            return None
        if _find_columns(keys, _MATRIX_STEMS, [last + last]):
            pose += _find_columns(keys, _MATRIX_STEMS, [last + j for j in (*digits, last)])
        time = next((column for column, name in enumerate(keys) if name in TIME_NAMES), None)
        if time is not None:
            ticks = ticks_per_second(table.names[time], table.column(time))
            return Layout("stamped", pose, time, ticks)
        has_fields = len(keys) > len(pose) + _MAX_LEADING_COLUMNS
        doubt = "its rows have rotations, but no time" if has_fields else None
        return Layout("kitti" if len(pose) == 12 else "da3", pose, doubt=doubt)
    return None


def _matrix_layout(table: Columns, width: int) -> Layout | None:
    """12 or 16 numbers of a matrix, alone or beside a time or a frame's number."""
    for size in (16, 12):
        spare = width - size
        for start in range(spare + 1 if 0 <= spare <= _MAX_LEADING_COLUMNS else 0):
            pose = list(range(start, start + size))
            if spare and not all(is_numeric(table, column) for column in (pose[0], pose[-1])):
                continue
            values = columns(table, pose)
            if not mostly_valid(is_similarity(values), values):
                continue
            others = [c for c in range(width) if c not in pose and is_numeric(table, c)]
            times = [c for c in others if _is_rising(table.column(c))]
            if not times:
                return Layout("kitti" if size == 12 else "da3", pose)
            time = max(times, key=lambda c: _likeness_to_time(table.names[c], table.column(c)))
            ticks = ticks_per_second(table.names[time], table.column(time))
            return Layout("stamped", pose, time, ticks)
    return None


def _likeness_to_time(name: str, values: Array) -> tuple[bool, bool]:
    """A frame's number rises too, but is a small whole number."""
    is_count = (values == values.round()).all() and values.max() < _MIN_UNIX_TIME
    return key_without_unit(name.lstrip("%#")) in TIME_NAMES, not is_count


def _layout_by_name(table: Columns, format: str | None) -> Layout | None:
    keys = _keys(table)
    position = _find_columns(keys, POSITION_STEMS, "xyz")
    quaternion = _find_columns(keys, _QUATERNION_STEMS, "xyzw")
    if not position or not quaternion:
        return None
    pose = position + quaternion
    time = next((column for column, name in enumerate(keys) if name in TIME_NAMES), None)
    if time is None and len(keys) == 8 and 0 not in pose:
        time = 0
    if time is None:
        doubt = "its rows have quaternions, but no time" if len(keys) > 7 else None
        return Layout("xyzq", pose, doubt=doubt)

    stamps = table.column(time)
    is_euroc = format == "euroc" or "prsrx" in keys
    ticks = ticks_per_second(table.names[time], stamps, 1e9 if is_euroc else None)
    w_is_first = quaternion[3] < quaternion[0]
    if ticks == 1e9 and w_is_first:
        is_euroc = True
    doubt = None
    if len(keys) != 8 and not _is_rising(stamps):
        doubt = "its rows have quaternions, but their times do not rise"
    return Layout("euroc" if is_euroc else "tum", pose, time, ticks, doubt)


def _layout_by_position(table: Columns, width: int, format: str | None) -> Layout | None:
    """A time, a position and a quaternion in the first eight columns."""
    values = columns(table, range(8))
    stamps = values[:, 0]
    quaternions = values[:, 4:]
    # A total station or a GNSS receiver measures no rotation, and writes zeros.
    has_no_rotations = width == 8 and not np.nan_to_num(quaternions).any()
    if not has_no_rotations and not mostly_valid(is_unit(quaternions), quaternions):
        return None
    ticks = ticks_per_second("", stamps)
    euroc = Layout("euroc", [1, 2, 3, 5, 6, 7, 4], 0, 1e9)
    tum = Layout("tum", [1, 2, 3, 4, 5, 6, 7], 0, ticks)
    if format is not None:
        return euroc if format == "euroc" else tum

    if table.named:
        keys = [key(name.lstrip("%#")) for name in table.names]
        if keys[0] not in TIME_NAMES or {"nx", "normalx", "intensity", "red"} & set(keys):
            return None
    normals = _normals_among(quaternions)
    is_cloud_like = bool(normals) or width > 8 or has_no_rotations
    has_unix_times = np.median(np.nan_to_num(stamps)) > _MIN_UNIX_TIME
    is_path = width == 8 and _is_path(values[:, 1:4])
    doubt = None
    if not has_unix_times and not _is_rising(stamps):
        if is_cloud_like or is_unit(quaternions, 1e-3).mean() < MIN_VALID_FRACTION:
            return None
        doubt = "columns 5 to 8 are quaternions, but the first does not rise as a time does"
    elif any(map(_is_surface, normals)):
        doubt = _MAY_BE_NORMALS if has_unix_times or is_path else LIKELY_A_SURFACE
    elif is_cloud_like and not has_unix_times and not is_path:
        doubt = _MAY_BE_NORMALS
        if has_no_rotations:
            doubt = "the first column rises as a time does, but columns 5 to 8 are empty"

    is_euroc_like = table.separator in ",;" or width > 8
    if is_euroc_like and ticks == 1e9:
        return euroc._replace(doubt=doubt)
    note = None
    if (is_euroc_like or table.named or ticks != 1) and not has_no_rotations:
        note = (
            "no header names the quaternion, so it is read as TUM's, with w last; "
            "name the format if that is wrong"
        )
    return tum._replace(doubt=doubt, note=note)


def _layout_without_time(table: Columns, format: str | None) -> Layout | None:
    """A position and a quaternion. Read as a cloud, these rows still give the right points."""
    if table.named and format is None:
        return None
    values = columns(table, range(7))
    quaternions = values[:, 3:]
    if not mostly_valid(is_unit(quaternions, 2e-3), quaternions):
        return None
    note = "nothing names the quaternion, so it is read as qx qy qz qw, with w last"
    layout = Layout("xyzq", list(range(7)), note=note)
    normals = _normals_among(quaternions)
    if format is not None or not normals:
        return layout
    # A camera that turns about one axis only has such quaternions too, and its w is rarely near 0.
    has_w = np.abs(np.nan_to_num(quaternions[:, 3])).mean() > 0.5
    if has_w and _is_path(values[:, :3]) and not any(map(_is_surface, normals)):
        return layout._replace(doubt="columns 4 to 7 may be quaternions, or a field and normals")
    return None


def _refuse_leading_rotations(table: Columns, width: int) -> None:
    """Programs that put the rotation first differ in its order, and in the pose's direction."""
    first = {7: 0, 8: 1, 12: 0, 13: 1, 16: 0, 17: 1}.get(width)
    if first is None or not all(is_numeric(table, column) for column in range(first, width)):
        return
    values = columns(table, range(first, width))
    if width - first == 7:
        values = values[:, :4]
        # Tiny coordinates beside a column of ones have unit length too.
        valid = is_unit(values, 1e-4) & (np.ptp(np.nan_to_num(values[:, 3])) > 1e-3)
        what, last, names = "quaternions", first + 4, "x y z qx qy qz qw"
    else:
        by_columns = values.reshape(len(values), 4, -1).swapaxes(1, 2).reshape(len(values), -1)
        valid = is_similarity(by_columns)
        what, last, names = "matrices, the translation last", width, "r11 to r33 and tx ty tz"
    if mostly_valid(valid, values):
        raise Unusable(
            f"columns {first + 1} to {last} are {what}, and not coordinates; "
            f"save the poses with a header that names {names}"
        )


def _normals_among(quaternions: Array) -> list[Array]:
    """A normal beside a small or empty field passes for a quaternion."""
    triples = (quaternions[:, :3], quaternions[:, 1:])
    return [triple for triple in triples if mostly_valid(is_unit(triple, 1e-3), triple)]


def _is_surface(normals: Array) -> bool:
    """A vehicle on level ground has such quaternions too, but they turn about one axis only."""
    return bool(np.ptp(normals[is_unit(normals)], axis=0).min() > 0.2)


@np.errstate(all="ignore")
def _is_path(positions: Array) -> bool:
    """Whether each row lies near the one before it. A cloud that is sorted by x jumps about."""
    positions = positions[finite_rows(positions)]
    if len(positions) < 8:
        return False
    step = lengths(np.diff(positions, axis=0)).mean()
    lags = (len(positions) // 2, len(positions) // 3)
    across = max(lengths(positions[lag:] - positions[:-lag]).mean() for lag in lags)
    return bool(step < _MAX_PATH_STEP * across)


def columns(table: Columns, which: Sequence[int]) -> Array:
    return np.column_stack([table.column(column) for column in which])


def is_numeric(table: Columns, column: int) -> bool:
    """False for a column of names. One damaged number must not pass for that."""
    try:
        table.column(column)
    except InputError:
        cells = table.texts(column)
        if 2 * sum(bool(NUMERAL.fullmatch(cell.strip())) for cell in cells) > len(cells):
            raise
        return False
    return True


def _is_padding(table: Columns, column: int) -> bool:
    """Whether a column is empty and has no name, as after a trailing separator."""
    if table.named and table.names[column]:
        return False
    cells = table.texts(column)
    return bool(cells) and not "".join(cells).strip()


@np.errstate(invalid="ignore")
def _is_rising(stamps: Array) -> bool:
    return bool(np.count_nonzero(np.diff(stamps) > 0) >= MIN_VALID_FRACTION * (len(stamps) - 1))


def ticks_per_second(name: str, stamps: Array, usual: float | None = None) -> float:
    """By the unit in the column's name, or else `usual`, or else by a Unix time's size."""
    for unit, ticks in _TIME_UNITS.items():
        if re.search(unit, name.lower()):
            return ticks
    if usual:
        return usual
    typical = float(np.median(np.nan_to_num(stamps)))
    if typical > 1e17:
        return 1e9
    for ticks in (1e6, 1e3):
        if _MIN_UNIX_TIME < typical / ticks < _MAX_UNIX_TIME:
            return ticks
    return 1.0
