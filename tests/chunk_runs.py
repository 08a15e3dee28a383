"""Chunk runs with a known answer, and DA3's method to compare with. Run this file for the figures in docs/chunks.md."""

import json
import sys
import tempfile
import types
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from helpers import SHARED
from regcli.bench.scenes import World, random_pose
from regcli.compat import robust_weighted_estimate_sim3_triton
from regcli.core.options import Options
from regcli.core.sim3 import Sim3, rotation_about, skew
from regcli.core.stages import Stages
from regcli.jobs.chunks.run import realign
from regcli.jobs.chunks.run_folder import find_run

KITCHEN = SHARED / "real" / "kitchen_depth"


class Prediction:
    __module__ = "depth_anything_3.specs"


class Dict(dict):
    """Pickles as addict's does."""

    __module__ = "addict.addict"

    def __getnewargs__(self):
        return tuple(self.items())

    def __getstate__(self):
        return self


class Video(NamedTuple):
    depths: np.ndarray
    intrinsics: np.ndarray
    cameras: list


def _rays(intrinsics, height, width):
    v, u = np.mgrid[:height, :width]
    return np.stack([u, v, np.ones_like(u)], -1) @ np.linalg.inv(intrinsics).T


def room(frames=15, height=24, width=32):
    """A camera that walks a circle in a simulated room."""
    world, depths, cameras = World.random(1), [], []
    intrinsics = np.array([[0.8 * width, 0, width / 2], [0, 0.9 * width, height / 2], [0, 0, 1]])
    rays = _rays(intrinsics, height, width).reshape(-1, 3)
    norms = np.linalg.norm(rays, axis=1)
    for angle in np.linspace(0, 2 * np.pi, frames, endpoint=False):
        eye = np.array([4.5 + np.cos(angle), 3 + np.sin(angle), 2.2])
        cameras.append(Sim3(1.0, rotation_about([0, 0, angle]) @ rotation_about([-2, 0, 0]), eye))
        depths.append(world.depths(eye, rays / norms[:, None] @ cameras[-1].rotation.T) / norms)
    return Video(np.reshape(depths, (frames, height, width)), intrinsics, cameras)


def kitchen(step=8):
    from PIL import Image

    case = next(
        c
        for c in json.loads((KITCHEN.parent / "cases.json").read_text())
        if c["name"] == "kitchen_depth_frames"
    )
    stored = np.array(
        [np.asarray(Image.open(KITCHEN.parent / scan))[::step, ::step] for scan in case["scans"]]
    )
    fx, fy, cx, cy = (case["intrinsics"][key] / step for key in ("fx", "fy", "cx", "cy"))
    cameras = [Sim3.from_matrix(pose) for pose in case["poses"]]
    return Video(
        np.where(stored == 65535, 0, stored / 1000),
        np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]),
        cameras,
    )


def infer(video, frames, rng, noise=0.01, sky=0.0):
    """What a network would give: a frame and scale of its own, and noise as a share of each depth.

    The top `sky` share of each image gets any depth from 10 to 1,000 times the usual, at full confidence.
    """
    onto = random_pose(int(rng.integers(1 << 30)), float(np.exp(rng.uniform(-0.4, 0.4))), 1.0)
    depth = video.depths[frames] * (1 + noise * rng.normal(size=video.depths[frames].shape))
    conf = rng.uniform(2, 6, depth.shape) * (depth > 0)
    top = np.s_[:, : round(sky * depth.shape[1])]
    depth[top] = np.median(depth) * 10 ** rng.uniform(1, 3, depth[top].shape)
    conf[top] = rng.uniform(2, 6, depth[top].shape)
    cameras = [Sim3(1.0, (c := onto @ video.cameras[f]).rotation, c.translation) for f in frames]
    depth *= onto.scale
    rays = _rays(video.intrinsics, *depth.shape[1:])
    return {
        "depth": depth.astype("f4"),
        "conf": conf.astype("f4"),
        "points": np.array(
            [c.apply(rays * d[..., None]) for c, d in zip(cameras, depth, strict=True)], "f4"
        ),
        "cameras": np.array([c.matrix for c in cameras]),
        "intrinsics": np.array([video.intrinsics] * len(frames), "f4"),
        "images": np.array([np.full((*depth.shape[1:], 3), (f, 100, 200)) for f in frames], "u1"),
    }


def save(stem, made, layout, npz=False, without=()):
    if layout == "da3":
        record = {key: made[key] for key in ("depth", "conf", "intrinsics")}
        record |= {
            "extrinsics": np.linalg.inv(made["cameras"])[:, :3].astype("f4"),
            "processed_images": made["images"],
        }
    else:
        record = {
            "world_points": made["points"],
            "world_points_conf": made["conf"],
            "depth": made["depth"][..., None],
        }
        record |= {
            "extrinsic": made["cameras"].astype("f4"),
            "intrinsic": made["intrinsics"],
            "mask": made.get("mask"),
        }
        record |= {"images": made["images"].transpose(0, 3, 1, 2).astype("f4") / 255}
    record = {key: value for key, value in record.items() if key not in without}
    stem.parent.mkdir(parents=True, exist_ok=True)
    if npz:
        return np.savez(stem, **record)
    if layout == "da3":
        fields, record = record, Prediction()
        vars(record).update(
            fields, is_metric=Dict(), aux=Dict(note=Dict(a=1)), scale_factor=np.float32(2), sky=None
        )
    names = ("depth_anything_3", "depth_anything_3.specs", "addict", "addict.addict")
    with mock.patch.dict(
        sys.modules, dict.fromkeys(names, types.SimpleNamespace(Prediction=Prediction, Dict=Dict))
    ):
        return np.save(stem, record)


