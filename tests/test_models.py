"""Declaring models: the errors for mistakes, and compiled programs that are never stale."""

import math
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from common import TREES, assert_right, log_normal, normal, normal_truth, rng, weibull

import mlefit as ml


def test_a_model_is_still_its_function():
    assert normal(1.0, 0.0, 2.0) == pytest.approx(scipy.stats.norm.logpdf(1, 0, 2))


@pytest.mark.parametrize(
    ("density", "words"),
    [
        (lambda y, a: np.log(a) - a * y, r"(?s)jax\.numpy.*test_models.py"),
        (lambda y, a: math.log(a) - a * y, r"jax\.numpy"),
        (lambda y, a: scipy.stats.expon.logpdf(y, a), r"(?s)jax\.numpy.*test_models.py"),
        (lambda y, a: -a * y if y > 0 else 0.0, r"`if`.*jnp\.where"),
        (lambda y, a: -max(a, y), r"jnp\.maximum"),
        (lambda y, a: -a * jnp.ones(3) * y, r"shape \(3,\).*not a scalar"),
        (lambda y, a: None, "returns NoneType"),
        (lambda y, a: -y, "'a'.*unused"),
        (lambda y, a: -a * len(y), "one row at a time"),
        (lambda y, a: -((a - y).astype(jnp.float32) ** 2), "float32"),
        (lambda y, a: -((a - jnp.mean(y > jnp.arange(3))) ** 2), "float32"),
    ],
)
def test_faulty_densities(density, words):
    with pytest.raises(ml.ModelError, match=words):
        ml.fit(ml.model(a=ml.positive())(density), TREES)


def test_a_single_precision_constant_is_pointed_out():
    offset = np.float32([0.1, 0.2])
    model = ml.model(mu=ml.real())(lambda y, mu: -((y - mu - offset) ** 2).sum())
    with pytest.warns(ml.FitWarning, match="float32 constant"):
        ml.fit(model, TREES)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: ml.model(mu=ml.real(), sigam=ml.positive())(log_normal), "'sigam'.*'sigma'"),
        (lambda: ml.model(mu=ml.real), "brackets"),
        (lambda: ml.interval(3, 1), "low < high"),
        (lambda: ml.real(2.5), "whole number"),
        (lambda: ml.simplex(1), "from 2"),
        (lambda: ml.fit(log_normal, TREES), "Expected a model"),
        (lambda: ml.fit(normal, TREES, start={"sigam": 1}), "'sigam'.*'sigma'"),
        (lambda: ml.fit(normal, TREES, start=[100, 10]), "dict"),
        (lambda: ml.fit(normal, TREES, start={"sigma": -1}), "'sigma' is -1.*above 0"),
        (lambda: ml.fit(normal, TREES, start={"sigma": 0}), "not on the edge"),
        (lambda: ml.fit(normal, TREES, start={"mu": np.nan}), "'mu'.*finite"),
        (lambda: ml.fit(normal, TREES, start={"mu": [1, 2]}), "shape"),
        (lambda: ml.fit(normal, TREES, fixed={"sigma": -1}), "above 0"),
        (lambda: ml.fit(normal, TREES, optimizer="bgfs"), "'bfgs'"),
        (lambda: ml.fit(normal, TREES, optimizer=ml.optimizers.BFGS), "instance"),
        (lambda: ml.fit(normal, TREES, missing="omit"), '"drop"'),
        (lambda: ml.loglik(normal, TREES, {"mu": 1}), "no value for sigma"),
        (lambda: ml.loglik(normal, TREES, {"mu": 1, "sigma": -1}), "above 0"),
        (lambda: ml.surface(normal, TREES, {"mu": [1, 2]}), "no value for sigma"),
        (lambda: ml.surface(normal, TREES, {"mu": [1], "sigma": [-1, 1]}), "above 0"),
        (lambda: ml.surface(normal, TREES, {"mu": range(10**9), "sigma": [1]}), "4,000,000"),
        (lambda: ml.fit(ml.model(b=ml.real(10**9))(lambda y, b: y), TREES), "limit is 2,000"),
        (lambda: ml.fit(ml.model(b=ml.real("X"))(lambda y, b: y), TREES), "column 'X'"),
    ],
)
def test_mistakes(mistake, words):
    with pytest.raises(ml.ModelError, match=words):
        mistake()


