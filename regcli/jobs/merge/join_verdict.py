"""Whether two groups of scans can be trusted to meet at a pose. Every function here is pure.

A placement starts with the odds that the searches gave it, and the groups' other scans then speak
for or against it. The placements of two groups compete with each other and with "none of these".
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from regcli.core.arrays import Array
from regcli.jobs.merge.proposals import Counts
from regcli.registration.unpaired.verdict import free_space_conflict

_SUREST = 1e-4  # no single search leaves less doubt than this
# Neighbouring scans see the same things and make the same mistakes, so each further search that
# agrees counts this share of the one before.
_FURTHER_VOTE = 0.5
# The more searches find nothing, the likelier that one of them is wrongly sure.
_MANY_SEARCHES = 0.5
# Right joins of real scans have up to about 4% of their points in free space, from people, noise
# and warping. The weight is on the root of that share.
_USUAL_FREE_SPACE = 0.04
_FREE_SPACE_WEIGHT = 30.0
# An origin can pass for a viewpoint by chance, as that of an object on a turntable does. Sure pairs
# then conflict too, and whole groups by about this many times as much.
_GROUP_PER_PAIR = 4.0
# Without viewpoints: the share of the touching points that may conflict, and the weight of more.
_USUAL_CONFLICTS = 0.25
_CONFLICT_WEIGHT = 25.0
# In log-odds. A lack of conflicts proves little: a wall fits anywhere along another.
MOST_SUPPORT = 1.5


def logit(chance: float) -> float:
    chance = min(max(chance, _SUREST), 1 - _SUREST)
    return math.log(chance / (1 - chance))


def searches_log_odds(chances: Sequence[float], searches: int) -> float:
    """Of a placement that some of the searches between two groups found."""
    best, *others = sorted(map(logit, chances), reverse=True)
    votes = (_FURTHER_VOTE**k * math.log1p(math.exp(one)) for k, one in enumerate(others, 1))
    return best + sum(votes) - _MANY_SEARCHES * math.log(max(searches / len(chances), 1))


def usual_free_space(sure_pairs: Sequence[Counts]) -> float:
    """The share of a right join's points that may lie in free space, among scans like these."""
    shares = [one.seen_through / one.in_view for one in sure_pairs if one.in_view]
    return max(_USUAL_FREE_SPACE, _GROUP_PER_PAIR * float(np.median(shares or 0)))


def group_log_odds(total: Counts, judged: Counts, usual: float) -> float:
    """What the scans of two groups add. A search has weighed the `judged` part already."""
    free_space = float(free_space_conflict(np.array(total.seen_through), np.array(total.in_view)))
    support = np.clip(_FREE_SPACE_WEIGHT * (_USUAL_FREE_SPACE**0.5 - free_space), 0, MOST_SUPPORT)
    by_sight = float(support) + min(_FREE_SPACE_WEIGHT * (usual**0.5 - free_space), 0)
    conflicts = total.conflicts / max(total.touching, 1)
    by_contact = min(_CONFLICT_WEIGHT * (_USUAL_CONFLICTS - conflicts), 0)
    new_sights = _new_share(total.in_view, judged.in_view)
    return new_sights * by_sight + _new_share(total.touching, judged.touching) * by_contact


def _new_share(total: float, judged: float) -> float:
    """A hundred points or so prove little."""
    return (total - judged) / (total + 100)


def chances(log_odds: Sequence[float]) -> Array:
    """That each placement is right. The rest is "none of these"."""
    odds = np.exp(log_odds)
    return odds / (1 + odds.sum())
