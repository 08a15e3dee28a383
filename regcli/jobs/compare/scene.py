"""What the page and the plot of a comparison show: the distance maps and the F-score curve."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.sim3 import Sim3
from regcli.jobs.compare.figures import CompareResult, fscore
from regcli.report import content
from regcli.report.content import Heading
from regcli.report.views import upright
from regcli.report.views.overlay import Overlay, Sample
from regcli.report.views.shaded import TURBO, Camera, Layer, Scale, Shaded

DISTANCES, CLOUDS = "distances", "two colours"  # the looks of a map
TITLES = {
    "accuracy": "Accuracy: the cloud, by its distance to the reference",
    "completeness": "Completeness: the reference, by its distance to the cloud",
}
THRESHOLD_LABEL = "threshold, in the reference's units"

_NAMES = ("cloud", "reference")
_SCALE_THRESHOLDS = 3  # where the colours end, as in Tanks and Temples' pictures
_CURVE_STEPS = 200
_CURVE_MARGIN = 20  # it starts and ends this many times beyond the thresholds


class Curve(NamedTuple):
    name: str
    colour: str
    percents: Array


class Scene(NamedTuple):
    comparison: CompareResult
    maps: dict[str, Shaded]  # by the keys of `TITLES`
    overlay: Overlay
    thresholds: Array  # along the curves
    curves: list[Curve]
    note: str

    @classmethod
    def of(
        cls, comparison: CompareResult, clouds: Sequence[Array], both_ways: Sequence[Array]
    ) -> Scene:
        """`both_ways` has a distance for each point of `clouds`, the cloud and the reference."""
        samples = [Sample.of(points) for points in clouds]
        reference = samples[1].surfels
        frame = upright.Frame.of(upright.of_cloud(reference), reference.points)
        plain = [
            Layer(name, sample.surfels, frame.from_world, colour)
            for name, sample, colour in zip(
                _NAMES, samples, (content.SOURCE, content.TARGET), strict=True
            )
        ]
        given = [score.threshold for score in comparison.thresholds]
        scale = _scale(given[0])
        maps: dict[str, Shaded] = {}
        azimuth = Camera.on(plain).azimuth
        for key, layer, sample, distances in zip(TITLES, plain, samples, both_ways, strict=True):
            codes = scale.codes(distances[sample.rows])
            coloured = [Layer(layer.name, layer.surfels, layer.placement, scale, codes)]
            maps[key] = Shaded(Camera.on(coloured, azimuth), {DISTANCES: coloured, CLOUDS: plain})

        steps = np.geomspace(min(given) / _CURVE_MARGIN, max(given) * _CURVE_MARGIN, _CURVE_STEPS)
        thresholds = np.union1d(steps, given)
        counts = " and ".join(
            f"{len(sample.rows):,} of the {name}'s {sample.total:,} points"
            for name, sample in zip(_NAMES, samples, strict=True)
        )
        note = f"Shaded: {counts}. Up is {frame.up_name}. The figures and curves count all points."
        overlay = Overlay.of(samples[0], samples[1], Sim3(), frame, _NAMES)
        return cls(comparison, maps, overlay, thresholds, _curves(thresholds, both_ways), note)

    @property
    def heading(self) -> Heading:
        inputs = (self.comparison.cloud.name, "against", self.comparison.reference.name)
        return Heading("Compared", content.TARGET, inputs, None, self.comparison.warnings)


def _scale(threshold: float) -> Scale:
    labels = [f"{times * threshold:.3g}" for times in range(_SCALE_THRESHOLDS + 1)]
    labels[-1] += "+"
    return Scale("distance", TURBO, 0, _SCALE_THRESHOLDS * threshold, labels)


def _curves(thresholds: Array, both_ways: Sequence[Array]) -> list[Curve]:
    precision, recall = (
        100 * np.searchsorted(np.sort(distances), thresholds) / len(distances)
        for distances in both_ways
    )
    return [
        Curve("precision", content.SOURCE, precision),
        Curve("recall", content.TARGET, recall),
        Curve("F-score", "#24292f", fscore(precision, recall)),
    ]
