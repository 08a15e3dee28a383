"""`regcli ml-loss`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument

from regcli.cli.common import (
    Device,
    Json,
    Quiet,
    print_bytes,
    print_facts,
    print_json,
    share_stdout,
    warn,
)
from regcli.cli.flags import flag

# The titles of the sections of `--help`.
_COLUMNS = "Columns"
_ERROR = "The model's error"
_CRYSTAL = "The crystal"


def _label(help: str) -> Any:
    return flag(_COLUMNS, "LABEL", help)


def _number_or_label(help: str) -> Any:
    return flag(_ERROR, "X|LABEL", help)


File = Annotated[
    str, Argument(metavar="FILE", help="MTZ, NPZ or CSV, gzipped or not; - for standard input.")
]
Fobs = Annotated[str | None, _label("Observed amplitudes.  [default: FP, FOBS, F, ...]")]
Sigma = Annotated[
    str | None, _label("Their standard deviations.  [default: SIG + that label, SIGMA, ...]")
]
Fcalc = Annotated[
    str | None, _label("Model amplitudes on Fo's scale.  [default: FC_ALL, F-model, FC, ...]")
]
Free = Annotated[
    str | None, _label("Free-set flags.  [default: FreeR_flag, FREE, R-free-flags, ...]")
]
FreeValue = Annotated[
    int | None,
    flag(_COLUMNS, "N", "The free set's flag.  [default: 0, or all above 0 if most are 0]"),
]
Mask = Annotated[str | None, _label("1 for the rows to use, 0 for the others.  [default: mask]")]
Centric = Annotated[
    str | None, _label("1 for centric rows.  [default: centric, or by the space group]")
]
Resolution = Annotated[
    str | None, _label("Spacings d.  [default: from the cell, else d or resolution]")
]
Decimal = Annotated[str | None, flag(_COLUMNS, ".|,", "A CSV's decimal mark, where it is unclear.")]

Alpha = Annotated[str | None, _number_or_label("Multiplies Fc.  [default: alpha, or 1]")]
Beta = Annotated[
    str | None,
    _number_or_label("The model's error: the variance becomes epsilon beta, not sigma^2."),
]
Epsilon = Annotated[
    str | None, _number_or_label("Multiplicity.  [default: epsilon, or by the space group]")
]
SigmaA = Annotated[float | None, flag(_ERROR, "X", "Set alpha and beta in each shell from this.")]
AddSigma = Annotated[
    bool, flag(_ERROR, None, "Add 2 sigma^2 (1 if centric) to epsilon beta.", "--add-sigma")
]

Spacegroup = Annotated[
    str | None, flag(_CRYSTAL, "NAME", "For files with h, k, l and no symmetry.")
]
Cell = Annotated[str | None, flag(_CRYSTAL, "A,B,C,AL,BE,GA", "The unit cell, for the same files.")]

Shells = Annotated[int | None, flag(None, "N", "Resolution shells.  [default: up to 20]", min=1)]
_DROP_HELP = "Leave out rows with negative or infinite values, and do not stop."
DropInvalid = Annotated[bool, flag(None, None, _DROP_HELP, "--drop-invalid")]
_OUT_HELP = "Each reflection's loss and gradient: .csv, .npz or -."
Out = Annotated[str | None, flag(None, "FILE", _OUT_HELP, "--output", "--out", "-o")]


def ml_loss(
    file: File,
    fobs: Fobs = None,
    sigma: Sigma = None,
    fcalc: Fcalc = None,
    free: Free = None,
    free_value: FreeValue = None,
    mask: Mask = None,
    centric: Centric = None,
    alpha: Alpha = None,
    beta: Beta = None,
    epsilon: Epsilon = None,
    sigma_a: SigmaA = None,
    add_sigma: AddSigma = False,
    spacegroup: Spacegroup = None,
    cell: Cell = None,
    resolution: Resolution = None,
    shells: Shells = None,
    drop_invalid: DropInvalid = False,
    decimal: Decimal = None,
    out: Out = None,
    device: Device = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Score X-ray amplitudes by maximum likelihood.

    Prints the Rice and Woolfson loss of the work and free sets, the R factors and a table by
    resolution. Columns are found by their usual labels; the label `none` turns an optional one off.

    \b
    Examples:
      regcli ml-loss reflections.mtz
      regcli ml-loss reflections.mtz --fcalc FC --sigma-a 0.9 -o gradient.csv
    """
    from regcli.companions.xray import files
    from regcli.report.progress import Progress

    share_stdout(json, out)
    with Progress(quiet) as progress:
        report = files.run(
            file,
            fobs=fobs,
            sigma=sigma,
            fcalc=fcalc,
            free=free,
            free_value=free_value,
            mask=mask,
            centric=centric,
            alpha=alpha,
            beta=beta,
            epsilon=epsilon,
            sigma_a=sigma_a,
            add_sigma=add_sigma,
            spacegroup=spacegroup,
            cell=cell,
            resolution=resolution,
            shells=shells,
            drop_invalid=drop_invalid,
            decimal=decimal,
            out=out,
            device=device,
            tell=progress,
        )
    warn(report["warnings"])
    if json:
        print_json(report)
    elif out != "-":
        print_facts(_facts(report))
        if report["shells"]:
            print_bytes(_shell_table(report["shells"]).encode())


def _facts(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    from regcli.report.wording import left_out

    yield "work loss", _total(report["loss"], report["work"])
    yield "free loss", _total(report["free_loss"], report["free"])
    yield "R work, free", f"{_fixed(report['r_work'], 4)}, {_fixed(report['r_free'], 4)}"
    yield "rows", f"{report['rows']:,}, {report['centric']:,} centric{left_out(report['dropped'])}"
    yield "inputs", ", ".join(f"{role}: {source}" for role, source in report["columns"].items())
    yield "free set", report["free_set"] or "none"
    variance = report["variance"]
    if report["sigma_a"] is not None:
        variance += f", from sigma A {report['sigma_a']}"
    yield "variance", variance
    if not report["shells"]:
        yield "shells", "none; --cell or --resolution gives them"


def _shell_table(shells: list[dict[str, Any]]) -> str:
    cells = [_shell_cells(shell) for shell in shells]
    rows = [list(cells[0]), *(list(row.values()) for row in cells)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    return "\n" + "\n".join(lines) + "\n"


def _shell_cells(shell: dict[str, Any]) -> dict[str, str]:
    """One row of the table, by column title."""
    return {
        "d max": _fixed(shell["d_max"], 2),
        "d min": _fixed(shell["d_min"], 2),
        "work": f"{shell['work']:,}",
        "free": f"{shell['free']:,}",
        "mean loss": _mean(shell["loss"], shell["work"]),
        "mean free": _mean(shell["free_loss"], shell["free"]),
        "R work": _fixed(shell["r_work"], 3),
        "R free": _fixed(shell["r_free"], 3),
        "Fo/Fc": _fixed(shell["scale"], 3),
    }


def _total(loss: float, count: int) -> str:
    return f"{loss:.10g} over {count:,} reflections, {loss / count:.4f} each" if count else "-"


def _mean(loss: float, count: int) -> str:
    return f"{loss / count:.3f}" if count else "-"


def _fixed(value: float | None, decimals: int) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"
