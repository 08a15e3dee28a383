"""What the columns of a table of points mean: coordinates, names and other fields."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from regcli.core.arrays import Array, lengths
from regcli.core.errors import InputError
from regcli.io import limits, text
from regcli.io.point_numbers import has_fractions, looks_like_point_numbers
from regcli.io.table import Table, is_name, key, key_without_unit

RGB = ("red", "green", "blue")
NORMALS = ("nx", "ny", "nz")
_PLAN_NAMES = (("easting", "northing"), ("east", "north"), ("e", "n"), ("x", "y"))
_HEIGHT_NAMES = ("elevation", "height", "elev", "altitude", "z", "h")
# The names of x, y and z, as `table.key` gives them, best first.
_AXIS_NAMES = [
    ("x", "y", "z"),
    *((f"{p}x", f"{p}y", f"{p}z") for p in ("p", "pos", "position", "point", "coord", "t")),
    *((f"x{end}", f"y{end}", f"z{end}") for end in ("m", "mm", "coord", "coordinate")),
    ("points:0", "points:1", "points:2"),  # ParaView
    *((*plan, height) for plan in _PLAN_NAMES for height in _HEIGHT_NAMES),
]
USUAL_NAMES = {name for names in _AXIS_NAMES for name in names} - {"e", "n", "h"}
# Groups of columns, and the names that the other formats give them.
_FIELD_NAMES: dict[tuple[str, ...], tuple[str, ...]] = {
    ("r", "g", "b"): RGB,
    ("normalx", "normaly", "normalz"): NORMALS,
    RGB: RGB,
    NORMALS: NORMALS,
    ("intensity",): ("intensity",),
}
_KNOWN_FIELDS = {name for names in _FIELD_NAMES.values() for name in names}
_CODE = re.compile(r"0\d+|\d+[dDeE]\d+")  # parses as a number, but is not how one is written
_WHOLE_NUMBER = re.compile(r"0|-?[1-9]\d{0,14}|-?\d+[.,]0+|-?\d[.,]\d+[eE][-+]\d+")


def chosen_axes(table: Table, choice: str | Sequence[str | int]) -> list[int]:
    """The columns that --columns names, or numbers from 1."""
    names = table.names
    keys = [key_without_unit(name) for name in names]

    def column(word: str) -> int:
        if word.isdecimal() and len(word) < 9 and 1 <= int(word) <= len(names):
            return int(word) - 1
        if word in names:
            return names.index(word)
        if key(word) in keys:
            return keys.index(key(word))
        raise InputError(
            f"--columns: there is no column {word!r}; there are {', '.join(names)[:200]}"
        )

    words = choice.split(",") if isinstance(choice, str) else map(str, choice)
    axes = [column(word.strip()) for word in words]
    if len(axes) not in (2, 3) or len(set(axes)) != len(axes):
        raise InputError(
            "--columns needs three different columns, such as 2,3,4, or two for a 2D scan, "
            f"and not {choice!r}"
        )
    return axes


def find_axes(table: Table) -> tuple[list[int], list[str]]:
    """The columns of x, y and z, or of x and y alone in a 2D scan; and notes on a guess."""
    if len(table.names) < 2:
        raise InputError("the rows have 1 column, and a cloud needs x, y and z")
    axes = _axes_by_name(table) if table.named else _axes_by_position(table)
    titles = [table.names[column] for column in axes]
    if len(axes) == 2:
        return axes, ["there is no z, so this is read as a 2D scan, with z = 0"]
    is_plain = any(key(title)[:1] in "xyz" for title in titles if title)
    if is_plain or (not table.named and axes[0] == 0):
        return axes, []
    return axes, [f"the columns {', '.join(titles)[:100]} are taken for x, y and z"]


def _axes_by_name(table: Table) -> list[int]:
    names = table.names
    keys = [key_without_unit(name) for name in names]
    for axes in (*_AXIS_NAMES, *(axes[:2] for axes in _AXIS_NAMES)):
        if all(axis in keys for axis in axes) and (len(axes) == 3 or _is_plan(table)):
            for axis in axes:
                if keys.count(axis) > 1:
                    raise InputError(
                        f"two columns are named {axis}; "
                        "choose the coordinates by number with --columns"
                    )
            return [keys.index(axis) for axis in axes]
    if {"lat", "latitude"} & set(keys):
        raise InputError(
            "latitude and longitude are angles, not lengths; "
            "project them first, or name them with --columns to convert or inspect the file"
        )
    if len(keys) != 3 or {"x", "y", "z"} & set(keys) or any(map(is_name, names)):
        raise InputError(
            f"no x, y, z among the columns {', '.join(names)[:200]}; "
            "choose three with --columns, or two for a 2D scan"
        )
    return [0, 1, 2]


def _is_plan(table: Table) -> bool:
    """Whether only two columns hold measurements. A third could be a height under any title."""
    count = 0
    for column, title in enumerate(table.names):
        cells = table.texts(column)
        has_numbers = not cells or any(text.NUMERAL.match(cell.strip()) for cell in cells)
        count += has_numbers and not is_name(title) and (bool(title) or column > 0)
    return count == 2


def _axes_by_position(table: Table) -> list[int]:
    """The first columns, after one of names."""
    width = len(table.names)
    while width > 2 and _is_empty(table, width - 1):
        width -= 1
    if width < 4 or _numbers(table, 0) is not None:
        return [0, 1, 2][:width]
    firsts = table.cells(0)
    if 2 * sum(bool(text.FRACTION.match(first)) for first in firsts) > len(firsts):
        return [0, 1, 2]  # x is damaged, and reading it names the line
    are_words = 2 * sum(text.number(first) is None for first in firsts) > len(firsts)
    if are_words and all(_numbers(table, column) is None for column in range(4, width)):
        return [1, 2, 3]
    row = next(row for row, first in enumerate(firsts) if text.number(first) is None)
    raise InputError(
        f"line {table.line(row)} starts with {firsts[row][:40]!r}, and there is no header; "
        "if that is a name, choose the coordinates, as in --columns 2,3,4"
    )


def _is_empty(table: Table, column: int) -> bool:
    cells = table.texts(column)
    return bool(cells) and not "".join(cells).strip()


def _numbers(table: Table, column: int) -> Array | None:
    try:
        return table.column(column)
    except InputError:
        return None


def check_unnamed_axes(table: Table, points: Array) -> list[str]:
    """Refuse, or warn of, a first column that was taken for x and may be something else."""
    first = points[np.isfinite(points[:, 0]), 0]
    steps = np.diff(first)
    if points.shape[1] == 2:
        sweeps = len(steps) > 8 and np.ptp(steps) < 0.5 * np.abs(steps).min()
        if sweeps or looks_like_point_numbers(points):
            raise InputError(
                "there are 2 columns and no header, and the first looks like an angle, a time or "
                "a point number; save x and y, or give --columns 1,2 if it is x"
            )
        if table.separator == "," and are_serial_numbers(points):
            raise InputError(
                "there may be 2 columns, or one with decimal commas; "
                "give --columns 1,2 if they are x and y"
            )
        return []
    has_fourth = len(table.names) > 3 and not _is_empty(table, 3)
    fourth = _numbers(table, 3) if has_fourth else None
    is_unix_time = len(steps) > 3 and first[0] > 1e9 and (steps >= 0).all()
    if not is_unix_time and not looks_like_point_numbers(points, fourth):
        return []
    if has_fourth:
        raise InputError(
            "the first column looks like a point number or a time, and there is no header; "
            "give --columns 2,3,4 if it is, or --columns 1,2,3 if it is x"
        )
    return [
        "the first column is taken for x, though it looks like a point number or a time; "
        "give --columns 2,3 for a 2D scan, or --columns 1,2,3 if it is x"
    ]


def other_fields(
    table: Table, numbers: Array | None, axes: list[int]
) -> dict[int, tuple[str, Array]]:
    """The name and the values of each column but `axes`. Names and codes keep their text.

    `numbers` is the whole file, if `table` is only its head.
    """
    others = {}
    for column in range(len(table.names)):
        if column in axes:
            continue
        try:
            values = table.column(column) if numbers is None else numbers[:, column].copy()
        except InputError:
            others[column] = _text_column(table, column)
            continue
        # A trailing separator makes an empty column with no name.
        if (table.named and table.names[column]) or not np.isnan(values).all():
            others[column] = _narrow_integers(values)
    names = _field_names(table, others)
    for column, name in names.items():
        may_be_text = numbers is None and name not in _KNOWN_FIELDS
        if may_be_text and _loses_its_text(table, column, others[column]):
            others[column] = _text_column(table, column)
    return {column: (names[column], values) for column, values in others.items()}


def are_serial_numbers(values: Array) -> bool:
    """Whether all are whole, and short enough for float64 to hold."""
    return bool(((values == values.round()) & (np.abs(values) < 1e15)).all())


def _loses_its_text(table: Table, column: int, values: Array) -> bool:
    """Whether numbers would change a name (`1.10`, `NA`) or a code (`007`, `12E3`)."""
    if values.dtype.kind == "U":
        return False
    if table.named and is_name(table.names[column]):
        is_whole = all(map(_WHOLE_NUMBER.fullmatch, table.cells(column)))
        return not (is_whole and are_serial_numbers(values))
    if has_fractions(values).any():
        return False
    return any(map(_CODE.fullmatch, table.cells(column)))


def _text_column(table: Table, column: int) -> Array:
    cells = table.cells(column)
    limits.check_unpacked(4 * len(cells) * max(map(len, cells)))
    return np.array(cells)


def _narrow_integers(values: Array) -> Array:
    """Whole numbers as an integer type that every format has."""
    if (values == values.round()).all():
        for dtype in (np.uint8, np.uint16, np.int32):
            if np.iinfo(dtype).min <= values.min() and values.max() <= np.iinfo(dtype).max:
                return values.astype(dtype)
    return values


def _field_names(table: Table, others: dict[int, Array]) -> dict[int, str]:
    """A unique name for each of `others`, in the words that the other formats share."""
    names = {column: f"column_{column}" for column in others}
    if table.named:
        names |= {column: table.names[column] for column in others if table.names[column]}
        by_key = {key(name): column for column, name in names.items()}
        for words, usual in _FIELD_NAMES.items():
            if all(word in by_key for word in words):
                names |= {by_key[word]: name for word, name in zip(words, usual, strict=True)}
    else:
        names |= _guess_field_names(others)
    taken = {"x", "y", "z"}
    for column, name in names.items():
        names[column] = f"{name}_{column}" if name in taken else name
        taken.add(names[column])
    return names


def _guess_field_names(others: dict[int, Array]) -> dict[int, str]:
    """Searching from the right, normals are known by their length and colours by their range."""
    names: dict[int, str] = {}
    numeric = [column for column, values in others.items() if values.dtype.kind != "U"]
    end = len(numeric)
    while end >= 3:
        columns = numeric[end - 3 : end]
        triple = [others[column] for column in columns]
        if "nx" not in names.values() and _are_unit_vectors(triple):
            names |= dict(zip(columns, NORMALS, strict=True))
            end -= 3
        elif "red" not in names.values() and all(values.dtype == np.uint8 for values in triple):
            names |= dict(zip(columns, RGB, strict=True))
            end -= 3
        else:
            end -= 1
    # As in PTS: x y z intensity, perhaps with three more.
    if others.keys() - names.keys() == {3} and len(others) in (1, 4):
        names[3] = "intensity"
    return names


def _are_unit_vectors(columns: list[Array]) -> bool:
    stride = len(columns[0]) // 4096 + 1
    sample = np.column_stack([values[::stride] for values in columns]).astype(float)
    return bool(np.mean(np.abs(lengths(sample) - 1) < 0.01) > 0.9)
