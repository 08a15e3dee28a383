"""The page and the plot of `merge`, from a made-up result whose truth is known."""

import base64
import gzip
import io
import json
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from regcli.core.errors import InputError
from regcli.core.options import Options
from regcli.core.sim3 import Sim3, rotation_about
from regcli.core.stages import Stages
from regcli.jobs.merge import content, maps, page, report
from regcli.jobs.merge.content import Overview
from regcli.jobs.merge.links import Attempt, Link, ScanSize
from regcli.jobs.merge.pictures import Pictures
from regcli.jobs.merge.plan import EdgeOutcome, Merged, Plan

Z = np.array([0.0, 0.0, 1.0])
NAME = "<img src=x> $\\b$"


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr("plotly.offline.get_plotlyjs", lambda: "")
    monkeypatch.setattr(maps, "_MAX_SURFELS", 4000)


class Drive:
    """Once round a block 40 wide, on a circle of radius 35, with the sensor mounted anyhow."""

    def __init__(self, count, mount=Sim3(), points=1500):  # noqa: B008
        rng = np.random.default_rng(0)
        ground = np.column_stack([rng.uniform(-50, 50, (12 * points, 2)), np.zeros(12 * points)])
        walls = rng.uniform([-20, -20, 0], [20, 20, 8], (4 * points, 3))
        rows, axes = np.arange(len(walls)), rng.integers(2, size=len(walls))
        walls[rows, axes] = 20 * np.sign(walls[rows, axes])
        self.world = np.vstack([ground[np.abs(ground).max(axis=1) > 20], walls])
        self.truth = [
            Sim3(rotation=rotation_about(angle * Z))
            @ Sim3(translation=np.array([35, 0, 2]))
            @ mount
            for angle in np.linspace(0, 2 * np.pi, count, endpoint=False)
        ]
        first = self.truth[0].inverse()
        poses = [first @ pose for pose in self.truth]
        before = [
            first @ Sim3(translation=np.array([3 * k / (count - 1), 0, 0])) @ pose
            for k, pose in enumerate(self.truth)
        ]
        self.plan = Plan([f"{k}{NAME}.ply" for k in range(count)], Options(model="se3"))
        sizes = [ScanSize(points, 10.0, 1.0, 0.5, None, (), "numba", "cpu")] * count
        self.merged = Merged(list(poses), [list(range(count))], sizes, [], {}, 0, [], poses, before)
        for k in range(1, count):
            self.link(k, k - 1, "neighbour")
        self.asked = []

    def link(self, source, target, kind, confidence=0.99, weight=1.0):
        link = Link(Attempt(source, target, kind), confidence=confidence)
        if weight is None:
            link.reason, link.code = f"no fit {NAME}", "no_match"
        else:
            link.transform = Sim3()
            self.merged.outcomes[link] = EdgeOutcome(weight, 0.1)
        self.merged.links.append(link)

    def read(self, scans):
        self.asked.append(scans)
        for scan in scans:
            points = self.truth[scan].inverse().apply(self.world)
            yield np.vstack([points[np.linalg.norm(points, axis=1) < 25], np.full((9, 3), np.nan)])

    def overview(self, read=None):
        found = report.as_dict(self.plan, self.merged)
        return Overview.of(self.plan, self.merged, found, read or self.read)


def figures_of(html):
    packed = re.search(r'id="figures">([^<]*)', html)[1]
    return json.loads(gzip.decompress(base64.b64decode(packed)))


def xy(trace):
    return np.column_stack(
        [np.frombuffer(base64.b64decode(trace[k]["bdata"]), "<f4") for k in "xy"]
    )


def test_the_page_puts_each_link_and_both_paths_where_they_are():
    drive = Drive(24)
    drive.link(23, 0, "loop")
    drive.link(22, 20, "loop")
    drive.link(9, 6, "loop", confidence=0.8)
    drive.link(12, 9, "loop", weight=0.2)
    drive.link(15, 3, "loop", weight=0.0)
    drive.link(18, 5, "loop", confidence=None, weight=None)
    overview = drive.overview()
    html = page.render(overview).decode()
    figures = figures_of(html)
    assert "<img" not in html + json.dumps(figures) and "&lt;img" in html
    assert "27 kept (loops 4, weak 2), 1 dropped, 1 refused" in html
    assert "up to 3 by loops and refinement, at scan 23" in html

    traces = {trace["name"]: xy(trace) for trace in figures["map"]["data"] if "name" in trace}
    places = np.array([pose.translation[:2] for pose in drive.merged.poses])
    np.testing.assert_allclose(traces["after"], places, atol=1e-4)
    np.testing.assert_allclose(traces["before"][-1], places[-1] + [3, 0], atol=1e-4)
    ends = {"loop": [[23, 0], [22, 20]], "weak": [[9, 6], [12, 9]]}
    for name, pairs in (ends | {"dropped": [[15, 3]], "refused": [[18, 5]]}).items():
        np.testing.assert_allclose(traces[name], places[pairs].mean(axis=1), atol=1e-4)

    # The inks of the loop's two scans fall on each other only after it is closed.
    assert list(overview.close_ups) == ["Loop 23 to 0, before", "Loop 23 to 0, after"]
    before, after = ((top.pixels.max(axis=2) < 130).sum() for top in overview.close_ups.values())
    assert after > 3 * before


