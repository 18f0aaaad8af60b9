"""Whether a model describes its data."""
