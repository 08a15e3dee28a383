"""The formats of trajectories and of transforms, each listed once.

The CLI imports this to build `--help`, so it must not import NumPy.
"""

# Each trajectory format, and how messages describe it.
TRAJECTORY_DESCRIPTIONS = {
    "tum": "TUM (time x y z qx qy qz qw)",
    "kitti": "KITTI (12 numbers of a pose matrix)",
    "euroc": "EuRoC (nanoseconds,x,y,z,qw,qx,qy,qz)",
    "colmap": "COLMAP's images",
    "da3": "DA3 (16 numbers of a pose matrix)",
    "stamped": "a time and 12 or 16 numbers of a pose matrix",
    "xyzq": "rows of x y z qx qy qz qw",
    "matrices": "pose matrices one under another",
    "log": "Redwood's .log",
    "g2o": "a g2o graph",
    "nerf": "NeRF's transforms.json",
    "array": "an array of poses",
}
TRAJECTORY_FORMATS = tuple(TRAJECTORY_DESCRIPTIONS)
TABLE_FORMATS = ("tum", "kitti", "euroc", "da3", "stamped", "xyzq")  # a pose on each row
TRAJECTORY_EXTENSIONS = {"csv": "euroc", "json": "nerf"}  # others are their format's name
TRANSFORM_FORMATS = ("matrix", "json", "npy", "colmap", "pdal")
