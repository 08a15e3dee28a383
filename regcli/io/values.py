"""One number per row: weights and confidence maps in, residuals out."""

from __future__ import annotations

import re
from typing import BinaryIO

import numpy as np

from regcli.core.arrays import Array, blocks
from regcli.core.errors import InputError
from regcli.io import npy, text
from regcli.io.detection import unpacked
from regcli.io.files import Buffer, PathLike, about, read_bytes, split_key
from regcli.io.limits import check_lines
from regcli.io.table import Table

_USUAL_NAMES = ("weights", "weight", "conf", "confidence", "world_points_conf", "depth_conf", "w")
_USUAL_NAME = re.compile(rf"(?i)\b({'|'.join(_USUAL_NAMES)})\b")
_SEVERAL_CELLS = re.compile(r"\w\W*[,;\t]\W*\w|^\W*,")
_INDEX_NAME = re.compile(r"(?i)\W*(id|index|row)\W*")


def read_values(path: PathLike) -> Array:
    """From NPY or NPZ in any shape, or from text."""
    file, key = split_key(path)
    with about(path):
        data = unpacked(read_bytes(file))
        if data[:6] == npy.MAGIC:
            values = npy.parse(data)
        elif data[:2] == b"PK":
            from regcli.io.npz import Archive

            archive = Archive(data)
            values = archive.load(archive.choose(key, _USUAL_NAMES, archive.keys))
        else:
            values = _from_text(data, key)
        if values.dtype.kind not in "fiub":
            raise InputError(f"expected real numbers, and the array holds {values.dtype}")
        return values


def _from_text(data: Buffer, key: str | None) -> Array:
    """One number to a line, one line of numbers, or a table's column by `key` or a usual name."""
    check_lines(data)
    content = text.decode(data)
    if key is not None:
        table = Table(data, _USUAL_NAMES)
        column_numbers = [str(index + 1) for index in range(len(table.names))]
        return table.column(int(key) - 1 if key in column_numbers else key)

    first_lines = [
        line
        for line in content[:4096].splitlines()
        if line.strip(' \t,;"') and not line.lstrip().startswith("#")
    ]
    if any(_USUAL_NAME.search(line) and _SEVERAL_CELLS.search(line) for line in first_lines[:20]):
        table = Table(data, _USUAL_NAMES)
        columns = {column for column in map(table.find, _USUAL_NAMES) if column is not None}
        if len(columns) == 1:
            return table.column(columns.pop())
    if first_lines and _INDEX_NAME.fullmatch(first_lines[0]):
        raise InputError(
            f"the only column is {first_lines[0].strip()!r}, which numbers the rows; "
            "add the column of weights"
        )

    rows = text.number_rows(content, one_column=True)
    wide_row = next((row for row in rows if len(row) > 1), None)
    if wide_row and len(rows) > 1:
        raise InputError(
            f"a line has {len(wide_row)} numbers; "
            "give one number to a line, or name the column as FILE:NAME or FILE:2"
        )
    return np.array(rows)


def write_values_as_text(file: BinaryIO, values: Array, title: str | None) -> None:
    if title:
        file.write(f"{title}\n".encode())
    for rows in blocks(len(values)):
        lines = [f"{value:.9g}\n" for value in values[rows].tolist()]
        file.write("".join(lines).encode())
