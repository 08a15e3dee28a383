"""Aligning by rows, by shape, or by whichever the data calls for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from regcli.backends import device as choice
from regcli.backends.device import Device, Request
from regcli.backends.paired.base import Data, Pairs
from regcli.core.options import Options
from regcli.core.result import Result
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.registration import second_opinion
from regcli.registration.paired.fit import Consensus, align_rows, find_consensus
from regcli.registration.paired.sample import SMALL_SET

_RIGID_ENOUGH = 1e-3  # a start whose scale is nearer to 1 than this is a rounded rigid one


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
    _found: Consensus | None = None

    def resolved(self, pairing: str) -> Options:
        """Without pairs the default model is rigid, and keeps the scale of a start that has one."""
        options, start = self.options, self.start
        if (
            pairing == "none"
            and options.model is None
            and start
            and abs(start.scale - 1) > _RIGID_ENOUGH
        ):
            options = replace(options, scale=start.scale)
        return options.for_pairing(pairing)

    def by_rows(self, utmost: bool = True) -> Result:
        pairs, options = Pairs(self.source, self.target, self.weights), self.resolved("rows")

        def work(place: Device) -> Result:
            backend = place.pairs(pairs)
            with self.stages("consensus", "searching for pairs that agree"):
                found = find_consensus(backend, options, self.start)
                if found.weak and (utmost or found.verdict.reason is None):
                    harder = find_consensus(backend, options, self.start, place.scans())
                    found = (
                        found if harder.verdict.unpaired and not found.verdict.unpaired else harder
                    )
            self._found = found
            if (
                found.verdict.unpaired and not utmost
            ):  # the shapes come next, so a fit of these rows would be wasted
                return Result(reason=found.verdict.reason)
            return align_rows(backend, found, options, self.start, self.stages, self.per_point)

        result = self._run(work, len(pairs) >= choice.LARGE_ROWS)
        assert self._found is not None
        sample, _, verdict = self._found
        if (
            result.ok
            and verdict.support
            and verdict.slender
            and second_opinion.patchy(sample, verdict.support)
        ):
            shapes = replace(self, start=result.transform).by_shape(result.transform)
            result.evidence |= {key: shapes.evidence.get(key) for key in ("purity", "overlap")}
            result.reason = second_opinion.unconfirmed(result, shapes)
        return result

    def by_shape(self, rows_say: Sim3 | None = None) -> Result:
        """With `rows_say`, the evidence also tells how well that transform lays the surfaces on each other."""
        from regcli.registration.unpaired.pyramid import Scan
        from regcli.registration.unpaired.register import align_scans

        options = self.resolved("none")
        if rows_say and self.options.model is None and not 0.8 < rows_say.scale < 1.25:
            options = replace(options, model="sim3", scale=None)

        def work(place: Device) -> Result:
            backend = place.scans()
            with self.stages("load", "loading the clouds"):
                source, target = Scan(backend, self.source), Scan(backend, self.target)
            return align_scans(source, target, options, self.start, self.stages, rows_say)

        result = self._run(work, True)  # even a small job repays the GPU's start
        if not self.per_point:
            result.point_residuals = None
        return result

    def by_either(self) -> Result:
        """Rows that agree are used, unless they are only two sweeps of one sensor and the shapes say otherwise."""
        if len(self.source) <= SMALL_SET // 3:
            return self.by_rows()
        rows = self.by_rows(utmost=False)
        assert self._found is not None
        sample, _, verdict = self._found
        if rows.ok and verdict.support:
            if not second_opinion.maybe_two_sweeps(sample, verdict.support):
                return rows
            shapes = self.by_shape(rows.transform)
            if not (shapes.ok and second_opinion.overruled(shapes.evidence, sample)):
                return rows
            shapes.warnings.append(
                "the rows agree roughly, as two sweeps of one sensor do, but the shapes fit far better at another "
                "pose, which was used; to settle it, give --pairing none or --pairing rows"
            )
            return shapes
        if not (verdict.unpaired or second_opinion.share_rays(sample)):
            return rows
        shapes = self.by_shape()
        if not shapes.ok and self._found.weak and (rows := self.by_rows()).ok:
            return rows
        if not shapes.ok:
            shapes.reason = f"the rows do not correspond, and by shape, {shapes.reason}"
        return shapes if shapes.ok or verdict.unpaired else rows

    def _run(self, work: Callable[[Device], Result], large: bool) -> Result:
        def placed(place: Device) -> Result:
            result = work(place)
            result.device = place.name
            return result

        return choice.run(placed, self.request, large, self.stages.tell, self.notes.append)
