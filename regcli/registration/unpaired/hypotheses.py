"""The global search: levels and scales are tried only until one pose stands clear of its rivals."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from regcli.core.arrays import Array
from regcli.core.procrustes import Model
from regcli.core.stages import Stages
from regcli.registration.unpaired.correspondences import SAME_POSE, Candidate, Matching
from regcli.registration.unpaired.level import Level
from regcli.registration.unpaired.pyramid import Scan
from regcli_kernels import layout

COARSE_POINTS, _FINER_POINTS = 4000, 9000
FEWEST_POINTS = 30

# The margin is the best pose's standing less LEAD times its rival's. docs/unpaired.md says how the cuts were
# chosen. A wrong pose seldom holds up at a second voxel size, so the mean over two needs less.
LEAD = 1.4
_CLEAR, _CLEAR_SCALED, _ENOUGH, _ENOUGH_SCALED = 35, 50, 12, 15

_SCALE_STEP, _SCALE_STEPS = 1.3, 3  # descriptors bear about half a step of error in the scale
_BAND = 1.16
_KEPT = 5


@dataclass
class Search:
    """`contenders` are distinct poses, best first, each with its mean standing over the levels that judged it."""

    source: Scan
    target: Scan
    model: Model
    rng: np.random.Generator
    stages: Stages
    contenders: list[tuple[float, Candidate]] = field(default_factory=list)
    matchings: list[Matching] = field(default_factory=list)
    hinted: Candidate | None = None  # what the last hint that fitted a level became there

    def run(self, hints: Array) -> Search:
        """`hints` are poses to be tried beside those that the search finds."""
        held = self.model.holds_scale
        for scale in _scales(self.source, self.target, self.model):
            self._attempt(
                Level.of(self.source, self.target, scale, COARSE_POINTS),
                hints,
                1.0 if held else _BAND,
            )
            if self.margin >= (_CLEAR if held else _CLEAR_SCALED):
                return self
        if best := self.best:
            scale = float(best.pose[layout.POSE_SCALE])
            first, second = (
                Level.of(self.source, self.target, scale, n) for n in (COARSE_POINTS, _FINER_POINTS)
            )
            if second.voxel > 0.85 * first.voxel:  # the clouds resolve no finer voxel
                second = first.resized(1.3 * first.voxel)
            self._attempt(second, hints[:0], 1.0 if held else 1.05)
        return self

    @property
    def best(self) -> Candidate | None:
        return self.contenders[0][1] if self.contenders else None

    @property
    def standings(self) -> tuple[float, float]:
        """The best pose's and its rival's."""
        first, second, *_ = [standing for standing, _ in self.contenders] + [0.0, 0.0]
        return first, second

    @property
    def margin(self) -> float:
        return self.standings[0] - LEAD * self.standings[1]

    @property
    def needed(self) -> int:
        return _ENOUGH if self.model.holds_scale else _ENOUGH_SCALED

    @property
    def trusted(self) -> bool:
        return self.margin >= self.needed

    @property
    def evidence(self) -> dict[str, Any]:
        best, (standing, rival) = self.best, self.standings
        levels = [{"voxel": m.level.voxel * self.target.unit, **m.counts} for m in self.matchings]
        figures = {
            "standing": standing,
            "rival_standing": rival,
            "margin": self.margin,
            "margin_needed": self.needed,
        }
        return figures | {"agreeing": best.agreeing if best else 0, "levels": levels}

    def standing_of(self, pose: Array) -> float:
        judged = [
            matching.judged(pose[None])[0] for matching in self.matchings if _covers(matching, pose)
        ]
        return float(np.mean([one.standing for one in judged] or 0))

    def _attempt(self, level: Level, hints: Array, band: float) -> None:
        if min(level.counts) < FEWEST_POINTS:
            return
        matching = Matching(level, self.rng, self.stages)
        elsewhere = [entry for entry in self.contenders if not _covers(matching, entry[1].pose)]
        known = [
            pose
            for pose in (*hints, *(one.pose for _, one in self.contenders))
            if _covers(matching, pose)
        ]
        found = matching.candidates(self.model, band, np.reshape(known, (-1, layout.POSE)))
        if hinted := sum(_covers(matching, pose) for pose in hints):
            self.hinted = found[len(found) - len(known) + hinted - 1]
        found = [one for _, one in _best_distinct([(one.standing, one) for one in found])]
        standings = [[one.standing] for one in found]
        with self.stages("verify", "checking the candidates"):
            for earlier in self.matchings:
                if rows := [k for k, one in enumerate(found) if _covers(earlier, one.pose)]:
                    for k, judged in zip(
                        rows, earlier.judged(np.array([found[k].pose for k in rows])), strict=True
                    ):
                        standings[k].append(judged.standing)
        self.matchings.append(matching)
        self.contenders = _best_distinct(
            [*zip(map(float, map(np.mean, standings)), found, strict=True), *elsewhere]
        )


def free_scale(model: Model) -> Model:
    return replace(model, scale_low=0.0, scale_high=np.inf)


def _covers(matching: Matching, pose: Array) -> bool:
    return bool(abs(math.log(pose[layout.POSE_SCALE] / matching.level.scale)) <= math.log(_BAND))


def _best_distinct(entries: list[tuple[float, Candidate]]) -> list[tuple[float, Candidate]]:
    entries, kept = sorted(entries, key=lambda entry: -entry[0]), list[int]()
    if entries:
        places = entries[0][1].level.places(np.array([one.pose for _, one in entries]))
        near = ((places[:, None] - places) ** 2).sum(axis=2) < SAME_POSE**2
        for k in range(len(entries)):
            if not near[k, kept].any() and not any(
                entries[k][1].echoes(entries[better][1]) for better in kept
            ):
                kept.append(k)
    return [entries[k] for k in kept[:_KEPT]]


def _scales(source: Scan, target: Scan, model: Model) -> Iterator[float]:
    """Likeliest first: around the scale that gives the clouds equal areas, then equal units, then equal spacing."""
    if model.holds_scale:
        yield model.scale_low
        return
    count = min(COARSE_POINTS, source.count_at(source.spacing), target.count_at(target.spacing))
    steps = _SCALE_STEP ** np.array(sorted(range(-_SCALE_STEPS, _SCALE_STEPS + 1), key=abs))
    equal_areas, equal_spacing = (
        target.voxel_for(count) / source.voxel_for(count),
        target.spacing / source.spacing,
    )
    tried: list[float] = []
    for guess in (*equal_areas * steps, source.unit / target.unit, *equal_spacing * steps[:3]):
        scale = float(np.clip(guess, model.scale_low, model.scale_high))
        if all(abs(np.log(scale / other)) > np.log(_SCALE_STEP) / 2 for other in tried):
            tried.append(scale)
            yield scale