@pytest.mark.parametrize("turn", [(0, 0, 0), (np.pi, 0, 0), (np.pi / 2, 0, 0), (0.4, -1.9, 2.2)])
@pytest.mark.parametrize("scans", [slice(None), slice(2)])
def test_above_is_found_however_the_sensor_is_mounted(turn, scans):
    drive = Drive(12, Sim3(rotation=rotation_about(turn)))
    chosen = list(range(12))[scans]
    samples = {k: maps.thinned(cloud, 2000) for k, cloud in enumerate(drive.read(chosen))}
    frame = maps.GroupMap(chosen, drive.merged.group_poses, samples).frame
    np.testing.assert_allclose(drive.truth[0].rotation @ frame.from_world.rotation[2], Z, atol=0.02)


def test_scans_in_map_coordinates_are_marked_at_their_centres():
    drive, offset = Drive(6), np.array([512_345.0, 5_412_345.0, 300.0])
    drive.merged.group_poses, drive.merged.before = [Sim3()] * 6, None

    def read(scans):
        return (
            drive.truth[k].apply(c) + offset for k, c in zip(scans, drive.read(scans), strict=True)
        )

    (sheet,) = drive.overview(read).sheets
    places = sheet.group.frame.from_world.inverse().apply(sheet.paths[-1].places) - offset
    stations = np.array([pose.translation for pose in drive.truth])
    assert (
        np.linalg.norm(places - stations, axis=1).max() < 15
        and "512" in sheet.group.frame.labels[0]
    )


def test_a_long_drive_is_sampled_and_its_page_stays_small(monkeypatch):
    monkeypatch.setattr(content, "_MAX_SCANS", (40, 5, 5, 5))
    drive = Drive(5000, points=500)
    drive.link(4999, 1, "loop")
    drive.plan = replace(drive.plan, start=[None, *drive.merged.before[1:]])
    overview = drive.overview()
    (asked,) = drive.asked
    assert len(asked) <= 42 and asked == sorted(asked) and np.diff(asked).max() < 140
    assert [path.name for path in overview.sheets[0].paths] == ["--poses", "before", "after"]
    assert len(page.render(overview)) < 800_000


def test_a_long_stop_takes_few_of_the_sampled_scans():
    poses = [Sim3(translation=np.array([max(k - 900.0, 0), 0, 0])) for k in range(1000)]
    assert np.mean(np.array(maps.spaced(range(1000), poses, 50)) < 900) < 0.15


def test_a_failed_merge_shows_its_largest_group_first(tmp_path):
    drive = Drive(6)
    merged = drive.merged
    merged.poses[1:], merged.groups, merged.before = [None] * 5, [[0], [1, 2, 3, 4], [5]], None
    del merged.links[0], merged.links[-1]
    drive.link(1, 0, "neighbour", confidence=0.1, weight=None)

    def read(scans):
        return (c[:0] if k == 5 else c for k, c in zip(scans, drive.read(scans), strict=True))

    pictures = Pictures(str(tmp_path / "map.html"), str(tmp_path / "map.png"))
    pictures.write(drive.plan, merged, report.as_dict(drive.plan, merged), read, Stages())
    html = (tmp_path / "map.html").read_text()
    assert "<h1>Failed: 1 of 6 scans attached" in html and 'id="unattached"' in html
    assert 0 < html.index("Scan 1 and 3 more, not attached") < html.index("Scan 0 alone")
    for name in ("map", "group-0"):
        assert "refused" in [trace.get("name") for trace in figures_of(html)[name]["data"]]
    image = np.asarray(Image.open(io.BytesIO((tmp_path / "map.png").read_bytes())).convert("RGB"))
    for colour in (content.LINKS["refused"], "#c62828", "#0072b2"):
        assert (image == list(bytes.fromhex(colour[1:]))).all(axis=2).sum() > 10


@pytest.mark.parametrize("cloud", [np.empty((0, 3)), np.ones((1, 3)), np.outer(range(9), Z)])
def test_scans_without_a_shape_still_get_a_page(cloud):
    drive = Drive(2)
    drive.link(1, 0, "loop")
    html = page.render(drive.overview(lambda scans: [cloud] * len(scans))).decode()
    assert (content.NO_POINTS in html) == (len(cloud) == 0) != ("map" in figures_of(html))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"plot": "map.jpg"}, "writes PNG"),
        ({"report": "graph.json"}, "two outputs"),
        ({"plot": "depth.png"}, "also an input"),
    ],
)
def test_a_bad_name_is_refused_at_the_start(tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "depth.png").touch()
    with pytest.raises(InputError, match=cause):
        Pictures(**flags).check(["graph.json"], ["depth.png"])
