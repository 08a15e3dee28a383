"""Codes and offsets that the kernels and their callers share."""

# Robust losses.
L2, HUBER, CAUCHY, TUKEY, GM = range(5)

# What becomes of a row. A row that is left out gets minus its cause in place of a residual.
USED, NON_FINITE, NO_RETURN, ZERO_WEIGHT, NEGATIVE_WEIGHT = range(5)
HUGE = 1e30  # drivers write the largest float for "no value"; from here up counts as infinite

# Weighted moments of pairs (s, t) about two origins: w, w s, w t, w t s^T by rows, w |s|^2 and w |t|^2.
WEIGHT, SOURCE_SUM, TARGET_SUM, CROSS, SOURCE_SQUARES, TARGET_SQUARES, MOMENTS = (
    0,
    1,
    4,
    7,
    16,
    17,
    18,
)
MOMENTS_STRIDE = 32

# The loop's state, in float64. The transform is x -> TARGET_CENTRE + LINEAR (x - SOURCE_CENTRE).
LINEAR, SOURCE_CENTRE, TARGET_CENTRE, SCALE, STEPS, STATUS, FIRST_WEIGHT, STATE = (
    0,
    9,
    12,
    15,
    16,
    17,
    18,
    19,
)
RUNNING, CONVERGED, STALLED = range(3)
RANK_TOLERANCE = 1e-14  # a singular value this far below the largest is rounding

# A tally of residuals: rows by cause (five counts), then these.
INLIERS, RESIDUAL_SUM, RESIDUAL_SQUARES, INLIER_SQUARES, LARGEST, TALLY = 5, 6, 7, 8, 9, 10
# Residuals are counted by the high half of their float32 bits, then within up to four such buckets by the low half.
BUCKETS, FINE_BUCKETS = 1 << 16, 4

# A voxel's key packs three cell numbers of this many bits. Points further out than that are in no voxel.
KEY_BITS = 21
KEY_MIDDLE = 1 << (KEY_BITS - 1)
OCTAVES, OCTAVE_SLOTS = (
    16,
    1 << 18,
)  # occupancy is counted at doubling voxel sizes, in a bitmap each

# A neighbour grid puts cell (x, y, z) in bucket x + (y * step_y + z * step_z) % rows, so cells along x are one run.
GRID_REACH = 3  # within this many cells of a query, no two runs overlap
CELL_VOXELS = 3  # the cell of a thinned cloud's grid, and so the reach of its normals and of ICP
NEIGHBOURS, FEWEST_NEIGHBOURS = (
    16,
    9,
)  # that a normal is fitted to; a lone LiDAR ring has fewer within reach

# A descriptor counts neighbours by distance, by their slope to the line of sight, and by their elevation.
SHELLS, SLOPES, ELEVATIONS = 4, 4, 8
DESCRIPTOR = SHELLS * SLOPES * ELEVATIONS
# A point's nonplanarity is (PLANAR_SHARE - the share of its neighbours in the two middle slopes and elevations) squared.
PLANAR_SHARE = 1.05

# A match is a column of (MATCH, M): source point and normal, then target point and normal.
MATCH = 12
PIVOTS = 4  # members that every other member of a group must be compatible with
ANGLE_SLACK = 0.17  # by which compatible matches may differ in a cosine

AGREEING_COSINE = 0.8  # between the normals of a match that agrees with a pose

# A pose, in float64: x -> LINEAR x + SHIFT. Under refinement, WIDTH is the robust loss's current width.
SHIFT, POSE_SCALE, WIDTH, POSE_STEPS, POSE_STATUS, POSE = 9, 12, 13, 14, 15, 16
# How ICP weighs an error. CROSSED multiplies its parts along the two normals, so that their noise cancels.
GICP, PLANE, POINT, CROSSED = range(4)
# A surface's variance along its normal, as a share of that within it: normals may differ by 20 degrees or so. An
# offset within the surface mostly tells where the samples fell, so it counts for much less than GICP would give it.
THINNESS, TANGENT_WEIGHT = 0.05, 0.002
# An ICP pass sums the upper triangle of [J e]^T W [J e], and then the weights. J's columns are a turn, a shift and
# a log scale, all about the image of the source's origin.
UNKNOWNS = 7
ICP_WEIGHT, ICP_SUMS, ICP_STRIDE = 36, 37, 64
DAMPING = 1e-5
PATIENCE = 10  # steps, after which one within the standard error of the pose ends the run
WIDTH_PER_RMS, WIDTH_DECAY = 4.0, 0.7

# How a moved surface meets another, in points. One that is within a voxel of a neighbour's normal line is COVERED.
# Of those, one is a HIT if it also lies on the neighbour's plane, and a CLASH if it is a voxel or more off it.
# Both are summed again by each point's nonplanarity, and only within HIT_HEIGHT of the line, which leaves out most edges.
COVERED, HITS, CONFLICTS, NONPLANAR_HITS, NONPLANAR_CONFLICTS, CONTACT = range(6)
HIT_HEIGHT, HIT_COSINE = 0.6, 0.85
# Sums over points q: 1, then x y z, then xx xy xz yy yz zz.
SPREAD = 10
