"""Predictions by name, their averages, and one interval for one quantity."""

import pickle

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from common import TREES, flagged, rng, weibull
from numpy.testing import assert_allclose
from scipy import special, stats

import mlefit as ml
from mlefit import distributions as ready

matplotlib.use("Agg")
g = rng(0)
D = pd.DataFrame({"x": g.normal(size=300), "site": g.choice(list("abc"), 300)})
D["y"] = g.poisson(np.exp(1 + 0.4 * D.x + 0.3 * (D.site == "b")))
D["w"], D["life"] = g.integers(1, 4, 300), 10 * g.weibull(1.5, 300) * np.exp(0.3 * D.x)
LIVES = D.assign(y=D.life.clip(upper=12), died=D.life < 12)
COUNTS = ml.regression(ready.poisson, mu="x + site")
NAMES = ["mean", "sd", "cdf", "survival", "hazard"]


def outcomes(law, y):
    at_risk = law.sf(y - 1) if hasattr(law, "pmf") else law.sf(y)
    density = law.pmf(y) if hasattr(law, "pmf") else law.pdf(y)
    return np.broadcast_arrays(law.mean(), law.std(), law.cdf(y), law.sf(y), density / at_risk)


def test_a_bare_density_gives_what_closed_forms_do():
    new = {"y": [0.0, 0.5, 8, 30], "x": [0.0, 1, -1, 2]}
    models = (ml.censored(own, event="died") for own in (ready.weibull, weibull))
    closed, bare = (ml.fit(ml.regression(own, scale="x"), LIVES) for own in models)
    level, slope = closed.estimates["scale"]
    law = stats.weibull_min(
        closed.estimates["shape"], scale=np.exp(level + slope * np.r_[new["x"]])
    )
    expected, found = closed.predict(new, NAMES), bare.predict(new, NAMES)
    assert_allclose([expected.estimates[name] for name in NAMES], outcomes(law, new["y"]), 1e-9)
    assert_allclose(found.to_frame(), expected.to_frame(), rtol=1e-5)
    assert (expected.low["cdf"] >= 0).all() and (expected.high["survival"] <= 1).all()


@pytest.mark.parametrize("model", [ready.poisson, ready.poisson.replace(mean=None, variance=None)])
def test_counts(model):
    fit, y = ml.fit(model, D), np.array([0, 3, 9])
    found = fit.predict(y, NAMES)
    assert_allclose(list(found.estimates.values()), outcomes(stats.poisson(D.y.mean()), y), 1e-8)
    assert_allclose(found.standard_errors["mean"], np.sqrt(D.y.mean() / 300), 1e-6)


def test_a_mean_on_both_sides_of_zero():
    bare = ml.model(m=ml.real(), s=ml.positive())(lambda y, m, s: ready.gumbel(y, m, s))
    for y in (D.x, D.x - 50, 1e4 + D.x):
        found, expected = (ml.fit(own, y).predict([0], NAMES[:2]) for own in (bare, ready.gumbel))
        assert_allclose(found.to_frame(), expected.to_frame(), rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (ml.zero_inflated(ready.poisson), D.y * (D.w > 1)),
        (ml.hurdle(ready.negative_binomial), D.y * (D.w > 1)),
        (ml.hurdle(ready.gamma), D.life * (D.w > 1)),
        (ml.truncated(ready.poisson, lower=1), D.y[D.y > 0]),
        (ml.truncated(ready.normal, lower=-1, upper=3), D.x[D.x.between(-1, 3)]),
        (ml.mixture(ready.normal, 2), D.x + 3 * (D.w > 1)),
        (ml.extended(all=ready.normal), D.x),
    ],
    ids=lambda item: getattr(item, "name", ""),
)
def test_blocks_of_exponential_families_match_the_samples_mean(model, y):
    fit = ml.fit(model, y.to_numpy())
    found = fit.predict(None, ["mean", "sd"], average=True).estimates
    assert found["mean"] == pytest.approx(y.mean(), rel=1e-6)
    assert found["sd"] == pytest.approx(fit.simulate(40)["y"].std(), rel=0.03)


def test_what_has_no_mean_is_refused():
    heavy = ml.model(m=ml.real(), s=ml.positive())(lambda y, m, s: ready.cauchy(y, m, s))
    partial = ml.model(m=ml.real())(lambda y, m: -((y - m) ** 2))
    for model, y, name, words in [
        (ready.cauchy, D.x, "mean", "heavy tails"),
        (heavy, D.x, "mean", "heavy tails"),
        (heavy, D.x, "sd", "heavy tails"),
        (partial, D.x, "survival", "integrate to 1"),
        (partial, D.y, "mean", "discrete=True"),
        (ready.categorical, D.site, "mean", "probabilities"),
    ]:
        with pytest.raises(ml.ModelError, match=words):
            ml.fit(model, y).predict(y[:2], name)


