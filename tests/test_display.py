"""Every result prints, renders as HTML, converts to a table and pickles; plots draw."""

import io
import pickle
from html.parser import HTMLParser

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from test_profiles import TREES, redundant, troubled

import mlefit as ml
from mlefit._display.report import to_error
from mlefit.distributions import normal

plt.switch_backend("agg")

AWKWARD = "<i>cost$_$" + "_of_a_very_long_name" * 4
MODEL = ml.rename(normal, mu=AWKWARD).replace(name=f"<script>{AWKWARD}")
RESULTS = {
    "fit": lambda fit: fit,
    "wald": lambda fit: fit.confint(),
    "profile intervals": lambda fit: fit.confint(method="profile"),
    "profile": lambda fit: fit.profile(AWKWARD, points=5),
    "contour": lambda fit: fit.contour(AWKWARD, "sigma", points=6),
    "derived": lambda fit: fit.derive(lambda p: {AWKWARD: [p[AWKWARD], p["sigma"]]}),
    "test": lambda fit: fit.wald_test(lambda p: p[AWKWARD]),
    "comparison": lambda fit: ml.compare(fit, fit),
    "bootstrap": lambda fit: fit.bootstrap(20),
    "bootstrap intervals": lambda fit: fit.bootstrap(20).confint(method="bca"),
    "prediction": lambda fit: fit.predict(),
    "goodness of fit": lambda fit: fit.goodness_of_fit(9),
}


@pytest.fixture(scope="module", params=[1, -1e-19])
def fit(request):
    return ml.fit(MODEL, (TREES + 1e7) * request.param)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def tags(html):
    found, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, _: found.add(tag)
    parser.feed(html)
    return found


@pytest.mark.parametrize("name", RESULTS)
def test_every_result(fit, name):
    result = RESULTS[name](fit)
    assert max(map(len, str(result).splitlines())) <= 80
    assert "table" in tags(result._repr_html_())
    assert tags(result._repr_html_()) <= {"div", "p", "strong", "br", "table", "tr", "th", "td"}
    copy = pickle.loads(pickle.dumps(result))
    assert str(copy) == str(result)
    assert len(result.to_frame())
    assert_frame_equal(copy.to_frame(), result.to_frame())


def test_the_summary():
    *lines, optimizer = str(ml.fit(normal, TREES)).splitlines()
    assert lines == [
        "Maximum-likelihood fit: normal                       Converged",
        "Observations 12    Free parameters 2",
        "Log-likelihood -53.81    AIC 111.61    BIC 112.58",
        "",
        "        Estimate   Std. error    95% interval",
        "mu         123.2          6.2   111.0   135.3",
        "sigma       21.4          4.4    14.4    32.0",
        "",
        "Standard errors: observed information",
        "Intervals: Wald (sigma on the log scale)",
    ]
    assert optimizer.startswith("Optimizer: Newton")


def test_the_summary_marks_fixed_and_troubled_rows():
    fit = troubled("not_identified", redundant, TREES, fixed={"sigma": 20})
    lines = str(fit).splitlines()
    assert lines[0].endswith("NOT IDENTIFIED")
    assert lines[1].startswith("Not identified: the likelihood is flat along a, b")
    rows = {line.split()[0]: line.split()[1:] for line in lines if line}
    assert rows["a"][1:] == ["-", "-", "-", "not", "identified"]
    assert rows["sigma"] == ["20", "-", "-", "-", "fixed"]


def test_long_tables_say_what_is_left_out():
    text = str(ml.fit(normal, TREES).derive(lambda p: p["mu"] * np.arange(100)))
    assert "40 more rows" in text


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (1.2649, 0.257, "1.26"),
        (1.2649, 0.0999, "1.26"),
        (-0.001, 0.3, "0.00"),
        (123456.7, 812, "123457"),
        (1.602e-19, 3.1e-22, "1.6020e-19"),
        (np.nan, 1, "-"),
        (-np.inf, np.nan, "-inf"),
        (1 / 3, np.nan, "0.33333"),
    ],
)
def test_rounding(value, error, text):
    assert to_error(value, error) == text


def test_plots_take_names_literally():
    fit = ml.fit(ml.rename(MODEL, y="price $^$"), TREES)
    grids = {AWKWARD: np.linspace(100, 150, 20), "sigma": np.linspace(10, 40, 20)}
    figures = [
        fit.plot(),
        pickle.loads(pickle.dumps(fit)).plot(),
        fit.profile(AWKWARD).plot().figure,
        fit.contour(AWKWARD, "sigma").plot().figure,
        ml.surface(MODEL, TREES, grids).plot().figure,
    ]
    for figure in figures:
        figure.set_layout_engine("none")
        figure.savefig(picture := io.BytesIO(), dpi=20)
        assert picture.getvalue().startswith(b"\x89PNG")


@pytest.mark.parametrize("filled", [False, True])
def test_surface_levels_show_the_peak(filled):
    grids = {"mu": np.arange(50, 201), "sigma": np.arange(10, 41)}
    _, ax = plt.subplots()
    assert ml.surface(normal, TREES, grids).plot(ax, filled=filled) is ax
    assert (ax.collections[0].levels > -53.81 - 3).sum() >= 3
    assert_allclose(np.ravel(ax.lines[0].get_data()), [123, 21])
