"""What the HTML page and the PNG plot both show, apart from how either is drawn.

That is the bounds of a cloud, the texts, the colours, and the data of the histogram and the
convergence curves.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array, lengths
from regcli.core.result import Residuals, Result
from regcli.core.sim3 import Sim3
from regcli.report import wording
from regcli.report.progress import printable

SOURCE = "#e69f00"
TARGET = "#0072b2"
BACKDROP = "#b8bec6"  # the target, behind a source that is coloured by residual
GOOD = "#1a7f4b"
BAD = "#c62828"
UNMEASURED = "#d98cc0"
CURVE_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")

NO_FIT = "No transform was found."
NO_RESIDUALS = "No residuals were measured."
NO_STEPS = "No step was taken."
TOP_NOTE = "Walls are dark, and darkest where the two clouds coincide."
MOVE_LABEL = "RMS move, in target units"
RESIDUAL_LABEL = "residual, in target units"

_MAX_STEPS = 400  # drawn of each convergence curve
_MAX_CHARACTERS = 1500  # of one text
_MAX_COORDINATE = 1e30  # larger ones are not drawn
_TRIMMED = 0.02  # this share of the points, at each end of an axis, does not set the bounding box
_MAX_GAP = 4.0  # clouds further apart than this many of their sizes would be drawn as two dots


# The points


@dataclass(frozen=True)
class View:
    """Two clouds in float32, and the limits of the axes.

    All are relative to `origin`, since float32 would round map coordinates to decimetres.
    """

    source: Array
    target: Array
    origin: Array
    low: Array
    high: Array
    shift_note: str = ""  # for the user, if the source is not drawn where it lies

    @classmethod
    def of(cls, source: Array, target: Array) -> View:
        source_low, source_high = robust_bounds(source)
        target_low, target_high = robust_bounds(target)
        shift, shift_note = nearer((source_low, source_high), (target_low, target_high))
        source, source_low, source_high = source + shift, source_low + shift, source_high + shift

        low = np.minimum(target_low, source_low)
        high = np.maximum(target_high, source_high)
        size = float((high - low).max()) or 1.0
        centre = (low + high) / 2
        half = np.maximum(high - low, 0.1 * size) / 2

        origin = nearby_origin(low, high)
        with np.errstate(over="ignore"):
            source = (source - origin).astype(np.float32)
            target = (target - origin).astype(np.float32)
        centre = centre - origin
        return cls(source, target, origin, centre - half, centre + half, shift_note)

    @property
    def axis_labels(self) -> list[str]:
        return list(map(axis_label, "xyz", self.origin))

    @property
    def proportions(self) -> Array:
        """The length of each axis, as a share of the longest."""
        return (self.high - self.low) / (self.high - self.low).max()


def nearer(source: tuple[Array, Array], target: tuple[Array, Array]) -> tuple[Array, str]:
    """From two bounding boxes: the shift that brings a far source beside the target, and a note."""
    cloud_size = max((source[1] - source[0]).max(), (target[1] - target[0]).max())
    gap = (source[0] + source[1] - target[0] - target[1]) / 2
    distance = float(lengths(gap))
    if not 0 < _MAX_GAP * cloud_size < distance:
        return np.zeros(3), ""
    note = f"The source lies {distance:,.7g} away, and is drawn nearer."
    return gap * (cloud_size / distance - 1), note


def nearby_origin(low: Array, high: Array) -> Array:
    """A round number along the axes where the box is far from 0, and 0 along the others."""
    size = float((high - low).max()) or 1.0
    centre = (low + high) / 2
    step = 10.0 ** math.floor(math.log10(size))
    return np.where(np.abs(centre) > 20 * size, np.round(centre / step) * step, 0.0)


def round_length(room: float) -> float:
    """The greatest of 1, 2 and 5 times a power of ten that is at most `room`."""
    decade = 10.0 ** math.floor(math.log10(room))
    return decade * max(times for times in (1, 2, 5) if times == 1 or times * decade <= room)


def axis_label(name: str, offset: float) -> str:
    """Such as `x - 512345`, where the origin is not 0."""
    return f"{name} {'-' if offset > 0 else '+'} {abs(offset):.15g}" if offset else name


def drawable(points: Array) -> Array:
    """A mask of the finite rows, without the (0, 0, 0) that sensors write for no return.

    A single (0, 0, 0) counts as a real point.
    """
    sizes = np.abs(points.astype(np.float64)).max(axis=1)
    zero_is_a_point = np.count_nonzero(sizes == 0) == 1
    return (sizes < _MAX_COORDINATE) & ((sizes > 0) | zero_is_a_point)


def robust_bounds(points: Array) -> tuple[Array, Array]:
    """A padded bounding box that ignores a few far outliers."""
    if len(points) == 0:
        return np.zeros(3), np.zeros(3)
    low, high = np.quantile(points, [_TRIMMED, 1 - _TRIMMED], axis=0, method="nearest")
    size = (high - low).max()
    near = points[((points >= low - size / 4) & (points <= high + size / 4)).all(axis=1)]
    return near.min(axis=0) - size / 50, near.max(axis=0) + size / 50


def bulk(points: Array) -> Array:
    """A mask of the points within `robust_bounds`."""
    low, high = robust_bounds(points)
    return np.asarray(((points >= low) & (points <= high)).all(axis=1))


# The texts


def text(value: object, longest: int = _MAX_CHARACTERS) -> str:
    """Printable, and cut in the middle if long."""
    whole = printable(str(value))
    if len(whole) <= longest:
        return whole
    half = longest // 2
    return f"{whole[:half]}...{whole[3 - half :]}"


def verdict(result: Result) -> tuple[str, str]:
    """The headline and its colour."""
    return ("Aligned", GOOD) if result.ok else ("Refused: not trustworthy", BAD)


class Heading(NamedTuple):
    """What a page or a plot starts with."""

    verdict: str
    colour: str
    inputs: tuple[str, ...]  # names, and the words between them
    reason: str | None
    warnings: list[str]

    @classmethod
    def of(cls, result: Result, headline: tuple[str, str] | None = None) -> Heading:
        source, target = (result.settings.get(role) or role for role in ("source", "target"))
        inputs = (source, "onto", target)
        return cls(*(headline or verdict(result)), inputs, result.reason, result.warnings)

    def names(self, longest: int = _MAX_CHARACTERS) -> str:
        return " ".join(text(part, longest) for part in self.inputs)


def after_title(result: Result) -> str:
    return "After" if result.ok else "Best attempt (refused)"


def facts(result: Result, transform: Sim3 | None) -> wording.Rows:
    pairing = "paired rows" if result.pairing == "rows" else "shape"
    if result.control_points:
        pairing = "named points"
    model = f"{result.model} by {pairing}, {result.backend} on {text(result.device)}"
    return [
        *wording.of_trust(result, transform),
        ("model", model),
        *((label, text(name)) for label, name in wording.of_systems(result)),
        *wording.of_transform(transform),
        *wording.of_fit(result),
    ]


# The histogram and the convergence curves


class Bars(NamedTuple):
    """Bar i spans x = i to i + 1, so that the first, which starts at 0, is as wide as the rest."""

    counts: list[int]
    colours: list[str]
    edges: list[str]  # the label of each whole x
    threshold: float | None  # the x of the inlier threshold, if it lies among the bars

    @property
    def centres(self) -> Array:
        return np.arange(len(self.counts)) + 0.5

    @property
    def ticks(self) -> tuple[list[int], list[str]]:
        """The positions and labels on the x axis."""
        every = 2 if len(self.edges) > 8 else 1
        return list(range(0, len(self.edges), every)), self.edges[::every]


def bars(residuals: Residuals) -> Bars:
    edges, counts = residuals.histogram.edges, residuals.histogram.counts
    threshold = None
    if residuals.threshold < residuals.max:
        threshold = float(np.interp(residuals.threshold, edges, range(len(edges))))
    colours = [
        TARGET if threshold is None or bar + 0.5 <= threshold else BAD for bar in range(len(counts))
    ]
    return Bars(counts, colours, [f"{edge:.2g}" for edge in edges], threshold)


class Curve(NamedTuple):
    name: str
    colour: str
    steps: list[int]
    moves: list[float]


def curves(result: Result) -> list[Curve]:
    """A curve for each run of the solver. Step numbers continue from one run to the next."""
    found: list[Curve] = []
    first_step = 1
    for run in result.convergence:
        count = len(run.moves)
        if count == 0:
            continue
        kept = np.linspace(0, count - 1, min(count, _MAX_STEPS)).round().astype(int).tolist()
        colour = CURVE_COLOURS[len(found) % len(CURVE_COLOURS)]
        steps = [first_step + index for index in kept]
        moves = [run.moves[index] for index in kept]
        found.append(Curve(run.name, colour, steps, moves))
        first_step += count
    return found


def log_range(curves: list[Curve]) -> tuple[float, float] | None:
    """The exponents at the ends of a logarithmic axis for the moves. None if a move is 0."""
    moves = [move for curve in curves for move in curve.moves]
    if not all(move > 0 for move in moves):
        return None
    logs = np.log10(moves)
    return np.floor(logs.min()) - 0.1, np.ceil(logs.max()) + 0.1


def step_spacing(curves: list[Curve]) -> int:
    """The steps between ticks, for at most twelve ticks."""
    return math.ceil(curves[-1].steps[-1] / 12)
