"""NumPy runs a graph made from the trace, and XLA runs the trace itself. They must agree."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from common import log_normal, rng
from jax.scipy import special, stats
from test_distributions import CASES

import mlefit as ml
from mlefit import distributions as ready
from mlefit._backend.numpy_rows import NumpyRows
from mlefit._backend.xla_rows import XlaRows
from mlefit._likelihood.assembly import make_likelihood

ROWS = 300


def assert_back_ends_agree(model, data, start=None, within=1e-9, **options):
    """At a few points, in value, gradient and Hessian. The density must run in NumPy."""
    with np.errstate(all="ignore"):
        likelihood = make_likelihood(model, data, **options)
        centre = np.nan_to_num(likelihood.layout.read_start(start))
        points = centre + rng(0).normal(size=(3, likelihood.size)) / 20
        given = likelihood.function, likelihood.table, None
        own, fixed = NumpyRows(*given), likelihood.layout.fixed
        wanted = XlaRows(*given).hessians(points, fixed, None, None)
        basis = 1e3 * rng(1).normal(size=(likelihood.size, 2))
        found = [
            *zip(own.hessians(points, fixed, None, None), wanted),
            *zip(own.gradients(points, fixed, None), wanted),
            (own.values(points, fixed, None)[0], wanted[0]),
            (own.hessians(points, fixed, None, basis)[2], wanted[2] @ basis),
        ]
    assert all(np.isfinite(part).all() for part in wanted)
    for mine, theirs in found:
        np.testing.assert_allclose(
            mine, theirs, rtol=within, atol=within / 10 * np.abs(theirs).max()
        )


@pytest.mark.parametrize("name", CASES)
def test_ready_distributions(name):
    case = CASES[name]
    y = case.scipy.ppf(rng(0).uniform(0.05, 0.9, ROWS))
    assert_back_ends_agree(getattr(ready, name), {"y": y, **case.columns}, case.parameters)


def test_the_multivariate_normal():
    assert_back_ends_agree(ready.multivariate_normal, rng(0).normal(size=(ROWS, 3)))


@pytest.mark.parametrize(
    ("model", "scale", "start"),
    [
        (ready.poisson, 1e4, {"mu": 1e4}),
        (ready.negative_binomial, 1e3, {"mu": 1e3, "dispersion": 0.5}),
        (ready.negative_binomial, 3, {"mu": 3, "dispersion": 1e-5}),
        (ready.gamma, 1e3, {"shape": 500, "scale": 2}),
    ],
    ids=["large Poisson counts", "large counts", "slight dispersion", "large shape"],
)
def test_formulas_for_extreme_values(model, scale, start):
    assert_back_ends_agree(model, np.ceil(scale * rng(0).exponential(size=ROWS)), start)


def frame():
    g = rng(2)
    return {
        "x": g.normal(size=ROWS),
        "k": g.integers(0, 40, ROWS),
        "y": 1.0 * g.poisson(2, ROWS),
        "time": g.gamma(2, size=ROWS),
        "seen": g.random(ROWS) < 0.7,
    }


@pytest.mark.parametrize(
    "model",
    [
        ml.regression(ml.zero_inflated(ready.poisson), mu="x + C(k)", zero_probability="x"),
        ml.regression(ready.categorical, p="x"),
        ml.censored(ml.regression(ready.gamma, "time", scale="x"), event="seen"),
        ml.mixture(ml.regression(ready.normal, mu="x"), 2),
        ml.truncated(ready.normal, lower=-1),
    ],
    ids=lambda model: model.name,
)
def test_blocks(model):
    assert_back_ends_agree(model, frame(), weights=rng(3).integers(1, 4, ROWS))


def test_indexes_long_sums_and_fixed_entries():
    @ml.model(u=ml.real("k"), s=ml.positive("k"), b=ml.real(4), c=ml.ordered(12))
    def model(y, x, k, time, u, s, b, c):
        mu = b[0] + b[1] * x + b[2] * time + b[3] * x**2 + u[k] - u[39 - k] + c[k % 12]
        return log_normal(y, mu, s[k])

    assert_back_ends_agree(model, frame(), fixed={"u[0]": 0, "b[1]": 0.5, "s[3]": 2})


UNARY = [
    *(jnp.sin, jnp.cos, jnp.tanh, jnp.arctan, jnp.arcsinh, jnp.abs, jnp.square, jnp.negative),
    *(special.erf, special.expit, special.log_ndtr, jax.nn.softplus, jax.nn.log_sigmoid),
    lambda a: jnp.exp(-(a**2)),
    lambda a: jnp.log(1 + a**2),
    lambda a: jnp.sqrt(2 + jnp.sin(a)),
    lambda a: special.gammaln(1 + a**2),
    lambda a: jnp.expm1(jnp.clip(a, -1, 1)),
    lambda a: a**3,
]
BINARY = [
    *(jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.logaddexp, jnp.hypot),
    lambda a, b: a / (1 + b**2),
    lambda a, b: (a / jnp.exp(jnp.sin(b))) * jnp.exp(jnp.sin(b)),
    lambda a, b: (2 + jnp.sin(a)) ** jnp.tanh(b),
    lambda a, b: jnp.where(a > b + 0.1, a * b, a - b),
    lambda a, b: special.logsumexp(jnp.array([a, b, 0.0])),
    lambda a, b: stats.norm.logpdf(a, b, 2.0),
]


@pytest.mark.parametrize("seed", range(12))
def test_generated_densities(seed):
    @ml.model(a=ml.real(), s=ml.positive(), p=ml.unit_interval(), b=ml.real("X"))
    def model(y, X, a, s, p, b):
        g, terms = rng(seed), [y / s, a + X[0], p * y, X @ b]
        for _ in range(10):
            first, second = (terms[k] for k in g.integers(len(terms), size=2))
            terms.append(BINARY[g.integers(len(BINARY))](first, second))
            terms.append(UNARY[g.integers(len(UNARY))](terms[-1]))
        return sum(jnp.arctan(term) for term in terms)

    g = rng(seed)
    assert_back_ends_agree(model, {"y": g.normal(size=ROWS), "X": g.normal(size=(ROWS, 3))})


def _padded(cuts):
    return jnp.concatenate([jnp.array([-jnp.inf]), cuts, jnp.array([jnp.inf])])


@pytest.mark.parametrize(
    "mean",
    [
        lambda X, b: (X > 0) @ b,
        lambda X, b: jnp.array([1, -1, 2]) @ b + jnp.dot(jnp.arange(3), b) * X[0],
        lambda X, b: jnp.repeat(b, jnp.array([2, 1, 0]), total_repeat_length=3) @ X,
        lambda X, b: (jnp.eye(3).at[np.tril_indices(3, -1)].set(b) @ X).prod(),
        lambda X, b: special.ndtri(special.ndtr(X @ b) / 2) + special.erfcx(b[0]),
        lambda X, b: (
            jax.lax.scan(lambda c, x: (c * b[0] + x, jnp.sin(c)), b[1], X, reverse=True)[1] @ b
        ),
        lambda X, b: stats.t.logpdf(X[0], 3 + b[0] ** 2, b[1]),
        lambda X, b: jnp.sum((jnp.linspace(0, 1, 700) * X[0] - b[0]) ** 2) / 700,
    ],
    ids=["mask", "contrast", "repeat", "triangle", "probit", "loop", "t", "long sum"],
)
def test_array_idioms(mean):
    model = ml.model(b=ml.real(3))(lambda y, X, b: mean(X, b) * (y + 1))
    assert_back_ends_agree(model, {"y": rng(0).normal(size=20), "X": rng(1).normal(size=(20, 3))})


def test_infinite_cut_points_in_many_data_sets():
    @ml.model(cuts=ml.ordered(8))
    def model(k, cuts):
        return jnp.log(special.expit(_padded(cuts)[k + 1]) - special.expit(_padded(cuts)[k]))

    fits = ml.fit_many(model, {"k": np.tile(np.arange(9), (3, 4))})
    np.testing.assert_allclose(fits.loglik, 36 * np.log(1 / 9))


def test_what_a_graph_lacks_goes_to_xla():
    @ml.model(m=ml.real())
    def model(y, m):
        return -jnp.sort((y - m) ** 2)[:2].sum()  # of a row's three values, the two nearest

    fit = ml.fit(model, [[0.9, 1.1, 50.0], [1.2, -40.0, 0.8]])
    assert fit._live("").likelihood.function.split is None
    assert fit.estimates["m"] == pytest.approx(1.0)
    assert fit.standard_errors["m"] == pytest.approx(8**-0.5)


def test_a_first_fit_and_a_new_formula_compile_nothing():
    events = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.append(event)
    )
    for formula in ("x", "x + time"):
        fit = ml.fit(ml.regression(ready.normal, mu=formula), frame())
        fit.confint(method="profile"), fit.predict(frame()), fit.derive(lambda p: 1 / p["sigma"])
    assert events and not [event for event in events if "backend_compile" in event]
