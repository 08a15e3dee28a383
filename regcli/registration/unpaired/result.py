"""A registration by shape as the `Result` that users get."""

from __future__ import annotations

from dataclasses import replace

from regcli.core.options import Options
from regcli.core.result import Result
from regcli.registration.unpaired.register import Registration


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
        confidence=found.confidence,
        alternatives=list(found.alternatives),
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
        iterations=fit.icp_end.steps if fit.refined else 0,
        converged=fit.refined and fit.icp_end.converged,
        pairs=measured.pairs,
        dropped=fit.level.source.dropped | {"no_neighbour": measured.usable - measured.pairs},
        residuals=measured.residuals,
        evidence=result.evidence | evidence,
        settings=settings,
        fitness=measured.share,
        information=measured.information,
        point_residuals=measured.distances.host if per_point else None,
        convergence=fit.trace,
    )
