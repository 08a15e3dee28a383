"""A mesh's faces, and its vertices in file order and at full precision.

Row-by-row pairing needs the order, and survey coordinates need the precision. Open3D's mesh readers
keep neither: they round to float32, order vertices by face, and drop unused and repeated ones.

trimesh is slow to import, so only the functions that use it import it.
"""

from __future__ import annotations

import codecs
import re
from dataclasses import replace
from typing import BinaryIO

from regcli.core.cloud import Cloud
from regcli.io.files import Buffer, suffix
from regcli.io.hints import Hints
from regcli.io.mesh import gltf, gltf_writing, vertex_lists, writing

_OFF_HEADER = rb"(#.*\n\s*)*(ST)?C?N?OFF"


def read(data: Buffer, hints: Hints) -> Cloud:
    cloud = _read_by_content(data, hints)
    return cloud if hints.whole else replace(cloud, native=None)


def _read_by_content(data: Buffer, hints: Hints) -> Cloud:
    head = data[:8192].removeprefix(codecs.BOM_UTF8).lstrip()
    extension = suffix(hints.name)
    if data[:4] == gltf.GLB_MAGIC:
        return gltf.read(data, hints)
    if len(data) == vertex_lists.binary_stl_size(data) or b"\0" in head:
        return vertex_lists.read_binary_stl(data)
    if head.startswith(b"{") or extension == ".gltf":
        return gltf.read(data, hints)

    text = data[:].removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if head[:5].lower() == b"solid":
        return vertex_lists.read_text_stl(text)
    # An OFF file may lack its keyword.
    if re.match(_OFF_HEADER, head) or (extension == ".off" and not re.search(rb"(?m)^v ", head)):
        return vertex_lists.read_off(text)
    return vertex_lists.read_obj(text)


def write(file: BinaryIO, cloud: Cloud, format: str) -> list[str]:
    """Returns the names of what the format cannot hold."""
    if format in ("glb", "gltf"):
        return gltf_writing.write(file, cloud, format)
    writers = {"obj": writing.write_obj, "off": writing.write_off, "stl": writing.write_stl}
    return writers[format](file, cloud)
