"""Every ready distribution against SciPy, and its tails and limits against mpmath."""

import warnings
from dataclasses import dataclass, field

import jax
import mpmath as mp
import numpy as np
import pytest
from scipy import stats
from test_special import beta_tails, check_derivatives, gamma_tails, log_beta, quickly_compiled

import mlefit as ml
from mlefit import distributions
from mlefit._model.model import call_by_name


@dataclass
class Case:
    parameters: dict
    scipy: object  # the same distribution, frozen
    held: dict | None = None  # what scipy's own fit must hold fixed, if it has one
    columns: dict = field(default_factory=dict)


LOCATION = {"loc": 1.5, "scale": 2.0}
SIZE = {"shape": 1.7, "scale": 3.0}
AT_ZERO = {"floc": 0}
SHARES = [0.2, 0.5, 0.3]
CASES = {
    "normal": Case({"mu": 1.5, "sigma": 2.0}, stats.norm(1.5, 2), {}),
    "lognormal": Case({"mu": 1.0, "sigma": 0.5}, stats.lognorm(0.5, scale=np.e), AT_ZERO),
    "exponential": Case({"rate": 0.25}, stats.expon(scale=4), AT_ZERO),
    "gamma": Case(SIZE, stats.gamma(1.7, scale=3), AT_ZERO),
    "weibull": Case(SIZE, stats.weibull_min(1.7, scale=3), AT_ZERO),
    "beta": Case({"a": 0.8, "b": 3.0}, stats.beta(0.8, 3), {"floc": 0, "fscale": 1}),
    "student_t": Case(LOCATION | {"df": 3.5}, stats.t(3.5, 1.5, 2), {}),
    "cauchy": Case(LOCATION, stats.cauchy(1.5, 2), {}),
    "logistic": Case(LOCATION, stats.logistic(1.5, 2), {}),
    "laplace": Case(LOCATION, stats.laplace(1.5, 2), {}),
    "gumbel": Case(LOCATION, stats.gumbel_r(1.5, 2), {}),
    "gev": Case(LOCATION | {"shape": 0.2}, stats.genextreme(-0.2, 1.5, 2), {}),
    "generalized_pareto": Case({"scale": 2.0, "shape": -0.2}, stats.genpareto(-0.2, 0, 2), AT_ZERO),
    "log_logistic": Case({"shape": 4.5, "scale": 3.0}, stats.fisk(4.5, scale=3), AT_ZERO),
    "inverse_gaussian": Case({"mu": 2.0, "shape": 5.0}, stats.invgauss(0.4, scale=5), AT_ZERO),
    "generalized_gamma": Case(
        {"mu": 1.0, "sigma": 0.25, "q": -0.5}, stats.gengamma(4, -2, scale=2 * np.e), AT_ZERO
    ),
    "skew_normal": Case(LOCATION | {"shape": -2.5}, stats.skewnorm(-2.5, 1.5, 2), {}),
    "bernoulli": Case({"p": 0.3}, stats.bernoulli(0.3)),
    "binomial": Case({"p": 0.3}, stats.binom(50, 0.3), columns={"trials": 50.0}),
    "poisson": Case({"mu": 3.5}, stats.poisson(3.5)),
    "negative_binomial": Case({"mu": 12.0, "dispersion": 0.5}, stats.nbinom(2, 1 / 7)),
    "beta_binomial": Case(
        {"p": 0.3, "dispersion": 0.1}, stats.betabinom(40, 3, 7), columns={"trials": 40.0}
    ),
    "categorical": Case({"p": np.array(SHARES)}, stats.rv_discrete(values=([0, 1, 2], SHARES))),
}
LEVELS = np.array([1e-9, 0.013, 0.31, 0.55, 0.93, 1 - 2**-20])


def by_row(model, rule, values, **columns):
    """A rule over rows. A column called `first` is its positional argument."""

    def one(row):
        first = [row.pop("first")] if "first" in row else []
        return call_by_name(getattr(model, rule), values | row, *first)

    return np.array(quickly_compiled(jax.vmap(one))(columns))


