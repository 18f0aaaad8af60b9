"""The replicates of a bootstrap, with percentile and BCa intervals."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlefit._base import Array, Value, double_precision, read_only, row_lengths
from mlefit._display.report import (
    Displayed,
    Report,
    df_column,
    estimate_header,
    estimate_rows,
    with_df,
)
from mlefit._display.summary import words
from mlefit._errors import DataError, ModelError, listing, warn
from mlefit._inference.functions.derived import checked_method
from mlefit._inference.functions.formula import Formula
from mlefit._inference.intervals import Intervals
from mlefit._inference.resampling.influence import Influence
from mlefit._likelihood.entries import Entries
from mlefit._model.constraints import from_free, to_free
from mlefit._result.freedom import Freedom
from mlefit._result.wald import normal_quantile, t_quantile


@dataclass(frozen=True, eq=False)
class Evidence:
    """What the resampled units can say about quantities with these gradients in a fit's entries."""

    gradients: Array
    irregular: Array  # the entries at a bound, or at the edge of the support
    freedom: Freedom | None
    most_df: float  # infinite if single rows are resampled, whose intervals are left as they are

    @property
    def withheld(self) -> Array:
        """The quantities whose replicates do not show their uncertainty."""
        void = (self.gradients[:, self.irregular] != 0).any(axis=1)
        return void | self.freedom.unsupported(self.gradients) if self.freedom else void

    @property
    def df(self) -> Array:
        df = np.full(len(self.gradients), self.most_df)
        if self.freedom and np.isfinite(self.most_df):
            df = np.minimum(df, self.freedom.each(self.gradients))
        return np.where(self.withheld | ~self.gradients.any(axis=1), np.nan, df)


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Displayed):
    """Refits to resampled data. Failed replicates are NaN, and `failures` counts them by cause."""

    kind: str
    failures: Mapping[str, int]
    notes: tuple[str, ...]
    _entries: Entries
    _values: Array
    _replicates: Array
    _evidence: Evidence
    _accelerations: Array | None
    _influence: Influence | None

    @property
    def n(self) -> int:
        return len(self._replicates)

    @property
    def n_failed(self) -> int:
        return sum(self.failures.values())

    @property
    def estimates(self) -> dict[str, Value]:
        return self._entries.split(self._values)

    @property
    def replicates(self) -> dict[str, Array]:
        """Each parameter with a leading axis of length `n`."""
        return self._entries.split(self._replicates)

    @property
    def _used(self) -> Array:
        return self._replicates[~np.isnan(self._replicates).any(axis=1)]

    @property
    def covariance(self) -> Array:
        centered = self._used - self._used.mean(axis=0)
        centered[:, self._evidence.withheld] = np.nan
        return centered.T @ centered / (len(centered) - 1)

    @property
    def standard_errors(self) -> dict[str, Value]:
        return self._entries.split(self._errors)

    @property
    def _errors(self) -> Array:
        centered = self._used - self._used[0]  # exact for a fixed entry
        errors = row_lengths((centered - centered.mean(axis=0)).T) / np.sqrt(len(centered) - 1)
        return np.where(self._evidence.withheld, np.nan, errors)

    @double_precision
    def confint(self, level: float = 0.95, method: str = "percentile") -> Intervals:
        """Intervals by "percentile" or "bca"."""
        from scipy.special import ndtr, ndtri  # slow to import

        used, z = self._used, normal_quantile(level) * np.array([-1, 1])
        shares = np.tile(ndtr(z), (len(self._values), 1))
        if (method := checked_method(method, "percentile", "bca")) == "bca":
            if self._accelerations is None:
                raise ModelError(
                    "BCa needs the score of each row, which a total, a histogram or a stored "
                    'bootstrap does not give. Use method="percentile".'
                )
            # Refits of an unchanged statistic differ from it by their convergence error alone.
            side = (used - self._values) / self._errors
            bias = ndtri(((side < -1e-6).mean(axis=0) + (side <= 1e-6).mean(axis=0)) / 2)[:, None]
            shares = ndtr(bias + (bias + z) / (1 - self._accelerations[:, None] * (bias + z)))
            shares[np.ptp(used, axis=0) == 0] = 0.5
        if (lost := np.isnan(shares).any(axis=1) & ~self._evidence.withheld).any():
            labels = listing(np.compress(lost, self._entries.labels))
            warn(f'Every replicate of {labels} is on one side, so BCa fails. Use "percentile".')
        title, ends = f"{method.replace('bca', 'BCa')} bootstrap", self._ends(shares, level)
        shown, notes, df = range(len(ends)), (self._count(), *self.notes), self._evidence.df
        return Intervals(self._entries, self._values, ends, shown, level, title, notes=notes, df=df)

    def _ends(self, shares: Array, level: float) -> Array:
        """Quantiles of the replicates, moved out from the estimates if the units are few.

        Like the sandwich, resampling takes the units' spread as known, and underrates it.
        """
        used, df, ends = self._used, self._evidence.df, np.full(shares.shape, np.nan)
        for entry in np.flatnonzero(~np.isnan(shares).any(axis=1) & ~self._evidence.withheld):
            ends[entry] = np.quantile(used[:, entry], shares[entry])
        bounds = self._entries.low, self._entries.high
        with np.errstate(all="ignore"):
            factors = t_quantile(level, df) / normal_quantile(level) * np.sqrt(1 + 1 / df)
            center = to_free(self._values, *bounds)
            wider = from_free(center + factors * (to_free(ends.T, *bounds) - center), *bounds)
        return np.where(np.isfinite(df) & ~np.isnan(wider), wider, ends.T).T

    @double_precision
    def derive(self, function: Any) -> "Bootstrap":
        """The bootstrap of a function of the estimates dict, from the same replicates."""
        formula = Formula.of(function, self._entries, truths=True)
        values, jacobian = formula.at(self._values)
        replicates = formula.each(self._replicates)
        failed = np.isnan(self._replicates).any(axis=1)
        undefined = ~np.isfinite(replicates).all(axis=1) & ~failed
        replicates[failed | undefined] = np.nan
        failures = dict(Counter(self.failures) + Counter(not_finite=int(undefined.sum())))
        influence = self._influence
        if influence is not None:
            influence = influence._replace(root=jacobian @ influence.root)
        evidence = replace(self._evidence, gradients=jacobian @ self._evidence.gradients)
        found = values, replicates, evidence, influence
        return assembled(self.kind, failures, self.notes, formula.entries, *found)

    def __reduce__(self) -> tuple[Any, ...]:
        return Bootstrap, tuple(vars(replace(self, _influence=None)).values())

    def _count(self) -> str:
        causes = listing(f"{words(kind)} {count:,}" for kind, count in self.failures.items())
        failed = f"{self.n_failed:,} failed" + (f" ({causes})" if causes else "")
        return f"Replicates: {self.n - self.n_failed:,} used, {failed}"

    def _figures(self) -> tuple[Any, ...]:
        ends = self._ends(np.tile([0.025, 0.975], (len(self._values), 1)), 0.95)
        return self._entries.labels, self._values, self._errors, *ends.T

    def _columns(self) -> dict[str, Any]:
        names = ("parameter", "estimate", "standard_error", "low", "high")
        return dict(zip(names, self._figures())) | df_column(self._evidence.df)

    def _report(self) -> Report:
        df, rows = self._evidence.df, estimate_rows(*self._figures())
        method = "percentile, widened for the degrees of freedom" if df_column(df) else "percentile"
        below = ["Standard errors: spread of the replicates", f"Intervals: {method}"]
        title, above = f"Bootstrap: {self.kind}", [self._count(), *self.notes]
        return with_df(Report(title, "", above, estimate_header(), rows, below), df)


def assembled(
    kind: str,
    failures: Mapping[str, int],
    notes: tuple[str, ...],
    entries: Entries,
    values: Array,
    replicates: Array,
    evidence: Evidence,
    influence: Influence | None,
) -> Bootstrap:
    accelerations = None if influence is None else influence.accelerations(kind == "clusters")
    arrays = read_only(values.copy()), read_only(replicates), evidence, accelerations
    result = Bootstrap(kind, failures, notes, entries, *arrays, influence)
    if result.n - result.n_failed < 2:
        raise DataError(
            f"The bootstrap has nothing to go on. {result._count()}. Simplify the model."
        )
    if failures:
        warn(f"{result._count()}. The results leave those out, so they may be too narrow.")
    return result
