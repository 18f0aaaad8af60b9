"""The reference model's numbers, evaluation at a point, and storing a fit."""

import dataclasses
import io
import json
import pickle
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from common import TREES, assert_right, flagged, log_normal, normal, normal_truth
from statsmodels.tsa.ar_model import AutoReg

import mlefit as ml

STORED = Path(__file__).parent / "stored"


def test_the_closed_form():
    fit = ml.fit(normal, TREES)
    assert_right(fit, *normal_truth(TREES), within=1e-9, rtol=1e-7)
    loglik = scipy.stats.norm.logpdf(TREES, TREES.mean(), TREES.std()).sum()
    assert (fit.loglik, fit.aic, fit.bic) == pytest.approx(
        (loglik, 4 - 2 * loglik, 2 * np.log(12) - 2 * loglik), rel=1e-13
    )
    np.testing.assert_allclose(fit.correlation, np.eye(2), atol=1e-7)
    assert type(fit.estimates["mu"]) is float and fit.labels == ["mu", "sigma"]
    half = scipy.stats.norm.ppf(0.95) * TREES.std() / np.sqrt(12)
    assert fit.confint(0.9)["mu"] == pytest.approx((TREES.mean() - half, TREES.mean() + half))
    assert fit.to_frame().loc["sigma", "estimate"] == pytest.approx(TREES.std())


def test_value_score_and_information_at_a_point():
    at, d = {"mu": 122, "sigma": 20}, TREES - 122
    assert ml.loglik(normal, TREES, at) == pytest.approx(scipy.stats.norm.logpdf(d, 0, 20).sum())
    score = {"mu": d.sum() / 400, "sigma": d @ d / 8000 - 12 / 20}
    assert ml.score(normal, TREES, at) == pytest.approx(score, rel=1e-12)
    cross = 2 * d.sum() / 8000
    expected = [[12 / 400, cross], [cross, 3 * d @ d / 20**4 - 12 / 400]]
    np.testing.assert_allclose(ml.information(normal, TREES, at), expected, rtol=1e-12)


def test_a_surface():
    mu, sigma = np.arange(50, 201), np.arange(10, 41)
    surface = ml.surface(normal, TREES, {"sigma": sigma, "mu": mu})
    expected = scipy.stats.norm.logpdf(TREES[:, None, None], mu, sigma[:, None]).sum(axis=0)
    np.testing.assert_allclose(surface.loglik, expected, rtol=1e-12)
    assert surface.maximum == {"sigma": 21, "mu": 123} and len(surface.to_frame()) == expected.size
    line = ml.surface(normal, TREES, {"mu": mu}, fixed={"sigma": 20})
    np.testing.assert_allclose(line.loglik, expected[10], rtol=1e-12)


@pytest.mark.parametrize("reduce", [jnp.asarray, jnp.sum], ids=["contributions", "total"])
def test_a_joint_model(reduce):
    @ml.joint_model(c=ml.real(), phi=ml.interval(-1, 1), sigma=ml.positive())
    def autoregression(y, c, phi, sigma):
        return reduce(log_normal(y[1:], c + phi * y[:-1], sigma))

    fit, reference = ml.fit(autoregression, TREES), AutoReg(TREES, 1).fit()
    assert_right(fit, *(dict(zip(("c", "phi"), x)) for x in (reference.params, reference.bse)))
    with pytest.raises(ml.ModelError, match="cannot be weighted"):
        ml.fit(autoregression, TREES, weights=np.ones(12))
    with pytest.raises(ml.DataError, match="cannot skip rows"):
        ml.fit(autoregression, np.r_[TREES, np.nan], missing="drop")


def test_a_fit_is_immutable():
    fit = ml.fit(ml.model(mu=ml.real(1))(lambda y, mu: log_normal(y, mu[0], 1.0)), TREES)
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.loglik = 0
    for array in (fit.estimates["mu"], fit.standard_errors["mu"], fit.covariance):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
    fit.estimates["mu"] = 0
    assert fit.estimates["mu"] == pytest.approx(TREES.mean())


def redundant_fit():
    model = ml.model(b=ml.real(2), sigma=ml.positive())(
        lambda y, b, sigma: log_normal(y, b.sum(), sigma)
    )
    return flagged({"not_identified": "b[0] b[1]"}, model, TREES)


def test_storing_keeps_everything_but_the_model_and_data():
    fit = redundant_fit()
    text = json.dumps(fit.to_dict(), allow_nan=False, sort_keys=True)
    for copy in (pickle.loads(pickle.dumps(fit)), ml.Fit.from_dict(json.loads(text))):
        assert str(copy) == str(fit) and copy.to_dict() == fit.to_dict()
        with pytest.raises(ml.ModelError, match=r"start=fit\.estimates"):
            copy.bootstrap()
    with pytest.raises(ml.DataError, match="upgrade"):
        ml.Fit.from_dict({**fit.to_dict(), "format": 99})


