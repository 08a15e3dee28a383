"""Registration of two clouds, and the pose graph. Each loop is written once, for all backends."""
