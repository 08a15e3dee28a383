"""The trees' nearest points, against brute force."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from helpers import RIGID
from regcli.backends.device import Device
from regcli.backends.nearest import cpu as nearest_cpu
from regcli.backends.nearest import gpu as nearest_gpu
from regcli.backends.nearest.cpu import NumbaTree
from regcli.backends.nearest.gpu import TritonTree
from regcli_kernels import layout


def sheet(rng, count):
    return RIGID.apply(rng.normal(0, (3, 2, 0.001), (count, 3)))


def with_wild_outliers(rng, count):
    points = sheet(rng, count)
    points[:1] *= 1e25
    points[1:2] *= 1e17
    return points


SHAPES = {
    "a tilted sheet": sheet,
    "a volume": lambda rng, count: rng.random((count, 3)),
    "a line": lambda rng, count: np.outer(rng.random(count), (1, 2, 3)),
    "a grid with repeats": lambda rng, count: rng.integers(3, size=(count, 3)) * -1.0,
    "one place": lambda rng, count: np.ones((count, 3)),
    "map coordinates": lambda rng, count: sheet(rng, count) + np.array([5e5, 5e6, 300]),
    "every magnitude": lambda rng, count: 10 ** rng.uniform(-60, 29, (count, 3)),
    "wild outliers": with_wild_outliers,
    "neighbouring floats": lambda rng, count: 1 + 2.0**-52 * rng.integers(4, size=(count, 3)),
}


def launch_every_kernel(device, monkeypatch):
    points = np.random.default_rng(0).random((50, 3))
    TritonTree(points, device).nearest(points[:1])


def assert_exact(make_tree, shape, count, queries=400, seed=0):
    rng = np.random.default_rng([count, seed])
    points = SHAPES[shape](rng, count)
    offsets = rng.normal(size=(queries, 3)) * 10 ** rng.uniform(-4, 7, (queries, 1))
    queries = np.vstack([SHAPES[shape](rng, queries) + offsets, points[:20]])

    tree = make_tree(points)
    found = tree.nearest(queries)
    distances, places = found.distances.host, found.places()
    np.testing.assert_array_equal(np.sort(tree.rows), np.arange(count))
    np.testing.assert_array_equal(tree.points, points[tree.rows])
    expected = cdist(queries, points)
    np.testing.assert_allclose(distances, expected.min(axis=1), rtol=1e-12)
    np.testing.assert_allclose(distances, expected[range(len(queries)), tree.rows[places]])


@pytest.mark.parametrize("count", [1, 2, 49, 3000])
@pytest.mark.parametrize("shape", SHAPES)
def test_nearest_points_are_exact_at_any_distance(shape, count, monkeypatch):
    monkeypatch.setattr(nearest_cpu, "_BRANCH", 500)
    assert_exact(NumbaTree, shape, count)


@pytest.mark.parametrize("shape", ["a grid with repeats", "wild outliers"])
def test_the_kernels_are_exact_in_the_interpreter(shape, interpreter, monkeypatch):
    """Its time goes by the programs and the nodes, so this is a deep tree of a few points."""
    monkeypatch.setattr(layout, "LEAF_POINTS", 8)
    monkeypatch.setattr(nearest_gpu, "_POINTS_PER_NODE", 1)
    monkeypatch.setattr(nearest_gpu, "_QUERIES", 512)
    assert_exact(Device(interpreter).tree, shape, 21)


@pytest.mark.gpu
@pytest.mark.kernel
@pytest.mark.parametrize("count", [1, 49, 70_001])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_kernels_are_exact_on_a_gpu(shape, count, gpu):
    assert_exact(Device(gpu).tree, shape, count)


def test_the_kernels_share_out_points_and_queries_and_make_more_room(device, monkeypatch):
    """A node spans two programs, a program has two blocks of queries, and the first room fails."""
    monkeypatch.setattr(nearest_gpu, "_POINTS_PER_NODE", 1000)
    monkeypatch.setattr(nearest_gpu, "_STACK_ITEMS", 1)
    monkeypatch.setattr(nearest_gpu, "_ROWS", 8)
    monkeypatch.setattr(layout, "LEAF_POINTS", 9)
    assert_exact(Device(device).tree, "map coordinates", 11, queries=23)


def test_repeated_points_do_not_count_for_the_spacing():
    grid = 0.25 * np.indices((20, 20, 1)).reshape(3, -1).T
    assert NumbaTree(np.tile(grid, (3, 1))).spacing() == 0.25
    assert NumbaTree(np.ones((100, 3))).spacing() == np.inf


def test_the_answer_does_not_depend_on_the_threads(monkeypatch):
    points, queries = np.random.default_rng(0).integers(60, size=(2, 70_000, 3)).astype(float)
    answers = []
    for threads in "13":
        monkeypatch.setenv("REGCLI_THREADS", threads)
        tree = NumbaTree(points)
        found = tree.nearest(queries[:20_000])
        answers.append([tree.rows, found.distances.host, found.places()])
    np.testing.assert_equal(*answers)
