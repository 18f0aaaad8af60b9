"""The solver's findings, in the user's terms."""

from dataclasses import dataclass

import numpy as np

from mlefit._base import Array
from mlefit._errors import listing
from mlefit._likelihood.entries import Entries
from mlefit._verdict import solution
from mlefit._verdict.solution import Finding

FEW_CLUSTERS = "few_clusters"


@dataclass(frozen=True)
class FitProblem:
    """A reason not to take a fit at face value.

    Attributes:
        kind: "not_converged", "at_bound", "not_identified", "no_maximum", "not_smooth",
            "many_maxima", "few_clusters" or "approximate".
        parameters: the labels of the entries involved.
        message: what is wrong, and what to do.
        unbounded: whether the likelihood rises without limit, so that `loglik` means nothing.
    """

    kind: str
    parameters: tuple[str, ...]
    message: str
    unbounded: bool = False

    def __str__(self) -> str:
        return self.message


_MESSAGES = {
    solution.NOT_CONVERGED: (
        "Not converged: the climb ended short of a maximum in {names}. Use the default optimizer "
        "with its Newton finish, try another start, or reparameterise the model."
    ),
    solution.AT_BOUND: (
        "At a bound: the maximum lies on the edge of the constraint at {values}, where a "
        'standard error means nothing. Use confint(method="profile"), or fix it at the edge; '
        "the other errors treat it as fixed."
    ),
    solution.NOT_IDENTIFIED: (
        "Not identified: the likelihood is flat along {names}, so other values fit equally well. "
        "Fix or remove a redundant parameter or column, or use derive() for a combination that "
        "the data do determine."
    ),
    solution.NO_MAXIMUM: (
        "No maximum: the likelihood keeps rising as {limits}, as under "
        "separation or where a simpler, limiting model fits best. Remove the term, fit that "
        'model, or use confint(method="profile") for a one-sided limit.'
    ),
    solution.MANY_MAXIMA: (
        "Many maxima: the search ran out while it was still finding new ones nearly as high, "
        "so a higher one may exist in {names}. Simplify the model, narrow the constraints, or give "
        "a start with search=False to accept the maximum that it leads to."
    ),
    solution.APPROXIMATE: (
        "Approximate: a numerical integral is too inexact for {names} to be trusted. The density "
        "may have a narrow spike, fine ripples or a tail that falls very slowly. Give "
        "ml.normalized a range close to the data, or attach a closed form as log_cdf."
    ),
    solution.NOT_SMOOTH: (
        "Not smooth: the maximum in {names} is on a kink, a step or an edge of the support, so "
        "curvature gives no standard error. Use bootstrap() for a kink, or "
        'confint(method="profile").'
    ),
}
_UNBOUNDED = (
    "No maximum: the likelihood rises without limit at {values}, until rounding stops it. The "
    "model fits some rows exactly; look for constant, tied or too few data, and fix or bound the "
    "parameter. If the data differ only in their last digits, subtract their offset."
)
_ON_EDGE = (
    "No maximum: the likelihood rises without limit as an end of the support meets a row, at "
    "{values}. For such a shape the density is infinite at its end. Bound the parameter that sets "
    "the shape, or give each value as the interval that it was rounded from, with ml.censored."
)


def _limits(finding: Finding, entries: Entries) -> str:
    words = {np.inf: "infinity", -np.inf: "minus infinity"}
    ends = [
        f"{entries.labels[k]} runs to {words.get(end, f'{end:g}')}" for k, end in finding.limits
    ]
    return listing(ends) or f"{listing(entries.labels[k] for k in finding.entries)} run off"


def describe(finding: Finding, entries: Entries, values: Array) -> FitProblem:
    """The problem that a finding amounts to, at the estimates `values`."""
    labels = tuple(entries.labels[entry] for entry in finding.entries)
    shown = listing(f"{entries.labels[entry]} = {values[entry]:.4g}" for entry in finding.entries)
    template = _UNBOUNDED if finding.unbounded else _MESSAGES[finding.kind]
    template = _ON_EDGE if finding.on_edge else template
    message = template.format(names=listing(labels), values=shown, limits=_limits(finding, entries))
    return FitProblem(finding.kind, labels, finding.message or message, finding.unbounded)


def few_clusters(labels: tuple[str, ...], clustered: bool) -> FitProblem:
    """The problem of entries that rest on one independent unit."""
    unit = "cluster" if clustered else "row"
    message = (
        f"Too few {unit}s: without one {unit}, {listing(labels)} would not be identified. That "
        f"{unit} is fitted exactly, so nothing shows its noise and there is no robust error. The "
        "estimates and the other errors stand. Pool or remove the term, or use "
        'with_covariance("hessian") if the model itself can be trusted.'
    )
    return FitProblem(FEW_CLUSTERS, labels, message)
