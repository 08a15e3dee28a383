"""The one table of cloud formats. To add a format, write its module and add a row here.

Reading, writing, detection, error messages and the CLI's choices all come from this table. The
CLI imports it to build `--help`, so it must import neither NumPy nor a format's module.

A format's module, in `regcli.io`, has:

- `read(data, hints) -> Cloud`, which raises `InputError` for bad data;
- if the format is writable, `write(file, cloud, variant) -> list[str]`, which returns the names of
  what the format cannot hold. `variant` is the chosen encoding (or None) for a format that has
  encodings, and otherwise the format's name, because one module may write several formats;
- optionally `caveats(cloud) -> list[str]`, warnings about the file that `write` made.
"""

from __future__ import annotations

from typing import NamedTuple


class Format(NamedTuple):
    name: str  # the value of --format, and the extension without its dot
    title: str  # what messages call it; related formats share a title
    module: str  # in regcli.io
    writable: bool = False
    encodings: tuple[str, ...] = ()  # the values of --encoding
    any_fields: bool = False  # it can hold a numeric field of any name
    has_keys: bool = False  # FILE:KEY chooses one part of a file

    # How the format is recognised, from the strongest evidence to the weakest. The patterns are
    # regular expressions over a file's first bytes. `detection.detect` applies them.
    signature: bytes | None = None  # every file of the format starts with this
    text_pattern: bytes | None = None  # a text file that contains this is of the format
    by_extension: bool = False  # the extension is enough, if no signature matches

    @property
    def extension(self) -> str:
        return f".{self.name}"


_PCD_SIGNATURE = (
    rb"(?im)(\s*#.*\n)*\s*(VERSION[ \t]+[\d.]+\s+(#.*\s+)*)?(FIELDS|COLUMNS)[ \t]|# \.PCD"
)
_OBJ_VERTEX = rb"(?m)^v[ \t]+[-+.\d]+\S*[ \t]+[-+.\d]"
_STL_START = rb"\A\s*solid\b.*\s+facet\s"
_OFF_START = rb"\A(ST)?C?N?OFF[\s\d]"
# Two counts, four lines of three numbers, and the first row of a 4x4 matrix.
_PTX_START = rb"\A(\s*\d+[ \t]*[\r\n]){2}(\s*\S+([ \t]+\S+){2}[ \t]*[\r\n]){4}\s*\S+([ \t]+\S+){3}"
_GLTF_START = rb'\A\s*\{[^\0]*"asset"'

TABLE = (
    Format(
        "ply",
        "PLY",
        "ply",
        writable=True,
        encodings=("ascii", "binary", "big-endian"),
        any_fields=True,
        signature=rb"(?i)ply(\s*[\r\n]|\Z)",
    ),
    Format(
        "pcd",
        "PCD",
        "pcd",
        writable=True,
        encodings=("ascii", "binary", "compressed"),
        any_fields=True,
        signature=_PCD_SIGNATURE,
    ),
    Format(
        "npy",
        "NPY",
        "npy",
        writable=True,
        encodings=("records",),
        any_fields=True,
        signature=rb"\x93NUMPY",
    ),
    Format(
        "npz",
        "NPZ",
        "npz",
        writable=True,
        any_fields=True,
        has_keys=True,
        signature=rb"PK(\x03\x04|\x05\x06)",
    ),
    Format("las", "LAS", "las", writable=True, any_fields=True, signature=rb"LASF"),
    Format("laz", "LAZ", "las", writable=True, any_fields=True, signature=rb"LASF"),
    Format("e57", "E57", "e57", has_keys=True, signature=rb"ASTM-E57"),
    # These two have no header. They are what is left: binary data that looks like float32.
    Format("bin", "KITTI .bin", "lidar_bin", writable=True),
    Format("pcd.bin", "KITTI .bin", "lidar_bin", writable=True),
    # Any text that no other row claims.
    Format("xyz", "text", "delimited", writable=True, any_fields=True),
    Format("csv", "text", "delimited", writable=True, any_fields=True),
    Format("txt", "text", "delimited", writable=True, any_fields=True),
    Format("pts", "text", "delimited", writable=True),
    Format("ptx", "PTX", "ptx", has_keys=True, text_pattern=_PTX_START, by_extension=True),
    Format("obj", "a mesh", "mesh", writable=True, text_pattern=_OBJ_VERTEX, by_extension=True),
    Format("stl", "a mesh", "mesh", writable=True, text_pattern=_STL_START, by_extension=True),
    Format("off", "a mesh", "mesh", writable=True, text_pattern=_OFF_START, by_extension=True),
    Format("gltf", "a mesh", "mesh", writable=True, text_pattern=_GLTF_START, by_extension=True),
    Format("glb", "a mesh", "mesh", writable=True, signature=rb"glTF"),
    Format("png", "a depth PNG", "depth", signature=rb"\x89PNG"),
)

BY_NAME = {format.name: format for format in TABLE}
WRITABLE = tuple(format.name for format in TABLE if format.writable)  # the choices of --format
WITH_ANY_FIELDS = tuple(format.name for format in TABLE if format.any_fields)
ENCODINGS = {format.name: format.encodings for format in TABLE if format.encodings}
# The choices of --encoding, over all formats.
ENCODING_NAMES = tuple(dict.fromkeys(name for names in ENCODINGS.values() for name in names))


def readable_titles() -> str:
    """Everything that can be read, as a phrase: "PLY, PCD, ... or a depth PNG"."""
    *others, last = dict.fromkeys(format.title for format in TABLE)
    return f"{', '.join(others)} or {last}"
