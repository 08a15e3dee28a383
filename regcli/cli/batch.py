"""`regcli batch`."""

from __future__ import annotations

import sys
import time
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option

from regcli.cli import flags
from regcli.cli.common import Device, Quiet, print_json
from regcli.cli.flags import WRITING, choice, flag
from regcli.report.progress import Progress, say

EVERY_LINE = "As in align, for every line that does not set its own"
_BATCH_PARAMETERS = ("file", "output", "resume", "scheduler", "workers", "json", "quiet")

File = Annotated[str, Argument(metavar="FILE", help="The list of pairs; - for standard input.")]
Output = Annotated[
    str | None, flag(WRITING, "FILE", "The reports, in place of stdout.", "--output", "-o")
]
Resume = Annotated[
    bool, flag(WRITING, None, "Continue -o FILE after its last whole report.", "--resume")
]
Json = Annotated[
    bool, Option("--json", help="Print the reports even with -o; they are always JSON.")
]

# These default to None, and not to align's values: only the flags given enter a line's digest.
Pairing = Annotated[
    str | None, choice(EVERY_LINE, flags.PAIRING_NAMES, "Whether row i matches row i.")
]
_MODEL_HELP = "With a scale, rigid, or rigid at a held scale."
Model = Annotated[str | None, choice(EVERY_LINE, flags.MODEL_NAMES, _MODEL_HELP)]
Init = Annotated[str | None, flag(EVERY_LINE, flags.STARTS, "The start.")]
Loss = Annotated[str | None, choice(EVERY_LINE, flags.LOSS_NAMES, "The loss.")]
Delta = Annotated[str | None, flag(EVERY_LINE, "auto|D", "The loss's width.")]
MaxIters = Annotated[int | None, flag(EVERY_LINE, "N", "Refits after the first fit, at most.")]
Method = Annotated[
    str | None, choice(EVERY_LINE, flags.METHOD_NAMES, "The error that ICP minimises.")
]
Voxel = Annotated[str | None, flag(EVERY_LINE, "auto|V", "The voxel of ICP's last stage.")]
MaxDistance = Annotated[str | None, flag(EVERY_LINE, "auto|D", "How near a partner must be.")]
Seed = Annotated[int | None, flag(EVERY_LINE, "N", "Seeds every random choice.")]
MinConfidence = Annotated[float | None, flag(EVERY_LINE, "P", flags.MIN_CONFIDENCE_HELP)]


def batch(
    context: Context,
    file: File,
    output: Output = None,
    resume: Resume = False,
    scheduler: flags.Scheduler = None,
    workers: flags.Workers = None,
    pairing: Pairing = None,
    model: Model = None,
    init: Init = None,
    loss: Loss = None,
    delta: Delta = None,
    max_iters: MaxIters = None,
    method: Method = None,
    voxel: Voxel = None,
    max_distance: MaxDistance = None,
    seed: Seed = None,
    min_confidence: MinConfidence = None,
    crop: flags.Crop = None,
    range: flags.Range = None,
    device: Device = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Align many pairs in one process, or on a Dask cluster.

    Each line is SOURCE TARGET, quoted as in a shell, or a JSON object with "source", "target", an
    optional "id" and any flag of align, which overrides the flags here. Prints one JSON report per
    line, in order, as each is ready. A line that fails does not stop the rest, and makes the exit
    code non-zero.

    \b
    Examples:
      echo src.ply tgt.ply > list.txt
      regcli batch list.txt -o reports.jsonl --resume
      echo '{"source": "src.ply", "target": "tgt.ply", "loss": "l2"}' | regcli batch - | jq .scale
    """
    from regcli.jobs.batch.run import Tally, run

    began = time.perf_counter()
    if output == "-":
        output = None
    defaults = {
        key: value
        for key, value in context.params.items()
        if key not in _BATCH_PARAMETERS and value not in (None, ())
    }
    printing = json or output is None
    # A spinner would garble reports on the terminal, and has no place in a filter.
    is_filter = file == "-" and output is None
    progress = Progress(quiet or (printing and sys.stdout.isatty()) or is_filter)

    def show(report: dict[str, Any], tally: Tally) -> None:
        if printing:
            print_json(report)
        for warning in report["warnings"]:
            say("warning", f"line {report['line']}: {warning}")
        if report["reason"]:
            say("failed", f"line {report['line']}: {report['reason']}")
        progress(str(tally))

    with progress:
        tally = run(
            file, defaults, show, output=output, resume=resume, scheduler=scheduler, workers=workers
        )

    # The failures of an earlier run are not printed again, so even --quiet gives their count.
    may_hide_failures = tally.resumed > 0 and tally.exit_code != 0
    if not tally.codes:
        say("warning", "the list has no pairs")
    elif not quiet or may_hide_failures:
        say("batch", f"{tally} in {time.perf_counter() - began:.1f} s")
    raise Exit(tally.exit_code)
