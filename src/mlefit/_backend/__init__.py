"""Run traced programs on rows: in NumPy with no compilation, or in XLA."""
