"""Finding the fields that make up one vector, however they are spelled, and mapping them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from regcli.core.arrays import Array, blocks

Fields = dict[str, Array]


def canonical_name(name: str) -> str:
    """One spelling for `normal_x`, `NormalX`, `Normal X` and CloudCompare's `scalar_Normal_X`."""
    return re.sub(r"^scalar_|[^a-z0-9]", "", name.lower())


def vectors(fields: Fields, stem: str, endings: Sequence[str]) -> Iterator[list[str]]:
    """The field names of each numeric vector called `stem`.

    A vector is either a column for each ending (`nx`, `ny`, `nz`), or one field named `stem` alone
    that has as many columns as there are endings.
    """
    numeric = {
        name: canonical_name(name) for name, values in fields.items() if values.dtype.kind in "fiu"
    }
    columns = [name for name in numeric if fields[name].shape[1:] in ((), (1,))]
    components = [
        [name for name in columns if numeric[name] == stem + ending] for ending in endings
    ]
    for names in zip(*components, strict=False):
        yield list(names)
    for name, canonical in numeric.items():
        if canonical == stem and fields[name].shape[1:] == (len(endings),):
            yield [name]


def mapped(fields: Fields, names: list[str], function: Callable[[Array], Array]) -> Fields:
    """The named fields after `function`, which maps float64 rows of their columns side by side.

    Floats keep their type, and integers become float32.
    """
    results = {}
    for name in names:
        values = fields[name]
        results[name] = np.empty(values.shape, values.dtype if values.dtype.kind == "f" else "f4")
    with np.errstate(invalid="ignore", over="ignore"):
        for rows in blocks(len(fields[names[0]]), 1 << 13):
            table = np.column_stack([fields[name][rows] for name in names]).astype(np.float64)
            parts = np.hsplit(function(table), len(names))
            for result, part in zip(results.values(), parts, strict=True):
                result[rows] = part.reshape(result[rows].shape)
    return results
