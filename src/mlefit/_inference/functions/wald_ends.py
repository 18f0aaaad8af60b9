"""The Wald interval of any function of the parameters, whichever call asks for it.

Its ends are the function's values so many standard errors along its steepest direction, which for
a link is the link's own interval, and which cannot leave the function's range. A difference, or
anything else that may change sign and is no link, has no scale but its own, and is symmetric.
"""

from itertools import pairwise

import numpy as np

from mlefit._base import Array
from mlefit._inference.functions.delta import Delta, Linearized
from mlefit._result.wald import t_quantile, wald_interval

Range = tuple[float, float]

ANY: Range = -np.inf, np.inf
_FAR = 30  # times the distance at which a quantity's tangent reaches zero
_HALVINGS = 30
_SAME = 1e-7  # of a standard error


def figures(delta: Delta, linear: Linearized, level: float, span: Range = ANY) -> tuple[Array, ...]:
    """The estimates, errors, two ends and degrees of freedom."""
    errors, df = errors_and_df(delta, linear)
    return linear.values, errors, *wald_ends(delta, linear, errors, df, level, span), df


def errors_and_df(delta: Delta, linear: Linearized) -> tuple[Array, Array]:
    errors, gradients = delta.errors(linear)
    return errors, np.full(1, np.inf) if gradients is None else delta.fit._df_of(gradients, errors)


def wald_ends(
    delta: Delta, linear: Linearized, errors: Array, df: Array, level: float, span: Range = ANY
) -> tuple[Array, Array]:
    """The values are known to lie in the `span`, which holds one that turns round on the way."""
    values, reach = linear.values, np.where(errors > 0, t_quantile(level, df), 0.0)
    below, above = (_outwards(linear, sign * reach, errors) for sign in (-1, 1))
    path = [*below[::-1], values, *above]
    followed, slack = np.isfinite(errors), -4 * np.spacing(np.abs(values))
    for before, after in pairwise(path):
        followed &= after - before >= slack
    if span[0] < 0:
        followed &= ~_has_no_scale(delta, linear, errors)
    low, high = path[0], path[-1]
    if not (followed & (errors > 0)).all():
        plain = wald_interval(values, errors, df, level, *span)
        low, high = (np.where(followed & (errors > 0), *ends) for ends in zip((low, high), plain))
    return _as_entries(delta, values, errors, level, low, high)


def _outwards(linear: Linearized, distances: Array, errors: Array) -> tuple[Array, Array]:
    """The values half way and all the way, or else as far as the function has any."""
    end = linear.moved(distances)
    if (lost := np.isnan(end) & (errors > 0)).any():
        inner, outer = distances * ~lost, distances
        for _ in range(_HALVINGS):
            inside = ~np.isnan(linear.moved(middle := (inner + outer) / 2))
            inner, outer = np.where(inside, middle, inner), np.where(inside, outer, middle)
        end, before = linear.moved(distances := inner), linear.moved(inner * (1 - 1e-6))
        end = np.where(
            lost & (np.abs(end - before) > 0.1 * errors), inner * np.inf, end
        )  # as a log
    return linear.moved(distances / 2), end


def _has_no_scale(delta: Delta, linear: Linearized, errors: Array) -> Array:
    """Which quantities can change sign, and depend on more than one linear predictor."""
    values, known = linear.values, errors > 0
    far = linear.moved(np.where(known, -_FAR * values / errors, 0.0))
    if (lost := known & np.isnan(far)).any():  # as an integral is, at absurd parameters
        far = np.where(lost, linear.moved(np.where(lost, -2 * values / errors, 0.0)), far)
    if not (crossing := (far / values < -_SAME) | (known & (values == 0))).any():
        return crossing
    step = np.cos(np.arange(1.0, delta.root.shape[1] + 1)) / np.sqrt(delta.root.shape[1])
    distances = np.where(known, linear.along((delta.root @ step)[:, None])[:, 0] / errors, 0.0)
    gaps = np.abs(linear.at(delta.stepped(step)) - linear.moved(distances))
    return crossing & ~(gaps <= _SAME * errors)


def _as_entries(
    delta: Delta, values: Array, errors: Array, level: float, low: Array, high: Array
) -> tuple[Array, Array]:
    """A quantity that is an entry of a joint constraint has that entry's own interval."""
    fit = delta.fit
    if fit._source is None or not fit._source.likelihood.layout.coupled:
        return low, high
    if not len(entries := np.flatnonzero(fit._errors > 0)):
        return low, high
    entries = entries[np.argsort(fit._values[entries])]
    at = entries.take(np.searchsorted(fit._values[entries], values - _SAME * errors), mode="clip")
    same = np.abs(values - fit._values[at]) + np.abs(errors - fit._errors[at]) < _SAME * errors
    own = fit._wald(level)
    return np.where(same, own[0][at], low), np.where(same, own[1][at], high)
