"""Candidate transforms for the consensus search, from small groups of pairs."""

from __future__ import annotations

import itertools

import numpy as np

from regcli.core.arrays import Array, lengths
from regcli.core.procrustes import Model
from regcli.solve.sample import Sample


def similar_triangles(sample: Sample, model: Model, tried: int, kept: int, rng: np.random.Generator) -> Array:
    """(kept, 3) rows: of `tried` random triples, those whose two triangles are nearest to the same shape."""
    count = len(sample)
    if count**3 <= 6 * tried and count <= 40:
        triples = np.array(list(itertools.combinations(range(count), 3)))
    else:
        triples = rng.integers(count, size=(tried, 3))
    if len(triples) <= kept:
        return triples
    source, target = (_sides(points, triples) for points in (sample.source, sample.target))
    with np.errstate(all="ignore"):
        scale = np.clip(target.sum(axis=0) / source.sum(axis=0), model.scale_low, model.scale_high)
        mismatch = np.abs(target - scale * source).max(axis=0) / target.min(axis=0)
    return triples[np.argpartition(mismatch, kept)[:kept]]  # NaN, from a repeated row, sorts last


def _sides(points: Array, triples: Array) -> Array:
    a, b, c = (points.take(corner, axis=0) for corner in triples.T)
    return np.array([lengths(a - b), lengths(b - c), lengths(c - a)])
