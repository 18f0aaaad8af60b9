"""Integrate or sum many log-densities at once, at whatever scale each has."""