def draw(model, values, count, **columns):
    keys = jax.random.split(jax.random.key(1), count)
    return by_row(model, "sampler", values, first=keys, **columns)


def scipy_log_density(frozen, y):
    return frozen.logpmf(y) if hasattr(frozen, "logpmf") else frozen.logpdf(y)


def test_the_table_covers_every_distribution():
    assert {*CASES, "von_mises", "multivariate_normal"} == set(distributions.__all__)


@pytest.mark.parametrize("name", CASES)
def test_density_tails_and_quantiles_match_scipy(name):
    model, case = getattr(distributions, name), CASES[name]
    quantiles = case.scipy.ppf(LEVELS)
    y = np.r_[quantiles, -30, -0.5, 0.5, 1.5, 60]  # these leave each bounded support

    @quickly_compiled
    @jax.vmap
    def rules(y, level):
        row = case.parameters | case.columns | {"y": y}
        tails = call_by_name(model.log_cdf, row), call_by_name(model.log_survival, row)
        return model(**row), *tails, call_by_name(model.quantile, row, level)

    density, below, above, found = map(np.array, rules(y, np.resize(LEVELS, len(y))))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(density, scipy_log_density(case.scipy, y), rtol=1e-10)
        whole = np.floor(y) if model.discrete else y
        np.testing.assert_allclose(np.exp(below), case.scipy.cdf(whole), rtol=1e-9, atol=1e-300)
        np.testing.assert_allclose(np.exp(above), case.scipy.sf(whole), rtol=1e-9, atol=1e-13)
    np.testing.assert_allclose(found[: len(LEVELS)], quantiles, rtol=1e-9)


@pytest.mark.parametrize("name", CASES)
def test_fit_recovers_the_sampler_and_reaches_scipy(name):
    model, case = getattr(distributions, name), CASES[name]
    y = draw(model, case.parameters | case.columns, 1000)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if name == "laplace" else "error", ml.FitWarning)
        fit = ml.fit(model, {"y": y} | case.columns)
    for parameter, truth in case.parameters.items():
        error = 2 / np.sqrt(1000) if name == "laplace" else fit.standard_errors[parameter]
        assert np.all(np.abs(fit.estimates[parameter] - truth) < 4 * error)
    rival = case.scipy
    if case.held is not None:
        with np.errstate(all="ignore"):
            rival = rival.dist(*rival.dist.fit(y, **case.held))
    assert fit.loglik >= scipy_log_density(rival, y).sum() - 1e-8


@pytest.mark.parametrize("name", CASES)
def test_moments_match_scipy(name):
    model, case = getattr(distributions, name), CASES[name]
    rules = model.mean, model.variance
    found = [call_by_name(rule, case.parameters | case.columns) for rule in rules]
    np.testing.assert_allclose(found, case.scipy.stats(), rtol=1e-10)


@pytest.mark.parametrize("shape", [-0.3, -0.019, 0.0, 1e-9, 0.011, 0.45])
def test_the_gev_moments_pass_smoothly_through_zero(shape):
    with mp.workdps(60):
        k = mp.mpf(shape or 1e-20)
        first, second = mp.gamma(1 - k), mp.gamma(1 - 2 * k)
        expected = [float((first - 1) / k), float((second - first**2) / k**2)]
    found = distributions.gev.mean(0.0, 1.0, shape), distributions.gev.variance(1.0, shape)
    np.testing.assert_allclose(found, expected, rtol=1e-10)


@quickly_compiled
def generalized_gamma_slopes(q):
    def tail(q):
        return distributions.generalized_gamma.log_survival(np.exp(0.7), 0.0, 1.0, q)

    return tail(q), jax.jacfwd(tail)(q), jax.jacfwd(jax.jacfwd(tail))(q)


