"""Wald tests of nulls on a bound, and of those at which the likelihood loses an entry."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from common import design, linear, log_normal, logit, rng
from numpy.testing import assert_allclose
from scipy import stats

import mlefit as ml

Y = rng(0).normal([0.4, 0.3], size=(40, 2))
Z = np.sqrt(40) * Y.mean(axis=0)
TIMES = np.linspace(0, 1, 200)


def means(constraint, correlation=0.0):
    precision = np.linalg.inv([[1, correlation], [correlation, 1]])
    return ml.model(mu=constraint)(lambda y, mu: -0.5 * (y - mu) @ precision @ (y - mu))


@pytest.fixture(scope="module")
def positive():
    return ml.fit(means(ml.positive(2)), {"y": Y})


def test_one_entry_on_a_bound(positive):
    for fit in (positive, pickle.loads(pickle.dumps(positive))):
        test = fit.wald_test(lambda p: p["mu"][0])
        assert test.distribution == "chi-bar-square" and "boundary in mu[0]" in test.notes[0]
        assert_allclose(test.p_value, stats.norm.sf(Z[0]), 1e-5)
    mixed = positive.wald_test(lambda p: p["mu"] - jnp.array([0, 0.1]))
    statistic = Z[0] ** 2 + (Z[1] - 0.1 * np.sqrt(40)) ** 2
    assert_allclose(mixed.p_value, stats.chi2.sf(statistic, [1, 2]).mean(), 1e-5)


@pytest.mark.parametrize("null", [1e-4, 0.1, -0.1])
def test_a_null_off_the_bound_is_regular(positive, null):
    test = positive.wald_test(lambda p: p["mu"][0] - null)
    assert_allclose(test.p_value, 2 * stats.norm.sf(abs(Z[0] - null * np.sqrt(40))), 1e-5)


def test_two_bounds_are_weighted_by_their_correlation():
    fit = ml.fit(means(ml.positive(2), 0.6), {"y": Y})
    statistic = Z @ np.linalg.solve([[1, 0.6], [0.6, 1]], Z)
    weights = [0.5, 0.25 + np.arcsin(0.6) / (2 * np.pi)]
    expected = weights @ stats.chi2.sf(statistic, [1, 2])
    assert_allclose(fit.wald_test(lambda p: p["mu"]).p_value, expected, 1e-5)


def test_a_bound_at_infinity():
    model = ml.model(inverse=ml.positive(), sigma=ml.positive())(
        lambda y, inverse, sigma: log_normal(y, 1 / inverse, sigma)
    )
    test = ml.fit(model, Y[:, 0]).wald_test(lambda p: 1 / p["inverse"])
    assert_allclose(test.p_value, stats.norm.sf(Z[0] / Y[:, 0].std()), 1e-5)


def test_a_bound_under_cluster_errors():
    model = ml.model(mu=ml.positive(1))(lambda y, mu: log_normal(y, mu[0], 1.0))
    fit = ml.fit(model, Y[:, 0], cluster=np.arange(40) // 8)
    exact = stats.ttest_1samp(Y[:, 0].reshape(5, 8).mean(axis=1), 0, alternative="greater")
    assert_allclose(fit.wald_test(lambda p: p["mu"][0]).p_value, exact.pvalue, 1e-5)


def test_a_standard_deviation_of_zero_is_tested_by_its_square():
    model = ml.model(tau=ml.positive())(lambda y, tau: log_normal(y, 0, jnp.hypot(tau, 0.8)))
    fit, variance = ml.fit(model, Y[:, 0]), np.mean(Y[:, 0] ** 2)
    with pytest.warns(ml.FitWarning, match="level in this function"):
        assert np.isnan(fit.wald_test(lambda p: p["tau"]).p_value)
    z = (variance - 0.64) / (variance * np.sqrt(2 / 40))
    assert_allclose(fit.wald_test(lambda p: p["tau"] ** 2).p_value, stats.norm.sf(z), 1e-5)


def peak(y, t, height, place):
    return -0.5 * (y - height * jnp.exp(-50 * (t - place) ** 2)) ** 2


@pytest.mark.parametrize("height", [ml.positive(), ml.real()], ids=["bounded", "free"])
@pytest.mark.parametrize("total", [False, True], ids=["rows", "total"])
def test_an_absent_peak_has_no_place(height, total):
    model = ml.model(height=height, place=ml.unit_interval())(peak)
    if total:
        model = ml.joint_model(height=height, place=ml.unit_interval())(
            lambda y, t, height, place: peak(y, t, height, place).sum()
        )
    y = rng(0).normal(size=200) + np.exp(-50 * (TIMES - 0.5) ** 2)
    fit = ml.fit(model, {"y": y, "t": TIMES}, start={"height": 1, "place": 0.5})
    for copy in (fit, pickle.loads(pickle.dumps(fit))):
        with pytest.warns(ml.FitWarning, match="leaves place without effect"):
            assert np.isnan(copy.wald_test(lambda p: p["height"]).p_value)
    assert fit.wald_test(lambda p: p["height"] - 1).p_value > 0


def test_a_far_or_ill_conditioned_null_is_regular():
    years = 2000 + 20 * TIMES
    data = {"y": rng(0).random(200) < 0.5, "X": design(years, years**2)}
    for model in (logit, linear):
        fit = ml.fit(model, data)
        for null in (0, 1e-3, 50):
            assert fit.wald_test(lambda p, null=null: p["beta"][1:] - null).notes == ()


def test_more_restrictions_than_the_clusters_can_bear():
    clusters = np.arange(200) // 20
    data = {"y": rng(0).normal(size=200), "X": np.eye(5)[clusters // 2]}
    with pytest.raises(ml.ModelError, match="fewer restrictions"):
        ml.fit(linear, data, cluster=clusters).wald_test(lambda p: p["beta"])
