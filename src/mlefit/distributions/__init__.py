"""Ready distributions: ordinary models of a column `y`, as in `ml.fit(gamma, y)`.

Each has a support check and starts, and whichever rules have a closed form.
"""

from mlefit.distributions._angles import von_mises
from mlefit.distributions._counts import negative_binomial, poisson
from mlefit.distributions._extremes import generalized_pareto, gev, gumbel
from mlefit.distributions._lifetimes import generalized_gamma, inverse_gaussian, log_logistic
from mlefit.distributions._multivariate import multivariate_normal
from mlefit.distributions._positive import exponential, gamma, lognormal, weibull
from mlefit.distributions._proportions import bernoulli, beta, beta_binomial, binomial, categorical
from mlefit.distributions._skewed import skew_normal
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
    "generalized_gamma",
    "generalized_pareto",
    "gev",
    "gumbel",
    "inverse_gaussian",
    "laplace",
    "log_logistic",
    "logistic",
    "lognormal",
    "multivariate_normal",
    "negative_binomial",
    "normal",
    "poisson",
    "skew_normal",
    "student_t",
    "von_mises",
    "weibull",
]
