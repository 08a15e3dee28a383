"""Aligning by rows, by shape, or by whichever the data calls for.

Rows that agree are not always pairs. Two sweeps of one sensor share their rays but not their
points, and after a small motion their rows pass for pairs. Wrong feature matches come in patches,
which agree with each other far more often than chance would have it. Then the shapes decide.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from regcli.backends import device as devices
from regcli.backends.device import Device, Request
from regcli.backends.paired.base import Data, PairBackend, Pairs
from regcli.core.arrays import Array, lengths
from regcli.core.errors import Refusal
from regcli.core.options import Options
from regcli.core.result import Result
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.registration.given_pose import Offset
from regcli.registration.paired.consensus import Consensus, find_consensus, search_harder
from regcli.registration.paired.fit import fit_rows
from regcli.registration.paired.inliers import InlierSet
from regcli.registration.paired.sample import Sample

if TYPE_CHECKING:
    from regcli.backends.unpaired.base import ScanBackend
    from regcli.registration.prepared import PreparedCloud
    from regcli.registration.unpaired.register import Comparison, Registration

T = TypeVar("T")

CONTROL_POINTS = 33  # so few rows have no shape, and are always pairs
_FEWEST_ROWS = 500  # fewer make no surface to check the rows against
_RIGID_START = 1e-3  # a start whose scale is nearer to 1 than this is a rounded rigid one
_RIGID_ROWS = 0.95, 1.05  # outside these scales of the rows' fit, the shapes get a free scale too

# Two sweeps of one sensor.
_RAY_ROWS = 256
_RAY_DEGREES = 3
_RAY_SHARE = 0.5
_SENSOR_RANGE = 30  # spreads; an origin further from the cloud is no sensor
_EXACT_ROUNDINGS = 4
_MOSTLY_INLIERS = 0.7
_ERROR_QUERIES, _ERROR_ROWS = 48, 1024
_SMOOTH_ERRORS = 0.45  # the mean cosine between neighbouring points' errors
_SAME_SCALE = 1e-4
_FAR_MORE_HITS = 1.5  # that a pose found by shape needs against rows that are evidence

# Patches of wrong matches.
_PATCH_QUERIES = 256
_PATCH_RADIUS = 0.15  # of the spread
_PATCH_EXCESS = 2, 0.03  # over chance: a factor, and a share on top
_BEYOND_PATCHES = 80  # a significance that few patches between real scans reach


class _Shapes(NamedTuple):
    registration: Registration
    result: Result
    against_rows: Comparison | None = None


@dataclass
class Job:
    source: Data
    target: Data
    weights: Data | None
    options: Options
    start: Sim3 | None
    request: Request
    stages: Stages
    per_point: bool
    notes: list[str] = field(default_factory=list)  # about the files and the device
    prepared: Sequence[PreparedCloud] = ()  # these serve where they hold the very same points

    def run(self) -> Result:
        pairing = self.options.pairing
        if pairing == "none":
            return self._by_shape(self.start).result
        if pairing == "rows" or len(self.source) <= CONTROL_POINTS:
            return self._by_rows(None)
        return self._by_either()

    @property
    def measures_start(self) -> bool:
        return self.start is not None and self.options.max_iters == 0

    def resolved(self, pairing: str, start: Sim3 | None) -> Options:
        """Without pairs the default model is rigid, and keeps the scale of a start that has one."""
        options = self.options
        scaled_start = start is not None and abs(start.scale - 1) > _RIGID_START
        if pairing == "none" and options.model is None and start and scaled_start:
            options = replace(options, scale=start.scale)
        return options.for_pairing(pairing)

    def _by_either(self) -> Result:
        """Fits the rows at most once and searches the shapes at most once, then compares."""
        consensus, rows = self._on_rows(self._fit_if_paired)
        if rows is None:
            return self._shapes_first(consensus)
        sample, inliers = consensus.sample, consensus.verdict.inliers
        if not rows.ok:
            shapes = self._by_shape(self.start).result if share_rays(sample) else rows
            return shapes if shapes.ok else rows
        if inliers is None or not (
            _needs_confirming(consensus) or maybe_two_sweeps(sample, inliers)
        ):
            return rows
        compared = self._against_shapes(consensus, rows)
        if not _overrules_rows(compared, sample, inliers):
            return _confirmed(consensus, rows, compared) if _needs_confirming(consensus) else rows
        if not compared.result.ok:
            finding = "share their rays, as two sweeps of one sensor do"
            return _after_rows(compared.result, finding, "if they are pairs, use --pairing rows")
        outcome = "so they were measured" if self.measures_start else "which was used"
        warning = (
            "the rows agree roughly, as two sweeps of one sensor do, but the shapes fit better at "
            f"another pose, {outcome}; to settle it, give --pairing none or --pairing rows"
        )
        return replace(compared.result, warnings=[*compared.result.warnings, warning])

    def _shapes_first(self, consensus: Consensus) -> Result:
        """For rows that show no sign of being pairs.

        The graph search for a few right pairs costs as much as the search by shape, and is needed
        far less often, so it waits until the shapes have failed.
        """
        shapes = self._by_shape(self.start).result
        if shapes.refusal is None:
            return shapes
        if consensus.weak or not consensus.verdict.unpaired:
            rows = self._by_rows(consensus)
            if rows.ok or not consensus.verdict.unpaired:
                return rows
        return _after_rows(shapes, "do not correspond")

    def _by_rows(self, quick: Consensus | None) -> Result:
        """`quick` is what random triples found, if they have been tried."""
        options = self.resolved("rows", self.start)

        def work(device: Device, backend: PairBackend) -> tuple[Consensus, Result]:
            with self.stages("consensus", "searching for pairs that agree"):
                found = quick or find_consensus(backend, options, self.start)
                if found.weak:
                    found = search_harder(found, backend, options, self.start, device.scans())
            return found, self._fit(device, backend, found, options)

        consensus, rows = self._on_rows(work)
        if rows.ok and _needs_confirming(consensus):
            return _confirmed(consensus, rows, self._against_shapes(consensus, rows))
        return rows

    def _fit_if_paired(
        self, device: Device, backend: PairBackend
    ) -> tuple[Consensus, Result | None]:
        options = self.resolved("rows", self.start)
        with self.stages("consensus", "searching for pairs that agree"):
            found = find_consensus(backend, options, self.start)
            if found.weak and not found.verdict.refusal:
                found = search_harder(found, backend, options, self.start, device.scans())
        if found.verdict.unpaired or (found.verdict.refusal and share_rays(found.sample)):
            return found, None
        return found, self._fit(device, backend, found, options)

    def _fit(
        self, device: Device, backend: PairBackend, found: Consensus, options: Options
    ) -> Result:
        result = fit_rows(backend, found, options, self.start, self.stages, self.per_point)
        if self.start and self.measures_start:
            result = _judged_as_given(result, found, self.start)
        return replace(result, device=device.name)

    def _against_shapes(self, consensus: Consensus, rows: Result) -> _Shapes:
        """A start that is only measured is no fit of the rows, so their consensus stands in."""
        inliers = consensus.verdict.inliers
        if inliers and self.measures_start:
            return self._by_shape(self.start, consensus.sample.to_world(inliers.transform))
        return self._by_shape(self.start, rows.transform)

    def _by_shape(self, start: Sim3 | None, by_rows: Sim3 | None = None) -> _Shapes:
        """`by_rows` is a fit of the rows, to be tried and compared."""
        from regcli.registration.unpaired import register as shapes
        from regcli.registration.unpaired.pyramid import Scan
        from regcli.registration.unpaired.result import as_result
        from regcli.registration.unpaired.walls import as_walls

        options = self.resolved("none", start)
        low, high = _RIGID_ROWS
        if by_rows and self.options.model is None and not low < by_rows.scale < high:
            options = replace(options, model="sim3", scale=None)

        def scan_of(data: Data, backend: ScanBackend, device: Device) -> Scan:
            cloud = next((cloud for cloud in self.prepared if cloud.points is data), None)
            return Scan(backend, data) if cloud is None else cloud.scan(backend, device.name)

        def work(device: Device) -> _Shapes:
            backend = device.scans()
            with self.stages("load", "loading the clouds"):
                source, target = (
                    scan_of(data, backend, device) for data in (self.source, self.target)
                )
                source, target, asked = as_walls(source, target, options)
            found = shapes.register(source, target, start, asked, self.stages, by_rows)
            result = as_result(found, options, backend.name, device.name, self.per_point)
            if not (by_rows and found.fit):
                return _Shapes(found, result)
            with self.stages("verify", "checking the fit"):
                compared = shapes.compare(found.fit, by_rows)
            misfits = {"misfit": compared.misses, "misfit_by_rows": compared.other_misses}
            return _Shapes(found, replace(result, evidence=result.evidence | misfits), compared)

        return self._run(work, large=True)  # even a small job by shape repays the GPU's start

    def _on_rows(self, work: Callable[[Device, PairBackend], T]) -> T:
        pairs = Pairs(self.source, self.target, self.weights)
        large = len(pairs) >= devices.LARGE_ROWS
        return self._run(lambda device: work(device, device.pairs(pairs)), large)

    def _run(self, work: Callable[[Device], T], large: bool) -> T:
        return devices.run(work, self.request, large, self.stages.tell, self.notes.append)


def _judged_as_given(result: Result, consensus: Consensus, given: Sim3) -> Result:
    """`result` measures `given`, and its verdict is on the rows' consensus."""
    sample, inliers = consensus.sample, consensus.verdict.inliers
    if inliers is None or consensus.verdict.unpaired:
        return result
    agreeing, local = sample[inliers.mask], sample.from_world(given)
    moves = lengths(local.apply(agreeing.source) - inliers.transform.apply(agreeing.source))
    offset = Offset(
        distance=float(np.sqrt(np.mean(moves**2))),
        noise=inliers.median,
        inlier_radius=inliers.threshold,
        scene_radius=sample.spread,
        inlier_share=float(np.mean(agreeing.residuals(local) <= inliers.threshold)),
        limit=2 * inliers.threshold,
    )
    result = replace(result, evidence=result.evidence | {"from_best_fit": offset.distance})
    if not (result.ok or result.code == "settings"):
        return result
    if offset.refusal:
        return replace(result.refused(offset.refusal), confidence=0.0)
    return result  # the fit has warned already, if the transform is off by more than the noise


