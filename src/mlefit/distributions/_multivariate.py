"""Distributions of a vector in each row."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from mlefit._base import Array
from mlefit._errors import DataError
from mlefit._model.constraints import real
from mlefit._model.matrices import covariance_matrix
from mlefit._model.model import model
from mlefit.distributions._shared import Start
from mlefit.special._derivatives import Real, as_float
from mlefit.special._elementary import LOG_ROOT_TWO_PI


@model(mu=real("y"), covariance=covariance_matrix("y"))
def multivariate_normal(y: Real, mu: Real, covariance: Real) -> Real:
    """Mean vector `mu` and matrix `covariance`, for a 2-D column or a table of variables."""
    factor = jnp.linalg.cholesky(as_float(covariance))
    # Inverting the factor apart from `y` does it once for all rows.
    z = solve_triangular(factor, np.eye(len(factor)), lower=True) @ (as_float(y) - as_float(mu))
    return -0.5 * z @ z - jnp.log(jnp.diag(factor)).sum() - len(factor) * LOG_ROOT_TWO_PI


def _support(y: Array) -> Array:
    if y.ndim != 2:
        raise DataError(
            f"multivariate_normal needs a 2-D response with a vector in each row; got shape "
            f"{y.shape}. For one variable, use ml.distributions.normal."
        )
    return np.ones(len(y), dtype=bool)


def _start(y: Array, weights: Array) -> Start:
    covariance = np.atleast_2d(np.cov(y, rowvar=False, aweights=weights, ddof=0))
    return {"mu": np.average(y, axis=0, weights=weights), "covariance": covariance}


def _draw(key: jax.Array, mu: Real, covariance: Real) -> jax.Array:
    factor = jnp.linalg.cholesky(as_float(covariance))
    return as_float(mu) + factor @ jax.random.normal(key, (len(factor),))


multivariate_normal = multivariate_normal.replace(
    discrete=False,
    multivariate=True,
    support=_support,
    start=_start,
    mean=lambda mu: mu,
    variance=lambda covariance: jnp.diag(covariance),
    sampler=_draw,
)
