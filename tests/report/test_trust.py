"""Confidence, alternatives and the code reach every report."""

import json
from pathlib import Path

import numpy as np
import pytest

from helpers import pair
from regcli.core.result import percent
from surface import run_here


@pytest.fixture(autouse=True)
def two_groups(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, target = pair(count=400)
    target[:180] += 2.0
    np.save("a.npy", source)
    np.save("b.npy", target)


def test_a_chance_is_never_rounded_up():
    words = [percent(chance) for chance in (1.0, 0.9996, 0.999, 0.79999, 0.57, 0.0)]
    assert words == ["over 99.9%", "over 99.9%", "99.9%", "79.9%", "57%", "under 0.1%"]


def test_the_summary_and_the_page():
    run = run_here("align", "a.npy", "b.npy", "--json", "--report", "page.html")
    report, page = json.loads(run.stdout), Path("page.html").read_text()
    (other,) = report["alternatives"]
    assert report["code"] is None and np.shape(other["matrix"]) == (4, 4)
    for text in (run.stderr, page):
        assert f"{percent(report['confidence'])} that this pose is right" in text
        assert f"{percent(other['confidence'])} for a pose that differs by" in text
    assert f"{other['matrix'][0][3]:.17g}" in page


def test_a_refusal_keeps_them():
    run = run_here("align", "a.npy", "b.npy", "--json", "--min-confidence", "0.999")
    report = json.loads(run.stdout)
    assert (run.returncode, report["code"], report["matrix"]) == (3, "low_confidence", None)
    assert report["confidence"] > report["alternatives"][0]["confidence"]


def test_batch_lines():
    lines = [{}, {"min-confidence": 0.5}, {"min_confidence": 50}, {"target": "none.npy"}]
    clouds = {"source": "a.npy", "target": "b.npy"}
    Path("list.txt").write_text("".join(json.dumps(clouds | line) + "\n" for line in lines))
    run = run_here("batch", "list.txt", "--min-confidence", "0.999")
    codes = [json.loads(line)["code"] for line in run.stdout.splitlines()]
    assert codes == ["low_confidence", None, "bad_input", "bad_input"]


def test_merge_has_codes_and_the_bar():
    np.save("line.npy", np.linspace(1, 9, 400)[:, None] * (1, 2, 3))
    words = ["merge", "a.npy", "line.npy", "-o", "out", "--json", "--min-confidence"]
    report = json.loads(run_here(*words, "0.9").stdout)
    assert (report["code"], report["settings"]["min_confidence"]) == ("unattached_scans", 0.9)
    assert run_here(*words, "90").returncode == 2
