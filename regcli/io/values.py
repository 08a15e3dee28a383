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

_USUAL_KEYS = ("weights", "weight", "conf", "confidence", "world_points_conf", "depth_conf", "w")
_TITLES = re.compile(rf"(?i)\b({'|'.join(_USUAL_KEYS)})\b")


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
            values = archive.load(archive.choose(key, _USUAL_KEYS, archive.keys))
        else:
            values = _from_text(data, key)
        if values.dtype.kind not in "fiub":
            raise InputError(f"expected real numbers, and the array holds {values.dtype}")
        return values


def _from_text(data: Buffer, key: str | None) -> Array:
    """One number to a line, one line of numbers, or the column of a table that `key` or a usual name picks."""
    check_lines(data)
    content = text.decode(data)
    lines = [
        line
        for line in content[:4096].splitlines()
        if line.strip(' \t,;"') and not line.lstrip().startswith("#")
    ]
    titled = next(
        (
            line
            for line in lines[:20]
            if _TITLES.search(line) and re.search(r"\w\W*[,;\t]\W*\w|^\W*,", line)
        ),
        None,
    )
    if key is not None or titled:
        table = Table(data, _USUAL_KEYS)
        usual = {column for name in _USUAL_KEYS if (column := table.find(name)) is not None}
        if key is not None:
            numbered = key in map(str, range(1, len(table.names) + 1))
            return table.column(int(key) - 1 if numbered else key)
        if len(usual) == 1:
            return table.column(usual.pop())
    if lines and re.fullmatch(r"(?i)\W*(id|index|row)\W*", lines[0]):
        raise InputError(
            f"the only column is {lines[0].strip()!r}, which numbers the rows; add the column of weights"
        )
    rows = text.number_rows(content, one_column=True)
    if len(rows) > 1 and (wide := next((row for row in rows if len(row) > 1), None)):
        raise InputError(
            f"a line has {len(wide)} numbers; give one number to a line, or name the column as FILE:NAME or FILE:2"
        )
    return np.array(rows)


def write_values_as_text(file: BinaryIO, values: Array, title: str | None) -> None:
    if title:
        file.write(f"{title}\n".encode())
    for rows in blocks(len(values)):
        file.write("".join([f"{value:.9g}\n" for value in values[rows].tolist()]).encode())
