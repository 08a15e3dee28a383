"""Trajectories as text: TUM, KITTI, EuRoC, COLMAP's images.txt and DA3's camera_poses.txt.

In order: reading, finding the poses among a table's columns, COLMAP, writing.
"""

from __future__ import annotations

import gzip
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.core.quaternions import quaternions_of, rotations_of
from regcli.core.trajectory import Image, Trajectory
from regcli.io import formats, limits, text
from regcli.io.clouds import parse_cloud, read_cloud, write_cloud
from regcli.io.detection import detect, unpacked
from regcli.io.files import Buffer, PathLike, about, label, read_bytes, split_key, suffix, writing
from regcli.io.hints import Hints
from regcli.io.pose_formats import TRAJECTORY_DESCRIPTIONS, TRAJECTORY_FORMATS
from regcli.io.table import Table, key, key_without_unit

FORMATS = TRAJECTORY_FORMATS

_HEAD_BYTES = 1 << 16
_COMMENT = re.compile(rb"(?m)^(?:\xef\xbb\xbf)?[ \t]*#[^\r\n]*")
_ROUNDING = 0.02  # how far from a rotation two decimals can leave one
_MIN_VALID_FRACTION = 0.8  # of the rows: a tracker that is lost writes zeros or NaN
_MIN_UNIX_TIME = 9e8  # seconds; in 1998
_MAX_UNIX_TIME = 3e9
_WXYZ_TO_XYZW = [1, 2, 3, 0]
_XYZW_TO_WXYZ = [3, 0, 1, 2]

# Column names, as `table.key` gives them. A stem is followed by x, y, z or w.
_TIME_NAMES = {
    *("t", "time", "times", "timestamp", "timestamps", "stamp", "ts", "sec", "secs", "seconds"),
    *("nanoseconds", "timestampns", "timens", "timesec", "fieldheaderstamp"),
}
_ROS_PREFIXES = ("pose", "posepose", "fieldpose", "fieldposepose", "")
_POSITION_STEMS = (
    *("t", "p", "", "pos", "prsr", "translation"),
    *(f"{prefix}position" for prefix in _ROS_PREFIXES),
)
_QUATERNION_STEMS = (
    *("q", "qrs", "quat", "quaternion", "rot", "rotation"),
    *(f"{prefix}orientation" for prefix in _ROS_PREFIXES),
)
_USUAL_NAMES = _TIME_NAMES | {
    stem + axis for stem in (*_POSITION_STEMS, *_QUATERNION_STEMS) for axis in "xyzw"
}
# A unit in the name of the time column, and its ticks per second.
_TIME_UNITS = {r"nano|(\b|_)ns\b": 1e9, r"(\b|_)us\b": 1e6, r"(\b|_)ms\b": 1e3, r"(\b|_)s\b": 1.0}
_EUROC_HEADER = (
    "#timestamp [ns],p_RS_R_x [m],p_RS_R_y [m],p_RS_R_z [m],q_RS_w [],q_RS_x [],q_RS_y [],q_RS_z []"
)


class _Layout(NamedTuple):
    """Where a table holds its poses."""

    format: str
    pose_columns: list[int]  # x y z qx qy qz qw, or the 12 or 16 of a matrix
    time_column: int | None = None
    ticks_per_second: float = 1.0
    doubt: str | None = None  # why this might be a cloud
    note: str | None = None  # what had to be assumed


def read_trajectory(
    path: PathLike, format: str | None = None, decimal: str | None = None
) -> Trajectory:
    if format not in (None, *FORMATS):
        raise InputError(
            f"a trajectory's format cannot be {format!r}; choose from {', '.join(FORMATS)}"
        )
    with about(path):
        data = unpacked(read_bytes(path))
        if not _is_text(data):
            raise InputError("this is not a text trajectory; for point clouds, use `regcli align`")
        return _with_path_in_notes(_parse(data, format, decimal), path)


