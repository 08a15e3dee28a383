"""Delimited text with named columns of numbers, as programs and spreadsheets save it.

Every line below the header is a row, a blank or a `#` comment. A row that cannot be read is an
error that names its line. Titles above the header are reported in `Table.notes`. Columns that
nobody asks for may hold text. Where the first column holds names, a name may start with `#`.
"""

from __future__ import annotations

import csv
import functools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.io import text
from regcli.io.detection import unpacked
from regcli.io.files import Buffer

_SAMPLE_LINES = 1000  # the separator, the header and the decimal mark are read from these
_SEPARATORS = ("\t", ";", ",", "|", " ")  # the last stands for any run of white space
_BLANK = ' \t\xa0,;|"\x1a\ufeff'  # a line of only these is empty
_NUMBER_STARTS = "0123456789-+."
_MISSING = {"", "na", "n/a", "<na>", "null", "none", "?", ".", "-"}
_MISSING |= {word.lower() for word in text.NOT_AVAILABLE}
_WORD_VALUES = dict.fromkeys(_MISSING, np.nan) | {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
# Excel fills a cell that is too narrow with #. Its "sep=;" line counts as a comment.
_COMMENT = re.compile(rf"\s*(?!{text.ERROR_VALUE.pattern})(#(?!##+[,;\t])|//|```|sep=.\s*$)")
# The `key` of a column that names or numbers the points.
_NAME_KEY = re.compile(
    r"(point|pt|pnt|p|punkt|marker|target|gcp|cp|station|image|camera)?"
    r"(name|id|label|number|num|nummer|no|nr|#)|point|pt|pnt|punkt|marker|target|gcp|station"
)
_SUMMARY = re.compile(r"(?i)\W*(grand |sub)?(totals?|sum|mean|average)\b")
_UNIT = re.compile(r"(?i)[(\[][^\d]*[)\]]|[mck]?m|met(er|re)s?|ft|in|m?s|deg|rad|%|-|")
_FORTRAN_EXPONENT = re.compile(r"(?<=[\d.])[dD](?=[-+]?\d)")
_NO_ROWS = "there are no rows of numbers; check the step that made the file"


def key(name: str) -> str:
    """A name for comparing: without case, spacing, punctuation or a unit, as in "X (m)"."""
    return re.sub(r"(?<=\w)\s+[(\[].*[)\]]\s*$|[\s_.\-\"']", "", name).casefold()


def key_without_unit(name: str) -> str:
    """Like `key`, but also drops brackets that follow with no space, as in "X(m)"."""
    return key(re.sub(r"\s*[(\[].*[)\]]\s*$", "", name))


def is_name(title: str) -> bool:
    """Whether a column with this title names or numbers the points: `Name`, `point_id`, `Pt`."""
    return bool(_NAME_KEY.fullmatch(key(title)))


def matches(names: Sequence[str], name: str) -> list[int]:
    """The indices of exactly this name, or else of the names with its `key`."""
    exact = [index for index, other in enumerate(names) if other == name]
    return exact or [index for index, other in enumerate(names) if key(other) == key(name)]


class Table:
    """`names` are the header's, or "1", "2", ... where `named` is false.

    The `usual` names tell the header from titles around it. `decimal` is "." or ",", for numbers
    that leave it open. `comments` has the text of the `#` and `//` lines other than the header.
    """

    def __init__(
        self, data: Buffer, usual: Collection[str] = (), decimal: str | None = None
    ) -> None:
        lines = _lines(data)
        filled = [index for index, line in enumerate(lines) if line.lstrip(_BLANK)]
        sample = [lines[index] for index in filled[:_SAMPLE_LINES]]
        uncommented = [line for line in sample if not _COMMENT.match(line)]
        self.separator = _find_separator(uncommented or sample)
        hashed, self.notes = _rows_with_hash(lines, filled, self.separator)
        for index in hashed:  # in quotes, the name is a cell like any other
            name, separator, rest = _without_runs(lines[index], self.separator).partition(
                self.separator
            )
            lines[index] = '"' + name.strip().replace('"', '""') + '"' + separator + rest
        sample = [lines[index] for index in filled[:_SAMPLE_LINES]]

        # `top` and `first_row` are indices into `sample` and `filled`.
        top, self.named = _find_top(sample, self.separator, {key(name) for name in usual})
        cells = _cells(sample[top], self.separator)
        self.names = cells if self.named else [str(column + 1) for column in range(len(cells))]
        self.titles: list[str] = []
        for index in filled[:top]:
            if not _COMMENT.match(lines[index]):
                title = repr(lines[index].strip(_BLANK)[:60])
                self.titles.append(title[1:-1])  # with control characters escaped
                self.notes.append(f"line {index + 1} is taken for a title: {title}")
        first_row = top + 1 if self.named else top
        if self.named and first_row + 1 < len(sample):
            line = sample[first_row]
            if _is_units(_cells(line, self.separator)):
                self.notes.append(f"line {filled[first_row] + 1} is taken for units: {line[:60]!r}")
                first_row += 1

        self._line_indices = [
            index
            for index in filled[first_row:]
            # The first test only saves time.
            if lines[index][0] in _NUMBER_STARTS or not _COMMENT.match(lines[index])
        ]
        self._lines = [lines[index] for index in self._line_indices]
        skipped = filled[:top]
        if len(self._lines) < len(filled) - first_row:
            skipped += sorted(set(filled[first_row:]) - set(self._line_indices))
        self.comments = _comment_texts([lines[index] for index in skipped])
        if not self._lines:
            raise InputError(_NO_ROWS)
        if _SUMMARY.match(self._lines[-1]) and not _SUMMARY.match(self._lines[0]):
            raise InputError(f"line {self.line(-1)} is a summary and not a row; delete it")

        self.decimal = decimal or text.decimal_mark(
            cell for line in self._lines[:_SAMPLE_LINES] for cell in _cells(line, self.separator)
        )
        self._numbers = self._parse_with_numpy()
        self._all_cells = self._split_cells() if self._numbers is None else []
        if self.named and not self.names[0] and self._may_be_shifted():
            raise InputError(
                f"the header's first column has no name, and its last, {self.names[-1]!r}, is "
                "empty, so the names may be one column off; name the first column or remove it"
            )

    def __len__(self) -> int:
        return len(self._line_indices)

    def line(self, row: int) -> int:
        """The line of the file, counted from 1, on which a row starts."""
        return self._line_indices[row] + 1

    def find(self, name: str) -> int | None:
        """The column of exactly this name, or else the one with its `key`."""
        found = matches(self.names, name)
        if len(found) > 1:
            raise InputError(
                f"columns {found[0] + 1} and {found[1] + 1} are both named {name!r}; rename one"
            )
        return found[0] if found else None

    def column(self, which: str | int) -> Array:
        """Float64. An empty cell or a word such as NA is NaN; true and false are 1 and 0."""
        index = which if isinstance(which, int) else self.find(which)
        if index is None:
            raise InputError(f"there is no column {which!r}; there are {', '.join(self.names)}")
        if self._numbers is not None:
            return self._numbers[:, index].copy()

        # `float` reads the runs of plain cells, and `_parse_cell` each cell that it refuses.
        cells = self.texts(index)
        plain = self._with_decimal_points("\0".join(cells))
        if plain is not None and plain.count("\0") == len(cells) - 1:
            words = plain.split("\0")
        else:
            words = [""] * len(cells)
        floats = map(float, words)
        parse_cell = functools.lru_cache(256)(functools.partial(_parse_cell, decimal=self.decimal))
        values: list[float] = []
        while len(values) < len(cells):
            try:
                values.extend(floats)  # keeps what it read before a failure, and resumes after it
            except ValueError:
                row = len(values)
                try:
                    values.append(parse_cell(cells[row]))
                except InputError as error:
                    place = f"line {self.line(row)}, column {self.names[index]}"
                    raise InputError(f"{place}: {error}") from None
        return np.array(values)

    def texts(self, index: int) -> list[str]:
        """The cells of a column that `column` refuses. May be empty if it is all numbers."""
        return self._all_cells[index :: len(self.names)]

    def cells(self, index: int) -> list[str]:
        """The cells of any column as they are written, without quotes and padding."""
        self._all_cells = self._all_cells or self._split_cells()
        return [cell.strip() for cell in self.texts(index)]

    def _may_be_shifted(self) -> bool:
        """As under `#,x,y,z`, if the rows have no index and end in a separator."""
        lasts = self.texts(len(self.names) - 1)
        if not self.names[-1] or not lasts or "".join(lasts).strip():
            return False
        return any(text.FRACTION.match(cell) for cell in self.cells(0))

    def _with_decimal_points(self, content: str) -> str | None:
        """`content` as `float` and NumPy read it, or None if they could misread it."""
        if "_" in content:
            return None
        if self.decimal != ",":
            return content
        return None if "." in content else content.replace(",", ".")

    def _parse_with_numpy(self) -> Array | None:
        """The whole table, if every cell is a number that NumPy reads."""
        lines = self._lines
        if self.decimal == ",":
            plain = self._with_decimal_points("\n".join(lines))
            if plain is None or self.separator == ",":
                return None
            lines = plain.split("\n")
        delimiter = None if self.separator == " " else self.separator
        try:
            numbers = np.loadtxt(lines, delimiter=delimiter, comments=None, ndmin=2)
        except ValueError:
            return None
        return numbers if numbers.shape == (len(lines), len(self.names)) else None

    def _split_cells(self) -> list[str]:
        """Every cell, row after row."""
        separator = self.separator
        width = len(self.names)
        lines = self._lines
        if separator == " ":
            lines = [" ".join(line.split()) for line in lines]
        else:
            joined = separator.join(lines)
            if '"' not in joined and all(line.count(separator) == width - 1 for line in lines):
                return joined.split(separator)

        # A row may lack unnamed last columns, and may end with empty cells.
        min_width = max((column + 1 for column, name in enumerate(self.names) if name), default=0)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        all_cells: list[str] = []
        row_starts = [0]  # a quoted cell may span lines
        try:
            for cells in reader:
                if len(cells) != width:
                    if len(cells) < min_width or "".join(cells[width:]).strip(_BLANK):
                        raise csv.Error(
                            f"there are {len(cells)} cells, where the table has {width} columns"
                        )
                    cells = (cells + [""] * width)[:width]
                all_cells += cells
                row_starts.append(reader.line_num)
        except csv.Error as error:
            raise InputError(
                f"line {self.line(row_starts[-1])}: {error}; check its separators and quotes"
            ) from None
        self._line_indices = [self._line_indices[start] for start in row_starts[:-1]]
        return all_cells


def _lines(data: Buffer) -> list[str]:
    data = unpacked(data)
    try:
        content = text.decode(data)
    except InputError:
        raise InputError("this is binary data and not a table; save it as CSV") from None
    return content.replace("\r\n", "\n").replace("\r", "\n").split("\n")


def _without_runs(line: str, separator: str) -> str:
    return " ".join(line.split()) if separator == " " else line


def _comment_texts(lines: Sequence[str]) -> list[str]:
    marked = (re.match(r"\s*(?:#|//)[ \t]?", line) for line in lines if _COMMENT.match(line))
    return [mark.string[mark.end() :] for mark in marked if mark]


def _rows_with_hash(
    lines: Sequence[str], filled: Sequence[int], separator: str
) -> tuple[list[int], list[str]]:
    """The indices of the lines that start with # and yet are rows, and notes on those in doubt.

    `#2,1.5,2,3` may be a point's name or a row that was commented out. It is a row if the first
    column holds names, and no space follows the #.
    """
    hashed = [
        index
        for index in filled
        if "#" in lines[index] and lines[index].lstrip()[0] == "#" and _COMMENT.match(lines[index])
    ]
    if not hashed:
        return [], []
    sample = {index: _cells(lines[index], separator) for index in filled[:_SAMPLE_LINES]}
    plain = [
        cells
        for index, cells in sample.items()
        if _count_numbers(cells[1:]) and not _COMMENT.match(lines[index])
    ]
    rows = plain or [cells for cells in sample.values() if _count_numbers(cells[1:])]
    if not rows:
        return [], []
    shapes = Counter((len(cells), _count_numbers(cells[1:])) for cells in rows)
    width, numbers = shapes.most_common(1)[0][0]
    firsts = [cells[0] for cells in rows if len(cells) == width]
    headers = [
        index
        for index, cells in sample.items()
        if len(cells) == width and is_name(cells[0]) and not _count_numbers(cells)
    ]
    fractions = sum(bool(text.FRACTION.match(first)) for first in firsts)
    if not headers and 2 * fractions > len(firsts):  # the first column is a coordinate or a time
        return [], []
    has_words = any(not _count_numbers([first]) and not _is_missing(first) for first in firsts)
    has_names = bool(headers) or has_words or not plain

    named: list[int] = []
    dropped: list[int] = []
    for index in hashed:
        cells = _cells(lines[index], separator)
        filled_cells = _count_numbers(cells[1:]) + sum(map(_is_missing, cells[1:]))
        is_row = len(cells) == width and 2 * filled_cells > numbers and any(cells[1:])
        if is_row and not (headers and index <= headers[0]):
            is_name_first = has_names and not re.match(r"\s*#[\s#]", lines[index])
            (named if is_name_first else dropped).append(index)
    notes = []
    if named and plain:
        notes.append(
            f"{_some_lines(named)} read as a point whose name starts with #; "
            "to make it a comment, put a space after the #"
        )
    if dropped:
        notes.append(
            f"{_some_lines(dropped)} taken for a comment; "
            "if it is a point whose name starts with #, put the name in quotes"
        )
    return named, notes


def _some_lines(indices: Sequence[int]) -> str:
    more = f", like {len(indices) - 1:,} more," if len(indices) > 1 else ""
    return f"line {indices[0] + 1}{more} is"


def _is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING or bool(text.ERROR_VALUE.fullmatch(cell))


def _cells(line: str, separator: str) -> list[str]:
    """The cells of one line. A comment is split too, as a header may be written as one."""
    if comment := _COMMENT.match(line):
        line = line[comment.end() :].lstrip("#")
    reader = csv.reader(
        [_without_runs(line, separator)], delimiter=separator, skipinitialspace=True
    )
    try:
        return [cell.strip() for cell in next(reader, [])]
    except csv.Error:  # a cell over the csv module's size limit
        return [line]


def _count_numbers(cells: Sequence[str]) -> int:
    return sum(
        bool(text.NUMERAL.fullmatch(cell)) or text.number(cell) is not None for cell in cells
    )


def _is_units(cells: Sequence[str]) -> bool:
    return any(cells) and all(_UNIT.fullmatch(cell) for cell in cells)


def _find_separator(lines: Sequence[str]) -> str:
    """Of those that split most lines, the one that leaves the most numbers and the least else."""
    lines = lines[-50:]
    unquoted = [re.sub(r'"[^"]*"', "_", line) for line in lines]

    def splits_most_lines(separator: str) -> bool:
        return 2 * sum(len(_cells(line, separator)) > 1 for line in unquoted) > len(lines)

    def score(separator: str) -> int:
        cells = [cell for line in lines for cell in _cells(line, separator)]
        cells = [cell for cell in cells if cell.lower() not in _WORD_VALUES]
        numbers = sum(text.number(cell.replace(",", ".")) is not None for cell in cells)
        return numbers - (len(cells) - numbers)

    candidates = [separator for separator in _SEPARATORS if splits_most_lines(separator)]
    if candidates and candidates[0] in "\t;":
        return candidates[0]
    # Spaces compete only with commas, which may be part of the numbers.
    if "|" in candidates and " " in candidates:
        candidates.remove(" ")
    return max(candidates, key=score, default=",")


class _HeaderScore(NamedTuple):
    """How much a line looks like the header. Compared field by field."""

    usual_names: int
    as_wide_as_rows: bool
    distinct_names: int
    uncommented: bool
    position: int  # prefers the first uncommented line, or the last comment


def _find_top(lines: Sequence[str], separator: str, usual: Collection[str]) -> tuple[int, bool]:
    """The index of the table's top line, and whether that is a header rather than a row."""
    rows = [_cells(line, separator) for line in lines]
    commented = [bool(_COMMENT.match(line)) for line in lines]
    numbers = [_count_numbers(cells) for cells in rows]
    counts = [0 if comment else count for comment, count in zip(commented, numbers, strict=True)]
    if not any(counts):
        raise InputError(_NO_ROWS)

    # The first line that is clearly a row. One number is not enough: a title may hold a year.
    typical = Counter(count for count in reversed(counts) if count).most_common(1)[0][0]
    widths = {len(cells) for cells, count in zip(rows, counts, strict=True) if count == typical}
    first_row = next(
        index
        for index, cells in enumerate(rows)
        if 2 * counts[index] > typical and (len(cells) in widths or _count_numbers(cells[:1]))
    )
    width = len(rows[first_row])

    scores: dict[int, _HeaderScore] = {}
    for index, cells in enumerate(rows):
        if numbers[index]:
            continue
        names = [cell for cell in cells if cell.lower() not in _WORD_VALUES]
        names = [name for name in names if not _is_missing(name)]
        if names:
            scores[index] = _HeaderScore(
                usual_names=sum(key(name) in usual for name in names),
                as_wide_as_rows=len(cells) == width,
                distinct_names=len(set(names)),
                uncommented=not commented[index],
                position=index if commented[index] else -index,
            )
    by_name = [index for index, score in scores.items() if score.usual_names > 1]
    by_shape = [
        index
        for index, score in scores.items()
        if index < first_row
        and score.distinct_names >= typical - 1
        and (typical != 2 or any(rows[index][1:]))  # a spreadsheet pads a title with empty cells
        and typical <= len(rows[index]) <= width + 1
        and (score.as_wide_as_rows or score.uncommented)
    ]
    if by_name or by_shape:
        return max(by_name or by_shape, key=scores.__getitem__), True

    # With no header, a first row that is damaged or has no values must not pass for a title.
    for index, cells in enumerate(rows[:first_row]):
        is_damaged = counts[index] and len(cells) > 1 and _count_numbers(cells[:1])
        has_gaps = len(cells) == width and _is_row_with_gaps(cells)
        if is_damaged or (has_gaps and not commented[index]):
            return index, False
    return first_row, False


def _is_row_with_gaps(cells: Sequence[str]) -> bool:
    """Whether a line with few numbers is a row: `NA,NA,NA`, `P1,NA,NA`, `,2.5` or `about 1,2.5`."""
    if _count_numbers(cells):
        return all(_is_missing(cell) or re.search(r"\d", cell) for cell in cells)
    return all(map(_is_missing, cells[1:])) and any(len(c) > 1 and _is_missing(c) for c in cells)


def _parse_cell(cell: str, decimal: str | None) -> float:
    """A cell in any spelling: a word such as NA, grouped thousands, Fortran's 1D+03."""
    word = cell.strip().strip("'\x1a")
    if word.lower() in _WORD_VALUES:
        return _WORD_VALUES[word.lower()]
    if decimal is None and "," in word and text.NUMERAL.fullmatch(word):
        raise InputError(
            f"the comma in {word!r} may mark decimals or thousands; "
            "give --decimal, or save plain numbers"
        )
    mark = decimal or "."
    plain = word
    if text.GROUPED[mark].fullmatch(word):
        plain = re.sub(rf"[^-+\N{{MINUS SIGN}}\d{mark}]", "", word)
    if mark == "," and "." in plain:
        raise InputError(
            f"{word[:40]!r} has a decimal point among numbers with decimal commas; "
            "use one of the two"
        )
    value = text.number(_FORTRAN_EXPONENT.sub("e", plain.replace(mark, ".")))
    if value is None:
        raise InputError(f"{word[:40]!r} is not a number; correct it, or leave the cell empty")
    return value
