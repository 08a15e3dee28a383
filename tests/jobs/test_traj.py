"""Aligning trajectories: against evo, against planted faults, and by the manual's recipes."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import ROOT, SAMPLES, SHARED, TRUTH, cli, miss
from regcli.core.errors import InputError
from regcli.core.options import Options
from regcli.core.sim3 import Sim3, rotation_about
from regcli.core.stages import Stages
from regcli.core.trajectory import Trajectory
from regcli.io.trajectories import read_trajectory
from regcli.jobs.traj.association import associate_by_time
from regcli.jobs.traj.comparison import compare
from regcli.jobs.traj.options import TimeOptions
from regcli.jobs.traj.run import run as run_job
from rigs import MOUNT, compared, located

FILES = SAMPLES / "traj_estimate.txt", SAMPLES / "traj_reference.txt"
REAL = SHARED / "real" / "trajectories"
PAIRS = {
    "sample": FILES,
    "fr1_mono": (REAL / "freiburg1_xyz-ORB_kf_mono.txt", REAL / "freiburg1_xyz-groundtruth.txt"),
    "fr1_rgbd": (REAL / "freiburg1_xyz-rgbdslam.txt", REAL / "freiburg1_xyz-groundtruth.txt"),
    "euroc": (REAL / "V102.txt", REAL / "V102_groundtruth.csv"),
}
ESTIMATE, REFERENCE = map(read_trajectory, FILES)
SEARCH = TimeOptions("auto")


@pytest.fixture(params=PAIRS, scope="module")
def case(request):
    paths = PAIRS[request.param]
    if not paths[0].exists():
        pytest.skip("the real trajectories are not here")
    return paths, *map(read_trajectory, paths)


def run(estimate, reference=REFERENCE, time_options=None, **options):
    options = Options(**{"loss": "l2", "scale_rule": "umeyama", "device": "numpy"} | options)
    return compare(estimate, reference, options, time_options or TimeOptions(), Stages())


def path(positions):
    return Trajectory(
        positions, np.tile(np.eye(3), (len(positions), 1, 1)), np.arange(len(positions)) / 20
    )


def spoiled(poses, seed=0):
    """A tenth of the poses are thrown about seven radii away."""
    rng = np.random.default_rng(seed)
    positions = poses.positions.copy()
    rows = rng.choice(len(poses), len(poses) // 10, replace=False)
    positions[rows] += rng.normal(0, 4 * np.linalg.norm(positions.std(axis=0)), (len(rows), 3))
    return replace(poses, positions=positions)


def warned(found, words):
    return any(words in warning for warning in found.result.warnings)


@pytest.mark.parametrize("model", ["sim3", "se3"])
def test_every_figure_is_evos(case, model):
    pytest.importorskip("evo")
    from evo.core import metrics, sync
    from evo.tools import file_interface as files

    paths, estimate, reference = case
    found = run(estimate, reference, TimeOptions(0.003, rpe_delta=3), model=model)
    read_reference = files.read_tum_trajectory_file
    if paths[1].suffix == ".csv":
        read_reference = files.read_euroc_csv_trajectory
    truth, moved = sync.associate_trajectories(
        read_reference(paths[1]), files.read_tum_trajectory_file(paths[0]), offset_2=0.003
    )
    scale = moved.align(truth, correct_scale=model == "sim3")[2]
    assert (found.result.pairs, found.result.scale) == (moved.num_poses, pytest.approx(scale, 1e-9))
    kinds = metrics.PoseRelation
    for part, relation in (
        ("translation", kinds.translation_part),
        ("rotation_degrees", kinds.rotation_angle_deg),
    ):
        pairs = ((found.ate, metrics.APE(relation)), (found.rpe, metrics.RPE(relation, 3)))
        for ours, metric in pairs:
            metric.process_data((truth, moved))
            assert ours[part] == pytest.approx(metric.get_all_statistics(), 1e-6)


STAMPS = st.lists(st.integers(0, 60), min_size=1, max_size=20, unique=True).map(
    lambda t: np.sort(t) / 4
)


@given(STAMPS, STAMPS, st.sampled_from([0, 0.25, 1]), st.sampled_from([0, -0.5, 2]))
def test_association_is_brute_force(first, second, limit, offset):
    gaps = np.abs(first[:, None] + offset - second)
    if len(first) > len(second):
        due = [(i, j) for j, i in enumerate(gaps.argmin(axis=0))]
    else:
        due = list(enumerate(gaps.argmin(axis=1)))
    found = zip(*associate_by_time(first, second, limit, offset), strict=True)
    assert list(found) == [pair for pair in due if gaps[pair] <= limit]


def test_outliers_are_survived_and_told_of(case):
    _, estimate, reference = case
    clean = run(estimate, reference)
    plain = run(spoiled(estimate), reference)
    robust = [run(spoiled(estimate, seed), reference, loss="auto").result for seed in range(5)]
    worst = max(abs(each.scale / clean.result.scale - 1) for each in robust)
    kept = plain.result.scale / clean.result.scale
    print(f"\nscale kept by l2: {kept:.2f}; auto is off by at most {worst:.2%}")
    assert clean.result.ok and not clean.result.warnings
    assert all(each.ok for each in robust) and worst < 0.01
    assert plain.result.scale < 0.5 * clean.result.scale and warned(plain, "--loss auto")


def test_a_clock_offset_is_found_and_told_of(case):
    _, estimate, reference = case
    late = estimate.delayed(0.2)
    own = run(estimate, reference, SEARCH)
    found = run(late, reference, SEARCH)
    plain = run(late, reference)
    print(
        f"\nown offset {own.time_offset:.4f}; with 0.2 s planted {found.time_offset:.4f}; "
        f"ATE {plain.result.residuals.rmse:.4f} to {found.result.residuals.rmse:.4f}"
    )
    assert found.result.ok and abs(found.time_offset - own.time_offset + 0.2) < 0.001
    assert warned(plain, "--time-offset auto")
    assert abs(found.time_offset + 0.2) < 0.01


@pytest.mark.parametrize("delay", [-0.37, 3.0, -1.7e9])
def test_any_offset_is_found_among_outliers_and_either_way_round(delay):
    late = spoiled(ESTIMATE).delayed(delay)
    forward = run(late, REFERENCE, SEARCH, loss="auto")
    backward = run(REFERENCE, late, SEARCH, loss="auto")
    assert forward.time_offset == pytest.approx(-delay, abs=0.005)
    assert backward.time_offset == pytest.approx(delay, abs=0.005)


def drifting(seed, lever=0.3):
    """The reference at a fifth of its rate, as odometry from another sensor on the same rig."""
    rng = np.random.default_rng(seed)
    poses = REFERENCE.rows(np.arange(0, len(REFERENCE), 5))
    turns = rng.normal(0, 0.003, (len(poses), 3)).cumsum(axis=0)
    drift = np.array([rotation_about(turn) for turn in turns])
    sensor = poses.positions + lever * poses.rotations[:, :, 0]
    steps = np.diff(sensor, axis=0, prepend=poses.positions[:1])
    steps = np.einsum("nij,nj->ni", drift, steps) + rng.normal(0, 0.004, steps.shape)
    rotations = drift @ poses.rotations @ rotation_about([1, 0.5, 0])
    return Trajectory(steps.cumsum(axis=0), rotations, poses.stamps).moved(TRUTH)


def test_drift_and_a_lever_arm_do_not_pull_the_offset():
    for seed in range(7):
        found = run(drifting(seed).delayed(0.2), time_options=SEARCH)
        assert found.result.ok and found.time_offset == pytest.approx(-0.2, abs=0.005)


@pytest.mark.parametrize("kind", ["constant", "missing", "shuffled", "inverted"])
def test_rotations_that_mean_nothing_do_not_pull_the_offset(kind):
    own = ESTIMATE.rotations
    rotations = {
        "constant": 0 * own + np.eye(3),
        "missing": np.nan * own,
        "inverted": own.swapaxes(1, 2),
        "shuffled": np.random.default_rng(0).permutation(own),
    }
    found = run(replace(ESTIMATE, rotations=rotations[kind]).delayed(0.2), time_options=SEARCH)
    assert found.result.ok and found.time_offset == pytest.approx(-0.2, abs=0.002)


def test_a_long_standstill_does_not_hide_the_offset():
    standstill = np.repeat(REFERENCE.positions[:1], 3000, axis=0)
    waiting = path(np.vstack([standstill, REFERENCE.positions]))
    noise = np.random.default_rng(0).normal(0, 0.005, waiting.positions.shape)
    found = run(waiting.moved(TRUTH).delayed(0.2), path(waiting.positions + noise), SEARCH)
    assert found.result.ok and found.time_offset == pytest.approx(-0.2, abs=0.002)


def test_an_offset_that_the_motion_leaves_open_is_refused():
    t = np.arange(400) / 40
    circle = path(np.column_stack([np.cos(t), np.sin(t), 0 * t]))
    ambiguous = run(circle.moved(TRUTH), circle, SEARCH).result
    assert "does not fix" in ambiguous.reason
    assert ambiguous.refusal.code == "ambiguous_clock_offset"
    assert list(ambiguous.evidence["clock"]) == [
        "seconds",
        "misfit",
        "rival_seconds",
        "rival_misfit",
    ]

    beyond = run(ESTIMATE.delayed(0.3), REFERENCE, TimeOptions("auto", 0.1)).result
    assert "--max-offset" in beyond.reason
    assert beyond.refusal.code == "no_clock_offset"


def test_too_few_times_or_pairs_are_typed_refusals():
    frozen = run(replace(ESTIMATE, stamps=0 * ESTIMATE.stamps), time_options=SEARCH).result
    assert frozen.refusal.code == "too_few_times"
    assert frozen.reason == frozen.refusal.cause

    apart = run(ESTIMATE.delayed(100)).result
    assert apart.refusal.code == "too_few_pairs"
    assert apart.reason == f"{apart.refusal.cause}; {apart.refusal.advice}"
    assert apart.dropped == {"non_finite": 0, "unmatched": len(ESTIMATE)}


def test_a_rigid_fit_of_monocular_data_warns():
    found = run(ESTIMATE, model="se3")
    assert found.result.ok and found.result.scale == 1 and warned(found, "scale is missing")
    assert run(ESTIMATE, model="scale+se3").result.scale == pytest.approx(2.5, 0.005)


def test_a_standstill_at_the_origin_and_drift_are_not_outliers():
    moving = REFERENCE.positions - REFERENCE.positions[0]
    truth = np.vstack([np.zeros((2000, 3)), moving])
    wander = np.random.default_rng(0).normal(0, 0.004, moving.shape).cumsum(axis=0)
    drift = np.vstack([np.zeros((2000, 3)), wander])
    far = Sim3(translation=np.array([5e5, 4e6, 100]))
    found = run(path(truth + drift), path(truth).moved(far), loss="auto").result
    assert found.ok and found.pairs == 2600 and found.residuals.inlier_fraction > 0.99


def test_what_fixes_no_transform_is_refused():
    rng = np.random.default_rng(0)
    line = np.outer(np.arange(100.0), [1, 2, 0])
    assert "one line" in run(path(line + rng.normal(0, 0.01, line.shape)), path(line)).result.reason
    assert run(path(line + rng.normal(0, 0.01, line.shape)), path(line), yaw_only=True).result.ok
    assert "one point" in run(path(0 * line), path(line)).result.reason
    shuffled = replace(ESTIMATE, positions=rng.permutation(ESTIMATE.positions))
    assert "do not match" in run(shuffled).result.reason
    assert "--time-offset auto" in run(ESTIMATE.delayed(100)).result.reason
    with pytest.raises(InputError, match="pair by row"):
        run(replace(ESTIMATE, stamps=None))


@pytest.mark.gpu
@pytest.mark.parametrize("loss", ["l2", "auto"])
def test_the_gpu_agrees_with_the_cpu(loss):
    cpu, gpu = (
        run(spoiled(ESTIMATE), loss=loss, device=device).result for device in ("numpy", "cuda")
    )
    assert (gpu.backend, gpu.reason, gpu.pairs) == ("triton", cpu.reason, cpu.pairs)
    assert miss(gpu.transform, cpu.transform, ESTIMATE.positions) < 1e-4


def test_a_refusal_writes_only_the_report(tmp_path):
    flags = "--time-offset", 100, "--report", "r.json", "--aligned", "a.txt", "-o", "t.txt"
    done = cli("traj", *FILES, *flags, cwd=tmp_path)
    assert (done.returncode, done.stdout, os.listdir(tmp_path)) == (3, "", ["r.json"])
    assert json.loads((tmp_path / "r.json").read_text())["status"] == "failed"


@pytest.mark.parametrize("force", [False, True])
def test_the_job_gives_and_writes_a_refused_fit_only_if_forced(tmp_path, force):
    rows = np.loadtxt(FILES[0])
    rows[:, 1:4] = np.random.default_rng(0).permutation(rows[:, 1:4])
    estimate = str(tmp_path / "shuffled.txt")
    np.savetxt(estimate, rows)
    aligned = tmp_path / "aligned.txt"
    result = run_job(estimate, FILES[1], device="numpy", aligned=aligned, force=force).result
    assert not result.ok and result.settings["source"] == estimate
    assert (result.transform is not None) == aligned.exists() == force


def recipe(word, folder):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "traj.md").read_text(), re.DOTALL)
    for file in FILES:
        shutil.copy(file, folder)
    env = os.environ | {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
    if word == "evo_ape":
        env["HOME"] = str(folder)  # evo saves its settings there
    command = ["bash", "-euo", "pipefail", "-c", next(block for block in blocks if word in block)]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(not shutil.which("jq"), reason="jq is not installed")
def test_the_usage_on_the_page(tmp_path):
    lines = recipe("--plot", tmp_path).splitlines()
    assert float(lines[4]) < 0.02 and "euroc" in "".join(lines[5:])
    assert (tmp_path / "ate.png").read_bytes().startswith(b"\x89PNG")


def test_the_evo_recipe(tmp_path):
    pytest.importorskip("evo")
    rmse = float(re.search(r"rmse\s+(\S+)", recipe("evo_ape", tmp_path))[1])
    report = json.loads((tmp_path / "fit.json").read_text())
    assert rmse == pytest.approx(report["residuals"]["rmse"], abs=1e-6)
    ours, evos = (read_trajectory(tmp_path / name) for name in ("aligned.txt", "traj_estimate.tum"))
    np.testing.assert_allclose(ours.positions, evos.positions, atol=1e-9)
    np.testing.assert_allclose(ours.rotations, evos.rotations, atol=1e-9)


def test_the_colmap_recipe(tmp_path):
    pycolmap = pytest.importorskip("pycolmap", exc_type=ImportError)
    poses = REFERENCE.moved(TRUTH.inverse())
    camera = pycolmap.Camera(
        model="SIMPLE_PINHOLE", width=64, height=48, params=[50, 32, 24], camera_id=1
    )
    model = pycolmap.Reconstruction()
    model.add_camera_with_trivial_rig(camera)
    rows = {f"rgb/{poses.stamps[row]:.3f}.png": row for row in range(599, 0, -30)}
    for number, (name, row) in enumerate(rows.items(), 1):
        rotation = poses.rotations[row] @ rotation_about([1, 0, 0])
        pose = Sim3(1.0, rotation, poses.positions[row]).inverse()
        image = pycolmap.Image(
            name=name, keypoints=np.ones((number % 3, 2)), camera_id=1, image_id=number
        )
        model.add_image_with_trivial_frame(image, pycolmap.Rigid3d(pose.matrix[:3]))
    (tmp_path / "sparse").mkdir()
    model.write_text(str(tmp_path / "sparse"))
    recipe("sparse metric", tmp_path)
    moved = pycolmap.Reconstruction(str(tmp_path / "metric"))
    centres = {image.name: image.projection_center() for image in moved.images.values()}
    np.testing.assert_allclose(
        [centres[name] for name in rows], REFERENCE.positions[list(rows.values())], atol=1e-6
    )


def test_an_extrinsic_planted_in_a_real_run_is_found():
    if not PAIRS["euroc"][0].exists():
        pytest.skip("the real trajectories are not here")
    estimate, reference = map(read_trajectory, PAIRS["euroc"])
    body = reference.mounted(MOUNT.inverse())
    error = compared(estimate, body, "auto").extrinsic.transform @ MOUNT.inverse()
    lever = compared(estimate, located(body), "auto").extrinsic.lever_arm
    misses = np.linalg.norm([error.translation, lever - MOUNT.inverse().translation], axis=1)
    print(
        f"\noff by {error.degrees:.2f} degrees and {misses[0]:.3f} m; by positions {misses[1]:.3f}"
    )
    assert error.degrees < 1 and misses.max() < 0.04
