"""`crop`, `range` and `thin` on reading, against plain NumPy and the formats' own libraries."""

import tracemalloc

import laspy
import numpy as np
import pytest

import regcli
from regcli import Cloud, InputError, read_cloud
from regcli.core.sim3 import Sim3
from regcli.io.hints import Hints
from regcli.io.las import laz
from regcli.io.subsets import subset
from regcli.jobs.rewrite import rewrite_cloud

INF = np.inf
EAST = (0.5, -INF, -INF, INF, INF, INF)
STRIP = np.array([[x, y, 0.0] for x in range(3) for y in range(2)])  # two squares in a row


def expected_rows(points, crop, range, thin):
    distances = np.linalg.norm(points, axis=1)
    inside = ((points >= crop[:3]) & (points <= crop[3:])).all(axis=1)
    rows = np.flatnonzero(inside & (distances >= range[0]) & (distances <= range[1]))
    return np.sort(rows[np.unique(np.floor(points[rows] / thin), axis=0, return_index=True)[1]])


def convert(source, out, transform=None, **filters):
    hints = Hints(**filters)
    return rewrite_cloud(str(source), str(out), None, None, transform, False, str, hints)


def las_file(path, count):
    rng = np.random.default_rng(0)
    header = laspy.LasHeader(point_format=7, version="1.4")
    header.scales, header.offsets = np.full(3, 0.001), np.zeros(3)
    header.add_extra_dim(laspy.ExtraBytesParams("height", "f4"))
    header.vlrs.append(laspy.VLR("survey", 7, record_data=b"kept"))
    las = laspy.LasData(header)
    las.x, las.y, las.z = rng.uniform(-10, 10, (3, count))
    las.red, las.gps_time = rng.integers(0, 256, count) * 256, np.arange(count)
    las.height, las.classification = rng.random(count), np.where(las.x < 0, 2, 0)
    las.write(path)
    return laspy.read(path)


@pytest.mark.parametrize("seed, suffix", [*enumerate(["ply", "pcd", "npz", "csv", "las", "laz"])])
def test_the_filters_act_in_order_and_keep_the_fields(tmp_path, seed, suffix):
    rng = np.random.default_rng(seed)
    path, out = tmp_path / f"in.{suffix}", tmp_path / f"out.{suffix}"
    fields = {"label": np.arange(3000, dtype="i4"), "heat": rng.random(3000, "f4")}
    regcli.write_cloud(path, Cloud(rng.normal(0, 3, (3000, 3)).astype("f4"), fields, single=True))
    filters = {"crop": (*rng.uniform(-5, -1, 3), 4, INF, 3), "range": (1, 6), "thin": 0.7}
    whole = read_cloud(path)
    rows = expected_rows(whole.points.astype(float), **filters)

    report = convert(path, out, **filters)
    part = read_cloud(out)
    assert (report["points"], report["filtered"], report["warnings"]) == (
        len(rows),
        3000 - len(rows),
        [],
    )
    assert np.array_equal(part.points, whole.points[rows])
    assert part.fields.keys() == whole.fields.keys()
    assert all(np.array_equal(part.fields[name], whole.fields[name][rows]) for name in fields)


