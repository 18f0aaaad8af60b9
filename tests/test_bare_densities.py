"""A density with no constant, CDF or sampler, against closed forms and SciPy."""

import jax.numpy as jnp
import numpy as np
import pytest
from common import log_normal, rng
from jax.scipy.special import gammaln
from scipy import stats
from scipy.special import zeta
from test_backends import assert_back_ends_agree

import mlefit as ml
from mlefit import distributions as ready

REAL, POSITIVE = ml.real(), ml.positive()
bell = ml.model(mu=REAL, sigma=POSITIVE)(lambda y, mu, sigma: -(((y - mu) / sigma) ** 2) / 2)
normal = ml.model(mu=REAL, sigma=POSITIVE)(lambda y, mu, sigma: log_normal(y, mu, sigma))
unguarded = ml.model(rate=POSITIVE)(lambda y, rate: jnp.log(rate) - rate * y)
counts = ml.model(mu=POSITIVE)(lambda y, mu: y * jnp.log(mu) - mu - gammaln(y + 1))
counts = counts.replace(discrete=True)


@ml.model(shape=POSITIVE, scale=POSITIVE)
def gamma(y, shape, scale):
    return (shape - 1) * jnp.log(y / scale) - y / scale - gammaln(shape) - jnp.log(scale)


def assert_same(fit, other, within=1e-6):
    assert fit.ok and fit.loglik == pytest.approx(other.loglik, abs=within)
    for name, error in other.standard_errors.items():
        assert np.all(np.abs(fit.estimates[name] - other.estimates[name]) < 100 * within * error)
        np.testing.assert_allclose(fit.standard_errors[name], error, rtol=100 * within)


@pytest.mark.parametrize(("place", "unit"), [(0, 1), (1e4, 1e-2), (3e-12, 1e-13), (-5e9, 1e9)])
def test_the_normal_from_its_kernel_in_any_units(place, unit):
    y = rng(0).normal(place, unit, 200)
    fit = ml.fit(ml.normalized(bell), y)
    assert fit.loglik == pytest.approx(stats.norm.logpdf(y, y.mean(), y.std()).sum(), abs=1e-6)
    assert fit.estimates["mu"] == pytest.approx(y.mean(), abs=1e-5 * unit)
    assert fit.standard_errors["sigma"] == pytest.approx(y.std() / 20, rel=1e-5)


@pytest.mark.parametrize(
    ("kernel", "limits", "reference", "y"),
    [
        (
            lambda y, shape, scale: (shape - 1) * jnp.log(y) - y / scale,
            {},
            ready.gamma,
            rng(0).gamma(0.3, 5, 300),
        ),
        (
            lambda y, loc, scale, df: -(df + 1) / 2 * jnp.log1p(((y - loc) / scale) ** 2 / df),
            {},
            ready.student_t,
            rng(1).standard_t(0.7, 300),
        ),
        (
            lambda y, a, b: (a - 1) * jnp.log(y) + (b - 1) * jnp.log1p(-y),
            {"lower": 0, "upper": 1},
            ready.beta,
            rng(2).beta(0.4, 0.5, 300),
        ),
        (
            lambda y, mu: y * jnp.log(mu) - gammaln(y + 1),
            {},
            ready.poisson,
            rng(3).poisson(9e3, 50),
        ),
    ],
    ids=["singular", "heavy tails", "two singular ends", "large counts"],
)
def test_kernels_of_ready_distributions(kernel, limits, reference, y):
    model = ml.model(**reference.parameters)(kernel).replace(discrete=reference.discrete)
    assert_same(ml.fit(ml.normalized(model, **limits), y), ml.fit(reference, y), 1e-5)


def test_a_narrow_peak_under_a_background():
    @ml.model(height=POSITIVE, m=REAL, w=POSITIVE)
    def kernel(y, height, m, w):
        return jnp.log(1 + height * jnp.exp(-(((y - m) / w) ** 2) / 2))

    values = {"height": 2e4, "m": 637.1, "w": 1e-3}
    found = ml.loglik(ml.normalized(kernel, lower=0, upper=1000), [5.5], values)
    assert found == pytest.approx(-np.log(1000 + 20 * np.sqrt(2 * np.pi)), abs=1e-10)


def test_limits_and_parameters_that_differ_by_row():
    g = rng(0)
    x, entry = g.normal(size=150), g.uniform(-2, 0, 150)
    data = {"x": x, "entry": entry, "y": stats.truncnorm.rvs(entry - x, 9, x, random_state=g)}
    own = ml.regression(ml.normalized(bell, lower="entry"), mu="x")
    exact = ml.regression(ml.truncated(ready.normal, lower="entry"), mu="x")
    assert_same(fit := ml.fit(own, data), other := ml.fit(exact, data))
    new = {"x": [0.0, 2.0], "entry": [-1.0, 2.5]}
    found, wanted = (f.predict(new, quantile=0.9) for f in (fit, other))
    for part in ("estimates", "standard_errors"):
        np.testing.assert_allclose(*(getattr(p, part)["quantile"] for p in (found, wanted)), 1e-5)


