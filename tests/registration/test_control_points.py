"""Tables of named points."""

import json
from pathlib import Path

import numpy as np
import pytest

import regcli
from helpers import RIGID, TRUTH, miss, scene
from regcli import AlignmentError, Cloud, InputError
from regcli.core.procrustes import Model
from regcli.core.sim3 import Sim3, rotation_about
from regcli.registration.blunders import suspects
from surface import run_here

LOCAL = scene(np.random.default_rng(0), 10)
SURVEYED = TRUTH.apply(LOCAL)
NAMES = [f"P{number}" for number in range(10)]
ORDER = [5, 0, 9, 3, 1, 6]


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(path, names, points, rows=None, header="name,x,y,z\n"):
    rows = range(len(points)) if rows is None else rows
    lines = (f"{names[row]},{','.join(map(repr, points[row].tolist()))}\n" for row in rows)
    Path(path).write_text(header + "".join(lines))
    return path


def both(names=NAMES, surveyed=SURVEYED, **form):
    local = table("a.csv", names, LOCAL, range(7), **form)
    return local, table("b.csv", names, surveyed, ORDER, **form)


def statuses(result):
    return {point.name: point.status for point in result.control_points}


@pytest.mark.parametrize(
    ("names", "form", "flags"),
    [
        (NAMES, {}, {}),
        (range(101, 111), {"header": "Point ID,Easting,Northing,Elevation\n"}, {}),
        (["7", "007", "12E3", "1.10", "#2", "1.1", "12000", "a", "b", "c"], {}, {}),
        (NAMES, {"header": ""}, {}),
        (range(1, 11), {"header": ""}, {"columns": "2,3,4"}),
    ],
)
def test_points_pair_by_name_in_any_order_and_with_some_missing(names, form, flags):
    result = regcli.align(*both(names, **form), residuals=True, aligned="moved.csv", **flags)
    assert miss(result.transform, TRUTH, LOCAL) < 1e-9
    expected = dict.fromkeys((0, 1, 3, 5, 6), "inlier")
    expected |= {2: "source_only", 4: "source_only", 9: "target_only"}
    assert statuses(result) == {str(names[row]): status for row, status in expected.items()}
    assert (result.pairs, result.dropped["no_partner"]) == (5, 2)
    assert np.flatnonzero(np.isnan(result.point_residuals)).tolist() == [2, 4]
    np.testing.assert_allclose(regcli.read_cloud("moved.csv", **flags).points, SURVEYED[:7])


