"""`regcli ml-loss` on MTZ, NPZ and CSV files."""

import gzip
import json
import subprocess
import sys

import gemmi
import numpy as np
import pytest
from typer.testing import CliRunner

from helpers import SAMPLES, SHARED, cli
from regcli.cli.main import app
from regcli.companions import xray
from regcli.core.errors import InputError

MTZ, CSV, REAL = SAMPLES / "reflections.mtz", SAMPLES / "reflections.csv", SHARED / "golden"
TABLE = np.genfromtxt(CSV, delimiter=",", names=True)
WORK = TABLE["FreeR_flag"] != 0
needs_real = pytest.mark.skipif(
    not (REAL / "ml_mtz.npz").exists(), reason="needs the real MTZ files in REGCLI_SHARED"
)


def report(*arguments):
    done = CliRunner().invoke(
        app, ["ml-loss", *map(str, arguments), "--json"], catch_exceptions=False
    )
    return json.loads(done.stdout)


@pytest.fixture
def saved(tmp_path):
    def save(**changes):
        arrays = {name: TABLE[name] for name in TABLE.dtype.names} | changes
        np.savez(
            tmp_path / "in.npz",
            **{name: array for name, array in arrays.items() if array is not None},
        )
        return tmp_path / "in.npz"

    return save


@needs_real
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "totals"), [("wkd", (4180.702055, 463.2303066)), ("e5z", (77274.7612, 4562.412419))]
)
def test_real_files(name, totals, where, tmp_path):
    golden, path = np.load(REAL / "ml_mtz.npz"), REAL / "5wkd_phases.mtz"
    if name == "e5z":
        mtz = gemmi.read_mtz_file(str(REAL / "5e5z.mtz"))
        mtz.add_column("FC", "F").array[:] = golden["e5z_fc"]
        path = tmp_path / "with_model.mtz"
        mtz.write_to_file(str(path))
    found = report(path, "-o", tmp_path / "rows.npz", "--device", where)
    assert (found["loss"], found["free_loss"]) == pytest.approx(totals, rel=1e-9)
    assert sum(found["dropped"].values()) == {"wkd": 0, "e5z": 38}[name]
    for key in ("work", "free", "centric", "loss", "grad"):
        np.testing.assert_allclose(
            np.load(tmp_path / "rows.npz")[key], golden[f"{name}_{key}"], 1e-9, 1e-11
        )


@needs_real
def test_epsilon_leaves_out_the_centring():
    assert report(REAL / "5wkd_phases.mtz", "--alpha", 0.9, "--beta", 100)["loss"] == pytest.approx(
        1621.859166, 1e-9
    )


def test_three_formats_agree_and_the_shells_add_up(saved):
    due = xray.loss(TABLE["FP"], TABLE["FC"], TABLE["SIGFP"], TABLE["centric"], WORK)
    for path in (MTZ, CSV, saved()):
        found = report(path, "--shells", 4)
        assert (found["loss"], found["warnings"]) == (pytest.approx(due, rel=1e-6), [])
        assert found["r_work"] == pytest.approx(
            abs(TABLE["FP"] - TABLE["FC"])[WORK].sum() / TABLE["FP"][WORK].sum()
        )
        for key in ("loss", "free_loss", "work", "free"):
            assert sum(shell[key] for shell in found["shells"]) == pytest.approx(found[key])
        limits = [shell[key] for shell in found["shells"] for key in ("d_max", "d_min")]
        assert len(limits) == 8 and limits == sorted(limits, reverse=True)


def test_symmetry_from_flags_and_the_best_sigma_a_is_the_simulation_s(saved):
    bare = saved(centric=None, d=None), "--spacegroup", "19", "--cell", "14,19,23,90,90,90"
    assert report(*bare, "--sigma-a", 0.9)["loss"] == pytest.approx(
        report(MTZ, "--sigma-a", 0.9)["loss"]
    )
    assert "acentric" in report(bare[0])["warnings"][0]
    assert (
        min(
            (0.5, 0.8, 0.95, 0.99), key=lambda x: report(MTZ, "--sigma-a", x, "--add-sigma")["loss"]
        )
        == 0.95
    )


@pytest.mark.parametrize(
    ("name", "cell", "axis"),
    [
        ("R3", "20,20,20,80,80,80", (1, 1, 1)),
        ("146", "20,20,20,110,110,110", (1, 1, 1)),
        ("R3", "20,20,30,90,90,120", (0, 0, 3)),
    ],
)
def test_the_cell_tells_rhombohedral_axes_from_hexagonal(saved, name, cell, axis):
    hkl = np.column_stack([TABLE[index] for index in "hkl"])
    on_the_threefold = ~np.cross(hkl, axis).any(axis=1)
    flags = "--beta", 100, "--centric", "none"
    due = report(saved(epsilon=1 + 2 * on_the_threefold), *flags)["loss"]
    assert (
        on_the_threefold.any()
        and report(saved(), *flags, "--spacegroup", name, "--cell", cell)["loss"] == due
    )


