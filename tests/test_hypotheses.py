"""The three tests and model comparison, against statsmodels and closed forms."""

import pickle

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from test_covariances import DATA, FREQUENCIES, GLM, SURVEY, X, Y, counts
from test_profiles import TREES, redundant, troubled

import mlefit as ml
from mlefit.distributions import lognormal, negative_binomial, normal, poisson

NULL = {"beta[1]": 0, "beta[2]": 0}
FULL = GLM.fit(tol=1e-13)
SMALL = sm.GLM(Y, X[:, :1], sm.families.Poisson()).fit(tol=1e-13)


@pytest.fixture(scope="module")
def full():
    return ml.fit(counts, DATA)


@pytest.fixture(scope="module")
def restricted():
    return ml.fit(counts, DATA, fixed=NULL)


def assert_chi_square(test, statistic, df):
    assert test.df == df
    assert_allclose([test.statistic, test.p_value], [statistic, stats.chi2.sf(statistic, df)], 1e-5)


def test_likelihood_ratio(restricted, full):
    expected = 2 * (FULL.llf - SMALL.llf)
    assert_chi_square(ml.lr_test(restricted, full), expected, 2)
    assert_chi_square(ml.lr_test(pickle.loads(pickle.dumps(restricted)), full), expected, 2)
    assert_chi_square(ml.lr_test(ml.fit(poisson, Y[::-1]), full), expected, 2)


def test_wald(full):
    expected = FULL.wald_test(np.eye(3)[1:], scalar=True).statistic
    assert_chi_square(full.wald_test(lambda p: p["beta"][1:]), expected, 2)
    expected = GLM.fit(tol=1e-13, cov_type="HC0").wald_test(np.eye(3)[1:], scalar=True).statistic
    robust = full.with_covariance("sandwich").wald_test(lambda p: p["beta"][1:])
    assert_allclose(robust.statistic * 2 * (1 + 1 / robust.denominator_df), expected, 1e-5)
    assert "sandwich" in robust.name


def test_nonlinear_wald(full):
    _, b, c = FULL.params
    gradient = np.array([0, c, b])
    expected = (b * c - 0.1) ** 2 / (gradient @ FULL.cov_params() @ gradient)
    assert_chi_square(full.wald_test(lambda p: p["beta"][1] * p["beta"][2] - 0.1), expected, 1)


def test_score(restricted):
    expected = np.ravel(SMALL.score_test(exog_extra=X[:, 1:])[0])[0]
    assert_chi_square(ml.score_test(restricted), expected, 2)
    assert_chi_square(
        ml.score_test(ml.fit(poisson, Y, fixed={"mu": 1.5})), 120 * (Y.mean() - 1.5) ** 2 / 1.5, 1
    )


def test_score_far_from_the_null_uses_the_outer_product():
    z = (TREES - 60) / np.sqrt(np.mean((TREES - 60) ** 2))
    explained = sm.OLS(np.ones(12), np.c_[z, z**2 - 1]).fit().fittedvalues.sum()
    test = ml.score_test(ml.fit(normal, TREES, fixed={"mu": 60}))
    assert_chi_square(test, explained, 1)
    assert "outer product" in test.name


def test_a_null_on_the_boundary():
    free = ml.fit(negative_binomial, Y)
    test = free.wald_test(lambda p: p["dispersion"])
    assert_allclose(test.p_value, stats.chi2.sf(test.statistic, 1) / 2)
    assert not free.wald_test(lambda p: p["dispersion"] - 0.2).notes


def test_a_robust_covariance_is_warned_of(restricted, full):
    with pytest.warns(ml.FitWarning, match="ignores the robust covariance"):
        ml.lr_test(restricted, full.with_covariance("sandwich"))
    with pytest.warns(ml.FitWarning, match="ignores the robust covariance"):
        ml.score_test(restricted.with_covariance("sandwich"))


@pytest.mark.parametrize("kind", [{"cluster": "school"}, {"covariance": "hac"}])
def test_dependent_rows_leave_only_the_wald_test(restricted, full, kind):
    with pytest.raises(ml.ModelError, match="independent.*wald_test"):
        ml.lr_test(restricted, full.with_covariance(**kind))
    with pytest.raises(ml.ModelError, match="independent.*wald_test"):
        ml.score_test(restricted.with_covariance(**kind))


