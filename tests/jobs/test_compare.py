"""`regcli compare` on clouds."""

import json
import os
import re
import shlex
import shutil
import subprocess

import numpy as np
import pytest
from scipy.spatial import KDTree

import regcli
from helpers import COMMAND, RIGID, ROOT, SAMPLES, SHARED, TRUTH, scene
from regcli import compare
from regcli.backends.distances import HostDistances
from regcli.core.crs import Crs, Unit
from regcli.io.clouds import write_cloud
from regcli.io.formats import WITH_ANY_FIELDS
from regcli.jobs.compare.figures import Statistics
from regcli.jobs.compare.report import as_dict
from surface import run_here

MAP = np.array([512_345.0, 5_412_345.0, 250.0])
SCANS = SAMPLES / "scan_a.ply", SAMPLES / "scan_b.ply"
FLOOR = np.indices((30, 30, 1)).reshape(3, -1).T + np.array([1.0, 1, 0])


def assert_equals_scipy(report, cloud, reference):
    ways = {"accuracy": (cloud, reference), "completeness": (reference, cloud)}
    found = {name: KDTree(to).query(points)[0] for name, (points, to) in ways.items()}
    for name, each in found.items():
        figures = each.mean(), np.median(each), np.mean(each**2) ** 0.5, np.percentile(each, 95)
        expected = dict(zip(("mean", "median", "rmse", "p95"), figures, strict=True))
        assert report[name] == pytest.approx(expected | {"max": each.max()}, rel=1e-7)
    there, back = found.values()
    assert report["chamfer"] == pytest.approx((there.mean() + back.mean()) / 2, rel=1e-7)
    assert report["hausdorff"] == pytest.approx(max(there.max(), back.max()), rel=1e-7)
    for score in report["thresholds"]:
        precision, recall = (np.mean(each < score["threshold"]) for each in (there, back))
        fscore = 2 * precision * recall / (precision + recall or 1)
        found = score["precision"], score["recall"], score["fscore"]
        assert found == pytest.approx((precision, recall, fscore), rel=1e-7)


def test_the_command_gives_the_figures_of_scipy(tmp_path):
    flags = "--threshold", 0.1, "--threshold", 0.02, "--threshold", 1e-9
    truth = SAMPLES / "scan_truth.txt"
    saved = tmp_path / "r.json"
    run = run_here(
        "compare", *SCANS, "--transform", truth, *flags, "--json", "-q", "--report", saved
    )
    assert (run.returncode, run.stderr) == (0, "")
    report = json.loads(run.stdout)
    assert report == json.loads(saved.read_text())
    assert [score["threshold"] for score in report["thresholds"]] == [0.1, 0.02, 1e-9]
    cloud, reference = (regcli.read_cloud(path).points for path in SCANS)
    assert_equals_scipy(report, regcli.read_transform(truth).apply(cloud), reference)
    assert set(report) <= set(re.findall(r"`(\w+)`", (ROOT / "docs/compare.md").read_text()))


@pytest.mark.parametrize("seed", range(4))
def test_millimetres_in_map_coordinates_and_far_points(seed):
    rng = np.random.default_rng(seed)
    reference = scene(rng, 2000) + MAP
    cloud = reference[:1500] + rng.normal(0, 0.001, (1500, 3))
    cloud[:150] += rng.normal(0, 10.0 ** (2 * seed), (150, 3))
    before = cloud.copy()
    assert_equals_scipy(as_dict(compare(cloud, reference, threshold=0.002)), before, reference)
    np.testing.assert_array_equal(cloud, before)


@pytest.mark.skipif(not (SHARED / "real").is_dir(), reason="the real scans are not here")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["kitti07_2_0", "kitchen_01_00", "airborne_roof"])
def test_real_pairs(name, device):
    cases = json.loads((SHARED / "real/cases.json").read_text())
    (case,) = (each for each in cases if each["name"] == name)
    paths = [SHARED / "real" / case[role] for role in ("source", "target")]
    found = compare(*paths, transform=case["truth"], device=device)
    cloud, reference = (regcli.read_cloud(path).points for path in paths)
    assert_equals_scipy(as_dict(found), found.transform.apply(cloud), reference)


def test_large_clouds_take_the_gpu_which_gives_the_same_figures(device, monkeypatch):
    monkeypatch.setattr("regcli.backends.distances._FEW", 7)
    monkeypatch.setattr("regcli.backends.device.open_gpu", lambda _: device)
    rng = np.random.default_rng(0)
    clouds = scene(rng, 7).astype("f4"), with_normals(scene(rng, 8), (0, 0, 1))
    small = compare(*clouds, distances=True)
    monkeypatch.setattr("regcli.jobs.compare.run.LARGE_POINTS", 15)
    large = compare(*clouds, distances=True)
    assert (small.device, large.device) == ("cpu", device.name)
    assert_equals_scipy(as_dict(large), clouds[0], clouds[1].points)
    assert large.spacing == pytest.approx(small.spacing, rel=1e-12)
    np.testing.assert_allclose(large.signed_distances, small.signed_distances, rtol=1e-12)


