"""New data sets for a fit: its rows or clusters drawn again, or draws from its model."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from mlefit._base import Array, members
from mlefit._data.table import Table
from mlefit._errors import DataError, ModelError
from mlefit._likelihood.partitioned import PartitionedLikelihood
from mlefit._likelihood.reading import COPY
from mlefit._likelihood.rows import RowLikelihood
from mlefit._solve.batch import Solutions, refit
from mlefit._verdict.solution import AT_BOUND, NOT_CONVERGED, NOT_SMOOTH

MAX_REPLICATES = 1_000_000
MAX_SIMULATED_NUMBERS = 500_000_000
_BATCH_NUMBERS = 2**21

Draw = Callable[[int], RowLikelihood]  # gives that many new data sets, end to end


def _whole_frequencies(table: Table, purpose: str) -> Array:
    assert table.weights is not None
    if (table.weights % 1).any():
        raise DataError(
            f"{purpose} treats a weight as a count of rows, but some are not whole numbers. "
            "For survey weights, use sampling_weights=."
        )
    return table.weights.astype(int)


def unweighted(likelihood: RowLikelihood, purpose: str) -> Table:
    """The table with each row repeated by its frequency."""
    likelihood.need_memory(purpose)
    table = likelihood.table
    if table.sampling:
        raise ModelError(f"{purpose} is not defined under sampling weights. Fit without them.")
    if table.weights is None:
        return table
    if likelihood.n_observations > MAX_SIMULATED_NUMBERS / 50:
        raise DataError(
            f"{purpose} repeats each row by its weight, and is limited to "
            f"{MAX_SIMULATED_NUMBERS // 50:,} rows that way; these make "
            f"{likelihood.n_observations:,}."
        )
    rows = np.repeat(np.arange(len(table)), _whole_frequencies(table, purpose))
    return replace(table.take(rows), weights=None)


def _need_rows(likelihood: RowLikelihood) -> None:
    if likelihood.model.joint:
        raise ModelError(
            "A joint model's rows are not independent, so they cannot be resampled. Attach a "
            'sampler and use kind="parametric".'
        )


def _tallies(picks: Array) -> Array:
    """How often each unit comes up in each row of picks, which has as many picks as units."""
    places = picks + picks.shape[1] * np.arange(len(picks))[:, None]
    return np.bincount(places.ravel(), minlength=picks.size).reshape(picks.shape)


def counted(
    likelihood: RowLikelihood, table: Table, counts: Array, weights: Array
) -> RowLikelihood:
    """A data set for each row of counts. A row drawn several times appears once, with a weight."""
    kept = counts > 0
    kept[:, 0] |= ~kept.any(axis=1)  # a partition may have none of the clusters that were drawn
    sets, rows = np.nonzero(kept)
    drawn = counts[sets, rows] * weights[rows]
    lengths = np.bincount(sets, minlength=len(counts))
    return likelihood.on(replace(table.take(rows), weights=drawn), lengths)


def _copied(likelihood: RowLikelihood, counts: Array) -> RowLikelihood:
    """A data set for each row of counts. A group drawn twice has two sets of latent values."""
    sets, rows = np.nonzero(counts)
    times = counts[sets, rows]
    drawn = likelihood.table.take(rows.repeat(times))
    copies = np.arange(len(drawn)) - (np.cumsum(times) - times).repeat(times)
    return likelihood.on(
        replace(drawn, columns={**drawn.columns, COPY: copies}), counts.sum(axis=1)
    )


def picks(
    rng: np.random.Generator, frequencies: Array, strata: Array | None, count: int
) -> tuple[Array, Array]:
    """How often each unit comes up in `count` resamples, and what one pick of it is worth.

    A stratum of n gets n - 1 picks, as in Rao and Wu's bootstrap, or its variance would fall short.
    """
    worth, total = np.ones(len(frequencies)), frequencies.sum()
    if strata is None and total == len(frequencies) and frequencies.all():
        return _tallies(rng.integers(total, size=(count, total))), worth
    if strata is None:
        return rng.multinomial(total, frequencies / total, count), worth
    counts = np.zeros((count, len(frequencies)), dtype=int)
    for own in members(strata):
        size = frequencies[own].sum()
        counts[:, own] = rng.multinomial(size - 1, frequencies[own] / size, count)
        worth[own] = size / (size - 1)
    return counts, worth


def repeats(table: Table) -> tuple[Array, Array]:
    """How many observations each row is, and the weight of one."""
    if table.weights is None or table.sampling:
        return np.ones(len(table), dtype=int), table.row_weights
    return _whole_frequencies(table, "The bootstrap"), np.ones(len(table))


def row_draws(likelihood: RowLikelihood, rng: np.random.Generator, by_cluster: bool) -> Draw:
    """Resample rows, or whole clusters, with replacement."""
    table = likelihood.table
    _need_rows(likelihood)
    weights, units, strata = table.row_weights, np.arange(len(table)), table.strata
    if by_cluster:
        _, firsts, units = np.unique(np.asarray(table.groups), True, True)
        if not units.any():
            raise DataError("Every row has the same cluster label. Resampling needs many.")
        frequencies, strata = (
            np.ones(len(firsts), dtype=int),
            None if strata is None else strata[firsts],
        )
    else:
        frequencies, weights = repeats(table)

    def draw(count: int) -> RowLikelihood:
        if likelihood.model.is_extended and not by_cluster:  # the number of events varies too
            counts, worth = rng.poisson(frequencies, (count, len(frequencies))), np.ones(len(table))
            counts[~counts.any(axis=1), rng.integers(len(frequencies))] = 1
        else:
            counts, worth = picks(rng, frequencies, strata, count)
        if likelihood.model.latents:
            return _copied(likelihood, counts[:, units])
        return counted(
            likelihood, table, counts[:, units] if by_cluster else counts, weights * worth[units]
        )

    return draw


def block_draws(likelihood: RowLikelihood, rng: np.random.Generator, length: int) -> Draw:
    """Resample runs of consecutive rows, which wrap round from the last to the first.

    The variance of a mean is then the one that Newey and West's weights give it.
    """
    _need_rows(likelihood)
    table = (
        likelihood.table if likelihood.table.sampling else unweighted(likelihood, "The bootstrap")
    )
    total = len(table)

    def draw(count: int) -> RowLikelihood:
        starts = rng.integers(total, size=(count, -(-total // length), 1))
        rows = (starts + np.arange(length)).reshape(count, -1)[:, :total] % total
        return counted(likelihood, table, _tallies(rows), table.row_weights)

    return draw


def by_parts(likelihood: RowLikelihood, make: Callable[[RowLikelihood], Draw]) -> Draw:
    """Draw each part of a combined likelihood by itself."""
    draws = {part: make(part) for part in likelihood.parts.values()}
    return lambda count: likelihood.with_parts(lambda part: draws[part](count))


def numbers_per_set(likelihood: RowLikelihood, repeated: bool) -> int:
    """The size of one new data set, in which rows may be `repeated` by their weights."""
    if likelihood.model.parts:
        return sum(numbers_per_set(part, repeated) for part in likelihood.parts.values())
    rows = max(likelihood.n_rows, int(likelihood.n_observations) * repeated)
    if isinstance(likelihood, PartitionedLikelihood):  # of one partition, where rounds cost more
        rows = int(rows * likelihood.source.lengths.max() / likelihood.n_rows / 8)
    columns = likelihood.table.columns.values()
    # A sparse matrix's size counts only what it stores.
    return rows * -(-sum(values.size for values in columns) // len(likelihood.table))


def batch_length(size: int, parameters: int) -> int:
    """How many data sets of `size` numbers each to hold at once."""
    return int(np.clip(_BATCH_NUMBERS // (size + 8 * parameters**2), 1, 2000))


def refits(
    draw: Draw, size: int, start: Array, count: int, advance: Callable[..., object]
) -> Iterator[tuple[RowLikelihood, Solutions, list[str]]]:
    """Batches of `count` new data sets of `size` numbers each, their fits, and why any failed.

    A maximum at a bound or on a kink is an estimate all the same, so it is no failure.
    """
    step = batch_length(size, len(start))
    for done in range(0, count, step):
        batch = draw(min(step, count - done))
        if len(start):
            solutions = refit(batch, start, advance)
        else:  # every parameter is fixed
            solutions = Solutions.empty(batch.n_sets, 0)
            advance(batch.n_sets)
        failures = [""] * batch.n_sets
        for index in solutions.errors:
            failures[index] = NOT_CONVERGED
        for index, solution in solutions.special.items():
            kinds = (f.kind for f in solution.findings if f.kind not in (AT_BOUND, NOT_SMOOTH))
            failures[index] = next(kinds, "")
        yield batch, solutions, failures
