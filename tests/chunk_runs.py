"""Chunk runs with a known answer, and DA3's method to compare with.

Run this file for the figures in docs/chunks.md.
"""

import json
import sys
import tempfile
import types
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from scipy.linalg import expm
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from helpers import SHARED
from regcli.bench.scenes import World, random_pose
from regcli.compat import robust_weighted_estimate_sim3_triton
from regcli.core.options import Options
from regcli.core.sim3 import Sim3, rotation_about, skew
from regcli.core.stages import Stages
from regcli.jobs.chunks.inputs import find_run
from regcli.jobs.chunks.realign import realign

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
    world = World.random(1)
    depths = []
    cameras = []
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

    cases = json.loads((KITCHEN.parent / "cases.json").read_text())
    case = next(case for case in cases if case["name"] == "kitchen_depth_frames")
    images = [np.asarray(Image.open(KITCHEN.parent / scan)) for scan in case["scans"]]
    millimetres = np.array(images)[:, ::step, ::step]
    depths = np.where(millimetres == 65535, 0, millimetres / 1000)
    fx, fy, cx, cy = (case["intrinsics"][key] / step for key in ("fx", "fy", "cx", "cy"))
    intrinsics = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    return Video(depths, intrinsics, [Sim3.from_matrix(pose) for pose in case["poses"]])


def infer(video, frames, rng, noise=0.01, sky=0.0):
    """What a network would give: a frame and scale of its own, and noise as a share of each depth.

    The top `sky` share of each image gets 10 to 1,000 times the usual depth, at full confidence.
    """
    seed = int(rng.integers(1 << 30))
    scale = float(np.exp(rng.uniform(-0.4, 0.4)))
    to_chunk = random_pose(seed, scale, 1.0)
    depth = video.depths[frames] * (1 + noise * rng.normal(size=video.depths[frames].shape))
    conf = np.where(depth > 0, rng.uniform(2, 6, depth.shape), 0)
    top = np.s_[:, : round(sky * depth.shape[1])]
    depth[top] = np.median(depth) * 10 ** rng.uniform(1, 3, depth[top].shape)
    conf[top] = rng.uniform(2, 6, depth[top].shape)
    depth *= to_chunk.scale

    scaled_cameras = [to_chunk @ video.cameras[frame] for frame in frames]
    cameras = [Sim3(1.0, camera.rotation, camera.translation) for camera in scaled_cameras]
    rays = _rays(video.intrinsics, *depth.shape[1:])
    points = [camera.apply(rays * depth[k, ..., None]) for k, camera in enumerate(cameras)]
    images = [np.full((*depth.shape[1:], 3), (frame, 100, 200)) for frame in frames]
    return {
        "depth": depth.astype("f4"),
        "conf": conf.astype("f4"),
        "points": np.array(points, "f4"),
        "cameras": np.array([camera.matrix for camera in cameras]),
        "intrinsics": np.array([video.intrinsics] * len(frames), "f4"),
        "images": np.array(images, "u1"),
    }


def _arrays(chunk, layout):
    """What `infer` gave, under the project's own names and conventions."""
    if layout == "da3":
        return {
            "depth": chunk["depth"],
            "conf": chunk["conf"],
            "intrinsics": chunk["intrinsics"],
            "extrinsics": np.linalg.inv(chunk["cameras"])[:, :3].astype("f4"),
            "processed_images": chunk["images"],
        }
    return {
        "world_points": chunk["points"],
        "world_points_conf": chunk["conf"],
        "depth": chunk["depth"][..., None],
        "extrinsic": chunk["cameras"].astype("f4"),
        "intrinsic": chunk["intrinsics"],
        "mask": chunk.get("mask"),
        "images": chunk["images"].transpose(0, 3, 1, 2).astype("f4") / 255,
    }


def save(stem, chunk, layout, npz=False, without=()):
    arrays = {key: value for key, value in _arrays(chunk, layout).items() if key not in without}
    stem.parent.mkdir(parents=True, exist_ok=True)
    if npz:
        np.savez(stem, **arrays)
    elif layout == "da3":
        _save_prediction(stem, arrays)
    else:
        np.save(stem, arrays)


def _save_prediction(stem, arrays):
    prediction = Prediction()
    vars(prediction).update(
        arrays, is_metric=Dict(), aux=Dict(note=Dict(a=1)), scale_factor=np.float32(2), sky=None
    )
    # Pickle looks each class up in the module that it names.
    module = types.SimpleNamespace(Prediction=Prediction, Dict=Dict)
    names = ("depth_anything_3", "depth_anything_3.specs", "addict", "addict.addict")
    with mock.patch.dict(sys.modules, dict.fromkeys(names, module)):
        np.save(stem, prediction)


