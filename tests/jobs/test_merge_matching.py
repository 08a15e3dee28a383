import numpy as np

from regcli.backends.unpaired.cpu import NumbaScans
from regcli.bench import drives, scenes
from regcli.core.options import Options
from regcli.core.sim3 import Sim3, rotation_about, skew
from regcli.jobs.merge.sequence import matching, steps
from regcli.jobs.merge.sequence.matching import Patch, match

CPU = NumbaScans()
OPTIONS = Options().for_pairing("none")


def patches(clouds, voxel):
    return [Patch(CPU, points, np.median(points, axis=0), voxel) for points in clouds]


def test_floor_and_walls_do_not_vouch_for_a_step_along_them():
    feet = (193, 1, 1), (196, 5, 1), (204, 5, 1), (207.5, 1, 1)
    crates = [(np.array(foot, float), np.array([0.4, 1, 1]), np.eye(3)) for foot in feet]
    corridor = scenes.World((400, 6, 4), crates, [])
    drive = drives.Drive(corridor, drives.straight((200, 2.7, 1.2)), scenes.lidar(48, 240), 15)
    first, second = patches([points for points, _ in drive.sweeps(2)], 0.2)
    right, wrong = (
        match(second, first, Sim3(translation=np.array([x, 0, 0])), OPTIONS, near=True)
        for x in (0.8, 2.5)
    )
    assert steps.fits(right, [], 0.75) and steps.bears_out(right)
    assert wrong.contact.overlap > 0.3 and not steps.bears_out(wrong)


def test_scan_lines_do_not_hold_a_sensor_still_in_a_bare_corridor():
    route = drives.straight((200, 1.5, 1.2))
    drive = drives.Drive(scenes.World((400, 3.4, 3.1), [], []), route, scenes.lidar(96, 180), 12)
    first, second = patches([points for points, _ in drive.sweeps(2)], 0.07)
    first.viewpoints = np.zeros((1, 3))
    assert match(second, first, Sim3(), OPTIONS, near=True).stiffness < 0.4


def test_the_information_is_open3ds_in_any_frame():
    points = 30 * scenes.terrain(3000, 0) + (500, 0, 0)
    (patch,) = patches([points], 1.0)
    frame = Sim3(1.0, rotation_about([0.3, 0.2, 1]), np.array([490.0, 3, 1]))
    matched = (frame.inverse() @ patch.to_world).apply(patch.surface.grid.points)
    jacobians = [np.hstack([-skew(point), np.eye(3)]) for point in matched]
    expected = sum(jacobian.T @ jacobian for jacobian in jacobians)
    found = match(patch, patch, Sim3(), OPTIONS, near=True).information(frame)
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=0.1)


def test_foliage_does_not_count_against_a_step():
    def wood(seed):
        leaves = np.random.default_rng(seed).uniform((-0.5, -0.5, 0.15), (0.5, 0.5, 0.4), (9000, 3))
        return np.vstack([scenes.terrain(3000, seed, size=(0.5, 0.5)), leaves])

    first, second = patches([wood(1), wood(2)], 0.03)
    found = match(second, first, Sim3(), OPTIONS, near=True)
    assert found.contact.hits < found.contact.overlap / 4
    assert found.confidence > 0.75


def test_a_step_does_not_fit_while_icp_is_on_its_way(monkeypatch):
    first, second = patches([scenes.terrain(3000, seed) for seed in (1, 2)], 0.05)
    start = Sim3(translation=np.array([0.05, 0, 0]))
    assert steps.fits(match(second, first, start, OPTIONS, near=True), [], 0.75)
    monkeypatch.setattr(matching, "_FINE_STEPS", 2)
    early = match(second, first, start, OPTIONS, near=True)
    assert early.confidence > 0.75 and steps.bears_out(early) and not steps.fits(early, [], 0.75)
