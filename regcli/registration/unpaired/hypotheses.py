"""The global search. Levels and scales are tried only until one hypothesis clearly leads."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from regcli.backends.unpaired import poses as pose_rows
from regcli.backends.unpaired.poses import Pose
from regcli.core.procrustes import Model
from regcli.core.stages import Stages
from regcli.registration.unpaired import verdict
from regcli.registration.unpaired.correspondences import Correspondences, Hypothesis
from regcli.registration.unpaired.pyramid import COARSE_POINTS, Level, Scan

_FINER_POINTS = 9000
_SCALE_STEP = 1.3  # descriptors tolerate about half a step of error in the scale
_SCALE_STEPS = 3  # each way
_SCALE_BAND = 1.16  # a level serves the scales within this factor of its own
_SECOND_SCALE_BAND = 1.05
_KEPT = 5


class Ranked(NamedTuple):
    score: float  # the mean over the levels that scored it
    hypothesis: Hypothesis


@dataclass
class Search:
    """With `confirming`, the search only checks a hint that other evidence predicts. It then goes
    to a second level only if the first clearly favours another pose."""

    source: Scan
    target: Scan
    model: Model
    rng: np.random.Generator
    stages: Stages
    confirming: bool = False
    ranked: list[Ranked] = field(default_factory=list)  # distinct poses, best first
    hinted: Hypothesis | None = None  # what the last hint became, at the last level that took it
    _levels: list[Correspondences] = field(default_factory=list)
    _stopped_early: bool = False

    def run(self, hints: Sequence[Pose] = ()) -> None:
        """`hints` are poses to be tried beside those that the search finds."""
        rigid = self.model.holds_scale
        for scale in _scales(self.source, self.target, self.model):
            level = Level.of(self.source, self.target, scale, COARSE_POINTS)
            self._search(level, hints, 1.0 if rigid else _SCALE_BAND)
            if self.scores.decisive:
                return
        if self.best is None:
            return
        self._stopped_early = self.confirming and rigid and self._hint_stands()
        if not self._stopped_early:
            level = self._second_level(self.best.pose.scale)
            self._search(level, [], 1.0 if rigid else _SECOND_SCALE_BAND)

    @property
    def best(self) -> Hypothesis | None:
        return self.ranked[0].hypothesis if self.ranked else None

    @property
    def scores(self) -> verdict.Scores:
        best, runner_up, *_ = [entry.score for entry in self.ranked] + [0.0, 0.0]
        return verdict.Scores(best, runner_up, self.model.holds_scale, self._stopped_early)

    @property
    def evidence(self) -> dict[str, Any]:
        """Under the report's keys."""
        scores = self.scores
        return {
            "standing": scores.best,
            "rival_standing": scores.runner_up,
            "margin": scores.margin,
            "margin_needed": scores.needed,
            "agreeing": self.best.inlier_count if self.best else 0,
            "levels": [
                {"voxel": one.level.voxel * self.target.unit, **one.counts} for one in self._levels
            ],
        }

    def score_of(self, pose: Pose) -> float:
        scores = [one.score([pose])[0].score for one in self._levels if _serves(one.level, pose)]
        return float(np.mean(scores)) if scores else 0.0

    def _hint_stands(self) -> bool:
        """Whether a hint was tried, and no other pose is significantly ahead of it."""
        if self.best is None or self.hinted is None:
            return False
        distance = self.best.level.distance(self.best.pose, self.hinted.pose)
        return distance < verdict.SAME_POSE_VOXELS or not self.scores.significant

    def _second_level(self, scale: float) -> Level:
        """A finer level, or a coarser one if the clouds resolve no finer voxel."""
        first = Level.of(self.source, self.target, scale, COARSE_POINTS)
        finer = Level.of(self.source, self.target, scale, _FINER_POINTS)
        return first.resized(1.3 * first.voxel) if finer.voxel > 0.85 * first.voxel else finer

    def _search(self, level: Level, hints: Sequence[Pose], band: float) -> None:
        """Adds one level's hypotheses to the ranking. The leaders so far compete there again."""
        if min(level.counts) < verdict.FEWEST_POINTS:
            return
        correspondences = Correspondences(level, self.rng, self.stages)
        hints = [pose for pose in hints if _serves(level, pose)]
        leaders = [one.pose for _, one in self.ranked if _serves(level, one.pose)]
        at_other_scales = [one for one in self.ranked if not _serves(level, one.hypothesis.pose)]
        found = correspondences.hypotheses(self.model, band, hints + leaders)
        if hints:
            self.hinted = found[-len(leaders) - 1]
        found = [one for _, one in _best_distinct([Ranked(one.score, one) for one in found])]
        with self.stages("verify", "checking the hypotheses"):
            rescored = self._with_mean_scores(found)
        self._levels.append(correspondences)
        self.ranked = _best_distinct(rescored + at_other_scales)

    def _with_mean_scores(self, found: list[Hypothesis]) -> list[Ranked]:
        scores = {one: [one.score] for one in found}
        for earlier in self._levels:
            served = [one for one in found if _serves(earlier.level, one.pose)]
            if served:
                for one, there in zip(served, earlier.score([h.pose for h in served]), strict=True):
                    scores[one].append(there.score)
        return [Ranked(float(np.mean(scores[one])), one) for one in found]


def _serves(level: Level, pose: Pose) -> bool:
    return abs(math.log(pose.scale / level.scale)) <= math.log(_SCALE_BAND)


def _best_distinct(entries: list[Ranked]) -> list[Ranked]:
    if not entries:
        return []
    entries = sorted(entries, key=lambda entry: -entry.score)
    hypotheses = [entry.hypothesis for entry in entries]
    embedded = hypotheses[0].level.embed(pose_rows.stack(one.pose for one in hypotheses))
    near = ((embedded[:, None] - embedded) ** 2).sum(axis=2) < verdict.SAME_POSE_VOXELS**2
    kept: list[int] = []
    for index, one in enumerate(hypotheses):
        if not any(near[index, k] or one.duplicates(hypotheses[k]) for k in kept):
            kept.append(index)
    return [entries[index] for index in kept[:_KEPT]]


def _scales(source: Scan, target: Scan, model: Model) -> Iterator[float]:
    """The scales to try, likeliest first: around equal areas, equal units, then equal spacing."""
    if model.holds_scale:
        yield model.scale_low
        return
    count = min(COARSE_POINTS, source.count_at(source.spacing), target.count_at(target.spacing))
    steps = _SCALE_STEP ** np.array(sorted(range(-_SCALE_STEPS, _SCALE_STEPS + 1), key=abs))
    equal_areas = target.voxel_for(count) / source.voxel_for(count)
    equal_units = source.unit / target.unit
    equal_spacing = target.spacing / source.spacing
    tried: list[float] = []
    for guess in (*equal_areas * steps, equal_units, *equal_spacing * steps[:3]):
        scale = float(np.clip(guess, model.scale_low, model.scale_high))
        if all(abs(np.log(scale / other)) > np.log(_SCALE_STEP) / 2 for other in tried):
            tried.append(scale)
            yield scale
