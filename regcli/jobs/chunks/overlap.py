"""How many frames neighbouring chunks share. In a video, a count that is off by one still fits, and fits wrongly."""

from __future__ import annotations

import numpy as np

from regcli.core.arrays import Array, lengths
from regcli.core.errors import InputError
from regcli.jobs.chunks.chunk import DA3, Chunk, read_chunk
from regcli.jobs.chunks.run_folder import Run

_SEAMS_TRIED = 4
_PIXELS = 4096
_LEAD = 2.0  # how much better than the next frame the depths must match


def settle_overlap(run: Run, given: int | None) -> tuple[int, str]:
    """The overlap and where it came from. What is stated must agree with what the frames show."""
    if len(run.chunks) == 1:
        return 0, "one chunk"
    stated, by = (run.overlap, "the run's YAML") if given is None else (given, "--overlap")
    for earlier, later in list(zip(run.chunks, run.chunks[1:], strict=False))[:_SEAMS_TRIED]:
        if seen := _shown(read_chunk(earlier), read_chunk(later)):
            if stated not in (None, seen[0]):
                raise InputError(
                    f"{by} says that chunks share {stated} frames, but {seen[1]} of {earlier} and {later} show "
                    f"{seen[0]}; give --overlap {seen[0]}"
                )
            return seen
    if not stated:
        raise InputError(
            f"{run.folder}: cannot tell how many frames the chunks share; give --overlap N, 1 or more"
        )
    return stated, by


def _shown(earlier: Chunk, later: Chunk) -> tuple[int, str] | None:
    """Which frame of the earlier chunk is the first of the later one."""
    if earlier.size != later.size:
        return None
    frames = range(1, len(earlier))
    step = max(int(np.sqrt(np.prod(earlier.size) / _PIXELS)), 1)
    if earlier.images is not None and later.images is not None:
        same = [
            f
            for f in frames
            if np.array_equal(earlier.images[f, ::step, ::step], later.images[0, ::step, ::step])
        ]
        if len(same) == 1:
            return len(earlier) - same[0], "the images"
    first = _log_depths(later, 0, step)
    misfits = np.array([_misfit(_log_depths(earlier, frame, step), first) for frame in frames])
    order = np.argsort(misfits)
    if len(order) > 1 and _LEAD * misfits[order[0]] < misfits[order[1]] < np.inf:
        return len(earlier) - frames[order[0]], "the depths"
    return None


@np.errstate(all="ignore")
def _log_depths(chunk: Chunk, frame: int, step: int) -> Array:
    values = chunk.geometry[frame, ::step, ::step].astype(np.float64)
    depths = values if chunk.layout == DA3 else lengths(values - chunk.cameras[frame].translation)
    return np.log(depths)


def _misfit(one: Array, other: Array) -> float:
    """The median departure from one ratio of depths."""
    both = np.isfinite(one) & np.isfinite(other)
    if both.sum() < 16:
        return np.inf
    ratios = one[both] - other[both]
    return float(np.median(np.abs(ratios - np.median(ratios))))
