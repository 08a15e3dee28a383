"""The formats of trajectories and of transforms, each listed once.

The CLI imports this to build `--help`, so it must not import NumPy.
"""

# Each trajectory format, and how messages describe it.
TRAJECTORY_DESCRIPTIONS = {
    "tum": "TUM (time x y z qx qy qz qw)",
    "kitti": "KITTI (12 numbers of a pose matrix)",
    "euroc": "EuRoC (nanoseconds,x,y,z,qw,qx,qy,qz)",
    "colmap": "COLMAP's images.txt",
    "da3": "DA3 (16 numbers of a pose matrix)",
}
TRAJECTORY_FORMATS = tuple(TRAJECTORY_DESCRIPTIONS)
TRANSFORM_FORMATS = ("matrix", "json", "npy", "colmap", "pdal")
