"""The verdict on a transform that is measured as it is, with `--init T --max-iters 0`.

The search vouches for the best fit near T, and not for T. So T must also lie near that fit.
"""

from __future__ import annotations

from typing import NamedTuple

from regcli.core.errors import Caveat, Refusal

_ROUNDING = 1e-3  # of the scene's radius; a matrix saved with three decimals is this far off
_SHARE_KEPT = 0.5  # of the best fit's inliers
_ADVICE = "drop --max-iters 0 to refine it"


class Offset(NamedTuple):
    """Of the given transform from the best fit, in the target's world."""

    distance: float  # between the places that the two give the points
    noise: float  # the best fit's median residual
    inlier_radius: float
    scene_radius: float
    inlier_share: float  # the given transform's inliers, as a share of the best fit's
    limit: float  # a distance that is too far, however many inliers stay

    @property
    def refusal(self) -> Refusal | None:
        loses_inliers = self.inlier_share < _SHARE_KEPT and self.distance > self.inlier_radius
        if self._beyond_rounding and (loses_inliers or self.distance > self.limit):
            return Refusal("bad_start", self._cause, _ADVICE)
        return None

    @property
    def caveat(self) -> Caveat | None:
        if self._beyond_rounding and self.distance > self.noise:
            return Caveat(self._cause, _ADVICE)
        return None

    @property
    def _beyond_rounding(self) -> bool:
        return self.distance > _ROUNDING * self.scene_radius

    @property
    def _cause(self) -> str:
        return (
            f"the given transform leaves the points {self.distance:.3g} from the best fit, "
            f"whose median residual is {self.noise:.3g}"
        )
