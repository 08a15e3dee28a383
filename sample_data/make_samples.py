"""Write the sample files, from a simulated scan of a furnished room.

    python sample_data/make_samples.py [FOLDER]

src.ply and tgt.ply are two estimates of one depth image, as two overlapping runs of a monocular
reconstruction give them: row i of each is the same pixel. Depth noise grows with range, pixels at
depth edges float between the surfaces, glass returns nothing, some depths are wild, and a box has
moved. truth.txt maps src.ply onto tgt.ply.

scan_a.ply and scan_b.ply are seen from two places, so their rows do not match. scan_truth.txt maps
a onto b.
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np

from regcli.bench.scenes import World, camera
from regcli.core.arrays import Array
from regcli.core.cloud import Cloud
from regcli.core.sim3 import Sim3, rotation_about
from regcli.io import transforms
from regcli.io.clouds import write_cloud

ROOM = (7.0, 5.0, 2.8)
BOXES = [
    ((4.2, 0.0, 0.0), (6.4, 0.7, 0.9)),  # a counter
    ((6.4, 1.4, 0.0), (7.0, 2.6, 2.1)),  # a cupboard
    ((3.2, 2.0, 0.7), (4.8, 3.0, 0.78)),  # a table top
    ((3.9, 2.4, 0.0), (4.1, 2.6, 0.7)),  # and its leg
    ((2.6, 4.1, 0.0), (5.0, 5.0, 0.45)),  # a sofa
    ((2.6, 4.7, 0.45), (5.0, 5.0, 0.95)),
    ((0.0, 0.8, 1.3), (0.35, 2.9, 1.9)),  # a shelf
    ((1.9, 0.0, 0.0), (2.3, 0.4, 2.8)),  # a pillar
]
BALLS = [
    ((4.4, 2.7, 0.98), 0.2),
    ((6.1, 4.2, 0.45), 0.45),
    ((5.0, 0.35, 1.15), 0.25),
    ((0.8, 4.0, 0.35), 0.35),
]
TRUTH = Sim3(1.35, rotation_about([0.1, -0.25, 0.6]), np.array([2.0, -1.0, 0.4]))


def room(boxes: list[tuple[tuple[float, ...], tuple[float, ...]]]) -> World:
    upright = [(np.mean(box, axis=0), np.ptp(box, axis=0) / 2, np.eye(3)) for box in boxes]
    return World(ROOM, upright, [(np.array(centre), radius) for centre, radius in BALLS])


def camera_rays(width: int, height: int, yaw: float) -> Array:
    left, up = np.meshgrid(np.linspace(0.75, -0.75, width), np.linspace(0.5, -0.5, height))
    rays = np.column_stack([np.ones(left.size), left.ravel(), up.ravel()])
    rotation = rotation_about([0, 0, yaw]) @ rotation_about([0, 0.2, 0])
    return rays / np.linalg.norm(rays, axis=1, keepdims=True) @ rotation.T


def depth_estimate(crate_at: float, rng: np.random.Generator) -> Array:
    eye = np.array([0.9, 2.2, 1.5])
    rays = camera_rays(128, 96, 0.1)
    depth = room([*BOXES, ((crate_at, 1.0, 0.0), (crate_at + 0.6, 1.6, 0.6))]).depths(eye, rays)
    step = np.roll(depth, 1) - depth
    depth += np.where(np.abs(step) > 0.3, step * rng.random(len(depth)), 0)
    noise = rng.normal(1, 0.002, len(depth))
    is_wild = rng.random(len(depth)) < 0.05
    depth *= noise * np.where(is_wild, rng.uniform(0.3, 3, len(depth)), 1)
    points = eye + depth[:, None] * rays
    points[(np.abs(points - (7.0, 3.6, 1.7)) < (0.1, 0.6, 0.5)).all(axis=1)] = np.nan  # a window
    return points


def write_samples(folder: Path) -> None:
    rng = np.random.default_rng(1)
    write_cloud(
        folder / "src.ply", Cloud(TRUTH.inverse().apply(depth_estimate(3.0, rng)), single=True)
    )
    write_cloud(folder / "tgt.ply", Cloud(depth_estimate(3.5, rng), single=True))
    (folder / "truth.txt").write_bytes(transforms.encode(TRUTH, "matrix"))
    source, target, truth = room(BOXES).pair(
        [(1.6, 3.7, 1.7), (0.9, 1.5, 1.5)], camera(128, 96), (-0.5, 0.25)
    )
    for name, points in (("scan_a.ply", source), ("scan_b.ply", target)):
        write_cloud(folder / name, Cloud(points[rng.random(len(points)) < 0.95], single=True))
    (folder / "scan_truth.txt").write_bytes(transforms.encode(truth, "matrix"))


if __name__ == "__main__":
    write_samples(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
