"""`regcli compare`."""

from typing import Annotated

from typer import Argument, Context

from regcli.cli import flags
from regcli.cli.common import (
    Device,
    Json,
    Quiet,
    is_large,
    print_facts,
    print_json,
    share_stdout,
    start_cuda_early,
    warn,
)
from regcli.cli.flags import WRITING, choice, flag
from regcli.io.formats import WITH_ANY_FIELDS
from regcli.report.progress import Progress

MEASURING = "Measuring"

Cloud = Annotated[
    str, Argument(metavar="CLOUD", help="The cloud or mesh to judge; - for standard input.")
]
Reference = Annotated[
    str, Argument(metavar="REFERENCE", help="The cloud or mesh that counts as the truth.")
]

Transform = Annotated[
    str | None, flag(MEASURING, "FILE", "Move CLOUD by this first; - for standard input.")
]
_THRESHOLD_HELP = (
    "Give precision, recall and F-score at this distance, in the reference's units; repeatable.  "
    "[default: three point spacings]"
)
Threshold = Annotated[list[float] | None, flag(MEASURING, "D", _THRESHOLD_HELP)]

_DISTANCES_HELP = (
    "CLOUD with the field distance and, where normals or triangles allow, signed_distance; "
    "- for standard output."
)
Distances = Annotated[str | None, flag(WRITING, "FILE", _DISTANCES_HELP)]
Format = Annotated[
    str | None,
    choice(WRITING, WITH_ANY_FIELDS, "The format of --distances, if not its extension's."),
]
Report = Annotated[str | None, flag(WRITING, "FILE.json|.html", "The report or its page.")]
Plot = Annotated[str | None, flag(WRITING, "FILE.png", "The distance maps and the F-score curve.")]


def compare(
    context: Context,
    cloud: Cloud,
    reference: Reference,
    transform: Transform = None,
    threshold: Threshold = None,
    distances: Distances = None,
    format: Format = None,
    report: Report = None,
    plot: Plot = None,
    crop: flags.Crop = None,
    range: flags.Range = None,
    columns: flags.Columns = None,
    decimal: flags.Decimal = None,
    bin_columns: flags.BinColumns = None,
    intrinsics: flags.Intrinsics = None,
    depth_scale: flags.DepthScale = None,
    device: Device = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Measure how far a cloud lies from its reference, both ways.

    Prints accuracy, completeness, the Chamfer and Hausdorff distances, and precision, recall and
    F-score. Distances are exact, have no cut-off, and go to a mesh's triangles. It aligns nothing.

    \b
    Examples:
      regcli compare scan_a.ply scan_b.ply --transform scan_truth.txt --report page.html
      regcli align scan_a.ply scan_b.ply | regcli compare scan_a.ply scan_b.ply --transform -
      regcli compare src.ply tgt.ply --transform truth.txt --threshold 0.05 --json | jq .chamfer
    """
    start_cuda_early(device, is_large(cloud) or is_large(reference))
    import regcli
    from regcli.jobs.compare.report import as_dict, facts

    share_stdout(json, distances)
    keywords = {
        name: each for name, each in context.params.items() if name not in ("json", "quiet")
    }
    with Progress(quiet) as progress:
        comparison = regcli.compare(**keywords, progress=progress)

    if json:
        print_json(as_dict(comparison))
    if not json and distances != "-":
        print_facts(facts(comparison))
    elif not quiet:
        from regcli.report import terminal

        terminal.console().print(terminal.facts(facts(comparison)))
    warn(comparison.warnings)
