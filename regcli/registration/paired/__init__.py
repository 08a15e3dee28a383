"""Registration of clouds whose rows correspond: RANSAC on a sample, then IRLS on all rows."""
