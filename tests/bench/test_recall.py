"""`regcli bench recall` reads the layout of 3DMatch, and counts as the docs say."""

import json
import math

import numpy as np
import pytest

import regcli
from helpers import RIGID, pair
from regcli.bench.recall import Protocol, Trial, score
from regcli.bench.threedmatch import read_pairs
from regcli.core.sim3 import Sim3
from regcli.io.clouds import write_cloud
from surface import run_here

ENTRY = "0 1 2\n1 0 0 0\n0 1 0 0\n0 0 1 0\n0 0 0 1\n"


def write_scene(folder, log_folder):
    """Three pairs of clouds whose rows match. The log's second truth is 0.5 off, its third 2."""
    source, target = pair(count=30, truth=RIGID)
    for each in (folder, log_folder):
        each.mkdir(exist_ok=True)
    for number, points in enumerate([target, source, source, source]):
        write_cloud(folder / f"cloud_bin_{number}.ply", regcli.Cloud(points))
    with open(log_folder / "gt.log", "w") as log:
        for number, shift in enumerate([0, 0.5, 2], 1):
            truth = Sim3(translation=np.array([shift, 0, 0])) @ RIGID
            np.savetxt(log, truth.matrix, delimiter="\t", header=f"0\t {number}\t 4", comments="")


@pytest.fixture
def scenes(tmp_path):
    write_scene(tmp_path / "hall", tmp_path / "hall")
    write_scene(tmp_path / "shed", tmp_path / "shed-evaluation")
    return tmp_path


def test_both_layouts_are_read(scenes, monkeypatch):
    assert [each.scene for each in read_pairs(scenes)] == ["hall"] * 3 + ["shed"] * 3
    monkeypatch.chdir(scenes / "shed")
    for folder in (scenes / "shed", scenes / "shed-evaluation", type(scenes)(".")):
        first = read_pairs(folder)[0]
        assert (first.source.name, first.target.name) == ("cloud_bin_1.ply", "cloud_bin_0.ply")
        np.testing.assert_allclose(first.truth.matrix, RIGID.matrix, atol=1e-12)


def test_the_command_scores_each_scene(scenes):
    measured = json.loads(run_here("bench", "recall", scenes, "--json").stdout)
    total = measured["total"]
    assert list(measured["scenes"]) == ["hall", "shed"]
    shares = [total[key] for key in ("right", "refused", "wrong", "gross", "forced")]
    assert shares == pytest.approx([1 / 3, 0, 2 / 3, 1 / 3, 1 / 3])
    table = run_here("bench", "recall", scenes, "--every", "2", "--max-shift", "0.6").stdout
    (last_row,) = [line.split() for line in table.splitlines() if line.split()[:1] == ["all"]]
    assert last_row[1:7] == ["3", "66.7%", "0.0%", "33.3%", "33.3%", "66.7%"]


def test_calibration_leaves_out_near_misses():
    outcomes = [(None, 0.95, 1), (None, 0.95, 90), (None, 0.9, 20), ("no_match", 0.25, 1)]
    outcomes.append(("degenerate", None, math.inf))
    trials = [Trial("", "", "", *outcome, 0.0, 0.0, "cpu") for outcome in outcomes]
    figures = score(trials, Protocol())
    assert figures["calibration_error"] == pytest.approx((0.9 + 0.75) / 3)
    assert (figures["right"], figures["refused"], figures["forced"]) == (0.2, 0.4, 0.4)


@pytest.mark.parametrize(
    ("log", "complaint"),
    [
        (ENTRY[:-8], "line 1: an entry is"),
        (ENTRY.replace("0 1 2", "0 9 2"), "cloud_bin_9.ply"),
        (ENTRY.replace("1 0 0 0", "x 0 0 0"), "line 2: 'x' is not a number"),
        (ENTRY.replace("1 0 0 0", "-1 0 0 0"), "reflection"),
        ("\n", "no gt.log lists a pair"),
    ],
)
def test_a_damaged_log_is_named(scenes, log, complaint):
    (scenes / "hall" / "gt.log").write_text(log)
    with pytest.raises(regcli.InputError, match=complaint):
        read_pairs(scenes / "hall")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("recall", "takes one folder"),
        ("icp recall", "takes one folder"),
        ("recall nowhere", "no such folder"),
        ("recall . --max-shift nan", "positive"),
        ("recall . --points 2000", "--points is not for recall"),
        ("icp --every 2", "--every is only for"),
    ],
)
def test_bad_usage(words, complaint):
    run = run_here("bench", *words.split())
    assert run.returncode == 2 and complaint in run.stderr
