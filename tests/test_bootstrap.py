"""The bootstrap, against SciPy and the exact distributions of simple estimators."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from test_covariances import SERIES, autoregression
from test_profiles import TREES, logit, redundant, troubled

import mlefit as ml
from mlefit.distributions import normal

SKEWED = np.random.default_rng(5).exponential(2, 30)


@pytest.fixture(scope="module")
def fit():
    return ml.fit(normal, SKEWED)


@pytest.fixture(scope="module")
def rows(fit):
    return fit.bootstrap(4000)


def assert_spread(boot, name, expected):
    """Within four Monte Carlo errors of a nearly normal estimator's standard deviation."""
    assert_allclose(boot.standard_errors[name], expected, 4 / np.sqrt(2 * boot.n))


def test_rows(rows):
    assert (rows.kind, rows.n, rows.n_failed) == ("rows", 4000, 0)
    assert_spread(rows, "mu", SKEWED.std() / np.sqrt(30))
    assert_allclose(rows.covariance, np.cov(list(rows.replicates.values())))


@pytest.mark.parametrize("method", ["percentile", "bca"])
def test_intervals_match_scipy_on_the_same_replicates(rows, method):
    earlier = stats.bootstrap([SKEWED], np.mean, n_resamples=9, method="percentile", rng=0)
    earlier.bootstrap_distribution = rows.replicates["mu"]
    expected = stats.bootstrap(
        [SKEWED], np.mean, n_resamples=0, bootstrap_result=earlier, method=method
    )
    assert_allclose(rows.confint(method=method)["mu"], expected.confidence_interval, 1e-6)


def test_bca_of_a_nonlinear_statistic(rows):
    expected = stats.bootstrap([SKEWED], np.var, n_resamples=40_000, confidence_level=0.8, rng=0)
    variance = rows.derive(lambda p: {"variance": p["sigma"] ** 2})
    assert_allclose(variance.replicates["variance"], rows.replicates["sigma"] ** 2)
    ends = variance.confint(0.8, "bca")["variance"]
    assert_allclose(ends, expected.confidence_interval, atol=0.2 * expected.standard_error)


def test_seeds(fit):
    first, again, other = (fit.bootstrap(20, seed=seed).replicates["mu"] for seed in (1, 1, 2))
    assert_array_equal(first, again)
    assert not np.isin(first, other).any()


def test_parametric(fit):
    boot = fit.bootstrap(2000, kind="parametric")
    spread = SKEWED.std()
    assert stats.kstest(30 * (boot.replicates["sigma"] / spread) ** 2, "chi2", (29,)).pvalue > 0.01
    assert_spread(boot, "mu", spread / np.sqrt(30))


def test_clusters(fit):
    y, labels = np.sort(SKEWED), np.array(list("abcdefghij")).repeat(3)
    means = y.reshape(10, 3).mean(axis=1)
    boot = ml.fit(normal, y, cluster=labels).bootstrap(2000)
    assert boot.kind == "clusters"
    assert_spread(boot, "mu", means.std() / np.sqrt(10))
    later = ml.fit(normal, y).bootstrap(2000, cluster=labels)
    assert_allclose(later.replicates["mu"], boot.replicates["mu"], 1e-6)

    earlier = stats.bootstrap([means], np.mean, n_resamples=9, method="percentile", rng=0)
    earlier.bootstrap_distribution = boot.replicates["mu"]
    expected = stats.bootstrap([means], np.mean, n_resamples=0, bootstrap_result=earlier)
    widening = stats.t.ppf(0.975, 9) / stats.norm.ppf(0.975) * np.sqrt(10 / 9)
    widened = y.mean() + widening * (np.array(expected.confidence_interval) - y.mean())
    assert_allclose(boot.confint(method="bca")["mu"], widened, 0.01)
    for kind in ("rows", "parametric"):
        with pytest.raises(ml.ModelError, match="draws independent rows"):
            ml.fit(normal, y, cluster=labels).bootstrap(10, kind=kind)


def test_weights():
    weights = np.tile([1, 2, 9], 10)
    repeated = SKEWED.repeat(weights)
    for kind in ("rows", "parametric"):
        boot = ml.fit(normal, SKEWED, weights=weights).bootstrap(1000, kind=kind)
        assert_spread(boot, "mu", repeated.std() / np.sqrt(120))
    survey = ml.fit(normal, SKEWED, sampling_weights=weights)
    draws = np.random.default_rng(0).integers(30, size=(20_000, 30))
    expected = np.average(SKEWED[draws], 1, weights[draws]).std()
    assert_spread(survey.bootstrap(1000), "mu", expected)
    with pytest.raises(ml.ModelError, match="sampling weights"):
        survey.bootstrap(kind="parametric")
    with pytest.raises(ml.DataError, match="whole numbers"):
        ml.fit(normal, SKEWED, weights=weights / 2).bootstrap()


def test_fixed_parameters_stay_fixed():
    boot = ml.fit(normal, SKEWED, fixed={"sigma": 0.1}).bootstrap(200)
    assert (boot.replicates["sigma"] == 0.1).all()
    assert boot.confint(method="bca")["sigma"] == (0.1, 0.1)
    assert boot.standard_errors["sigma"] == 0


