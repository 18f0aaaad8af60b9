"""The likelihood-ratio test, and what it shares with the score test."""

from collections.abc import Collection

import numpy as np

from mlefit._base import Array, double_precision, whole_number
from mlefit._display.summary import words
from mlefit._errors import ModelError, listing, warn
from mlefit._inference.comparison.comparability import comparable_logliks
from mlefit._inference.comparison.footing import footing_of
from mlefit._inference.comparison.ranking import DEPENDENT_ROWS
from mlefit._inference.hypotheses.chi_bar import chi_bar_test
from mlefit._inference.hypotheses.nulls import edge_covariance, fixed_on_edge, locate, redundancy
from mlefit._inference.hypotheses.significance import Test, chi_square_test
from mlefit._inference.hypotheses.simulated_null import simulated_gains
from mlefit._inference.resampling.resampling import MAX_REPLICATES
from mlefit._result.record import Record
from mlefit._verdict.solution import AT_BOUND, NO_MAXIMUM, NOT_CONVERGED, NOT_IDENTIFIED, NOT_SMOOTH

_NAME = "Likelihood-ratio test"
_TIE = 1e-6  # in log-likelihood


def check_testable(fit: Record) -> None:
    """Refuse a fit that has no maximum, or whose rows are declared to be dependent."""
    if any(problem.kind == NOT_CONVERGED for problem in fit.problems) or fit._unbounded:
        raise ModelError(f"{fit.model_name} has no maximum to test from. {fit.problems[0]}")
    if fit.penalty is not None:
        raise ModelError(
            f"{fit.model_name} is penalised, so this test would not follow a chi-square "
            "distribution. Use wald_test() or ml.compare; or if the penalty is an outside "
            "measurement, make it a part with ml.combine."
        )
    if fit.covariance_kind in DEPENDENT_ROWS and footing_of(fit):
        raise ModelError(
            f"This test takes the rows to be independent, but the covariance of {fit.model_name} "
            f"({fit._estimator}) says that they are not. Use wald_test(), which allows for that."
        )


def _about_covariances(*fits: Record) -> list[str]:
    robust = [fit._estimator for fit in fits if fit._estimator.robust]
    return [
        f"This test takes the likelihood to be right and ignores the robust covariance "
        f"({own}). If the model may be wrong, so is the p-value: use wald_test()."
        for own in robust[:1]
    ]


def cautions_about(*fits: Record, tested: Collection[str]) -> list[str]:
    """Reasons, in the fits themselves, to doubt a p-value. It allows for the `tested` bounds."""
    cautions = _about_covariances(*fits)
    for fit in fits:
        for kind in (AT_BOUND, NO_MAXIMUM, NOT_IDENTIFIED, NOT_SMOOTH):
            named = [name for p in fit.problems if p.kind == kind for name in p.parameters]
            labels = [name for name in named if name not in tested]
            if labels and not (kind == NOT_IDENTIFIED and redundancy(fit)):
                place = "on a boundary" if kind in (AT_BOUND, NO_MAXIMUM) else words(kind)
                cautions.append(
                    f"{fit.model_name} is {place} in {listing(labels)}, so the chi-square "
                    "distribution may not hold."
                )
    return cautions


def no_effect(labels: Collection[str]) -> str:
    """Why a null that leaves these entries unidentified has no p-value, and how to get one."""
    return (
        f"The null leaves {listing(labels)} without effect, so no chi-square distribution holds "
        "and there is no p-value. Use ml.lr_test(restricted, full, simulate=999); or, if the "
        "values were known before seeing the data, fix them in both fits."
    )


