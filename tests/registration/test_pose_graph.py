from dataclasses import replace

import numpy as np
import pytest

from helpers import miss
from regcli.core.sim3 import Sim3, rotation_about
from regcli.registration.pose_graph import Edge, Stiffness, chain, optimise

POINTS = np.random.default_rng(0).normal(0, 0.6, (50, 3))


def perturbation(rng, size, scaled):
    log_scale = rng.normal(0, size)
    rotation = rotation_about(rng.normal(0, size, 3))
    return Sim3(np.exp(log_scale) if scaled else 1.0, rotation, rng.normal(0, size, 3))


def ring(seed, scaled, noise=0.003, count=15):
    """Poses on a circle, with an edge between neighbours and then three loop closures."""
    rng = np.random.default_rng(seed)
    truth = []
    for angle in np.arange(count) * 2 * np.pi / count:
        scale = rng.uniform(0.7, 1.4) if scaled else 1.0
        position = 2 * np.array([np.cos(angle), np.sin(angle), 0])
        truth.append(Sim3(scale, rotation_about([0, 0, angle]), position))
    neighbours = [(k + 1, k) for k in range(count - 1)]
    loops = [(count - 1, 0), (count - 2, 0), (count - 1, 1)]
    edges = []
    for source, target in neighbours + loops:
        measured = truth[target].inverse() @ truth[source] @ perturbation(rng, noise, scaled)
        edges.append(Edge(source, target, measured, loop=source - target > 1, anchors=POINTS))
    return truth, edges


def shifted(edge, translation):
    return replace(edge, transform=edge.transform @ Sim3(translation=np.array(translation)))


def error(poses, truth):
    return max(miss(pose, true, POINTS) for pose, true in zip(poses, truth, strict=True))


@pytest.mark.parametrize("scaled", [False, True])
def test_exact_edges_give_the_exact_poses(scaled):
    truth, edges = ring(0, scaled, noise=0)
    found = optimise([truth[0]] * 15, edges, scaled=scaled, radius=1)
    assert error(found.poses, truth) < 1e-9 and found.weights.all() and found.residuals.max() < 1e-9


@pytest.mark.parametrize("scaled", [False, True])
def test_loops_lower_the_error_and_a_false_one_changes_nothing(scaled):
    gains = []
    for seed in range(5):
        truth, edges = ring(seed, scaled)
        closed = optimise(truth, edges, scaled=scaled, radius=1)
        gains.append(error(closed.poses, truth) / error(chain(truth, edges).poses, truth))
        wrong = perturbation(np.random.default_rng(seed), 0.5, scaled)
        false = Edge(9, 2, wrong, loop=True, anchors=POINTS)
        planted = optimise(truth, [false, *edges], scaled=scaled, radius=1)
        assert planted.weights.tolist() == [0] + [1] * len(edges)
        assert error(planted.poses, closed.poses) < 1e-8
    assert np.median(gains) < 0.8


def test_a_false_loop_that_agrees_with_the_drift_is_outvoted():
    truth, edges = ring(1, False, noise=0.0005)
    edges[:14] = [shifted(edge, [0, 0, 0.012]) for edge in edges[:14]]
    drifted = chain(truth, edges).poses
    false = Edge(14, 0, drifted[0].inverse() @ drifted[14], loop=True, anchors=POINTS)
    found = optimise(truth, [*edges, false], scaled=False, radius=1)
    assert found.weights.tolist() == [1] * 17 + [0]


def test_the_unit_and_the_origin_do_not_matter():
    truth, edges = ring(2, True)
    far = Sim3(1000.0, translation=np.array([5e8, 4e9, 0]))
    moved = [
        replace(e, transform=far @ e.transform @ far.inverse(), anchors=far.apply(POINTS))
        for e in edges
    ]
    found = optimise(
        [far @ pose @ far.inverse() for pose in truth], moved, scaled=True, radius=1000
    )
    back = [far.inverse() @ pose @ far for pose in found.poses]
    assert error(back, optimise(truth, edges, scaled=True, radius=1).poses) < 1e-6


def test_a_node_without_edges_keeps_its_pose():
    truth, edges = ring(3, False)
    alone = Sim3(translation=np.ones(3))
    assert optimise([*truth, alone], edges, scaled=False, radius=1).poses[-1] is alone


def test_a_rough_loop_counts_less_when_soft():
    truth, edges = ring(4, False, noise=0.0003)
    edges[-1] = shifted(edges[-1], [0.03, 0, 0])
    hard = optimise(truth, edges, scaled=False, radius=1)
    soft = optimise(truth, edges, scaled=False, radius=1, soft=True)
    assert hard.weights[-1] == 1 and 0 < soft.weights[-1] < 0.2
    assert error(soft.poses, truth) < error(hard.poses, truth)


@pytest.mark.parametrize("scaled", [False, True])
def test_an_edge_gives_way_where_it_is_unconstrained(scaled):
    """One edge has slid along its unconstrained axis, which is given in another frame."""
    truth, edges = ring(5, scaled, noise=0)
    frame = Sim3(2.0, rotation_about([0.3, -1, 0.5]), np.array([0.2, 0.1, 0]))
    edges = [replace(edge, stiffness=Stiffness(np.eye(7), frame)) for edge in edges[:15]]
    free_along_x = Stiffness(np.diag([1, 1, 1, 0.0, 1, 1, 1]), frame)
    edges[7] = replace(shifted(edges[7], 0.03 * frame.rotation[:, 0]), stiffness=free_along_x)
    hard = optimise(truth, edges, scaled=scaled, radius=1)
    soft = optimise(truth, edges, scaled=scaled, radius=1, soft=True)
    assert error(soft.poses, truth) < 0.001 and error(hard.poses, truth) > 0.01
