"""E57 through pye57's binding of libE57Format: every scan, posed and joined, or the one that FILE:KEY names."""

from __future__ import annotations

import struct
from contextlib import ExitStack
from typing import Any

import numpy as np

from regcli.core.arrays import Array, blocks
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.io.files import Buffer, temporary_copy
from regcli.io.hints import Hints
from regcli.io.limits import check_unpacked

_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ", "cartesianInvalidState")
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation", "sphericalInvalidState")
_COLOURS = {"colorRed": "red", "colorGreen": "green", "colorBlue": "blue"}
_NORMALS = {"nor:normalX": "nx", "nor:normalY": "ny", "nor:normalZ": "nz"}
_BLOCK = 1 << 18


def read(data: Buffer, hints: Hints) -> Cloud:
    _check_header(data)
    try:
        from pye57 import libe57
    except ImportError:
        raise InputError("E57 needs an optional package; run `pip install 'regcli[e57]'`") from None
    with ExitStack() as stack:
        path = hints.path
        if not (path and path.isascii()):
            path = stack.enter_context(temporary_copy(data, "scan.e57"))
        try:
            image = libe57.ImageFile(path, "r")
            stack.callback(image.close)
            return _joined(libe57, image, hints, len(data))
        except InputError:
            raise
        except (
            libe57.E57Exception,
            RuntimeError,
            ValueError,
            TypeError,
            AttributeError,
            IndexError,
        ) as error:
            cause = str(error).strip().partition("\n")[0][:120]
            raise InputError(
                f"the E57 file is damaged ({cause}); copy or export it again"
            ) from None


def _check_header(data: Buffer) -> None:
    length, xml_at, xml_length, page = (
        struct.unpack_from("<4Q", data, 16) if len(data) >= 48 else (48, 0, 0, 0)
    )
    if length > len(data):
        raise InputError(
            f"the file is truncated: it has {len(data):,} of {length:,} bytes; copy it again"
        )
    if xml_at + xml_length > len(data) or page != 1024:
        raise InputError("the E57 header is damaged; copy or export the file again")


def _chosen(scans: list[Any], key: str | None) -> list[int]:
    if key is None:
        return list(range(len(scans)))
    names = [scan["name"].value() if scan.isDefined("name") else "" for scan in scans]
    found = [i for i in range(len(scans)) if str(i) == key] or [
        i for i, name in enumerate(names) if name == key
    ]
    if len(found) != 1:
        listed = ", ".join(f"{i} {name[:40]!r}" for i, name in enumerate(names[:20]))
        problem = "several scans are named" if found else "there is no scan"
        raise InputError(
            f"{problem} {key!r}; it holds {listed or 'none'}; choose one as FILE.e57:NUMBER"
        )
    return found


def _joined(libe57: Any, image: Any, hints: Hints, size: int) -> Cloud:
    root = image.root()
    scans = (
        [root["data3D"][i] for i in range(len(root["data3D"]))] if root.isDefined("data3D") else []
    )
    counts = {
        i: count for i in _chosen(scans, hints.key) if (count := scans[i]["points"].childCount())
    }
    if not (total := sum(counts.values())):
        raise InputError("there are no points: the E57 holds no scan with any; check the export")
    if total > 8 * size or min(counts.values()) < 0:
        raise InputError(
            f"the E57 file is damaged: {size:,} bytes cannot hold {total:,} points; export it again"
        )
    check_unpacked(24 * total)
    clouds = {i: _scan(libe57, image, scans[i], hints.whole) for i in counts}
    parts = list(clouds.values())
    notes = [note for cloud in parts for note in cloud.notes]
    fields = {}
    partial: list[str] = []
    for name in dict.fromkeys(name for cloud in parts for name in cloud.fields):
        present = [cloud.fields[name] for cloud in parts if name in cloud.fields]
        if len(present) < len(parts):
            partial.append(name)
        dtype = np.result_type(*present)
        pieces = [cloud.fields.get(name, np.zeros(len(cloud), dtype)) for cloud in parts]
        if name in _COLOURS.values() and dtype == np.uint16:
            pieces = [
                piece.astype("u2") * 257 if piece.dtype == np.uint8 else piece for piece in pieces
            ]
        fields[name] = np.concatenate(pieces)
    if partial:
        notes.append(f"only some scans have {', '.join(partial)}; the others are given 0")
    if len(parts) > 1 and hints.whole:
        fields.setdefault(
            "scan",
            np.repeat(np.array(list(counts), np.min_scalar_type(len(scans))), [*counts.values()]),
        )
    if len(parts) > 1 and sum(not scans[i].isDefined("pose") for i in counts) > 1:
        notes.append(
            f"{len(parts)} scans were joined and some have no pose; choose one as FILE.e57:NUMBER"
        )
    native = ["the scans' poses and descriptions"]
    if root.isDefined("images2D") and len(root["images2D"]):
        native.append("the images")
    if root.isDefined("coordinateMetadata") and root["coordinateMetadata"].value():
        native.append("the coordinate reference system")
    points = (
        np.concatenate([cloud.points for cloud in parts]) if len(parts) > 1 else parts[0].points
    )
    single = all(cloud.single for cloud in parts)
    return Cloud(
        points,
        fields,
        "e57",
        single=single,
        native_parts=tuple(native),
        notes=tuple(dict.fromkeys(notes)),
    )