def read_either(path: PathLike, kind: str | None, hints: Hints) -> Cloud | Trajectory:
    """`kind` is "cloud" or a trajectory's format.

    Without it the content decides, and a file that may be either is refused.
    """
    if kind not in (None, "cloud", *FORMATS):
        raise InputError(f"--as cannot be {kind!r}; choose from cloud, {', '.join(FORMATS)}")
    if kind in FORMATS:
        if hints.columns is not None:
            raise InputError(
                f"--columns is for clouds, and --as {kind} reads a trajectory; drop one of them"
            )
        return read_trajectory(path, kind, hints.decimal)
    if kind == "cloud" or hints.columns is not None or split_key(path)[1] is not None:
        return read_cloud(path, hints=hints)
    with about(path):
        stored = read_bytes(path)
        data = unpacked(stored)
        layout = _layout_of_head(data, hints.decimal)
        if layout and layout.doubt:
            raise InputError(
                f"this may be a trajectory or a cloud: {layout.doubt}; "
                f"give --as {layout.format} or --as cloud"
            )
        if layout:
            return _with_path_in_notes(_parse(data, None, hints.decimal), path)
    return parse_cloud(path, data, data is stored, replace(hints, whole=True))


def refuse_as_cloud(data: Buffer, decimal: str | None = None) -> None:
    """For readers of clouds, which would take a pose's first three numbers for a point."""
    layout = _layout_of_head(data, decimal)
    if layout and not layout.doubt:
        raise InputError(
            f"this is a {layout.format.upper()} trajectory and not a cloud; "
            "use `regcli traj`, or choose --columns"
        )


def _with_path_in_notes(trajectory: Trajectory, path: PathLike) -> Trajectory:
    return replace(trajectory, notes=tuple(f"{label(path)}: {note}" for note in trajectory.notes))


def _is_text(data: Buffer) -> bool:
    try:
        return detect(data, "") == "delimited"
    except InputError:
        return False


