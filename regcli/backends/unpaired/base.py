"""What every backend for clouds without pairs offers.

Points are float32, about their cloud's own origin and in its own unit, with NaN in rows that are
left out. They stay in the backend's memory, and arrays that do are typed `Any`. Poses are rows of
`layout.POSE`, and travel as host arrays. A small result comes as a `Later`, so that a caller can
queue several and wait for the device once.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from regcli.backends.distances import Distances
from regcli.backends.paired.base import Data
from regcli.core.arrays import Array
from regcli.core.losses import Loss
from regcli.core.procrustes import Model
from regcli_kernels import layout

Later = Callable[[], Array]

_FEWEST_ROWS = 1 << 14  # in a grid's table; with fewer, two runs near one query could overlap
_PLASTIC_STEPS = 0.7548776662466927, 0.5698402909980532  # 1/p and 1/p^2, for the plastic number p


class Shape(NamedTuple):
    """How a grid puts cells in buckets; see `layout.GRID_REACH`."""

    per_cell: np.float32
    rows: int
    step_y: int
    step_z: int

    @classmethod
    def of(cls, count: int, cell: float) -> Shape:
        """For `count` points. The steps spread the runs of any patch evenly over the table."""
        per_cell = np.float32(0.99 / cell)  # slightly large cells: rounding cannot hide a neighbour
        rows = max(1 << (count // 2).bit_length(), _FEWEST_ROWS)
        step_y, step_z = (round(rows * step) for step in _PLASTIC_STEPS)
        return cls(per_cell, rows, step_y, step_z)


class Grid(NamedTuple):
    points: Any  # in bucket order
    starts: Any  # each bucket's first row in `points`
    shape: Shape
    columns: Any = None  # on the CPU, the same points as its searches read them

    @property
    def nbytes(self) -> int:
        return _nbytes(self.points, self.starts, self.columns)


@dataclass(frozen=True)
class Surface:
    """A downsampled cloud in grid order. Normals have either sign, and a missing one is zeros."""

    grid: Grid
    normals: Any
    voxel: float
    on_surface: Any = None  # 1 or 0 for each point; see `layout.SURFACE_VARIATION`
    descriptors: Any = None
    nonplanarity: Any = None

    def __len__(self) -> int:
        return len(self.grid.points)

    @property
    def nbytes(self) -> int:
        return self.grid.nbytes + _nbytes(self.normals, self.on_surface, self.descriptors)


def _nbytes(*arrays: Any) -> int:
    return sum(array.nbytes for array in arrays if array is not None)


class RangeImage(NamedTuple):
    """A cloud as seen from one point; see `layout.CUBE_SIDE`."""

    points: Any
    sensor: Array  # float32, on the host
    pixels: Any


class Order(NamedTuple):
    """The order of a table of correspondences, which scatters neighbouring points.

    Queries are numbered through the source's rows and then the target's. Column i of the table
    belongs to query `first + (i * step + offset) % size`.
    """

    first: int
    size: int
    step: int
    offset: int


@dataclass(frozen=True)
class Compatibility:
    """When two correspondences are compatible.

    Their distance in the source and in the target may differ by `tolerance`, plus `stretch` times
    that distance.
    """

    tolerance: float
    stretch: float = 0.0
    most: int = 64  # how many of a seed's compatible ones are considered; a multiple of 64


@dataclass(frozen=True)
class IcpSettings:
    """One run of ICP. Lengths are in the target's unit."""

    source: Surface
    target: Surface
    model: Model
    method: int  # one of `layout.METHOD_CODES`
    loss: Loss
    max_distance: float  # between corresponding points; a cell at most
    widths: tuple[float, float]  # the loss's width follows the residuals, within these bounds
    tolerance: float  # a step that moves the points by less ends the run
    stride: int = 1  # of the source's rows

    def __post_init__(self) -> None:
        check_method(self.method)


def check_method(code: int) -> None:
    if code not in layout.METHOD_CODES:
        raise ValueError(f"the kernels have no ICP method with the code {code!r}")


