"""`regcli compare` where one input is a mesh, or both are."""

import itertools

import numpy as np
import pytest
from scipy.spatial import ConvexHull

import regcli
from helpers import RIGID, open3d
from regcli import compare
from regcli.io.clouds import write_cloud
from regcli.io.faces import with_triangles
from regcli.jobs.compare import surfaces

CORNERS = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))
ON_MAP = regcli.Sim3(1.0, RIGID.rotation, np.array([512_345.0, 5_412_345.0, 250.0]))


@pytest.fixture(autouse=True)
def fewer_samples(monkeypatch):
    open3d()
    monkeypatch.setattr(surfaces, "_MESH_SAMPLES", (20_000, 100_000))


def solid(corners):
    """Convex, and wound to face outwards. Every face has its own vertices, as in an STL."""
    hull = ConvexHull(corners - corners.mean(axis=0))
    faces = corners[hull.simplices]
    normals = np.cross(faces[:, 1] - faces[:, 0], faces[:, 2] - faces[:, 0])
    inward = (normals * hull.equations[:, :3]).sum(axis=1) < 0
    faces[inward] = faces[inward, ::-1]
    rows = np.arange(3 * len(faces)).reshape(-1, 3)
    return with_triangles(regcli.Cloud(faces.reshape(-1, 3)), rows)


def to_cube(points):
    beyond = np.abs(points) - 1
    return np.linalg.norm(beyond.clip(0), axis=1) + beyond.max(axis=1).clip(max=0)


def test_distances_go_to_the_triangles_and_keep_micrometres_on_a_map(tmp_path):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(3000, 3))
    points[:2000] /= np.abs(points[:2000]).max(axis=1, keepdims=True)
    points[:2000] += rng.normal(0, 0.001, (2000, 3))
    points[-5:] *= [[1e2], [1e5], [1e9], [1e15], [1e25]]
    write_cloud(tmp_path / "cube.ply", solid(ON_MAP.apply(CORNERS)))
    found = compare(points, tmp_path / "cube.ply", transform=ON_MAP, distances=True)
    np.testing.assert_allclose(found.signed_distances, to_cube(points), rtol=1e-5, atol=1e-8)
    assert found.accuracy.median == pytest.approx(np.median(abs(to_cube(points))), rel=1e-5)
    assert (found.reference.triangles, found.reference.points) == (12, 20_000)


def test_the_sign_is_right_beyond_sharp_edges_and_corners():
    spike = np.array([[0, 0, 3], [0.5, 0, 0], [-0.5, 0.1, 0], [0, -0.2, 0]])
    points = np.random.default_rng(0).normal((0, 0, 1), (0.4, 0.2, 2), (5000, 3))
    planes = ConvexHull(spike).equations
    outside = (points @ planes[:, :3].T + planes[:, 3] > 0).any(axis=1)
    signed = compare(points, solid(spike), distances=True).signed_distances
    np.testing.assert_array_equal(signed > 0, outside)
    assert not outside.all()


def test_recall_is_a_share_of_the_area_and_not_of_the_vertices():
    top = np.indices((101, 101, 1)).reshape(3, -1).T / 50 + np.array([-1, -1, 1])
    _, precision, recall, _ = compare(top, solid(CORNERS), threshold=0.015).thresholds[0]
    assert precision == 1 and recall == pytest.approx(1 / 6, abs=0.006)

    # No face lies wholly in this box.
    cropped = compare(top, solid(CORNERS), threshold=0.015, crop=(-0.5, -0.5, 0, 0.5, 0.5, 2))
    assert cropped.thresholds[0].fscore == 1 and cropped.accuracy.max < 1e-12
    with pytest.raises(regcli.InputError, match="nothing of the mesh is left after --range"):
        compare(solid(CORNERS), solid(CORNERS), range=(5, 6))


def test_two_meshes_are_measured_by_surface_and_written_by_vertex(tmp_path):
    found = compare(solid(1.1 * CORNERS), solid(CORNERS), distances=tmp_path / "d.ply")
    assert found.completeness == pytest.approx([0.1] * 5) and found.accuracy.mean < 0.11
    written = regcli.read_cloud(tmp_path / "d.ply")
    np.testing.assert_allclose(written.fields["signed_distance"], 0.03**0.5, rtol=1e-6)
    assert len(written.faces) == 12
