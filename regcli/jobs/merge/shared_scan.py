"""Scans that take part in many pairs, and so keep to voxels at which they are described already."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from regcli.backends.paired.base import Data
from regcli.backends.unpaired.base import ScanBackend, Surface
from regcli.registration.unpaired.pyramid import COARSE_POINTS, Scan

_VOXEL_RATIO = 1.5  # between neighbouring sizes, as between the search's two levels
_MOST_KEPT = 6  # described surfaces; a free scale asks for ever new ones


def common_voxel(voxels: Sequence[float], spacings: Sequence[float]) -> float:
    """The scans' median voxel, or up to one size more if sparser scans can then use it too."""
    median = statistics.median(voxels)
    return max([median, *(spacing for spacing in spacings if spacing < _VOXEL_RATIO * median)])


class SharedScan(Scan):
    """The search's voxels are `shared_voxel` times powers of `_VOXEL_RATIO`."""

    def __init__(self, backend: ScanBackend, data: Data) -> None:
        super().__init__(backend, data)
        self.shared_voxel: float | None = None  # in the input's unit; by default its coarse one
        self.described = 0  # how many sets of descriptors were computed

    def choose_voxel(self, wanted: float, smallest: float, points: float) -> float:
        if points > 4 * COARSE_POINTS:  # fine registration needs no descriptors
            return super().choose_voxel(wanted, smallest, points)
        base = self.shared_voxel / self.unit if self.shared_voxel else self.voxel_for(COARSE_POINTS)
        power = round(math.log(wanted / base, _VOXEL_RATIO))
        # The first level works as well one size off, and the common size is described already.
        if self.shared_voxel and points == COARSE_POINTS and abs(power) == 1:
            power = 0
        least_power = math.ceil(math.log(smallest / base, _VOXEL_RATIO) - 1e-9)
        return base * _VOXEL_RATIO ** max(power, least_power)

    def describe(self, voxel: float) -> Surface:
        if self.surface(voxel).descriptors is None:
            self.described += 1
        return super().describe(voxel)

    @property
    def coarse(self) -> Surface:
        """The surface at the first level of a search."""
        wanted = self.voxel_for(COARSE_POINTS)
        return self.surface(self.choose_voxel(wanted, self.spacing, COARSE_POINTS))

    def drop_undescribed(self) -> None:
        """Frees the surfaces that only one pair had a use for."""
        described = [item for item in self._surfaces.items() if item[1].descriptors is not None]
        self._surfaces = dict(described[:_MOST_KEPT])