def test_a_gzipped_table_is_held_to_the_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("REGCLI_MAX_UNPACKED_GB", "1e-6")
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(CSV.read_bytes()))
    with pytest.raises(InputError, match="REGCLI_MAX_UNPACKED_GB"):
        report(tmp_path / "a.csv.gz")


def test_each_convention_for_free_flags(saved):
    due = report(CSV)["free_loss"]
    for flags, rule in ((1 * ~WORK, "> 0"), (~WORK, "> 0"), (1 * WORK, "= 0")):
        found = report(saved(FreeR_flag=flags))
        assert (found["free_loss"], found["free_set"]) == (due, f"FreeR_flag {rule}")
    assert report(CSV, "--free-value", 3)["free"] == np.sum(TABLE["FreeR_flag"] == 3)
    assert report(CSV, "--free", "none")["work"] == len(TABLE)


def test_rows_left_out_are_counted_and_keep_their_place(saved, tmp_path):
    fo, row = TABLE["FP"].copy(), np.arange(len(TABLE))
    fo[:4] = -1, np.nan, np.nan, -5
    path = saved(FP=fo, mask=row > 0, FreeR_flag=np.where(row == 4, -1, TABLE["FreeR_flag"]))
    with pytest.raises(InputError, match=r"index 3: FP is -5.*--drop-invalid"):
        report(path)
    found = report(path, "--drop-invalid", "-o", tmp_path / "rows.csv")
    assert found["dropped"] == {
        "masked": 1,
        "missing_fobs": 2,
        "invalid_fobs": 1,
        "negative_free": 1,
    }
    rows = np.genfromtxt(tmp_path / "rows.csv", delimiter=",", names=True)
    assert (
        not rows["grad"][:5].any()
        and rows["grad"][5:].all()
        and np.array_equal(rows["l"], TABLE["l"])
    )
    assert rows["loss"] @ rows["work"] == pytest.approx(found["loss"], rel=1e-14)


def test_an_unscaled_model_and_zero_sigmas_are_warned_of(saved):
    warnings = report(saved(FC=TABLE["FC"] / 10, SIGFP=0 * TABLE["FP"]))["warnings"]
    assert "scale Fc first" in warnings[0] and "sigmas are under 0.001" in warnings[1]


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"FC": None}, [], "found no model amplitudes.*--fcalc"),
        ({"FC": np.ones(3)}, [], r"FC: expected shape \(334,\)"),
        ({"FC": TABLE["FC"] * 1j}, [], "FC: expected real numbers"),
        ({"FP": TABLE["FP"] * np.nan}, [], "no reflection is usable"),
        ({"centric": TABLE["d"]}, [], "centric is .* 0 or 1"),
        ({"d": None}, ["--sigma-a", 0.9], "needs each reflection's resolution"),
        ({}, ["--fobs", "FOO"], "--fobs: there is no column 'FOO'"),
        ({}, ["--beta", -1], "beta: expected a finite number above 0"),
        ({}, ["--add-sigma"], "give --beta or --sigma-a"),
        ({}, ["--spacegroup", "Q5"], "no space group 'Q5'"),
        ({}, ["--cell", "1,1,1,10,10,170"], "not a unit cell"),
    ],
)
def test_bad_input(saved, changes, flags, message):
    with pytest.raises(InputError, match=message):
        report(saved(**changes), *flags)


@pytest.mark.parametrize("kept", [10, 2000, -900])
def test_a_truncated_mtz_is_refused(tmp_path, kept):
    (tmp_path / "cut.mtz").write_bytes(MTZ.read_bytes()[:kept])
    with pytest.raises(InputError, match="damaged or truncated"):
        report(tmp_path / "cut.mtz")


def test_the_command_reads_a_pipe_and_protects_its_input(saved):
    done = cli("ml-loss", "-", input=gzip.compress(MTZ.read_bytes()), text=False)
    assert (done.returncode, done.stderr) == (0, b"")
    assert f"{report(MTZ)['loss']:.10g} over 293 reflections".encode() in done.stdout
    done = cli("ml-loss", saved(), "-o", saved())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_the_command_imports_neither_torch_nor_triton():
    program = (
        "import sys; from regcli.cli.main import app;"
        "app(['ml-loss', sys.argv[1]], standalone_mode=False);"
        "print({'torch', 'triton', 'numba'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, MTZ], text=True)
    assert printed.endswith("set()\n")
