"""Likelihoods of different things are refused, and those of the same thing are not."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from common import log_normal, rng
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy import stats

import mlefit as ml
from mlefit import distributions as ready

SIZES = rng(0).gamma(2, 3, 200)
COUNTS = rng(1).poisson(1.5, 200)
LIFE = 100 * rng(2).weibull(1.5, 200)
TRIAL = {"y": np.minimum(LIFE, 100), "died": LIFE < 100}
FLOORED = np.maximum(SIZES - 4, 0)
location_scale = ml.model(mu=ml.real(), sigma=ml.positive())
mean = ml.model(mu=ml.positive())


@location_scale
def bare_normal(y, mu, sigma):
    return -0.5 * ((y - mu) / sigma) ** 2 - jnp.log(sigma)


@mean
def own_poisson(y, mu):
    return y * jnp.log(mu) - mu - gammaln(y + 1)


@mean
def poisson_kernel(y, mu):
    return y * jnp.log(mu) - mu


@mean
def own_exponential(y, mu):
    return -y / mu - jnp.log(mu)


@mean
def own_survival(y, died, mu):
    return -y / mu - died * jnp.log(mu)


@location_scale
def own_tobit(y, mu, sigma):
    return jnp.where(y <= 0, jax.scipy.stats.norm.logcdf(0, mu, sigma), log_normal(y, mu, sigma))


def stored(fit):
    return ml.Fit.from_dict(json.loads(json.dumps(fit.to_dict(), allow_nan=False)))


def both_ways(*fits):
    return [fits, [stored(fit) for fit in fits]]


def test_a_missing_constant_is_put_back():
    fits = ml.fit(bare_normal, SIZES), ml.fit(ready.gamma, SIZES)
    expected = stats.norm.logpdf(SIZES, SIZES.mean(), SIZES.std()).sum()
    for pair in both_ways(*fits):
        with pytest.warns(ml.FitWarning, match="bare_normal integrates to 2.50663"):
            table = ml.compare(*pair)
        assert table.names == ("gamma", "bare_normal")
        assert_allclose(table.aic[1], 4 - 2 * expected)
    with pytest.warns(ml.FitWarning, match="constant"):
        test = ml.lr_test(ml.fit(ready.normal, SIZES, fixed={"mu": 6}), fits[0])
    assert_allclose(test.statistic, 200 * np.log(np.mean((SIZES - 6) ** 2) / SIZES.var()), 1e-4)


@pytest.mark.parametrize("scale", 10.0 ** rng(3).uniform(-12, 12, 3))
def test_constants_are_found_in_any_units(scale):
    x = rng(4).normal(size=200)
    data = {"y": scale * (1000 + x + SIZES), "x": x}
    with pytest.warns(ml.FitWarning, match="2.50663"):
        table = ml.compare(
            *(ml.regression(m, mu="x") for m in (bare_normal, ready.normal)), data=data
        )
    assert_allclose(table.differences, 0, atol=1e-4)


def test_only_exact_rows_lack_the_constant():
    bare = bare_normal.replace(log_cdf=ready.normal.log_cdf, log_survival=ready.normal.log_survival)
    for how, data in [({"event": "died"}, TRIAL), ({"right": 100}, LIFE)]:
        with pytest.warns(ml.FitWarning, match="2.50663"):
            table = ml.compare(*(ml.censored(m, **how) for m in (bare, ready.normal)), data=data)
        assert_allclose(table.differences, 0, atol=1e-4)


REFUSED = {
    "ready counts": (ready.poisson, ready.exponential, COUNTS, "probabilities against"),
    "own counts": (own_poisson, own_exponential, COUNTS, "probabilities against"),
    "an atom": (ml.hurdle(ready.exponential), ready.exponential, SIZES * (COUNTS > 0), "zeros"),
    "no factorial": (poisson_kernel, ready.negative_binomial, COUNTS, "whole densities"),
    "no Jacobian": (
        location_scale(lambda y, mu, sigma: log_normal(jnp.log(y), mu, sigma)),
        ready.gamma,
        SIZES,
        "whole densities",
    ),
    "an event": (ml.censored(ready.weibull, event="died"), ready.weibull, TRIAL, "censored rows"),
    "a limit": (ml.censored(ready.normal, right=100), ready.normal, LIFE, "censored rows"),
    "own censoring": (own_survival, ready.exponential, TRIAL, "censored"),
    "own limit": (own_tobit, ready.normal, FLOORED, "probability to some rows"),
    "other censoring": (
        ml.censored(ready.exponential, right=90),
        ml.censored(ready.exponential, event="died"),
        TRIAL,
        "another way",
    ),
}


@pytest.mark.filterwarnings("ignore:At a bound")
@pytest.mark.parametrize(("first", "second", "data", "reason"), REFUSED.values(), ids=REFUSED)
def test_refused(first, second, data, reason):
    for pair in both_ways(ml.fit(first, data), ml.fit(second, data)):
        for use in (ml.compare, ml.lr_test):
            with pytest.raises((ml.ModelError, ml.DataError), match=reason):
                use(*pair)


ACCEPTED = {
    "a sum": (own_poisson, ready.poisson, COUNTS),
    "an integral of whole numbers": (own_exponential, ready.exponential, COUNTS),
    "a support left unsaid": (own_exponential, ready.exponential, SIZES),
    "own censoring": (own_survival, ml.censored(ready.exponential, event="died"), TRIAL),
    "two ways to say one censoring": (
        ml.censored(ready.exponential, right=100),
        ml.censored(ready.exponential, event="died"),
        TRIAL,
    ),
    "own limit": (own_tobit, ml.censored(ready.normal, left=0), FLOORED),
    "zeros and ones": (
        ml.model(p=ml.unit_interval())(lambda y, p: y * jnp.log(p) + (1 - y) * jnp.log1p(-p)),
        ready.bernoulli,
        COUNTS > 1,
    ),
    "atoms": (ml.hurdle(own_exponential), ml.hurdle(ready.exponential), SIZES * (COUNTS > 0)),
}


@pytest.mark.parametrize(("first", "second", "data"), ACCEPTED.values(), ids=ACCEPTED)
def test_one_model_in_two_forms(first, second, data):
    for pair in both_ways(ml.fit(first, data), ml.fit(second, data)):
        table = ml.compare(*pair)
        assert_allclose(table.differences, 0, atol=1e-6)
        assert not table.notes


def test_restrictions_of_one_incomplete_density():
    fits = ml.fit(poisson_kernel, COUNTS, fixed={"mu": 1.4}), ml.fit(poisson_kernel, COUNTS)
    expected = 2 * np.diff(stats.poisson.logpmf(COUNTS, [[1.4], [COUNTS.mean()]]).sum(axis=1))
    for pair in both_ways(*fits):
        assert_allclose(ml.lr_test(*pair).statistic, expected)


def test_what_cannot_be_integrated_is_said_to_be_unchecked():
    joint = ml.joint_model(mu=ml.real(), sigma=ml.positive())(bare_normal.log_density)
    fits = ml.fit(joint, SIZES), ml.fit(ready.gamma, SIZES)
    table = ml.compare(*fits)
    assert "unchecked" in table.notes[0]
    assert_allclose(np.sort(table.aic), sorted(fit.aic for fit in fits))


def test_a_loop_as_long_as_the_response_ends():
    @mean
    def looping(y, mu):
        terms = jax.lax.fori_loop(0, y.astype(int), lambda k, total: total + jnp.log(k + 1.0), 0.0)
        return y * jnp.log(mu) - mu - terms

    assert not ml.compare(looping, ready.poisson, data=COUNTS).notes


def test_a_comparison_uses_the_density_as_it_was_fitted():
    known = {"constant": 0.0}
    fit = ml.fit(mean(lambda y, mu: own_exponential(y, mu) + known["constant"]), SIZES)
    known["constant"] = 1.0
    assert not ml.compare(fit, ml.fit(ready.exponential, SIZES)).notes


def test_dropped_rows():
    y, (a, b) = 1.0 * (COUNTS > 1), rng(5).normal(size=(2, 200))
    a[np.flatnonzero(y)[:5]] = b[np.flatnonzero(y)[5:10]] = np.nan
    data = {"y": y, "a": a, "b": b, "c": a**2}
    shuffled = {name: column[::-1] for name, column in data.items()}

    def fitted(formula, data):
        return ml.fit(ml.regression(ready.bernoulli, p=formula), data, missing="drop")

    for source in (data, shuffled):
        for first, second, same in both_ways(
            fitted("a", data), fitted("b", source), fitted("c", source)
        ):
            with pytest.raises(ml.DataError, match="different rows"):
                ml.compare(first, second)
            assert not ml.compare(first, same).notes


def test_a_fit_integrates_nothing_until_it_is_compared_or_stored(monkeypatch):
    calls = []
    monkeypatch.setattr(
        "mlefit._inference.comparison.masses.integrate", lambda *a, **k: calls.append(a)
    )
    fit = ml.fit(bare_normal, SIZES)
    assert str(fit) and not calls
    pickle.dumps(fit)
    assert calls


def test_clustered_rows_raise_the_penalty():
    cluster = np.arange(40).repeat(5)
    y = rng(6).normal(size=40)[cluster]
    fit = ml.fit(ready.normal, y, fixed={"sigma": 1}, cluster=cluster)
    trace = 5 * y[::5].var(ddof=1)
    for copy in (fit, stored(fit)):
        assert_allclose(ml.compare(copy).aic, 2 * trace - 2 * fit.loglik)


def test_a_hand_written_density_on_a_sparse_design():
    data = {"y": SIZES.repeat(5) + rng(7).normal(size=1000), "g": np.arange(1000) % 100}
    models = (ml.regression(m, mu="C(g)") for m in (bare_normal, ready.normal))
    with pytest.warns(ml.FitWarning, match="2.50663"):
        assert_allclose(ml.compare(*models, data=data).differences, 0, atol=1e-4)
