"""`regcli transform`."""

from typing import Annotated

from typer import Argument, Option

from regcli.cli import flags
from regcli.cli.common import Json, Quiet, print_bytes, print_json, warn

Transforms = Annotated[
    list[str] | None,
    Argument(
        metavar="TRANSFORM...",
        help="Anything that `apply` takes, first to last; - or none for standard input.",
    ),
]
Inverse = Annotated[bool, Option("--inverse", help="Give the inverse of the whole chain.")]


def transform(
    transforms: Transforms = None,
    inverse: Inverse = False,
    output: flags.Output = None,
    format: flags.Format = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Compose, invert or convert transforms.

    Prints the one transform that applies them in the order given: for A B, the matrix B A.

    \b
    Examples:
      regcli transform truth.txt --inverse -o back.json
      regcli align src.ply tgt.ply | regcli transform - back.json
      regcli transform truth.txt --format colmap
    """
    from regcli.io.transforms import encode, rounding_warnings
    from regcli.jobs.compose import compose, report

    file, printed_format = flags.transform_outputs(output, format, json)
    result, warnings = compose(transforms or ["-"], inverse, file, format)
    warnings = warnings or rounding_warnings(result, "json" if json else printed_format)
    warn(warnings)
    if json:
        print_json(report(result, warnings))
    else:
        print_bytes(encode(result, printed_format))
