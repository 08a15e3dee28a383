"""How much a reader accepts. docs/formats.md states these."""

from __future__ import annotations

import os

from regcli.core.errors import InputError
from regcli.io.files import Buffer

LONGEST_HEADER = 1 << 20
LONGEST_LINE = 1 << 20
MOST_FIELDS = 4096
DEFLATE_RATIO = 1100  # the most that deflate can expand, with a margin
_UNPACKED_GB = 16.0


def check_lines(data: Buffer) -> None:
    """Refuse text with a line that is far over the limit, without reading most of it."""
    for start in range(0, len(data) - LONGEST_LINE, LONGEST_LINE):
        stop = start + LONGEST_LINE
        if data.find(b"\n", start, stop) < 0 and data.find(b"\r", start, stop) < 0:
            raise InputError(
                f"a line is over the limit of {LONGEST_LINE >> 20} MiB; put each point on its own "
                "line"
            )


def check_unpacked(size: int) -> None:
    """Refuse compressed data that unpacks to more than the limit, before that memory is taken."""
    try:
        limit = float(os.environ.get("REGCLI_MAX_UNPACKED_GB") or _UNPACKED_GB)
    except ValueError:
        raise InputError("REGCLI_MAX_UNPACKED_GB must be a number") from None
    if size > limit * 1e9:
        raise InputError(
            f"the data unpacks to more than the limit of {limit:g} GB; if that is right, raise "
            "REGCLI_MAX_UNPACKED_GB"
        )
