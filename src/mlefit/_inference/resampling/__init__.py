"""New data sets, and the bootstrap."""
