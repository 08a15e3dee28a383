"""Candidate transforms for the consensus search, from small groups of pairs."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from regcli.backends.unpaired import poses as pose_rows
from regcli.backends.unpaired.base import Compatibility, ScanBackend
from regcli.core.arrays import Array, lengths
from regcli.core.procrustes import Fits, Model
from regcli.registration.paired.sample import Sample

_TOLERANCES = (0.012, 0.04)  # of the target's spread
_SEEDS = 1536


def similar_triangles(
    sample: Sample, model: Model, tried: int, kept: int, rng: np.random.Generator
) -> Array:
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


def compatible_groups(
    sample: Sample, model: Model, backend: ScanBackend, kept: int, rng: np.random.Generator
) -> Fits:
    """Fits to groups of pairs that keep their mutual distances, grown as for the matches of clouds without pairs.

    The noise is not known, so a few tolerances are tried. If the scale is not known either, each seed tries one.
    """
    source_unit, none = (
        float(np.median(lengths(sample.source))) or 1.0,
        np.zeros_like(sample.source),
    )
    matches = backend.put(
        np.hstack([sample.source / source_unit, none, sample.target / sample.spread, none]).T
    )
    units = source_unit / sample.spread
    local = replace(model, scale_low=model.scale_low * units, scale_high=model.scale_high * units)
    best = []
    for tolerance in _TOLERANCES:
        seeds = min(len(sample), _SEEDS) if model.holds_scale else 3 * _SEEDS
        scales = np.exp(rng.normal(0, 0.15, seeds))
        scales[: seeds // 3] = (
            units if 0.2 < units < 5 else 1.0
        )  # equal units are likely, and so are equal sizes
        rule = Compatibility(tolerance, 0.0 if model.holds_scale else 0.01, 256)
        poses, counts = backend.propose(
            matches, scales.clip(local.scale_low, local.scale_high), rule, local
        )
        top = np.argsort(-counts, kind="stable")[: kept // len(_TOLERANCES)]
        best.append(poses[top[counts[top] >= 3]])
    scale, rotation, shift = pose_rows.unpack(np.concatenate(best))
    return Fits(scale / units, rotation, 0 * shift, shift * sample.spread, scale > 0)


def _sides(points: Array, triples: Array) -> Array:
    a, b, c = (points.take(corner, axis=0) for corner in triples.T)
    return np.array([lengths(a - b), lengths(b - c), lengths(c - a)])
