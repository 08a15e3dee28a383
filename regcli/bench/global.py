"""Global plus fine registration of scan pairs in random poses.

The peers are given a voxel and centred clouds.
"""

from __future__ import annotations

import functools
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from regcli import api
from regcli.bench import scan_peers, scenes
from regcli.bench.measure import Bench, Row
from regcli.bench.timing import run_python, wall_clock
from regcli.core.arrays import Array, finite_rows
from regcli.core.errors import InputError, MachineError
from regcli.core.sim3 import Sim3
from regcli.io.clouds import read_cloud

_JOB = "global plus fine, NumPy in"
_PEERS = {
    "KISS-Matcher + GICP": scan_peers.kiss_matcher_gicp,
    "Open3D RANSAC + ICP": scan_peers.open3d_ransac_icp,
}
_OTHER_KINDS = ("trajectory", "multiscan", "correspondences")  # skipped in a file of cases

# From source, target and voxel to a 4x4 matrix, or None for a refusal.
Method = Callable[[Array, Array, float], Array | None]


class Case(NamedTuple):
    source: Array
    target: Array
    truth: Sim3
    voxel: float  # for the peers
    # How far off a right answer may be.
    max_degrees: float
    max_translation: float


def run(bench: Bench) -> tuple[int, list[Row]]:
    given = _read_cases(bench.cases) if bench.cases else _simulated_cases()
    cases = [_in_random_pose(case, seed) for seed, case in enumerate(given)]

    def ours(source: Array, target: Array, _voxel: float) -> Array | None:
        result = api.align(source, target, pairing="none", device=bench.device, force=True)
        return result.matrix if result.ok else None

    size = int(np.median([case.source.nbytes + case.target.nbytes for case in cases]))
    rows = [_evaluate(bench, "regcli", ours, cases).within(bench.limits.arrival(size))]
    for name, peer in _PEERS.items():
        try:
            rows.append(_evaluate(bench, name, peer, cases))
        except Exception as problem:
            rows.append(Row.not_run(_JOB, name, problem))
    rows.append(_whole_process(bench, cases[0]))
    return int(np.median([len(case.source) for case in cases])), rows


def _whole_process(bench: Bench, case: Case) -> Row:
    job = "whole process, the first pair"
    with tempfile.TemporaryDirectory() as folder:
        source = str(Path(folder, "source.npy"))
        target = str(Path(folder, "target.npy"))
        np.save(source, case.source)
        np.save(target, case.target)
        command = ["-m", "regcli", "align", source, target, "--device", bench.device]
        try:
            row = bench.time(job, "regcli align", lambda: run_python(command))
        except MachineError as problem:
            return Row.not_run(job, "regcli align", problem)
    return row.within(bench.limits.process())


def _evaluate(bench: Bench, name: str, method: Method, cases: list[Case]) -> Row:
    """Each case is run twice: for the answer, and then for the time."""
    row = Row(_JOB, name)
    outcomes = {"right": 0, "refused": 0, "wrong": 0}
    for number, case in enumerate(cases, 1):
        bench.tell(f"{name}: pair {number} of {len(cases)}")
        align = functools.partial(method, case.source, case.target, case.voxel)
        matrix = align()
        row.seconds.append(wall_clock(align))
        outcomes[_outcome(case, matrix)] += 1
    row.note = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
    return row


def _outcome(case: Case, matrix: Array | None) -> str:
    if matrix is None:
        return "refused"
    degrees = Sim3(rotation=matrix[:3, :3] @ case.truth.rotation.T).degrees
    distance = np.linalg.norm(matrix[:3, 3] - case.truth.translation)
    return "right" if degrees <= case.max_degrees and distance <= case.max_translation else "wrong"


def _in_random_pose(case: Case, seed: int) -> Case:
    """Centres both clouds, and rotates the source at random."""
    source = _usable_points(case.source)
    target = _usable_points(case.target)
    move_source = scenes.random_pose(seed, shift=0) @ Sim3(translation=-source.mean(axis=0))
    move_target = Sim3(translation=-target.mean(axis=0))
    return case._replace(
        source=move_source.apply(source),
        target=move_target.apply(target),
        truth=move_target @ case.truth @ move_source.inverse(),
    )


def _usable_points(points: Array) -> Array:
    return points[finite_rows(points) & points.any(axis=1)].astype(float)


def _simulated_cases() -> Iterator[Case]:
    for seed in range(5):
        yield Case(*scenes.room_pair(seed), voxel=0.1, max_degrees=2.0, max_translation=0.1)
        yield Case(*scenes.street_pair(seed), voxel=0.7, max_degrees=2.0, max_translation=1.0)


def _read_cases(path: str) -> list[Case]:
    try:
        entries = json.loads(Path(path).read_bytes())
        pairs = [entry for entry in entries if entry.get("kind") not in _OTHER_KINDS]
        if not pairs:
            raise ValueError("no pair of scans")
        return [_read_case(entry, Path(path).parent) for entry in pairs]
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"--cases: {path}: {error!r}; expected a JSON list of objects with source, target, "
            "truth, voxel, max_rot_deg and max_trans"
        ) from None


def _read_case(entry: dict[str, Any], folder: Path) -> Case:
    return Case(
        source=read_cloud(folder / entry["source"]).points,
        target=read_cloud(folder / entry["target"]).points,
        voxel=float(entry["voxel"]),
        max_degrees=float(entry["max_rot_deg"]),
        max_translation=float(entry["max_trans"]),
        truth=Sim3.from_matrix(entry["truth"]),
    )
