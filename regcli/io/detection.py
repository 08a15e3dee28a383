"""Unpacking a file's bytes, and telling which format they are in.

The content decides. The file's name counts only where the content cannot tell.
"""

from __future__ import annotations

import codecs
import gzip
import re
import zlib

from regcli.core.errors import InputError
from regcli.io import formats, text
from regcli.io.files import Buffer, BufferFile, suffix
from regcli.io.foreign import refuse_foreign
from regcli.io.limits import check_unpacked

_GZIP_MAGIC = b"\x1f\x8b\x08"
_CONTROL_CHARACTERS = bytes([*range(0x09), *range(0x0E, 0x1A), *range(0x1C, 0x20)])
# The high bytes of a float32 that is zero, or from 1e-9 to 1e6 in size.
_PLAUSIBLE_HIGH_BYTES = bytes(sign | bits for sign in (0, 0x80) for bits in (0, *range(0x30, 0x4A)))


def unpacked(data: Buffer) -> Buffer:
    """The content of gzip data, or the data itself. UTF-16 text becomes UTF-8."""
    if data[:3] == _GZIP_MAGIC:
        data = _gunzip(data)
    # A lidar scan need not wait for the text decoder's import. UTF-16 numbers are half NULs.
    head = data[:4096]
    if 3 * head.count(0) < len(head) and _is_float32_rows(data):
        return data
    return text.utf16_to_utf8(data)


def _gunzip(data: Buffer) -> bytes:
    parts = []
    size = 0
    try:
        with gzip.open(BufferFile(data)) as file:
            while part := file.read(1 << 24):
                size += len(part)
                check_unpacked(size)
                parts.append(part)
    except EOFError:
        raise InputError("the gzip data is truncated; copy the file again") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"the gzip data is damaged ({error}); copy the file again") from None
    if size == 0:
        raise InputError("the gzip data is empty; check the step that made it")
    return b"".join(parts)


def detect(data: Buffer, name: str) -> str:
    """The name of the module in `regcli.io` that reads `data`."""
    head = data[:8192].removeprefix(codecs.BOM_UTF8)
    for format in formats.TABLE:
        if format.signature and re.match(format.signature, head):
            return format.module
    if _is_binary_stl(data):
        return formats.BY_NAME["stl"].module
    refuse_foreign(head)

    extension = suffix(name)
    named = formats.BY_NAME.get(extension.removeprefix("."))
    if named and named.by_extension:
        return named.module
    if _count(_CONTROL_CHARACTERS, head) <= len(head) // 500:
        for format in formats.TABLE:
            if format.text_pattern and re.search(format.text_pattern, head):
                return format.module
        return formats.BY_NAME["txt"].module
    refuse_foreign(name=name)
    if extension == ".bin" or _is_float32_rows(data):
        return formats.BY_NAME["bin"].module
    if named and named.signature:
        raise InputError(
            f"this is named {extension} but starts with {head[:12]!r}, so it is damaged or not a "
            "cloud"
        )
    raise InputError(
        f"the content (it starts with {head[:12]!r}) is none of {formats.readable_titles()}"
    )


def _is_binary_stl(data: Buffer) -> bool:
    """STL has no signature, but its 84-byte header ends with a count of 50-byte triangles."""
    triangles = int.from_bytes(data[80:84], "little")
    return triangles > 0 and len(data) == 84 + 50 * triangles


def _is_float32_rows(data: Buffer) -> bool:
    """Whether this is whole rows of 4 or 5 float32, nearly all zero or from 1e-9 to 1e6 in size."""
    if len(data) % 16 and len(data) % 20:
        return False
    high_bytes = data[3:4096:4]  # the sign, and seven bits of the exponent
    if len(high_bytes) <= 30 or not any(high_bytes):
        return False
    return _count(_PLAUSIBLE_HIGH_BYTES, high_bytes) >= 0.99 * len(high_bytes)


def _count(wanted: bytes, data: bytes) -> int:
    """How many bytes of `data` are among the `wanted`."""
    return len(data) - len(data.translate(None, wanted))
