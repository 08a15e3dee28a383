"""Which pairs of scans are worth registering: those that look alike, and those that overlap."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from regcli.core.arrays import Array
from regcli.core.sim3 import Sim3
from regcli.jobs.merge.links import ScanSummary

_VOCABULARY_SIZE = 384
_TRAINING_ROWS = 20_000
_K_MEANS_ITERATIONS = 3
_NEAREST_SCANS = 48  # a scan's overlap is measured only with this many, the nearest by centre
_OVERLAP_QUERIES = 200  # points of one scan that are looked up in the other


def similarity(descriptors: Sequence[Array]) -> Array:
    """The (n, n) cosines between the scans' bags of words, with tf-idf weights."""
    count = len(descriptors)
    rows_per_scan = _TRAINING_ROWS // count + 1
    training = np.concatenate([rows[:rows_per_scan] for rows in descriptors]).astype(np.float32)
    if len(training) == 0:
        return np.zeros((count, count))
    words = _train_vocabulary(training)
    histograms = np.array(
        [np.bincount(_nearest_word(rows, words), minlength=len(words)) for rows in descriptors]
    )
    scans_with_word = np.maximum((histograms > 0).sum(axis=0), 1)
    bags = np.sqrt(histograms) * np.log((count + 1) / scans_with_word)
    bags /= np.maximum(np.linalg.norm(bags, axis=1, keepdims=True), 1e-12)
    return bags @ bags.T


def _train_vocabulary(descriptors: Array) -> Array:
    """K-means. A word counts as a member of its own cluster, so that no cluster is empty."""
    shuffled = np.random.default_rng(0).permutation(len(descriptors))
    words = descriptors[shuffled[:_VOCABULARY_SIZE]]
    for _ in range(_K_MEANS_ITERATIONS):
        labels = _nearest_word(descriptors, words)
        sums = words.copy()
        np.add.at(sums, labels, descriptors)
        members = 1 + np.bincount(labels, minlength=len(words))
        words = (sums / members[:, None]).astype(np.float32)
    return words


def _nearest_word(descriptors: Array, words: Array) -> Array:
    # The smallest |d - w|^2 has the largest d.w - |w|^2 / 2.
    closeness = descriptors.astype(np.float32) @ words.T - np.square(words).sum(axis=1) / 2
    return np.argmax(closeness, axis=1)


def predicted_overlaps(poses: Sequence[Sim3], summaries: Sequence[ScanSummary]) -> Array:
    """The `overlaps` of scans under these poses."""
    scans = list(zip(poses, summaries, strict=True))
    samples = [pose.apply(summary.sample) for pose, summary in scans]
    return overlaps(samples, [pose.scale * summary.max_distance for pose, summary in scans])


def overlaps(samples: Sequence[Array], max_distances: Sequence[float]) -> Array:
    """For each pair, the share of one scan that lies near the other: the larger of the two ways.

    `samples` are even, shuffled samples of the scans, all in one frame. A point is near scan k if
    it is within `max_distances[k]` of that scan's sample.
    """
    shares = np.zeros((len(samples), len(samples)))
    present = [scan for scan, sample in enumerate(samples) if len(sample)]
    if len(present) < 2:
        return shares
    centres = np.array([np.median(samples[scan], axis=0) for scan in present])
    _, nearest = KDTree(centres).query(centres, min(_NEAREST_SCANS, len(present)))
    for scan, others in zip(present, np.array(present)[nearest], strict=True):
        tree = KDTree(samples[scan])
        for other in others[others != scan]:
            queries = samples[other][:_OVERLAP_QUERIES]
            distances, _ = tree.query(queries, distance_upper_bound=max_distances[scan])
            shares[scan, other] = np.isfinite(distances).mean()
    return np.maximum(shares, shares.T)
