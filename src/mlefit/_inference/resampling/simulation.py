"""New data sets drawn from a fitted model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._data.intake import with_bin_summaries
from mlefit._data.table import Table
from mlefit._errors import ModelError
from mlefit._inference.functions.row_rules import RowRule, no_number, required_rule
from mlefit._inference.resampling.resampling import Draw, unweighted
from mlefit._likelihood.marginal.conditional import drawn_afresh
from mlefit._likelihood.marginal.likelihood import MarginalLikelihood
from mlefit._likelihood.reading import COPY
from mlefit._likelihood.rows import RowLikelihood
from mlefit._model.model import WORTH, call_by_name
from mlefit._trace.draws import sampler_key


def model_draws(
    likelihood: RowLikelihood,
    point: Array,
    rng: np.random.Generator,
    purpose: str,
    same_size: bool = False,
) -> Draw:
    """Simulate the response from the model at a point, keeping the other columns.

    An extended model's number of events is drawn too, unless they must be of the `same_size`.
    """
    model, table = likelihood.model, unweighted(likelihood, purpose)
    if model.histogram_of and model.row_parameters:
        parameters = model.row_parameters
        means = RowRule(likelihood, lambda values, _: call_by_name(parameters, values))
        return histogram_draws(likelihood, means.flat(point, table.columns)[:, 0], rng, purpose)
    how: Any = model.response_interval
    by_event = model.sampler is None and getattr(how, "event", None) is not None
    limits = _Limits(table, how) if by_event else None
    rule = _sampler(likelihood, table, purpose, uncensored=by_event)
    natural = likelihood.layout.entries.split(likelihood.layout.natural(point))

    def draw(count: int) -> RowLikelihood:
        lengths, rows = np.full(count, len(table)), np.tile(np.arange(len(table)), count)
        if model.is_extended and not same_size:
            lengths = rng.poisson(sum(natural[name] for name in model.yields), count).clip(1)
            rows = rng.integers(len(table), size=lengths.sum())
        copies = table.take(rows)
        units, given = count if model.joint else len(copies), copies.columns
        if model.joint:
            given = {k: v.reshape(count, -1, *v.shape[1:]) for k, v in given.items()}
        if isinstance(likelihood, MarginalLikelihood):
            rule.latent_values = drawn_afresh(likelihood, point, rng, count)
            given = {**given, COPY: np.arange(count).repeat(len(table))}
        drawn = rule(point, given, rng.integers(2**63, size=units))
        drawn = {name: values.reshape(copies.columns[name].shape) for name, values in drawn.items()}
        if any(np.isnan(values).any() for values in drawn.values()):
            raise no_number(model, "sampler")
        if limits:
            drawn |= limits.censor(drawn[model.response], rows, rng)
        return likelihood.on(replace(copies, columns={**copies.columns, **drawn}), lengths)

    return draw


def _sampler(likelihood: RowLikelihood, table: Table, purpose: str, uncensored: bool) -> RowRule:
    model = likelihood.model
    sampler = required_rule(likelihood, "sampler", purpose, uncensored)

    def sample(values: dict[str, Any], seed: Any) -> Mapping[str, Any]:
        drawn = call_by_name(sampler, values, sampler_key(seed))
        return drawn if isinstance(drawn, Mapping) else {model.response: drawn}

    rule = RowRule(likelihood, sample, np.int64(0))
    for name, shape in rule.shapes.items():
        column = table.columns.get(name)
        wanted = None if column is None else column.shape[0 if model.joint else 1 :]
        if shape != wanted:
            raise ModelError(
                f"The sampler of {model.name} draws {name!r} with shape {shape}, but "
                + ("the model has no such column." if wanted is None else f"it must be {wanted}.")
            )
    return rule


class _Limits:
    """Where each row is censored, by Davison and Hinkley's conditional bootstrap.

    A censored row keeps its own limit. An exact row's lay beyond its response, and is drawn from
    the Kaplan-Meier estimate of the limits' distribution there.
    """

    def __init__(self, table: Table, how: Any) -> None:
        self.how, self.sign = how, 1.0 if how.side == "right" else -1.0
        self.seen, self.exact = (
            self.sign * table.columns[how.response],
            table.columns[how.event] != 0,
        )
        self.limits, counts = np.unique(self.seen[~self.exact], return_counts=True)
        at_risk = len(table) - np.searchsorted(np.sort(self.seen), self.limits)
        self.survival = np.cumprod(np.r_[1, 1 - counts / at_risk])

    def censor(self, y: Array, rows: Array, rng: np.random.Generator) -> dict[str, Array]:
        passed = np.searchsorted(self.limits, self.seen[rows], side="right")
        left = self.survival[passed] * rng.random(len(rows))
        drawn = np.r_[self.limits, np.inf][np.searchsorted(-self.survival[1:], -left)]
        limit = np.where(self.exact[rows], drawn, self.seen[rows])
        seen = self.sign * np.minimum(self.sign * y, limit)
        return {self.how.response: seen, self.how.event: 1.0 * (self.sign * y < limit)}


def histogram_draws(
    likelihood: RowLikelihood, means: Array | None, rng: np.random.Generator, purpose: str
) -> Draw:
    """New counts with these means. Without any, the histogram's events are drawn again."""
    model, table = likelihood.model, unweighted(likelihood, purpose)
    counts, worth = table.columns[model.response], table.columns[WORTH]
    means = counts if means is None else means

    def draw(count: int) -> RowLikelihood:
        if model.yields:
            drawn: Array = worth * rng.poisson(means / worth, (count, len(table)))
        else:
            drawn = 1.0 * rng.multinomial(int(counts.sum()), means / means.sum(), count)
        copies, new = table.take(np.tile(np.arange(len(table)), count)), {model.response: drawn}
        new |= {name: drawn * worth for name in model.optional_columns if name in table.columns}
        copies = replace(
            copies, columns={**copies.columns, **{k: v.ravel() for k, v in new.items()}}
        )
        sets = np.arange(count).repeat(len(table))
        return likelihood.on(with_bin_summaries(model, copies, sets), np.full(count, len(table)))

    return draw
