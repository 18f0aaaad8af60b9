"""Design matrices from formulas, with nothing dropped or recoded in silence.

formulaic supplies the grammar, the contrasts and the splines. The matrix is put together here,
since its size must be known before it is built, and it must take well under a millisecond.
"""
