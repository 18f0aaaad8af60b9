"""Dask data give the in-memory result, on the local scheduler and on a real cluster."""

import os
import threading

import dask
import dask.array as da
import dask.dataframe as dd
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import statsmodels.api as sm
from common import assert_right, design, log_normal, normal, poisson, rng
from distributed import Client, LocalCluster

import mlefit as ml

SLOPE_UNIT = jnp.asarray(1 / 3)  # a float64 constant, which must not arrive as float32


@ml.model(a=ml.real(), b=ml.real())
def counts(y, x, a, b):
    return poisson(y, jnp.array([1, x * SLOPE_UNIT]), jnp.array([a, b]))


def make_frame(n=9000):
    g = rng(0)
    x, firm = g.normal(size=n), g.integers(0, 40, n)
    y = g.poisson(np.exp(0.3 * x + g.normal(size=40)[firm] / 3))
    return pd.DataFrame({"y": y, "x": x, "firm": [f"f{i}" for i in firm], "w": g.integers(0, 4, n)})


FRAME = make_frame()


def in_parts(frame, folder):
    """Parquet files of unequal length, one of them empty."""
    for index, (start, end) in enumerate([(0, 0), (0, 7), (7, 900), (900, 900), (900, None)]):
        frame[start:end].to_parquet(folder / f"part.{index}.parquet")
    return dd.read_parquet(folder)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return in_parts(FRAME, tmp_path_factory.mktemp("parts"))


@pytest.fixture(scope="module")
def cluster():
    local = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "worker_dashboard_address": "127.0.0.1:0",
    }
    local["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **local) as workers,
        Client(workers, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(params=["local", "cluster"])
def scheduler(request):
    chosen = "threads" if request.param == "local" else request.getfixturevalue("cluster")
    with dask.config.set(scheduler=chosen):
        yield


def assert_same(fit, expected):
    assert fit.ok and fit.n_observations == expected.n_observations
    assert fit.loglik == pytest.approx(expected.loglik, rel=1e-12)
    np.testing.assert_allclose(
        fit.to_frame()["estimate"], expected.to_frame()["estimate"], rtol=1e-9
    )
    np.testing.assert_allclose(
        fit.to_frame()["standard_error"], expected.to_frame()["standard_error"], rtol=1e-9
    )


@pytest.mark.usefixtures("scheduler")
@pytest.mark.parametrize(
    "options",
    [{}, {"covariance": "sandwich", "weights": "w"}, {"cluster": "firm", "sampling_weights": "w"}],
    ids=["plain", "sandwich", "cluster"],
)
def test_partitions_match_memory(parts, options):
    assert_same(ml.fit(counts, parts, **options), ml.fit(counts, FRAME, **options))


def test_later_inference(parts):
    fit, in_memory = ml.fit(counts, parts), ml.fit(counts, FRAME)
    reference = sm.Poisson(FRAME.y, design(FRAME.x / 3)).fit(
        disp=0,
        cov_type="cluster",
        cov_kwds={"groups": FRAME.firm.factorize()[0], "use_correction": False},
    )
    errors = reference.bse * np.sqrt(40 / 39)
    assert_right(
        fit.with_covariance(cluster="firm"),
        *(dict(zip("ab", x)) for x in (reference.params, errors)),
    )
    assert fit.confint(method="profile")["b"] == pytest.approx(
        in_memory.confint(method="profile")["b"]
    )
    assert ml.compare(fit, in_memory).differences == pytest.approx([0, 0], abs=1e-8)


def test_arrays_with_different_chunks_and_matrices_from_frames(parts):
    y, X = FRAME.y.to_numpy(), design(FRAME.x)
    expected = ml.fit(poisson, {"y": y, "X": X}, weights=FRAME.w)
    arrays = {"y": da.from_array(y, 4000), "X": da.from_array(X, (2500, 1))}
    assert_same(ml.fit(poisson, arrays, weights=FRAME.w.to_numpy()), expected)
    columns = {"y": parts.y, "X": parts.assign(one=1)[["one", "x"]]}
    assert_same(ml.fit(poisson, columns, weights=parts.w), expected)
    assert_same(ml.fit(normal, arrays["y"]), ml.fit(normal, y))


@pytest.mark.usefixtures("scheduler")
def test_a_bad_row_is_named_with_its_partition(tmp_path):
    frame = FRAME.astype({"y": float})
    frame.loc[10, "x"], frame.loc[905, "y"] = np.nan, -1
    broken = in_parts(frame, tmp_path)
    with pytest.raises(ml.DataError, match="'x' has missing values in row 3 of partition 2"):
        ml.fit(counts, broken)
    with pytest.raises(ml.DataError, match="not finite for row 5 of partition 4"):
        ml.fit(counts, broken, missing="drop")


def test_narrow_and_wide_selections_from_files_keep_their_partitions(tmp_path):
    frame = FRAME[["y", "x"]].assign(one=1.0, **{f"z{k}": FRAME.x + k for k in range(20)})
    frame.loc[8000, "z0"] = np.nan
    dd.from_pandas(frame, npartitions=9).to_parquet(tmp_path)
    files = dd.read_parquet(tmp_path)
    with pytest.raises(ml.DataError, match="row 0 of partition 8"):
        ml.fit(poisson, {"y": files.y, "X": files.drop(columns="y")})
    with pytest.raises(ml.DataError, match="row 0 of partition 8"):
        ml.fit(ml.rename(normal, y="z0"), files)


def test_a_worker_killed_in_the_middle_of_a_fit(cluster, tmp_path):
    def fragile(part, log=str(tmp_path)):
        calls = len(os.listdir(log))
        open(f"{log}/{os.getpid()}.{calls}.{threading.get_ident()}", "w").close()
        if calls >= 14 and not os.path.exists(f"{log}/killed"):
            open(f"{log}/killed", "w").close()
            os._exit(1)
        return part

    frame = dd.from_pandas(FRAME, npartitions=4)
    before = set(cluster.run(os.getpid).values())
    with dask.config.set(scheduler=cluster):
        fit = ml.fit(counts, frame.map_partitions(fragile, meta=frame._meta))
    assert before - set(cluster.run(os.getpid).values())
    assert_same(fit, ml.fit(counts, FRAME))


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        (lambda d: ml.fit(counts, d, covariance="hac"), "HAC.*compute"),
        (lambda d: ml.fit(counts, d, optimizer=optax.lbfgs()), "line searches.*compute"),
        (lambda d: ml.fit_many(counts, d, by=d.firm), "naming its columns"),
        (
            lambda d: ml.fit(ml.joint_model(m=ml.real())(lambda y, m: log_normal(y, m, 1)), d),
            "joint",
        ),
        (lambda d: ml.fit(counts, d).effects("x", of=lambda x, b: b * x), "compute"),
        (
            lambda d: ml.fit(ml.model(m=ml.real("w"))(lambda y, w, m: y * m[w]), d),
            "levels of column 'w'",
        ),
        (lambda d: ml.fit(counts, d, weights=np.ones(9000)), "partitions"),
        (lambda d: ml.fit(counts, d.rename(columns={"x": "X"})), "no column 'x'"),
        (lambda d: ml.fit(counts, d[d.y < 0]), "empty"),
    ],
)
def test_refusals(parts, request_, words):
    with pytest.raises((ml.DataError, ml.ModelError), match=words):
        request_(parts)


