"""Functions of the parameters and of rows, with errors by the delta method."""
