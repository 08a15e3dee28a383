"""The views of clouds: what they show of a room whose shape is known."""

import numpy as np
import pytest

from regcli.core.sim3 import Sim3, rotation_about
from regcli.report import content
from regcli.report.views import sampling, splats, upright
from regcli.report.views.overlay import Overlay, Sample
from regcli.report.views.shaded import Camera, Layer
from regcli.report.views.surfels import Surfels
from regcli.report.views.top import Top

SIZE = np.array([6.0, 4.0, 2.5])
Z = np.array([0.0, 0.0, 1.0])
ALL_FACES = [(axis, side) for axis in range(3) for side in (0, 1)]


def room(faces=ALL_FACES, seed=0, density=150):
    rng = np.random.default_rng(seed)
    parts = []
    for axis, side in faces:
        points = SIZE * rng.random((int(density * SIZE.prod() / SIZE[axis]), 3))
        points[:, axis] = side * SIZE[axis]
        parts.append(points)
    return np.concatenate(parts)


def layer(points, colour=content.SOURCE):
    return Layer("cloud", Surfels.of(points), Sim3(), colour)


def test_an_even_sample_does_not_crowd_round_the_sensor():
    rng = np.random.default_rng(0)
    ranges, angles = 50 ** rng.random(40_000), 7 * rng.random(40_000)
    points = np.column_stack([ranges * np.cos(angles), ranges * np.sin(angles), 0 * angles])
    rows = sampling.even_rows(points, 2000)
    assert 1500 < len(rows) <= 2000 and np.mean(ranges[rows] < 7) < 0.1 < np.mean(ranges < 7)


def test_near_surfaces_hide_far_ones_and_the_light_tells_walls_apart():
    floor, roof = (
        layer(room([(2, side)]), colour) for side, colour in enumerate(["#ff0000", "#0000ff"])
    )
    camera = Camera(0.0, np.pi / 2, SIZE / 2, np.ones(2), (0, 3), 3)
    for layers in ([floor, roof], [roof, floor]):
        image = splats.image(layers, camera, 60, 60)
        assert np.mean(image[..., 2] > image[..., 0]) > 0.7

    corner = [layer(room([(0, 0), (1, 0)]), "#808080")]
    image = splats.image(corner, Camera.on(corner, np.pi / 4), 120, 90)[..., 0]
    left, right = (np.median(half[half < 1]) for half in (image[:, :30], image[:, -30:]))
    assert abs(left - right) > 0.1


@pytest.mark.parametrize("yaw", [0.0, 2.0, 4.0])
def test_the_view_opens_on_the_open_side_of_a_corner(yaw):
    turn = Sim3(rotation=rotation_about(yaw * Z))
    camera = Camera.on([layer(turn.apply(room([(0, 0), (1, 0), (2, 0)])))])
    assert (camera.axes[2] @ turn.rotation > 0).all() and not camera.note


def test_a_ceiling_is_cut_away_and_a_table_is_not():
    assert 2 < Camera.on([layer(room())]).cut < 2.5
    table = room([(2, 0)], density=20) / 3 + [2, 1, 0.8]
    assert Camera.on([layer(np.vstack([room([(2, 0)]), table]))]).cut > 0.8


@pytest.mark.parametrize("yaw", [0.0, 0.5, 2.0])
def test_the_section_shows_a_doubled_wall(yaw):
    turn = Sim3(rotation=rotation_about(yaw * Z), translation=np.array([5e5, 5e6, 300]))
    source, target = (Sample.of(turn.apply(room(seed=seed))) for seed in (1, 2))
    slip = Sim3(translation=turn.rotation @ [0.08, 0.08, 0])
    cuts = Overlay.of(source, target, slip, upright.Frame.of(Z, target.points)).cuts
    walls = []
    for _, _, points in cuts:
        along = points[np.abs(points[:, 1] - np.median(points[:, 1])) < 1, 0]
        walls.append(
            [np.median(along[along < along.mean()]), np.median(along[along > along.mean()])]
        )
    np.testing.assert_allclose(np.abs(np.subtract(*walls)), 0.08, atol=0.01)


def test_from_above_walls_are_dark_and_where_they_stand():
    top = Top.of([(room(), "#000000")], np.full(2, -1.0), np.array([9.0, 5.0]), 400)

    def grey(x, y):
        column, row = (np.array([x, y]) - top.low) / (top.high - top.low) * top.pixels.shape[1::-1]
        return top.pixels[::-1][int(row), int(column), 0]

    wall, floor = (np.mean([grey(x, y) for y in np.linspace(1, 3, 20)]) for x in (6, 3))
    assert wall < 100 < 180 < floor and grey(7.5, 2) == grey(3, 4.5) == 255


def test_a_2d_scan_has_a_top_view_and_no_section():
    outline = Sample.of(room(ALL_FACES[:4], density=20) * [1, 1, 0])
    overlay = Overlay.of(outline, outline, Sim3(), upright.Frame.of(Z, outline.points))
    assert overlay.section is None and overlay.top.pixels.max(axis=2).min() < 100


def test_up_is_z_except_in_a_camera_s_frame():
    assert (upright.of_cloud(Surfels.of(room() + np.array([1, 1, 0.5]))) == Z).all()
    assert (upright.of_cloud(Surfels.of(room() + np.array([5e5, 5e6, 300]))) == Z).all()
    # A camera that looks along y and 20 degrees down, with x to the right and y down.
    to_camera = rotation_about(np.radians([110, 0, 0]))
    seen = (room([(1, 1), (2, 0)]) - [3, -1.5, 1.5]) @ to_camera.T
    np.testing.assert_allclose(upright.of_cloud(Surfels.of(seen)), to_camera @ Z, atol=0.02)


def test_a_frame_keeps_the_world_s_axes_where_it_can():
    points = room() + np.array([0, 0, 512_345])
    frame = upright.Frame.of(np.array([0.01, -1, 0]), points)
    assert frame.labels == ["x", "z - 512346", "-y"]
    np.testing.assert_allclose(frame.from_world.apply([1, 2, 512_349]), [1, 3, -2])
