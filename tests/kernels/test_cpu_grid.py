"""The paths of the CPU's neighbour grid that only large or crowded clouds take."""

from functools import partial

import numpy as np
from scipy.spatial import KDTree

from regcli.backends.unpaired import poses
from regcli.backends.unpaired.cpu import NumbaScans
from regcli.core.sim3 import Sim3, rotation_about
from regcli_kernels import layout

CPU = NumbaScans()


def test_distances_in_a_table_that_is_sorted_in_parts():
    source, target = np.random.default_rng(0).uniform(-1, 1, (2, 300_000, 3)).astype(np.float32)
    source = source[:20_000]
    move = Sim3(1.1, rotation_about([0.3, 0.1, -0.2]), np.array([0.1, 0.0, 0.0]))
    source[::7], target[::5] = np.nan, np.nan
    found, spread = CPU.distances(
        source, partial(CPU.search_grid, target), poses.of([move])[0], [0.01, 0.03]
    )
    found, used = found.host, ~np.isnan(source[:, 0])
    exact, _ = KDTree(target[~np.isnan(target[:, 0])]).query(move.apply(source[used]))
    assert np.isnan(found[~used]).all()
    assert np.allclose(
        np.nan_to_num(found[used], nan=0.03), np.minimum(exact, 0.03), rtol=0, atol=1e-6
    )
    assert spread[0] == np.isfinite(found).sum()


def test_neighbours_among_hundreds_in_range_and_many_ties():
    lattice = np.random.default_rng(0).integers(-8, 8, (3000, 3)).astype(np.float32) / 8
    lattice[:40] = lattice[0]
    grid = CPU.grid(lattice, 0.7)
    found = CPU.neighbours(grid, 0.7)
    exact, _ = KDTree(grid.points).query(grid.points, layout.NEIGHBOURS)
    assert np.allclose(np.linalg.norm(grid.points[found] - grid.points[:, None], axis=2), exact)
    assert (np.diff(np.sort(found), axis=1) > 0).all()