@pytest.mark.parametrize(
    "block",
    [
        lambda m: ml.censored(m, right=4),
        lambda m: ml.censored(m, left=1),
        lambda m: ml.censored(m, event="seen", side="left"),
        lambda m: ml.censored(m, interval=("low", "high")),
        lambda m: ml.truncated(m, upper=50),
        lambda m: ml.censored(ml.truncated(m, lower="entry"), event="seen"),
    ],
    ids=["right", "left", "left event", "interval", "upper limit", "late entry"],
)
@pytest.mark.parametrize(
    ("bare", "reference"),
    [(gamma, ready.gamma), (unguarded, ready.exponential), (counts, ready.poisson)],
    ids=["gamma", "unguarded", "counts"],
)
def test_blocks_need_no_cdf(block, bare, reference):
    g = rng(1)
    y = np.ceil(g.gamma(3, size=120)) if bare.discrete else g.gamma(3, size=120)
    data = {"y": y, "seen": g.random(120) < 0.7, "entry": y * g.random(120) / 2}
    data |= {"low": np.where(y < 1.5, -np.inf, y / 2), "high": y + 1}
    assert_same(ml.fit(block(bare), data), ml.fit(block(reference), data))


def test_a_step_that_moves_with_a_parameter():
    @ml.model(edge=REAL, rate=POSITIVE)
    def shifted(y, edge, rate):
        return jnp.where(y > edge, jnp.log(rate) - rate * (y - edge), -jnp.inf)

    exact = shifted.replace(log_survival=lambda y, edge, rate: -rate * jnp.maximum(y - edge, 0))
    data, at = {"low": [0.5, 1.0, 2.0], "high": [1.0, 2.0, 4.0]}, {"edge": 0.7, "rate": 1.3}
    models = [ml.censored(m, interval=("low", "high")) for m in (shifted, exact)]
    np.testing.assert_allclose(*(ml.information(m, data, at) for m in models), 1e-7)
    assert ml.score(models[0], data, at) == pytest.approx(ml.score(models[1], data, at))


@pytest.mark.parametrize(
    ("bare", "law", "y"),
    [
        (gamma, lambda p: stats.gamma(p["shape"], scale=p["scale"]), rng(0).gamma(2, 3, 200)),
        (unguarded, lambda p: stats.expon(scale=1 / p["rate"]), rng(1).exponential(2, 200)),
        (normal, lambda p: stats.norm(*p.values()), np.r_[rng(2).normal(size=199), 12]),
    ],
    ids=["gamma", "unguarded", "an outlier"],
)
def test_residuals_quantiles_and_simulation(bare, law, y):
    fit = ml.fit(bare, y)
    law = law(fit.estimates)
    np.testing.assert_allclose(fit.residuals(), stats.norm.isf(law.sf(y)), atol=1e-6)
    for p in (1e-6, 0.3, 0.999):
        assert fit.predict(quantile=p).estimates["quantile"][0] == pytest.approx(law.ppf(p))
    assert stats.kstest(fit.simulate(20)["y"].ravel(), law.cdf).pvalue > 0.01
    assert len(fit.plot().axes) == 4


def test_quantiles_of_power_laws():
    power = ml.model(a=POSITIVE)(lambda y, a: -a * jnp.log(y))
    cauchy = ml.normalized(ml.model(a=POSITIVE)(lambda y, a: -jnp.log1p((y / a) ** 2)))
    for model, a, law in [
        (ml.normalized(power, lower=1), 3.1, stats.pareto(2.1)),
        (ml.normalized(power, lower=1), 1.2, stats.pareto(0.2)),
        (cauchy, 2, stats.cauchy(0, 2)),
    ]:
        fit = ml.fit(model, [1.5] * 300, fixed={"a": a})
        for p in (0.001, 0.6, 0.999):
            assert fit.predict(quantile=p).estimates["quantile"][0] == pytest.approx(law.ppf(p))
        assert stats.kstest(fit.simulate()["y"], law.cdf).pvalue > 0.01
    fit = ml.fit(ml.normalized(power.replace(discrete=True), lower=1), [1], fixed={"a": 1.3})
    for p in (0.5, 0.9, 0.9999):
        found = fit.predict(quantile=p).estimates["quantile"][0]
        before, after = 1 - zeta(1.3, found + np.arange(2)) / zeta(1.3)
        assert before - 1e-9 < p < after + 1e-9


