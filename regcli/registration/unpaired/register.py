"""Registration by shape, for `align` and `merge`: choose a pose, refine, check and measure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from regcli.backends.unpaired.base import IcpSettings
from regcli.backends.unpaired.poses import Pose
from regcli.core import procrustes
from regcli.core.arrays import lengths
from regcli.core.errors import Caveat, Refusal
from regcli.core.options import Options
from regcli.core.procrustes import Model
from regcli.core.result import Descended, Result
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.registration.unpaired import degeneracy, fitness, icp, verdict
from regcli.registration.unpaired.hypotheses import Search
from regcli.registration.unpaired.pyramid import COARSE_POINTS, Level, Scan
from regcli.registration.unpaired.verdict import Contact, Motion, Verdict

_WIDE_VOXEL = 2.5  # times the coarse voxel, for a start that is far off
_FEWEST_WIDE_POINTS = 100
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
    # Search afresh if the start is contradicted, as a predicted one may have drifted.
    may_drop_start: bool = False
    # Other evidence predicts the start, so a short search suffices; see `Search`.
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


class Registration(NamedTuple):
    refusal: Refusal | None
    warnings: Sequence[Caveat] = ()
    degenerate: Sequence[Motion] = ()
    evidence: dict[str, Any] | None = None  # the search's, under the report's keys
    fit: Fit | None = None  # in a refusal, the best attempt


class _Choice(NamedTuple):
    """The pose to refine, and the verdict on it."""

    verdict: Verdict
    search: Search | None = None  # if one ran
    pose: Pose | None = None
    level: Level | None = None
    degenerate: Sequence[Motion] = ()
    start: Pose | None = None  # settles the degenerate directions
    unrivalled: bool = False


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
    pair = _Pair(source, target, options, stages, policy)
    choice = pair.choose(start, hint)
    refusal, warnings = choice.verdict.refusal, list(choice.verdict.warnings)
    evidence = choice.search.evidence if choice.search else None

    if choice.degenerate:
        cause = verdict.describe_degeneracy(choice.degenerate)
        if policy.use_outlines:
            warnings.append(Caveat(cause))
        elif policy.start_flag and choice.start:
            warnings.append(Caveat(f"{cause}, so {policy.start_flag} decided that"))
        else:
            refusal = refusal or Refusal("degenerate", cause)
    if choice.pose is None or choice.level is None or (refusal and not policy.best_attempt):
        return Registration(refusal, warnings, choice.degenerate, evidence)

    fit, checked = pair.refine(choice, choice.level, choice.pose, check=refusal is None)
    refusal = refusal or checked.refusal
    if choice.unrivalled and not choice.degenerate and _same_points(fit):
        refusal = None
    return Registration(refusal, [*warnings, *checked.warnings], choice.degenerate, evidence, fit)


def as_result(
    found: Registration, options: Options, backend: str, device: str, per_point: bool
) -> Result:
    """Under the report's keys."""
    result = Result(
        refusal=found.refusal,
        warnings=[str(warning) for warning in found.warnings],
        pairing="none",
        model=str(options.model),
        backend=backend,
        device=device,
        evidence=found.evidence or {},
    )
    fit = found.fit
    if fit is None:
        return result
    measured, unit = fit.fitness, fit.level.target.unit
    evidence = {
        "purity": fit.contact.consistency,
        "overlap": fit.contact.overlap,
        "unheld": [motion.as_dict() for motion in found.degenerate],
    }
    settings = {
        "max_distance": measured.radius,
        "delta": fit.settings.loss.delta_share * fit.pose.loss_width * unit,
        "voxel": fit.level.voxel * fit.level.grain * unit,
        "scale": fit.transform.scale if fit.settings.model.holds_scale else None,
    }
    return replace(
        result,
        transform=fit.transform,
        iterations=fit.icp_end.steps,
        converged=fit.icp_end.converged,
        pairs=measured.pairs,
        dropped=fit.level.source.dropped | {"no_neighbour": measured.usable - measured.pairs},
        residuals=measured.residuals,
        evidence=result.evidence | evidence,
        settings=settings,
        fitness=measured.share,
        information=measured.information,
        point_residuals=measured.distances if per_point else None,
        convergence=fit.trace,
    )