class ScanBackend(ABC):
    """The steps of global registration and ICP. It owns the state of one ICP run at a time."""

    name: str  # as the report gives it
    steps_per_readback = 1  # how many steps are worth queueing before the poses are read
    _first_slots: int  # most voxel sizes leave few points, so a small hash table is tried first

    def voxel_downsample(self, points: Any, voxel: float) -> Any:
        """The centroid of each voxel, in order of first appearance."""
        enough = 2 << len(points).bit_length()
        slots = min(enough, self._first_slots)
        while True:
            centroids = self._voxel_downsample(points, voxel, slots)
            if centroids is not None:
                return centroids
            slots = min(8 * slots, max(enough, 2 * slots))

    def surface(self, points: Any, voxel: float) -> Surface:
        """The grid and normals of points that are already downsampled."""
        cell = layout.CELL_VOXELS * voxel
        grid = self.grid(points, cell)
        normals, on_surface = self.normals(grid, self.neighbours(grid, cell))
        return Surface(grid, normals, voxel, on_surface)

    def side_by_side(
        self, first: Callable[[], Surface], second: Callable[[], Surface]
    ) -> tuple[Surface, Surface]:
        """Two clouds' surfaces, made at once if that is faster."""
        return first(), second()

    @abstractmethod
    def take(self, data: Data, rows: Array) -> Array:
        """These rows of an array of either kind, on the host."""

    @abstractmethod
    def load(self, data: Data, origin: Array, unit: float) -> tuple[Any, Later]:
        """(data - origin) / unit, with NaN in rows that are not finite or are (0, 0, 0).

        The second result is the numbers of those two kinds of row.
        """

    @abstractmethod
    def occupancy(self, points: Any, stride: int, voxel: float) -> Later:
        """The bitmap slots that occupied voxels mark, at `layout.OCTAVES` sizes from `voxel` up.

        One point from each `stride` rows takes part.
        """

    @abstractmethod
    def _voxel_downsample(self, points: Any, voxel: float, slots: int) -> Any | None:
        """None if a hash table of this size is too small."""

    @abstractmethod
    def grid(self, points: Any, cell: float, stable: bool = True) -> Grid:
        """Sort points into a neighbour grid with cells of this size.

        Without `stable`, a cell's points may come in any order, and `points` may have NaN rows.
        Those are in no bucket, and the grid may end in as many unused rows.
        """

    def search_grid(self, points: Any, cell: float) -> Grid:
        """A grid for `distances` alone. `points` may have NaN rows."""
        return self.grid(points, cell, stable=False)

    @abstractmethod
    def neighbours(self, grid: Grid, radius: float) -> Any:
        """The rows of each grid point's `layout.NEIGHBOURS` nearest within `radius`, then -1."""

    @abstractmethod
    def normals(self, grid: Grid, neighbours: Any) -> tuple[Any, Any]:
        """Normals of either sign, and `Surface.on_surface`.

        A normal is zero where the neighbours are too few or lie on a line.
        """

    @abstractmethod
    def describe(self, surface: Surface) -> tuple[Any, Any]:
        """Each point's `layout.DESCRIPTOR` and non-planarity, over `layout.GRID_REACH` cells."""

    @abstractmethod
    def correspondences(self, source: Surface, target: Surface, *orders: Order) -> list[Any]:
        """A table of correspondences in each order; see `layout.MATCH`.

        Each point of either cloud is paired with the other cloud's most similar descriptor. A
        correspondence is NaN if either of its points has no descriptor.
        """

    @abstractmethod
    def put(self, host: Array) -> Any:
        """A float32 copy in the backend's memory."""

    def host(self, array: Any) -> Array:
        """One of the backend's arrays, on the host."""
        return self.later(array)()

    @abstractmethod
    def later(self, array: Any) -> Later:
        """`host`, of an array that no later step changes."""

    @abstractmethod
    def joined(self, clouds: Sequence[Any], poses: Array) -> Any:
        """The points of these clouds in one array, each under its pose."""

    @abstractmethod
    def propose(
        self, table: Any, scales: Array, rule: Compatibility, model: Model
    ) -> tuple[Array, Array]:
        """A pose hypothesis for each of `scales`, and its number of inliers.

        Hypothesis k is fitted to the compatible group around the table's correspondence k; these
        seeds repeat if there are more scales. Inliers are those of `inliers`, within twice the
        rule's tolerance. A group that determines no pose gives NaN and 0.
        """

    @abstractmethod
    def inliers(self, table: Any, poses: Array, radius: float) -> Later:
        """For each pose, a mask of its inliers: within `radius`, and with parallel normals."""

    @abstractmethod
    def contact(self, source: Surface, target: Surface, poses: Array, stride: int) -> Later:
        """For each pose, the `layout.CONTACT` sums of every `stride`-th source point."""

    @abstractmethod
    def render(self, points: Any, stride: int, sensor: Array) -> RangeImage:
        """The range image of every `stride`-th point, from `sensor`."""

    @abstractmethod
    def sight(
        self, surface: Surface, image: RangeImage, poses: Array, stride: int, voxel: float
    ) -> Later:
        """For each pose, the `layout.SIGHT` counts of every `stride`-th point of the surface.

        `voxel` is in the image's unit.
        """

    @abstractmethod
    def begin(self, settings: IcpSettings, poses: Array) -> None:
        """Start ICP from each of these poses."""

    @abstractmethod
    def step(self) -> None:
        """One ICP iteration for each pose that is still running."""

    @abstractmethod
    def poses(self) -> Array:
        """A copy of the poses, after all the steps so far."""

    def sums(self, settings: IcpSettings, pose: Array, methods: Sequence[int]) -> Later:
        """The `layout.ICP_SUMS` of a running pose by each method, in place of the settings' own."""
        for method in methods:
            check_method(method)
        return self._sums(settings, pose, methods)

    @abstractmethod
    def _sums(self, settings: IcpSettings, pose: Array, methods: Sequence[int]) -> Later: ...

    @abstractmethod
    def distances(
        self,
        source: Any,
        target: Callable[[float], Grid],
        pose: Array,
        radii: list[float],
        unit: float = 1.0,
    ) -> tuple[Distances, Array]:
        """From each transformed source row to the nearest target point; NaN beyond the last radius.

        They come multiplied by `unit`. The second result is the `layout.SPREAD` of those target
        points. The search widens through `radii`, so that dense regions are settled in small
        cells. `target` gives the `search_grid` for each radius.
        """
