"""Trajectories as text: TUM, KITTI, EuRoC, COLMAP's images.txt and DA3's camera_poses.txt."""

from regcli.io.trajectories.reading import FORMATS, read_either, read_trajectory, refuse_as_cloud
from regcli.io.trajectories.writing import output_format, write_trajectory

__all__ = [
    "FORMATS",
    "output_format",
    "read_either",
    "read_trajectory",
    "refuse_as_cloud",
    "write_trajectory",
]