@pytest.mark.parametrize("suffix", ["npy", "las", "laz"])
def test_a_voxel_gets_one_point_across_blocks(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(laz, "_CHUNKS_PER_PART", 2)
    path = tmp_path / f"in.{suffix}"
    regcli.write_cloud(path, np.random.default_rng(0).normal(0, 2, (270_000, 3)))
    points = read_cloud(path).points
    rows = expected_rows(points, (1.5, *EAST[1:]), (0, INF), 0.5)
    assert rows[-1] > 1 << 18
    assert np.array_equal(read_cloud(path, crop=(1.5, *EAST[1:]), thin=0.5).points, points[rows])


@pytest.mark.parametrize("suffix", ["las", "laz"])
def test_las_records_stay_byte_for_byte(tmp_path, suffix):
    path, out = tmp_path / f"in.{suffix}", tmp_path / f"out.{suffix}"
    las = las_file(path, 500)
    east = np.asarray(las.x) >= 0.5
    convert(path, out, crop=EAST)
    regcli.write_cloud(tmp_path / "masked.las", read_cloud(path), keep=east)
    for part in map(laspy.read, (out, tmp_path / "masked.las")):
        assert part.points.array.tobytes() == las.points.array[east].tobytes()
        assert part.header.mins[0] == np.min(part.x) and part.header.point_count == east.sum()
        assert part.header.vlrs.get_by_id("survey")[0].record_data == b"kept"
    assert not read_cloud(path, crop=EAST).fields["classification"].any()  # in use further west


@pytest.mark.parametrize("suffix", ["ply", "pcd", "las"])
def test_memory_follows_the_output(tmp_path, suffix):
    peaks = []
    for count in (600_000, 1_800_000):
        path = tmp_path / f"{count}.{suffix}"
        regcli.write_cloud(path, np.random.default_rng(0).random((count, 3), "f4"))
        tracemalloc.start()
        convert(path, tmp_path / f"out.{suffix}", range=(0, 0.1))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 1_000_000


@pytest.mark.parametrize("suffix", ["ply", "las", "xyz"])
def test_a_point_saved_on_a_bound_is_inside(tmp_path, suffix):
    path = tmp_path / f"in.{suffix}"
    points = np.arange(1, 100)[:, None] * np.ones(3) / 10
    regcli.write_cloud(path, points.astype("f4" if suffix == "ply" else "f8"))
    for value in points[::7, 0]:
        assert len(read_cloud(path, crop=[value] * 6)) == 1


def test_an_organised_pcd_becomes_a_list_without_nan(tmp_path):
    points = STRIP.reshape(2, 3, 3).astype("f4")
    points[1, 2] = np.nan
    regcli.write_cloud(tmp_path / "in.pcd", points)
    convert(tmp_path / "in.pcd", tmp_path / "out.pcd", crop=EAST)
    assert b"WIDTH 3\nHEIGHT 1\n" in (tmp_path / "out.pcd").read_bytes()


def test_apply_filters_before_it_moves(tmp_path):
    np.save(tmp_path / "in.npy", STRIP)
    np.savetxt(tmp_path / "t.txt", Sim3(translation=np.array([-9.0, 0, 0])).matrix)
    convert(tmp_path / "in.npy", tmp_path / "out.npy", str(tmp_path / "t.txt"), crop=EAST)
    assert np.array_equal(np.load(tmp_path / "out.npy"), STRIP[2:] - (9, 0, 0))


VERTICES = "".join(f"{x:g} {y:g} 0\n" for x, y, _ in STRIP)
PLY_START = "ply\nformat ascii 1.0\nelement vertex 6\n" + "".join(
    f"property float {axis}\n" for axis in "xyz"
)
CORNERS = "property list uchar int vertex_indices\n"
MESHES = {
    "colours.ply": (
        f"{PLY_START}element face 2\n{CORNERS}property uchar red\nelement edge 2\n"
        f"property int vertex1\nproperty int vertex2\nend_header\n{VERTICES}"
        "4 0 2 3 1 10\n4 2 4 5 3 20\n0 2\n3 5\n",
        "4 0 2 3 1 20\n1 3\n",
    ),
    "strips.ply": (
        f"{PLY_START}element tristrips 1\n{CORNERS}end_header\n{VERTICES}6 0 1 2 3 4 5\n",
        "3 0 1 2\n3 2 1 3\n",
    ),
    "colours.off": (
        f"OFF\n6 2 0\n{VERTICES}4 0 2 3 1 1 0 0\n4 2 4 5 3 0 1 0\n",
        "\n4 0 2 3 1 0 1 0\n",
    ),
    "textured.obj": (
        "".join(f"v {line}\n" for line in VERTICES.splitlines())
        + "vt 0 0\nvt 1 1\nf 1/1 3/1 4/1 2/1\nusemtl tile\nf 3/2 -2/2 -1/2 4/1\nl 1 3\nl 3 5\n",
        "vt 1 1\nusemtl tile\nf 1/2 3/2 4/2 2/1\nl 1 3\n",
    ),
}


@pytest.mark.parametrize("name", MESHES)
def test_faces_that_keep_their_corners_keep_their_own_values(tmp_path, name):
    text, ending = MESHES[name]
    (tmp_path / name).write_text(text)
    report = convert(tmp_path / name, tmp_path / f"out_{name}", crop=EAST)
    assert (tmp_path / f"out_{name}").read_text().endswith(ending)
    assert len(report["warnings"]) == 1 and "faces are left out" in report["warnings"][0]


@pytest.mark.parametrize("suffix", ["ply", "obj", "off", "stl", "glb"])
def test_a_cropped_mesh_has_the_same_triangles(tmp_path, suffix):
    path, out = tmp_path / f"in.{suffix}", tmp_path / f"out.{suffix}"
    triangles = np.array([[0, 2, 3], [2, 4, 5], [0, 3, 1], [2, 5, 3]])
    normals = dict(zip(["nx", "ny", "nz"], np.eye(3, dtype="f4")[np.arange(6) % 3].T, strict=True))
    regcli.write_cloud(path, Cloud(STRIP, normals, faces=triangles))
    convert(path, out, crop=EAST)
    part = read_cloud(out)
    assert np.array_equal(part.points[part.faces], STRIP[triangles[1::2]])
    if suffix in ("ply", "obj", "off"):
        assert np.array_equal(part.fields["nx"], normals["nx"][2:])
    if suffix != "stl":
        convert(path, out, range=(2, 3))
        assert len(read_cloud(out)) == 2 and read_cloud(out).faces is None


def test_a_range_grid_keeps_its_cells(tmp_path):
    cells = "".join(f"1 {row}\n" for row in range(6))
    path = tmp_path / "in.ply"
    path.write_text(f"{PLY_START}element range_grid 6\n{CORNERS}end_header\n{VERTICES}{cells}")
    regcli.write_cloud(path, subset(read_cloud(path), np.array([1, 4])))
    assert path.read_text().endswith("0\n1 0\n0\n0\n1 1\n0\n")


@pytest.mark.parametrize(
    "filters, message",
    [
        ({"crop": (0, 1, 0, 1, 0, 1)}, r"YMIN \(1\) is above YMAX \(0\)"),
        ({"crop": (0, 1, 2)}, "needs the numbers XMIN"),
        ({"range": (0, np.nan)}, "needs the numbers MIN MAX"),
        ({"range": (3, 1)}, "0 <= MIN <= MAX"),
        ({"thin": 0}, "--thin must be a positive number"),
        ({"crop": (5, 5, 5, 6, 6, 6)}, "no point is left after --crop; .* from 0 0 0 to 2 1 0"),
        ({"range": (5, 6)}, "0 to 2.23607 from the origin"),
    ],
)
def test_bad_filters_write_nothing(tmp_path, filters, message):
    np.save(tmp_path / "in.npy", STRIP)
    with pytest.raises(InputError, match=message):
        convert(tmp_path / "in.npy", tmp_path / "out.ply", **filters)
    assert not (tmp_path / "out.ply").exists()


def test_a_trajectory_is_not_filtered_silently(tmp_path):
    (tmp_path / "in.tum").write_text("".join(f"{t} {t} 0 0 0 0 0 1\n" for t in range(9)))
    with pytest.raises(InputError, match="--thin can filter a cloud, and not a trajectory"):
        convert(tmp_path / "in.tum", tmp_path / "out.tum", thin=1)
