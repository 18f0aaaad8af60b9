"""Constraints, and holding some of their entries."""

import jax.numpy as jnp
import numpy as np
import pytest
from common import TREES, assert_right, design, linear, log_normal, normal, normal_truth, rng
from jax.scipy import stats
from scipy.optimize import minimize_scalar

import mlefit as ml

N = np.nan
CONSTRAINTS = {
    "real": ml.real((2, 3)),
    "positive": ml.positive(2),
    "interval": ml.interval(-3, -1, 2),
    "upper bound": ml.interval(-np.inf, 4),
    "simplex": ml.simplex(4),
    "ordered": ml.ordered(4),
    "covariance": ml.covariance_matrix(3),
    "correlation": ml.correlation_matrix(4),
    "held simplex": ml.simplex(4).fix(np.array([N, 0.3, N, N])),
    "held ordered": ml.ordered(8).fix(np.array([N, N, 1, N, N, 2, 3, N])),
    "held covariance": ml.covariance_matrix(3).fix(np.array([[2, N, N], [N, N, 0.01], [N, N, N]])),
}


@pytest.mark.parametrize("constraint", CONSTRAINTS.values(), ids=CONSTRAINTS)
def test_round_trip(constraint):
    for free in rng(0).normal(size=(3, constraint.size)) / 2:
        value = np.asarray(constraint.constrain(jnp.asarray(free)))
        low, high = constraint.bounds()
        assert value.shape == constraint.shape and constraint.contains(value)
        assert (low - 1e-15 <= value).all() and (value <= high + 1e-15).all()
        np.testing.assert_allclose(constraint.unconstrain(value), free, atol=1e-10)


categorical = ml.model(p=ml.simplex(3))(lambda y, p: jnp.log(p[y]))
COUNTS = np.repeat([0, 1, 2], [10, 30, 60])


def test_simplex_covariance_is_multinomial():
    fit, p = ml.fit(categorical, COUNTS), np.array([0.1, 0.3, 0.6])
    np.testing.assert_allclose(fit.covariance, (np.diag(p) - np.outer(p, p)) / 100, atol=1e-10)
    assert fit.n_parameters == 2


def test_a_held_simplex_entry():
    fit = ml.fit(categorical, COUNTS, fixed={"p[0]": 0.25})
    np.testing.assert_allclose(fit.estimates["p"], [0.25, 0.25, 0.5])
    np.testing.assert_allclose(
        fit.standard_errors["p"], np.r_[0, 1, 1] * 0.75 * np.sqrt(2 / 9 / 90)
    )
    determined = ml.fit(categorical, COUNTS, fixed={"p": {0: 0.25, 1: 0.5}})
    np.testing.assert_allclose(determined.estimates["p"], [0.25, 0.5, 0.25])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fixed": {"p": {0: 0.7, 1: 0.5}}}, "'p'.*cannot belong"),
        ({"fixed": {"p[3]": 0.1}}, r"no parameter 'p\[3\]'"),
        ({"start": {"p": [0.5, 0.5, 0.5]}}, "sum to 1"),
        ({"start": {"p[0]": 0.5}}, "given whole"),
    ],
)
def test_values_that_a_simplex_rules_out(options, words):
    with pytest.raises(ml.ModelError, match=words):
        ml.fit(categorical, COUNTS, **options)


PAIRS = rng(0).multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 50)


def test_a_covariance_held_at_zero():
    model = ml.model(S=ml.covariance_matrix("y"))(
        lambda y, S: stats.multivariate_normal.logpdf(y, jnp.zeros(2), S)
    )
    fit = ml.fit(model, PAIRS * [1e-6, 1e8], fixed={"S[0,1]": 0})
    variances = np.diag((PAIRS**2).mean(axis=0) * [1e-12, 1e16])
    np.testing.assert_allclose(fit.estimates["S"], variances, rtol=1e-8)
    np.testing.assert_allclose(fit.standard_errors["S"], variances * np.sqrt(2 / 50), rtol=1e-6)


def test_a_correlation_matrix():
    model = ml.model(R=ml.correlation_matrix(2))(
        lambda y, R: stats.multivariate_normal.logpdf(y, jnp.zeros(2), R)
    )
    squares, cross = (PAIRS**2).sum(), PAIRS.prod(axis=1).sum()
    best = minimize_scalar(
        lambda r: 25 * np.log(1 - r**2) + (squares - 2 * r * cross) / (2 - 2 * r**2),
        bounds=(-0.99, 0.99),
        options={"xatol": 1e-9},
    )
    fit = ml.fit(model, PAIRS)
    np.testing.assert_allclose(fit.estimates["R"], [[1, best.x], [best.x, 1]], atol=1e-7)
    assert fit.standard_errors["R"][0, 0] == 0 and fit.n_parameters == 1


def test_a_held_coefficient_is_an_offset():
    x, z, y = rng(1).normal(size=(3, 30))
    fit = ml.fit(linear, {"y": y, "X": design(x, z)}, fixed={"beta[1]": 2})
    first, last = np.linalg.lstsq(design(z), y - 2 * x)[0]
    np.testing.assert_allclose(fit.estimates["beta"], [first, 2, last])
    assert fit.aic == pytest.approx(6 - 2 * fit.loglik) and fit.standard_errors["beta"][1] == 0


def test_everything_fixed():
    fit = ml.fit(normal, TREES, fixed={"mu": 122, "sigma": 20})
    assert fit.ok and fit.n_parameters == 0 and "fixed" in str(fit)
    assert fit.loglik == pytest.approx(-53.886049681104)


def test_a_users_own_constraint():
    class Cubed(ml.Constraint):
        def constrain(self, free):
            return jnp.exp(free[0]) ** 3

        def unconstrain(self, value):
            return np.log(value) / 3

        def bounds(self):
            return 0, np.inf

    fit = ml.fit(ml.model(mu=ml.real(), sigma=Cubed())(log_normal), TREES, start={"sigma": 5})
    assert_right(fit, *normal_truth(TREES))
    assert fit.confint()["sigma"] == pytest.approx(
        TREES.std() * np.exp(np.r_[-1, 1] * 1.959964 / np.sqrt(24))
    )
