"""Simulation, quantile residuals, goodness of fit and the panel of plots."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from test_bootstrap import SKEWED
from test_covariances import DATA, Y, counts
from test_prediction import RATES, VISITS
from test_profiles import TREES

import mlefit as ml
from mlefit.distributions import exponential, normal, poisson

plt.switch_backend("agg")

LIMITS = np.random.default_rng(8).uniform(1, 5, 30)
FOLLOWED = {"y": np.minimum(SKEWED, LIMITS), "end": LIMITS}
DIED = SKEWED < LIMITS


@pytest.fixture(scope="module")
def censored():
    return ml.fit(ml.censored(exponential, right="end"), FOLLOWED)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_simulation():
    fit = ml.fit(normal, TREES)
    draws = fit.simulate(500, seed=1)["y"]
    assert draws.shape == (500, 12)
    assert stats.kstest(draws.ravel(), stats.norm(TREES.mean(), TREES.std()).cdf).pvalue > 0.01
    assert_array_equal(fit.simulate(seed=1)["y"], fit.simulate(seed=1)["y"])
    assert not np.isin(fit.simulate(seed=2)["y"], draws).any()
    assert len(ml.fit(normal, TREES, weights=[2] * 12).simulate()["y"]) == 24


def test_simulation_keeps_each_rows_predictors():
    fit = ml.fit(RATES, VISITS)
    mean, draws = fit.predict().estimates["mu"], fit.simulate(400)["y"]
    misfit = (400 * (draws.mean(axis=0) - mean) ** 2 / mean).sum()
    assert stats.chi2.sf(misfit, 120) > 0.01


def test_simulation_censors(censored):
    draws = censored.simulate(400)["y"]
    assert (draws <= LIMITS).all()
    rate = DIED.sum() / FOLLOWED["y"].sum()
    assert_allclose((draws == LIMITS).mean(), np.exp(-rate * LIMITS).mean(), atol=0.015)


def test_continuous_residuals_keep_their_digits():
    assert_allclose(ml.fit(normal, TREES).residuals(), stats.zscore(TREES), 1e-6)
    narrow = ml.fit(normal, TREES, fixed={"sigma": 0.5})
    assert_allclose(narrow.residuals(), (TREES - TREES.mean()) / 0.5, 1e-6)


def test_discrete_residuals_fill_their_step():
    fit = ml.fit(poisson, Y)
    before, through = stats.poisson.cdf([Y - 1, Y], Y.mean())
    shares = (stats.norm.cdf(fit.residuals()) - before) / (through - before)
    assert ((shares > 0) & (shares < 1)).all()
    assert stats.kstest(shares, "uniform").pvalue > 0.01
    assert_array_equal(fit.residuals(seed=3), fit.residuals(seed=3))


def test_censored_residuals_lie_beyond_the_limit(censored):
    expected = stats.norm.isf(np.exp(-DIED.sum() / FOLLOWED["y"].sum() * FOLLOWED["y"]))
    residuals = censored.residuals()
    assert_allclose(residuals[DIED], expected[DIED], 1e-6)
    assert (residuals[~DIED] > expected[~DIED]).all()


@pytest.mark.parametrize("y", [TREES, SKEWED])
def test_goodness_of_fit_matches_scipy(y):
    result = ml.fit(normal, y).goodness_of_fit(1999)
    samples = np.random.default_rng(0).normal(size=(20_000, len(y)))

    def distances(rows):
        ranks, u = np.arange(1, len(y) + 1), stats.norm.cdf(np.sort(stats.zscore(rows, axis=1)))
        kolmogorov = np.abs(u - (ranks - 0.5) / len(y)).max(axis=1) + 0.5 / len(y)
        return kolmogorov, -len(y) - np.log(u * (1 - u[:, ::-1])) @ (2 * ranks - 1) / len(y)

    known = {"loc": y.mean(), "scale": y.std()}
    for name, null in zip(("ks", "ad"), distances(samples)):
        statistic = stats.goodness_of_fit(
            stats.norm, y, known_params=known, statistic=name, n_mc_samples=9, rng=0
        ).statistic
        p = (null >= statistic).mean()
        assert_allclose(result.statistics[name], statistic, 1e-6)
        assert abs(result.p_values[name] - p) < 4 * np.sqrt(p * (1 - p) / 1999) + 1 / 2000


def test_goodness_of_fit_with_nothing_estimated():
    result = ml.fit(normal, TREES, fixed={"mu": 130, "sigma": 20}).goodness_of_fit(1999)
    expected = stats.kstest(TREES, stats.norm(130, 20).cdf)
    assert_allclose(result.statistics["ks"], expected.statistic)
    assert_allclose(result.p_values["ks"], expected.pvalue, atol=4 * 0.5 / np.sqrt(1999))


def test_goodness_of_fit_for_counts_and_censored_rows(censored):
    assert min(censored.goodness_of_fit(99).p_values.values()) > 0.05
    assert ml.fit(poisson, 3 * Y).goodness_of_fit(99).p_values == {"ks": 0.01, "ad": 0.01}


def test_the_panel_shows_kaplan_meier_beside_the_fit(censored):
    _, cumulative, *_ = axes = censored.plot().axes
    assert [ax.get_title() for ax in axes] == ["Density", "Survival", "Q-Q", "P-P"]
    (places, steps), (grid, curve) = (line.get_data() for line in cumulative.lines)
    reference = stats.ecdf(stats.CensoredData.right_censored(FOLLOWED["y"], ~DIED)).sf
    assert_allclose(steps[1:], reference.evaluate(places[1:]), atol=1e-6)
    assert_allclose(curve, np.exp(-DIED.sum() / FOLLOWED["y"].sum() * grid), 1e-6)


@pytest.mark.parametrize("y", [Y, np.random.default_rng(9).poisson(3000, 120), Y * 0 + 4])
def test_the_panel_of_counts_covers_every_row(y):
    density, cumulative, *_ = ml.fit(poisson, y).plot().axes
    assert_allclose(sum(bar.get_height() for bar in density.patches), 1)
    grid, curve = cumulative.lines[1].get_data()
    assert_allclose(curve, stats.poisson.cdf(grid, y.mean()), 1e-5, 1e-12)


def test_the_panel_spreads_intervals_that_touch():
    low = np.floor(SKEWED)
    model = ml.censored(exponential, interval=("low", "high"))
    density, cumulative, *_ = ml.fit(model, {"low": low, "high": low + 1}).plot().axes
    places, steps = cumulative.lines[0].get_data()
    assert_allclose(steps, (places[:, None] < SKEWED).mean(axis=1), atol=1e-9)
    heights, bins, _ = density.patches[0].get_data()
    expected = (bins[:, None] - low).clip(0, 1).mean(axis=1)
    assert_allclose(heights * np.diff(bins), np.diff(expected), atol=1e-9)


def test_rounded_data_make_no_false_peaks():
    heights = ml.fit(normal, np.arange(30.0)).plot().axes[0].patches[0].get_data().values
    assert_allclose(heights[:5], 1 / 30)


def test_the_panel_allows_for_weights():
    for kind in ("weights", "sampling_weights"):
        weights = np.arange(1, 13)
        places, steps = ml.fit(normal, TREES, **{kind: weights}).plot().axes[1].lines[0].get_data()
        assert_allclose(steps[1:], (places[1:, None] >= TREES) @ weights / 78)


def test_without_a_known_cdf_the_plot_shows_the_estimates():
    fit = ml.fit(counts, DATA)
    (ax,) = fit.plot().axes
    assert [label.get_text() for label in ax.get_yticklabels()] == fit.labels


def test_bad_requests():
    bare, fit = ml.fit(counts, DATA), ml.fit(normal, TREES)
    misshapen = ml.fit(normal.replace(sampler=lambda key, mu: [mu, mu]), TREES)
    for run, message in [
        (bare.simulate, "discrete=True"),
        (bare.residuals, "discrete=True"),
        (bare.goodness_of_fit, "discrete=True"),
        (misshapen.simulate, r"shape \(2,\)"),
        (lambda: fit.simulate(0), "n must"),
        (lambda: fit.simulate(10**12), "n must"),
        (lambda: fit.residuals(seed="a"), "seed must"),
        (lambda: fit.goodness_of_fit(0), "n must"),
    ]:
        with pytest.raises(ml.ModelError, match=message):
            run()
