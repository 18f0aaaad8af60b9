"""Put a model and its data together."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mlefit._base import Array
from mlefit._data.intake import read_table
from mlefit._data.partitions import is_lazy
from mlefit._data.table import Table
from mlefit._errors import DataError, ModelError
from mlefit._likelihood.combined import CombinedLikelihood, by_part, in_part
from mlefit._likelihood.density import Density, trace_density
from mlefit._likelihood.entries import resolve, resolve_parts
from mlefit._likelihood.layout import Layout
from mlefit._likelihood.marginal.likelihood import MarginalLikelihood
from mlefit._likelihood.marginal.priors import priors_of
from mlefit._likelihood.partitioned import PartitionedLikelihood, Partitions
from mlefit._likelihood.rows import RowLikelihood
from mlefit._likelihood.terms import Terms
from mlefit._model.model import Model, checked_model
from mlefit._trace.snapshots import snapshot


class _Read(NamedTuple):
    """A model with the designs that it learnt, and its rows, or a sample of its partitions'."""

    model: Model
    table: Table
    source: Partitions | None = None

    def likelihood(self, layout: Layout) -> RowLikelihood:
        model, table, source = self
        density, terms = trace_density(model, layout, table), Terms()
        if model.penalties or model.is_extended:
            terms = Terms.of(model, layout, 1 / table.weight_scale)
        if source is not None:
            return PartitionedLikelihood(source, layout, density, table, terms)
        return rows_likelihood(model, layout, density, table, None, terms)


def rows_likelihood(
    model: Model,
    layout: Layout,
    density: Density,
    table: Table,
    lengths: Array | None,
    terms: Terms,
) -> RowLikelihood:
    """The likelihood of rows in memory."""
    if density.reading is None:
        return RowLikelihood(snapshot(model), layout, density, table, lengths, terms)
    if table.sampling:
        raise ModelError(
            "Latent values take no sampling_weights: their scale is arbitrary, yet it would set "
            "how much a group's rows count against its latent values. Use cluster= without them."
        )
    likelihood = MarginalLikelihood(snapshot(model), layout, density, table, lengths, terms)
    likelihood.priors = priors_of(model, layout.entries.shapes, density.reading.shapes)
    return likelihood


def make_likelihood(
    model: Model, data: Any, fixed: Mapping[str, Any] | None = None, **reading: Any
) -> RowLikelihood:
    """The likelihood of a user's model and data. `reading` goes to `read_table`."""
    whole = (
        checked_model(model).parts
        or model.joint
        or model.latents
        or model.yields
        or model.histogram_of
    )
    if whole and reading.get("strata") is not None:
        raise ModelError(
            "strata= needs one sample of rows, with no latent values, parts, yields or joint "
            "likelihood. Leave it out, and put the strata's differences in the model."
        )
    if not model.parts:
        read = _read(model, data, reading)
        return read.likelihood(make_layout(read.model, read.table, fixed))
    each, parts = _read_parts(model, data, reading), {}
    constraints, entries = resolve_parts({name: read[:2] for name, read in each.items()})
    layout = Layout.holding(entries, constraints, entries.read(fixed, "The fixed value"))
    for name, read in each.items():
        with in_part(name):
            parts[name] = read.likelihood(layout)
    return CombinedLikelihood(model, layout, parts, Terms.of(model, layout)).all_clustered()


def make_layout(model: Model, table: Table, fixed: Mapping[str, Any] | None) -> Layout:
    """The model's parameters for these data, some of them fixed."""
    constraints, entries = resolve(model, table)
    return Layout.holding(entries, constraints, entries.read(fixed, "The fixed value"))


def _read(model: Model, data: Any, reading: Mapping[str, Any]) -> _Read:
    if is_lazy(data):
        if model.histogram_of:
            raise DataError("A histogram's bins must all be in memory. Call .compute() on them.")
        if model.latents:
            raise DataError("Latent values need all the rows in memory. Call .compute() on them.")
        source = Partitions(snapshot(model), data, reading)
        return _Read(source.model, source.head(), source)
    model, table = read_table(model, data, **reading)
    if table.sampling and table.weights is not None:
        # Their scale is arbitrary, and would otherwise set what counts as one standard error.
        table = table.scaled(float(table.weights.mean()))
    return _Read(model, table)


def _read_parts(model: Model, data: Any, reading: Mapping[str, Any]) -> dict[str, _Read]:
    if reading.get("sampling_weights") is not None:
        raise ModelError(
            "ml.combine takes no sampling_weights: their scale is arbitrary, yet it would set how "
            "much each part counts. Use weights= for frequencies; bin weighted events, and give "
            "them a 'variance' column."
        )
    data = by_part(model, "the data", {} if isinstance(data, str | None) else data)
    weights = by_part(model, "weights", reading.get("weights"))
    groups, found = by_part(model, "cluster", reading.get("groups")), {}
    for name, part in model.parts:
        with in_part(name):
            if data[name] is None:
                raise DataError("The data have no entry of that name. Give each part its own.")
            own = {**reading, "weights": weights[name], "groups": groups[name]}
            found[name] = _read(part, data[name], own)
    return found
