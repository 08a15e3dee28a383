import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.linalg import expm
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from helpers import cli, miss, open3d
from regcli.bench import scenes
from regcli.core.errors import InputError
from regcli.core.options import Options
from regcli.core.sim3 import Sim3, skew
from regcli.core.stages import Stages
from regcli.core.voxels import VoxelFilter
from regcli.io import graphs
from regcli.io.clouds import read_cloud
from regcli.io.hints import Hints
from regcli.io.scan_poses import read_scan_poses
from regcli.jobs.merge import workers
from regcli.jobs.merge.links import Attempt, ScanCache, Setup
from regcli.jobs.merge.plan import Plan
from regcli.jobs.merge.route import find_poses
from regcli.jobs.merge.run import MergeJob, run_merge

EYES = [(1.0, 2.0, 2.1), (0.7, 3.1, 1.9), (1.3, 3.6, 2.2), (1.4, 2.5, 2.0)]


def save_scans(folder, clouds):
    paths = [str(folder / f"{k}.npy") for k in range(len(clouds))]
    for path, points in zip(paths, clouds, strict=True):
        np.save(path, points)
    return paths


def scan_room(image_sizes):
    """A scan from each of `EYES`: the clouds, and the sensor's poses."""
    world = scenes.World.random(0)
    scans = [
        world.scan(EYES[k], scenes.camera(*size), 0.4 - 0.2 * k, seed=k)
        for k, size in enumerate(image_sizes)
    ]
    return [points for points, _ in scans], [pose for _, pose in scans]


@pytest.fixture(scope="module")
def room(tmp_path_factory):
    folder = tmp_path_factory.mktemp("room")
    clouds, poses = scan_room([(90, 64)] * 4)
    truth = [poses[0].inverse() @ pose for pose in poses]
    paths = save_scans(folder, clouds)
    return SimpleNamespace(folder=folder, paths=paths, points=clouds, truth=truth)


@pytest.fixture(scope="module")
def run(room):
    out = room.folder / "out"
    pictures = "--report", out / "map.html", "--plot", out / "map.png"
    done = cli("merge", *room.paths, "-o", out, "--thin", "0.1", "--device", "cpu", *pictures)
    assert done.returncode == 0, done.stderr
    report = json.loads((out / "report.json").read_text())
    poses = np.array(report["poses"])
    return SimpleNamespace(stdout=done.stdout, report=report, poses=poses, out=out)


def test_the_poses_are_right_in_every_file(room, run):
    for pose, truth, points in zip(run.poses, room.truth, room.points, strict=True):
        assert miss(Sim3.from_matrix(pose), truth, points) < 0.03
    assert np.array_equal(np.array(run.stdout.split(), float).reshape(-1, 4, 4), run.poses)
    for name in ("poses.npy", "poses.txt", "report.json"):
        stored = read_scan_poses(run.out / name, 4, False)
        assert np.allclose([pose.matrix for pose in stored], run.poses)
    assert any(edge["kind"] == "loop" and edge["status"] == "kept" for edge in run.report["edges"])
    assert run.report["descriptor_sets"] == 4 < run.report["pairs_tried"]


def test_the_page_and_the_plot_are_written(run):
    assert "<h1>Merged" in (run.out / "map.html").read_text()
    assert {"page", "plot"} <= set(run.report["files"])


def test_downsampling_keeps_the_first_point_of_each_voxel():
    points = np.array([[1.5, 0, 0], [0.1, 0, 0], [1.9, 0, 0], [-0.1, 0, 0], [0.6, 0, 0]])
    assert VoxelFilter(1.0).passing(points).tolist() == [0, 1, 4]


def test_thinning_a_stream_equals_thinning_it_whole():
    points = np.random.default_rng(0).normal(0, 3, (20_000, 3))
    _, firsts = np.unique(np.floor((points - points[0]) / 0.7), axis=0, return_index=True)
    thinning = VoxelFilter(0.7)
    parts = np.split(np.arange(len(points)), [0, 5, 5, *range(100, 20_000, 777)])
    kept = np.concatenate([rows[thinning.passing(points[rows])] for rows in parts])
    assert kept.tolist() == sorted(firsts)


def test_the_downsampled_cloud_covers_every_scan(room, run):
    cloud = read_cloud(run.out / "merged.ply")
    every = np.concatenate(
        [truth.apply(points) for truth, points in zip(room.truth, room.points, strict=True)]
    )
    assert len(cloud) < len(every) / 2 and set(cloud.fields["scan"]) == {0, 1, 2, 3}
    assert KDTree(cloud.points).query(every)[0].max() < 0.1 * 3**0.5 + 0.03


