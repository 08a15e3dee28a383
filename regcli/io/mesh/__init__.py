"""The vertices of a mesh.

The vertex lists are read directly. Open3D's mesh readers round to float32, order vertices by face, and drop unused
and repeated ones, which breaks row-by-row pairing and survey coordinates.
"""

from __future__ import annotations

import codecs
import re

from regcli.core.cloud import Cloud
from regcli.io.files import Buffer, suffix
from regcli.io.hints import Hints
from regcli.io.mesh import gltf, lists


def read(data: Buffer, hints: Hints) -> Cloud:
    head = data[:8192].removeprefix(codecs.BOM_UTF8).lstrip()
    if data[:4] == b"glTF":
        return gltf.read(data, hints)
    if len(data) == 84 + 50 * int.from_bytes(data[80:84], "little") or b"\0" in head:
        return lists.binary_stl(data)
    if head.startswith(b"{") or suffix(hints.name) == ".gltf":
        return gltf.read(data, hints)
    text = data[:].removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if head[:5].lower() == b"solid":
        return lists.text_stl(text)
    if re.match(rb"(#.*\n\s*)*(ST)?C?N?OFF", head) or (
        suffix(hints.name) == ".off" and not re.search(rb"(?m)^v ", head)
    ):
        return lists.off(text)
    return lists.obj(text)
