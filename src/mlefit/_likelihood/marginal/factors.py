"""Put a likelihood's rows and priors together as one joint density."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from mlefit._backend.elimination import MOST_UPDATES
from mlefit._backend.function import RowFunction
from mlefit._backend.latent_kernels import latent_kernel
from mlefit._base import Array
from mlefit._errors import DataError, ModelError, listing
from mlefit._likelihood.marginal.joint import Factor, Joint
from mlefit._likelihood.reading import COPY, LOOKED_UP
from mlefit._trace.places import OUTSIDE

if TYPE_CHECKING:
    from mlefit._likelihood.marginal.likelihood import MarginalLikelihood


def joint_of(likelihood: MarginalLikelihood) -> Joint:
    (numbers, positions), table = _located(likelihood), likelihood.table
    if not len(positions):
        raise ModelError(f"{likelihood.model.name} reads none of its latent values. Remove them.")
    if len(positions) ** 2 * likelihood.n_rows > MOST_UPDATES:
        raise ModelError(
            f"Each row reads {len(positions):,} latent values, and their square times the rows "
            f"may be at most {MOST_UPDATES:,}. Pick each row's values by an index, as u[group]."
        )
    copies = table.columns.get(COPY, np.zeros(1, dtype=int))
    copies = copies - copies.min()
    columns, count = {**table.columns, LOOKED_UP: numbers}, int(copies.max()) + 1
    reads, rows = positions + copies * likelihood.reading.size, np.arange(likelihood.n_rows)
    data = Factor(latent_kernel(likelihood.function), columns, table.weights, reads, rows)
    priors = list(prior_factors(likelihood, count))
    if likelihood.is_sample and priors:
        ends = np.array([*likelihood.reading.firsts.values(), likelihood.reading.size])
        lasts = np.array([positions[positions < end].max(initial=-1) for end in ends[1:]])
        reached = np.arange(ends[-1]) <= lasts.repeat(np.diff(ends))
        priors = [
            own.take(np.flatnonzero(reached[own.reads % ends[-1]].all(axis=0))) for own in priors
        ]
    return Joint.of([data, *priors], np.tile(likelihood.standard, count))


def _located(likelihood: MarginalLikelihood) -> tuple[Array, Array]:
    """See `Reading.locate`."""
    numbers, positions = likelihood.reading.locate(likelihood.table.columns, likelihood.n_rows)
    if len(rows := np.flatnonzero((positions == OUTSIDE).any(axis=0))):
        names, columns = likelihood.reading.index_columns, likelihood.table.columns
        raise DataError(
            f"Column {listing(map(repr, names))} gives an index outside a latent array in "
            f"{likelihood.table.name_rows(rows)}; the first has "
            f"{listing(f'{name} = {columns[name][rows[0]]}' for name in names)}. Indexes run "
            "from 0 to one less than the length, even in a branch that is not used."
        )
    return numbers, positions


def prior_factors(likelihood: MarginalLikelihood, copies: int = 1) -> Iterator[Factor]:
    """The priors' terms, for so many copies of all the latent values."""
    for prior in likelihood.priors:
        numbers, positions = prior.reading.locate({}, prior.length)
        if (positions == OUTSIDE).any():
            raise ModelError(f"The log_density of {prior.name!r} reads past the array's end.")
        inputs = prior.reading.inputs(moving=True)
        kernel = latent_kernel(
            RowFunction.of(prior.frozen, likelihood.layout.pieces, inputs, False)
        )
        reads = np.hstack([positions + k * likelihood.reading.size for k in range(copies)])
        columns = {LOOKED_UP: np.tile(numbers, (copies, 1))}
        yield Factor(kernel, columns, None, reads, np.arange(reads.shape[1]))
