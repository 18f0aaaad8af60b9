"""Profile intervals and regions, against closed forms and SciPy's own optimisers."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from test_covariances import DATA, SURVEY, counts

import mlefit as ml
from mlefit.distributions import (
    binomial,
    categorical,
    laplace,
    multivariate_normal,
    negative_binomial,
    normal,
    student_t,
)

FALL = stats.chi2.ppf(0.95, 1) / 2
TREES = np.array([150, 124, 100, 107, 170, 144, 113, 108, 92, 129, 123, 118.0])
POINTS = np.random.default_rng(3).multivariate_normal(
    np.zeros(3), [[1, 0.5, 0.3], [0.5, 1, -0.2], [0.3, -0.2, 1]], 40
)


@ml.model(beta=ml.real("X"))
def logit(y, X, beta):
    return -jnp.logaddexp(0, (1 - 2 * y) * (X @ beta))


def troubled(kind, *arguments, **options):
    with pytest.warns(ml.FitWarning):
        fit = ml.fit(*arguments, **options)
    assert [problem.kind for problem in fit.problems] == [kind]
    return fit


def highest(loglik, start):
    """The maximum over the nuisance parameters."""
    options = {"xatol": 1e-9, "fatol": 1e-11, "maxfev": 20_000}
    return -optimize.minimize(
        lambda x: -loglik(x), start, method="Nelder-Mead", options=options
    ).fun


def normal_limits(y, level=0.95):
    n, mean, spread, cut = len(y), y.mean(), y.std(), stats.chi2.ppf(level, 1)
    half = spread * np.sqrt(np.expm1(cut / n))
    ratios = [-special.lambertw(-np.exp(-1 - cut / n), branch).real for branch in (-1, 0)]
    return (mean - half, mean + half), spread / np.sqrt(ratios)


@pytest.mark.parametrize("unit", [1, 1e-19, 1e15])
@pytest.mark.parametrize("level", [0.5, 0.95, 0.9999])
def test_normal_in_any_units(unit, level):
    intervals = ml.fit(normal, TREES * unit).confint(level, "profile")
    assert_allclose([intervals["mu"], intervals["sigma"]], normal_limits(TREES * unit, level), 1e-6)
    assert intervals.status == {"mu": ("crossed", "crossed"), "sigma": ("crossed", "crossed")}


def test_fixed_parameters_stay_fixed():
    fit = ml.fit(normal, TREES, fixed={"sigma": 5})
    intervals = fit.confint(method="profile")
    assert_allclose(intervals["mu"], stats.norm.interval(0.95, TREES.mean(), 5 / 12**0.5), 1e-7)
    assert intervals["sigma"] == (5, 5)
    with pytest.raises(ml.ModelError, match="'sigma' is fixed"):
        fit.profile("sigma")


def test_curve():
    profile = ml.fit(normal, TREES).profile("mu", points=15)
    spreads = np.sqrt(TREES.var() + (profile.values - TREES.mean()) ** 2)
    expected = stats.norm.logpdf(TREES[:, None], profile.values, spreads).sum(axis=0)
    assert_allclose(profile.loglik, expected, 1e-9)
    assert_allclose(profile.interval, normal_limits(TREES)[0], 1e-6)
    assert profile.values[0] < profile.interval[0] < profile.interval[1] < profile.values[-1]


def binomial_fall(hits, trials, p):
    return stats.binom.logpmf(hits, trials, hits / trials) - stats.binom.logpmf(hits, trials, p)


def test_simplex_entries():
    tally = np.array([3, 11, 20, 6])
    y = np.arange(4).repeat(tally)
    for end in ml.fit(categorical, y).confint(method="profile")["p"]:
        assert_allclose(binomial_fall(tally, 40, end), FALL, 1e-4)
    for end in ml.fit(categorical, y, fixed={"p[3]": 0.2}).confint(method="profile")["p"]:
        assert_allclose(binomial_fall(tally[:3], 34, end[:3] / 0.8), FALL, 1e-4)
        assert end[3] == 0.2


def test_an_empty_category():
    tally = np.array([9, 0, 31])
    fit = troubled("at_bound", categorical, np.arange(3).repeat(tally))
    intervals = fit.confint(method="profile")
    low, high = intervals["p"]
    assert (low[1], intervals.status["p[1]"]) == (0, ("bound", "crossed"))
    assert_allclose(binomial_fall(tally, 40, high), FALL, 1e-4)
    assert_allclose(binomial_fall(tally, 40, low)[[0, 2]], FALL, 1e-4)


@pytest.mark.parametrize("unit", [1, 1e-19, 1e15])
def test_ordered_entries_that_press_on_each_other(unit):
    @ml.model(mu=ml.ordered(3))
    def means(y, error, mu):
        return -0.5 * jnp.sum(((y - mu) / error) ** 2)

    y = np.array([1.0, 1.6, 6.0])
    fit = ml.fit(means, {"y": y[None] * unit, "error": [unit]})
    for ends in fit.confint(method="profile")["mu"]:
        for entry, end in enumerate(ends / unit):
            nearest = np.r_[np.minimum(y[:entry], end), end, np.maximum(y[entry + 1 :], end)]
            assert_allclose(0.5 * ((y - nearest) ** 2).sum(), FALL, 1e-4)


@pytest.mark.parametrize("unit", [1, 1e-19, 1e15])
def test_covariance_entries(unit):
    y = POINTS[:, :2]
    intervals = ml.fit(multivariate_normal, y * unit).confint(method="profile")

    def loglik(first, left, covariance):
        second = covariance**2 / np.exp(first) + np.exp(left)
        matrix = [[np.exp(first), covariance], [covariance, second]]
        return stats.multivariate_normal.logpdf(y, y.mean(axis=0), matrix).sum()

    top = stats.multivariate_normal.logpdf(y, y.mean(axis=0), np.cov(y.T, ddof=0)).sum()
    ends = np.array(intervals["covariance"]) / unit**2
    assert_allclose(ends[:, 1, 1], normal_limits(y[:, 1])[1] ** 2, 1e-5)
    assert_allclose(ends[:, 0, 1], ends[:, 1, 0], 1e-6)
    assert_allclose(np.array(intervals["mu"])[:, 1] / unit, normal_limits(y[:, 1])[0], 1e-5)
    for end in ends[:, 0, 1]:
        assert_allclose(top - highest(lambda x, c=end: loglik(*x, c), [0.1, 0.1]), FALL, 1e-4)


def test_correlation_entries():
    @ml.model(r=ml.correlation_matrix(3))
    def standardised(y, r):
        return -0.5 * (y @ jnp.linalg.solve(r, y) + jnp.linalg.slogdet(r)[1])

    def loglik(a, b, c):
        r = np.array([[1, a, b], [a, 1, c], [b, c, 1]])
        if np.linalg.det(r) <= 1e-9:
            return -1e9
        return stats.multivariate_normal.logpdf(POINTS, cov=r).sum()

    top = highest(lambda x: loglik(*x), [0.1, 0.1, 0.1])
    for end in ml.fit(standardised, POINTS).confint(method="profile")["r"]:
        assert (end.diagonal() == 1).all()
        assert_allclose(top - highest(lambda x, c=end[2, 1]: loglik(*x, c), [0.1, 0.1]), FALL, 1e-4)


def test_negative_binomial_at_the_poisson_limit():
    y = np.random.default_rng(4).binomial(10, 0.4, 40)
    intervals = troubled("at_bound", negative_binomial, y).confint(method="profile")

    def loglik(mu, dispersion):
        return stats.nbinom.logpmf(y, 1 / dispersion, 1 / (1 + dispersion * mu)).sum()

    top = stats.poisson.logpmf(y, y.mean()).sum()
    low, high = intervals["dispersion"]
    assert (low, intervals.status["dispersion"]) == (0, ("bound", "crossed"))
    assert_allclose(top - loglik(y.mean(), high), FALL, 1e-4)
    for end in intervals["mu"]:
        assert_allclose(top - stats.poisson.logpmf(y, end).sum(), FALL, 1e-4)


def test_a_declared_bound():
    capped = ml.model(mu=ml.interval(0, 120), sigma=ml.positive())(normal)
    fit = troubled("at_bound", capped, TREES)
    squares = (TREES.var() + (TREES.mean() - 120) ** 2) * np.exp(2 * FALL / 12) - TREES.var()
    profile = fit.profile("mu")
    assert_allclose(profile.interval, (TREES.mean() - np.sqrt(squares), 120), 1e-6)
    assert profile.status == ("crossed", "bound")
    assert profile.values[-1] <= 120
    assert np.isfinite(profile.loglik).all()

    inside = ml.fit(capped, TREES - 5).confint(method="profile")
    assert_allclose(inside["mu"], (normal_limits(TREES - 5)[0][0], 120), 1e-6)
    assert "high end at a bound" in str(inside)
    assert "reaches a bound" in ml.fit(capped, TREES - 5).contour("mu", "sigma", 0.95).notes[0]


def test_a_zero_mixture_weight():
    @ml.model(weights=ml.simplex(2))
    def contaminated(y, weights):
        return jnp.log(weights @ jnp.exp(-0.5 * (y - jnp.array([0, 3])) ** 2))

    y = stats.norm.ppf(np.linspace(0.1, 0.9, 30))
    low, high = troubled("at_bound", contaminated, y).confint(method="profile")["weights"]
    limit = optimize.brentq(lambda w: np.log1p(w * np.expm1(3 * y - 4.5)).sum() + FALL, 0, 0.9)
    assert_allclose([low, high], [[1 - limit, 0], [1, limit]], 1e-5)


@pytest.mark.parametrize("hits", [0, 5])
def test_binomial_with_one_outcome(hits):
    fit = troubled("at_bound", binomial, {"y": [hits] * 4, "trials": 5})
    limit = np.exp(-FALL / 20)
    assert_allclose(fit.profile("p").interval, (limit, 1) if hits else (0, 1 - limit), 1e-5)


@pytest.mark.parametrize("unit", [1, 1e-19, 1e15])
def test_separation_gives_a_one_sided_limit(unit):
    x = np.array([-3, -2, -1.5, -0.5, 1, 1.5, 2, 4])
    fit = troubled("no_maximum", logit, {"y": x > 0, "X": np.c_[np.ones(8), x * unit]})
    intervals = fit.confint(method="profile")
    low, high = intervals["beta"]
    assert intervals.status == {"beta[0]": ("open", "open"), "beta[1]": ("crossed", "open")}
    assert (low[0], *high) == (-np.inf, np.inf, np.inf)
    top = highest(lambda a: special.log_expit(np.sign(x) * (a + low[1] * unit * x)).sum(), [0.1])
    assert_allclose(-top, FALL, 1e-4)
    assert np.isfinite(fit.profile("beta[1]").loglik).all()


def test_t_with_infinite_degrees_of_freedom():
    y = stats.norm.ppf(np.linspace(0.03, 0.97, 40))
    fit = troubled("no_maximum", student_t, y)
    intervals = fit.confint(method="profile")
    top = stats.norm.logpdf(y, 0, y.std()).sum()
    low, high = intervals["df"]
    assert (high, intervals.status["df"]) == (np.inf, ("crossed", "open"))
    assert_allclose(top - highest(lambda x: stats.t.logpdf(y, low, 0, x).sum(), [1]), FALL, 1e-4)
    scale = intervals["scale"][0]
    best = highest(lambda x: stats.t.logpdf(y, np.exp(x.clip(-5, 15)), 0, scale).sum(), [3])
    assert_allclose(top - best, FALL, 1e-4)
    curve = fit.profile("df")
    assert curve.values[0] < low
    assert ((curve.values > low) & (curve.values < 10 * low)).sum() >= 5


def test_laplace():
    y = TREES[:11]
    intervals = troubled("not_smooth", laplace, y).confint(method="profile")
    deviation = np.abs(y - np.median(y)).mean()
    for loc, scale in zip(intervals["loc"], intervals["scale"]):
        assert_allclose(11 * np.log(np.abs(y - loc).mean() / deviation), FALL, 1e-4)
        assert_allclose(11 * (np.log(scale / deviation) + deviation / scale - 1), FALL, 1e-4)


def test_uniform():
    @ml.model(top=ml.positive())
    def uniform(y, top):
        return jnp.where(y <= top, -jnp.log(top), -jnp.inf)

    profile = troubled("not_smooth", uniform, TREES).profile("top")
    assert_allclose(profile.interval, (170, 170 / 0.05 ** (1 / 12)), 1e-6)  # the exact interval
    assert profile.status == ("bound", "crossed")


@ml.model(a=ml.real(), b=ml.real(), sigma=ml.positive())
def redundant(y, a, b, sigma):
    return normal(y, a + b, sigma)


def test_unidentified_parameters_are_open():
    fit = troubled("not_identified", redundant, TREES)
    intervals = fit.confint(method="profile")
    assert intervals["a"] == intervals["b"] == (-np.inf, np.inf)
    assert_allclose(intervals["sigma"], normal_limits(TREES)[1], 1e-6)
    assert_allclose(fit.profile("a").loglik, stats.norm.logpdf(TREES, *stats.norm.fit(TREES)).sum())
    region = fit.contour("a", "sigma", 0.95, points=8)
    assert np.isinf(region.outlines[0.95][[0, 4], 0]).all()


def test_a_higher_maximum_is_handed_over():
    @ml.model(loc=ml.real())
    def cauchy(y, loc):
        return -jnp.log1p((y - loc) ** 2)

    y = np.array([-2.0, -2.1, -1.9, 2.0, 2.1, 1.9, 1.2])
    fit = ml.fit(cauchy, y, start={"loc": -1.8}, search=False)
    assert fit.estimates["loc"] < 0
    best = optimize.minimize_scalar(lambda loc: np.log1p((y - loc) ** 2).sum(), (1, 2)).x
    for request in (
        lambda: fit.confint(method="profile"),
        lambda: fit.profile("loc"),
        lambda: fit.derive(lambda p: 2 * p["loc"]).profile(),
    ):
        with pytest.warns(ml.FitWarning, match="higher maximum"):
            result = request()
        assert_allclose(result.better_fit.estimates["loc"], best, 1e-6)
        assert "higher maximum" in str(result)
    with pytest.warns(ml.FitWarning, match=r"profile\(\).*better_fit"):
        assert np.isnan(fit.derive(lambda p: 2 * p["loc"]).confint(method="profile")).all()


@pytest.mark.parametrize("unit", [1, 1e-19])
def test_contours(unit):
    region = ml.fit(normal, TREES * unit).contour("mu", "sigma", (0.5, 0.99), points=12)
    top = stats.norm.logpdf(TREES, *stats.norm.fit(TREES)).sum()
    for level, points in region.outlines.items():
        heights = stats.norm.logpdf(TREES[:, None], *points.T / unit).sum(axis=0)
        assert_allclose(2 * (top - heights), stats.chi2.ppf(level, 2), 1e-5)
        assert len(np.unique(points, axis=0)) == 12


def test_contours_maximise_over_the_rest():
    tally = np.array([3, 11, 20, 6])
    region = ml.fit(categorical, np.arange(4).repeat(tally)).contour("p[1]", "p[2]", 0.9, points=8)
    pooled = np.array([11, 20, 9])
    for a, b in region.outlines[0.9]:
        fall = pooled @ np.log(pooled / 40 / [a, b, 1 - a - b])
        assert_allclose(2 * fall, stats.chi2.ppf(0.9, 2), 1e-4)


def test_sampling_weights_are_refused():
    with pytest.raises(ml.ModelError, match="sampling weights"):
        ml.fit(counts, DATA, sampling_weights=SURVEY).confint(method="profile")


def test_a_profile_needs_a_maximum():
    hasty = ml.optimizers.NelderMead(max_evaluations=5)
    options = {"start": {"mu": 50, "sigma": 5}, "optimizer": hasty, "finish": False}
    with pytest.raises(ml.ModelError, match="no height"):
        troubled("not_converged", normal, TREES, **options).profile("mu")
    with pytest.raises(ml.ModelError, match="no height"):
        troubled("no_maximum", normal, [3.0] * 5).profile("mu")


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (lambda fit: fit.confint(95), "between 0 and 1"),
        (lambda fit: fit.confint("profile"), "method="),
        (lambda fit: fit.confint(method="profil"), "Did you mean 'profile'"),
        (lambda fit: fit.confint(parameters=["bet"]), "Did you mean 'beta'"),
        (lambda fit: fit.confint(parameters=[]), "a list of names"),
        (lambda fit: fit.confint(parameters=3), "a list of names"),
        (lambda fit: fit.profile("beta"), "several entries"),
        (lambda fit: fit.profile(["beta[0]"]), "one name"),
        (lambda fit: fit.profile("beta[0]", points=1), "points must"),
        (lambda fit: fit.contour("beta[0]", "beta[0]"), "determines"),
        (lambda fit: fit.contour("beta[0]", "beta[1]", 68), "between 0 and 1"),
        (lambda fit: fit.contour("beta[0]", "beta[1]", []), "at least one"),
    ],
)
def test_bad_requests(request_, message):
    with pytest.raises(ml.ModelError, match=message):
        request_(ml.fit(counts, DATA))
