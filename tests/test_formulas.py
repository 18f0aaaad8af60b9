"""Design matrices: against formulaic's own, with frequencies, sparse, and at their limits."""

import itertools
import pickle
import tracemalloc

import formulaic
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import mlefit as ml
from mlefit._blocks.rules import starts
from mlefit._data import sparse
from mlefit._data.intake import read_table, regroup
from mlefit._data.table import Table
from mlefit._likelihood.entries import resolve
from mlefit.distributions import normal

random = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "y": random.normal(size=200),
        "x": random.lognormal(size=200),
        "z": random.normal(size=200),
        "a": random.choice(["p", "q", "r"], 200),
        "b": random.choice(["u", "v"], 200),
        "k": random.integers(0, 30, 200),
        "flag": random.random(200) < 0.5,
        "count": random.integers(1, 9, 200),
    }
)
FACTORS = [
    *("x", "log(x)", "a", "b", "C(k)", "C(a, Sum)", "C(a, Treatment('q'))", "C(a, contr.helmert)"),
    *("C(a, Poly)", "C(b, contr.SAS)", "poly(z, 3)", "poly(z, 2, raw=True)", "scale(z)"),
    *("bs(z, df=4)", "bs(z, df=4, include_intercept=True)", "cr(x, df=3)", "C(z > 0)"),
]


def design(formula, data=DATA, new=None, **options):
    model, table = read_table(ml.regression(normal, mu=formula), data, **options)
    if new is not None:
        _, table = read_table(pickle.loads(pickle.dumps(model)), new)
    return table.columns[f"~ {formula}"], table.labels[f"~ {formula}"]


@pytest.mark.parametrize("seed", range(40))
def test_random_formulas_match_formulaic_dense_or_sparse(seed, monkeypatch):
    random = np.random.default_rng(seed)
    factors = random.choice(FACTORS, 3, replace=False).tolist()
    terms = [":".join(c) for n in (1, 2, 3) for c in itertools.combinations(factors, n)]
    chosen = random.choice(terms, random.integers(1, 6), replace=False)
    formula = " + ".join([str(seed % 2), *chosen])
    wanted = formulaic.model_matrix(formula, DATA)
    monkeypatch.setattr(sparse, "stays_sparse", lambda shape, filled: False)
    matrix, labels = design(formula)
    assert sorted(labels) == sorted(wanted.columns)
    np.testing.assert_allclose(matrix, wanted[list(labels)].to_numpy(float), atol=1e-12)
    np.testing.assert_allclose(design(formula, new=DATA[7:8])[0], matrix[7:8], atol=1e-12)
    monkeypatch.setattr(sparse, "stays_sparse", lambda shape, filled: True)
    np.testing.assert_array_equal(design(formula)[0].toarray(), matrix)


def test_an_interaction_follows_its_parts_wherever_it_is_written():
    matrix, labels = design("a:b + a + b")
    assert labels == design("a * b")[1]
    np.testing.assert_array_equal(matrix, design("a * b")[0])
    assert design("x * b + z")[1] == ("Intercept", "x", "b[T.v]", "x:b[T.v]", "z")


@pytest.mark.parametrize(
    "term",
    [
        *("center(x)", "scale(x)", "standardize(x)", "poly(x, 3)", "bs(x, df=7)", "bs(k, df=5)"),
        *("bs(scale(z), df=5, upper_bound=1, extrapolation='clip')", "cc(x, df=4)"),
        "cr(x, df=4, constraints='center')",
    ],
)
def test_frequencies_count_as_repeated_rows(term):
    wanted = formulaic.model_matrix(term, DATA.loc[DATA.index.repeat(DATA["count"])])
    matrix, _ = design(term, weights="count")
    np.testing.assert_allclose(matrix.repeat(DATA["count"], axis=0), wanted, atol=1e-10)
    assert np.linalg.matrix_rank(design(term, weights=DATA["count"] / 1e4)[0]) > 1


@pytest.mark.parametrize(
    ("term", "wanted"),
    [
        ("I(~flag)", ~DATA.flag),
        ("I(not flag)", ~DATA.flag),
        ("I(flag & (z > 0) | ~flag & (b == 'u'))", np.where(DATA.flag, DATA.z > 0, DATA.b == "u")),
        ("I(flag + flag - (z > 0))", 2 * DATA.flag - 1 * (DATA.z > 0)),
        ("I((z > 0) + (x > 1))", 1 * (DATA.z > 0) + 1 * (DATA.x > 1)),
        ("I(a.map({'p': 1, 'q': 5, 'r': 2}))", DATA.a.map({"p": 1, "q": 5, "r": 2})),
        ("I(2 * poly(z, 1, raw=True))", 2 * DATA.z),
        ("C(b, Treatment)", DATA.b == "v"),
        ("exp10(z)", 10**DATA.z),
        ("I(x.clip(upper=2).astype(int))", np.floor(np.minimum(DATA.x, 2))),
        ("np.max([x, z], axis=0)", np.maximum(DATA.x, DATA.z)),
        ("I(a.isin(['p', 'q']))", DATA.a != "r"),
        ("np.digitize(z, [0, 1])", 1 * (DATA.z >= 0) + (DATA.z >= 1)),
        ("np.where(z > 0, 'up', 'down')", DATA.z > 0),
        ("C(b.str.upper())", DATA.b == "v"),
        ("C(b, levels=['v', 'u'])", DATA.b == "u"),
    ],
)
def test_functions_of_a_row(term, wanted):
    np.testing.assert_allclose(design(term)[0][:, 1], wanted)


