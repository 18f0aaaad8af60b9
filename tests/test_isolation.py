"""Nothing outside a call changes its numbers: not later variables, settings, threads or faults."""

import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from common import TREES, assert_right, log_normal, normal, normal_truth, rng
from jax.scipy.special import log_ndtr, logsumexp
from scipy import stats

import mlefit as ml

SIGMA = 21.0


@pytest.mark.parametrize("holder", ["global", "dict", "array", "attribute"])
def test_a_finished_fit_keeps_the_variables_that_it_read(holder, monkeypatch):
    known, array, settings = {"sigma": 21.0}, np.array([21.0]), SimpleNamespace(sigma=21.0)
    sigma = {
        "global": lambda: SIGMA,
        "dict": lambda: known["sigma"],
        "array": lambda: array[0],
        "attribute": lambda: settings.sigma,
    }[holder]
    model = ml.model(mu=ml.real())(lambda y, mu: log_normal(y, mu, sigma())).replace(
        quantile=lambda probability, mu: mu + sigma() * jax.scipy.special.ndtri(probability),
        sampler=lambda key, mu: mu + sigma() * jax.random.normal(key),
        log_cdf=lambda y, mu: log_ndtr((y - mu) / sigma()),
        discrete=False,
    )
    fit, null = ml.fit(model, TREES), ml.fit(model, TREES, fixed={"mu": 110})
    known["sigma"] = array[0] = settings.sigma = 5.0
    monkeypatch.setitem(globals(), "SIGMA", 5.0)
    mean = TREES.mean()
    assert ml.score_test(null).statistic == pytest.approx(12 * (mean - 110) ** 2 / 21**2)
    assert fit.predict(quantile=0.9).estimates["quantile"] == pytest.approx(
        stats.norm.ppf(0.9, mean, 21)
    )
    np.testing.assert_allclose(fit.residuals(), (TREES - mean) / 21)
    assert np.std(fit.simulate(300)["y"]) == pytest.approx(21, rel=0.05)
    assert ml.fit(model, TREES).standard_errors["mu"] == pytest.approx(5 / np.sqrt(12))


def test_a_variable_that_could_not_be_copied_and_has_changed_is_refused():
    known = {"sigma": 21.0}
    sigma = jax.jit(lambda: known["sigma"])
    model = ml.model(mu=ml.real())(lambda y, mu: log_normal(y, mu, sigma()))
    model = model.replace(log_cdf=lambda y, mu: log_ndtr((y - mu) / sigma()), discrete=False)
    fit = ml.fit(model, TREES)
    np.testing.assert_allclose(fit.residuals(), (TREES - TREES.mean()) / 21)
    known["sigma"] = 5.0
    with pytest.raises(ml.ModelError, match="changed since the fit"):
        fit.residuals()


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.debug_nans(True),
        lambda: jax.debug_infs(True),
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: jax.numpy_rank_promotion("raise"),
    ],
    ids=["nans", "infinities", "strict types", "strict ranks"],
)
@pytest.mark.parametrize("declare", [ml.model, ml.joint_model])
def test_the_users_jax_settings(setting, declare):
    model = declare(mu=ml.real(), sigma=ml.real())(lambda y, mu, sigma: log_normal(y, mu, sigma))
    with setting():
        assert_right(ml.fit(model, TREES), *normal_truth(TREES))


def test_a_thread_that_outlives_the_main_one():
    code = """
import threading, numpy as np, mlefit as ml
def work():
    threading.main_thread().join()
    print(ml.fit(ml.distributions.normal, np.random.default_rng(0).normal(size=500_000)).ok)
threading.Thread(target=work).start()
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "True"


@pytest.mark.parametrize("reads", [3, 5, 7])
def test_a_failed_read_is_reported_and_forgotten(reads):
    import dask.array

    left = [reads]

    def read():
        left[0] -= 1
        if left[0] < 0:
            raise ValueError("the disk went away")
        return TREES

    with pytest.raises(ValueError, match="^the disk went away"):
        ml.fit(normal, dask.array.from_delayed(dask.delayed(read)(), (12,), float))
    assert not ml.fit(normal, TREES).notes


@pytest.mark.parametrize(
    "read",
    [
        lambda b: b[2],
        lambda b: b[-3],
        lambda b: b[np.array([0, 2])].sum(),
        lambda b: jnp.outer(b, b)[0, 2],
        lambda b: b.at[2].set(1.0).sum(),
        jax.jit(lambda b: b[2]),
    ],
    ids=["past the end", "before the start", "one of several", "matrix", "set", "jitted"],
)
def test_a_constant_index_out_of_range(read):
    fit = ml.fit(ml.model(b=ml.real(2))(lambda y, b: log_normal(y, b[0], jnp.exp(b[1]))), TREES)
    for call in (
        lambda: ml.fit(ml.model(b=ml.real(2))(lambda y, b: -((y - read(b)) ** 2)), TREES),
        lambda: ml.fit(ml.joint_model(b=ml.real(2))(lambda y, b: -((y - read(b)) ** 2)), TREES),
        lambda: fit.derive(lambda p: read(p["b"])),
        lambda: fit.wald_test(lambda p: read(p["b"])),
        lambda: fit.predict(function=lambda b: read(b)),
    ):
        with pytest.raises(ml.ModelError, match="out of range for an axis of length 2"):
            call()


@pytest.mark.parametrize("rows", [100, 5000])
def test_a_power_of_a_negative_number(rows):
    model = ml.model(mu=ml.real(), k=ml.positive())(lambda y, mu, k: -((y - mu) ** k))
    y = rng(0).normal(size=rows)
    assert_right(ml.fit(model, y, fixed={"k": 2}), {"mu": y.mean()}, {"mu": (2 * rows) ** -0.5})


@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_derivatives_at_a_weight_of_zero(weight):
    @ml.model(w=ml.unit_interval())
    def model(y, w):
        return logsumexp(log_normal(y, jnp.array([0.0, 1.0]), 1.0), b=jnp.array([1 - w, w]))

    y = rng(0).normal(0.5, 1, 100)
    first, second = stats.norm.pdf(y), stats.norm.pdf(y, 1)
    scores = (second - first) / (second if weight else first)
    assert ml.score(model, y, {"w": weight})["w"] == pytest.approx(scores.sum(), rel=1e-6)
    assert ml.information(model, y, {"w": weight}) == pytest.approx((scores**2).sum(), rel=1e-6)


def test_derivatives_at_a_formulas_special_case():
    @ml.model(power=ml.real())
    def box_cox(y, power):
        safe = jnp.where(power == 0, 1.0, power)
        changed = jnp.where(power == 0, jnp.log(y), jnp.expm1(safe * jnp.log(y)) / safe)
        return log_normal(changed, 0.0, 1.0) + (power - 1) * jnp.log(y)

    z = rng(0).normal(0.2, 1, 100)
    score, information = np.sum(z - z**3 / 2), np.sum(7 * z**4 / 12)
    assert ml.score(box_cox, np.exp(z), {"power": 0})["power"] == pytest.approx(score, rel=1e-5)
    test = ml.score_test(ml.fit(box_cox, np.exp(z), fixed={"power": 0}))
    assert test.statistic == pytest.approx(score**2 / information, rel=1e-4)
