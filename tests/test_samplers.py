"""Samplers and quantiles that run with no compilation, against SciPy."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import random
from scipy import stats

import mlefit as ml
from mlefit import distributions as ready
from mlefit._backend.function import RowFunction

ROWS = 20_000


@pytest.fixture
def uncompiled(monkeypatch):
    def refuse(*_):
        raise AssertionError("compiled")

    monkeypatch.setattr(RowFunction, "_in_xla", refuse)


def drawn(sampler, seed=0):
    """Draws from a sampler whose parameter is 2.5, in two data sets."""
    model = ml.model(a=ml.real())(lambda y, a: -((y - a) ** 2)).replace(sampler=sampler)
    return ml.fit(model, np.tile([2.0, 3.0], ROWS // 4)).simulate(2, seed=seed)["y"].ravel()


def follows(values, law):
    low = law.cdf(values - 1) if hasattr(law, "pmf") else law.cdf(values)
    spread = np.random.default_rng(0).uniform(low, law.cdf(values))
    lags = (1, 8192, ROWS // 2)
    related = max(abs(np.corrcoef(spread[k:], spread[:-k])[0, 1]) for k in lags)
    return stats.kstest(spread, "uniform").pvalue > 1e-3 and related < 0.04


def sum_of_parts(key, a):
    keys = random.split(key, 3)
    parts = jax.vmap(random.gamma)(keys[:2], jnp.array([a, a]))
    return parts.sum() + random.gamma(random.fold_in(keys[2], 7), a, (2,)).sum()


def one_key_twice(key, a):
    first, second = random.split(key)
    small, large = random.gamma(second, a / 10), random.gamma(second, a)
    tails = jax.scipy.special.gammainc(jnp.array([a / 10, a]), jnp.array([small, large]))
    return jnp.where(random.bernoulli(first), *tails)


LAWS = {
    "uniform": (lambda key, a: random.uniform(key, minval=1, maxval=a), stats.uniform(1, 1.5)),
    "normal": (lambda key, a: random.normal(key, (4,)).sum(), stats.norm(0, 2)),
    "t": (lambda key, a: random.t(key, a), stats.t(2.5)),
    "beta": (lambda key, a: random.beta(key, a / 10, a), stats.beta(0.25, 2.5)),
    "log-gamma": (lambda key, a: random.loggamma(key, a / 100), stats.loggamma(0.025)),
    "split": (sum_of_parts, stats.gamma(10)),
    "one key twice": (one_key_twice, stats.uniform()),
    "poisson": (lambda key, a: random.poisson(key, a), stats.poisson(2.5)),
    "integers": (lambda key, a: random.randint(key, (), -2, 5), stats.randint(-2, 5)),
    "categorical": (
        lambda key, a: random.categorical(key, jnp.log(jnp.array([1.0, 2.0, 1.0]))),
        stats.binom(2, 0.5),
    ),
    "large counts": (lambda key, a: ready.poisson.sampler(key, a * 1e9), stats.poisson(2.5e9)),
    "binomial": (lambda key, a: ready.binomial.sampler(key, 90, 1 / a), stats.binom(90, 0.4)),
    "negative binomial": (
        lambda key, a: ready.negative_binomial.sampler(key, a, 0.4),
        stats.nbinom(2.5, 0.5),
    ),
    "beta-binomial": (
        lambda key, a: ready.beta_binomial.sampler(key, 12, 1 / a, 0.2),
        stats.betabinom(12, 2, 3),
    ),
    "truncated": (
        lambda key, a: ml.truncated(ready.normal, lower=2.0).sampler(key, mu=a, sigma=1.0),
        stats.truncnorm(-0.5, np.inf, 2.5),
    ),
}


@pytest.mark.parametrize("name", LAWS)
def test_draws_follow_their_law_independently(name, uncompiled):
    sampler, law = LAWS[name]
    assert follows(drawn(sampler), law)


@pytest.mark.parametrize(
    ("family", "law", "columns"),
    [
        ("binomial", stats.binom(12, 0.3), {"trials": np.full(ROWS, 12)}),
        ("beta_binomial", stats.betabinom(12, 2, 3), {"trials": np.full(ROWS, 12)}),
        ("bernoulli", stats.bernoulli(0.3), {}),
        ("poisson", stats.poisson(30), {}),
        ("negative_binomial", stats.nbinom(2, 0.3), {}),
        ("gamma", stats.gamma(0.5, scale=3), {}),
        ("beta", stats.beta(0.5, 3), {}),
        ("student_t", stats.t(3, 1, 2), {}),
    ],
)
def test_a_ready_model_simulates_its_own_law(family, law, columns, uncompiled):
    # Evenly spaced quantiles put the estimates far closer to the law than a sample can tell.
    fit = ml.fit(getattr(ready, family), {"y": law.ppf((np.arange(ROWS) + 0.5) / ROWS), **columns})
    assert follows(fit.simulate()["y"], law)


def test_a_key_and_a_seed_repeat_their_draws(uncompiled):
    def twice(key, a):
        return sum_of_parts(key, a) - sum_of_parts(key, a) + random.normal(key) - random.normal(key)

    assert not drawn(twice).any()
    assert np.array_equal(drawn(sum_of_parts, 3), drawn(sum_of_parts, 3))
    assert not np.isin(drawn(sum_of_parts, 3), drawn(sum_of_parts, 4)).any()


def test_a_sampler_with_a_loop_of_its_own_still_works():
    def by_rejection(key, a):
        def again(state):
            key, use = random.split(state[0])
            return key, random.normal(use)

        start = jax.lax.while_loop(lambda state: state[1] < 0, again, (key, -1.0))[1]
        return start + 0 * ready.poisson.sampler(key, a)

    assert follows(drawn(by_rejection), stats.halfnorm())


def test_a_key_of_the_users_own_keeps_its_numbers():
    values = drawn(lambda key, a: random.normal(random.key(5)))
    np.testing.assert_allclose(values, float(random.normal(random.key(5))), rtol=1e-14)


@pytest.mark.parametrize("probability", [1e-9, 0.3, 0.999])
@pytest.mark.parametrize("family", ["gamma", "student_t", "poisson"])
def test_quantiles_that_need_a_search(family, probability, uncompiled):
    rng, x = np.random.default_rng(1), np.linspace(-3, 6, 300)
    varied, law = {
        "gamma": ("shape", lambda shape, scale: stats.gamma(shape, scale=scale)),
        "student_t": ("loc", lambda loc, scale, df: stats.t(df, loc, scale)),
        "poisson": ("mu", lambda mu: stats.poisson(mu)),
    }[family]
    y = x + rng.standard_t(3, 300) if family == "student_t" else rng.gamma(np.exp(x / 2))
    y = rng.poisson(np.exp(x)) if family == "poisson" else y
    fit = ml.fit(ml.regression(getattr(ready, family), **{varied: "x"}), {"y": y, "x": x})

    def quantiles(values):
        linear = values[0] + values[1] * x
        return law(linear if varied == "loc" else np.exp(linear), *values[2:]).ppf(probability)

    values = np.concatenate([np.ravel(value) for value in fit.estimates.values()])
    found = fit.predict(quantile=probability)
    np.testing.assert_allclose(found.estimates["quantile"], quantiles(values), rtol=1e-9)
    if family != "poisson":
        moves = 1e-6 * np.eye(len(values))
        slopes = np.transpose([quantiles(values + h) - quantiles(values - h) for h in moves]) / 2e-6
        errors = np.sqrt((slopes @ fit.covariance * slopes).sum(axis=1))
        np.testing.assert_allclose(found.standard_errors["quantile"], errors, rtol=1e-5)


@pytest.mark.parametrize("name", ["erf", "erfc", "erf_inv", "tanh", "asin", "atanh", "atan2"])
def test_slopes_that_jax_writes_with_helpers_of_its_own(name, uncompiled):
    def function(mu):
        return getattr(jax.lax, name)(*[mu, 0.7][: 1 + (name == "atan2")])

    fit = ml.fit(ready.normal, np.array([0.1, 0.3, 0.8]))
    expected = abs(jax.grad(function)(0.4)) * fit.standard_errors["mu"]
    found = fit.predict(function=function).standard_errors["prediction"]
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("shape", [0.004, 0.02, 3.0, 190.0, 5e4])
def test_gamma_residuals_keep_their_digits_in_both_tails(shape, uncompiled):
    y = shape * np.exp(np.linspace(-30, 7, 40) / np.sqrt(1 + shape))
    fit = ml.fit(ready.gamma, y, fixed={"shape": shape, "scale": 1.0})
    for value, residual in zip(y, fit.residuals()):
        ends = (0, value) if residual < 0 else (value, mpmath.inf)
        tail = mpmath.log(mpmath.gammainc(shape, *ends, regularized=True))
        assert stats.norm.logsf(abs(residual)) == pytest.approx(float(tail), rel=1e-10)
