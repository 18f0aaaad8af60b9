"""The likelihood-ratio, Wald and score tests."""

from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from mlefit._base import Array, double_precision
from mlefit._display.report import Displayed, Report
from mlefit._display.summary import words
from mlefit._errors import ModelError, listing, warn
from mlefit._inference.comparison import check_comparable, checked_fit
from mlefit._inference.derived import Derived
from mlefit._problem.problem import Problem
from mlefit._result.covariance import outer_products
from mlefit._result.record import Record, row_lengths
from mlefit._solve.ascent import ascend
from mlefit._solve.solution import AT_BOUND, NO_MAXIMUM, NOT_CONVERGED, NOT_IDENTIFIED, NOT_SMOOTH


@dataclass(frozen=True, repr=False)
class Test(Displayed):
    """A statistic, its degrees of freedom, and its chi-square p-value.

    `notes` says when that reference distribution is, or may be, the wrong one.
    """

    name: str
    statistic: float
    df: int
    p_value: float
    notes: tuple[str, ...] = ()

    def _report(self) -> Report:
        row = ["chi-square", f"{self.statistic:.5g}", str(self.df), f"{self.p_value:.3g}"]
        return Report(self.name, "", self.notes, ["", "Statistic", "df", "p-value"], [row])

    def _columns(self) -> dict[str, Any]:
        shown = ("statistic", "df", "p_value")
        return {"test": [self.name], **{name: [getattr(self, name)] for name in shown}}


def _test(name: str, statistic: float, df: int, cautions: list[str], *notes: str) -> Test:
    from scipy.special import chdtrc  # slow to import

    if cautions:
        warn(" ".join(cautions))
    return Test(name, float(statistic), df, float(chdtrc(df, statistic)), (*cautions, *notes))


def _on_edge(labels: list[str], df: int) -> list[str]:
    if not labels:
        return []
    remedy = "With one restriction, halve it." if df == 1 else "Use a parametric bootstrap."
    return [
        f"The null lies on the boundary in {listing(labels)}, so the chi-square distribution does "
        f"not hold and the p-value is too large. {remedy}"
    ]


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
    cautions = _on_edge(freed, df) + cautions
    return _test("Likelihood-ratio test", max(statistic, 0), df, cautions, *notes)


def wald_test(fit: Record, function: Any) -> Test:
    """Test that a function of the estimates is zero."""
    derived = Derived.of(fit, function)
    errors = row_lengths(derived._root)
    if np.isnan(errors).any():
        raise ModelError(
            "The function has no standard error: it has no slope at the estimates, or involves "
            "a parameter that has a problem. Use ml.lr_test. "
            + " ".join(problem.message for problem in fit.problems)
        )
    scaled = np.nan_to_num(derived._root / errors[:, None])
    left, singular, right = np.linalg.svd(scaled, full_matrices=False)
    if len(singular) < len(errors) or singular[-1] < 1e-12:
        raise ModelError(
            "The restrictions have a singular covariance: one repeats the others, depends on no "
            "free parameter, or there are more of them than clusters. Remove it."
        )
    whitened = left.T @ (derived._values / errors) / singular
    nearest_null = fit._values - fit._root @ (right.T @ whitened)
    gaps = np.abs(nearest_null - [fit._entries.low, fit._entries.high])
    edge = gaps.min(axis=0) < 1e-6 * fit._errors
    cautions = _on_edge(list(compress(fit.labels, edge)), len(errors))
    return _test(f"Wald test ({fit._estimator})", whitened @ whitened, len(errors), cautions)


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
    cautions = _on_edge(_fixed_on_edge(restricted), df) + _irregular(restricted)
    if np.isnan(layout.free(restricted._values)).any():
        if layout.coupled:
            raise ModelError("The null is on the edge of a joint constraint. Use ml.lr_test.")
        layout = layout.unconstrained()
    full, point = problem.with_layout(layout), layout.free(restricted._values)
    peak = ascend(full, point[None], max_iterations=0)[0]
    if not np.isfinite(peak.value + peak.slope.sum()):
        raise ModelError("The score is not finite at the null. Use ml.lr_test.")
    if (peak.strength > 1e-26).all():
        return _test("Score test (observed information)", float(peak.distance**2), df, cautions)
    spread = _score_spread(full, point, peak.basis)
    statistic = float(peak.slope @ np.linalg.solve(spread, peak.slope))
    return _test("Score test (outer product of scores)", statistic, df, cautions)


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
