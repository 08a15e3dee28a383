"""The job of `regcli ml-loss`: reflections in; totals, R factors and resolution shells out."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from regcli.companions import dispatch
from regcli.companions.xray import evaluate_arrays
from regcli.companions.xray.inputs import Evaluation, Terms, host_terms
from regcli.companions.xray.reflections import Reflections, Settings, open_columns
from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.stages import Listener
from regcli.io import files, npz, text
from regcli_kernels.gpu.xray_series import LEAST_VARIANCE

# These two set the default number of shells.
_MAX_SHELLS = 20
_ROWS_PER_SHELL = 50
_MAX_SCALE_RATIO = 1.25  # between Fo and Fc, either way, without a warning


def run(
    source: str,
    *,
    free_value: int | None = None,
    sigma_a: float | None = None,
    add_sigma: bool = False,
    spacegroup: str | None = None,
    cell: str | None = None,
    shells: int | None = None,
    drop_invalid: bool = False,
    decimal: str | None = None,
    out: str | None = None,
    device: str | None = None,
    tell: Listener = dispatch.silent,
    **labels: str | None,
) -> dict[str, Any]:
    """The report. The keywords are the command's flags, and `labels` those that name columns."""
    if sigma_a is not None and not 0 <= sigma_a < 1:
        raise InputError(
            f"--sigma-a cannot be {sigma_a:g}; give a correlation of at least 0 and under 1"
        )
    if decimal not in (None, ".", ","):
        raise InputError(f"--decimal cannot be {decimal!r}; give . or ,")
    given = {role: label for role, label in labels.items() if label is not None}
    unit_cell = None if cell is None else _parse_cell(cell)
    settings = Settings(given, free_value, sigma_a, add_sigma, spacegroup, unit_cell, drop_invalid)
    if out is not None:
        if out != "-" and files.suffix(out) not in (".csv", ".npz"):
            raise InputError(f"{out}: cannot tell the format; end the name in .csv or .npz")
        files.check_outputs([out], [source])

    tell("reading")
    with files.about(source):
        data = Reflections(open_columns(files.read_bytes(source), decimal), settings)
        shell_rows = _shells(data, shells)
        # The command always computes in float64, and fo's type decides that.
        terms = host_terms(data.terms._replace(fo=data.terms.fo.astype(np.float64, copy=False)))
        if sigma_a is not None:
            terms = _from_sigma_a(terms, data, shell_rows, sigma_a)

    tell("computing")
    result, device_name = evaluate_arrays(
        terms,
        gradient=out is not None,
        losses=True,
        check=True,
        device=device,
        tell=tell,
        warn=data.warnings.append,
    )
    if out is not None:
        tell("writing")
        _write(out, data, terms, result)

    overall = _statistics(np.flatnonzero(terms.mask), data, terms, result.losses)
    miller = ("h", "k", "l", "hkl")
    return {
        "schema": 1,
        **overall,
        "rows": len(terms.fo),
        "centric": int(np.count_nonzero(terms.mask & terms.centric)),
        "dropped": data.dropped,
        "columns": {role: label for role, label in data.sources.items() if role not in miller},
        "free_set": data.free_rule,
        "variance": _variance_formula(terms, add_sigma),
        "sigma_a": sigma_a,
        "spacegroup": data.spacegroup,
        "shells": [
            _limits(data, rows) | _statistics(rows, data, terms, result.losses)
            for rows in shell_rows
        ],
        "device": device_name,
        "warnings": data.warnings + _warnings(data, terms, overall["scale"]),
    }


def _parse_cell(cell: str) -> tuple[float, ...]:
    values = tuple(text.number(word) or 0.0 for word in cell.replace(",", " ").split())
    if len(values) != 6 or not all(0 < value < math.inf for value in values):
        raise InputError(
            f"--cell cannot be {cell!r}; give three lengths and three angles, "
            "as in 30,40,50,90,90,90"
        )
    return values


