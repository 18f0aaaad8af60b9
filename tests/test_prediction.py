"""Prediction for rows, and membership of mixture components."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import sparse, stats
from test_covariances import CODES, DATA, GLM, SERIES, X, Y, autoregression, counts
from test_profiles import TREES, troubled

import mlefit as ml
from mlefit.distributions import normal, poisson

VISITS = pd.DataFrame(
    {"y": Y, "x": X[:, 1], "site": np.array(["a", "b", "c"])[CODES % 3], "years": 1 + X[:, 2]}
)
NEW = {"x": [0.0, 2.5], "site": ["c", "b"], "years": [1.0, 10.0]}
RATES = ml.regression(poisson, mu="center(x) + site + offset(log(years))")


@pytest.fixture(scope="module")
def fit():
    return ml.fit(RATES, VISITS)


def assert_matches(prediction, name, expected, level=0.95):
    parts = prediction.estimates, prediction.standard_errors, prediction.low, prediction.high
    found = np.transpose([part[name] for part in parts])
    assert_allclose(found, expected.summary_frame(alpha=1 - level), 1e-6)


@pytest.mark.parametrize("table", [dict, pd.DataFrame, pl.DataFrame])
def test_formulas_on_new_data(fit, table):
    family, offset = sm.families.Poisson(), np.log(VISITS["years"])
    reference = smf.glm("y ~ x + site", VISITS, family=family, offset=offset).fit(tol=1e-13)
    expected = reference.get_prediction(pd.DataFrame(NEW), offset=np.log(NEW["years"]))
    assert_matches(fit.predict(table(NEW), level=0.9), "mu", expected, 0.9)
    assert_matches(fit.predict(), "mu", reference.get_prediction(VISITS, offset=offset))


def test_a_function_of_each_row(fit):
    mean, zero = fit.predict(NEW), fit.predict(NEW, lambda mu: {"zero": jnp.exp(-mu)})
    assert_allclose(zero.low["zero"], np.exp(-mean.high["mu"]), 1e-9)

    rows = np.tile(X, (40, 1))
    own = ml.fit(counts, DATA).predict({"X": rows}, lambda X, beta: jnp.exp(X @ beta))
    assert_matches(own, "prediction", GLM.fit(tol=1e-13).get_prediction(rows))


def test_quantiles():
    z = stats.norm.ppf(0.9)
    prediction = ml.fit(normal, TREES).predict({"y": [0]}, quantile=0.9)
    assert_allclose(prediction.estimates["quantile"], TREES.mean() + z * TREES.std())
    error = TREES.std() * np.sqrt((1 + z**2 / 2) / 12)
    assert_allclose(prediction.standard_errors["quantile"], error, 1e-6)


def test_a_step_function_has_no_standard_error(fit):
    prediction = fit.predict(NEW, quantile=0.9)
    expected = stats.poisson.ppf(0.9, fit.predict(NEW).estimates["mu"])
    assert_allclose(prediction.estimates["quantile"], expected)
    assert np.isnan([prediction.standard_errors["quantile"], prediction.low["quantile"]]).all()


def test_a_function_that_turns_gets_a_symmetric_interval():
    prediction = ml.fit(normal, TREES).predict(function=lambda mu: (mu - 120) ** 2)
    gap = TREES.mean() - 120
    expected = stats.norm.interval(0.95, gap**2, 2 * gap * TREES.std() / 12**0.5)
    found = prediction.low["prediction"][0], prediction.high["prediction"][0]
    assert_allclose(found, expected, 1e-6)


def test_only_estimable_rows_get_an_error():
    fit = troubled("not_identified", counts, {"y": Y, "X": X[:, [0, 1, 1]]})
    prediction = fit.predict({"X": [[1, 2, 2], [1, 2, 0]]}, lambda X, beta: jnp.exp(X @ beta))
    expected = sm.GLM(Y, X[:, :2], sm.families.Poisson()).fit().get_prediction([[1, 2]]).se_mean
    assert_allclose(prediction.standard_errors["prediction"], [expected[0], np.nan], 1e-5)


def test_membership():
    y = np.r_[np.random.default_rng(6).normal(0, 1, 70), np.random.default_rng(7).normal(4, 1, 50)]
    fit = ml.fit(ml.mixture(normal, 2), y)
    p = fit.estimates
    for data, values in ((None, y), ([2.0, 9.0], np.array([2, 9]))):
        joint = p["proportions"] * stats.norm.pdf(values[:, None], p["mu"], p["sigma"])
        assert_allclose(fit.membership(data), joint / joint.sum(axis=1, keepdims=True), 1e-9)


def test_bad_requests(fit):
    matrix = ml.fit(counts, DATA)
    for run, message in [
        (lambda: fit.predict(NEW | {"site": ["a", "z"]}), "never saw: z"),
        (lambda: fit.predict({"x": [1.0], "site": ["a"]}), "years"),
        (lambda: fit.predict(NEW | {"x": [1, np.nan]}), "row 1"),
        (lambda: fit.predict(NEW, quantile=90), "between 0 and 1"),
        (lambda: fit.predict(NEW, quantile="median"), "between 0 and 1"),
        (lambda: fit.predict(NEW, 3), "Ask for one of"),
        (lambda: fit.predict(NEW, "median"), "no 'median'"),
        (lambda: fit.predict("mean"), "first argument"),
        (lambda: fit.predict(NEW, lambda mean: mean), "'mean'.*Available"),
        (lambda: fit.membership(), "no components"),
        (lambda: matrix.predict(quantile=0.5), "discrete=True"),
        (lambda: matrix.predict({"X": X[:, :2]}, lambda X, beta: X @ beta), r"shape \(3,\)"),
        (lambda: ml.fit(normal, TREES).predict({"y": []}), "no rows"),
        (lambda: ml.fit(autoregression, SERIES).predict(), "joint model"),
    ]:
        with pytest.raises((ml.ModelError, ml.DataError), match=message):
            run()


@pytest.mark.parametrize("origin", [0.0, 1e6])  # the latter makes the covariance's terms cancel
@pytest.mark.parametrize("form", ["formula", "index"])
def test_many_levels_give_the_links_own_interval(form, origin):
    rng = np.random.default_rng(3)
    level, x = np.arange(1500) % 60, rng.normal(size=1500)
    y = rng.poisson(np.exp(1.5 + 0.2 * x + 0.3 * np.sin(level)))
    if form == "formula":
        data = {"y": y, "x": x + origin, "level": level.astype(str)}
        found = ml.fit(ml.regression(ml.distributions.poisson, mu="x + level"), data).predict()
    else:

        def mean(x, level, slope, effect):
            return {"mu": jnp.exp(slope * x + effect[level])}

        @ml.model(slope=ml.real(), effect=ml.real(60))
        def counts(y, x, level, slope, effect):
            return ml.distributions.poisson(y, **mean(x, level, slope, effect))

        start = {"slope": 0.0, "effect": np.ones(60)}
        fit = ml.fit(counts, {"y": y, "x": x + origin, "level": level}, start=start)
        found = fit.predict(function=mean)
    mu, design = found.estimates["mu"], np.c_[x, np.eye(60)[level]]
    errors = np.sqrt((design @ np.linalg.inv(design.T * mu @ design) * design).sum(axis=1))
    assert_allclose(design.T @ (y - mu), 0, atol=1e-4)
    assert_allclose(found.standard_errors["mu"], mu * errors, rtol=1e-6)
    assert_allclose(found.high["mu"], mu * np.exp(1.959963985 * errors), rtol=1e-6)


@pytest.mark.parametrize("covariance", ["hessian", "sandwich", "cluster"])
def test_all_that_follows_a_fit_is_the_same_with_a_sparse_design(covariance):
    rng = np.random.default_rng(4)
    design = np.c_[rng.normal(size=600), np.eye(50)[np.arange(600) % 50]]
    y, weights = rng.poisson(np.exp(2 + 0.3 * design[:, 0])), rng.integers(1, 3, 600)
    options = {"cluster": np.arange(600) // 15} if covariance == "cluster" else {}

    def mean(X, beta):
        return jnp.exp(X @ beta)

    model = ml.model(beta=ml.real(51))(lambda y, X, beta: poisson(y, mean(X, beta))).replace(
        discrete=True,
        sampler=lambda key, X, beta: poisson.sampler(key, mean(X, beta)),
        log_cdf=lambda y, X, beta: poisson.log_cdf(y, mean(X, beta)),
    )

    def figures(X):
        fit = ml.fit(model, {"y": y, "X": X}, weights=weights, covariance=covariance, **options)
        new, ratio = fit.predict({"X": X[:9]}, mean), fit.derive(lambda p: jnp.exp(p["beta"][0]))
        yield from (fit.covariance, new.low["prediction"], ratio.confint(method="profile"))
        yield fit.wald_test(lambda p: p["beta"][1] - p["beta"][2]).p_value
        yield from (fit.residuals(), fit.simulate(2)["y"], fit.bootstrap(8).replicates["beta"])
        yield ml.Fit.from_dict(fit.to_dict()).confint()["beta"]
        if not options:
            yield list(fit.goodness_of_fit(5).statistics.values())

    for dense, found in zip(figures(design), figures(sparse.csr_array(design)), strict=True):
        assert_allclose(found, dense, rtol=1e-6, atol=1e-10)