def test_several_quantiles():
    found = ml.fit(ready.normal, TREES).predict([0, 0], quantile=[0.1, 0.9])
    z = stats.norm.ppf([0.1, 0.9])
    assert_allclose(found.estimates["quantile"], [TREES.mean() + z * TREES.std()] * 2)
    assert "quantile[0.9]_low" in found.to_frame()


@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"sampling_weights": "w"}])
def test_averages_follow_the_weights_and_the_covariance(options):
    fit = ml.fit(COUNTS, D, **options)
    X = np.c_[np.ones(300), D.x, D.site == "b", D.site == "c"]
    mean, weights = np.exp(X @ fit.estimates["mu"]), D.w if options else np.ones(300)
    for data in (None, D, D.sample(frac=1, random_state=0)):
        found = fit.predict(data, "mean", by="site")
        assert found.groups == ["a", "b", "c"]
        for k, site in enumerate(found.groups):
            shares = weights * (D.site == site) / (weights * (D.site == site)).sum()
            slope = (shares * mean) @ X
            expected = shares @ mean, np.sqrt(slope @ fit.covariance @ slope)
            assert_allclose(
                [found.estimates["mean"][k], found.standard_errors["mean"][k]], expected
            )
    overall = fit.predict(None, "mean", average=True).estimates["mean"]
    assert overall == pytest.approx(np.average(D.y, weights=weights))


def test_groups_are_those_of_the_rows_that_were_kept():
    frame = D.assign(x=D.x.where(D.index % 7 > 0), tall=D.x > 0)
    found = ml.fit(COUNTS, frame, missing="drop").predict(by=["site", "tall"]).to_frame()
    kept = frame.dropna()
    expected = smf.poisson("y ~ x + site", kept).fit(disp=0).predict(kept)
    assert_allclose(found["mu"], expected.groupby([kept.site, kept.tall]).mean(), 1e-6)


