"""The search. Scales and voxel sizes are tried only while the verdict is unsure."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from regcli.backends.unpaired import poses as pose_rows
from regcli.backends.unpaired.poses import Pose
from regcli.core.arrays import Array
from regcli.core.procrustes import Model
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.registration.unpaired import degeneracy, icp, verdict
from regcli.registration.unpaired.correspondences import (
    SAME_POSE_VOXELS,
    Correspondences,
    Measured,
    surface_evidence,
)
from regcli.registration.unpaired.pyramid import COARSE_POINTS, Level, Scan, principal_axes
from regcli.registration.unpaired.scales import all_scales
from regcli.registration.unpaired.verdict import Evidence, Motion

_SURE = 0.998  # a confidence that ends the search
_FINER_POINTS = 9000
_COARSER_VOXEL = 1.7  # times the first; its descriptors see three times the area
_WIDE_VOXEL = 2.5  # times the first, for ICP from a start that is far off
# Proposals that go through ICP: at a first level, at a later one, and of mirror images.
_FIRST_PROPOSALS = 10
_LATER_PROPOSALS = 24
_MIRRORED_PROPOSALS = 3
_RESCORED = 12  # of a level's hypotheses are measured at the other levels too
_OUT_OF_REACH = 4.0  # log-odds behind the best, where a hypothesis's stiffness no longer matters
_SCALE_BAND = 1.16  # a level serves the scales within this factor of its own
_LATER_SCALE_BAND = 1.05
# In the target's unit. Two sweeps whose mean points are this near were taken from one place.
_SAME_SAMPLING = 0.25
_COVERING = 0.85  # with this much overlap, a symmetry of one cloud is one of both
_MEASURED_FIGURES = Evidence._fields.index("stiffness")
_SAME_TURN = 0.05  # radians


@dataclass(eq=False)
class Hypothesis:
    pose: Pose
    level: Level  # the first at its scale
    mirrored: bool = False
    has_prior: bool = False
    by_outlines: bool = False  # whether they settle its degenerate motions, as a start would
    measured: dict[Correspondences | None, Measured] = field(default_factory=dict)
    motions: list[Motion] | None = None  # once they have been worth measuring
    _mean: tuple[float, ...] = ()  # of the evidence that levels measure

    def note(self, matches: Correspondences | None, measured: Measured) -> None:
        """A measurement without correspondences counts only until there is one with."""
        self.measured.pop(None, None)
        self.measured[matches] = measured
        rows = [one.evidence[:_MEASURED_FIGURES] for one in self.measured.values()]
        self._mean = tuple([sum(column) / len(rows) for column in zip(*rows, strict=True)])

    @property
    def evidence(self) -> Evidence:
        """The mean over the levels that measured it."""
        stiffness = verdict.STIFF
        if self.motions is not None:
            stiffness = min([motion.stiffness for motion in self.motions], default=0.0)
        prior = float(self.has_prior or self.by_outlines)
        return Evidence._make(
            (*self._mean, stiffness, prior, float(self.mirrored), len(self.measured))
        )

    @property
    def inlier_count(self) -> int:
        return max(one.inliers.bit_count() for one in self.measured.values())

    def shares_inliers_with(self, other: Hypothesis) -> bool:
        """Whether most of its inliers are the other's too: the same pose, less well refined."""
        for matches, (_, own) in self.measured.items():
            if matches and matches in other.measured:
                return 2 * (own & other.measured[matches].inliers).bit_count() > own.bit_count()
        return False


