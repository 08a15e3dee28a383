"""Writing a text cloud, with every number in its shortest exact form."""

from __future__ import annotations

import re
from typing import BinaryIO

import numpy as np

from regcli.core.arrays import Array, blocks
from regcli.core.cloud import Cloud
from regcli.io.delimited.columns import Layout

_TRIPLES = {"colors": ("red", "green", "blue"), "normals": ("nx", "ny", "nz")}
_PTS = ("x", "y", "z", "intensity", "red", "green", "blue")


def write(file: BinaryIO, cloud: Cloud, format: str) -> list[str]:
    layout = cloud.native if isinstance(cloud.native, Layout) else Layout({}, list("xyz"), [], " ")
    columns, lost = _columns(cloud)
    separator = layout.separator if format != "csv" or layout.separator in ",;" else ","
    comments = [f"# {line}" for line in layout.comments]
    if format == "pts":
        if coloured := all(name in columns for name in _PTS[4:]):
            columns.setdefault("intensity", np.zeros(len(cloud), np.uint8))
        order = [name for name in _PTS[: 7 if coloured else 4] if name in columns]
        lost += [name for name in columns if name not in order] + ["comments"] * bool(comments)
        separator, head = " ", [str(len(cloud))]
    else:
        # Other programs take the first three columns of an XYZ for the coordinates, whatever its header says.
        order = list(
            dict.fromkeys([*(layout.order if format == "csv" else "xyz"), *layout.order, *columns])
        )
        order = [name for name in order if name in columns]
        titles = separator.join(_cell(layout.titles.get(name, name), separator) for name in order)
        bare = isinstance(cloud.native, Layout) and not layout.titles and order == layout.order
        head = comments + (
            [titles] if format == "csv" else [] if bare or len(order) == 3 else [f"# {titles}"]
        )
    file.write("".join(line + "\n" for line in head).encode(errors="backslashreplace"))
    for rows in blocks(len(cloud), 1 << 14):
        cells = zip(*(_words(columns[name][rows], separator) for name in order), strict=True)
        file.write(("\n".join(map(separator.join, cells)) + "\n").encode(errors="backslashreplace"))
    return lost


def _columns(cloud: Cloud) -> tuple[dict[str, Array], list[str]]:
    points = cloud.points.astype(cloud.storage_type(), copy=False)
    columns, lost = (
        dict(zip("xyz", points.T, strict=True)),
        [] if isinstance(cloud.native, Layout) else list(cloud.native_parts),
    )
    for name, values in cloud.fields.items():
        table = values.reshape(len(values), -1)
        names = [name] if table.shape[1] == 1 else [f"{name}_{k}" for k in range(table.shape[1])]
        names = list(_TRIPLES.get(name.lower(), names)) if table.shape[1] == 3 else names
        if values.dtype.kind in "fiubU" and not columns.keys() & names:
            columns |= dict(zip(names, table.T, strict=True))
        else:
            lost.append(name)
    return columns, lost


def _words(values: Array, separator: str) -> list[str]:
    if values.dtype.kind == "U":
        return [_cell(value, separator) for value in values.tolist()]
    if values.dtype.kind == "f" and values.dtype.itemsize < 8:
        return list(map(str, values))
    return list(map(repr, (values.view(np.uint8) if values.dtype == bool else values).tolist()))


def _cell(text: str, separator: str) -> str:
    """Text that stays one cell, and that a spreadsheet does not run as a formula."""
    text = re.sub(r"[\r\n]+", " ", text)
    text = "'" + text if re.match(r"\s*[=@]|\s*[+-](?![\d.]*\s*$)", text) else text
    plain = (
        not re.search(r'["#]|^\s|^//', text)
        and separator not in text
        and (text or separator != " ")
    )
    return text if plain else '"' + text.replace('"', '""') + '"'
