"""Find what makes an integral over latent values differ from the true one, and by how much."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from mlefit._backend.latent_kernels import Bound
from mlefit._base import Array
from mlefit._likelihood.marginal.evaluation import Marginal
from mlefit._likelihood.marginal.integral import Integral
from mlefit._likelihood.marginal.joint import Factor
from mlefit._likelihood.marginal.modes import Modes

_DRAWN_VALUES, _FEWEST_DRAWS, _MOST_DRAWS = 8192, 2, 32
_PROBE = 0.02  # conditional standard deviations, for differences of the curvature
_STEP = 0.05  # standard errors
_OTHER_STARTS = (-2.5, 2.5, 0.0, 0.0)  # in units of the values' spread; zero means at random
_REACH, _HALVINGS, _SHARP = 3.0, 18, 1e-3  # latent values; and a share of a row's steepest slope
_APART, _NEGLIGIBLE = 0.5, 1e-3  # conditional standard deviations, and a share of the mass


def _next_term(integral: Integral, bounds: Sequence[Bound], modes: Modes) -> Array:
    """The term that follows Laplace's in the expansion of the log of the integral.

    It has the fourth derivative and two squares of the third, each contracted with covariances.
    Those are averaged over draws from the normal approximation, which are the same at any point.
    """
    factorization, bowl, rng = modes.factorization, modes.expansion.bowl, np.random.default_rng(0)
    covariance, diagonal = (
        factorization.inverse(),
        np.arange(integral.pattern.length) < integral.size,
    )
    mean_pull = integral.curvature_gradient(bounds, modes, covariance)[0]
    total = np.vecdot(mean_pull, factorization.solve(mean_pull)) / 8
    count = int(np.clip(_DRAWN_VALUES // integral.size, _FEWEST_DRAWS, _MOST_DRAWS))
    for _ in range(count):
        first, second = map(factorization.coloured, rng.normal(size=(2, integral.size)))
        moves = (modes.values + _PROBE * side * first for side in (1, -1))
        ahead, behind = (integral.expand(bounds, values).bowl for values in moves)
        bend = (2 * bowl - ahead - behind) / _PROBE**2
        pull = integral.times((behind - ahead) / (2 * _PROBE), second)
        fourth = np.vecdot(bend * (2 - diagonal), covariance)
        total += (fourth / 8 + np.vecdot(pull, factorization.solve(pull)) / 12) / count
    return np.where(modes.found, total, np.nan)


def laplace_shift(marginal: Marginal, point: Array, basis: Array) -> Array:
    """How far the next term would move a maximum, along each direction of its basis."""
    points = point + _STEP * np.r_[np.zeros((1, len(point))), basis.T]
    terms = np.sum([np.concatenate(own) for own in marginal.each(points, _next_term)], axis=0)
    return (terms[1:] - terms[0]) / _STEP


def _second_modes(integral: Integral, bounds: Sequence[Bound], modes: Modes) -> float:
    rng, farthest = np.random.default_rng(0), 0.0
    errors = np.sqrt(modes.factorization.inverse()[:, : integral.size])
    spread = np.where(integral.joint.standard, 1, np.sqrt(np.mean(modes.values**2 + errors**2)))
    for start in _OTHER_STARTS:
        other = integral.modes(bounds, spread[None] * (start or 2 * rng.normal(size=errors.shape)))
        gaps = np.maximum.reduceat(np.abs(other.values - modes.values) / errors, integral.starts, 1)
        level = integral.by_group((other.expansion.gradient * errors) ** 2) < _NEGLIGIBLE**2
        high = other.expansion.heights > modes.expansion.heights + np.log(_NEGLIGIBLE)
        farthest = gaps[(gaps > _APART) & level & high].max(initial=farthest)
    return farthest


def farthest_second_mode(marginal: Marginal, point: Array) -> float:
    """In conditional standard deviations, of those with mass that other starts lead to; or 0."""
    return max(marginal.at(point, _second_modes))


def share_with_kinks(integral: Integral, point: Array, fixed: Array) -> float:
    """The share of a factor's rows that have a kink or a step near zero, at most.

    The stretch on which a cubic fits worst is halved again and again, until only those still show.
    """
    shares = [0.0]
    for factor, bound in zip(integral.joint.factors, integral.bind(point[None], fixed)):
        if factor.kernel.branches:
            lines = np.random.default_rng(0).uniform(0.5, 1, (1, *factor.reads.shape))
            ends = np.array([[-_REACH], [_REACH]]).repeat(len(factor.rows), axis=1)
            at = partial(_along_lines, factor, bound, lines)
            found = np.array([at(end) for end in ends])
            steepest = np.abs(found[:, 1]).max(axis=0) + np.abs(found[:, 0]).max(axis=0) / 1e3
            for _ in range(_HALVINGS):
                middle, length = at(place := ends.mean(axis=0)), (ends[1] - ends[0]) / 2
                misfits = _misfit(found[0], middle, length), _misfit(middle, found[1], length)
                side, rows = 1 * (misfits[0] > misfits[1]), np.arange(len(place))
                ends[side, rows], found[side, :, rows] = place, middle.T
            shares.append(np.mean(np.maximum(*misfits) > _SHARP * steepest))
    return max(shares)


def _along_lines(factor: Factor, bound: Bound, lines: Array, places: Array) -> Array:
    """Each row's log-density, with its first two derivatives along the row's line."""
    (found,), count, (a, b) = (
        bound.curvature(lines * places),
        len(factor.reads),
        factor.kernel.pairs,
    )
    weights = lines[0, a] * lines[0, b] * (1 + (a != b))[:, None]
    slope, bend = (
        (lines[0] * found[1 : 1 + count]).sum(axis=0),
        (weights * found[1 + count :]).sum(axis=0),
    )
    return np.array([found[0], slope, bend])


def _misfit(first: Array, last: Array, length: Array) -> Array:
    """In the slope, which a kink leaves in any short stretch."""
    rises, means = last - first, (first + last) / 2
    in_value = rises[0] / length - means[1] + length * rises[2] / 12
    return np.abs(in_value) + np.abs(rises[1] - length * means[2])
