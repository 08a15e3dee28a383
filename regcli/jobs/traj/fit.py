"""Fitting paired positions along a path, and checking that fit against a robust one.

Drift is not an outlier: a short stretch of a drifting path fits far better than the whole, and a
consensus alone would follow it. So the consensus gives only a start, and the loss is as wide as
the median error over the whole path needs.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from regcli.backends.device import Device
from regcli.backends.paired.base import Pairs, State
from regcli.core.arrays import Array
from regcli.core.errors import Refusal
from regcli.core.losses import LOSSES
from regcli.core.options import Options
from regcli.core.procrustes import Model
from regcli.core.result import Result
from regcli.core.sim3 import Sim3
from regcli.jobs.traj.metrics import residuals
from regcli.registration.paired.consensus import find_consensus
from regcli.registration.paired.irls import irls
from regcli.registration.paired.verdict import LOOSE, constrains_rotation
from regcli_kernels import layout

_MEDIANS = 5.0  # an error of more than this many medians is an outlier
_UNRELATED = 0.5  # the median error over the path's radius
_DISAGREE = 1.5  # the fit's median error over the robust fit's
_SCALE_MISSING = 0.05
_COLLINEAR = Refusal(
    "degenerate",
    "the positions lie on one line or at one point, to within their errors, "
    "so the rotation is undetermined",
    "use --yaw-only if both frames are level, or --force if only the ATE matters",
)
_TOO_NARROW = Refusal("settings", "too few poses lie within --delta", "raise it")


class _Fits(NamedTuple):
    asked: Sim3  # with the user's model and loss
    robust: Sim3  # with the user's model
    free: Sim3  # robust, and with a free scale


class PathFit:
    """Works about the paths' medians, which keeps its precision at map coordinates."""

    def __init__(self, source: Array, target: Array, options: Options, device: Device) -> None:
        self.options = options
        self.source_origin = np.median(source, axis=0)
        self.target_origin = np.median(target, axis=0)
        self.source = source - self.source_origin
        self.target = target - self.target_origin
        self.steps = _step_lengths(target)
        centre = np.average(target, 0, self.steps)
        self.radius = self.median(np.linalg.norm(target - centre, axis=1))
        self.rounding = 1e-9 * self.radius + 1e-15 * float(np.abs(target).max())
        self.backend = device.pairs(Pairs(self.source, self.target, None))

    def median(self, values: Array) -> float:
        """By distance travelled, so that a long standstill does not set it."""
        order = np.argsort(values)
        travelled = np.cumsum(self.steps[order])
        return float(values[order[np.searchsorted(travelled, travelled[-1] / 2)]])

    def errors(self, transform: Sim3) -> Array:
        return np.linalg.norm(transform.apply(self.source) - self.target, axis=1)

    def median_error(self, transform: Sim3) -> float:
        return max(self.median(self.errors(transform)), self.rounding)

    def solve(
        self, start: Sim3 | None, model: Model, loss: str, delta: float | str = "auto"
    ) -> tuple[State, float]:
        """Also returns the loss's width, which `auto` narrows as the fit improves."""
        limits = self.options.max_iters, self.options.tolerance
        width = 1.0 if isinstance(delta, str) else delta
        for _ in range(3 if start and delta == "auto" else 1):
            if start and delta == "auto":
                width = LOSSES[loss].delta_share * _MEDIANS * self.median_error(start)
            first = State.at(start, np.zeros(3)) if start else None
            state = irls(self.backend, first, LOSSES[loss], width, model, *limits)
            start = state.transform or start
        return state, width

    def robust(self, model: Model, starts: list[Sim3 | None]) -> Sim3 | None:
        found = [self.solve(start, model, "tukey")[0].transform for start in starts if start]
        return min(filter(None, found), key=self.median_error, default=None)

    def result(self) -> Result:
        options, model = self.options, self.options.transforms
        blank = Result(model=str(options.model), backend=self.backend.name, pairs=len(self.source))
        free = self._free_fit()
        if free is None:
            return blank.refused(_COLLINEAR)
        if options.model == "scale+se3" and options.scale is None:
            model = replace(model, scale_low=free.scale, scale_high=free.scale)
        clipped = replace(free, scale=float(np.clip(free.scale, model.scale_low, model.scale_high)))
        robust = self.robust(model, [clipped]) or clipped
        plain = options.loss == "l2"
        state, delta = self.solve(None if plain else robust, model, options.loss, options.delta)
        if state.transform is None or state.status == layout.STALLED:
            return blank.refused(_COLLINEAR if options.delta == "auto" else _TOO_NARROW)

        fits = _Fits(state.transform, robust, free)
        inliers = self.errors(free) <= _MEDIANS * self.median_error(free)
        outliers = int(np.count_nonzero(~inliers))
        looseness = self.median_error(free) / max(self.radius, 1e-300)
        converged = state.status == layout.CONVERGED
        refusal = self._refusal(free, inliers, looseness, model)
        threshold = options.delta
        if isinstance(threshold, str):
            threshold = _MEDIANS * self.median_error(robust)
        centred = Sim3(translation=-self.source_origin)
        return replace(
            blank,
            transform=Sim3(translation=self.target_origin) @ fits.asked @ centred,
            refusal=refusal,
            warnings=[] if refusal else self._warnings(fits, model, looseness, outliers, converged),
            iterations=max(state.steps - 1, 0) if plain else state.steps,
            converged=converged,
            residuals=residuals(self.errors(fits.asked), threshold),
            evidence={
                "looseness": looseness,
                "outliers": outliers,
                "free_scale": free.scale,
                "robust_scale": robust.scale,
                "robust_median": float(np.median(self.errors(robust))),
            },
            settings={
                "delta": None if plain else delta,
                "scale": model.scale_low if model.holds_scale else None,
            },
        )

    def _free_fit(self) -> Sim3 | None:
        """The better robust fit with a free scale: from least squares, or from a consensus."""
        model = replace(self.options.transforms, scale_low=0.0, scale_high=np.inf, umeyama=False)
        options = replace(self.options, model="sim3", scale=None, scale_range=None)
        consensus = find_consensus(self.backend, options, None)
        inliers = consensus.verdict.inliers
        agreed = consensus.sample.to_world(inliers.transform) if inliers else None
        self.backend.holes = (False, False)  # a pose at the origin is no scanner's empty return
        plain = self.solve(None, model, "l2")[0].transform
        return self.robust(model, [plain, agreed]) or plain

    def _refusal(
        self, free: Sim3, inliers: Array, looseness: float, model: Model
    ) -> Refusal | None:
        if looseness > _UNRELATED:
            return Refusal(
                "no_match",
                "the paths do not match: "
                f"the best fit leaves errors of {looseness:.0%} of their radius",
                "check that both files are of the same run, or try --time-offset auto",
            )
        moved = free.apply(self.source[inliers])
        if not constrains_rotation(moved, self.target[inliers], self.rounding, model.up):
            return _COLLINEAR
        return None

    def _warnings(
        self, fits: _Fits, model: Model, looseness: float, outliers: int, converged: bool
    ) -> list[str]:
        asked, robust, free = fits
        count, max_iters = len(self.source), self.options.max_iters
        warnings = []
        if looseness > LOOSE:
            warnings.append(
                f"the fit is loose: the median error is {looseness:.0%} of the path's radius"
            )
        if count <= 4:
            warnings.append(
                f"only {count} poses support the fit, which leaves little to check it against"
            )
        at_a_bound = model.holds_scale or robust.scale in (model.scale_low, model.scale_high)
        if at_a_bound and abs(np.log(free.scale / robust.scale)) > max(_SCALE_MISSING, looseness):
            warnings.append(
                f"the scale is missing: it is held at {robust.scale:.6g}, and the paths fit at "
                f"{free.scale:.6g}, as with monocular data or other units; --model sim3 takes the "
                f"median error from {self.median_error(asked):.3g} to {self.median_error(free):.3g}"
            )
        if outliers and self.median_error(asked) > _DISAGREE * self.median_error(robust):
            warnings.append(
                f"a robust fit disagrees: it sets {outliers:,} of {count:,} poses aside, and has "
                f"scale {robust.scale:.6g} and median error {self.median_error(robust):.3g}, "
                f"against {asked.scale:.6g} and {self.median_error(asked):.3g} here; "
                "use --loss auto"
            )
        if not converged and max_iters >= Options.max_iters:
            warnings.append(f"the fit was still moving after {max_iters} refits; raise --max-iters")
        return warnings


def unaligned(source: Array, target: Array) -> Result:
    """The result of leaving the estimate where it is."""
    errors = np.linalg.norm(source - target, axis=1)
    median = float(np.median(errors))
    radius = float(np.median(np.linalg.norm(target - target.mean(axis=0), axis=1)))
    warnings = []
    if median > _UNRELATED * radius > 0:
        warnings.append(
            f"the median error is {median / radius:.0%} of the path's radius, as if the files were "
            "in different frames; drop --no-align if they are"
        )
    return Result(
        Sim3(),
        warnings=warnings,
        model="none",
        converged=True,
        pairs=len(source),
        residuals=residuals(errors, _MEDIANS * median),
    )


def _step_lengths(positions: Array) -> Array:
    """The step at each pose, smoothed and capped so that a jump does not count as travel."""
    steps = np.pad(np.linalg.norm(np.diff(positions, axis=0), axis=1), (5, 4), "reflect")
    smoothed = np.median(np.lib.stride_tricks.sliding_window_view(steps, 9), axis=1)
    if not smoothed.any():
        return np.ones(len(positions))
    return np.minimum(smoothed, np.quantile(smoothed[smoothed > 0], 0.9))