@pytest.mark.parametrize("q", [-0.021, -0.019, 0.0, 1e-6, 0.005, 2.0])
def test_the_generalized_gamma_passes_smoothly_through_the_lognormal(q):
    def log_density(w, q):
        shape = q**-2
        kernel = shape * (mp.log(shape) + q * w - mp.exp(q * w))
        return mp.log(abs(q)) + kernel - mp.loggamma(shape)

    def log_survival(q):
        return mp.log(mp.quad(lambda w: mp.exp(log_density(w, q)), [0.7, 2, 5, 14]))

    with mp.workdps(70):
        at, step = mp.mpf(q or 1e-14), mp.mpf(1e-8)
        low, middle, high = (log_survival(at + k * step) for k in (-1, 0, 1))
        expected = middle, (high - low) / (2 * step), (high - 2 * middle + low) / step**2
        density = log_density(0.7, at) - 0.7
    found = generalized_gamma_slopes(q)
    np.testing.assert_allclose(found, np.array(expected, dtype=float), rtol=1e-6)
    found = distributions.generalized_gamma(np.exp(0.7), 0.0, 1.0, q)
    assert found == pytest.approx(float(density), rel=1e-12)


@pytest.mark.parametrize("shape", [4.0, 50.0])
def test_the_skew_normals_light_tail(shape):
    """SciPy's has only eight digits there."""
    z = np.array([-5 / shape, -0.01, 0.02])
    with mp.workdps(25):
        ends = [sorted({*(end - np.geomspace(1e-3, 20, 12)), min(end, 0), end}) for end in z]
        masses = [mp.quad(lambda t: 2 * mp.npdf(t) * mp.ncdf(shape * t), own) for own in ends]
    found = distributions.skew_normal.log_cdf(z, 0.0, 1.0, shape)
    np.testing.assert_allclose(found, np.log(np.array(masses, dtype=float)), rtol=1e-11)


def test_the_von_mises_finds_a_direction_near_the_cut():
    y = np.angle(np.exp(1j * stats.vonmises(2.5, 3.0).rvs(400, random_state=0)))
    fit, law = ml.fit(distributions.von_mises, y), stats.vonmises(*stats.vonmises.fit(y, fscale=1))
    assert fit.ok and not fit.other_maxima and fit.loglik == pytest.approx(law.logpdf(y).sum())
    expected = law.cdf(y[:5]) - law.cdf(-np.pi)
    np.testing.assert_allclose(fit.predict(y[:5], "cdf").estimates["cdf"], expected, rtol=1e-6)
    assert stats.ks_2samp(fit.simulate(5)["y"].ravel(), y).pvalue > 0.01
    with pytest.raises(ml.ModelError, match="mean direction"):
        fit.predict(y[:5], "mean")


def test_angles_must_be_in_one_turn():
    with pytest.raises(ml.DataError, match="row 1 .*radians from -pi to pi"):
        ml.fit(distributions.von_mises, [1.0, 270.0, 2.0])


def test_multivariate_normal_reaches_the_closed_form():
    truth = {"mu": np.array([1.0, -200.0]), "covariance": np.array([[2.0, 30.0], [30.0, 900.0]])}
    y = draw(distributions.multivariate_normal, truth, 1000)
    fit = ml.fit(distributions.multivariate_normal, y)
    mean, covariance = y.mean(axis=0), np.cov(y.T, ddof=0)
    np.testing.assert_allclose(fit.estimates["covariance"], covariance, rtol=1e-7)
    assert fit.loglik == pytest.approx(stats.multivariate_normal(mean, covariance).logpdf(y).sum())
    for name, value in truth.items():
        assert np.all(np.abs(fit.estimates[name] - value) < 4 * fit.standard_errors[name])


def test_poisson_sampler_has_the_right_distribution_at_any_mean():
    means, count = np.array([0.2, 9.9, 10.1, 300, 1e12]), 20_000
    draws = draw(distributions.poisson, {}, 5 * count, mu=np.repeat(means, count))
    jitter = np.random.default_rng(0).random(count)
    for mean, y in zip(means, draws.reshape(5, count)):
        below, through = stats.poisson.cdf(y - 1, mean), stats.poisson.cdf(y, mean)
        assert stats.kstest(below + jitter * (through - below), "uniform").pvalue > 1e-3
        assert (y % 2).any()


