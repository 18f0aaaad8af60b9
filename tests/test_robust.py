"""Degrees of freedom for robust intervals and tests, and entries that rest on one unit."""

import json
import pickle

import dask.array as da
import jax.numpy as jnp
import numpy as np
import pytest
from common import design, flagged, linear, log_normal, logit, normal, poisson, rng
from jax.scipy.special import log_ndtr
from numpy.testing import assert_allclose
from scipy import linalg, stats
from scipy.sparse import csr_array

import mlefit as ml

# Written without random numbers, so that R can be given the same data.
ROW = np.arange(150)
CLUSTER = np.arange(12).repeat([4, 20, 9, 15, 6, 18, 12, 7, 25, 10, 8, 16])
X = design(CLUSTER < 3, np.exp(np.sin(1.7 * ROW)), np.cos(2.3 * CLUSTER))
SIGNAL = np.sin(ROW**2.0) + 0.5 * np.sin(5.0 * CLUSTER) + 0.3 * X[:, 2]
WEIGHTS = 1.0 + ROW % 4


@ml.model(beta=ml.real("X"))
def probit(y, X, beta):
    return log_ndtr((2 * y - 1) * (X @ beta))


@ml.model(beta=ml.real("X"), shape=ml.positive())
def gamma(y, X, beta, shape):
    return ml.distributions.gamma(y, shape, jnp.exp(X @ beta) / shape)


CASES = {
    "linear": (linear, SIGNAL, {}),
    "weighted": (linear, SIGNAL, {"sampling_weights": WEIGHTS}),
    "logit": (logit, 1.0 * (SIGNAL > 0.3), {}),
    "poisson": (poisson, np.floor(np.exp(SIGNAL + 0.5)), {}),
    "probit": (probit, 1.0 * (SIGNAL > 0.3), {}),
    "gamma": (gamma, np.exp(SIGNAL), {}),
}
# clubSandwich's CR2: coef_test's df_Satt for each coefficient, then Wald_test's df_denom for all
# but the intercept.
CLUB_SANDWICH = {
    ("linear", "cluster"): [9.453909, 3.516657, 8.584432, 6.06469, 4.087376],
    ("linear", "row"): [73.08752, 49.41054, 83.79863, 53.49357, 65.81607],
    ("weighted", "cluster"): [8.801764, 3.538676, 8.830356, 6.314099, 4.10565],
    ("weighted", "row"): [45.17794, 29.06918, 53.91221, 32.50897, 40.08764],
    ("logit", "cluster"): [9.470261, 3.299015, 8.96417, 6.084, 4.109063],
    ("logit", "row"): [71.30686, 46.65422, 85.22256, 54.08231, 64.47509],
    ("poisson", "cluster"): [8.801676, 2.716193, 7.664192, 5.643962, 3.854555],
    ("poisson", "row"): [82.44652, 39.51455, 83.70047, 46.9772, 61.52871],
    ("probit", "cluster"): [9.465686, 3.369524, 8.813813, 6.07042, 4.10174],
    ("probit", "row"): [71.95441, 47.66617, 84.61721, 53.9156, 65.14807],
    ("gamma", "cluster"): [9.440577, 3.532578, 8.588459, 6.065654, 4.094065],
    ("gamma", "row"): [73.08752, 49.41054, 83.79863, 53.49357, 65.81607],
}
MEANS = rng(0).normal(size=4).repeat(50) + 0.3 * rng(1).normal(size=200)
FOURS = np.arange(4).repeat(50)


def df_of(result):
    return result.to_frame()["df"].to_numpy()


def by_definition(X, clusters, contrast):
    """Bell and McCaffrey's formula for least squares, with every n by n matrix written out."""
    bread = np.linalg.inv(X.T @ X)
    residual_maker, columns = np.eye(len(X)) - X @ bread @ X.T, []
    for label in np.unique(clusters):
        own = clusters == label
        adjustment = linalg.fractional_matrix_power(residual_maker[np.ix_(own, own)], -0.5).real
        columns.append(residual_maker[:, own] @ adjustment @ X[own] @ bread @ contrast)
    omega = np.array(columns) @ np.transpose(columns)
    return np.trace(omega) ** 2 / (omega**2).sum()


@pytest.fixture(scope="module")
def clustered():
    return ml.fit(linear, {"y": SIGNAL, "X": X}, cluster=CLUSTER)


@pytest.fixture(scope="module")
def four_means():
    return ml.fit(normal, MEANS, cluster=FOURS)


@pytest.mark.parametrize(("case", "unit"), CLUB_SANDWICH)
def test_degrees_of_freedom_match_club_sandwich(case, unit):
    model, y, options = CASES[case]
    kind = {"cluster": CLUSTER} if unit == "cluster" else {"covariance": "sandwich"}
    fit = ml.fit(model, {"y": y, "X": X}, **options, **kind)
    joint = fit.wald_test(lambda p: p["beta"][1:])
    # Under weights clubSandwich takes another square root for its adjustment.
    rtol = 1e-5 if case == "linear" else 1e-2
    assert_allclose([*df_of(fit)[:4], joint.denominator_df], CLUB_SANDWICH[case, unit], rtol)


