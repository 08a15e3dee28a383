"""Some rows of a cloud, with their fields, their faces and their format's own records.

A mapped file is read a block at a time, and its pages are given back.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np

from regcli.core.arrays import Array, blocks
from regcli.core.cloud import Cloud
from regcli.core.selection import Selection, Sieve
from regcli.io import faces
from regcli.io.files import release_pages


class Kept:
    """The rows to keep of a cloud. A `Cloud.native` that depends on rows has `subset(kept)`."""

    def __init__(self, cloud: Cloud, rows: Array) -> None:
        self.rows = rows  # ascending
        self._cloud = cloud
        self._taken: dict[int, tuple[Array, Array]] = {}

    def take(self, values: Array) -> Array:
        """One array gives one result, as writers tell unchanged fields by their identity."""
        if id(values) not in self._taken:
            taken = np.empty((len(self.rows), *values.shape[1:]), values.dtype)
            for block in blocks(len(values), 1 << 18):
                first, last = np.searchsorted(self.rows, [block.start, block.stop])
                if first < last:
                    taken[first:last] = values[self.rows[first:last]]
                    release_pages(values)
            self._taken[id(values)] = values, taken
        return self._taken[id(values)][1]

    @cached_property
    def _new_rows(self) -> Array:
        new_rows = np.full(len(self._cloud) + 1, -1)
        new_rows[self.rows] = np.arange(len(self.rows))
        return new_rows

    def renumbered(self, rows: Array) -> Array:
        """Where these rows are afterwards; -1 for those that are dropped, or never were."""
        return self._new_rows[rows.astype(np.intp).clip(-1, len(self._cloud))]

    def whole(self, polygons: faces.Polygons) -> tuple[Array, faces.Polygons]:
        """A mask of the polygons that keep every corner, and those with their new rows."""
        sizes, corners = polygons.sizes.astype(np.intp), self.renumbered(polygons.corners)
        whole = np.ones(len(sizes), bool)
        whole[np.repeat(np.arange(len(sizes)), sizes)[corners < 0]] = False
        corners = corners[np.repeat(whole, sizes)].astype(polygons.corners.dtype)
        return whole, faces.Polygons(polygons.sizes[whole], corners)

    @cached_property
    def faces(self) -> tuple[Array, faces.Polygons]:
        """`whole`, for the cloud's faces."""
        return self.whole(faces.polygons(self._cloud))


def selected_rows(points: Array, selection: Selection) -> Array:
    """Ascending. Raises `InputError` if there are none."""
    sieve = Sieve(selection)
    rows = []
    for block in blocks(len(points), 1 << 18):
        rows.append(block.start + sieve.passing(points[block]))
        release_pages(points)
    sieve.check()
    return np.concatenate(rows)


def select(cloud: Cloud, selection: Selection) -> Cloud:
    return subset(cloud, selected_rows(cloud.points, selection)) if selection else cloud


def subset(cloud: Cloud, rows: Array) -> Cloud:
    """These ascending rows, as a plain list. A face stays if all its corners do."""
    if len(rows) == len(cloud):
        return cloud
    kept = Kept(cloud, rows)
    part = replace(
        cloud,
        points=kept.take(cloud.points),
        fields={name: kept.take(values) for name, values in cloud.fields.items()},
        grid=(),
        native=cloud.native.subset(kept) if hasattr(cloud.native, "subset") else cloud.native,
        faces=None,
        unmoved=cloud.unmoved and (kept.take(cloud.unmoved[0]), cloud.unmoved[1]),
        filtered=cloud.filtered + len(cloud) - len(rows),
    )
    if cloud.faces is None:
        return part
    whole, polygons = kept.faces
    if lost := np.count_nonzero(~whole):
        note = f"{lost:,} of {len(whole):,} faces are left out, as they lost a corner"
        part = replace(part, notes=(*part.notes, note))
    if not whole.any():
        return replace(part, native_parts=faces.parts_without_faces(part))
    return faces.with_polygons(part, *polygons)
