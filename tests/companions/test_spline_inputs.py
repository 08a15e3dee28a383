"""Splines from values and from SciPy, bad input, and the command."""

import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from helpers import SAMPLES, cli
from regcli.cli.main import app
from regcli.companions.spline import Splines, evaluate, files
from regcli.companions.spline.inputs import Settings
from regcli.core.errors import InputError, MachineError

interpolate = pytest.importorskip("scipy.interpolate")
KNOTS, COEFFS, X = np.tile(np.arange(4.0), (2, 1)), np.ones((2, 3, 2)), np.array([0.5, 7.0])
SAMPLE = SAMPLES / "splines.npz", SAMPLES / "spline_x.npy"


def from_files(source=SAMPLE[0], queries=SAMPLE[1], **options):
    return files.run(str(source), str(queries), **options)


def command(*flags):
    CliRunner().invoke(app, ["spline", *map(str, SAMPLE), *flags], catch_exceptions=False)


@given(
    st.integers(2, 6) | st.integers(7, 70),
    st.sampled_from(["not-a-knot", "natural"]),
    st.booleans(),
)
def test_fits_match_scipy(count, ends, shared):
    rng = np.random.default_rng(count)
    knots, values = (
        rng.uniform(0.05, 1, count if shared else (3, count)).cumsum(-1),
        rng.normal(size=(3, count)),
    )
    cubic, linear = (
        Splines.from_values(knots, values, kind, ends=ends) for kind in ("cubic", "linear")
    )
    x = rng.uniform(0, knots.max() + 1, (3, 20))
    clamped = evaluate(knots, linear.coeffs, x, outside="clamp")
    for row, t in enumerate(np.broadcast_to(knots, values.shape)):
        due = interpolate.CubicSpline(t, values[row], bc_type=ends).c.T
        np.testing.assert_allclose(cubic.coeffs[row], due, rtol=1e-9, atol=1e-9)
        np.testing.assert_allclose(clamped[row], np.interp(x[row], t, values[row]), atol=1e-12)


