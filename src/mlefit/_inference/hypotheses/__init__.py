"""Likelihood-ratio, score and Wald tests, and where their nulls lie."""
