"""What the columns of a text cloud mean."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array, lengths
from regcli.core.errors import InputError
from regcli.io.table import key, key_without_unit

_PLANS = ("easting", "northing"), ("east", "north"), ("e", "n"), ("x", "y")
_AXES = [
    ("x", "y", "z"),
    *(
        tuple(prefix + axis for axis in "xyz")
        for prefix in ("p", "pos", "position", "point", "coord", "t")
    ),
    *(tuple(axis + ending for axis in "xyz") for ending in ("m", "mm", "coord", "coordinate")),
    ("points:0", "points:1", "points:2"),
    *(
        (*plan, height)
        for plan in _PLANS
        for height in ("elevation", "height", "elev", "altitude", "z", "h")
    ),
]
USUAL = {name for names in _AXES for name in names if name not in "enh"}
_SYNONYMS: dict[tuple[str, ...], tuple[str, ...]]
_SYNONYMS = {
    ("r", "g", "b"): ("red", "green", "blue"),
    ("normalx", "normaly", "normalz"): ("nx", "ny", "nz"),
}
_SYNONYMS |= {names: names for names in (*_SYNONYMS.values(), ("intensity",))}


class Layout(NamedTuple):
    """How a text file had it, for writing it the same way."""

    titles: dict[str, str]  # by field or axis, in the file's order; empty if the file had no header
    order: list[str]
    comments: list[str]
    separator: str


def coordinates(names: Sequence[str], named: bool, asked: str | None) -> list[int]:
    """The columns of x, y and z."""
    keys = [key_without_unit(name) for name in names]
    if asked is not None:
        words = [
            word.strip()
            for word in (asked.split(",") if isinstance(asked, str) else map(str, asked))
        ]
        found = [_column(word, names, keys) for word in words]
        if len(found) != 3 or len(set(found)) != 3:
            raise InputError(
                f"--columns needs three different columns, such as 2,3,4, and not {asked!r}"
            )
        return found
    for axes in _AXES if named else ():
        if all(axis in keys for axis in axes):
            if twice := next((axis for axis in axes if keys.count(axis) > 1), None):
                raise InputError(
                    f"two columns are named {twice}; choose the coordinates by number with --columns"
                )
            return [keys.index(axis) for axis in axes]
    if len(names) < 3:
        raise InputError(
            f"the rows have {len(names)} column{'s' * (len(names) > 1)}, and a cloud needs x, y and z"
        )
    if named and {"lat", "latitude"} & set(keys):
        raise InputError(
            "latitude and longitude are angles, not lengths; project them first, or insist with --columns"
        )
    if named and (len(names) > 3 or set(keys) & {"x", "y", "z"}):
        raise InputError(
            f"no x, y, z among the columns {', '.join(names)[:200]}; choose three with --columns"
        )
    return [0, 1, 2]


def _column(word: str, names: Sequence[str], keys: Sequence[str]) -> int:
    if word.isdecimal() and len(word) < 9 and 1 <= int(word) <= len(names):
        return int(word) - 1
    if word in names or key(word) in keys:
        return names.index(word) if word in names else keys.index(key(word))
    raise InputError(f"--columns: there is no column {word!r}; there are {', '.join(names)[:200]}")


def check_unnamed(first: Array, width: int) -> None:
    """Survey files put a point number first, and time-stamped ones a time; either would pass for x."""
    steps = np.diff(first[np.isfinite(first)])
    rising = width > 3 and len(steps) > 3 and (steps >= 0).all()
    if rising and (first[0] > 1e9 or ((first == first.round()).all() and np.median(steps) == 1)):
        raise InputError(
            "the first column looks like a point number or a time, and there is no header; "
            "give --columns 2,3,4 if it is, or --columns 1,2,3 if it is x"
        )


def field_names(names: Sequence[str], others: dict[int, Array], named: bool) -> dict[int, str]:
    """Names for the columns that are not coordinates, in the vocabulary that the other formats share."""
    found = {
        column: names[column] if named and names[column] else f"column_{column}"
        for column in others
    }
    if named:
        by_key = {key(name): column for column, name in found.items()}
        for spelled, usual in _SYNONYMS.items():
            if all(word in by_key for word in spelled):
                found |= {by_key[word]: name for word, name in zip(spelled, usual, strict=True)}
    else:
        _guess(others, found)
    taken = {"x", "y", "z"}
    for column, name in found.items():
        found[column] = f"{name}_{column}" if name in taken else name
        taken.add(found[column])
    return found


def _guess(others: dict[int, Array], found: dict[int, str]) -> None:
    """Normals are known by their length, and colours by their range."""
    left = [column for column, values in others.items() if values.dtype.kind != "U"]
    for last in reversed(range(3, len(left) + 1)):
        if len(three := left[last - 3 : last]) < 3:
            continue
        values = np.column_stack(
            [others[column][:: len(others[column]) // 4096 + 1] for column in three]
        )
        sizes = lengths(values.astype(float))
        if "nx" not in found.values() and np.mean(np.abs(sizes - 1) < 0.01) > 0.9:
            names = "nx", "ny", "nz"
        elif "red" not in found.values() and all(
            others[column].dtype == np.uint8 for column in three
        ):
            names = "red", "green", "blue"
        else:
            continue
        found |= dict(zip(three, names, strict=True))
        left = left[: last - 3]
    if [column for column in others if found[column].startswith("column_")] == [3] and len(
        others
    ) in (1, 4):
        found[3] = "intensity"


def narrowed(values: Array) -> Array:
    """Whole numbers as an integer type that every format has."""
    if (values == values.round()).all():
        for kind in (np.uint8, np.uint16, np.int32):
            if np.iinfo(kind).min <= values.min() and values.max() <= np.iinfo(kind).max:
                return values.astype(kind)
    return values
