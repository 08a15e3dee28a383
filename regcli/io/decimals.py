"""Rows of plain decimals, parsed eight digits at a time: several times faster than `np.loadtxt`, with the same bits."""

from __future__ import annotations

import warnings

import numpy as np

from regcli.core.arrays import Array

_PIECE = 1 << 17  # bytes whose intermediate arrays stay in the cache
_PAD = b" " * 16
_POWERS = 10.0 ** np.arange(17)
_DIGITS_KEPT = np.array([0x0F0F0F0F0F0F0F0F >> 8 * (8 - k) << 8 * (8 - k) for k in range(9)], np.uint64)


def table(text: bytes, separator: str = " ") -> Array:
    """Lines of equally many numbers in any form; a space stands for any white space. Raises ValueError otherwise."""
    parts, at, delimiter = [], 0, separator.strip(" ") or None
    while at < len(text):
        piece = text[at : text.find(b"\n", at + _PIECE) + 1 or len(text)]
        at += len(piece)
        width = len(piece[: piece.find(b"\n")].split(delimiter.encode() if delimiter else None))
        if (rows := parse(piece, width or 1, separator)) is None:
            with warnings.catch_warnings(action="ignore"):  # of text with no rows
                rows = np.loadtxt(piece.decode("latin-1").split("\n"), delimiter=delimiter, comments=None, ndmin=2)
        parts += [rows] if len(rows) else []
    return np.concatenate(parts) if parts else np.empty((0, 1))


def parse(text: bytes, width: int, separator: str = " ") -> Array | None:
    """(rows, width) float64. None unless every line is `width` numbers with no exponent and about 15 digits at most.

    Such a number is an exact integer over an exact power of ten, so one division rounds it correctly.
    """
    values = _numbers(text if text.endswith(b"\n") else text + b"\n", width, separator.encode())
    return None if values is None else values.reshape(-1, width)


def _numbers(text: bytes, width: int, separator: bytes) -> Array | None:
    if text.translate(None, b"0123456789.- \r\n" + (b"\t" if separator == b" " else separator)):
        return None
    data = np.frombuffer(_PAD + text, np.uint8)
    inside = data - np.uint8(ord("-")) <= ord("9") - ord("-")
    edges = np.flatnonzero(inside[1:] != inside[:-1]) + 1
    starts, ends, newlines = edges[::2].copy(), edges[1::2].copy(), np.flatnonzero(data == ord("\n"))
    if len(starts) != width * len(newlines) or (ends[width - 1 :: width] > newlines).any():
        return None
    if (starts[width::width] < newlines[:-1]).any():
        return None
    if separator != b" ":
        follows = data.take(ends).reshape(-1, width)[:, :-1] == separator[0]
        if not follows.all() or follows.size != np.count_nonzero(data == separator[0]):
            return None
    negative, points = data.take(starts) == ord("-"), _points(data, starts, ends)
    if points is None or np.count_nonzero(negative) != np.count_nonzero(data == ord("-")):
        return None
    before, after = points - starts - negative, np.maximum(ends - points - 1, 0)
    if before.max() > 8 or after.max() > 16 or (before + after).min() == 0:
        return None
    words = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    power = _POWERS.take(after)
    whole = _ending_at(words, points, before) * power + _ending_at(words, ends, np.minimum(after, 8))
    if after.max() > 8:
        whole += _ending_at(words, ends - 8, np.maximum(after - 8, 0)) * 1e8
    return None if whole.max() >= 2.0**53 else whole / power * (1.0 - 2.0 * negative)


def _points(data: Array, starts: Array, ends: Array) -> Array | None:
    """Where each number's decimal point is; its end, if it has none."""
    dots = np.flatnonzero(data == ord("."))
    if len(dots) == len(starts):
        return dots if ((dots >= starts) & (dots < ends)).all() else None
    points, owners = ends.copy(), np.searchsorted(ends, dots)
    points[owners] = dots
    return points if np.diff(owners).all() else None


def _ending_at(words: Array, ends: Array, lengths: Array) -> Array:
    """The value of the `lengths` digits before each end, by adding neighbouring digits, then pairs, then fours."""
    x = words[ends - 8] & _DIGITS_KEPT.take(lengths)
    x = (x * np.uint64(10 << 8 | 1)) >> np.uint64(8) & np.uint64(0x00FF00FF00FF00FF)
    x = (x * np.uint64(100 << 16 | 1)) >> np.uint64(16) & np.uint64(0x0000FFFF0000FFFF)
    return ((x * np.uint64(10000 << 32 | 1)) >> np.uint64(32)).view(np.int64)
