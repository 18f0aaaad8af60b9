"""Estimate how far an integral over latent values is from the true one."""

from collections.abc import Sequence

import numpy as np

from mlefit._backend.latent_kernels import Bound
from mlefit._base import Array
from mlefit._likelihood.marginal.evaluation import Marginal
from mlefit._likelihood.marginal.integral import Integral
from mlefit._likelihood.marginal.modes import Modes

_DRAWN_VALUES, _FEWEST_DRAWS, _MOST_DRAWS = 8192, 2, 32
_PROBE = 0.02  # conditional standard deviations, for differences of the curvature
_STEP = 0.05  # standard errors
_OTHER_STARTS = (-2.5, 2.5, 0.0, 0.0)  # in units of the values' spread; zero means at random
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
    if all(integral.quadratic for integral in marginal.integrals):
        return np.zeros(basis.shape[1])
    points = point + _STEP * np.r_[np.zeros((1, len(point))), basis.T]
    terms = np.sum([np.concatenate(own) for own in marginal.each(points, _next_term)], axis=0)
    return (terms[1:] - terms[0]) / _STEP


def _second_modes(integral: Integral, bounds: Sequence[Bound], modes: Modes) -> int:
    rng, rivalled = np.random.default_rng(0), np.zeros(integral.count, dtype=bool)
    errors = np.sqrt(modes.factorization.inverse()[:, : integral.size])
    spread = np.where(integral.joint.standard, 1, np.sqrt(np.mean(modes.values**2 + errors**2)))
    for start in _OTHER_STARTS:
        other = integral.modes(bounds, spread[None] * (start or 2 * rng.normal(size=errors.shape)))
        gaps = np.maximum.reduceat(np.abs(other.values - modes.values) / errors, integral.starts, 1)
        level = integral.by_group((other.expansion.gradient * errors) ** 2) < _NEGLIGIBLE**2
        high = other.expansion.heights > modes.expansion.heights + np.log(_NEGLIGIBLE)
        rivalled |= ((gaps > _APART) & level & high)[0]
    return int(rivalled.sum())


def count_second_modes(marginal: Marginal, point: Array) -> int:
    """The groups in which other starts lead to another mode that has mass."""
    if all(integral.quadratic for integral in marginal.integrals):
        return 0
    return sum(marginal.at(point, _second_modes))
