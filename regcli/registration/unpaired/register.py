"""Registration by shape, for `align` and `merge`: choose a pose, refine, check and measure."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from regcli.backends.unpaired.base import IcpSettings
from regcli.backends.unpaired.poses import Pose
from regcli.core import procrustes
from regcli.core.arrays import Array, lengths
from regcli.core.errors import Caveat, Refusal
from regcli.core.options import Options
from regcli.core.procrustes import Model
from regcli.core.result import Alternative, Descended
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.registration.given_pose import Offset
from regcli.registration.unpaired import degeneracy, fitness, free_model, icp, verdict
from regcli.registration.unpaired.correspondences import SAME_POSE_VOXELS
from regcli.registration.unpaired.hypotheses import Hypothesis, Search
from regcli.registration.unpaired.pyramid import COARSE_POINTS, Level, Scan
from regcli.registration.unpaired.verdict import Contact, Motion, Verdict

_ALTERNATIVES = 3
# Median distances in point spacings: where the clouds may hold the same points, and where they do.
_MAYBE_SAME_POINTS = 0.4
_SAME_POINTS = 0.05


class Policy(NamedTuple):
    """Where a link of a merge differs from a lone alignment."""

    # Refine a refused pose too, and look for a model that would have fitted.
    best_attempt: bool = True
    # Let the clouds' outlines settle a degenerate direction. In a sequence they travel with the
    # sensor, and would hold it still.
    use_outlines: bool = True
    # Without outlines: the flag whose start may settle such a direction.
    start_flag: str | None = None
    # Take a better pose than the start's, as a predicted start may have drifted.
    may_drop_start: bool = False
    # Other evidence predicts the start, so only a promising rival prolongs the search.
    confirming: bool = False


_ALONE = Policy()


class Fit(NamedTuple):
    transform: Sim3
    pose: Pose  # the same, between the scans' own frames
    level: Level  # the finest
    settings: IcpSettings  # of the last run
    icp_end: Pose  # where that run ended, before any degenerate direction was settled
    contact: Contact  # there, at the coarse level
    fitness: fitness.Fitness
    trace: list[Descended]
    refined: bool = True  # if not, `transform` is the start, and `icp_end` where that leads


class Registration(NamedTuple):
    refusal: Refusal | None
    warnings: Sequence[Caveat] = ()
    degenerate: Sequence[Motion] = ()
    evidence: dict[str, Any] | None = None  # the search's, under the report's keys
    fit: Fit | None = None  # in a refusal, the best attempt
    confidence: float | None = None
    alternatives: Sequence[Alternative] = ()


class _Choice(NamedTuple):
    """The hypothesis to refine, and the verdict on it."""

    hypothesis: Hypothesis
    verdict: Verdict
    chances: Array  # of the search's hypotheses
    degenerate: Sequence[Motion]
    by_outlines: bool  # whether the outlines settle the degenerate motions
    start: Pose | None  # or else this does


def register(
    source: Scan,
    target: Scan,
    start: Sim3 | None,
    options: Options,
    stages: Stages,
    hint: Sim3 | None = None,
    policy: Policy = _ALONE,
) -> Registration:
    """Refines `start`, or without one searches globally. `hint` joins the search's poses."""
    refusal = shapeless(source, "source") or shapeless(target, "target")
    if refusal:
        return Registration(refusal)
    if start and options.max_iters == 0:
        refitting = replace(options, max_iters=Options.max_iters)
        best = register(source, target, start, refitting, stages, hint, policy)
        with stages("residuals", "measuring the residuals"):
            return _as_given(best, start)
    pair = _Pair(source, target, options, stages, policy)
    search = pair.search(start, hint)
    choice = pair.choose(search, from_start=start is not None)
    confidence, refusal = choice.verdict if choice else (0.0, verdict.nothing_found(pair.model))
    if policy.best_attempt and not hint and (refusal or start is None):
        confidence, refusal = _with_other_models(search, Verdict(confidence, refusal))
    if choice is None:
        return Registration(refusal, evidence=_evidence(search, None, options), confidence=0.0)

    warnings = []
    if choice.degenerate and not refusal:
        cause = verdict.describe_degeneracy(choice.degenerate)
        decided = f", so {policy.start_flag} decided that" if policy.start_flag else ""
        warnings.append(Caveat(cause + decided))
    fit = None
    if policy.best_attempt or not refusal:
        fit = pair.refine(choice)
        if refusal and not choice.degenerate and _same_points(fit):
            # That rules out "none of these", but not the rivals that a symmetry gives.
            among_poses = confidence / float(choice.chances[: len(search.ranked)].sum())
            if among_poses >= options.min_confidence:
                confidence, refusal = among_poses, None
        if not refusal:
            refusal, noted = pair.check(choice, fit)
            warnings += noted
            confidence = 0.0 if refusal else confidence
    evidence = _evidence(search, choice.hypothesis, options, confidence)
    alternatives = pair.alternatives(search, choice)
    return Registration(
        refusal, warnings, choice.degenerate, evidence, fit, confidence, alternatives
    )


