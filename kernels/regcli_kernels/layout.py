"""Codes and offsets that the kernels and their callers share."""

# Robust losses.
L2, HUBER, CAUCHY, TUKEY, GM = range(5)

# What becomes of a row. A row that is left out gets minus its cause in place of a residual.
USED, NON_FINITE, NO_RETURN, ZERO_WEIGHT, NEGATIVE_WEIGHT = range(5)
HUGE = 1e30  # drivers write the largest float for "no value"; from here up counts as infinite

# Weighted moments of pairs (s, t) about two origins: w, w s, w t, w t s^T by rows, w |s|^2 and w |t|^2.
WEIGHT, SOURCE_SUM, TARGET_SUM, CROSS, SOURCE_SQUARES, TARGET_SQUARES, MOMENTS = 0, 1, 4, 7, 16, 17, 18
MOMENTS_STRIDE = 32

# The loop's state, in float64. The transform is x -> TARGET_CENTRE + LINEAR (x - SOURCE_CENTRE).
LINEAR, SOURCE_CENTRE, TARGET_CENTRE, SCALE, STEPS, STATUS, FIRST_WEIGHT, STATE = 0, 9, 12, 15, 16, 17, 18, 19
RUNNING, CONVERGED, STALLED = range(3)
RANK_TOLERANCE = 1e-14  # a singular value this far below the largest is rounding

# A tally of residuals: rows by cause (five counts), then these.
INLIERS, RESIDUAL_SUM, RESIDUAL_SQUARES, INLIER_SQUARES, LARGEST, TALLY = 5, 6, 7, 8, 9, 10
# Residuals are counted by the high half of their float32 bits, then within up to four such buckets by the low half.
BUCKETS, FINE_BUCKETS = 1 << 16, 4
