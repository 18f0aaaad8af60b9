"""A model and its data as one function of free coordinates, with derivatives."""
