"""Bytes to text, and text to numbers, as editors, spreadsheets and C programs save them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from regcli.core.errors import InputError
from regcli.io import formats, limits
from regcli.io.files import Buffer

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatches

# charset-normalizer breaks a tie by the codec's name, and one accented letter among numbers is
# a tie. So that cp1252 wins those, cp1251 is offered as kz1048, which has the same Russian letters
# and sorts after it. Latin-1 decodes any bytes, so a title in another encoding costs no numbers.
_BYTE_ENCODINGS = ["ascii", "utf_8", "cp1252", "kz1048", "latin_1"]
# These are offered only for data with NUL bytes. Otherwise the library takes some short ASCII
# files that are mostly punctuation, such as ".5\n.5\n", for Chinese in UTF-16.
_UTF16_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be"]
_HEAD_BYTES = 4096

# A number in any locale, perhaps with its thousands grouped.
NUMERAL = re.compile(r"[-+\N{MINUS SIGN}]?[.,]?\d[\d.,' \xa0\u202f]*([eE][-+]?\d+)?")
FRACTION = re.compile(r"[-+]?\d*[.,]\d")  # how a number with decimals starts
# For each decimal mark, a number with its thousands grouped: 1,234.5 and 1.234,5.
GROUPED = {
    ".": re.compile(r"[-+\N{MINUS SIGN}]?[1-9]\d{0,2}([,' \xa0\u202f]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+\N{MINUS SIGN}]?[1-9]\d{0,2}([.' \xa0\u202f]\d{3})+(,\d*)?"),
}
# What a spreadsheet writes for a missing value, in its usual languages, and for its other errors.
# These start with #, but are cells and not comments.
NOT_AVAILABLE = ("#N/A", "#NV", "#NB", "#N/D", "#N/B", "#I/T", "#SAKNAS!", "#PUUTTUU!", "#Н/Д")  # noqa: RUF001
ERROR_VALUE = re.compile(
    rf"(?:{'|'.join(NOT_AVAILABLE)})(?!\w)"
    r"|#(?:DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC|ERROR|WERT|BEZUG|ZAHL|VALEUR|NOMBRE|¡?VALOR)!"
    r"|#(?:NAME|NOM)\?"
)
# A first row like this is a missing or mistyped number, not a title.
_DAMAGED_NUMBER = re.compile(r"(?i)n/?a|null|none|-|\?|[-+~<>$]?[\d.,]+\S{0,3}")
_ACCOUNTING = re.compile(r"\(\d+([.,]\d+)?\)")
# What NumPy's and torch's `repr` put around the rows.
_REPR = re.compile(r"\b(array|tensor)(?=\(\[)|\b(dtype|device)=[\w.:']+")
_WINDOWS_NAN = re.compile(r"(?i)[-+]?(nan\(\w*\)|1\.#(IND|QNAN|SNAN)\d*)")
_WINDOWS_INF = re.compile(r"(?i)([-+]?)1\.#INF\d*")


def decode(data: Buffer) -> str:
    """The text of a file that has been through `detection.unpacked`, and so is not UTF-16."""
    if b"\0" in data[:_HEAD_BYTES]:
        raise InputError("this is neither text nor NPY")
    matches = _decodings(bytes(data), _BYTE_ENCODINGS)
    # The library's best, except that valid UTF-8 always wins: in a very short file, its `best`
    # can be UTF-8 garbled as cp1252.
    return str(max(matches, key=lambda match: match.multi_byte_usage))


def utf16_to_utf8(data: Buffer) -> Buffer:
    """UTF-16 text as UTF-8, for the readers that parse bytes. Other data is returned as it is."""
    head = data[:_HEAD_BYTES]
    signatures = (format.signature for format in formats.TABLE if format.signature)
    if b"\0" not in head or any(re.match(signature, head) for signature in signatures):
        return data
    for match in _decodings(head, _UTF16_ENCODINGS):
        # Binary data can be valid UTF-16 too, but does not come out as rows of numbers.
        if match.bom or _is_mostly_ascii(str(match)):
            return bytes(data).decode(match.encoding, "replace").encode()
    return data


def with_line_feeds(data: Buffer) -> Buffer:
    """`data` with lines that end in a line feed, and are within the limit."""
    limits.check_lines(data)
    if b"\n" not in data[: limits.LONGEST_LINE]:  # old Macs, and Excel on them, use a bare CR
        return bytes(data).replace(b"\r", b"\n")
    return data


def _decodings(data: bytes, encodings: list[str]) -> CharsetMatches:
    """The ways to decode `data`, best first."""
    from charset_normalizer import from_bytes  # binary clouds do not pay for the import

    return from_bytes(
        data,
        cp_isolation=encodings,
        steps=1,  # judge by the start, where the titles and column names are
        threshold=math.inf,  # by the default, rows of numbers have too much punctuation to be text
        preemptive_behaviour=False,  # a comment such as "encoding: ascii" is about something else
    )


def _is_mostly_ascii(text: str) -> bool:
    plain = sum(char.isascii() and (char.isprintable() or char.isspace()) for char in text)
    return plain > 0.8 * len(text)


def decimal_mark(words: Iterable[str]) -> str | None:
    """The decimal mark that most of the numbers among `words` use: "." or ",".

    None if they leave it open: 1,234 may have either, while 0,5 or 1.234,5 settles it.
    """
    numerals = {word for word in words if NUMERAL.fullmatch(word)}
    points = sum(word.count(".") == 1 and not GROUPED[","].fullmatch(word) for word in numerals)
    commas = sum(word.count(",") == 1 and not GROUPED["."].fullmatch(word) for word in numerals)
    if not points and not commas:
        return None
    return "," if commas > points else "."


def number(word: str) -> float | None:
    """None if `word` is not a number with a decimal point."""
    if "_" in word:  # Python would read 1_0 as 10
        return None
    try:
        return float(word.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None


def printf_number(word: str, line: int, format: str) -> float:
    """A number in a format that allows only what C's printf writes, on Windows too."""
    value = number(word)
    if value is not None:
        return value
    if _WINDOWS_NAN.fullmatch(word):
        return math.nan
    if match := _WINDOWS_INF.fullmatch(word):
        return float(f"{match[1]}inf")
    if number(word.replace(",", ".")) is not None and not word.endswith(","):
        raise InputError(
            f"line {line}: {word[:40]!r} has a decimal comma, and {format} needs points; "
            "save it in the C locale"
        )
    raise InputError(
        f"line {line}: {word[:40]!r} is not a number; "
        f"{format} has plain numbers with spaces between them"
    )