@dataclass
class Search:
    source: Scan
    target: Scan
    model: Model  # between the scans' own units
    rng: np.random.Generator
    stages: Stages
    use_outlines: bool = True
    scales: Sequence[float] = ()  # to try, if not all that the model allows
    points: int = COARSE_POINTS  # in each cloud, at the first level of each scale
    ranked: list[Hypothesis] = field(default_factory=list)  # distinct poses, best first
    table: Array = field(default_factory=lambda: verdict.table_of([]))  # their evidence
    chances: Array = field(default_factory=lambda: np.zeros(0))  # that each is right
    levels: list[Correspondences] = field(default_factory=list)
    start: Pose | None = None  # the user's, or the clouds as given if they nearly agree
    _prior: Hypothesis | None = None  # where ICP leads from `start`

    @property
    def sure(self) -> bool:
        return bool(self.ranked) and bool(self.chances[0] >= _SURE)

    @property
    def fits(self) -> bool:
        """Whether the best hypothesis would probably be right if it had no rivals."""
        return bool(self.ranked) and verdict.fits_alone(self.ranked[0].evidence)

    def rivals(self, chosen: Hypothesis) -> list[Hypothesis]:
        """The other poses that are no reflections, the likeliest first.

        That is not always the order of `ranked`, which leaves out the votes that rivals share.
        """
        by_chance = (self.ranked[k] for k in np.argsort(-self.chances, kind="stable"))
        return [one for one in by_chance if one is not chosen and not one.mirrored]

    def begin_at(self, start: Pose) -> None:
        """Makes the user's start the prior.

        Larger voxels let ICP reach further, but can lead away where the overlap is small, so they
        are the second attempt.
        """
        level = Level.of(self.source, self.target, start.scale, COARSE_POINTS)
        if min(level.counts) < verdict.FEWEST_POINTS:
            return
        with self.stages("coarse", "refining the start"):
            tried = [self._from_start(level, start)]
            wide = level.resized(_WIDE_VOXEL * level.voxel)
            if not tried[0].evidence.plainly_right and min(wide.counts) > icp.FEWEST_WIDE_POINTS:
                (from_afar,) = icp.refine_roughly(wide, [start], self.model, 15)
                tried.append(self._from_start(level, from_afar))
            first, *others = verdict.log_odds(Evidence(*np.array([h.evidence for h in tried]).T))
            self._prior = tried[-1] if others and others[0] > first + 1 else tried[0]
            self.start = start
            self._rank([self._prior])

    def _from_start(self, level: Level, start: Pose) -> Hypothesis:
        (pose,) = icp.refine_roughly(level, [start], self.model, 25)
        (evidence,) = surface_evidence(level, [pose])
        found = Hypothesis(pose, level, has_prior=True)
        found.note(None, Measured(evidence))
        return found

    def run(self, hints: Sequence[Pose] = (), as_given: Pose | None = None) -> None:
        for _ in self.steps(hints, as_given):
            if self.sure:
                return

    def steps(self, hints: Sequence[Pose] = (), as_given: Pose | None = None) -> Iterator[None]:
        """Searches one more level for each item.

        `hints` are tried beside the poses that the search finds, and so are the clouds `as_given`.
        """
        rigid = self.model.holds_scale
        scales = [*(self.scales or all_scales(self.source, self.target, self.model))]
        if self._prior and not rigid:
            scales.insert(0, self._prior.pose.scale)
        for scale in scales:
            level = Level.of(self.source, self.target, scale, self.points)
            if min(level.counts) >= verdict.FEWEST_POINTS:
                self._first_level(level, 1.0 if rigid else _SCALE_BAND, hints, as_given)
                yield
        if not self.ranked:
            return
        scale = self.ranked[0].pose.scale
        first = Level.of(self.source, self.target, scale, self.points)
        finer = Level.of(self.source, self.target, scale, _FINER_POINTS)
        if finer.voxel > 0.85 * first.voxel:  # the clouds resolve no finer voxel
            finer = first.resized(self.target.preferred(1.3 * first.voxel))
        coarser = self.target.choose_voxel(_COARSER_VOXEL * first.voxel, first.voxel, 0)
        for level in (finer, first.resized(coarser)):
            if min(level.counts) >= verdict.FEWEST_POINTS:
                self._later_level(level, first, 1.0 if rigid else _LATER_SCALE_BAND)
                yield

    def _first_level(
        self, level: Level, band: float, hints: Sequence[Pose], as_given: Pose | None
    ) -> None:
        matches = Correspondences(level, self.rng, self.stages)
        with self.stages("group", "growing groups of correspondences"):
            starts = matches.propose(self.model, band, _FIRST_PROPOSALS)
        matches.counts["poses"] = len(starts)
        starts += [pose for pose in hints if _serves(level, pose)]
        if as_given and not _serves(level, as_given):
            as_given = None
        with self.stages("verify", "checking the hypotheses"):
            poses = self._refined(level, [*starts, as_given] if as_given else starts)
            found = [Hypothesis(pose, level) for pose in poses]
            if as_given and self._prior is None and _stays(level, as_given, poses[-1]):
                self.start, self._prior = as_given, found[-1]
            self._add(matches, found)

    def _later_level(self, level: Level, first: Level, band: float) -> None:
        matches = Correspondences(level, self.rng, self.stages)
        with self.stages("group", "growing groups of correspondences"):
            proper = matches.propose(self.model, band, _LATER_PROPOSALS)
            mirrored = matches.propose(self.model, band, _MIRRORED_PROPOSALS, mirrored=True)
        matches.counts["poses"] = len(proper)
        with self.stages("verify", "checking the hypotheses"):
            poses = self._refined(level, proper + mirrored)
            if level.voxel > first.voxel:
                poses = self._refined(first, poses, 5)
            found = [Hypothesis(pose, first, k >= len(proper)) for k, pose in enumerate(poses)]
            self._add(matches, found)

    def _refined(self, level: Level, starts: list[Pose], steps: int = 10) -> list[Pose]:
        return icp.refine_roughly(level, starts, self.model, steps) if starts else []

    def _add(self, matches: Correspondences, found: list[Hypothesis]) -> None:
        """Ranks a new level's hypotheses with the earlier ones, each by all levels at its scale."""
        if self._prior and found:
            embedded = _embed([self._prior, *found])
            distances = np.linalg.norm(embedded[1:] - embedded[0], axis=1)
            for one, distance in zip(found, distances, strict=True):
                one.has_prior = bool(distance < SAME_POSE_VOXELS) and not one.mirrored
        _measure(matches, found + [one for one in self.ranked if _serves(matches.level, one.pose)])
        matches.counts["agreeing"] = max((one.inlier_count for one in found), default=0)
        if self.levels:
            found = _best_distinct(found, _RESCORED)
            for earlier in self.levels:
                _measure(earlier, [one for one in found if _serves(earlier.level, one.pose)])
        self.levels.append(matches)
        outlined_before = self._outlined()
        self._rank(self.ranked + found)
        outlined = self._outlined()
        if outlined and not outlined_before:
            self._add_half_turns(matches, outlined)

    def _outlined(self) -> Hypothesis | None:
        """A pose that the outlines settled, or a best one that lays outline on outline."""
        covering = (
            one
            for one in self.ranked[:1]
            if one.evidence.overlap >= _COVERING and not one.evidence.prior
        )
        return next((one for one in self.ranked if one.by_outlines), next(covering, None))

    def _add_half_turns(self, matches: Correspondences, outlined: Hypothesis) -> None:
        """A symmetric outline fits as well turned, and descriptors on planes propose no rivals."""
        _, target = outlined.level.surfaces  # which is sampled evenly, as the cloud may not be
        axes = principal_axes(self.target.backend.host(target.grid.points))
        directions = axes[:3, :3].T if self.model.up is None else np.eye(3)[[self.model.up]]
        centre = axes[:3, 3]
        turns = [
            Sim3.through(1.0, 2 * np.outer(axis, axis) / (axis @ axis) - np.eye(3), centre, centre)
            for axis in directions
            if axis.any()
        ]
        starts = [Pose.of(turn @ outlined.pose.transform) for turn in turns]
        turned = [
            Hypothesis(pose, outlined.level, outlined.mirrored)
            for pose in self._refined(outlined.level, starts)
        ]
        _measure(matches, turned)
        self._rank(self.ranked + turned)

    def _rank(self, hypotheses: list[Hypothesis]) -> None:
        """Stiffness costs three passes of ICP and can only lower the odds, so it is measured only
        for the hypotheses that lead without it, or are flawless."""
        ranked = _best_distinct(hypotheses, verdict.HYPOTHESES)
        rough = Evidence(*verdict.table_of([one.evidence for one in ranked])[: len(ranked)].T)
        at_most, flawless = verdict.log_odds(rough), verdict.flawlessness(rough) > 0
        best = -np.inf
        # These are needed in any case, and cost little more together than one does alone.
        leading = at_most > at_most.max(initial=best) - _OUT_OF_REACH
        self._find_motions(list(compress(ranked, leading | flawless)))
        for one, own in zip(ranked, at_most.tolist(), strict=True):
            if own > best - _OUT_OF_REACH:
                self.motions_of(one)
                best = max(best, float(verdict.log_odds(one.evidence)))
        if self.start is None:
            self._settle_by_outlines(ranked)
        evidence = {one: one.evidence for one in ranked}
        odds = verdict.log_odds(Evidence(*verdict.table_of([*evidence.values()]).T))
        self.ranked = [ranked[k] for k in np.argsort(-odds[: len(ranked)], kind="stable")]
        self.table = verdict.table_of([evidence[one] for one in self.ranked])
        self.chances = verdict.chances(self.table)[: len(ranked)]

    def _settle_by_outlines(self, hypotheses: list[Hypothesis]) -> None:
        """Of the poses that differ only by sliding, the outlines choose the best covered."""
        settled: list[Array] = []
        for one in sorted(hypotheses, key=lambda one: -one.evidence.overlap):
            linear = one.pose.transform.rotation
            is_new = all(np.abs(linear - other).max() > _SAME_TURN for other in settled)
            one.by_outlines = is_new and self.outlines_decide(one)
            if one.by_outlines:
                settled.append(linear)

    def outlines_decide(self, one: Hypothesis) -> bool:
        """Whether the surfaces slide, but the smaller is covered here and not a little way along.

        A sweep's outline counts for nothing: it ends where its sensor's range does. Nor can
        outlines fix a scale, as one survey may reach a little further than the other.
        """
        if not self.use_outlines or one.evidence.overlap < verdict.SAME_OUTLINE:
            return False
        degenerate = verdict.degenerate_motions(self.motions_of(one), self.model)
        if not degenerate or any(m.kind == "scale" for m in degenerate) or one.level.sweeps:
            return False
        return degeneracy.bounded_by_outlines(one.level, one.pose, degenerate)

    def slid(self, one: Hypothesis) -> verdict.Slid | None:
        """How well the pose fits further along. An edge or a corner fits on any other, and gets
        about as many votes there; a start or the outlines settle that."""
        matches = next(iter(one.measured))
        free = verdict.free_motions(self.motions_of(one), self.model)
        if matches is None or one.evidence.prior or not free:
            return None
        motion, poses = degeneracy.loosest(one.level, one.pose, free, 2 * SAME_POSE_VOXELS)
        rows = [measured.evidence for measured in (one.measured[matches], *matches.measure(poses))]
        here, *along = verdict.log_odds(Evidence(*np.array(rows).T))
        return verdict.Slid(motion, float(np.exp(np.array(along) - here).sum()))

    def motions_of(self, one: Hypothesis) -> list[Motion]:
        self._find_motions([one])
        assert one.motions is not None
        return one.motions

    def _find_motions(self, hypotheses: list[Hypothesis]) -> None:
        lacking = [one for one in hypotheses if one.motions is None]
        found = degeneracy.motions([(one.level, one.pose) for one in lacking], self.model)
        for one, motions in zip(lacking, found, strict=True):
            one.motions = motions


