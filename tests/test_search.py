"""The highest maximum is found, and where there is none the verdict says what runs off."""

import jax.numpy as jnp
import numpy as np
import pytest
from common import design, flagged, log_normal, logit, normal, rng, weibull
from jax.scipy.special import gammaln, log_ndtr
from scipy import optimize, stats

import mlefit as ml
from mlefit import distributions as ready

REAL, POSITIVE = ml.real(), ml.positive()
cauchy = ml.model(m=REAL)(lambda y, m: -jnp.log1p((y - m) ** 2))
CLUMPS = np.array([-0.3, 0.1, 0.4, 8, 8.2, 19.2, 19.9, 20.1, 20.6, 21])


def clump_maximum(low, high):
    cost = lambda m: np.log1p((CLUMPS - m) ** 2).sum()
    return optimize.minimize_scalar(cost, bounds=(low, high), options={"xatol": 1e-9}).x


@pytest.mark.parametrize("fit", [ml.fit, lambda m, y, **k: ml.fit_many(m, [y, y], **k)[1]])
def test_a_start_is_a_hint_unless_the_search_is_off(fit):
    highest, own = clump_maximum(18, 22), clump_maximum(-1, 2)
    hinted = fit(cauchy, CLUMPS, start={"m": 0})
    assert hinted.estimates["m"] == pytest.approx(highest)
    assert any(abs(other.estimates["m"] - own) < 1e-6 for other in hinted.other_maxima)
    assert fit(cauchy, CLUMPS, start={"m": 0}, search=False).estimates["m"] == pytest.approx(own)


@pytest.mark.parametrize("start", [-5.0, -0.5, 0.5, 5.0])
def test_of_equal_maxima_the_starts_own_wins(start):
    model = ml.model(a=REAL)(lambda y, a: log_normal(y, a**2, 1.0))
    fit = ml.fit(model, [3.0, 5.0], start={"a": start})
    assert fit.estimates["a"] == pytest.approx(np.copysign(2, start))


def test_an_impossible_start_with_the_search_off_is_an_error():
    model = ml.model(s=REAL)(lambda y, s: log_normal(y, 0, s))
    with pytest.raises(ml.ModelError, match="search=False"):
        ml.fit(model, [1.0, 2.0], start={"s": -1}, search=False)


@pytest.mark.parametrize("seed", range(4))
def test_an_unknown_frequency(seed):
    @ml.model(a=REAL, b=REAL, w=POSITIVE, s=POSITIVE)
    def wave(y, t, a, b, w, s):
        return log_normal(y, a * jnp.sin(w * t) + b * jnp.cos(w * t), s)

    g = rng(seed)
    t, w = g.uniform(0, 10, 120), g.uniform(3, 18)
    fit = ml.fit(wave, {"t": t, "y": np.sin(w * t + seed) + g.normal(0, 0.7, 120)})
    assert fit.estimates["w"] == pytest.approx(w, abs=0.15)


def test_a_peak_too_faint_for_a_sample_of_the_rows():
    @ml.model(share=ml.unit_interval(), m=REAL)
    def peak(y, share, m):
        return jnp.log((1 - share) / 10 + share * jnp.exp(log_normal(y, m, 0.1)))

    g = rng(0)
    y = g.permutation(np.r_[g.uniform(0, 10, 19_850), g.normal(6.3, 0.1, 150)])
    assert ml.fit(peak, y).estimates["m"] == pytest.approx(6.3, abs=0.1)


@pytest.mark.parametrize("formulas", [{}, {"mu": "1"}], ids=["a single mean", "a predictor"])
def test_a_common_mean_of_groups_that_disagree(formulas):
    g = rng(3)
    groups = g.normal(0, 2, 40), g.normal(6, 0.05, 12)
    data = {"y": np.concatenate(groups), "g": ["a"] * 40 + ["b"] * 12}
    means = np.linspace(5.9, 6.1, 2001)[:, None]
    profile = sum(
        -len(y) / 2 * np.log(2 * np.pi * np.e * ((y - means) ** 2).mean(axis=1)) for y in groups
    )
    fit = ml.fit(ml.regression(ready.normal, sigma="g", **formulas), data)
    assert fit.loglik == pytest.approx(profile.max(), abs=1e-3)


