"""A parser for rows of decimals that gives the same float64 bits as `np.loadtxt`, but faster.

NumPy parses integers several times faster than fractions. So each number is read without its
point, and then multiplied or divided by a power of ten. Both operands are exact, which leaves one
rounding, as in a correct parser.
"""

from __future__ import annotations

import warnings

import numpy as np

from regcli.core.arrays import Array

_CHUNK_BYTES = 1 << 17  # small enough that the intermediate arrays stay in the CPU's cache
_SEPARATORS = ",;|"
# Whether a long double is x87's 80-bit float, whose mantissa holds any 19 digits.
_X87 = np.finfo(np.longdouble).nmant == 63 and np.dtype(np.longdouble).itemsize == 16
# The powers of ten that float64 and x87 hold exactly.
_POWERS = np.array([float(10**k) for k in range(23)])
_X87_POWERS = np.cumprod([1] + [10] * 27, dtype=np.longdouble)


def _translated(char: str) -> str:
    """Digits stay, whatever ends an integer becomes a space, and the rest becomes "?"."""
    if char in "0123456789":
        return char
    return " " if char in f"eE \t\r\n{_SEPARATORS}" else "?"


_TO_INTEGERS = bytes(ord(_translated(chr(code))) for code in range(256))


def table(text: bytes, separator: str = " ") -> Array:
    """Lines of equally many numbers in any form. Raises ValueError for anything else.

    A space as `separator` stands for any white space.
    """
    delimiter = None if separator == " " else separator
    parts = []
    start = 0
    while start < len(text):
        end = text.find(b"\n", start + _CHUNK_BYTES) + 1 or len(text)
        chunk = text[start:end]
        start = end
        first_line = chunk[: chunk.find(b"\n")]
        width = len(first_line.split(delimiter.encode() if delimiter else None))
        rows = parse(chunk, width or 1, separator)
        if rows is None:
            lines = chunk.decode("latin-1").split("\n")
            with warnings.catch_warnings(action="ignore"):  # NumPy warns of text with no rows
                rows = np.loadtxt(lines, delimiter=delimiter, comments=None, ndmin=2)
        if len(rows):
            parts.append(rows)
    return np.concatenate(parts) if parts else np.empty((0, 1))


def parse(text: bytes, width: int, separator: str = " ") -> Array | None:
    """The fast path of `table`: (rows, width) float64.

    None unless every line is `width` plain numbers, most of them of 19 digits or fewer.
    """
    text = b" " + text
    if not text.endswith(b"\n"):
        text += b"\n"
    digits = text.translate(_TO_INTEGERS, b".+-")
    has_other_separator = any(ord(other) in text for other in _SEPARATORS if other != separator)
    if b"?" in digits or digits.isspace() or has_other_separator:
        return None

    chars = np.frombuffer(text, np.uint8)
    spans = _word_spans(chars, width, ord(separator))
    if spans is None:
        return None
    starts, ends = spans
    parts = _split_numbers(chars, digits, starts, ends)
    if parts is None:
        return None
    negative, mantissas, exponents = parts

    values, inexact = _scale(mantissas, exponents)
    if len(inexact) > len(values) // 4 + 8:
        return None
    values *= 1.0 - 2.0 * negative
    redo = zip(starts[inexact].tolist(), ends[inexact].tolist(), strict=True)
    values[inexact] = [float(text[start:end]) for start, end in redo]
    return values.reshape(-1, width)


def _word_spans(chars: Array, width: int, separator: int) -> tuple[Array, Array] | None:
    """Where each word starts and ends. None unless every line has `width` words."""
    in_word = chars > ord(" ")
    if separator > ord(" "):
        in_word &= chars != separator
    edges = np.flatnonzero(in_word[1:] != in_word[:-1]) + 1
    starts = edges[::2].copy()
    ends = edges[1::2].copy()

    newlines = np.flatnonzero(chars == ord("\n"))
    if len(starts) != width * len(newlines):
        return None
    if (ends[width - 1 :: width] > newlines).any() or (starts[width::width] < newlines[:-1]).any():
        return None
    if separator != ord(" "):  # one must follow each word but a line's last, and be nowhere else
        followed = chars.take(ends).reshape(-1, width)[:, :-1] == separator
        if not followed.all() or followed.size != np.count_nonzero(chars == separator):
            return None
    return starts, ends


def _split_numbers(
    chars: Array, digits: bytes, starts: Array, ends: Array
) -> tuple[Array, Array, Array] | None:
    """Each word's sign (true if negative), integer mantissa and power of ten.

    None if a word is not a number.
    """
    e_marks = np.flatnonzero(chars | 32 == ord("e"))  # bit 5 makes a letter lower case
    dots = np.flatnonzero(chars == ord("."))
    mantissa_ends = _position_in_each_span(e_marks, starts, ends, default=ends)
    if mantissa_ends is None:
        return None
    points = _position_in_each_span(dots, starts, mantissa_ends, default=mantissa_ends - 1)
    if points is None:
        return None

    # Each mantissa and each exponent gives one integer. One that is too large saturates.
    integers = np.fromstring(digits, np.uint64, sep=" ")
    if len(integers) != len(starts) + len(e_marks):
        return None
    # `digits` lacks the dots and signs. A sign may only start a word or an exponent.
    first_chars = chars.take(starts)
    after_e = chars.take(e_marks + 1)
    signs = sum(np.count_nonzero(some == sign) for some in (first_chars, after_e) for sign in b"+-")
    if len(chars) - len(digits) != len(dots) + signs:
        return None

    exponents = points + 1 - mantissa_ends
    if len(e_marks):
        words_with_e = np.flatnonzero(mantissa_ends != ends)
        exponent_indices = words_with_e + np.arange(1, len(e_marks) + 1)
        written = np.minimum(integers[exponent_indices], 1 << 60).view(np.int64)
        exponents[words_with_e] += np.where(after_e == ord("-"), -written, written)
        integers = np.delete(integers, exponent_indices)
    return first_chars == ord("-"), integers, exponents


def _position_in_each_span(
    positions: Array, starts: Array, ends: Array, default: Array
) -> Array | None:
    """For each span, the one of `positions` that lies in it, or else its `default`.

    None if a span holds two, or a position lies in no span.
    """
    if len(positions) == len(starts):
        return positions if ((positions >= starts) & (positions < ends)).all() else None
    spans = np.searchsorted(starts, positions, "right") - 1
    found = default.copy()
    found[spans] = positions
    return found if np.diff(spans).all() and (positions < ends[spans]).all() else None


def _scale(mantissas: Array, exponents: Array) -> tuple[Array, Array]:
    """`mantissas * 10**exponents`, and the indices of the values that may be wrongly rounded."""
    magnitudes = np.abs(exponents)
    use_x87 = _X87 and (mantissas.max() > 1 << 53 or magnitudes.max() >= len(_POWERS))
    powers = _X87_POWERS if use_x87 else _POWERS
    max_mantissa = 10**19 if use_x87 else 1 << 53

    factors = powers.take(magnitudes, mode="clip")
    values = mantissas / factors
    positive = np.flatnonzero(exponents > 0)
    values[positive] = mantissas[positive] * factors[positive]

    inexact = (magnitudes >= len(powers)) | (mantissas > max_mantissa)
    if use_x87:  # rounding 64 bits again, to 53, can go wrong only from exactly half way
        inexact |= values.view(np.uint64)[::2] & 0x7FF == 0x400
    return values.astype(np.float64, copy=False), np.flatnonzero(inexact)
