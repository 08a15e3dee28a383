"""Finding each chunk's pose: fit the neighbours and the loops, and solve the pose graph.

Two chunks are fitted pixel by pixel, through the frames that they share. No stage has more than
two files open.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from regcli.core.arrays import Array, finite_rows
from regcli.core.errors import InputError, Refusal
from regcli.core.options import Options
from regcli.core.result import Result
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.jobs.chunks.inputs import Chunk, LoopFile, RunFolder, read_chunk
from regcli.jobs.chunks.overlap import find_overlap
from regcli.registration.align import align_pair
from regcli.registration.inputs import Inputs
from regcli.registration.paired import confidence, warp
from regcli.registration.paired.sample import middle, one_per_stretch

_ANCHORS = 1024  # pixels sampled from each fit, to tell the pose graph where its overlap lies

# A seam is suspect above these.
_MAX_RESIDUAL_RATIO = 3.0  # its relative residual over the typical seam's
_MAX_CAMERA_GAP = 0.25  # as a share of the radius
# The floor of the typical relative residual, so that rounding errors make no seam suspect.
_MIN_TYPICAL_RESIDUAL = 1e-5


@dataclass(eq=False)
class Fit:
    """Some frames of one file fitted onto the same frames of another, in the latter's units."""

    result: Result
    anchors: Array  # points on which the two agree, in the source's frame
    radius: float = np.nan  # of the shared points
    camera_gap: float = np.nan  # the median distance between the two estimates of a shared camera

    @property
    def relative_residual(self) -> float:
        """The median residual over the radius, which is comparable between chunks of any scale."""
        if self.result.residuals and self.radius > 0:
            return self.result.residuals.median / self.radius
        return np.nan

    @property
    def cause(self) -> str | None:
        """Why the fit was refused. The refusal's advice is left out, as it is about `align`."""
        return self.result.refusal.cause if self.result.refusal else None

    @property
    def warp(self) -> float | None:
        """The size of the smooth warp that the fit leaves, as a share of the scene's radius."""
        return self.result.evidence.get("warp")

    @property
    def warnings(self) -> list[str]:
        """Without that of a warp, which most seams of a run may have."""
        of_warp = str(warp.caveat(self.warp)) if self.warp else None
        return [warning for warning in self.result.warnings if warning != of_warp]

    @property
    def trusted_transform(self) -> Sim3 | None:
        return self.result.transform if self.result.ok else None


@dataclass(eq=False)
class Seam:
    """A chunk fitted onto the one before it, which is `target`."""

    target: int
    fit: Fit
    suspect: bool = False
    graph_residual: float | None = None

    @property
    def source(self) -> int:
        return self.target + 1

    @property
    def name(self) -> str:
        return f"{self.target}-{self.source}"

    @property
    def status(self) -> str:
        if not self.fit.result.ok:
            return "failed"
        return "suspect" if self.suspect else "ok"


@dataclass(eq=False)
class Loop:
    """A loop closure between the chunks that hold the two halves of a loop file."""

    file: LoopFile
    source: int
    target: int
    fits: list[Fit] = field(default_factory=list)  # of each half onto its chunk
    status: str = "unused"  # or used, dropped, failed
    reason: str | None = None
    weight: float | None = None
    graph_residual: float | None = None

    @property
    def transform(self) -> Sim3 | None:
        """T_target_source, if both halves were fitted."""
        if not self.fits:
            return None
        onto_source, onto_target = (fit.trusted_transform for fit in self.fits)
        if onto_source is None or onto_target is None:
            return None
        return onto_target @ onto_source.inverse()


