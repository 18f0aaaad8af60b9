"""How often does a default fit report a problem where there is none?

    python examples/false_alarms.py [--fits 200]

Ten families are typed as a user would type them. Each data set has random parameters, size and
units, and is fitted with no start. Parameters stay away from the families' limits, so every problem
is well-posed, and any verdict but "ok" counts as a false alarm. A fit also counts as wrong if it is
lower than the likelihood at the true parameters.
"""

import argparse
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jax.scipy.special import gammaln

import mlefit as ml

REAL, POSITIVE = ml.real(), ml.positive()
FAMILIES = {}


def family(fewest_rows, density, **constraints):
    """Register a model with the function that draws its true parameters and data."""

    def register(draw):
        FAMILIES[draw.__name__] = ml.model(**constraints)(density), fewest_rows, draw

    return register


def design(rng, n, unit):
    """An intercept, a column in odd units, calendar years, and slopes that suit them."""
    X = np.c_[np.ones(n), rng.normal(size=n) * unit, rng.uniform(1990, 2030, n)]
    slope = rng.uniform(-0.03, 0.03)
    return X, np.array([0.3 - 2010 * slope, rng.uniform(-0.7, 0.7) / unit, slope])


@family(3, lambda y, mu, sigma: stats.norm.logpdf(y, mu, sigma), mu=REAL, sigma=POSITIVE)
def normal(rng, n, unit):
    mu = unit * 10 ** rng.uniform(0, 9)
    return {"mu": mu, "sigma": unit}, rng.normal(mu, unit, n)


@family(3, lambda y, k, scale: stats.gamma.logpdf(y, k, scale=scale), k=POSITIVE, scale=POSITIVE)
def gamma(rng, n, unit):
    k = 10 ** rng.uniform(-0.7, 2)
    return {"k": k, "scale": unit}, rng.gamma(k, unit, n)


def log_weibull(y, k, scale):
    return jnp.log(k / scale) + (k - 1) * jnp.log(y / scale) - (y / scale) ** k


@family(3, log_weibull, k=POSITIVE, scale=POSITIVE)
def weibull(rng, n, unit):
    k = 10 ** rng.uniform(-0.5, 1.3)
    return {"k": k, "scale": unit}, unit * rng.weibull(k, n)


def log_beta(y, a, b):
    return (a - 1) * jnp.log(y) + (b - 1) * jnp.log1p(-y) + gammaln(a + b) - gammaln(a) - gammaln(b)


@family(3, log_beta, a=POSITIVE, b=POSITIVE)
def beta(rng, n, unit):
    a, b = 10 ** rng.uniform(-0.3, 2, 2)
    return {"a": a, "b": b}, rng.beta(a, b, n)


@family(5, lambda y, loc, scale: stats.cauchy.logpdf(y, loc, scale), loc=REAL, scale=POSITIVE)
def cauchy(rng, n, unit):
    return {"loc": 1000 * unit, "scale": unit}, unit * (1000 + rng.standard_cauchy(n))


def log_gev(y, mu, sigma, xi):
    t = 1 + xi * (y - mu) / sigma
    return -jnp.log(sigma) - (1 + 1 / xi) * jnp.log(t) - t ** (-1 / xi)


@family(50, log_gev, mu=REAL, sigma=POSITIVE, xi=REAL)
def gev(rng, n, unit):
    xi = rng.uniform(-0.3, 0.6)
    y = unit * (20 + (rng.exponential(size=n) ** -xi - 1) / xi)
    return {"mu": 20 * unit, "sigma": unit, "xi": xi}, y


@family(60, lambda y, X, b: y * (X @ b) - jnp.logaddexp(0, X @ b), b=ml.real("X"))
def logit(rng, n, unit):
    X, b = design(rng, n, unit)
    return {"b": b}, {"X": X, "y": rng.logistic(size=n) < X @ b}


def log_negative_binomial(y, X, b, k):
    mu, choose = jnp.exp(X @ b), gammaln(y + k) - gammaln(k) - gammaln(y + 1)
    return choose + k * jnp.log(k / (k + mu)) + y * jnp.log(mu / (k + mu))


@family(200, log_negative_binomial, b=ml.real("X"), k=POSITIVE)
def negative_binomial(rng, n, unit):
    (X, b), k = design(rng, n, unit), rng.uniform(0.3, 1.5)
    return {"b": b, "k": k}, {"X": X, "y": rng.negative_binomial(k, k / (k + np.exp(X @ b)))}


def log_tobit(y, X, b, sigma):
    return jnp.where(y > 0, stats.norm.logpdf(y, X @ b, sigma), stats.norm.logcdf(-X @ b / sigma))


@family(40, log_tobit, b=ml.real("X"), sigma=POSITIVE)
def tobit(rng, n, unit):
    X, b = design(rng, n, unit)
    y = unit * np.maximum(X @ b + rng.normal(size=n), 0)
    return {"b": b * unit, "sigma": unit}, {"X": X, "y": y}


def log_mixture(y, w, mu, sigma):
    return jax.nn.logsumexp(jnp.log(w) + stats.norm.logpdf(y, mu, sigma))


@family(100, log_mixture, w=ml.simplex(2), mu=ml.ordered(2), sigma=ml.positive(2))
def mixture(rng, n, unit):
    w, mu, sigma = rng.uniform(0.2, 0.8), np.r_[10, rng.uniform(14, 20)], rng.uniform(0.5, 1.5, 2)
    part = (rng.random(n) > w).astype(int)
    truth = {"w": [w, 1 - w], "mu": mu * unit, "sigma": sigma * unit}
    return truth, unit * rng.normal(mu[part], sigma[part])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", help=f"any of {', '.join(FAMILIES)}")
    parser.add_argument("--fits", type=int, default=200, help="for each family")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ml.FitWarning)
    print(f"{'family':20}{'rows':>12}{'fits':>7}{'alarms':>8}{'wrong':>7}")
    for name in arguments.families or FAMILIES:
        model, fewest_rows, draw = FAMILIES[name]
        rng, alarms, wrong = np.random.default_rng(0), 0, 0
        for _ in range(arguments.fits):
            n = int(np.exp(rng.uniform(np.log(fewest_rows), np.log(1000))))
            truth, data = draw(rng, max(n, fewest_rows), 10 ** rng.uniform(-19, 15))
            fit = ml.fit(model, data)
            alarms += not fit.ok
            wrong += fit.ok and fit.loglik < ml.loglik(model, data, truth) - 1e-6
        print(f"{name:20}{f'{fewest_rows} to 1,000':>12}{arguments.fits:7}{alarms:8}{wrong:7}")
