"""Simulated drives: a spinning LiDAR that moves while it sweeps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from regcli.bench import scenes
from regcli.core.arrays import Array, lengths
from regcli.core.sim3 import Sim3, rotation_about

PERIOD = 0.1  # seconds from one sweep to the next

# From N times, in seconds, to the sensor's (N, 3) positions and N headings.
Route = Callable[[Array], tuple[Array, Array]]


@dataclass(frozen=True)
class Drive:
    world: scenes.World  # of boxes
    route: Route
    rays: Array = field(default_factory=lambda: scenes.lidar(16, 180))
    max_range: float = 30.0
    noise: float = 0.01

    def pose(self, seconds: float) -> Sim3:
        (position,), (heading,) = self.route(np.array([seconds]))
        return Sim3(1.0, rotation_about([0, 0, heading]), position)

    def sweeps(self, count: int, skewed: bool = False) -> Iterator[tuple[Array, Array]]:
        """Each sweep's points in the sensor's frame, and their seconds after its start."""
        x, y, z = self.rays.T
        delays = PERIOD * (np.arctan2(y, x) + np.pi) / (2 * np.pi) * skewed
        boxes = self.world.boxes
        centres = np.reshape([centre for centre, _, _ in boxes], (-1, 3))
        reaches = self.max_range + lengths(np.reshape([half for _, half, _ in boxes], (-1, 3)))
        for index in range(count):
            eyes, headings = self.route(index * PERIOD + delays)
            cos, sin = np.cos(headings), np.sin(headings)
            rays = np.column_stack([cos * x - sin * y, sin * x + cos * y, z])
            near = list(compress(boxes, lengths(centres - eyes[0]) < reaches))
            length, width, height = self.world.size
            world = scenes.World((length, width, height), near, [], self.world.outdoors)
            depths = world.depths(eyes, rays)
            depths += np.random.default_rng(index).normal(0, self.noise, len(rays))
            seen = depths < self.max_range
            yield depths[seen, None] * self.rays[seen], delays[seen]


def town(route: Route, seconds: float, seed: int = 0) -> scenes.World:
    """Buildings and cars on both sides of the route, which must keep to positive x and y."""
    rng = np.random.default_rng([seed, 11])
    path, _ = route(np.arange(0, seconds, PERIOD))
    low, high = path.min(axis=0) - 25, path.max(axis=0) + 25
    boxes = []
    for x in np.arange(low[0], high[0], 9):
        for y in np.arange(low[1], high[1], 9):
            half = rng.uniform((0.7, 0.7, 0.7), (3, 3, 4))
            centre = np.array([x + rng.uniform(-3, 3), y + rng.uniform(-3, 3), half[2]])
            clearance = lengths(path[:, :2] - centre[:2]).min() - np.hypot(*half[:2])
            if 1.5 < clearance < 20:
                boxes.append((centre, half, rotation_about([0, 0, rng.uniform(0, np.pi)])))
    return scenes.World((1e5, 1e5, 1e5), boxes, [], outdoors=True)


def loops(radius: float = 30.0, speed: float = 8.0, advance: float = 0.25) -> Route:
    """Circles whose centre moves on at `advance` times the speed, so the route crosses itself."""

    def route(seconds: Array) -> tuple[Array, Array]:
        angle = speed * seconds / radius
        x = 100 + radius * (1 + np.sin(angle) + advance * angle)
        y = 100 + radius * (1 - np.cos(angle))
        heading = np.arctan2(np.sin(angle), np.cos(angle) + advance)
        return np.column_stack([x, y, np.full(len(x), 1.8)]), heading

    return route


def straight(start: scenes.Triple, speed: float = 8.0, swerve: float = 0.0) -> Route:
    """Along x. The sensor turns to and fro, at up to `swerve` radians a second."""

    def route(seconds: Array) -> tuple[Array, Array]:
        return start + np.outer(seconds, (speed, 0, 0)), swerve / 2 * (1 - np.cos(2 * seconds))

    return route
