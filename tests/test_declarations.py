"""Links, ordered categories, labels, gaps that are meant, strata, and tests by simulation."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from common import assert_right, flagged, rng
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.miscmodels.ordinal_model import OrderedModel

import mlefit as ml
from mlefit import distributions as ready

g = rng(5)
D = pd.DataFrame({"x": g.random(300), "site": g.choice(list("abc"), 300)})
D["y"], D["w"] = g.poisson(2 + 2 * D.x), g.uniform(1, 5, 300)
GRADES = pd.cut(D.y, [-1, 1, 3, 99], labels=["low", "mid", "high"])
LINKS, FAMILIES = sm.families.links, sm.families


@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.DomainWarning")
@pytest.mark.parametrize(
    ("model", "name", "link", "family"),
    [
        (ready.bernoulli, "p", "probit", FAMILIES.Binomial(LINKS.Probit())),
        (ready.bernoulli, "p", "cloglog", FAMILIES.Binomial(LINKS.CLogLog())),
        (ready.bernoulli, "p", "log", FAMILIES.Binomial(LINKS.Log())),
        (ready.bernoulli, "p", "identity", FAMILIES.Binomial(LINKS.Identity())),
        (ready.poisson, "mu", "identity", FAMILIES.Poisson(LINKS.Identity())),
        (ready.normal, "mu", "log", FAMILIES.Gaussian(LINKS.Log())),
    ],
)
def test_links_match_statsmodels(model, name, link, family):
    d = D.assign(y=1 * (D.y > 3)) if name == "p" else D
    peer = smf.glm("y ~ x", d, family=family).fit(tol=1e-13)
    fit = ml.fit(ml.regression(model, **{name: "x"}, links={name: link}), d)
    scale = fit.estimates.get("sigma", 1.0) ** 2
    errors = np.sqrt(np.linalg.inv(-peer.model.hessian(peer.params, scale, True)).diagonal())
    assert_right(fit, {name: peer.params.values}, {name: errors}, within=1e-4, rtol=1e-4)
    assert_allclose(fit.predict().estimates[name], peer.fittedvalues, 1e-5)


def test_a_link_that_leaves_the_range_is_not_ok():
    data = {"x": [0, 0, 0, 1, 1, 1, 2, 2, 2], "y": [0, 0, 1, 1, 1, 0, 1, 1, 1]}
    with pytest.warns(ml.FitWarning):
        fit = ml.fit(ml.regression(ready.bernoulli, p="x", links={"p": "log"}), data)
    assert fit.predict().estimates["p"].max() == pytest.approx(1, abs=1e-4)
    for links, words in [({"p": "probbit"}, "Did you mean"), ("probit", "must be a dict")]:
        with pytest.raises(ml.ModelError, match=words):
            ml.regression(ready.bernoulli, p="x", links=links)


@pytest.mark.parametrize(("family", "name"), [(ready.logistic, "logit"), (ready.normal, "probit")])
def test_ordered_categories_match_statsmodels(family, name):
    X = np.c_[D.site == "b", D.site == "c", D.x]
    peer = OrderedModel(GRADES, X, distr=name).fit(method="newton", disp=0)
    cuts = peer.model.transform_threshold_params(peer.params)[1:-1]
    for y, terms in ((GRADES, "site + x"), (10 * GRADES.cat.codes + 1, "0 + site + x")):
        fit = ml.fit(ml.regression(ml.ordinal(family), loc=terms), D.assign(y=y))
        assert_right(fit, {"loc": peer.params.values[:3]}, {"loc": peer.bse.values[:3]}, 1e-4, 1e-4)
        assert_allclose(fit.estimates["cuts"], cuts, 1e-5)
        assert_allclose(fit.predict().estimates["p"], peer.predict(), 1e-5)
    assert_allclose(fit.predict(None, "mean").estimates["mean"], peer.predict() @ [1, 11, 21], 1e-5)
    assert set(fit.predict(quantile=0.5).estimates["quantile"]) <= {1, 11, 21}
    assert set(fit.simulate()["y"]) == {1, 11, 21}
    null = ml.fit(ml.ordinal(family), y)
    assert ml.lr_test(null, fit).statistic == pytest.approx(peer.llr, rel=1e-5)


def test_categories_need_an_order_of_their_own():
    model, text = pickle.loads(pickle.dumps(ml.ordinal(ready.logistic))), GRADES.astype(str)
    for y in (text, text.astype("category")):
        with pytest.raises(ml.DataError, match="in which order"):
            ml.fit(model, y)
    fit = ml.fit(model, pl.Series(text.tolist(), dtype=pl.Enum(["low", "mid", "high"])))
    assert fit.labels == ["loc", "cuts[low|mid]", "cuts[mid|high]"] and fit.n_parameters == 2


def test_a_group_that_lacks_the_top_category():
    data = {"y": [1, 2, 3, 1, 2, 3, 1, 2, 2, 1], "s": list("aaaaaabbbb")}
    with pytest.warns(ml.FitWarning, match="1 of 2"):
        fits = ml.fit_many(ml.ordinal(ready.logistic), data, by="s")
    assert_allclose(fits.estimates["cuts"][:, 0], [-np.log(2), 0], atol=1e-5)


def test_ordered_categories_with_random_effects():
    group = np.arange(300) // 6
    y = np.digitize(rng(0).logistic(size=300) + rng(1).normal(0, 1.5, 50)[group], [-1, 1])
    fit = ml.fit(ml.regression(ml.ordinal(ready.logistic), loc="(1 | g)"), {"y": y, "g": group})
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    ends = (
        np.r_[-np.inf, fit.estimates["cuts"], np.inf][:, None] - fit.estimates["loc_g_sd"] * nodes
    )
    each = np.diff(stats.logistic.cdf(ends), axis=0)[y].reshape(50, 6, -1).prod(axis=1)
    assert fit.ok and fit.loglik == pytest.approx(
        np.log(each @ weights / weights.sum()).sum(), abs=1e-2
    )


def test_labels_go_through_blocks():
    @ml.model(mu=ml.real(labels=["east", "north"]), s=ml.covariance_matrix(2, labels=["e", "n"]))
    def place(y, mu, s):
        return ready.multivariate_normal(y, mu, s)

    data = {"y": rng(0).normal(size=(300, 2)), "x": D.x}
    assert ml.fit(place, data, fixed={"mu[north]": 0}).labels[1:4] == [
        "mu[north]",
        "s[e,e]",
        "s[e,n]",
    ]
    assert ml.fit(ml.regression(place, mu="x"), data).labels[1] == "mu[east,x]"
    for shape, labels in [
        (2, ["a"]),
        (2, ["a", "a"]),
        (2, "ab"),
        ("X", ["a"]),
        ((2, 2), [["a", "b"]]),
    ]:
        with pytest.raises(ml.ModelError, match="labels"):
            ml.real(shape, labels=labels)


def test_a_simplex_in_each_row():
    states = rng(3).integers(0, 3, 600)
    data, counts = (
        {"now": states[:-1], "then": states[1:]},
        pd.crosstab(states[:-1], states[1:]).values,
    )
    chain = ml.model(move=ml.simplex((3, 3)))(lambda now, then, move: jnp.log(move[now, then]))
    n = counts.sum(axis=1, keepdims=True)
    assert_right(
        ml.fit(chain, data), {"move": counts / n}, {"move": np.sqrt(counts * (n - counts) / n**3)}
    )
    held = ml.fit(chain, data, fixed={"move[0,1]": 0.5, "move": {(2, k): 1 / 3 for k in range(3)}})
    first = np.insert(counts[0, ::2] / counts[0, ::2].sum() / 2, 1, 0.5)
    assert_allclose(held.estimates["move"], [first, counts[1] / n[1], [1 / 3] * 3], 1e-6)
    by_formula = ml.fit(ml.regression(chain, move="1"), data)
    assert_allclose(by_formula.estimates["move"][..., 0], np.log(counts / counts[:, :1]), atol=1e-6)


@pytest.mark.parametrize("bounds", [{"low": 0}, {"high": 9}, {"low": 0, "high": 9}])
def test_bounded_order(bounds):
    model = ml.model(mu=ml.ordered(3, **bounds))(lambda y, mu: ready.normal(y, mu, 1.0).sum())
    y = rng(0).normal([1, 3, 7], 1, (50, 3))
    assert_right(ml.fit(model, y), {"mu": y.mean(axis=0)}, {"mu": np.full(3, 50**-0.5)})
    held = ml.fit(model, y, fixed={"mu[1]": 2.5}, start={"mu": [0.1, 2.5, 8]})
    assert_allclose(held.estimates["mu"][::2], y.mean(axis=0)[::2], 1e-6)
    if bounds == {"low": 0}:
        assert flagged({"at_bound": "mu[0]"}, model, y - 2).estimates["mu"][0] < 1e-6


def test_gaps_that_mean_something():
    @ml.model(mu=ml.real(), sigma=ml.positive(), p=ml.unit_interval())
    def answered(y, mu, sigma, p):
        return jnp.where(jnp.isnan(y), jnp.log1p(-p), jnp.log(p) + ready.normal(y, mu, sigma))

    d = D.assign(wage=D.w.where(D.y > 1), firm=D.index // 10)
    with pytest.raises(ml.DataError, match="missing_columns"):
        ml.fit(answered, d.wage)
    model = ml.regression(answered.replace(missing_columns="y"), "wage", mu="x", p="x")
    fit = ml.fit(model, d.assign(x=d.x.where(d.index > 0)), missing="drop")
    wages, seen = (
        smf.ols("wage ~ x", d[1:]).fit(),
        smf.logit("I(1 * (y > 1)) ~ x", d[1:]).fit(disp=0),
    )
    assert_right(fit, {"p": seen.params.values}, {"p": seen.bse.values})
    assert fit.n_dropped == 1 and fit.loglik == pytest.approx(wages.llf + seen.llf)
    assert fit.with_covariance(cluster="firm").ok and not fit.bootstrap(20).n_failed
    assert ml.compare(fit, pickle.loads(pickle.dumps(fit))).differences[1] == 0
    with pytest.raises(ml.ModelError, match="no column 'Y'"):
        answered.replace(missing_columns=["Y"])


def test_rows_as_dicts():
    rows = D.to_dict("records")
    model = ml.regression(ready.poisson, mu="x + site")
    assert ml.fit(model, rows).loglik == pytest.approx(
        smf.poisson("y ~ x + site", D).fit(disp=0).llf
    )
    with pytest.raises(ml.DataError, match="'x' has missing values in row 300"):
        ml.fit(model, [*rows, {"y": 1, "site": "a"}])
    constant = ml.fit(ml.regression(ready.poisson, mu="1"), rows)
    assert_allclose(constant.predict([0, 0]).estimates["mu"], [D.y.mean()] * 2)


@pytest.mark.parametrize("cluster", [None, "unit"])
def test_a_stratified_mean(cluster):
    d = D.assign(y=D.x + 5 * (D.site == "a"), unit=D.index % 4)  # each stratum has units 0 to 3
    fit = ml.fit(ready.normal, d, sampling_weights="w", strata="site", cluster=cluster)
    pulls = d.w * (d.y - np.average(d.y, weights=d.w)) / d.w.sum()
    totals = pulls.groupby([d.site, d[cluster] if cluster else d.index]).sum().groupby("site")
    error = np.sqrt((totals.size() * totals.var()).sum())
    assert fit.standard_errors["mu"] == pytest.approx(error) and "3 strata" in str(fit)
    assert fit.bootstrap(1500).standard_errors["mu"] == pytest.approx(error, rel=0.06)
    assert str(pickle.loads(pickle.dumps(fit))) == str(fit)
    if cluster:
        assert fit.to_frame().df["mu"] == pytest.approx(12 - 3, rel=0.1)
        later = ml.fit(ready.normal, d, sampling_weights="w", strata="site").with_covariance(
            cluster=cluster
        )
        assert later.standard_errors == pytest.approx(fit.standard_errors)


def test_strata_count_frequencies_and_need_two_units():
    d = D.assign(n=D.y + 1)
    fits = (
        ml.fit(ready.normal, d, weights="n", strata="site"),
        ml.fit(ready.normal, d.loc[d.index.repeat(d.n)], strata="site"),
    )
    assert_allclose(*(fit.covariance for fit in fits))
    with pytest.raises(ml.DataError, match="two rows or more.*'alone'"):
        ml.fit(ready.normal, D, strata=D.site.where(D.index > 0, "alone"))
    with pytest.raises(ml.ModelError, match="Leave one out"):
        ml.fit(ready.normal, D, strata="site", covariance="hessian")


def test_a_simulated_ratio_follows_the_exact_f_test():
    X, y = np.c_[np.ones(8), rng(0).normal(size=(8, 2))], rng(4).normal(size=8)
    model = ml.model(b=ml.real("X"), s=ml.positive())(lambda y, X, b, s: ready.normal(y, X @ b, s))
    null, full = (ml.fit(model, {"y": y, "X": own}) for own in (X[:, :1], X))
    test = ml.lr_test(null, full, simulate=1999)
    assert test.distribution == "simulated"
    assert test.p_value == pytest.approx(sm.OLS(y, X).fit().f_pvalue, abs=0.03)
    with pytest.raises(ml.ModelError, match="same order"):
        ml.lr_test(null, ml.fit(model, {"y": y[::-1], "X": X[::-1]}), simulate=9)


def test_a_simulated_ratio_allows_for_the_search_for_a_bump():
    @ml.model(height=ml.real(), place=ml.interval(0, 10))
    def bump(y, x, height, place):
        return ready.normal(y, height * jnp.exp(-2 * (x - place) ** 2), 1.0)

    x = np.linspace(0, 10, 40)
    data = {"x": x, "y": rng(1).normal(size=40) + 1.2 * np.exp(-2 * (x - 4) ** 2)}
    null, full = ml.fit(bump, data, fixed={"height": 0, "place": 5}), ml.fit(bump, data)
    with pytest.warns(ml.FitWarning, match="simulate="):
        statistic = ml.lr_test(null, full).statistic
    shapes = np.exp(-2 * (x[:, None] - np.linspace(0, 10, 400)) ** 2)
    ratios = (rng(2).normal(size=(5000, 40)) @ shapes) ** 2 / (shapes**2).sum(axis=0)
    expected = (ratios.max(axis=1) > statistic).mean()
    assert ml.lr_test(null, full, simulate=199).p_value == pytest.approx(expected, abs=0.07)


def test_a_simulated_ratio_for_a_variance_between_groups():
    group = np.arange(30) // 5
    data = {"y": rng(6).normal(size=30) + rng(7).normal(0, 0.6, 6)[group], "g": group}
    null, full = (ml.fit(ml.regression(ready.normal, mu=terms), data) for terms in ("1", "(1 | g)"))
    drawn = np.r_[[data["y"]], null.simulate(19, seed=3)["y"]].reshape(20, 6, 5)
    observed, *ratios = stats.f_oneway(*drawn.swapaxes(0, 1), axis=1).statistic
    assert ml.lr_test(null, full, simulate=19, seed=3).p_value == (1 + sum(ratios >= observed)) / 20