def straightened(z, shape):
    return mp.log1p(shape * z) / shape if shape else z


def gev(y, loc, scale, shape):
    z = straightened((y - loc) / scale, shape)
    return -mp.log(scale) - (1 + shape) * z - mp.exp(-z)


def student_t(y, loc, scale, df):
    fall = (df + 1) / 2 * mp.log1p(((y - loc) / scale) ** 2 / df)
    return -log_beta(df / 2, 0.5) - mp.log(scale * mp.sqrt(df)) - fall


def student_t_log_cdf(y, loc, scale, df):
    z = (y - loc) / scale
    outer = mp.exp(beta_tails(df / 2, mp.mpf(0.5), df / (df + z**2))[0]) / 2 if z else mp.mpf(0.5)
    return mp.log(outer) if z < 0 else mp.log1p(-outer)


def negative_binomial(y, mu, dispersion):
    size = 1 / dispersion
    ways = mp.loggamma(y + size) - mp.loggamma(size) - mp.loggamma(y + 1)
    return ways + y * mp.log(mu / (mu + size)) - size * mp.log1p(mu / size)


def beta_binomial(y, p, dispersion):
    a, b = p / dispersion, (1 - p) / dispersion
    return mp.log(mp.binomial(40, y)) + log_beta(y + a, 40 - y + b) - log_beta(a, b)


GEV_POINTS = [(3, 1, 2, 0), (3, 1, 2, 1e-9), (-4, 1, 2, -1e-3), (1e5, 1, 2, 0.3), (4.9, 1, 2, -0.5)]
# A response, then the parameters.
TAILS = [
    ("gev", "log_density", gev, GEV_POINTS),
    (
        "gev",
        "log_survival",
        lambda y, loc, scale, shape: mp.log(
            -mp.expm1(-mp.exp(-straightened((y - loc) / scale, shape)))
        ),
        [*GEV_POINTS, (2000, 1, 2, 0)],
    ),
    (
        "generalized_pareto",
        "log_cdf",
        lambda y, scale, shape: mp.log1p(-mp.exp(-straightened(y / scale, shape))),
        [(1e-20, 2, 0.3), (3, 2, 0), (100, 2, 1e-7), (3.9, 2, -0.5)],
    ),
    (
        "student_t",
        "log_density",
        student_t,
        [(3, 1, 2, 0.2), (1e9, 1, 2, 4), (3, 1, 2, 20), (4, 1, 2, 1e6), (4, 1, 2, 1e15)],
    ),
    (
        "student_t",
        "log_cdf",
        student_t_log_cdf,
        [(1, 1, 2, 4), (1.0001, 1, 2, 4), (1.01, 1, 2, 4), (-1e9, 1, 2, 3), (30, 1, 2, 1e3)],
    ),
    (
        "negative_binomial",
        "log_density",
        negative_binomial,
        [(0, 3, 1e-12), (7, 3, 1e-16), (7, 3, 1e-6), (2, 500, 40), (1e9, 2e9, 0.3), (90, 1e-3, 2)],
    ),
    (
        "beta_binomial",
        "log_density",
        beta_binomial,
        [(7, 0.3, 1e-12), (0, 0.3, 0.1), (40, 1e-6, 50), (20, 0.99, 1e-3)],
    ),
    (
        "beta_binomial",
        "log_survival",
        lambda y, *at: mp.log(sum(mp.exp(beta_binomial(k, *at)) for k in range(int(y) + 1, 41))),
        [(7, 0.3, 1e-9), (38, 0.01, 0.001), (0, 0.9, 0.01)],
    ),
    (
        "poisson",
        "log_density",
        lambda y, mu: y * mp.log(mu) - mu - mp.loggamma(y + 1),
        [(0, 1e-30), (1, 700), (1e12, 1.000001e12)],
    ),
    (
        "gamma",
        "log_density",
        lambda y, shape, scale: (
            shape * mp.log(y / scale) - y / scale - mp.loggamma(shape) - mp.log(y)
        ),
        [(1e-30, 0.01, 2), (900, 2, 1.1), (1.00001, 2**33, 2**-33)],
    ),
    (
        "gamma",
        "log_survival",
        lambda y, shape, scale: gamma_tails(shape, y / scale)[1],
        [(1e-9, 2, 3), (8, 1.9, 3.2), (5000, 2.5, 3)],
    ),
    (
        "weibull",
        "log_cdf",
        lambda y, shape, scale: mp.log(-mp.expm1(-((y / scale) ** shape))),
        [(1e-200, 4, 2), (0.01, 1, 2), (3, 0.5, 2), (10, 2, 2)],
    ),
]


