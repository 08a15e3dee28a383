"""Re-aligning a run of DA3-Streaming or VGGT-Long. No stage has more than two files open."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.options import Options
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.jobs.chunks.chunk import Chunk, read_chunk
from regcli.jobs.chunks.fits import Fit, fit_frames
from regcli.jobs.chunks.overlap import settle_overlap
from regcli.jobs.chunks.run_folder import LoopFile, Run

_STANDS_OUT = 3.0  # times the typical seam's residual
_ROUNDING = 1e-5  # of the radius: a residual this small never stands out
_CAMERAS_APART = 0.25  # of the radius


@dataclass(eq=False)
class Seam:
    """Chunk `target + 1` fitted onto chunk `target`."""

    target: int
    fit: Fit
    suspect: bool = False
    graph_residual: float | None = None

    @property
    def status(self) -> str:
        return "failed" if not self.fit.result.ok else "suspect" if self.suspect else "ok"


@dataclass(eq=False)
class Loop:
    file: LoopFile
    chunks: list[int]
    fits: list[Fit] = field(default_factory=list)  # of each half onto its chunk
    status: str = "unused"  # or used, dropped, failed
    reason: str | None = None
    weight: float | None = None
    graph_residual: float | None = None

    @property
    def transform(self) -> Sim3 | None:
        """From the first half's chunk to the second's."""
        found = [
            fit.result.transform for fit in self.fits if fit.result.ok and fit.result.transform
        ]
        return found[1] @ found[0].inverse() if len(found) == 2 else None


@dataclass(eq=False)
class Realigned:
    run: Run
    options: Options
    overlap: int
    overlap_from: str
    layout: str = ""
    spans: list[range] = field(default_factory=list)  # each chunk's frames
    cameras: list[list[Sim3]] = field(default_factory=list)  # T_chunk_camera
    intrinsics: list[Array | None] = field(default_factory=list)
    seams: list[Seam] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    poses: list[Sim3] | None = None  # T_world_chunk; the world is chunk 0
    suspects: list[int] = field(default_factory=list)
    reason: str | None = None
    warnings: list[str] = field(default_factory=list)

    def owned(self, chunk: int) -> range:
        """The frames of a chunk that no later chunk has, counted from its first."""
        return range(len(self.spans[chunk]) - self.overlap * (chunk + 1 < len(self.spans)))

    def camera_poses(self) -> list[Sim3]:
        """T_world_camera for each frame, with the scale divided out."""
        assert self.poses is not None
        moved = (
            pose @ self.cameras[k][frame]
            for k, pose in enumerate(self.poses)
            for frame in self.owned(k)
        )
        return [Sim3(1.0, camera.rotation, camera.translation) for camera in moved]


def realign(
    run: Run,
    options: Options,
    stages: Stages,
    overlap: int | None = None,
    loops: bool = True,
    tolerance: float | None = None,
) -> Realigned:
    """After a refusal, `poses` holds the best attempt if every seam gave a transform."""
    with stages("overlap", "finding the shared frames"):
        found = Realigned(run, options, *settle_overlap(run, overlap))
    with stages("seams", "fitting neighbours"):
        _fit_seams(found, stages)
        _judge_seams(found)
    with stages("loops", "fitting loops"):
        found.loops = [_fit_loop(found, file, stages) for file in run.loops if loops]
    with stages("graph", "solving the graph"):
        _solve(found, tolerance)
    for loop in found.loops:
        if loop.status in ("failed", "dropped"):
            found.warnings.append(f"{os.path.basename(loop.file.path)} was left out: {loop.reason}")
    return found


def _fit_seams(found: Realigned, stages: Stages) -> None:
    earlier: Chunk | None = None
    shared = found.overlap
    for k, path in enumerate(found.run.chunks):
        stages.tell(f"fitting chunk {k} of {len(found.run.chunks)}")
        chunk = read_chunk(path)
        if len(chunk) < shared + (k + 1 < len(found.run.chunks)):
            raise InputError(
                f"{path}: its {len(chunk)} frames are too few to share {shared}; check --overlap"
            )
        start = found.spans[-1].stop - shared if k else 0
        found.spans.append(range(start, start + len(chunk)))
        found.cameras.append(chunk.cameras)
        found.intrinsics.append(chunk.intrinsics)
        found.layout = found.layout or chunk.layout
        if earlier is not None:
            fit = fit_frames(
                chunk,
                range(shared),
                earlier,
                range(len(earlier) - shared, len(earlier)),
                found.options,
            )
            found.seams.append(Seam(k - 1, fit))
        earlier = chunk


def _judge_seams(found: Realigned) -> None:
    """Name the seams that failed or stand out, and the chunks that lie between two such."""
    fitted = [seam.fit.relative for seam in found.seams if seam.fit.result.ok]
    # The lower third, since one bad chunk spoils two seams, which may be most of a short run.
    typical = max(float(np.quantile(fitted, 1 / 3, method="lower")) if fitted else 0.0, _ROUNDING)
    for seam in found.seams:
        fit, name = seam.fit, f"seam {seam.target}-{seam.target + 1}"
        if not fit.result.ok:
            continue
        found.warnings += [f"{name}: {warning}" for warning in fit.result.warnings]
        if fit.relative > _STANDS_OUT * typical:
            seam.suspect = True
            found.warnings.append(
                f"{name}: its residual is {fit.relative / typical:.1f} times the typical seam's"
            )
        if fit.camera_gap > _CAMERAS_APART * fit.radius:
            seam.suspect = True
            found.warnings.append(
                f"{name}: the points fit, but the shared cameras lie {fit.camera_gap / fit.radius:.0%} of the "
                "scene's radius apart; check the overlap and the direction of the extrinsics"
            )
    bad = [seam.status != "ok" for seam in found.seams]
    found.suspects = [k for k in range(1, len(bad)) if bad[k - 1] and bad[k]]
    found.warnings += [
        f"both seams of chunk {k} are poor; look at {found.run.chunks[k]}" for k in found.suspects
    ]
    if failed := [seam for seam in found.seams if seam.status == "failed"]:
        listed = ", ".join(f"{seam.target}-{seam.target + 1}" for seam in failed)
        found.reason = (
            f"no trustworthy fit at seam {listed}: {failed[0].fit.result.reason}; check --model and --overlap, "
            "infer those chunks again, or use --force for the best attempt"
        )


def _fit_loop(found: Realigned, file: LoopFile, stages: Stages) -> Loop:
    stages.tell(f"fitting {os.path.basename(file.path)}")
    owners = [
        max(k for k, span in enumerate(found.spans) if span.start <= half.start)
        for half in file.halves
    ]
    loop = Loop(file, owners)
    for half, k in zip(file.halves, owners, strict=True):
        if not half or half.stop > found.spans[k].stop:
            raise InputError(
                f"{file.path}: no chunk holds frames {half.start} to {half.stop - 1}; check --overlap, remove the "
                "file if it is from another run, or use --no-loops"
            )
    if owners[0] == owners[1]:
        loop.reason = "both halves lie in one chunk"
        return loop
    both, first = read_chunk(file.path), len(file.halves[0])
    if len(both) != (named := first + len(file.halves[1])):
        raise InputError(
            f"{file.path}: it has {len(both)} frames, and its name says {named}; use --no-loops"
        )
    for these, half, k in zip(
        (range(first), range(first, named)), file.halves, owners, strict=True
    ):
        those = range(half.start - found.spans[k].start, half.stop - found.spans[k].start)
        loop.fits.append(
            fit := fit_frames(both, these, read_chunk(found.run.chunks[k]), those, found.options)
        )
        if not fit.result.ok:
            loop.status, loop.reason = "failed", f"on chunk {k}, {fit.result.reason}"
    return loop


def _solve(found: Realigned, tolerance: float | None) -> None:
    poses = [Sim3()]
    for seam in found.seams:
        if seam.fit.result.transform is None:
            return
        poses.append(poses[-1] @ seam.fit.result.transform)
    found.poses = poses
    if loops := [loop for loop in found.loops if loop.transform]:
        _close(found, poses, loops, tolerance)


def _close(
    found: Realigned, chained: list[Sim3], loops: list[Loop], tolerance: float | None
) -> None:
    from regcli.registration.pose_graph import TOLERANCE, Edge, optimise

    edges = []
    for seam in found.seams:
        assert seam.fit.result.transform is not None
        edges.append(
            Edge(seam.target + 1, seam.target, seam.fit.result.transform, anchors=seam.fit.anchors)
        )
    for loop in loops:
        into_first = loop.fits[0].result.transform
        assert into_first is not None and loop.transform is not None
        anchors = into_first.apply(np.concatenate([fit.anchors for fit in loop.fits]))
        edges.append(
            Edge(loop.chunks[0], loop.chunks[1], loop.transform, loop=True, anchors=anchors)
        )
    radius = float(
        np.median([seam.fit.radius * chained[seam.target].scale for seam in found.seams])
    )
    solved = optimise(
        chained,
        edges,
        scaled=found.options.model != "se3",
        radius=radius,
        tolerance=tolerance or TOLERANCE,
    )
    found.poses = list(solved.poses)
    for seam, residual in zip(found.seams, solved.residuals, strict=False):
        seam.graph_residual = float(residual)
    for k, loop in enumerate(loops, len(found.seams)):
        loop.weight, loop.graph_residual = float(solved.weights[k]), float(solved.residuals[k])
        loop.status = "used" if loop.weight else "dropped"
        if not loop.weight:
            loop.reason = (
                f"the other fits put it {loop.graph_residual / radius:.0%} of the scene's radius away; if the run "
                "drifts that much, raise --loop-tolerance"
            )
