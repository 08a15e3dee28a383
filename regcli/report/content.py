"""What the page and the still both say, and their colours, apart from how either is drawn."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.result import Residuals, Result
from regcli.core.sim3 import Sim3
from regcli.report import wording
from regcli.report.plain import printable
from regcli.report.scene import Scene

SOURCE, TARGET, BACKDROP = "#e69f00", "#0072b2", "#b8bec6"
GOOD, BAD, UNMEASURED = "#1a7f4b", "#c62828", "#d98cc0"
RUNS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
NO_FIT, NO_RESIDUALS, NO_STEPS = (
    "No transform was found.",
    "No residuals were measured.",
    "No step was taken.",
)
MOVES, RESIDUAL = "RMS move, in target units", "residual, in target units"

_LONGEST = 1500  # characters of one text
_MOST_STEPS = 400  # drawn for one run


class Shading(NamedTuple):
    """Inliers are coloured by the logarithm of their residual; the other groups have one colour each."""

    inliers: Array  # a mask
    logs: Array  # of the inliers
    low: float
    high: float
    others: list[tuple[str, str, Array]]  # a name, a colour and a mask

    @property
    def ticks(self) -> tuple[list[float], list[str]]:
        places = np.linspace(self.low, self.high, 5).tolist()
        return places, [f"{10**place:.2g}" for place in places]


class Bars(NamedTuple):
    """Bar i spans i to i + 1, so that the first, which starts at 0, is as wide as the others."""

    counts: list[int]
    colours: list[str]
    edges: list[str]
    threshold: float | None  # its place, if it lies among the bars


class Curve(NamedTuple):
    name: str
    colour: str
    steps: list[int]
    moves: list[float]


def text(value: object, longest: int = _LONGEST) -> str:
    """Printable, and cut in the middle if long."""
    whole = printable(str(value))
    return (
        whole if len(whole) <= longest else f"{whole[: longest // 2]}...{whole[3 - longest // 2 :]}"
    )


def verdict(result: Result) -> tuple[str, str]:
    return ("Aligned", GOOD) if result.ok else ("Refused: not trustworthy", BAD)


def names(result: Result, longest: int = _LONGEST) -> str:
    source, target = (
        text(result.settings.get(role) or role, longest) for role in ("source", "target")
    )
    return f"{source} onto {target}"


def after_title(result: Result) -> str:
    return "After" if result.ok else "Best attempt (refused)"


def facts(result: Result, transform: Sim3 | None) -> list[tuple[str, str]]:
    by = "paired rows" if result.pairing == "rows" else "shape"
    model = f"{result.model} by {by}, {result.backend} on {text(result.device)}"
    return [("model", model), *wording.of_transform(transform), *wording.of_fit(result)]


def sampling(scene: Scene) -> str:
    source, target = len(scene.before.source), len(scene.before.target)
    return f"Drawn: {source:,} of {scene.rows[0]:,} source points and {target:,} of {scene.rows[1]:,} target points."


def shading(result: Result, scene: Scene) -> Shading:
    values = scene.residuals.astype(np.float64)
    threshold = result.residuals.threshold if result.residuals else np.inf
    inliers = values <= threshold
    logs = np.log10(np.maximum(values[inliers], min(threshold, 1.0) * 1e-9 or 1e-300))
    low, high = np.quantile(logs, [0.02, 1.0]).tolist() if len(logs) else (-1.0, 0.0)
    low = max(min(low, high - 0.5), high - 3)
    others = [
        (f"beyond {threshold:.3g}", BAD, values > threshold),
        ("left out" if result.pairing == "rows" else "no neighbour", UNMEASURED, np.isnan(values)),
    ]
    return Shading(
        inliers, np.clip(logs, low, high), low, high, [group for group in others if group[2].any()]
    )


def bars(residuals: Residuals) -> Bars:
    edges, threshold = residuals.histogram.edges, residuals.threshold
    place = (
        float(np.interp(threshold, edges, range(len(edges)))) if threshold < residuals.max else None
    )
    colours = [
        TARGET if place is None or bar + 0.5 <= place else BAD for bar in range(len(edges) - 1)
    ]
    return Bars(residuals.histogram.counts, colours, [f"{edge:.2g}" for edge in edges], place)


def curves(result: Result) -> list[Curve]:
    """The steps are numbered on through the runs."""
    drawn: list[Curve] = []
    first = 1
    for run in result.convergence:
        if count := len(run.moves):
            kept = np.linspace(0, count - 1, min(count, _MOST_STEPS)).round().astype(int).tolist()
            colour = RUNS[len(drawn) % len(RUNS)]
            drawn.append(
                Curve(run.name, colour, [first + i for i in kept], [run.moves[i] for i in kept])
            )
            first += count
    return drawn


def logarithmic(drawn: list[Curve]) -> bool:
    """A step of exactly 0 has no place on a logarithmic axis."""
    return all(move > 0 for curve in drawn for move in curve.moves)
