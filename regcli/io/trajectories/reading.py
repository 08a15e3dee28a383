"""Reading a trajectory, and telling one from a text cloud."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from regcli.core.arrays import Array
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.core.quaternions import rotations_of
from regcli.core.trajectory import Trajectory
from regcli.io import limits, text
from regcli.io.clouds import parse_cloud, read_cloud
from regcli.io.detection import detect, unpacked
from regcli.io.files import Buffer, PathLike, about, label, read_bytes, split_key
from regcli.io.hints import Hints
from regcli.io.pose_formats import TRAJECTORY_FORMATS
from regcli.io.table import Table
from regcli.io.trajectories import colmap, layouts

FORMATS = TRAJECTORY_FORMATS
_HEAD = 1 << 16
_COMMENT = re.compile(rb"(?m)^(?:\xef\xbb\xbf)?[ \t]*#[^\r\n]*")
_ROWS = {
    "tum": "TUM (time x y z qx qy qz qw)",
    "euroc": "EuRoC (nanoseconds,x,y,z,qw,qx,qy,qz)",
    "kitti": "KITTI (12 numbers of a pose matrix)",
    "da3": "DA3 (16 numbers of a pose matrix)",
}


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
        found = _parse(data, format, decimal)
    return _labelled(found, path)


def read_either(path: PathLike, kind: str | None, hints: Hints) -> Cloud | Trajectory:
    """`kind` is "cloud" or a trajectory's format. Without it the content decides, and a doubt is refused."""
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
        data = unpacked(stored := read_bytes(path))
        if layout := _glance(data, hints.decimal):
            if layout.doubt:
                raise InputError(
                    f"this may be a trajectory or a cloud: {layout.doubt}; give --as {layout.format} or --as cloud"
                )
            return _labelled(_parse(data, None, hints.decimal), path)
    return parse_cloud(path, data, data is stored, replace(hints, whole=True))


def refuse_as_cloud(data: Buffer, decimal: str | None = None) -> None:
    """For readers of clouds, to which a pose matrix's first three numbers would be a point."""
    if (layout := _glance(data, decimal)) and not layout.doubt:
        raise InputError(
            f"this is a {layout.format.upper()} trajectory and not a cloud; use `regcli traj`, or choose --columns"
        )


def _labelled(found: Trajectory, path: PathLike) -> Trajectory:
    return replace(found, notes=tuple(f"{label(path)}: {note}" for note in found.notes))


def _is_text(data: Buffer) -> bool:
    try:
        return detect(data, "") == "delimited"
    except InputError:
        return False


def _glance(data: Buffer, decimal: str | None) -> layouts.Layout | None:
    """From the first lines only, so that a large cloud is not parsed twice."""
    if not _is_text(data):
        return None
    head = data[:_HEAD]
    if b"\0" not in head and colmap.recognise(text.decode(head)):
        return layouts.Layout("colmap", [])
    lines = head.splitlines()[: -1 if len(data) > _HEAD else None]
    for count in (
        len(lines),
        min(40, len(lines) - 1),
        len(lines) // 4,
    ):  # a damaged row must not hide the kind
        try:
            return _table(b"\n".join(lines[:count]), None, decimal)[1]
        except InputError:
            continue
    return None


def _table(
    data: Buffer, told: str | None, decimal: str | None
) -> tuple[Table, layouts.Layout | None]:
    """A comment such as `# format: time x y z qw qx qy qz` is no header, but it does tell where w is."""
    comments = b"\n".join(_COMMENT.findall(data[:_HEAD])).lower()
    order = [word[-1:] for word in re.findall(rb"\bq_?[xyzw]\b", comments)]
    try:
        table = Table(data, layouts.USUAL, decimal)
        layout = layouts.recognise(table, told)
    except InputError:
        if not comments:
            raise
        layout = None
    if layout is None and comments:
        table = Table(_COMMENT.sub(b"", data), layouts.USUAL, decimal)
        layout = layouts.recognise(table, told)
        if (
            layout
            and layout.time == 0
            and told is None
            and not order
            and re.search(rb"\bx\W+y\W+z\b", comments)
        ):
            layout = layout._replace(doubt="a comment names x, y and z, but no quaternion")
    if (
        layout
        and layout.time == 0
        and not table.named
        and told is None
        and sorted(order) == [b"w", b"x", b"y", b"z"]
    ):
        layout = layout._replace(
            pose=[1, 2, 3, *(4 + order.index(axis.encode()) for axis in "xyzw")], note=None
        )
    return table, layout


def _parse(data: Buffer, told: str | None, decimal: str | None) -> Trajectory:
    if told == "colmap" or (told is None and colmap.recognise(text.decode(data[:_HEAD]))):
        return colmap.read(text.decode(data))
    limits.check_lines(data)
    table, layout = _table(data, told, decimal)
    if layout is None:
        wanted = _ROWS[told] if told else ", ".join(_ROWS.values()) + " or COLMAP's images.txt"
        raise InputError(
            f"its {len(table.names)} columns are not poses with valid rotations; save it as {wanted}, "
            "or use `regcli align` for point clouds"
        )
    values = layouts.columns(table, layout.pose)
    positions, rotations = _poses(values)
    notes = table.notes[:3] + [layout.note] * bool(layout.note)
    if layout.doubt and told is None:
        notes.append(f"read as a trajectory, though it might be a cloud: {layout.doubt}")
    if len(bad := np.flatnonzero(~np.isfinite(positions.sum(axis=1) + rotations.sum(axis=(1, 2))))):
        notes.append(
            f"rows with no valid position or rotation: {len(bad):,}, the first on line {table.line(bad[0])}"
        )
    stamps = None
    if layout.time is not None:
        stamps = table.column(layout.time)
        if len(bad := np.flatnonzero(~np.isfinite(stamps))):
            raise InputError(f"line {table.line(bad[0])} has no time; correct or delete it")
        if len(stamps) > 2 and len(np.unique(stamps)) <= len(stamps) / 2:
            notes.append("most times are repeated, as when a spreadsheet has rounded them")
    whole = (
        _nanoseconds(data, table, stamps) if stamps is not None and layout.per_second == 1e9 else ()
    )
    used = (*layout.pose, layout.time)
    unread = tuple(name for index, name in enumerate(table.names) if name and index not in used)
    seconds = None if stamps is None else stamps / layout.per_second
    return Trajectory(
        positions, rotations, seconds, layout.format, whole, (), unread, tuple(filter(None, notes))
    )


def _poses(values: Array) -> tuple[Array, Array]:
    if values.shape[1] == 7:
        return values[:, :3], rotations_of(
            np.where(layouts.unit(values[:, 3:])[:, None], values[:, 3:], np.nan)
        )
    matrices, valid = values[:, :12].reshape(-1, 3, 4), layouts.similar(values)
    u, _, vt = np.linalg.svd(matrices[valid, :, :3])
    rotations = np.full((len(values), 3, 3), np.nan)
    rotations[valid] = u @ vt
    return matrices[:, :, 3], rotations


def _nanoseconds(data: Buffer, table: Table, stamps: Array) -> tuple[int, ...]:
    """EuRoC's stamps name its images, so all 19 digits matter."""
    lines = re.split(r"\r\n|\r|\n", text.decode(data))
    found = (re.match(r"\W*(\d{1,19})\b", lines[table.line(row) - 1]) for row in range(len(table)))
    exact = tuple(int(match[1]) for match in found if match)
    return exact if np.array_equal(np.array(exact, float), stamps) else ()
