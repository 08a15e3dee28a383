"""The simulated pairs repeat, and their truths are true."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pytest
from scipy.spatial import cKDTree

from regcli.bench import scenes
from regcli.core.arrays import Array
from regcli.core.sim3 import Sim3

Scene = Callable[[int], tuple[Array, Array, Sim3]]
SWEEPS = [scenes.car_park_pair, scenes.corridor_pair]
WINDOWS = [scenes.warehouse_pair, scenes.offices_pair, scenes.map_pair]


@pytest.mark.parametrize("scene", [*SWEEPS, *WINDOWS, scenes.part_pair])
def test_a_scene_repeats_and_its_truth_lays_the_source_on_the_target(scene: Scene) -> None:
    source, target, truth = scene(1)
    np.testing.assert_array_equal(source, scene(1)[0])
    assert source.shape != scene(2)[0].shape
    source, target = (points[np.isfinite(points).all(axis=1)] for points in (source, target))
    distances, _ = cKDTree(target).query(truth.apply(source[::20]), distance_upper_bound=0.2)
    assert np.isfinite(distances).mean() > 0.25


@pytest.mark.parametrize("scene", SWEEPS)
def test_sweeps_share_their_rays(scene: Scene) -> None:
    source, target, truth = scene(0)
    assert np.nanmax(np.abs(np.cross(source, target))) < 1e-9
    assert 0.5 <= np.linalg.norm(truth.translation) < 5.1
