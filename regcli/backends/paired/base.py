"""What every backend for paired rows offers, and the data that it is given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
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
        return [self.source, self.target] + ([] if self.weights is None else [self.weights])


@dataclass(frozen=True)
class State:
    """The loop's state, laid out as the kernels have it."""

    values: Array

    @classmethod
    def at(cls, transform: Sim3, source_centre: Array) -> State:
        """`source_centre` is any point among the inliers: sums about it lose no digits."""
        values = np.zeros(layout.STATE)
        values[: layout.STEPS] = (
            *transform.linear.flat,
            *source_centre,
            *transform.apply(source_centre),
            transform.scale,
        )
        return cls(values)

    @property
    def linear(self) -> Array:
        return self.values[: layout.SOURCE_CENTRE].reshape(3, 3)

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
        return (
            Sim3.through(scale, self.linear / scale, self.source_centre, self.target_centre)
            if scale
            else None
        )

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
    sums: Array  # `layout.TALLY`
    counts: Array  # one row of `layout.BUCKETS`, or a row for each bucket asked for


def add_tallies(partials: Array) -> Array:
    sums = partials.sum(axis=0)
    sums[layout.LARGEST] = partials[:, layout.LARGEST].max()
    return sums


def classify(source: Array, target: Array, weights: Array, holes: Holes) -> Array:
    """`layout.USED`, or why each row is left out."""
    with np.errstate(all="ignore"):
        source_size, target_size = np.abs(source) @ np.ones(3), np.abs(target) @ np.ones(3)
        cause = np.where(weights == 0, layout.ZERO_WEIGHT, layout.USED)
        cause[((source_size == 0) & holes[0]) | ((target_size == 0) & holes[1])] = layout.NO_RETURN
        cause[~(source_size + target_size + np.abs(weights) < layout.HUGE)] = layout.NON_FINITE
    cause[weights < 0] = layout.NEGATIVE_WEIGHT
    return cause


class PairBackend(ABC):
    name: str  # as the report gives it
    steps_per_readback = 1  # how many steps are worth queueing before the state is read

    def __init__(self, pairs: Pairs) -> None:
        self.pairs = pairs
        self.holes: Holes = (True, True)

    def take(self, rows: Array | slice) -> tuple[Array, Array, Array]:
        """Float64 copies of these rows of the source, the target and the weights."""
        source, target, *weights = (
            self._take(array, rows).astype(np.float64) for array in self.pairs.arrays
        )
        return source, target, weights[0] if weights else np.ones(len(source))

    def some_weights(self, count: int) -> Array:
        """About `count` of them, evenly spaced."""
        weights = self.pairs.weights
        return (
            np.ones(1)
            if weights is None
            else self._take(weights, slice(None, None, len(weights) // count + 1))
        )

    def _take(self, array: Data, rows: Array | slice) -> Array:
        assert isinstance(array, np.ndarray)
        return array[rows]

    @abstractmethod
    def begin(self, start: State | None) -> None:
        """Set the state. With None there is no transform yet, and the next step must use the L2 loss."""

    @abstractmethod
    def step(self, loss: Loss, delta: float, model: Model, tolerance: float) -> None:
        """Weigh the residuals, sum the moments and refit. Does nothing once the loop has stopped."""

    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def tally(self, threshold: float, buckets: Sequence[int] = ()) -> Tally:
        """Count the residuals of the current state; see `layout.TALLY` and `layout.BUCKETS`."""

    @abstractmethod
    def residuals(self) -> Array:
        """Per row, in float32: the residual, or minus the cause for which the row is left out."""
