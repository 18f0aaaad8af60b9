"""Compare fits to the same data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._display.report import Displayed, Report, numbered, to_error
from mlefit._display.summary import words
from mlefit._errors import ModelError, listing
from mlefit._inference.comparison.comparability import comparable_logliks
from mlefit._inference.comparison.footing import footing_of
from mlefit._result.record import Record
from mlefit._verdict.solution import NOT_CONVERGED

DEPENDENT_ROWS = ("cluster", "hac")  # the covariances that say so


def _penalties(fits: Sequence[Record]) -> tuple[Array, list[str]]:
    """The number of parameters that each fit pays for, and a note if the covariance bears on it.

    Among dependent rows a parameter gains more by chance, as the composite-likelihood criterion
    allows for. Its estimate can fall to zero with few clusters, so it only ever adds.
    """
    counts = np.array([fit.n_parameters for fit in fits], dtype=float)
    footings = [footing_of(fit) for fit in fits if fit.covariance_kind in DEPENDENT_ROWS]
    inflations = [max(footing.inflation, 0) for footing in footings if footing]
    if len(inflations) == len(fits):
        counts += inflations
        return counts, [
            "The rows are dependent, so each penalty counts the trace of the robust covariance "
            "times the information, where that is more than k."
        ]
    robust = any(fit._estimator.robust for fit in fits)
    return counts, [
        "The criteria take the likelihood to be right, whatever the covariance."
    ] * robust


def _criteria(fits: Sequence[Record], logliks: Array, penalties: Array) -> Array:
    """AIC, AICc and BIC by fit. A spike's height is an accident of rounding, and gives none."""
    criteria = np.full((3, len(fits)), np.nan)
    for position, (fit, loglik, k) in enumerate(zip(fits, logliks, penalties)):
        if fit._unbounded or any(problem.kind == NOT_CONVERGED for problem in fit.problems):
            continue
        aic, spare = 2 * k - 2 * loglik, fit.n_observations - k - 1
        correction = 2 * k * (k + 1) / spare if spare > 0 else np.nan
        criteria[:, position] = (
            aic,
            aic + correction,
            aic + k * (np.log(max(fit.n_observations, 1)) - 2),
        )
    return criteria


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Displayed):
    """Fits ranked by an information criterion, best first. Every array is in that order."""

    criterion: str
    names: tuple[str, ...]
    fits: tuple[Any, ...]
    aic: Array
    aicc: Array
    bic: Array
    differences: Array
    weights: Array
    notes: tuple[str, ...]
    _logliks: Array  # with any missing constants put back

    @classmethod
    def of(cls, named: Sequence[tuple[str, Record]], criterion: str) -> "Comparison":
        fits = [fit for _, fit in named]
        names = numbered(name for name, _ in named)
        logliks, notes = comparable_logliks(fits, names, "A comparison")
        notes += [
            f"{name}: {listing(words(problem.kind) for problem in fit.problems)}."
            for name, fit in zip(names, fits)
            if fit.problems
        ]
        penalties, remarks = _penalties(fits)
        notes += remarks

        criteria = _criteria(fits, logliks, penalties)
        scores = criteria[("aic", "aicc", "bic").index(criterion)]
        if np.isnan(scores).all():
            raise ModelError(
                f"No fit has a value of {criterion} to rank by: each lacks a maximum, or has too "
                f"few observations for it. {' '.join(notes)}".rstrip()
            )
        order = np.argsort(scores, kind="stable")
        differences = scores[order] - scores[order[0]]
        weights = np.exp(-differences / 2) / np.nansum(np.exp(-differences / 2))
        ranked = tuple(names[i] for i in order), tuple(fits[i] for i in order)
        aic, aicc, bic = criteria[:, order]
        figures = aic, aicc, bic, differences, weights
        return cls(criterion, *ranked, *figures, tuple(notes), logliks[order])

    @property
    def best(self) -> Any:
        return self.fits[0]

    def _columns(self) -> Mapping[str, Any]:
        return {
            "model": self.names,
            "n_parameters": [fit.n_parameters for fit in self.fits],
            "loglik": self._logliks,
            "aic": self.aic,
            "aicc": self.aicc,
            "bic": self.bic,
            "difference": self.differences,
            "weight": self.weights,
        }

    def _report(self) -> Report:
        rows = [
            [name, str(round(k, 2)), *(to_error(x, 0.1) for x in figures), to_error(weight, 0.01)]
            for name, k, *figures, weight in zip(*self._columns().values())
        ]
        criterion = self.criterion.upper().replace("CC", "Cc")
        header = ["", "k", "Log-lik.", "AIC", "AICc", "BIC", "Diff.", "Weight"]
        return Report(f"Models ranked by {criterion}", "", (), header, rows, self.notes)
