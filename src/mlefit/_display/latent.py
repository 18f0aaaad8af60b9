"""A fit's latent values as a table and as a plot."""

from itertools import product
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._display.plots import literal, pyplot
from mlefit._display.report import Displayed, Report, estimate_header, estimate_rows
from mlefit._errors import ModelError, suggestion
from mlefit._result.latent import LatentRecord
from mlefit._result.wald import normal_quantile

_SHOWN, _LABELLED, _PANELS, _DRAWN = 10, 40, 6, 2000


class LatentValues(LatentRecord, Displayed):
    """Dicts by name of the conditional modes and their standard deviations, at the estimates.

    A formula's random effects are on the scale of its predictor.
    """

    def _axes(self, name: str) -> list[Any]:
        shape = self.estimates[name].shape
        return [own or range(length) for own, length in zip(self.labels[name], shape)]

    def _figures(self, name: str) -> list[Array]:
        values, errors = self.estimates[name], self.standard_errors[name]
        reach = normal_quantile(0.95) * errors
        return [values, errors, values - reach, values + reach]

    def _columns(self) -> dict[str, Any]:
        names = [name for name, own in self.estimates.items() for _ in range(own.size)]
        places = [at for name in self.estimates for at in product(*self._axes(name))]
        figures = np.hstack([np.reshape(self._figures(name), (4, -1)) for name in self.estimates])
        levels, terms = ([",".join(map(str, at[k])) for at in places] for k in np.s_[:1, 1:])
        keys = "estimate", "standard_error", "low", "high"
        return {"latent": names, "level": levels, "term": terms} | dict(zip(keys, figures))

    def _report(self) -> Report:
        rows, more = [], []
        for name, values in self.estimates.items():
            places = zip(range(_SHOWN), product(*self._axes(name)))
            labels = [f"{name}[{','.join(map(str, at))}]" for _, at in places]
            rows += estimate_rows(labels, *(own.ravel()[:_SHOWN] for own in self._figures(name)))
            more += [f"{name}: the first {_SHOWN} of {values.size:,}."] * (values.size > _SHOWN)
        below = [*more, "Conditional modes and standard deviations, at the estimates"]
        return Report("Latent values", self.method, (), estimate_header(), rows, below)

    def plot(self, name: str | None = None) -> Any:
        """A figure of the values with 95% intervals, for one array or for the first few.

        Those of groups are sorted by size; those of a numbered sequence keep their order.
        """
        if name is not None and name not in self.estimates:
            raise ModelError(f"No latent {name!r}. {suggestion(name, list(self.estimates))}")
        panels = [
            (own, k, at)
            for own in ([name] if name else self.estimates)
            for k, at in enumerate(product(*self._axes(own)[1:]))
        ][:_PANELS]
        size = 1 + 3.4 * min(len(panels), 3), 4.6 * -(-len(panels) // 3)
        figure = pyplot().figure(figsize=size, layout="constrained")
        for position, (own, k, at) in enumerate(panels, 1):
            ax = figure.add_subplot(-(-len(panels) // 3), min(len(panels), 3), position)
            levels = (self._axes(own) or [[""]])[0]
            values, _, low, high = (x.reshape(len(levels), -1)[:, k] for x in self._figures(own))
            title = literal(f"{own}[{','.join(map(str, at))}]" if at else own)
            draw = _groups if own in self.grouped else _sequence
            draw(ax, levels, values, low, high, f"{title}, with 95% intervals")
        return figure


def _groups(ax: Any, levels: Any, values: Array, low: Array, high: Array, title: str) -> None:
    order = np.argsort(values)
    ranks = np.unique(np.linspace(0, len(order) - 1, _DRAWN).round().astype(int))
    few, shown = len(order) <= _LABELLED, order[ranks]
    ax.axvline(0, color="grey", linewidth=0.8)
    ax.hlines(
        ranks, low[shown], high[shown], linewidth=1.5 if few else 0.5, alpha=1 if few else 0.5
    )
    ax.plot(values[shown], ranks, "o", markersize=4 if few else 1.5, color="C0" if few else "k")
    ax.set(xlabel=title, ylabel="" if few else "rank")
    if few:
        ax.set_yticks(ranks, [literal(str(levels[k])) for k in shown])


def _sequence(ax: Any, levels: Any, values: Array, low: Array, high: Array, title: str) -> None:
    ax.fill_between(np.arange(len(levels)), low, high, alpha=0.3, linewidth=0)
    ax.plot(values, linewidth=1)
    ax.set(xlabel="position", ylabel=title)
