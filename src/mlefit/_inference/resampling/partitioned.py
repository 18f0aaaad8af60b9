"""New data sets from Dask partitions. Each partition makes its own rows of them, from a seed."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from mlefit._base import Array, members
from mlefit._errors import DataError
from mlefit._inference.resampling.resampling import Draw, counted, picks, repeats
from mlefit._inference.resampling.simulation import model_draws
from mlefit._likelihood.partitioned import PartitionedLikelihood, Redrawn
from mlefit._likelihood.rows import RowLikelihood

Units = dict[Hashable, tuple[Any, int]]  # the stratum of each, and its number of observations


def partition_draws(
    likelihood: PartitionedLikelihood, kind: str, point: Array, rng: np.random.Generator
) -> Draw:
    """Of "rows", "clusters" or the "parametric" kind, with the distribution that memory gives."""
    model = likelihood.model
    make: Callable[..., RowLikelihood]
    if kind == "parametric":
        if model.is_extended or getattr(model.response_interval, "event", None):
            likelihood.need_memory(f"Simulating {model.name}")
        make = partial(_simulated, point)
    else:
        each = likelihood.map(_clusters if kind == "clusters" else _cells)
        if len(units := {k: v for own in each for k, v in own.items()}) < 1 + (kind == "clusters"):
            raise DataError("Every row has the same cluster label. Resampling needs many.")
        strata, sizes = zip(*units.values())
        order = {label: index for index, label in enumerate(dict.fromkeys(strata))}
        codes = np.array([order[label] for label in strata]) if likelihood.has_strata else None
        places = {label: index for index, label in enumerate(units)}
        make = partial(_resampled, kind == "clusters", places, np.array(sizes), codes)
    return lambda count: Redrawn(likelihood, partial(make, int(rng.integers(2**63)), count), count)


def _own_generator(seed: int, part: RowLikelihood) -> np.random.Generator:
    return np.random.default_rng([seed, *part.table.place.encode()])


def _simulated(point: Array, seed: int, count: int, part: RowLikelihood) -> RowLikelihood:
    return model_draws(part, point, _own_generator(seed, part), "The parametric bootstrap")(count)


def _clusters(part: RowLikelihood) -> Units:
    labels = (part.table.group_levels[code] for code in np.unique(np.asarray(part.table.groups)))
    return {label: (label[0] if part.has_strata else None, 1) for label in labels}


def _rows_by_cell(part: RowLikelihood) -> dict[Any, Array]:
    """A cell is the rows of one stratum in one partition."""
    table = part.table
    if table.strata is None:
        return {(table.place, None): np.arange(len(table))}
    return {
        (table.place, table.strata_levels[table.strata[own[0]]]): own
        for own in members(table.strata)
    }


def _cells(part: RowLikelihood) -> Units:
    frequencies = repeats(part.table)[0]
    return {cell: (cell[1], frequencies[own].sum()) for cell, own in _rows_by_cell(part).items()}


def _resampled(
    by_cluster: bool,
    places: dict[Hashable, int],
    sizes: Array,
    strata: Array | None,
    seed: int,
    count: int,
    part: RowLikelihood,
) -> RowLikelihood:
    """Every partition makes the same draw of units, and deals its cells' picks to their rows."""
    table, (drawn, worth) = part.table, picks(np.random.default_rng(seed), sizes, strata, count)
    if by_cluster:
        units = np.array([places.get(label, 0) for label in table.group_levels])[table.groups]
        return counted(part, table, drawn[:, units], table.row_weights * worth[units])
    (frequencies, weights), rng = repeats(table), _own_generator(seed, part)
    if part.model.is_extended:  # the number of events varies too
        return counted(part, table, rng.poisson(frequencies, (count, len(table))), weights)
    counts = np.zeros((count, len(table)))
    for cell, own in _rows_by_cell(part).items():
        at, shares = places[cell], frequencies[own] / frequencies[own].sum()
        counts[:, own] = rng.multinomial(drawn[:, at], shares) * worth[at]
    return counted(part, table, counts, weights)
