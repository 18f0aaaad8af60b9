"""Newton's method on batches of points, and the curvature where it ends."""
