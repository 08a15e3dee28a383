"""Aligning clouds whose rows do not correspond."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from regcli.backends.unpaired import poses as pose_rows
from regcli.backends.unpaired.base import IcpSettings
from regcli.core import procrustes
from regcli.core.arrays import Array
from regcli.core.options import Options
from regcli.core.procrustes import Model
from regcli.core.result import Result
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.registration.unpaired import degeneracy, fine, overlap, verdict
from regcli.registration.unpaired.hypotheses import COARSE_POINTS, Search, free_scale
from regcli.registration.unpaired.level import Level
from regcli.registration.unpaired.pyramid import Scan
from regcli.registration.unpaired.verdict import Choice
from regcli_kernels import layout


class Finished(NamedTuple):
    """Where the last stage ended, and how it was run."""

    pose: Array
    descent: IcpSettings


def align_scans(
    source: Scan,
    target: Scan,
    options: Options,
    given: Sim3 | None,
    stages: Stages,
    rows_say: Sim3 | None = None,
) -> Result:
    """`given` is the user's start, if any; `rows_say` is the fit of the rows as pairs, to be tried and compared."""
    result = Result(pairing="none", model=str(options.model), backend=source.backend.name)
    if reason := verdict.degenerate(source, "source") or verdict.degenerate(target, "target"):
        result.reason = reason
        return result
    search = Search(
        source,
        target,
        local_model(options, source, target),
        np.random.default_rng(options.seed),
        stages,
    )
    choice = _choose(search, given, rows_say)
    result.reason, result.warnings, result.evidence = (
        choice.reason,
        choice.warnings,
        choice.evidence,
    )
    if choice.unheld:
        result.warnings.append(not_held(choice))
    if choice.pose is not None and choice.level is not None:
        finish(result, search, choice, options, rows_say)
    return result


def finish(
    result: Result,
    search: Search,
    choice: Choice,
    options: Options,
    rows_say: Sim3 | None = None,
    outlines: bool = True,
) -> Finished:
    """Refines, checks and measures the chosen pose, into `result`. With `outlines`, clouds that cover each other are
    drawn together by them along a motion that the surfaces leave open; otherwise the start decides that motion."""
    assert choice.pose is not None and choice.level is not None
    source, target, stages, model, coarse = (
        search.source,
        search.target,
        search.stages,
        search.model,
        choice.level,
    )
    same_outline = verdict.SAME_OUTLINE if outlines else np.inf
    if options.model == "scale+se3":
        model = replace(
            model,
            scale_low=choice.pose[layout.POSE_SCALE],
            scale_high=choice.pose[layout.POSE_SCALE],
        )
    trace = result.convergence if stages.tracing else None
    with stages("fine", "refining the fit"):
        finest = fine.finest_level(
            replace(coarse, scale=float(choice.pose[layout.POSE_SCALE])), options
        )
        # Where only outlines hold a motion, ICP creeps along it in steps too small to tell from convergence.
        creeping = choice.unheld and coarse.contact(choice.pose[None]).overlap[0] >= same_outline
        asked = replace(options, tol=0.0) if creeping else options
        pose, descent = fine.refine(
            replace(coarse, scale=finest.scale), finest, choice.pose, model, asked, trace
        )
        result.iterations, result.converged = (
            int(pose[layout.POSE_STEPS]),
            pose[layout.POSE_STATUS] == layout.CONVERGED,
        )
    with stages("verify", "checking the fit"):
        _, (purity,), (shared,), _ = coarse.contact(pose[None])
        unheld = [motion.as_dict() for motion in choice.unheld]
        result.evidence |= {"purity": float(purity), "overlap": float(shared), "unheld": unheld}
        if rows_say:
            both = np.array([pose, to_local(rows_say, source, target, Model())])
            result.evidence |= dict(
                zip(("misfit", "misfit_by_rows"), _misfits(finest, both), strict=True)
            )
        if result.ok:
            _check_fit(result, coarse, choice.pose, pose, model, options)
        start = choice.start if choice.unheld else None
        if start is not None and (
            shared < same_outline or degeneracy.outlines_are_the_sensors(coarse, pose, start)
        ):
            pose = degeneracy.slid_back(coarse, pose, start, choice.unheld)
    with stages("residuals", "measuring the residuals"):
        pose = _measure(result, finest, pose, descent, options, trace)
    if choice.alone and not choice.unheld and _identical(result, target):
        result.reason = None  # no chance fit puts every point on another
    result.transform = _to_world(pose, source, target, options.transforms)
    result.settings |= {
        "voxel": finest.voxel * finest.grain * target.unit,
        "scale": result.scale if model.holds_scale else None,
    }
    return Finished(pose, descent)


def not_held(choice: Choice) -> str:
    return f"the geometry does not hold {' or '.join(map(str, choice.unheld))}"


