"""Transform files: a matrix as text or NPY, JSON, COLMAP's eight numbers and PDAL's sixteen.

The JSON is a report, the keys that evo reads, or Nerfstudio's dataparser_transforms.json.
"""

from __future__ import annotations

import io
import json
from typing import Any

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.sim3 import RoundedSim3, Sim3
from regcli.io import npy, recordings, text
from regcli.io.detection import unpacked
from regcli.io.files import PathLike, about, read_bytes, suffix
from regcli.io.pose_formats import TRANSFORM_FORMATS
from regcli.io.poses import stacked

FORMATS = TRANSFORM_FORMATS
POSE_KEYS = ("scale", "x", "y", "z", "qx", "qy", "qz", "qw")
_MAX_BYTES = 64 << 20
_CLOUD_SIGNATURES = (b"ply", b"# .pcd", b"lasf", b"astm-e57")
_CLOUD_EXTENSIONS = ("ply", "pcd", "npz", "las", "laz", "e57", "xyz", "pts")


def read_transform(path: PathLike) -> Sim3:
    """The content decides the format."""
    with about(path):
        if address := recordings.address_of(path):
            from regcli.io.recordings.poses import read_fixed

            return read_fixed(address)
        data = unpacked(read_bytes(path))
        if len(data) > _MAX_BYTES or data[:8].lower().startswith(_CLOUD_SIGNATURES):
            raise InputError(
                "this is not a transform but, it seems, a cloud; check the order of the arguments"
            )
        if data[:6] == npy.MAGIC:
            return _from_array(npy.parse(data))
        content = text.decode(data).strip()
        if content.startswith("{"):
            return _from_json(content)
        return _from_rows(stacked.number_rows(data, None))


def _from_array(array: Array) -> Sim3:
    if array.dtype.kind not in "fiu":
        raise InputError(f"a transform holds real numbers, and this array holds {array.dtype}")
    return Sim3.as_written(array.squeeze())


def _from_rows(rows: list[list[float]]) -> Sim3:
    values = np.array([value for row in rows for value in row])
    if len(rows) == 1 and len(values) == 8:  # COLMAP: scale qw qx qy qz tx ty tz
        return Sim3.from_quaternion(values[0], values[[2, 3, 4, 1]], values[5:])
    widths = {len(row) for row in rows}
    if len(rows) == 3 and rows[2] == [0, 0, 0, 1]:
        raise InputError(
            "found the last three rows of a 4x4 matrix; put the first on a line with no other text"
        )
    if len(values) in (12, 16) and widths in ({1}, {4}, {len(values)}):
        return Sim3.as_written(values.reshape(-1, 4))
    raise InputError(
        f"found {len(values)} numbers on {len(rows)} line(s); expected a 4x4 or 3x4 matrix, "
        "or COLMAP's one line of scale qw qx qy qz tx ty tz"
    )


def _from_json(content: str) -> Sim3:
    try:
        report = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the JSON is damaged: {error}") from None
    matrix = report.get("matrix")
    if matrix is None and report.get("status") == "failed":
        raise InputError(
            "this is the report of a refused alignment, and has no transform: "
            f"{report.get('reason')}"
        )
    if matrix is None and report.keys() & {"frames", "poses", "nodes"}:
        raise InputError(
            "this holds poses, and not one transform; check the order of the arguments"
        )
    if isinstance(matrix, str):  # as in a PDAL pipeline
        return _from_rows(text.number_rows(matrix))
    try:
        if matrix is not None:
            array = np.array(matrix, float)
            return _from_rows(array.reshape(-1, array.shape[-1]).tolist())
        if "transform" in report:  # Nerfstudio applies the matrix, and then the scale
            scale = float(report.get("scale", 1.0))
            scaling = Sim3.from_quaternion(scale, (0, 0, 0, 1), np.zeros(3))
            return scaling @ Sim3.as_written(np.array(report["transform"], float))
        report.setdefault("scale", 1.0)
        scale, x, y, z, *quaternion = (float(report[key]) for key in POSE_KEYS)
    except InputError:  # it is a ValueError, and has the better message
        raise
    except (KeyError, TypeError, ValueError, IndexError, OverflowError):
        raise InputError(
            "the JSON needs a 4x4 'matrix' of numbers, or x, y, z, qx, qy, qz, qw and maybe scale"
        ) from None
    return Sim3.from_quaternion(scale, quaternion, [x, y, z])


def as_dict(transform: Sim3 | None) -> dict[str, Any]:
    """The matrix, and the keys that evo reads."""
    if transform is None:
        return dict.fromkeys(("matrix", *POSE_KEYS))
    pose = [transform.scale, *transform.translation.tolist(), *transform.quaternion_xyzw.tolist()]
    return {"matrix": transform.matrix.tolist(), **dict(zip(POSE_KEYS, pose, strict=True))}


def rounding_warnings(transform: Sim3, format: str) -> list[str]:
    """A scale and a quaternion cannot hold a matrix's rounding."""
    if format not in ("colmap", "json") or not isinstance(transform, RoundedSim3):
        return []
    share = np.linalg.norm(transform.linear / transform.scale - transform.rotation, 2)
    return [
        "the matrix is rounded, and its quaternion is the nearest exact rotation; the two differ "
        f"by up to {share:.1e} of a point's distance from the origin, so at map coordinates use "
        "the matrix"
    ]


def output_format(
    path: PathLike | None, format: str | None, advice: str = "for the moved cloud, use --aligned"
) -> str:
    """`advice` is for a user who named a cloud's file."""
    if format is not None and format not in FORMATS:
        raise InputError(f"--format cannot be {format!r}; choose from {', '.join(FORMATS)}")
    extension = suffix(path or "")[1:]
    if format is None and extension in _CLOUD_EXTENSIONS:
        raise InputError(f"{path}: -o writes the transform; {advice}")
    return format or (extension if extension in FORMATS else "matrix")


def encode(transform: Sim3, format: str) -> bytes:
    if format == "npy":
        buffer = io.BytesIO()
        npy.write_array(buffer, transform.matrix)
        return buffer.getvalue()
    if format == "json":
        return (json.dumps(as_dict(transform)) + "\n").encode()
    qx, qy, qz, qw = transform.quaternion_xyzw
    rows = {
        "matrix": transform.matrix,
        "pdal": transform.matrix.reshape(1, 16),
        "colmap": np.array([[transform.scale, qw, qx, qy, qz, *transform.translation]]),
    }[format]
    # Adding zero turns -0.0 into 0.0.
    lines = [" ".join(f"{value + 0.0:.17g}" for value in row) + "\n" for row in rows]
    return "".join(lines).encode()
