"""The integrator, against closed forms."""

import numpy as np
import pytest
from scipy import special, stats

from mlefit._backend.quadrature.adaptive import integrate

INF = np.inf


def of(function, *arguments, **options):
    return integrate(lambda x, rows: function(x), *arguments, **options)


def assert_integral(found, expected=0.0, within=1e-8):
    miss = np.abs(found.log_value - expected)
    assert (miss < within).all() and (found.error < 1000 * within).all()
    assert (miss <= 10 * found.error + 1e-11).all()


def two_peaks(x):
    return np.logaddexp(stats.norm.logpdf(x, -40, 0.01), stats.norm.logpdf(x, 3e4, 2)) - np.log(2)


DENSITIES = {
    "normal": stats.norm().logpdf,
    "narrow and far": stats.norm(1e6, 0.1).logpdf,
    "tiny": stats.norm(3e-30, 1e-32).logpdf,
    "huge": stats.laplace(-1e40, 1e38).logpdf,
    "narrow with heavy tails": stats.cauchy(777, 1e-4).logpdf,
    "very heavy tails": stats.t(0.05).logpdf,
    "singular at zero": stats.gamma(0.01).logpdf,
    "starts with a jump": stats.pareto(0.3, scale=17.3).logpdf,
    "ends with jumps": stats.uniform(2.2, 5).logpdf,
    "wide": stats.lognorm(12).logpdf,
    "two peaks": two_peaks,
    "NaN below zero": lambda x: np.log(x) - x,
}


@pytest.mark.parametrize("log_density", DENSITIES.values(), ids=DENSITIES)
def test_a_density_on_the_whole_line(log_density):
    assert_integral(of(log_density, -INF, INF))


def test_ranges():
    assert_integral(of(stats.beta(0.3, 0.2).logpdf, 0, 1), within=1e-5)
    assert_integral(
        of(stats.norm.logpdf, [-1, 40], [2, INF]), [-0.2001662943244626, special.log_ndtr(-40)]
    )
    assert_integral(of(lambda x: 5000 - x, 0, INF), 5000)
    assert of(stats.expon.logpdf, [-3, 2], [-1, 2]).log_value.tolist() == [-INF, -INF]


def test_a_hint_finds_a_peak_under_a_background():
    def log_density(x):
        return np.logaddexp(stats.norm.logpdf(x, 0, 100), stats.norm.logpdf(x, 31.4, 1e-4))

    assert_integral(of(log_density, -INF, INF, [31.4002]), np.log(2))


def test_rows_at_random_places_and_scales():
    random = np.random.default_rng(0)
    scale = 10 ** random.uniform(-20, 20, 100)
    place = scale * random.normal(size=100) * 10 ** random.uniform(0, 5, 100)
    found = integrate(
        lambda x, rows: -(((x - place[rows, None]) / scale[rows, None]) ** 2) / 2,
        np.full(100, -INF),
        INF,
    )
    assert_integral(found, np.log(scale * np.sqrt(2 * np.pi)))


SUMS = {
    "few": (stats.poisson(0.3).logpmf, -INF, INF, 0),
    "many": (stats.poisson(4000).logpmf, 0, INF, 0),
    "far": (lambda k: -(((k - 1e11) / 3e5) ** 2) / 2, 0, INF, np.log(3e5 * np.sqrt(2 * np.pi))),
    "long": (stats.geom(1e-7).logpmf, 1, INF, 0),
    "heavy": (lambda k: -1.1 * np.log(k), 1, INF, np.log(special.zeta(1.1))),
    "bounded": (lambda k: 0 * k, -2.5, 1000, np.log(1003)),
    "both signs": (stats.skellam(30, 45).logpmf, -500, 500, 0),
    "even only": (lambda k: stats.poisson.logpmf(k / 2, 150), 0, INF, 0),
}


@pytest.mark.parametrize(("log_mass", "low", "high", "expected"), SUMS.values(), ids=SUMS)
def test_sums(log_mass, low, high, expected):
    assert_integral(of(log_mass, low, high, discrete=True), expected)


@pytest.mark.parametrize(
    ("log_density", "low", "high", "discrete"),
    [
        (lambda x: -x, -INF, INF, False),
        (lambda x: np.log(np.exp(-x)), -INF, 0, False),
        (lambda x: 0 * x, 0, INF, False),
        (lambda x: -np.log(x), 1, INF, False),
        (lambda x: -np.log(x), 0, 1, False),
        (lambda x: -1.5 * np.log(3 - x), 0, 3, False),
        (lambda k: -np.log(k), 1, INF, True),
        (lambda k: k * np.log(2), 0, INF, True),
    ],
)
def test_divergence(log_density, low, high, discrete):
    assert of(log_density, low, high, discrete=discrete).diverges.all()