def to_local(transform: Sim3, source: Scan, target: Scan, model: Model) -> Array:
    """The pose within `model` that is nearest to `transform`, as the source's points see it."""
    scale = transform.scale * source.unit / target.unit
    if model.up is None and model.scale_low <= scale <= model.scale_high:
        shift = (transform.apply(source.origin) - target.origin) / target.unit
        return pose_rows.of([Sim3(scale, transform.rotation, shift)])[0]
    points = source.sample[:: len(source.sample) // 256 + 1]
    moved = (target.to_world.inverse() @ transform @ source.to_world).apply(points)
    middle = moved.mean(axis=0)
    fitted = procrustes.fit(points, moved - middle, np.ones(len(points)), model).sim3()
    return pose_rows.of([Sim3(translation=middle) @ fitted])[0]


def local_model(options: Options, source: Scan, target: Scan) -> Model:
    model, units = options.transforms, source.unit / target.unit
    return replace(model, scale_low=model.scale_low * units, scale_high=model.scale_high * units)


def _to_world(pose: Array, source: Scan, target: Scan, model: Model) -> Sim3:
    local = pose_rows.sim3(pose)
    scale = np.clip(local.scale * target.unit / source.unit, model.scale_low, model.scale_high)
    return Sim3.through(
        scale, local.rotation, source.origin, target.to_world.apply(local.translation)
    )


def _fitness_radius(finest: Level, pose: Array, options: Options) -> float:
    """`--max-distance`, in the target's world."""
    if not isinstance(options.max_distance, str):
        return options.max_distance
    spacing = max(finest.scale * finest.source.spacing, finest.target.spacing)
    return finest.target.unit * max(2 * spacing, min(2 * finest.voxel, float(pose[layout.WIDTH])))


def _choose(search: Search, given: Sim3 | None, rows_say: Sim3 | None) -> Choice:
    def local(transform: Sim3) -> Array:
        return to_local(transform, search.source, search.target, search.model)

    if given:
        choice = verdict.from_start(search, local(given))
    else:
        same_units = (
            search.model.scale_low
            <= search.source.unit / search.target.unit
            <= search.model.scale_high
        )
        hinted = np.reshape([local(rows_say)] if rows_say else [], (-1, layout.POSE))
        choice = verdict.globally(search, local(Sim3()) if same_units else None, hinted)
    if (
        choice.reason
        and not (rows_say or search.standings[0] > 10 * search.needed)
        and (hint := verdict.freer_model_hint(search))
    ):
        choice.reason = f"no transform within the model's limits fits, but {hint}"
    return choice


def _check_fit(
    result: Result, coarse: Level, chosen: Array, pose: Array, model: Model, options: Options
) -> None:
    """The clouds have an answer. Check that these settings kept to it, and note what the user should know."""
    sliding = bool(result.evidence["unheld"])
    if pose[layout.POSE_STATUS] == layout.STALLED or (
        verdict.apart(coarse, chosen, pose) > 3 and not sliding
    ):
        result.reason = (
            "the last stage lost a fit that the coarse one had; "
            "check --voxel, --max-distance, --method, --loss and --delta, whose defaults follow the data"
        )
    elif not (result.converged or sliding) and options.max_iters >= Options.max_iters:
        result.warnings.append(
            f"the fit was still moving after {options.max_iters} steps; raise --max-iters"
        )
    if (
        model.holds_scale
        and options.model != "scale+se3"
        and degeneracy.scale_pulls(coarse, pose, model)
    ):
        both = np.vstack([pose, coarse.roughly_refined(pose[None], free_scale(model), 25)])
        (held, freed), scale = (
            coarse.contact(both).hits,
            both[1, layout.POSE_SCALE] / model.scale_low,
        )
        if freed > 1.12 * held and abs(np.log(scale)) > 0.01:
            result.warnings.append(
                f"a scale of about {scale:.3f} fits clearly better; use --model sim3"
            )


def _identical(result: Result, target: Scan) -> bool:
    residuals = result.residuals
    return bool(
        residuals
        and residuals.inlier_fraction > 0.9
        and residuals.p95 < 0.01 * target.spacing * target.unit
    )


def _misfits(level: Level, poses: Array) -> list[float]:
    """For each pose, the share of the surface that the better one overlaps which it does not hit."""
    hits, _, shared, _ = level.contact(poses)
    return np.maximum(1 - hits / max(shared.max(), hits.max(), 1e-9), 0).tolist()


def _measure(
    result: Result,
    finest: Level,
    pose: Array,
    descent: IcpSettings,
    options: Options,
    trace: fine.Trace,
) -> Array:
    """Returns the pose, which is made exact if the clouds turn out to hold the same points."""
    source, target = finest.source, finest.target
    radius, dropped = _fitness_radius(finest, pose, options), source.dropped()
    usable = source.rows - sum(dropped.values())
    spacing = target.spacing * target.unit
    found = overlap.measure(source, target, pose, radius, usable)
    small_and_equal = usable == target.rows <= COARSE_POINTS  # thinning disturbs these most
    if options.max_iters and found.median < (0.4 if small_and_equal else 0.05) * spacing:
        steps: fine.Trace = None if trace is None else []
        exact = fine.on_every_point(finest, pose, descent, steps)
        if (
            closer := overlap.measure(source, target, exact, radius, usable)
        ).median < 0.05 * spacing:
            pose, found = exact, closer
            result.convergence += steps or []
    result.point_residuals, result.residuals, result.pairs, result.information = found
    result.fitness, result.dropped = (
        found.pairs / usable,
        dropped | {"no_neighbour": usable - found.pairs},
    )
    result.settings = {
        "max_distance": radius,
        "delta": descent.loss.delta_share * pose[layout.WIDTH] * target.unit,
    }
    return pose
