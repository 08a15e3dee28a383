"""Writing a cloud that comes in parts, and need not fit in memory.

Most formats start with a count or a bounding box. So the parts wait in nameless files beside the
output, one for each field.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import IO, Any

import numpy as np

from regcli.core.arrays import Array, blocks, bounds
from regcli.core.cloud import Cloud
from regcli.core.crs import Crs
from regcli.io.clouds import write_cloud
from regcli.io.files import suffix, writing, writing_errors
from regcli.io.ply import parts as ply_parts


class _Column:
    def __init__(self, file: IO[bytes], dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self.file, self.dtype, self.shape = file, dtype, shape
        self.rows = 0

    def takes(self, values: Array) -> bool:
        return values.shape[1:] == self.shape and values.dtype.kind == self.dtype.kind

    def append(self, values: Array) -> None:
        self.file.write(values.astype(self.dtype, copy=False).tobytes())
        self.rows += len(values)

    def mapped(self) -> Array:
        """Its pages leave the process's memory with the last reference to it."""
        shape = self.rows, *self.shape
        if 0 in shape:
            return np.empty(shape, self.dtype)
        self.file.flush()
        return np.asarray(np.memmap(self.file, self.dtype, "r", shape=shape))


class Spool:
    """Keeps the fields that every part has, with the same shape and kind of number."""

    def __init__(self, path: str, files: ExitStack) -> None:
        self._path, self._files = path, files
        self._points = self._column(np.dtype(np.float64), (3,))
        self._fields: dict[str, _Column] | None = None
        self._corners = np.empty((0, 3))
        self._single = True
        self.uneven: set[str] = set()  # the fields that were left out

    def append(self, part: Cloud) -> None:
        if self._fields is None:
            self._fields = {
                name: self._column(values.dtype.newbyteorder("="), values.shape[1:])
                for name, values in part.fields.items()
            }
        for name, column in list(self._fields.items()):
            values = part.fields.get(name)
            if values is None or not column.takes(values):
                self.uneven.add(name)
                self.drop(name)
                continue
            if not np.can_cast(values.dtype, column.dtype):
                column = self._fields[name] = self._widened(column, values.dtype)
            column.append(values)
        self.uneven |= part.fields.keys() - self._fields.keys()
        self._points.append(part.points)
        self._single &= part.single
        if len(part):
            self._corners = np.array(
                bounds(np.vstack([self._corners, *bounds(part.points)[:2]]))[:2]
            )

    def drop(self, name: str) -> bool:
        """Leaves a field out, and says whether it was there."""
        column = (self._fields or {}).pop(name, None)
        if column:
            column.file.close()
        return column is not None

    def write(self, crs: Crs | None, standard_gps_time: bool) -> list[str]:
        """Returns the warnings of `write_cloud`."""
        whole = replace(self._rows(slice(None)), standard_gps_time=standard_gps_time).with_crs(crs)
        if suffix(self._path) != ".ply" or not ply_parts.holds(whole):
            return write_cloud(self._path, whole)
        stored = Cloud(self._corners, single=self._single).storage_type()
        parts = (self._rows(rows) for rows in blocks(len(whole), 1 << 18))
        with writing(self._path) as file:
            ply_parts.write(file, parts, len(whole), stored)
        return []

    def _rows(self, rows: slice) -> Cloud:
        fields = {name: column.mapped()[rows] for name, column in (self._fields or {}).items()}
        return Cloud(self._points.mapped()[rows], fields, single=self._single)

    def _column(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> _Column:
        folder = os.path.dirname(os.path.abspath(self._path))
        return _Column(self._files.enter_context(tempfile.TemporaryFile(dir=folder)), dtype, shape)

    def _widened(self, column: _Column, dtype: np.dtype[Any]) -> _Column:
        wider = self._column(np.promote_types(column.dtype, dtype), column.shape)
        for rows in blocks(column.rows):
            wider.append(column.mapped()[rows])
        column.file.close()
        return wider


@contextmanager
def spooling(path: str) -> Iterator[Spool]:
    with writing_errors(path), ExitStack() as files:
        yield Spool(path, files)