def _stays(level: Level, as_given: Pose, refined: Pose) -> bool:
    """Whether the clouds nearly agree as given, which no arbitrary frames would.

    Two sweeps in their sensor's frame always do, wherever the sensor went.
    """
    if refined.stalled or level.distance(as_given, refined) >= SAME_POSE_VOXELS:
        return False
    # The means, because a median point jumps from one wall of a corridor to the other.
    source_mean, target_mean = (scan.principal_axes[:3, 3] for scan in (level.source, level.target))
    gap = np.linalg.norm(refined.transform.apply(source_mean) - target_mean)
    same_sampling = gap < _SAME_SAMPLING
    return not (same_sampling and level.sweeps == 2)


def _measure(matches: Correspondences, hypotheses: list[Hypothesis]) -> None:
    if hypotheses:
        results = matches.measure([one.pose for one in hypotheses])
        for one, measured in zip(hypotheses, results, strict=True):
            one.note(matches, measured)


def _serves(level: Level, pose: Pose) -> bool:
    return abs(math.log(pose.scale / level.scale)) <= math.log(_SCALE_BAND)


def _embed(hypotheses: list[Hypothesis]) -> Array:
    return hypotheses[0].level.embed(pose_rows.stack(one.pose for one in hypotheses))


def _best_distinct(hypotheses: list[Hypothesis], count: int) -> list[Hypothesis]:
    """The best `count`, and the one that has the prior in any case."""
    if not hypotheses:
        return []
    odds = verdict.log_odds(Evidence(*np.array([one.evidence for one in hypotheses]).T))
    ordered = [hypotheses[k] for k in np.argsort(-odds, kind="stable")]
    embedded = _embed(ordered)
    near = (((embedded[:, None] - embedded) ** 2).sum(axis=2) < SAME_POSE_VOXELS**2).tolist()
    kept: list[int] = []
    for index, one in enumerate(ordered):
        alike = [k for k in kept if ordered[k].mirrored == one.mirrored]
        twin = next((k for k in alike if near[index][k]), None)
        if twin is None and not one.has_prior:
            twin = next((k for k in alike if one.shares_inliers_with(ordered[k])), None)
        if twin is None:
            kept.append(index)
        elif one.has_prior:
            ordered[twin].has_prior = True
    best = [ordered[index] for index in kept]
    priors = [one for one in best[count:] if one.has_prior][:1]
    return best[: count - len(priors)] + priors
