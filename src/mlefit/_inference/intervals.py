"""Confidence intervals as a dict that also prints."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlefit._base import Array, Value, read_only
from mlefit._display.report import Displayed, Report, estimate_header, estimate_rows
from mlefit._problem.entries import Entries


class Intervals(Displayed, dict[str, tuple[Value, Value]]):
    """Maps each parameter's name to `(low, high)`, in its declared shape.

    Attributes:
        status: for profile intervals, maps each entry's label to how its two ends came about:
            "crossed", "bound" (the end is the edge of what is possible), "open" (it is
            infinite) or "fixed".
        better_fit: the higher maximum, if profiling found one. The ends are then NaN.
    """

    def __init__(
        self,
        entries: Entries,
        values: Array,
        ends: Array,
        shown: Sequence[int],
        level: float,
        method: str,
        status: Array | None = None,
        notes: tuple[str, ...] = (),
        better_fit: Any = None,
    ) -> None:
        low, high = (entries.split(read_only(end.copy())) for end in ends.T)
        wanted = np.isin(np.arange(len(values)), shown)
        super().__init__(
            {k: (low[k], high[k]) for k, at in entries.slices.items() if wanted[at].any()}
        )
        self.level, self.method, self.notes, self.better_fit = level, method, notes, better_fit
        self._labels = [entries.labels[entry] for entry in shown]
        self._values, self._ends = values[list(shown)], ends[list(shown)]
        pairs = [] if status is None else [tuple(status[entry]) for entry in shown]
        self.status: dict[str, tuple[str, ...]] = dict(zip(self._labels, pairs))

    @staticmethod
    def remark(status: Sequence[str]) -> str:
        """What is unusual about an interval's ends, if anything."""
        if "fixed" in status:
            return "fixed"
        words = {"bound": "{} end at a bound", "open": "open at the {} end"}
        return ", ".join(
            words[s].format(end) for s, end in zip(status, ("low", "high")) if s in words
        )

    def _report(self) -> Report:
        low, high = self._ends.T
        rows = estimate_rows(self._labels, self._values, (high - low) / 4, low, high)
        rows = [[*row[:2], *row[3:], self.remark(self.status.get(row[0], ()))] for row in rows]
        header = estimate_header(self.level)
        title = f"Confidence intervals: {self.method}"
        return Report(title, "", self.notes, [*header[:2], *header[3:], ""], rows)

    def _columns(self) -> dict[str, Any]:
        columns = {"parameter": self._labels, "estimate": self._values}
        columns |= dict(zip(("low", "high"), self._ends.T))
        return columns | dict(zip(("low_status", "high_status"), zip(*self.status.values())))
