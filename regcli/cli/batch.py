"""`regcli batch`."""

from __future__ import annotations

import sys
import time
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option

from regcli.cli import flags
from regcli.cli.common import Device, Quiet, print_json
from regcli.cli.flags import WRITING, flag

_OWN = ("file", "output", "resume", "scheduler", "workers", "json", "quiet")


def _as_in_align(metavar: str, help: str) -> Any:
    return flag("As in align, for every line that does not set its own", metavar, help)


def batch(
    context: Context,
    file: Annotated[str, Argument(metavar="FILE", help="The list of pairs; - for standard input.")],
    output: Annotated[
        str | None, flag(WRITING, "FILE", "The reports, in place of stdout.", "--output", "-o")
    ] = None,
    resume: Annotated[
        bool, flag(WRITING, None, "Continue -o FILE after its last whole report.", "--resume")
    ] = False,
    scheduler: flags.Scheduler = None,
    workers: flags.Workers = None,
    pairing: Annotated[
        str | None, _as_in_align(flags.PAIRINGS, "Whether row i matches row i.")
    ] = None,
    model: Annotated[
        str | None, _as_in_align(flags.MODELS, "With a scale, rigid, or rigid at a held scale.")
    ] = None,
    init: Annotated[str | None, _as_in_align(flags.STARTS, "The start.")] = None,
    loss: Annotated[str | None, _as_in_align(flags.LOSSES, "The loss.")] = None,
    delta: Annotated[str | None, _as_in_align("auto|D", "The loss's width.")] = None,
    max_iters: Annotated[
        int | None, _as_in_align("N", "Refits after the first fit, at most.")
    ] = None,
    method: Annotated[
        str | None, _as_in_align(flags.METHODS, "The error that ICP minimises.")
    ] = None,
    voxel: Annotated[str | None, _as_in_align("auto|V", "The voxel of ICP's last stage.")] = None,
    max_distance: Annotated[
        str | None, _as_in_align("auto|D", "How near a partner must be.")
    ] = None,
    seed: Annotated[int | None, _as_in_align("N", "Seeds every random choice.")] = None,
    device: Device = None,
    json: Annotated[
        bool, Option("--json", help="Print the reports even with -o; they are always JSON.")
    ] = False,
    quiet: Quiet = False,
) -> None:
    """Align many pairs in one process, or on a Dask cluster.

    Each line is SOURCE TARGET, quoted as in a shell, or a JSON object with "source", "target", an optional "id" and
    any flag of align, which overrides the flags here. Prints one JSON report per line, in order, as each is ready. A
    line that fails does not stop the rest, and makes the exit code non-zero.

    \b
    Examples:
      echo src.ply tgt.ply > list.txt
      regcli batch list.txt -o reports.jsonl --resume
      echo '{"source": "src.ply", "target": "tgt.ply", "loss": "huber"}' | regcli batch - | jq .scale
    """
    from regcli.jobs.batch.run import Tally, run
    from regcli.report.plain import Progress, say

    began = time.perf_counter()
    output = None if output == "-" else output
    printing = json or output is None
    defaults = {
        key: value for key, value in context.params.items() if key not in _OWN and value is not None
    }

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

    with Progress(
        quiet or (printing and sys.stdout.isatty()) or (file == "-" and output is None)
    ) as progress:
        tally = run(
            file,
            defaults,
            deliver,
            output=output,
            resume=resume,
            scheduler=scheduler,
            workers=workers,
        )
    if not tally.codes:
        say("warning", "the list has no pairs")
    elif not quiet or (
        tally.resumed and tally.exit_code
    ):  # earlier failures are not told again one by one
        say("batch", f"{counted(tally)} in {time.perf_counter() - began:.1f} s")
    raise Exit(tally.exit_code)
