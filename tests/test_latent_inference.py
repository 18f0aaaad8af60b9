"""What follows a fit with latent values, against the closed forms of a balanced layout."""

import json
import pickle

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from common import assert_right, log_normal, rng
from scipy import integrate, optimize, special, stats

import mlefit as ml
from mlefit.distributions import bernoulli, normal

matplotlib.use("Agg")
GROUPS = np.arange(150) // 5
Y = rng(0).normal(rng(1).normal(3, 1.5, 30)[GROUPS])
DATA = {"y": Y, "g": [f"${k:02}" for k in GROUPS]}
MEANS, WITHIN = Y.reshape(30, 5).mean(axis=1), Y.reshape(30, 5).var(axis=1, ddof=1).mean()
BETWEEN = MEANS.var() - WITHIN / 5
SHARE = BETWEEN / MEANS.var()  # by which a group's mean is shrunk
MIXED = ml.regression(normal, mu="(1 | g)")


@ml.model(mu=ml.real(), sigma=ml.positive(), sd=ml.positive(), u=ml.latent("g"))
def by_hand(y, g, mu, sigma, sd, u):
    return log_normal(y, mu + sd * u[g], sigma)


@pytest.fixture(scope="module")
def fit():
    return ml.fit(MIXED, DATA)


def exact(mu, sigma, sd):
    return stats.multivariate_normal.logpdf(Y.reshape(30, 5) - mu, cov=sd**2 + sigma**2 * np.eye(5))


def test_modes_and_their_spread(fit):
    assert (fit.n_parameters, fit.aic) == pytest.approx((3, 6 - 2 * fit.loglik))
    np.testing.assert_allclose(fit.latent.estimates["mu_g"], SHARE * (MEANS - Y.mean()), atol=1e-6)
    np.testing.assert_allclose(
        fit.latent.standard_errors["mu_g"], (SHARE * WITHIN / 5) ** 0.5, 1e-6
    )
    standard = ml.fit(by_hand, DATA).latent.estimates["u"]
    np.testing.assert_allclose(standard * BETWEEN**0.5, SHARE * (MEANS - Y.mean()), atol=1e-6)
    assert fit.latent.to_frame()["level"].iloc[7] == "$07" and "mu_g[$07]" in str(fit.latent)
    (ax,) = fit.plot().axes
    assert ax.get_yticklabels()[0].get_text() == rf"\${MEANS.argmin():02}"


def test_profiles_and_derived_quantities(fit):
    def fall(sd):
        best = optimize.minimize_scalar(lambda s: -exact(Y.mean(), s, sd).sum(), bounds=(0.5, 2))
        return 2 * (fit.loglik + best.fun) - stats.chi2.ppf(0.95, 1)

    ends = [optimize.brentq(fall, BETWEEN**0.5, end) for end in (0.1, 9)]
    np.testing.assert_allclose(fit.confint(method="profile")["mu_g_sd"], ends, rtol=1e-4)
    total = fit.derive(lambda p: p["mu_g_sd"] ** 2 + p["sigma"] ** 2 / 5)
    assert total.standard_error == pytest.approx(MEANS.var() * (2 / 30) ** 0.5, rel=1e-4)


@pytest.mark.filterwarnings("ignore::mlefit.FitWarning")
def test_a_spread_is_tested_on_its_bound():
    data = DATA | {"y": rng(2).normal(rng(3).normal(0, 0.4, 30)[GROUPS])}
    for model, name in ((MIXED, "mu_g_sd"), (by_hand, "sd")):
        full = ml.fit(model, data)
        for null in (ml.fit(normal, data), ml.fit(model, data, fixed={name: 0})):
            test = ml.lr_test(null, full)
            assert test.statistic > 1
            assert test.p_value == pytest.approx(stats.chi2.sf(test.statistic, 1) / 2)


def test_a_random_slope_gets_stram_and_lees_mixture():
    x = np.tile(np.arange(5.0) - 2, 30)
    data = DATA | {"x": x, "y": Y + x * rng(4).normal(0, 0.3, 30)[GROUPS]}
    fits = (ml.fit(ml.regression(normal, mu=f"x + ({own} | g)"), data) for own in ("1", "x"))
    test = ml.lr_test(*fits)
    assert test.p_value == pytest.approx(stats.chi2.sf(test.statistic, [1, 2]).mean())


