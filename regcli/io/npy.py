"""NumPy's NPY, read in place. Pickles are never loaded."""

from __future__ import annotations

import io
import math
import warnings
from typing import IO, Any, BinaryIO, Literal, NamedTuple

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
_VALUES_PER_WRITE = 1 << 20


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    length: int  # of the header, in bytes

    @property
    def data_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(file: IO[bytes]) -> Header:
    head = io.BytesIO(file.read(_LONGEST_HEADER))
    try:
        with warnings.catch_warnings(action="ignore"):
            major_version, _ = npy_format.read_magic(head)
            if major_version == 1:
                described = npy_format.read_array_header_1_0(head, _LONGEST_HEADER)
            else:
                described = npy_format.read_array_header_2_0(head, _LONGEST_HEADER)
            header = Header(*described, length=head.tell())
            if major_version == 3 and (names := header.dtype.names):  # which are in UTF-8
                header.dtype.names = tuple(name.encode("latin-1").decode() for name in names)
    except Exception:  # the header is a Python literal, whose parser raises many kinds
        raise InputError("the NPY header is damaged or truncated; copy the file again") from None
    if not all(0 <= size < 1 << 48 for size in header.shape) or header.dtype.shape:
        raise InputError(f"the NPY header is damaged: it gives the shape {header.shape}")
    return header


def check_size(header: Header, size: int) -> None:
    """Refuse a file of `size` bytes unless it holds exactly the plain array that it declares."""
    if header.dtype.hasobject:
        raise InputError(
            "it holds a pickle, which could run code when loaded; save the plain array with "
            "numpy.save"
        )
    found = size - header.length
    if found < header.data_bytes:
        raise InputError(
            f"the file is truncated: shape {header.shape} needs {header.data_bytes:,} bytes and "
            f"{found:,} follow the header; copy it again"
        )
    if found > header.data_bytes:
        raise InputError(
            "there is more data than the header declares; if several arrays were saved, use an NPZ"
        )


def parse(data: Buffer | memoryview) -> Array:
    """The array, as a view of `data`."""
    header = read_header(io.BytesIO(data[:_LONGEST_HEADER]))
    check_size(header, len(data))
    order: Literal["C", "F"] = "F" if header.fortran else "C"
    try:
        return np.ndarray(header.shape, header.dtype, data, header.length, order=order)
    except ValueError as error:
        raise InputError(f"the NPY header is damaged: {error}") from None


def read(data: Buffer, hints: Hints) -> Cloud:
    return cloud_from_array(parse(data), "npy")


def write_array(file: IO[bytes], array: Array, dtype: np.dtype[Any] | None = None) -> None:
    """Like `numpy.save`, but it converts to `dtype` a block at a time, and works on pipes."""
    dtype = dtype or array.dtype
    header = {
        "descr": npy_format.dtype_to_descr(dtype),
        "fortran_order": False,
        "shape": array.shape,
    }
    npy_format.write_array_header_1_0(file, header)
    rows = np.atleast_1d(array)
    rows_per_write = max(_VALUES_PER_WRITE * len(rows) // max(rows.size, 1), 1)
    for block in blocks(len(rows), rows_per_write):
        file.write(rows[block].astype(dtype).tobytes())


def write(file: BinaryIO, cloud: Cloud, variant: str | None) -> list[str]:
    if variant == "records":
        return [*_write_records(file, cloud), *cloud.native_parts]
    write_array(file, cloud.points, cloud.storage_type())
    return [*cloud.fields, *cloud.native_parts]


def _write_records(file: BinaryIO, cloud: Cloud) -> list[str]:
    """Returns the fields left out: those named like a coordinate, and those that need a pickle."""
    columns = dict(zip("xyz", cloud.points.astype(cloud.storage_type(), copy=False).T, strict=True))
    lost = [
        name
        for name, values in cloud.fields.items()
        if not name or name.lower() in columns or values.dtype.hasobject
    ]
    columns |= {name: values for name, values in cloud.fields.items() if name not in lost}
    dtype = np.dtype([(name, values.dtype, values.shape[1:]) for name, values in columns.items()])
    records = np.empty(len(cloud), dtype)
    for name, values in columns.items():
        records[name] = values
    with warnings.catch_warnings(action="ignore"):  # that names beyond Latin-1 need NumPy 1.17
        np.save(file, records)
    return lost
