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
