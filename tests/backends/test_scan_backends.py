"""Each step for clouds without pairs: the CPU against brute force, and Triton against the CPU."""

from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from regcli.backends.distances import HostDistances
from regcli.backends.unpaired import gpu as unpaired_gpu
from regcli.backends.unpaired import poses as pose_rows
from regcli.backends.unpaired.base import Compatibility, IcpSettings, Order, Shape
from regcli.backends.unpaired.cpu import NumbaScans
from regcli.backends.unpaired.gpu import TritonScans
from regcli.bench.scenes import terrain
from regcli.core.losses import LOSSES
from regcli.core.options import ICP_METHODS
from regcli.core.procrustes import RIGID, Model
from regcli.core.sim3 import Sim3, rotation_about
from regcli.registration.residuals import summarise_values
from regcli.registration.unpaired.icp import icp
from regcli_kernels import layout

CPU = NumbaScans()
VOXEL = 0.025
MOVE = Sim3(1.0, rotation_about([0, 0, 0.03]), np.array([0.004, -0.006, 0.003]))


@pytest.fixture(params=["numba", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    if request.param == "interpreter":  # its time goes by the number of programs
        monkeypatch.setattr(unpaired_gpu, "_QUERIES", 256)
    return CPU if request.param == "numba" else TritonScans(request.getfixturevalue(request.param))


def patch(seed, count=700):
    return (terrain(count, seed, size=(0.25, 0.25)) - (0.12, 0.12, 0)).astype("f4")


def surfaces(backend):
    """A pair that `MOVE` aligns."""
    clouds = MOVE.inverse().apply(patch(1)), patch(2)
    downsampled = (CPU.voxel_downsample(cloud.astype("f4"), VOXEL) for cloud in clouds)
    return [backend.surface(backend.put(points), VOXEL) for points in downsampled]


def pairwise_distances(a, b):
    return np.linalg.norm(a[:, None].astype(float) - b, axis=2)


@pytest.mark.parametrize("power", range(14, 31))
def test_runs_near_one_query_never_overlap(power):
    _, rows, step_y, step_z = Shape.of((1 << power) + 1, 1.0)
    steps = np.arange(-layout.GRID_REACH, layout.GRID_REACH + 1)
    firsts = np.sort((steps[:, None] * step_y + steps * step_z).ravel() % rows)
    assert np.diff(firsts, append=firsts[0] + rows).min() > 2 * layout.GRID_REACH


@pytest.mark.parametrize("dtype", ["f4", ">f8", "i2"])
def test_loading_centres_and_counts_what_is_left_out(backend, dtype):
    data = np.random.default_rng(0).integers(1, 999, (300, 3)).astype(dtype)
    data[5:8] = 0
    if dtype != "i2":
        data[0, 1], data[299, 2] = np.nan, np.inf
    points, left_out = backend.load(data, np.array([500.0, 400.0, 300.0]), 50.0)
    used = np.isfinite(data).all(axis=1) & data.any(axis=1)
    expected = np.where(used[:, None], (data - [500, 400, 300]) / 50, np.nan)
    np.testing.assert_allclose(backend.host(points), expected, rtol=1e-6)
    assert left_out().tolist() == [0 if dtype == "i2" else 2, 3]


def test_clouds_are_joined_under_their_poses(backend):
    clouds, moves = [patch(0, 130), patch(1, 1), patch(2, 40)], [MOVE, Sim3(2.0), MOVE.inverse()]
    found = backend.joined([backend.put(cloud) for cloud in clouds], pose_rows.of(moves))
    expected = np.vstack([move.apply(cloud) for move, cloud in zip(moves, clouds, strict=True)])
    np.testing.assert_allclose(backend.host(found), expected, atol=1e-7)


def test_results_that_are_asked_for_together_cost_one_wait(device, monkeypatch):
    backend = TritonScans(device)
    asked = [backend.later(backend.put(np.full(3, k))) for k in range(3)]
    monkeypatch.setattr(device, "download_all", Mock(wraps=device.download_all))
    assert [one()[0] for one in asked[::-1]] == [2, 1, 0]
    assert device.download_all.call_count == 1


@pytest.mark.parametrize("stride", [1, 3])
def test_occupancy_counts_voxels(backend, stride):
    points = patch(0)
    counts = backend.occupancy(backend.put(points), stride, 2.0**-13)()
    assert counts.tolist() == CPU.occupancy(points, stride, 2.0**-13)().tolist()
    if stride == 1:
        exact = [
            len(np.unique(np.floor(points * 2.0 ** (13 - k)), axis=0))
            for k in range(layout.OCTAVES)
        ]
        np.testing.assert_allclose(counts, exact, rtol=0.01)


@pytest.mark.parametrize("slots", [64, 1 << 19])
def test_downsampling_gives_centroids_in_order_of_first_appearance(backend, slots, monkeypatch):
    monkeypatch.setattr(backend, "_first_slots", slots)
    monkeypatch.setattr(unpaired_gpu, "_SHORT_PREFIX", slots)
    points = patch(0, 300)
    points[[0, 17]] = np.nan
    points[40] = 1e9
    usable = points[np.abs(points[:, 0]) < 1]
    cells = np.floor(usable * np.float32(1 / VOXEL))
    _, firsts = np.unique(cells, return_index=True, axis=0)
    expected = [usable[(cells == cells[k]).all(axis=1)].mean(axis=0) for k in sorted(firsts)]
    found = backend.voxel_downsample(backend.put(points), VOXEL)
    np.testing.assert_allclose(backend.host(found), expected, atol=1e-7)


def test_prefix_sums_span_blocks(device, monkeypatch):
    values = np.random.default_rng(0).integers(9, size=5000).astype("i4")
    for short in (0, 1 << 16):
        monkeypatch.setattr(unpaired_gpu, "_SHORT_PREFIX", short)
        sums = unpaired_gpu.prefix_sums(device, device.upload(values))
        assert device.download(sums).tolist() == [0, *values.cumsum()]


def check_neighbours(backend, points, radius):
    grid = backend.grid(backend.put(points), radius)
    ordered = backend.host(grid.points)
    np.testing.assert_array_equal(ordered, CPU.grid(points, radius).points)

    # With this padding, row -1 is infinitely far.
    padding = (0, 0), (0, layout.NEIGHBOURS)
    distances = np.pad(pairwise_distances(ordered, ordered), padding, constant_values=np.inf)
    rows = backend.host(backend.neighbours(grid, radius))
    found = np.take_along_axis(distances, rows, 1)
    expected = np.sort(distances, axis=1)[:, : layout.NEIGHBOURS]
    np.testing.assert_allclose(np.minimum(found, radius), np.minimum(expected, radius), rtol=1e-5)


def test_the_nearest_neighbours_are_exact(backend):
    check_neighbours(backend, patch(0, 150), 0.05)


@given(
    st.integers(0, 1000), st.integers(1, 400), st.floats(0.01, 3), st.sampled_from([0, 30, -3000])
)
def test_they_are_exact_at_any_density_and_place(seed, count, radius, offset):
    rng = np.random.default_rng(seed)
    check_neighbours(CPU, (rng.normal(size=(count, 3)) ** 3 + offset).astype("f4"), radius)


def test_distances_are_exact_through_every_round(backend):
    source, target = patch(1, 100), patch(2, 200)
    source[3], target[5] = np.nan, np.nan
    found, spread = backend.distances(
        backend.put(source),
        partial(backend.search_grid, backend.put(target)),
        pose_rows.of([MOVE])[0],
        [0.005, 0.015],
    )
    distances = np.nan_to_num(pairwise_distances(MOVE.apply(source), target), nan=np.inf)
    near = distances.min(axis=1) < 0.015
    assert 10 < near.sum() < 95
    np.testing.assert_allclose(found.host, np.where(near, distances.min(axis=1), np.nan), atol=1e-7)
    q = target[distances.argmin(axis=1)[near]].astype(float)
    np.testing.assert_allclose(
        spread, [len(q), *q.sum(axis=0), *(q.T @ q)[np.triu_indices(3)]], atol=1e-12
    )


def test_a_normal_is_the_axis_of_least_variance_and_a_line_has_none(backend):
    line = np.linspace((1, 1, 1), (1.1, 1, 1), 9)
    points = np.vstack([patch(0, 100), line, [[5, 5, 5]]]).astype("f4")
    grid = backend.grid(backend.put(points), 0.08)
    neighbours = backend.neighbours(grid, 0.08)
    normals = backend.host(backend.normals(grid, neighbours)[0])
    ordered = backend.host(grid.points)
    for point, rows, normal in zip(ordered, backend.host(neighbours), normals, strict=True):
        if point[0] > 0.9 or (rows >= 0).sum() < layout.FEWEST_NEIGHBOURS:
            assert not normal.any()
        else:
            _, axes = np.linalg.eigh(np.cov(ordered[rows[rows >= 0]].T))
            assert abs(axes[:, 0] @ normal) > 0.9999


def test_descriptors_ignore_the_pose_and_the_signs_of_normals():
    surface = surfaces(CPU)[1]
    moved_points = Sim3(1.0, rotation_about([1, 2, 3]), np.ones(3)).apply(surface.grid.points)
    moved = CPU.surface(moved_points.astype("f4"), VOXEL)
    moved.normals[::2] *= -1
    same_point = pairwise_distances(moved_points, moved.grid.points).argmin(axis=1)
    descriptors, nonplanarity = CPU.describe(surface)
    moved_descriptors, moved_nonplanarity = CPU.describe(moved)
    np.testing.assert_allclose(moved_descriptors[same_point], descriptors, atol=0.01)
    np.testing.assert_allclose(moved_nonplanarity[same_point], nonplanarity, atol=0.001)
    np.testing.assert_allclose(np.linalg.norm(descriptors, axis=1), 1, atol=1e-4)


def test_a_plane_has_no_nonplanarity():
    flat = CPU.surface(CPU.voxel_downsample(patch(0) * np.float32([1, 1, 0]), VOXEL), VOXEL)
    assert CPU.describe(flat)[1].max() < 0.003 < np.median(CPU.describe(surfaces(CPU)[0])[1])


def test_descriptors_equal_the_cpus(device):
    backend = TritonScans(device)
    points = np.vstack([CPU.voxel_downsample(patch(0), 0.04), np.ones((1, 3), "f4")])
    found = backend.describe(backend.surface(backend.put(points), 0.025))
    for ours, expected in zip(found, CPU.describe(CPU.surface(points, 0.025)), strict=True):
        assert expected.any()
        np.testing.assert_allclose(device.download(ours).astype("f4") ** 2, expected**2, atol=5e-4)


def test_each_query_gets_its_most_similar_descriptor(backend):
    pair = surfaces(backend)
    rng = np.random.default_rng(0)
    (p, n), (q, m) = ((backend.host(s.grid.points), backend.host(s.normals)) for s in pair)
    # These have one length, as real ones do, and give exact sums, with ties.
    entries = np.arange(layout.DESCRIPTOR, dtype="f2") % 8 / 64
    a, b = (rng.permuted(np.tile(entries, (len(s), 1)), axis=1) for s in pair)
    described = [x.astype("f4") if backend is CPU else backend._device.upload(x) for x in (a, b)]
    pair = [replace(surface, descriptors=own) for surface, own in zip(pair, described, strict=True)]
    similar = a.astype(float) @ b.T
    i = np.r_[np.arange(len(a)), similar.argmax(axis=0)]
    j = np.r_[similar.argmax(axis=1), np.arange(len(b))]
    for order in (Order(0, len(i), 1, 5), Order(len(a), len(b), len(b) - 1, 0)):
        queries = order.first + (np.arange(order.size) * order.step + order.offset) % order.size
        expected = np.hstack([p[i], n[i], q[j], m[j]])[queries].T
        np.testing.assert_array_equal(
            backend.host(backend.correspondences(*pair, order)[0]), expected
        )


@pytest.mark.parametrize("model", [RIGID, Model(), Model(up=2)], ids=["se3", "sim3", "yaw"])
def test_a_group_grows_around_a_right_correspondence(backend, model):
    rng = np.random.default_rng(0)
    truth = Sim3(1.0 if model is RIGID else 1.5, rotation_about([0, 0, 2]), np.ones(3))
    p, n = rng.normal(size=(2, 300, 3))
    n /= np.linalg.norm(n, axis=1, keepdims=True)
    right = np.arange(300) % 10 == 0
    target_row = np.where(right, np.arange(300), np.arange(300) - 3)
    table = np.hstack([p, n, truth.apply(p)[target_row], -n[target_row] @ truth.rotation.T]).T
    table[:, 2] = np.nan
    table = backend.put(table)
    poses, counts = backend.propose(table, np.full(3, truth.scale), Compatibility(0.02), model)
    np.testing.assert_allclose(pose_rows.sim3(poses[0]).matrix, truth.matrix, atol=1e-5)
    assert counts[0] == 30 and counts[1] < 4 and counts[2] == 0 and np.isnan(poses[2, 0])
    inliers = backend.inliers(table, poses[::2].copy(), 0.04)()
    assert inliers.tolist() == [right.tolist(), [False] * 300]


def test_contact_tells_hits_from_conflicts(backend):
    poses = pose_rows.of(
        [MOVE, Sim3(translation=np.array([0, 0, 2 * VOXEL])) @ MOVE, Sim3(translation=np.ones(3))]
    )
    sums = backend.contact(*surfaces(backend), poses, 2)()
    on, above, away = sums
    np.testing.assert_allclose(sums, CPU.contact(*surfaces(CPU), poses, 2)(), atol=1e-3)
    assert on[layout.HITS] > 0.8 * on[layout.COVERED] > 30 and on[layout.CONFLICTS] == 0
    assert above[layout.CONFLICTS] > 0.8 * above[layout.COVERED] > 20 and not away.any()


def test_points_that_fill_a_volume_are_on_no_surface(backend):
    volume = np.random.default_rng(0).uniform(0, 8 * VOXEL, (900, 3))
    shares = []
    for cloud in (patch(0), volume.astype("f4")):
        surface = backend.surface(backend.put(CPU.voxel_downsample(cloud, VOXEL)), VOXEL)
        shares.append(backend.host(surface.on_surface).mean())
    assert shares[0] > 0.95 and shares[1] < 0.15


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("side", [-1, 1])
def test_a_sensor_sees_through_what_floats_before_a_wall(backend, axis, side):
    """The wall is 1 away, on each face of the cube in turn, and the patch is parallel to it."""
    sensor = np.array([0.3, -0.2, 0.1])
    turn = np.roll(np.eye(3), axis + 1, axis=0) * side
    rng = np.random.default_rng(0)
    wall = np.c_[rng.uniform(-0.5, 0.5, (9000, 2)), np.ones(9000)] @ turn.T + sensor
    wall[::50] = np.nan
    image = backend.render(backend.put(wall), 2, sensor)
    flat = CPU.voxel_downsample((patch(1) * (2, 2, 0)).astype("f4"), VOXEL)
    surface = backend.surface(backend.put(flat), VOXEL)
    has_normal = backend.host(surface.normals)[::3].any(axis=1)
    ranges = 1, 0.7, 1.3, -1
    poses = pose_rows.of(Sim3(0.9, turn, sensor + turn[:, 2] * r) for r in ranges)
    on, before, behind, unseen = backend.sight(surface, image, poses, 3, VOXEL)().tolist()
    count, with_normals = len(has_normal), has_normal.sum()
    assert with_normals > 20 and unseen == [0, 0, 0]
    assert on == pytest.approx([count, 0, 0], abs=0.03 * count)
    assert before == pytest.approx([count, with_normals, 0], abs=0.03 * count)
    assert behind == pytest.approx([0, 0, with_normals], abs=0.03 * count)


def icp_settings(backend, **changes):
    plain = IcpSettings(
        *surfaces(backend), RIGID, layout.GICP, LOSSES["tukey"], 3 * VOXEL, (VOXEL / 5, VOXEL), 1e-5
    )
    return replace(plain, **changes)


def weight_matrix(method, n, m):
    """Each ICP method's formula, for the source's normal n and the target's normal m."""
    identity = np.eye(3)
    covariance = 2 * identity - (1 - layout.THINNESS) * (np.outer(n, n) + np.outer(m, m))
    gicp = layout.THINNESS * (2 * np.linalg.inv(covariance) - identity)
    formulas = {
        layout.GICP: gicp + layout.TANGENT_WEIGHT * identity,
        layout.PLANE: np.outer(m, m),
        layout.POINT: identity,
        layout.CROSSED: (n @ m) * (np.outer(n, m) + np.outer(m, n)) / 2,
    }
    return formulas[method]


def running_pose(transform, width):
    pose = pose_rows.of([transform])[0]
    pose[layout.WIDTH] = width
    return pose


@pytest.mark.parametrize("loss", LOSSES)
def test_an_icp_pass_sums_the_normal_equations_of_every_method(backend, loss):
    start = Sim3(1.05, np.eye(3), np.array([0.01, 0.0, 0.0]))
    width = 0.02
    # CROSSED's squared errors can be negative, so it is used with the L2 loss only.
    methods = layout.METHOD_CODES if loss == "l2" else list(ICP_METHODS.values())
    settings = icp_settings(backend, loss=LOSSES[loss], stride=2)
    sums = backend.sums(settings, running_pose(start, width), methods)()

    source, target = surfaces(CPU)
    points = start.apply(source.grid.points[::2])
    expected = np.zeros((len(methods), 8, 8))
    for p, n in zip(points, source.normals[::2].astype(float), strict=True):
        j = np.linalg.norm(target.grid.points - p, axis=1).argmin()
        error = target.grid.points[j] - p
        arm = p - start.translation
        columns = np.column_stack([*np.cross(np.eye(3), arm), np.eye(3), arm + error / 2, error])
        for k, method in enumerate(methods):
            metric = weight_matrix(method, n, target.normals[j].astype(float))
            u = error @ metric @ error / (width * LOSSES[loss].delta_share) ** 2
            expected[k] += LOSSES[loss].weight(u) * columns.T @ metric @ columns
    np.testing.assert_allclose(pose_rows.normal_equations(sums), expected, rtol=1e-4, atol=1e-6)


def test_an_unknown_method_is_an_error_and_one_without_a_formula_gives_nan(backend, monkeypatch):
    code = len(layout.METHOD_CODES)
    settings = icp_settings(backend)
    pose = running_pose(MOVE, VOXEL)
    with pytest.raises(ValueError, match=f"no ICP method with the code {code}"):
        replace(settings, method=code)
    with pytest.raises(ValueError, match=f"no ICP method with the code {code}"):
        backend.sums(settings, pose, [code])
    monkeypatch.setattr(layout, "METHOD_CODES", range(code + 1))
    assert np.isnan(backend.sums(settings, pose, [code])()).all()


@pytest.mark.parametrize(
    "model", [RIGID, Model(0.5, 2.0), Model(1.0, 1.0, up=2)], ids=["se3", "sim3", "yaw"]
)
def test_icp_converges_and_a_start_with_no_correspondences_stalls(backend, model):
    starts = pose_rows.of([Sim3(), Sim3(translation=np.ones(3))])
    found, expected = (
        icp(b, icp_settings(b, model=model, stride=2), starts, 2 * VOXEL, 5) for b in (backend, CPU)
    )
    np.testing.assert_allclose(found, expected, atol=2e-5)
    assert found[1, layout.POSE_STATUS] == layout.STALLED and found[1, layout.SHIFT] == 1
    errors = pose_rows.sim3(found[0]).apply(patch(1)) - MOVE.apply(patch(1))
    assert np.abs(errors).max() < 0.2 * VOXEL
    assert model.up is None or found[0, 8] == 1


@pytest.mark.parametrize("count", [1, 7, 300_000])
def test_statistics_of_distances_are_exact(count):
    values = np.random.default_rng(0).exponential(size=count).astype("f4")
    values[1::5] = np.nan
    values[2::9] = 0
    found = summarise_values(HostDistances(values), 9.0, count)
    known = values[np.isfinite(values)].astype(float)
    assert found.inlier_fraction == len(known) / count
    assert found.histogram.counts == np.histogram(known, found.histogram.edges)[0].tolist()
    expected = *np.percentile(known, [50, 95, 100]), known.mean(), np.sqrt(np.mean(known**2))
    assert (found.median, found.p95, found.max, found.mean, found.rmse) == pytest.approx(
        expected, 1e-12
    )
