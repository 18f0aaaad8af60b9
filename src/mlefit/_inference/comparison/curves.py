"""A fitted log-density as a function of one column, in a few rows that stand for all."""

from dataclasses import replace

import numpy as np

from mlefit._base import Array
from mlefit._inference.comparison.observations import interval_ends
from mlefit._likelihood.rows import RowLikelihood
from mlefit._trace.jaxprs import equations

SAME_MASS = 1e-6

_SPREAD_ROWS = 4
_MOST_COLUMNS = 6
_SAMPLED_VALUES = 2048
_ROWS_AT_ONCE, _NUMBERS_AT_ONCE = 2**14, 2**22
_FAR = 1e150
_LOOP_REACH = 30  # times the largest value in the data


class Curves:
    """It evaluates the fit's own frozen density. Under censoring, that of a row known to be exact.

    `exact` holds the positions of the rows that are not censored.
    """

    def __init__(self, likelihood: RowLikelihood, column: str, exact: Array) -> None:
        self.likelihood, self.column = likelihood, column
        model, columns = likelihood.model, likelihood.table.columns
        self.indexes = likelihood.density.types[column] != columns[column].dtype.name
        latent = model.uncensored or model
        own = (*latent.columns, *latent.optional_columns)
        others = [name for name in columns if name in own and name != column]
        self.others = [name for name in others if columns[name].ndim == 1][:_MOST_COLUMNS]
        self.varies = bool(others)
        # The upper end of an exact row's interval must move with its lower end.
        self._moving = [column] + [
            name
            for name in columns
            if name not in own
            and columns[name].ndim == 1
            and np.allclose(columns[name][exact], columns[column][exact], 1e-9, 0)
        ]
        observed = columns[column][exact]
        self.least, self.most = float(observed.min()), float(observed.max())
        self.whole = not (observed % 1).any()
        self.sample = np.unique(observed[:: 1 + len(observed) // _SAMPLED_VALUES])
        # A loop may run once for each unit of the response, and so for ever at a far one.
        loops = any(
            e.primitive.name == "while"
            for e in equations(likelihood.density.frozen.jaxpr, ready=True)
        )
        self.reach = _LOOP_REACH * (1 + np.abs(observed).max()) if loops else np.inf
        # The extremes of each column bring in rare kinds of row.
        chosen = [exact[np.linspace(0, len(exact) - 1, _SPREAD_ROWS if others else 1).astype(int)]]
        for name in [column, *self.others] if others else []:
            chosen.append(exact[[columns[name][exact].argmin(), columns[name][exact].argmax()]])
        rows = np.unique(np.concatenate(chosen))
        self.table = replace(likelihood.table.take(rows), weights=None, groups=None, positions=None)
        self.observed = self.table.columns[column]

    def __call__(self, point: Array, values: Array, rows: Array) -> Array:
        """The log-density at each row of `values`, in the corresponding one of the `rows`."""
        logs, censored = self._evaluate(point, values, rows)
        if self.likelihood.model.uncensored is None:
            return logs
        count = len(self.observed)
        ends, is_tail = self._evaluate(point, np.tile([-_FAR, _FAR], (count, 1)), np.arange(count))
        log_exact = np.log1p(-np.where(is_tail, np.exp(ends), 0).sum(axis=1))
        return np.where(censored, -np.inf, logs - log_exact[rows, None])

    def at(self, point: Array, values: Array) -> Array:
        """The log-density of every row at the same values, or each at its own row of them."""
        count = len(self.observed)
        return self(point, np.broadcast_to(values, (count, values.shape[-1])), np.arange(count))

    def are_tails(self, point: Array) -> Array:
        """Which rows run from one to zero, as the probability of a censored row does."""
        lowest, zero, highest = np.exp(self.at(point, np.array([-_FAR, 0.0, _FAR]))).T
        one = [np.abs(end - 1) < SAME_MASS for end in (lowest, zero, highest)]
        return ((one[0] | one[1]) & ~(highest > SAME_MASS)) | (one[2] & ~(lowest > SAME_MASS))

    def _evaluate(self, point: Array, values: Array, rows: Array) -> tuple[Array, Array]:
        """The log-densities, and which of the values would be recorded as censored."""
        model, owners = self.likelihood.model, rows.repeat(values.shape[1])
        flat = values.ravel().clip(-self.reach, self.reach)
        logs, censored = np.empty(len(flat)), np.zeros(len(flat), dtype=bool)
        length = int(np.clip(_NUMBERS_AT_ONCE // self.table.width, 1, _ROWS_AT_ONCE))
        for start in range(0, len(flat), length):
            at = slice(start, start + length)
            table = self.table.take(owners[at])
            columns = {**table.columns, **dict.fromkeys(self._moving, flat[at])}
            logs[at] = self.likelihood.on(replace(table, columns=columns)).contributions(point)
            if model.uncensored is not None:
                censored[at] = np.not_equal(*interval_ends(model, columns))
        logs[~censored & (np.abs(flat) >= self.reach)] = -np.inf
        return logs.reshape(values.shape), censored.reshape(values.shape)
