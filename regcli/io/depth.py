"""A 16-bit depth PNG, back-projected through a pinhole camera: x right, y down, z forward."""

from __future__ import annotations

import io
import json
import os
import re
import struct
import warnings
import zlib
from typing import Any

import numpy as np

from regcli.core.arrays import Array
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.io import npy, text
from regcli.io.detection import unpacked
from regcli.io.files import Buffer, about, read_bytes
from regcli.io.hints import Hints
from regcli.io.limits import DEFLATE_RATIO, LONGEST_HEADER, check_unpacked

DEFAULT_SCALE = 1000.0  # millimetres to metres
_CAMERA_FORMS = "fx,fy,cx,cy in pixels, or a file with those, a 3x3 matrix or Open3D's camera JSON"
_COLOUR_TYPES = {2: "colour", 3: "palette", 4: "grey and alpha", 6: "colour"}


def read(data: Buffer, hints: Hints) -> Cloud:
    width, height = _image_size(data)
    camera = given_camera(hints, width, height)
    stored = _pixels(data)
    valid = (stored != 0) & (stored != 65535)
    if not valid.any():
        raise InputError("there are no points: every pixel is 0 or 65535, which mean no return")
    with np.errstate(all="ignore"):
        depth = np.where(valid, stored / (hints.depth_scale or DEFAULT_SCALE), np.nan)
    points = back_project(depth, camera).reshape(-1, 3)
    notes = tuple(notes_on_camera(camera, width, height, "--intrinsics"))
    return Cloud(points, {}, "png", (height, width), single=True, notes=notes)


def given_camera(hints: Hints, width: int, height: int) -> list[float]:
    """fx, fy, cx and cy from --intrinsics."""
    if hints.intrinsics is None:
        raise InputError(f"a depth image needs its camera; give --intrinsics {_CAMERA_FORMS}")
    with about("--intrinsics"):
        camera, size = parse_camera(hints.intrinsics)
    if size not in (None, (width, height)):
        raise InputError(
            f"the image is {width}x{height}, and --intrinsics is for {size}; give this image's "
            "camera"
        )
    return camera


def back_project(depth: Array, camera: list[float]) -> Array:
    """(H, W, 3) points. A pixel's centre is at its whole column and row."""
    fx, fy, cx, cy = camera
    height, width = depth.shape
    points = np.empty((height, width, 3))
    with np.errstate(all="ignore"):
        points[..., 0] = depth * ((np.arange(width) - cx) / fx)
        points[..., 1] = depth * ((np.arange(height) - cy) / fy)[:, None]
        points[..., 2] = depth
    return points


def notes_on_camera(camera: list[float], width: int, height: int, name: str) -> list[str]:
    """`name` says where the camera came from."""
    _, _, cx, cy = camera
    if 0.25 < cx / width < 0.75 and 0.25 < cy / height < 0.75:
        return []
    return [
        f"the principal point ({cx:g}, {cy:g}) is far from the centre of this "
        f"{width}x{height} image; check that {name} is fx,fy,cx,cy, in pixels at this size"
    ]


def _image_size(data: Buffer) -> tuple[int, int]:
    """The width and height from the header, checked before any pixel is decoded."""
    if len(data) < 33:
        raise InputError("the PNG is truncated; copy the file again")
    if data[12:16] != b"IHDR" or zlib.crc32(data[12:29]) != int.from_bytes(data[29:33]):
        raise InputError("the PNG's header is damaged; copy the file again")
    width, height, bits, colour_type = struct.unpack_from(">IIBB", data, 16)
    if (bits, colour_type) != (16, 0):
        kind = _COLOUR_TYPES.get(colour_type, "grey")
        raise InputError(
            f"this is a picture ({bits}-bit {kind}) and not depth; "
            "give the camera's 16-bit, one-channel PNG, with --intrinsics and --depth-scale"
        )
    if 2 * width * height > DEFLATE_RATIO * len(data):
        raise InputError(
            f"the PNG is truncated: {len(data):,} bytes cannot hold {width}x{height} pixels; "
            "copy it again"
        )
    check_unpacked(24 * width * height)
    return width, height


