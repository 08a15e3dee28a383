"""Which pose to refine, and whether to trust it, for clouds without pairs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from regcli.backends.unpaired import poses as pose_rows
from regcli.core.arrays import Array, lengths
from regcli.core.procrustes import Model
from regcli.registration.unpaired import degeneracy, fine
from regcli.registration.unpaired.correspondences import SAME_POSE
from regcli.registration.unpaired.hypotheses import COARSE_POINTS, FEWEST_POINTS, Search
from regcli.registration.unpaired.level import Level
from regcli.registration.unpaired.pyramid import Scan
from regcli_kernels import layout

# Purity and overlap: of clouds that already agree, and of any fit at all.
_AGREEING, _FITTING = (0.85, 0.3), (0.7, 0.08)
_BEYOND_CORNERS = 160  # a standing that the corners of two different rooms do not reach
SAME_OUTLINE = 0.9  # with this much overlap, outlines may fix what the surfaces leave open


@dataclass
class Choice:
    pose: Array | None = None
    level: Level | None = None
    reason: str | None = None
    warnings: list[str] = field(default_factory=list)
    evidence: dict[str, Any] = field(default_factory=dict)
    unheld: list[degeneracy.Motion] = field(default_factory=list)
    alone: bool = False  # whether no other pose comes near it, trusted or not
    start: Array | None = None  # that decides what the geometry leaves open


def degenerate(scan: Scan, role: str) -> str | None:
    if len(scan.sample) and not scan.usable:
        return f"all points coincide in the {role}, so it has no shape to align"
    if len(scan.sample) < FEWEST_POINTS:
        return (
            f"the {role} has {len(scan.sample)} usable points, too few to align by shape; "
            "if row i matches row i, use --pairing rows"
        )
    widths = lengths(scan.anchors[:3, :3].T)
    return (
        f"the {role}'s points are collinear, so it has no shape to align"
        if widths[1] < 1e-4 * widths[2]
        else None
    )


def globally(search: Search, as_given: Array | None, hints: Array) -> Choice:
    """The search's winner, unless the clouds agree `as_given` and nothing in their geometry says otherwise."""
    search.run(hints if as_given is None else np.vstack([hints, as_given]))
    choice, best = Choice(evidence=search.evidence), search.best
    if best is None:
        choice.reason = _no_pose(search)
        return choice
    choice.pose, choice.level = best.pose, best.level
    with search.stages("verify", "checking the candidates"):
        stayed = None if as_given is None else _staying(search, as_given)
        if stayed:
            choice.pose, choice.level = stayed
        motions = degeneracy.motions(choice.level, choice.pose, search.model)
    choice.alone = search.standings[1] < 0.75 * search.standings[0]
    choice.unheld, corner = (
        degeneracy.unheld(motions, search.model),
        degeneracy.bare_corner(motions),
    )
    if stayed:
        choice.start = as_given
        if not search.trusted:
            choice.warnings.append(
                "no pose stands out, so the clouds were refined where they already nearly agreed"
            )
    elif not search.trusted:
        ambiguous = search.standings[1] >= 3 * search.needed
        choice.reason = _ambiguous(search) if ambiguous else _no_pose(search)
    elif choice.unheld and best.overlap < SAME_OUTLINE:
        choice.reason = "the scene is ambiguous: the surfaces slide along each other; give a rough start with --init"
    elif corner and not choice.unheld and search.standings[0] < _BEYOND_CORNERS:
        choice.reason = "the scene is ambiguous: the clouds share only a bare corner; give a rough start with --init"
    if choice.reason and search.standings[0] < search.needed:
        choice.unheld = []  # the pose means nothing
    return choice


