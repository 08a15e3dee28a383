"""A scan that takes part in many pairs, and so keeps to voxel sizes at which its descriptors can be used again."""

from __future__ import annotations

import math

from regcli.backends.pairs import Data
from regcli.backends.scans import ScanBackend, Surface
from regcli.solve.scan import Scan
from regcli.solve.search import COARSE_POINTS

_RUNG = 1.5  # between the voxels of the search's two levels
_MOST_KEPT = 6  # described surfaces; a free scale asks for ever new ones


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
        rung = max(round(math.log(voxel / base, _RUNG)), math.ceil(math.log(least / base, _RUNG) - 1e-9))
        return base * _RUNG**rung

    def surface(self, voxel: float, grain: float = 1.0) -> Surface:
        return super().surface(_rounded(voxel), grain)

    def describe(self, voxel: float) -> Surface:
        self.described += self.surface(voxel).descriptors is None
        return super().describe(_rounded(voxel))

    def tidy(self) -> None:
        """Frees the surfaces that only one pair had a use for."""
        described = [(key, surface) for key, surface in self._surfaces.items() if surface.descriptors is not None]
        self._surfaces = dict(described[:_MOST_KEPT])


def _rounded(voxel: float) -> float:
    """One rung, reached through different partners' units, differs in its last bits."""
    return float(f"{voxel:.9g}")
