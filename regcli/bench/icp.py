"""Fine registration: GICP between two samplings of one landscape, from half a degree off."""

from __future__ import annotations

import functools

import numpy as np

from regcli import api
from regcli.bench import scan_peers
from regcli.bench.measure import Bench, Row, miss
from regcli.bench.scenes import terrain
from regcli.core.arrays import Array
from regcli.core.result import Result
from regcli.core.sim3 import Sim3, rotation_about

POINTS = 1_000_000
SIDE = 100.0  # metres, which the peers' default tolerances assume
TRUTH = Sim3(1.0, rotation_about([0.003, -0.002, 0.008]), np.array([0.2, -0.1, 0.1]))
_PEERS = {"small_gicp": scan_peers.small_gicp, "Open3D": scan_peers.open3d_gicp}


def run(bench: Bench) -> tuple[int, list[Row]]:
    count = bench.points or POINTS
    source = TRUTH.inverse().apply(_landscape(count, seed=1)).astype(np.float32)
    target = _landscape(count, seed=2).astype(np.float32)
    error = functools.partial(miss, TRUTH, source[:1000])
    spacing = SIDE / count**0.5
    max_distance = max(1.0, 3 * spacing)  # for the peers

    def align(voxel: float | str) -> Result:
        return api.align(
            source, target, pairing="none", init="identity", device=bench.device, voxel=voxel
        )

    jobs: dict[str, float | str] = {
        "GICP on all points (voxel of 1/8 spacing)": spacing / 8,
        "GICP, voxel of one point spacing": spacing,
        "GICP, regcli's own voxel": "auto",
    }
    rows = []
    for job, requested in jobs.items():
        voxel = align(requested).settings["voxel"]  # the peers get the voxel that regcli used
        ours = functools.partial(align, requested)
        row = bench.time(job, "regcli", ours, lambda result: error(result.matrix))
        rows.append(row.within(bench.limits.arrival(source.nbytes + target.nbytes)))
        for name, peer in _PEERS.items():
            theirs = functools.partial(peer, source, target, voxel, max_distance)
            rows.append(bench.ready_peer(job, name, theirs, error))
    return count, rows


def _landscape(count: int, seed: int) -> Array:
    """`SIDE` metres wide, and centred on the origin."""
    return SIDE * (terrain(count, seed, noise=1e-4) - (0.5, 0.5, 0))
