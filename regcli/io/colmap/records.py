"""What COLMAP's files share: counted records in binary, and counted rows in text."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator

from regcli.core.errors import InputError
from regcli.io.files import Buffer

COUNT = struct.Struct("<Q")
_DECLARED_COUNT = re.compile(r"(?m)^# Number of \w+: (\d{1,19})\b")


def damaged() -> InputError:
    return InputError("this COLMAP file is truncated or damaged; copy it again")


def count_fits(data: Buffer, smallest_record: int) -> bool:
    """Whether `data` starts with a count of records for which it has room."""
    count = int.from_bytes(data[: COUNT.size], "little")
    return 0 < count * smallest_record <= len(data) - COUNT.size


def record_starts(data: Buffer, head_size: int, length: struct.Struct, item_size: int) -> list[int]:
    """Each record is a head, a `length`, and that many items. The last must end the file."""
    starts = []
    offset = COUNT.size
    try:
        for _ in range(COUNT.unpack_from(data)[0]):
            starts.append(offset)
            (items,) = length.unpack_from(data, offset + head_size)
            offset += head_size + length.size + items * item_size
    except (struct.error, OverflowError):
        raise damaged() from None
    if offset != len(data):
        raise damaged()
    return starts


def numbered_rows(content: str) -> Iterator[tuple[int, str]]:
    """The lines that are neither blank nor comments, numbered from 1."""
    for number, line in enumerate(map(str.strip, content.splitlines()), 1):
        if line[:1] not in ("", "#", "\x1a"):
            yield number, line


def count_notes(content: str, found: int) -> tuple[str, ...]:
    """COLMAP ignores the count in its header, and scripts that filter rows leave it stale."""
    declared = _DECLARED_COUNT.search(content[:1024])
    if not declared or int(declared[1]) <= found:
        return ()
    return (f"its header counts {int(declared[1]):,} and it has {found:,}, so it may be truncated",)
