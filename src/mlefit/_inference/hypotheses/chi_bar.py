"""The mixture of chi-square distributions that a statistic has when its null is on bounds."""

from itertools import product

import numpy as np

from mlefit._base import Array
from mlefit._errors import listing
from mlefit._inference.hypotheses.significance import Test, upper_tails

_MOST_EDGES = 6  # the weights take two integrals for each subset of them
_NO_GAIN = 1e-6  # a statistic below this is the mixture's atom at zero


def chi_bar_test(
    name: str,
    statistic: float,
    df: int,
    labels: list[str],
    covariance: Array | None,
    notes: list[str],
    wishart_df: float = np.inf,
) -> Test:
    """`covariance` is that of the entries on bounds, with each signed to rise into its range."""
    if len(labels) > 1 and (covariance is None or len(labels) > _MOST_EDGES):
        weights = np.full(2, 0.5)
        how = "The mixture's weights are not known, so the p-value is the largest that any give:"
    else:
        weights = mixture_weights(np.eye(1) if covariance is None else covariance)
        how = "The p-value is"
    dfs = df - np.arange(len(weights))[::-1]
    tails = np.where(dfs > 0, upper_tails(statistic, np.maximum(dfs, 1), wishart_df), 0.0)
    p_value = 1.0 if statistic < _NO_GAIN else float(weights @ tails)
    family = "chi-squares" if np.isinf(wishart_df) else "Hotelling's T-squares"
    note = (
        f"The null lies on the boundary in {listing(labels)}. {how} that of a mixture of "
        f"{family} with {listing(dfs)} degrees of freedom and weights "
        f"{listing(f'{weight:.3g}' for weight in weights)}."
    )
    return Test(name, float(statistic), df, p_value, (note, *notes), "chi-bar-square")


def mixture_weights(covariance: Array) -> Array:
    """The chance that none, one, ... of the estimates leave their bounds, under the null."""
    errors = np.sqrt(covariance.diagonal())
    correlation = covariance / np.outer(errors, errors)
    precision, weights = np.linalg.inv(correlation), np.zeros(len(errors) + 1)
    for choice in product((False, True), repeat=len(errors)):
        inside = np.array(choice)
        blocks = precision[np.ix_(inside, inside)], correlation[np.ix_(~inside, ~inside)]
        weights[inside.sum()] += np.prod([_all_positive(np.linalg.inv(b)) for b in blocks])
    return weights / weights.sum()


def _all_positive(covariance: Array) -> float:
    """The chance that a centred normal vector has no negative entry."""
    errors, size = np.sqrt(covariance.diagonal()), len(covariance)
    correlation = covariance / np.outer(errors, errors)
    if size <= 3:
        angles = np.arcsin(correlation[np.triu_indices(size, 1)].clip(-1, 1))
        return float(0.5**size * (1 + 2 * angles.sum() / np.pi))
    from scipy.stats import multivariate_normal

    return float(multivariate_normal(None, correlation, True, seed=0).cdf(np.zeros(size)))