@double_precision
def lr_test(
    restricted: Record,
    full: Record,
    *,
    simulate: int | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Test:
    """Test a model against a larger one that contains it, fitted to the same data.

    A null on a bound gets the p-value of a mixture of chi-squares. One that leaves another
    parameter without effect, such as the place of an absent peak, gets NaN and a warning. For
    those, and for small samples, `simulate` takes the p-value from so many data sets, which are
    drawn from the restricted fit and fitted with both models.

    >>> y = [0.5, 1.5, 1.0, 3.0]
    >>> null = ml.fit(ml.distributions.normal, y, fixed={"mu": 0})
    >>> round(ml.lr_test(null, ml.fit(ml.distributions.normal, y)).statistic, 2)
    5.09
    """
    names = "the restricted model", "the full model"
    logliks, notes = comparable_logliks([restricted, full], names, "A likelihood-ratio test")
    check_testable(restricted)
    check_testable(full)
    df, gain = int(full.n_parameters - restricted.n_parameters), logliks[1] - logliks[0]
    if df < 1:
        raise ModelError(
            f"The full model has {full.n_parameters} free parameters and the restricted one "
            f"{restricted.n_parameters}. Pass the restricted fit first, or use ml.compare for "
            "models that are not nested."
        )
    if gain < -5e-4:
        raise ModelError(
            f"The restricted fit is the higher, by {-gain:.3g}, so the models are not "
            "nested or the full fit is at a lower maximum. Refit it from the restricted estimates."
        )
    statistic = max(2 * float(gain), 0.0)
    if simulate is not None:
        n = whole_number(simulate, "simulate", 1, MAX_REPLICATES)
        gains = simulated_gains(restricted, full, n, whole_number(seed, "seed", 0), progress)
        return _simulated(restricted, full, statistic, df, gains, notes)
    small, large = footing_of(restricted), footing_of(full)
    if small is None or large is None:
        return _in_format_1(restricted, full, statistic, df, notes)
    null = locate(restricted, full, full.loglik - gain, (small, large))
    if null.lost:
        warn(no_effect(null.lost))
        return Test(_NAME, statistic, df, np.nan, (no_effect(null.lost), *notes), "unknown")
    cautions = cautions_about(restricted, full, tested=null.edges)
    if not null.edges:
        return chi_square_test(_NAME, statistic, df, cautions, *notes)
    if cautions:
        warn(" ".join(cautions))
    edges = dict(list(null.edges.items())[:df])
    covariance = edge_covariance(edges, large)
    return chi_bar_test(_NAME, statistic, df, list(edges), covariance, cautions + notes)


def _simulated(
    restricted: Record, full: Record, statistic: float, df: int, gains: Array, notes: list[str]
) -> Test:
    used, cautions = gains[~np.isnan(gains)], _about_covariances(restricted, full)
    if len(used) < len(gains):
        failed = f"{len(gains) - len(used):,} of {len(gains):,}"
        cautions.append(f"The refits of {failed} data sets failed; the p-value leaves those out.")
    if cautions:
        warn(" ".join(cautions))
    # Any constant that one density lacks is in the simulated gains too.
    exceeding = (
        (used > full.loglik - restricted.loglik - _TIE).sum() if statistic > _TIE else len(used)
    )
    note = f"Parametric bootstrap: {exceeding:,} of {len(used):,} data sets gave as large a ratio."
    p_value = float(exceeding + 1) / (len(used) + 1)
    return Test(_NAME, statistic, df, p_value, (*cautions, note, *notes), "simulated")


def _in_format_1(
    restricted: Record, full: Record, statistic: float, df: int, notes: list[str]
) -> Test:
    """Such a fit does not hold what it takes to place the null."""
    cautions = cautions_about(restricted, full, tested=())
    if labels := [label for label in fixed_on_edge(restricted) if label not in fixed_on_edge(full)]:
        cautions.insert(
            0,
            f"The null lies on the boundary in {listing(labels)}, so the chi-square distribution "
            "does not hold. Fit both models again for the right p-value.",
        )
    note = "With a fit stored in format 1, the null is taken to be a regular one."
    return chi_square_test(_NAME, statistic, df, cautions, note, *notes)
