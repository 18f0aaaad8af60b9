"""Columns of data, and designs, which build further columns from them."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Literal, NamedTuple, Protocol

from mlefit._base import Array


@dataclass(frozen=True)
class Column:
    """One column of data, with rows along the first axis.

    Numbers and booleans are float64, with NaN where missing; a matrix that is mostly zeros may be
    a `scipy.sparse.csr_array`. Whole numbers that a float would round keep an integer type, and
    categories are codes into `levels`. Those two mark what is missing in `gaps`.
    """

    values: Array
    kind: Literal["number", "boolean", "category"] = "number"
    labels: tuple[str, ...] | None = None  # of the second axis
    levels: tuple[Hashable, ...] = ()  # in a categorical's own order, or else sorted
    declared: bool = False  # the user gave it a categorical type, so its levels are all meant
    gaps: Array | None = None
    borrowed: bool = False  # the values may be the user's own memory, so a table must copy them

    ordered: bool = False  # its type says that the levels are ranked

    def __len__(self) -> int:
        return self.values.shape[0]

    def rearranged(self, change: Callable[[Array], Array]) -> "Column":
        """The column after the same selection or reshaping of its values and its gaps."""
        gaps = None if self.gaps is None else change(self.gaps)
        return replace(self, values=change(self.values), gaps=gaps)

    def take(self, rows: Array) -> "Column":
        """The column of these rows."""
        return replace(self.rearranged(lambda values: values[rows]), borrowed=False)


class TextUse(IntEnum):
    """What a model says about a column that turns out to be text. Higher ones need more checks."""

    AS_WRITTEN = 0  # the model lists the levels, or tidies the text itself
    CATEGORIES = 1  # every value is a category
    LABELS = 2  # it labels things, but one such as "NA" may be a gap
    UNSAID = 3  # it may well have been meant as numbers


@dataclass(frozen=True)
class Rows:
    """What a design may need to know of the rows, beyond their values."""

    count: int
    frequencies: Array | None
    name: Callable[[Array], str]  # words for the rows at some positions
    infinite: frozenset[str]  # the columns that may hold infinities


class Evidence(NamedTuple):
    """Rows of some columns, with their frequencies, from which a term learns as from all."""

    columns: Mapping[str, Column]
    frequencies: Array | None


class Design(Protocol):
    """Builds columns for a model from the user's own, as a formula does."""

    @property
    def outputs(self) -> Sequence[str]:
        """The columns it builds."""

    @property
    def constants(self) -> Mapping[str, object]:
        """What each transform learnt from the data, and without which its columns mean nothing."""

    def inputs(self, available: Collection[str]) -> Mapping[str, TextUse]:
        """The user's columns that it reads."""

    def build(
        self, columns: Mapping[str, Column], rows: Rows
    ) -> tuple["Design", Mapping[str, Column]]:
        """A design that codes later data as it coded the first, and finite outputs, row for row."""


class Regressors(Design, Protocol):
    """A design of terms with coefficients, whose inputs can be changed or come in partitions."""

    def categories(self, column: str) -> tuple[Hashable, ...] | None:
        """Once built, the levels of an input that it takes as categories, baseline first."""

    def varied(
        self, name: str, column: Callable[[str], Column], rows: Rows, built: Mapping[str, Any]
    ) -> Mapping[str, Any]:
        """The outputs that change, from those `built` with other values of one input."""

    def evidence(self, columns: Mapping[str, Column], rows: Rows) -> Mapping[str, Evidence]:
        """What some rows have to teach each factor."""

    def taught(self, evidence: Mapping[str, Evidence]) -> "Regressors":
        """The design as all the rows behind some evidence would have left it."""
