"""What alignment without pairs is measured against. Each is given a voxel, and returns a 4x4 matrix."""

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
    kept = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


@_silenced()
def small_gicp(
    source: Array, target: Array, voxel: float, reach: float, start: Array | None = None
) -> Array:
    import small_gicp

    found = small_gicp.align(
        target, source, np.eye(4) if start is None else start, "GICP",
        downsampling_resolution=voxel, max_correspondence_distance=reach, num_threads=thread_count(),
    )  # fmt: skip
    return found.T_target_source


@_silenced()
def kiss_matcher_gicp(source: Array, target: Array, voxel: float) -> Array:
    import kiss_matcher

    metres = 0.3 / voxel  # both assume a LiDAR's units
    source, target, start = source * metres, target * metres, np.eye(4)
    found = kiss_matcher.KISSMatcher(kiss_matcher.KISSMatcherConfig(0.3)).estimate(
        source.astype("f4"), target.astype("f4")
    )
    start[:3, :3], start[:3, 3] = found.rotation, found.translation
    matrix = small_gicp(source, target, 0.3, 0.6, start).copy()
    matrix[:3, 3] /= metres
    return matrix


def _open3d_clouds(source: Array, target: Array, voxel: float) -> tuple[Any, list[Any]]:
    import open3d as o3d

    clouds = [
        o3d.geometry.PointCloud(o3d.utility.Vector3dVector(p.astype(float)))
        for p in (source, target)
    ]
    return o3d, [cloud.voxel_down_sample(voxel) for cloud in clouds]


@_silenced()
def open3d_gicp(source: Array, target: Array, voxel: float, reach: float) -> Array:
    o3d, clouds = _open3d_clouds(source, target, voxel)
    return o3d.pipelines.registration.registration_generalized_icp(*clouds, reach).transformation


@_silenced()
def open3d_ransac_icp(source: Array, target: Array, voxel: float) -> Array:
    """With the radii and limits of Open3D's tutorial, and ICP on the thinned clouds."""
    o3d, clouds = _open3d_clouds(source, target, voxel)
    steps, within = o3d.pipelines.registration, o3d.geometry.KDTreeSearchParamHybrid
    o3d.utility.random.seed(0)
    for cloud in clouds:
        cloud.estimate_normals(within(2 * voxel, 30))
    features = [steps.compute_fpfh_feature(cloud, within(5 * voxel, 100)) for cloud in clouds]
    checks = [
        steps.CorrespondenceCheckerBasedOnEdgeLength(0.9),
        steps.CorrespondenceCheckerBasedOnDistance(1.5 * voxel),
    ]
    start = steps.registration_ransac_based_on_feature_matching(
        *clouds, *features, True, 1.5 * voxel, steps.TransformationEstimationPointToPoint(False), 3, checks,
        steps.RANSACConvergenceCriteria(100_000, 0.999),
    ).transformation  # fmt: skip
    return steps.registration_icp(
        *clouds, voxel, start, steps.TransformationEstimationPointToPlane()
    ).transformation
