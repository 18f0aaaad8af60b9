"""Every kind of covariance, against statsmodels and closed forms."""

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose

import mlefit as ml


@ml.model(beta=ml.real("X"))
def counts(y, X, beta):
    return y * (X @ beta) - jnp.exp(X @ beta) - gammaln(y + 1)


@ml.joint_model(phi=ml.real(), sigma=ml.positive())
def autoregression(y, phi, sigma):
    return -0.5 * ((y[1:] - phi * y[:-1]) / sigma) ** 2 - jnp.log(sigma * np.sqrt(2 * np.pi))


random = np.random.default_rng(1)
X = np.c_[np.ones(120), random.normal(size=120), random.random(120)]
Y = random.poisson(np.exp(X @ [0.5, 0.4, -0.3]) * random.gamma(4, 1 / 4, 120))
CODES = random.integers(30, size=120)
DATA = {"y": Y, "X": X, "school": np.array([f"school {code}" for code in CODES])}
FREQUENCIES = random.integers(0, 3, 120) + 9 * (np.arange(120) % 50 == 0)
SURVEY = random.uniform(100, 900, 120)
SERIES = np.convolve(random.normal(size=100), 0.6 ** np.arange(20))[:100]
GLM = sm.GLM(Y, X, sm.families.Poisson())
KINDS = [
    {"covariance": "hessian"},
    {"covariance": "opg"},
    {"covariance": "sandwich"},
    {"covariance": "hac", "lags": 3},
    {"covariance": "hac"},
    {"cluster": "school"},
]


@pytest.fixture(scope="module")
def fit():
    return ml.fit(counts, DATA)


def scores_and_bread(weights):
    mean = sm.GLM(Y, X, sm.families.Poisson(), var_weights=weights).fit(tol=1e-13).mu
    return X * (weights * (Y - mean))[:, None], np.linalg.inv(X.T * weights * mean @ X)


def test_outer_product_of_scores(fit):
    scores, _ = scores_and_bread(np.ones(120))
    assert_allclose(fit.with_covariance("opg").covariance, np.linalg.inv(scores.T @ scores), 1e-6)


def test_sandwich(fit):
    expected = GLM.fit(tol=1e-13, cov_type="HC0").cov_params()
    assert_allclose(fit.with_covariance("Sandwich").covariance, expected, 1e-6)


@pytest.mark.parametrize("labels", ["school", DATA["school"], list(DATA["school"]), CODES + 0.5])
def test_cluster(fit, labels):
    settings = {"groups": CODES, "use_correction": False}
    plain = GLM.fit(tol=1e-13, cov_type="cluster", cov_kwds=settings).cov_params()
    count = len(set(CODES))
    clustered = fit.with_covariance(cluster=labels)
    assert_allclose(clustered.covariance, plain * count / (count - 1), 1e-6)
    assert f"{count} clusters" in str(clustered)


@pytest.mark.parametrize(("lags", "used"), [(0, 0), (1, 1), (119, 119), (None, 4)])
def test_hac(fit, lags, used):
    settings = {"maxlags": used, "use_correction": False}
    expected = GLM.fit(tol=1e-13, cov_type="HAC", cov_kwds=settings).cov_params()
    robust = fit.with_covariance("hac", lags=lags)
    assert_allclose(robust.covariance, expected, 1e-5)
    assert robust.lags == used
    assert f"{used} lag" in str(robust)


def test_hac_of_a_joint_model():
    settings = {"maxlags": 5, "use_correction": False}
    expected = sm.OLS(SERIES[1:], SERIES[:-1]).fit(cov_type="HAC", cov_kwds=settings).bse[0]
    fit = ml.fit(autoregression, SERIES, covariance="hac", lags=5)
    assert_allclose(fit.standard_errors["phi"], expected, 1e-6)


