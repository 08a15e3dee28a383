"""Fine registration: GICP between two samplings of one landscape, from a start that is half a degree off."""

from __future__ import annotations

import functools

import numpy as np

from regcli import api
from regcli.bench import scan_peers as peers
from regcli.bench.measure import Bench, Row, miss
from regcli.bench.scenes import terrain
from regcli.core.sim3 import Sim3, rotation_about

POINTS = 1_000_000
SIDE = 100.0  # metres, which the peers' default tolerances assume
TRUTH = Sim3(1.0, rotation_about([0.003, -0.002, 0.008]), np.array([0.2, -0.1, 0.1]))


def run(bench: Bench) -> tuple[int, list[Row]]:
    count = bench.points or POINTS
    source, target = (SIDE * (terrain(count, seed, noise=1e-4) - (0.5, 0.5, 0)) for seed in (1, 2))
    source, target = TRUTH.inverse().apply(source).astype(np.float32), target.astype(np.float32)
    error, spacing = functools.partial(miss, TRUTH, source[:1000]), SIDE / count**0.5
    align = functools.partial(
        api.align, source, target, pairing="none", init="identity", device=bench.device
    )
    rows, reach = [], max(1.0, 3 * spacing)
    for job, asked in (
        ("GICP on all points (voxel of 1/8 spacing)", spacing / 8),
        ("GICP, voxel of one point spacing", spacing),
        ("GICP, regcli's own voxel", "auto"),
    ):
        voxel = align(voxel=asked).settings["voxel"]
        ours = bench.time(
            job, "regcli", functools.partial(align, voxel=asked), lambda found: error(found.matrix)
        )
        rows.append(ours.within(bench.limits.arrival(source.nbytes + target.nbytes)))
        for name, peer in (("small_gicp", peers.small_gicp), ("Open3D", peers.open3d_gicp)):
            rows.append(
                bench.ready_peer(
                    job, name, functools.partial(peer, source, target, voxel, reach), error
                )
            )
    return count, rows
