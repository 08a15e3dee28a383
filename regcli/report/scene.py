"""The views of an alignment: before and after, shaded, from above and in section."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from regcli.core.arrays import Array
from regcli.core.result import Result
from regcli.core.sim3 import Sim3
from regcli.report import content
from regcli.report.views import upright
from regcli.report.views.overlay import Overlay, Sample
from regcli.report.views.shaded import VIRIDIS, Camera, Layer, Scale, Shaded

CLOUDS, RESIDUALS = "two colours", "residuals"  # the looks of the view after


@dataclass(frozen=True, eq=False)
class Scene:
    result: Result
    source: Sample
    target: Sample
    transform: Sim3 | None
    residuals: Array  # of the source's surfels; NaN where there is none

    @classmethod
    def of(
        cls,
        result: Result,
        source: Array,
        target: Array,
        transform: Sim3 | None,
        residuals: Array | None,
    ) -> Scene:
        sample = Sample.of(source)
        values = np.full(len(sample.rows), np.nan) if residuals is None else residuals[sample.rows]
        return cls(result, sample, Sample.of(target), transform, values.astype(np.float64))

    @cached_property
    def frame(self) -> upright.Frame:
        """`--up` decides, except that its default gives way to a camera's frame."""
        axis = self.result.settings.get("up", "z")
        up = np.eye(3)["xyz".index(axis)]
        if axis == "z" and not self.result.settings.get("yaw_only"):
            up = upright.of_cloud(self.target.surfels)
        return upright.Frame.of(up, self.target.surfels.points)

    @cached_property
    def _nearer(self) -> tuple[Array, str]:
        boxes = (content.robust_bounds(each.surfels.points) for each in (self.source, self.target))
        return content.nearer(*boxes)

    @cached_property
    def before(self) -> Shaded:
        layers = self._two_colours(Sim3(translation=self._nearer[0]))
        azimuth = self.after.camera.azimuth if self.after else None
        return Shaded(Camera.on(layers, azimuth), {CLOUDS: layers})

    @cached_property
    def after(self) -> Shaded | None:
        if self.transform is None:
            return None
        layers = self._two_colours(self.transform)
        return Shaded(Camera.on(layers), {CLOUDS: layers, RESIDUALS: self._by_residual(*layers)})

    @cached_property
    def overlay(self) -> Overlay | None:
        if self.transform is None:
            return None
        return Overlay.of(self.source, self.target, self.transform, self.frame)

    @property
    def before_note(self) -> str:
        return f"{self._nearer[1]} {self.before.camera.note}".strip()

    @property
    def sampling_note(self) -> str:
        return (
            f"Shaded: {len(self.source.rows):,} of {self.source.total:,} source points "
            f"and {len(self.target.rows):,} of {self.target.total:,} target points. "
            f"Up is {self.frame.up_name}."
        )

    def _two_colours(self, transform: Sim3) -> list[Layer]:
        to_picture = self.frame.from_world
        return [
            Layer("source", self.source.surfels, to_picture @ transform, content.SOURCE),
            Layer("target", self.target.surfels, to_picture, content.TARGET),
        ]

    def _by_residual(self, source: Layer, target: Layer) -> list[Layer]:
        """Inliers are coloured by the logarithm of their residual, and the others by their kind."""
        values = self.residuals
        threshold = self.result.residuals.threshold if self.result.residuals else np.inf
        inliers = values <= threshold
        floor = min(threshold, 1.0) * 1e-9 or 1e-300  # a residual of 0 has no logarithm
        logs = np.where(inliers, np.log10(np.maximum(values, floor)), np.nan)
        low, high = np.quantile(logs[inliers], [0.02, 1.0]).tolist() if inliers.any() else (-1, 0)
        low = max(min(low, high - 0.5), high - 3)  # the scale spans from half a decade to three
        labels = [f"{10**position:.2g}" for position in np.linspace(low, high, 5)]
        scale = Scale("residual", VIRIDIS, low, high, labels)

        unmeasured = "left out" if self.result.pairing == "rows" else "no neighbour"
        kinds: list[tuple[str, str | Scale, Array]] = [
            ("inliers", scale, scale.codes(logs)),
            (f"beyond {threshold:.3g}", content.BAD, (values > threshold).astype(np.uint8)),
            (unmeasured, content.UNMEASURED, np.isnan(values).astype(np.uint8)),
        ]
        layers = [
            Layer(name, source.surfels, source.placement, colour, codes)
            for name, colour, codes in kinds
            if codes.any()
        ]
        # Where the two coincide, the target would hide half of the residuals.
        apart = target.shown()[0].apart_from(source.shown()[0]).astype(np.uint8)
        return [*layers, Layer("target", target.surfels, target.placement, content.BACKDROP, apart)]
