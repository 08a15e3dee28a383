"""Whether ordered scans are a dense sequence, which is tracked, or have to be searched in pairs."""

from __future__ import annotations

from regcli.core.sim3 import Sim3
from regcli.jobs.merge.links import ScanCache
from regcli.jobs.merge.plan import Plan
from regcli.jobs.merge.sequence import steps
from regcli.jobs.merge.sequence.sweeps import Sweeps
from regcli.registration.unpaired.pyramid import COARSE_POINTS, Scan
from regcli.registration.unpaired.register import shapeless

_FEWEST_SCANS = 8  # fewer are soon searched
_MANY_SCANS = 100  # more are tracked even if they are not in their sensor's frame
_PROBES = 0.5, 0.25, 0.75, 0.1, 0.9  # places in the sequence
_LEAD = 2  # by which the probes for one answer must outnumber the others


def may_be_dense(plan: Plan) -> bool:
    return not plan.unordered and plan.options.for_pairing("none").model == "se3"


def is_dense(cache: ScanCache, plan: Plan) -> bool:
    """Sweeps with times per point are; and so are scans between which the sensor moves little."""
    count, sweeps = len(plan.paths), Sweeps(plan)
    if sweeps.is_timed(0):
        return True
    if count < _FEWEST_SCANS:
        return False
    lead = 0
    for place in _PROBES:
        lead += _vote(cache, sweeps, int(place * (count - 1)))
        if abs(lead) == _LEAD:
            break
    return lead > 0 or (lead == 0 and count > _MANY_SCANS)


def _vote(cache: ScanCache, sweeps: Sweeps, index: int) -> int:
    """1 if the step after this scan is small, -1 if it is not, and 0 if that is not known."""
    pair = sweeps.read(index), sweeps.read(index + 1)
    if not all(sweep.radius for sweep in pair):
        return 0
    target, source = (Scan(cache.backend, sweep.points) for sweep in pair)
    if shapeless(source, "scan") or shapeless(target, "scan"):
        return 0
    if len(sweeps.ticks) <= _MANY_SCANS and not _from_a_sensor(source):
        return -1
    first, second = map(sweeps.start, pair)
    if first and second:
        likely = [first.inverse() @ second]
    else:
        found, _ = steps.search(source, target, cache.setup.options, Sim3(), thorough=False)
        likely = [one.pose for one in found if one.fits or one.confidence > 0.5]
    # A symmetric or sliding scene has many poses. One small step among them is enough.
    if any(steps.is_small(step, source.origin, source.unit) for step in likely):
        return 1
    return -1 if likely else 0


def _from_a_sensor(scan: Scan) -> bool:
    surface = scan.surface(scan.voxel_for(COARSE_POINTS))
    return scan.view(surface) is not None or scan.is_sweep(surface)
