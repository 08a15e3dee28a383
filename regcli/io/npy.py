"""NumPy's NPY, read in place. Pickles are never loaded."""

from __future__ import annotations

import io
import math
import warnings
from typing import IO, Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from regcli.core.arrays import Array, blocks
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.io.arrays import cloud_from_array
from regcli.io.files import Buffer
from regcli.io.hints import Hints

MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 1 << 16


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    length: int

    @property
    def data_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(file: IO[bytes]) -> Header:
    head = io.BytesIO(file.read(_LONGEST_HEADER))
    try:
        with warnings.catch_warnings(action="ignore"):
            first = npy_format.read_magic(head)[0] == 1
            read = npy_format.read_array_header_1_0 if first else npy_format.read_array_header_2_0
            header = Header(*read(head, _LONGEST_HEADER), head.tell())
    except Exception:  # the header is a Python literal, whose parser raises many kinds
        raise InputError("the NPY header is damaged or truncated; copy the file again") from None
    if not all(0 <= size < 1 << 48 for size in header.shape) or header.dtype.shape:
        raise InputError(f"the NPY header is damaged: it gives the shape {header.shape}")
    return header


def check_size(header: Header, size: int) -> None:
    if header.dtype.hasobject:
        raise InputError(
            "it holds a pickle, which could run code when loaded; save the plain array with numpy.save"
        )
    if (found := size - header.length) < header.data_bytes:
        raise InputError(
            f"the file is truncated: shape {header.shape} needs {header.data_bytes:,} bytes and {found:,} follow the "
            "header; copy it again"
        )
    if found > header.data_bytes:
        raise InputError(
            "there is more data than the header declares; if several arrays were saved, use an NPZ"
        )


def parse(data: Buffer) -> Array:
    header = read_header(io.BytesIO(data[:_LONGEST_HEADER]))
    check_size(header, len(data))
    try:
        return np.ndarray(
            header.shape, header.dtype, data, header.length, order="F" if header.fortran else "C"
        )
    except ValueError as error:
        raise InputError(f"the NPY header is damaged: {error}") from None


def read(data: Buffer, hints: Hints) -> Cloud:
    return cloud_from_array(parse(data), "npy")


def write_array(file: IO[bytes], array: Array, dtype: np.dtype[Any] | None = None) -> None:
    """Converts a block at a time, and works on pipes."""
    dtype = dtype or array.dtype
    header = {
        "descr": npy_format.dtype_to_descr(dtype),
        "fortran_order": False,
        "shape": array.shape,
    }
    npy_format.write_array_header_1_0(file, header)
    rows = np.atleast_1d(array)
    for some in blocks(len(rows), max((1 << 20) * len(rows) // max(rows.size, 1), 1)):
        file.write(rows[some].astype(dtype).tobytes())


def write(file: BinaryIO, cloud: Cloud, encoding: str | None) -> list[str]:
    write_array(file, cloud.points, cloud.storage_type())
    return [*cloud.fields, *cloud.native_parts]
