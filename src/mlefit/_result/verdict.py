"""The solver's findings, in the user's terms."""

from dataclasses import dataclass

from mlefit._base import Array
from mlefit._errors import listing
from mlefit._problem.entries import Entries
from mlefit._solve import solution
from mlefit._solve.solution import Finding

FEW_CLUSTERS = "few_clusters"


@dataclass(frozen=True)
class FitProblem:
    """A reason not to take a fit at face value.

    Attributes:
        kind: "not_converged", "at_bound", "not_identified", "no_maximum", "not_smooth" or
            "few_clusters".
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
        "No maximum: the likelihood keeps rising towards infinite values of {names}, as under "
        "separation or where a simpler, limiting model fits best. Remove the term, fit that "
        'model, or use confint(method="profile") for a one-sided limit.'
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


def describe(finding: Finding, entries: Entries, values: Array) -> FitProblem:
    """The problem that a finding amounts to, at the estimates `values`."""
    labels = tuple(entries.labels[entry] for entry in finding.entries)
    shown = listing(f"{entries.labels[entry]} = {values[entry]:.4g}" for entry in finding.entries)
    template = _UNBOUNDED if finding.unbounded else _MESSAGES[finding.kind]
    message = template.format(names=listing(labels), values=shown)
    return FitProblem(finding.kind, labels, message, finding.unbounded)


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
