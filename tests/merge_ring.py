"""What loop closures do to a ring of 15 scans.

python tests/merge_ring.py SEED      a simulated room
python tests/merge_ring.py dragon    the Stanford dragon, from the folder REGCLI_SHARED
"""

import json
import sys
import tempfile

import numpy as np
from scipy.optimize import least_squares
from scipy.spatial import KDTree

from helpers import SHARED
from regcli.bench import scenes
from regcli.core.options import Options
from regcli.core.sim3 import Sim3, rotation_about
from regcli.core.stages import Stages
from regcli.io.clouds import read_cloud
from regcli.jobs.merge.multiway import edge_of
from regcli.jobs.merge.plan import Plan
from regcli.jobs.merge.route import find_poses
from regcli.registration.pose_graph import Edge, optimise

COUNT = 15


def dragon():
    cases = json.loads((SHARED / "real/cases.json").read_text())
    case = next(case for case in cases if case["name"] == "dragon_ring")
    paths = [str(SHARED / "real" / name) for name in case["scans"]]
    return paths, [Sim3.from_matrix(matrix) for matrix in case["poses"]]


def simulated(seed, folder):
    world = scenes.World.random(seed)
    paths = [f"{folder}/{k}.npy" for k in range(COUNT)]
    poses = []
    for k, angle in enumerate(np.arange(COUNT) * 2 * np.pi / COUNT):
        eye = 4.5 - 2.5 * np.cos(angle), 3 - 2.2 * np.sin(angle), 2.1
        points, pose = world.scan(eye, scenes.camera(110, 80), angle, noise=0.01, seed=k)
        np.save(paths[k], points)
        poses.append(pose)
    return paths, poses


def surface_gap(poses, clouds, max_distance):
    """The mean point-to-plane distance from the next five scans to each scan, where they meet."""
    placed = [pose.apply(points) for pose, points in zip(poses, clouds, strict=True)]
    gaps = []
    for k, own in enumerate(placed):
        tree = KDTree(own)
        others = np.concatenate([placed[(k + ahead) % len(placed)][::5] for ahead in range(1, 6)])
        distances, _ = tree.query(others, distance_upper_bound=max_distance)
        others = others[distances < max_distance]
        patches = own[tree.query(others, 8)[1]]
        spread = patches - patches.mean(axis=1, keepdims=True)
        normals = np.linalg.eigh(spread.swapaxes(1, 2) @ spread)[1][..., 0]
        gaps.append(np.abs(((others - patches[:, 0]) * normals).sum(axis=1)))
    return np.concatenate(gaps).mean()


def displacements(poses, others, clouds):
    """For each scan, how its points move between the two sets of poses."""
    scans = zip(poses, others, clouds, strict=True)
    return [pose.apply(points) - other.apply(points) for pose, other, points in scans]


def errors_mm(poses, others, clouds):
    """The RMS displacement of each scan but the first, which sets the frame."""
    shifts = displacements(poses, others, clouds)[1:]
    return 1e3 * np.array([np.sqrt(np.square(shift).sum(axis=1).mean()) for shift in shifts])


def on_a_turntable(poses, clouds):
    """The nearest poses that are equal steps of one full turn about one axis."""
    samples = [points[::500] for points in clouds]

    def turntable(parameters):
        axis, centre = parameters[:3], parameters[3:]
        step = 2 * np.pi / COUNT * axis / np.linalg.norm(axis)
        return [Sim3.through(1, rotation_about(k * step), centre, centre) for k in range(COUNT)]

    def residuals(parameters):
        return np.concatenate(displacements(turntable(parameters), poses, samples)).ravel()

    start = np.r_[poses[1].quaternion_xyzw[:3], 0, 0, 0]
    return turntable(least_squares(residuals, start).x)


def false_loop(truth, clouds, like):
    """Scan 9 onto scan 2, 30 degrees off, and as certain as the edge `like`."""
    centre = clouds[9].mean(axis=0)
    turn = Sim3.through(1, rotation_about([0.3, 0.3, 0.3]), centre, centre)
    wrong = truth[2].inverse() @ truth[9] @ turn
    return Edge(9, 2, wrong, like.information, True, clouds[9][::50], like.stiffness)


def main(which):
    with tempfile.TemporaryDirectory() as folder:
        paths, poses = dragon() if which == "dragon" else simulated(int(which), folder)
        merged = find_poses(Plan(paths, Options(model="se3")), Stages())
        clouds = [read_cloud(path).points for path in paths]
    truth = [poses[0].inverse() @ pose for pose in poses]
    radius = np.median([size.radius for size in merged.sizes])
    spacing = np.median([size.spacing for size in merged.sizes])

    def solve(edges):
        return optimise([Sim3()] * COUNT, edges, scaled=False, radius=radius, soft=True)

    links = [link for link in merged.links if link.transform]
    chained = solve([edge_of(link) for link in links if link.attempt.kind != "loop"]).poses
    print(f"{len(merged.links)} pairs tried, {merged.descriptor_sets} sets of descriptors")
    looped = solve([edge_of(link) for link in links]).poses
    rows = {"reference": truth, "chained": chained, "with loops": looped, "refined": merged.poses}
    for name, found in rows.items():
        error = errors_mm(found, truth, clouds).mean()
        degrees = np.mean([(found[k] @ truth[k].inverse()).degrees for k in range(1, COUNT)])
        line = f"{name}: {error:.3f} mm and {degrees:.3f} degrees from the reference"
        line += f"; surfaces {1e3 * surface_gap(found, clouds, spacing):.3f} mm apart"
        if which == "dragon":
            off_turntable = errors_mm(found, on_a_turntable(found, clouds), clouds).mean()
            line += f"; {off_turntable:.3f} mm from a turntable"
        print(line)

    edges = [edge_of(link) for link in links]
    planted = solve([*edges, false_loop(truth, clouds, edges[0])])
    moved = errors_mm(planted.poses, solve(edges).poses, clouds).max()
    print(f"false loop: weight {planted.weights[-1]}, moves {moved:.1e} mm")


if __name__ == "__main__":
    main(sys.argv[1])