def test_robust_errors_and_the_bootstrap_go_by_group(fit):
    robust = fit.with_covariance("sandwich")
    np.testing.assert_allclose(
        robust.confint()["mu"],
        np.reshape(stats.ttest_1samp(MEANS, 0).confidence_interval(), (2, 1)),
        1e-4,
    )
    pairs = ml.fit(MIXED, DATA, cluster=GROUPS // 2).standard_errors["mu"]
    assert pairs == pytest.approx(stats.sem(MEANS.reshape(15, 2).mean(axis=1)))
    for kind in (None, "parametric"):
        found = fit.bootstrap(200, kind=kind)
        assert found.standard_errors["mu"] == pytest.approx(MEANS.std() / 30**0.5, rel=0.12)
        assert np.median(found.replicates["mu_g_sd"]) == pytest.approx(BETWEEN**0.5, rel=0.06)
        assert np.isfinite(found.confint(method="bca")["mu"]).all()


@pytest.mark.parametrize("model", [MIXED, by_hand], ids=["formula", "bare density"])
def test_simulation_and_residuals(model):
    fit = ml.fit(model, DATA)
    drawn = fit.simulate(100)["y"].reshape(100, 30, 5)
    assert drawn.var(axis=2, ddof=1).mean() == pytest.approx(WITHIN, rel=0.04)
    assert drawn.mean(axis=2).var(axis=0, ddof=1).mean() == pytest.approx(MEANS.var(), rel=0.08)
    squares = np.mean([fit.residuals(seed=seed) ** 2 for seed in range(20)])
    assert squares == pytest.approx(1, abs=0.04)  # at the modes it would be 0.82


def test_a_chain_is_simulated_from_its_own_density():
    def walk(h, step):
        return log_normal(jnp.diff(h, prepend=0), 0, step)

    declare = ml.model(step=ml.positive(), h=ml.latent(150, log_density=walk))
    model = declare(lambda y, t, h: normal(y, h[t], 0.5))
    model = model.replace(sampler=lambda key, t, h: h[t] + 0.5 * jax.random.normal(key))
    fit = ml.fit(model, {"y": Y.cumsum(), "t": np.arange(150)}, fixed={"step": 2})
    steps = np.diff(fit.simulate(30)["y"])
    assert steps.var() == pytest.approx(4.5, rel=0.06)


def test_prediction_for_known_and_unseen_groups(fit):
    found = fit.predict({"g": ["$03", "new"]})
    assert found.averaged.tolist() == [False, True] and "averaged over groups: 1" in str(found)
    mean = lambda t: t[0] + (MEANS[3] - t[0]) / (1 + t[1] ** 2 / 5 / t[2] ** 2)
    point = np.array([Y.mean(), WITHIN**0.5, BETWEEN**0.5])
    slopes = optimize.approx_fprime(point, mean)
    errors = np.sqrt([slopes @ fit.covariance @ slopes + SHARE * WITHIN / 5, MEANS.var() / 30])
    np.testing.assert_allclose(found.estimates["mu"], [mean(point), Y.mean()], rtol=1e-6)
    np.testing.assert_allclose(found.standard_errors["mu"], errors, rtol=1e-4)
    np.testing.assert_allclose(found.high["mu"], [mean(point), Y.mean()] + 1.96 * errors, rtol=1e-4)
    own = ml.fit(by_hand, DATA).predict({"g": ["$03", "new"]}, lambda mu, sd, u, g: mu + sd * u[g])
    np.testing.assert_allclose(own.standard_errors["prediction"], errors, rtol=1e-4)


def test_an_average_is_not_the_value_at_zero():
    data = DATA | {"x": (x := rng(2).normal(size=150)), "y": Y + x > 2}
    fit = ml.fit(ml.regression(bernoulli, p="x + (1 | g)"), data)
    eta, sd = fit.estimates["p"].sum(), fit.estimates["p_g_sd"]
    mean = integrate.quad(lambda u: special.expit(eta + sd * u) * stats.norm.pdf(u), -9, 9)[0]
    for found in (fit.predict({"x": [1]}), fit.predict({"x": [1], "g": ["$01"]}, groups="average")):
        assert found.estimates["p"] == pytest.approx([mean], abs=1e-5) and found.averaged.all()
        assert 0 < found.low["p"] < mean < found.high["p"] < 1


def test_parts_and_penalties():
    reading = ml.model(mu=ml.real())(lambda y, mu: log_normal(y, mu, 0.2))
    fixed, weight = {"sigma": 1, "sd": 2}, 30 / 4.2
    wanted = {"mu": (weight * Y.mean() + 50) / (weight + 25)}, {"mu": (weight + 25) ** -0.5}
    both = ml.combine(groups=by_hand, reading=reading)
    assert_right(ml.fit(both, {"groups": DATA, "reading": [2.0]}, fixed=fixed), *wanted)
    prior = ml.penalized(by_hand, lambda mu: log_normal(mu, 2, 0.2))
    assert_right(ml.fit(prior, DATA, fixed=fixed), *wanted)


def test_storage(fit):
    text = json.dumps(fit.to_dict(), allow_nan=False)
    for stored in (pickle.loads(pickle.dumps(fit)), ml.Fit.from_dict(json.loads(text))):
        assert (str(stored), str(stored.latent)) == (str(fit), str(fit.latent))
        assert stored.to_dict() == fit.to_dict() and len(stored.plot().axes) == 1
    assert ml.fit(normal, Y).latent is None
