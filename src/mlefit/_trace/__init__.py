"""Freeze a density, and sort its operations by what they depend on."""
