"""Save work by the data's own structure: rows that repeat, and rows that branch alike."""

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache

import numpy as np

from mlefit._base import Array
from mlefit._data.sparse import Matrix, same_values

Columns = Mapping[str, Matrix]

_FEWEST_MERGED = 16
_MOST_PATTERNS = 8


@lru_cache(maxsize=64)
def _mixer(width: int, position: int) -> Array:
    return np.random.default_rng(position).uniform(1, 2, width)


def _keys(columns: Columns, rows: slice) -> Array:
    """A number for each row, which rows that differ are most unlikely to share."""
    keys = 0
    for position, values in enumerate(columns.values()):
        own, width = values[rows], math.prod(values.shape[1:])
        mixer = _mixer(width, position)
        keys = keys + (own * mixer[0] if own.ndim == 1 else own.reshape(-1, width) @ mixer)
    return np.asarray(keys)


def merged(columns: Columns, weights: Array | None, count: int) -> tuple[Columns, Array | None]:
    """Each distinct row once with its total weight, if that leaves at most half of the rows."""
    if count < _FEWEST_MERGED or not columns:
        return columns, weights
    # As with birthdays, a sample of about the root of the rows shows whether repeats are common.
    sample = np.sort(_keys(columns, slice(None, None, max(1, math.isqrt(count) // 8))))
    if np.count_nonzero(sample[1:] == sample[:-1]) < min(40, len(sample) / 4):
        return columns, weights
    distinct, codes = np.unique(_keys(columns, slice(None)), return_inverse=True)
    if 2 * len(distinct) > count:
        return columns, weights
    chosen = np.empty(len(distinct), dtype=int)
    chosen[codes] = np.arange(count)
    kept = {name: values[chosen] for name, values in columns.items()}
    if not all(same_values(kept[name][codes], values) for name, values in columns.items()):
        return columns, weights
    return kept, np.bincount(codes, weights).astype(float)


def outcomes(tests: list[Array]) -> tuple[bool | None, ...]:
    """For each test, the outcome in all rows, or None if they differ."""
    passes = [int(np.count_nonzero(test)) for test in tests]
    return tuple(None if 0 < n < test.size else n > 0 for n, test in zip(passes, tests))


def patterns(tests: list[Array], fewest: int) -> Iterator[tuple[tuple[bool | None, ...], Array]]:
    """The rows with each pattern of outcomes, if there are few, with `fewest` rows to each."""
    mixed = [test for test, outcome in zip(tests, outcomes(tests)) if outcome is None]
    if not 0 < len(mixed) < 16 or len(mixed[0]) < 2 * fewest:
        return
    codes = sum(test.astype(np.uint16) << k for k, test in enumerate(mixed))
    present = np.flatnonzero(np.bincount(codes))
    if len(present) <= min(_MOST_PATTERNS, len(mixed[0]) / fewest):
        for code in present:
            rows = np.flatnonzero(codes == code)
            yield tuple(bool(test[rows[0]] if test.ndim else test) for test in tests), rows
