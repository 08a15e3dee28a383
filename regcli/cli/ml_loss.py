"""`regcli ml-loss`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Option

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

_ERRORS, _CRYSTAL = "The model's error", "The crystal"


def _column(help: str) -> Any:
    return flag("Columns", "LABEL", help)


def _either(help: str) -> Any:
    return flag(_ERRORS, "X|LABEL", help)


def ml_loss(
    file: Annotated[
        str, Argument(metavar="FILE", help="MTZ, NPZ or CSV, gzipped or not; - for standard input.")
    ],
    fobs: Annotated[
        str | None, _column("Observed amplitudes.  [default: FP, FOBS, F, ...]")
    ] = None,
    sigma: Annotated[
        str | None, _column("Their standard deviations.  [default: SIG + that label, SIGMA, ...]")
    ] = None,
    fcalc: Annotated[
        str | None, _column("Model amplitudes on Fo's scale.  [default: FC_ALL, F-model, FC, ...]")
    ] = None,
    free: Annotated[
        str | None, _column("Free-set flags.  [default: FreeR_flag, FREE, R-free-flags, ...]")
    ] = None,
    free_value: Annotated[
        int | None,
        flag("Columns", "N", "The free set's flag.  [default: 0, or all above 0 if most are 0]"),
    ] = None,
    mask: Annotated[
        str | None, _column("1 for the rows to use, 0 for the others.  [default: mask]")
    ] = None,
    centric: Annotated[
        str | None, _column("1 for centric rows.  [default: centric, or by the space group]")
    ] = None,
    alpha: Annotated[str | None, _either("Multiplies Fc.  [default: alpha, or 1]")] = None,
    beta: Annotated[
        str | None, _either("The model's error: the variance becomes epsilon beta, not sigma^2.")
    ] = None,
    epsilon: Annotated[
        str | None, _either("Multiplicity.  [default: epsilon, or by the space group]")
    ] = None,
    sigma_a: Annotated[
        float | None, flag(_ERRORS, "X", "Set alpha and beta in each shell from this.")
    ] = None,
    add_sigma: Annotated[
        bool, flag(_ERRORS, None, "Add 2 sigma^2 (1 if centric) to epsilon beta.", "--add-sigma")
    ] = False,
    spacegroup: Annotated[
        str | None, flag(_CRYSTAL, "NAME", "For files with h, k, l and no symmetry.")
    ] = None,
    cell: Annotated[
        str | None, flag(_CRYSTAL, "A,B,C,AL,BE,GA", "The unit cell, for the same files.")
    ] = None,
    resolution: Annotated[
        str | None, _column("Spacings d.  [default: from the cell, else d or resolution]")
    ] = None,
    shells: Annotated[
        int | None, Option(metavar="N", min=1, help="Resolution shells.  [default: up to 20]")
    ] = None,
    drop_invalid: Annotated[
        bool,
        Option(
            "--drop-invalid",
            help="Leave out rows with negative or infinite values, and do not stop.",
        ),
    ] = False,
    decimal: Annotated[
        str | None, flag("Columns", ".|,", "A CSV's decimal mark, where it is unclear.")
    ] = None,
    out: Annotated[
        str | None,
        Option(
            "--output",
            "--out",
            "-o",
            metavar="FILE",
            help="Each reflection's loss and gradient: .csv, .npz or -.",
        ),
    ] = None,
    device: Device = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Score X-ray amplitudes by maximum likelihood.

    Prints the Rice and Woolfson loss of the work and free sets, the R factors and a table by resolution. Columns are
    found by their usual labels; the label `none` turns an optional one off.

    \b
    Examples:
      regcli ml-loss reflections.mtz
      regcli ml-loss reflections.mtz --fcalc FC --sigma-a 0.9 -o gradient.csv
    """
    from regcli.companions.xray.reflections import Choices
    from regcli.companions.xray.scoring import score
    from regcli.core.errors import InputError
    from regcli.report.plain import Progress

    share_stdout(json, out)
    if sigma_a is not None and not 0 <= sigma_a < 1:
        raise InputError(
            f"--sigma-a cannot be {sigma_a:g}; give a correlation of at least 0 and under 1"
        )
    if decimal not in (None, ".", ","):
        raise InputError(f"--decimal cannot be {decimal!r}; give . or ,")
    given = {
        "fobs": fobs, "sigma": sigma, "fcalc": fcalc, "free": free, "mask": mask, "centric": centric,
        "alpha": alpha, "beta": beta, "epsilon": epsilon, "resolution": resolution,
    }  # fmt: skip
    labels = {role: label for role, label in given.items() if label is not None}
    choices = Choices(labels, free_value, sigma_a, add_sigma, spacegroup, _cell(cell), drop_invalid)
    with Progress(quiet) as progress:
        report = score(file, choices, shells, decimal, out, device, progress)
    warn(report["warnings"])
    if json:
        print_json(report)
    elif out != "-":
        print_facts(_summary(report))
        print_bytes("".join(line + "\n" for line in _table(report["shells"])).encode())


def _cell(given: str | None) -> tuple[float, ...] | None:
    from regcli.core.errors import InputError
    from regcli.io.text import number

    if given is None:
        return None
    values = [number(word) or 0.0 for word in given.replace(",", " ").split()]
    if len(values) != 6 or not all(0 < value < float("inf") for value in values):
        raise InputError(
            f"--cell cannot be {given!r}; give three lengths and three angles, as in 30,40,50,90,90,90"
        )
    return tuple(values)


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _summary(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    from regcli.report.wording import left_out

    for name, total in (("work", "loss"), ("free", "free_loss")):
        count = report[name]
        figures = (
            f"{report[total]:.10g} over {count:,} reflections, {report[total] / count:.4f} each"
            if count
            else "-"
        )
        yield f"{name} loss", figures
    yield "R work, free", f"{_shown(report['r_work'], '.4f')}, {_shown(report['r_free'], '.4f')}"
    yield "rows", f"{report['rows']:,}, {report['centric']:,} centric{left_out(report['dropped'])}"
    yield "inputs", ", ".join(f"{role}: {source}" for role, source in report["columns"].items())
    yield "free set", report["free_set"] or "none"
    yield (
        "variance",
        report["variance"]
        + ("" if report["sigma_a"] is None else f", from sigma A {report['sigma_a']}"),
    )
    if not report["shells"]:
        yield "shells", "none; --cell or --resolution gives them"


def _table(shells: list[dict[str, Any]]) -> Iterator[str]:
    rows = [
        ("d max", "d min", "work", "free", "mean loss", "mean free", "R work", "R free", "Fo/Fc")
    ]
    for shell in shells:
        means = (
            shell[total] / shell[n] if shell[n] else None
            for total, n in (("loss", "work"), ("free_loss", "free"))
        )
        figures = (
            _shown(value, ".3f")
            for value in (*means, shell["r_work"], shell["r_free"], shell["scale"])
        )
        counts = f"{shell['work']:,}", f"{shell['free']:,}"
        rows.append((f"{shell['d_max']:.2f}", f"{shell['d_min']:.2f}", *counts, *figures))  # type: ignore[arg-type]
    if shells:
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        yield ""
        yield from ("  ".join(map(str.rjust, row, widths)) for row in rows)
