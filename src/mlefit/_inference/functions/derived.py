"""Functions of the parameters, with errors by the delta method."""

from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from mlefit._base import Array, Value, double_precision, read_only, row_lengths, whole_number
from mlefit._display.report import (
    Displayed,
    Report,
    df_column,
    estimate_header,
    estimate_rows,
    with_df,
)
from mlefit._errors import ModelError, listing, suggestion, warn
from mlefit._inference.functions.delta import Delta, Jacobian
from mlefit._inference.functions.formula import Formula
from mlefit._inference.functions.wald_ends import wald_ends
from mlefit._inference.intervals import Ends, interval_columns, interval_report, remark
from mlefit._inference.profiling.calibration import interval_roots
from mlefit._inference.profiling.limits import profile_limits
from mlefit._inference.profiling.profiles import Profile, profile_curve
from mlefit._inference.profiling.quantities import Quantities
from mlefit._likelihood.entries import Entries
from mlefit._result.record import Record
from mlefit._verdict.solution import AT_BOUND


@dataclass(frozen=True, eq=False, repr=False)
class Derived(Displayed):
    """A function of the estimates. Its attributes have the shape of what the function returns."""

    _fit: Record
    _entries: Entries
    _values: Array
    _root: Array
    _gradients: Array
    _named: bool
    _formula: Formula | None
    _pickled_ends: Array | None = None

    @classmethod
    def of(cls, fit: Record, function: Any, hold_bounds: bool = False) -> "Derived":
        """With `hold_bounds`, entries at a bound count as fixed where others are involved too."""
        formula = Formula.of(function, fit._entries)
        values, jacobian = formula.at(fit._values)
        if not np.isfinite(values).all():
            raise ModelError(
                f"The function is {listing(values)} at the estimates. Check its domain."
            )
        jacobian = np.where(fit._fixed, 0, jacobian)
        delta = Delta(fit)
        linear = Jacobian(delta, formula.each_own, values, jacobian)
        # A fit may have no direction with an error, but NaN needs a place.
        root = linear.root if linear.root.size else np.zeros((len(values), 1))
        root[np.isnan(delta.errors(linear, hold_bounds)[0])] = np.nan
        arrays = read_only(values.copy()), root, jacobian
        return cls(fit, formula.entries, *arrays, formula.named, formula)

    @cached_property
    def _df(self) -> Array:
        return self._fit._df_of(self._gradients, row_lengths(self._root))

    @property
    def notes(self) -> tuple[str, ...]:
        """What the standard errors take for granted."""
        involved = (self._gradients != 0)[~np.isnan(row_lengths(self._root))].any(axis=0)
        held = list(compress(self._fit.labels, involved & self._fit._involved_in(AT_BOUND)))
        note = (
            f"The standard error is for {listing(held)} held fixed at the bound. "
            'confint(method="profile") lets it vary.'
        )
        return (note,) * bool(held)

    def _shaped(self, flat: Array) -> Value:
        parts = self._entries.split(flat)
        return parts if self._named else next(iter(parts.values()))

    @property
    def estimate(self) -> Value:
        return self._shaped(self._values)

    @property
    def standard_error(self) -> Value:
        """NaN where the function depends on something that the fit could not determine."""
        return self._shaped(row_lengths(self._root))

    @property
    def covariance(self) -> Array:
        return self._root @ self._root.T

    @double_precision
    def confint(
        self, level: float = 0.95, method: str = "wald", *, progress: bool | None = None
    ) -> Ends:
        """`(low, high)`, by "wald" or "profile". An open end is infinite."""
        remarks = [("", "")] * len(self._values)
        if checked_method(method, "wald", "profile") == "wald":
            title = f"Wald, {self._fit._estimator}"
            return self._ends(title, self._wald(level), remarks, level, self._df)
        varying = np.flatnonzero(row_lengths(self._root) != 0)
        ends, roots = np.c_[self._values, self._values], self._roots(level)[varying]
        ends[varying], status, _ = profile_limits(
            self._fit, self._quantities(), varying, roots, progress
        )
        for index, pair in zip(varying, status):
            remarks[index] = pair
            if "bound" in pair:
                warn(f"The interval for {self._entries.labels[index]}: {remark(pair)}.")
        return self._ends("profile likelihood", ends, remarks, level, np.zeros(0))

    def _ends(self, method: str, ends: Array, remarks: list[Any], level: float, df: Array) -> Ends:
        labels = self._entries.labels
        report = interval_report(method, labels, self._values, ends, remarks, level, df)
        columns = {"quantity": list(labels)} | interval_columns(self._values, ends, df)
        return Ends.of(self._shaped(ends[:, 0]), self._shaped(ends[:, 1]), report, columns)

    @double_precision
    def _wald(self, level: float) -> Array:
        if self._formula is None:
            if level != 0.95 or self._pickled_ends is None:
                raise ModelError("A pickled quantity holds only its 95% interval. Derive it again.")
            return self._pickled_ends
        delta, errors = Delta(self._fit), row_lengths(self._root)
        linear = Jacobian(delta, self._formula.each_own, self._values, self._gradients)
        return np.transpose(wald_ends(delta, linear, errors, self._df, level))

    @double_precision
    def profile(
        self, index: int = 0, level: float = 0.95, *, points: int = 41, progress: bool | None = None
    ) -> Profile:
        """The profile likelihood of the quantity, or of the entry at a flat `index`."""
        index = whole_number(index, "index", 0, len(self._values) - 1)
        if row_lengths(self._root)[index] == 0:
            raise ModelError("This quantity depends on no free parameter, so it has no profile.")
        root = self._roots(level)[index]
        return profile_curve(self._fit, self._quantities(), index, level, root, points, progress)

    def _roots(self, level: float) -> Array:
        self._fit._live("A profile")
        return interval_roots(self._fit, self._gradients, row_lengths(self._root), level)

    def _quantities(self) -> Quantities:
        self._fit._live("A profile")
        formula, entries = self._formula, self._entries
        assert formula is not None
        ends, coordinates = (entries.low, entries.high), np.full(len(self._values), -1)
        return Quantities(
            entries.labels, self._values, *ends, coordinates, formula.program.function
        )

    def __reduce__(self) -> tuple[Any, ...]:
        arrays = self._values, self._root, self._gradients
        return Derived, (self._fit, self._entries, *arrays, self._named, None, self._wald(0.95))

    def _figures(self) -> tuple[Any, ...]:
        return self._entries.labels, self._values, row_lengths(self._root), *self._wald(0.95).T

    def _columns(self) -> dict[str, Any]:
        names = ("quantity", "estimate", "standard_error", "low", "high")
        return dict(zip(names, self._figures())) | df_column(self._df)

    def _report(self) -> Report:
        below = [f"Standard errors: delta method, {self._fit._estimator}", "Intervals: Wald"]
        below += self.notes
        if np.isnan(self._root).any():
            below.append(
                "A dash: the quantity depends on a parameter that has a problem in the fit, or "
                "has no slope at the estimates."
            )
        title, rows = f"Derived from: {self._fit.model_name}", estimate_rows(*self._figures())
        return with_df(Report(title, "", (), estimate_header(), rows, below), self._df)


def checked_method(method: Any, *known: str, what: str = "method") -> str:
    """One of the known methods, in lower case."""
    if not isinstance(method, str) or method.lower() not in known:
        raise ModelError(f"Unknown {what} {method!r}. {suggestion(method, known)}")
    return method.lower()