def _scan(libe57: Any, image: Any, scan: Any, whole: bool) -> Cloud:
    prototype = libe57.StructureNode(scan["points"].prototype())
    names = [prototype.get(i).elementName() for i in range(prototype.childCount())]
    types = {name: dtype for name in names if (dtype := _type(libe57, prototype[name]))}
    system = next((s for s in (_CARTESIAN, _SPHERICAL) if types.keys() >= set(s[:3])), None)
    if system is None:
        raise InputError(f"a scan has no coordinates; its fields are {', '.join(names)[:200]}")
    notes = tuple(
        f"the field {name} is not a number, and was not read" for name in names if name not in types
    )
    columns = _columns(
        libe57, image, scan["points"], {n: t for n, t in types.items() if whole or n in system}
    )
    a, b, c = (columns.pop(name) for name in system[:3])
    with np.errstate(all="ignore"):
        if system is _SPHERICAL:
            a, b, c = (v.astype("f8") for v in (a, b, c))
            a, b, c = a * np.cos(c) * np.cos(b), a * np.cos(c) * np.sin(b), a * np.sin(c)
        points = np.stack([a, b, c], axis=1, dtype="f8")
        if system[3] in columns:
            points[columns.pop(system[3]) != 0] = np.nan
        fields = {
            _COLOURS.get(name) or _NORMALS.get(name, name): _colour(scan, name, v)
            if name in _COLOURS
            else v
            for name, v in columns.items()
        }
        single = all(types[name] == "f4" for name in system[:3])
        return Cloud(points, fields, single=single, notes=notes if whole else ()).moved(_pose(scan))


def _type(libe57: Any, node: Any) -> str | None:
    if isinstance(node, libe57.FloatNode):
        return "f4" if node.precision() == libe57.E57_SINGLE else "f8"
    if isinstance(node, libe57.IntegerNode):
        fits = (
            t for t in ("u1", "i1", "u2", "i2", "u4", "i4") if np.iinfo(t).min <= node.minimum()
        )
        return next((t for t in fits if node.maximum() <= np.iinfo(t).max), "i8")
    return "f8" if isinstance(node, libe57.ScaledIntegerNode) else None


def _columns(libe57: Any, image: Any, node: Any, types: dict[str, str]) -> dict[str, Array]:
    count = node.childCount()
    check_unpacked(count * sum(np.dtype(t).itemsize for t in types.values()))
    size = min(count, _BLOCK, max(16 * _BLOCK // len(types), 1))
    # The binding knows buffers by their format letter: "q" is its 64-bit integer.
    staging = {name: np.empty(size, "d" if t[0] == "f" else "q") for name, t in types.items()}
    buffers = libe57.VectorSourceDestBuffer()
    for name, array in staging.items():
        buffers.append(libe57.SourceDestBuffer(image, name, array, size, True, True))
    columns = {name: np.empty(count, t) for name, t in types.items()}
    reader = node.reader(buffers)
    try:
        for rows in blocks(count, size):
            if (got := reader.read()) < rows.stop - rows.start:
                raise InputError(
                    f"a scan is truncated: it holds {rows.start + got:,} of {count:,} points; export it again"
                )
            for name, array in staging.items():
                columns[name][rows] = array[: rows.stop - rows.start]
    finally:
        reader.close()
    return columns


def _number(node: Any, path: str, default: float) -> float:
    for name in path.split("/"):
        if not node.isDefined(name):
            return default
        node = node[name]
    return float(node.scaledValue() if hasattr(node, "scaledValue") else node.value())


def _pose(scan: Any) -> Sim3:
    """By name: writers differ in the order of w, x, y and z."""
    quaternion = [_number(scan, f"pose/rotation/{axis}", float(axis == "w")) for axis in "xyzw"]
    translation = [_number(scan, f"pose/translation/{axis}", 0.0) for axis in "xyz"]
    return Sim3.from_quaternion(1.0, quaternion if any(quaternion) else [0, 0, 0, 1], translation)


def _colour(scan: Any, name: str, values: Array) -> Array:
    """From the scan's own limits to 8 bits, or to 16 where it has more."""
    top = float(np.nanmax(values, initial=0))
    usual = (
        1
        if values.dtype.kind == "f" and top <= 1
        else 255
        if top <= 255 and values.itemsize != 2
        else 65535
    )
    low, high = (
        _number(scan, f"colorLimits/{name}Minimum", 0),
        _number(scan, f"colorLimits/{name}Maximum", usual),
    )
    low, high = (low, high) if high > low else (0, usual)
    dtype = np.dtype("u1" if values.dtype.kind != "f" and high - low <= 255 else "u2")
    return np.rint(
        np.nan_to_num((values - low) / (high - low)).clip(0, 1) * np.iinfo(dtype).max
    ).astype(dtype)