def from_start(search: Search, start: Array) -> Choice:
    """The pose that `start` leads to. Unless that is plainly right, the search looks for a far better one."""
    level = Level.of(search.source, search.target, float(start[layout.POSE_SCALE]), COARSE_POINTS)
    if min(level.counts) < FEWEST_POINTS:
        return Choice(start, reason=_no_pose(search))
    with search.stages("coarse", "refining the start"):
        pose, purity, overlap = fine.walk_in(level, start, search.model)
        choice = Choice(pose, level, start=start)
        choice.unheld = degeneracy.unheld(
            degeneracy.motions(level, pose, search.model), search.model
        )
    if fine.plainly_right(purity, overlap):
        return choice
    choice.evidence = search.run(pose[None]).evidence
    own = search.standing_of(pose)
    if own >= max(search.standings[0] / 2, search.needed):
        return choice
    if (
        search.best
        and search.trusted
        and own < search.standings[0] / 2
        and _clashes_more(purity, search.best.purity)
    ):
        moved = _difference(search, pose, search.best.pose)
        choice.reason = f"the start leads to a poor fit, and a pose {moved} away fits far better; use --init auto"
    elif not _reaches(purity, overlap, _FITTING):
        choice.reason = (
            f"the start leads to no fit: {_meeting(purity, overlap)}; check it, or use --init auto"
        )
    elif own < search.needed and not choice.unheld:
        if not _reaches(purity, overlap, _AGREEING):
            choice.reason = f"the start leads to a doubtful fit: {_meeting(purity, overlap)}, and few features agree"
        else:
            choice.warnings.append("few features agree, so this fit is only as sure as its start")
    return choice


def freer_model_hint(search: Search) -> str | None:
    """After a failure: says so if the clouds align at a scale or a tilt that the model forbids."""
    model = search.model
    if model == Model(umeyama=model.umeyama):
        return None
    freer = Search(search.source, search.target, Model(), search.rng, search.stages)
    if globally(freer, None, np.empty((0, layout.POSE))).reason or (best := freer.best) is None:
        return None
    upright = 1.0 if model.up is None else pose_rows.sim3(best.pose).rotation[model.up, model.up]
    if (tilt := np.degrees(np.arccos(min(upright, 1)))) > 2:
        return f"the clouds align with a tilt of {tilt:.0f} degrees; check --up, or drop --yaw-only"
    scale = float(best.pose[layout.POSE_SCALE])
    if model.scale_low / 1.03 < scale < model.scale_high * 1.03:
        return None
    advice = "use --model sim3" if model.holds_scale else "widen --scale-range"
    return f"the clouds align at a scale of about {scale * search.target.unit / search.source.unit:.3g}; {advice}"


def _staying(search: Search, as_given: Array) -> tuple[Array, Level] | None:
    """The refined given pose, if it hardly moves and is as clean a fit as the winner."""
    own, best = search.hinted, search.best
    if own is None or best is None or not _reaches(own.purity, own.overlap, _AGREEING):
        return None
    if _clashes_more(own.purity, best.purity) or apart(own.level, own.pose, as_given) >= SAME_POSE:
        return None
    return own.pose, own.level


def _reaches(purity: float, overlap: float, least: tuple[float, float]) -> bool:
    return bool(purity >= least[0] and overlap >= least[1])


def _clashes_more(purity: float, than: float) -> bool:
    return bool(1 - purity > 1.25 * (1 - than) + 0.005)


def apart(level: Level, one: Array, other: Array) -> float:
    places = level.places(np.array([one, other]))
    return float(np.linalg.norm(places[0] - places[1]))


def _difference(search: Search, one: Array, other: Array) -> str:
    a, b = pose_rows.sim3(one), pose_rows.sim3(other)
    shift = np.linalg.norm(a.translation - b.translation) * search.target.unit
    return f"{(a @ b.inverse()).degrees:.0f} degrees and {shift:.3g}"


def _meeting(purity: float, overlap: float) -> str:
    return f"{overlap:.0%} of the smaller cloud overlaps, and {1 - purity:.0%} of that clashes"


def _ambiguous(search: Search) -> str:
    (first, best), (second, rival) = search.contenders[:2]
    return (
        f"the scene is ambiguous: two poses {_difference(search, best.pose, rival.pose)} apart fit about as well "
        f"(standings {first:.0f} and {second:.0f}); give a rough start with --init"
    )


def _no_pose(search: Search) -> str:
    if (best := search.best) is None:
        sizes = search.model.scale_low if search.model.holds_scale else 1.0
        if not 0.1 < sizes < 10:
            return f"the source is {sizes:.3g} times the size of the target, and too coarse or small to compare with it"
        return "no features of the clouds agree, so they are unrelated or overlap too little"
    first, second = search.standings
    return (
        f"no pose stands out, so the clouds are unrelated or overlap too little: the best has a standing of "
        f"{first:.0f} against {second:.0f} for the next; {_meeting(best.purity, best.overlap)}; "
        "if you know a rough pose, give it with --init"
    )
