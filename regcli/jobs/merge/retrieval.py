"""Which pairs of many scans are worth registering: those that look alike, and those that poses lay on each other."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from regcli.core.arrays import Array

_WORDS, _TRAINING_ROWS, _ROUNDS = 384, 20_000, 3
_NEAREST = 48  # scans, by their centres


def likeness(descriptors: Sequence[Array]) -> Array:
    """(n, n) cosines between the scans' bags of words, in which a word that every scan has counts little."""
    rng, share = np.random.default_rng(0), _TRAINING_ROWS // len(descriptors) + 1
    training = np.concatenate([rows[:share] for rows in descriptors]).astype(np.float32)
    if len(training) == 0:
        return np.zeros((len(descriptors),) * 2)
    words = training[rng.permutation(len(training))[:_WORDS]]

    def nearest(rows: Array) -> Array:
        return np.argmax(
            rows.astype(np.float32) @ words.T - np.square(words).sum(axis=1) / 2, axis=1
        )

    for _ in range(_ROUNDS):
        chosen, sums = nearest(training), words.copy()
        np.add.at(sums, chosen, training)
        words = (sums / (1 + np.bincount(chosen, minlength=len(words)))[:, None]).astype(np.float32)
    counts = np.array([np.bincount(nearest(rows), minlength=len(words)) for rows in descriptors])
    bags = np.sqrt(counts) * np.log((len(counts) + 1) / np.maximum((counts > 0).sum(axis=0), 1))
    bags /= np.maximum(np.linalg.norm(bags, axis=1, keepdims=True), 1e-12)
    return bags @ bags.T


def overlaps(outlines: Sequence[Array], reaches: Sequence[float]) -> Array:
    """(n, n) shares of the smaller outline within reach of the other. Outlines are even samples, in one frame."""
    shares = np.zeros((len(outlines),) * 2)
    present = [k for k, outline in enumerate(outlines) if len(outline)]
    if len(present) > 1:
        centres = np.array([np.median(outlines[k], axis=0) for k in present])
        _, nearest = KDTree(centres).query(centres, min(_NEAREST, len(present)))
        for k, others in zip(present, np.array(present)[nearest], strict=True):
            tree = KDTree(outlines[k])
            for other in others[others != k]:
                distances, _ = tree.query(outlines[other][:200], distance_upper_bound=reaches[k])
                shares[k, other] = np.isfinite(distances).mean()
    return np.maximum(shares, shares.T)
