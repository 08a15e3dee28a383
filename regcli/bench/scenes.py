"""Simulated scenes and scans of them, for benchmarks and tests."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from regcli.core.arrays import Array, blocks
from regcli.core.sim3 import Sim3, rotation_about

Triple = tuple[float, float, float]
Box = tuple[Array, Array, Array]  # centre, half sizes and rotation


class World:
    """Boxes and balls in a hall from the origin to `size`, or on its floor alone if `outdoors`."""

    def __init__(
        self,
        size: Triple,
        boxes: Sequence[Box],
        balls: Sequence[tuple[Array, float]],
        outdoors: bool = False,
    ) -> None:
        self.size = np.array(size)
        self.boxes = boxes
        self.balls = balls  # each a centre and a radius
        self.outdoors = outdoors

    @classmethod
    def random(
        cls, seed: int, size: Triple = (9, 6, 3), things: int = 36, outdoors: bool = False
    ) -> World:
        rng = np.random.default_rng([seed, 99])
        centres = rng.uniform(0, 1, (things, 3)) * (size[0], size[1], 0)
        halves = rng.uniform((0.04, 0.04, 0.08), (0.18, 0.18, 0.5), (things, 3)) * size[2]
        rotations = [rotation_about([0, 0, angle]) for angle in rng.uniform(0, np.pi, things)]
        boxes = list(zip(centres, halves, rotations, strict=True))
        ball_count = things // 4  # the first boxes become balls
        balls = [(centre + half * (0, 0, 0.5), half[0]) for centre, half, _ in boxes[:ball_count]]
        return cls(size, boxes[ball_count:], balls, outdoors)

    @np.errstate(all="ignore")
    def depths(self, eye: Array, rays: Array) -> Array:
        """The distance along each unit ray to the first surface."""
        walls = (np.array([[0, 0, 0], self.size])[:, None] - eye) / rays
        nearest = walls.max(axis=0).min(axis=1)
        if self.outdoors:
            floor = walls[0, :, 2]
            nearest = np.where(nearest == floor, nearest, np.inf)
        for centre, half, rotation in self.boxes:  # the slab method, in each box's frame
            local_eye = (eye - centre) @ rotation
            crossings = (np.array([-half, half])[:, None] - local_eye) / (rays @ rotation)
            enter = crossings.min(axis=0).max(axis=1)
            leave = crossings.max(axis=0).min(axis=1)
            nearest = np.where((enter < leave) & (enter > 0), np.minimum(nearest, enter), nearest)
        for centre, radius in self.balls:
            along = rays @ (centre - eye)
            enter = along - np.sqrt(along**2 - np.sum((centre - eye) ** 2) + radius**2)
            nearest = np.where(enter > 0, np.minimum(nearest, enter), nearest)
        return nearest

    def scan(
        self, eye: Triple, rays: Array, yaw: float = 0, noise: float = 0.003, seed: int = 0
    ) -> tuple[Array, Sim3]:
        """The points in the sensor's frame, NaN where nothing returns; and the sensor's pose."""
        pose = Sim3(1.0, rotation_about([0, 0, yaw]), np.array(eye, float))
        depths = self.depths(pose.translation, rays @ pose.rotation.T)
        depths = np.where(depths < np.inf, depths, np.nan)
        depths += np.random.default_rng(seed).normal(0, noise, len(rays))
        return depths[:, None] * rays, pose

    def pair(
        self,
        eyes: Sequence[Triple],
        rays: Array,
        yaws: Sequence[float] = (0.4, 0.0),
        noise: float = 0.003,
    ) -> tuple[Array, Array, Sim3]:
        """Source, target and truth. The source is a row shorter, so the rows cannot look paired."""
        source, source_pose = self.scan(eyes[0], rays, yaws[0], noise, seed=0)
        target, target_pose = self.scan(eyes[1], rays, yaws[1], noise, seed=1)
        return source[1:], target, target_pose.inverse() @ source_pose


def _rays(azimuths: Array, elevations: Array) -> Array:
    azimuth, elevation = (angles.ravel() for angles in np.meshgrid(azimuths, elevations))
    x = np.cos(elevation) * np.cos(azimuth)
    y = np.cos(elevation) * np.sin(azimuth)
    return np.column_stack([x, y, np.sin(elevation)])


def camera(width: int = 160, height: int = 120) -> Array:
    """The unit rays of a depth camera that looks along x, and a little down."""
    return _rays(np.linspace(-0.7, 0.7, width), np.linspace(-0.7, 0.25, height))


def lidar(rings: int = 48, steps: int = 500) -> Array:
    """The unit rays of a spinning LiDAR."""
    return _rays(np.linspace(-np.pi, np.pi, steps, endpoint=False), np.linspace(-0.6, 0.35, rings))


def room_pair(seed: int = 0, **options: Any) -> tuple[Array, Array, Sim3]:
    return World.random(seed).pair([(1.0, 2.0, 2.1), (0.7, 3.1, 1.9)], camera(), **options)


def street_pair(seed: int = 0) -> tuple[Array, Array, Sim3]:
    world = World.random(seed, size=(90, 70, 12), things=70, outdoors=True)
    return world.pair([(42, 35, 6.5), (49, 33, 6.5)], lidar(), noise=0.02)


def _box(foot: Triple | Array, size: Triple | Array, yaw: float = 0) -> Box:
    """An upright box, by the centre of its base."""
    half = np.array(size) / 2
    return np.add(foot, (0, 0, half[2])), half, rotation_about([0, 0, yaw])


def _two_sweeps(
    world: World, start: Array, end: Array, rng: np.random.Generator
) -> tuple[Array, Array, Sim3]:
    """Sweeps from `end` and `start`, in firing order, with NaN where nothing is in range."""
    beams, lowest, highest = [(16, -15, 15), (32, -30.7, 10.7), (32, -22.5, 22.5)][rng.integers(3)]
    azimuths = np.linspace(-np.pi, np.pi, rng.integers(600, 1200), endpoint=False)
    rays = _rays(azimuths, np.radians(np.linspace(lowest, highest, beams)))
    rays = rays.reshape(beams, -1, 3).swapaxes(0, 1).reshape(-1, 3)  # all beams fire together
    max_range, noise = rng.uniform(30, 70), rng.uniform(0.005, 0.025)
    heading = rng.uniform(-np.pi, np.pi)
    turn = rng.normal(0, rng.choice([0.02, 0.15]))

    sweeps, poses = [], []
    for eye, yaw in ((end, heading + turn), (start, heading)):
        points, pose = world.scan(tuple(eye), rays, yaw, noise, seed=int(rng.integers(2**31)))
        points[np.linalg.norm(points, axis=1) > max_range] = np.nan
        sweeps.append(points)
        poses.append(pose)
    return sweeps[0], sweeps[1], poses[1].inverse() @ poses[0]


def car_park_pair(seed: int = 0) -> tuple[Array, Array, Sim3]:
    """LiDAR sweeps of flat, open ground, whose rings move with the sensor; a few cars and poles."""
    rng = np.random.default_rng([seed, 1])
    start = np.array([200, 200, rng.uniform(0.7, 2.0)])
    end = start + np.array([rng.uniform(0.5, 5), 0, 0])
    reach = rng.uniform(15, 30)

    def beside_the_lane() -> Triple:
        side = rng.choice([-1, 1]) * rng.uniform(3.5, reach)
        return start[0] + rng.uniform(-reach, reach), start[1] + side, 0

    boxes = []
    for _ in range(rng.integers(4, 15)):
        yaw = rng.choice([0, np.pi / 2]) + rng.normal(0, 0.1)
        boxes.append(_box(beside_the_lane(), rng.uniform((3.6, 1.6, 1.3), (5.2, 2, 2)), yaw))
    for _ in range(rng.integers(3, 12)):
        width = rng.uniform(0.15, 0.4)
        boxes.append(_box(beside_the_lane(), (width, width, rng.uniform(3, 8))))
    return _two_sweeps(World((400, 400, 1000), boxes, [], outdoors=True), start, end, rng)


def corridor_pair(seed: int = 0) -> tuple[Array, Array, Sim3]:
    """LiDAR sweeps of a bare corridor whose ends are out of range, so the step cannot be known."""
    rng = np.random.default_rng([seed, 2])
    width, height = rng.uniform(1.8, 8), rng.uniform(2.3, 5.5)
    start = np.array([200, width * rng.uniform(0.35, 0.65), rng.uniform(0.5, 1.8)])
    end = start + np.array([rng.uniform(0.5, 5), width * rng.uniform(-0.08, 0.08), 0])
    return _two_sweeps(World((400, width, height), [], []), start, end, rng)


def bare_room_pair(seed: int = 0) -> tuple[Array, Array, Sim3]:
    """LiDAR sweeps of a room that is empty or nearly so, and fits about as well turned over."""
    rng = np.random.default_rng([seed, 11])
    length, width, height = rng.uniform((6, 4, 2.5), (14, 8, 4))
    world = World.random(seed, (length, width, height), things=int(rng.choice([0, 0, 1, 3])))
    start, end = rng.uniform(0.2, 0.8, (2, 3)) * (length, width, 0) + (0, 0, 1.7)
    return world.pair([tuple(end), tuple(start)], lidar(), rng.uniform(-np.pi, np.pi, 2).tolist())


def _sample_boxes(boxes: Sequence[Box], density: float, rng: np.random.Generator) -> Array:
    """Random points on every face, `density` to a unit of area. A flat box is one sheet."""
    faces = []
    for centre, half, rotation in boxes:
        for axis in range(3):
            area = 4 * np.prod(np.delete(half, axis))
            for side in np.unique([-half[axis], half[axis]]):
                local = rng.uniform(-half, half, (rng.poisson(density * area), 3))
                local[:, axis] = side
                faces.append(local @ rotation.T + centre)
    return np.concatenate(faces)


def _two_windows(
    boxes: Sequence[Box], low: float, high: float, rng: np.random.Generator
) -> tuple[Array, Array, Sim3]:
    """Two overlapping stretches of x that span `low` to `high`; the source in a random frame."""
    overlap = rng.uniform(0.4, 0.8)
    length = (high - low) / (2 - overlap)
    density, noise = rng.uniform(70, 220), rng.uniform(0.002, 0.01)
    windows = []
    for first in rng.permutation([low, high - length]):
        points = _sample_boxes(boxes, density * rng.uniform(0.8, 1.2), rng)
        points = points[(first < points[:, 0]) & (points[:, 0] < first + length)]
        windows.append(rng.permutation(points + rng.normal(0, noise, points.shape)))
    truth = random_pose(int(rng.integers(2**31)), shift=15)
    return truth.inverse().apply(windows[0]), windows[1], truth


def _repeated(bay: Sequence[Box], pitch: float, count: int) -> list[Box]:
    shifts = np.outer(np.arange(count), (pitch, 0, 0))
    return [(centre + shift, half, rotation) for shift in shifts for centre, half, rotation in bay]


def warehouse_pair(seed: int = 0) -> tuple[Array, Array, Sim3]:
    """Two windows of an aisle of identical bays, which fit as well whole bays off."""
    rng = np.random.default_rng([seed, 3])
    pitch, aisle, depth = rng.uniform((1.8, 2, 0.6), (3.6, 4, 1.3))
    bay = [_box((pitch / 2, 0, 0), (pitch, aisle + 2 * depth, 0))]
    for side in (-1, 1):
        y = side * (aisle + depth) / 2
        levels, clearance = rng.integers(2, 5), rng.uniform(0.7, 1.4)
        bay.append(_box((0, y, 0), (rng.uniform(0.05, 0.2), depth, levels * clearance)))
        for level in range(1, levels + 1):
            bay.append(_box((pitch / 2, y, level * clearance), (pitch, depth, 0)))
        if rng.random() < 0.5:
            crate = rng.uniform(0.4, 0.8, 3) * (pitch / 2, depth, clearance)
            bay.append(_box((pitch * rng.uniform(0.3, 0.7), y, 0), crate))
    low = pitch * rng.uniform(1, 2)
    return _two_windows(_repeated(bay, pitch, 10), low, low + pitch * rng.uniform(4.5, 7), rng)


def offices_pair(seed: int = 0) -> tuple[Array, Array, Sim3]:
    """Two windows of a row of identical rooms, which only some small furniture tells apart."""
    rng = np.random.default_rng([seed, 4])
    width, depth, height = rng.uniform((2.8, 3.5, 2.4), (5, 6, 3.2))
    pitch, rooms = width + rng.uniform(0.08, 0.25), 7

    def on_the_floor(room: int) -> Triple:
        return room * pitch + rng.uniform(0.7, width - 0.7), rng.uniform(0.7, depth - 0.7), 0

    office = [_box((width / 2, depth / 2, 0), (width, depth, height))]
    for _ in range(rng.integers(2, 4)):
        size = rng.uniform((0.5, 0.5, 0.7), (1.4, 1.4, 2))
        office.append(_box(on_the_floor(0), size))
    boxes = _repeated(office, pitch, rooms)
    for room in range(rooms):
        for _ in range(rng.integers(1, 4)):
            size = rng.uniform((0.3, 0.3, 0.4), (0.6, 0.6, 1.1))
            boxes.append(_box(on_the_floor(room), size, rng.uniform(0, np.pi)))
    low = pitch * rng.uniform(1, 2)
    return _two_windows(boxes, low, low + pitch * rng.uniform(3, 4.8), rng)


def map_pair(seed: int = 0) -> tuple[Array, Array, Sim3]:
    """Two windows of one irregularly furnished hall, which fit in one way only."""
    rng = np.random.default_rng([seed, 5])
    length, width, height = rng.uniform((9, 5, 2.6), (20, 10, 4.5))
    boxes = [_box((length / 2, width / 2, 0), (length, width, height))]
    for _ in range(int(length * width * rng.uniform(0.15, 0.35))):
        foot = rng.uniform((0.7, 0.7, 0), (length - 0.7, width - 0.7, 0))
        size = rng.uniform((0.3, 0.3, 0.4), (1.8, 1.2, 2.2))
        boxes.append(_box(foot, size, rng.choice([0, rng.uniform(0, np.pi)])))
    return _two_windows(boxes, -0.1, length + 0.1, rng)


def part_pair(seed: int = 0) -> tuple[Array, Array, Sim3]:
    """A noisy scan of most or all of a machined part, and its clean model.

    The base plate is symmetric, so wrong poses overlap widely too.
    """
    rng = np.random.default_rng([seed, 8])
    plate = rng.uniform((6, 4, 0.5), (12, 8, 1.5))
    boxes = [_box((0, 0, 0), plate)]
    for _ in range(rng.integers(3, 7)):
        size = rng.uniform((0.1, 0.15, 0.8), (0.3, 0.8, 4)) * (plate[0], plate[1], 1)
        x, y, _ = (plate - size) / 2 * np.clip(rng.uniform(-1.5, 1.5, 3), -1, 1)
        boxes.append(_box((x, y, plate[2]), size))
    density = rng.uniform(25, 100)
    scan = _sample_boxes(boxes, density, rng)
    along = scan @ rng.normal(size=3)
    scan = scan[along <= np.quantile(along, rng.choice([0.7, 0.85, 1]))]
    scan += rng.normal(0, rng.uniform(0.002, 0.015), scan.shape)
    truth = random_pose(int(rng.integers(2**31)))
    return truth.inverse().apply(scan), _sample_boxes(boxes, 4 * density, rng), truth


def figurine_pair(seed: int = 0) -> tuple[Array, Array, Sim3]:
    """Two range scans of a lumpy object on a turntable, each with its origin inside the object."""
    rng = np.random.default_rng([seed, 9])
    steps = rng.normal(0, 0.17, (4, 12, 3))
    centres = (steps + rng.normal(0, 0.05, (4, 1, 3))).cumsum(axis=1).reshape(-1, 3)
    balls = [(centre + 50, rng.uniform(0.12, 0.4)) for centre in centres]
    world = World((100, 100, 100), [], balls)
    rays = _rays(*[np.linspace(-0.2, 0.2, rng.integers(170, 260))] * 2)
    pivot = Sim3(translation=np.array([-10.0, 0, 0]))
    scans: list[Array] = []
    poses = []
    for yaw in (rng.uniform(0.4, 1.5), 0.0):
        eye = 50 - 10 * np.cos(yaw), 50 - 10 * np.sin(yaw), 50.0
        points, pose = world.scan(eye, rays, yaw, rng.uniform(0.002, 0.01), len(scans))
        scans.append(pivot.apply(points[points[:, 0] < 20]))
        poses.append(pose @ pivot.inverse())
    return scans[0], scans[1], poses[1].inverse() @ poses[0]


def roof_pair(seed: int = 0) -> tuple[Array, Array, Sim3]:
    """Two airborne surveys of one building's roof, which slides along its ridge up to its ends."""
    rng = np.random.default_rng([seed, 10])
    length, width = rng.uniform((15, 8), (60, 25))
    ridge, slopes = width * rng.uniform(0.15, 0.4), rng.uniform(0.15, 0.9, 2)
    surveys = []
    for count in rng.integers(3000, 12000, 2):
        x, y = rng.uniform(0, (length, width), (count, 2)).T
        z = np.minimum(slopes[0] * (y - ridge), slopes[1] * (ridge - y))
        points = np.column_stack([x + 500, y + 300, z])
        surveys.append(points + rng.normal(0, rng.uniform(0.01, 0.05), points.shape))
    truth = random_pose(int(rng.integers(2**31)))
    return truth.inverse().apply(surveys[0]), surveys[1], truth


