"""Codes, offsets and constants that the kernels and their callers share.

Sums and states travel as flat rows of numbers. Each group of offsets ends with its row's length.
"""

# The robust losses of `regcli.core.losses`.
LOSS_CODES = range(5)
L2, HUBER, CAUCHY, TUKEY, GM = LOSS_CODES

# The status of an IRLS or ICP loop. A loop stalls when its data determine no transform.
RUNNING, CONVERGED, STALLED = range(3)

# ---- Paired rows ----

# Whether a row is used, or the cause for which it is left out. In an array of residuals, a row that
# is left out holds minus its cause.
USED, NON_FINITE, NO_RETURN, ZERO_WEIGHT, NEGATIVE_WEIGHT = range(5)
HUGE = 1e30  # drivers write the largest float for "no value", so from here up counts as infinite

# The weighted moments of pairs (s, t), each side about its own origin.
WEIGHT = 0  # w
SOURCE_SUM = 1  # w s
TARGET_SUM = 4  # w t
CROSS = 7  # w t s^T, by rows
SOURCE_SQUARES = 16  # w |s|^2
TARGET_SQUARES = 17  # w |t|^2
MOMENTS = 18
MOMENTS_STRIDE = 32  # between the GPU's rows of partial sums

# The IRLS state, in float64. The transform is x -> TARGET_CENTRE + LINEAR (x - SOURCE_CENTRE).
LINEAR = 0
SOURCE_CENTRE = 9
TARGET_CENTRE = 12
SCALE = 15
STEPS = 16
STATUS = 17
FIRST_WEIGHT = 18  # the sum of the weights in the first step
STATE = 19
RANK_TOLERANCE = 1e-14  # a singular value this far below the largest is rounding error

# A tally of residuals starts with five counts of rows: USED, and each cause.
INLIERS = 5
RESIDUAL_SUM = 6
RESIDUAL_SQUARES = 7
INLIER_SQUARES = 8
LARGEST = 9
TALLY = 10
# The histogram of residuals is keyed on the high 16 of their float32 bits. A second pass can
# resolve up to FINE_BUCKETS of its buckets by the low 16.
BUCKETS = 1 << 16
FINE_BUCKETS = 4

# ---- Voxels and the neighbour grid ----

# A voxel's key packs three indices of KEY_BITS each. A point beyond their range is in no voxel.
KEY_BITS = 21
KEY_MIDDLE = 1 << (KEY_BITS - 1)
# Occupied voxels are counted at OCTAVES doubling sizes, each in a bitmap of OCTAVE_SLOTS.
OCTAVES = 16
OCTAVE_SLOTS = 1 << 18

# The grid puts cell (x, y, z) in bucket x + (y * step_y + z * step_z) % rows, so the points of
# consecutive cells along x form one run in memory.
GRID_REACH = 3  # within this many cells of a query, no two runs overlap
CELL_VOXELS = 3  # a downsampled cloud's cell size, which is the max distance of normals and ICP
NEIGHBOURS = 16  # that a normal is fitted to
FEWEST_NEIGHBOURS = 9  # for a normal; a lone LiDAR ring has fewer within the max distance
# A point is on a surface if the least eigenvalue is under this share of its neighbours' variance.
# Foliage and clutter have about 0.2, and the edge between two walls about 0.1.
SURFACE_VARIATION = 0.12

# ---- The k-d tree ----

# A node's bounds, in float64: its box's corners, and a disc about the box's centre. Its points lie
# within the disc's radius, and between two heights along its normal. Seen from afar, thousands of a
# surface's boxes are nearer than its nearest point, but few of its discs are.
BOX_LOW = 0
BOX_HIGH = 3
DISC_NORMAL = 6
DISC_BOTTOM, DISC_TOP, DISC_RADIUS, BOUNDS = range(9, 13)
DISC_SAMPLE = 24  # points that the normal is fitted to
DISC_MARGIN = 1e-14  # of the box's largest coordinate, so that rounding cannot hide a point
# A node's points are consecutive, and so are its two children. A leaf's child is 0.
NODE_START, NODE_STOP, NODE_CHILD, NODE = range(4)
LEAF_POINTS = 48  # the most, unless they coincide

