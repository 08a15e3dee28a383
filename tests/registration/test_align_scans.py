"""Clouds without pairs, end to end on simulated scenes, on the CPU and on the GPU."""

import functools
import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import regcli
from helpers import SAMPLES, cli, miss, open3d
from regcli.backends.unpaired.cpu import NumbaScans
from regcli.bench import scenes
from regcli.bench.scenes import World, camera, lidar, random_pose, terrain
from regcli.core.procrustes import Model
from regcli.core.sim3 import Sim3, rotation_about
from regcli.registration.unpaired.pyramid import Scan
from regcli.registration.unpaired.scales import suspected_scales

room = functools.cache(scenes.room_pair)
NUDGE = Sim3(1.0, rotation_about([0.03, -0.04, 0.06]), np.array([0.1, -0.1, 0.05]))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def align(request):
    return functools.partial(regcli.align, device=request.param)


def posed(source, target, truth, seed=0, scale=1.0):
    move = random_pose(seed, scale)
    return move.apply(source), target, truth @ move.inverse()


def solve(align, source, target, truth, within=0.01, **options):
    result = align(source, target, **options)
    assert result.pairing == "none"
    assert miss(result.transform, truth, source) < within
    return result


@pytest.mark.parametrize("seed", range(3))
def test_rooms_and_streets_in_any_pose(align, seed):
    result = solve(align, *posed(*room(seed), seed))
    assert result.scale == 1 and result.converged and not result.warnings
    solve(align, *posed(*scenes.street_pair(seed), seed), within=0.1)


@settings(max_examples=6)
@given(st.integers(0, 10**6), st.floats(-9, 9), st.floats(0, 6))
def test_the_unit_and_the_origin_do_not_matter(seed, unit, distance):
    source, target, truth = posed(*room(1), seed)
    frame = Sim3(10**unit, translation=np.full(3, 10 ** (unit + distance)))
    solve(
        regcli.align,
        frame.apply(source),
        frame.apply(target),
        frame @ truth @ frame.inverse(),
        0.01 * 10**unit,
    )


@pytest.mark.parametrize("scale", [1e-3, 0.1, 10, 1e3])
def test_an_unknown_scale(align, scale):
    solve(align, *posed(*room(1), scale=scale), model="sim3")


def test_an_unknown_scale_between_clouds_of_unequal_extent(align):
    solve(
        align,
        *posed(terrain(8000, 1, size=(0.5, 0.6)), terrain(20000, 2), Sim3(), scale=3),
        0.002,
        model="sim3",
    )


@pytest.mark.parametrize("scale", [1e-3, 1.15, 1.6])
def test_a_rigid_failure_names_the_scale(align, scale):
    with pytest.raises(regcli.AlignmentError) as caught:
        align(*posed(*room(1), scale=scale)[:2])
    said = re.search(r"scale of about (\S+); use --model sim3", str(caught.value))
    assert float(said[1]) == pytest.approx(1 / scale, rel=1e-3)


def test_a_doubtful_rigid_pose_yields_to_a_convincing_scale(align):
    result = align(*posed(*room(1), scale=2)[:2], min_confidence=0.0, force=True)
    assert (result.code, result.confidence) == ("wrong_model", 0)
    assert "scale of about 0.5;" in result.reason


@pytest.mark.parametrize(("factor", "tried"), [(1, 0), (1.5, 1), (0.6, 1), (1000, 8)])
def test_only_clouds_of_different_sizes_are_searched_for_a_scale(factor, tried):
    source, target = (Scan(NumbaScans(), k * terrain(9000, 1)) for k in (factor, 1))
    units = source.unit / target.unit
    scales = suspected_scales(source, target, Model(units, units))
    assert len(scales) == tried
    assert scales[:1] == pytest.approx([units / factor][:tried], rel=0.01)


def test_a_small_error_of_scale_is_a_warning(align):
    (warning,) = align(*posed(*room(1), scale=1.03)[:2]).warnings
    assert "0.97" in warning and "--model sim3" in warning


def test_held_and_bounded_scales(align):
    case = posed(*room(1), scale=4)
    assert solve(align, *case, scale=0.25).scale == 0.25
    assert solve(align, *case, model="scale+se3", within=0.02).settings["scale"] == pytest.approx(
        0.25, 2e-3
    )
    assert solve(align, *case, init=NUDGE @ case[2]).model == "scale+se3"
    with pytest.raises(regcli.AlignmentError, match="widen --scale-range"):
        align(*case[:2], scale_range=(0.8, 1.2))


def test_yaw_only(align):
    assert solve(align, *room(2), yaw_only=True).rotation[2].tolist() == pytest.approx(
        [0, 0, 1], abs=1e-14
    )
    with pytest.raises(regcli.AlignmentError, match="drop --yaw-only"):
        align(*posed(*room(2))[:2], yaw_only=True)


