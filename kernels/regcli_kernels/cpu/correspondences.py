"""Correspondences between the most similar descriptors, and their table; see `layout.MATCH`.

Descriptors are compared as bytes, of which one instruction multiplies four times as many as it
does floats. Rounding moves an entry by 0.002 at most, and the nearest descriptor is about 0.3 away.
"""

from __future__ import annotations

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.vec3 import Array, block, dot, fill, put_column, row
from regcli_kernels.runtime import cpu_lanes as lanes
from regcli_kernels.runtime.cpu_lanes import WIDTH, Lanes
from regcli_kernels.runtime.cpu_loop import helper, parallel_loop

WORDS = layout.DESCRIPTOR // 4  # of four bytes each
GROUP = 2 * WIDTH  # descriptors; clouds are padded to a multiple of this
_PER_UNIT = 256  # an entry is cut off at a half, which takes a quarter of all neighbours in one bin
_LARGEST_BYTE = 127
_NO_DESCRIPTOR = 1 << 20  # in place of half a squared length, so that any descriptor is nearer
_LOWEST = np.iinfo(np.int32).min
_HIGHEST = np.iinfo(np.int32).max
_BAND = 64  # rows that stay in the nearest cache while the columns pass

# Words in (block, word, lane), for blocks of `WIDTH` descriptors; and half of each squared length.
Packed = tuple[Array, Array]
Best = tuple[Lanes, Lanes]  # scores, and whose they are


@parallel_loop
def pack(task: int, size: int, descriptors: Array, packed: Packed) -> None:
    words, halves = packed
    first, end = block(task, size, len(halves))
    for i in range(first, end):
        squared = 0
        for word in range(words.shape[1]):
            value = 0
            for k in range(4 * (i < len(descriptors))):
                entry = descriptors[i, 4 * word + k] * np.float32(_PER_UNIT) + np.float32(0.5)
                byte = min(int(entry), _LARGEST_BYTE)
                squared += byte * byte
                value |= byte << (8 * k)
            words[i // WIDTH, word, i % WIDTH] = value
        halves[i] = squared // 2 if squared else _NO_DESCRIPTOR


@helper
def _better(best: Best, scores: Lanes, whose: Lanes) -> Best:
    return lanes.maximum(scores, best[0]), lanes.where(scores > best[0], whose, best[1])


@helper
def _add_products(sums: Best, left: Lanes, right: Lanes, word: int) -> Best:
    both = lanes.splat(word)
    return lanes.add_byte_products(sums[0], both, left), lanes.add_byte_products(
        sums[1], both, right
    )


@parallel_loop
def best(
    task: int, size: int, rows: Packed, columns: Packed, of_rows: Array, of_columns: Array
) -> None:
    """The nearest column of each row, and of each column the nearest among a task's `size` rows.

    The first wins among equals. `of_columns` is (task, score or row, column), where a score is the
    dot product less half the row's squared length.
    """
    row_words, row_halves = rows
    words, halves = columns
    kept = lanes.scratch((_BAND, 2, WIDTH), np.int32)  # for each row, the best column in each lane
    fill(of_columns[task, 0], _LOWEST)
    start, stop = block(task, size, len(row_halves))
    for band in range(start, stop, _BAND):
        end = min(band + _BAND, stop)
        for i in range(_BAND):
            lanes.store(lanes.splat(_LOWEST), kept, i, 0, 0)
        for j in range(0, len(halves), GROUP):
            left = lanes.load(of_columns, task, 0, j), lanes.load(of_columns, task, 1, j)
            after = j + WIDTH
            right = lanes.load(of_columns, task, 0, after), lanes.load(of_columns, task, 1, after)
            for first in range(band, end, 4):
                a = b = c = d = lanes.splat(0), lanes.splat(0)
                own, lane = row_words[first // WIDTH], np.uint64(first % WIDTH)
                for word in range(WORDS):
                    one = lanes.load(words, j // WIDTH, word, 0)
                    other = lanes.load(words, j // WIDTH + 1, word, 0)
                    a = _add_products(a, one, other, own[word, lane])
                    b = _add_products(b, one, other, own[word, lane + np.uint64(1)])
                    c = _add_products(c, one, other, own[word, lane + np.uint64(2)])
                    d = _add_products(d, one, other, own[word, lane + np.uint64(3)])
                for k in range(4):
                    i, products = first + k, (a, b, c, d)[k]
                    half = row_halves[np.uint64(i)]
                    left = _better(left, products[0] - half, lanes.splat(i))
                    right = _better(right, products[1] - half, lanes.splat(i))
                    top = lanes.load(kept, i - band, 0, 0), lanes.load(kept, i - band, 1, 0)
                    top = _better(top, products[0] - lanes.load(halves, j), lanes.splat(j))
                    top = _better(top, products[1] - lanes.load(halves, after), lanes.splat(after))
                    lanes.store(top[0], kept, i - band, 0, 0)
                    lanes.store(top[1], kept, i - band, 1, 0)
            for k in range(2):
                lanes.store(left[k], of_columns, task, k, j)
                lanes.store(right[k], of_columns, task, k, after)
        for i in range(band, end):
            lack = 0 - lanes.load(kept, i - band, 0, 0)
            places = lanes.load(kept, i - band, 1, 0) + lanes.numbers()
            of_rows[i] = lanes.least(lanes.where(lack == lanes.least(lack), places, _HIGHEST))


@parallel_loop
def best_of_tasks(task: int, size: int, of_columns: Array, out: Array) -> None:
    first, end = block(task, size, len(out))
    for j in range(first, end, WIDTH):
        top = lanes.splat(_LOWEST), lanes.splat(0)
        for k in range(len(of_columns)):
            top = _better(top, lanes.load(of_columns, k, 0, j), lanes.load(of_columns, k, 1, j))
        lanes.store(top[1], out, j)


@parallel_loop
def table(
    task: int,
    size: int,
    source: tuple[Array, Array, Array],
    target: tuple[Array, Array, Array],
    order: tuple[int, int, int, int],
    out: Array,
) -> None:
    """Column k is the correspondence of query `first + (k * step + offset) % count`.

    A cloud is its points, their normals and their partners. The source's points are the first
    queries. A column that lacks either normal is NaN.
    """
    first, count, step, offset = order
    start, end = block(task, size, count)
    for k in range(start, end):
        query = first + (k * step + offset) % count
        j = source[2][query] if query < len(source[0]) else query - len(source[0])
        i = query if query < len(source[0]) else target[2][j]
        n, m = row(source[1], i), row(target[1], j)
        vectors = row(source[0], i), n, row(target[0], j), m
        for place in range(len(vectors)):
            x, y, z = vectors[place]
            nan = np.float32(np.nan)
            put_column(
                out, 3 * place, k, (x, y, z) if dot(n, n) * dot(m, m) > 0 else (nan, nan, nan)
            )