@pytest.mark.parametrize("seed", range(4))
def test_any_contrast_follows_the_definition(seed):
    random = rng(seed)
    clusters, contrast = random.integers(5 + 10 * seed, size=150), random.normal(size=4)
    covariates = design(*random.lognormal(size=(3, 150)) * [[1e-6], [1], [1e6]])
    contrast *= [1, 1e-6, 1, 1e6]
    fit = ml.fit(linear, {"y": random.normal(size=150), "X": covariates}, cluster=clusters)
    expected = by_definition(covariates / [1, 1e-6, 1, 1e6], clusters, contrast / [1, 1e-6, 1, 1e6])
    assert_allclose(df_of(fit.derive(lambda p: p["beta"] @ contrast)), expected, 1e-5)


def test_everything_agrees_with_the_t_test_of_the_clusters_means(four_means):
    exact = stats.ttest_1samp(MEANS.reshape(4, 50).mean(axis=1), 0)
    fit, mean = four_means, four_means.derive(lambda p: p["mu"])
    predicted = fit.predict({"y": [0.0]})
    for interval in (
        fit.confint()["mu"],
        fit.to_frame().loc["mu", ["low", "high"]].astype(float),
        mean.confint(),
        (predicted.low["mu"][0], predicted.high["mu"][0]),
        fit.confint(method="profile", parameters="mu")["mu"],
        fit.profile("mu", points=3).interval,
        mean.confint(method="profile"),
    ):
        assert_allclose(interval, exact.confidence_interval(), 1e-3)
    test = fit.wald_test(lambda p: p["mu"])
    assert (test.distribution, test.df) == ("F", 1)
    assert_allclose([test.p_value, test.denominator_df], [exact.pvalue, 3], 1e-6)
    assert " df\n" in str(fit) and " 3.0\n" in str(fit)


