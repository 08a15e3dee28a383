"""Trajectories as other programs read them, with every number in its shortest exact form."""

from __future__ import annotations

import io
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.quaternions import quaternions_of
from regcli.core.trajectory import Trajectory
from regcli.io.colmap import images
from regcli.io.poses import documents, g2o
from regcli.io.poses.found import matrices_of, native_of
from regcli.io.poses.stacked import LogHeaders

_EUROC_HEADER = (
    "#timestamp [ns],p_RS_R_x [m],p_RS_R_y [m],p_RS_R_z [m],q_RS_w [],q_RS_x [],q_RS_y [],q_RS_z []"
)
_TIMED = ("tum", "euroc", "stamped", "gps")
_WITHOUT_ROTATIONS = ("tum", "euroc", "xyzq", "array")  # a zero quaternion stands for none


def check(trajectory: Trajectory, format: str) -> None:
    """Refuse a format that needs what the trajectory lacks."""
    if format in _TIMED and trajectory.stamps is None:
        raise InputError(
            f"{format.upper()} needs times, and this trajectory has none; write it as kitti or da3"
        )
    if format == "colmap" and not (trajectory.images and trajectory.images[0].camera):
        raise InputError(
            "COLMAP needs image names and cameras, and this trajectory has none; write it as tum"
        )
    if format == "nerf" and not isinstance(native_of(trajectory), documents.Scene):
        raise InputError(
            "a transforms.json needs its cameras' other keys, so only one that was read as such "
            "can be written; write it as matrices"
        )
    if format not in _WITHOUT_ROTATIONS and np.isnan(trajectory.rotations).all():
        raise InputError(
            f"{format.upper()} needs rotations, and this trajectory has none; "
            "write it as tum or xyzq, or as xyz for the positions"
        )


def encode(trajectory: Trajectory, format: str) -> bytes:
    if format == "array":
        file = io.BytesIO()
        np.save(file, _as_array(trajectory))
        return file.getvalue()
    return "".join(line + "\n" for line in _WRITERS[format](trajectory)).encode()


def left_out(trajectory: Trajectory, format: str) -> list[str]:
    """What a file of this format, perhaps a cloud's, cannot hold."""
    lost = [] if format in (*_WRITERS, "array") else ["rotations"]
    has_times = format in _TIMED or (format == "array" and _array_has_times(trajectory))
    has_names = format in ("colmap", "nerf")  # which may be times
    if trajectory.stamps is not None and not has_times and not has_names:
        lost.append("times")
    if trajectory.images and not has_names:
        lost.append("image names")
    lost += g2o.left_out(trajectory, format)
    if trajectory.unread == (images.POINTS_2D,):
        lost.append(images.POINTS_2D)
    elif trajectory.unread:
        lost.append(f"the further columns ({len(trajectory.unread)})")
    return lost


def _array_has_times(trajectory: Trajectory) -> bool:
    return trajectory.stamps is not None and len(_array_shape(trajectory)) == 2


def _array_shape(trajectory: Trajectory) -> tuple[int, ...]:
    """That of the array that was read; otherwise TUM's rows if there are times, or matrices."""
    native = native_of(trajectory)
    if type(native) is tuple:
        return native
    if trajectory.stamps is not None:
        return len(trajectory), 8
    return (len(trajectory), 7) if np.isnan(trajectory.rotations).all() else (len(trajectory), 4, 4)


def _as_array(trajectory: Trajectory) -> Array:
    shape = _array_shape(trajectory)
    is_timed = _array_has_times(trajectory)
    width = math.prod(shape) // len(trajectory) - is_timed
    rows = _quaternion_rows(trajectory) if width == 7 else _matrix_rows(trajectory, width)
    return (_timed(trajectory, rows) if is_timed else rows).reshape(shape)


def _quaternion_rows(trajectory: Trajectory) -> Array:
    quaternions = np.nan_to_num(quaternions_of(trajectory.rotations))
    return np.column_stack([trajectory.positions, quaternions])


def _matrix_rows(trajectory: Trajectory, width: int) -> Array:
    return matrices_of(trajectory).reshape(-1, 16)[:, :width]


def _timed(trajectory: Trajectory, rows: Array) -> Array:
    assert trajectory.stamps is not None
    return np.column_stack([trajectory.stamps, rows])


def _number_lines(rows: Array, separator: str = " ") -> list[str]:
    return [separator.join(map(repr, row)) for row in rows.tolist()]


def _tum_lines(trajectory: Trajectory) -> Iterator[str]:
    yield "# timestamp tx ty tz qx qy qz qw"
    yield from _number_lines(_timed(trajectory, _quaternion_rows(trajectory)))


def _xyzq_lines(trajectory: Trajectory) -> Iterator[str]:
    yield "# tx ty tz qx qy qz qw"
    yield from _number_lines(_quaternion_rows(trajectory))


def _gps_lines(trajectory: Trajectory) -> Iterator[str]:
    yield "time,lat,lon,alt"
    yield from _number_lines(_timed(trajectory, trajectory.positions[:, [1, 0, 2]]), ",")


def _kitti_lines(trajectory: Trajectory) -> list[str]:
    return _number_lines(_matrix_rows(trajectory, 12))


def _da3_lines(trajectory: Trajectory) -> Iterator[str]:
    for line in _kitti_lines(trajectory):
        yield f"{line} 0 0 0 1"


def _stamped_lines(trajectory: Trajectory) -> Iterator[str]:
    assert trajectory.stamps is not None
    as_read = trajectory.nanoseconds if trajectory.format != "recording" else ()
    stamps = as_read or trajectory.stamps.tolist()
    lines = _da3_lines(trajectory) if native_of(trajectory) == 16 else _kitti_lines(trajectory)
    for stamp, line in zip(stamps, lines, strict=True):
        yield f"{repr(stamp).removesuffix('.0')} {line}"  # it may be a frame's number


def _euroc_lines(trajectory: Trajectory) -> Iterator[str]:
    assert trajectory.stamps is not None
    stamps = trajectory.nanoseconds or [
        int(f"{stamp:.9f}".replace(".", "")) for stamp in trajectory.stamps
    ]
    poses = _number_lines(_quaternion_rows(trajectory)[:, [0, 1, 2, 6, 3, 4, 5]], ",")
    yield _EUROC_HEADER
    for stamp, pose in zip(stamps, poses, strict=True):
        yield f"{stamp},{pose}"


def _matrices_lines(trajectory: Trajectory) -> list[str]:
    return _number_lines(matrices_of(trajectory).reshape(-1, 4))


def _log_lines(trajectory: Trajectory) -> Iterator[str]:
    """With tabs, on which common readers split."""
    native = native_of(trajectory)
    for index, matrix in enumerate(matrices_of(trajectory)):
        header = native.rows[index] if isinstance(native, LogHeaders) else (index, index, index + 1)
        yield "\t".join(repr(value).removesuffix(".0") for value in header)
        yield from _number_lines(matrix, "\t")


_WRITERS: dict[str, Callable[[Trajectory], Iterable[str]]] = {
    "tum": _tum_lines,
    "kitti": _kitti_lines,
    "euroc": _euroc_lines,
    "colmap": images.lines,
    "da3": _da3_lines,
    "stamped": _stamped_lines,
    "xyzq": _xyzq_lines,
    "matrices": _matrices_lines,
    "log": _log_lines,
    "g2o": g2o.lines,
    "nerf": documents.scene_lines,
    "gps": _gps_lines,
}
