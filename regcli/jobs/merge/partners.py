"""Which scans of different groups to try next, within a budget of O(n log n) pairs."""

from __future__ import annotations

import math
from collections import Counter

import numpy as np

from regcli.core.arrays import Array

_MOST_PER_ROUND = 8  # scans of one group that try a partner


class Partners:
    def __init__(self, scores: Array, untried: Array) -> None:
        """Both are (n, n): how likely each pair is to overlap, and whether it may be tried."""
        self.scores = scores
        self.untried = untried.copy()
        self._attempts_left = np.full(len(scores), 3 + math.ceil(math.log2(len(scores))))
        self._per_group = 1

    def next_pairs(self, roots: Array) -> list[tuple[int, int]]:
        """Each group but the largest tries its likeliest partners outside, more in each round.

        The later scan of a pair comes first.
        """
        pairs = set()
        for root, _ in Counter(roots.tolist()).most_common()[1:]:
            members = np.flatnonzero((roots == root) & (self._attempts_left > 0))
            allowed = self.untried[members] & (roots != root)
            candidates = np.where(allowed, self.scores[members], -np.inf)
            best_scores = candidates.max(axis=1)
            for row in np.argsort(-best_scores, kind="stable")[: self._per_group]:
                if np.isfinite(best_scores[row]):
                    scan, partner = int(members[row]), int(candidates[row].argmax())
                    self._attempts_left[scan] -= 1
                    pairs.add((max(scan, partner), min(scan, partner)))
        for pair in pairs:
            self.untried[pair] = self.untried[pair[::-1]] = False
        self._per_group = min(self._per_group + 1, _MOST_PER_ROUND)
        return sorted(pairs)
