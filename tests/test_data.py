"""Data as people hold them give the clean result, or an error that names the cause."""

import datetime
import decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from common import TREES, assert_right, design, linear, log_normal, normal, normal_truth, rng
from jax.scipy.special import gammaln

import mlefit as ml

WHOLE = TREES.astype(int)
CONTAINERS = {
    "list": WHOLE.tolist(),
    "tuple": tuple(TREES),
    "float16": TREES.astype(np.float16),
    "float32": TREES.astype(np.float32),
    "big-endian": TREES.astype(">f8"),
    "uint8": WHOLE.astype(np.uint8),
    "objects": TREES.astype(object),
    "decimals": [decimal.Decimal(int(x)) for x in WHOLE],
    "masked": np.ma.array(TREES),
    "jax": jnp.asarray(TREES),
    "records": np.rec.fromarrays([TREES], names="y"),
    "series": pd.Series(TREES, index=range(40, 52), name="diameter"),
    "nullable": pd.DataFrame({"y": pd.array(WHOLE, dtype="UInt8"), "note": "x", 0: np.nan}),
    "pandas objects": pd.DataFrame({"y": TREES.astype(object)}),
    "pandas arrow": pd.DataFrame({"y": pd.array(WHOLE, dtype="int16[pyarrow]")}),
    "polars": pl.DataFrame({"y": pl.Series(WHOLE, dtype=pl.UInt8)}),
    "polars decimal": pl.Series(WHOLE).cast(pl.Decimal(8, 2)),
    "arrow": pa.table({"y": WHOLE}),
    "arrow batch": pa.record_batch({"y": WHOLE, "other": TREES}),
    "arrow array": {"y": pa.array(WHOLE)},
}


@pytest.mark.parametrize("data", CONTAINERS.values(), ids=CONTAINERS)
def test_containers(data):
    assert_right(ml.fit(normal, data), *normal_truth(TREES))


GAPS = {
    "nan": [*TREES[:3], np.nan, *TREES[3:]],
    "none": [*TREES[:3], None, *TREES[3:]],
    "pandas NA": [*TREES[:3], pd.NA, *TREES[3:]],
    "masked": np.ma.masked_equal(np.insert(WHOLE, 3, -999), -999),
    "nullable": pd.Series([*WHOLE[:3], None, *WHOLE[3:]], dtype="Int64"),
    "polars null": pl.Series([*WHOLE[:3].tolist(), None, *WHOLE[3:].tolist()], dtype=pl.UInt8),
    "polars nan": pl.Series(np.insert(TREES, 3, np.nan)),
    "arrow": pa.array([*WHOLE[:3].tolist(), None, *WHOLE[3:].tolist()]),
    "infinite": np.insert(TREES, 3, -np.inf),
}


@pytest.mark.parametrize("y", GAPS.values(), ids=GAPS)
def test_a_gap_is_named_or_dropped_and_counted(y):
    with pytest.raises(ml.DataError, match=r"'y' (has missing values|is infinite) in row 3 "):
        ml.fit(normal, {"y": y})
    fit = ml.fit(normal, {"y": y}, missing="drop")
    assert_right(fit, *normal_truth(TREES))
    assert fit.n_dropped == 1 and "dropped 1" in str(fit)


def test_rows_are_dropped_across_columns_and_weights():
    x, y, w = rng(0).normal(size=(3, 20))
    X, w = design(x), np.ones(20)
    y[2], X[5, 1], w[7], y[5] = np.nan, np.nan, np.nan, np.nan
    fit = ml.fit(linear, {"y": y, "X": X, "w": w}, weights="w", missing="drop")
    keep = np.delete(np.arange(20), [2, 5, 7])
    np.testing.assert_allclose(fit.estimates["beta"], np.linalg.lstsq(X[keep], y[keep])[0])
    assert (fit.n_dropped, fit.n_observations) == (3, 17)


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        ({"y": ["1", "2", "n/a"]}, {}, "'n/a' in row 2"),
        ({"y": pd.Series(["1", "2", "3"])}, {}, "text"),
        ({"y": pd.Series([1, 2, 3], dtype="category")}, {}, "categories"),
        ({"y": [1.5, "2,5"]}, {}, "'2,5' in row 1"),
        ({"y": pd.to_datetime(["2020-01-01", None])}, {}, "dates"),
        ({"y": pl.Series([datetime.date(2020, 1, 1)])}, {}, "dates"),
        ({"y": [datetime.date(2020, 1, 1)]}, {}, "dates"),
        ({"y": [1 + 2j, 3]}, {}, "complex"),
        ({"y": [[1, 2], [3]]}, {}, "differ in length"),
        ({"Y": TREES}, {}, "no column 'y'.*Available: Y"),
        (pd.DataFrame([[1, 2]], columns=["y", "y"]), {}, "repeats a column"),
        (pl.LazyFrame({"y": TREES}), {}, "collect"),
        ("trees.csv", {}, "dict or a data frame"),
        ({"y": []}, {}, "empty"),
        ({"y": [np.nan]}, {"missing": "drop"}, "No rows"),
        (TREES, {"weights": np.zeros(12)}, "No rows"),
        (TREES, {"weights": np.r_[np.ones(11), -1]}, "negative in row 11"),
        (TREES, {"weights": np.r_[np.nan, np.ones(11)]}, "'weights' has missing values in row 0"),
        (TREES, {"weights": [1, 2]}, "y has 12, weights has 2"),
        (TREES, {"weights": np.ones((12, 1))}, "1-D"),
        ({"y": TREES}, {"weights": "w"}, "no column 'w'"),
        (pd.Series(TREES), {"weights": pd.Series(WHOLE)[::-1]}, "different pandas indexes"),
    ],
)
def test_bad_data(data, options, words):
    with pytest.raises(ml.DataError, match=words):
        ml.fit(normal, data, **options)