def _after_rows(shapes: Result, finding: str, advice: str = "") -> Result:
    """A refusal by shape that also says why the rows were not used."""
    assert shapes.refusal is not None
    code, cause, own_advice = shapes.refusal
    both = "; ".join(filter(None, [own_advice, advice]))
    return shapes.refused(Refusal(code, f"the rows {finding}, and by shape, {cause}", both))


def share_rays(sample: Sample) -> bool:
    """Whether each row lies in the same direction from both origins, as in a sensor's own frame."""
    far_off = np.linalg.norm(sample.target_origin) > _SENSOR_RANGE * sample.spread
    if len(sample) < _FEWEST_ROWS or far_off:
        return False
    some = sample[:_RAY_ROWS]
    cosines = _cosines(some.source + sample.source_origin, some.target + sample.target_origin)
    return bool(np.mean(cosines > np.cos(np.radians(_RAY_DEGREES))) > _RAY_SHARE)


def maybe_two_sweeps(sample: Sample, inliers: InlierSet) -> bool:
    """Exact pairs are not, and nor are pairs whose errors are plain noise."""
    errors = sample.target - inliers.transform.apply(sample.source)
    within = lengths(errors) <= inliers.threshold
    exact = inliers.median <= _EXACT_ROUNDINGS * sample.rounding(inliers.transform.scale)
    if len(sample) < _FEWEST_ROWS or (exact and within.all()):
        return False
    if share_rays(sample) or within.mean() < _MOSTLY_INLIERS:
        return True
    errors = errors[within][:_ERROR_ROWS]
    neighbours = _nearest_others(sample.target[within][:_ERROR_ROWS], _ERROR_QUERIES)
    alike = _cosines(errors[:_ERROR_QUERIES], errors[neighbours])
    return bool(not exact and alike.mean() > _SMOOTH_ERRORS)


