"""`regcli.align` on paired rows: what it solves, and what each option does."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import regcli
from helpers import RIGID, TRUTH, miss, open3d, pair, scene
from regcli.core.sim3 import Sim3, rotation_about


def align(source, target, **options):
    return regcli.align(source, target, pairing="rows", **options)


@given(
    st.integers(0, 2**32),
    st.floats(-4, 4),
    st.floats(-3, 3),
    st.floats(0, 0.7),
    st.sampled_from([30, 400, 5000]),
)
def test_any_pose_unit_and_share_of_outliers(seed, log_scale, log_unit, wrong, count):
    rng, unit = np.random.default_rng(seed), 10**log_unit
    source, target = pair(seed, count, wrong)
    move = Sim3(
        10**log_scale,
        rotation_about(rng.normal(size=3) * 3),
        rng.normal(size=3) * 1e3 * 10**log_scale,
    )
    found = align(source * unit, move.apply(target)).transform
    assert miss(found, move @ TRUTH @ Sim3(1 / unit), source * unit) < 0.012 * move.scale


@given(st.integers(0, 2**32))
def test_swapping_the_clouds_inverts_the_answer(seed):
    source, target = pair(seed, wrong=0.3)
    assert (
        miss(align(target, source).transform.inverse(), align(source, target).transform, source)
        < 3e-4
    )


def test_nine_in_ten_wrong():
    source, target = pair(wrong=0.9)
    assert miss(align(source, target).transform, TRUTH, source) < 0.005


@pytest.mark.parametrize("shape", [(1, 1, 0), (10, 0.2, 0.4)], ids=["plane", "corridor"])
def test_flat_and_thin_scenes_solve(shape):
    source, target = pair()
    target += TRUTH.apply(source * shape) - TRUTH.apply(source)
    assert miss(align(source * shape, target).transform, TRUTH, source * shape) < 0.002


@pytest.mark.parametrize("size", [0.005, 0.05, 0.2])
def test_drift_is_fitted_as_a_whole(size):
    u = np.linspace(0, 1, 2000)
    path = np.column_stack([np.cos(5 * u) * (1 + u), np.sin(5 * u), 0 * u])
    drifted = TRUTH.apply(path + size * np.column_stack([u**2, np.sin(2 * u), u**3]))
    result = align(path, drifted)
    assert result.residuals.inlier_fraction == 1
    assert result.residuals.rmse < 1.05 * align(path, drifted, loss="l2").residuals.rmse


@pytest.mark.parametrize("distance", [0.03, 1.5])
@pytest.mark.parametrize("share", [0.3, 0.45])
def test_a_moved_part_is_left_out_however_little_it_moved(share, distance):
    source, target = pair(count=3000)
    target[source[:, 0] > np.quantile(source[:, 0], 1 - share)] += (distance, 0, 0)
    result = align(source, target)
    assert miss(result.transform, TRUTH, source) < 0.001
    assert "on another" in result.warnings[0]


def test_sky_and_fill_values_do_not_pull():
    source, target = pair(count=3000)
    source[:30] *= 1e5
    target[:30] *= 3e5
    source[1000:], target[1000:] = -1, 5
    assert miss(align(source, target).transform, TRUTH, source[30:1000]) < 0.001


def test_map_coordinates_keep_millimetres():
    (source, target), utm = pair(noise=0.001), np.array([431e3, 5412e3, 300])
    assert (
        np.abs(
            align(source + utm, target + utm).transform.apply(source + utm)
            - utm
            - TRUTH.apply(source)
        ).max()
        < 5e-4
    )


def test_float32_map_coordinates_get_a_warning():
    source, target = pair(count=4000)
    assert (
        "float64"
        in align(source, (target + np.array([431e3, 5412e3, 300])).astype("f4")).warnings[-1]
    )


def test_invalid_rows_leave_both_clouds_and_are_counted():
    source, target = pair()
    source[:10], target[5:20, 2], source[20:250], target[240:260] = np.nan, np.inf, 0, 0
    result = align(source, target, weights=np.arange(400) < 390, residuals=True)
    assert (result.pairs, result.dropped) == (
        130,
        {"non_finite": 20, "no_return": 240, "zero_weight": 10},
    )
    assert np.isfinite(result.point_residuals).nonzero()[0].tolist() == list(range(260, 390))
    assert miss(result.transform, TRUTH, source[260:]) < 0.002


def test_a_control_point_at_the_origin_is_kept():
    source = np.array([[0.0, 0, 0], [10, 0, 0], [0, 7, 1]])
    result = align(source, TRUTH.apply(source))
    assert result.pairs == 3
    assert miss(result.transform, TRUTH, source) < 1e-9


def test_a_blunder_among_five_control_points_is_rejected():
    source, target = pair(count=5, wrong=0.2)
    assert align(source, target).residuals.inlier_fraction == 0.8


def test_rare_usable_rows_are_found():
    source, target = pair(count=200_000)
    source[np.arange(200_000) % 20_000 != 77] = np.nan
    assert align(source, target).pairs == 10


def test_weights_decide_between_groups():
    source, target = pair(count=1000)
    target[:700] += 2.0
    found = align(source, target, weights=np.where(np.arange(1000) < 700, 1e-3, 1.0)).transform
    assert miss(found, TRUTH, source) < 0.002


def test_confidence_maps_combine_as_da3_has_it():
    source, target = pair(noise=0.1)
    a, b = np.random.default_rng(0).exponential(size=(2, 20, 20))
    bar = 0.1 * min(np.median(a), np.median(b))
    due = align(source, target, weights=np.sqrt(a * b) * (a > bar) * (b > bar))
    found = align(
        source.reshape(20, 20, 3), target.reshape(20, 20, 3), source_conf=a, target_conf=b
    )
    assert found.dropped["zero_weight"] == due.dropped["zero_weight"] > 0
    np.testing.assert_allclose(found.matrix, due.matrix, atol=1e-12)


def test_models_hold_what_they_should():
    source, target = pair(wrong=0.3)
    assert align(*pair(truth=RIGID), model="se3").scale == 1
    assert align(source, target, model="scale+se3", scale=1.2501).scale == 1.2501
    assert align(source, target, scale_range=(1.0, 1.2499)).scale == 1.2499
    estimated = align(source, target, model="scale+se3")
    assert estimated.scale == estimated.settings["scale"] == pytest.approx(1.25, abs=1e-4)


@pytest.mark.parametrize("up", "xyz")
def test_yaw_only_solves_even_a_level_line(up):
    axis = np.eye(3)["xyz".index(up)]
    truth, line = (
        Sim3(2.0, rotation_about(2.5 * axis), np.ones(3)),
        np.linspace(1, 9, 50)[:, None] * np.roll(axis, 1),
    )
    result = align(line, truth.apply(line), yaw_only=True, up=up)
    np.testing.assert_allclose(result.matrix, truth.matrix, atol=1e-9)
    np.testing.assert_allclose(result.rotation @ axis, axis, atol=1e-15)


def test_the_two_scale_rules():
    source, target = pair(noise=0.5)
    s, t = source - source.mean(0), target - target.mean(0)
    assert align(source, target, loss="l2").scale == pytest.approx(
        np.sqrt((t**2).sum() / (s**2).sum()), 1e-12
    )
    due = np.linalg.svd(t.T @ s)[1].sum() / (s**2).sum()
    assert align(source, target, loss="l2", scale_rule="umeyama").scale == pytest.approx(due, 1e-12)


@pytest.mark.parametrize("init", ["auto", "lsq", "identity", (TRUTH @ Sim3(1.1)).matrix])
@pytest.mark.parametrize("loss", ["huber", "cauchy", "tukey", "gm"])
def test_every_loss_from_every_start(loss, init):
    source, target = pair(wrong=0.2)
    assert miss(align(source, target, loss=loss, init=init).transform, TRUTH, source) < 0.002


def test_no_refits_only_measures_the_start():
    result = align(*pair(), init=TRUTH, max_iters=0)
    np.testing.assert_allclose(result.matrix, TRUTH.matrix, atol=1e-14)
    assert (result.iterations, result.converged) == (0, False)


def test_a_rerun_gives_the_same_bits_and_inputs_are_untouched():
    source, target = pair(count=9000, wrong=0.5)
    source.flags.writeable = target.flags.writeable = False
    assert align(source, target).matrix.tobytes() == align(source, target).matrix.tobytes()


def test_tensors_lists_and_masked_arrays_are_accepted():
    torch = pytest.importorskip("torch")
    source, target = pair()
    due = align(source, target).matrix
    np.testing.assert_array_equal(
        align(torch.tensor(source, requires_grad=True), target.tolist()).matrix, due
    )
    assert (
        align(np.ma.masked_where(np.indices(source.shape)[0] < 7, source), target).dropped[
            "non_finite"
        ]
        == 7
    )
    assert align(torch.tensor(source).bfloat16(), target).scale == pytest.approx(1.25, abs=0.01)


def test_open3d_clouds_are_accepted():
    o3d, (source, target) = open3d(), pair()
    clouds = (
        o3d.geometry.PointCloud(o3d.utility.Vector3dVector(source)),
        o3d.t.geometry.PointCloud(target),
    )
    np.testing.assert_array_equal(align(*clouds).matrix, align(source, target).matrix)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": "affine"}, "--model cannot be 'affine'"),
        ({"delta": -1}, "--delta must be a positive number"),
        ({"delta": "nan"}, "--delta"),
        ({"max_iters": -1}, "--max-iters"),
        ({"tol": float("nan")}, "--tol"),
        ({"scale": 2, "model": "se3"}, "scale\\+se3"),
        ({"scale_range": (2, 1)}, "LO <= HI"),
        ({"device": "tpu"}, "--device"),
        ({"init": "lqs"}, "not auto, lsq or identity"),
        ({"init": np.diag([1, 1, -1, 1])}, "reflection"),
        ({"weights": np.zeros(400)}, "weights are all zero"),
        ({"weights": np.arange(400) - 0.5}, "negative weights"),
        ({"weights": np.ones(399)}, "number of weights"),
        ({"source_conf": np.ones(400)}, "go together"),
    ],
)
def test_bad_options_name_their_cause(options, words):
    with pytest.raises(regcli.InputError, match=words):
        align(*pair(), **options)


def test_bad_clouds_name_their_cause():
    points = scene(np.random.default_rng(0))
    with pytest.raises(regcli.InputError, match="different numbers of rows"):
        align(points, points[1:])
    with pytest.raises(regcli.InputError, match=r"target: .* shape \(400, 2\)"):
        align(points, points[:, :2])