@pytest.mark.parametrize(
    ("name", "rule", "reference", "points"), TAILS, ids=[f"{t[0]}-{t[1]}" for t in TAILS]
)
def test_tails_and_limits_match_mpmath(name, rule, reference, points):
    model = getattr(distributions, name)

    def function(y, *parameters):
        row = dict(zip(model.parameters, parameters)) | {"y": y, "trials": 40.0}
        return call_by_name(getattr(model, rule), row)

    check_derivatives(function, reference, points, digits=160, constants=1)


def test_limits_are_reached_exactly():
    y = np.array([0.0, 1, 7])
    for rule, wanted in [("log_density", stats.poisson.logpmf), ("log_cdf", stats.poisson.logcdf)]:
        found = by_row(distributions.negative_binomial, rule, {"mu": 3.0, "dispersion": 0.0}, y=y)
        np.testing.assert_allclose(found, wanted(y, 3), rtol=1e-12)
    for rule, wanted in [("log_density", stats.norm.logpdf), ("log_survival", stats.norm.logsf)]:
        found = by_row(distributions.student_t, rule, LOCATION | {"df": np.inf}, y=y)
        np.testing.assert_allclose(found, wanted(y, 1.5, 2), rtol=1e-12)


def test_a_searched_quantile_has_the_derivatives_of_the_exact_one():
    # At shape 1 and the median, the quantile is scale * log(2).
    quantile = jax.value_and_grad(distributions.gamma.quantile, argnums=(0, 2))
    value, gradient = quickly_compiled(quantile)(0.5, 1.0, 3.0)
    np.testing.assert_allclose([value, *gradient], [3 * np.log(2), 6, np.log(2)], rtol=1e-12)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("gamma", {"y": [1, 0, 2]}, "row 1 .*above 0"),
        ("beta", {"y": [0.5, 0.2, 1]}, "row 2 .*strictly between"),
        ("poisson", {"y": [1.5, 2, -1]}, "rows 0, 2 .*whole number"),
        ("bernoulli", {"y": [1, 2]}, "row 1 .*0 or 1"),
        ("binomial", {"y": [1, 6], "trials": [5, 5]}, "row 1 .*'trials'"),
        ("generalized_pareto", {"y": [1, -2]}, "row 1 .*threshold"),
        ("multivariate_normal", {"y": [1, 2, 3]}, "2-D"),
    ],
)
def test_impossible_rows_are_named(name, data, message):
    with pytest.raises(ml.DataError, match=message):
        ml.fit(getattr(distributions, name), data)


def test_counts_that_are_not_overdispersed_end_at_the_poisson_bound():
    y = np.random.default_rng(0).binomial(8, 0.5, 1000)
    with pytest.warns(ml.FitWarning):
        fit = ml.fit(distributions.negative_binomial, y)
    assert [problem.kind for problem in fit.problems] == ["at_bound"]
    assert fit.loglik == pytest.approx(stats.poisson.logpmf(y, y.mean()).sum(), abs=1e-6)
    assert fit.standard_errors["mu"] == pytest.approx(np.sqrt(y.mean() / 1000), rel=1e-5)
