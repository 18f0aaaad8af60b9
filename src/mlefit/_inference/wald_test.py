"""The Wald test, and the result that every test gives."""

from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from mlefit._display.report import Displayed, Report
from mlefit._errors import ModelError, listing, warn
from mlefit._inference.derived import Derived
from mlefit._result.record import Record
from mlefit._result.wald import row_lengths


@dataclass(frozen=True, repr=False)
class Test(Displayed):
    """A statistic, its degrees of freedom, and its p-value.

    `distribution` names the statistic's reference distribution, and `denominator_df` is the
    second parameter of an F distribution. `notes` says what else bears on the p-value.
    """

    name: str
    statistic: float
    df: int
    p_value: float
    notes: tuple[str, ...] = ()
    distribution: str = "chi-square"
    denominator_df: float | None = None

    def _report(self) -> Report:
        df = f"{self.df}" + (f", {self.denominator_df:.3g}" if self.denominator_df else "")
        row = [self.distribution, f"{self.statistic:.5g}", df, f"{self.p_value:.3g}"]
        return Report(self.name, "", self.notes, ["", "Statistic", "df", "p-value"], [row])

    def _columns(self) -> dict[str, Any]:
        shown = ("statistic", "df", "p_value")
        return {"test": [self.name], **{name: [getattr(self, name)] for name in shown}}


def chi_square_test(name: str, statistic: float, df: int, cautions: list[str], *notes: str) -> Test:
    from scipy.special import chdtrc  # slow to import

    if cautions:
        warn(" ".join(cautions))
    return Test(name, float(statistic), df, float(chdtrc(df, statistic)), (*cautions, *notes))


def on_edge(labels: list[str], df: int) -> list[str]:
    if not labels:
        return []
    remedy = "With one restriction, halve it." if df == 1 else "Use a parametric bootstrap."
    return [
        f"The null lies on the boundary in {listing(labels)}, so the chi-square distribution does "
        f"not hold and the p-value is too large. {remedy}"
    ]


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
    cautions = on_edge(list(compress(fit.labels, edge)), len(errors))
    name, size = f"Wald test ({fit._estimator})", len(errors)
    if not fit._freedom:
        return chi_square_test(name, whitened @ whitened, size, cautions)
    from scipy.special import fdtrc

    df = fit._freedom.joint(derived._gradients)
    statistic = float(whitened @ whitened) * (df - size + 1) / (df * size)
    p_value = float(fdtrc(size, df - size + 1, statistic))
    return Test(name, statistic, size, p_value, (), "F", df - size + 1)