@pytest.mark.parametrize(
    "block", [ml.hurdle, lambda m: ml.censored(m, right=150), lambda m: ml.truncated(m, lower=1)]
)
def test_a_block_does_not_guess_whether_whole_numbers_are_counts(block):
    geometric = ml.model(p=ml.unit_interval())(lambda y, p: jnp.log(p) + y * jnp.log1p(-p))
    geometric = geometric.replace(log_survival=lambda y, p: (y + 1) * jnp.log1p(-p))
    with pytest.raises(ml.ModelError, match="discrete=True"):
        ml.fit(block(geometric), TREES)


OFFSET = 0.0
cell, holder = np.zeros(2000), types.SimpleNamespace(offset=0.0)


@jax.jit
def jitted(mu):
    return mu + (cell * jnp.ones(2000))[0]


def step(total, _):
    return total + cell[0], None


@jax.custom_jvp
def with_rule(mu):
    return mu + cell[0]


with_rule.defjvp(lambda x, t: (x[0] + cell[0], t[0]))


def call_back(y):
    return jax.pure_callback(lambda y: y * 0 + cell[0], jax.ShapeDtypeStruct((), float), y)


SHIFTS = {
    "global": lambda y, mu: mu + OFFSET,
    "element": lambda y, mu: mu + cell[0],
    "array": lambda y, mu: (mu + cell)[0],
    "attribute": lambda y, mu: mu + holder.offset,
    "jit": lambda y, mu: jitted(mu),
    "scan": lambda y, mu: jax.lax.scan(step, mu, length=1)[0],
    "checkpoint": lambda y, mu: jax.checkpoint(step)(mu, None)[0],
    "custom rule": lambda y, mu: with_rule(mu),
    "callback": lambda y, mu: mu + call_back(y),
}


@pytest.mark.parametrize("shift", SHIFTS.values(), ids=SHIFTS)
def test_a_changed_closure_is_seen(shift, monkeypatch):
    model = ml.model(mu=ml.real())(lambda y, mu: log_normal(y, shift(y, mu), 20.0))
    for offset in (0.0, 7.0, 0.0):
        monkeypatch.setitem(globals(), "OFFSET", offset)
        cell[0] = holder.offset = offset
        assert ml.fit(model, TREES, start={"mu": 100}).estimates["mu"] == pytest.approx(
            TREES.mean() - offset
        )


def test_a_fit_keeps_the_closure_that_it_was_made_with():
    scale = np.array([20.0, 1.0])
    fit = ml.fit(ml.model(mu=ml.real())(lambda y, mu: jax.jit(log_normal)(y, mu, scale)[0]), TREES)
    scale[0] = 5.0
    expected = 400 / np.sqrt(12) / TREES.std()
    assert fit.with_covariance("opg").standard_errors["mu"] == pytest.approx(expected)


def test_new_data_compile_nothing_and_the_users_caches_survive(caplog):
    traces = []
    own = jax.jit(lambda x: traces.append(x) or x)
    own(1.0)
    ml.fit(weibull, rng(0).weibull(2, 200))
    with jax.log_compiles():
        for n in (150, 257, 1000):
            ml.fit(weibull, rng(n).weibull(2, n), start={"shape": 1, "scale": 2})
            ml.fit(weibull, rng(n).integers(1, 9, n), weights=np.arange(n))
    own(2.0)
    assert "Compiling" not in caplog.text and len(traces) == 1


def test_double_precision_whatever_the_callers_mode():
    fits = []

    def run():
        with jax.enable_x64(False):
            fits.append(ml.fit(normal, 1e9 + TREES))

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    assert_right(fits[0], *normal_truth(1e9 + TREES))


def test_a_default_argument_is_an_optional_column():
    model = ml.model(mu=ml.real())(lambda y, mu, sigma=6.0: log_normal(y, mu, sigma))
    assert ml.fit(model, TREES).standard_errors["mu"] == pytest.approx(6 / np.sqrt(12))
    given = ml.fit(model, {"y": TREES, "sigma": 3})
    assert given.standard_errors["mu"] == pytest.approx(3 / np.sqrt(12))
