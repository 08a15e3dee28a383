"""Which form of poses a text holds, if any, and its poses."""

from __future__ import annotations

import re
from contextlib import suppress

import numpy as np

from regcli.core.errors import InputError
from regcli.core.trajectory import Trajectory
from regcli.io import limits, text
from regcli.io.colmap import images
from regcli.io.files import Buffer
from regcli.io.poses import documents, g2o, stacked, tables
from regcli.io.poses.found import Guess, Unusable
from regcli.io.poses.layouts import columns

_HEAD_BYTES = 1 << 16
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\{\s*"|\[)')
_WORD = re.compile(rb"[^\s,;|]+")


def guess(data: Buffer, decimal: str | None = None) -> Guess | None:
    """Reads the first lines only, so that a large cloud is not parsed twice."""
    head = data[:_HEAD_BYTES]
    if b"\0" in head:
        return None
    if _JSON_START.match(head) and (found := documents.parse(text.decode(data))):
        return Guess(found.format)
    lines = head.splitlines()
    if len(data) > _HEAD_BYTES and len(lines) > 1:
        lines.pop()  # it may be cut short
    width = max((len(_WORD.findall(line)) for line in lines[:200] + lines[-20:]), default=0)
    if width < 4:
        return None
    if g2o.is_graph(head):
        return Guess("g2o")
    if images.is_text(head):
        return Guess("colmap")

    rows = _first_rows(lines, decimal)
    if len(data) <= _HEAD_BYTES and len(set(map(len, rows))) == 1:
        stacked.refuse_transform(np.array(rows))
    return stacked.guess(rows) or (tables.guess(lines, decimal) if width >= 7 else None)


def _first_rows(lines: list[bytes], decimal: str | None) -> stacked.Rows:
    # Fewer lines after a failure, so that a damaged row does not hide what the file is.
    for count in (200, 40, 10):
        with suppress(InputError):
            return stacked.number_rows(b"\n".join(lines[:count]), decimal)
    with suppress(InputError):
        table = tables.DamagedTable(b"\n".join(lines[:200]), (), decimal)
        if len(table.names) == 4 and not table.named:
            return columns(table, range(4)).tolist()
    return []


def parse(data: Buffer, format: str | None, decimal: str | None) -> Trajectory:
    """`format` is the one that the user named, if any."""
    may_be_json = format in (None, "nerf", "matrices") and _JSON_START.match(data[:_HEAD_BYTES])
    if may_be_json and (found := documents.parse(text.decode(data))):
        return found
    guessed = None if format else guess(data, decimal)
    form = guessed.format if guessed else format
    if form in ("nerf", "array"):
        what = "JSON with a list of 'frames'" if form == "nerf" else "an NPY file"
        raise Unusable(f"this is not {what}; name another format, or none")
    if form == "colmap":
        return images.parse_text(text.decode(data))
    if form == "g2o":
        return g2o.parse(text.decode(data))
    if form in ("matrices", "log"):
        limits.check_lines(data)
        return stacked.parse(stacked.number_rows(data, decimal))
    return tables.parse(data, format, decimal)