def patchy(sample: Sample, inliers: InlierSet) -> bool:
    """Whether the outliers among neighbouring source points often have neighbouring targets."""
    outliers = sample[~inliers.mask]
    if len(outliers) < _FEWEST_ROWS:
        return False
    own = outliers.target[:_PATCH_QUERIES]
    neighbours = outliers.target[_nearest_others(outliers.source, _PATCH_QUERIES)]
    strangers = outliers.target[-_PATCH_QUERIES:]
    radius = _PATCH_RADIUS * sample.spread
    observed = np.mean(lengths(own - neighbours) < radius)
    by_chance = np.mean(lengths(own - strangers) < radius)
    factor, share = _PATCH_EXCESS
    return bool(observed > share + factor * by_chance)


def _needs_confirming(consensus: Consensus) -> bool:
    """Whether the agreeing rows may be only a patch of wrong matches."""
    verdict = consensus.verdict
    return bool(
        verdict.inliers and verdict.rough_minority and patchy(consensus.sample, verdict.inliers)
    )


def _confirmed(consensus: Consensus, rows: Result, shapes: _Shapes) -> Result:
    """The fit of the rows, refused unless it is the best pose by shape too.

    The shapes need not be sure of it where the rows are beyond what patches reach.
    """
    figures = {key: shapes.result.evidence.get(key) for key in ("purity", "overlap")}
    rows = replace(rows, evidence=rows.evidence | figures)
    evidence, compared = consensus.verdict.evidence, shapes.against_rows
    assert evidence is not None
    supported = shapes.result.ok or evidence.significance >= _BEYOND_PATCHES
    if compared and compared.same_pose and supported and not shapes.registration.degenerate:
        return rows
    refusal = Refusal(
        "unconfirmed",
        f"only {evidence.agreeing / evidence.sampled:.1%} of the pairs agree, as a patch of wrong "
        "matches can, and the clouds' shapes do not confirm the fit",
        "give more or better matches, or the whole clouds with --pairing none",
    )
    return rows.refused(refusal)


