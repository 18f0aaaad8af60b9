"""Awkward but well-posed problems are fitted right, with no start and no false alarm."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.stats
import statsmodels.api as sm
from common import (
    TREES,
    assert_right,
    design,
    linear,
    log_normal,
    logit,
    normal,
    normal_truth,
    poisson,
    rng,
    two_normals,
    weibull,
    weibull_truth,
)
from jax.scipy import stats
from scipy.optimize import minimize

import mlefit as ml


@ml.model(mu=ml.real(), sigma=ml.positive())
def textbook_normal(y, mu, sigma):
    return jnp.log(jnp.exp(-0.5 * (y - mu) ** 2 / sigma**2) / jnp.sqrt(2 * jnp.pi * sigma**2))


@pytest.mark.parametrize("model", [normal, textbook_normal], ids=["logged", "underflowing"])
@pytest.mark.parametrize(
    ("shift", "unit"), [(0, 1e-19), (0, 1e15), (1.7e9, 1), (-5e4, 1e-3), (1e13, 1)]
)
def test_units_and_offsets(model, shift, unit):
    y = shift + unit * TREES
    assert_right(ml.fit(model, y), *normal_truth(y), within=1e-3)


def test_an_offset_that_leaves_few_digits():
    y = 1e15 + TREES
    assert_right(ml.fit(normal, y), *normal_truth(y), within=0.021, rtol=1e-3)


@pytest.mark.parametrize("seed", range(8))
def test_weibull_at_any_scale_and_shape(seed):
    g = rng(seed)
    y = g.weibull(10 ** g.uniform(-0.7, 1.8), g.integers(3, 200)) * 10 ** g.uniform(-19, 15)
    assert_right(ml.fit(weibull, y), *weibull_truth(y))


def exact_least_squares(X, y):
    with mpmath.workdps(80):
        A, b = mpmath.matrix(X.tolist()), mpmath.matrix(y.tolist())
        inverse = (A.T * A) ** -1
        beta = inverse * A.T * b
        variance = mpmath.norm(b - A * beta) ** 2 / len(y)
        errors = [float(mpmath.sqrt(variance * inverse[i, i])) for i in range(X.shape[1])]
        return {"beta": [float(x) for x in beta]}, {"beta": errors}


YEARS, SECONDS = np.arange(1990.0, 2026), 1.7e9 + np.arange(36.0)


@pytest.mark.parametrize(
    "X",
    [
        design(YEARS, YEARS**2),
        design(YEARS, YEARS**2, YEARS**3),
        design(SECONDS),
        design(SECONDS * 1e6),
        design(YEARS * 1e-19, np.sin(YEARS) * 1e15),
        design(np.sin(YEARS), np.sin(YEARS) + 1e-7 * np.cos(YEARS)),
    ],
    ids=["quadratic", "cubic", "timestamps", "microseconds", "units", "nearly collinear"],
)
def test_ill_conditioned_designs(X):
    y = 0.02 * (YEARS - 2000) ** 2 + rng(1).normal(size=36)
    assert_right(ml.fit(linear, {"y": y, "X": X}), *exact_least_squares(X, y), 1e-3, 1e-4)


@pytest.mark.parametrize(("model", "family"), [(logit, sm.Logit), (poisson, sm.Poisson)])
@pytest.mark.parametrize(("shift", "unit"), [(1.7e9, 30), (0, 1e12), (0, 1e-12)])
def test_a_slope_does_not_depend_on_its_columns_units(model, family, shift, unit):
    g = rng(4)
    x = g.normal(size=200)
    y = (g.random(200) < 1 / (1 + np.exp(-x))) * 1.0
    fit, reference = (
        ml.fit(model, {"y": y, "X": design(shift + unit * x)}),
        family(y, design(x)).fit(disp=0),
    )
    assert fit.ok
    assert fit.estimates["beta"][1] * unit == pytest.approx(reference.params[1], rel=1e-4)
    assert fit.standard_errors["beta"][1] * unit == pytest.approx(reference.bse[1], rel=1e-4)


def test_a_tiny_probability():
    model = ml.model(p=ml.unit_interval())(lambda k, n, p: k * jnp.log(p) + (n - k) * jnp.log1p(-p))
    fit = ml.fit(model, {"k": [1, 0, 2], "n": [1e12] * 3})
    assert_right(fit, {"p": 1e-12}, {"p": np.sqrt(3) / 3e12})


def test_an_interior_maximum_a_hair_from_its_bound():
    model = ml.model(mu=ml.positive())(lambda y, mu: log_normal(y, mu, 1.0))
    assert_right(ml.fit(model, [-1.0, 1.02]), {"mu": 0.01}, {"mu": np.sqrt(0.5)}, rtol=1e-4)


def test_a_scale_declared_real():
    fit = ml.fit(ml.model(mu=ml.real(), sigma=ml.real())(log_normal), TREES * 1e-7)
    assert_right(fit, *normal_truth(TREES * 1e-7))


@pytest.mark.parametrize(
    "start", [{"mu": 1e9, "sigma": 1e-9}, {"mu": -1e6, "sigma": 1e30}, {"sigma": 1e-50}]
)
@pytest.mark.parametrize("model", [normal, textbook_normal], ids=["logged", "underflowing"])
def test_absurd_starts(model, start):
    assert_right(ml.fit(model, TREES, start=start), *normal_truth(TREES))


@ml.model(mu=ml.real(), sigma=ml.positive(), xi=ml.real())
def gev(y, mu, sigma, xi):
    t = 1 + xi * (y - mu) / sigma
    return -jnp.log(sigma) - (1 + 1 / xi) * jnp.log(t) - t ** (-1 / xi)


@pytest.mark.parametrize(
    ("xi", "n", "unit"),
    [
        (-0.4, 60, 1),
        (0.02, 300, 1e6),
        (0.8, 90, 1e-8),
        (-0.3, 20_000, 1),
        (-0.2, 300, 1e-13),
        (0.1, 70, 1e-18),
        (-0.03, 250, 1e13),
    ],
)
def test_a_support_that_moves(xi, n, unit):
    y = scipy.stats.genextreme.rvs(-xi, 40, 3, n, random_state=1)
    reference = scipy.stats.genextreme.fit(y, -xi, loc=40, scale=3)
    fit = ml.fit(gev, y * unit)
    assert fit.ok
    assert fit.estimates["xi"] == pytest.approx(-reference[0], abs=1e-3)
    assert (
        fit.loglik + n * np.log(unit) >= scipy.stats.genextreme.logpdf(y, *reference).sum() - 1e-7
    )


def test_a_regular_maximum_is_preferred_to_the_spike_at_a_threshold():
    @ml.model(threshold=ml.real(), shape=ml.positive(), scale=ml.positive())
    def shifted(y, threshold, shape, scale):
        return weibull(y - threshold, shape, scale)

    y = 1000 + 7 * rng(2).weibull(2.5, 60)
    shape, threshold, scale = scipy.stats.weibull_min.fit(y, 2.5, loc=1000, scale=7)
    fit = ml.fit(shifted, y)
    assert fit.ok
    expected = {"threshold": threshold, "shape": shape, "scale": scale}
    assert fit.estimates == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("seed", "shift", "unit"), [(0, 0, 1), (1, 1e6, 1), (2, 0, 1e-9)])
def test_mixtures(seed, shift, unit):
    g = rng(seed)
    y = np.r_[g.normal(0, 1, 140), g.normal(5, 0.7, 60)]
    reference = minimize(
        lambda p: (
            -np.log(
                p[0] * scipy.stats.norm.pdf(y, p[1], p[2])
                + (1 - p[0]) * scipy.stats.norm.pdf(y, p[3], p[4])
            ).sum()
        ),
        [0.7, 0, 1, 5, 0.7],
        method="Nelder-Mead",
        options={"fatol": 1e-9, "xatol": 1e-7, "maxiter": 5000},
    )
    fit = ml.fit(two_normals, shift + unit * y)
    assert fit.ok
    assert fit.loglik + 200 * np.log(unit) == pytest.approx(-reference.fun, abs=1e-5)


def test_a_start_on_a_saddle_is_left():
    g = rng(0)
    y = np.r_[g.normal(0, 1, 50), g.normal(6, 1, 50)]
    fit = ml.fit(two_normals, y, start={"w": 0.5, "mu": y.mean(), "sigma": y.std()})
    np.testing.assert_allclose(
        np.sort(fit.estimates["mu"]), [y[:50].mean(), y[50:].mean()], atol=0.05
    )


def test_other_maxima_are_mentioned_and_a_start_is_a_hint():
    y = np.array([-0.3, 0.1, 0.4, 19.2, 19.9, 20.1, 20.6, 21.0])
    cauchy = ml.model(center=ml.real())(lambda y, center: stats.cauchy.logpdf(y, center))
    fit = ml.fit(cauchy, y)
    assert fit.estimates["center"] > 19 and "Other maxima" in str(fit)
    assert fit.other_maxima[0].estimates["center"] < 1
    hinted = ml.fit(cauchy, y, start={"center": 0})
    assert hinted.estimates["center"] > 19 and hinted.other_maxima[0].estimates["center"] < 1
    assert ml.fit(cauchy, y, start={"center": 0}, search=False).estimates["center"] < 1


def test_huber_loss_is_smooth_enough():
    @ml.model(m=ml.real())
    def huber(y, m):
        r = jnp.abs(y - m)
        return -jnp.where(r < 1.5, r**2 / 2, 1.5 * r - 1.125)

    y = rng(3).standard_t(3, 60)
    fit = ml.fit(huber, y)
    inside = (np.abs(y - fit.estimates["m"]) < 1.5).sum()
    assert fit.standard_errors["m"] == pytest.approx(inside**-0.5)


def test_box_cox_started_where_its_derivatives_vanish():
    @ml.model(power=ml.real(), mu=ml.real(), sigma=ml.positive())
    def box_cox(y, power, mu, sigma):
        z = jnp.where(power == 0, jnp.log(y), (y**power - 1) / power)
        return log_normal(z, mu, sigma) + (power - 1) * jnp.log(y)

    y = rng(0).gamma(3, 2, 200)
    fit = ml.fit(box_cox, y, start={"power": 0})
    assert fit.estimates["power"] == pytest.approx(scipy.stats.boxcox(y)[1], abs=1e-5)


def test_a_sharply_curved_valley():
    @ml.model(a=ml.real(), b=ml.real(), c=ml.real(), sigma=ml.positive())
    def power_law(y, x, a, b, c, sigma):
        return log_normal(y, a * (b + x) ** (-1 / c), sigma)

    x = np.linspace(7.4, 12.3, 150)
    for seed in range(3):
        y = -2523 * (46.7 + x) ** (-1 / 0.932) + rng(seed).normal(0, 0.0018, 150)
        start = {"a": -2000, "b": 50, "c": 0.8}
        fit = ml.fit(power_law, {"y": y, "x": x}, start=start)
        assert fit.ok and abs(fit.estimates["c"] - 0.932) < 4 * fit.standard_errors["c"]


@jax.custom_vjp
def reverse_only_square(x):
    return x**2


reverse_only_square.defvjp(lambda x: (x**2, x), lambda x, g: (2 * x * g,))


def looped_square(x):
    return jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * x), (0, 1.0))[1]


def called_back_square(x):
    return jax.pure_callback(np.square, jax.ShapeDtypeStruct((), float), x)


def overflowing_square(x):
    return jnp.where(x < 1e3, x**2, jnp.exp(jnp.exp(x + 10)))


@pytest.mark.parametrize("square", [reverse_only_square, looped_square, overflowing_square])
def test_whichever_mode_of_differentiation_works_is_used(square):
    model = ml.model(mu=ml.real(), sigma=ml.positive())(
        lambda y, mu, sigma: -square((y - mu) / sigma) / 2 - jnp.log(sigma)
    )
    fit = ml.fit(model, TREES, covariance="sandwich")
    assert fit.standard_errors["mu"] == pytest.approx(normal_truth(TREES)[1]["mu"])
    assert not fit.notes


def test_a_callback_is_differenced_and_says_so():
    model = ml.joint_model(mu=ml.real())(
        lambda y, mu: -called_back_square(y.mean() - mu) * len(y) / 800
    )
    fit = ml.fit(model, TREES)
    assert_right(fit, {"mu": TREES.mean()}, {"mu": 20 / np.sqrt(12)})
    assert "finite differences" in str(fit)


def test_a_derivative_that_jax_lacks():
    @ml.model(shape=ml.positive(), scale=ml.positive())
    def censored_gamma(y, shape, scale):
        tail = stats.gamma.logsf(8.0, shape, scale=scale)
        return jnp.where(y < 8, stats.gamma.logpdf(y, shape, scale=scale), tail)

    fit = ml.fit(censored_gamma, rng(15).gamma(2, 3, 200))
    expected = {"shape": 1.89368157, "scale": 3.24827174}
    assert_right(fit, expected, {"shape": 0.2045803, "scale": 0.4421275})
    assert "ml.special" in fit.notes[0]


def test_rows_whose_derivative_is_nan_in_every_mode_are_named_and_survived():
    @ml.model(shape=ml.positive(), scale=ml.positive())
    def survival(y, event, shape, scale):
        return jnp.where(event, weibull(y, shape, scale), -(jnp.expm1(y / scale) ** shape))

    y = rng(0).weibull(0.7, 50)
    data = {"y": np.r_[y, 0], "event": np.arange(51) < 50}
    fit = ml.fit(survival, data)
    assert_right(fit, *weibull_truth(y))
    assert "row 50" in fit.notes[0] and "`pow`" in fit.notes[0]
    robust = ml.fit(weibull, y, covariance="sandwich").standard_errors
    assert fit.with_covariance("sandwich").standard_errors == pytest.approx(robust, rel=1e-5)


def test_a_sum_that_jax_can_miscompile():
    model = ml.model(a=ml.real())(
        lambda y, a: jnp.log1p(y * jnp.tanh(a)) + jnp.log1p(-y * jnp.tanh(a))
    )
    y = rng(0).random(70_000)
    expected = np.log1p(-((y * np.tanh(0.5)) ** 2)).sum()
    assert ml.loglik(model, y, {"a": 0.5}) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_units_order_and_weights_change_a_fit_only_as_theory_says(seed):
    g = rng(seed)
    y, counts, unit = g.weibull(2, 40), g.integers(0, 4, 40), 10 ** g.uniform(-19, 15)
    repeated = ml.fit(weibull, y.repeat(counts))
    known = repeated.estimates, repeated.standard_errors
    weighted = ml.fit(weibull, y, weights=counts)
    assert_right(weighted, *known, within=1e-6)
    assert (weighted.loglik, weighted.bic) == pytest.approx((repeated.loglik, repeated.bic))
    assert_right(ml.fit(weibull, g.permutation(y.repeat(counts))), *known, within=1e-6)
    rescaled = ml.fit(weibull, y * unit, weights=counts)
    assert_right(rescaled, *({**d, "scale": d["scale"] * unit} for d in known), within=1e-6)
    assert rescaled.loglik == pytest.approx(repeated.loglik - counts.sum() * np.log(unit))