@pytest.mark.parametrize("scheduler", ["threads", "cluster"])
def test_columns_of_a_shuffled_frame_stay_in_step(scheduler, cluster):
    left = pd.DataFrame({"id": np.arange(600), "x": np.random.default_rng(0).normal(size=600)})
    right = pd.DataFrame({"id": left.id, "y": 3 * left.x + 1}).sample(frac=1, random_state=0)
    model = ml.model(b=ml.real(1))(lambda y, X, b: -((y - X @ b) ** 2))
    how = {"scheduler": "threads", "dataframe.shuffle.method": "disk"}
    with dask.config.set(how if scheduler == "threads" else {}):
        frame = dd.from_pandas(left, 3).merge(dd.from_pandas(right, 4), on="id")
        data = {"y": frame["y"], "X": frame[["x"]]}
        assert ml.loglik(model, data, {"b": [3.0]}) == pytest.approx(-600)
        with pytest.raises(ml.DataError, match="one Dask shuffle"):
            ml.loglik(model, {name: part.values for name, part in data.items()}, {"b": [3.0]})


def test_a_single_column_a_frame_of_variables_and_a_misspelt_option():
    frame = dd.from_pandas(pd.DataFrame({"u": [1.0, 2, 3], "Shift": 0.0}), 2)
    model = ml.model(mu=ml.real())(lambda u, mu, shift=0: -((u - mu - shift) ** 2))
    assert ml.loglik(model, frame["u"], {"mu": 0}) == pytest.approx(-14)
    with pytest.raises(ml.DataError, match="'Shift'"):
        ml.loglik(model, frame, {"mu": 0})
    at = {"mu": [0, 0], "covariance": np.eye(2)}
    found = ml.loglik(ml.distributions.multivariate_normal, frame, at)
    assert found == pytest.approx(-7 - 3 * np.log(2 * np.pi))


