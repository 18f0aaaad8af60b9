"""Average slopes and contrasts, against statsmodels and closed forms."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from common import logit, rng
from numpy.testing import assert_allclose

import mlefit as ml
from mlefit import distributions as ready

g = rng(1)
D = pd.DataFrame({"x": g.normal(size=400), "site": g.choice(list("abc"), 400)})
D = D.assign(income=g.lognormal(8, 3, 400), treated=g.random(400) < 0.5, w=g.integers(1, 4, 400))
D["y"] = g.poisson(np.exp(0.5 + 0.4 * D.x + 0.3 * (D.site == "b") + 0.2 * D.treated))
FIGURES = ["estimate", "standard_error", "p_value", "low", "high"]


def linear(terms, data=D, **options):
    return ml.fit(ml.regression(ready.normal, mu=terms), data, **options)


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_binary_models_match_statsmodels(link):
    d = D.assign(y=1 * (D.y > 1))
    peer = getattr(smf, link)("y ~ treated + x", d).fit(disp=0).get_margeff(dummy=True)
    fit = ml.fit(ml.regression(ready.bernoulli, p="x + treated", links={"p": link}), d)
    found = fit.effects("treated", "x").to_frame()
    assert list(found.index) == ["treated[True]", "x"]
    assert_allclose(found[FIGURES], peer.summary_frame().drop(columns="z"), rtol=1e-5)


def test_slopes_go_through_transforms_and_interactions():
    fit = linear("x * site + I(x**2) + log(income)")
    b = dict(zip(fit.labels, fit.estimates["mu"]))
    found = fit.effects("x", "income", by="site")
    for k, (site, rows) in enumerate(D.groupby("site")):
        slope = (
            b["mu[x]"] + b.get(f"mu[x:site[T.{site}]]", 0) + 2 * b["mu[I(x ** 2)]"] * rows.x.mean()
        )
        assert found.estimates["x"][k] == pytest.approx(slope, rel=1e-6)
        expected = b["mu[log(income)]"] * (1 / rows.income).mean()
        assert found.estimates["income"][k] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("origin", [0, 1e9])
def test_a_spline_is_followed_to_the_ends_of_its_range(origin):
    d = D.assign(x=origin + 100 * D.x)
    cubic = linear("x + I(x**2) + I(x**3)").effects("x").to_frame()[FIGURES[:2]]
    assert_allclose(
        100 * linear("bs(x, df=3)", d).effects("x").to_frame()[FIGURES[:2]], cubic, 1e-4
    )


@pytest.mark.parametrize("step", ["w >= 2", "w > 1", "w == 2", "w == 3"])
def test_a_step_is_no_slope(step):
    fit = linear(f"w + I({step})")
    assert fit.effects("w").estimates["w"] == pytest.approx(fit.estimates["mu"][1], rel=1e-6)
    with pytest.raises(ml.ModelError, match="only in steps"):
        linear(f"x + I({step})").effects("w")


def test_two_numbers_with_a_step_between_them_are_levels():
    d = D.assign(arm=1 * D.treated)
    gap = np.diff(d.groupby("arm").y.mean())[0]
    assert linear("I(arm == 1)", d).effects("arm").estimates == {"arm[1]": pytest.approx(gap)}
    assert linear("arm", d).effects("arm").estimates == {"arm": pytest.approx(gap)}


def test_the_step_shrinks_where_the_prediction_bends():
    d = D.assign(v=D.income.round() * D.treated, x=D.x.where(D.index > 0, 1e7), y=1 * (D.y > 1))
    fit = linear("np.log1p(v)", d)
    expected = fit.estimates["mu"][1] * (1 / (1 + d.v)).mean()
    assert fit.effects("v").estimates["v"] == pytest.approx(expected, rel=1e-3)
    with pytest.raises(ml.DataError, match="no finite slope in 'v' in rows"):
        linear("np.sqrt(v)", d).effects("v")
    fit = ml.fit(ml.regression(ready.bernoulli, p="x"), d.assign(y=d.y.where(d.index > 0, 1)))
    p = fit.predict().estimates["p"]
    expected = fit.estimates["p"][1] * (p * (1 - p)).mean()
    assert fit.effects("x").estimates["x"] == pytest.approx(expected, rel=1e-6)


def test_a_hand_written_logit():
    d = D.assign(y=1 * (D.y > 1), one=1.0)
    fit = ml.fit(logit.replace(discrete=True), {"y": d.y, "X": d[["one", "x"]]})
    peer = smf.logit("y ~ x", d).fit(disp=0)
    expected = peer.get_margeff().summary_frame().drop(columns="z")
    assert_allclose(fit.effects("x").to_frame()[FIGURES], expected, rtol=1e-4)
    assert_allclose(fit.simulate(50)["y"].mean(), d.y.mean(), atol=0.02)


def test_contrasts_are_with_the_formulas_baseline():
    fit = linear("C(site, Treatment('b')) + C(w)")
    found = fit.effects("site", "w")
    assert list(found.estimates) == ["site[a]", "site[c]", "w[2]", "w[3]"]
    assert_allclose(list(found.estimates.values()), fit.estimates["mu"][1:])
    assert_allclose(list(found.standard_errors.values()), fit.standard_errors["mu"][1:])


def test_frequencies_are_repeated_rows_and_clusters_set_the_degrees_of_freedom():
    model, repeated = ml.regression(ready.poisson, mu="x + site"), D.loc[D.index.repeat(D.w)]
    fits = ml.fit(model, D, weights="w"), ml.fit(model, repeated)
    assert_allclose(*(fit.effects("x", "site").to_frame() for fit in fits), rtol=1e-6)
    fit = linear("x", cluster=D.index // 50)
    found = fit.effects("x")
    assert_allclose([found.low["x"], found.high["x"]], np.array(fit.confint()["mu"])[:, 1], 1e-6)
    assert found.p_values["x"] == pytest.approx(fit.wald_test("mu[x]").p_value, rel=1e-4)


def test_a_density_of_ones_own():
    @ml.model(level=ml.real("site"), b=ml.real("X"), c=ml.real())
    def own(y, site, X, treated, level, b, c):
        return ready.poisson(y, jnp.exp(level[site] + X @ b + c * treated))

    fit = ml.fit(own.replace(discrete=True), {**D, "X": D[["x", "w"]]})
    expected = ml.fit(ml.regression(ready.poisson, mu="site + x + w + treated"), D)
    names = "site", "x", "treated"
    assert_allclose(fit.effects(*names).to_frame(), expected.effects(*names).to_frame(), rtol=1e-4)


def test_many_rows_and_many_levels():
    n, g = 70_000, rng(2)
    d = {"x": g.normal(size=n), "level": g.integers(0, 40, n).astype(str), "half": np.arange(n) % 2}
    d["y"] = g.poisson(np.exp(0.3 * d["x"]))
    fit = ml.fit(ml.regression(ready.poisson, mu="x + level"), d)
    means = pd.Series(fit.predict().estimates["mu"]).groupby(d["half"]).mean()
    assert_allclose(
        fit.effects("x", by="half").estimates["x"], fit.estimates["mu"][1] * means, 1e-6
    )


def test_effects_on_each_category_sum_to_zero():
    fit = ml.fit(ml.regression(ml.ordinal(ready.logistic), loc="x"), D.assign(y=D.y.clip(0, 2)))
    found, p = fit.effects("x", of="p"), fit.predict().estimates["p"]
    slope = fit.estimates["loc"][0]
    assert found.estimates["x"][0] == pytest.approx(-slope * (p[:, 0] * (1 - p[:, 0])).mean())
    assert found.estimates["x"].sum() == pytest.approx(0, abs=1e-9)
    assert "x: p[2]" in str(found)


def test_random_effects_are_averaged_over():
    group = np.arange(400) // 10
    y = rng(3).poisson(np.exp(0.4 * D.x + rng(4).normal(0, 0.7, 40)[group]))
    fit = ml.fit(ml.regression(ready.poisson, mu="x + (1 | g)"), D.assign(y=y, g=group))

    def mean(p):
        return jnp.exp(p["mu"][0] + p["mu"][1] * D.x.values + p["mu_g_sd"] ** 2 / 2).mean()

    average, expected = fit.predict(None, "mean", average=True), fit.derive(mean)
    assert_allclose(average.to_frame(), expected.to_frame(), 1e-4)
    expected = fit.derive(lambda p: p["mu[x]"] * mean(p)).to_frame()
    assert_allclose(fit.effects("x").to_frame()[FIGURES[:2]], expected[FIGURES[:2]], 1e-4)
    with pytest.raises(ml.ModelError, match="cannot go by 'g'"):
        fit.effects("x", by="g")


def test_bad_requests():
    edited = D.copy()
    fit = linear("x + site", edited)
    for run, words in [
        (lambda: fit.effects(), "Name the columns.*x, site"),
        (lambda: fit.effects("income"), "no variable 'income'"),
        (lambda: fit.effects("x", of="sd"), "no variable 'x'"),
        (lambda: fit.effects("x", of=["mean", "sd"]), "one quantity"),
        (lambda: fit.effects("x", by="Site"), "Did you mean 'site'"),
        (lambda: fit.effects("x", by=[1, 2]), "one value for each row"),
    ]:
        with pytest.raises((ml.ModelError, ml.DataError), match=words):
            run()
    edited["x"] += 1
    with pytest.raises(ml.DataError, match="changed since the fit"):
        fit.effects("x")
    edited.loc[:] = edited.sort_values("x").set_index(edited.index)
    with pytest.raises(ml.DataError, match="changed since the fit"):
        fit.predict(by="site")
