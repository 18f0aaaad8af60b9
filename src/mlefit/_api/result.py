"""The result of a fit."""

from collections.abc import Mapping
from typing import Any, Self

from mlefit._display.report import Displayed, Report
from mlefit._display.summary import summarize
from mlefit._result import storage
from mlefit._result.record import Record
from mlefit._result.wald import wald_interval


class Fit(Record, Displayed):
    """Estimates, their uncertainty, and the verdict on both. Immutable."""

    __module__ = "mlefit"  # pickles name the class by its public path

    def to_dict(self) -> dict[str, Any]:
        """Everything but the model and data, ready for JSON. NaN becomes None."""
        return storage.to_dict(self)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """The fit that `to_dict` was called on, without its model and data."""
        return cls(*storage.fields_from(stored))

    def __reduce__(self) -> tuple[Any, ...]:
        return Fit.from_dict, (self.to_dict(),)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def _report(self) -> Report:
        return summarize(self)

    def _columns(self) -> dict[str, Any]:
        entries = self._entries
        low, high = wald_interval(self._values, self._errors, 0.95, entries.low, entries.high)
        return {
            "parameter": self.labels,
            "estimate": self._values,
            "standard_error": self._errors,
            "low": low,
            "high": high,
            "fixed": self._fixed,
        }