@dataclass(eq=False)
class Realigned:
    run: RunFolder
    options: Options
    overlap: int
    overlap_from: str
    layout: str = ""
    # Per chunk: its frames of the whole run, their T_chunk_camera, and their intrinsics.
    spans: list[range] = field(default_factory=list)
    cameras: list[list[Sim3]] = field(default_factory=list)
    intrinsics: list[Array | None] = field(default_factory=list)
    seams: list[Seam] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    poses: list[Sim3] | None = None  # T_world_chunk; the world is chunk 0
    suspects: list[int] = field(default_factory=list)  # chunks whose seams are both poor
    refusal: Refusal | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def reason(self) -> str | None:
        return str(self.refusal) if self.refusal else None

    @property
    def frame_count(self) -> int:
        return self.spans[-1].stop

    def own_frames(self, chunk: int) -> range:
        """The frames of a chunk that no later chunk has, counted from its first."""
        is_last = chunk == len(self.spans) - 1
        shared = 0 if is_last else self.overlap
        return range(len(self.spans[chunk]) - shared)

    def camera_poses(self) -> list[Sim3]:
        """T_world_camera for each frame, with the scale divided out."""
        assert self.poses is not None
        cameras = []
        for chunk, pose in enumerate(self.poses):
            for frame in self.own_frames(chunk):
                camera = pose @ self.cameras[chunk][frame]
                cameras.append(Sim3(1.0, camera.rotation, camera.translation))
        return cameras


def realign(
    run: RunFolder,
    options: Options,
    stages: Stages,
    overlap: int | None = None,
    loops: bool = True,
    tolerance: float | None = None,
) -> Realigned:
    """After a refusal, `poses` holds the best attempt if every seam gave a transform."""
    with stages("overlap", "finding the shared frames"):
        realigned = Realigned(run, options, *find_overlap(run, overlap))
    with stages("seams", "fitting neighbours"):
        _fit_seams(realigned, stages)
        _flag_suspects(realigned)
        realigned.refusal = _refusal(realigned.seams)
    with stages("loops", "fitting loops"):
        if loops:
            realigned.loops = [_fit_loop(realigned, file, stages) for file in run.loops]
    with stages("graph", "solving the graph"):
        realigned.poses = _chain(realigned.seams)
        if realigned.poses and any(loop.transform for loop in realigned.loops):
            realigned.poses = _close_loops(realigned, realigned.poses, tolerance)
    for loop in realigned.loops:
        if loop.status in ("failed", "dropped"):
            name = os.path.basename(loop.file.path)
            realigned.warnings.append(f"{name} was left out: {loop.reason}")
    return realigned


def fit_frames(
    source: Chunk, source_frames: range, target: Chunk, target_frames: range, options: Options
) -> Fit:
    """Fits frames that show the same images, with each pixel as a correspondence."""
    if source.size != target.size:
        raise InputError(
            f"{source.path}: its maps have shape {source.size} and those of {target.path} "
            f"{target.size}, so their pixels cannot be paired; use the files of one run"
        )
    weights = confidence.combine(
        source.confidences(source_frames), target.confidences(target_frames)
    )
    source_points = source.points(source_frames)
    target_points = target.points(target_frames)
    usable = np.flatnonzero((weights > 0) & finite_rows(source_points) & finite_rows(target_points))
    if len(usable) < 3:
        refusal = Refusal("no_shared_pixels", "no pixels have a depth and a confidence in both")
        return Fit(Result(refusal=refusal), np.empty((0, 3)))
    sample = usable[one_per_stretch(len(usable), _ANCHORS, np.random.default_rng(options.seed))]
    del usable  # 8 bytes a pixel, freed before the fit

    result = align_pair(Inputs(source_points, target_points, weights), options, Stages())
    source_sample = source_points[sample].astype(np.float64)
    target_sample = target_points[sample].astype(np.float64)
    transform = result.transform
    if transform is None or result.residuals is None:
        return Fit(result, source_sample)

    distances = np.linalg.norm(transform.apply(source_sample) - target_sample, axis=1)
    inliers = distances <= max(result.residuals.threshold, np.quantile(distances, 0.1))
    _, radius = middle(target_sample[inliers])
    camera_gaps = []
    for source_frame, target_frame in zip(source_frames, target_frames, strict=True):
        moved = transform.apply(source.cameras[source_frame].translation)
        camera_gaps.append(np.linalg.norm(moved - target.cameras[target_frame].translation))
    return Fit(result, source_sample[inliers], radius, float(np.median(camera_gaps)))