def test_open3d_reads_the_graph_and_finds_it_solved(run):
    o3d = open3d()
    reg = o3d.pipelines.registration
    graph = o3d.io.read_pose_graph(str(run.out / "graph.json"))
    assert np.allclose([node.pose for node in graph.nodes], run.poses)
    assert len(graph.edges) == sum(edge["status"] == "kept" for edge in run.report["edges"])
    method = reg.GlobalOptimizationLevenbergMarquardt()
    option = reg.GlobalOptimizationOption(reference_node=0)
    reg.global_optimization(graph, method, reg.GlobalOptimizationConvergenceCriteria(), option)
    assert np.allclose([node.pose for node in graph.nodes], run.poses, atol=5e-3)


def exp_sim3(v):
    return expm(np.block([[skew(v[:3]) + v[6] * np.eye(3), v[3:6, None]], [np.zeros((1, 4))]]))


def from_quaternion(v):
    return np.block([[Rotation.from_quat(v[3:7]).as_matrix(), v[:3, None]], [np.eye(4)[3:]]])


@pytest.mark.parametrize("scaled", [False, True])
def test_the_g2o_cost_is_the_points_squared_motion(scaled):
    rng = np.random.default_rng(0)
    matrix = exp_sim3 if scaled else from_quaternion
    size = 7 if scaled else 6
    poses = {k: scenes.random_pose(k, 1 + 0.3 * k if scaled else 1.0) for k in (0, 2)}
    move = poses[0].inverse() @ poses[2]
    points = rng.normal(3, 1, (40, 3))
    jacobians = [np.hstack([-skew(point), np.eye(3)]) for point in points]
    information = sum(jacobian.T @ jacobian for jacobian in jacobians)
    constraint = graphs.Constraint(2, 0, move, information, False)
    text = graphs.encode_g2o(poses, [constraint], scaled).decode()
    _, vertex, fix, edge = [line.split() for line in text.splitlines()]
    assert fix == ["FIX", "0"] and edge[1:3] == ["0", "2"] and len(vertex) == (13 if scaled else 9)
    assert np.allclose(matrix(np.array(vertex[2:9], float)), poses[2].matrix)
    assert np.allclose(matrix(np.array(edge[3:10], float)), move.matrix)
    upper = np.zeros((size, size))
    upper[np.triu_indices(size)] = edge[10:]
    error = rng.normal(0, 1e-5, size)
    cost = error @ (upper + np.triu(upper, 1).T) @ error
    moved = (move @ Sim3.from_matrix(matrix(np.append(error, 1))) @ move.inverse()).apply(points)
    assert cost == pytest.approx(np.square(moved - points).sum(), rel=1e-3)


def test_a_stranger_is_named_and_nothing_is_written(room, tmp_path):
    stranger = tmp_path / "hills.npy"
    np.save(stranger, 6 * scenes.terrain(3000, 0))
    done = cli("merge", room.paths[0], stranger, room.paths[1], "-o", tmp_path / "out")
    assert (done.returncode, done.stdout) == (3, "")
    assert f"could not attach {stranger} " in done.stderr
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["report.json"]
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["poses"][1] is None and report["groups"] == [[0, 2], [1]]
    assert np.allclose(report["group_poses"][1:], [np.eye(4), report["poses"][2]])
    assert miss(Sim3.from_matrix(report["poses"][2]), room.truth[1], room.points[1]) < 0.03


def test_a_forced_job_writes_the_attached_scans_and_prints_nothing(room, tmp_path, capsys):
    line = str(tmp_path / "line.npy")
    np.save(line, np.outer(np.arange(500.0), [1, 2, 3]))
    done = run_merge(MergeJob([*room.paths[:2], line], str(tmp_path / "out"), force=True))
    assert (done.report["status"], done.report["unattached"]) == ("failed", [line])
    assert np.isnan(done.matrices).all(axis=(1, 2)).tolist() == [False, False, True]
    np.testing.assert_array_equal(np.load(done.report["files"]["poses"]), done.matrices)
    assert set(read_cloud(done.report["files"]["cloud"]).fields["scan"]) == {0, 1}
    assert done.summary.startswith("2 of 3 scans attached")
    assert capsys.readouterr().out == ""


def test_scales_and_far_origins_from_rough_poses(room, tmp_path):
    frames = [Sim3(scale, translation=np.array([5e5, 4e6, 0])) for scale in (1.0, 2.0, 0.5)]
    clouds = [frame.apply(room.points[k]) for k, frame in enumerate(frames)]
    truth = [frames[0] @ room.truth[k] @ frame.inverse() for k, frame in enumerate(frames)]
    rough = [Sim3(translation=np.full(3, 0.05 * k)) @ pose for k, pose in enumerate(truth)]
    plan = Plan(save_scans(tmp_path, clouds), Options(model="sim3"), start=rough, loops=0)
    merged = find_poses(plan, Stages())
    assert max(map(miss, merged.poses, truth, clouds)) < 0.03


