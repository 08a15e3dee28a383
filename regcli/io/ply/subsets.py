"""A PLY's elements, for some of its vertices."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from regcli.core.arrays import Array
from regcli.io.faces import Polygons
from regcli.io.ply.header import Element, Header, Lists
from regcli.io.ply.writing import face_element
from regcli.io.subsets import Kept

_EDGE_ENDS = ("vertex1", "vertex2")
_NO_POLYGONS = Polygons(np.zeros(0, np.intp), np.zeros(0, np.intp))
_GRID_SIZE = re.compile(rb"\s*obj_info\s+num_(cols|rows)\b")


class Content(Header):
    """The header of a file that was read, with its elements' values."""

    def subset(self, kept: Kept) -> Content:
        """Whatever names a vertex gets its new row, or goes with it."""
        elements = [_element(element, self, kept) for element in self.elements]
        comments = self.comments
        if not any(element.name == "range_grid" for element in elements):
            comments = [line for line in comments if not _GRID_SIZE.match(line)]
        return replace(self, comments=comments, elements=elements)


def _element(element: Element, header: Header, kept: Kept) -> Element:
    if element.count == 0:
        return element
    if element is header.vertex():
        # The writer takes the values from the cloud, and only their names from here.
        names = {name: values[:0] for name, values in element.scalars.items()}
        lists = {name: _some_lists(lists, kept.rows) for name, lists in element.lists.items()}
        return Element(element.name, len(kept.rows), element.properties, names, lists)
    if element.name.lower() == "tristrips":  # a strip with gaps is simpler as triangles
        return face_element(kept.faces[1] if element is header.surface else _NO_POLYGONS)
    if corners := element.corners:
        name = next(name for name, lists in element.lists.items() if lists is corners)
        whole, polygons = kept.whole(Polygons(*corners))
        if element.name == "range_grid":  # a row for each cell, which may be empty
            cells = Lists(corners.lengths * whole, polygons.corners)
            return replace(element, lists=element.lists | {name: cells})
        faces = _some_rows(element, np.flatnonzero(whole))
        return replace(faces, lists=faces.lists | {name: Lists(*polygons)})
    if element.scalars.keys() >= set(_EDGE_ENDS):
        ends = {name: kept.renumbered(element.scalars[name]) for name in _EDGE_ENDS}
        rows = np.flatnonzero(np.minimum(*ends.values()) >= 0)
        return _some_rows(replace(element, scalars=element.scalars | ends), rows)
    if element.scalars.keys() >= {"viewportx", "viewporty"}:  # PCL's width and height
        sizes = {"viewportx": len(kept.rows), "viewporty": 1}
        grid = {name: np.full(element.count, size) for name, size in sizes.items()}
        return replace(element, scalars=element.scalars | grid, records=None)
    return element


def _some_rows(element: Element, rows: Array) -> Element:
    scalars = {name: values[rows] for name, values in element.scalars.items()}
    lists = {name: _some_lists(lists, rows) for name, lists in element.lists.items()}
    return Element(element.name, len(rows), element.properties, scalars, lists)


def _some_lists(lists: Lists, rows: Array) -> Lists:
    mask = np.zeros(len(lists.lengths), bool)
    mask[rows] = True
    return Lists(lists.lengths[rows], lists.items[np.repeat(mask, lists.lengths.astype(np.intp))])
