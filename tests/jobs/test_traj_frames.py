"""`traj` between two sensors' frames: rotations that cannot be compared, extrinsics, drift."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import RIGID, TRUTH
from regcli.core.errors import InputError
from regcli.core.quaternions import quaternions_of, rotations_of
from regcli.core.sim3 import Sim3, rotation_about
from regcli.core.trajectory import Trajectory
from regcli.io.trajectories import write_trajectory
from regcli.jobs.traj import metrics
from regcli.jobs.traj.run import run
from rigs import MOUNT, SECONDS, compared, drifted, drive, flight, located, seen
from surface import run_here

FLIGHT, DRIVE = flight(), drive()
LEVER = Sim3(translation=MOUNT.translation)
NO_ERRORS = {"pairs": 0, "translation": None, "rotation_degrees": None}


def said(found):
    return "\n".join(found.result.warnings)


def misread(poses, order, w_sign=1):
    xyzw = quaternions_of(poses.rotations)[:, order] * (1, 1, 1, w_sign)
    return replace(poses, rotations=rotations_of(xyzw))


def assert_only_positions_count(found, code):
    np.testing.assert_allclose(found.result.matrix, TRUTH.matrix, atol=1e-9)
    assert found.result.ok and found.ate["translation"]["max"] < 1e-9
    assert (found.finding.code, found.rpe, found.drift) == (code, NO_ERRORS, None)
    assert found.ate["rotation_degrees"] is None


@pytest.mark.parametrize(
    ("rotations", "code", "words"),
    [
        (np.nan * DRIVE.rotations, "missing", "reference has no rotations"),
        (0 * DRIVE.rotations + np.eye(3), "constant", "placeholders"),
        (0 * DRIVE.rotations + RIGID.rotation, "constant", "placeholders"),
        (np.random.default_rng(0).permutation(FLIGHT.rotations), "unrelated", "differ by"),
    ],
)
def test_a_reference_without_real_rotations_has_no_rpe(rotations, code, words):
    found = compared(seen(DRIVE), replace(DRIVE, rotations=rotations))
    assert_only_positions_count(found, code)
    assert words in said(found)


@pytest.mark.parametrize("body", [FLIGHT, DRIVE], ids=["flight", "drive"])
def test_another_order_of_quaternions_is_named_with_its_file(body):
    found = compared(misread(seen(body), [3, 0, 1, 2]), body)
    assert_only_positions_count(found, "convention")
    assert "the estimate's quaternions have w first" in said(found)
    found = compared(seen(body), misread(body, [1, 2, 3, 0]))
    assert "the reference's quaternions have w last" in said(found)


def test_a_lever_arm_is_not_turned_by_inverted_rotations():
    found = compared(misread(seen(FLIGHT, MOUNT), [0, 1, 2, 3], -1), FLIGHT, MOUNT)
    assert found.result.code == "settings" and "are inverted" in found.result.reason


@pytest.mark.parametrize("turn", [[1.2, -1.2, 1.2], [np.pi, 0, 0], [0, 0.2, 0]])
def test_another_sensors_frame_has_no_rpe(turn):
    found = compared(seen(DRIVE, Sim3(rotation=rotation_about(turn))), DRIVE)
    assert_only_positions_count(found, "other_frame")
    assert f"{np.degrees(np.linalg.norm(turn)):.3g} degrees apart; give --extrinsic" in said(found)


def test_drift_is_measured_and_not_explained_away():
    body = drive(np.arange(1000) / 10)
    found = compared(drifted(seen(body), turn=0.015), body)
    assert found.ate["rotation_degrees"]["median"] > 10 and "--extrinsic" not in said(found)
    assert found.finding.comparable and found.rpe["rotation_degrees"]["median"] < 2


def test_a_lever_arm_and_a_wrong_extrinsic_are_told_of():
    assert "lie at (-0.4, 0.3, -0.8)" in said(compared(seen(FLIGHT, LEVER), located(FLIGHT)))
    assert "--extrinsic gives" in said(compared(seen(FLIGHT, LEVER), FLIGHT, LEVER.inverse()))
    assert "try its inverse" in said(compared(seen(FLIGHT, MOUNT), FLIGHT, MOUNT.inverse()))


@settings(max_examples=8)
@given(st.tuples(*[st.floats(-2, 2)] * 6), st.booleans())
def test_any_extrinsic_is_found_or_taken_exactly(numbers, estimated):
    mount = Sim3(1.0, rotation_about(numbers[:3]), np.array(numbers[3:]))
    found = compared(seen(FLIGHT, mount), FLIGHT, "auto" if estimated else mount)
    np.testing.assert_allclose(found.extrinsic.transform.matrix, mount.matrix, atol=1e-6)
    np.testing.assert_allclose(found.result.matrix, TRUTH.matrix, atol=1e-6)
    assert found.rpe["translation"]["max"] < 1e-6 and not said(found)


def test_an_antennas_lever_arm_is_found_from_positions_alone():
    found = compared(seen(FLIGHT, MOUNT), located(FLIGHT), "auto")
    np.testing.assert_allclose(found.extrinsic.lever_arm, MOUNT.inverse().translation, atol=1e-6)
    np.testing.assert_allclose(found.result.matrix, TRUTH.matrix, atol=1e-6)
    assert not found.extrinsic.rotation_determined


def test_drift_and_jumps_do_not_pull_the_extrinsic():
    estimate = drifted(seen(FLIGHT, MOUNT))
    estimate.positions[::17] += 5
    found = compared(estimate, FLIGHT, "auto").extrinsic
    error = found.transform @ MOUNT.inverse()
    assert error.degrees < 0.5 and np.linalg.norm(error.translation) < 0.06
    assert 0.005 < found.standard_error < 0.06


def test_what_the_motion_leaves_open_is_held_at_zero_and_named():
    found = compared(seen(DRIVE, LEVER), DRIVE, "auto")
    np.testing.assert_allclose(found.extrinsic.transform.translation, [0.4, -0.3, 0], atol=1e-6)
    assert "does not determine the lever arm along (0, 0, 1)" in said(found)

    rotations = np.array([rotation_about([0, 0, second / 3]) for second in SECONDS])
    circle = Trajectory(5 * rotations[:, :, 0], rotations, FLIGHT.stamps)
    found = compared(seen(circle, MOUNT), circle, "auto")
    assert len(found.extrinsic.undetermined) == 3 and "rotation between the sensors" in said(found)
    assert compared(seen(circle, MOUNT), circle, MOUNT).result.scale == pytest.approx(TRUTH.scale)


def test_a_known_lever_arm_does_not_pass_for_a_delay():
    late, fixes = seen(DRIVE, LEVER).delayed(0.3), located(drive(np.arange(1, 29) + 0.03))
    found = compared(late, fixes, LEVER, time_offset="auto")
    assert found.time_offset == pytest.approx(-0.3, abs=1e-3)
    assert "neither may be right" in said(compared(late, fixes, "auto", time_offset="auto"))


def test_the_flag_takes_a_file_and_the_reports_own_extrinsic(tmp_path):
    files = tmp_path / "lidar.txt", tmp_path / "body.txt"
    write_trajectory(files[0], seen(FLIGHT, MOUNT))
    write_trajectory(files[1], FLIGHT)
    first = json.loads(run_here("traj", *files, "--extrinsic", "auto", "--json").stdout)
    (mount := tmp_path / "mount.json").write_text(json.dumps(first["extrinsic"]))
    second = json.loads(run_here("traj", *files, "--extrinsic", mount, "--json").stdout)
    np.testing.assert_allclose(second["extrinsic"]["matrix"], MOUNT.matrix, atol=1e-6)
    assert second["rotations"] == "compared" and second["rpe"]["translation"]["max"] < 1e-6

    with pytest.raises(InputError, match="also an input"):
        run(*files, extrinsic=mount, report=mount)
    with pytest.raises(InputError, match="must be rigid"):
        run(*files, extrinsic=TRUTH.matrix)
    with pytest.raises(InputError, match="--no-align"):
        run(*files, no_align=True, model="se3")
    with pytest.raises(InputError, match="the estimate's rotations"):
        compared(located(FLIGHT), FLIGHT, "auto")


def test_without_aligning_a_shift_stays_in_the_ate_even_on_a_line():
    line = replace(FLIGHT, positions=np.outer(SECONDS, [1, 0, 0]))
    found = compared(line.moved(Sim3(translation=np.array([0, 0.3, 0.4]))), line, no_align=True)
    assert found.result.ok and found.result.model == "none" and not said(found)
    assert (found.result.matrix == np.eye(4)).all()
    assert found.ate["translation"]["rmse"] == pytest.approx(0.5)
    elsewhere = compared(seen(FLIGHT, world=RIGID), FLIGHT, no_align=True)
    assert "different frames" in said(elsewhere) and elsewhere.rpe["translation"]["max"] < 1e-9


def test_drift_is_that_of_kittis_definition():
    reference = drive(np.arange(500) / 5)
    estimate = drifted(reference)
    poses = [
        [Sim3(1.0, *pose) for pose in zip(each.rotations, each.positions, strict=True)]
        for each in (estimate, reference)
    ]
    travelled = [reference.rows(np.arange(count + 1)).path_length for count in range(500)]
    errors = []
    for first in range(0, 500, 10):
        for length in range(100, 900, 100):
            beyond = [row for row in range(500) if travelled[row] > travelled[first] + length]
            if beyond:
                ours, true = (each[first].inverse() @ each[beyond[0]] for each in poses)
                error = ours.inverse() @ true
                errors.append(np.r_[np.linalg.norm(error.translation), error.degrees] / length)
    drift = compared(estimate, reference, model="se3").drift
    found = [drift["translation_percent"], drift["rotation_degrees_per_100m"]]
    assert found == pytest.approx(100 * np.mean(errors, axis=0), 1e-9)
    assert drift["segments"] == len(errors) and len(drift["lengths"]) == 8
    assert metrics.drift(FLIGHT, FLIGHT) is None
