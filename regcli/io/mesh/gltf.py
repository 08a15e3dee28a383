"""The meshes of a glTF 2 or GLB scene, through trimesh, placed by their nodes in float64.

trimesh decodes the accessors and walks the nodes. Given a file as it is, it would skip line strips
and triangle fans, drop most attributes, and ignore `sparse` and `normalized`. So it is given a
reduced document in which everything is in a form that it keeps, and buffers that are already read:
it opens no file and no URL.
"""

from __future__ import annotations

import base64
import io
import json
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from regcli.core.arrays import Array, lengths
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.io import faces
from regcli.io.files import Buffer, about, read_bytes
from regcli.io.hints import Hints
from regcli.io.limits import check_unpacked
from regcli.io.mesh import markers
from regcli.io.mesh.vertex_lists import colour_fields, normal_fields

Json = dict[str, Any]
Attributes = dict[str, Array]  # by glTF's names, such as POSITION; each is (vertices, width)

GLB_MAGIC = b"glTF"
_POINTS, _TRIANGLES, _STRIP, _FAN = 0, 4, 5, 6  # a primitive's mode; 1 to 3 are lines
_INDEX_TYPES = {5121: "u1", 5123: "<u2", 5125: "<u4"}
_UNREADABLE_EXTENSIONS = ("draco", "meshopt", "instancing")
_MOST_SPARSE_ROWS = 1 << 24  # of an accessor that has no data apart from its sparse rows
_OTHER_PARTS = {
    "materials": "materials",
    "images": "textures",
    "animations": "animations",
    "skins": "skins",
}
# What a wrong type, index or size in the document raises. trimesh checks some sizes with `assert`.
_DAMAGE = (
    AssertionError,
    AttributeError,
    LookupError,
    OverflowError,
    RecursionError,
    TypeError,
    ValueError,
    struct.error,
)


@dataclass(frozen=True, eq=False)
class Source:
    """All of a scene that needs no other file, so that a moved copy keeps everything."""

    document: Json
    binary_chunk: memoryview
    points: Array  # as they were read
    field_names: tuple[str, ...]
    transform: Sim3 = field(default_factory=Sim3)  # since then

    def moved(self, transform: Sim3) -> Source:
        return replace(self, transform=transform @ self.transform)


class _Placed(NamedTuple):
    """A primitive in one node."""

    primitive: Json
    loaded: Json  # trimesh's arrays for it
    node: str
    matrix: Array  # the node's

    @property
    def mode(self) -> int:
        return int(self.primitive.get("mode", _TRIANGLES))

    @property
    def vertex_count(self) -> int:
        return len(self.loaded["vertices"])

    @property
    def vertices_key(self) -> tuple[int, str]:
        """The primitives of a mesh often share their vertices, and differ only in their faces."""
        return self.primitive["attributes"]["POSITION"], self.node


def read(data: Buffer, hints: Hints) -> Cloud:
    try:
        with np.errstate(all="ignore"):
            return _Scene(data, hints).cloud()
    except InputError:
        raise
    except _DAMAGE as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        cause = cause.partition("\n")[0][:120] or "a buffer is shorter than declared"
        raise InputError(
            f"the glTF is damaged or truncated ({cause}); copy or export it again"
        ) from None


