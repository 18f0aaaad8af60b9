"""Judge a point: regular, irregular for a named reason, or below a higher one."""
