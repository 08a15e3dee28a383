"""Taking colours and normals out of a cloud's fields, for formats that store them their own way."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from regcli.core.arrays import Array
from regcli.core.fields import Fields
from regcli.io.arrays import COLOUR_TABLES

RGB = ("red", "green", "blue")


def pop_normals(fields: Fields, new_names: Sequence[str] = ()) -> list[Array]:
    """Three columns, or none. `new_names` is as for `_pop_columns`."""
    return _pop_columns(fields, ("nx", "ny", "nz"), ["normals"], new_names)


def pop_colours(fields: Fields, new_names: Sequence[str] = ()) -> tuple[list[Array], list[str]]:
    """Red, green, blue and perhaps alpha as bytes, or nothing; and what 8 bits lose."""
    rgb = _pop_columns(fields, RGB, COLOUR_TABLES, new_names)
    if not rgb:
        return [], []
    converted = []
    for channels in (rgb, _pop_columns(fields, ["alpha"])):
        highest = max((float(np.fmax.reduce(values, initial=0)) for values in channels), default=0)
        converted += [_to_eight_bits(values, highest) for values in channels]
    lost = [] if all(exact for _, exact in converted) else ["colour finer than 8 bits"]
    return [values.astype(np.uint8, copy=False) for values, _ in converted], lost


def _pop_columns(
    fields: dict[str, Array],
    names: Sequence[str],
    table_names: Sequence[str] = (),
    new_names: Sequence[str] = (),
) -> list[Array]:
    """Remove and return the columns with these `names`, or else those of one (N, 3) table.

    Removes nothing if another field has one of the `new_names` that the columns are to get.
    """
    spelling = {name.lower(): name for name, values in fields.items() if values.dtype.kind in "fiu"}

    def present(wanted: Sequence[str], row_shape: tuple[int, ...]) -> list[str]:
        spelled = [spelling[name] for name in wanted if name in spelling]
        return [name for name in spelled if fields[name].shape[1:] == row_shape]

    found = present(names, ())
    if len(found) < len(names):
        found = present(table_names, (3,))[:1]
    if any(name in fields and name not in found for name in new_names):
        return []
    return [column for name in found for column in np.atleast_2d(fields.pop(name).T)]


def _to_eight_bits(values: Array, highest: float) -> tuple[Array, bool]:
    """A channel from 0 to 255, and whether that loses nothing. `highest` tells its range."""
    if values.dtype == np.uint8:
        return values, True
    wide = np.clip(np.nan_to_num(values.astype(np.float64)), -1, 65536)
    if highest > 255:  # 16 bits, which are often 8 bits multiplied by 256 or 257
        narrow = np.clip(wide // 256, 0, 255)
        return narrow, bool(((wide == narrow * 256) | (wide == narrow * 257)).all())
    if values.dtype.kind == "f" and highest <= 1:
        wide *= 255
    narrow = np.clip(wide.round(), 0, 255)
    return narrow, bool((np.abs(wide - narrow) < 1e-3).all() and np.isfinite(values).all())