def test_joint_tests_and_regions_are_hotellings():
    @ml.model(mu=ml.real(2))
    def pair(y, mu):
        return -0.5 * jnp.sum((y - mu) ** 2)

    y = rng(0).normal(size=(8, 2)).repeat(5, axis=0) + rng(1).normal(size=(40, 2))
    fit, means = ml.fit(pair, {"y": y}, cluster=np.arange(40) // 5), y.reshape(8, 5, 2).mean(axis=1)

    def p_value(null):
        gap = means.mean(axis=0) - null
        return stats.f.sf(8 * gap @ np.linalg.solve(np.cov(means.T), gap) * 6 / 14, 2, 6)

    assert_allclose(fit.wald_test(lambda p: p["mu"]).p_value, p_value(0), 1e-6)
    outline = fit.contour("mu[0]", "mu[1]", 0.9, points=6).outlines[0.9]
    assert_allclose([p_value(point) for point in outline], 0.1, 1e-3)


def test_each_prediction_has_its_own_degrees_of_freedom(clustered):
    df = clustered.predict(None, lambda X, beta: X @ beta).to_frame()["prediction_df"]
    assert_allclose(df[::30], [by_definition(X, CLUSTER, row) for row in X[::30]], 1e-5)


def test_frequencies_and_order_change_nothing():
    counts = WEIGHTS.astype(int)
    rows = rng(0).permutation(ROW.repeat(counts))
    for kind in (lambda at: {"cluster": CLUSTER[at]}, lambda _: {"covariance": "sandwich"}):
        weighted = ml.fit(linear, {"y": SIGNAL, "X": X}, weights=counts, **kind(ROW))
        repeated = ml.fit(linear, {"y": SIGNAL[rows], "X": X[rows]}, **kind(rows))
        assert_allclose(df_of(weighted), df_of(repeated), 1e-4)


def test_clusters_may_span_partitions(clustered):
    rows = rng(0).permutation(150)
    columns = {"y": SIGNAL[rows], "X": X[rows], "label": CLUSTER[rows]}
    lazy = {name: da.from_array(values, 60) for name, values in columns.items()}
    fit = ml.fit(linear, lazy, start=clustered.estimates, cluster="label")
    assert_allclose(df_of(fit), df_of(clustered), 1e-4)


def test_among_many_clusters_only_the_heavy_ones_are_stored():
    clusters = np.arange(60_000) // 3
    data = {"y": rng(0).normal(size=60_000), "X": design(clusters < 3)}
    fit = ml.fit(linear, data, cluster=clusters)
    assert_allclose(df_of(fit)[:2], [20_000, 2], 1e-3)
    assert len(pickle.dumps(fit)) < 5_000


def test_a_stored_fit_keeps_its_degrees_of_freedom(clustered):
    stored = ml.Fit.from_dict(json.loads(json.dumps(clustered.to_dict(), allow_nan=False)))
    assert str(stored) == str(clustered)
    assert_allclose(
        stored.wald_test(lambda p: p["beta"][1:]).denominator_df,
        CLUB_SANDWICH["linear", "cluster"][-1],
        1e-5,
    )


@pytest.mark.parametrize("case", ["linear", "logit", "poisson"])
def test_one_treated_cluster(case):
    model, y, _ = CASES[case]
    data = {"y": y, "X": design(CLUSTER == 1, X[:, 2])}
    fit = flagged({"few_clusters": "beta[1]"}, model, data, cluster=CLUSTER)
    assert np.isnan(fit.derive(lambda p: p["beta"][0] + p["beta"][1]).standard_error)
    errors = fit.predict(None, lambda X, beta: X @ beta).standard_errors["prediction"]
    assert (np.isnan(errors) == (CLUSTER == 1)).all()
    with pytest.raises(ml.ModelError, match="Too few clusters"):
        fit.wald_test(lambda p: p["beta"][1])
    with pytest.warns(ml.FitWarning, match=r"no error for beta\[1\]"):
        assert np.isnan(fit.confint(method="profile", parameters="beta[1]")["beta"][0][1])
    assert fit.with_covariance("hessian").ok


def test_one_treated_row():
    data = {"y": SIGNAL, "X": design(ROW == 7, X[:, 2])}
    for kind in ("sandwich", "hac"):
        flagged({"few_clusters": "beta[1]"}, linear, data, covariance=kind)
    with pytest.warns(ml.FitWarning, match="without one row"):
        ml.fit(linear, data).with_covariance("sandwich")


def test_many_fits_find_the_group_with_one_treated_row():
    data = {"y": SIGNAL, "X": design((ROW == 7) | (ROW > 120))}
    with pytest.warns(ml.FitWarning, match="few clusters 1"):
        fits = ml.fit_many(linear, data, by=ROW // 75, covariance="sandwich")
    assert np.isnan(fits.standard_errors["beta"]).tolist() == [[False, True], [False, False]]
    assert_allclose(df_of(fits[1])[1], by_definition(data["X"][75:], ROW[75:], [0, 1]), 1e-5)


def test_the_clusters_own_effects_leave_a_slope_its_error():
    data = {"y": SIGNAL, "X": np.c_[X[:, 2], np.eye(12)[CLUSTER]]}
    effects = " ".join(f"beta[{k}]" for k in range(1, 13))
    fit = flagged({"few_clusters": effects}, linear, data, cluster=CLUSTER)
    within = X[:, 2] - (np.bincount(CLUSTER, X[:, 2]) / np.bincount(CLUSTER))[CLUSTER]
    assert_allclose(df_of(fit)[0], by_definition(within[:, None], CLUSTER, [1]), 1e-5)


def test_one_cluster_may_hold_up_a_scale_or_a_nonlinear_term():
    @ml.model(a=ml.real(), b=ml.real(), c=ml.real(), sigma=ml.positive(), ratio=ml.positive())
    def curved(y, x, first, second, a, b, c, sigma, ratio):
        return log_normal(y, a + jnp.exp(b * x + c * first), sigma * ratio**second)

    data = {"y": SIGNAL + X[:, 2], "x": X[:, 2], "first": CLUSTER == 1, "second": CLUSTER == 8}
    flagged({"few_clusters": "c ratio"}, curved, data, cluster=CLUSTER)


def test_goodness_of_fit_refuses_dependent_rows():
    fit = ml.fit(ml.distributions.normal, MEANS)
    for robust in (fit.with_covariance(cluster=FOURS), fit.with_covariance("hac")):
        with pytest.raises(ml.ModelError, match="simulates independent rows"):
            robust.goodness_of_fit(9)


@pytest.mark.parametrize("weighting", ["weights", "sampling_weights"])
@pytest.mark.parametrize("clustered", [False, True])
def test_a_sparse_design_has_the_degrees_of_freedom_of_a_dense_one(weighting, clustered):
    rng, rows = np.random.default_rng(5), 6000
    level = np.r_[59, np.arange(rows - 1) % 59]  # the last level rests on one row
    design = np.c_[rng.standard_t(3, rows), np.eye(60)[level]]
    y = design[:, 0] + rng.normal(size=rows) * (1 + level / 30)
    options = {weighting: np.r_[1, rng.integers(1, 4, rows - 1)], "covariance": "sandwich"}
    options |= {"cluster": rng.integers(300, size=rows)} if clustered else {}

    @ml.model(beta=ml.real(61), sigma=ml.positive())
    def linear(y, X, beta, sigma):
        return ml.distributions.normal(y, X @ beta, sigma)

    with pytest.warns(UserWarning, match=r"beta\[60\]"):
        fits = [ml.fit(linear, {"y": y, "X": X}, **options) for X in (design, csr_array(design))]
    dense, found = (fit.to_frame()[["standard_error", "df"]].to_numpy(float) for fit in fits)
    np.testing.assert_allclose(found, dense, rtol=1e-5)
