"""The whole of `regcli chunks`: check the inputs, re-align the run, and write the folder."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field, replace
from typing import Any

from regcli.backends.device import Request
from regcli.core.errors import InputError
from regcli.core.options import Options
from regcli.core.stages import Listener, Stages
from regcli.jobs.chunks import files, report
from regcli.jobs.chunks.inputs import RunFolder, find_run
from regcli.jobs.chunks.realign import Realigned, realign
from regcli.report import document, folders

# The fields of `Options` that the command takes as flags.
FIT_OPTIONS = ("model", "scale_rule", "init", "loss", "delta", "max_iters", "tol", "seed", "device")


@dataclass(frozen=True)
class ChunksJob:
    """The command's arguments and flags; docs/chunks.md describes them."""

    folder: str
    output: str
    options: Options = field(default_factory=Options)
    sample: float = 0.015
    min_conf: float = 0.75
    overlap: int | None = None
    no_loops: bool = False
    loop_tolerance: float | None = None
    force: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.sample <= 1:
            raise InputError(f"--sample must be from 0 to 1, and not {self.sample!r}")
        if not 0 <= self.min_conf < math.inf:
            raise InputError(f"--min-conf must be a number, 0 or more, and not {self.min_conf!r}")
        if self.loop_tolerance is not None and not 0 < self.loop_tolerance < math.inf:
            raise InputError(
                f"--loop-tolerance must be a positive number, and not {self.loop_tolerance!r}"
            )


@dataclass(frozen=True, eq=False)
class ChunksOutput:
    report: dict[str, Any]  # as written to report.json
    realigned: Realigned  # its `poses` are None if only the report was written
    written: list[str]  # the files' names


def run_chunks(job: ChunksJob, listener: Listener | None = None) -> ChunksOutput:
    """Writes the report, and the other files if every seam fits or the job is forced."""
    Request.parse(job.options.device)  # refuses a bad device before the folder is made
    run = find_run(job.folder)
    options = replace(job.options, model=job.options.model or _model_of(run)).for_pairing("rows")
    files.prepare(job.output, run)

    stages = Stages(listener)
    realigned = realign(
        run, options, stages, job.overlap, loops=not job.no_loops, tolerance=job.loop_tolerance
    )
    if realigned.refusal and not job.force:
        realigned.poses = None

    written = []
    points = None
    if realigned.poses:
        with stages("write", "writing the poses and the cloud"):
            if job.sample:
                points = files.write_cloud(job.output, realigned, job.sample, job.min_conf)
                written.append(files.CLOUD)
            written += files.write_cameras(job.output, realigned)
    written.append(files.REPORT)
    if points == 0:
        realigned.warnings.append(
            "the merged cloud has no points; raise --sample, or lower --min-conf"
        )
    realigned.warnings += folders.leftovers(job.output, files.NAMES, written)

    content = report.as_dict(realigned) | {
        "points": points,
        "files": written,
        "settings": _settings(job, realigned),
        "timings": stages.seconds,
    }
    document.write(os.path.join(job.output, files.REPORT), content)
    return ChunksOutput(content, realigned, written)


def _model_of(run: RunFolder) -> str | None:
    if len(run.models) > 1:
        raise InputError(
            f"{run.path}: its YAML files state the models {' and '.join(run.models)}; give --model"
        )
    return run.models[0] if run.models else None


def _settings(job: ChunksJob, realigned: Realigned) -> dict[str, Any]:
    return {
        "folder": job.folder,
        "output": job.output,
        "no_loops": job.no_loops,
        "sample": job.sample,
        "min_conf": job.min_conf,
        "loop_tolerance": job.loop_tolerance,
        "overlap": realigned.overlap,
        **{name: getattr(realigned.options, name) for name in FIT_OPTIONS},
    }
