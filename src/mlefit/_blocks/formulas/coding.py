"""A factor as columns, which are written out only when the matrix is built, dense or sparse."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from mlefit._base import Array
from mlefit._blocks.formulas.evaluation import Factor
from mlefit._blocks.formulas.transforms import formulaic_transforms
from mlefit._data.levels import Finder, Levels
from mlefit._data.sparse import scipy_sparse
from mlefit._errors import DataError, ModelError, listing

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Coded(Protocol):
    """The columns of one factor."""

    @property
    def labels(self) -> Sequence[str]:
        """A name for each column."""

    def filled(self) -> Array:
        """How many entries of each row are not zero."""

    def dense(self, rows: slice) -> Array:
        """Some rows as an array."""

    def sparse(self) -> "csr_array":
        """All rows as a sparse matrix."""


@dataclass(frozen=True)
class Numbers:
    """Columns that are there already."""

    labels: Sequence[str]
    values: Array

    def filled(self) -> Array:
        return np.count_nonzero(self.values, axis=1)

    def dense(self, rows: slice) -> Array:
        return self.values[rows]

    def sparse(self) -> "csr_array":
        count, width = self.values.shape
        places = np.tile(np.arange(width, dtype=np.int32), count)
        parts = self.values.ravel(), places, np.arange(count + 1) * width
        return scipy_sparse().csr_array(parts, self.values.shape)


@dataclass(frozen=True)
class Indicators:
    """A one in a single column of each row, or in none where the position is -1."""

    labels: Sequence[str]
    positions: Array

    def filled(self) -> Array:
        return self.positions >= 0

    def dense(self, rows: slice) -> Array:
        return (self.positions[rows] == np.arange(len(self.labels))[:, None]).T  # rows run fastest

    def sparse(self) -> "csr_array":
        filled = self.filled()
        starts = np.concatenate([[0], np.cumsum(filled)])
        parts = np.ones(starts[-1]), self.positions[filled], starts
        return scipy_sparse().csr_array(parts, (len(filled), len(self.labels)))


@dataclass(frozen=True)
class Contrasted:
    """Each row is its level's row of a table."""

    labels: Sequence[str]
    codes: Array
    table: "csr_array"

    def filled(self) -> Array:
        return np.diff(self.table.indptr)[self.codes]

    def dense(self, rows: slice) -> Array:
        return self.table[self.codes[rows]].toarray()

    def sparse(self) -> "csr_array":
        return self.table[self.codes]


def code_numbers(name: str, factor: Factor, reduced: bool) -> Coded:
    """A numeric factor's columns; if `reduced`, without the first."""
    values, fields = factor.column.values, factor.column.labels
    if values.ndim == 1:
        return Numbers([name], values[:, None])
    labels = [f"{name}[{field}]" for field in fields or range(values.shape[1])]
    return Numbers(labels[reduced:], values[:, int(reduced) :])


def contrasts_of(factor: Factor) -> Any:
    """The object of formulaic's that `C` was given or implies."""
    module, given = formulaic_transforms().contrasts, factor.contrasts
    if given is None:
        return module.TreatmentContrasts()
    given = given() if callable(given) else given
    return given if isinstance(given, module.Contrasts) else module.CustomContrasts(given)


def has_few_entries(contrasts: Any) -> bool:
    """Whether contrasts stay sparse however many levels there are."""
    module = formulaic_transforms().contrasts
    return isinstance(contrasts, module.TreatmentContrasts | module.SumContrasts)


def code_categories(
    name: str, contrasts: Any, codes: Array, levels: Levels, reduced: bool
) -> Coded:
    """A column for each level, or if `reduced` for each contrast."""
    module = formulaic_transforms().contrasts
    if reduced and len(levels) < 2:
        return Indicators([], np.full(len(codes), -1))
    treatment = isinstance(contrasts, module.TreatmentContrasts)
    if treatment and contrasts.base is not module.UNSET:
        if (base := Finder(levels)(contrasts.base)) is None:
            raise DataError(f"The baseline of {name} is not among its levels: {listing(levels)}.")
        contrasts = replace(contrasts, base=levels[base])
    custom = isinstance(contrasts, module.CustomContrasts)
    fields = contrasts.get_coding_column_names(list(levels), reduced)
    form = contrasts.get_factor_format(levels, reduced)
    labels = [form.format(name=name, field=field) for field in fields]
    if not (reduced or custom):
        return Indicators(labels, codes)
    if treatment:
        position = {field: index for index, field in enumerate(fields)}
        return Indicators(labels, np.array([position.get(level, -1) for level in levels])[codes])
    try:
        table = contrasts.get_coding_matrix(list(levels), reduced, sparse=True)
    except ValueError as error:
        raise ModelError(f"The contrasts of {name} do not fit its levels. {error}") from error
    if table.shape[0] != len(levels):
        raise ModelError(f"The contrasts of {name} need a row for each of {listing(levels)}.")
    return Contrasted(labels, codes, scipy_sparse().csr_array(table, dtype=float))