def _layout_of_head(data: Buffer, decimal: str | None) -> _Layout | None:
    """Reads the first lines only, so that a large cloud is not parsed twice."""
    if not _is_text(data):
        return None
    head = data[:_HEAD_BYTES]
    if b"\0" not in head and _is_colmap(head):
        return _Layout("colmap", [])
    lines = head.splitlines()
    if len(data) > _HEAD_BYTES:
        lines.pop()  # it may be cut short
    # Try fewer lines after a failure, so that a damaged row does not hide what the file is.
    for count in (len(lines), min(40, len(lines) - 1), len(lines) // 4):
        try:
            _, layout = _table_and_layout(b"\n".join(lines[:count]), None, decimal)
        except InputError:
            continue
        return layout
    return None


def _parse(data: Buffer, format: str | None, decimal: str | None) -> Trajectory:
    """Here and below, `format` is the one that the user named, if any."""
    if format == "colmap" or (format is None and _is_colmap(data[:_HEAD_BYTES])):
        return _parse_colmap(text.decode(data))
    limits.check_lines(data)
    table, layout = _table_and_layout(data, format, decimal)
    if layout is None:
        raise InputError(
            f"its {len(table.names)} columns are not poses with valid rotations; "
            f"save it as {_describe(format)}, or use `regcli align` for point clouds"
        )
    positions, rotations = _poses(_columns(table, layout.pose_columns))

    notes = table.notes[:3]
    if layout.note:
        notes.append(layout.note)
    if layout.doubt and format is None:
        notes.append(f"read as a trajectory, though it might be a cloud: {layout.doubt}")
    invalid = np.flatnonzero(~np.isfinite(positions.sum(axis=1) + rotations.sum(axis=(1, 2))))
    if len(invalid):
        notes.append(
            f"rows with no valid position or rotation: {len(invalid):,}, "
            f"the first on line {table.line(invalid[0])}"
        )

    seconds = None
    nanoseconds: tuple[int, ...] = ()
    if layout.time_column is not None:
        stamps = table.column(layout.time_column)
        missing = np.flatnonzero(~np.isfinite(stamps))
        if len(missing):
            raise InputError(f"line {table.line(missing[0])} has no time; correct or delete it")
        if len(stamps) > 2 and len(np.unique(stamps)) <= len(stamps) / 2:
            notes.append("most times are repeated, as when a spreadsheet has rounded them")
        seconds = stamps / layout.ticks_per_second
        if layout.ticks_per_second == 1e9:
            nanoseconds = _exact_nanoseconds(data, table, stamps)

    used = (*layout.pose_columns, layout.time_column)
    unread = [name for column, name in enumerate(table.names) if name and column not in used]
    return Trajectory(
        positions,
        rotations,
        seconds,
        layout.format,
        nanoseconds,
        unread=tuple(unread),
        notes=tuple(notes),
    )


def _describe(format: str | None) -> str:
    """One format, or all of them, for a message."""
    if format:
        return TRAJECTORY_DESCRIPTIONS[format]
    tables = [TRAJECTORY_DESCRIPTIONS[name] for name in FORMATS if name != "colmap"]
    return f"{', '.join(tables)} or {TRAJECTORY_DESCRIPTIONS['colmap']}"


def _poses(values: Array) -> tuple[Array, Array]:
    """Positions and rotations from rows of 7, 12 or 16 numbers. An invalid rotation is NaN."""
    if values.shape[1] == 7:
        quaternions = values[:, 3:]
        quaternions = np.where(_is_unit(quaternions)[:, None], quaternions, np.nan)
        return values[:, :3], rotations_of(quaternions)
    matrices = values[:, :12].reshape(-1, 3, 4)
    valid = _is_similarity(values)
    u, _, vt = np.linalg.svd(matrices[valid, :, :3])
    rotations = np.full((len(values), 3, 3), np.nan)
    rotations[valid] = u @ vt
    return matrices[:, :, 3], rotations


def _exact_nanoseconds(data: Buffer, table: Table, stamps: Array) -> tuple[int, ...]:
    """EuRoC's stamps name its images, so all 19 digits matter. Empty unless they start the rows."""
    lines = re.split(r"\r\n|\r|\n", text.decode(data))
    rows = (lines[table.line(row) - 1] for row in range(len(table)))
    matches = (re.match(r"\W*(\d{1,19})\b", row) for row in rows)
    exact = tuple(int(match[1]) for match in matches if match)
    return exact if np.array_equal(np.array(exact, float), stamps) else ()


# Finding the poses among a table's columns. The number of columns proves nothing, as a cloud may
# have as many: the rotations must be valid.


def _table_and_layout(
    data: Buffer, format: str | None, decimal: str | None
) -> tuple[Table, _Layout | None]:
    comments = b"\n".join(_COMMENT.findall(data[:_HEAD_BYTES])).lower()
    # A comment such as "# format: time x y z qw qx qy qz" is no header, but tells where w is.
    order = [axis.decode() for axis in re.findall(rb"\bq_?([xyzw])\b", comments)]

    try:
        table = Table(data, _USUAL_NAMES, decimal)
        layout = _find_layout(table, format)
    except InputError:
        if not comments:
            raise
        layout = None
    if layout is None and comments:  # a comment may have passed for the header
        table = Table(_COMMENT.sub(b"", data), _USUAL_NAMES, decimal)
        layout = _find_layout(table, format)
        names_only_a_point = not order and re.search(rb"\bx\W+y\W+z\b", comments)
        if layout and format is None and layout.time_column == 0 and names_only_a_point:
            layout = layout._replace(doubt="a comment names x, y and z, but no quaternion")

    comment_gives_order = format is None and not table.named and sorted(order) == list("wxyz")
    if layout and layout.time_column == 0 and comment_gives_order:
        quaternion = [4 + order.index(axis) for axis in "xyzw"]
        layout = layout._replace(pose_columns=[1, 2, 3, *quaternion], note=None)
    return table, layout


def _find_layout(table: Table, format: str | None) -> _Layout | None:
    width = len(table.names)
    while width and _is_padding(table, width - 1):
        width -= 1
    may_have_quaternions = format in (None, "tum", "euroc")
    if may_have_quaternions and table.named:
        layout = _layout_by_name(table, format)
        if layout:
            return layout
    if format in (None, "kitti", "da3") and width in (12, 16):
        values = _columns(table, range(width))
        if _mostly_valid(_is_similarity(values), values):
            return _Layout("kitti" if width == 12 else "da3", list(range(width)))
    if may_have_quaternions and width >= 8:
        return _layout_by_position(table, width, format)
    return None


def _layout_by_name(table: Table, format: str | None) -> _Layout | None:
    keys = [key_without_unit(name.lstrip("%#")) for name in table.names]

    def find_columns(stems: Sequence[str], axes: str) -> list[int]:
        for stem in stems:
            if all(keys.count(stem + axis) == 1 for axis in axes):
                return [keys.index(stem + axis) for axis in axes]
        return []

    position = find_columns(_POSITION_STEMS, "xyz")
    quaternion = find_columns(_QUATERNION_STEMS, "xyzw")
    if not position or not quaternion:
        return None
    pose = position + quaternion
    time = next((column for column, name in enumerate(keys) if name in _TIME_NAMES), None)
    if time is None and len(keys) == 8 and 0 not in pose:
        time = 0
    if time is None:
        return _Layout("kitti", pose, doubt="its rows have quaternions, but no time")

    stamps = table.column(time)
    is_euroc = format == "euroc" or "prsrx" in keys
    time_name = table.names[time].lower()
    named_units = [ticks for unit, ticks in _TIME_UNITS.items() if re.search(unit, time_name)]
    if named_units:
        ticks_per_second = named_units[0]
    else:
        ticks_per_second = 1e9 if is_euroc else _guess_ticks_per_second(stamps)
    w_is_first = quaternion[3] < quaternion[0]
    if ticks_per_second == 1e9 and w_is_first:
        is_euroc = True
    doubt = None
    if len(keys) != 8 and not _is_rising(stamps):
        doubt = "its rows have quaternions, but their times do not rise"
    return _Layout("euroc" if is_euroc else "tum", pose, time, ticks_per_second, doubt)


def _layout_by_position(table: Table, width: int, format: str | None) -> _Layout | None:
    """A time, a position and a quaternion in the first eight columns."""
    values = _columns(table, range(8))
    stamps = values[:, 0]
    quaternions = values[:, 4:]
    if not _mostly_valid(_is_unit(quaternions), quaternions):
        return None
    ticks_per_second = _guess_ticks_per_second(stamps)
    euroc = _Layout("euroc", [1, 2, 3, 5, 6, 7, 4], 0, 1e9)
    tum = _Layout("tum", [1, 2, 3, 4, 5, 6, 7], 0, ticks_per_second)
    if format is not None:
        return euroc if format == "euroc" else tum

    if table.named:
        keys = [key(name.lstrip("%#")) for name in table.names]
        if keys[0] not in _TIME_NAMES or {"nx", "normalx", "intensity", "red"} & set(keys):
            return None
    # A normal beside a small or empty field passes for a quaternion.
    triples = (quaternions[:, :3], quaternions[:, 1:])
    normals = [triple for triple in triples if _mostly_valid(_is_unit(triple, 1e-3), triple)]
    # A vehicle on level ground has such quaternions too, but they turn about one axis only.
    is_surface = any(np.ptp(triple[_is_unit(triple)], axis=0).min() > 0.2 for triple in normals)
    is_cloud_like = bool(normals) or width > 8
    has_unix_times = np.median(np.nan_to_num(stamps)) > _MIN_UNIX_TIME
    doubt = None
    if not has_unix_times and not _is_rising(stamps):
        if is_cloud_like or _is_unit(quaternions, 1e-3).mean() < _MIN_VALID_FRACTION:
            return None
        doubt = "columns 5 to 8 are quaternions, but the first does not rise as a time does"
    elif is_surface or (is_cloud_like and not has_unix_times):
        doubt = "columns 5 to 8 may be quaternions, or normals and another field"

    is_euroc_like = table.separator in ",;" or width > 8
    if is_euroc_like and ticks_per_second == 1e9:
        return euroc._replace(doubt=doubt)
    note = None
    if is_euroc_like or table.named or ticks_per_second != 1:
        note = (
            "no header names the quaternion, so it is read as TUM's, with w last; "
            "name the format if that is wrong"
        )
    return tum._replace(doubt=doubt, note=note)


def _columns(table: Table, columns: Sequence[int]) -> Array:
    return np.column_stack([table.column(column) for column in columns])


def _is_padding(table: Table, column: int) -> bool:
    """Whether a column is empty and has no name, as after a trailing separator."""
    if table.named and table.names[column]:
        return False
    cells = table.texts(column)
    return bool(cells) and not "".join(cells).strip()


@np.errstate(all="ignore")
def _is_similarity(rows: Array) -> Array:
    """Which rows of 12 or 16 numbers are a rotation, perhaps scaled, and a translation."""
    linear = rows[:, :12].reshape(-1, 3, 4)[:, :, :3]
    gram = linear @ linear.swapaxes(1, 2)
    gram = 3 * gram / np.trace(gram, axis1=1, axis2=2)[:, None, None]
    valid = np.abs(gram - np.eye(3)).max(axis=(1, 2)) < 2 * _ROUNDING
    valid &= np.linalg.det(linear) > 0
    if rows.shape[1] == 16:
        valid &= np.abs(rows[:, 12:] - (0, 0, 0, 1)).max(axis=1) < 1e-6
    return valid


@np.errstate(all="ignore")
def _is_unit(vectors: Array, tolerance: float = _ROUNDING) -> Array:
    return np.abs(np.linalg.norm(vectors, axis=1) - 1) < tolerance


def _mostly_valid(valid: Array, values: Array) -> bool:
    """Rows that are all zero or hold NaN do not count."""
    filled = np.isfinite(values).all(axis=1) & values.any(axis=1)
    return bool(valid.any() and valid.sum() >= _MIN_VALID_FRACTION * filled.sum())


def _is_rising(stamps: Array) -> bool:
    return bool(np.count_nonzero(np.diff(stamps) > 0) >= _MIN_VALID_FRACTION * (len(stamps) - 1))


def _guess_ticks_per_second(stamps: Array) -> float:
    """A Unix time shows its unit by its size."""
    typical = float(np.median(np.nan_to_num(stamps)))
    if typical > 1e17:
        return 1e9
    for ticks in (1e6, 1e3):
        if _MIN_UNIX_TIME < typical / ticks < _MAX_UNIX_TIME:
            return ticks
    return 1.0


# COLMAP's images.txt: for each image a line with `T_camera_world`, then a line of 2D points.


class _ColmapImage(NamedTuple):
    image: Image
    pose: list[float]  # qw qx qy qz tx ty tz


def _is_colmap(head: bytes) -> bool:
    content = text.decode(head)
    if re.search(r"(?m)^\s*#\s*IMAGE_ID,\s*QW,", content):
        return True
    lines = (line for line in content.splitlines() if line.strip()[:1] not in ("", "#"))
    first = _parse_colmap_image(next(lines, ""))
    return bool(first and re.fullmatch(r".*\.[A-Za-z]\w{1,3}", first.image.name))  # a file's name


def _parse_colmap_image(line: str) -> _ColmapImage | None:
    words = line.split(None, 9)
    if len(words) < 10:
        return None
    image_id, *pose_words, camera_id, name = words
    pose = [value for value in map(text.number, pose_words) if value is not None]
    if not image_id.isdecimal() or not camera_id.isdecimal() or len(pose) < 7:
        return None
    if not abs(np.hypot.reduce(pose[:4]) - 1) < 0.01:
        return None
    return _ColmapImage(Image(image_id, camera_id, name.strip(), ""), pose)


def _parse_colmap(content: str) -> Trajectory:
    """Sorted by the images' names, since COLMAP's own order is arbitrary."""
    entries: list[_ColmapImage] = []
    expects_points = False
    for line_number, line in enumerate(map(str.strip, content.splitlines()), 1):
        if line[:1] in ("", "#", "\x1a"):
            continue
        words = line.split()
        if expects_points and len(words) % 3 == 0 and words[-1].lstrip("-").isdecimal():
            image, pose = entries[-1]
            entries[-1] = _ColmapImage(image._replace(points=line), pose)
            expects_points = False
            continue
        entry = _parse_colmap_image(line)
        if entry is None:
            raise InputError(
                f"line {line_number} is neither an image (IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID "
                "NAME, with a unit quaternion) nor its 2D points; "
                "export the model again with `colmap model_converter`"
            )
        entries.append(entry)
        expects_points = True
    if not entries:
        raise InputError("this COLMAP model has no registered images; check the reconstruction")

    entries.sort(key=lambda entry: _natural_sort_key(entry.image.name))
    images = tuple(entry.image for entry in entries)
    poses = np.array([entry.pose for entry in entries])
    rotations = rotations_of(poses[:, _WXYZ_TO_XYZW]).swapaxes(1, 2)
    positions = -np.einsum("nij,nj->ni", rotations, poses[:, 4:])
    return Trajectory(positions, rotations, _stamps_from_names(images), "colmap", images=images)


def _natural_sort_key(name: str) -> str:
    """Puts frame9 before frame10. Digits after a decimal point are left as they are."""
    return re.sub(r"(?<![\d.])\d+", lambda digits: digits[0].zfill(24), name)


def _stamps_from_names(images: Sequence[Image]) -> Array | None:
    """Seconds, if every image is named by its time: in seconds as in TUM, or in nanoseconds."""
    stamps = []
    for image in images:
        match = re.fullmatch(r"(?:.*[/\\])?(\d+\.\d+|\d{18,19})\.[A-Za-z]\w*", image.name)
        if not match:
            return None
        stamps.append(float(match[1]) if "." in match[1] else float(match[1]) / 1e9)
    return np.array(stamps)


# Writing, as evo and COLMAP read it, with every number in its shortest exact form.


def output_format(path: PathLike, trajectory: Trajectory, format: str | None = None) -> str:
    """`.txt` keeps the trajectory's own format, and `.csv` is EuRoC.

    A cloud's format takes the positions.
    """
    chosen = format or suffix(os.fspath(path).lower().removesuffix(".gz"))[1:]
    chosen = {"": trajectory.format, "txt": trajectory.format, "csv": "euroc"}.get(chosen, chosen)
    with about("--format" if format else path):
        if chosen not in (*FORMATS, *formats.WRITABLE):
            raise InputError(
                f"cannot write a trajectory as {chosen}; "
                f"use {', '.join(FORMATS)}, or npy, ply or xyz for the positions"
            )
        if chosen in ("tum", "euroc") and trajectory.stamps is None:
            raise InputError(
                f"{chosen.upper()} needs times, and this trajectory has none; "
                "write it as kitti or da3"
            )
        if chosen == "colmap" and not trajectory.images:
            raise InputError(
                "COLMAP needs image names and cameras, and this trajectory has none; "
                "write it as tum"
            )
    return chosen


def write_trajectory(
    path: PathLike, trajectory: Trajectory, format: str | None = None, encoding: str | None = None
) -> list[str]:
    """Returns a warning for what the format cannot hold."""
    chosen = output_format(path, trajectory, format)
    lost = []
    if chosen in FORMATS:
        if encoding is not None:
            raise InputError(
                f"--encoding is for PLY and PCD, and not for {chosen.upper()}; drop it"
            )
        content = "".join(line + "\n" for line in _WRITERS[chosen](trajectory)).encode()
        with writing(path) as file:
            file.write(gzip.compress(content, 4, mtime=0) if suffix(path) == ".gz" else content)
    else:
        write_cloud(path, Cloud(np.ascontiguousarray(trajectory.positions)), chosen, encoding)
        lost.append("rotations")

    if trajectory.stamps is not None and chosen not in ("tum", "euroc", "colmap"):
        lost.append("times")
    if trajectory.images and chosen != "colmap":
        lost.append("image names")
    if trajectory.unread:
        lost.append(f"the further columns ({len(trajectory.unread)})")
    return [f"{path}: left out of this {chosen.upper()}: {', '.join(lost)}"] if lost else []


def _number_lines(rows: Array, separator: str = " ") -> list[str]:
    return [separator.join(map(repr, row)) for row in rows.tolist()]


def _tum_lines(trajectory: Trajectory) -> Iterator[str]:
    assert trajectory.stamps is not None
    quaternions = quaternions_of(trajectory.rotations)
    rows = np.column_stack([trajectory.stamps, trajectory.positions, quaternions])
    yield "# timestamp tx ty tz qx qy qz qw"
    yield from _number_lines(rows)


def _kitti_lines(trajectory: Trajectory) -> Iterator[str]:
    matrices = np.concatenate([trajectory.rotations, trajectory.positions[:, :, None]], axis=2)
    yield from _number_lines(matrices.reshape(-1, 12))


def _da3_lines(trajectory: Trajectory) -> Iterator[str]:
    for line in _kitti_lines(trajectory):
        yield f"{line} 0 0 0 1"


def _euroc_lines(trajectory: Trajectory) -> Iterator[str]:
    assert trajectory.stamps is not None
    stamps = trajectory.nanoseconds or [
        int(f"{stamp:.9f}".replace(".", "")) for stamp in trajectory.stamps
    ]
    quaternions = quaternions_of(trajectory.rotations)[:, _XYZW_TO_WXYZ]
    poses = _number_lines(np.column_stack([trajectory.positions, quaternions]), ",")
    yield _EUROC_HEADER
    for stamp, pose in zip(stamps, poses, strict=True):
        yield f"{stamp},{pose}"


def _colmap_lines(trajectory: Trajectory) -> Iterator[str]:
    rotations = trajectory.rotations.swapaxes(1, 2)
    translations = -np.einsum("nij,nj->ni", rotations, trajectory.positions)
    quaternions = quaternions_of(rotations)[:, _XYZW_TO_WXYZ]
    poses = _number_lines(np.column_stack([quaternions, translations]))
    yield "# Image list with two lines of data per image:"
    yield "#   IMAGE_ID, QW, QX, QY, QZ, TX, TY, TZ, CAMERA_ID, NAME"
    yield "#   POINTS2D[] as (X, Y, POINT3D_ID)"
    for image, pose in zip(trajectory.images, poses, strict=True):
        yield f"{image.id} {pose} {image.camera} {image.name}"
        yield image.points


_WRITERS = {
    "tum": _tum_lines,
    "kitti": _kitti_lines,
    "euroc": _euroc_lines,
    "colmap": _colmap_lines,
    "da3": _da3_lines,
}