def _with_other_models(search: Search, judged: Verdict) -> Verdict:
    """A forbidden scale or tilt can explain a refusal, and beat a pose that is only likely."""
    refusal = judged.refusal
    code = refusal.code if refusal else None
    if code == "mirrored" or (not refusal and judged.confidence >= verdict.CONVINCING):
        return judged
    wrong_model = free_model.by_search(search, refusal is not None)
    # Along a degenerate motion, ICP would find a scale as readily as a shift.
    if not wrong_model and code not in (None, "degenerate"):
        wrong_model = free_model.by_icp(search)
    if wrong_model:
        return Verdict(0.0, wrong_model)
    return judged._replace(refusal=refusal and verdict.with_scale_untried(refusal, search.model))


def _as_given(best: Registration, given: Sim3) -> Registration:
    """The figures of `given` itself, and the verdict on the fit that it leads to if that is near.

    The fit's radius serves for both, so that their figures can be compared.
    """
    fit = best.fit
    if fit is None:
        return best
    source, target = fit.level.source, fit.level.target
    pose = fit.pose.moved_to(to_local(given, source, target, Model()).transform)
    coarse = Level.of(source, target, fit.level.scale, COARSE_POINTS)
    voxel = coarse.voxel * target.unit
    measured = fitness.measure(source, target, pose, fit.fitness.radius)
    offset = Offset(
        distance=coarse.distance(pose, fit.pose) * voxel,
        noise=fit.fitness.median,
        inlier_radius=measured.radius,
        scene_radius=target.unit,
        inlier_share=measured.pairs / max(fit.fitness.pairs, 1),
        limit=voxel,
    )
    contact = coarse.contact(pose)
    own = fit._replace(
        transform=given, pose=pose, contact=contact, fitness=measured, trace=[], refined=False
    )
    found = best._replace(
        fit=own, evidence=(best.evidence or {}) | {"from_best_fit": offset.distance}
    )
    if offset.refusal:
        return found._replace(refusal=best.refusal or offset.refusal, confidence=0.0)
    return found._replace(warnings=[*best.warnings, *filter(None, [offset.caveat])])


def _evidence(
    search: Search, chosen: Hypothesis | None, options: Options, confidence: float = 0.0
) -> dict[str, Any]:
    """Under the report's keys. The search's are absent if a start made it needless."""
    own = chosen.evidence if chosen else None
    figures = {"free_space": own.free_space**2 / own.has_view**2 if own and own.has_view else None}
    if chosen and not search.levels:
        return figures
    rivals = [one.evidence.votes for one in search.ranked if one is not chosen]
    return figures | {
        "standing": own.votes if own else 0.0,
        "rival_standing": rivals[0] if rivals else 0.0,
        "margin": _logit(confidence),
        "margin_needed": _logit(options.min_confidence),
        "agreeing": chosen.inlier_count if chosen else 0,
        "levels": [
            {"voxel": one.level.voxel * search.target.unit, **one.counts} for one in search.levels
        ],
    }


def _logit(chance: float) -> float:
    return math.log((chance + 1e-12) / (1 - chance + 1e-12))


def shapeless(scan: Scan, role: str) -> Refusal | None:
    """Why the scan cannot be registered at all."""
    coincide = len(scan.sample) > 0 and not scan.usable
    refusal = verdict.too_few_points(role, len(scan.sample), coincide)
    return refusal or verdict.collinear(role, lengths(scan.principal_axes[:3, :3].T))


class Comparison(NamedTuple):
    """Of a fit by shape with another transform, on the finest level's surfaces."""

    misses: float  # the share of the overlap that the fit fails to hit
    other_misses: float
    distance: float  # between the two, as an RMS in the target's world
    same_pose: bool  # whether they are one hypothesis to the search


def compare(fit: Fit, other: Sim3) -> Comparison:
    level = fit.level
    poses = [fit.icp_end, to_local(other, level.source, level.target, Model())]
    distance = level.distance(*poses) * level.voxel * level.target.unit
    coarse = Level.of(level.source, level.target, level.scale, COARSE_POINTS)
    same_pose = coarse.distance(*poses) < 2 * SAME_POSE_VOXELS
    return Comparison(*verdict.misses(*level.contacts(poses)), distance, same_pose)