def test_scipy_objects_keep_every_coefficient():
    rng = np.random.default_rng(0)
    t, f, x = np.arange(6.0), rng.normal(size=(6, 3)), rng.uniform(-1, 6, 30)
    mixed = [interpolate.CubicSpline(t, f[:, 0]), interpolate.PPoly(rng.normal(size=(6, 5)), 2 * t)]
    np.testing.assert_allclose(Splines.from_ppoly(mixed)(x[None]), [each(x) for each in mixed])
    columns = interpolate.PchipInterpolator(t, f, extrapolate=False)
    np.testing.assert_allclose(Splines.from_ppoly(columns)(x[None]), columns(x).T)
    repeated_knots = interpolate.PPoly.from_spline(interpolate.splrep(t, f[:, 0]))
    np.testing.assert_allclose(Splines.from_ppoly(repeated_knots)(x, 1), repeated_knots(x, 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Splines(KNOTS[:, :1], COEFFS), "knots: .*K of 2 or more"),
        (lambda: Splines(KNOTS[:, ::-1], COEFFS), r"knots\[0, 1\] is 2 after 3"),
        (lambda: Splines([0, 1, 1, 2], COEFFS), r"knots\[2\] is 1 after 1"),
        (lambda: Splines([0, 1, 2, np.inf], COEFFS), r"knots\[3\] is inf"),
        (lambda: Splines(KNOTS, COEFFS * [1, np.nan]), r"coeffs\[0, 0, 1\] is nan"),
        (
            lambda: Splines(KNOTS[0], COEFFS[0].T),
            r"coeffs: expected shape \(S, 3, D\+1\).*transpose",
        ),
        (lambda: Splines(KNOTS, np.ones((5, 3, 2))), r"knots: expected shape \(5, 4\)"),
        (lambda: Splines(KNOTS, COEFFS * 1j), "coeffs: expected real numbers"),
        (lambda: Splines(KNOTS, COEFFS, outside="wrap"), "outside cannot be 'wrap'"),
        (lambda: evaluate(KNOTS, COEFFS, np.ones(3)), r"x: expected shape \(2,\)"),
        (lambda: evaluate(KNOTS, COEFFS, X, -1), "derivative: expected a whole number"),
        (lambda: evaluate(KNOTS, COEFFS, X, device="tpu"), "choose from .*mps"),
        (lambda: evaluate(KNOTS, COEFFS, X, device="mps"), "knots: expected float32"),
        (lambda: Splines.from_values(KNOTS, np.ones((2, 5))), r"values: expected shape \(S, 4\)"),
        (
            lambda: Splines.from_values(np.float32([0, 1e-30]), np.float32([0, 1e30])),
            "overflow float32",
        ),
        (lambda: Splines.from_ppoly(interpolate.BPoly(COEFFS[0].T, KNOTS[0])), "got BPoly"),
        (
            lambda: Splines.from_ppoly(interpolate.PPoly(COEFFS[0].T, KNOTS[0], "periodic")),
            "periodic",
        ),
        (lambda: from_files(SAMPLE[1]), "spline_x.npy: expected an NPZ"),
        (lambda: from_files(queries=f"{SAMPLE[0]}:q"), "no array 'q'"),
        (lambda: command("--kind", "quintic"), "--kind cannot be"),
        (lambda: from_files(ends="natural"), "--ends is for --kind cubic"),
        (lambda: from_files(out=str(SAMPLE[1])), "never overwritten"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_the_path_that_mps_takes():
    torch = pytest.importorskip("torch")
    from regcli.companions.spline import tensors

    single = [array.astype("f4") for array in (KNOTS, COEFFS, X)]
    y, segment = tensors.round_trip(*single, Settings(indices=True), "cpu")
    assert (y.tolist(), y.dtype, segment.tolist()) == ([1.5, 6], "f4", [0, 2])
    if torch.backends.mps.is_available():
        assert evaluate(*single, device="mps").tolist() == [1.5, 6]
    else:
        with pytest.raises(MachineError, match="no Apple GPU"):
            evaluate(*single, device="mps")


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_command_writes_values_and_segments(tmp_path, where):
    np.savez(
        tmp_path / "s.npz",
        knots=np.array([0, 1, 3], ">f4"),
        values=np.array([[0, 2, 4], [5, 5, 1]], "i2"),
    )
    np.save(tmp_path / "x.npy", np.array([[0.5, 1, 9]], "f4"))
    arguments = [
        "spline",
        "s.npz",
        "x.npy",
        "-o",
        "y.npy",
        "--indices",
        "j.npy",
        "--outside",
        "clamp",
        "--json",
    ]
    summary = json.loads(
        cli(*arguments, "--kind", "linear", "--device", where, cwd=tmp_path).stdout
    )
    assert (summary["queries"], summary["queries_outside"], summary["dtype"]) == (6, 2, "float32")
    assert summary["device"].startswith(where)
    assert np.load(tmp_path / "y.npy").tolist() == [[1, 2, 4], [5, 5, 1]]
    assert np.load(tmp_path / "j.npy").tolist() == [[0, 1, 1]] * 2
    refused = cli(*arguments, cwd=tmp_path)
    assert (refused.returncode, refused.stdout, refused.stderr.count("\n")) == (2, "", 1)
    assert "add --kind" in refused.stderr


def test_the_sample_prints_sines_without_heavy_imports():
    arguments = [sys.executable, "-X", "importtime", "-m", "regcli", "spline", *SAMPLE]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    due = np.sin(np.arange(1, 5)[:, None] * np.load(SAMPLE[1]))
    np.testing.assert_allclose(np.loadtxt(done.stdout.splitlines()), due, atol=1e-3)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "triton", "numba", "scipy"}
