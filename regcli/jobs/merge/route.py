"""Finds the scans' poses: by tracking if they are a dense sequence, and else pair by pair."""

from __future__ import annotations

import os
from dataclasses import replace

from regcli.core.errors import InputError
from regcli.core.stages import Stages
from regcli.jobs.merge import workers
from regcli.jobs.merge.links import Setup
from regcli.jobs.merge.multiway import MultiwayRegistration
from regcli.jobs.merge.plan import Merged, Plan
from regcli.jobs.merge.sequence import density
from regcli.jobs.merge.sequence.run import merge_sequence


def find_poses(
    plan: Plan, stages: Stages, scheduler: str | None = None, worker_count: int | None = None
) -> Merged:
    """In this process, or on a Dask cluster if one is asked for."""
    token = os.urandom(8).hex()
    setup = Setup(token, tuple(plan.paths), plan.hints, plan.options.for_pairing("none"))
    here = scheduler is None and worker_count is None
    device_warnings: list[str] = []

    def job(setup: Setup, map_scans: workers.MapScans) -> Merged:
        if density.may_be_dense(plan):
            as_workers_read = replace(plan, paths=setup.paths, hints=setup.hints)
            with stages("probe", "looking at the sequence"):
                (dense,) = map_scans(setup, density.is_dense, [as_workers_read])
            if dense:
                return merge_sequence(plan, setup, map_scans, stages, stages.tell if here else None)
        _require_all_poses(plan)
        return MultiwayRegistration(plan, setup, map_scans, stages).run()

    if here:
        merged = workers.run_here(job, setup, stages.tell, device_warnings.append)
    else:
        merged = workers.run_on_cluster(job, setup, scheduler, worker_count, device_warnings.append)
    merged.warnings = [*dict.fromkeys(device_warnings), *merged.warnings]
    return merged


def _require_all_poses(plan: Plan) -> None:
    for path, pose in zip(plan.paths, plan.start or (), strict=False):
        if pose is None:
            raise InputError(
                f"{path}: --poses has no pose at this scan's time; leave the scan out, or drop "
                "--poses"
            )
