import numpy as np
import pytest

from helpers import miss
from regcli.backends.unpaired.cpu import NumbaScans
from regcli.backends.unpaired.gpu import TritonScans
from regcli.bench import scenes
from regcli.core.options import Options
from regcli.core.sim3 import Sim3, rotation_about
from regcli.jobs.merge import joint, proposals
from regcli.jobs.merge.shared_scan import SharedScan

EYES = [(1.0, 2.0, 2.1), (0.7, 3.1, 1.9), (1.3, 3.6, 2.2), (1.4, 2.5, 2.0)]
ALL_PAIRS = [(source, target) for source in range(4) for target in range(source)]
RIGID = Options(model="se3")


@pytest.fixture(scope="module")
def room():
    """The clouds, and their poses."""
    world = scenes.World.random(0)
    rays = scenes.camera(90, 64)
    scans = [world.scan(eye, rays, 0.4 - 0.2 * k, seed=k) for k, eye in enumerate(EYES)]
    return [points for points, _ in scans], [pose for _, pose in scans]


def load(clouds):
    return [SharedScan(NumbaScans(), points) for points in clouds]


def disturbed(poses, scaled=False):
    """All but the first, by about 7 cm."""
    rng = np.random.default_rng(0)
    errors = [
        Sim3(1.01**scaled, rotation_about(rng.normal(0, 0.005, 3)), rng.normal(0, 0.03, 3))
        for _ in poses[1:]
    ]
    return [poses[0], *(error @ pose for error, pose in zip(errors, poses[1:], strict=True))]


@pytest.mark.parametrize("scaled", [False, True])
def test_disturbed_poses_come_back_in_any_frame_and_unit(room, scaled):
    frames = [scenes.random_pose(k, 3.0**k if scaled else 1.0, 1e5) for k in range(4)]
    clouds = [frame.apply(points) for frame, points in zip(frames, room[0], strict=True)]
    truth, start = (
        [pose @ frame.inverse() for pose, frame in zip(poses, frames, strict=True)]
        for poses in (room[1], disturbed(room[1], scaled))
    )
    found = joint.refine(load(clouds), start, ALL_PAIRS, Options(model="sim3") if scaled else RIGID)
    assert found[0] is start[0]
    assert min(map(miss, start[1:], truth[1:], clouds[1:])) > 0.02
    assert max(map(miss, found, truth, clouds)) < 0.004
    assert scaled or {pose.scale for pose in found} == {1.0}


def test_a_scan_that_meets_nothing_follows_its_partner(room):
    clouds, truth = room
    start = disturbed(truth)
    start[2] = Sim3(translation=np.array([100.0, 0, 0])) @ start[2]
    found = joint.refine(load(clouds), start, [(1, 0), (2, 1)], RIGID)
    assert found[3] is start[3] and miss(found[1], truth[1], clouds[1]) < 0.01
    assert miss(found[1].inverse() @ found[2], start[1].inverse() @ start[2], clouds[2]) < 0.01


def test_in_a_corridor_only_the_constrained_motions_change():
    """All scans sample the walls alike, which draws ICP to no motion along them."""
    rng = np.random.default_rng(0)
    walls = np.column_stack([rng.uniform(-1, 1, 6000), rng.choice([-1.0, 1.0], 6000)])
    points = np.column_stack([rng.uniform(-6, 6, 6000), rng.permuted(walls, axis=1) * [1, 1.4]])
    clouds = [points + rng.normal(0, 0.003, points.shape) for _ in range(3)]
    start = [Sim3(translation=k * np.array([0.04, 0.02, -0.02])) for k in range(3)]
    found = joint.refine(load(clouds), start, [(1, 0), (2, 0), (2, 1)], RIGID)
    shifts = [pose.translation for pose in found]
    assert np.allclose(shifts, [[0, 0, 0], [0.04, 0, 0], [0.08, 0, 0]], atol=2e-3)


@pytest.mark.parametrize("views", [True, False])
def test_a_wrong_pose_meets_conflicts_with_or_without_viewpoints(room, views):
    frame = Sim3(translation=np.full(3, 0.0 if views else 1e4))
    scans = load([frame.apply(points) for points in room[0][:2]])
    right = room[1][0].inverse() @ room[1][1]
    shares = []
    for error in (0.0, 0.3):
        pose = frame @ Sim3(translation=np.full(3, error)) @ right @ frame.inverse()
        counts = proposals.count_conflicts(scans[1], scans[0], proposals.Meeting(1, 0, pose, 1.0))
        assert bool(counts.in_view) == views != bool(counts.touching)
        shares.append((counts.seen_through + counts.conflicts) / (counts.in_view + counts.touching))
    assert shares[0] < 0.04 and shares[1] > 0.25


@pytest.mark.gpu
def test_the_gpu_backend_gives_the_same_equations_and_conflicts(gpu):
    world, rays = scenes.World.random(0), scenes.camera(16, 12)
    (first, one), (second, other) = (world.scan(eye, rays) for eye in EYES[:2])
    pose = one.inverse() @ other
    results = []
    for backend in (NumbaScans(), TritonScans(gpu)):
        target, source = SharedScan(backend, first), SharedScan(backend, second)
        query = joint.Query(1, 0, pose, joint.PASSES[0], degenerate=[])
        counts = proposals.count_conflicts(source, target, proposals.Meeting(1, 0, pose, 1.0))
        merged = proposals.merged_scan([target, source], [Sim3(), pose])
        results.append((joint.equations(source, target, query, RIGID).system, counts, merged.rows))
    (system, counts, rows), on_gpu = results
    assert system.any() and np.allclose(on_gpu[0], system, atol=1e-2 * system.max())
    assert np.allclose(on_gpu[1], counts, atol=2) and on_gpu[2] == rows


def test_a_scan_is_found_in_the_merged_cloud_of_others(room):
    clouds, truth = room
    scans = load(clouds)
    group = proposals.merged_scan(scans[:3], [truth[0].inverse() @ pose for pose in truth[:3]])
    answer = proposals.propose(scans[3], group, RIGID, thorough=True)
    assert answer.refusal is None
    assert miss(answer.poses[0].transform, truth[0].inverse() @ truth[3], clouds[3]) < 0.05
