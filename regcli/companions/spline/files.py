"""The job of `regcli spline`: splines and queries in, values and a report out."""

from __future__ import annotations

from typing import Any

import numpy as np

from regcli.companions import dispatch
from regcli.companions.spline import Splines, evaluate_arrays, inputs
from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.stages import Listener
from regcli.io import files, npy, npz


def run(
    source: str,
    queries: str,
    *,
    out: str | None = None,
    indices: str | None = None,
    kind: str | None = None,
    ends: str | None = None,
    derivative: int = 0,
    outside: str = "extrapolate",
    dtype: str | None = None,
    device: str | None = None,
    tell: Listener = dispatch.silent,
) -> tuple[Array, dict[str, Any]]:
    """The values and the report. The keywords are the command's flags."""
    settings = inputs.Settings(derivative, outside, indices is not None).checked()
    request = inputs.parse_device(device)
    if ends and kind != "cubic":
        raise InputError("--ends is for --kind cubic; add that, or leave --ends out")
    _check_outputs([path for path in (out, indices) if path is not None], [source, queries])

    tell(f"reading {source}")
    with files.about(source):
        splines = _read_splines(source, kind, ends or "not-a-knot", dtype)
    with files.about(queries):
        x = _converted(_read_queries(queries), "x", dtype)
        inputs.result_shape(x.shape, len(splines))  # a wrong shape is reported with the file's name

    tell("evaluating")
    warnings: list[str] = []
    result = evaluate_arrays(
        splines.knots, splines.coeffs, x, settings, request, tell, warnings.append
    )
    y = result.y
    for path, array in ((out, y), (indices, result.segment)):
        if path is not None and array is not None:
            with files.writing(path) as file:
                npy.write_array(file, array)
    return y, {
        "splines": len(splines),
        "knots": splines.knots.shape[-1],
        "degree": splines.degree,
        "queries": y.size,
        "shape": y.shape,
        "dtype": y.dtype.name,
        "derivative": derivative,
        "outside": outside,
        "queries_outside": _count_outside(splines, np.broadcast_to(x, y.shape)),
        "not_finite": y.size - np.count_nonzero(np.isfinite(y)),
        "device": result.device,
        "backend": result.backend,
        "output": out,
        "warnings": warnings,
    }


def _check_outputs(outputs: list[str], sources: list[str]) -> None:
    for path in outputs:
        if files.suffix(path) not in ("", ".npy"):
            raise InputError(
                f"{path}: the output is an NPY file; name it .npy, or leave -o out to print text"
            )
    files.check_outputs(outputs, sources)


def _read_splines(path: str, kind: str | None, ends: str, dtype: str | None) -> Splines:
    data = files.read_bytes(path)
    if data[:2] != b"PK":
        raise InputError(
            "expected an NPZ of `knots` with `coeffs` or `values`; save one with numpy.savez"
        )
    archive = npz.Archive(data)
    name = "values" if kind else "coeffs"
    missing = [key for key in ("knots", name) if key not in archive.keys]
    if missing:
        advice = "save `knots` with `coeffs` or `values`"
        if missing == ["coeffs"] and "values" in archive.keys:
            advice = "add --kind linear or --kind cubic to interpolate the values"
        elif missing == ["values"] and "coeffs" in archive.keys:
            advice = "leave --kind out to use the coeffs"
        present = ", ".join(archive.keys[:20]) or "none"
        raise InputError(f"there is no array `{missing[0]}` among {present}; {advice}")
    knots = _converted(archive.load("knots"), "knots", dtype)
    table = _converted(archive.load(name), name, dtype)
    return Splines.from_values(knots, table, kind, ends=ends) if kind else Splines(knots, table)


def _read_queries(path: str) -> Array:
    name, key = files.split_key(path)
    data = files.read_bytes(name)
    if data[:2] == b"PK":
        archive = npz.Archive(data)
        return archive.load(archive.choose(key, ("x",), archive.keys))
    if data[: len(npy.MAGIC)] != npy.MAGIC or key is not None:
        raise InputError("expected the queries as X.npy or FILE.npz:KEY; save them with numpy.save")
    return npy.parse(data)


def _converted(array: Array, name: str, dtype: str | None) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(inputs.real_array(array, name), dtype)


def _count_outside(splines: Splines, x: Array) -> int:
    rows = x.reshape(len(splines), x.size // len(splines))
    outside = (rows < splines.knots[..., :1]) | (rows > splines.knots[..., -1:])
    return int(np.count_nonzero(outside))
