"""Hessians from differences of exact gradients, with steps that suit any units and condition."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mlefit._base import EPSILON, Array

_STEP = 3e-6  # forward: in logs, or else in units, which are conditional standard errors
_STEP_ALONG, _LOG_STEP_ALONG = 1e-3, 2e-5  # central: in standard errors, and at most in logs
_TOLERATED, _MOST_TRIES = 30.0, 4  # a factor by which a unit may have been misjudged
_WEAK, _WEAKEST = 1e-3, 1e-8  # eigenvalues of a unit-diagonal Hessian
_NOISE = 30 * EPSILON  # in a gradient, in units, for each root of a row


class Differences(NamedTuple):
    gradients: Callable[[Array], Array]
    logarithmic: Array
    n_rows: int

    def hessians(self, points: Array, at: Array, units: Array) -> tuple[Array, Array]:
        """Given the gradients `at` the points, and a guess at the units. With a better guess."""
        bends, units = self._by_coordinate(points, at, units)
        bends = (bends + bends.mT) / 2
        scale = np.sqrt(np.abs(bends.diagonal(axis1=1, axis2=2)))[:, None]
        scale[~(scale > 0)] = 1
        scaled = bends / scale / scale.mT
        sound = np.isfinite(scaled).all(axis=(1, 2))
        values, vectors = np.linalg.eigh(np.where(sound[:, None, None], scaled, np.eye(len(units))))
        # Those differences are too rough for a weak direction, which gets one of its own.
        owners, weak = np.nonzero(np.abs(values) < _WEAK)
        if len(owners):
            own, lengths = (
                scale[owners, 0],
                np.abs(values[owners, weak]).clip(_WEAKEST)[:, None] ** 0.5,
            )
            moves = vectors[owners, :, weak] / own / lengths
            found = self.along(points[owners], moves, 1 / own) * lengths / own
            turned, chosen = vectors.mT @ scaled @ vectors, np.isfinite(found).all(axis=1)
            owners, weak, found = owners[chosen], weak[chosen], found[chosen]
            turned[owners, weak] = turned[owners, :, weak] = (found[:, None] @ vectors[owners])[
                :, 0
            ]
            bends[owners] = (vectors @ (turned + turned.mT) @ vectors.mT * scale * scale.mT / 2)[
                owners
            ]
        return bends, units

    def along(self, points: Array, moves: Array, units: Array) -> Array:
        """The Hessian at each point times its move, or zero if that is only rounding."""
        logs = np.abs(moves * self.logarithmic).max(axis=1, keepdims=True)
        shares = np.minimum(_STEP_ALONG, _LOG_STEP_ALONG / logs)
        ahead, behind = np.split(
            self.gradients(np.r_[points + shares * moves, points - shares * moves]), 2
        )
        noise = _NOISE * np.sqrt(self.n_rows) * np.linalg.norm(moves / units, axis=1)
        flat = np.abs(np.vecdot(ahead - behind, moves)) < noise
        return np.where(flat[:, None], 0, ahead - behind) / (2 * shares)

    def _by_coordinate(self, points: Array, at: Array, guess: Array) -> tuple[Array, Array]:
        """A step that turns out to be of the wrong size for its curvature is taken again."""
        bends, units = np.empty((*points.shape, len(guess))), np.tile(guess, (len(points), 1))
        owners, columns = np.indices(units.shape).reshape(2, -1)
        for _ in range(_MOST_TRIES):
            here, moved, is_log = points[owners, columns], points[owners], self.logarithmic[columns]
            steps = _STEP * np.where(is_log, 1, units[owners, columns])
            steps = (here + np.maximum(steps, 1e3 * np.spacing(np.abs(here)))) - here
            moved[np.arange(len(moved)), columns] += steps
            bends[owners, columns] = (self.gradients(moved) - at[owners]) / steps[:, None]
            change = 1 / np.sqrt(np.abs(bends[owners, columns, columns])) / units[owners, columns]
            units[owners, columns] *= np.nan_to_num(change, nan=0).clip(1e-6, 1e4)
            again = ~is_log & ~((change < _TOLERATED) & (change > 1 / _TOLERATED))
            if not len(owners := owners[again]):
                break
            columns = columns[again]
        return bends, np.minimum(units[0], np.where(self.logarithmic, 1, 1e100)).clip(1e-100)
