"""Scans that take part in many pairs, and a search among them, which keep to the descriptors that they have."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from regcli.backends.paired.base import Data
from regcli.backends.unpaired.base import ScanBackend, Surface
from regcli.core.arrays import Array
from regcli.registration.unpaired import verdict
from regcli.registration.unpaired.correspondences import SAME_POSE
from regcli.registration.unpaired.hypotheses import COARSE_POINTS, Search
from regcli.registration.unpaired.level import Level
from regcli.registration.unpaired.pyramid import Scan

_RUNG = 1.5  # between the voxels of the search's two levels
_MOST_KEPT = 6  # described surfaces; a free scale asks for ever new ones


def common_voxel(voxels: Sequence[float], spacings: Sequence[float]) -> float:
    """The scans' median voxel, or up to a rung more if sparser scans can then use it too."""
    median = statistics.median(voxels)
    return max([median, *(spacing for spacing in spacings if spacing < _RUNG * median)])


class SharedScan(Scan):
    """The search's voxels come from a ladder through `ladder`, a length in the input's unit that all scans share."""

    def __init__(self, backend: ScanBackend, data: Data) -> None:
        super().__init__(backend, data)
        self.ladder: float | None = None  # without one, the scan's own coarse voxel
        self.described = 0  # how many sets of descriptors were computed

    def settled(self, voxel: float, least: float, points: float) -> float:
        if points > 4 * COARSE_POINTS:  # fine registration needs no descriptors
            return max(voxel, least)
        base = self.ladder / self.unit if self.ladder else self.voxel_for(COARSE_POINTS)
        rung = round(math.log(voxel / base, _RUNG))
        if (
            self.ladder and points == COARSE_POINTS and abs(rung) == 1
        ):  # a first look bears being a rung off
            rung = 0
        return base * _RUNG ** max(rung, math.ceil(math.log(least / base, _RUNG) - 1e-9))

    def surface(self, voxel: float, grain: float = 1.0) -> Surface:
        return super().surface(_rounded(voxel), grain)

    def describe(self, voxel: float) -> Surface:
        self.described += self.surface(voxel).descriptors is None
        return super().describe(_rounded(voxel))

    def tidy(self) -> None:
        """Frees the surfaces that only one pair had a use for."""
        described = [
            (key, surface)
            for key, surface in self._surfaces.items()
            if surface.descriptors is not None
        ]
        self._surfaces = dict(described[:_MOST_KEPT])


class LoopSearch(Search):
    """Checks a pose that other links predict. It describes the scans at a second voxel only if the first points to
    another pose, and with one voxel alone it asks for three times the evidence."""

    _cut_short = False

    @property
    def needed(self) -> int:
        return super().needed * (3 if self._cut_short else 1)

    def _attempt(self, level: Level, hints: Array, band: float) -> None:
        if self.model.holds_scale and self.best and self.hinted:
            elsewhere = (
                verdict.apart(self.best.level, self.best.pose, self.hinted.pose) >= SAME_POSE
            )
            self._cut_short = not (elsewhere and self.trusted)
        if not self._cut_short:
            super()._attempt(level, hints, band)


def _rounded(voxel: float) -> float:
    """One rung, reached through different partners' units, differs in its last bits."""
    return float(f"{voxel:.9g}")
