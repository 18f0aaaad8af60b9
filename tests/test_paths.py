"""A fit depends on the likelihood and the data, and not on the path that its work takes."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from common import design, log_normal, logit, poisson, rng, weibull

import mlefit as ml
from mlefit._backend import rows
from mlefit._likelihood.rows import RowLikelihood

pytestmark = pytest.mark.parametrize("seed", range(2))


@ml.model(m=ml.real(), s=ml.positive())
def contaminated(y, m, s):
    return jnp.logaddexp(np.log(0.9) + log_normal(y, m, s), np.log(0.1) + log_normal(y, m, 10 * s))


def covariates(g, n):
    return design(g.normal(size=n), g.integers(0, 2, n))


FAMILIES = {
    "weibull": (weibull, lambda g, n: {"y": 3 * g.weibull(1.5, n)}),
    "logit": (logit, lambda g, n: {"y": 1.0 * (g.random(n) < 0.4), "X": covariates(g, n)}),
    "two peaks": (
        contaminated,
        lambda g, n: {"y": g.normal(size=n) * np.where(g.random(n) < 0.6, 0.1, 1)},
    ),
    "counts": (
        ml.distributions.negative_binomial,
        lambda g, n: {"y": 1.0 * g.negative_binomial(1, 0.1, n)},
    ),
}
each_family = pytest.mark.parametrize(("model", "draw"), FAMILIES.values(), ids=FAMILIES)


def assert_same(first, second):
    assert first.ok and second.ok
    assert first.loglik == pytest.approx(second.loglik, abs=1e-7)
    for name, error in first.standard_errors.items():
        assert np.all(np.abs(first.estimates[name] - second.estimates[name]) < 1e-5 * error)
        np.testing.assert_allclose(second.standard_errors[name], error, rtol=1e-6)


@each_family
@pytest.mark.parametrize("hinted", [False, True])
def test_one_fit_or_many(seed, model, draw, hinted):
    g = rng(seed)
    sets = [draw(g, n) for n in g.integers(60, 120, 16)]
    data = {name: np.concatenate([own[name] for own in sets]) for name in sets[0]}
    labels = np.arange(16).repeat([len(own["y"]) for own in sets])
    start = dict.fromkeys(model.parameters, 2.0) if hinted else None
    fits = ml.fit_many(model, data, by=labels, start=start)
    for own, among_many in zip(sets, fits):
        assert_same(ml.fit(model, own, start=start), among_many)


@each_family
def test_by_way_of_samples_or_on_all_rows_at_once(seed, model, draw, monkeypatch):
    data = draw(rng(seed), 40_000)
    sampled = ml.fit(model, data)
    monkeypatch.setattr(RowLikelihood, "samples", lambda *_: [])
    assert_same(ml.fit(model, data), sampled)


@each_family
def test_frequencies_or_repeated_rows_in_any_order(seed, model, draw):
    g = rng(seed)
    data, counts = draw(g, 150), g.integers(0, 6, 150)
    order = g.permutation(np.arange(150).repeat(counts))
    repeated = {name: values[order] for name, values in data.items()}
    assert_same(ml.fit(model, data, weights=counts), ml.fit(model, repeated))


@each_family
def test_memory_or_dask(seed, model, draw):
    import dask.array

    data = draw(rng(seed), 6000)
    lazy = {k: dask.array.from_array(v, chunks=(3500, *v.shape[1:])) for k, v in data.items()}
    assert_same(ml.fit(model, data), ml.fit(model, lazy))


@each_family
def test_numpy_or_xla(seed, model, draw, monkeypatch):
    data = draw(rng(seed), 400)
    in_numpy = ml.fit(model, data)
    monkeypatch.setattr(rows, "_accelerated", lambda table: True)
    assert_same(in_numpy, ml.fit(model, data))


def test_dense_sparse_or_indexed(seed):
    g = rng(seed)
    level, x = np.arange(3000) % 60, g.normal(size=3000)
    y, X = g.poisson(np.exp(1 + 0.2 * x)), np.c_[np.eye(60)[level], x]

    @ml.model(beta=ml.real(61))
    def indexed(y, x, level, beta):
        return ml.distributions.poisson(y, jnp.exp(beta[:60][level] + beta[60] * x))

    dense = ml.fit(poisson, {"y": y, "X": X})
    assert_same(dense, ml.fit(poisson, {"y": y, "X": scipy.sparse.csr_array(X)}))
    assert_same(dense, ml.fit(indexed, {"y": y, "x": x, "level": level}))


def test_a_kink_however_it_is_spelled(seed):
    side = 0.2 + rng(seed).uniform(0, 2, 20)
    for absolute in (jnp.abs, lambda r: (r**2) ** 0.5, lambda r: jnp.exp(jnp.log(r * r) / 2)):

        @ml.model(m=ml.real())
        def model(y, m, absolute=absolute):
            return -absolute(y - m) - 0.01 * (y - m) ** 2

        with pytest.warns(ml.FitWarning, match="Not smooth"):
            ml.fit(model.replace(optional_columns=()), np.r_[side, -side])