def to_local(transform: Sim3, source: Scan, target: Scan, model: Model) -> Pose:
    """The pose within `model` that is nearest to `transform`, as the source's points see it."""
    scale = transform.scale * source.unit / target.unit
    if model.up is None and model.scale_low <= scale <= model.scale_high:
        shift = (transform.apply(source.origin) - target.origin) / target.unit
        return Pose.of(Sim3(scale, transform.rotation, shift))
    points = source.sample[:: len(source.sample) // 256 + 1]
    moved = (target.to_world.inverse() @ transform @ source.to_world).apply(points)
    centre = moved.mean(axis=0)
    fitted = procrustes.fit(points, moved - centre, np.ones(len(points)), model).sim3()
    return Pose.of(Sim3(translation=centre) @ fitted)


@dataclass
class _Pair:
    source: Scan
    target: Scan
    options: Options
    stages: Stages
    policy: Policy
    model: Model = field(init=False)  # between the scans' own units

    def __post_init__(self) -> None:
        allowed = self.options.transforms
        units = self.source.unit / self.target.unit
        self.model = replace(
            allowed, scale_low=allowed.scale_low * units, scale_high=allowed.scale_high * units
        )

    def search(self, start: Sim3 | None, hint: Sim3 | None) -> Search:
        rng = np.random.default_rng(self.options.seed)
        use_outlines = self.policy.use_outlines
        search = Search(self.source, self.target, self.model, rng, self.stages, use_outlines)
        if start is None:
            units = self.source.unit / self.target.unit
            same_units = self.model.scale_low <= units <= self.model.scale_high
            as_given = self._local(Sim3()) if same_units else None
            search.run([self._local(hint)] if hint else [], as_given)
            return search
        search.begin_at(self._local(start))
        if not search.ranked or (search.sure and search.ranked[0].evidence.plainly_right):
            return search
        for _ in search.steps():
            promising_rival = search.fits and not search.ranked[0].has_prior
            if search.sure or (self.policy.confirming and not promising_rival):
                break
        return search

    def choose(self, search: Search, from_start: bool) -> _Choice | None:
        """The best proper pose; or the one that the user's start leads to."""
        proper = [one for one in search.ranked if not one.mirrored]
        if not proper:
            return None
        chosen = proper[0]
        from_start = from_start and not self.policy.may_drop_start
        if from_start:
            chosen = next((one for one in proper if one.has_prior), chosen)
        rival = next(iter(search.rivals(chosen)), None)

        degenerate = verdict.degenerate_motions(search.motions_of(chosen), self.model)
        start = None
        if chosen.has_prior and (self.policy.use_outlines or self.policy.start_flag):
            start = search.start
        by_outlines = search.outlines_decide(chosen)
        ranking = verdict.Ranking(
            table=search.table,
            chosen=search.ranked.index(chosen),
            rival=search.ranked.index(rival) if rival else None,
            to_rival=self._gap(chosen.pose, rival.pose) if rival else None,
            sliding=[] if start or by_outlines else degenerate,
            from_start=from_start,
            slid=search.slid(chosen),
        )
        judged = verdict.judge(ranking, self.options.min_confidence)
        return _Choice(chosen, judged, ranking.chances, degenerate, by_outlines, start)

    def alternatives(self, search: Search, choice: _Choice) -> list[Alternative]:
        return [
            Alternative(self._to_world(one.pose), float(choice.chances[search.ranked.index(one)]))
            for one in search.rivals(choice.hypothesis)[:_ALTERNATIVES]
        ]

    def _local(self, transform: Sim3) -> Pose:
        return to_local(transform, self.source, self.target, self.model)

    def _gap(self, one: Pose, other: Pose) -> verdict.Gap:
        first, second = one.transform, other.transform
        distance = np.linalg.norm(first.translation - second.translation) * self.target.unit
        cosine = ((first.rotation * second.rotation).sum() - 1) / 2
        return verdict.Gap(math.degrees(math.acos(min(max(cosine, -1), 1))), float(distance))

    def refine(self, choice: _Choice) -> Fit:
        """Fine registration."""
        options, model = self.options, self.model
        coarse, chosen = choice.hypothesis.level, choice.hypothesis.pose
        if options.model == "scale+se3":
            model = replace(model, scale_low=chosen.scale, scale_high=chosen.scale)
        trace: icp.Trace = [] if self.stages.tracing else None

        with self.stages("fine", "refining the fit"):
            finest = icp.finest_level(replace(coarse, scale=chosen.scale), options)
            # Where only outlines constrain a motion, ICP creeps along it in steps that are too
            # small to tell from convergence.
            asked = replace(options, tol=0.0) if choice.by_outlines else options
            top = replace(coarse, scale=finest.scale)
            refined, settings = icp.refine_finely(top, finest, chosen, model, asked, trace)
        with self.stages("verify", "checking the fit"):
            contact = coarse.contact(refined)
            pose = refined
            if choice.degenerate and choice.start and not choice.by_outlines:
                pose = degeneracy.slide_back(coarse, pose, choice.start, choice.degenerate)
        with self.stages("residuals", "measuring the residuals"):
            pose, measured = self._measure(finest, pose, settings, trace)
        return Fit(
            transform=self._to_world(pose),
            pose=pose,
            level=finest,
            settings=settings,
            icp_end=refined,
            contact=contact,
            fitness=measured,
            trace=trace or [],
        )

    def check(self, choice: _Choice, fit: Fit) -> tuple[Refusal | None, list[Caveat]]:
        """Whether fine registration kept to the pose that was judged, and the model suits it."""
        coarse, refined, max_iters = choice.hypothesis.level, fit.icp_end, self.options.max_iters
        moved = coarse.distance(choice.hypothesis.pose, refined)
        if refined.stalled or (moved > SAME_POSE_VOXELS and not choice.degenerate):
            return verdict.LOST_FIT, []
        warnings = []
        if not (refined.converged or choice.degenerate or max_iters < Options.max_iters):
            cause = f"the fit was still moving after {max_iters} steps"
            warnings.append(Caveat(cause, "raise --max-iters"))

        rigid = self.model.holds_scale and self.options.model != "scale+se3"
        if not rigid and self.model.up is None:
            return None, warnings
        with self.stages("verify", "checking the fit"):
            if not degeneracy.held_unknowns_pull(coarse, refined, self.model):
                return None, warnings
            free = self.model.freed if rigid else replace(self.model, up=self.model.freed.up)
            forbidden, freed = free_model.freed_fit(coarse, refined, self.model, free, True)
        if forbidden is None:
            return None, warnings
        if coarse.distance(freed, refined) >= SAME_POSE_VOXELS:
            return verdict.wrong_model(forbidden), warnings
        return None, [*warnings, Caveat(f"{forbidden.cause} fits clearly better", forbidden.advice)]

    def _measure(
        self, finest: Level, pose: Pose, settings: IcpSettings, trace: icp.Trace
    ) -> tuple[Pose, fitness.Fitness]:
        """The pose is made exact if the clouds turn out to hold the same points."""
        radius = self._fitness_radius(finest, pose)
        measured = fitness.measure(self.source, self.target, pose, radius)
        spacing = self.target.spacing * self.target.unit
        # Downsampling disturbs small clouds most, so those get more leeway.
        small_and_equal = measured.usable == self.target.rows <= COARSE_POINTS
        suspect_below = (_MAYBE_SAME_POINTS if small_and_equal else _SAME_POINTS) * spacing
        if self.options.max_iters == 0 or measured.median >= suspect_below:
            return pose, measured
        steps: icp.Trace = None if trace is None else []
        exact = icp.refine_on_every_point(finest, pose, settings, steps)
        closer = fitness.measure(self.source, self.target, exact, radius)
        if closer.median >= _SAME_POINTS * spacing:
            return pose, measured
        if trace is not None and steps:
            trace += steps
        return exact, closer

    def _fitness_radius(self, finest: Level, pose: Pose) -> float:
        """`--max-distance`, in the target's world."""
        if not isinstance(self.options.max_distance, str):
            return self.options.max_distance
        spacing = max(finest.scale * self.source.spacing, self.target.spacing)
        return self.target.unit * max(2 * spacing, min(2 * finest.voxel, pose.loss_width))

    def _to_world(self, pose: Pose) -> Sim3:
        local, allowed = pose.transform, self.options.transforms
        scale = local.scale * self.target.unit / self.source.unit
        scale = min(max(scale, allowed.scale_low), allowed.scale_high)
        image = self.target.to_world.apply(local.translation)
        return Sim3.through(scale, local.rotation, self.source.origin, image)


def _same_points(fit: Fit) -> bool:
    residuals, target = fit.fitness.residuals, fit.level.target
    if residuals is None:
        return False
    return verdict.identical(residuals.inlier_fraction, residuals.p95, target.spacing * target.unit)
