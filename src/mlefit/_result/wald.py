"""Wald intervals, taken on the scale that keeps them inside their bounds."""

import numbers
from statistics import NormalDist
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._errors import ModelError
from mlefit._model.constraints import free_slope, from_free, to_free


def normal_quantile(level: Any) -> float:
    """The half-width, in standard errors, of a central interval at this confidence level."""
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise ModelError(f"level must lie between 0 and 1, such as 0.95; got {level!r}.")
    return NormalDist().inv_cdf((1 + float(level)) / 2)


def t_quantile(level: float, df: Array) -> Array:
    """The same under Student's t. Infinite degrees of freedom give the normal's."""
    quantiles, finite = np.full(df.shape, normal_quantile(level)), np.isfinite(df)
    if finite.any():
        from scipy.special import stdtrit  # slow to import

        quantiles[finite] = stdtrit(df[finite], (1 + float(level)) / 2)
    return quantiles


def p_values(values: Array, errors: Array, df: Array) -> Array:
    """Two-sided, against zero; NaN where there is no error."""
    from scipy.special import stdtr  # slow to import

    return 2 * stdtr(df, -np.abs(values / np.where(errors > 0, errors, np.nan)))


def wald_interval(
    values: Array, errors: Array, df: Array, level: float, low: Any = -np.inf, high: Any = np.inf
) -> tuple[Array, Array]:
    """Symmetric for an unbounded value, and on the log or logit scale for a bounded one."""
    with np.errstate(all="ignore"):
        free = to_free(values, low, high)
        half = t_quantile(level, df) * errors / free_slope(free, low, high)
        ends = [
            np.where(errors == 0, values, from_free(free + d, low, high)) for d in (-half, half)
        ]
    return ends[0], ends[1]
