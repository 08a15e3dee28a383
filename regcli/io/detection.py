"""Which format some bytes are in. Content decides; the name is asked only where content cannot tell."""

from __future__ import annotations

import codecs
import re
import zlib

from regcli.core.errors import InputError
from regcli.io.files import Buffer, suffix
from regcli.io.limits import check_unpacked

_SIGNATURES: dict[str, bytes | tuple[bytes, ...]] = {
    "npy": b"\x93NUMPY",
    "npz": (b"PK\x03\x04", b"PK\x05\x06"),
    "las": b"LASF",
    "e57": b"ASTM-E57",
    "depth": b"\x89PNG",
}
_PLY = re.compile(rb"(?i)ply\s*[\r\n]")
_PCD = re.compile(
    rb"(?im)\A(\s*#.*\n)*\s*(VERSION[ \t]+[\d.]+\s+(#.*\s+)*)?(FIELDS|COLUMNS)[ \t]|\A# \.PCD"
)
_MESH = re.compile(
    rb"(?m)\AglTF|\A(ST)?C?N?OFF[\s\d]|\A\s*solid\b.*\s+facet\s"
    rb"|^v[ \t]+[-+.\d]+\S*[ \t]+[-+.\d]|\A\s*\{[^\0]*\"asset\""
)
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_OTHERS = {
    b"\xff\xd8\xff": "a JPEG image",
    b"%PDF": "a PDF",
    b"\x89HDF": "HDF5",
    b"#ROSBAG": "a ROS bag",
    b"\x89MCAP": "an MCAP recording",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\xfd7zXZ": "an xz archive",
    b"BZh91AY": "a bzip2 archive",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
    b"7z\xbc\xaf": "a 7z archive",
    b"DRACO": "Draco",
}
_KNOWN = "PLY, PCD, LAS, LAZ, E57, NPY, NPZ, text, KITTI .bin, a mesh or a depth PNG"


def unpacked(data: Buffer) -> Buffer:
    """The content of gzip data, or the data itself. UTF-16 text becomes UTF-8."""
    if data[:3] == b"\x1f\x8b\x08":
        data = _gunzip(data)
    if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        encoding = "utf-16"
    else:
        head = data[:512]
        zeros = {"utf-16-le": head[1::2].count(0), "utf-16-be": head[::2].count(0)}
        encoding = next(
            (name for name, count in zeros.items() if count == head.count(0) > 0.45 * len(head)), ""
        )
    start = data[:4096].decode(encoding, "ignore") if encoding else ""
    if start and sum(c.isascii() and (c.isprintable() or c.isspace()) for c in start) > 0.8 * len(
        start
    ):
        return bytes(data).decode(encoding, "replace").encode()
    return data


def _gunzip(data: Buffer) -> bytes:
    parts, size, at = [], 0, 0
    inflater, pending = zlib.decompressobj(31), b""
    while True:
        if not pending:
            pending, at = data[at : at + (1 << 20)], at + (1 << 20)
        if inflater.eof:  # files joined with cat hold several members
            if not pending.strip(b"\0"):
                break
            inflater = zlib.decompressobj(31)
        try:
            parts.append(inflater.decompress(pending, 1 << 26))
        except zlib.error as error:
            raise InputError(f"the gzip data is damaged ({error}); copy the file again") from None
        check_unpacked(size := size + len(parts[-1]))
        if not (pending or parts[-1] or inflater.eof):
            raise InputError("the gzip data is truncated; copy the file again")
        pending = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
    if size == 0:
        raise InputError("the gzip data is empty; check the step that made it")
    return b"".join(parts)


def detect(data: Buffer, name: str) -> str:
    """The name of the module in `regcli.io` that reads `data`."""
    head, extension = data[:8192].removeprefix(codecs.BOM_UTF8), suffix(name)
    if found := next(
        (module for module, start in _SIGNATURES.items() if head.startswith(start)), None
    ):
        return found
    if _PLY.match(head) or head.lower() == b"ply":
        return "ply"
    if _PCD.match(head):
        return "pcd"
    if other := next((what for start, what in _OTHERS.items() if head.startswith(start)), None):
        raise InputError(f"this is {other}; save or unpack the cloud as one of {_KNOWN}")
    binary_stl = len(data) > 84 and len(data) == 84 + 50 * int.from_bytes(data[80:84], "little")
    is_text = len(_CONTROL.findall(head)) <= len(head) // 500
    if (
        binary_stl
        or extension in (".obj", ".stl", ".off", ".gltf")
        or (_MESH.search(head) and (is_text or head[:4] == b"glTF"))
    ):
        return "mesh"
    if is_text:
        return "delimited"
    if extension in (
        ".ply",
        ".pcd",
        ".las",
        ".laz",
        ".npy",
        ".npz",
        ".e57",
    ) and not _looks_like_floats(data):
        raise InputError(
            f"this is named {extension} but starts with {head[:12]!r}, so it is damaged or not a cloud"
        )
    if extension == ".bin" or _looks_like_floats(data):
        return "lidar_bin"
    raise InputError(f"the content (it starts with {head[:12]!r}) is none of {_KNOWN}")


def _looks_like_floats(data: Buffer) -> bool:
    """Whole rows of float32, nearly all of them between 1e-9 and 1e6 in size, or zero."""
    tops = data[3:4096:4]
    plausible = sum(top & 0x7F == 0 or 0x30 <= top & 0x7F <= 0x49 for top in tops)
    return (
        (len(data) % 16 == 0 or len(data) % 20 == 0)
        and plausible >= 0.99 * len(tops) > 30
        and any(tops)
    )
