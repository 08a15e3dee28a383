"""What PCL's tools and viewers need: float32, and a viewpoint that is not applied twice."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import RIGID, TRUTH, scene
from regcli import Cloud, Sim3, read_cloud
from regcli.core.precision import float32_suffices
from regcli.io.clouds import write_cloud

POINTS = scene(np.random.default_rng(0), 300)
SINGLE = POINTS.astype("f4")
MAP = np.array([5e5, 54e5, 300])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("viewpoint", ["0 0 0 1 0 0 0", "0 0 0 -1 0 0 0", "0 0 0 0 0 0 0"])
def test_an_identity_viewpoint_stays(viewpoint):
    Path("a.pcd").write_text(
        f"FIELDS x y z\nVIEWPOINT {viewpoint}\nPOINTS 2\nDATA ascii\n1 2 3\n4 5 6"
    )
    assert write_cloud("b.pcd", read_cloud("a.pcd").moved(TRUTH)) == []
    assert f"\nVIEWPOINT {viewpoint}\n" in Path("b.pcd").read_text()
    np.testing.assert_allclose(read_cloud("b.pcd").points[0], TRUTH.apply([1, 2, 3]), atol=1e-6)


def test_the_identity_camera_of_a_ply_stays():
    names = [stem + axis for stem in ("view_p", "x_axis", "y_axis", "z_axis") for axis in "xyz"]
    lines = ["ply", "format ascii 1.0", "element vertex 1", *(f"property float {a}" for a in "xyz")]
    lines += ["element camera 1", *(f"property float {name}" for name in names), "end_header"]
    Path("a.ply").write_text("\n".join([*lines, "1 2 3", "0 0 0 1 0 0 0 1 0 0 0 1"]))
    write_cloud("b.ply", read_cloud("a.ply").moved(TRUTH))
    camera = np.loadtxt(Path("b.ply").read_text().splitlines()[-1:])
    assert camera.tolist() == [0, 0, 0, *np.eye(3).flat]


def printed(points, form):
    return Cloud(np.char.mod(form, points).astype(float))


@pytest.mark.parametrize(
    ("cloud", "size"),
    [
        pytest.param(Cloud(SINGLE.astype("f8")), 4, id="float32 kept as float64"),
        pytest.param(Cloud(SINGLE.astype("f8")).moved(TRUTH), 4, id="the same, moved"),
        pytest.param(printed(POINTS, "%.3f").moved(TRUTH), 4, id="millimetres, moved"),
        pytest.param(printed(POINTS + 2000, "%.3f"), 4, id="millimetres on a site grid"),
        pytest.param(printed(POINTS, "%g"), 4, id="six digits"),
        pytest.param(printed(SINGLE, "%.9g"), 4, id="printed float32"),
        pytest.param(Cloud(POINTS.round(3) + np.pi), 4, id="a grid with an offset, as in LAS"),
        pytest.param(
            printed(POINTS + MAP, "%.3f").moved(Sim3(translation=-MAP)), 4, id="from the map"
        ),
        pytest.param(Cloud(SINGLE + 5000, single=True).moved(RIGID), 4, id="float32, already far"),
        pytest.param(Cloud(POINTS), 8, id="float64"),
        pytest.param(printed(POINTS, "%.9f"), 8, id="nine decimals"),
        pytest.param(Cloud(np.vstack([POINTS.round(1)] * 99 + [POINTS])), 8, id="a fine last part"),
        pytest.param(printed(POINTS + MAP, "%.3f"), 8, id="map coordinates"),
        pytest.param(Cloud(SINGLE, single=True).moved(Sim3(translation=MAP)), 8, id="to the map"),
        pytest.param(Cloud(POINTS.round() + MAP).moved(RIGID), 8, id="round numbers, turned"),
    ],
)
def test_float32_where_it_loses_nothing_and_else_a_warning(cloud, size):
    warnings = write_cloud("a.pcd", cloud)
    assert b"\nSIZE %d %d %d\n" % (size, size, size) in Path("a.pcd").read_bytes()
    assert ["pcl_voxel_grid" in text for text in warnings] == [True] * (size == 8)


@given(st.integers(0, 9), st.integers(0, 7), st.integers(0, 99))
def test_float32_is_chosen_only_if_every_digit_comes_back(decimals, far, seed):
    points = (scene(np.random.default_rng(seed), 200) + 10.0**far).round(decimals)
    comes_back = np.array_equal(points.astype("f4").astype("f8").round(decimals), points)
    suffices = float32_suffices(Cloud(points))
    assert suffices <= comes_back
    assert suffices or far > 3 or decimals + max(far, 1) > 6
