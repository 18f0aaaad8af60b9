"""Categories, text, identifiers and labels mean the same in every container."""

import datetime
import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from common import TREES, linear
from scipy import stats

import mlefit as ml
from mlefit._data.intake import read_table
from mlefit.distributions import lognormal, multivariate_normal, normal, poisson

by_level = ml.model(mu=ml.real("g"))(lambda y, g, mu: -((y - mu[g]) ** 2))


def labels(formula, values, **options):
    model = ml.regression(normal, mu=formula)
    _, table = read_table(model, {"y": 0.0, "g": values}, **options)
    return table.labels[f"~ {formula}"]


GRADES = ["low", "mid", "high"]
DICTIONARY = pa.DictionaryArray.from_arrays([2, 0, 1], GRADES, ordered=True)
ORDERED = {
    "categorical": pd.Categorical(GRADES[::-1], GRADES),
    "index": pd.CategoricalIndex(GRADES[::-1], GRADES),
    "cut": pd.cut(np.array([9, 1, 5]), 3, labels=GRADES),
    "enum": pl.Series(GRADES[::-1], dtype=pl.Enum(GRADES)),
    "arrow": DICTIONARY,
    "chunks": pa.chunked_array([DICTIONARY[:1], DICTIONARY[1:]]),
    "pandas on arrow": pd.Series(pd.arrays.ArrowExtensionArray(DICTIONARY)),
}
TEXT = {
    "list": list,
    "objects": lambda text: np.array(text, dtype=object),
    "numpy": np.array,
    "numpy strings": lambda text: np.array(text, np.dtypes.StringDType()),
    "pandas": pd.Series,
    "pandas on arrow": lambda text: pd.Series(text, dtype=pd.ArrowDtype(pa.string())),
    "polars": pl.Series,
    "arrow": pa.array,
}
any_text = pytest.mark.parametrize("held", TEXT.values(), ids=TEXT)


@pytest.mark.parametrize("values", ORDERED.values(), ids=ORDERED)
def test_the_order_of_categories_is_kept(values):
    assert labels("g", values) == ("Intercept", "g[T.mid]", "g[T.high]")
    assert read_table(by_level, {"y": 0.0, "g": values})[1].labels["g"] == tuple(GRADES)


def test_intervals_keep_their_order():
    assert labels("g", pd.cut([1, 7, 12], [0, 5, 10, 20]))[1:] == ("g[T.(5, 10]]", "g[T.(10, 20]]")


@any_text
@pytest.mark.parametrize("stray", ["NA", ".", "2,5", "n/a", "#DIV/0!", "<0.1"])
def test_numbers_that_became_text_are_refused(held, stray):
    text = [str(n / 2) for n in range(20)]
    text[5] = stray
    with pytest.raises(ml.DataError, match=rf"'g' looks like numbers.*'{stray}' in row 5 .*C\(g\)"):
        labels("g", held(text), missing="drop")
    assert len(labels("C(g)", held(text))) == 20


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv])
def test_decimal_commas(read):
    with pytest.raises(ml.DataError, match="decimal"):
        labels("log(g)", read(io.StringIO('g\n"1,5"\n"2,25"\n"3,0"\n'))["g"])


@pytest.mark.parametrize("text", [["0", "1", "2+"], ["1", "2", "3"], ["NA", "EU", "AS"]])
def test_codes_that_are_meant_as_text(text):
    assert len(labels("g", text * 5)) == 3


@any_text
def test_blank_text_is_missing(held):
    values = held(["a", "", "b", "  "])
    with pytest.raises(ml.DataError, match="rows 1, 3 .*Blank"):
        labels("g", values)
    assert labels("g", values, missing="drop") == ("Intercept", "g[T.b]")
    _, table = read_table(normal, np.arange(4), groups=values, missing="drop")
    assert (table.group_levels, table.dropped) == (("a", "b"), 2)


@any_text
@pytest.mark.parametrize("other", ["Malmö ", "MALMÖ", "Malmo\u0308", "Malmö\u00a0"])
def test_two_spellings_of_a_level_are_refused(held, other):
    values = held(["Lund", "Malmö", other])
    for call in (
        lambda: labels("g", values),
        lambda: labels("I(g == 'Malmö')", values),
        lambda: read_table(by_level, {"y": 0.0, "g": values}),
        lambda: read_table(normal, np.arange(3), groups=values),
    ):
        with pytest.raises(ml.DataError, match="differ only in"):
            call()


@pytest.mark.parametrize("held", [pd.Categorical, lambda g: pl.Series(g, dtype=pl.Categorical)])
def test_a_categorical_says_that_spellings_differ(held):
    assert len(labels("g", held(["aa", "Aa", "AA"]))) == 3


