"""The tree's nearest points, against brute force."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from helpers import RIGID
from regcli.backends import nearest
from regcli.backends.nearest import PointTree


def sheet(rng, count):
    return RIGID.apply(rng.normal(0, (3, 2, 0.001), (count, 3)))


SHAPES = {
    "a tilted sheet": sheet,
    "a volume": lambda rng, count: rng.random((count, 3)),
    "a line": lambda rng, count: np.outer(rng.random(count), (1, 2, 3)),
    "a grid with repeats": lambda rng, count: rng.integers(3, size=(count, 3)).astype(float),
    "one place": lambda rng, count: np.ones((count, 3)),
    "map coordinates": lambda rng, count: sheet(rng, count) + np.array([5e5, 5e6, 300]),
    "every magnitude": lambda rng, count: 10 ** rng.uniform(-60, 29, (count, 3)),
    "neighbouring floats": lambda rng, count: 1 + 2.0**-52 * rng.integers(4, size=(count, 3)),
}


@pytest.mark.parametrize("count", [1, 2, 49, 3000])
@pytest.mark.parametrize("shape", SHAPES)
def test_nearest_points_are_exact_at_any_distance(shape, count, monkeypatch):
    monkeypatch.setattr(nearest, "_BRANCH", 500)
    rng = np.random.default_rng(count)
    points = SHAPES[shape](rng, count)
    offsets = rng.normal(size=(400, 3)) * 10 ** rng.uniform(-4, 7, (400, 1))
    queries = np.vstack([SHAPES[shape](rng, 400) + offsets, points[:20]])

    tree = PointTree(points.copy())
    distances, places = tree.nearest(queries)
    np.testing.assert_array_equal(tree.points, points[tree.rows])
    expected = cdist(queries, points)
    np.testing.assert_allclose(distances, expected.min(axis=1), rtol=1e-12)
    np.testing.assert_allclose(distances, expected[range(len(queries)), tree.rows[places]])


def test_repeated_points_do_not_count_for_the_spacing():
    grid = 0.25 * np.indices((20, 20, 1)).reshape(3, -1).T
    assert PointTree(np.tile(grid, (3, 1))).spacing() == 0.25
    assert PointTree(np.ones((100, 3))).spacing() == np.inf


def test_the_answer_does_not_depend_on_the_threads(monkeypatch):
    points, queries = np.random.default_rng(0).integers(60, size=(2, 70_000, 3)).astype(float)
    answers = []
    for threads in "13":
        monkeypatch.setenv("REGCLI_THREADS", threads)
        tree = PointTree(points.copy())
        answers.append([tree.rows, *tree.nearest(queries[:20_000])])
    np.testing.assert_equal(*answers)