def _overrules_rows(shapes: _Shapes, sample: Sample, inliers: InlierSet) -> bool:
    """Whether the verdict by shape, be it a pose or a refusal, replaces the fit of the rows.

    Shared rays travel with the sensor, so such rows are no evidence. Their fit stands only if the
    shapes give the same pose, to within the rows' own residuals. Other rows are evidence, and ICP
    always fits drifting pairs a little better than they do.
    """
    compared = shapes.against_rows
    if compared is None:
        return False
    if share_rays(sample):
        # Two predictions of one frame differ by a scale, which a rigid pose by shape cannot match.
        stretch = abs(np.log(inliers.transform.scale))
        scaled = stretch > max(_SAME_SCALE, inliers.median / sample.spread)
        by_scale = scaled and compared.other_misses < compared.misses
        if by_scale and shapes.result.code in (None, "wrong_model"):
            return False
        return not shapes.result.ok or compared.distance > inliers.median
    far_better = 1 - compared.misses > _FAR_MORE_HITS * (1 - compared.other_misses)
    return far_better and shapes.result.ok


def _cosines(one: Array, other: Array) -> Array:
    return (one * other).sum(axis=1) / np.maximum(lengths(one) * lengths(other), 1e-300)


def _nearest_others(points: Array, count: int) -> Array:
    """For each of the first `count` points, the row of its nearest neighbour."""
    distances = (points * points).sum(axis=1) - 2 * points[:count] @ points.T
    np.fill_diagonal(distances, np.inf)
    return distances.argmin(axis=1)
