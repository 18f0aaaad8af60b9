"""Ready distributions: ordinary models of a column `y`, as in `ml.fit(gamma, y)`.

Each has a support check, starts and a sampler. The univariate ones also have a log-CDF, a
log-survival function and quantiles.
"""

from mlefit.distributions._counts import negative_binomial, poisson
from mlefit.distributions._extremes import generalized_pareto, gev, gumbel
from mlefit.distributions._multivariate import multivariate_normal
from mlefit.distributions._positive import exponential, gamma, lognormal, weibull
from mlefit.distributions._proportions import bernoulli, beta, beta_binomial, binomial, categorical
from mlefit.distributions._symmetric import cauchy, laplace, logistic, normal, student_t

__all__ = [
    "bernoulli",
    "beta",
    "beta_binomial",
    "binomial",
    "categorical",
    "cauchy",
    "exponential",
    "gamma",
    "generalized_pareto",
    "gev",
    "gumbel",
    "laplace",
    "logistic",
    "lognormal",
    "multivariate_normal",
    "negative_binomial",
    "normal",
    "poisson",
    "student_t",
    "weibull",
]
