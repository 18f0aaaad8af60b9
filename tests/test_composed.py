"""Parts, penalties, yields and bins, against closed forms and SciPy."""

import json
import pickle

import dask.array
import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from common import assert_right, design, log_normal, rng
from scipy import optimize, stats

import mlefit as ml
from mlefit import distributions as ready

matplotlib.use("Agg")
REAL, POSITIVE = ml.real(), ml.positive()
precise = ml.model(mu=REAL)(lambda y, mu: log_normal(y, mu, 1.0))
rough = ml.model(mu=REAL)(lambda z, mu: log_normal(z, mu, 3.0))
Y, Z = rng(0).normal(5, 1, 60), rng(1).normal(5, 3, 90)
BOTH, DATA = ml.combine(a=precise, b=rough), {"a": Y, "b": Z}
MEAN = (Y.sum() + Z.sum() / 9) / 70
linear = ml.model(beta=ml.real("X"))(lambda y, X, beta: log_normal(y, X @ beta, 1.0))
linear = linear.replace(sampler=lambda key, X, beta: X @ beta + jax.random.normal(key))
X = design(*rng(2).normal(size=(3, 60)))


def test_parts_share_a_parameter():
    fit = ml.fit(BOTH, DATA)
    assert_right(fit, {"mu": MEAN}, {"mu": 70**-0.5})
    own = stats.norm.logpdf(Y, MEAN).sum(), stats.norm.logpdf(Z, MEAN, 3).sum()
    assert fit.parts == {"a": (60, pytest.approx(own[0])), "b": (90, pytest.approx(own[1]))}
    assert fit.loglik == pytest.approx(sum(own)) == ml.loglik(BOTH, DATA, fit.estimates)
    assert fit.n_observations == 150 and "Part b: observations 90" in str(fit)
    ends = MEAN + stats.norm.ppf([0.025, 0.975]) / 70**0.5
    np.testing.assert_allclose(fit.confint(method="profile")["mu"], ends, rtol=1e-6)
    null = ml.fit(BOTH, DATA, fixed={"mu": 5})
    for test in (ml.lr_test(null, fit), ml.score_test(null), fit.wald_test(lambda p: p["mu"] - 5)):
        assert test.statistic == pytest.approx(70 * (MEAN - 5) ** 2)
    np.testing.assert_allclose(fit.residuals(part="b"), (Z - MEAN) / 3, atol=1e-6)
    assert {name: list(own) for name, own in fit.simulate().items()} == {"a": ["y"], "b": ["z"]}


@pytest.mark.parametrize(
    ("first", "data", "options"),
    [
        (precise, np.r_[Y, 9], {"weights": {"a": np.r_[np.ones(60), 0]}}),
        (precise, dask.array.from_array(Y, chunks=25), {}),
        (ml.joint_model(mu=REAL)(lambda y, mu: log_normal(y, mu, 1.0).sum()), Y, {}),
        (precise, Y, {"optimizer": "bfgs"}),
    ],
    ids=["weights", "Dask", "joint", "another optimizer"],
)
def test_kinds_of_part(first, data, options):
    fit = ml.fit(ml.combine(a=first, b=rough), {"a": data, "b": Z}, **options)
    assert_right(fit, {"mu": MEAN}, {"mu": 70**-0.5})


def test_large_parts_with_parameters_of_their_own():
    y, z = rng(0).gamma(2, 3, 30_000), rng(1).normal(1, 2, 5000)
    fit = ml.fit(
        ml.combine(a=ready.gamma, b=ready.normal, c=ready.exponential),
        {"a": y, "b": z, "c": [2, 4]},
    )
    shape, _, scale = stats.gamma.fit(y, floc=0)
    wanted = {"shape": shape, "scale": scale, "mu": z.mean(), "sigma": z.std(), "rate": 1 / 3}
    assert fit.ok and fit.estimates == pytest.approx(wanted, rel=1e-6)