def test_hac_runs_across_blocks_of_rows():
    y = np.convolve(np.random.default_rng(2).normal(size=70_000), [1, 0.8, 0.5])
    settings = {"maxlags": 7, "use_correction": False}
    expected = sm.OLS(y, np.ones(len(y))).fit(cov_type="HAC", cov_kwds=settings).bse[0]
    fit = ml.fit(ml.distributions.normal, y, covariance="hac", lags=7)
    assert_allclose(fit.standard_errors["mu"], expected, 1e-6)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_frequencies_equal_repeated_rows(kind):
    repeated = {name: column.repeat(FREQUENCIES, axis=0) for name, column in DATA.items()}
    weighted = ml.fit(counts, DATA, weights=FREQUENCIES, **kind)
    assert_allclose(weighted.covariance, ml.fit(counts, repeated, **kind).covariance, 1e-6)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_changing_the_kind_equals_asking_at_first(fit, kind):
    changed = fit.with_covariance("opg").with_covariance(**kind)
    assert_allclose(changed.covariance, ml.fit(counts, DATA, **kind).covariance, 1e-6)
    assert (changed.estimates["beta"] == fit.estimates["beta"]).all()
    assert changed.stages[0].evaluations == fit.stages[0].evaluations
    assert fit.covariance_kind == "hessian"


def test_sampling_weights_default_to_the_sandwich():
    scores, bread = scores_and_bread(SURVEY)
    fit = ml.fit(counts, DATA, sampling_weights=SURVEY)
    assert fit.covariance_kind == "sandwich"
    assert_allclose(fit.covariance, bread @ scores.T @ scores @ bread, 1e-6)
    assert np.isnan(fit.aic)
    assert "ignore the sampling design" in fit.with_covariance("hessian").notes[0]
    assert_allclose(fit.with_covariance("hac", lags=0).covariance, fit.covariance, 1e-9)

    sums = np.array([scores[code == CODES].sum(axis=0) for code in set(CODES)])
    expected = bread @ sums.T @ sums @ bread * len(sums) / (len(sums) - 1)
    assert_allclose(fit.with_covariance(cluster="school").covariance, expected, 1e-6)


def test_later_clusters_skip_the_rows_that_were_dropped():
    holed = DATA | {"y": np.where(np.arange(120) < 5, np.nan, Y)}
    later = ml.fit(counts, holed, missing="drop").with_covariance(cluster=CODES)
    complete = ml.fit(counts, {"y": Y[5:], "X": X[5:]}, cluster=CODES[5:])
    assert_allclose(later.covariance, complete.covariance, 1e-6)


def test_a_redundant_column_leaves_the_others_their_robust_errors():
    with pytest.warns(ml.FitWarning, match="Not identified"):
        fit = ml.fit(counts, {"y": Y, "X": X[:, [0, 1, 1]]}, covariance="sandwich")
    expected = sm.GLM(Y, X[:, :2], sm.families.Poisson()).fit(cov_type="HC0").bse[0]
    assert_allclose(fit.standard_errors["beta"], [expected, np.nan, np.nan], 1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"covariance": "sandwhich"}, "Did you mean 'sandwich'"),
        ({"covariance": "cluster"}, "needs cluster="),
        ({"covariance": "hac", "cluster": CODES}, "cannot go with"),
        ({"lags": 2}, "belongs to"),
        ({"covariance": "hac", "lags": 120}, "from 0 to 119"),
        ({"covariance": "hac", "lags": 1.5}, "whole number"),
        ({"cluster": np.zeros(120)}, "same cluster label"),
        ({"cluster": CODES[:7]}, "7"),
        ({"cluster": "schol"}, "schol"),
    ],
)
def test_bad_requests(fit, arguments, message):
    with pytest.raises((ml.ModelError, ml.DataError), match=message):
        fit.with_covariance(**arguments)


def test_a_total_has_no_scores():
    @ml.joint_model(mu=ml.real())
    def total(y, mu):
        return -0.5 * jnp.sum((y - mu) ** 2)

    with pytest.raises(ml.ModelError, match="one contribution per row"):
        ml.fit(total, SERIES, covariance="sandwich")
