"""Tests whose null is on a bound, leaves a parameter without effect, or has aliased columns."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from common import log_normal, rng
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy import optimize, stats
from test_comparability import both_ways

import mlefit as ml
from mlefit import distributions as ready
from mlefit._inference.hypotheses.chi_bar import mixture_weights

X = rng(0).uniform(-1, 1, 150)
NOISE = rng(1).normal(size=150)
COUNTS = {"y": rng(2).negative_binomial(8, 0.75, 150), "x": X}


def quiet(*args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ml.FitWarning)
        return ml.fit(*args, **options)


def assert_mixture(test, weights):
    dfs = test.df - np.arange(len(weights))[::-1]
    tails = [stats.chi2.sf(test.statistic, df) if df else 0 for df in dfs]
    assert test.distribution == "chi-bar-square" and test.statistic > 0.01
    assert_allclose(test.p_value, np.dot(weights, tails), 1e-5)


@ml.model(mu=ml.positive(), size=ml.positive())
def own_negative_binomial(y, mu, size):
    choose = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
    return choose + size * jnp.log(size / (size + mu)) + y * jnp.log(mu / (size + mu))


with_slope = ml.regression(own_negative_binomial, mu="x")
ON_A_BOUND = {
    "fixed": (ready.negative_binomial, {"dispersion": 0}, ready.negative_binomial, COUNTS),
    "another model": (ready.poisson, None, ready.negative_binomial, COUNTS),
    "at infinity": (ready.poisson, None, own_negative_binomial, COUNTS),
    "with a slope": (ready.poisson, None, with_slope, COUNTS),
    "extra zeros": (ready.poisson, None, ml.zero_inflated(ready.poisson), COUNTS),
    "tails": (ready.normal, None, ready.student_t, rng(3).standard_t(8, 150)),
}


@pytest.mark.parametrize(("small", "fixed", "large", "data"), ON_A_BOUND.values(), ids=ON_A_BOUND)
def test_a_null_on_one_bound(small, fixed, large, data):
    for pair in both_ways(ml.fit(small, data, fixed=fixed), ml.fit(large, data)):
        assert_mixture(ml.lr_test(*pair), [0.5, 0.5])


def test_a_null_inside_the_range_is_regular():
    y = rng(4).gamma(1.2, 1, 150)
    nulls = ml.fit(ready.exponential, y), ml.fit(own_negative_binomial, COUNTS)
    fulls = ml.fit(ready.gamma, y), ml.fit(with_slope, COUNTS)
    for test in map(ml.lr_test, nulls, fulls):
        assert test.p_value == pytest.approx(stats.chi2.sf(test.statistic, 1)) and not test.notes


def test_an_estimate_on_the_nulls_bound_is_no_evidence():
    y = rng(5).binomial(6, 0.5, 150)
    null = ml.fit(ready.negative_binomial, y, fixed={"dispersion": 0})
    full = quiet(ready.negative_binomial, y)
    for test in (
        ml.lr_test(null, full),
        ml.lr_test(ml.fit(ready.poisson, y), full),
        ml.score_test(null),
    ):
        assert test.p_value == 1


@pytest.mark.parametrize(("sign", "effects"), [(1, [0.2, 0.1]), (1, [0.5, -0.2]), (-1, [0.3, 0.2])])
def test_two_bounds_with_correlated_estimates(sign, effects):
    design = np.c_[X, X + rng(6).normal(0, 0.5, 150)]
    y = design @ effects + 0.5 * NOISE
    second = ml.positive() if sign > 0 else ml.interval(-np.inf, 0)
    model = ml.model(a=ml.positive(), b=second)(
        lambda y, u, v, a, b: log_normal(y, a * u + sign * b * v, 0.5)
    )
    data = {"y": y, "u": design[:, 0], "v": design[:, 1]}
    null, full = ml.fit(model, data, fixed={"a": 0, "b": 0}), quiet(model, data)
    (first, cross), (_, last) = np.linalg.inv(design.T @ design)
    none = np.arccos(cross / np.sqrt(first * last)) / (2 * np.pi)
    for test in (*(ml.lr_test(*pair) for pair in both_ways(null, full)), ml.score_test(null)):
        assert_allclose(test.statistic, 4 * (y @ y - optimize.nnls(design, y)[1] ** 2), 1e-6)
        assert_mixture(test, [none, 0.5, 0.5 - none])


@pytest.mark.parametrize("size", [3, 4])
def test_weights_against_simulated_projections(size):
    root = rng(size).normal(size=(size + 2, size))
    draws = rng(0).normal(size=(10_000, size + 2))
    inside = [(optimize.nnls(root, draw)[0] > 0).sum() for draw in draws]
    weights = mixture_weights(np.linalg.inv(root.T @ root))
    assert_allclose(weights, np.bincount(inside, minlength=size + 1) / 10_000, atol=0.015)


def bump(height):
    return ml.model(level=ml.real(), height=height, place=ml.interval(-1, 1))(
        lambda y, x, level, height, place: log_normal(
            y, level + height * jnp.exp(-50 * (x - place) ** 2), 1.0
        )
    )


@ml.model(level=ml.real(), a=ml.real(), b=ml.real(), speed=ml.interval(3, 9))
def wave(y, x, level, a, b, speed):
    return log_normal(y, level + a * jnp.sin(speed * x) + b * jnp.cos(speed * x), 1.0)


@ml.model(before=ml.real(), after=ml.real(), place=ml.interval(-0.8, 0.8))
def change(y, x, before, after, place):
    return log_normal(y, jnp.where(x < place, before, after), 1.0)


@ml.model(w=ml.unit_interval(), means=ml.real(2))
def own_mixture(y, w, means):
    first, second = log_normal(y, means, 1.0)
    return jnp.logaddexp(jnp.log(w) + first, jnp.log1p(-w) + second)


level = ml.model(mu=ml.real())(lambda y, mu: log_normal(y, mu, 1.0))
FLAT = {"y": NOISE, "x": X}
signal, dip = bump(ml.positive()), bump(ml.real())
LOST = {
    "on a bound": (signal, {"height": 0}, signal, FLAT),
    "inside the range": (dip, {"height": 0}, dip, FLAT),
    "with the place fixed too": (dip, {"height": 0, "place": 0.3}, dip, FLAT),
    "another model, on a bound": (level, None, signal, FLAT),
    "another model, inside": (level, None, dip, FLAT),
    "two amplitudes": (level, None, wave, FLAT),
    "a component": (ready.poisson, None, ml.mixture(ready.poisson, 2), COUNTS),
    "a change of level": (level, None, change, FLAT),
    "components far apart": (level, None, own_mixture, NOISE + 15 * (X > 0)),
    "a formula for extra zeros": (
        ready.poisson,
        None,
        ml.regression(ml.zero_inflated(ready.poisson), zero_probability="x"),
        COUNTS,
    ),
}


@pytest.mark.parametrize(("small", "fixed", "large", "data"), LOST.values(), ids=LOST)
def test_a_parameter_without_effect_leaves_no_p_value(small, fixed, large, data):
    null, full = quiet(small, data, fixed=fixed), quiet(large, data)
    for pair in both_ways(null, full):
        with pytest.warns(ml.FitWarning, match="without effect") as caught:
            test = ml.lr_test(*pair)
        assert np.isnan(test.p_value) and "halve" not in str(caught[0].message) + str(test)
        assert_allclose(test.statistic, 2 * (full.loglik - null.loglik), atol=1e-3)
    if fixed:
        with pytest.raises(ml.ModelError, match="without effect"):
            ml.score_test(null)


def test_a_known_place_restores_the_p_value():
    data = {"y": NOISE + 0.5 * np.exp(-50 * X**2), "x": X}
    null, full = (ml.fit(signal, data, fixed={"place": 0} | held) for held in ({"height": 0}, {}))
    assert_mixture(ml.lr_test(null, full), [0.5, 0.5])
    assert_mixture(ml.lr_test(ml.fit(level, data), full), [0.5, 0.5])
    assert not ml.lr_test(ml.fit(dip, data, fixed={"place": 0}), ml.fit(dip, data)).notes


def test_aliased_columns_cost_no_degree_of_freedom():
    z = rng(7).normal(size=150)
    data = {"y": NOISE, "x": X, "twice": 2 * X, "z": z, "sum": X + z}
    model = ml.regression(level, mu="x + twice + z + sum")
    null = quiet(model, data, fixed={"mu[z]": 0, "mu[sum]": 0})
    squares = [np.linalg.lstsq(np.c_[X**0, X, z][:, :k], NOISE)[1][0] for k in (2, 3)]
    tests = [ml.lr_test(*pair) for pair in both_ways(null, quiet(model, data))]
    for test in (*tests, ml.score_test(null)):
        assert test.df == 1 and not test.notes
        assert_allclose(test.p_value, stats.chi2.sf(squares[0] - squares[1], 1), 1e-6)
    with pytest.raises(ml.ModelError, match="restrict nothing"):
        ml.score_test(quiet(model, data, fixed={"mu[twice]": 0}))


def test_fits_in_format_1_keep_their_p_value():
    fits = (ml.fit(ready.negative_binomial, COUNTS, fixed=f) for f in ({"dispersion": 0}, None))
    old = [ml.Fit.from_dict(fit.to_dict() | {"format": 1, "footing": None}) for fit in fits]
    with pytest.warns(ml.FitWarning, match="boundary in dispersion"):
        test = ml.lr_test(*old)
    assert test.p_value == pytest.approx(stats.chi2.sf(test.statistic, 1))
