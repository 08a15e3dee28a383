"""A cloud that keeps its surfaces and descriptors from one alignment for the next."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from regcli.core.cloud import Cloud

if TYPE_CHECKING:
    from regcli.backends.unpaired.base import ScanBackend
    from regcli.registration.unpaired.pyramid import Scan


@dataclass(frozen=True, eq=False)
class PreparedCloud(Cloud):
    """Its points must not change. Results are the same as without it."""

    # By device. A copy of the cloud may have other points, and so begins with none.
    scans: dict[str, Scan] = field(default_factory=dict, init=False)

    def scan(self, backend: ScanBackend, device: str) -> Scan:
        from regcli.registration.unpaired.pyramid import Scan

        if device not in self.scans:
            self.scans[device] = Scan(backend, self.points, keeps_grids=True)
        self.scans[device].reuse(backend)
        return self.scans[device]

    @property
    def nbytes(self) -> int:
        own = self.points.nbytes + sum(values.nbytes for values in self.fields.values())
        return own + sum(scan.nbytes for scan in self.scans.values())
