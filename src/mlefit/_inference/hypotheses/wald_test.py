"""The Wald test."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from mlefit._base import row_lengths
from mlefit._errors import ModelError, listing, warn
from mlefit._inference.functions.derived import Derived
from mlefit._inference.hypotheses.chi_bar import chi_bar_test
from mlefit._inference.hypotheses.likelihood_ratio import no_effect
from mlefit._inference.hypotheses.restrictions import place_of_null
from mlefit._inference.hypotheses.significance import Test, upper_tails
from mlefit._result.record import Record

_LEVEL = (
    "The likelihood is level in this function at the null, as it is in a standard deviation that "
    "enters only by its square, so no chi-square distribution holds and there is no p-value. Test "
    "a function in which it has a slope, such as the variance, or use ml.lr_test."
)


def wald_test(fit: Record, function: Any) -> Test:
    """Test that a function of the estimates is zero, or the free entries that labels name."""
    if isinstance(function, str | list | tuple):
        named = fit._entries.find_all(function)
        if not (function := [fit.labels[k] for k in named if fit._errors[k] != 0]):
            raise ModelError(f"{listing(fit.labels[k] for k in named)} is fixed. Fit with it free.")
    derived = Derived.of(fit, function)
    assert derived._formula is not None
    name, size, distance = f"Wald test ({fit._estimator})", len(derived._values), _distance(derived)
    place = place_of_null(fit, derived._formula)
    if place.lost or place.level:
        warn(reason := no_effect(place.lost) if place.lost else _LEVEL)
        return Test(name, distance, size, math.nan, (reason,), "unknown")
    df = fit._freedom.joint(derived._gradients) if fit._freedom else math.inf
    # The sandwich of G clusters has rank G - 1, though rounding may hide that.
    if not min(df, (fit._estimator.clusters or math.inf) - (fit._estimator.strata or 1)) > size - 1:
        raise ModelError(
            f"The covariance ({fit._estimator}) of these {size} restrictions has too few degrees "
            f"of freedom ({df:.1f}) for a joint test. Test fewer restrictions at a time."
        )
    if place.edges:
        test = chi_bar_test(name, distance, size, place.edges, place.covariance, [], df)
    else:
        test = Test(name, distance, size, float(upper_tails(distance, np.array(size), df)))
    if math.isinf(df):
        return test
    return replace(
        test,
        statistic=distance * (df - size + 1) / (df * size),
        distribution="F-bar" if place.edges else "F",
        denominator_df=df - size + 1,
    )


def _distance(derived: Derived) -> float:
    """The squared distance from zero, in the metric of the covariance."""
    errors = row_lengths(derived._root)
    if np.isnan(errors).any():
        raise ModelError(
            "The function has no standard error: it has no slope at the estimates, or involves "
            "a parameter that has a problem. "
            + "Use ml.lr_test. " * (not derived._fit._estimator.dependent)
            + " ".join(problem.message for problem in derived._fit.problems)
        )
    scaled = np.nan_to_num(derived._root / errors[:, None])
    left, singular, _ = np.linalg.svd(scaled, full_matrices=False)
    if len(singular) < len(errors) or singular[-1] < 1e-12:
        raise ModelError(
            "The restrictions have a singular covariance: one repeats the others, depends on no "
            "free parameter, or there are more of them than clusters. Remove it."
        )
    return float(np.sum((left.T @ (derived._values / errors) / singular) ** 2))
