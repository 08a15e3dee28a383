"""E57, through pye57's binding of libE57Format.

The cloud is every scan, posed and joined, or the one scan that FILE:KEY names.
"""

from __future__ import annotations

import struct
from contextlib import ExitStack
from typing import Any

import numpy as np

from regcli.core.arrays import Array, blocks
from regcli.core.cloud import Cloud
from regcli.core.crs import CRS_PART
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.io.crs import from_definition
from regcli.io.files import Buffer, temporary_copy
from regcli.io.hints import Hints
from regcli.io.limits import check_unpacked

# Three coordinates, and the field that marks invalid points.
_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ", "cartesianInvalidState")
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation", "sphericalInvalidState")
_COLOURS = {"colorRed": "red", "colorGreen": "green", "colorBlue": "blue"}
_NORMALS = {"nor:normalX": "nx", "nor:normalY": "ny", "nor:normalZ": "nz"}
_BLOCK = 1 << 18  # points read at a time
_BINDING_ERRORS = (RuntimeError, ValueError, TypeError, AttributeError, IndexError)


def read(data: Buffer, hints: Hints) -> Cloud:
    _check_header(data)
    try:
        from pye57 import libe57
    except ImportError:
        raise InputError("E57 needs an optional package; run `pip install 'regcli[e57]'`") from None
    with ExitStack() as stack:
        path = hints.path
        if path is None or not path.isascii():
            path = stack.enter_context(temporary_copy(data, "scan.e57"))
        try:
            image = libe57.ImageFile(path, "r")
            stack.callback(image.close)
            return _read_scans(libe57, image, hints, len(data))
        except InputError:
            raise
        except (libe57.E57Exception, *_BINDING_ERRORS) as error:
            cause = str(error).strip().partition("\n")[0][:120]
            raise InputError(
                f"the E57 file is damaged ({cause}); copy or export it again"
            ) from None


def _check_header(data: Buffer) -> None:
    length = 48  # of the header
    if len(data) >= length:
        length, xml_start, xml_length, page_size = struct.unpack_from("<4Q", data, 16)
    if length > len(data):
        raise InputError(
            f"the file is truncated: it has {len(data):,} of {length:,} bytes; copy it again"
        )
    if xml_start + xml_length > len(data) or page_size != 1024:
        raise InputError("the E57 header is damaged; copy or export the file again")


def _choose_scans(scans: list[Any], key: str | None) -> list[int]:
    """The indices of all scans, or of the one whose number or name is `key`."""
    indices = list(range(len(scans)))
    if key is None:
        return indices
    names = [scan["name"].value() if scan.isDefined("name") else "" for scan in scans]
    found = [index for index in indices if str(index) == key]
    if not found:
        found = [index for index in indices if names[index] == key]
    if len(found) != 1:
        listed = ", ".join(f"{index} {name[:40]!r}" for index, name in enumerate(names[:20]))
        problem = "several scans are named" if found else "there is no scan"
        raise InputError(
            f"{problem} {key!r}; it holds {listed or 'none'}; choose one as FILE.e57:NUMBER"
        )
    return found


def _read_scans(libe57: Any, image: Any, hints: Hints, file_size: int) -> Cloud:
    root = image.root()
    scans = []
    if root.isDefined("data3D"):
        scans = [root["data3D"][index] for index in range(len(root["data3D"]))]
    chosen = _choose_scans(scans, hints.key)
    chosen = [index for index in chosen if scans[index]["points"].childCount()]
    counts = [scans[index]["points"].childCount() for index in chosen]
    total = sum(counts)
    if total == 0:
        raise InputError("there are no points: the E57 holds no scan with any; check the export")
    if total > 8 * file_size or min(counts) < 0:
        raise InputError(
            f"the E57 file is damaged: {file_size:,} bytes cannot hold {total:,} points; export "
            "it again"
        )
    check_unpacked(24 * total)

    clouds = [_read_scan(libe57, image, scans[index], hints.whole) for index in chosen]
    notes = [note for cloud in clouds for note in cloud.notes]
    fields, partial = _concatenated_fields(clouds)
    if partial:
        notes.append(f"only some scans have {', '.join(partial)}; the others are given 0")
    points = clouds[0].points
    if len(clouds) > 1:
        points = np.concatenate([cloud.points for cloud in clouds])
        if hints.whole:
            numbers = np.array(chosen, np.min_scalar_type(len(scans)))
            fields.setdefault("scan", np.repeat(numbers, counts))
    if sum(not scans[index].isDefined("pose") for index in chosen) > 1:
        notes.append(
            f"{len(clouds)} scans were joined and some have no pose; choose one as FILE.e57:NUMBER"
        )

    parts = ["the scans' poses and descriptions"]
    if root.isDefined("images2D") and len(root["images2D"]):
        parts.append("the images")
    system = root["coordinateMetadata"].value() if root.isDefined("coordinateMetadata") else ""
    if system:
        parts.append(CRS_PART)
    return Cloud(
        points,
        fields,
        "e57",
        single=all(cloud.single for cloud in clouds),
        native_parts=tuple(parts),
        notes=tuple(dict.fromkeys(notes)),
        crs=from_definition(system),
    )


def _concatenated_fields(clouds: list[Cloud]) -> tuple[dict[str, Array], list[str]]:
    """The fields of all scans, with 0 where a scan lacks one; and the names that some lack."""
    fields = {}
    partial = []
    for name in dict.fromkeys(name for cloud in clouds for name in cloud.fields):
        present = [cloud.fields[name] for cloud in clouds if name in cloud.fields]
        if len(present) < len(clouds):
            partial.append(name)
        dtype = np.result_type(*present)
        pieces = [cloud.fields.get(name, np.zeros(len(cloud), dtype)) for cloud in clouds]
        if name in _COLOURS.values() and dtype == np.uint16:  # widen the scans that have 8 bits
            pieces = [
                piece.astype("u2") * 257 if piece.dtype == np.uint8 else piece for piece in pieces
            ]
        fields[name] = np.concatenate(pieces)
    return fields, partial


