"""The result that every test gives, and the tails of its reference distribution."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._display.report import Displayed, Report
from mlefit._errors import warn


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


def upper_tails(statistic: float, dfs: Array, wishart_df: float = math.inf) -> Array:
    """Of chi-square, or of Hotelling's T-squared if the covariance has only `wishart_df`."""
    from scipy.special import chdtrc, fdtrc  # slow to import

    if math.isinf(wishart_df):
        return chdtrc(dfs, statistic)
    denominators = wishart_df - dfs + 1
    return fdtrc(dfs, denominators, statistic * denominators / (wishart_df * dfs))


def chi_square_test(name: str, statistic: float, df: int, cautions: list[str], *notes: str) -> Test:
    if cautions:
        warn(" ".join(cautions))
    p_value = float(upper_tails(statistic, np.array(df)))
    return Test(name, float(statistic), df, p_value, (*cautions, *notes))
