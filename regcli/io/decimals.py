"""Rows of decimals as float64, with the bits that `np.loadtxt` gives, and sooner.

NumPy parses whole numbers several times faster than fractions. So each number is read without its point, and then
multiplied or divided by a power of ten. Both are exact, which leaves one rounding, as in a correct parser.
"""

from __future__ import annotations

import warnings

import numpy as np

from regcli.core.arrays import Array

_PIECE = 1 << 17  # bytes whose intermediate arrays stay in the cache
_SEPARATORS = ",;|"
_DIGITS = bytes(
    c if chr(c) in "0123456789" else ord(" " if chr(c) in f"eE \t\r\n{_SEPARATORS}" else "?")
    for c in range(256)
)
_X87 = (
    np.finfo(np.longdouble).nmant == 63 and np.dtype(np.longdouble).itemsize == 16
)  # holds any 19 digits
_POWERS = np.array([float(10**k) for k in range(23)])  # those that are exact
_LONG_POWERS = np.cumprod([1] + [10] * 27, dtype=np.longdouble)


def table(text: bytes, separator: str = " ") -> Array:
    """Lines of equally many numbers in any form; a space stands for any white space. Raises ValueError otherwise."""
    parts, at, delimiter = [], 0, separator.strip(" ") or None
    while at < len(text):
        piece = text[at : text.find(b"\n", at + _PIECE) + 1 or len(text)]
        at += len(piece)
        width = len(piece[: piece.find(b"\n")].split(delimiter.encode() if delimiter else None))
        if (rows := parse(piece, width or 1, separator)) is None:
            with warnings.catch_warnings(action="ignore"):  # of text with no rows
                rows = np.loadtxt(
                    piece.decode("latin-1").split("\n"), delimiter=delimiter, comments=None, ndmin=2
                )
        parts += [rows] if len(rows) else []
    return np.concatenate(parts) if parts else np.empty((0, 1))


def parse(text: bytes, width: int, separator: str = " ") -> Array | None:
    """(rows, width) float64. None unless every line is `width` numerals, most of them of 19 digits or fewer."""
    text = b" " + text + b"\n" * (not text.endswith(b"\n"))
    digits = text.translate(_DIGITS, b".+-")
    if (
        b"?" in digits
        or digits.isspace()
        or any(ord(c) in text for c in _SEPARATORS if c != separator)
    ):
        return None
    data = np.frombuffer(text, np.uint8)
    if (words := _words(data, width, ord(separator))) is None or (
        parts := _parts(data, digits, *words)
    ) is None:
        return None
    negative, integers, exponents = parts
    values, unsure = _scaled(integers, exponents)
    if len(unsure) > len(values) // 4 + 8:
        return None
    values *= 1.0 - 2.0 * negative
    values[unsure] = [
        float(text[start:end])
        for start, end in np.column_stack([w[unsure] for w in words]).tolist()
    ]
    return values.reshape(-1, width)


def _words(data: Array, width: int, separator: int) -> tuple[Array, Array] | None:
    """Where each word starts and ends, if every line has `width` of them."""
    inside = data > ord(" ") if separator <= ord(" ") else (data > ord(" ")) & (data != separator)
    edges = np.flatnonzero(inside[1:] != inside[:-1]) + 1
    starts, ends, newlines = (
        edges[::2].copy(),
        edges[1::2].copy(),
        np.flatnonzero(data == ord("\n")),
    )
    if len(starts) != width * len(newlines) or (ends[width - 1 :: width] > newlines).any():
        return None
    if (starts[width::width] < newlines[:-1]).any():
        return None
    if separator != ord(" "):
        follows = data.take(ends).reshape(-1, width)[:, :-1] == separator
        if not follows.all() or follows.size != np.count_nonzero(data == separator):
            return None
    return starts, ends


def _parts(
    data: Array, digits: bytes, starts: Array, ends: Array
) -> tuple[Array, Array, Array] | None:
    """Each word as whether it is negative, a whole number and a power of ten. None if one is no numeral."""
    marks, dots = np.flatnonzero(data | 32 == ord("e")), np.flatnonzero(data == ord("."))
    cuts = _one_each(marks, starts, ends, ends)
    if cuts is None or (points := _one_each(dots, starts, cuts, cuts - 1)) is None:
        return None
    firsts, after_marks = data.take(starts), data.take(marks + 1)
    signs = sum(np.count_nonzero(some == sign) for some in (firsts, after_marks) for sign in b"+-")
    integers = np.fromstring(digits, np.uint64, sep=" ")  # too large a number becomes the largest
    if len(integers) != len(starts) + len(marks) or len(data) - len(digits) != len(dots) + signs:
        return None
    exponents = points + 1 - cuts
    if len(marks):
        owners = np.flatnonzero(cuts != ends)
        places = owners + np.arange(1, len(marks) + 1)
        written = np.minimum(integers[places], 1 << 60).view(np.int64)
        exponents[owners] += np.where(after_marks == ord("-"), -written, written)
        integers = np.delete(integers, places)
    return firsts == ord("-"), integers, exponents


def _one_each(places: Array, starts: Array, ends: Array, otherwise: Array) -> Array | None:
    """The place within each span, or `otherwise`. None if a span has two, or a place is in no span."""
    if len(places) == len(starts):
        return places if ((places >= starts) & (places < ends)).all() else None
    found, owners = otherwise.copy(), np.searchsorted(starts, places, "right") - 1
    found[owners] = places
    return found if np.diff(owners).all() and (places < ends[owners]).all() else None


def _scaled(integers: Array, exponents: Array) -> tuple[Array, Array]:
    """The values, and the indices of those that may be wrongly rounded."""
    sizes = np.abs(exponents)
    long = _X87 and (integers.max() > 1 << 53 or sizes.max() >= len(_POWERS))
    powers = _LONG_POWERS if long else _POWERS
    factors, up = powers.take(sizes, mode="clip"), np.flatnonzero(exponents > 0)
    values = integers / factors
    values[up] = integers[up] * factors[up]
    unsure = (sizes >= len(powers)) | (integers > (10**19 if long else 1 << 53))
    if long:  # rounding 64 bits again, to 53, can go wrong only from exactly half way
        unsure |= values.view(np.uint64)[::2] & 0x7FF == 0x400
    return values.astype(np.float64, copy=False), np.flatnonzero(unsure)
