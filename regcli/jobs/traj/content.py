"""What the terminal, the page and the plot show of a comparison, apart from how it is drawn."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array, finite_rows
from regcli.core.trajectory import Trajectory
from regcli.jobs.traj.comparison import Comparison
from regcli.jobs.traj.extrinsic import Extrinsic, vector_words
from regcli.report import content, wording

STATISTICS = ("rmse", "mean", "median", "std", "max")
_MAX_POINTS = 5000  # drawn of each curve


# The texts


def headline(comparison: Comparison) -> tuple[str, str]:
    """The verdict and its colour."""
    words, colour = content.verdict(comparison.result)
    unaligned = comparison.result.ok and comparison.result.model == "none"
    return "Compared, without aligning" if unaligned else words, colour


def method(comparison: Comparison) -> str:
    result = comparison.result
    if result.model == "none":
        return f"{comparison.estimate.format} with {comparison.reference.format}, not aligned"
    formats = f"{comparison.estimate.format} onto {comparison.reference.format}"
    return f"{formats}, {result.model}, {result.settings['loss']}"


def facts(comparison: Comparison) -> wording.Rows:
    """How the poses were paired and fitted."""
    result, projection = comparison.result, comparison.projection
    pairs = f"{result.pairs:,} of {len(comparison.estimate):,} poses, by {comparison.association}"
    if comparison.pairs and comparison.pairs.interpolated:
        pairs += f", with the {comparison.pairs.interpolated} interpolated"
    if comparison.time_offset:
        pairs += f", offset {comparison.time_offset:+.4f} s"
    rows = [("pairs", pairs)]
    if projection and projection.origin:
        about = ", ".join(f"{name} {value:.12g}" for name, value in projection.origin.items())
        rows.append(("crs", f"east, north, up in metres, about {about}"))
    elif projection:
        rows.append(("crs", content.text(projection.name, 100)))
    if result.model != "none":
        rows += wording.of_transform(comparison.fit)
    if comparison.extrinsic:
        rows.append(("extrinsic", _extrinsic_words(comparison.extrinsic)))
    if result.residuals and result.residuals.inlier_fraction < 1:
        rows.append(("inliers", wording.inliers(result.residuals)))
    return rows


def _extrinsic_words(extrinsic: Extrinsic) -> str:
    words = f"lever arm {vector_words(extrinsic.lever_arm)}"
    if extrinsic.standard_error is not None:
        words += f" +/- {extrinsic.standard_error:.2g}"
    if not extrinsic.rotation_determined:
        return f"{words}, rotation undetermined"
    return f"{words}, rotation {extrinsic.transform.degrees:.5g} degrees"


def statistics(comparison: Comparison) -> dict[str, dict[str, float]]:
    """Those that there are, by their label."""
    found = {}
    for name, summary in (("ATE", comparison.ate), ("RPE", comparison.rpe)):
        for label, key in ((name, "translation"), (f"{name}, degrees", "rotation_degrees")):
            if summary and summary[key]:
                found[label] = summary[key]
    return found


def error_facts(comparison: Comparison) -> wording.Rows:
    rows = [
        (label, ", ".join(f"{name} {values[name]:.6g}" for name in STATISTICS))
        for label, values in statistics(comparison).items()
    ]
    return rows + remarks(comparison)


def remarks(comparison: Comparison) -> wording.Rows:
    """Why there is no RPE, or else any drift."""
    if comparison.finding and not comparison.finding.comparable:
        return [("RPE", f"none: {comparison.finding.cause}")]
    drift = comparison.drift
    if drift is None:
        return []
    words = (
        f"{drift['translation_percent']:.4g}%, and {drift['rotation_degrees_per_100m']:.4g} "
        f"degrees per 100 m, over {drift['segments']:,} segments"
    )
    return [("drift", f"{words} of up to {drift['lengths'][-1]['length']} m")]


def no_rpe(comparison: Comparison) -> str:
    cause = comparison.finding.cause if comparison.finding else ""
    return f"There is no RPE: {cause}." if cause else "There is no RPE."


# The curves


class Path(NamedTuple):
    name: str
    colour: str
    points: Array
    along: Array  # on the axis of the errors


class Series(NamedTuple):
    along: Array
    values: Array


class Curves(NamedTuple):
    reference: Path
    estimate: Path  # after the fit
    plan: list[int]  # the two axes in which the reference spreads most
    axis_names: tuple[str, ...]
    along_label: str
    errors: dict[str, Series]  # by the labels of `statistics`

    @classmethod
    def of(cls, comparison: Comparison) -> Curves:
        pairs, association = comparison.pairs, comparison.association
        start = None
        if association == "time" and comparison.reference.stamps is not None:
            start = float(comparison.reference.stamps.min())
        reference = _path(comparison.reference, start)
        estimate = _path(comparison.placed(comparison.estimate), start)

        errors = {}
        if pairs and comparison.absolute and comparison.relative:
            along = pairs.rows.astype(float)
            if start is not None and pairs.estimate.stamps is not None:
                along = pairs.estimate.stamps - start
            if association == "name":  # the file's own order may be any
                reference = _path(pairs.reference, None, along)
            steps = along[:: comparison.result.settings["rpe_delta"]][1:]
            for name, at, found in (
                ("ATE", along, comparison.absolute),
                ("RPE", steps, comparison.relative),
            ):
                for label, values in ((name, found.distances), (f"{name}, degrees", found.degrees)):
                    if np.isfinite(values).any():
                        errors[label] = _peaks(at, values)

        spreads = reference[0].std(axis=0) if len(reference[0]) else np.array([1, 1, 0])
        is_local = comparison.reference.format == "gps" and bool(
            comparison.projection and comparison.projection.origin
        )
        return cls(
            Path("reference", content.TARGET, *reference),
            Path("estimate", content.SOURCE, *estimate),
            sorted(np.argsort(spreads)[1:].tolist()),
            ("east", "north", "up") if is_local else ("x", "y", "z"),
            "pose of the estimate" if start is None else "seconds",
            errors,
        )


def _path(
    poses: Trajectory, start: float | None, along: Array | None = None
) -> tuple[Array, Array]:
    """An even sample of the positions, in time order if there is a `start`."""
    rows = np.flatnonzero(finite_rows(poses.positions))
    if start is not None and poses.stamps is not None:
        rows, along = poses.distinct(), poses.stamps - start
    elif along is None:
        along = np.arange(len(poses), dtype=float)
    rows = rows[:: len(rows) // _MAX_POINTS + 1]
    return poses.positions[rows], along[rows]


def _peaks(along: Array, values: Array) -> Series:
    """The largest of each run of values, so that a sample hides no spike."""
    run = len(values) // _MAX_POINTS + 1
    padded = np.pad(np.nan_to_num(values, nan=-1.0), (0, -len(values) % run), constant_values=-1)
    rows = padded.reshape(-1, run).argmax(axis=1) + np.arange(0, len(values), run)
    return Series(along[rows], values[rows])
