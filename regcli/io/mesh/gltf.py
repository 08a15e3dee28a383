"""The vertices of a glTF 2 or GLB scene, placed by its nodes in float64."""

from __future__ import annotations

import base64
import json
import os
import struct
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import numpy as np

from regcli.core.arrays import Array, lengths
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.io.files import Buffer, about, read_bytes
from regcli.io.hints import Hints
from regcli.io.limits import check_unpacked
from regcli.io.mesh.lists import colour_fields

_COMPONENTS = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_WIDTHS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4}
_UNREADABLE = ("draco", "meshopt", "instancing")
_PARTS = {
    "materials": "materials",
    "images": "textures",
    "animations": "animations",
    "skins": "skins",
}


def read(data: Buffer, hints: Hints) -> Cloud:
    try:
        with np.errstate(all="ignore"):
            return _Scene(data, hints).cloud()
    except InputError:
        raise
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        OverflowError,
        RecursionError,
        struct.error,
    ) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"the glTF is damaged or truncated ({cause[:120]}); copy or export it again"
        ) from None


class _Scene:
    def __init__(self, data: Buffer, hints: Hints) -> None:
        self.hints, self.format, self.chunk = hints, "gltf", memoryview(b"")
        self.buffers: dict[int, memoryview] = {}
        if data[:4] == b"glTF":
            version, length, size = struct.unpack_from("<3I", data, 4)
            if version != 2:
                raise InputError(f"this GLB is version {version}; export it as glTF 2")
            if length > len(data):
                raise InputError(
                    f"the file is truncated: it has {len(data):,} of {length:,} bytes; copy it again"
                )
            self.format, self.chunk, data = (
                "glb",
                memoryview(data)[28 + size : length],
                data[20 : 20 + size],
            )
        self.document = json.loads(data[:].rstrip(b"\0"))
        for name in self.document.get("extensionsRequired", []):
            if any(word in name.lower() for word in _UNREADABLE):
                raise InputError(
                    f"the glTF needs {name[:60]!r}; export it without compression or GPU instancing"
                )

    def item(self, kind: str, index: int) -> Any:
        if not 0 <= index < len(self.document[kind]):
            raise ValueError(f"there is no entry {index} in {kind}")
        return self.document[kind][index]

    def cloud(self) -> Cloud:
        placed = [
            (primitive, matrix)
            for mesh, matrix in self._meshes()
            for primitive in mesh["primitives"]
            if "POSITION" in primitive["attributes"]
        ]
        if not placed:
            raise InputError("there are no points: the scene has no mesh; check the export")
        check_unpacked(
            64
            * sum(
                abs(self.item("accessors", p["attributes"]["POSITION"])["count"]) for p, _ in placed
            )
        )
        # Primitives of one mesh often share a vertex list, and differ only in their faces.
        distinct = {
            (p["attributes"]["POSITION"], id(matrix)): (p["attributes"], matrix)
            for p, matrix in placed
        }
        parts = [self._vertices(attributes, matrix) for attributes, matrix in distinct.values()]
        fields, notes = {}, []
        for name in dict.fromkeys(name for part in parts for name in part):
            width = max(part[name].shape[1] for part in parts if name in part)
            if not all(name in part for part in parts):
                notes.append(f"only some meshes have {name[:60]!r}; it is 0 in the others")
            tables = [
                part.get(name, np.zeros((len(part["POSITION"]), width), "u1")) for part in parts
            ]
            fields[name] = np.concatenate(
                [np.pad(t, ((0, 0), (0, width - t.shape[1])), constant_values=1) for t in tables]
            )
        points = fields.pop("POSITION")
        named: dict[str, Array] = {}
        for name, table in fields.items():
            if name == "COLOR_0" and table.shape[1] >= 3:
                named |= colour_fields(table)
            elif name == "NORMAL":
                named |= zip(("nx", "ny", "nz"), table.T.astype("f4"), strict=True)
            else:
                named[name.lower()] = table[:, 0] if table.shape[1] == 1 else table
        modes = [primitive.get("mode", 4) for primitive, _ in placed]
        native = ["faces"] * any(mode >= 4 for mode in modes) + ["lines"] * any(
            0 < mode < 4 for mode in modes
        )
        native += [label for key, label in _PARTS.items() if self.document.get(key)]
        return Cloud(
            points, named, self.format, single=True, native_parts=tuple(native), notes=tuple(notes)
        )

    def _meshes(self) -> Iterator[tuple[Any, Array]]:
        """Depth first, each with its matrix to the scene."""
        nodes = self.document.get("nodes", [])
        if not nodes:
            yield from ((mesh, np.eye(4)) for mesh in self.document.get("meshes", []))
        if self.document.get("scenes"):
            roots = self.item("scenes", self.document.get("scene", 0)).get("nodes", [])
        else:
            roots = sorted(
                set(range(len(nodes)))
                - {child for node in nodes for child in node.get("children", [])}
            )
        pending, seen = [(index, np.eye(4)) for index in reversed(roots)], set()
        while pending:
            index, parent = pending.pop()
            if index in seen:
                raise ValueError(f"node {index} has two parents")
            seen.add(index)
            node = self.item("nodes", index)
            if "matrix" in node:
                local = np.array(node["matrix"], "f8").reshape(4, 4).T
            else:
                local = Sim3.from_quaternion(
                    1.0, node.get("rotation", [0, 0, 0, 1]), np.zeros(3)
                ).matrix
                local[:3, :3] *= np.array(node.get("scale", 1), "f8")
                local[:3, 3] = node.get("translation", 0)
            matrix = parent @ local
            if "mesh" in node:
                yield self.item("meshes", node["mesh"]), matrix
            pending += [(child, matrix) for child in reversed(node.get("children", []))]

    def _vertices(self, attributes: dict[str, int], matrix: Array) -> dict[str, Array]:
        names = [name for name in attributes if name == "POSITION" or self.hints.whole]
        count = self.item("accessors", attributes["POSITION"])["count"]
        if any(self.item("accessors", attributes[name])["count"] != count for name in names):
            raise ValueError("a mesh's attributes differ in length")
        tables = {name: self._accessor(attributes[name]) for name in names}
        tables["POSITION"] = tables["POSITION"] @ matrix[:3, :3].T + matrix[:3, 3]
        if "NORMAL" in tables and np.isfinite(matrix).all():
            normals = tables["NORMAL"] @ np.linalg.pinv(matrix[:3, :3])
            tables["NORMAL"] = normals / np.maximum(lengths(normals), 1e-300)[:, None]
        return tables

    def _accessor(self, index: int) -> Array:
        accessor = self.item("accessors", index)
        dtype, width = np.dtype(_COMPONENTS[accessor["componentType"]]), _WIDTHS[accessor["type"]]
        if "bufferView" in accessor:
            table = self._view(accessor, accessor["count"], width, dtype)
        elif "sparse" in accessor and accessor["count"] <= 1 << 24:
            table = np.zeros((accessor["count"], width), dtype)
        else:
            raise ValueError(f"accessor {index} has no data")
        if sparse := accessor.get("sparse"):
            kind = np.dtype(_COMPONENTS[sparse["indices"]["componentType"]])
            rows, table = (
                self._view(sparse["indices"], sparse["count"], 1, kind)[:, 0],
                table.copy(),
            )
            table[rows] = self._view(sparse["values"], sparse["count"], width, dtype)
        return (
            np.maximum(table / np.iinfo(dtype).max, -1)
            if accessor.get("normalized") and dtype.kind != "f"
            else table
        )

    def _view(self, user: dict[str, Any], count: int, width: int, dtype: np.dtype[Any]) -> Array:
        view = self.item("bufferViews", user["bufferView"])
        start, row = view.get("byteOffset", 0), width * dtype.itemsize
        stored = self._buffer(view["buffer"])[start : start + view["byteLength"]]
        offset, stride = user.get("byteOffset", 0), view.get("byteStride") or row
        if min(start, offset, count - 1, stride - row) < 0 or offset + (
            count - 1
        ) * stride + row > len(stored):
            raise ValueError(f"a buffer does not hold the {count:,} rows that are declared")
        return np.ndarray((count, width), dtype, stored, offset, (stride, dtype.itemsize))

    def _buffer(self, index: int) -> memoryview:
        if index not in self.buffers:
            uri = self.item("buffers", index).get("uri")
            if uri is None:
                self.buffers[index] = self.chunk
            elif uri.startswith("data:"):
                self.buffers[index] = memoryview(base64.b64decode(uri.partition(",")[2]))
            else:
                self.buffers[index] = memoryview(self._beside(unquote(uri)))
        return self.buffers[index]

    def _beside(self, name: str) -> Buffer:
        """A scene may name only files in its own folder or below it."""
        relative = os.path.normpath(name.replace("\\", "/"))
        with about(f"its buffer {name[:100]!r}"):
            if self.hints.name == "-":
                raise InputError("cannot be found from a pipe; name the glTF file, or use GLB")
            if "://" in name or os.path.isabs(relative) or relative.split(os.sep)[0] == "..":
                raise InputError("is outside the glTF's folder; export the scene as GLB")
            if not os.path.isfile(path := os.path.join(os.path.dirname(self.hints.name), relative)):
                raise InputError("no such file; copy it beside the glTF")
            return read_bytes(path)
