"""Special functions for log-densities, with accurate first and second derivatives.

All work elementwise in float64, under `jit`, `vmap` and every mode of differentiation. An
argument outside a function's domain gives NaN.
"""

from mlefit.special._elementary import expm1_ratio, log1mexp, log1p_ratio, log_normal_cdf
from mlefit.special._gamma import log_beta, log_gamma_ratio
from mlefit.special._incomplete import (
    log_beta_lower,
    log_beta_upper,
    log_gamma_lower,
    log_gamma_upper,
)

__all__ = [
    "expm1_ratio",
    "log1mexp",
    "log1p_ratio",
    "log_beta",
    "log_beta_lower",
    "log_beta_upper",
    "log_gamma_lower",
    "log_gamma_ratio",
    "log_gamma_upper",
    "log_normal_cdf",
]