def test_failures_are_counted():
    # A resample that misses both of the last two rows is constant, and has no maximum.
    with pytest.warns(ml.FitWarning, match="failed"):
        boot = ml.fit(normal, [1.0] * 10 + [2, 4]).bootstrap(150)
    assert list(boot.failures) == ["no_maximum"]
    assert np.isnan(boot.replicates["mu"]).sum() == boot.n_failed
    assert stats.binomtest(boot.n_failed, 150, (10 / 12) ** 12).pvalue > 0.01
    for result in (boot, boot.confint(), pickle.loads(pickle.dumps(boot))):
        assert f"{150 - boot.n_failed} used, {boot.n_failed} failed" in str(result)


def test_undefined_derived_replicates_are_counted(rows):
    cut = SKEWED.mean() - 0.5
    with pytest.warns(ml.FitWarning, match="not finite"):
        derived = rows.derive(lambda p: jnp.log(p["mu"] - cut))
    assert derived.n_failed == (rows.replicates["mu"] < cut).sum()


def test_a_kink_is_no_failure():
    y = TREES[:11]
    boot = troubled("not_smooth", ml.distributions.laplace, y).bootstrap(12)
    assert boot.n_failed == 0
    assert np.abs(boot.replicates["loc"][:, None] - y).min(axis=1).max() < 1e-4


def test_joint_models_need_a_sampler():
    def sampler(key, y, phi, sigma):
        shocks = sigma * jax.random.normal(key, y[1:].shape)
        path = jax.lax.scan(lambda last, shock: (phi * last + shock,) * 2, y[0], shocks)[1]
        return jnp.r_[y[:1], path]

    fit = ml.fit(autoregression.replace(sampler=sampler), SERIES)
    phi = SERIES[1:] @ SERIES[:-1] / (SERIES[:-1] @ SERIES[:-1])
    assert_spread(fit.bootstrap(200, kind="parametric"), "phi", np.sqrt((1 - phi**2) / 99))
    with pytest.raises(ml.ModelError, match="not independent"):
        fit.bootstrap()
    with pytest.raises(ml.ModelError, match="sampler"):
        ml.fit(autoregression, SERIES).bootstrap(kind="parametric")


def test_progress(fit, capsys):
    fit.bootstrap(10)
    assert not capsys.readouterr().err
    fit.bootstrap(10, progress=True)
    assert "Bootstrap" in capsys.readouterr().err


def test_bad_requests(fit, rows):
    x = np.array([-3, -2, -1.5, -0.5, 1, 1.5, 2, 4])
    separated = troubled("no_maximum", logit, {"y": x > 0, "X": np.c_[np.ones(8), x]})
    for run, message in [
        (lambda: fit.bootstrap(1), "n must"),
        (lambda: fit.bootstrap(10**9), "n must"),
        (lambda: fit.bootstrap(seed=-1), "seed must"),
        (lambda: fit.bootstrap(kind="row"), "Did you mean 'rows'"),
        (lambda: fit.bootstrap(kind="clusters"), "go together"),
        (lambda: fit.bootstrap(cluster=np.zeros(30)), "same cluster label"),
        (lambda: rows.confint(method="basic"), "Unknown method"),
        (lambda: separated.bootstrap(), "needs an estimate"),
        (lambda: troubled("not_identified", redundant, TREES).bootstrap(), "needs an estimate"),
    ]:
        with pytest.raises((ml.ModelError, ml.DataError), match=message):
            run()


def test_hac_errors_get_blocks():
    y = np.convolve(np.random.default_rng(0).normal(size=402), [1, 1, 1], "valid")
    boot = ml.fit(normal, y, covariance="hac", lags=7).bootstrap(1000)
    sums = np.convolve(np.r_[y, y[:7]] - y.mean(), np.ones(8), "valid")
    assert boot.kind == "blocks"
    assert_spread(boot, "mu", np.sqrt(np.mean(sums**2) / 8 / 400))
    with pytest.raises(ml.ModelError, match="lags"):
        ml.fit(normal, y).bootstrap(10, kind="blocks")


def test_the_edge_of_a_support_gets_no_interval():
    @ml.model(start=ml.real(), scale=ml.positive())
    def shifted(y, start, scale):
        return jnp.where(y >= start, (start - y) / scale - jnp.log(scale), -jnp.inf)

    with pytest.warns(ml.FitWarning, match="Not smooth"):
        fit = ml.fit(shifted, SKEWED)
    with pytest.warns(ml.FitWarning, match="No error or interval for start:"):
        boot = fit.bootstrap(10)
    assert np.isnan([*boot.confint()["start"], boot.standard_errors["start"]]).all()
    assert np.isnan(boot.derive(lambda p: p["start"] + p["scale"]).confint()["derived"]).all()
    assert np.isfinite(boot.confint()["scale"]).all()


def test_one_treated_cluster_gets_no_interval():
    labels = np.arange(30) // 3
    fit = ml.fit(ml.regression(normal, mu="treated"), {"y": SKEWED, "treated": labels == 0})
    with pytest.warns(ml.FitWarning, match="without one cluster"):
        boot = fit.bootstrap(20, cluster=labels)
    assert boot.n_failed == 0
    assert np.isnan(boot.standard_errors["mu"]).tolist() == [False, True]
