"""Many data sets, and many rows."""

import io
import pickle
import sys

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from common import (
    TREES,
    assert_right,
    design,
    linear,
    log_normal,
    logit,
    normal,
    normal_truth,
    rng,
    weibull,
    weibull_truth,
)

import mlefit as ml


@pytest.mark.parametrize("start", [None, {"shape": 1}, {"shape": 1, "scale": 1}])
@pytest.mark.parametrize("count", [12, 1500])
def test_stacked_data_sets_of_any_scale(start, count):
    g = rng(0)
    y = g.weibull(g.uniform(0.5, 5, (count, 1)), (count, 150)) * 10 ** g.uniform(-3, 3, (count, 1))
    fits = ml.fit_many(weibull, y, start=start)
    assert fits.ok.all() and fits.loglik.shape == (count,) and len(fits) == count
    for k in range(0, count, count // 12):
        estimates, errors = weibull_truth(y[k])
        assert {name: x[k] for name, x in fits.estimates.items()} == pytest.approx(estimates)
        assert {name: x[k] for name, x in fits.standard_errors.items()} == pytest.approx(errors)
    assert_right(fits[3], *weibull_truth(y[3]))


def test_groups_of_unequal_size_each_have_their_own_verdict():
    g = rng(1)
    groups = {
        "ash": g.normal(5, 1, 3),
        "elm": [2.0] * 4,
        "fir": g.normal(1e9, 1, 3000),
        "oak": TREES,
        "yew": [np.nan],
    }
    frame = pd.DataFrame([(k, y) for k, ys in groups.items() for y in ys], columns=["tree", "y"])
    with pytest.warns(ml.FitWarning, match="2 of 5 fits.*elm, yew") as caught:
        fits = ml.fit_many(normal, frame.sample(frac=1, random_state=0), by="tree", missing="drop")
    assert len(caught) == 1 and fits.ok.tolist() == [True, False, True, True, False]
    assert fits.problems[1][0].kind == "no_maximum" and np.isnan(fits.standard_errors["sigma"][1])
    for name in ("ash", "fir", "oak"):
        assert_right(fits[name], *normal_truth(groups[name]), within=1e-4)
    table = fits.to_frame()
    assert table.loc["oak", "mu_standard_error"] == pytest.approx(TREES.std() / np.sqrt(12))
    assert table["n_observations"].tolist() == [3, 4, 3000, 12, 0]
    assert max(map(len, str(fits).splitlines())) <= 80
    assert pickle.loads(pickle.dumps(fits)).to_frame().equals(table)


@pytest.mark.parametrize("model", [weibull, ml.distributions.weibull], ids=["own", "built-in"])
def test_an_impossible_row_spoils_only_its_own_data_set(model):
    y = rng(2).weibull(2, (4, 30))
    y[2, 5] = -1
    with pytest.warns(ml.FitWarning, match="row 5 of data set 2"):
        fits = ml.fit_many(model, y)
    assert fits.ok.tolist() == [True, True, False, True] and np.isnan(fits.estimates["shape"][2])
    assert_right(fits[3], *weibull_truth(y[3]))


@pytest.mark.parametrize("count", [5, 3000])
def test_one_data_set_with_two_peaks_gets_the_higher(count):
    y = rng(3).standard_cauchy((count, 80))
    y[2, :50] += 40
    fits = ml.fit_many(ml.model(m=ml.real())(lambda y, m: -jnp.log1p((y - m) ** 2)), y)
    assert fits.estimates["m"][2] == pytest.approx(40, abs=1)


def test_shared_columns_weights_fixed_values_and_robust_errors():
    g = rng(4)
    x, y, w = g.normal(size=30), g.normal(size=(3, 30)), g.integers(1, 4, 30)
    model = ml.model(a=ml.real(), b=ml.real(), s=ml.positive())(
        lambda y, x, a, b, s: log_normal(y, a + b * x, s)
    )
    fits = ml.fit_many(model, {"y": y, "x": x}, weights=w, fixed={"s": 2}, covariance="sandwich")
    expected = [sm.OLS(row.repeat(w), design(x.repeat(w))).fit(cov_type="HC0").bse[1] for row in y]
    np.testing.assert_allclose(fits.standard_errors["b"], expected, rtol=1e-7)


def test_joint_models_of_unequal_length():
    walk = ml.joint_model(sigma=ml.positive())(lambda y, sigma: log_normal(jnp.diff(y), 0, sigma))
    fits = ml.fit_many(walk, TREES, by=[0] * 5 + [1] * 7)
    expected = [np.sqrt(np.mean(np.diff(part) ** 2)) for part in (TREES[:5], TREES[5:])]
    np.testing.assert_allclose(fits.estimates["sigma"], expected)


def test_bad_input():
    with pytest.raises(ml.DataError, match="stacked along the first axis"):
        ml.fit_many(normal, TREES)
    with pytest.raises(ml.DataError, match="row 1 of data set 1"):
        ml.fit_many(normal, [[1, 2, 3], [4, np.nan, 6]])
    model = ml.model(mu=ml.real(2))(lambda y, g, mu: log_normal(y, mu[g], 1.0))
    with pytest.raises(ml.DataError, match="out of range in row 2 of data set 1"):
        ml.fit_many(model, {"y": np.eye(2, 3), "g": [[0, 1, 1], [0, 1, 2]]})


def test_many_rows_with_a_category_that_samples_miss():
    g = rng(5)
    x, rare = g.normal(size=150_000), np.arange(150_000) % 25_000 == 7
    y, X = (g.random(150_000) < 1 / (1 + np.exp(-x))) * 1.0, design(x, rare)
    y[rare] = [0, 1, 0, 1, 1, 1]
    reference = sm.Logit(y, X).fit(disp=0)
    assert_right(
        ml.fit(logit, {"y": y, "X": X}), {"beta": reference.params}, {"beta": reference.bse}
    )


def test_many_rows_to_full_precision():
    y = rng(6).weibull(1.5, 300_001) * 7
    assert_right(ml.fit(weibull, y), *weibull_truth(y), within=1e-7, rtol=1e-9)


def test_a_thousand_parameters():
    g = rng(7)
    X = g.normal(size=(3000, 999))
    y = X[:, 0] + g.normal(size=3000)
    beta, (squares,), *_ = np.linalg.lstsq(X, y)
    errors = np.sqrt(squares / 3000 * np.linalg.inv(X.T @ X).diagonal())
    assert_right(ml.fit(linear, {"y": y, "X": X}), {"beta": beta}, {"beta": errors})


def test_progress_is_shown_on_request_and_not_in_a_log(monkeypatch):
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    ml.fit_many(normal, TREES.reshape(2, 6))
    assert not log.getvalue()
    ml.fit_many(normal, TREES.reshape(2, 6), progress=True)
    assert "Fitting log_normal" in log.getvalue()


def test_an_interrupt_stops_a_fit(monkeypatch):
    class Interrupting(io.StringIO):
        def write(self, text):
            if "passes" in text and " 0 passes" not in text:
                raise KeyboardInterrupt

    monkeypatch.setattr(sys, "stderr", Interrupting())
    with pytest.raises(KeyboardInterrupt):
        ml.fit(ml.mixture(ml.distributions.normal, 3), np.sin(np.arange(5000)), progress=True)