SITES = FRAME.assign(site=np.array(["c", "b", "a"])[np.arange(9000) // 3000], dose=FRAME.w + 1)


@pytest.mark.usefixtures("scheduler")
@pytest.mark.parametrize(
    ("terms", "options"),
    [
        ("site * x + C(dose)", {}),
        ("bs(x, df=5) + scale(dose) + firm", {"weights": "w"}),
        ("poly(x, 2) + I(x > 3)", {"strata": "site", "sampling_weights": "dose"}),
        ("center(x)", {"strata": "site", "cluster": "firm"}),
    ],
)
def test_a_formula_learns_from_all_partitions(terms, options, tmp_path):
    model = ml.regression(ml.distributions.poisson, mu=terms)
    fit, in_memory = (ml.fit(model, d, **options) for d in (in_parts(SITES, tmp_path), SITES))
    assert fit.labels == in_memory.labels
    pd.testing.assert_frame_equal(fit.to_frame(), in_memory.to_frame(), rtol=1e-5, atol=1e-8)
    found, expected = (own.effects("x", data=SITES[::50]).to_frame() for own in (fit, in_memory))
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-12)


def test_text_levels_in_a_shape_come_from_all_partitions():
    grades = pd.Categorical.from_codes(SITES.y.clip(0, 2), ["low", "mid", "high"], ordered=True)
    frame = SITES.assign(y=grades).sort_values("y", ignore_index=True)
    model = ml.regression(ml.ordinal(ml.distributions.logistic), loc="x")
    fit = ml.fit(model, dd.from_pandas(frame, 6))
    assert fit.labels == ["loc[x]", "cuts[low|mid]", "cuts[mid|high]"]
    assert fit.loglik == pytest.approx(ml.fit(model, frame).loglik, rel=1e-12)
    spelled = SITES.assign(site=SITES.site.replace({"a": "C"}))
    with pytest.raises(ml.DataError, match="'C' and 'c'"):
        ml.fit(ml.regression(normal, mu="site"), dd.from_pandas(spelled, 3))


@pytest.mark.usefixtures("scheduler")
@pytest.mark.filterwarnings("ignore::mlefit.FitWarning")
def test_groups_that_span_partitions(tmp_path):
    frame = SITES.assign(x=SITES.x.where(SITES.firm != "f7"))
    model, options = ml.regression(normal, mu="scale(x) + site"), {"by": "firm", "missing": "drop"}
    fits, in_memory = (ml.fit_many(model, d, **options) for d in (in_parts(frame, tmp_path), frame))
    found, expected = (own.to_frame().sort_index() for own in (fits, in_memory))
    pd.testing.assert_frame_equal(found, expected, rtol=1e-6)
    assert fits.n_dropped == in_memory.n_dropped and not found.ok["f7"]
    assert fits["f3"].loglik == pytest.approx(in_memory["f3"].loglik)


@pytest.mark.parametrize(
    ("scheduler", "kind", "options"),
    [
        ("cluster", "rows", {"weights": "dose"}),
        ("local", "rows", {"strata": "site", "sampling_weights": "dose"}),
        ("cluster", "clusters", {"cluster": "firm"}),
        ("local", "parametric", {}),
    ],
    indirect=["scheduler"],
)
def test_the_bootstrap_of_a_mean(scheduler, kind, options, tmp_path):
    frame = SITES[::10].assign(y=lambda d: d.y + 9.0 * (d.site == "a"))
    if kind == "clusters":
        frame = frame.sort_values("firm")  # so that a partition can lose all its clusters
    parts = dd.from_pandas(frame.reset_index(drop=True), 3).repartition((0, 5, 400, 899))
    fit = ml.fit(ml.distributions.normal, parts, **options)
    bootstrap = fit.bootstrap(300, kind=kind)
    assert not bootstrap.n_failed
    assert bootstrap.standard_errors["mu"] == pytest.approx(fit.standard_errors["mu"], rel=0.13)
    assert bootstrap.confint(method="bca")["mu"] == pytest.approx(fit.confint()["mu"], abs=0.1)