def laser_pair(seed: int = 0, rays: int = 720) -> tuple[Array, Array, Sim3]:
    """Two scans of a furnished hall by a 2D laser, at any yaw, each in its sensor's frame."""
    rng = np.random.default_rng([seed, 6])
    length, width = rng.uniform((8, 5), (20, 12))
    start = np.array([length * rng.uniform(0.35, 0.65), width * rng.uniform(0.35, 0.65), 0.3])
    end = start + np.array([*rng.uniform(-1, 1, 2), 0])
    boxes = []
    for _ in range(rng.integers(8, 20)):
        foot = rng.uniform(0, (length, width, 0))
        if min(np.linalg.norm(foot - start), np.linalg.norm(foot - end)) > 1.5:
            boxes.append(_box(foot, rng.uniform((0.3, 0.3, 1), (2, 1.2, 1)), rng.uniform(0, np.pi)))
    field = rng.choice([1.5, 2]) * np.pi
    fan = _rays(field * (np.arange(rays) / rays - 0.5), np.zeros(1))
    world = World((length, width, 3), boxes, [])
    yaws = rng.uniform(-np.pi, np.pi, 2).tolist()
    return world.pair([tuple(end), tuple(start)], fan, yaws, rng.uniform(0.003, 0.015))


def terrain(
    count: int,
    seed: int,
    corner: tuple[float, float] = (0, 0),
    size: tuple[float, float] = (1, 1),
    noise: float = 2e-4,
) -> Array:
    """Random samples of a patch of one rolling landscape, whose hills are about 0.1 wide."""
    landscape_rng = np.random.default_rng(5)  # the same landscape for every seed
    waves = landscape_rng.normal(0, 18, (2, 40))
    phases = landscape_rng.uniform(0, 2 * np.pi, 40)
    rng = np.random.default_rng(seed)
    points = np.empty((count, 3))
    for rows in blocks(count):
        xy = corner + rng.random((rows.stop - rows.start, 2)) * size
        heights = 0.006 * np.sin((xy @ waves + phases).astype("f4")).sum(axis=1)
        points[rows, :2] = xy
        points[rows, 2] = heights + rng.normal(0, noise, len(xy))
    return points


def random_pose(seed: int, scale: float = 1.0, shift: float = 5.0) -> Sim3:
    rng = np.random.default_rng([seed, 7])
    quaternion = rng.normal(size=4)
    quaternion /= np.linalg.norm(quaternion)
    return Sim3.from_quaternion(scale, quaternion, shift * rng.normal(size=3))