def test_a_few_precise_studies_make_a_maximum_of_their_own():
    model = ml.model(mu=REAL, tau=POSITIVE)(
        lambda y, se, mu, tau: log_normal(y, mu, jnp.hypot(tau, se))
    )
    g = rng(0)
    y, se = g.normal(0, 1.6, (30, 100)), np.ones((30, 100))
    y[7, 1:98:13], se[7, 1:98:13] = g.normal(0, 0.002, 8), 0.001
    at_the_truth = stats.norm.logpdf(y[7], 0, np.hypot(0.002, se[7])).sum()
    assert ml.fit(model, {"y": y[7], "se": se[7]}).loglik > at_the_truth
    assert ml.fit_many(model, {"y": y, "se": se}).loglik[7] > at_the_truth


@pytest.mark.parametrize(("seed", "height"), [(8, 3), (21, 3), (24, -2)])
def test_a_narrow_line_of_unknown_width(seed, height):
    @ml.model(a=REAL, b=REAL, m=REAL, w=POSITIVE, s=POSITIVE)
    def line(y, x, a, b, m, w, s):
        return log_normal(y, b + a * jnp.exp(-0.5 * ((x - m) / w) ** 2), s)

    g, x = rng(seed), np.linspace(400, 700, 600)
    place = g.uniform(420, 680)
    y = 5 + height * np.exp(-0.5 * (x - place) ** 2) + g.normal(0, 0.5, 600)
    assert ml.fit(line, {"x": x, "y": y}).estimates["m"] == pytest.approx(place, abs=0.5)


@pytest.mark.parametrize("unit", [1e-15, 1e5, 1e12])
def test_a_mixture_with_tied_entries_in_any_units(unit):
    @ml.model(w=ml.simplex(2), mu=ml.ordered(2), sigma=ml.positive(2))
    def mixture(y, w, mu, sigma):
        return jnp.logaddexp(*(jnp.log(w) + log_normal(y, mu, sigma)))

    fit = ml.fit(mixture, unit * rng(0).normal([10, 16], [0.6, 1.4], (200, 2)).ravel())
    np.testing.assert_allclose(fit.estimates["mu"] / unit, [10, 16], atol=0.3)


def test_a_search_that_runs_out_says_so():
    waves = 10 * rng(0).normal(size=(30, 6))

    @ml.model(b=ml.real(6))
    def rugged(y, b):
        return jnp.sin(waves @ b + y).sum() - (b**2).sum() / 8

    flagged({"many_maxima": " ".join(f"b[{k}]" for k in range(6))}, rugged, [0.3])


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (normal, rng(0).normal(5, 2, 200)),
        (weibull, 3 * rng(0).weibull(1.7, 200)),
        (logit, {"y": rng(0).random(200) < 0.4, "X": design(rng(1).normal(size=200))}),
    ],
    ids=["normal", "weibull", "logit"],
)
def test_a_model_that_can_have_only_one_maximum_pays_for_one_climb(model, data):
    alone = ml.fit(model, data, search=False).stages[0].evaluations
    assert ml.fit(model, data).stages[0].evaluations == alone


@ml.model(shape=POSITIVE, loc=REAL, scale=POSITIVE)
def shifted_weibull(y, shape, loc, scale):
    return jnp.where(y > loc, weibull(y - loc, shape, scale), -jnp.inf)


@ml.model(shape=POSITIVE, loc=REAL, scale=POSITIVE)
def shifted_gamma(y, shape, loc, scale):
    z = (y - loc) / scale
    return jnp.where(
        z > 0, (shape - 1) * jnp.log(z) - z - gammaln(shape * 1.0), -jnp.inf
    ) - jnp.log(scale)


@ml.model(mu=REAL, loc=REAL, sigma=POSITIVE)
def shifted_lognormal(y, mu, loc, sigma):
    return ready.lognormal(y - loc, mu, sigma)


@pytest.mark.parametrize("start", [None, {"loc": -1}], ids=["no start", "a start"])
@pytest.mark.parametrize(
    ("model", "limit", "words"),
    [
        (shifted_weibull, stats.gumbel_l, "shape runs to infinity, loc runs to minus infinity"),
        (shifted_gamma, stats.norm, "scale runs to 0"),
        (shifted_lognormal, stats.norm, "sigma runs to 0"),
    ],
    ids=["weibull", "gamma", "lognormal"],
)
def test_a_curved_ridge_towards_another_family(model, limit, words, start):
    y = rng(4).beta(9, 1.5, 200)
    fit = flagged({"no_maximum": " ".join(model.parameters)}, model, y, start=start)
    assert words in fit.problems[0].message
    assert 0 < -limit.nnlf(limit.fit(y), y) + 1e-5 - fit.loglik < 0.05


