"""One number per row: weights and confidence maps in, residuals out."""

from __future__ import annotations

from typing import BinaryIO

import numpy as np

from regcli.core.arrays import Array, blocks
from regcli.core.errors import InputError
from regcli.io import npy, text
from regcli.io.files import PathLike, about, read_bytes, split_key

_USUAL_KEYS = ("weights", "weight", "conf", "confidence", "world_points_conf", "depth_conf")


def read_values(path: PathLike) -> Array:
    """From NPY or NPZ in any shape, or from text with one number on each line."""
    file, key = split_key(path)
    with about(path):
        data = read_bytes(file)
        if data[:6] == npy.MAGIC:
            values = npy.parse(data)
        elif data[:2] == b"PK":
            from regcli.io.npz import Archive

            archive = Archive(data)
            values = archive.load(archive.choose(key, _USUAL_KEYS, archive.keys))
        else:
            rows = text.number_rows(text.decode(data), one_column=True)
            if len(rows) > 1 and (wide := next((row for row in rows if len(row) > 1), None)):
                raise InputError(f"expected one number on each line, and a line has {len(wide)}")
            values = np.array(rows)
        if values.dtype.kind not in "fiub":
            raise InputError(f"expected real numbers, and the array holds {values.dtype}")
        return values


def write_values_as_text(file: BinaryIO, values: Array, title: str | None) -> None:
    if title:
        file.write(f"{title}\n".encode())
    for rows in blocks(len(values)):
        file.write("".join([f"{value:.9g}\n" for value in values[rows].tolist()]).encode())