def _shells(data: Reflections, count: int | None) -> list[Array]:
    """The rows of each shell, from low resolution to high.

    The shells are equally large, except that rows of one spacing stay together.
    """
    if data.resolution is None:
        if count:
            raise InputError(
                "--shells needs each reflection's resolution; give --cell or --resolution"
            )
        return []
    known = data.terms.mask & ~np.isnan(data.resolution)
    unknown = np.count_nonzero(data.terms.mask & ~known)
    if unknown:
        data.warnings.append(
            f"{unknown:,} reflections have no resolution, and are in the totals but in no shell"
        )
    rows = np.flatnonzero(known)
    if not len(rows):
        return []
    rows = rows[np.argsort(-data.resolution[rows], kind="stable")]
    if not count:
        count = min(max(len(rows) // _ROWS_PER_SHELL, 1), _MAX_SHELLS)
    count = min(count, len(rows))
    ascending = -data.resolution[rows]
    even_starts = np.arange(1, count) * len(rows) // count
    starts = np.searchsorted(ascending, ascending[even_starts])
    return [shell for shell in np.split(rows, starts) if len(shell)]


def _from_sigma_a(terms: Terms, data: Reflections, shells: list[Array], sigma_a: float) -> Terms:
    """Alpha and beta from each shell's mean intensities.

    The means are of the work set alone, so that the free set stays independent.
    """
    if sum(map(len, shells)) < np.count_nonzero(terms.mask):
        raise InputError(
            "--sigma-a needs each reflection's resolution; give --cell or --resolution"
        )
    alpha = np.ones_like(terms.fo)
    beta = np.ones_like(terms.fo)
    epsilon = np.broadcast_to(terms.epsilon, len(terms.fo))
    for number, rows in enumerate(shells, 1):
        work = rows[data.work[rows]]
        observed = np.sum(terms.fo[work] ** 2 / epsilon[work])
        model = np.sum(terms.fc[work] ** 2 / epsilon[work])
        if not (observed > 0 and model > 0):
            raise InputError(
                f"--sigma-a: shell {number} has no work amplitude above 0; give fewer --shells"
            )
        alpha[rows] = sigma_a * np.sqrt(observed / model)
        beta[rows] = (1 - sigma_a**2) * observed / len(work)
    return terms._replace(alpha=alpha, beta=beta)


def _variance_formula(terms: Terms, add_sigma: bool) -> str:
    if terms.beta is None:
        return "sigma^2"
    return "epsilon beta + 2 sigma^2 (1 if centric)" if add_sigma else "epsilon beta"


def _limits(data: Reflections, rows: Array) -> dict[str, float]:
    assert data.resolution is not None
    return {"d_max": float(data.resolution[rows[0]]), "d_min": float(data.resolution[rows[-1]])}


def _statistics(rows: Array, data: Reflections, terms: Terms, losses: Array) -> dict[str, Any]:
    work = rows[data.work[rows]]
    free = rows[data.free[rows]]
    return {
        "loss": float(losses[work].sum()),
        "free_loss": float(losses[free].sum()) if len(free) else None,
        "work": len(work),
        "free": len(free),
        "r_work": _r_factor(terms.fo[work], terms.fc[work]),
        "r_free": _r_factor(terms.fo[free], terms.fc[free]),
        "scale": _ratio(terms.fo[work].sum(), np.abs(terms.fc[work]).sum()),
    }


def _r_factor(fo: Array, fc: Array) -> float | None:
    return _ratio(np.abs(fo - np.abs(fc)).sum(), fo.sum())


def _ratio(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None


def _warnings(data: Reflections, terms: Terms, scale: float | None) -> list[str]:
    warnings = []
    if scale and not 1 / _MAX_SCALE_RATIO < scale < _MAX_SCALE_RATIO:
        has_alpha = isinstance(terms.alpha, np.ndarray) or terms.alpha != 1
        affected = "R factors" if has_alpha else "loss and the R factors"
        warnings.append(
            f"Fo is {scale:.3g} times Fc on average, which spoils the {affected}; scale Fc first"
        )
    if terms.beta is None:
        raised = np.count_nonzero(terms.mask & (terms.sigma**2 < LEAST_VARIANCE))
        if raised:
            warnings.append(
                f"{raised:,} sigmas are under {LEAST_VARIANCE**0.5:g}, and were raised to that"
            )
    lost = sum(count for cause, count in data.dropped.items() if cause != "masked")
    if lost:
        warnings.append(
            f"{lost:,} of {len(terms.fo):,} rows have missing or unusable values, and were left out"
        )
    return warnings


def _write(path: str, data: Reflections, terms: Terms, result: Evaluation) -> None:
    """One row for each of the input's, in its order."""
    columns = {} if data.hkl is None else dict(zip("hkl", data.hkl.T, strict=True))
    columns |= {
        "work": data.work,
        "free": data.free,
        "centric": np.broadcast_to(terms.centric, len(terms.fo)),
        "loss": result.losses,
        "grad": result.gradient,
    }
    with files.writing(path) as file:
        if files.suffix(path) == ".npz":
            npz.write_arrays(file, columns)
        else:
            table = np.column_stack(list(columns.values()))
            formats = ["%.17g" if array.dtype.kind == "f" else "%d" for array in columns.values()]
            np.savetxt(file, table, formats, ",", header=",".join(columns), comments="")