@pytest.mark.parametrize(
    "term",
    [
        *("np.minimum(x, np.quantile(x, 0.99))", "np.minimum(k, k.max())", "I(x / len(x))"),
        *("I(x.clip(upper=x.quantile(0.99)))", "np.clip(x, *np.quantile(x, [0, 1]))"),
        *("C(x > np.median(x))", "I(x.rank())", "np.cumsum(x)", "lag(x)", "np.sort(x)"),
        *("I(x.groupby(a).transform('mean'))", "I(x - x[0])", "I(x @ z * x)", "I(k.duplicated())"),
        *("x + offset(z - z.mean())", "np.digitize(x, np.quantile(x, [0.3, 0.6]))"),
        *("bs(x, knots=[x.median()])", "C(a.shift().fillna('p'))", "I(x > x.iloc[3])"),
    ],
)
def test_terms_that_depend_on_other_rows_are_refused(term):
    with pytest.raises(ml.ModelError, match="depends on other rows"):
        design(term)


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("x - offset(z)", r"offset\(-z\)"),
        ("-offset(z) + x", "subtracts"),
        ("x + offset(x) - (a + offset(z))", "subtracts"),
        ("x + offset(z) + offset(z)", "repeats"),
        ("x + 2:offset(z)", "term of its own"),
        ("I(x^2)", r"\*\*"),
        ("I(~x)", "true or false"),
        ("poly(flag, 2)", "more distinct values"),
        ("C(a, Treatment('s'))", "not among its levels"),
        ("C(a, levels=['p', 'q'])", "does not list: r"),
        ("I(1e200 * x):I(1e200 * z)", "not finite"),
    ],
)
def test_other_traps(formula, words):
    with pytest.raises((ml.ModelError, ml.DataError), match=words):
        design(formula)


@pytest.mark.parametrize(
    ("formula", "limit"),
    [
        ("C(k)", "10,000"),
        ("C(k // 100):C(k % 100)", "10,000"),
        ("C(k % 3000, Helmert)", "2,000"),
        ("poly(k, 5000)", "2,000"),
    ],
)
def test_too_many_columns_are_refused_before_they_are_made(formula, limit):
    design("C(k // 2)")  # imports
    tracemalloc.start()
    with pytest.raises(ml.ModelError, match=f"limit (is|of) {limit}"):
        design(formula, {"y": 0.0, "k": np.arange(20_000)})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e7


def test_only_sparse_designs_get_the_higher_limit():
    data = {"y": 0.0, "k": np.arange(6000)}
    model, table = read_table(ml.regression(normal, mu="C(k)"), data)
    assert len(resolve(model, table)[1].labels) == 6001
    with pytest.raises(ml.ModelError, match="limit is 10,000"):
        resolve(*read_table(ml.regression(normal, mu="C(k)", sigma="C(k)"), data))
    with pytest.raises(ml.ModelError, match="limit is 2,000"):
        resolve(model.replace(parameters={**model.parameters, "more": ml.real(2001)}), table)


def test_a_sparse_table_behaves_as_the_dense_one():
    model, table = read_table(ml.regression(normal, mu="x + C(k)"), DATA, weights="count")
    name, rows = "~ x + C(k)", np.array([5, 3, 3])
    dense = formulaic.model_matrix("x + C(k)", DATA).to_numpy(float)
    assert isinstance(table.columns[name], scipy.sparse.csr_array)
    assert isinstance(design("x + C(k % 20)")[0], np.ndarray)
    plain = Table(sparse.dense_rows(table.columns), table.weights)
    assert table.checksums == plain.checksums
    joined = Table.joined([table.take(rows), plain.take(rows)])
    np.testing.assert_array_equal(sparse.dense_rows(joined.columns)[name], dense[[*rows, *rows]])
    assert regroup(model, table, "a").group_levels == ("p", "q", "r")
    root = np.sqrt(table.row_weights)
    wanted = np.linalg.lstsq(dense * root[:, None], DATA.y * root)[0]
    for held in (table, plain):
        found = starts(model, {**held.columns, "weights": held.row_weights})[0]["mu"]
        np.testing.assert_allclose(found, wanted, atol=1e-6)


@pytest.mark.parametrize("kind", [scipy.sparse.coo_array, scipy.sparse.csr_matrix])
def test_a_users_sparse_matrix(kind):
    model = ml.model(b=ml.real("X"))(lambda y, X, b: -((y - X @ b) ** 2))
    X = np.eye(30)
    X[4, 7] = np.nan
    data = {"y": np.arange(30), "X": kind(X)}
    with pytest.raises(ml.DataError, match="'X' has missing values in row 4 "):
        read_table(model, data)
    _, table = read_table(model, data, missing="drop")
    assert sparse.is_sparse(table.columns["X"])
    np.testing.assert_array_equal(sparse.dense_rows(table.columns)["X"], np.delete(X, 4, axis=0))
