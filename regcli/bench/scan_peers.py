"""What unpaired alignment is measured against. Each is given a voxel, and returns a 4x4 matrix."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from regcli.backends.threads import thread_count
from regcli.core.arrays import Array


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """These libraries print from C++, and standard output is for the result."""
    saved_stdout = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(saved_stdout, 1)
        os.close(saved_stdout)


@_silenced()
def small_gicp(
    source: Array, target: Array, voxel: float, max_distance: float, start: Array | None = None
) -> Array:
    import small_gicp

    result = small_gicp.align(
        target,
        source,
        np.eye(4) if start is None else start,
        "GICP",
        downsampling_resolution=voxel,
        max_correspondence_distance=max_distance,
        num_threads=thread_count(),
    )
    return result.T_target_source


@_silenced()
def kiss_matcher_gicp(source: Array, target: Array, voxel: float) -> Array:
    """Both libraries assume a LiDAR's metres, so the clouds are scaled to a voxel of 0.3."""
    import kiss_matcher

    lidar_voxel = 0.3
    to_metres = lidar_voxel / voxel
    source = source * to_metres
    target = target * to_metres
    matcher = kiss_matcher.KISSMatcher(kiss_matcher.KISSMatcherConfig(lidar_voxel))
    solution = matcher.estimate(source.astype("f4"), target.astype("f4"))
    start = np.eye(4)
    start[:3, :3] = solution.rotation
    start[:3, 3] = solution.translation
    matrix = small_gicp(source, target, lidar_voxel, 2 * lidar_voxel, start).copy()
    matrix[:3, 3] /= to_metres
    return matrix


def _open3d_downsampled(source: Array, target: Array, voxel: float) -> list[Any]:
    import open3d as o3d

    clouds = [
        o3d.geometry.PointCloud(o3d.utility.Vector3dVector(points.astype(float)))
        for points in (source, target)
    ]
    return [cloud.voxel_down_sample(voxel) for cloud in clouds]


@_silenced()
def open3d_gicp(source: Array, target: Array, voxel: float, max_distance: float) -> Array:
    import open3d as o3d

    clouds = _open3d_downsampled(source, target, voxel)
    result = o3d.pipelines.registration.registration_generalized_icp(*clouds, max_distance)
    return result.transformation


@_silenced()
def open3d_ransac_icp(source: Array, target: Array, voxel: float) -> Array:
    """With the radii and limits of Open3D's tutorial, and ICP on the downsampled clouds."""
    import open3d as o3d

    registration = o3d.pipelines.registration
    search = o3d.geometry.KDTreeSearchParamHybrid
    clouds = _open3d_downsampled(source, target, voxel)
    o3d.utility.random.seed(0)
    for cloud in clouds:
        cloud.estimate_normals(search(2 * voxel, 30))
    features = [registration.compute_fpfh_feature(c, search(5 * voxel, 100)) for c in clouds]
    ransac = registration.registration_ransac_based_on_feature_matching(
        *clouds,
        *features,
        mutual_filter=True,
        max_correspondence_distance=1.5 * voxel,
        estimation_method=registration.TransformationEstimationPointToPoint(False),
        ransac_n=3,
        checkers=[
            registration.CorrespondenceCheckerBasedOnEdgeLength(0.9),
            registration.CorrespondenceCheckerBasedOnDistance(1.5 * voxel),
        ],
        criteria=registration.RANSACConvergenceCriteria(100_000, 0.999),
    )
    point_to_plane = registration.TransformationEstimationPointToPlane()
    icp = registration.registration_icp(*clouds, voxel, ransac.transformation, point_to_plane)
    return icp.transformation