def misses(fit: Fit, other: Sim3) -> list[float]:
    """For the fit and for another transform: the share of the larger overlap that it misses."""
    level = fit.level
    other_pose = to_local(other, level.source, level.target, Model())
    contacts = level.contacts([fit.icp_end, other_pose])
    overlap = max(1e-9, *(max(contact.overlap, contact.hits) for contact in contacts))
    return [max(1 - contact.hits / overlap, 0.0) for contact in contacts]


def shapeless(scan: Scan, role: str) -> Refusal | None:
    """Why the scan cannot be registered at all."""
    coincide = len(scan.sample) > 0 and not scan.usable
    refusal = verdict.too_few_points(role, len(scan.sample), coincide)
    return refusal or verdict.collinear(role, lengths(scan.principal_axes[:3, :3].T))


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

    def choose(self, start: Sim3 | None, hint: Sim3 | None) -> _Choice:
        search = self._new_search(confirming=self.policy.confirming and start is not None)
        if start is None:
            units = self.source.unit / self.target.unit
            same_units = self.model.scale_low <= units <= self.model.scale_high
            as_given = self._local(Sim3()) if same_units else None
            choice = self._globally(search, as_given, [self._local(hint)] if hint else [])
        else:
            choice = self._from_start(search, self._local(start))
            if choice.verdict.refusal and self.policy.may_drop_start and search.scores.significant:
                choice = self._globally(self._new_search(), None, [])
        explain = self.policy.best_attempt and not (hint or search.scores.rules_out_another_model)
        if choice.verdict.refusal and explain:
            refusal = self._try_free_model(search) or choice.verdict.refusal
            choice = choice._replace(verdict=Verdict(refusal))
        return choice

    def _new_search(self, confirming: bool = False) -> Search:
        rng = np.random.default_rng(self.options.seed)
        return Search(self.source, self.target, self.model, rng, self.stages, confirming)

    def _local(self, transform: Sim3) -> Pose:
        return to_local(transform, self.source, self.target, self.model)

    def _gap(self, one: Pose, other: Pose) -> verdict.Gap:
        first, second = one.transform, other.transform
        distance = np.linalg.norm(first.translation - second.translation) * self.target.unit
        return verdict.Gap((first @ second.inverse()).degrees, float(distance))

    def _globally(self, search: Search, as_given: Pose | None, hints: list[Pose]) -> _Choice:
        """The search's best pose, unless the clouds agree as given and nothing says otherwise."""
        search.run([*hints, as_given] if as_given else hints)
        best, given, scores = search.best, search.hinted, search.scores
        if best is None:
            return _Choice(Verdict(verdict.nothing_found(search.model)), search)
        chosen, start = best, None
        with self.stages("verify", "checking the hypotheses"):
            if as_given and given:
                moved = given.level.distance(given.pose, as_given)
                if verdict.stays_as_given(given.contact, best.contact, moved):
                    chosen, start = given, as_given
            motions = degeneracy.motions(chosen.level, chosen.pose, search.model)
        gap = None
        if not scores.significant and len(search.ranked) > 1:
            gap = self._gap(best.pose, search.ranked[1].hypothesis.pose)
        evidence = verdict.SearchEvidence(scores, best.contact, gap, motions, start is not None)
        judged = verdict.judge_search(evidence, search.model)
        meaningless = judged.refusal and scores.best < scores.needed
        degenerate = [] if meaningless else verdict.degenerate_motions(motions, search.model)
        return _Choice(
            judged, search, chosen.pose, chosen.level, degenerate, start, scores.unrivalled
        )

    def _from_start(self, search: Search, start: Pose) -> _Choice:
        """The pose that `start` leads to. Unless that is plainly right, a search checks it."""
        level = Level.of(self.source, self.target, start.scale, COARSE_POINTS)
        if min(level.counts) < verdict.FEWEST_POINTS:
            return _Choice(Verdict(verdict.nothing_found(self.model)))
        with self.stages("coarse", "refining the start"):
            pose, contact = self._nearest_fit(level, start)
            motions = degeneracy.motions(level, pose, self.model)
        degenerate = verdict.degenerate_motions(motions, self.model)
        if contact.plainly_right:
            return _Choice(Verdict(), None, pose, level, degenerate, start)
        search.run([pose])
        best = search.best
        evidence = verdict.StartEvidence(
            score=search.score_of(pose),
            contact=contact,
            degenerate=bool(degenerate),
            scores=search.scores,
            best_contact=best.contact if best else None,
            to_best=self._gap(pose, best.pose) if best else None,
        )
        return _Choice(verdict.judge_start(evidence), search, pose, level, degenerate, start)

    def _nearest_fit(self, level: Level, start: Pose) -> tuple[Pose, Contact]:
        """Larger voxels reach further, but can lead away where the overlap is small, so they are
        the second attempt."""
        (pose,) = icp.refine_roughly(level, [start], self.model, 25)
        contact = level.contact(pose)
        wide = level.resized(_WIDE_VOXEL * level.voxel)
        if contact.plainly_right or min(wide.counts) <= _FEWEST_WIDE_POINTS:
            return pose, contact
        from_afar = icp.refine_roughly(wide, [start], self.model, 15)
        (other,) = icp.refine_roughly(level, from_afar, self.model, 25)
        other_contact = level.contact(other)
        if other_contact.clearly_better_than(contact):
            return other, other_contact
        return pose, contact

    def _try_free_model(self, failed: Search) -> Refusal | None:
        """Says so if the clouds align at a scale or a tilt that the model forbids."""
        if self.model == Model(umeyama=self.model.umeyama):
            return None
        search = Search(self.source, self.target, Model(), failed.rng, self.stages)
        choice = self._globally(search, None, [])
        if choice.verdict.refusal or choice.pose is None:
            return None
        units = self.target.unit / self.source.unit
        return verdict.outside_model(choice.pose.transform, self.model, units)

    def refine(
        self, choice: _Choice, coarse: Level, chosen: Pose, check: bool
    ) -> tuple[Fit, Verdict]:
        """Fine registration. With `check`, the verdict says whether it kept to the chosen pose."""
        options, model = self.options, self.model
        if options.model == "scale+se3":
            model = replace(model, scale_low=chosen.scale, scale_high=chosen.scale)
        trace: icp.Trace = [] if self.stages.tracing else None
        by_outlines = bool(choice.degenerate) and self.policy.use_outlines

        with self.stages("fine", "refining the fit"):
            finest = icp.finest_level(replace(coarse, scale=chosen.scale), options)
            # Where only outlines constrain a motion, ICP creeps along it in steps that are too
            # small to tell from convergence.
            creeping = by_outlines and coarse.contact(chosen).same_outline
            asked = replace(options, tol=0.0) if creeping else options
            top = replace(coarse, scale=finest.scale)
            refined, settings = icp.refine_finely(top, finest, chosen, model, asked, trace)

        with self.stages("verify", "checking the fit"):
            contact = coarse.contact(refined)
            checked = Verdict()
            if check:
                checked = self._check(coarse, chosen, refined, model, bool(choice.degenerate))
            pose = refined
            if choice.degenerate and choice.start:
                outlines_decide = (
                    by_outlines
                    and contact.same_outline
                    and not degeneracy.outlines_follow_the_sensors(coarse, pose, choice.start)
                )
                if not outlines_decide:
                    pose = degeneracy.slide_back(coarse, pose, choice.start, choice.degenerate)

        with self.stages("residuals", "measuring the residuals"):
            pose, measured = self._measure(finest, pose, settings, trace)
        fit = Fit(
            transform=self._to_world(pose),
            pose=pose,
            level=finest,
            settings=settings,
            icp_end=refined,
            contact=contact,
            fitness=measured,
            trace=trace or [],
        )
        return fit, checked

    def _check(
        self, coarse: Level, chosen: Pose, refined: Pose, model: Model, degenerate: bool
    ) -> Verdict:
        options = self.options
        refusal = verdict.lost_fit(refined.stalled, coarse.distance(chosen, refined), degenerate)
        warnings = []
        settled = refined.converged or degenerate or options.max_iters < Options.max_iters
        if not (refusal or settled):
            cause = f"the fit was still moving after {options.max_iters} steps"
            warnings.append(Caveat(cause, "raise --max-iters"))
        rigid = model.holds_scale and options.model != "scale+se3"
        if rigid and degeneracy.scale_would_change(coarse, refined, model):
            free = replace(model, scale_low=0.0, scale_high=np.inf)
            (scaled,) = icp.refine_roughly(coarse, [refined], free, 25)
            held, freed = coarse.contacts([refined, scaled])
            caveat = verdict.scale_fits_better(held, freed, scaled.scale / model.scale_low)
            if caveat:
                warnings.append(caveat)
        return Verdict(refusal, tuple(warnings))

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