class _Scene:
    def __init__(self, data: Buffer, hints: Hints) -> None:
        self.hints = hints
        self.format = "gltf"
        self.binary_chunk = memoryview(b"")
        if data[:4] == GLB_MAGIC:
            self.format = "glb"
            data, self.binary_chunk = _glb_chunks(data)
        self.document: Json = json.loads(data[:].rstrip(b"\0"))
        for name in self.document.get("extensionsRequired", []):
            if any(word in name.lower() for word in _UNREADABLE_EXTENSIONS):
                raise InputError(
                    f"the glTF needs {name[:60]!r}; export it without compression or GPU instancing"
                )
        self.buffers: dict[int, memoryview] = {}
        # The reduced document's accessors; the first is an empty list of faces. Each of the others
        # has a view and a buffer of its own.
        self.accessors: list[Json] = [{"count": 0, "componentType": 5125, "type": "SCALAR"}]
        self.views: list[Json] = []
        self.view_data: dict[str, memoryview] = {}

    def cloud(self) -> Cloud:
        everything = list(self._placed_primitives())
        if not everything:
            raise InputError("there are no points: the scene has no mesh; check the export")
        check_unpacked(64 * sum(each.vertex_count for each in everything))
        is_marker = markers.find([self._shape(each) for each in everything])
        placed = [each for each, marker in zip(everything, is_marker, strict=True) if not marker]
        meshes = {
            key: _transformed(self._attributes(each.primitive, each.loaded), each.matrix)
            for key, each in {each.vertices_key: each for each in placed}.items()
        }
        attributes, notes = _concatenated(list(meshes.values()))
        points = attributes.pop("POSITION")
        fields = _as_fields(attributes)
        if left_out := [each for each in everything if each.vertices_key not in meshes]:
            notes.append(
                f"{sum(each.vertex_count for each in left_out):,} vertices of lines and markers, "
                "such as camera wireframes, are not read as points"
            )

        parts = ["faces"] if any(each.mode >= _TRIANGLES for each in placed) else []
        if any(_POINTS < each.mode < _TRIANGLES for each in everything):
            parts.append("lines")
        parts += [title for key, title in _OTHER_PARTS.items() if self.document.get(key)]
        is_one_bare_mesh = len(everything) == 1 and parts in ([], ["faces"])
        source = None
        if not is_one_bare_mesh and self._stands_alone():
            source = Source(self.document, self.binary_chunk, points, tuple(fields))
        cloud = Cloud(
            points,
            fields,
            self.format,
            single=True,
            native=source,
            native_parts=tuple(parts),
            notes=tuple(notes),
        )
        counts = {key: len(mesh["POSITION"]) for key, mesh in meshes.items()}
        return self._with_faces(cloud, placed, counts)

    def _with_faces(
        self, cloud: Cloud, placed: list[_Placed], counts: dict[tuple[int, str], int]
    ) -> Cloud:
        """`counts` has the number of the cloud's rows for each `vertices_key`, in order."""
        first_rows = dict(zip(counts, np.cumsum([0, *counts.values()]), strict=False))
        triangles = []
        size = 0
        try:
            for each in placed:
                own = self._triangles(each.primitive)
                is_mirrored = np.linalg.det(each.matrix) < 0  # glTF then reverses the winding
                triangles.append(
                    (own[:, ::-1] if is_mirrored else own) + first_rows[each.vertices_key]
                )
                size += own.nbytes
                check_unpacked(size)
        except _DAMAGE:
            return faces.without_faces(cloud)
        return faces.with_triangles(cloud, np.concatenate(triangles))

    def _shape(self, placed: _Placed) -> markers.Shape:
        if placed.mode < _TRIANGLES:
            return markers.Shape("lines" if placed.mode else "points", placed.vertex_count)
        triangles = None
        if placed.vertex_count <= markers.MOST_VERTICES:
            with suppress(*_DAMAGE):  # reported when the faces are read
                triangles = self._triangles(placed.primitive)
        return markers.Shape("faces", placed.vertex_count, triangles)

    def _stands_alone(self) -> bool:
        """Whether the document is one scene, and names no other file."""
        files = [*self.document.get("buffers", []), *self.document.get("images", [])]
        is_embedded = all(each.get("uri", "data:").startswith("data:") for each in files)
        has_one_scene = len(self.document.get("scenes", [])) == 1 and "nodes" in self.document
        return is_embedded and has_one_scene

    def _triangles(self, primitive: Json) -> Array:
        """As rows of the primitive's own vertices."""
        mode = primitive.get("mode", _TRIANGLES)
        if mode < _TRIANGLES:
            return np.empty((0, 3), np.intp)
        count = self._item("accessors", primitive["attributes"]["POSITION"])["count"]
        if "indices" in primitive:
            corners = self._indices(self._item("accessors", primitive["indices"]))
        else:
            corners = np.arange(count)
        if corners.max(initial=0) >= count:
            raise ValueError("a face names a vertex that its mesh lacks")
        if mode == _TRIANGLES:
            return corners[: len(corners) // 3 * 3].reshape(-1, 3)
        return {_STRIP: faces.strip, _FAN: faces.fan}[mode](corners)

    def _indices(self, accessor: Json) -> Array:
        view = self._item("bufferViews", accessor["bufferView"])
        start = view.get("byteOffset", 0)
        data = self._buffer(view["buffer"])[start : start + view["byteLength"]]
        dtype = _INDEX_TYPES[accessor["componentType"]]
        stored = np.frombuffer(data, dtype, accessor["count"], accessor.get("byteOffset", 0))
        indices = stored.astype(np.intp)
        if sparse := accessor.get("sparse"):
            shared = {"count": sparse["count"], "componentType": accessor["componentType"]}
            rows = self._indices(shared | sparse["indices"])
            indices[rows] = self._indices(shared | sparse["values"])
        return indices

    def _item(self, kind: str, index: int) -> Any:
        if not 0 <= index < len(self.document[kind]):
            raise ValueError(f"there is no entry {index} in {kind}")
        return self.document[kind][index]

    def _placed_primitives(self) -> Iterator[_Placed]:
        """Depth first."""
        from trimesh.exchange.gltf import load_gltf

        reduced, primitives = self._reduced_document()
        stream = io.BytesIO(json.dumps(reduced).encode())
        scene = load_gltf(stream, resolver=self.view_data, skip_materials=True, process=False)
        primitive_named = dict(zip(scene["geometry"], primitives, strict=True))
        # trimesh's own scene graph is not used, as it rounds matrices that are nearly rigid.
        matrices = {scene["base_frame"]: np.eye(4)}
        node = ""
        for edge in scene["graph"]:
            frame = edge["frame_to"]
            if frame in matrices:
                raise ValueError(f"node {frame} has two parents")
            matrices[frame] = matrices[edge["frame_from"]] @ edge["matrix"]
            if frame.isdigit():  # other frames hold the several primitives of the last node
                node = frame
            if name := edge.get("geometry"):
                yield _Placed(primitive_named[name], scene["geometry"][name], node, matrices[node])

    def _reduced_document(self) -> tuple[Json, list[Json]]:
        """The document for trimesh, and the file's primitives in the order that it has them."""
        document = self.document
        nodes = document.get("nodes")
        if nodes and document.get("scenes"):
            roots = self._item("scenes", document.get("scene", 0)).get("nodes", [])
        else:
            nodes = nodes or [{"mesh": index} for index in range(len(document.get("meshes", [])))]
            children = {child for node in nodes for child in node.get("children", [])}
            roots = sorted(set(range(len(nodes))) - children)

        primitives: list[Json] = []
        meshes: list[Json] = []
        reduced_nodes = []
        new_index: dict[int, int] = {}
        for node in nodes:
            keys = ("matrix",) if "matrix" in node else ("translation", "rotation", "scale")
            reduced = {key: node[key] for key in keys if key in node}
            reduced["children"] = node.get("children", [])[::-1]  # trimesh visits the last first
            reduced_nodes.append(reduced)
            listed = self._item("meshes", node["mesh"])["primitives"] if "mesh" in node else []
            listed = [primitive for primitive in listed if "POSITION" in primitive["attributes"]]
            if not listed:
                continue
            if node["mesh"] not in new_index:
                new_index[node["mesh"]] = len(meshes)
                meshes.append({"primitives": [self._reduced_primitive(each) for each in listed]})
                primitives += listed
            reduced["mesh"] = new_index[node["mesh"]]

        check_unpacked(16 * sum(accessor["count"] for accessor in self.accessors))
        return {
            "scenes": [{"nodes": roots[::-1]}],
            "nodes": reduced_nodes,
            "meshes": meshes,
            "accessors": self.accessors,
            "bufferViews": self.views,
            "buffers": [{"uri": uri} for uri in self.view_data],
        }, primitives

    def _wanted_accessors(self, primitive: Json) -> dict[str, Json]:
        return {
            name: self._item("accessors", index)
            for name, index in primitive["attributes"].items()
            if name == "POSITION" or self.hints.whole
        }

    def _reduced_primitive(self, primitive: Json) -> Json:
        """Triangles without faces. trimesh keeps their attributes whose names start with "_"."""
        accessors = self._wanted_accessors(primitive)
        if len({accessor["count"] for accessor in accessors.values()}) > 1:
            raise ValueError("a mesh's attributes differ in length")
        attributes = {}
        for name, accessor in accessors.items():
            sparse = accessor.get("sparse")
            if "bufferView" not in accessor and not (
                sparse and accessor["count"] <= _MOST_SPARSE_ROWS
            ):
                raise ValueError(f"accessor {primitive['attributes'][name]} has no data")
            attributes[f"_data {name}"] = self._add_accessor(accessor)
            if sparse:
                shared = {"count": sparse["count"], "byteOffset": 0}
                rows = shared | {"type": "SCALAR"} | sparse["indices"]
                attributes[f"_rows {name}"] = self._add_accessor(rows)
                values = accessor | shared | sparse["values"]
                attributes[f"_values {name}"] = self._add_accessor(values)
        attributes["POSITION"] = attributes["_data POSITION"]
        return {"mode": _TRIANGLES, "indices": 0, "attributes": attributes}

    def _add_accessor(self, accessor: Json) -> int:
        """Put an accessor and its data into the reduced document, and return its index there."""
        if accessor["count"] < 1 or accessor.get("byteOffset", 0) < 0:
            raise ValueError("an accessor's count or offset is out of range")
        if "bufferView" in accessor:
            view = self._item("bufferViews", accessor["bufferView"])
            start = view.get("byteOffset", 0)
            data = self._buffer(view["buffer"])[start : start + view["byteLength"]]
            if start < 0 or (accessor["count"] - 1) * view.get("byteStride", 0) >= len(data):
                raise ValueError(
                    f"a buffer does not hold the {accessor['count']:,} rows that are declared"
                )
            index = len(self.views)
            self.view_data[str(index)] = data
            self.views.append({"buffer": index, "byteLength": len(data)})
            if view.get("byteStride"):
                self.views[index]["byteStride"] = view["byteStride"]
            accessor = accessor | {"bufferView": index}
        self.accessors.append(accessor)
        return len(self.accessors) - 1

    def _attributes(self, primitive: Json, loaded: Json) -> Attributes:
        """trimesh's arrays for a primitive, with `sparse` and `normalized` applied."""
        arrays = loaded["vertex_attributes"]
        attributes = {}
        for name, accessor in self._wanted_accessors(primitive).items():
            table = arrays[f"_data {name}"].reshape(accessor["count"], -1)
            if accessor.get("sparse"):
                rows = arrays[f"_rows {name}"].ravel()
                table = table.copy()
                table[rows] = arrays[f"_values {name}"].reshape(len(rows), -1)
            if accessor.get("normalized") and table.dtype.kind != "f":
                table = np.maximum(table / np.iinfo(table.dtype).max, -1)
            attributes[name] = table
        return attributes

    def _buffer(self, index: int) -> memoryview:
        if index not in self.buffers:
            uri = self._item("buffers", index).get("uri")
            if uri is None:
                self.buffers[index] = self.binary_chunk
            elif uri.startswith("data:"):
                self.buffers[index] = memoryview(base64.b64decode(uri.partition(",")[2]))
            else:
                self.buffers[index] = memoryview(_read_beside(self.hints.name, unquote(uri)))
        return self.buffers[index]


def _glb_chunks(data: Buffer) -> tuple[bytes, memoryview]:
    """A GLB's JSON and its binary buffer."""
    version, length, json_size = struct.unpack_from("<3I", data, 4)
    if version != 2:
        raise InputError(f"this GLB is version {version}; export it as glTF 2")
    if length > len(data):
        raise InputError(
            f"the file is truncated: it has {len(data):,} of {length:,} bytes; copy it again"
        )
    json_end = 20 + json_size  # the file's header has 12 bytes, and each chunk's has 8
    return data[20:json_end], memoryview(data)[json_end + 8 : length]


def _read_beside(scene_path: str, name: str) -> Buffer:
    """A buffer's file. A scene may name only files in its own folder or below it."""
    relative = os.path.normpath(name.replace("\\", "/"))
    with about(f"its buffer {name[:100]!r}"):
        if scene_path == "-":
            raise InputError("cannot be found from a pipe; name the glTF file, or use GLB")
        if "://" in name or os.path.isabs(relative) or relative.split(os.sep)[0] == "..":
            raise InputError("is outside the glTF's folder; export the scene as GLB")
        path = os.path.join(os.path.dirname(scene_path), relative)
        if not os.path.isfile(path):
            raise InputError("no such file; copy it beside the glTF")
        return read_bytes(path)


def _transformed(attributes: Attributes, matrix: Array) -> Attributes:
    linear, translation = matrix[:3, :3], matrix[:3, 3]
    moved = {"POSITION": attributes["POSITION"] @ linear.T + translation}
    if "NORMAL" in attributes and np.isfinite(matrix).all():
        normals = attributes["NORMAL"] @ np.linalg.pinv(linear)  # the scale may be uneven
        moved["NORMAL"] = normals / np.maximum(lengths(normals), 1e-300)[:, None]
    return attributes | moved


def _concatenated(meshes: list[Attributes]) -> tuple[Attributes, list[str]]:
    """All meshes' attributes, and warnings. A missing attribute is 0, and a missing alpha is 1."""
    attributes = {}
    notes = []
    for name in dict.fromkeys(name for mesh in meshes for name in mesh):
        width = max(mesh[name].shape[1] for mesh in meshes if name in mesh)
        if not all(name in mesh for mesh in meshes):
            notes.append(f"only some meshes have {name[:60]!r}; it is 0 in the others")
        tables = []
        for mesh in meshes:
            table = mesh.get(name, np.zeros((len(mesh["POSITION"]), width), "u1"))
            tables.append(np.pad(table, ((0, 0), (0, width - table.shape[1])), constant_values=1))
        attributes[name] = np.concatenate(tables)
    return attributes, notes


def _as_fields(attributes: Attributes) -> dict[str, Array]:
    fields: dict[str, Array] = {}
    for name, table in attributes.items():
        if name == "COLOR_0" and table.shape[1] >= 3:
            fields |= colour_fields(table)
        elif name == "NORMAL":
            fields |= normal_fields(table.astype("f4"))
        else:
            fields[name.lower()] = table[:, 0] if table.shape[1] == 1 else table
    return fields