def _read_scan(libe57: Any, image: Any, scan: Any, whole: bool) -> Cloud:
    """One scan, moved by its pose."""
    prototype = libe57.StructureNode(scan["points"].prototype())
    names = [prototype.get(index).elementName() for index in range(prototype.childCount())]
    dtypes = {}
    notes = []
    for name in names:
        dtype = _dtype(libe57, prototype[name])
        if dtype:
            dtypes[name] = dtype
        elif whole:
            notes.append(f"the field {name} is not a number, and was not read")
    systems = [system for system in (_CARTESIAN, _SPHERICAL) if dtypes.keys() >= set(system[:3])]
    if not systems:
        raise InputError(f"a scan has no coordinates; its fields are {', '.join(names)[:200]}")
    system = systems[0]
    *coordinate_names, invalid_name = system

    wanted = {name: dtype for name, dtype in dtypes.items() if whole or name in system}
    columns = _read_columns(libe57, image, scan["points"], wanted)
    coordinates = [columns.pop(name) for name in coordinate_names]
    with np.errstate(all="ignore"):
        if system is _SPHERICAL:
            coordinates = _to_cartesian(*(values.astype("f8") for values in coordinates))
        points = np.stack(coordinates, axis=1, dtype="f8")
        if invalid_name in columns:
            points[columns.pop(invalid_name) != 0] = np.nan
        fields = {}
        for name, values in columns.items():
            if name in _COLOURS:
                fields[_COLOURS[name]] = _colour(scan, name, values)
            else:
                fields[_NORMALS.get(name, name)] = values
        single = all(dtypes[name] == "f4" for name in coordinate_names)
        return Cloud(points, fields, single=single, notes=tuple(notes)).moved(_pose(scan))


def _to_cartesian(distance: Array, azimuth: Array, elevation: Array) -> list[Array]:
    horizontal = distance * np.cos(elevation)
    z = distance * np.sin(elevation)
    return [horizontal * np.cos(azimuth), horizontal * np.sin(azimuth), z]


def _dtype(libe57: Any, node: Any) -> str | None:
    """The narrowest NumPy type that holds a field; None if the field is not a number."""
    if isinstance(node, libe57.FloatNode):
        return "f4" if node.precision() == libe57.E57_SINGLE else "f8"
    if isinstance(node, libe57.IntegerNode):
        for dtype in ("u1", "i1", "u2", "i2", "u4", "i4"):
            limits = np.iinfo(dtype)
            if limits.min <= node.minimum() and node.maximum() <= limits.max:
                return dtype
        return "i8"
    return "f8" if isinstance(node, libe57.ScaledIntegerNode) else None


def _read_columns(libe57: Any, image: Any, node: Any, dtypes: dict[str, str]) -> dict[str, Array]:
    count = node.childCount()
    check_unpacked(count * sum(np.dtype(dtype).itemsize for dtype in dtypes.values()))
    block_size = min(count, _BLOCK, max(16 * _BLOCK // len(dtypes), 1))
    # The binding knows buffers by their format letter: "q" is its 64-bit integer.
    staging = {
        name: np.empty(block_size, "d" if dtype.startswith("f") else "q")
        for name, dtype in dtypes.items()
    }
    buffers = libe57.VectorSourceDestBuffer()
    for name, array in staging.items():
        # The last two arguments: convert types, and apply the scale of scaled integers.
        buffers.append(libe57.SourceDestBuffer(image, name, array, block_size, True, True))
    columns = {name: np.empty(count, dtype) for name, dtype in dtypes.items()}
    reader = node.reader(buffers)
    try:
        for rows in blocks(count, block_size):
            expected = rows.stop - rows.start
            found = reader.read()
            if found < expected:
                raise InputError(
                    f"a scan is truncated: it holds {rows.start + found:,} of {count:,} points; "
                    "export it again"
                )
            for name, array in staging.items():
                columns[name][rows] = array[:expected]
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
    """The quaternion is read by name, because writers differ in the order of w, x, y and z."""
    identity = {"x": 0.0, "y": 0.0, "z": 0.0, "w": 1.0}
    quaternion = [_number(scan, f"pose/rotation/{axis}", identity[axis]) for axis in identity]
    if not any(quaternion):
        quaternion = list(identity.values())
    translation = [_number(scan, f"pose/translation/{axis}", 0.0) for axis in "xyz"]
    return Sim3.from_quaternion(1.0, quaternion, translation)


def _colour(scan: Any, name: str, values: Array) -> Array:
    """A channel, scaled from the scan's own limits to 8 bits, or to 16 where it has more."""
    brightest = float(np.nanmax(values, initial=0))
    if values.dtype.kind == "f" and brightest <= 1:
        usual_white = 1
    elif brightest <= 255 and values.itemsize != 2:
        usual_white = 255
    else:
        usual_white = 65535
    black = _number(scan, f"colorLimits/{name}Minimum", 0)
    white = _number(scan, f"colorLimits/{name}Maximum", usual_white)
    if not white > black:
        black, white = 0, usual_white
    dtype = np.dtype("u1" if values.dtype.kind != "f" and white - black <= 255 else "u2")
    unit = np.nan_to_num((values - black) / (white - black)).clip(0, 1)
    return np.rint(unit * np.iinfo(dtype).max).astype(dtype)
