"""Each ill-posed problem gets its own kind, names its parameters, and spares the others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from common import (
    TREES,
    design,
    flagged,
    linear,
    log_normal,
    logit,
    normal,
    poisson,
    rng,
    two_normals,
)
from jax.scipy import stats
from jax.scipy.special import gammaln
from scipy.optimize import linprog

import mlefit as ml

SIGMA_ERROR = TREES.std() / np.sqrt(24)


@pytest.mark.parametrize(
    ("constraint", "combine"),
    [
        (ml.real(), lambda a, b: a + b),
        (ml.real(), lambda a, b: a * b),
        (ml.real(), lambda a, b: a**2 + b**2),
        (ml.real(), lambda a, b: a + jnp.exp(b)),
        (ml.positive(), lambda a, b: a + b),
        (ml.positive(), lambda a, b: a / b),
    ],
    ids=["sum", "product", "circle", "curved", "positive sum", "ratio"],
)
@pytest.mark.parametrize("unit", [1, 1e-9])
def test_only_a_combination_is_identified(constraint, combine, unit):
    @ml.model(a=constraint, b=constraint, sigma=ml.positive())
    def redundant(y, a, b, sigma):
        return log_normal(y, combine(a, b), sigma)

    fit = flagged({"not_identified": "a b"}, redundant, TREES * unit)
    assert fit.standard_errors["sigma"] == pytest.approx(SIGMA_ERROR * unit, rel=1e-5)


@pytest.mark.parametrize(
    ("third", "involved"),
    [
        (lambda x: 0 * x, "beta[3]"),
        (lambda x: x, "beta[1] beta[3]"),
        (lambda x: 1.8 * x + 32, "beta[0] beta[1] beta[3]"),
        (lambda x: 1e9 * x, "beta[1] beta[3]"),
    ],
    ids=["zeros", "copy", "fahrenheit", "rescaled"],
)
def test_collinear_columns(third, involved):
    x, z, noise = rng(1).normal(size=(3, 80))
    y = x + z + noise
    fit = flagged({"not_identified": involved}, linear, {"y": y, "X": design(x, z, third(x))})
    expected = sm.OLS(y, design(x, z)).fit().bse[2] * np.sqrt(77 / 80)
    assert fit.standard_errors["beta"][2] == pytest.approx(expected, rel=1e-6)


def test_softmax_without_a_baseline():
    model = ml.model(score=ml.real(3))(lambda y, score: jax.nn.log_softmax(score)[y])
    flagged({"not_identified": "score[0] score[1] score[2]"}, model, [0, 1, 1, 2, 2, 2])


def test_a_group_with_no_rows():
    model = ml.model(mu=ml.real(3))(lambda y, g, mu: log_normal(y, mu[g], 20.0))
    fit = flagged({"not_identified": "mu[1]"}, model, {"y": TREES, "g": [0, 2] * 6})
    assert fit.standard_errors["mu"][0] == pytest.approx(20 / np.sqrt(6))


@ml.model(beta=ml.real("X"))
def textbook_logit(y, X, beta):
    p = 1 / (1 + jnp.exp(-X @ beta))
    return y * jnp.log(p) + (1 - y) * jnp.log(1 - p)


@ml.model(beta=ml.real("X"))
def probit(y, X, beta):
    return stats.norm.logcdf((2 * y - 1) * (X @ beta))


@ml.model(beta=ml.real("X"))
def library_logit(y, X, beta):
    return stats.bernoulli.logpmf(y, jax.nn.sigmoid(X @ beta))


@pytest.mark.parametrize(
    "model", [logit, textbook_logit, library_logit, probit], ids=lambda model: model.name
)
@pytest.mark.parametrize("offset", [0, 5, 2000])
def test_complete_separation(model, offset):
    x = np.linspace(-2, 2, 20)
    data = {"y": x > 0.3, "X": design(x + offset)}
    flagged({"no_maximum": "beta[0] beta[1]"}, model, data)


def test_separation_by_many_columns():
    g = rng(5)
    data = {"y": g.random(12) < 0.5, "X": g.normal(size=(12, 9))}
    flagged({"no_maximum": " ".join(f"beta[{i}]" for i in range(9))}, logit, data)


@pytest.mark.parametrize(
    ("model", "family"), [(logit, sm.Logit), (poisson, sm.Poisson)], ids=["logit", "poisson"]
)
@pytest.mark.parametrize("baseline", [False, True])
def test_a_category_with_no_events(model, family, baseline):
    g = rng(3)
    x, empty = g.normal(size=120), np.arange(120) < 15
    y = (g.random(120) < 1 / (1 + np.exp(-x))) * ~empty * 1.0
    involved = "beta[0] beta[2]" if baseline else "beta[2]"
    fit = flagged({"no_maximum": involved}, model, {"y": y, "X": design(x, empty != baseline)})
    rest = family(y[~empty], design(x[~empty])).fit(disp=0)
    assert fit.estimates["beta"][1] == pytest.approx(rest.params[1], rel=1e-6)
    assert fit.standard_errors["beta"][1] == pytest.approx(rest.bse[1], rel=1e-5)


@pytest.mark.parametrize("y", [[4.2] * 5, [0.0] * 5, [7.0], [1e12] * 3, [0.1 + 0.2, 0.3, 0.3]])
def test_constant_data(y):
    assert flagged({"no_maximum": "sigma"}, normal, y).problems[0].unbounded


def test_an_exact_line():
    x = np.linspace(0.1, 3, 17)
    flagged({"no_maximum": "sigma"}, linear, {"y": 0.3 + 1.7 * x, "X": design(x)})


def test_a_collapsing_scale_with_the_mean_fixed():
    flagged({"no_maximum": "sigma"}, normal, [2.0] * 4, fixed={"mu": 2})


def test_collinear_rows_of_a_multivariate_normal():
    x = rng(0).normal(size=20)
    with pytest.warns(ml.FitWarning, match="without limit"):
        fit = ml.fit(ml.distributions.multivariate_normal, np.c_[x, 2 * x + 1])
    assert np.isnan(fit.standard_errors["covariance"]).all()


def test_student_t_on_light_tails():
    @ml.model(mu=ml.real(), sigma=ml.positive(), df=ml.positive())
    def student(y, mu, sigma, df):
        norm = gammaln((df + 1) / 2) - gammaln(df / 2) - 0.5 * jnp.log(df * np.pi) - jnp.log(sigma)
        return norm - (df + 1) / 2 * jnp.log1p(((y - mu) / sigma) ** 2 / df)

    y = rng(2).uniform(size=100)
    fit = flagged({"no_maximum": "df"}, student, y)
    assert fit.standard_errors["mu"] == pytest.approx(y.std() / 10, rel=1e-3)


def test_a_saturating_curve_fitted_to_a_line():
    @ml.model(top=ml.positive(), half=ml.positive(), sigma=ml.positive())
    def saturating(y, x, top, half, sigma):
        return log_normal(y, top * x / (half + x), sigma)

    x = np.arange(1.0, 21)
    data = {"x": x, "y": x + 0.02 * x**2 + rng(0).normal(size=20) / 5}
    flagged({"no_maximum": "top half"}, saturating, data)


@ml.model(mu=ml.positive(), alpha=ml.positive())
def negative_binomial(y, mu, alpha):
    k = 1 / alpha
    choose = gammaln(y + k) - gammaln(k) - gammaln(y + 1)
    return choose + k * jnp.log(k / (k + mu)) + y * jnp.log(mu / (k + mu))


@pytest.mark.parametrize("seed", range(6))
def test_negative_binomial_whose_formula_turns_to_noise_at_the_bound(seed):
    y = rng(seed).binomial(10, 0.4, 150)
    start = {"mu": 1, "alpha": 1} if seed % 2 else None
    fit = flagged({"at_bound": "alpha"}, negative_binomial, y, start=start)
    assert fit.standard_errors["mu"] == pytest.approx(np.sqrt(y.mean() / 150), rel=1e-3)
    assert fit.loglik == pytest.approx(float(stats.poisson.logpmf(y, y.mean()).sum()), abs=5e-3)


@pytest.mark.parametrize("outcome", [0, 1])
def test_a_coin_that_always_lands_one_way(outcome):
    model = ml.model(p=ml.unit_interval())(lambda y, p: y * jnp.log(p) + (1 - y) * jnp.log1p(-p))
    fit = flagged({"at_bound": "p"}, model, [outcome] * 9)
    assert fit.estimates["p"] == pytest.approx(outcome, abs=1e-9)


@pytest.mark.parametrize("unit", [1e-15, 1, 1e12])
def test_a_variance_component_of_zero(unit):
    @ml.model(mu=ml.real(), tau=ml.positive())
    def meta_analysis(y, error, mu, tau):
        return log_normal(y, mu, jnp.sqrt(error**2 + tau**2))

    data = {"y": TREES * unit, "error": np.full(12, 40 * unit)}
    fit = flagged({"at_bound": "tau"}, meta_analysis, data)
    assert fit.standard_errors["mu"] == pytest.approx(40 * unit / np.sqrt(12), rel=1e-6)


@pytest.mark.parametrize(("low", "high", "end"), [(0, 100, 100), (130, 1e6, 130), (-np.inf, 7, 7)])
def test_a_declared_bound(low, high, end):
    model = ml.model(mu=ml.interval(low, high), sigma=ml.positive())(log_normal)
    fit = flagged({"at_bound": "mu"}, model, TREES)
    assert fit.estimates["mu"] == pytest.approx(end, abs=1e-6)
    sigma = np.sqrt(np.mean((TREES - end) ** 2))
    assert fit.standard_errors["sigma"] == pytest.approx(sigma / np.sqrt(24), rel=1e-6)


@pytest.mark.parametrize("absent", [0, 2])
def test_an_empty_cell_of_a_simplex(absent):
    model = ml.model(p=ml.simplex(3))(lambda y, p: jnp.log(p[y]))
    first, second = np.delete(np.arange(3), absent)
    fit = flagged({"at_bound": f"p[{absent}]"}, model, [first] * 4 + [second] * 6)
    assert fit.standard_errors["p"][first] == pytest.approx(np.sqrt(0.024), rel=1e-6)


def test_ordered_means_that_tie():
    model = ml.model(mu=ml.ordered(3))(lambda y, g, mu: log_normal(y, mu[g], 1.0))
    data = {"y": [0, 0.2, 5, 5.2, 4, 4.2], "g": [0, 0, 1, 1, 2, 2]}
    fit = flagged({"at_bound": "mu[1] mu[2]"}, model, data)
    np.testing.assert_allclose(fit.estimates["mu"], [0.1, 4.6, 4.6], atol=1e-6)


@ml.model(center=ml.real(), scale=ml.positive())
def laplace(y, center, scale):
    return -jnp.abs(y - center) / scale - jnp.log(2 * scale)


@pytest.mark.parametrize(("n", "unit"), [(11, 1), (100, 1), (1001, 1), (51, 1e-12), (51, 1e9)])
def test_laplace(n, unit):
    y = np.sort(rng(n).laplace(3, 2, n)) * unit
    fit = flagged({"not_smooth": "center"}, laplace, y)
    assert y[(n - 1) // 2] - 1e-6 * unit < fit.estimates["center"] < y[n // 2] + 1e-6 * unit
    scale = np.abs(y - np.median(y)).mean()
    assert fit.standard_errors["scale"] == pytest.approx(scale / np.sqrt(n), rel=1e-5)


def test_least_absolute_deviations_reach_the_linear_programs_optimum():
    @ml.model(beta=ml.real("X"), scale=ml.positive())
    def median_regression(y, X, beta, scale):
        return laplace(y, X @ beta, scale)

    g = rng(7)
    X = design(*g.normal(size=(3, 60)))
    y = X @ [1, 2, -1, 0.5] + g.laplace(size=60)
    involved = "beta[0] beta[1] beta[2] beta[3]"
    fit = flagged({"not_smooth": involved}, median_regression, {"y": y, "X": X})
    dual = linprog(-y, A_eq=X.T, b_eq=np.zeros(4), bounds=(-1, 1))
    np.testing.assert_allclose(fit.estimates["beta"], -dual.eqlin.marginals, atol=1e-5)


def test_both_ends_of_a_uniform():
    @ml.model(a=ml.real(), b=ml.real())
    def uniform(y, a, b):
        return jnp.where((y >= a) & (y <= b), -jnp.log(b - a), -jnp.inf)

    fit = flagged({"not_smooth": "a b"}, uniform, TREES)
    assert fit.estimates == pytest.approx({"a": 92, "b": 170}, abs=1e-5)


def test_the_threshold_of_an_exponential():
    @ml.model(threshold=ml.real(), scale=ml.positive())
    def shifted(y, threshold, scale):
        return stats.expon.logpdf(y, threshold, scale)

    y = 50 + rng(0).exponential(3, 80)
    fit = flagged({"not_smooth": "threshold"}, shifted, y)
    assert fit.estimates == pytest.approx({"threshold": y.min(), "scale": y.mean() - y.min()})


def test_a_change_point():
    @ml.model(when=ml.real(), before=ml.real(), after=ml.real())
    def step(y, t, when, before, after):
        return log_normal(y, jnp.where(t < when, before, after), 1.0)

    t = np.arange(1900.0, 1980)
    y = 4.0 * (t >= 1931) + rng(0).normal(size=80)
    fit = flagged({"not_smooth": "when"}, step, {"y": y, "t": t})
    assert 1930 < fit.estimates["when"] <= 1931


def test_kinks_near_a_smooth_maximum_do_not_pass_for_curvature():
    model = ml.model(m=ml.real())(lambda y, m: -jnp.abs(y - m) - 0.01 * (y - m) ** 2)
    flagged({"not_smooth": "m"}, model, np.r_[-0.2 - np.arange(20) / 10, 0.2 + np.arange(20) / 10])


def test_a_mixture_with_nothing_but_spikes():
    with pytest.warns(ml.FitWarning):
        assert not ml.fit(two_normals, [1.0, 1.0, 1.0, 5.0, 5.0]).ok


def test_an_optimizer_that_stops_short_is_not_believed():
    class Lazy:
        def minimize(self, objective, start):
            return start

    start = {"mu": 122, "sigma": 21}
    fit = flagged(
        {"not_converged": "mu sigma"}, normal, TREES, start=start, optimizer=Lazy(), finish=False
    )
    assert fit.estimates == pytest.approx(start)
