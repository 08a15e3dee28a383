"""Known formats that are not read, and how to turn each into one that is."""

from __future__ import annotations

import re
from typing import NamedTuple

from regcli.core.errors import InputError
from regcli.io.files import suffix


class Foreign(NamedTuple):
    what: str
    advice: str
    signature: bytes | None = None  # a regular expression for how its files start
    extensions: tuple[str, ...] = ()  # for binary files with no signature of their own


_SPLATS = "convert it with `npx @playcanvas/splat-transform FILE OUT.ply`"
_MESH = "import it into Blender, and export PLY or GLB"
_CAD = "export it from a CAD program, such as FreeCAD, as STL or OBJ"
_SCANNER = "export it from the scanner's software as E57 or LAS"
_ARRAY = "load the points in Python, and save them with numpy.save"
_RECORDING = "name the unpacked file, and a topic of clouds or poses in it"

TABLE = (
    Foreign("a file of Gaussian splats in SPZ", _SPLATS, rb"NGSP"),
    Foreign("a file of packed Gaussian splats", _SPLATS, None, (".splat", ".ksplat", ".sog")),
    Foreign(
        "VTK",
        "open it in ParaView, and save the data as CSV or PLY",
        rb"(?is)\s*(# vtk DataFile|(<\?xml.{0,400}?)?<VTKFile)",
    ),
    Foreign("Draco", "convert it with `draco_decoder -i FILE -o OUT.ply`", rb"DRACO"),
    Foreign("FBX", _MESH, rb"Kaydara FBX|; FBX \d"),
    Foreign("USD", _MESH, rb"PXR-USDC|#usda ", (".usdz",)),
    Foreign("COLLADA", "open it in MeshLab, and export PLY", rb"(?s)(<\?xml.{0,400}?)?<COLLADA"),
    Foreign("3MF", _CAD, None, (".3mf",)),
    Foreign("STEP or IFC", _CAD, rb"\s*ISO-10303-21"),
    Foreign("IGES", _CAD, rb".{72}S[ 0]{6}1"),
    Foreign(
        "an AutoCAD drawing", _CAD, rb"AC10\d\d\0|AutoCAD Binary DXF|(\s*999\s+.*\n)?\s*0\s+SECTION"
    ),
    Foreign("a ReCap file", "export it from ReCap as E57", None, (".rcp", ".rcs")),
    Foreign("a scanner's own format", _SCANNER, None, (".fls", ".zfs", ".rxp", ".rdbx", ".ptg")),
    Foreign(
        "a capture of network packets",
        "export its scans as PCD or LAS with the lidar's software",
        rb"\xd4\xc3\xb2\xa1|\xa1\xb2\xc3\xd4|\x4d\x3c\xb2\xa1|\n\r\r\n.{4}\x4d\x3c\x2b\x1a",
    ),
    Foreign("a piped or packed ROS bag", _RECORDING, rb"#ROSBAG", (".db3",)),
    Foreign("a piped or packed MCAP recording", _RECORDING, rb"\x89MCAP"),
    Foreign(
        "a layer of a GIS",
        "convert it with `ogr2ogr -f CSV -lco GEOMETRY=AS_XYZ OUT.csv FILE`",
        rb'(?s)(<\?xml.{0,400}?)?<(kml|gpx)\b|\s*\{.{0,400}?"type"\s*:\s*"FeatureCollection"',
        (".shp", ".gpkg", ".kmz"),
    ),
    Foreign(
        "a TIFF image",
        "convert a height model with `gdal_translate -of XYZ FILE OUT.xyz`, "
        "or save a depth image as 16-bit PNG",
        rb"II[*+]\0|MM\0[*+]",
    ),
    Foreign("an OpenEXR image", "save it as NPZ, with `depth` and `intrinsics`", rb"v/1\x01"),
    Foreign("a JPEG image", "give a cloud, or a depth image as 16-bit PNG", rb"\xff\xd8\xff"),
    Foreign("a PDF", "save its table as CSV", rb"%PDF"),
    Foreign("a workbook", "save the sheet as CSV", rb"\xd0\xcf\x11\xe0", (".xlsx", ".ods")),
    Foreign("a MATLAB file", "save the points with pcwrite or writematrix", rb"MATLAB \d"),
    Foreign("HDF5", _ARRAY, rb"\x89HDF"),
    Foreign("Parquet", _ARRAY, rb"PAR1\x15"),
    Foreign("a pickle", _ARRAY, None, (".pkl", ".pickle", ".pt", ".pth")),
    Foreign("an xz archive", "unpack it with `xz -d`", rb"\xfd7zXZ"),
    Foreign("a bzip2 archive", "unpack it with `bzip2 -d`", rb"BZh\d1AY"),
    Foreign("a zstd archive", "unpack it with `zstd -d`", rb"\x28\xb5\x2f\xfd"),
    Foreign("a 7z archive", "unpack it with `7z x`", rb"7z\xbc\xaf"),
    Foreign("a tar archive", "unpack it with `tar -xf`", rb"(?s).{257}ustar(\x0000|  \0)"),
    Foreign("a ZIP archive", "unpack it with `unzip`", None, (".zip",)),
)


def refuse_foreign(head: bytes = b"", name: str = "") -> None:
    """Raise if a file's first bytes, or else its name, show one of these formats."""
    found = [format for format in TABLE if format.signature and re.match(format.signature, head)]
    found += [format for format in TABLE if suffix(name) in format.extensions]
    if found:
        raise InputError(f"this is {found[0].what}, which regcli does not read; {found[0].advice}")
