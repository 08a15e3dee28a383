"""What every backend for paired rows offers, and the data that it is given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.losses import Loss
from regcli.core.procrustes import Model
from regcli.core.sim3 import Sim3
from regcli_kernels import layout
from regcli_kernels.runtime.device import DeviceArray

Data = Array | DeviceArray
Holes = tuple[bool, bool]  # whether (0, 0, 0) means "no return" in the source, and in the target


@dataclass(frozen=True)
class Pairs:
    """(N, 3), (N, 3) and (N,) arrays of any numeric type and layout. They are never modified."""

    source: Data
    target: Data
    weights: Data | None = None

    def __len__(self) -> int:
        return len(self.source)

    @property
    def arrays(self) -> list[Data]:
        if self.weights is None:
            return [self.source, self.target]
        return [self.source, self.target, self.weights]


@dataclass(frozen=True)
class State:
    """The IRLS loop's state, as a row of `layout.STATE`."""

    values: Array

    @classmethod
    def at(cls, transform: Sim3, source_centre: Array) -> State:
        """`source_centre` is any point among the inliers, so that sums about it lose no digits."""
        values = np.zeros(layout.STATE)
        values[layout.LINEAR : layout.SOURCE_CENTRE] = transform.linear.ravel()
        values[layout.SOURCE_CENTRE : layout.TARGET_CENTRE] = source_centre
        values[layout.TARGET_CENTRE : layout.SCALE] = transform.apply(source_centre)
        values[layout.SCALE] = transform.scale
        return cls(values)

    @property
    def linear(self) -> Array:
        return self.values[layout.LINEAR : layout.SOURCE_CENTRE].reshape(3, 3)

    @property
    def source_centre(self) -> Array:
        return self.values[layout.SOURCE_CENTRE : layout.TARGET_CENTRE]

    @property
    def target_centre(self) -> Array:
        return self.values[layout.TARGET_CENTRE : layout.SCALE]

    @property
    def transform(self) -> Sim3 | None:
        """None until a first fit has succeeded."""
        scale = self.values[layout.SCALE]
        if scale == 0:
            return None
        return Sim3.through(scale, self.linear / scale, self.source_centre, self.target_centre)

    @property
    def steps(self) -> int:
        return int(self.values[layout.STEPS])

    @property
    def status(self) -> int:
        return int(self.values[layout.STATUS])

    @property
    def first_weight(self) -> float:
        return float(self.values[layout.FIRST_WEIGHT])


class Tally(NamedTuple):
    """The sums and the histogram of all the residuals."""

    sums: Array  # a row of `layout.TALLY`
    counts: Array  # one coarse row of `layout.BUCKETS`, or a fine row for each bucket asked for


def evenly_spaced(rows: int, count: int) -> slice:
    return slice(None, None, rows // count + 1)


def add_tallies(partials: Array) -> Array:
    """Combine rows of `layout.TALLY` into one."""
    sums = partials.sum(axis=0)
    sums[layout.LARGEST] = partials[:, layout.LARGEST].max()
    return sums


def classify(source: Array, target: Array, weights: Array, holes: Holes) -> Array:
    """For each row, `layout.USED` or the cause for which it is left out."""
    with np.errstate(all="ignore"):
        source_size = np.abs(source) @ np.ones(3)
        target_size = np.abs(target) @ np.ones(3)
        finite = source_size + target_size + np.abs(weights) < layout.HUGE
    hole = ((source_size == 0) & holes[0]) | ((target_size == 0) & holes[1])
    cause = np.where(weights == 0, layout.ZERO_WEIGHT, layout.USED)
    cause[hole] = layout.NO_RETURN
    cause[~finite] = layout.NON_FINITE
    cause[weights < 0] = layout.NEGATIVE_WEIGHT
    return cause


class PairBackend(ABC):
    """Owns the pairs and the IRLS state, and offers the steps that the loop is made of."""

    name: str  # as the report gives it
    steps_per_readback = 1  # how many steps are worth queueing before the state is read

    def __init__(self, pairs: Pairs) -> None:
        self.pairs = pairs
        self.holes: Holes = (True, True)

    def take(self, rows: Array | slice) -> tuple[Array, Array, Array]:
        """Float64 copies of these rows of the source, the target and the weights."""
        source = self._take(self.pairs.source, rows).astype(np.float64)
        target = self._take(self.pairs.target, rows).astype(np.float64)
        if self.pairs.weights is None:
            return source, target, np.ones(len(source))
        return source, target, self._take(self.pairs.weights, rows).astype(np.float64)

    def some_weights(self, count: int) -> Callable[[], Array]:
        """About `count` of the weights, evenly spaced. A GPU sends them with the next `state`."""
        weights = self.pairs.weights
        if weights is None:
            return lambda: np.ones(1)
        return lambda: self._take(weights, evenly_spaced(len(weights), count))

    def _take(self, array: Data, rows: Array | slice) -> Array:
        assert isinstance(array, np.ndarray)
        return array[rows]

    @abstractmethod
    def begin(self, start: State | None) -> None:
        """Set the state. With None there is no transform yet, so the next step must use L2."""

    @abstractmethod
    def step(self, loss: Loss, delta: float, model: Model, tolerance: float) -> None:
        """Weigh the residuals, sum the moments and refit, unless the loop has stopped."""

    @abstractmethod
    def state(self) -> State:
        """A copy of the state, after all the steps so far."""

    @abstractmethod
    def tally(self, threshold: float, buckets: Sequence[int] = ()) -> Tally:
        """Count the residuals of the current state; see `layout.TALLY` and `layout.BUCKETS`."""

    @abstractmethod
    def residuals(self) -> Array:
        """Each row's residual in float32, or minus the cause for which it is left out."""