@pytest.mark.parametrize(
    "held",
    [
        list,
        lambda ids: np.array(ids, dtype=object),
        lambda ids: np.ma.masked_equal([n or 0 for n in ids], 0),
        lambda ids: pd.Series(ids, dtype="Int64"),
        lambda ids: pd.Series(ids, dtype="int64[pyarrow]"),
        pl.Series,
        pa.array,
    ],
)
def test_long_identifiers_stay_distinct(held):
    ids = [2**60 + 1, 2**60 + 2, None, 2**60 + 3]
    assert labels("C(g)", held(ids), missing="drop")[1:] == (
        f"C(g)[T.{ids[1]}]",
        f"C(g)[T.{ids[3]}]",
    )
    _, table = read_table(normal, np.arange(4), groups=held(ids), missing="drop")
    assert table.group_levels == (ids[0], ids[1], ids[3])


def test_identifiers_that_floats_have_rounded_are_refused():
    with pytest.raises(ml.DataError, match="Int64"):
        labels("C(g)", 2.0**54 + np.arange(20))


def test_labelled_values_are_matched_by_label():
    X = pd.DataFrame({"x": TREES / 100, "one": 1.0})
    wanted = stats.norm.logpdf(TREES, X @ [90, 5], 3).sum()
    for beta in ({"one": 5, "x": 90}, {"beta[one]": 5, "beta[x]": 90}, [90, 5]):
        at = {"beta": pd.Series(beta), "sigma": 3}
        assert ml.loglik(linear, {"y": TREES, "X": X}, at) == pytest.approx(wanted)
    for design in (X, X.to_numpy()):
        with pytest.raises(ml.ModelError, match="labels that the parameter does not"):
            ml.fit(linear, {"y": TREES, "X": design}, start={"beta": pd.Series({"a": 1, "x": 2})})


def test_a_frame_of_variables_and_its_labelled_moments():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)) * [1, 5], columns=["u", "v"])
    at = {"mu": frame.mean()[::-1], "covariance": frame.cov().iloc[::-1]}
    wanted = stats.multivariate_normal.logpdf(frame, frame.mean(), frame.cov()).sum()
    for data in (frame, pl.from_pandas(frame), pa.table(frame), dict(frame)):
        assert ml.loglik(multivariate_normal, data, at) == pytest.approx(wanted)
    _, table = read_table(multivariate_normal, frame.assign(w=2), weights="w")
    assert table.labels["y"] == ("u", "v")


def test_an_optional_column_in_another_case():
    model = ml.model(rate=ml.positive())(lambda y, rate, exposure=1: poisson(y, rate * exposure))
    with pytest.raises(ml.DataError, match="'Exposure'"):
        ml.fit(model, {"y": [1, 2], "Exposure": 10})


@pytest.mark.parametrize("width", [2e-16, 1e-15, 1e-13, 1e-10, 1e-7])
def test_a_very_narrow_interval_has_its_width_times_the_density(width):
    low, high = TREES, TREES * (1 + width)
    model = ml.censored(lognormal, interval=("low", "high"))
    found = ml.loglik(model, {"low": low, "high": high}, {"mu": 4.8, "sigma": 0.2})
    density = stats.lognorm.logpdf((low + high) / 2, 0.2, scale=np.exp(4.8)).sum()
    assert found == pytest.approx(density + (width > 1e-14) * np.log(high - low).sum(), abs=1e-8)


def test_a_group_is_found_by_its_label_in_any_type():
    days = pd.to_datetime(["2020-01-01", "2020-02-01"] * 6)
    fits = ml.fit_many(normal, {"y": TREES, "day": days}, by="day")
    for label in (days[1], days.to_numpy()[1], datetime.date(2020, 2, 1), "2020-02-01"):
        assert label in fits
        assert fits[label].estimates["mu"] == pytest.approx(TREES[1::2].mean())
    assert "2020-03-01" not in fits


def test_ready_models_and_blocks_can_be_pickled():
    ready = [m for m in vars(ml.distributions).values() if isinstance(m, ml.Model)]
    blocks = [
        ml.regression(ml.censored(ml.truncated(normal, lower=0), right=9), mu="x + C(g)"),
        *(ml.mixture(normal, 2), ml.zero_inflated(poisson), ml.hurdle(poisson)),
        ml.rename(normal, y="size"),
    ]
    for model in ready + blocks:
        assert repr(pickle.loads(pickle.dumps(model))) == repr(model)
    copy = pickle.loads(pickle.dumps(blocks[-1]))
    assert copy(size=1.0, mu=0.0, sigma=2.0) == pytest.approx(stats.norm.logpdf(1, 0, 2))
