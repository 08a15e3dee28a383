"""Numbers in text, as editors, shells, spreadsheets and C programs save them."""

from __future__ import annotations

import codecs
import re

from regcli.core.errors import InputError
from regcli.io.files import Buffer

_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
# A first row like this is a missing or mistyped number, and no title.
_DAMAGED = re.compile(r"(?i)n/?a|null|none|-|\?|[-+~<>$]?[\d.,]+\S{0,3}")
_WINDOWS_NAN = re.compile(r"(?i)[-+]?(nan\(\w*\)|1\.#(IND|QNAN|SNAN)\d*)")
_WINDOWS_INF = re.compile(r"(?i)([-+]?)1\.#INF\d*")


def decode(data: Buffer) -> str:
    raw = bytes(data)
    try:
        if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return raw.decode("utf-16")
        if b"\0" in raw[:4096]:
            raise InputError("this is neither text nor NPY")
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("latin-1")


def number(word: str) -> float | None:
    try:
        return None if "_" in word else float(word.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None


def printed_number(word: str, line: int, format: str) -> float:
    """A word of a format that allows only what C's printf writes, which on Windows has its own NaN and Inf."""
    if (value := number(word)) is not None:
        return value
    if _WINDOWS_NAN.fullmatch(word):
        return float("nan")
    if infinite := _WINDOWS_INF.fullmatch(word):
        return float(f"{infinite[1]}inf")
    if number(word.replace(",", ".")) is not None and word[-1] != ",":
        raise InputError(
            f"line {line}: {word[:40]!r} has a decimal comma, and {format} needs points; save it in the C locale"
        )
    raise InputError(
        f"line {line}: {word[:40]!r} is not a number; {format} has plain numbers with spaces between them"
    )


def number_rows(text: str, one_column: bool = False) -> list[list[float]]:
    """The numbers on each line. Comments, blank lines and titles above the first row are passed over.

    With `one_column`, a comma in a line such as `0,5` is a decimal comma, where otherwise it separates.
    """
    lines = [
        re.sub(r"[\[\]()\"']", " ", line.partition("#")[0]).strip(" \t,;\x1a\xa0")
        for line in text.splitlines()
    ]
    decimal_comma = _has_decimal_commas(
        [line for line in lines if line and line[0] in "+-.0123456789"], one_column
    )
    rows: list[list[float]] = []
    for index, line in enumerate(lines, 1):
        words = (
            re.split(r"[\s;,]+", line.replace(",", ".") if decimal_comma else line) if line else []
        )
        values = [value for word in words if (value := number(word)) is not None]
        if len(values) == len(words):
            rows += [values] if values else []
        elif rows or number(words[0]) is not None or _DAMAGED.fullmatch(line):
            bad = next(word for word in words if number(word) is None)
            raise InputError(f"line {index}: {bad[:40]!r} is not a number")
    return rows


def _has_decimal_commas(lines: list[str], one_column: bool) -> bool:
    with_comma = [line for line in lines if "," in line]
    if not with_comma or any("." in line or re.search(r",\s|,[^\s;]*,", line) for line in lines):
        return False
    if not one_column:
        return all(re.search(r"[\s;]", line) for line in with_comma)
    if all(_GROUPED.fullmatch(line) for line in with_comma) and len(with_comma) < len(lines):
        raise InputError(
            f"the comma in {with_comma[0]!r} may mark decimals or thousands; save plain numbers"
        )
    return True
