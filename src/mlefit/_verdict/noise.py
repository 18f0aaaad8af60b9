"""Measure the rounding error in a log-likelihood."""

from functools import lru_cache

import numpy as np

from mlefit._base import EPSILON, Array
from mlefit._likelihood.lockstep import batched
from mlefit._likelihood.protocol import Likelihood

UNRESOLVED = 0.1  # rounding that moves the log-likelihood by this much leaves nothing to measure
_BESIDE = 1 + 1e-11 * np.arange(3)[:, None]  # points that are alike but for how they round


def sets_or_first(sets: Array | None, count: int) -> Array:
    """The data set of each point, where there may be only one."""
    return np.zeros(count, dtype=int) if sets is None else sets


@lru_cache(maxsize=16)
def _last_digits(size: int) -> Array:
    signs = np.where(np.random.default_rng(0).random((3, size)) < 0.5, -1, 1) * [[1], [2], [3]]
    return np.concatenate([signs, -signs])


@batched
def rounding(likelihood: Likelihood, points: Array, sets: Array | None, value: Array) -> Array:
    """How far the log-likelihood moves when the last digits of the parameters do."""
    count, size = points.shape
    sets = sets_or_first(sets, count)
    unit = np.spacing(np.maximum(np.abs(points), likelihood.layout.logarithmic))
    nudged = points[:, None] + _last_digits(size) * unit[:, None]
    values = likelihood.values(nudged.reshape(6 * count, size), sets.repeat(6)).reshape(count, 6)
    changes = np.where(np.isfinite(values), np.abs(values - value[:, None]), 0)
    return np.maximum(changes.max(axis=1), 4 * EPSILON * (1 + np.abs(value)))


@batched
def total_noise(likelihood: Likelihood, points: Array, sets: Array | None = None) -> Array:
    """The rounding error, from the parameters or within the formula."""
    count, size = points.shape
    sets, values = sets_or_first(sets, count), likelihood.values(points, sets)
    beside = (points[:, None] * _BESIDE).reshape(count * len(_BESIDE), size)
    errors = likelihood.formula_error(beside, sets.repeat(len(_BESIDE))).reshape(
        count, len(_BESIDE)
    )
    noise = np.maximum(rounding(likelihood, points, sets, values), errors.max(axis=1))
    return np.where(np.isfinite(values), noise, np.inf)
