"""`regcli bench compare`."""

import numpy as np
from scipy.spatial import KDTree

from helpers import open3d
from regcli.bench import compare
from regcli.bench.measure import Bench


def test_a_tenth_of_the_cloud_is_far_off():
    cloud, reference = compare.make_clouds(50_000)
    distances = KDTree(reference).query(cloud[:1000])[0].reshape(-1, 10)
    assert np.median(distances[:, 0]) > 5 * np.median(distances[:, 1:])


def test_regcli_and_its_peers_find_the_distances_of_brute_force_at_both_sizes():
    open3d()
    count, rows = compare.run(Bench(2000, 1, None, None, lambda _: None))
    assert count == 2000 and len({row.job for row in rows}) == 2
    errors = [row.error for row in rows if row.error is not None]
    assert len(errors) == 6 and max(errors) < 1e-12
    small, large = (row.memory for row in rows if row.memory)
    assert large > max(small, 2 * count * 24)
