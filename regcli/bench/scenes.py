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
    """A hall from the origin to `size`, or only its floor if `outdoors`, with boxes and balls in it."""

    def __init__(
        self,
        size: Triple,
        boxes: Sequence[Box],
        balls: Sequence[tuple[Array, float]],
        outdoors: bool = False,
    ) -> None:
        self.size, self.boxes, self.balls, self.outdoors = np.array(size), boxes, balls, outdoors

    @classmethod
    def random(
        cls, seed: int, size: Triple = (9, 6, 3), things: int = 36, outdoors: bool = False
    ) -> World:
        rng = np.random.default_rng([seed, 99])
        places = rng.uniform(0, 1, (things, 3)) * (size[0], size[1], 0)
        halves = rng.uniform((0.04, 0.04, 0.08), (0.18, 0.18, 0.5), (things, 3)) * size[2]
        turns = [rotation_about([0, 0, angle]) for angle in rng.uniform(0, np.pi, things)]
        boxes, round_ones = list(zip(places, halves, turns, strict=True)), things // 4
        balls = [(place + half * (0, 0, 0.5), half[0]) for place, half, _ in boxes[:round_ones]]
        return cls(size, boxes[round_ones:], balls, outdoors)

    @np.errstate(all="ignore")
    def depths(self, eye: Array, rays: Array) -> Array:
        """The distance along each unit ray to the first surface."""
        walls = (np.array([[0, 0, 0], self.size])[:, None] - eye) / rays
        nearest = walls.max(axis=0).min(axis=1)
        if self.outdoors:
            nearest = np.where(nearest == walls[0, :, 2], nearest, np.inf)
        for centre, half, turn in self.boxes:
            crossings = (np.array([-half, half])[:, None] - (eye - centre) @ turn) / (rays @ turn)
            enter, leave = crossings.min(axis=0).max(axis=1), crossings.max(axis=0).min(axis=1)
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
        depths = np.where(depths < np.inf, depths, np.nan) + np.random.default_rng(seed).normal(
            0, noise, len(rays)
        )
        return depths[:, None] * rays, pose

    def pair(
        self,
        eyes: Sequence[Triple],
        rays: Array,
        yaws: Sequence[float] = (0.4, 0.0),
        noise: float = 0.003,
    ) -> tuple[Array, Array, Sim3]:
        """Source, target and truth. The source has one row less, so that the rows cannot pass for pairs."""
        (source, here), (target, there) = (
            self.scan(eyes[k], rays, yaws[k], noise, k) for k in (0, 1)
        )
        return source[1:], target, there.inverse() @ here


def _rays(azimuths: Array, elevations: Array) -> Array:
    azimuth, elevation = (angles.ravel() for angles in np.meshgrid(azimuths, elevations))
    return np.column_stack(
        [
            np.cos(elevation) * np.cos(azimuth),
            np.cos(elevation) * np.sin(azimuth),
            np.sin(elevation),
        ]
    )


def camera(width: int = 160, height: int = 120) -> Array:
    return _rays(np.linspace(-0.7, 0.7, width), np.linspace(-0.7, 0.25, height))


def lidar(rings: int = 48, steps: int = 500) -> Array:
    return _rays(np.linspace(-np.pi, np.pi, steps, endpoint=False), np.linspace(-0.6, 0.35, rings))


def room_pair(seed: int = 0, **how: Any) -> tuple[Array, Array, Sim3]:
    return World.random(seed).pair([(1.0, 2.0, 2.1), (0.7, 3.1, 1.9)], camera(), **how)


def street_pair(seed: int = 0) -> tuple[Array, Array, Sim3]:
    return World.random(seed, (90, 70, 12), 70, True).pair(
        [(42, 35, 6.5), (49, 33, 6.5)], lidar(), noise=0.02
    )


def terrain(
    count: int,
    seed: int,
    corner: tuple[float, float] = (0, 0),
    size: tuple[float, float] = (1, 1),
    noise: float = 2e-4,
) -> Array:
    """Random samples of a patch of one rolling landscape, whose hills are about 0.1 wide."""
    hills, rng, points = np.random.default_rng(5), np.random.default_rng(seed), np.empty((count, 3))
    waves, phases = hills.normal(0, 18, (2, 40)), hills.uniform(0, 2 * np.pi, 40)
    for rows in blocks(count):
        xy = points[rows, :2] = corner + rng.random((rows.stop - rows.start, 2)) * size
        points[rows, 2] = 0.006 * np.sin((xy @ waves + phases).astype("f4")).sum(
            axis=1
        ) + rng.normal(0, noise, len(xy))
    return points


def random_pose(seed: int, scale: float = 1.0, shift: float = 5.0) -> Sim3:
    rng = np.random.default_rng([seed, 7])
    quaternion = rng.normal(size=4)
    return Sim3.from_quaternion(
        scale, quaternion / np.linalg.norm(quaternion), shift * rng.normal(size=3)
    )