def test_goodness_of_fit():
    assert ml.fit(gamma, rng(0).gamma(2, 3, 100)).goodness_of_fit(49).p_values["ad"] > 0.05
    assert ml.fit(gamma, rng(0).lognormal(0, 1.5, 300)).goodness_of_fit(49).p_values["ad"] == 0.02


def test_counts_and_hurdles():
    fit = ml.fit(counts, rng(0).poisson(3.2, 100))
    law = stats.poisson(fit.estimates["mu"])
    assert fit.predict(quantile=0.9).estimates["quantile"][0] == law.ppf(0.9)
    assert fit.simulate(50)["y"].var() == pytest.approx(law.var(), rel=0.1)
    y = rng(1).gamma(2, size=100) * (np.arange(100) > 29)
    own, exact = (ml.fit(ml.hurdle(model), y) for model in (gamma, ready.gamma))
    np.testing.assert_allclose(own.residuals(), exact.residuals(), atol=1e-5)


@pytest.mark.parametrize("side", ["right", "left"])
def test_simulation_under_an_event_column(side):
    g = rng(0)
    time, limit = g.exponential(2, 400), g.exponential(3, 400)
    seen = time < limit if side == "right" else time > limit
    model = ml.censored(ready.exponential, event="seen", side=side)
    fit = ml.fit(model, {"y": np.where(seen, time, limit), "seen": seen})
    assert fit.simulate(200)["seen"].mean() == pytest.approx(seen.mean(), abs=0.015)
    spread = fit.bootstrap(1000, kind="parametric").standard_errors["rate"]
    assert spread == pytest.approx(fit.standard_errors["rate"], rel=0.08)


def test_many_data_sets():
    y = rng(0).normal(np.arange(20)[:, None], 2, (20, 30))
    fits = ml.fit_many(ml.normalized(bell), y)
    assert fits.ok.all()
    np.testing.assert_allclose(fits.estimates["sigma"], y.std(axis=1), rtol=1e-6)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (ml.normalized(bell, lower=-1), rng(0).uniform(size=9)),
        (ml.censored(gamma, right=0.5), rng(0).uniform(size=9)),
        (ml.normalized(counts, lower=1), 1 + rng(0).poisson(2, 9)),
    ],
    ids=["normalized", "censored", "counts"],
)
def test_compiled_integrals_agree(model, y):
    assert_back_ends_agree(model, y, within=1e-6)


def test_a_density_that_only_xla_can_run():
    @ml.model(m=REAL, s=POSITIVE)
    def kernel(y, m, s):
        return -(jnp.sort(jnp.array([(y - m) / s, 1e200]))[0] ** 2) / 2

    y = rng(0).normal(3, 2, 20)
    fit = ml.fit(ml.normalized(kernel), y, start={"m": 2, "s": 1}, search=False)
    assert fit.ok and fit.estimates == pytest.approx({"m": y.mean(), "s": y.std()})


def test_an_inexact_integral_is_reported():
    @ml.model(rate=POSITIVE)
    def rippled(y, rate):
        return -rate * y + 3 * rate * jnp.sin(1e7 * y**2)

    with pytest.warns(ml.FitWarning, match="Approximate"):
        fit = ml.fit(ml.normalized(rippled, lower=0, upper=3), rng(0).random(500), search=False)
    assert fit.problems[0].kind == "approximate" and np.isnan(fit.standard_errors["rate"])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ml.fit(ml.normalized(unguarded), [0.5, 1.5]), "diverges"),
        (
            lambda: ml.fit(ml.normalized(ml.model(a=POSITIVE)(lambda y, a: a * y**2)), [0.5]),
            "diverges",
        ),
        (lambda: ml.fit(ml.normalized(bell), [1, 2, 4]), r"discrete=True"),
        (lambda: ml.fit(ml.censored(bell, left=0), [0, 0.5, 2]), "ml.normalized"),
        (lambda: ml.fit(bell, [0.5, 2], fixed={"sigma": 1}).residuals(), "integrate to 1"),
        (lambda: ml.fit(bell, [0.5, 2], fixed={"sigma": 1}).simulate(), "integrate to 1"),
        (
            lambda: ml.fit(bell, [0.5, 2], fixed={"sigma": 1}).predict(quantile=0.7),
            "integrate to 1",
        ),
        (lambda: ml.fit(normal, [1, 2, 4]).residuals(), r"discrete=True"),
        (lambda: ml.normalized(ml.hurdle(gamma)), "mass at zero"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(ml.ModelError, match=words):
        call()


def test_whole_numbers_of_unknown_kind_plot_their_estimates():
    assert len(ml.fit(normal, [1, 2, 4]).plot().axes) == 1