def test_scans_of_unlike_sizes_are_described_once(room, tmp_path):
    clouds, _ = scan_room([(170, 120), (80, 56), (170, 120), (90, 64)])
    merged = find_poses(Plan(save_scans(tmp_path, clouds), Options(model="se3")), Stages())
    assert merged.descriptor_sets == 4
    assert max(map(miss, merged.poses, room.truth, room.points)) < 0.03


def test_a_loop_from_a_bad_start_is_recovered_and_a_false_one_costs_no_descriptors(room, tmp_path):
    other, _ = scenes.World.random(5).scan((7.5, 3.0, 2.0), scenes.camera(90, 64), 2.5, seed=0)
    stranger = str(tmp_path / "other.npy")
    np.save(stranger, other)
    options = Options(model="se3").for_pairing("none")
    setup = Setup("", (*room.paths[:2], stranger), Hints(), options)

    def job(setup, map_scans):
        sizes = map_scans(setup, ScanCache.size, [0, 1, 2])
        setup = replace(setup, shared_voxel=max(size.voxel for size in sizes))
        map_scans(setup, ScanCache.summarise, [0, 1, 2])
        attempts = [Attempt(k, 0, "loop", scenes.random_pose(1)) for k in (1, 2)]
        return map_scans(setup, ScanCache.register, attempts)

    drifted, false = workers.run_here(job, setup, print, print)
    assert miss(drifted.transform, room.truth[1], room.points[1]) < 0.03
    assert false.transform is None and drifted.described == false.described == 0


def test_in_a_bare_corridor_the_poses_decide_and_not_the_outlines(tmp_path):
    """The sensor sees as far ahead from each place, so the two scans have one outline."""
    paths = [str(tmp_path / f"{k}.npy") for k in range(2)]
    turned = scenes.random_pose(3)
    for k, path in enumerate(paths):
        rng = np.random.default_rng(k)
        walls = np.column_stack([rng.uniform(-1, 1, 6000), rng.choice([-1.0, 1.0], 6000)])
        points = np.column_stack([rng.uniform(-6, 6, 6000), rng.permuted(walls, axis=1) * [1, 1.4]])
        points += rng.normal(0, 0.003, points.shape)
        np.save(path, turned.inverse().apply(points) if k else points)
    walked = Sim3(translation=np.array([0.4, 0, 0])) @ turned
    merged = find_poses(Plan(paths, Options(model="se3"), start=[Sim3(), walked]), Stages())
    assert miss(merged.poses[1], walked, np.load(paths[1])) < 0.01
    assert "--poses decided" in merged.warnings[0]
    hessian, frame = merged.links[0].stiffness
    weakest = (walked @ frame).rotation @ np.linalg.eigh(hessian[3:6, 3:6])[1][:, 0]
    assert abs(weakest[0]) > 0.999
    assert find_poses(Plan(paths, Options(model="se3")), Stages()).poses[1] is None


@pytest.mark.gpu
def test_the_gpu_agrees_with_the_cpu(room, run):
    merged = find_poses(Plan(room.paths, Options(model="se3", device="cuda")), Stages())
    assert merged.sizes[0].backend == "triton" and merged.groups == [[0, 1, 2, 3]]
    assert max(map(miss, merged.poses, map(Sim3.from_matrix, run.poses), room.points)) < 0.005


def test_workers_give_the_same_poses(room, run):
    pytest.importorskip("distributed")
    merged = find_poses(
        Plan(room.paths, Options(model="se3", device="cpu")), Stages(), worker_count=1
    )
    assert np.allclose([pose.matrix for pose in merged.poses], run.poses, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1 0 0 0 0 1 0 0 0 0 1 0\n", "1 poses for 2 scans"),
        ("1 0 0 0 0 1 0 0 0 0 1 0\n2 0 0 0 0 2 0 0 0 0 2 0\n", "--model sim3"),
        ('{"poses": [null, null]}', "scan 0: it is missing"),
        ('{"matrix": 1}', "under 'poses'"),
    ],
)
def test_bad_poses_are_refused(tmp_path, content, cause):
    (tmp_path / "poses").write_text(content)
    with pytest.raises(InputError, match=cause):
        read_scan_poses(tmp_path / "poses", 2, False)


def test_tum_poses_are_read(tmp_path):
    (tmp_path / "poses.txt").write_text("0.0 0 0 0 0 0 0 1\n0.1 1 2 3 0 0 1 0\n")
    _, second = read_scan_poses(tmp_path / "poses.txt", 2, False)
    assert np.allclose(second.apply([1, 0, 0]), [0, 2, 3])


def test_an_input_is_never_overwritten(room, run):
    done = cli("merge", room.paths[0], run.out / "merged.ply", "-o", run.out)
    assert done.returncode == 2 and "also an input" in done.stderr