@pytest.mark.parametrize("seed", range(3))
def test_curves_that_never_level_off(seed):
    @ml.model(a=REAL, k=POSITIVE, s=POSITIVE)
    def saturating(y, x, a, k, s):
        return log_normal(y, a * (1 - jnp.exp(-k * x)), s)

    @ml.model(a=REAL, m=REAL, k=POSITIVE, s=POSITIVE)
    def logistic(y, x, a, m, k, s):
        return log_normal(y, a / (1 + jnp.exp(-k * (x - m))), s)

    x, noise = np.linspace(1, 10, 50), rng(seed).normal(0, 0.3, (2, 50))
    flagged({"no_maximum": "a k"}, saturating, {"x": x, "y": x + x**2 / 50 + noise[0]})
    flagged({"no_maximum": "a m"}, logistic, {"x": x, "y": np.exp(0.3 * x + x**2 / 100) + noise[1]})


def test_a_correlation_that_runs_to_one_is_no_spike():
    @ml.model(a=REAL, c=REAL, s=POSITIVE, rho=ml.interval(-1, 1))
    def selection(y, seen, a, c, s, rho):
        z = (y - c) / s
        both = log_normal(y, c, s) + log_ndtr((a + rho * z) / jnp.sqrt(1 - rho**2))
        return jnp.where(seen, both, log_ndtr(-a))

    y, seen = rng(1).exponential(size=300), np.arange(300) < 200
    with pytest.warns(ml.FitWarning):
        fit = ml.fit(selection, {"y": y * seen, "seen": seen})

    def cost(point):  # with a correlation of one, all that lies below the least value is unseen
        law = stats.norm(point[0], np.exp(point[1]))
        return -law.logpdf(y[seen]).sum() - 100 * law.logcdf(y[seen].min())

    assert fit.loglik == pytest.approx(-optimize.minimize(cost, [0, 0]).fun, abs=2e-3)
    assert [problem.kind for problem in fit.problems] == ["at_bound"]


def test_a_distant_top_of_a_curved_ridge_is_a_maximum():
    y = stats.weibull_min.ppf((np.arange(2000) + 0.5) / 2000, 150)
    fit = ml.fit(shifted_weibull, y)
    assert fit.loglik > stats.weibull_min.logpdf(y, 150).sum()
    assert fit.loglik > -stats.gumbel_l.nnlf(stats.gumbel_l.fit(y), y) + 0.01


def test_a_frontier_with_the_wrong_skew_is_least_squares():
    @ml.model(beta=ml.real("X"), waste=POSITIVE, noise=POSITIVE)
    def frontier(y, X, beta, waste, noise):
        residual, both = y - X @ beta, jnp.hypot(waste, noise)
        return (
            np.log(2) + log_normal(residual, 0, both) + log_ndtr(-residual * waste / noise / both)
        )

    g = rng(0)
    X = design(g.normal(size=100))
    y = X[:, 1] + g.gamma(4, size=100)
    fit = flagged({"at_bound": "waste"}, frontier, {"y": y, "X": X})
    variance = np.linalg.lstsq(X, y)[1] / 100 * np.linalg.inv(X.T @ X)[1, 1]
    assert fit.standard_errors["beta"][1] == pytest.approx(np.sqrt(variance[0]), rel=1e-3)


def test_a_density_that_is_infinite_at_its_end_names_its_shape():
    with pytest.warns(ml.FitWarning, match="an end of the support meets a row"):
        fit = ml.fit(ready.generalized_pareto, np.sqrt(np.linspace(0.02, 1, 30)))
    assert "shape" in fit.problems[0].parameters and fit.estimates["shape"] < -1


@pytest.mark.parametrize("seed", [0, 4])
def test_a_pole_at_the_end_of_the_support_is_no_kink(seed):
    y = stats.genextreme.rvs(1.4, size=100, random_state=rng(seed))
    assert flagged({"no_maximum": "loc scale shape"}, ready.gev, y).problems[0].unbounded


def test_many_fits_at_a_bound_are_each_judged():
    counts = rng(0).poisson(5, (40, 30))
    with pytest.warns(ml.FitWarning, match="at bound"):
        fits = ml.fit_many(ready.negative_binomial, counts)
    np.testing.assert_array_equal(fits.ok, counts.var(axis=1) > counts.mean(axis=1))
    poisson = stats.poisson.logpmf(counts, counts.mean(axis=1, keepdims=True)).sum(axis=1)
    np.testing.assert_allclose(fits.loglik[~fits.ok], poisson[~fits.ok], atol=1e-8)
