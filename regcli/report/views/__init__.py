"""Views of point clouds, for any job's page and plot: shaded, from above, and in section."""
