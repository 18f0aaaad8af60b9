"""The panel of plots that sets a fitted distribution beside its data."""

from collections.abc import Mapping
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from mlefit._base import Array
from mlefit._display.plots import axes, label_axes, legend, literal, pyplot


class Observed(NamedTuple):
    """The data's own distribution, and their quantile residuals."""

    starts: Array  # each mass lies between its start and its place
    places: Array
    masses: Array
    located: Array  # whether a mass belongs in a histogram
    residuals: Array
    censored: bool
    label: str


class Fitted(NamedTuple):
    """The model's distribution of the response, as its CDF on a grid that spans the data."""

    response: str
    discrete: bool
    grid: Array
    cdf: Array
    truncated: bool


def draw_panel(title: str, data: Observed, model: Fitted) -> Any:
    """Draw the density, CDF, Q-Q and P-P plots, and return the figure."""
    figure, grid = pyplot().subplots(2, 2, figsize=(9, 7), layout="constrained")
    figure.suptitle(literal(title))
    _density(grid[0, 0], data, model)
    _cumulative(grid[0, 1], {"": (data, model)})
    _residuals(grid[1, 0], grid[1, 1], data.residuals, model.discrete or data.censored)
    for ax, heading in zip(
        grid.flat, ("Density", "Survival" if data.censored else "CDF", "Q-Q", "P-P")
    ):
        ax.set_title(heading)
    return figure


def draw_groups(title: str, groups: Mapping[str, tuple[Observed, Fitted]]) -> Any:
    """Draw each group's fitted curve over its own data, and return the figure."""
    _cumulative(ax := axes(None), groups)
    ax.set_title(literal(title))
    return ax.figure


def _density(ax: Any, data: Observed, model: Fitted) -> None:
    places, masses = data.places[data.located], data.masses[data.located]
    middles, shares = (model.grid[1:] + model.grid[:-1]) / 2, np.diff(model.cdf)
    if model.discrete:
        ax.hist(places, model.grid + 0.5, weights=masses, color="0.8", rwidth=0.8, label=data.label)
        ax.plot(middles + 0.5, shares, "o", markersize=4, label="fit")
    else:
        count = int(np.clip(np.sqrt(len(data.residuals)), 5, 50))
        exact = places[data.starts[data.located] == places]
        bins = _bins(exact, model.grid[0], model.grid[-1], count)
        heights = _binned(data.starts[data.located], places, masses, bins) / np.diff(bins)
        ax.stairs(heights, bins, fill=True, color="0.8", label=data.label)
        ax.plot(middles, shares / np.diff(model.grid), label="fit")
    label_axes(ax, model.response, "probability" if model.discrete else "density")
    ax.legend()


def _bins(places: Array, first: float, last: float, count: int) -> Array:
    """Equal bins. For rounded data, each holds as many possible values, or false peaks appear."""
    unit = np.diff(places).min(initial=last - first)
    steps = (places - first) / unit
    width = (last - first) / count
    if not width / 10 < unit < width or not np.allclose(steps, steps.round(), rtol=0, atol=1e-6):
        return np.linspace(first, last, count + 1)
    width = unit * round(width / unit)
    return np.arange(first - unit / 2, last + width, width)


def _binned(starts: Array, places: Array, masses: Array, bins: Array) -> Array:
    """The mass in each bin, with that of an interval spread evenly over it."""
    wide = starts < places
    below = ((bins[:, None] - starts[wide]) / (places - starts)[wide]).clip(0, 1) @ masses[wide]
    return np.diff(below) + np.histogram(places[~wide], bins, weights=masses[~wide])[0]


def _cumulative(ax: Any, groups: Mapping[str, tuple[Observed, Fitted]]) -> None:
    """CDFs, or for censored data, survival curves."""
    censored, drawn = any(data.censored for data, _ in groups.values()), list[Any]()
    for index, (title, (data, model)) in enumerate(groups.items()):
        finite, color = np.isfinite(data.places), f"C{index}"
        places = np.r_[model.grid[0], data.places[finite], model.grid[-1]]
        heights = np.cumsum(
            np.r_[data.masses[data.places == -np.inf].sum(), data.masses[finite], 0]
        )
        heights, fitted = (1 - heights, 1 - model.cdf) if censored else (heights, model.cdf)
        style = "steps-post" if model.discrete else "default"
        (steps,) = ax.step(places, heights, where="post", color=color if title else "0.4", lw=0.8)
        (line,) = ax.plot(model.grid, fitted, drawstyle=style, color=color, lw=2)
        labels = (f"{title}: " * bool(title) + own for own in (data.label, "fit"))
        drawn += zip((steps, line), labels)
    given = "\namong the rows that truncation let in" * model.truncated
    label_axes(ax, model.response, ("survival" if censored else "cumulative probability") + given)
    legend(ax, drawn)


def _residuals(quantiles: Any, probabilities: Any, residuals: Array, randomised: bool) -> None:
    normal, ordered = NormalDist(), np.sort(residuals)
    even = (np.arange(len(ordered)) + 0.5) / len(ordered)
    prefix = "randomised " if randomised else ""
    quantiles.plot([normal.inv_cdf(p) for p in even], ordered, ".")
    label_axes(quantiles, "normal quantile", f"{prefix}quantile residual")
    probabilities.plot(even, [normal.cdf(residual) for residual in ordered], ".")
    label_axes(probabilities, "uniform quantile", f"{prefix}fitted probability")
    for ax in (quantiles, probabilities):
        ax.axline((0, 0), slope=1, color="0.4", linewidth=1)