def test_a_data_frame_as_a_matrix_lends_its_labels():
    frame = pd.DataFrame({"one": 1, "tall": TREES > 120})
    fit = ml.fit(linear, {"y": TREES, "X": frame})
    assert fit.labels == ["beta[one]", "beta[tall]", "sigma"]
    assert fit.estimates["beta"][0] == pytest.approx(TREES[TREES <= 120].mean())


def test_integers_do_not_wrap():
    model = ml.model(a=ml.real())(lambda y, x, a: log_normal(y, a * x**5 - (x - 70000), 1.0))
    x = np.array([60000, 50000, 40000], dtype=np.uint16)
    y = 2e-22 * x.astype(float) ** 5 - (x - 70000.0)
    assert ml.fit(model, {"y": y, "x": x}).estimates["a"] == pytest.approx(2e-22)


@pytest.mark.parametrize(
    "density",
    [
        lambda y, p: y * jnp.log(p) + (1 - y) * jnp.log1p(-p) - gammaln(y + 1) + 0 * -y,
        lambda y, p: y * jnp.log(p) + ~y * jnp.log1p(-p),
        lambda y, p: jnp.log(jnp.array([1 - p, p])[y]),
    ],
    ids=["arithmetic", "logic", "index"],
)
@pytest.mark.parametrize("container", [np.array, lambda y: pd.array(y, dtype="boolean")])
def test_booleans(density, container):
    fit = ml.fit(ml.model(p=ml.unit_interval())(density), {"y": container([True, False, False])})
    assert fit.loglik == pytest.approx(np.log(4 / 27), abs=1e-12)


def test_the_data_are_copied():
    y = TREES.copy()
    fit = ml.fit(normal, y)
    y[:] = 0
    errors = fit.with_covariance("sandwich").standard_errors
    assert errors["mu"] == pytest.approx(TREES.std() / np.sqrt(12))


by_group = ml.model(mu=ml.real(3))(lambda y, g, mu: log_normal(y, mu[g], 20.0))


@pytest.mark.parametrize(
    ("codes", "words"),
    [
        ([1, 2, 3] * 4, "'g' gives an index out of range in rows 2, 5, 8, 11"),
        ([0, 1, 2] * 3 + [0, -1, 2], "out of range in row 10.*g = -1"),
        ([0, 1, 2] * 3 + [0, 1.5, 2], "index or a flag, but it is 1.5 in row 10"),
    ],
)
def test_bad_indexes(codes, words):
    with pytest.raises(ml.DataError, match=words):
        ml.fit(by_group, {"y": TREES, "g": codes})


@pytest.mark.parametrize(
    "read",
    [
        lambda mu, g: mu[g - 1],
        lambda mu, g: mu[g.astype(int) + 1],
        lambda mu, g: jnp.take(mu, g - 1),
    ],
    ids=["below", "cast", "take"],
)
def test_indexes_are_checked_as_the_density_computes_them(read):
    model = ml.model(mu=ml.real(3))(lambda y, g, mu: log_normal(y, read(mu, g), 20.0))
    with pytest.raises(ml.DataError, match="out of range"):
        ml.loglik(model, {"y": TREES, "g": [0, 1, 2] * 4}, {"mu": [1, 2, 3]})


def test_a_joint_models_indexes_are_checked():
    model = ml.joint_model(mu=ml.real(2))(lambda y, g, mu: log_normal(y, mu[g], 20.0))
    with pytest.raises(ml.DataError, match="rows 2, 5"):
        ml.fit(model, {"y": TREES, "g": [0, 1, 2] * 4})


def test_an_index_out_of_range_in_an_unused_branch_is_harmless():
    @ml.model(cuts=ml.ordered(2))
    def ordinal(y, cuts):
        upper = jnp.where(y == 2, 1.0, 1 / (1 + jnp.exp(-cuts[y])))
        return jnp.log(upper - jnp.where(y == 0, 0.0, 1 / (1 + jnp.exp(-cuts[y - 1]))))

    fit = ml.fit(ordinal, [0.0, 1.0, 1.0, 2.0])
    np.testing.assert_allclose(fit.estimates["cuts"], np.log([1 / 3, 3]))


@pytest.mark.parametrize(
    "container", [list, pd.Categorical, lambda g: pl.Series(g, dtype=pl.Categorical)]
)
def test_text_is_coded_where_a_shape_asks_for_it(container):
    model = ml.model(mu=ml.real("site"))(lambda y, site, mu: log_normal(y, mu[site], 20.0))
    fit = ml.fit(model, {"y": TREES, "site": container(["oak", "ash"] * 6)})
    assert fit.labels == ["mu[ash]", "mu[oak]"]
    np.testing.assert_allclose(fit.estimates["mu"], [TREES[1::2].mean(), TREES[::2].mean()])


@pytest.mark.parametrize("n", [12, 40_000])
def test_an_impossible_row_is_named_by_its_place_in_the_users_data(n):
    model = ml.model(shape=ml.positive())(
        lambda y, shape: (shape - 1) * jnp.log(y) - y - gammaln(shape)
    )
    y = rng(0).gamma(2, size=n)
    y[1], y[7] = np.nan, 0
    with pytest.raises(ml.DataError, match=r"row 7 .*y = 0"):
        ml.fit(model, y, missing="drop")


def test_a_row_of_weight_zero_may_be_impossible():
    model = ml.model(rate=ml.positive())(lambda y, rate: jnp.log(rate * (y > 0)) - rate * y)
    assert ml.fit(model, [-1, 2, 4], weights=[0, 1, 1]).estimates["rate"] == pytest.approx(1 / 3)
