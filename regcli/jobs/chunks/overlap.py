"""How many frames neighbouring chunks share.

In a video, a count that is off by one still gives a fit, but a wrong one. So the count is taken
from the frames themselves wherever they show it.
"""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array, lengths
from regcli.core.errors import InputError
from regcli.jobs.chunks.inputs import DA3, Chunk, RunFolder, read_chunk

_SEAMS_TRIED = 4
_COMPARED_PIXELS = 4096  # about this many of each frame
_MIN_VALID_PIXELS = 16
_MIN_RATIO = 2.0  # the runner-up's depth mismatch over the best frame's


class Overlap(NamedTuple):
    frames: int
    source: str  # where the count came from, as a phrase for messages


def find_overlap(run: RunFolder, given: int | None) -> Overlap:
    """A count from `--overlap` or the run's YAML must agree with what the frames show."""
    if len(run.chunks) == 1:
        return Overlap(0, "one chunk")
    stated = run.overlap if given is None else given
    stated_by = "the run's YAML" if given is None else "--overlap"
    for earlier, later in pairwise(run.chunks[: _SEAMS_TRIED + 1]):
        detected = _detect(read_chunk(earlier), read_chunk(later))
        if detected is None:
            continue
        if stated is not None and stated != detected.frames:
            raise InputError(
                f"{stated_by} says that chunks share {stated} frames, but {detected.source} of "
                f"{earlier} and {later} show {detected.frames}; give --overlap {detected.frames}"
            )
        return detected
    if not stated:
        raise InputError(
            f"{run.path}: cannot tell how many frames the chunks share; give --overlap N, 1 or more"
        )
    return Overlap(stated, stated_by)


def _detect(earlier: Chunk, later: Chunk) -> Overlap | None:
    """Looks for the later chunk's first frame in the earlier chunk."""
    if earlier.size != later.size:
        return None
    frames = range(1, len(earlier))
    stride = max(int(np.sqrt(np.prod(earlier.size) / _COMPARED_PIXELS)), 1)

    if earlier.images is not None and later.images is not None:
        images = earlier.images[:, ::stride, ::stride]
        first_image = later.images[0, ::stride, ::stride]
        identical = [frame for frame in frames if np.array_equal(images[frame], first_image)]
        if len(identical) == 1:
            return Overlap(len(earlier) - identical[0], "the images")

    if len(frames) < 2:
        return None
    first = _log_depths(later, 0, stride)
    mismatches = [_mismatch(_log_depths(earlier, frame, stride), first) for frame in frames]
    best, runner_up = np.argsort(mismatches)[:2]
    if _MIN_RATIO * mismatches[best] < mismatches[runner_up] < np.inf:
        return Overlap(len(earlier) - frames[best], "the depths")
    return None


@np.errstate(all="ignore")
def _log_depths(chunk: Chunk, frame: int, stride: int) -> Array:
    """For VGGT-Long, a point's distance from the camera stands in for its depth."""
    values = chunk.geometry[frame, ::stride, ::stride].astype(np.float64)
    depths = values if chunk.layout == DA3 else lengths(values - chunk.cameras[frame].translation)
    return np.log(depths)


def _mismatch(log_depths: Array, other: Array) -> float:
    """The median absolute deviation of the log ratio: 0 if the maps differ only by a scale."""
    valid = np.isfinite(log_depths) & np.isfinite(other)
    if valid.sum() < _MIN_VALID_PIXELS:
        return np.inf
    ratios = log_depths[valid] - other[valid]
    return float(np.median(np.abs(ratios - np.median(ratios))))
