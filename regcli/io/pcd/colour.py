"""PCL's packed colour: four bytes, 0xAARRGGBB, declared as one float or one integer."""

from __future__ import annotations

import numpy as np

from regcli.core.arrays import Array
from regcli.io.pcd.header import Field

CHANNELS = ("red", "green", "blue")
_OPAQUE = 0xFF000000


def is_packed(field: Field) -> bool:
    return field.name.lower() in ("rgb", "rgba") and field.size == field.type.itemsize == 4


def unpack(column: Array) -> dict[str, Array]:
    """Red, green, blue and alpha of an (N, 1) column, which is float64 where a float was read from text."""
    if column.dtype.itemsize == 8:
        # Opaque colours can be NaN as floats, so some writers print the integer although they declare a float.
        integers = ((column >= _OPAQUE) & (column < 1 << 32)).all()
        with np.errstate(all="ignore"):
            column = column.astype("<u4" if integers else "<f4")
    blue, green, red, alpha = column.view(np.uint8).T
    return {"red": red, "green": green, "blue": blue, "alpha": alpha}


def pack(channels: list[Array], top: int) -> tuple[Array, bool]:
    """An (N, 1) column from red, green, blue and perhaps alpha, and whether 8 bits held them."""
    packed = np.full((len(channels[0]), 4), top, np.uint8)
    exact = True
    for group, places in ((channels[:3], (2, 1, 0)), (channels[3:], (3,))):
        highest = max((float(np.fmax.reduce(values, initial=0)) for values in group), default=0)
        for values, place in zip(group, places, strict=False):
            packed[:, place], held = _eight_bits(values, highest)
            exact &= held
    return packed.view("<u4"), exact


def _eight_bits(values: Array, highest: float) -> tuple[Array, bool]:
    if values.dtype == np.uint8:
        return values, True
    wide = np.clip(np.nan_to_num(values.astype(np.float64)), -1, 65536)
    if highest > 255:  # 16 bits, made from 8 by a factor of 256 or 257 if not measured
        narrow = np.clip(wide // 256, 0, 255)
        return narrow, bool(((wide == narrow * 256) | (wide == narrow * 257)).all())
    wide *= 255 if values.dtype.kind == "f" and highest <= 1 else 1
    narrow = np.clip(wide.round(), 0, 255)
    return narrow, bool((np.abs(wide - narrow) < 1e-3).all() and np.isfinite(values).all())