def test_a_point_at_the_threshold_does_not_count():
    scores = compare(FLOOR + np.array([0, 0, 0.5]), FLOOR, threshold=[0.5, 0.501]).thresholds
    assert scores == [(0.5, 0, 0, 0), (0.501, 1, 1, 1)]


def test_the_default_threshold_follows_the_sparser_cloud_and_says_so():
    sparse = FLOOR[(FLOOR % 2 == 0).all(axis=1)]
    for pair in (FLOOR, sparse), (sparse, FLOOR):
        found = compare(*pair)
        assert (found.spacing, found.thresholds[0].threshold) == (2, 6)
    assert "chosen from the point spacing" in run_here("compare", *SCANS).stdout
    assert "chosen" not in run_here("compare", *SCANS, "--threshold", 1).stdout


def test_nothing_is_aligned_and_clouds_that_lie_apart_get_a_warning():
    apart = compare(FLOOR + np.array([0, 0, 50]), FLOOR)
    assert apart.chamfer == 50 and "regcli align" in apart.warnings[0]
    assert compare(FLOOR[:30], FLOOR, threshold=1e-6).warnings == []


def test_a_transform_in_each_form():
    source = scene(np.random.default_rng(0))
    target = TRUTH.apply(source)
    for transform in TRUTH, TRUTH.matrix, regcli.align(source, target, device="numpy"):
        assert compare(source, target, transform=transform).hausdorff < 1e-6


def test_invalid_rows_are_counted_and_keep_their_places():
    cloud = np.vstack([[np.nan, 1, 1], np.zeros((2, 3)), [3e38, 0, 0], FLOOR])
    found = compare(cloud, RIGID.apply(FLOOR), transform=RIGID, distances=True)
    assert found.cloud.dropped == {"non_finite": 2, "no_return": 2, "filtered": 0}
    assert found.hausdorff == 0 and found.signed_distances is None
    np.testing.assert_array_equal(found.point_distances, [np.nan] * 4 + [0] * len(FLOOR))
    assert compare(cloud[2:], FLOOR).hausdorff == pytest.approx(2**0.5)  # one zero is a point


def test_crop_and_range_act_on_both_clouds_before_the_transform():
    found = compare(FLOOR, FLOOR, transform=TRUTH, crop=(0, 0, 0, 10, 20, 0), range=(3, 99))
    kept = FLOOR[(FLOOR <= (10, 20, 0)).all(axis=1) & (np.linalg.norm(FLOOR, axis=1) >= 3)]
    assert_equals_scipy(as_dict(found), TRUTH.apply(kept), kept)
    assert found.cloud.dropped["filtered"] == len(FLOOR) - len(kept)


def with_normals(points, normal):
    normals = np.tile(np.float32(normal), (len(points), 1))
    return regcli.Cloud(points, dict(zip(("nx", "ny", "nz"), normals.T, strict=True)))


def test_the_sign_comes_from_the_normals_of_the_reference_or_else_of_the_cloud():
    heights = np.random.default_rng(0).uniform(-0.3, 0.3, len(FLOOR))
    cloud = FLOOR + np.outer(heights, (0, 0, 1))

    def signed(*clouds, **keywords):
        return compare(*clouds, distances=True, **keywords).signed_distances

    down = with_normals(cloud, (0, 0, -1))
    np.testing.assert_allclose(signed(down, with_normals(FLOOR[::-1], (0, 0, 1))), heights)
    np.testing.assert_allclose(signed(down, with_normals(FLOOR, (0, 0, 0))), -heights)
    np.testing.assert_allclose(signed(down, TRUTH.apply(FLOOR), transform=TRUTH), -1.25 * heights)
    down.fields["nz"][7] = 0
    assert np.flatnonzero(np.isnan(signed(down, FLOOR))).tolist() == [7]


@pytest.mark.parametrize("source", ["ply", "las", "pcd"])
@pytest.mark.parametrize("format", WITH_ANY_FIELDS)
def test_the_distances_file_keeps_rows_and_fields(source, format, tmp_path):
    heights = np.random.default_rng(0).integers(-300, 300, len(FLOOR)) / 1000
    points = FLOOR + MAP + np.outer(heights, (0, 0, 1))
    fields = {"intensity": np.arange(len(FLOOR), dtype="u2"), "distance": np.ones(len(FLOOR), "f4")}
    path, out = tmp_path / f"in.{source}", tmp_path / f"out.{format}"
    write_cloud(path, regcli.Cloud(points, fields))
    found = compare(path, with_normals(FLOOR + MAP, (0, 0, 1)), distances=out)
    assert any("replace the cloud's own distance" in warning for warning in found.warnings)
    written = regcli.read_cloud(out)
    np.testing.assert_allclose(written.points, points, rtol=0, atol=1e-6)
    np.testing.assert_array_equal(written.fields["intensity"], fields["intensity"])
    np.testing.assert_allclose(written.fields["signed_distance"], heights, atol=1e-6)
    np.testing.assert_allclose(written.fields["distance"], abs(heights), atol=1e-6)


