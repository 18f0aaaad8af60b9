"""Models, closed forms and assertions that several test files share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln

import mlefit as ml

rng = np.random.default_rng
TREES = np.array([150, 124, 100, 107, 170, 144, 113, 108, 92, 129, 123, 118.0])


def log_normal(y, mu, sigma):
    return -0.5 * ((y - mu) / sigma) ** 2 - jnp.log(sigma) - 0.5 * np.log(2 * np.pi)


normal = ml.model(mu=ml.real(), sigma=ml.positive())(log_normal)


@ml.model(beta=ml.real("X"), sigma=ml.positive())
def linear(y, X, beta, sigma):
    return log_normal(y, X @ beta, sigma)


@ml.model(beta=ml.real("X"))
def logit(y, X, beta):
    return y * (X @ beta) - jnp.logaddexp(0, X @ beta)


@ml.model(beta=ml.real("X"))
def poisson(y, X, beta):
    return y * (X @ beta) - jnp.exp(X @ beta) - gammaln(y + 1)


@ml.model(shape=ml.positive(), scale=ml.positive())
def weibull(y, shape, scale):
    return jnp.log(shape / scale) + (shape - 1) * jnp.log(y / scale) - (y / scale) ** shape


@ml.model(w=ml.unit_interval(), mu=ml.real(2), sigma=ml.positive(2))
def two_normals(y, w, mu, sigma):
    return jax.nn.logsumexp(jnp.log(jnp.array([w, 1 - w])) + log_normal(y, mu, sigma))


def design(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])


def normal_truth(y):
    y = np.asarray(y, dtype=float)
    sigma = (y - y[0]).std()
    errors = {"mu": sigma / np.sqrt(y.size), "sigma": sigma / np.sqrt(2 * y.size)}
    return {"mu": y[0] + (y - y[0]).mean(), "sigma": sigma}, errors


def weibull_truth(y):
    """From the one-dimensional score equation and the closed-form observed information."""
    from scipy.optimize import brentq

    logs = np.log(y / y.max())

    def score(k):
        return 1 / k + logs.mean() - np.average(logs, weights=np.exp(k * logs))

    k = brentq(score, 1e-2, 1e3, xtol=1e-14)
    scale = y.max() * np.mean(np.exp(k * logs)) ** (1 / k)
    z, n = np.log(y / scale), len(y)
    cross = -k * np.sum(z * np.exp(k * z))
    information = [[n / k**2 + np.sum(z**2 * np.exp(k * z)), cross], [cross, n * k**2]]
    errors = np.sqrt(np.linalg.inv(information).diagonal())
    return {"shape": k, "scale": scale}, {"shape": errors[0], "scale": errors[1] * scale}


def assert_right(fit, estimates, errors, within=1e-5, rtol=1e-5):
    """A clean verdict, estimates within `within` standard errors, and errors to `rtol`."""
    assert fit.ok, fit.problems
    for name, value in estimates.items():
        distance = np.abs(fit.estimates[name] - np.asarray(value)) / np.asarray(errors[name])
        assert np.all(distance <= within), (name, fit.estimates[name], value)
        np.testing.assert_allclose(fit.standard_errors[name], errors[name], rtol, err_msg=name)


def flagged(expected, *args, **options):
    """Fit, requiring one warning and exactly the problems in `expected`: kind -> labels."""
    with pytest.warns(ml.FitWarning) as caught:
        fit = ml.fit(*args, **options)
    assert len(caught) == 1 and not fit.ok
    found = {problem.kind: " ".join(problem.parameters) for problem in fit.problems}
    assert found == expected, fit
    named = " ".join(expected.values()).split()
    errors = dict(zip(fit.labels, np.sqrt(fit.covariance.diagonal())))
    assert all(np.isnan(errors[label]) for label in named)
    if not fit.problems[0].unbounded:
        assert all(np.isfinite(error) for label, error in errors.items() if label not in named)
    return fit
