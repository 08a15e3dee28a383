"""Fitting paired positions along a path, and checking that fit against a robust one.

Drift is not an outlier: a short stretch of a drifting path fits far better than the whole, and a consensus alone would
follow it. So the consensus gives only a start, and the loss is as wide as the median error over the whole path needs.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from regcli.backends import device as choice
from regcli.backends.paired.base import Pairs, State
from regcli.core.arrays import Array
from regcli.core.losses import LOSSES
from regcli.core.options import Options
from regcli.core.procrustes import Model
from regcli.core.result import Result
from regcli.core.sim3 import Sim3
from regcli.jobs.traj import errors as pose_errors
from regcli.registration.paired.fit import find_consensus
from regcli.registration.paired.irls import irls
from regcli.registration.paired.verdict import LOOSE, holds_rotation
from regcli_kernels import layout

_MEDIANS = 5.0  # an error of more than this many medians is an outlier
_UNRELATED = 0.5  # the median error over the path's radius
_DISAGREE = 1.5  # the fit's median error over the robust fit's
_SCALE_MISSING = 0.05
_COLLINEAR = (
    "the positions lie on one line or at one point, to within their errors, so the rotation is undetermined; "
    "use --yaw-only if both frames are level, or --force if only the ATE matters"
)


class PathFit:
    """Works about the paths' medians, which keeps its precision at map coordinates."""

    def __init__(
        self, source: Array, target: Array, options: Options, place: choice.Device
    ) -> None:
        self.origins = np.median(source, axis=0), np.median(target, axis=0)
        self.source, self.target, self.options = (
            source - self.origins[0],
            target - self.origins[1],
            options,
        )
        self.pace = _pace(target)
        self.radius = self.median(np.linalg.norm(target - np.average(target, 0, self.pace), axis=1))
        self.rounding = 1e-9 * self.radius + 1e-15 * float(np.abs(target).max())
        self.backend = place.pairs(Pairs(self.source, self.target, None))

    def median(self, values: Array) -> float:
        """By distance travelled, so that a long standstill does not set it."""
        order = np.argsort(values)
        travelled = np.cumsum(self.pace[order])
        return float(values[order[np.searchsorted(travelled, travelled[-1] / 2)]])

    def errors(self, transform: Sim3) -> Array:
        return np.linalg.norm(transform.apply(self.source) - self.target, axis=1)

    def typical(self, transform: Sim3) -> float:
        return max(self.median(self.errors(transform)), self.rounding)

    def solve(
        self, start: Sim3 | None, model: Model, loss: str, delta: float | str = "auto"
    ) -> tuple[State, float]:
        """Also returns the loss's width, which `auto` narrows as the fit improves."""
        width = 1.0 if isinstance(delta, str) else delta
        for _ in range(3 if start and delta == "auto" else 1):
            if start and delta == "auto":
                width = LOSSES[loss].delta_share * _MEDIANS * self.typical(start)
            first = State.at(start, np.zeros(3)) if start else None
            state = irls(
                self.backend,
                first,
                LOSSES[loss],
                width,
                model,
                self.options.max_iters,
                self.options.tolerance,
            )
            start = state.transform or start
        return state, width

    def robust(self, model: Model, starts: list[Sim3 | None]) -> Sim3 | None:
        found = [self.solve(start, model, "tukey")[0].transform for start in starts if start]
        return min(filter(None, found), key=self.typical, default=None)

    def result(self) -> Result:
        options, model = self.options, self.options.transforms
        result = Result(model=str(options.model), backend=self.backend.name, pairs=len(self.source))
        freed = replace(model, scale_low=0.0, scale_high=np.inf, umeyama=False)
        sample, _, verdict = find_consensus(
            self.backend, replace(options, model="sim3", scale=None, scale_range=None), None
        )
        self.backend.holes = (False, False)  # a pose at the origin is no scanner's empty return
        plain = self.solve(None, freed, "l2")[0].transform
        agreed = sample.to_world(verdict.support.transform) if verdict.support else None
        free = self.robust(freed, [plain, agreed]) or plain
        if free is None:
            result.reason = _COLLINEAR
            return result
        if options.model == "scale+se3" and options.scale is None:
            model = replace(model, scale_low=free.scale, scale_high=free.scale)
        held = replace(free, scale=float(np.clip(free.scale, model.scale_low, model.scale_high)))
        robust = self.robust(model, [held]) or held
        state, delta = self.solve(
            None if options.loss == "l2" else robust, model, options.loss, options.delta
        )
        if state.transform is None or state.status == layout.STALLED:
            result.reason = (
                _COLLINEAR
                if options.delta == "auto"
                else "too few poses lie within --delta; raise it"
            )
            return result
        fit, threshold = state.transform, _MEDIANS * self.typical(robust)
        result.transform = (
            Sim3(translation=self.origins[1]) @ fit @ Sim3(translation=-self.origins[0])
        )
        result.iterations = max(state.steps - (options.loss == "l2"), 0)
        result.converged = state.status == layout.CONVERGED
        result.residuals = pose_errors.residuals(
            self.errors(fit), threshold if isinstance(options.delta, str) else options.delta
        )
        result.settings = {"delta": None if options.loss == "l2" else delta}
        result.settings["scale"] = model.scale_low if model.holds_scale else None
        self._judge(result, fit, robust, free, model)
        return result

    def _judge(self, result: Result, fit: Sim3, robust: Sim3, free: Sim3, model: Model) -> None:
        inliers, warn = self.errors(free) <= _MEDIANS * self.typical(free), result.warnings.append
        looseness, outliers = (
            self.typical(free) / max(self.radius, 1e-300),
            int(np.count_nonzero(~inliers)),
        )
        result.evidence = {"looseness": looseness, "outliers": outliers, "free_scale": free.scale}
        result.evidence |= {
            "robust_scale": robust.scale,
            "robust_median": float(np.median(self.errors(robust))),
        }
        if looseness > _UNRELATED:
            result.reason = (
                f"the paths do not match: the best fit leaves errors of {looseness:.0%} of their radius; "
                "check that both files are of the same run, or try --time-offset auto"
            )
        elif not holds_rotation(
            free.apply(self.source[inliers]), self.target[inliers], self.rounding, model.up
        ):
            result.reason = _COLLINEAR
        if result.reason:
            return
        if looseness > LOOSE:
            warn(f"the fit is loose: the median error is {looseness:.0%} of the path's radius")
        if len(self.source) <= 4:
            warn(
                f"only {len(self.source)} poses support the fit, which leaves little to check it against"
            )
        if abs(np.log(free.scale / robust.scale)) > max(_SCALE_MISSING, looseness) and (
            model.holds_scale or robust.scale in (model.scale_low, model.scale_high)
        ):
            warn(
                f"the scale is missing: it is held at {robust.scale:.6g}, and the paths fit at {free.scale:.6g}, as "
                f"with monocular data or other units; --model sim3 takes the median error from "
                f"{self.typical(fit):.3g} to {self.typical(free):.3g}"
            )
        if outliers and self.typical(fit) > _DISAGREE * self.typical(robust):
            warn(
                f"a robust fit disagrees: it sets {outliers:,} of {len(inliers):,} poses aside, and has scale "
                f"{robust.scale:.6g} and median error {self.typical(robust):.3g}, against {fit.scale:.6g} and "
                f"{self.typical(fit):.3g} here; use --loss auto"
            )
        if not result.converged and self.options.max_iters >= Options.max_iters:
            warn(
                f"the fit was still moving after {self.options.max_iters} refits; raise --max-iters"
            )


def _pace(positions: Array) -> Array:
    """The step at each pose, smoothed and capped so that a jump does not count as travel."""
    steps = np.pad(np.linalg.norm(np.diff(positions, axis=0), axis=1), (5, 4), "reflect")
    pace = np.median(np.lib.stride_tricks.sliding_window_view(steps, 9), axis=1)
    return (
        np.minimum(pace, np.quantile(pace[pace > 0], 0.9))
        if pace.any()
        else np.ones(len(positions))
    )