# ---- Descriptors, correspondences and hypotheses ----

# A descriptor is a histogram of a point's neighbours.
SHELLS = 4  # bins of a neighbour's distance
SLOPES = 4  # bins of the cosine between its normal and the line to it
ELEVATIONS = 8  # bins of the cosine between the point's own normal and that line
DESCRIPTOR = SHELLS * SLOPES * ELEVATIONS
# On a plane, all neighbours fall in the two middle slopes and elevations. A point's non-planarity
# is (PLANAR_SHARE - the share of its neighbours that do)^2.
PLANAR_SHARE = 1.05

# A correspondence is a column of a (MATCH, M) table: the source point and its normal, then the
# target point and its normal.
MATCH = 12
PIVOTS = 4  # members of a group that every other member must be compatible with
ANGLE_SLACK = 0.17  # by which a cosine may differ between the sides of compatible correspondences
AGREEING_COSINE = 0.8  # the least, between the normals of a pose's inlier

# A pose, in float64: x -> LINEAR x + SHIFT.
SHIFT = 9
POSE_SCALE = 12
WIDTH = 13  # the robust loss's current width, during ICP
POSE_STEPS = 14
POSE_STATUS = 15
POSE = 16

# Surface consistency: counts of the moved source points, by their place relative to the nearest
# target point. Distances are in voxels.
# Only points that are on a surface can be hits or conflicts.
COVERED = 0  # within 1 of that point's normal line
HITS = 1  # covered, within HIT_HEIGHT of its tangent plane, and with normals within HIT_COSINE
CONFLICTS = 2  # covered, but more than 1 from that plane
CONTACT = 3
HIT_HEIGHT = 0.6
HIT_COSINE = 0.85

# ---- ICP ----

# The error metrics. CROSSED serves the degeneracy test, and is not a `--method`: it multiplies the
# error's components along the two normals, so that their noise cancels.
METHOD_CODES = range(4)
GICP, PLANE, POINT, CROSSED = METHOD_CODES

# GICP's variance along a normal, as a share of that within the surface. It allows normals to differ
# by about 20 degrees.
THINNESS = 0.05
# The weight of an offset within the surface. Such an offset mostly shows where the samples fell, so
# this is much less than standard GICP gives it.
TANGENT_WEIGHT = 0.002

# The Jacobian J has columns for a rotation (3), a translation (3) and a log scale, all about the
# image of the source's origin.
UNKNOWNS = 7
# An ICP pass sums the upper triangle of [J e]^T W [J e], by rows, and then the weights.
ICP_WEIGHT = 36
ICP_SUMS = 37
ICP_STRIDE = 64  # between the GPU's rows of partial sums

DAMPING = 1e-5  # relative to the trace of the rotation's block, or of the translation's
PATIENCE = 10  # after this many steps, a step within the pose's standard error ends the run
WIDTH_PER_RMS = 4.0  # the loss's width shrinks towards this multiple of the RMS residual
WIDTH_DECAY = 0.7  # a step leaves at least this share of the width

# Sums over points: 1, then x y z, then xx xy xz yy yz zz.
SPREAD = 10

# A range image is a cube around the sensor, with this many pixels along an edge: about 2 degrees
# each. A pixel holds the nearest return in it.
CUBE_SIDE = 48
CUBE_PIXELS = 6 * CUBE_SIDE * CUBE_SIDE
# How a sensor sees another cloud's points. A point is IN_VIEW if its pixel has a return that is not
# nearer. It is SEEN_THROUGH, and so lies in free space, if that return is further, and HIDDEN if it
# is nearer. Both also need the return to be off the point's tangent plane, because the range varies
# greatly within a pixel where the ground is seen at a grazing angle. The margins are in voxels.
# Only points that are on a surface can be seen through.
IN_VIEW, SEEN_THROUGH, HIDDEN, SIGHT = range(4)
RANGE_MARGIN = 2.0
PLANE_MARGIN = 1.5