@pytest.mark.parametrize(
    "load",
    [
        lambda: ml.Fit.from_dict(json.loads((STORED / "format_1.json").read_text())),
        lambda: pickle.loads((STORED / "format_1.pickle").read_bytes()),
    ],
    ids=["json", "pickle"],
)
def test_files_in_format_1_open(load):
    """They hold `redundant_fit()`, and must never be written again."""
    fit = load()
    assert fit.problems[0].kind == "not_identified" and "b[1]" in str(fit)
    assert fit.standard_errors["sigma"] == pytest.approx(TREES.std() / np.sqrt(24))
    total = fit.derive(lambda p: p["b"].sum())
    assert (total.estimate, total.standard_error) == pytest.approx(
        (TREES.mean(), TREES.std() / np.sqrt(12))
    )
    assert fit.n_parameters == 3 and redundant_fit().n_parameters == 2
    for copy in (fit, pickle.loads(pickle.dumps(fit))):
        assert ml.compare(copy, ml.fit(normal, TREES)).differences == pytest.approx([0, 2])


def test_cluster_errors_in_format_1_keep_their_normal_intervals():
    """The file holds a fit of `normal` to the trees, in four clusters of three."""
    fit = ml.Fit.from_dict(json.loads((STORED / "format_1_clustered.json").read_text()))
    error = scipy.stats.sem(TREES.reshape(4, 3).mean(axis=1))
    for copy in (fit, pickle.loads(pickle.dumps(fit))):
        assert copy.confint()["mu"] == pytest.approx(
            scipy.stats.norm.interval(0.95, TREES.mean(), error)
        )
        test = copy.wald_test(lambda p: p["mu"] - 110)
        assert test.p_value == pytest.approx(2 * scipy.stats.norm.sf(TREES.mean(), 110, error))
        assert "only 4 clusters" in str(copy) and "df" not in copy.to_frame()


@pytest.mark.parametrize(
    "load",
    [
        lambda: ml.Fit.from_dict(json.loads((STORED / "format_2.json").read_text())),
        lambda: pickle.loads((STORED / "format_2.pickle").read_bytes()),
    ],
    ids=["json", "pickle"],
)
def test_files_in_format_2_open(load):
    """They hold the same clusters with the first one treated, and must never be written again."""
    fit, means = load(), TREES.reshape(4, 3).mean(axis=1)
    assert [(p.kind, p.parameters) for p in fit.problems] == [("few_clusters", ("beta[1]",))]
    error = np.sqrt(4 / 3 * means[1:].var() / 3)
    assert fit.derive(lambda p: p["beta"][0]).confint() == pytest.approx(
        scipy.stats.t.interval(0.95, 2, means[1:].mean(), error)
    )
    assert np.isnan(fit.derive(lambda p: p["beta"].sum()).standard_error)
    with pytest.raises(ml.ModelError, match="independent"):
        ml.lr_test(ml.fit(normal, TREES), fit)


def test_a_composed_fit_in_format_2_opens():
    """The trees in two parts, with sigma 20 and a prior of 100 ± 10. Never to be written again."""
    fit = ml.Fit.from_dict(json.loads((STORED / "format_2_composed.json").read_text()))
    mean = (TREES.sum() + 4 * 100) / 16
    assert (fit.estimates["mu"], fit.standard_errors["mu"]) == pytest.approx((mean, 5))
    second = scipy.stats.norm.logpdf(TREES[4:], mean, 20).sum()
    assert fit.parts["second"] == pytest.approx((8, second))
    assert (fit.penalty, fit.n_parameters) == pytest.approx((-((mean - 100) ** 2) / 200, 0.75))


def test_a_fit_with_latent_values_in_format_2_opens():
    """The trees in four plots, with both spreads fixed at 10. Never to be written again."""
    fit = ml.Fit.from_dict(json.loads((STORED / "format_2_latent.json").read_text()))
    means = TREES.reshape(4, 3).mean(axis=1)
    np.testing.assert_allclose(fit.latent.estimates["mu_plot"], 0.75 * (means - TREES.mean()))
    np.testing.assert_allclose(fit.latent.standard_errors["mu_plot"], 5)
    assert "mu_plot[d]" in str(fit.latent) and "4 independent groups" in str(fit)


def test_a_stratified_regression_in_format_2_opens():
    """The trees' mean as an intercept, in three strata of four. Never to be written again."""
    fit = ml.Fit.from_dict(json.loads((STORED / "format_2_strata.json").read_text()))
    error = np.sqrt(4 * TREES.reshape(3, 4).var(axis=1, ddof=1).sum()) / 12
    assert np.ravel(fit.confint()["mu"]) == pytest.approx(
        scipy.stats.t.interval(0.95, 9, TREES.mean(), error)
    )
    assert "3 strata" in str(fit)
    assert list(ml.table(fit).to_frame().dropna().parameter) == ["mu[Intercept]"]


def test_a_pickle_names_no_private_path():
    class PublicOnly(pickle.Unpickler):
        def find_class(self, module, name):
            assert (module, name) in [("mlefit", "Fit"), ("builtins", "getattr")]
            return super().find_class(module, name)

    fresh = ml.fit(normal, TREES, cluster=np.arange(12) // 3)
    for stored in (pickle.dumps(fresh), *map(Path.read_bytes, STORED.glob("*.pickle"))):
        assert isinstance(PublicOnly(io.BytesIO(stored)).load(), ml.Fit)