@pytest.mark.parametrize("model", ["se3", "sim3"])
@pytest.mark.parametrize(("method", "within"), [("gicp", 0.01), ("plane", 0.01), ("point", 0.06)])
def test_fine_registration_from_a_start(align, model, method, within):
    source, target, truth = room(0)
    solve(align, source, target, truth, within, init=NUDGE @ truth, model=model, method=method)


def test_a_start_that_leads_nowhere_is_refused(align):
    source, target, truth = room(0)
    with pytest.raises(regcli.AlignmentError, match="use --init auto"):
        align(source, target, init=truth @ Sim3(rotation=rotation_about([0, 0, 1.5])))


def test_noise_clutter_sky_and_unequal_density(align):
    rng, (source, target, truth) = np.random.default_rng(0), scenes.room_pair(1, noise=0.02)
    clutter = rng.uniform(target.min(axis=0), target.max(axis=0), (2000, 3))
    sky = target[::20] * 10 ** rng.uniform(0, 4, (len(target[::20]), 1))
    thinned = source[rng.random(len(source)) < 0.15]
    solve(align, *posed(thinned, np.vstack([target, clutter, sky]), truth), within=0.04)


def test_a_small_scan_in_a_large_map(align):
    small, large = terrain(8000, 2, (1.1, 0.6), (0.4, 0.4)), terrain(200_000, 1, size=(2.5, 2.5))
    solve(align, *posed(small, large, Sim3()), within=0.001)
    solve(align, *posed(large, small, Sim3()), within=0.005)


@pytest.mark.parametrize(
    "cloud", [room(0)[1], np.random.default_rng(0).random((500, 3))], ids=["scan", "cube"]
)
def test_the_same_points_in_another_order_align_exactly(align, cloud):
    solve(align, *posed(np.random.default_rng(0).permutation(cloud), cloud, Sim3()), within=1e-5)


@pytest.mark.parametrize("model", ["se3", "sim3"])
def test_unrelated_scenes_are_refused(align, model):
    with pytest.raises(regcli.AlignmentError, match="unrelated or overlap too little") as caught:
        align(room(0)[0], 8 * terrain(9000, 0), model=model)
    evidence = caught.value.result.evidence
    assert evidence["margin"] < evidence["margin_needed"] and caught.value.result.transform is None


def test_two_corners_of_different_rooms_are_refused(align):
    corners = [
        World.random(0, size, 0).scan((3, 2, 1.5), camera(), 0.7)[0]
        for size in ((7, 5, 3), (6.5, 5.5, 3))
    ]
    with pytest.raises(regcli.AlignmentError, match="ambiguous"):
        align(*posed(corners[0][1:], corners[1], Sim3())[:2])


def test_a_symmetric_room_is_ambiguous_unless_the_clouds_nearly_agree(align):
    source, target, truth = World.random(0, things=0).pair([(3, 2, 1.5), (5, 3, 1.5)], lidar())
    with pytest.raises(regcli.AlignmentError, match="ambiguous: two poses"):
        align(*posed(source, target, truth)[:2])
    solve(align, (NUDGE @ truth).apply(source), target, NUDGE.inverse())


def test_a_corridor_names_its_axis_and_does_not_slide(align):
    *scans, truth = World.random(0, (200, 2.5, 3), 0).pair(
        [(100, 1, 1.5), (101.5, 1.2, 1.5)], lidar()
    )
    source, target = (points[np.linalg.norm(points, axis=1) < 15] for points in scans)
    result = solve(
        align, source, target, truth, init=Sim3(translation=np.array([0, 0.05, 0.05])) @ truth
    )
    assert result.warnings == ["the geometry does not hold a shift along (1, 0, 0)"]
    with pytest.raises(regcli.AlignmentError, match="ambiguous"):
        align(*posed(source, target, truth)[:2])


