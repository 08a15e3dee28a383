"""What loops do to a ring of 15 scans: `python tests/merge_ring.py dragon|SEED`. A seed simulates a room."""

import json
import sys
import tempfile

import numpy as np

from helpers import SHARED
from regcli.bench import scenes
from regcli.core.options import Options
from regcli.core.sim3 import Sim3, rotation_about
from regcli.core.stages import Stages
from regcli.io.clouds import read_cloud
from regcli.pipelines.scans import Plan, edge_of, merge_scans
from regcli.solve.pose_graph import Edge, optimise


def dragon():
    case = next(case for case in json.loads((SHARED / "real/cases.json").read_text()) if case["name"] == "dragon_ring")
    return [str(SHARED / "real" / name) for name in case["scans"]], list(map(Sim3.from_matrix, case["poses"]))


def simulated(seed, folder):
    world, paths, poses = scenes.World.random(seed), [f"{folder}/{k}.npy" for k in range(15)], []
    for k, angle in enumerate(np.arange(15) * 2 * np.pi / 15):
        eye = 4.5 - 2.5 * np.cos(angle), 3 - 2.2 * np.sin(angle), 2.1
        points, pose = world.scan(eye, scenes.camera(110, 80), angle, noise=0.01, seed=k)
        np.save(paths[k], points)
        poses.append(pose)
    return paths, poses


def main(which):
    with tempfile.TemporaryDirectory() as folder:
        paths, poses = dragon() if which == "dragon" else simulated(int(which), folder)
        merged, clouds = merge_scans(Plan(paths, Options(model="se3")), Stages()), [read_cloud(p).points for p in paths]
    truth, radius = [poses[0].inverse() @ pose for pose in poses], np.median([size.radius for size in merged.sizes])

    def solve(edges):
        return optimise([Sim3()] * 15, edges, scaled=False, radius=radius, soft=True)

    def apart(some, others):
        shifts = [a.apply(points) - b.apply(points) for a, b, points in zip(some, others, clouds, strict=True)]
        return 1e3 * np.array([np.sqrt(np.square(shift).sum(axis=1).mean()) for shift in shifts[1:]])

    links = [link for link in merged.links if link.transform]
    chained = solve([edge_of(link) for link in links if link.attempt.kind != "loop"]).poses
    print(f"{len(merged.links)} pairs tried, {merged.described} sets of descriptors")
    for name, found in (("chained", chained), ("with loops", merged.poses)):
        errors, turn = (
            apart(found, truth),
            np.mean([(a @ b.inverse()).degrees for a, b in zip(found[1:], truth[1:], strict=True)]),
        )
        print(f"{name}: mean {errors.mean():.3f} mm and {turn:.3f} degrees; last scan {errors[-1]:.3f} mm")
    edges, middle = list(map(edge_of, links)), clouds[9].mean(axis=0)
    wrong = truth[2].inverse() @ truth[9] @ Sim3.through(1, rotation_about([0.3, 0.3, 0.3]), middle, middle)
    planted = solve([*edges, Edge(9, 2, wrong, edges[0].information, True, clouds[9][::50])])
    print(f"false loop: weight {planted.weights[-1]}, moves {apart(planted.poses, solve(edges).poses).max():.1e} mm")


if __name__ == "__main__":
    main(sys.argv[1])
