"""The job of `regcli spline`: files in, files out."""

from __future__ import annotations

from typing import Any

import numpy as np

from regcli.companions.spline import arrays, fit
from regcli.companions.spline.job import Wanted, one_of, result_shape
from regcli.companions.spline.splines import Splines
from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.stages import Listener
from regcli.io import files, npy, npz


def evaluate_files(
    source: str, queries: str, out: str | None, indices: str | None, kind: str | None, ends: str | None,
    derivative: int, outside: str, dtype: str | None, device: str | None, tell: Listener,
) -> tuple[Array, dict[str, Any]]:  # fmt: skip
    """The values, and a summary."""
    wanted, request = (
        Wanted(derivative, outside, indices is not None).checked(),
        arrays.parse_device(device),
    )
    flags = (
        ("--kind", kind, fit.KINDS),
        ("--ends", ends, fit.ENDS),
        ("--dtype", dtype, ("float32", "float64")),
    )
    for flag, value, choices in flags:
        if value is not None:
            one_of(flag, value, choices)
    if ends and kind != "cubic":
        raise InputError("--ends is for --kind cubic; add that, or leave --ends out")
    outputs = [path for path in (out, indices) if path is not None]
    for path in outputs:
        if files.suffix(path) not in ("", ".npy"):
            raise InputError(
                f"{path}: the output is an NPY file; name it .npy, or leave -o out to print text"
            )
    files.check_outputs(outputs, [source, queries])

    tell(f"reading {source}")
    with files.about(source):
        splines = _read_splines(source, kind, ends or fit.ENDS[0], dtype)
    with files.about(queries):
        x = _typed(_read_queries(queries), "x", dtype)
        result_shape(x.shape, len(splines))
    tell("evaluating")
    warnings: list[str] = []
    y, piece, where, backend = arrays.run(
        splines.knots, splines.coeffs, x, wanted, request, tell, warnings.append
    )
    for name, array in ((out, y), (indices, piece)):
        if name is not None and array is not None:
            with files.writing(name) as file:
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
        "device": where,
        "backend": backend,
        "output": out,
        "warnings": warnings,
    }


def _read_splines(path: str, kind: str | None, ends: str, dtype: str | None) -> Splines:
    data = files.read_bytes(path)
    if data[:2] != b"PK":
        raise InputError(
            "expected an NPZ of `knots` with `coeffs` or `values`; save one with numpy.savez"
        )
    archive, name = npz.Archive(data), "values" if kind else "coeffs"
    if missing := [key for key in ("knots", name) if key not in archive.keys]:
        advice = "save `knots` with `coeffs` or `values`"
        if missing == ["coeffs"] and "values" in archive.keys:
            advice = "add --kind linear or --kind cubic to interpolate the values"
        elif missing == ["values"] and "coeffs" in archive.keys:
            advice = "leave --kind out to use the coeffs"
        raise InputError(
            f"there is no array `{missing[0]}` among {', '.join(archive.keys[:20]) or 'none'}; {advice}"
        )
    knots, table = (_typed(archive.load(key), key, dtype) for key in ("knots", name))
    return Splines.from_values(knots, table, kind, ends=ends) if kind else Splines(knots, table)


def _read_queries(path: str) -> Array:
    file, key = files.split_key(path)
    data = files.read_bytes(file)
    if data[:2] == b"PK":
        archive = npz.Archive(data)
        return archive.load(archive.choose(key, ("x",), archive.keys))
    if data[: len(npy.MAGIC)] != npy.MAGIC or key is not None:
        raise InputError("expected the queries as X.npy or FILE.npz:KEY; save them with numpy.save")
    return npy.parse(data)


def _typed(array: Array, name: str, dtype: str | None) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(arrays.real(array, name), dtype)


def _count_outside(splines: Splines, x: Array) -> int:
    rows = x.reshape(len(splines), x.size // len(splines))
    return int(np.count_nonzero((rows < splines.knots[..., :1]) | (rows > splines.knots[..., -1:])))
