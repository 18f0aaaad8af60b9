"""From a problem to a maximum and a verdict on it."""
