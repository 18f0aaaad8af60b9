"""The likelihood-ratio and score tests."""

from dataclasses import replace
from itertools import compress

import numpy as np

from mlefit._base import Array, double_precision
from mlefit._display.summary import words
from mlefit._errors import ModelError, listing
from mlefit._inference.comparison import check_comparable, checked_fit
from mlefit._inference.wald_test import Test, chi_square_test, on_edge
from mlefit._problem.problem import Problem
from mlefit._result.covariance import outer_products
from mlefit._result.record import Record
from mlefit._solve.ascent import ascend
from mlefit._solve.solution import AT_BOUND, NO_MAXIMUM, NOT_CONVERGED, NOT_IDENTIFIED, NOT_SMOOTH


def _fixed_on_edge(fit: Record) -> list[str]:
    edge = fit._fixed & ((fit._values == fit._entries.low) | (fit._values == fit._entries.high))
    return [fit.labels[entry] for entry in np.flatnonzero(edge)]


def _irregular(*fits: Record) -> list[str]:
    """Reasons, in the fits themselves, to doubt a likelihood-based test."""
    cautions = []
    if robust := [fit._estimator for fit in fits if fit._estimator.robust]:
        cautions.append(
            f"This test takes the likelihood to be right and ignores the robust covariance "
            f"({robust[0]}). If the model may be wrong, so is the p-value: use wald_test()."
        )
    for fit in fits:
        if any(problem.kind == NOT_CONVERGED for problem in fit.problems) or fit._unbounded:
            raise ModelError(f"{fit.model_name} has no maximum to test from. {fit.problems[0]}")
        for kind in (AT_BOUND, NO_MAXIMUM, NOT_IDENTIFIED, NOT_SMOOTH):
            if labels := [name for p in fit.problems if p.kind == kind for name in p.parameters]:
                place = "on a boundary" if kind in (AT_BOUND, NO_MAXIMUM) else words(kind)
                cautions.append(
                    f"{fit.model_name} is {place} in {listing(labels)}, so the chi-square "
                    "distribution may not hold."
                )
    return cautions


def lr_test(restricted: Record, full: Record) -> Test:
    """Test a model against a larger one that contains it, fitted to the same data."""
    notes = check_comparable([restricted, full], "A likelihood-ratio test")
    df = full.n_parameters - restricted.n_parameters
    statistic = 2 * (full.loglik - restricted.loglik)
    if df < 1:
        raise ModelError(
            f"The full model has {full.n_parameters} free parameters and the restricted one "
            f"{restricted.n_parameters}. Pass the restricted fit first, or use ml.compare for "
            "models that are not nested."
        )
    cautions = _irregular(restricted, full)
    if statistic < -1e-3:
        raise ModelError(
            f"The restricted fit is the higher, by {-statistic / 2:.3g}, so the models are not "
            "nested or the full fit is at a lower maximum. Refit it from the restricted estimates."
        )
    freed = [label for label in _fixed_on_edge(restricted) if label not in _fixed_on_edge(full)]
    bounded = (np.isfinite(full._entries.low) | np.isfinite(full._entries.high)) & ~full._fixed
    if extra := [name for name in compress(full.labels, bounded) if name not in restricted.labels]:
        notes.append(
            f"If the null puts {listing(extra)} on the boundary, as for a variance or a mixture "
            "weight of zero, the chi-square distribution does not hold."
        )
    cautions = on_edge(freed, df) + cautions
    return chi_square_test("Likelihood-ratio test", max(statistic, 0), df, cautions, *notes)


@double_precision
def score_test(restricted: Record) -> Test:
    """Test the values that a fit holds fixed, without fitting the model that frees them.

    It uses the observed information, on the log or logit scale for bounded entries. Where that
    is not positive definite at the null, the outer product of scores stands in, and is named.
    """
    problem = checked_fit(restricted)._live("A score test").problem
    check_comparable([restricted], "A score test")
    layout = replace(problem.layout, fixed=np.full(len(restricted._values), np.nan))
    df = layout.size - problem.size
    if not df:
        raise ModelError("A score test needs a fit in which fixed= states the null hypothesis.")
    cautions = on_edge(_fixed_on_edge(restricted), df) + _irregular(restricted)
    if np.isnan(layout.free(restricted._values)).any():
        if layout.coupled:
            raise ModelError("The null is on the edge of a joint constraint. Use ml.lr_test.")
        layout = layout.unconstrained()
    full, point = problem.with_layout(layout), layout.free(restricted._values)
    peak = ascend(full, point[None], max_iterations=0)[0]
    if not np.isfinite(peak.value + peak.slope.sum()):
        raise ModelError("The score is not finite at the null. Use ml.lr_test.")
    if (peak.strength > 1e-26).all():
        return chi_square_test(
            "Score test (observed information)", float(peak.distance**2), df, cautions
        )
    spread = _score_spread(full, point, peak.basis)
    statistic = float(peak.slope @ np.linalg.solve(spread, peak.slope))
    return chi_square_test("Score test (outer product of scores)", statistic, df, cautions)


def _score_spread(problem: Problem, point: Array, basis: Array) -> Array:
    basis = basis if problem.has_scores else np.zeros_like(basis)
    spread = outer_products(problem, point, basis, 1)
    scale = np.sqrt(spread.diagonal())
    if not scale.all() or np.linalg.eigvalsh(spread / np.outer(scale, scale))[0] < 1e-12:
        raise ModelError(
            "The information is not positive definite at the null, so there is no score test. "
            "Use ml.lr_test."
        )
    return spread
