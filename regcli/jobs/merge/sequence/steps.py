"""The verdict on one step of a track, and the global search that settles a doubted one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import numpy as np

from regcli.backends.unpaired.poses import Pose
from regcli.core.arrays import Array
from regcli.core.errors import Refusal
from regcli.core.options import Options
from regcli.core.procrustes import RIGID
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.jobs.merge.sequence.matching import Match
from regcli.registration.unpaired import verdict
from regcli.registration.unpaired.hypotheses import Search
from regcli.registration.unpaired.pyramid import Scan

# Right steps of real drives have a support of about 0.5, and wrong ones of about 0.1.
_LEAST_SUPPORT = 0.25
_USUAL_SUPPORT = 0.6  # of the recent steps' median
_WEAK_STIFFNESS = 0.4
_AS_PREDICTED = 0.3
_BARE_SUPPORT = 0.8
_RIVAL_SUPPORT = 0.5  # of a step's own; a rival that is further along overlaps less
# The most that a sensor moves between two sweeps of a dense sequence.
_SMALL_DEGREES = 15
_SMALL_SHIFT = 0.5  # of a sweep's radius

DOUBTED = Refusal("no_match", "it fits neither where the motion predicts nor anywhere else")
AMBIGUOUS = Refusal("ambiguous", "the scene repeats, so another step fits about as well")
SLIDING = Refusal(
    "degenerate",
    "the surfaces slide along each other, as in a bare corridor or on open ground, "
    "so the step is not known",
)


def fits(match: Match, recent: Sequence[float], min_confidence: float) -> bool:
    """Whether the sweep lies on the map as well as it should, given the `recent` supports."""
    needed = max(_LEAST_SUPPORT, _USUAL_SUPPORT * median(recent or [0]))
    # Along a degenerate motion, ICP may wander for ever.
    arrived = match.converged or match.slides
    return arrived and match.confidence >= min_confidence and match.support >= needed


def nearly_fits(match: Match) -> bool:
    """Whether a fresher map, more steps of ICP or the search's verdict, may settle the doubt."""
    return match.support >= _LEAST_SUPPORT / 2


def holds_weakly(match: Match, surprise: float, travel: float) -> bool:
    """Whether a few surfaces bear out a moving sensor's prediction. Lengths are in voxels.

    At rest, a sweep repeats the map's sampling pattern, whose noise then passes for surfaces.
    """
    return match.stiffness >= _WEAK_STIFFNESS and surprise < _AS_PREDICTED and travel > 1


def is_bare(match: Match) -> bool:
    """Whether a sweep that slides has hardly a surface left by which a search could place it."""
    return match.support >= _BARE_SUPPORT


def rivals(other: Match, own: Match, min_confidence: float) -> bool:
    """Whether another pose fits about as well."""
    needed = max(_LEAST_SUPPORT, _RIVAL_SUPPORT * own.support)
    return other.confidence >= min_confidence and other.support >= needed and not other.slides


def bears_out(match: Match) -> bool:
    """Whether two submaps, which saw the scene from different places, lie on each other."""
    return match.support >= _LEAST_SUPPORT


def is_small(step: Sim3, centre: Array, radius: float) -> bool:
    shift = np.linalg.norm(step.apply(centre) - centre)
    return step.degrees < _SMALL_DEGREES and bool(shift < _SMALL_SHIFT * radius)


class Candidate(NamedTuple):
    pose: Sim3  # T_target_source
    confidence: float
    fits: bool  # whether it would probably be right if it had no rivals


class Searched(NamedTuple):
    candidates: list[Candidate]  # the best first
    descriptor_sets: int


def search(
    source: Scan, target: Scan, options: Options, hint: Sim3 | None = None, thorough: bool = True
) -> Searched:
    """The global search between two sweeps. `hint` competes with the poses that it finds."""
    scale = source.unit / target.unit
    model = replace(RIGID, scale_low=scale, scale_high=scale)
    rng = np.random.default_rng(options.seed)
    found = Search(source, target, model, rng, Stages(), use_outlines=False)
    hints = [Pose.of(target.to_world.inverse() @ hint @ source.to_world)] if hint else []
    for _ in found.steps(hints):
        if found.sure or not thorough:
            break
    candidates = []
    for one, chance in zip(found.ranked, found.chances.tolist(), strict=True):
        if not one.mirrored:
            step = target.to_world @ one.pose.transform @ source.to_world.inverse()
            alone = verdict.fits_alone(one.evidence)
            candidates.append(Candidate(replace(step, scale=1.0), chance, alone))
    return Searched(candidates, 2 * len(found.levels))