def _fit_seams(realigned: Realigned, stages: Stages) -> None:
    """Reads each chunk in turn, records its frames, and fits it onto the one before."""
    paths = realigned.run.chunks
    shared = realigned.overlap
    previous: Chunk | None = None
    reversed_count = 0
    for index, path in enumerate(paths):
        stages.tell(f"fitting chunk {index} of {len(paths)}")
        chunk = read_chunk(path)
        # The next chunk starts at least one frame after this one.
        min_frames = shared if index == len(paths) - 1 else shared + 1
        if len(chunk) < min_frames:
            raise InputError(
                f"{path}: its {len(chunk)} frames are too few to share {shared}; check --overlap"
            )
        start = 0 if previous is None else realigned.frame_count - shared
        realigned.spans.append(range(start, start + len(chunk)))
        realigned.cameras.append(chunk.cameras)
        realigned.intrinsics.append(chunk.intrinsics)
        reversed_count += chunk.reversed_extrinsics
        if previous is None:
            realigned.layout = chunk.layout
        else:
            last_frames = range(len(previous) - shared, len(previous))
            fit = fit_frames(chunk, range(shared), previous, last_frames, realigned.options)
            realigned.seams.append(Seam(index - 1, fit))
        previous = chunk
    if reversed_count:
        realigned.warnings.append(
            f"in {reversed_count} of {len(paths)} chunks the direction of the extrinsics is not "
            "VGGT-Long's for their shape; they were read the other way, which fits the points"
        )


def _flag_suspects(realigned: Realigned) -> None:
    """Marks the seams that fit but look wrong, and the chunks between two poor seams."""
    warnings = realigned.warnings
    fitted = [seam for seam in realigned.seams if seam.fit.result.ok]
    typical = _typical_residual(fitted)
    for seam in fitted:
        fit = seam.fit
        warnings += [f"seam {seam.name}: {warning}" for warning in fit.warnings]
        if fit.relative_residual > _MAX_RESIDUAL_RATIO * typical:
            seam.suspect = True
            ratio = fit.relative_residual / typical
            warnings.append(
                f"seam {seam.name}: its residual is {ratio:.1f} times the typical seam's"
            )
        if fit.camera_gap > _MAX_CAMERA_GAP * fit.radius:
            seam.suspect = True
            warnings.append(
                f"seam {seam.name}: the points fit, but the shared cameras lie "
                f"{fit.camera_gap / fit.radius:.0%} of the scene's radius apart; "
                "check the overlap and the direction of the extrinsics"
            )
    for before, after in pairwise(realigned.seams):
        if before.status != "ok" and after.status != "ok":
            chunk = after.target
            realigned.suspects.append(chunk)
            path = realigned.run.chunks[chunk]
            warnings.append(f"both seams of chunk {chunk} are poor; look at {path}")
    if warps := {seam.name: seam.fit.warp for seam in fitted if seam.fit.warp}:
        worst = max(warps, key=warps.__getitem__)
        warnings.append(
            f"{len(warps)} of {len(realigned.seams)} seams leave a smooth warp that no similarity "
            f"fits, of up to {warps[worst]:.1%} of the scene's radius at seam {worst}; "
            "smaller chunks may drift less"
        )


def _typical_residual(seams: list[Seam]) -> float:
    """The lower third, not the median: one bad chunk spoils two seams, or most of a short run."""
    if not seams:
        return _MIN_TYPICAL_RESIDUAL
    residuals = [seam.fit.relative_residual for seam in seams]
    return max(float(np.quantile(residuals, 1 / 3, method="lower")), _MIN_TYPICAL_RESIDUAL)