def test_degrees_and_different_units_are_not_measured_as_they_are():
    def declared(points, **system):
        return regcli.Cloud(points, crs=Crs("a system", **system))

    with pytest.raises(regcli.InputError, match="longitude and latitude"):
        compare(FLOOR, declared(FLOOR, geographic=True))
    feet = declared(FLOOR / 0.3048, unit=Unit("foot", 0.3048))
    metres = declared(FLOOR, unit=Unit("metre", 1))
    with pytest.raises(regcli.InputError, match=r"different units.*0\.3048"):
        compare(feet, metres)
    scaled = compare(feet, metres, transform=regcli.Sim3(0.3048))
    assert scaled.hausdorff < 1e-12 and "against" not in str(scaled.warnings)
    assert "against the declared units" in str(compare(feet, metres, transform=np.eye(4)).warnings)


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("a.xyz a.xyz --threshold 0", "--threshold must be a positive number"),
        ("a.xyz a.xyz --threshold nan", "--threshold must be a positive number"),
        ("a.xyz a.xyz --distances a.xyz", "inputs are never overwritten"),
        ("a.xyz a.xyz --transform huge.txt --distances huge.txt", "inputs are never overwritten"),
        ("a.xyz a.xyz --distances d.doc", "cannot write a cloud as doc"),
        ("a.xyz a.xyz --distances d.obj", "OBJ has no place for a distance"),
        ("a.xyz a.xyz --distances - --json", "both need standard output"),
        ("a.xyz a.xyz --format csv", "--format is that of --distances"),
        ("a.xyz a.xyz --device tpu", "choose from auto"),
        ("a.xyz a.xyz --plot p.jpg", "--plot writes PNG"),
        ("a.xyz a.xyz --report -", "name a file"),
        ("a.xyz a.xyz --transform huge.txt", "check its scale"),
        ("a.xyz a.xyz --crop 90 90 90 99 99 99", "a.xyz: no point is left"),
        ("- a.xyz --transform -", "only one input"),
        ("a.xyz zeros.xyz", "zeros.xyz: there is no point to measure"),
        ("one.xyz one.xyz", "give --threshold"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(typed, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"a.xyz": FLOOR, "zeros.xyz": 0 * FLOOR, "one.xyz": np.ones((9, 3))}
    for name, values in (files | {"huge.txt": np.diag([1e40, 1e40, 1e40, 1])}).items():
        np.savetxt(name, values)
    run = run_here("compare", *typed.split())
    assert (run.returncode, run.stdout, run.stderr.count("\n")) == (2, "", 1)
    assert words in run.stderr and len(os.listdir()) == 4


@pytest.mark.skipif(not shutil.which("awk"), reason="awk is not on PATH")
def test_the_recipe_in_the_docs_keeps_the_changed_points(tmp_path):
    rng = np.random.default_rng(0)
    before = regcli.read_cloud(SCANS[0]).points.astype(np.float64)
    new = before.max(axis=0) + rng.uniform(0.2, 0.5, (300, 3))
    after = np.vstack([rng.permutation(before) + rng.normal(0, 0.002, before.shape), new])
    write_cloud(tmp_path / "before.ply", regcli.Cloud(before))
    write_cloud(tmp_path / "after.ply", regcli.Cloud(RIGID.apply(after)))

    text = (ROOT / "docs/compare.md").read_text().partition("## What changed")[2]
    recipe = re.search(r"```sh\n(.*?)```", text, re.DOTALL)[1]
    script = f'set -o pipefail; regcli() {{ {shlex.join(COMMAND)} "$@"; }}\n{recipe}'
    run = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    changed = regcli.read_cloud(tmp_path / "changed.ply")
    np.testing.assert_allclose(changed.points, new, atol=0.01)
    np.testing.assert_allclose(changed.fields["distance"], KDTree(before).query(new)[0], atol=0.01)


@pytest.mark.parametrize("count", [1, 2, 101, 600_001])
@pytest.mark.parametrize("kind", ["random", "tied"])
def test_the_statistics_are_numpys(count, kind):
    values = np.random.default_rng(count).exponential(size=count)
    if kind == "tied":
        values = values.round()
    median, p95 = np.percentile(values, [50, 95])
    expected = values.mean(), median, np.sqrt(np.mean(values**2)), p95, values.max()
    assert Statistics.of(HostDistances(values)) == pytest.approx(expected, rel=1e-12)
