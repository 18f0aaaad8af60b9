"""Compare fits to the same data."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._display.report import Displayed, Report, to_error
from mlefit._display.summary import words
from mlefit._errors import DataError, ModelError, listing
from mlefit._result.record import Record
from mlefit._solve.solution import NOT_CONVERGED


def checked_fit(candidate: Any) -> Record:
    """The fit, or an error for anything else."""
    if not isinstance(candidate, Record):
        raise ModelError(f"Expected the result of ml.fit; got {type(candidate).__name__}.")
    return candidate


def check_comparable(fits: Sequence[Any], purpose: str) -> list[str]:
    """Refuse fits whose likelihoods cannot be compared; return remarks on those that can."""
    if any(checked_fit(fit)._sampling for fit in fits):
        raise ModelError(
            f"{purpose} needs a likelihood, which sampling weights do not give. Use wald_test()."
        )
    first, remarks = fits[0], []
    for other in fits[1:]:
        ours, theirs = first._digests, other._digests
        response, their_response = next(iter(ours)), next(iter(theirs))
        changed = [
            k for k, v in ours.items() if v[0] == "1" and theirs.get(k, v) not in ours.values()
        ]
        same_response = ours[response] in theirs.values()
        same_response &= theirs[their_response] in ours.values()
        # Beside a response known by its name, a changed column is a different predictor.
        predictors_only = response == their_response == "y"
        if first.n_observations != other.n_observations:
            reason = f"{first.n_observations:,} and {other.n_observations:,} observations"
        elif not same_response or (changed and not predictors_only):
            reason = f"different values or weights in {listing(map(repr, changed or [response]))}"
        else:
            remarks += [f"Column {name!r} differs between the fits." for name in changed]
            continue
        raise DataError(
            f"{purpose} needs fits to the same data, but {first.model_name} and "
            f"{other.model_name} have {reason}. Fit both to the same rows; if rows were dropped "
            "as missing, drop them from both."
        )
    return list(dict.fromkeys(remarks))


def _criteria(fits: Sequence[Record]) -> Array:
    """AIC, AICc and BIC by fit. A spike's height is an accident of rounding, and gives none."""
    criteria = np.full((3, len(fits)), np.nan)
    for position, fit in enumerate(fits):
        if fit._unbounded or any(problem.kind == NOT_CONVERGED for problem in fit.problems):
            continue
        k, spare = fit.n_parameters, fit.n_observations - fit.n_parameters - 1
        correction = 2 * k * (k + 1) / spare if spare > 0 else np.nan
        criteria[:, position] = fit.aic, fit.aic + correction, fit.bic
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

    @classmethod
    def of(cls, named: Sequence[tuple[str, Record]], criterion: str) -> "Comparison":
        fits = [fit for _, fit in named]
        notes = check_comparable(fits, "A comparison")
        seen: Counter[str] = Counter()
        names = []
        for name, _ in named:
            seen[name] += 1
            names.append(f"{name} ({seen[name]})" if seen[name] > 1 else name)
        notes += [
            f"{name}: {listing(words(problem.kind) for problem in fit.problems)}."
            for name, fit in zip(names, fits)
            if fit.problems
        ]
        if any(fit._estimator.robust for fit in fits):
            notes.append("The criteria take the likelihood to be right, whatever the covariance.")

        criteria = _criteria(fits)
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
        return cls(criterion, *ranked, aic, aicc, bic, differences, weights, tuple(notes))

    @property
    def best(self) -> Any:
        return self.fits[0]

    def _columns(self) -> Mapping[str, Any]:
        return {
            "model": self.names,
            "n_parameters": [fit.n_parameters for fit in self.fits],
            "loglik": [fit.loglik for fit in self.fits],
            "aic": self.aic,
            "aicc": self.aicc,
            "bic": self.bic,
            "difference": self.differences,
            "weight": self.weights,
        }

    def _report(self) -> Report:
        rows = [
            [name, str(k), *(to_error(x, 0.1) for x in figures), to_error(weight, 0.01)]
            for name, k, *figures, weight in zip(*self._columns().values())
        ]
        criterion = self.criterion.upper().replace("CC", "Cc")
        header = ["", "k", "Log-lik.", "AIC", "AICc", "BIC", "Diff.", "Weight"]
        return Report(f"Models ranked by {criterion}", "", (), header, rows, self.notes)
