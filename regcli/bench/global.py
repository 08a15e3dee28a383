"""Global plus fine registration of scan pairs in random poses. The peers are given a voxel and centred clouds."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from regcli import api
from regcli.bench import scan_peers as peers
from regcli.bench import scenes
from regcli.bench.measure import Bench, Row
from regcli.bench.timing import run_python, wall_clock
from regcli.core.arrays import Array, finite_rows
from regcli.core.errors import InputError, MachineError
from regcli.core.sim3 import Sim3
from regcli.io.clouds import read_cloud

_JOB = "global plus fine, NumPy in"


class Case(NamedTuple):
    source: Array
    target: Array
    truth: Sim3
    voxel: float
    degrees: float  # that a right answer may be off by
    shift: float


def run(bench: Bench) -> tuple[int, list[Row]]:
    cases = [
        _posed(case, seed)
        for seed, case in enumerate(_listed(bench.cases) if bench.cases else _simulated())
    ]

    def ours(source: Array, target: Array, _: float) -> Array | None:
        result = api.align(source, target, pairing="none", device=bench.device, force=True)
        return result.matrix if result.ok else None

    size = int(np.median([case.source.nbytes + case.target.nbytes for case in cases]))
    rows = [_tried(bench, "regcli", ours, cases).within(bench.limits.arrival(size))]
    for name, peer in (
        ("KISS-Matcher + GICP", peers.kiss_matcher_gicp),
        ("Open3D RANSAC + ICP", peers.open3d_ransac_icp),
    ):
        try:
            rows.append(_tried(bench, name, peer, cases))
        except Exception as problem:
            rows.append(Row.not_run(_JOB, name, problem))
    return int(np.median([len(case.source) for case in cases])), [
        *rows,
        _whole_process(bench, cases[0]),
    ]


def _whole_process(bench: Bench, case: Case) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        files = [str(Path(folder, name)) for name in ("source.npy", "target.npy")]
        for file, points in zip(files, case[:2], strict=True):
            np.save(file, points)
        command = ["-m", "regcli", "align", *files, "--device", bench.device]
        try:
            row = bench.time(
                "whole process, the first pair", "regcli align", lambda: run_python(command)
            )
        except MachineError as problem:
            return Row.not_run("whole process, the first pair", "regcli align", problem)
    return row.within(bench.limits.process())


def _tried(
    bench: Bench, name: str, align: Callable[[Array, Array, float], Array | None], cases: list[Case]
) -> Row:
    """Its times are one per case, each from a second run."""
    row, outcomes = Row(_JOB, name), {"right": 0, "refused": 0, "wrong": 0}
    for number, case in enumerate(cases, 1):
        bench.tell(f"{name}: pair {number} of {len(cases)}")
        matrix = align(case.source, case.target, case.voxel)
        row.seconds.append(wall_clock(lambda: align(case.source, case.target, case.voxel)))  # noqa: B023
        outcomes["refused" if matrix is None else "right" if _right(case, matrix) else "wrong"] += 1
    row.note = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
    return row


def _right(case: Case, matrix: Array) -> bool:
    turn = Sim3(rotation=matrix[:3, :3] @ case.truth.rotation.T)
    return bool(
        turn.degrees <= case.degrees
        and np.linalg.norm(matrix[:3, 3] - case.truth.translation) <= case.shift
    )


def _posed(case: Case, seed: int) -> Case:
    source, target = (
        points[finite_rows(points) & points.any(axis=1)].astype(float) for points in case[:2]
    )
    move = scenes.random_pose(seed, shift=0) @ Sim3(translation=-source.mean(axis=0))
    centre = Sim3(translation=-target.mean(axis=0))
    return case._replace(
        source=move.apply(source),
        target=centre.apply(target),
        truth=centre @ case.truth @ move.inverse(),
    )


def _simulated() -> Iterator[Case]:
    for seed in range(5):
        yield Case(*scenes.room_pair(seed), 0.1, 2.0, 0.1)
        yield Case(*scenes.street_pair(seed), 0.7, 2.0, 1.0)


def _listed(path: str) -> list[Case]:
    """Entries of another `kind` than a pair of scans are passed over."""
    try:
        cases = []
        for entry in json.loads(Path(path).read_bytes()):
            if entry.get("kind") not in ("trajectory", "multiscan", "correspondences"):
                source, target = (
                    read_cloud(Path(path).parent / entry[role]).points
                    for role in ("source", "target")
                )
                voxel, degrees, shift = (
                    float(entry[key]) for key in ("voxel", "max_rot_deg", "max_trans")
                )
                cases.append(
                    Case(source, target, Sim3.from_matrix(entry["truth"]), voxel, degrees, shift)
                )
        if not cases:
            raise ValueError("no pair of scans")
        return cases
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"--cases: {path}: {error!r}; expected a JSON list of objects with source, target, truth, voxel, "
            "max_rot_deg and max_trans"
        ) from None
