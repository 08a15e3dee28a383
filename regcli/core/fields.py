"""Finding the fields that make up one vector, however they are spelled, and mapping them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from regcli.core.arrays import Array, blocks

Fields = dict[str, Array]


def plain(name: str) -> str:
    """One spelling for `normal_x`, `NormalX`, `Normal X` and CloudCompare's `scalar_Normal_X`."""
    return re.sub(r"^scalar_|[^a-z0-9]", "", name.lower())


def vectors(fields: Fields, stem: str, endings: Sequence[str]) -> Iterator[list[str]]:
    """The names of numeric columns that are `stem` with each ending, and of tables as wide that are `stem` alone."""
    numeric = [(plain(name), name) for name, values in fields.items() if values.dtype.kind in "fiu"]
    columns = [(key, name) for key, name in numeric if fields[name].shape[1:] in ((), (1,))]
    spellings = [[name for key, name in columns if key == stem + ending] for ending in endings]
    yield from map(list, zip(*spellings, strict=False))
    yield from (
        [name] for key, name in numeric if key == stem and fields[name].shape[1:] == (len(endings),)
    )


def mapped(fields: Fields, names: list[str], function: Callable[[Array], Array]) -> Fields:
    """Those fields after `function` of float64 rows. Floats keep their type, and integers become floats."""
    types = {
        name: fields[name].dtype if fields[name].dtype.kind == "f" else np.dtype("f4")
        for name in names
    }
    results = {name: np.empty(fields[name].shape, types[name]) for name in names}
    with np.errstate(invalid="ignore", over="ignore"):
        for rows in blocks(len(fields[names[0]]), 1 << 13):
            table = function(
                np.column_stack([fields[name][rows] for name in names]).astype(np.float64)
            )
            for result, part in zip(results.values(), np.hsplit(table, len(names)), strict=True):
                result[rows] = part.reshape(result[rows].shape)
    return results