@pytest.mark.parametrize("options", [{}, {"cluster": np.arange(300) // 30}])
def test_one_interval_for_one_quantity(options):
    fit = ml.fit(ml.regression(ready.bernoulli, p="x"), D.assign(y=D.y > 1), **options)
    stored = pickle.loads(pickle.dumps(fit))
    log_odds = fit.derive(lambda p: p["p[Intercept]"] + 2 * p["p[x]"]).confint()
    expected = special.expit(log_odds)
    for own in (fit, stored):
        assert_allclose(
            own.derive(lambda p: jax.nn.sigmoid(p["p"] @ np.r_[1, 2.0])).confint(), expected
        )
    for name in ("p", "mean", "survival"):
        for average in (False, True):
            found = fit.predict({"x": [2.0], "y": [0]}, name, average=average)
            assert_allclose(np.ravel([found.low[name], found.high[name]]), expected)
    change = fit.derive(lambda p: jnp.expm1(p["p[x]"])).confint()
    assert_allclose(change, np.expm1(np.array(fit.confint()["p"])[:, 1]))
    slope = fit.derive(
        lambda p: (
            p["p[x]"] * jnp.mean(0.25 / jnp.cosh((p["p"][0] + p["p"][1] * D.x.values) / 2) ** 2)
        )
    )
    effect = fit.effects("x")
    assert_allclose([effect.low["x"], effect.high["x"]], slope.confint(), 1e-5)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (ready.bernoulli, [1] * 19 + [0]),
        (ready.categorical, [0] * 17 + [1, 1, 2]),
        (ml.mixture(ready.normal, 2), D.x + 4 * (D.w > 1)),
        (ready.multivariate_normal, D[["x", "life"]][:20]),
    ],
)
def test_a_parameter_has_its_own_interval_in_every_call(model, y):
    fit = ml.fit(model, y)
    low, high = fit.derive(lambda p: p).confint()
    found = fit.predict()
    for name, ends in fit.confint().items():
        assert_allclose([low[name], high[name]], ends)
        assert_allclose([found.low[name][0], found.high[name][0]], ends)


def test_profiles_of_predictions():
    fit = ml.fit(COUNTS, D)
    found = fit.predict({"x": [0.0, 1], "site": ["a", "c"]}, "mean", method="profile")
    ends = np.exp(fit.confint(method="profile", parameters="mu[Intercept]")["mu"])[:, 0]
    assert_allclose([found.low["mean"][0], found.high["mean"][0]], ends, 1e-4)
    # The total of Poisson counts is sufficient for their average.
    average = fit.predict(None, "mean", average=True, method="profile")
    expected = ml.fit(ready.poisson, D).confint(method="profile")["mu"]
    assert_allclose([average.low["mean"], average.high["mean"]], expected, 1e-4)


def test_a_parts_prediction_is_profiled_over_all_parts():
    both = ml.fit(ml.combine(a=ready.poisson, b=ready.poisson), {"a": D.y[:9], "b": D.y[9:]})
    found = both.predict([0], "mean", part="a", method="profile")
    expected = ml.fit(ready.poisson, D).confint(method="profile")["mu"]
    assert_allclose([found.low["mean"][0], found.high["mean"][0]], expected, 1e-4)


def test_an_interval_stops_where_a_link_leaves_the_range():
    data = {"x": [0] * 10 + [1] * 10, "y": [0, 1] * 5 + [0] + [1] * 9}
    fit = ml.fit(ml.regression(ready.bernoulli, p="x", links={"p": "identity"}), data)
    found = fit.predict({"x": [1]}, "mean")
    assert_allclose(
        [found.low["mean"], found.high["mean"]], [[0.9 - 1.959964 * 0.009**0.5], [1]], 1e-6
    )
    assert fit.derive(lambda p: jnp.log(p["p[x]"] - 0.2)).confint()[0] == -np.inf


def test_a_parameter_at_its_bound_is_held_there():
    fit = flagged({"at_bound": "zero_probability"}, ml.zero_inflated(ready.poisson), D.y + 1)
    found = fit.predict([0], "mean")
    assert found.standard_errors["mean"] == pytest.approx(np.sqrt((D.y.mean() + 1) / 300), rel=1e-5)
    assert "held fixed" in str(found)


def test_new_data_are_checked_as_a_fits_are():
    model = ml.model(a=ml.real(4))(lambda x, w, a, shift=0: ready.normal(x, a[w] + shift, 1))
    fit = ml.fit(model, D, fixed={"a[0]": 0})
    for new, words in [
        ({"w": [7]}, "out of range"),
        ({"w": [1.5]}, "whole"),
        ({"w": [1], "shift": 1}, "shift"),
    ]:
        with pytest.raises(ml.DataError, match=words):
            fit.predict(new, lambda a, w: a[w])


def test_intervals_of_a_derived_quantity_print():
    derived = ml.fit(ready.normal, TREES).derive(lambda p: {"twice": 2 * p["mu"]})
    assert "95% interval" in str(derived.confint()) and "twice" in str(derived.confint())
    assert list(derived.confint(method="profile").to_frame()) == ["estimate", "low", "high"]
    assert pickle.loads(pickle.dumps(derived)).confint() == derived.confint()


def test_a_plot_against_a_covariate():
    fit = ml.fit(COUNTS, D)
    prediction = fit.predict(None, "mean")
    ax = prediction.plot(x="x", by="site")
    assert [text.get_text() for text in ax.get_legend().texts] == ["site a", "site b", "site c"]
    order = D[D.site == "b"].sort_values("x")
    assert_allclose(
        ax.lines[1].get_xydata().T, [order.x, prediction.estimates["mean"][order.index]]
    )
    assert prediction.plot(x="x").lines[0].get_linestyle() == "None"  # a line would zigzag
    ticks = fit.predict(by="site").plot().get_xticklabels()
    assert [tick.get_text() for tick in ticks] == ["a", "b", "c"]
    matplotlib.pyplot.close("all")


def test_survival_curves_lie_over_kaplan_and_meiers():
    frame = LIVES.assign(y=np.minimum(D.life, 5 * D.w), died=D.life < 5 * D.w)
    fit = ml.fit(ml.censored(ready.weibull, event="died"), frame)
    law = stats.weibull_min(fit.estimates["shape"], scale=fit.estimates["scale"])
    for ax, rows in (
        (fit.plot().axes[1], frame),
        (fit.plot(by="site").axes[0], frame[D.site == "a"]),
    ):
        (times, steps), (grid, curve) = (line.get_data() for line in ax.lines[:2])
        expected = stats.ecdf(stats.CensoredData.right_censored(rows.y, ~rows.died)).sf
        assert_allclose(steps[1:], expected.evaluate(times[1:]), atol=1e-6)
        assert_allclose(curve, law.sf(grid))
        assert "Kaplan-Meier" in ax.get_legend().texts[0].get_text()
    matplotlib.pyplot.close("all")
