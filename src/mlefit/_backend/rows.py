"""Sum a density over rows in memory, by whichever back end suits it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax

from mlefit._backend.function import RowFunction
from mlefit._backend.numpy_rows import NumpyRows
from mlefit._backend.xla_rows import XlaRows
from mlefit._base import Array
from mlefit._data.sparse import is_sparse
from mlefit._data.table import Table
from mlefit._trace.graph import Unsupported

_WORTH_AN_ACCELERATOR = 2**22  # numbers in the data


def _accelerated(table: Table) -> bool:
    large = len(table) * table.width >= _WORTH_AN_ACCELERATOR
    return (
        large and jax.default_backend() != "cpu" and not any(map(is_sparse, table.columns.values()))
    )


class Rows:
    """NumPy takes all that a graph can hold, unless the work is large and there is a GPU.

    With `lengths`, the table holds several data sets end to end.
    """

    def __init__(self, density: RowFunction, table: Table, lengths: Array | None) -> None:
        self.given, self.density = (density, table, lengths), density
        splits = (not _accelerated(table) or density.has_integral) and density.split is not None
        self.numpy = NumpyRows(*self.given) if splits else None

    @cached_property
    def xla(self) -> XlaRows:
        return XlaRows(*self.given)

    def total(self, method: str, *arguments: Any) -> Sequence[Array]:
        """The result of a method that both back ends have.

        values(points, fixed, sets): the total of the finite rows, and the weight of the others.
        gradients(points, fixed, sets): the total and its gradient.
        hessians(points, fixed, sets, basis): those, and the Hessian, times any basis.
        """
        if self.numpy is not None and method not in self.density.beyond_graph:
            try:
                return getattr(self.numpy, method)(*arguments)
            except Unsupported:
                self.density.beyond_graph.add(method)
        return getattr(self.xla, method)(*arguments)