class Planted:
    """A run in memory. Each loop is (a0, a1, b0, b1): the frames a0:a1 and b0:b1."""

    def __init__(self, video, seed=0, size=6, overlap=3, loops=(), **options):
        rng = np.random.default_rng(seed)
        frames = list(range(len(video.depths)))
        self.video = video
        self.overlap = overlap
        self.starts = range(0, len(frames) - overlap, size - overlap)
        self.chunks = [
            infer(video, frames[start : start + size], rng, **options) for start in self.starts
        ]
        self.loops = {}
        for a0, a1, b0, b1 in loops:
            halves = [*range(a0, a1), *range(b0, b1)]
            self.loops[a0, a1, b0, b1] = infer(video, halves, rng, **options)

        # The first two cameras give chunk 0's scale.
        inferred = self.chunks[0]["cameras"]
        true_step = np.linalg.norm(video.cameras[1].translation - video.cameras[0].translation)
        scale = true_step / np.linalg.norm((inferred[1] - inferred[0])[:, 3])
        self.to_truth = video.cameras[0] @ Sim3(scale) @ Sim3.from_matrix(inferred[0]).inverse()

    def write(self, folder, layout="da3", **options):
        for k, chunk in enumerate(self.chunks):
            save(folder / "_tmp_results_unaligned" / f"chunk_{k}", chunk, layout, **options)
        for (a0, a1, b0, b1), chunk in self.loops.items():
            stem = folder / "_tmp_results_loop" / f"loop_{a0}_{a1}_{b0}_{b1}"
            save(stem, chunk, layout, **options)
        return folder

    def error(self, centres):
        """The cameras' RMS distance from the truth, with chunk 0 held where it was planted."""
        truth = [camera.translation for camera in self.video.cameras]
        return float(np.sqrt(np.square(self.to_truth.apply(centres) - truth).sum(axis=1).mean()))

    def owner(self, frame):
        return max(k for k, start in enumerate(self.starts) if start <= frame)


def solve(folder, device="numpy", **flags):
    return realign(find_run(folder), Options(device=device).for_pairing("rows"), Stages(), **flags)


def centres(found):
    return [pose.translation for pose in found.camera_poses()]


def _da3_fit(source, source_frames, target, target_frames):
    source_conf = source["conf"][source_frames]
    target_conf = target["conf"][target_frames]
    threshold = 0.1 * min(np.median(source_conf), np.median(target_conf))
    kept = np.minimum(source_conf, target_conf) > threshold
    scale, rotation, translation = robust_weighted_estimate_sim3_triton(
        source["points"][source_frames][kept],
        target["points"][target_frames][kept],
        np.sqrt(source_conf * target_conf)[kept],
        delta=0.1,
        max_iters=5,
    )
    return Sim3(float(scale), rotation.astype(float), translation.astype(float))


def _da3_loop_edge(run, ends, both):
    def fit_half(in_file, start, stop):
        k = run.owner(start)
        in_chunk = np.s_[start - run.starts[k] : stop - run.starts[k]]
        return k, _da3_fit(both, in_file, run.chunks[k], in_chunk)

    a0, a1, b0, b1 = ends
    source, onto_source = fit_half(np.s_[: a1 - a0], a0, a1)
    target, onto_target = fit_half(np.s_[a1 - a0 :], b0, b1)
    return source, target, onto_target @ onto_source.inverse()


def _sim3_log(transform):
    rotvec = Rotation.from_matrix(transform.rotation).as_rotvec()
    log_scale = np.log(transform.scale)
    block = np.eye(6, k=3)
    block[:3, :3] = skew(rotvec) + log_scale * np.eye(3)
    return [*rotvec, *np.linalg.solve(expm(block)[:3, 3:], transform.translation), log_scale]


def _da3_graph(poses, edges):
    def moved(x):
        steps = [Sim3(np.exp(v[6]), rotation_about(v[:3]), v[3:6]) for v in x.reshape(-1, 7)]
        return [poses[0], *(pose @ step for pose, step in zip(poses[1:], steps, strict=True))]

    def residuals(x):
        current = moved(x)
        errors = [
            measured.inverse() @ current[target].inverse() @ current[source]
            for source, target, measured in edges
        ]
        return np.ravel([_sim3_log(error) for error in errors])

    start = np.zeros(7 * (len(poses) - 1))
    return moved(least_squares(residuals, start, max_nfev=30, ftol=1e-4).x)


def da3_centres(run):
    """DA3's method: Huber fits from least squares, then an equal-weight graph on the Sim3 log."""
    poses = [Sim3()]
    edges = []
    for k in range(1, len(run.chunks)):
        fit = _da3_fit(
            run.chunks[k], np.s_[: run.overlap], run.chunks[k - 1], np.s_[-run.overlap :]
        )
        edges.append((k, k - 1, fit))
        poses.append(poses[-1] @ fit)
    if run.loops:
        edges += [_da3_loop_edge(run, ends, both) for ends, both in run.loops.items()]
        poses = _da3_graph(poses, edges)

    positions = []
    for frame in range(len(run.video.depths)):
        k = run.owner(frame)
        positions.append(poses[k].apply(run.chunks[k]["cameras"][frame - run.starts[k], :3, 3]))
    return positions


def compare(video, seeds, folder, **options):
    """The mean camera error over the seeds: of DA3's method, then of regcli on each layout."""
    errors = []
    for seed in seeds:
        run = Planted(video, seed, **options)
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
            figures = " ".join(f"{1000 * mean:.3f}" for mean in means)
            print(f"sky {share:.0%}, {len(closures)} loops: {figures}", flush=True)
