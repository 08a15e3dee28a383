"""`regcli batch`."""

from __future__ import annotations

import sys
import time
from typing import Annotated, Any

import typer
from typer import Argument, Option

from regcli.cli.common import Device, Quiet, print_json

_OWN = ("file", "output", "resume", "scheduler", "workers", "json", "quiet")


def _as_in_align(metavar: str) -> Any:
    return Option(metavar=metavar, help="As in align.")


def batch(
    context: typer.Context,
    file: Annotated[str, Argument(metavar="FILE|-", help="The list of pairs; - for standard input.")],
    output: Annotated[
        str | None, Option("--output", "-o", metavar="FILE", help="Write the reports here, and not to stdout.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Continue -o FILE after its last whole report.")] = False,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    workers: Annotated[
        int | None, Option(metavar="N", min=1, help="Run on N new local processes; use one per GPU.")
    ] = None,
    pairing: Annotated[str | None, _as_in_align("auto|rows|none")] = None,
    model: Annotated[str | None, _as_in_align("sim3|se3|scale+se3")] = None,
    init: Annotated[str | None, _as_in_align("auto|lsq|identity|FILE")] = None,
    loss: Annotated[str | None, _as_in_align("auto|l2|huber|cauchy|tukey|gm")] = None,
    delta: Annotated[str | None, _as_in_align("auto|D")] = None,
    max_iters: Annotated[int | None, _as_in_align("N")] = None,
    method: Annotated[str | None, _as_in_align("gicp|plane|point")] = None,
    voxel: Annotated[str | None, _as_in_align("auto|V")] = None,
    max_distance: Annotated[str | None, _as_in_align("auto|D")] = None,
    seed: Annotated[int | None, _as_in_align("N")] = None,
    device: Device = None,
    json: Annotated[bool, Option("--json", help="Print the reports even with -o; they are always JSON.")] = False,
    quiet: Quiet = False,
) -> None:
    """Align many pairs in one process, or on a Dask cluster.

    Each line is SOURCE TARGET, quoted as in a shell, or a JSON object with "source", "target", an optional "id" and
    any flag of align, which overrides the flags here. Prints one JSON report per line, in order, as each is ready. A
    line that fails does not stop the rest, and makes the exit code non-zero.

    \b
    Examples:
      regcli batch pairs.txt -o results.jsonl --resume
      echo '{"source": "a.ply", "target": "b.ply", "model": "sim3"}' | regcli batch - | jq .scale
      regcli batch pairs.txt --workers 4
    """
    sys.modules.setdefault("scipy.linalg.cython_blas", None)  # type: ignore[arg-type]  # as in align
    from regcli.batch.run import Tally, run
    from regcli.report.plain import Progress, say

    began = time.perf_counter()
    output = None if output == "-" else output
    printing = json or output is None
    defaults = {key: value for key, value in context.params.items() if key not in _OWN and value is not None}

    def deliver(report: dict[str, Any], tally: Tally) -> None:
        if printing:
            print_json(report)
        for warning in report["warnings"]:
            say("warning", f"line {report['line']}: {warning}")
        if report["reason"]:
            say("failed", f"line {report['line']}: {report['reason']}")
        progress(counted(tally))

    def counted(tally: Tally) -> str:
        earlier = f" ({tally.resumed:,} from the earlier run)" if tally.resumed else ""
        return f"{tally.codes[0]:,} ok, {tally.codes.total() - tally.codes[0]:,} failed{earlier}"

    with Progress(quiet or (printing and sys.stdout.isatty()) or (file == "-" and output is None)) as progress:
        tally = run(file, defaults, deliver, output=output, resume=resume, scheduler=scheduler, workers=workers)
    if not tally.codes:
        say("warning", "the list has no pairs")
    elif not quiet or (tally.resumed and tally.exit_code):  # earlier failures are not told again one by one
        say("batch", f"{counted(tally)} in {time.perf_counter() - began:.1f} s")
    raise typer.Exit(tally.exit_code)
