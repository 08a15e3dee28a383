"""What loops do to a ring of 15 scans: `python tests/merge_ring.py dragon|SEED`. A seed simulates a room."""

import json
import sys
import tempfile

import numpy as np
from scipy.spatial import KDTree

from helpers import SHARED
from regcli.bench import scenes
from regcli.core.options import Options
from regcli.core.sim3 import Sim3, rotation_about
from regcli.core.stages import Stages
from regcli.io.clouds import read_cloud
from regcli.jobs.merge.run import Plan, edge_of, merge_scans
from regcli.registration.pose_graph import Edge, optimise


def dragon():
    case = next(
        case
        for case in json.loads((SHARED / "real/cases.json").read_text())
        if case["name"] == "dragon_ring"
    )
    return [str(SHARED / "real" / name) for name in case["scans"]], list(
        map(Sim3.from_matrix, case["poses"])
    )


def simulated(seed, folder):
    world, paths, poses = scenes.World.random(seed), [f"{folder}/{k}.npy" for k in range(15)], []
    for k, angle in enumerate(np.arange(15) * 2 * np.pi / 15):
        eye = 4.5 - 2.5 * np.cos(angle), 3 - 2.2 * np.sin(angle), 2.1
        points, pose = world.scan(eye, scenes.camera(110, 80), angle, noise=0.01, seed=k)
        np.save(paths[k], points)
        poses.append(pose)
    return paths, poses


def surface_gap(poses, clouds, reach):
    """The mean distance from each scan's points to the tangent planes of the next five scans, within `reach`."""
    placed, gaps = [pose.apply(points) for pose, points in zip(poses, clouds, strict=True)], []
    for k, own in enumerate(placed):
        tree = KDTree(own)
        others = np.concatenate([placed[(k + ahead) % len(placed)][::5] for ahead in range(1, 6)])
        others = others[tree.query(others, distance_upper_bound=reach)[0] < reach]
        patches = own[tree.query(others, 8)[1]]
        spread = patches - patches.mean(axis=1, keepdims=True)
        normals = np.linalg.eigh(spread.swapaxes(1, 2) @ spread)[1][..., 0]
        gaps.append(np.abs(((others - patches[:, 0]) * normals).sum(axis=1)))
    return np.concatenate(gaps).mean()


def on_a_turntable(poses, clouds):
    """The poses, were they equal steps of one full turn about the axis that suits them best."""
    from scipy.optimize import least_squares

    def turned(x):
        axis, centre = 2 * np.pi / len(poses) * x[:3] / np.linalg.norm(x[:3]), x[3:]
        return [
            Sim3.through(1, rotation_about(k * axis), centre, centre) for k in range(len(poses))
        ]

    def misses(x):
        both = zip(turned(x), poses, clouds, strict=True)
        return np.concatenate(
            [(a.apply(points[::500]) - b.apply(points[::500])).ravel() for a, b, points in both]
        )

    return turned(least_squares(misses, np.r_[poses[1].quaternion_xyzw[:3], 0, 0, 0]).x)


def main(which):
    with tempfile.TemporaryDirectory() as folder:
        paths, poses = dragon() if which == "dragon" else simulated(int(which), folder)
        merged, clouds = (
            merge_scans(Plan(paths, Options(model="se3")), Stages()),
            [read_cloud(p).points for p in paths],
        )
    truth, radius = (
        [poses[0].inverse() @ pose for pose in poses],
        np.median([size.radius for size in merged.sizes]),
    )

    def solve(edges):
        return optimise([Sim3()] * 15, edges, scaled=False, radius=radius, soft=True)

    def apart(some, others):
        shifts = [
            a.apply(points) - b.apply(points)
            for a, b, points in zip(some, others, clouds, strict=True)
        ]
        return 1e3 * np.array(
            [np.sqrt(np.square(shift).sum(axis=1).mean()) for shift in shifts[1:]]
        )

    links = [link for link in merged.links if link.transform]
    chained = solve([edge_of(link) for link in links if link.attempt.kind != "loop"]).poses
    print(f"{len(merged.links)} pairs tried, {merged.described} sets of descriptors")
    reach = np.median([size.spacing for size in merged.sizes])
    for name, found in (("reference", truth), ("chained", chained), ("with loops", merged.poses)):
        turn = np.mean(
            [(a @ b.inverse()).degrees for a, b in zip(found[1:], truth[1:], strict=True)]
        )
        line = (
            f"{name}: {apart(found, truth).mean():.3f} mm and {turn:.3f} degrees from the reference"
        )
        line += f"; surfaces {1e3 * surface_gap(found, clouds, reach):.3f} mm apart"
        if which == "dragon":
            line += (
                f"; {apart(found, on_a_turntable(found, clouds)).mean():.3f} mm from a turntable"
            )
        print(line)
    edges, middle = list(map(edge_of, links)), clouds[9].mean(axis=0)
    wrong = (
        truth[2].inverse()
        @ truth[9]
        @ Sim3.through(1, rotation_about([0.3, 0.3, 0.3]), middle, middle)
    )
    planted = solve(
        [*edges, Edge(9, 2, wrong, edges[0].information, True, clouds[9][::50], edges[0].stiffness)]
    )
    print(
        f"false loop: weight {planted.weights[-1]}, moves {apart(planted.poses, solve(edges).poses).max():.1e} mm"
    )


if __name__ == "__main__":
    main(sys.argv[1])