class Planted:
    """A run in memory. Each loop is (a0, a1, b0, b1)."""

    def __init__(self, video, seed=0, size=6, overlap=3, loops=(), **how):
        rng, count = np.random.default_rng(seed), len(video.depths)
        self.video, self.overlap, self.starts = (
            video,
            overlap,
            range(0, count - overlap, size - overlap),
        )
        self.chunks = [
            infer(video, list(range(s, min(s + size, count))), rng, **how) for s in self.starts
        ]
        self.loops = {
            ends: infer(video, [*range(*ends[:2]), *range(*ends[2:])], rng, **how) for ends in loops
        }
        first, truth = self.chunks[0]["cameras"], video.cameras
        scale = np.linalg.norm(truth[1].translation - truth[0].translation) / np.linalg.norm(
            (first[1] - first[0])[:, 3]
        )
        self.to_truth = truth[0] @ Sim3(scale) @ Sim3.from_matrix(first[0]).inverse()

    def write(self, folder, layout="da3", **how):
        for k, made in enumerate(self.chunks):
            save(folder / "_tmp_results_unaligned" / f"chunk_{k}", made, layout, **how)
        for ends, made in self.loops.items():
            save(
                folder / "_tmp_results_loop" / "_".join(map(str, ("loop", *ends))),
                made,
                layout,
                **how,
            )
        return folder

    def error(self, centres):
        """The RMS distance of the cameras from the truth, with chunk 0 held where it was planted."""
        truth = [camera.translation for camera in self.video.cameras]
        return float(np.sqrt(np.square(self.to_truth.apply(centres) - truth).sum(axis=1).mean()))

    def owner(self, frame):
        return max(k for k, start in enumerate(self.starts) if start <= frame)


def solve(folder, device="numpy", **how):
    return realign(find_run(folder), Options(device=device).for_pairing("rows"), Stages(), **how)


def centres(found):
    return [pose.translation for pose in found.camera_poses()]


def _da3_fit(source, these, target, those):
    a, b = source["conf"][these], target["conf"][those]
    kept = np.minimum(a, b) > 0.1 * min(np.median(a), np.median(b))
    pairs = source["points"][these][kept], target["points"][those][kept], np.sqrt(a * b)[kept]
    s, r, t = robust_weighted_estimate_sim3_triton(*pairs, delta=0.1, max_iters=5)
    return Sim3(float(s), r.astype(float), t.astype(float))


def da3_centres(run):
    """DA3's method: Huber fits from least squares, then a graph on the Sim3 logarithm with equal weights."""
    from scipy.linalg import expm
    from scipy.optimize import least_squares
    from scipy.spatial.transform import Rotation

    poses, edges = [Sim3()], []
    for k in range(1, len(run.chunks)):
        edges.append(
            (
                k,
                k - 1,
                _da3_fit(
                    run.chunks[k], np.s_[: run.overlap], run.chunks[k - 1], np.s_[-run.overlap :]
                ),
            )
        )
        poses.append(poses[-1] @ edges[-1][2])
    for (a0, a1, b0, b1), made in run.loops.items():
        a, b = run.owner(a0), run.owner(b0)
        onto_a = _da3_fit(
            made, np.s_[: a1 - a0], run.chunks[a], np.s_[a0 - run.starts[a] : a1 - run.starts[a]]
        )
        onto_b = _da3_fit(
            made, np.s_[a1 - a0 :], run.chunks[b], np.s_[b0 - run.starts[b] : b1 - run.starts[b]]
        )
        edges.append((a, b, onto_b @ onto_a.inverse()))

    def moved(x):
        steps = [Sim3(np.exp(v[6]), rotation_about(v[:3]), v[3:6]) for v in x.reshape(-1, 7)]
        return [poses[0], *(pose @ step for pose, step in zip(poses[1:], steps, strict=True))]

    def log(error):
        turn, growth, block = (
            Rotation.from_matrix(error.rotation).as_rotvec(),
            np.log(error.scale),
            np.eye(6, k=3),
        )
        block[:3, :3] = skew(turn) + growth * np.eye(3)
        return [*turn, *np.linalg.solve(expm(block)[:3, 3:], error.translation), growth]

    def residuals(x):
        now = moved(x)
        return np.ravel([log(z.inverse() @ now[b].inverse() @ now[a]) for a, b, z in edges])

    if run.loops:
        poses = moved(
            least_squares(residuals, np.zeros(7 * len(poses) - 7), max_nfev=30, ftol=1e-4).x
        )
    owners = [run.owner(frame) for frame in range(len(run.video.depths))]
    return [
        poses[k].apply(run.chunks[k]["cameras"][f - run.starts[k], :3, 3])
        for f, k in enumerate(owners)
    ]


def compare(video, seeds, folder, **how):
    """The mean camera error over the seeds: of DA3's method, then of regcli on each layout."""
    errors = []
    for seed in seeds:
        run = Planted(video, seed, **how)
        found = [solve(run.write(folder / layout, layout)) for layout in ("da3", "vggt")]
        assert [one.reason for one in found] == [None, None]
        errors.append([run.error(da3_centres(run)), *(run.error(centres(one)) for one in found)])
    return np.mean(errors, axis=0)


if __name__ == "__main__":
    print("mean camera error in mm: DA3's method, regcli on DA3's layout, regcli on VGGT-Long's")
    for share in (0.0, 0.05):
        for closures in ([], [(18, 21, 0, 3)]):
            with tempfile.TemporaryDirectory() as scratch:
                means = compare(kitchen(), range(20), Path(scratch), sky=share, loops=closures)
            print(
                f"sky {share:.0%}, {len(closures)} loops:",
                *(f"{1000 * mean:.3f}" for mean in means),
                flush=True,
            )