def test_sampling_weights_leave_only_the_wald_test():
    null = ml.fit(counts, DATA, fixed=NULL, sampling_weights=SURVEY)
    free = ml.fit(counts, DATA, sampling_weights=SURVEY)
    for run in (lambda: ml.lr_test(null, free), lambda: ml.score_test(null)):
        with pytest.raises(ml.ModelError, match="sampling weights"):
            run()
    with pytest.raises(ml.ModelError, match="sampling weights"):
        ml.compare(null, free)
    reference = sm.GLM(Y, X, sm.families.Poisson(), var_weights=SURVEY).fit(cov_type="HC0")
    test = free.wald_test(lambda p: p["beta"][1])
    assert_allclose(test.statistic, reference.tvalues[1] ** 2, 1e-5)


@pytest.mark.parametrize("use", [ml.lr_test, ml.compare])
@pytest.mark.parametrize(
    "other",
    [
        {"data": {"y": Y[1:], "X": X[1:]}},
        {"data": {"y": Y + (np.arange(120) == 7), "X": X}},
        {"data": DATA, "weights": np.tile([0, 2], 60)},
    ],
)
def test_different_data_are_refused(restricted, use, other):
    with pytest.raises(ml.DataError, match="same data"):
        use(restricted, ml.fit(counts, **other))


def test_frequencies_and_repeats_are_the_same_data():
    y, design = Y.repeat(FREQUENCIES), X.repeat(FREQUENCIES, axis=0)
    reference = sm.Poisson(y, design).fit(disp=0)
    test = ml.lr_test(ml.fit(poisson, y), ml.fit(counts, DATA, weights=FREQUENCIES))
    assert_chi_square(test, reference.llr, 2)


def test_bad_requests(restricted, full):
    unidentified = troubled("not_identified", redundant, TREES)
    for run, message in [
        (lambda: ml.lr_test(full, restricted), "restricted fit first"),
        (lambda: ml.lr_test(counts, full), "result of ml.fit"),
        (lambda: ml.score_test(full), "fixed="),
        (lambda: full.wald_test(lambda p: [p["beta"][1], 2 * p["beta"][1]]), "singular"),
        (lambda: restricted.wald_test(lambda p: p["beta"][1]), "no free parameter"),
        (lambda: full.wald_test(lambda p: p["beta"][1] == 0), "difference"),
        (lambda: unidentified.wald_test(lambda p: p["a"]), "no standard error"),
        (lambda: ml.compare(), "at least one"),
        (lambda: ml.compare(full, criterion="dic"), "Unknown criterion"),
    ]:
        with pytest.raises(ml.ModelError, match=message):
            run()


def test_compare(restricted, full):
    table = ml.compare(small=restricted, large=full)
    assert table.names == ("large", "small")
    assert table.best is full
    assert_allclose(table.aic, [FULL.aic, SMALL.aic])
    assert_allclose(table.bic, [FULL.bic_llf, SMALL.bic_llf])
    assert_allclose(table.aicc, [FULL.aic + 24 / 116, SMALL.aic + 4 / 118])
    gap = SMALL.aic - FULL.aic
    assert_allclose(table.differences, [0, gap])
    assert_allclose(table.weights, np.array([1, np.exp(-gap / 2)]) / (1 + np.exp(-gap / 2)), 1e-6)
    by_bic = ml.compare(restricted, full, criterion="BIC")
    assert_allclose(by_bic.differences[1], SMALL.bic_llf - FULL.bic_llf)
    assert by_bic.names == ("counts (2)", "counts")


def test_compare_fits_candidate_distributions():
    table = ml.compare(normal, lognormal, data=TREES).to_frame()
    logs = np.log(TREES)
    expected = stats.norm.logpdf(logs, logs.mean(), logs.std()).sum() - logs.sum()
    assert list(table.index) == ["lognormal", "normal"]
    assert_allclose(table["loglik"].iloc[0], expected)


def test_a_spike_never_wins():
    spike = troubled("no_maximum", normal, [3.0] * 5)
    table = ml.compare(spike=spike, known=ml.fit(normal, [3.0] * 5, fixed={"sigma": 1}))
    assert table.names[0] == "known"
    assert "spike: no maximum" in str(table)
    with pytest.raises(ml.ModelError, match="No fit has"):
        ml.compare(spike, spike)
