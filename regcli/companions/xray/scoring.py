"""A file of reflections in; totals, R factors and resolution shells out."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from regcli.companions.xray import host
from regcli.companions.xray.columns import open_columns
from regcli.companions.xray.reflections import Choices, Reflections
from regcli.companions.xray.terms import Evaluation, Terms
from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.stages import Listener
from regcli.io import files
from regcli_kernels.gpu.xray_series import LEAST_VARIANCE

_MOST_SHELLS, _ROWS_PER_SHELL = 20, 50
_FAIR_SCALE = 1.25


def score(
    path: str, choices: Choices, shells: int | None, decimal: str | None, out: str | None, device: str | None,
    tell: Listener,
) -> dict[str, Any]:  # fmt: skip
    if out is not None:
        if out != "-" and files.suffix(out) not in (".csv", ".npz"):
            raise InputError(f"{out}: cannot tell the format; end the name in .csv or .npz")
        files.check_outputs([out], [path])
    tell("reading")
    with files.about(path):
        data = Reflections(open_columns(files.read_bytes(path), decimal), choices)
        members = _shells(data, shells)
        terms = host.prepared(data.terms._replace(fo=data.terms.fo.astype(np.float64, copy=False)))
        if choices.sigma_a is not None:
            terms = _from_sigma_a(terms, data, members, choices.sigma_a)
    tell("computing")
    found, where = host.evaluate(
        terms, out is not None, True, True, device, tell, data.warnings.append
    )
    if out is not None:
        tell("writing")
        _write(out, data, terms, found)
    whole = _figures(np.flatnonzero(terms.mask), data, terms, found.losses)
    _advise(data, terms, whole["scale"])
    added = " + 2 sigma^2 (1 if centric)" * choices.add_sigma
    return {
        "schema": 1,
        **whole,
        "rows": len(terms.fo),
        "centric": int(np.count_nonzero(terms.mask & terms.centric)),
        "dropped": data.dropped,
        "columns": {
            role: source
            for role, source in data.sources.items()
            if role not in ("h", "k", "l", "hkl")
        },
        "free_set": data.free_rule,
        "variance": "sigma^2" if terms.beta is None else "epsilon beta" + added,
        "sigma_a": choices.sigma_a,
        "spacegroup": data.spacegroup,
        "shells": [
            _limits(data, rows) | _figures(rows, data, terms, found.losses) for rows in members
        ],
        "device": where,
        "warnings": data.warnings,
    }


def _shells(data: Reflections, wanted: int | None) -> list[Array]:
    """The rows of each shell, from low resolution to high. Counts are equal, except that one spacing is never split."""
    if data.resolution is None:
        if wanted:
            raise InputError(
                "--shells needs each reflection's resolution; give --cell or --resolution"
            )
        return []
    known = data.terms.mask & ~np.isnan(data.resolution)
    if unknown := np.count_nonzero(data.terms.mask & ~known):
        data.warnings.append(
            f"{unknown:,} reflections have no resolution, and are in the totals but in no shell"
        )
    rows = np.flatnonzero(known)
    rows = rows[np.argsort(-data.resolution[rows], kind="stable")]
    if not len(rows):
        return []
    count = min(wanted or min(max(len(rows) // _ROWS_PER_SHELL, 1), _MOST_SHELLS), len(rows))
    rising = -data.resolution[rows]
    starts = np.searchsorted(rising, rising[np.arange(1, count) * len(rows) // count])
    return [part for part in np.split(rows, starts) if len(part)]


def _from_sigma_a(terms: Terms, data: Reflections, members: list[Array], sigma_a: float) -> Terms:
    """Alpha and beta from each shell's mean intensities, which are of the work set so that the free set stays free."""
    if sum(map(len, members)) < np.count_nonzero(terms.mask):
        raise InputError(
            "--sigma-a needs each reflection's resolution; give --cell or --resolution"
        )
    alpha, beta, epsilon = (
        np.ones_like(terms.fo),
        np.ones_like(terms.fo),
        np.broadcast_to(terms.epsilon, len(terms.fo)),
    )
    for number, rows in enumerate(members, 1):
        work = rows[data.work[rows]]
        observed, model = (np.sum(each[work] ** 2 / epsilon[work]) for each in (terms.fo, terms.fc))
        if not (observed > 0 and model > 0):
            raise InputError(
                f"--sigma-a: shell {number} has no work amplitude above 0; give fewer --shells"
            )
        alpha[rows], beta[rows] = (
            sigma_a * np.sqrt(observed / model),
            (1 - sigma_a**2) * observed / len(work),
        )
    return terms._replace(alpha=alpha, beta=beta)


def _limits(data: Reflections, rows: Array) -> dict[str, float]:
    assert data.resolution is not None
    return {"d_max": float(data.resolution[rows[0]]), "d_min": float(data.resolution[rows[-1]])}


def _figures(rows: Array, data: Reflections, terms: Terms, losses: Array) -> dict[str, Any]:
    work, free = rows[data.work[rows]], rows[data.free[rows]]

    def r_factor(some: Array) -> float | None:
        return _ratio(np.abs(terms.fo[some] - np.abs(terms.fc[some])).sum(), terms.fo[some].sum())

    return {
        "loss": float(losses[work].sum()),
        "free_loss": float(losses[free].sum()) if len(free) else None,
        "work": len(work),
        "free": len(free),
        "r_work": r_factor(work),
        "r_free": r_factor(free),
        "scale": _ratio(terms.fo[work].sum(), np.abs(terms.fc[work]).sum()),
    }


def _ratio(above: float, below: float) -> float | None:
    return float(above / below) if below else None


def _advise(data: Reflections, terms: Terms, scale: float | None) -> None:
    if scale and not 1 / _FAIR_SCALE < scale < _FAIR_SCALE:
        affected = (
            "R factors"
            if isinstance(terms.alpha, np.ndarray) or terms.alpha != 1
            else "loss and the R factors"
        )
        data.warnings.append(
            f"Fo is {scale:.3g} times Fc on average, which spoils the {affected}; scale Fc first"
        )
    if terms.beta is None and (
        count := np.count_nonzero(terms.mask & (terms.sigma**2 < LEAST_VARIANCE))
    ):
        data.warnings.append(
            f"{count:,} sigmas are under {LEAST_VARIANCE**0.5:g}, and were raised to that"
        )
    if lost := sum(rows for cause, rows in data.dropped.items() if cause != "masked"):
        data.warnings.append(
            f"{lost:,} of {len(terms.fo):,} rows have missing or unusable values, and were left out"
        )


def _write(path: str, data: Reflections, terms: Terms, found: Evaluation) -> None:
    """One row for each of the input's, in its order."""
    arrays = {} if data.hkl is None else dict(zip("hkl", data.hkl.T, strict=True))
    arrays |= {
        "work": data.work,
        "free": data.free,
        "centric": np.broadcast_to(terms.centric, len(terms.fo)),
    }
    arrays |= {"loss": found.losses, "grad": found.gradient}
    with files.writing(path) as file:
        if files.suffix(path) == ".npz":
            np.savez(packed := io.BytesIO(), **arrays)  # a pipe cannot seek
            file.write(packed.getbuffer())
        else:
            formats = ["%.17g" if array.dtype.kind == "f" else "%d" for array in arrays.values()]
            np.savetxt(
                file,
                np.column_stack(list(arrays.values())),
                formats,
                ",",
                header=",".join(arrays),
                comments="",
            )
