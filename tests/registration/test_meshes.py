"""Scans and meshes of large triangles."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial import ConvexHull, cKDTree

import regcli
from regcli import Cloud
from regcli.bench.scenes import random_pose
from regcli.core.sim3 import Sim3
from regcli.registration.meshes import Mesh


def part():
    """Three convex lumps of 24 vertices in all. One vertex is at the origin, as in most CAD."""
    rng = np.random.default_rng(3)
    lumps = [rng.normal(size=(8, 3)) + np.array([2.5 * k, k * k, 0]) for k in range(3)]
    faces = [ConvexHull(lump).simplices + 8 * k for k, lump in enumerate(lumps)]
    vertices, faces = np.concatenate(lumps), np.concatenate(faces)
    return Cloud(vertices - vertices[faces[0, 0]], faces=faces)


def scan_of(mesh, count=8000):
    rng = np.random.default_rng(1)
    areas = Mesh.of(mesh.points, mesh.faces).areas
    corners = mesh.points[rng.choice(mesh.faces, count, p=areas / areas.sum())]
    points = np.einsum("nc,nci->ni", rng.dirichlet([1, 1, 1], count), corners)
    return points + rng.normal(0, 0.004, points.shape)


def error(result, truth, points):
    return np.abs(truth.inverse().apply(result.transform.apply(points)) - points).max()


def test_a_sample_is_even_on_thin_and_wide_faces():
    vertices = np.array([[0, 0, 0], [10, 0, 0], [10, 0.5, 0], [0, 0.5, 0], [0, 4, 0], [np.nan] * 3])
    faces = np.array([[0, 1, 2], [0, 2, 3], [3, 2, 4], [0, 0, 1], [0, 1, 5]])
    mesh = Mesh.of(vertices, faces)
    points = mesh.sample(9000, np.random.default_rng(0))
    assert mesh.area == pytest.approx(22.5)
    assert np.count_nonzero(points[:, 1] < 0.5) == pytest.approx(2000, abs=2)
    gaps, _ = cKDTree(points).query(np.random.default_rng(1).random((2000, 3)) * (10, 0.5, 0))
    assert gaps.max() < 1.3 * np.sqrt(22.5 / 9000)


@pytest.mark.parametrize(("scale", "model"), [(1, None), (1000, "sim3")])
def test_a_partial_scan_onto_a_mesh(scale, model):
    mesh, truth = part(), random_pose(1, scale)
    scan = scan_of(mesh)
    scan = scan[scan[:, 0] < np.quantile(scan[:, 0], 0.8)]
    result = regcli.align(scan, mesh.moved(truth), model=model, residuals=True)
    assert error(result, truth, scan) < 0.005
    assert result.fitness > 0.99
    assert len(result.point_residuals) == len(scan)


def test_a_mesh_onto_a_scan_keeps_its_vertices_in_the_outputs(tmp_path):
    mesh, truth = part(), random_pose(2)
    scan = truth.apply(scan_of(mesh))
    files = {"aligned": tmp_path / "moved.npy", "report": tmp_path / "page.html"}
    result = regcli.align(mesh, scan, residuals=True, **files)
    assert error(result, truth, mesh.points) < 0.005
    assert f"of {result.evidence['mesh_samples']['source']:,} source" in files["report"].read_text()
    moved = np.load(files["aligned"])
    np.testing.assert_allclose(moved, result.transform.apply(mesh.points))
    distances, _ = cKDTree(scan).query(moved)
    expected = np.where(distances < result.settings["max_distance"], distances, np.nan)
    np.testing.assert_allclose(result.point_residuals, expected, atol=1e-5)


def test_two_meshes_are_paired_if_their_rows_are_and_else_sampled():
    mesh, truth = part(), random_pose(3)
    paired = regcli.align(mesh, mesh.moved(truth))
    assert (paired.pairing, paired.pairs) == ("rows", 24)
    order = np.random.default_rng(0).permutation(len(mesh))
    shuffled = Cloud(truth.apply(mesh.points[order]), faces=np.argsort(order)[mesh.faces])
    result = regcli.align(mesh, shuffled)
    assert result.evidence["mesh_samples"].keys() == {"source", "target"}
    assert error(result, truth, mesh.points) < 0.002


def test_a_dense_mesh_keeps_its_vertices():
    x, y = np.mgrid[1:81, 1:81].reshape(2, -1) / 80
    points = np.column_stack([x, y, 0.1 * np.sin(9 * x * x) * np.cos(7 * y + 3 * x)])
    first = np.arange(6400).reshape(80, 80)[:-1, :-1].reshape(-1, 1)
    mesh = Cloud(points, faces=np.r_[first + np.array([0, 1, 80]), first + np.array([1, 81, 80])])
    result = regcli.align(points[1:], mesh, init=Sim3())
    plain = regcli.align(points[1:], replace(mesh, faces=None), init=Sim3())
    assert "mesh_samples" not in result.evidence
    np.testing.assert_array_equal(result.matrix, plain.matrix)