def _refusal(seams: list[Seam]) -> Refusal | None:
    failed = [seam for seam in seams if seam.status == "failed"]
    if not failed:
        return None
    names = ", ".join(seam.name for seam in failed)
    cause = f"no trustworthy fit at seam {names}: {failed[0].fit.cause}"
    advice = (
        "check --model and --overlap, infer those chunks again, or use --force for the best attempt"
    )
    return Refusal("failed_seam", cause, advice)


def _fit_loop(realigned: Realigned, file: LoopFile, stages: Stages) -> Loop:
    stages.tell(f"fitting {os.path.basename(file.path)}")
    first, second = file.halves
    source = _chunk_holding(first, realigned.spans, file.path)
    target = _chunk_holding(second, realigned.spans, file.path)
    loop = Loop(file, source, target)
    if source == target:
        loop.reason = "both halves lie in one chunk"
        return loop

    both = read_chunk(file.path)
    expected = len(first) + len(second)
    if len(both) != expected:
        raise InputError(
            f"{file.path}: it has {len(both)} frames, and its name says {expected}; use --no-loops"
        )
    halves = [(first, range(len(first)), source), (second, range(len(first), expected), target)]
    for in_run, in_file, chunk in halves:
        offset = realigned.spans[chunk].start
        in_chunk = range(in_run.start - offset, in_run.stop - offset)
        path = realigned.run.chunks[chunk]
        fit = fit_frames(both, in_file, read_chunk(path), in_chunk, realigned.options)
        loop.fits.append(fit)
        if not fit.result.ok:
            loop.status = "failed"
            loop.reason = f"on chunk {chunk}, {fit.cause}"
    return loop


def _chunk_holding(frames: range, spans: list[range], loop_path: str) -> int:
    """The last chunk that starts at or before the frames. It must hold them all."""
    chunk = max(index for index, span in enumerate(spans) if span.start <= frames.start)
    if not frames or frames.stop > spans[chunk].stop:
        raise InputError(
            f"{loop_path}: no chunk holds frames {frames.start} to {frames.stop - 1}; "
            "check --overlap, remove the file if it is from another run, or use --no-loops"
        )
    return chunk


def _chain(seams: list[Seam]) -> list[Sim3] | None:
    """The chunks' poses from the seams alone; None if a seam has no transform at all."""
    poses = [Sim3()]
    for seam in seams:
        if seam.fit.result.transform is None:
            return None
        poses.append(poses[-1] @ seam.fit.result.transform)
    return poses


def _close_loops(realigned: Realigned, chained: list[Sim3], tolerance: float | None) -> list[Sim3]:
    """Solves the pose graph, and records in each seam and loop what became of it."""
    from regcli.registration.pose_graph import TOLERANCE, Edge, optimise  # loads SciPy

    seams = realigned.seams
    loops = [loop for loop in realigned.loops if loop.transform]
    edges = []
    for seam in seams:
        transform = seam.fit.result.transform
        assert transform is not None
        edges.append(Edge(seam.source, seam.target, transform, anchors=seam.fit.anchors))
    for loop in loops:
        onto_source = loop.fits[0].result.transform
        assert onto_source is not None and loop.transform is not None
        anchors = onto_source.apply(np.concatenate([fit.anchors for fit in loop.fits]))
        edges.append(Edge(loop.source, loop.target, loop.transform, loop=True, anchors=anchors))

    radius = float(np.median([seam.fit.radius * chained[seam.target].scale for seam in seams]))
    scaled = realigned.options.model != "se3"
    solved = optimise(
        chained, edges, scaled=scaled, radius=radius, tolerance=tolerance or TOLERANCE
    )

    for index, seam in enumerate(seams):
        seam.graph_residual = float(solved.residuals[index])
    for index, loop in enumerate(loops, len(seams)):
        loop.weight = float(solved.weights[index])
        loop.graph_residual = float(solved.residuals[index])
        if loop.weight:
            loop.status = "used"
        else:
            loop.status = "dropped"
            loop.reason = (
                f"the other fits put it {loop.graph_residual / radius:.0%} of the scene's radius "
                "away; if the run drifts that much, raise --loop-tolerance"
            )
    return solved.poses
