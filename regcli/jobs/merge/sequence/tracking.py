"""The pass over all sweeps: which track each one extends, and where a new one begins."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from regcli.core.errors import Refusal
from regcli.core.sim3 import Sim3
from regcli.core.stages import Listener
from regcli.jobs.merge.links import Attempt, Link, ScanCache, ScanSize
from regcli.jobs.merge.plan import Plan
from regcli.jobs.merge.sequence import steps
from regcli.jobs.merge.sequence.sweeps import Sweep, Sweeps
from regcli.jobs.merge.sequence.track import Step, Track, Trail
from regcli.registration.unpaired import verdict

_PATIENCE = 5  # sweeps for which a track that was interrupted may go on


class TrackTask(NamedTuple):
    plan: Plan
    tell: Listener | None


@dataclass
class Tracked:
    trails: list[Trail] = field(default_factory=list)
    sizes: list[ScanSize] = field(default_factory=list)
    refused: list[Link] = field(default_factory=list)  # the steps at which a track broke
    deskewed: int = 0  # sweeps


def track_all(cache: ScanCache, task: TrackTask) -> Tracked:
    sweeps = Sweeps(replace(task.plan, paths=cache.setup.paths, hints=cache.setup.hints))
    result = Tracked()
    tracks: list[Track] = []  # that may go on, the longest first
    for sweep in _read_ahead(sweeps):
        if task.tell:
            task.tell(f"tracking sweep {sweep.index + 1} of {len(task.plan.paths)}")
        fault = verdict.too_few_points(
            "scan", len(sweep.points), not sweep.radius and sweep.rows > 0
        )
        own = None
        if not fault:
            start = sweeps.start(sweep)
            own = _extend(tracks, sweep, start, result.refused)
            if own is None:
                own = Track(cache.backend, cache.setup.options, sweep, start)
            # After a stray sweep, the longest track is the one to go on.
            waiting = [
                track
                for track in tracks
                if track is not own
                and len(track) >= len(own)
                and sweep.index - track.last.index <= _PATIENCE
            ][:1]
            result.trails += [track.end() for track in tracks if track not in (own, *waiting)]
            tracks = [*waiting, own]
        result.sizes.append(
            ScanSize(
                rows=sweep.rows,
                radius=sweep.radius,
                voxel=own.voxel if own else 0.0,
                spacing=own.spacing if own else 0.0,
                fault=fault.cause if fault else None,
                notes=sweep.notes,
                backend=cache.backend.name,
                device=cache.device,
                crs=sweep.crs,
            )
        )
    result.trails += [track.end() for track in tracks]
    result.trails.sort(key=lambda trail: trail.placed[0].index)
    result.deskewed = len(sweeps.deskewed)
    return result


def _extend(
    tracks: list[Track], sweep: Sweep, start: Sim3 | None, refused: list[Link]
) -> Track | None:
    """The track that took the sweep. Every prediction is tried before any search."""
    refusals: dict[Track, Refusal] = {}
    for searching in (False, True):
        for place, track in enumerate(tracks):
            if refusals.get(track, steps.DOUBTED) is not steps.DOUBTED:
                continue
            step = track.find(sweep) if searching else track.follow(sweep, start)
            if isinstance(step, Step):
                track.extend(sweep, start, step)
                tracks[place] = track.restarted()
                return tracks[place]
            refusals[track] = step
    for track, refusal in refusals.items():
        attempt = Attempt(sweep.index, track.last.index, "neighbour")
        refused.append(Link(attempt, reason=refusal.cause, code=refusal.code))
    return None


def _read_ahead(sweeps: Sweeps) -> Iterator[Sweep]:
    """The next sweep is read while this one is registered."""
    count = len(sweeps.ticks)
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(sweeps.read, 0)
        for index in range(1, count + 1):
            sweep = coming.result()
            if index < count:
                coming = reader.submit(sweeps.read, index)
            yield sweep