@pytest.mark.parametrize(("sensor", "thinned"), [(lidar, False), (lidar, True), (camera, False)])
def test_the_ends_of_a_sensors_range_do_not_undo_a_start_in_a_corridor(align, sensor, thinned):
    *scans, truth = World.random(0, (200, 2.5, 3), 0).pair(
        [(100, 1, 1.5), (100.2, 1.1, 1.5)], sensor(), (0.05, 0)
    )
    scans = [points[np.linalg.norm(points, axis=1) < 5] for points in scans]
    if thinned:
        scans = [
            points[np.unique(points // 0.08, axis=0, return_index=True)[1]] for points in scans
        ]
    result = solve(align, *scans, truth, init=truth, pairing="none")
    assert result.evidence["overlap"] > 0.9
    assert result.warnings == ["the geometry does not hold a shift along (1, 0, 0)"]


def test_outlines_draw_a_roof_along_its_ridge(align):
    spacing = (50 * 40 / 5000) ** 0.5  # an outline is no sharper than this
    plans = (np.random.default_rng(k).random((5000 + k, 2)) * (50, 40) for k in (0, 1))
    source, target = (np.c_[plan, 9 - 0.2 * np.abs(plan[:, 1] - 15)] for plan in plans)
    result = solve(
        align, source, target, Sim3(), spacing, init=Sim3(translation=np.array([2.0, 0, 0]))
    )
    assert result.warnings == ["the geometry does not hold a shift along (1, 0, 0)"]


def test_planes_that_nearly_agree_come_out_no_worse(align):
    source, target = (terrain(20000 + k, k, (0.3 * k, 0)) * (1, 1, 0) + (0, 0, 1) for k in (0, 1))
    result = solve(
        align, np.add(source, (0, 0, 0.01)), target, Sim3(translation=np.array([0, 0, -0.01])), 1e-4
    )
    assert [motion["motion"] for motion in result.evidence["unheld"]] == ["shift", "shift", "turn"]


@pytest.mark.parametrize(
    ("cloud", "cause"),
    [
        (np.ones((99, 3)), "coincide"),
        (np.linspace((0, 0, 1), (1, 2, 3), 99), "collinear"),
        (np.eye(3), "too few"),
    ],
)
def test_clouds_with_no_shape(align, cloud, cause):
    with pytest.raises(regcli.AlignmentError, match=cause):
        align(cloud, room(0)[1])


def test_a_rerun_gives_the_same_bits_on_any_number_of_threads(align, monkeypatch):
    first = align(*room(0)[:2])
    monkeypatch.setenv("REGCLI_THREADS", "3")
    assert align(*room(0)[:2]).matrix.tolist() == first.matrix.tolist()


@pytest.mark.gpu
def test_the_gpu_agrees_with_the_cpu_and_takes_tensors():
    torch, (source, target, _) = pytest.importorskip("torch"), room(0)
    on_gpu = regcli.align(torch.from_numpy(source).cuda(), torch.from_numpy(target).cuda())
    assert on_gpu.backend == "triton"
    assert (
        miss(on_gpu.transform, regcli.align(source, target, device="cpu").transform, source) < 1e-3
    )


def test_fitness_and_information_are_open3ds():
    o3d, frame = open3d(), Sim3(translation=np.array([500.0, -300.0, 20.0]))
    source, target = (frame.apply(points) for points in room(0)[:2])
    result, steps = regcli.align(source, target, max_distance=0.04), o3d.pipelines.registration
    arguments = (
        *(o3d.geometry.PointCloud(o3d.utility.Vector3dVector(p)) for p in (source, target)),
        0.04,
        result.matrix,
    )
    theirs = steps.evaluate_registration(*arguments)
    assert (result.fitness, result.residuals.inlier_rmse) == pytest.approx(
        (theirs.fitness, theirs.inlier_rmse), 2e-4
    )
    np.testing.assert_allclose(
        result.information, steps.get_information_matrix_from_point_clouds(*arguments), 1e-3
    )


def test_every_row_is_accounted_for(align):
    source, target, _ = room(0)
    source = np.vstack([np.zeros((3, 3)), np.full((2, 3), np.nan), source])
    result = align(source, target, residuals=True, voxel=0.05)
    assert result.dropped == {
        "non_finite": 2,
        "no_return": 3,
        "no_neighbour": len(source) - 5 - result.pairs,
    }
    found = result.point_residuals[np.isfinite(result.point_residuals)]
    assert len(found) == result.pairs == sum(result.residuals.histogram.counts)
    assert result.residuals.median == pytest.approx(np.median(found))
    assert result.settings["voxel"] == pytest.approx(0.05)


def test_the_command_on_the_unpaired_sample():
    run = cli("align", SAMPLES / "scan_a.ply", SAMPLES / "scan_b.ply", "--json")
    report, points = json.loads(run.stdout), regcli.read_cloud(SAMPLES / "scan_a.ply").points
    assert (
        miss(
            Sim3.from_matrix(report["matrix"]),
            regcli.read_transform(SAMPLES / "scan_truth.txt"),
            points,
        )
        < 0.01
    )
    assert (
        report["pairing"] == "none"
        and np.shape(report["information"]) == (6, 6)
        and "fitness" in run.stderr
    )
    assert {"matches", "poses", "agreeing"} < set(report["evidence"]["levels"][0])
    assert {"thin", "describe", "match", "group", "verify", "fine"} < set(report["timings"])


def test_more_points_than_a_grid_can_number_are_refused_before_any_is_read():
    endless = np.broadcast_to(np.ones(3, "f4"), (1 << 31, 3))
    with pytest.raises(regcli.InputError, match="under 2,000,000,000 points"):
        regcli.align(endless, endless[:1000], pairing="none", device="cpu")
