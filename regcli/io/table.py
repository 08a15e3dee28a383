"""Delimited text with named columns of numbers, as programs and spreadsheets save it.

Every line below the header is a row, blank or a `#` comment; a row that cannot be read is an error that names its
line. Titles above the header are reported in `Table.notes`. Columns that nobody asks for may hold text.
"""

from __future__ import annotations

import csv
import functools
import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.io import text
from regcli.io.detection import unpacked
from regcli.io.files import Buffer

_SAMPLED_LINES = 1000  # the separator, the header and the decimal mark are read from these
_SEPARATORS = ("\t", ";", ",", "|", " ")  # the last stands for any run of white space
_BLANK = ' \t\xa0,;|"\x1a\ufeff'
_DIGITS = "0123456789-+."  # a line that starts with one is no comment
_MISSING = ("", "na", "n/a", "#n/a", "<na>", "null", "none", "?", ".", "-")
_WORDS = dict.fromkeys(_MISSING, np.nan) | {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_COMMENT = re.compile(
    r"\s*(#(?!N/A|DIV/0!|VALUE!|REF!|NUM!|NAME\?|NULL!|##+[,;\t])|//|```|sep=.\s*$)"
)
_SUMMARY = re.compile(r"\W*(grand |sub)?(totals?|sum|mean|average)\b", re.IGNORECASE)
_UNIT = re.compile(r"[(\[][^\d]*[)\]]|[mck]?m|met(er|re)s?|ft|in|m?s|deg|rad|%|-|", re.IGNORECASE)
_NUMERAL = re.compile(r"[-+\N{MINUS SIGN}]?[.,]?\d[\d.,' \xa0\u202f]*([eE][-+]?\d+)?")
_GROUPED = {
    mark: re.compile(
        rf"[-+\N{{MINUS SIGN}}]?[1-9]\d{{0,2}}([{other}' \xa0\u202f]\d{{3}})+([{mark}]\d*)?"
    )
    for mark, other in (".,", ",.")
}


def key(name: str) -> str:
    """What counts in a name: not its case, spacing or punctuation, nor a unit in brackets after it."""
    return re.sub(r"(?<=\w)\s+[(\[].*[)\]]\s*$|[\s_.\-\"']", "", name).casefold()


def key_without_unit(name: str) -> str:
    """`key`, also where the brackets follow with no space."""
    return key(re.sub(r"\s*[(\[].*[)\]]\s*$", "", name))


def matches(names: Sequence[str], name: str) -> list[int]:
    """The places of exactly this name, else of those with its `key`."""
    exact = [index for index, own in enumerate(names) if own == name]
    return exact or [index for index, own in enumerate(names) if key(own) == key(name)]


class Table:
    """`names` are the header's, or "1", "2", ... where `named` is false.

    `usual` names tell the header from titles around it. `decimal` is "." or ",", for numbers that leave it open.
    """

    def __init__(
        self, data: Buffer, usual: Collection[str] = (), decimal: str | None = None
    ) -> None:
        lines = _decode(data).replace("\r\n", "\n").replace("\r", "\n").split("\n")
        filled = [index for index, line in enumerate(lines) if line.lstrip(_BLANK)]
        sample = [lines[index] for index in filled[:_SAMPLED_LINES]]
        self.separator = _separator([line for line in sample if not _COMMENT.match(line)])
        header, first = _find_header(sample, self.separator, {key(name) for name in usual})
        cells = _cells(sample[first if header is None else header], self.separator)
        self.named = header is not None
        self.names = cells if self.named else [str(column + 1) for column in range(len(cells))]
        units = (
            self.named
            and first + 1 < len(sample)
            and _is_units(_cells(sample[first], self.separator))
        )
        first += units

        self._indices = [
            i for i in filled[first:] if lines[i][0] in _DIGITS or not _COMMENT.match(lines[i])
        ]
        self._lines = [lines[index] for index in self._indices]
        self.notes = [
            f"line {index + 1} is taken for a title: {line.strip(_BLANK)[:60]!r}"
            for index, line in zip(
                filled, sample[: first if header is None else header], strict=False
            )
            if not _COMMENT.match(line)
        ]
        self.notes += [
            f"line {filled[first - 1] + 1} is taken for units: {sample[first - 1][:60]!r}"
        ] * units
        if not self._lines:
            raise InputError("there are no rows of numbers; check the step that made the file")
        if _SUMMARY.match(self._lines[-1]) and not _SUMMARY.match(self._lines[0]):
            raise InputError(f"line {self._indices[-1] + 1} is a summary and not a row; delete it")
        self.decimal = decimal or _decimal_mark(self._lines[:_SAMPLED_LINES], self.separator)
        self._numbers = self._plain_numbers()
        self._flat = self._split() if self._numbers is None else []

    def __len__(self) -> int:
        return len(self._indices)

    def line(self, row: int) -> int:
        """The line of the file, counted from 1, on which a row starts."""
        return self._indices[row] + 1

    def find(self, name: str) -> int | None:
        """The column of exactly this name, else the one with its `key`."""
        found = matches(self.names, name)
        if len(found) > 1:
            raise InputError(
                f"columns {found[0] + 1} and {found[1] + 1} are both named {name!r}; rename one"
            )
        return found[0] if found else None

    def column(self, which: str | int) -> Array:
        """Float64, with NaN for an empty cell or a word such as NA, and 1 and 0 for true and false."""
        index = which if isinstance(which, int) else self.find(which)
        if index is None:
            raise InputError(f"there is no column {which!r}; there are {', '.join(self.names)}")
        if self._numbers is not None:
            return self._numbers[:, index].copy()
        cells = self._flat[index :: len(self.names)]
        joined = "\0".join(cells)
        plain = self._is_plain(joined) and joined.count("\0") == len(cells) - 1
        words = self._with_points(joined).split("\0") if plain else [""] * len(cells)
        parse = functools.lru_cache(256)(functools.partial(_number, decimal=self.decimal))
        values: list[float] = []
        remaining = map(float, words)
        while len(values) < len(cells):
            try:
                values.extend(
                    remaining
                )  # keeps what it read before a failure, and resumes after it
            except ValueError:
                try:
                    values.append(parse(cells[len(values)]))
                except InputError as error:
                    raise InputError(
                        f"line {self.line(len(values))}, column {self.names[index]}: {error}"
                    ) from None
        return np.array(values)

    def texts(self, index: int) -> list[str]:
        """A column's cells as they stand, for one that `column` refuses."""
        return self._flat[index :: len(self.names)]

    def _is_plain(self, words: str) -> bool:
        return "_" not in words and not (self.decimal == "," and "." in words)

    def _with_points(self, words: str) -> str:
        return words.replace(",", ".") if self.decimal == "," else words

    def _plain_numbers(self) -> Array | None:
        """The whole table through NumPy's parser, if every cell is a number that it reads."""
        lines = self._lines
        if self.decimal == ",":
            if self.separator == "," or not self._is_plain(joined := "\n".join(lines)):
                return None
            lines = self._with_points(joined).split("\n")
        try:
            numbers = np.loadtxt(
                lines, delimiter=self.separator.strip(" ") or None, comments=None, ndmin=2
            )
        except ValueError:
            return None
        return numbers if numbers.shape == (len(lines), len(self.names)) else None

    def _split(self) -> list[str]:
        """Every cell, row after row."""
        separator, width, joined = self.separator, len(self.names), self.separator.join(self._lines)
        if (
            separator != " "
            and '"' not in joined
            and all(line.count(separator) == width - 1 for line in self._lines)
        ):
            return joined.split(separator)
        needed = max((column + 1 for column, name in enumerate(self.names) if name), default=0)
        lines = (
            (" ".join(line.split()) for line in self._lines) if separator == " " else self._lines
        )
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        flat: list[str] = []
        starts = [0]
        try:
            for cells in reader:
                if len(cells) != width and (
                    len(cells) < needed or "".join(cells[width:]).strip(_BLANK)
                ):
                    raise csv.Error(
                        f"there are {len(cells)} cells, where the table has {width} columns"
                    )
                flat += cells if len(cells) == width else (cells + [""] * width)[:width]
                starts.append(reader.line_num)  # a quoted cell may span lines
        except csv.Error as error:
            raise InputError(
                f"line {self.line(starts[-1])}: {error}; check its separators and quotes"
            ) from None
        self._indices = [self._indices[start] for start in starts[:-1]]
        return flat


def _decode(data: Buffer) -> str:
    data = unpacked(data)
    try:
        return text.decode(data)
    except InputError:
        raise InputError("this is binary data and not a table; save it as CSV") from None


def _cells(line: str, separator: str) -> list[str]:
    line = line[comment.end() :].lstrip("#") if (comment := _COMMENT.match(line)) else line
    line = " ".join(line.split()) if separator == " " else line
    try:
        return [
            cell.strip()
            for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        ]
    except csv.Error:  # an enormous cell
        return [line]


def _numerals(cells: Sequence[str]) -> int:
    return sum(bool(_NUMERAL.fullmatch(cell)) or text.number(cell) is not None for cell in cells)


def _is_units(cells: Sequence[str]) -> bool:
    return any(cells) and all(_UNIT.fullmatch(cell) for cell in cells)


def _separator(lines: Sequence[str]) -> str:
    """Of those that split most lines, the one that leaves the most numbers and the least else."""
    lines = lines[-50:]

    def merit(separator: str) -> int:
        cells = [
            cell for line in lines for cell in _cells(line, separator) if cell.lower() not in _WORDS
        ]
        return 2 * sum(text.number(cell.replace(",", ".")) is not None for cell in cells) - len(
            cells
        )

    splitting = [
        each
        for each in _SEPARATORS
        if 2 * sum(len(_cells(line, each)) > 1 for line in lines) > len(lines)
    ]
    if " " in splitting and len(splitting) > 1 and splitting[-2:] != [",", " "]:
        splitting.pop()  # only a comma can be part of a number, and so leave the splitting to spaces
    splitting = splitting[:1] if splitting[:1] in (["\t"], [";"]) else splitting
    return max(splitting, key=merit, default=",")


def _find_header(
    lines: Sequence[str], separator: str, usual: Collection[str]
) -> tuple[int | None, int]:
    """The header's place among `lines`, if there is one, and that of the first line after it."""
    rows = [_cells(line, separator) for line in lines]
    counts = [
        0 if _COMMENT.match(line) else _numerals(cells)
        for line, cells in zip(lines, rows, strict=True)
    ]
    if not any(counts):
        raise InputError("there are no rows of numbers; check the step that made the file")
    typical = Counter(count for count in reversed(counts) if count).most_common(1)[0][0]
    widths = {len(cells) for cells, count in zip(rows, counts, strict=True) if count == typical}
    like_a_row = [
        len(cells) in widths or _numerals(cells[:1]) for cells in rows
    ]  # a title may hold a year
    first = next(
        index for index, count in enumerate(counts) if 2 * count > typical and like_a_row[index]
    )

    def merit(index: int) -> tuple[int, bool, int, bool, int]:
        words = [cell for cell in rows[index] if cell.lower() not in _WORDS]
        known, plain = sum(key(word) in usual for word in words), not _COMMENT.match(lines[index])
        return (
            known,
            len(rows[index]) == len(rows[first]),
            len(set(words)),
            plain,
            -index if plain else index,
        )

    wordy = [index for index in range(len(rows)) if not _numerals(rows[index]) and merit(index)[2]]
    by_name = [index for index in wordy if merit(index)[0] > 1]
    fitting = [
        i
        for i in wordy
        if i < first
        and merit(i)[2] >= typical - 1
        and typical <= len(rows[i]) <= len(rows[first]) + 1
    ]
    header = max(
        by_name or [i for i in fitting if merit(i)[1] or not _COMMENT.match(lines[i])],
        key=merit,
        default=None,
    )
    if header is not None:
        return header, header + 1
    # With no header, a damaged first row must not pass for a title.
    return None, next(
        index
        for index, count in enumerate(counts)
        if count and _leads_with_number(rows, index, first)
    )


def _leads_with_number(rows: Sequence[Sequence[str]], index: int, first: int) -> bool:
    return index == first or (len(rows[index]) > 1 and _numerals(rows[index][:1]) > 0)


def _decimal_mark(lines: Sequence[str], separator: str) -> str | None:
    """None if the numbers leave it open: 1,234 alone may be either, and 0,5 or 1.234,5 settles it."""
    numerals = {
        cell for line in lines for cell in _cells(line, separator) if _NUMERAL.fullmatch(cell)
    }
    votes = {
        mark: sum(
            cell.count(mark) == 1 and not _GROUPED[other].fullmatch(cell) for cell in numerals
        )
        for mark, other in (".,", ",.")
    }
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def _number(cell: str, decimal: str | None) -> float:
    word = cell.strip().strip("'\x1a")
    if word.lower() in _WORDS:
        return _WORDS[word.lower()]
    if decimal is None and "," in word and _NUMERAL.fullmatch(word):
        raise InputError(
            f"the comma in {word!r} may mark decimals or thousands; give --decimal, or save plain numbers"
        )
    mark, plain = decimal or ".", word
    if _GROUPED[mark].fullmatch(word):
        plain = re.sub(rf"[^-+\N{{MINUS SIGN}}\d{mark}]", "", word)
    if mark == "," and "." in plain:
        raise InputError(
            f"{word[:40]!r} has a decimal point among numbers with decimal commas; use one of the two"
        )
    value = text.number(
        re.sub(r"(?<=[\d.])[dD](?=[-+]?\d)", "e", plain.replace(mark, "."))
    )  # Fortran's exponent
    if value is None:
        raise InputError(f"{word[:40]!r} is not a number; correct it, or leave the cell empty")
    return value
