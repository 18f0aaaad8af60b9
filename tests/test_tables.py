"""Coefficients by name, and fits side by side."""

import json
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from common import flagged, rng
from numpy.testing import assert_allclose

import mlefit as ml
from mlefit import distributions as ready

g = rng(2)
D = pd.DataFrame({"x": g.normal(size=300), "site": g.choice(list("abc"), 300)})
D = D.assign(band=pd.cut(g.random(300), [0, 0.3, 0.6, 1]), dose=g.integers(0, 3, 300))
D["y"] = g.negative_binomial(3, 3 / (3 + np.exp(1 + 0.4 * D.x)))
TERMS = "site * x + band + C(dose) + I(x**2)"


def stored(fit):
    return ml.Fit.from_dict(json.loads(json.dumps(fit.to_dict())))


@pytest.fixture(scope="module")
def fit():
    return ml.fit(ml.regression(ready.poisson, mu=TERMS), D)


@pytest.mark.parametrize("store", [False, True])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("site", "site"),
        ("x:site", "site:x"),
        ("band", "band"),
        ("dose", "C(dose)"),
        ("x", "x"),
        ("I(x**2)", "I(x ** 2)"),
    ],
)
def test_a_term_is_tested_whole(fit, ours, theirs, store):
    peer = smf.poisson(f"y ~ {TERMS}", D).fit(disp=0).wald_test_terms(scalar=True).table.loc[theirs]
    test = (stored(fit) if store else fit).wald_test(f"mu[{ours}]")
    assert (test.df, test.statistic) == (
        peer.df_constraint,
        pytest.approx(peer.statistic, rel=1e-6),
    )


def test_labels_in_functions_and_in_fixed_values(fit):
    b = dict(zip(fit.labels, fit.estimates["mu"]))
    gap = fit.derive(jax.jit(lambda p: p["mu[site[T.c]]"] - p["mu[site]"][0]))
    assert gap.estimate == pytest.approx(b["mu[site[T.c]]"] - b["mu[site[T.b]]"])
    assert fit.wald_test(["mu[site]", "mu[site:x]"]).df == 4
    held = ml.fit(ml.regression(ready.poisson, mu="x + site"), D, fixed={"mu[site]": 0})
    assert held.loglik == pytest.approx(smf.poisson("y ~ x", D).fit(disp=0).llf)
    with pytest.raises(ml.ModelError, match=r"no parameter 'mu\[sight\]'.*Available"):
        fit.derive(lambda p: p["mu[sight]"])


def test_a_multinomial_hides_its_baseline():
    fit = ml.fit(ml.regression(ready.categorical, "site", p="x + C(dose)"), D)
    assert "p[a," not in str(fit) + str(ml.table(fit)) and "p[b,x]" in str(fit)
    assert [own.wald_test("p[dose]").df for own in (fit, stored(fit))] == [4, 4]


@pytest.mark.parametrize("store", [False, True])
def test_only_coefficients_are_tested_and_exponentiated(store):
    fit = ml.fit(ml.regression(ready.negative_binomial, mu="x"), D)
    peer = smf.negativebinomial("y ~ x", D).fit(disp=0, method="newton")
    found = ml.table(stored(fit) if store else fit, exp=True).to_frame().set_index("parameter")
    expected = [*np.exp([peer.params.x, *peer.conf_int().loc["x"]]), peer.pvalues.x]
    assert_allclose(
        found.loc["mu[x]", ["estimate", "low", "high", "p_value"]].tolist(), expected, 1e-5
    )
    assert found.standard_error["mu[x]"] == pytest.approx(expected[0] * peer.bse.x, rel=1e-5)
    assert found.estimate["dispersion"] == pytest.approx(peer.params.alpha, rel=1e-5)
    assert np.isnan(found.p_value["dispersion"])


def test_cuts_and_shapes_are_no_coefficients():
    ordinal = ml.fit(ml.regression(ml.ordinal(ready.logistic), "dose", loc="x"), D)
    extremes = ml.fit(ml.regression(ready.gev, "x", loc="dose"), D)
    found = ml.table(ordinal, extremes).to_frame().dropna()
    assert list(found.parameter) == ["loc[x]", "loc[Intercept]", "loc[dose]"]


def test_every_stored_fit_makes_a_table():
    for path in (Path(__file__).parent / "stored").glob("*.json"):
        fit = ml.Fit.from_dict(json.loads(path.read_text()))
        found = ml.table(fit).to_frame().set_index("parameter")
        assert_allclose(found.estimate, fit.to_frame().estimate[found.index])


def test_every_form_has_every_row_and_the_same_figures():
    small = ml.fit(ml.regression(ready.poisson, mu="x"), D)
    wide = ml.fit(ml.regression(ready.normal, mu="C(g) + x"), D.assign(g=D.index % 70))
    table = ml.table(small, small, wide=wide, digits=2)
    assert list(table.to_frame().model.unique()) == [
        small.model_name,
        f"{small.model_name} (2)",
        "wide",
    ]
    peer = smf.poisson("y ~ x", D).fit(disp=0)
    for text in (str(table), table.to_html(), table.to_latex(), table.to_markdown()):
        assert f"{peer.params.x:.2f} ({peer.bse.x:.2f})" in text and f"{-peer.llf:.2f}" in text
        assert "[T.69]" in text and "0.001" in text


def test_text_stays_text():
    nasty = ["0", "<b>&amp;", "a|b*_c_ `d`", "\\input{x}$%#~^", "[y](http://z)\nw"]
    fit = ml.fit(ml.regression(ready.normal, mu="g"), D.assign(g=np.resize(nasty, 300)))
    table = ml.table(**{"R&D_1": fit})
    assert "<b>" not in table.to_html() and "&lt;b&gt;&amp;amp;" in table.to_html()
    latex, markdown = table.to_latex(), table.to_markdown()
    assert r"\textbackslash{}input\{x\}\$\%\#\textasciitilde{}\textasciicircum{}" in latex
    assert r"{R\&D\_1}" in latex and r"\textless{}b\textgreater{}\&amp;" in latex
    assert r"a\|b\*\_c\_ \`d\`" in markdown and r"[y]\(http\://z)\\nw" in markdown
    assert "<b>" not in markdown


def test_a_table_names_a_fits_problems():
    model, data = ml.regression(ready.bernoulli, p="x"), {"x": [1, 2, 3, 4], "y": [0, 0, 1, 1]}
    table = ml.table(split=flagged({"no_maximum": "p[Intercept] p[x]"}, model, data))
    assert "Problem in split: no maximum" in table.to_latex()
    assert table.to_frame()[["standard_error", "p_value"]].isna().all(axis=None)
    with pytest.raises(ml.ModelError, match="got list"):
        ml.table([table])


def test_a_sum_of_weights_is_rounded():
    assert "Observations 100    " in str(
        ml.fit(ready.normal, D.x, weights=np.full(300, 0.33333333))
    )


def test_a_warning_points_at_the_users_line():
    def two_peaks(y, mu):
        return jax.numpy.logaddexp(-((y - mu) ** 2), 1 - (y - mu - 2.5) ** 2)

    fit = ml.fit(ml.model(mu=ml.real())(two_peaks), [0.0], start={"mu": 0}, search=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit.confint(method="profile")
    assert [warning.filename for warning in caught] == [__file__]
