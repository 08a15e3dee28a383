"""Transform files: matrix text, NPY, JSON (a report, or evo's form), COLMAP's eight numbers and PDAL's sixteen."""

from __future__ import annotations

import io
import json
from typing import Any

import numpy as np

from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.io import npy, text
from regcli.io.detection import unpacked
from regcli.io.files import PathLike, about, read_bytes, suffix
from regcli.io.pose_formats import TRANSFORM_FORMATS

FORMATS = TRANSFORM_FORMATS
POSE_KEYS = ("scale", "x", "y", "z", "qx", "qy", "qz", "qw")
_LARGEST = 64 << 20
_CLOUD_STARTS = (b"ply", b"# .pcd", b"lasf", b"astm-e57")
_CLOUD_EXTENSIONS = ("ply", "pcd", "npz", "las", "laz", "e57", "xyz", "pts")


def read_transform(path: PathLike) -> Sim3:
    """The content decides the form."""
    with about(path):
        data = unpacked(read_bytes(path))
        if len(data) > _LARGEST or data[:8].lower().startswith(_CLOUD_STARTS):
            raise InputError(
                "this is not a transform but, it seems, a cloud; check the order of the arguments"
            )
        if data[:6] == npy.MAGIC:
            if (array := npy.parse(data)).dtype.kind not in "fiu":
                raise InputError(
                    f"a transform holds real numbers, and this array holds {array.dtype}"
                )
            return Sim3.from_matrix(array.squeeze())
        content = text.decode(data).strip()
        return (
            _from_json(content)
            if content.startswith("{")
            else _from_rows(text.number_rows(content))
        )


def _from_rows(rows: list[list[float]]) -> Sim3:
    values = np.array([value for row in rows for value in row])
    if len(rows) == 1 and len(values) == 8:
        return Sim3.from_quaternion(values[0], values[[2, 3, 4, 1]], values[5:])
    if len(values) in (12, 16) and {len(row) for row in rows} in ({1}, {4}, {len(values)}):
        return Sim3.from_matrix(values.reshape(-1, 4))
    raise InputError(
        f"found {len(values)} numbers on {len(rows)} line(s); expected a 4x4 or 3x4 matrix, "
        "or COLMAP's one line of scale qw qx qy qz tx ty tz"
    )


def _from_json(content: str) -> Sim3:
    try:
        report = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the JSON is damaged: {error}") from None
    if report.get("status") == "failed" and report.get("matrix") is None:
        raise InputError(
            f"this is the report of a refused alignment, and has no transform: {report.get('reason')}"
        )
    try:
        if isinstance(matrix := report.get("matrix"), str):
            return _from_rows(text.number_rows(matrix))
        if matrix is not None:
            return _from_rows(
                np.atleast_2d(np.array(matrix, float)).reshape(-1, np.shape(matrix)[-1]).tolist()
            )
        scale, *pose = (float(({"scale": 1.0} | report)[key]) for key in POSE_KEYS)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, IndexError, OverflowError):
        raise InputError(
            "the JSON needs a 4x4 'matrix' of numbers, or x, y, z, qx, qy, qz, qw and maybe scale"
        ) from None
    return Sim3.from_quaternion(scale, pose[3:], pose[:3])


def as_dict(transform: Sim3 | None) -> dict[str, Any]:
    """The matrix, and the keys that evo reads."""
    if transform is None:
        return dict.fromkeys(("matrix", *POSE_KEYS))
    pose = [transform.scale, *transform.translation.tolist(), *transform.quaternion_xyzw.tolist()]
    return {"matrix": transform.matrix.tolist(), **dict(zip(POSE_KEYS, pose, strict=True))}


def output_format(path: PathLike | None, format: str | None) -> str:
    if format is not None and format not in FORMATS:
        raise InputError(f"--format cannot be {format!r}; choose from {', '.join(FORMATS)}")
    extension = suffix(path or "")[1:]
    if format is None and extension in _CLOUD_EXTENSIONS:
        raise InputError(f"{path}: -o writes the transform; for the moved cloud, use --aligned")
    return format or (extension if extension in FORMATS else "matrix")


def encode(transform: Sim3, format: str) -> bytes:
    if format == "npy":
        npy.write_array(buffer := io.BytesIO(), transform.matrix)
        return buffer.getvalue()
    if format == "json":
        return (json.dumps(as_dict(transform)) + "\n").encode()
    colmap = [transform.scale, *transform.quaternion_xyzw[[3, 0, 1, 2]], *transform.translation]
    rows: Any = {
        "matrix": transform.matrix,
        "pdal": [transform.matrix.ravel()],
        "colmap": [colmap],
    }[format]
    return "".join(" ".join(f"{value + 0.0:.17g}" for value in row) + "\n" for row in rows).encode()