def number_rows(text: str, one_column: bool = False) -> list[list[float]]:
    """The numbers on each line, skipping comments, blank lines and titles above the first row.

    With `one_column`, the line `0,5` is one number. Otherwise it is two.
    """
    written = text.splitlines()
    lines = [_without_decoration(line) for line in written]
    numeric_lines = [line for line in lines if line and line[0] in "+-.0123456789"]
    if not _commas_separate(numeric_lines, one_column):
        if one_column:
            _refuse_ambiguous_commas(numeric_lines)
        lines = [line.replace(",", ".") for line in lines]

    rows: list[list[float]] = []
    for index, line in enumerate(lines):
        if not line:
            continue
        words = re.split(r"[\s;,]+", line)
        values = [value for value in map(number, words) if value is not None]
        if len(values) == len(words):
            if bracketed := _ACCOUNTING.search(written[index].partition("#")[0]):
                raise InputError(
                    f"line {index + 1}: {bracketed[0][:40]} may be a spreadsheet's negative "
                    "number; write it with a minus sign, or without the brackets"
                )
            rows.append(values)
        elif (
            rows
            or number(words[0]) is not None
            or _DAMAGED_NUMBER.fullmatch(line)
            or ERROR_VALUE.match(line)
        ):
            bad = next(word for word in words if number(word) is None)
            raise InputError(f"line {index + 1}: {bad[:40]!r} is not a number")
    return rows


def _without_decoration(line: str) -> str:
    """Drop a comment, the brackets and quotes of a printed array, and separators at the ends."""
    start = line.find("#")
    if start >= 0 and not ERROR_VALUE.match(line, start):
        line = line[:start]
    return re.sub(r"[\[\]()\"']", " ", _REPR.sub("", line)).strip(" \t,;\x1a\xa0")


def _commas_separate(lines: list[str], one_column: bool) -> bool:
    """Whether a comma stands between two numbers, rather than within one."""
    with_comma = [line for line in lines if "," in line]
    if not with_comma or any(re.search(r"\.|,\s|,[^\s;]*,", line) for line in lines):
        return True
    has_other_separator = all(re.search(r"[\s;]", line) for line in with_comma)
    return not (one_column or has_other_separator)


def _refuse_ambiguous_commas(lines: list[str]) -> None:
    """Beside 20, 1,500 may be 1.5 or 1500. If every number has a comma, it marks decimals."""
    with_comma = [line for line in lines if "," in line]
    all_numerals = all(NUMERAL.fullmatch(line) for line in with_comma)
    if all_numerals and len(with_comma) < len(lines) and decimal_mark(with_comma) is None:
        raise InputError(
            f"the comma in {with_comma[0]!r} may mark decimals or thousands; save plain numbers"
        )