@pytest.mark.parametrize("seed", range(8))
def test_any_two_subsets_of_any_size(seed):
    rng = np.random.default_rng(seed)
    count = int(np.geomspace(8, 900, 8)[seed])
    points, names = scene(rng, count), np.array([f"gcp{row}" for row in range(count)])
    ours, theirs = (rng.permutation(count)[: count * 4 // 5] for _ in range(2))
    source = Cloud(points[ours], {"id": np.arange(len(ours)), "Label": names[ours]})
    fields = {"id": np.arange(len(theirs)), "name": np.char.upper(names[theirs])}
    result = regcli.align(source, Cloud(TRUTH.apply(points[theirs]), fields))
    assert miss(result.transform, TRUTH, points) < 1e-9
    assert result.pairs == len(set(ours) & set(theirs))


def test_a_mistyped_point_is_named_in_every_report_and_moves_nothing():
    names = [*NAMES[:3], "<b>[red]P3", *NAMES[4:]]
    mistyped = SURVEYED + np.outer(np.arange(10) == 3, [9, 0, 0])
    run = run_here("align", *both(names, mistyped), "--json", "--report", "page.html")
    report, page = json.loads(run.stdout), Path("page.html").read_text()
    np.testing.assert_allclose(report["matrix"], TRUTH.matrix, atol=1e-9)
    (point,) = (point for point in report["control_points"] if point["status"] == "outlier")
    assert point["name"] == names[3]
    np.testing.assert_allclose([point["residual"], *point["offset"]], [9, -9, 0, 0], atol=1e-9)
    assert "misses <b>[red]P3 by 9," in report["warnings"][-1]
    (line,) = (line for line in run.stderr.splitlines() if line.startswith(names[3]))
    assert line.split()[1:3] == ["9", "-9"] and line.endswith("outlier")
    section = page.partition('id="control-points"')[2].partition("</section>")[0]
    assert "&lt;b&gt;[red]P3</td>" in section and "target only" in section
    assert names[3] not in page


def test_a_blunder_that_the_fit_absorbs_is_a_suspect():
    surveyed = SURVEYED + np.random.default_rng(0).normal(0, 0.001, (10, 3))
    surveyed[2, 1] += 0.2
    files = table("a.csv", NAMES, LOCAL, range(4)), table("b.csv", NAMES, surveyed, range(4))
    result = regcli.align(*files)
    assert list(statuses(result).values()) == ["inlier", "inlier", "suspect", "inlier"]
    assert "P2 pulls the fit" in result.warnings[-1]


def test_least_squares_blames_only_the_wrong_point():
    surveyed = SURVEYED + np.outer(np.arange(10) == 3, [0.5, 0, 0])
    result = regcli.align(*both(surveyed=surveyed), loss="l2")
    assert [point.name for point in result.control_points if point.doubted] == ["P3"]


@pytest.mark.parametrize("axes", [(1, 1, 1), (1, 1, 0)])
def test_noise_alone_seldom_makes_a_suspect(axes):
    rng = np.random.default_rng(0)
    turn = Sim3(1.0, rotation_about([0, 0, 1]), np.array([5e5, 5e6, 0]))
    alarms = 0
    for count in rng.integers(4, 12, 300):
        source = scene(rng, count) * axes
        target = turn.apply(source) + rng.normal(0, 0.005, source.shape) * axes
        alarms += bool(suspects(source, target, np.ones(count), Model()))
        assert not suspects(source, turn.apply(source), np.ones(count), Model())
    assert alarms <= 5


def test_a_weight_of_zero_makes_a_check_point():
    surveyed = SURVEYED + np.outer(np.arange(10) == 5, [0, 0, 0.03])
    result = regcli.align(*both(surveyed=surveyed), weights=1.0 * (np.arange(7) != 5))
    (check,) = (point for point in result.control_points if point.status == "check")
    assert (check.name, check.residual) == ("P5", pytest.approx(0.03))


def test_faults_in_the_names_are_errors():
    local, _ = both()
    twice = table("twice.csv", [*NAMES[:9], "P3"], SURVEYED, ORDER)
    with pytest.raises(InputError, match=r"twice\.csv: more than one point is named P3;"):
        regcli.align(local, twice)
    with pytest.raises(InputError, match=r"share 2 of their points' names.*P5, P6, P7, P8"):
        regcli.align(local, table("few.csv", NAMES, SURVEYED, range(5, 9)))
    with pytest.raises(AlignmentError, match="too few of the control points agree"):
        regcli.align(local, table("wrong.csv", NAMES, scene(np.random.default_rng(1), 10)))


@pytest.mark.parametrize("others", [range(1, 11), [f"G{number}" for number in range(10)]])
def test_rows_in_one_order_still_pair_under_unrelated_names(others):
    result = regcli.align(table("a.csv", range(10), LOCAL), table("b.csv", others, SURVEYED))
    assert miss(result.transform, TRUTH, LOCAL) < 1e-9
    assert "the names were ignored" in result.warnings[0] and not result.control_points


def test_names_that_disagree_never_yield_to_a_symmetric_order():
    corners = np.array([[1, 1, 1], [9, 1, 1], [9, 5, 1], [1, 5, 1]], float)
    turned = table("b.csv", ["P2", "P3", "P1", "P0"], RIGID.apply(corners[[2, 3, 0, 1]]))
    with pytest.raises(AlignmentError):
        regcli.align(table("a.csv", NAMES, corners), turned)


def test_pairing_by_rows_overrules_the_names():
    files = table("a.csv", NAMES, LOCAL), table("b.csv", NAMES[::-1], SURVEYED)
    result = regcli.align(*files, pairing="rows")
    assert miss(result.transform, TRUTH, LOCAL) < 1e-9
    assert "in different orders" in result.warnings[0]


def test_row_numbers_and_classes_of_scans_are_not_names():
    points = scene(np.random.default_rng(0), 300)
    fields = {"id": np.arange(300), "label": np.arange(300) % 4}
    result = regcli.align(Cloud(points, fields), Cloud(RIGID.apply(points), fields))
    assert (result.control_points, result.warnings) == ([], [])


def test_a_batch_pairs_by_name_too():
    Path("list.txt").write_text(" ".join(both()) + "\n")
    report = json.loads(run_here("batch", "list.txt").stdout)
    np.testing.assert_allclose(report["matrix"], TRUTH.matrix, atol=1e-9)
    assert len(report["control_points"]) == 8


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("count, relief", [(3, 2.0), (6, 0.001), (6, 2.0)])
def test_northing_before_easting_is_never_silent(seed, count, relief):
    rng = np.random.default_rng(seed)
    local = rng.uniform(-1, 1, (count, 3)) * (40, 40, relief)
    truth = Sim3(1.0, rotation_about([0, 0, seed]), np.array([691_000, 5_334_000, 520]))
    swapped = (truth.apply(local) + rng.normal(0, 0.003, (count, 3)))[:, [1, 0, 2]]
    source = table("a.csv", NAMES, local)
    result = regcli.align(source, table("b.csv", NAMES, swapped), model="se3", force=True)
    assert "northing before easting" in " ".join([*result.warnings, result.reason or ""])

    titled = table("b.csv", NAMES, swapped, header="name,northing,easting,height\n")
    result = regcli.align(source, titled, model="se3")
    assert miss(result.transform, truth, local) < 0.02
    assert not any("upside down" in warning for warning in result.warnings)


def test_points_with_relief_may_turn_over():
    turned = Sim3(1.0, rotation_about([np.pi, 0, 0])).apply(LOCAL)
    assert regcli.align(*both(surveyed=turned)).warnings == []
