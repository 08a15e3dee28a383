"""`regcli bench recall`: how often `align` is right, refuses or errs on pairs with a known pose."""

from __future__ import annotations

import math
import statistics
import time
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich import box
from rich.table import Table
from rich.text import Text

from regcli.api import align
from regcli.bench.threedmatch import Pair, read_pairs
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.core.stages import Listener
from regcli.io.clouds import read_cloud
from regcli.report import terminal
from regcli.report.document import SCHEMA
from regcli.report.progress import printable

_GROSS = 3  # times the limits
_CALIBRATION_BINS = 10
_SHARES = ("right", "refused", "wrong", "gross", "forced", "calibration_error")


@dataclass(frozen=True)
class Protocol:
    """The flags of the same names."""

    max_degrees: float = 15.0
    max_shift: float = 0.3
    every: int = 1

    def __post_init__(self) -> None:
        for flag, limit in (("--max-degrees", self.max_degrees), ("--max-shift", self.max_shift)):
            if not 0 < limit < math.inf:
                raise InputError(f"{flag} must be a positive number, and not {limit!r}")


class Trial(NamedTuple):
    scene: str
    source: str
    target: str
    code: str | None  # None if the result is trusted
    confidence: float | None
    degrees: float  # the errors of the best attempt, infinite if there is none
    shift: float
    seconds: float
    device: str

    def miss(self, protocol: Protocol) -> float:
        """The larger error, as a share of its limit."""
        return max(self.degrees / protocol.max_degrees, self.shift / protocol.max_shift)


def run(folder: str, protocol: Protocol, device: str | None, tell: Listener) -> dict[str, Any]:
    """Returns what `--json` prints."""
    pairs = read_pairs(Path(folder))[:: protocol.every]
    trials = []
    for number, pair in enumerate(pairs, 1):
        tell(f"aligning pair {number:,} of {len(pairs):,}")
        trials.append(_attempt(pair, device))
    scenes: dict[str, list[Trial]] = {}
    for trial in trials:
        scenes.setdefault(trial.scene, []).append(trial)
    return {
        "schema": SCHEMA,
        "settings": asdict(protocol),
        "total": score(trials, protocol),
        "scenes": {scene: score(own, protocol) for scene, own in scenes.items()},
        "trials": [trial._asdict() for trial in trials],
    }


def _attempt(pair: Pair, device: str | None) -> Trial:
    """The source is first turned about its origin, so that its stored pose is no help."""
    name = f"{pair.scene}/{pair.source.name}/{pair.target.name}"
    rng = np.random.default_rng(zlib.crc32(name.encode(errors="replace")))
    quaternion = rng.normal(size=4)
    turn = Sim3.from_quaternion(1.0, quaternion / np.linalg.norm(quaternion), np.zeros(3))
    source = turn.apply(read_cloud(pair.source, whole=False).points)
    target = read_cloud(pair.target, whole=False).points

    began = time.perf_counter()
    result = align(source, target, model="se3", device=device, force=True)
    seconds = time.perf_counter() - began

    degrees = shift = math.inf
    if result.transform:
        found = result.transform @ turn
        degrees = (found @ pair.truth.inverse()).degrees
        shift = math.dist(found.translation, pair.truth.translation)
    return Trial(
        scene=pair.scene,
        source=pair.source.name,
        target=pair.target.name,
        code=result.code,
        confidence=result.confidence,
        degrees=degrees,
        shift=shift,
        seconds=seconds,
        device=result.device,
    )


def score(trials: Sequence[Trial], protocol: Protocol) -> dict[str, Any]:
    """Shares are of all the trials, from 0 to 1."""
    trusted = np.array([trial.code is None for trial in trials])
    misses = np.array([trial.miss(protocol) for trial in trials])
    within = misses <= 1
    return {
        "pairs": len(trials),
        "right": float(np.mean(trusted & within)),
        "refused": float(np.mean(~trusted)),
        "wrong": float(np.mean(trusted & ~within)),
        "gross": float(np.mean(trusted & (misses > _GROSS))),
        "forced": float(np.mean(within)),
        "calibration_error": _calibration_error(trials, protocol),
        "median_ms": 1e3 * statistics.median(trial.seconds for trial in trials),
    }


def _calibration_error(trials: Sequence[Trial], protocol: Protocol) -> float | None:
    """The mean gap between the confidence and the share of right poses, in bins of confidence.

    Near misses are left out, since the truth itself is only approximate.
    """
    gaps = [0.0] * _CALIBRATION_BINS
    count = 0
    for trial in trials:
        miss = trial.miss(protocol)
        if trial.confidence is None or 1 < miss <= _GROSS:
            continue
        index = min(int(trial.confidence * _CALIBRATION_BINS), _CALIBRATION_BINS - 1)
        gaps[index] += trial.confidence - (miss <= 1)
        count += 1
    return sum(map(abs, gaps)) / count if count else None


def print_table(measured: dict[str, Any]) -> None:
    """Prints what `run` returned."""
    table = Table("scene", box=box.SIMPLE_HEAD)
    for key in ("pairs", *_SHARES, "median_ms"):
        table.add_column(key.replace("_", " "), justify="right")
    rows = list(measured["scenes"].items())
    if len(rows) > 1:
        rows.append(("all", measured["total"]))
    for scene, figures in rows:
        shares = ["" if figures[key] is None else f"{figures[key]:.1%}" for key in _SHARES]
        pairs, milliseconds = f"{figures['pairs']:,}", f"{figures['median_ms']:,.0f}"
        table.add_row(Text(printable(scene)), pairs, *shares, milliseconds)

    console = terminal.console(stderr=False)
    if not console.is_terminal:
        console.width = 160
    console.print(table, soft_wrap=False)
    console.print(terminal.facts(_legend(Protocol(**measured["settings"]))))


def _legend(protocol: Protocol) -> list[tuple[str, str]]:
    taken = "all" if protocol.every == 1 else f"1 in {protocol.every} of those"
    return [
        ("pairs", f"{taken} in gt.log, consecutive clouds too; each source turned at random"),
        ("limits", f"{protocol.max_degrees:g} degrees, and {protocol.max_shift:g} in translation"),
        ("right", "trusted and within the limits"),
        ("wrong", f"trusted and beyond them; gross if by over {_GROSS} times"),
        ("forced", "within the limits, trusted or not: the recall that papers give"),
    ]