def _pixels(data: Buffer) -> Array:
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"):
            with Image.open(io.BytesIO(data), formats=["PNG"]) as image:
                image.verify()  # decoding alone skips the checksums
            with Image.open(io.BytesIO(data), formats=["PNG"]) as image:
                return np.asarray(image)
    except Image.DecompressionBombError:
        raise InputError(
            "the image has more pixels than Pillow decodes; split it, or save it as NPY points"
        ) from None
    except (OSError, SyntaxError, ValueError, IndexError, EOFError, struct.error):
        raise InputError("the PNG is damaged or truncated; copy the file again") from None


def parse_camera(given: Any) -> tuple[list[float], tuple[int, int] | None]:
    """fx, fy, cx, cy, and the image size if that is given too."""
    size = None
    try:
        if isinstance(given, os.PathLike) or (isinstance(given, str) and os.path.exists(given)):
            given = _read_camera_file(given)
        if isinstance(given, str):
            without_comments = re.sub(r"#.*", "", given)
            given = re.findall(r"[^\s,;\[\]()]+", without_comments)
        if isinstance(given, dict):
            given, size = _camera_from_json(given)
        values = np.asarray(given, np.float64).ravel()
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise InputError(
            f"this is neither numbers nor a camera file that exists; give {_CAMERA_FORMS}"
        ) from None
    if values.size in (9, 16):
        values = _camera_from_matrix(values)
    if values.size != 4:
        raise InputError(f"there are {values.size} numbers; give {_CAMERA_FORMS}")
    fx, fy = values[:2]
    if not np.isfinite(values).all() or fx <= 0 or fy == 0:  # ICL-NUIM's fy is negative
        raise InputError(
            f"fx must be positive, fy not zero, and all finite; they are {values.tolist()}"
        )
    return values.tolist(), size


def _read_camera_file(path: Any) -> Any:
    """An array, a JSON object or text."""
    data = unpacked(read_bytes(path))
    if len(data) > LONGEST_HEADER:
        raise InputError(f"the file is too long for a camera; give {_CAMERA_FORMS}")
    if data[: len(npy.MAGIC)] == npy.MAGIC:
        return npy.parse(data)
    content = text.decode(data)
    return json.loads(content) if content.lstrip().startswith("{") else content


def _camera_from_json(camera: dict[str, Any]) -> tuple[Any, tuple[int, int] | None]:
    """The matrix or the four numbers, and the image size if it is there."""
    camera = camera.get("intrinsic", camera)
    size = None
    if "width" in camera and "height" in camera:
        size = (int(camera["width"]), int(camera["height"]))
    matrix_keys = [key for key in ("intrinsic_matrix", "K", "cam_K") if key in camera]
    if matrix_keys and camera[matrix_keys[0]]:
        return camera[matrix_keys[0]], size
    centre = ("ppx", "ppy") if "ppx" in camera else ("cx", "cy")
    return [camera[key] for key in ("fx", "fy", *centre)], size


def _camera_from_matrix(values: Array) -> Array:
    """fx, fy, cx, cy from the 9 or 16 values of a square matrix."""
    side = 3 if values.size == 9 else 4
    matrix = values.reshape(side, side)[:3, :3]
    if matrix[2, :2].any():  # Open3D writes by columns
        matrix = matrix.T
    (fx, skew, cx), (below_fx, fy, cy), last_row = matrix.tolist()
    if skew != 0 or below_fx != 0 or last_row != [0, 0, 1]:
        raise InputError("the matrix is not a pinhole camera's; expected [fx 0 cx; 0 fy cy; 0 0 1]")
    return np.array([fx, fy, cx, cy])
