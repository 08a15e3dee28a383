"""`--crop` and `--range` in an alignment, where rows keep their partners and their residuals."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from regcli.core.arrays import Array, blocks, working_type
from regcli.core.errors import InputError
from regcli.core.result import Result
from regcli.core.selection import Selection
from regcli.io.files import about
from regcli.io.subsets import selected_rows
from regcli.registration.inputs import Geometry
from regcli.registration.pairing import CONTROL_POINTS, Job


@dataclass(frozen=True, eq=False)
class Region:
    job: Job  # on the points within it
    source_rows: Array  # of the whole source, for each row of `job.source`
    source_count: int

    @classmethod
    def of(
        cls,
        job: Job,
        selection: Selection,
        geometries: dict[str, Geometry],
        meshes: Collection[str],
        by_names: bool,
    ) -> Region:
        """A point outside is dropped; or made NaN, if a partner, a name or a face needs its row."""
        inside = {
            role: _inside(geometry, selection, may_be_empty=role in meshes)
            for role, geometry in geometries.items()
        }
        options = job.options
        kept = dict(inside)
        if by_names:
            kept = {role: np.ones(len(mask), bool) for role, mask in inside.items()}
        elif options.pairing != "none":
            pairs = np.count_nonzero(inside["source"] & inside["target"])
            fewest = min(np.count_nonzero(mask) for mask in inside.values())
            if options.pairing == "auto" and pairs <= CONTROL_POINTS < fewest:
                options = replace(options, pairing="none")
            elif options.pairing == "rows" and pairs == 0:
                raise InputError(
                    f"no pair has both its points within {selection}, which acts on each cloud's "
                    "own coordinates; widen it, or choose the rows with --weights"
                )
            else:
                kept = dict.fromkeys(inside, inside["source"] | inside["target"])
        if meshes:
            in_step = inside if options.pairing != "none" else meshes
            kept |= {role: np.ones(len(inside[role]), bool) for role in in_step}

        source, target = (
            _blanked(np.asarray(getattr(job, role)), kept[role], inside[role])
            for role in ("source", "target")
        )
        weights = None if job.weights is None else np.asarray(job.weights)[kept["source"]]
        within = replace(job, source=source, target=target, weights=weights, options=options)
        return cls(within, np.flatnonzero(kept["source"]), len(job.source))

    def for_all_rows(self, result: Result) -> Result:
        """From the result of `job`, that for the whole source."""
        if self.job.stages.tracing:
            used = {role: np.asarray(getattr(self.job, role)) for role in ("source", "target")}
            drawn = result.sample_residuals if result.mesh_samples else result.point_residuals
            result = replace(
                result, mesh_samples=used | result.mesh_samples, sample_residuals=drawn
            )
        if result.point_residuals is not None:
            per_row = np.full(self.source_count, np.nan, result.point_residuals.dtype)
            per_row[self.source_rows] = result.point_residuals
            result = replace(result, point_residuals=per_row)
        filtered = self.source_count - len(self.source_rows) + result.dropped.get("non_finite", 0)
        return replace(result, dropped=result.dropped | {"non_finite": 0, "filtered": filtered})


def _inside(geometry: Geometry, selection: Selection, may_be_empty: bool) -> Array:
    """A mask. A mesh's faces may cross a region that holds none of its vertices."""
    points = np.asarray(geometry.points)
    if may_be_empty:
        return np.concatenate([selection.inside(points[rows]) for rows in blocks(len(points))])
    mask = np.zeros(len(points), bool)
    with about(geometry.name):
        mask[selected_rows(points, selection)] = True
    return mask


def _blanked(points: Array, kept: Array, inside: Array) -> Array:
    some = points[kept].astype(working_type(points.dtype), copy=False)
    some[~inside[kept]] = np.nan
    return some
