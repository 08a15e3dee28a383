"""What every backend for clouds without pairs offers.

Points are float32, about their cloud's own origin and in its own unit, with NaN in rows that are left out. They stay
in the backend's memory. Poses are rows of `layout.POSE`, and travel as host arrays.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from regcli.backends.paired.base import Data
from regcli.core.arrays import Array
from regcli.core.losses import Loss
from regcli.core.procrustes import Model
from regcli_kernels import layout

_FEWEST_ROWS = 1 << 14  # with fewer, two runs near one query could overlap


class Shape(NamedTuple):
    """How a grid puts cells in buckets; see `layout.GRID_REACH`."""

    per_cell: np.float32
    rows: int
    step_y: int
    step_z: int

    @classmethod
    def of(cls, count: int, cell: float) -> Shape:
        """The steps are the plastic number's, which spread a patch of rows evenly. Cells are a little too large, so
        that rounding cannot hide a neighbour."""
        rows = max(1 << (count // 2).bit_length(), _FEWEST_ROWS)
        return cls(
            np.float32(0.99 / cell),
            rows,
            round(rows * 0.7548776662466927),
            round(rows * 0.5698402909980532),
        )


class Grid(NamedTuple):
    points: Any  # in bucket order
    starts: Any
    shape: Shape


@dataclass(frozen=True)
class Surface:
    """A thinned cloud in grid order, with normals of either sign. A point without one has zeros."""

    grid: Grid
    normals: Any
    voxel: float
    descriptors: Any = None
    nonplanarity: Any = None

    def __len__(self) -> int:
        return len(self.grid.points)


class Order(NamedTuple):
    """Queries are numbered through the source's rows and then the target's. Match i belongs to query
    `first + (i * step + offset) % size`, which scatters neighbours."""

    first: int
    size: int
    step: int
    offset: int


@dataclass(frozen=True)
class Compatibility:
    """Two matches are compatible if their distance is kept to within `tolerance`, plus `stretch` times itself."""

    tolerance: float
    stretch: float = 0.0
    most: int = 64  # of a seed's compatible matches, as many are looked at; a multiple of 64


@dataclass(frozen=True)
class IcpSettings:
    """One run of ICP. Lengths are in the target's unit."""

    source: Surface
    target: Surface
    model: Model
    method: int
    loss: Loss
    max_distance: float  # between corresponding points; a cell at most
    widths: tuple[float, float]  # the loss's width follows the residuals, within these bounds
    tolerance: float  # a step that moves the points by less ends the run
    stride: int = 1  # of the source's rows


class ScanBackend(ABC):
    name: str  # as the report gives it
    steps_per_readback = 1  # how many steps are worth queueing before the poses are read
    _first_slots: int  # most voxel sizes leave few points, so a small table is tried first

    def voxel_downsample(self, points: Any, voxel: float) -> Any:
        """The centroid of each voxel, in order of first appearance."""
        enough = 2 << len(points).bit_length()
        slots = min(enough, self._first_slots)
        while (centroids := self._voxel_downsample(points, voxel, slots)) is None:
            slots = min(8 * slots, max(enough, 2 * slots))
        return centroids

    def surface(self, points: Any, voxel: float) -> Surface:
        """For points that are thinned already."""
        cell = layout.CELL_VOXELS * voxel
        grid = self.grid(points, cell)
        return Surface(grid, self.normals(grid, self.neighbours(grid, cell)), voxel)

    def side_by_side(
        self, first: Callable[[], Surface], second: Callable[[], Surface]
    ) -> tuple[Surface, Surface]:
        """Two clouds' surfaces, made at once if that is faster."""
        return first(), second()

    @abstractmethod
    def take(self, data: Data, rows: Array) -> Array:
        """These rows of an array of either kind, on the host."""

    @abstractmethod
    def load(self, data: Data, origin: Array, unit: float) -> tuple[Any, Callable[[], Array]]:
        """(data - origin) / unit. Rows that are not finite or are (0, 0, 0) become NaN; the function counts both."""

    @abstractmethod
    def occupancy(self, points: Any, stride: int, voxel: float) -> Array:
        """Slots marked at each octave from `voxel` up, by one point from each `stride`; see `layout.OCTAVES`."""

    @abstractmethod
    def _voxel_downsample(self, points: Any, voxel: float, slots: int) -> Any | None:
        """None if a hash table of this size is too small."""

    @abstractmethod
    def grid(self, points: Any, cell: float, stable: bool = True) -> Grid:
        """Without `stable`, a cell's points may come in any order, and `points` may have NaN rows.

        Those are in no bucket, and the grid may end in as many unused rows.
        """

    @abstractmethod
    def neighbours(self, grid: Grid, radius: float) -> Any:
        """For each of the grid's points, the rows of its `layout.NEIGHBOURS` nearest within `radius`, then -1."""

    @abstractmethod
    def normals(self, grid: Grid, neighbours: Any) -> Any: ...

    @abstractmethod
    def describe(self, surface: Surface) -> tuple[Any, Any]:
        """A `layout.DESCRIPTOR` of each point's surroundings, and their nonplanarity, out to `layout.GRID_REACH` cells."""

    @abstractmethod
    def match(self, source: Surface, target: Surface, *orders: Order) -> list[Any]:
        """Tables of `layout.MATCH`: points with the most similar descriptor. One that has none is NaN."""

    @abstractmethod
    def put(self, host: Array) -> Any:
        """A float32 copy in the backend's memory."""

    @abstractmethod
    def host(self, array: Any) -> Array: ...

    @abstractmethod
    def propose(
        self, matches: Any, scales: Array, rule: Compatibility, model: Model
    ) -> tuple[Array, Array]:
        """A pose from the group around each of the first matches, tried at these scales, and its `agreeing` count.

        The count is within twice the rule's tolerance. A group that determines no pose gives NaN and 0.
        """

    @abstractmethod
    def agreeing(self, matches: Any, poses: Array, radius: float) -> Array:
        """For each pose, a mask of the matches that it brings within `radius` with their normals along each other."""

    @abstractmethod
    def contact(self, source: Surface, target: Surface, poses: Array, stride: int) -> Array:
        """For each pose, the `layout.CONTACT` sums of every `stride`-th source point."""

    @abstractmethod
    def begin(self, descent: IcpSettings, poses: Array) -> None: ...

    @abstractmethod
    def step(self) -> None:
        """Pair, weigh, sum and update each pose that is still running."""

    @abstractmethod
    def poses(self) -> Array: ...

    @abstractmethod
    def sums(self, descent: IcpSettings, pose: Array, methods: Sequence[int]) -> Array:
        """The `layout.ICP_SUMS` of a running pose by each of these methods, in place of the descent's own."""

    @abstractmethod
    def distances(
        self, source: Any, target: Any, pose: Array, radii: list[float]
    ) -> tuple[Array, Array]:
        """From each moved source row to the nearest target point, and the `layout.SPREAD` of those points.

        The search widens through `radii`, so that dense regions are settled in small cells. Beyond the last, NaN.
        """
