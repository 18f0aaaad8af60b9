"""Put a model and its data together."""

from collections.abc import Mapping
from typing import Any

from mlefit._data.intake import read_table
from mlefit._data.partitions import is_lazy
from mlefit._data.table import Table
from mlefit._likelihood.density import trace_density
from mlefit._likelihood.entries import resolve
from mlefit._likelihood.layout import Layout
from mlefit._likelihood.partitioned import PartitionedLikelihood, Partitions
from mlefit._likelihood.rows import RowLikelihood
from mlefit._model.model import Model, checked_model
from mlefit._trace.snapshots import snapshot


def make_likelihood(
    model: Model,
    data: Any,
    fixed: Mapping[str, Any] | None = None,
    natural: bool = False,
    **reading: Any,
) -> RowLikelihood:
    """The likelihood of a user's model and data. `reading` goes to `read_table`.

    With `natural`, the coordinates are the natural entries and no constraint is enforced.
    """
    source, model = None, checked_model(model)
    if is_lazy(data):
        source = Partitions(snapshot(model), data, reading)
        table = source.head()
    else:
        model, table = read_table(model, data, **reading)
        if table.sampling and table.weights is not None:
            # Their scale is arbitrary, and would otherwise set what counts as one standard error.
            table = table.scaled(float(table.weights.mean()))
    layout = make_layout(model, table, fixed)
    layout = layout.unconstrained() if natural else layout
    density = trace_density(model, layout, table)
    if source is not None:
        return PartitionedLikelihood(source, layout, density, table)
    return RowLikelihood(snapshot(model), layout, density, table)


def make_layout(model: Model, table: Table, fixed: Mapping[str, Any] | None) -> Layout:
    """The model's parameters for these data, some of them fixed."""
    constraints, entries = resolve(model, table)
    return Layout.holding(entries, constraints, entries.read(fixed, "The fixed value"))