def test_robust_errors_and_the_bootstrap_respect_the_parts():
    fit = ml.fit(BOTH, DATA, covariance="sandwich")
    meat = ((Y - MEAN) ** 2).sum() + ((Z - MEAN) ** 2).sum() / 81
    assert fit.standard_errors["mu"] == pytest.approx(meat**0.5 / 70)
    apart = ml.fit(BOTH, {"a": Y, "b": Z + 100}).bootstrap(2000)  # pooled rows would spread more
    spread = (60 * Y.var() + 90 * Z.var() / 81) ** 0.5 / 70
    assert apart.standard_errors["mu"] == pytest.approx(spread, rel=0.05)
    assert np.isfinite(apart.confint(method="bca")["mu"]).all()
    clustered = ml.fit(BOTH, DATA, cluster={"a": np.arange(60) // 2})
    meat = ((Y - MEAN).reshape(30, 2).sum(axis=1) ** 2).sum() + ((Z - MEAN) ** 2).sum() / 81
    assert clustered.standard_errors["mu"] == pytest.approx((meat * 120 / 119) ** 0.5 / 70)
    assert clustered.bootstrap(1000).standard_errors["mu"] == pytest.approx(meat**0.5 / 70, rel=0.1)


def test_one_reading_keeps_its_models_error():
    shifted = ml.model(mu=REAL, bias=REAL)(lambda y, mu, bias: log_normal(y, mu + bias, 1.0))
    blank = ml.model(bias=REAL)(lambda reading, bias: log_normal(reading, bias, 0.5))
    model, data = ml.combine(main=shifted, blank=blank), {"main": Y, "blank": [0.3]}
    fit = ml.fit(model, data, covariance="sandwich")
    errors = {"mu": (0.25 + Y.var() / 60) ** 0.5, "bias": 0.5}
    assert_right(fit, {"mu": Y.mean() - 0.3, "bias": 0.3}, errors)
    assert fit.bootstrap(2000).standard_errors == pytest.approx(errors, rel=0.05)


def ridge(model=linear):
    return ml.penalized(model, lambda beta: -10 * jnp.sum(beta[1:] ** 2))


def test_a_ridge():
    fit = ml.fit(ridge(), {"y": Y, "X": X})
    inverse = np.linalg.inv(X.T @ X + np.diag([0, 20, 20, 20]))
    beta, k = inverse @ X.T @ Y, np.trace(inverse @ X.T @ X)
    assert_right(fit, {"beta": beta}, {"beta": inverse.diagonal() ** 0.5})
    loglik = stats.norm.logpdf(Y, X @ beta).sum()
    assert (fit.loglik, fit.aic) == pytest.approx((loglik, 2 * k - 2 * loglik))
    assert fit.penalty == pytest.approx(-10 * beta[1:] @ beta[1:]) and "Penalised" in str(fit)
    np.testing.assert_allclose(fit.confint(method="profile")["beta"], fit.confint()["beta"], 1e-5)
    ranking = ml.compare(ridge=fit, plain=ml.fit(linear, {"y": Y, "X": X}))
    assert ranking.aic[ranking.names.index("ridge")] == pytest.approx(fit.aic)
    spread = (inverse @ X.T @ X @ inverse).diagonal() ** 0.5
    found = fit.bootstrap(2000, kind="parametric").standard_errors["beta"]
    np.testing.assert_allclose(found, spread, rtol=0.06)


@pytest.mark.parametrize(
    "fit",
    [
        lambda model: ml.fit(model, np.tile(Y, 100)),
        lambda model: ml.fit(model, Y, weights=np.full(60, 100)),
        lambda model: ml.fit(model, Y, sampling_weights=np.full(60, 100)),
        lambda model: ml.fit(model, dask.array.from_array(np.tile(Y, 100), chunks=2500)),
        lambda model: ml.fit_many(model, np.tile(Y, (20, 100)))[17],
        lambda model: ml.fit(ml.censored(model, right=99), np.tile(Y, 100)),
        lambda model: ml.fit(ml.combine(a=model), {"a": np.tile(Y, 100)}),
    ],
    ids=["rows", "weights", "sampling weights", "Dask", "many", "censored", "a part"],
)
def test_a_penalty_counts_once(fit):
    found, mean = fit(ml.penalized(precise, lambda mu: -2000 * mu**2)), 0.6 * Y.mean()
    assert found.estimates["mu"] == pytest.approx(mean)
    assert found.loglik == pytest.approx(100 * stats.norm.logpdf(Y, mean).sum())


def test_a_penalty_makes_a_maximum_where_there_was_none():
    model = ml.regression(ready.bernoulli, p="x")
    data = {"x": np.arange(-4.5, 5), "y": np.arange(10) > 4}
    fit = ml.fit(ml.penalized(model, lambda p: -p @ p / 2), data)
    cost = lambda b: np.logaddexp(0, -b * np.abs(data["x"])).sum() + b**2 / 2
    assert fit.ok and fit.estimates["p"][1] == pytest.approx(optimize.minimize_scalar(cost).x)


flat = ml.normalized(ml.model()(lambda y: 0 * y), lower=0, upper=10)
line = ml.truncated(ready.normal, lower=0, upper=10)
SPECTRUM = ml.extended(signal=line, background=flat)
EVENTS = np.r_[rng(0).normal(6, 0.3, 150), rng(1).uniform(0, 10, 850)]


def test_one_yield_is_a_poisson_count():
    fit = ml.fit(ml.extended(events=ready.normal), Y)
    errors = {"events_yield": 60**0.5, "mu": Y.std() / 60**0.5}
    assert_right(fit, {"events_yield": 60, "mu": Y.mean()}, errors)
    shape = stats.norm.logpdf(Y, Y.mean(), Y.std()).sum()
    assert fit.loglik == pytest.approx(shape + 60 * np.log(60) - 60)
    for kind in ("rows", "parametric"):
        spread = fit.bootstrap(2000, kind=kind).standard_errors["events_yield"]
        assert spread == pytest.approx(60**0.5, rel=0.06)
    assert np.bincount(fit.simulate(500)["data_set"]).var() == pytest.approx(60, rel=0.2)


def test_weighted_events():
    weights = rng(3).uniform(0.5, 4, 60)
    fit = ml.fit(ml.extended(events=precise), Y, sampling_weights=weights)
    total, mean = weights.sum(), np.average(Y, weights=weights)
    errors = np.linalg.norm([weights, weights * (Y - mean) / total], axis=1)
    wanted = dict(zip(fit.labels, (total, mean))), dict(zip(fit.labels, errors))
    assert_right(fit, *wanted)
    assert np.isfinite(fit.confint()["events_yield"]).all()
    edges = np.r_[-np.inf, np.linspace(3, 7, 9), np.inf]
    sums = [np.histogram(Y, edges, weights=weights**power)[0] for power in (1, 2)]
    data = {"low": edges[:-1], "high": edges[1:], "count": sums[0], "variance": sums[1]}
    binned = ml.fit(ml.binned(ml.extended(events=ready.normal)), data)
    assert binned.standard_errors["events_yield"] == pytest.approx(errors[0], rel=0.1)


def test_a_peak_on_a_background_needs_no_start():
    def cost(t):
        return t[0] + t[1] - np.log(t[0] * stats.norm.pdf(EVENTS, *t[2:]) + t[1] / 10).sum()

    best = optimize.minimize(cost, [150, 850, 6, 0.3], method="Nelder-Mead", tol=1e-9)
    fit = ml.fit(SPECTRUM, EVENTS)
    assert fit.ok and fit.loglik == pytest.approx(-best.fun)
    np.testing.assert_allclose(list(fit.estimates.values()), best.x, rtol=1e-5)
    assert fit.membership()[:, 0].sum() == pytest.approx(best.x[0], rel=1e-5)
    top, pulls = fit.plot().axes
    assert [text.get_text() for text in top.get_legend().texts][2:] == ["signal", "background"]
    assert 0.6 < np.std([bar.get_height() for bar in pulls.containers[0]]) < 1.4
    assert fit.goodness_of_fit(19).p_values["ks"] > 0.05


def test_an_upper_limit_on_a_yield():
    y, shape = rng(5).uniform(0, 10, 300), {"mu": 6.0, "sigma": 0.3}
    y = y[np.abs(y - 6) > 0.1]
    with pytest.warns(ml.FitWarning, match="At a bound"):
        fit = ml.fit(SPECTRUM, y, fixed=shape)

    def profile(signal):
        cost = lambda b: signal + b - np.log(signal * stats.norm.pdf(y, 6, 0.3) + b / 10).sum()
        return optimize.minimize_scalar(cost, bounds=(100, 500)).fun

    limit = optimize.brentq(
        lambda s: 2 * (profile(s) - profile(0)) - stats.norm.ppf(0.9) ** 2, 0, 99
    )
    ends = fit.confint(0.9, side="upper")["signal_yield"]
    assert ends == pytest.approx((0, limit), rel=1e-4)
    wald = ml.fit(precise, Y).confint(method="wald", side="lower")["mu"]
    assert wald == pytest.approx((Y.mean() - stats.norm.ppf(0.95) / 60**0.5, np.inf))


def test_a_signal_is_tested_on_its_bound():
    shape = {"mu": 2.0, "sigma": 0.3}
    y = np.r_[rng(0).normal(2, 0.3, 15), rng(1).uniform(0, 10, 200)]
    test = ml.lr_test(ml.fit(ml.extended(background=flat), y), ml.fit(SPECTRUM, y, fixed=shape))
    assert test.p_value == pytest.approx(stats.chi2.sf(test.statistic, 1) / 2)


BINS = {
    "low": [-np.inf, 3.5, 4, 5.5, 6.0],
    "high": [3.5, 4, 5, 6.0, 7.5],
    "count": [3, 9, 40, 14, 0],
}


@pytest.mark.parametrize(
    "model",
    [
        ready.normal,
        ml.normalized(
            ml.model(**ready.normal.parameters)(lambda y, mu, sigma: -(((y - mu) / sigma) ** 2) / 2)
        ),
    ],
    ids=["ready", "bare"],
)
def test_uneven_bins_with_gaps_are_multinomial(model):
    def shares(t):
        masses = np.diff(stats.norm.cdf([BINS["low"], BINS["high"]], *t), axis=0)[0]
        return masses / masses.sum()

    cost = lambda t: -stats.multinomial.logpmf(BINS["count"], 66, shares(t))
    best = optimize.minimize(cost, [5, 1], method="Nelder-Mead", tol=1e-10)
    fit = ml.fit(ml.binned(model), BINS)
    assert fit.ok and fit.loglik == pytest.approx(-best.fun) and fit.n_observations == 66
    np.testing.assert_allclose(list(fit.estimates.values()), best.x, rtol=1e-6)
    deviance = stats.power_divergence(BINS["count"], 66 * shares(best.x), lambda_=0).statistic
    assert (fit.deviance, fit.deviance_df) == (pytest.approx(deviance, rel=1e-6), 2)
    np.testing.assert_allclose(fit.predict().estimates["count"], 66 * shares(best.x), rtol=1e-5)
    assert (fit.simulate(5)["count"].sum(axis=1) == 66).all()
    assert len(fit.plot().axes) == 2
    spread = fit.bootstrap(400, kind="parametric").standard_errors
    assert spread == pytest.approx(fit.standard_errors, rel=0.15)


def test_a_histogram_beside_rows_keeps_its_models_error():
    model, data = ml.combine(a=ml.binned(ready.normal), b=ready.exponential), {"a": BINS, "b": Y}
    errors = ml.fit(model, data, covariance="sandwich").standard_errors
    assert errors["mu"] == pytest.approx(ml.fit(model, data).standard_errors["mu"])
    assert errors["rate"] == pytest.approx(Y.std() / Y.mean() ** 2 / 60**0.5)


def test_a_bin_of_counts_holds_its_low_end():
    y = rng(0).poisson(3, 200)
    data = {"low": np.arange(15), "high": np.arange(1, 16), "count": np.bincount(y, minlength=15)}
    fit = ml.fit(ml.binned(ml.extended(events=ready.poisson)), data)
    assert fit.estimates == pytest.approx({"events_yield": 200, "mu": y.mean()}, rel=1e-4)


def test_many_histograms():
    edges, model = np.linspace(2, 8, 13), ml.binned(ready.normal)
    counts = np.array([np.histogram(rng(k).normal(5, 1, 50 * k), edges)[0] for k in (1, 2, 3)])
    bins = {"low": edges[:-1], "high": edges[1:]}
    each = [ml.fit(model, bins | {"count": own}).loglik for own in counts]
    np.testing.assert_allclose(ml.fit_many(model, bins | {"count": counts}).loglik, each)


def test_everything_at_once_is_stored_whole():
    edges = np.linspace(0, 10, 41)
    bins = {"low": edges[:-1], "high": edges[1:], "count": np.histogram(EVENTS, edges)[0]}
    spectrum = ml.penalized(ml.binned(SPECTRUM), lambda sigma: log_normal(sigma, 0.3, 0.02))
    fit = ml.fit(
        ml.combine(spectrum=spectrum, control=precise), {"spectrum": bins, "control": Y + 1}
    )
    assert fit.ok and fit.estimates["signal_yield"] == pytest.approx(150, abs=40)
    assert fit.bootstrap(50).n_failed == 0 and len(fit.plot(part="spectrum").axes) == 2
    for stored in (
        pickle.loads(pickle.dumps(fit)),
        ml.Fit.from_dict(json.loads(json.dumps(fit.to_dict()))),
    ):
        assert str(stored) == str(fit) and stored.to_dict() == fit.to_dict()


def with_bins(**changes):
    return ml.fit(ml.binned(ready.normal), BINS | changes)


bell = ml.model(mu=REAL)(lambda y, mu: -((y - mu) ** 2) / 2)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ml.fit(BOTH, Y), "dict by part"),
        (lambda: ml.fit(BOTH, {"a": Y}), "In part 'b'"),
        (lambda: ml.fit(BOTH, DATA | {"c": Y}), "'c', which is no part"),
        (lambda: ml.fit(BOTH, {"a": Y, "b": [1, np.nan]}), "In part 'b'.*row 1"),
        (lambda: ml.fit(BOTH, DATA, sampling_weights={"a": Y}), "scale is arbitrary"),
        (lambda: ml.fit(BOTH, DATA).predict(), "part="),
        (lambda: ml.fit(BOTH, DATA).residuals(part="c"), "no part 'c'"),
        (lambda: ml.fit_many(BOTH, DATA), "one table"),
        (lambda: ml.combine(a=ready.normal, b=ready.poisson), "two different constraints"),
        (lambda: ml.combine(a=BOTH), "parts of its own"),
        (
            lambda: ml.fit(
                ml.combine(a=linear, b=linear),
                {"a": {"y": Y, "X": X}, "b": {"y": Y, "X": X[:, 1:]}},
            ),
            "'beta' is shared",
        ),
        (lambda: ml.penalized(linear, lambda bta: bta), "'bta', which is no parameter"),
        (
            lambda: ml.fit(ml.penalized(precise, lambda mu: jnp.log(-(mu**2))), Y),
            "penalty .* not finite",
        ),
        (lambda: ml.lr_test(*[ml.fit(ridge(), {"y": Y, "X": X})] * 2), "penalised"),
        (lambda: ml.mixture(ridge(), 2), "Apply ml.mixture first"),
        (lambda: ml.truncated(SPECTRUM, lower=1), "yields count all"),
        (lambda: ml.censored(ml.binned(precise), right=1), "bins of one histogram"),
        (lambda: ml.binned(linear), "no place for 'X'"),
        (lambda: ml.fit(ml.extended(events=bell), Y), "integrates to 2.4.*ml.normalized"),
        (lambda: ml.compare(precise, ml.extended(events=precise), data=Y), "one is extended"),
        (
            lambda: with_bins(high=[3.5, 4.2, 5, 6, 7.5]),
            "3.5 to 4.2 and from 4 to 5 overlap, in rows 1, 2",
        ),
        (lambda: with_bins(high=[3.5, 3, 5, 6, 7.5]), "row 1.*'low' must be below"),
        (lambda: with_bins(count=[3, 9.5, 4, 1, 0]), "whole number.*'variance'"),
        (lambda: with_bins(count=[3, -9, 4, 1, 0]), "negative"),
        (lambda: with_bins(variance=[1] * 5), "ml.extended"),
        (lambda: ml.fit(ml.binned(ready.normal), BINS, covariance="sandwich"), "only histograms"),
        (lambda: ml.fit(ml.penalized(precise, lambda mu: abs(mu)), Y), "minus sign"),
        (lambda: ml.fit(SPECTRUM, []), "no events.*ml.binned"),
        (
            lambda: ml.fit(
                ml.extended(signal=line, background=ready.exponential),
                np.r_[Y, stats.truncexpon.rvs(1, scale=10, size=500, random_state=0)],
                fixed={"mu": 5, "sigma": 1},
            ),
            "'background_yield' puts .* above 10",
        ),
        (
            lambda: ml.fit(
                ml.combine(**dict.fromkeys("ab", ml.regression(ready.normal, mu="center(x)"))),
                {"a": {"y": Y, "x": X[:, 1]}, "b": {"y": Y, "x": X[:, 1] + 3}},
            ),
            r"center\(x\) learns other numbers from part 'b'",
        ),
        (lambda: ml.fit(precise, Y).confint(0.4, side="upper"), "between 0.5 and 1"),
    ],
)
def test_refusals(call, words):
    with pytest.raises((ml.ModelError, ml.DataError), match=words):
        call()
