"""The score test."""

from dataclasses import replace
from itertools import compress
from typing import cast

import numpy as np

from mlefit._base import Array, double_precision
from mlefit._climb.ascent import FLAT, ascend
from mlefit._errors import ModelError, listing, warn
from mlefit._inference.comparison.comparability import check_likelihood
from mlefit._inference.hypotheses.chi_bar import chi_bar_test
from mlefit._inference.hypotheses.likelihood_ratio import cautions_about, check_testable, no_effect
from mlefit._inference.hypotheses.nulls import fixed_on_edge, redundancy
from mlefit._inference.hypotheses.significance import Test, chi_square_test
from mlefit._likelihood.limits import FromInside
from mlefit._likelihood.rows import RowLikelihood
from mlefit._result.covariance import outer_products
from mlefit._result.record import Record
from mlefit._result.redundancy import count_dependent
from mlefit._verdict.solution import NOT_IDENTIFIED


@double_precision
def score_test(restricted: Record) -> Test:
    """Test the values that a fit holds fixed, without fitting the model that frees them.

    It uses the observed information, on the log or logit scale for bounded entries. Where that
    is not positive definite at the null, the outer product of scores stands in, and is named.
    On a bound the test is one-sided: a score that points out of the range is no evidence.
    """
    likelihood = check_likelihood(restricted, "A score test")._live("A score test").likelihood
    if not restricted._fixed.any():
        raise ModelError("A score test needs a fit in which fixed= states the null hypothesis.")
    check_testable(restricted)
    layout = replace(likelihood.layout, fixed=np.full(len(restricted._values), np.nan))
    if np.isnan(layout.free(restricted._values)).any():
        if layout.coupled:
            raise ModelError("The null is on the edge of a joint constraint. Use ml.lr_test.")
        layout = layout.unconstrained()
    full = cast(RowLikelihood, FromInside(likelihood.with_layout(layout)))
    point = layout.free(restricted._values)
    information, basis, slope = _whitened_score(restricted, full, point)
    df = len(slope) - int(restricted.n_parameters)
    if df < 1:
        raise ModelError(
            "The fixed values restrict nothing, since other parameters make up for them, as for "
            "an aliased column. Remove the redundant parameters, and test what is left."
        )
    name, edges = f"Score test ({information})", fixed_on_edge(restricted)
    cautions = cautions_about(restricted, tested=())
    if not edges:
        return chi_square_test(name, float(slope @ slope), df, cautions)
    if cautions:
        warn(" ".join(cautions))
    entries = [restricted.labels.index(label) for label in edges]
    if not full.gradients(point[None])[1][0, entries].all():
        raise ModelError(
            f"The score in {listing(edges)} is exactly zero on the bound, as it always is for "
            "a standard deviation, and so says nothing. Use ml.lr_test."
        )
    inwards = basis[entries] * -np.array([*edges.values()])[:, None]
    inwards /= np.linalg.norm(inwards, axis=1, keepdims=True)
    statistic = _allowed_gain(inwards, slope)
    return chi_bar_test(name, statistic, df, list(edges), inwards @ inwards.T, cautions)


def _whitened_score(
    restricted: Record, full: RowLikelihood, point: Array
) -> tuple[str, Array, Array]:
    """The information's name, directions in which it is the identity, and the score along them.

    Directions in which the likelihood is flat, as between aliased columns, are left out.
    """
    peak = ascend(full, point[None], max_iterations=0)[0]
    if not np.isfinite(peak.value + peak.slope.sum()):
        raise ModelError("The score is not finite at the null. Use ml.lr_test.")
    felt = np.abs(peak.strength) > FLAT
    basis, slope = peak.basis[:, felt], peak.slope[felt]
    if (~felt).sum() < redundancy(restricted):
        flat = restricted._involved_in(NOT_IDENTIFIED)
        raise ModelError(no_effect(list(compress(restricted.labels, flat)) or ["a parameter"]))
    if not felt.all():
        # Flat only at the null is not aliased: the data may have much to say about it.
        beside = point + basis @ np.random.default_rng(0).normal(size=len(slope)) / 10
        strength = ascend(full, beside[None], max_iterations=0)[0].strength
        if (np.abs(strength) > FLAT).sum() > len(slope):
            raise _no_information()
    if (peak.strength[felt] > 0).all():
        return "observed information", basis, slope
    if not full.has_scores:
        raise _no_information()
    spread = outer_products(full, point, basis, 1) + full.known_information(point, basis)
    if count_dependent(spread):
        raise _no_information()
    root = np.linalg.inv(np.linalg.cholesky(spread)).T
    return "outer product of scores", basis @ root, slope @ root


def _no_information() -> ModelError:
    return ModelError(
        "The information is not positive definite at the null, so there is no score test. The "
        "null may leave a parameter without effect. Use ml.lr_test."
    )


def _allowed_gain(inwards: Array, slope: Array) -> float:
    """The squared length of the score's projection on the steps that stay within the bounds."""
    from scipy.optimize import nnls  # slow to import

    return float(nnls(-inwards.T, slope)[1] ** 2)
