"""Rewrite a function of latent arrays as one of the few entries that a row reads.

`(sd * u)[herd]` becomes `sd * z`, with a note of where each row finds its `z`. An array that
cannot be followed entry by entry, as through `cumsum` or a solve, is read whole.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._base import Array
from mlefit._errors import ModelError
from mlefit._model.functions import Function
from mlefit._model.latent import Unread
from mlefit._trace import arrays
from mlefit._trace.dataflow import COLUMN, LATENT, PARAMETER, SELECTIONS, Flow, bind, flows
from mlefit._trace.derivatives import scalar_rule
from mlefit._trace.places import OUTSIDE, Indexes, Places

MOST_READ = 1000  # latent values, by one row

_LONGEST_SUM = 64  # terms, that are written out
_SUMMING = "reduce_sum", "reshape", "squeeze", "transpose", "concatenate", "convert_element_type"

Term = tuple[int, Callable[["Reader", Places], Any]]  # a number of rows, and one row's value


@dataclass(eq=False)
class Reads:
    """What a rewritten function takes beside its columns: latent values, and looked-up numbers."""

    latent: dict[Hashable, tuple[str, Places]] = field(default_factory=dict)
    looked_up: dict[Hashable, tuple[Array | None, Places]] = field(default_factory=dict)

    @property
    def sizes(self) -> tuple[int, int]:
        return len(self.looked_up), len(self.latent)

    @property
    def indexes(self) -> list[Flow]:
        every = (places for _, places in (*self.latent.values(), *self.looked_up.values()))
        return list({flow.key: flow for places in every for flow in places.indexes}.values())

    def numbers(self, indexes: Indexes, count: int) -> Array:
        """The looked-up numbers, as (rows, numbers)."""
        found = np.empty((count, len(self.looked_up)))
        for k, (table, places) in enumerate(self.looked_up.values()):
            found[:, k] = places.at(indexes) if table is None else table[places.at(indexes)]
        return found

    def positions(self, indexes: Indexes, count: int, firsts: Mapping[str, int]) -> Array:
        """Where the latent values lie among those of all arrays, as (values, rows)."""
        found = np.empty((len(self.latent), count), dtype=int)
        for k, (name, places) in enumerate(self.latent.values()):
            found[k] = np.where((own := places.at(indexes)) == OUTSIDE, OUTSIDE, own + firsts[name])
        return found


@dataclass(frozen=True, eq=False)
class _Handle(Unread):
    reader: "Reader"
    flow: Flow

    def apply(self, function: Function, first: tuple[Any, ...], values: Mapping[str, Any]) -> Any:
        results, tree = self.reader.trace(function, first, values)
        return jax.tree.unflatten(tree, map(Reader.fresh(self.reader).value, results))


jax.tree_util.register_static(_Handle)


class Reader:
    """Within one trace, of these columns, looked-up numbers and latent values."""

    def __init__(self, inputs: Mapping[str, Any], numbers: Any, values: Any, reads: Reads) -> None:
        self.inputs, self.numbers, self.values, self.reads = inputs, numbers, values, reads
        self._found: dict[Hashable, Any] = {}

    def fresh(self) -> "Reader":
        """One that remembers no tracer, for use within an inner trace."""
        return Reader(self.inputs, self.numbers, self.values, self.reads)

    def handle(self, name: str, shape: tuple[int, ...]) -> Unread:
        return _Handle(self, Flow(shape, np.dtype(float), LATENT, name, whole=True))

    def trace(
        self, function: Function, first: tuple[Any, ...], values: Mapping[str, Any]
    ) -> tuple[list[Flow], Any]:
        """The flows of a function's results, and their tree."""
        latent = {k: v.flow for k, v in values.items() if isinstance(v, _Handle)}
        shapes = [jax.ShapeDtypeStruct(flow.shape, float) for flow in latent.values()]
        traced, result = jax.make_jaxpr(
            lambda *whole: function(*first, **{**values, **dict(zip(latent, whole))}),
            return_shape=True,
        )(*shapes)
        return flows(traced, list(latent.values()), self._outside), jax.tree.structure(result)

    def _outside(self, value: Any) -> Flow:
        kind = jax.typeof(value)
        for name, tracer in self.inputs.items():
            if tracer is value:
                return Flow(kind.shape, kind.dtype, COLUMN, name)
        reads = PARAMETER if isinstance(value, jax.core.Tracer) else 0
        return Flow(kind.shape, kind.dtype, reads, given=value)

    def value(self, flow: Flow) -> Any:
        """The whole array."""
        if flow not in self._found:
            self._found[flow] = self._value(flow)
        return self._found[flow]

    def _value(self, flow: Flow) -> Any:
        if flow.equation is None and flow.reads != LATENT:
            return self.inputs[flow.name] if flow.name else flow.given
        if flow.equation is None:
            return self._read_whole(flow)
        if flow.primitive in SELECTIONS and flow.operands[0].whole and not flow.whole:
            entries = [self._followed(flow, Places.of(np.array([k]))) for k in range(flow.size)]
            return jnp.stack(entries).reshape(flow.shape)
        if (key := (id(flow.equation), *flow.operands)) not in self._found:
            self._found[key] = bind(flow.equation, list(map(self.value, flow.operands)))
        return self._found[key][flow.output]

    def _read_whole(self, flow: Flow) -> Any:
        if flow.size > MOST_READ:
            raise ModelError(
                f"All {flow.size:,} values of {flow.name!r} are used together, as by a mean, a "
                f"cumulative sum, a loop or a matrix; the limit for that is {MOST_READ:,}. Pick "
                "each row's values by an index. For a chain, give ml.latent a log_density that "
                "ties each state to the one before, as by h[1:] and h[:-1]."
            )
        own = [(flow.name, k, "whole") for k in range(flow.size)]
        for key in own:
            self.reads.latent.setdefault(key, (flow.name, Places.of(np.array([key[1]]))))
        first = list(self.reads.latent).index(own[0])
        if first + flow.size > len(self.values):  # in a trace that only counts the reads
            return jnp.zeros(flow.shape)
        return self.values[first : first + flow.size].reshape(flow.shape)

    def _slot(self, known: dict[Hashable, Any], key: Hashable, meaning: Any, vector: Any) -> Any:
        known.setdefault(key, meaning)
        slot = list(known).index(key)
        return vector[slot] if slot < len(vector) else jnp.zeros(())

    def _look_up(self, table: Array | None, places: Places) -> Any:
        """A table's entry at the places, or with no table, the places themselves."""
        if (single := places.single) is not None:
            return single if table is None else table[single]
        key = places.key, None if table is None else Places.of(table).key
        found = self._slot(self.reads.looked_up, key, (table, places), self.numbers)
        return found.astype(int if table is None else table.dtype)

    def entry(self, flow: Flow, places: Places) -> Any:
        """One entry of an array."""
        if flow.equation is None and flow.reads == LATENT:
            read = flow.name, places.key
            return self._slot(self.reads.latent, read, (flow.name, places), self.values)
        if flow.size == 1:
            return jnp.reshape(self.value(flow), ())
        if not flow.reads:
            return self._look_up(flow.constant.ravel(), places)
        if (key := (flow, places.key)) not in self._found:
            follows = flow.equation and (flow.whole or places.single is None)
            found = self._followed(flow, places) if follows else None
            if found is None:
                found = self.value(flow).ravel()[self._look_up(None, places)]
            self._found[key] = found
        return self._found[key]

    def _followed(self, flow: Flow, places: Places) -> Any:
        """An entry from those of the operands, or None if the operation does not allow it."""
        name, operands = flow.primitive, flow.operands
        if name in ("gather", "dynamic_slice"):
            if not any(index.reads & ~COLUMN for index in operands[1:]):
                return self.entry(operands[0], places.in_operand(flow))
            if not operands[0].whole:
                return None
            raise ModelError(
                "An index into a latent array must be worked out from data columns alone, and "
                "not from the response, the parameters or other latent values."
            )
        if scalar_rule(flow.equation) is not None:
            spread = (np.broadcast_to(_positions(operand), flow.shape) for operand in operands)
            entries = [self.entry(o, places.through(own)) for o, own in zip(operands, spread)]
            return bind(flow.equation, entries)[0]
        if name in ("reduce_sum", "dot_general"):
            tables = _summed(flow)
            return tables and sum(self._product(flow, places, own) for own in zip(*tables))
        return self._moved(flow, places)

    def _product(self, flow: Flow, places: Places, tables: tuple[Array, ...]) -> Any:
        pairs = zip(flow.operands, tables)
        return reduce(jnp.multiply, (self.entry(o, places.through(own)) for o, own in pairs))

    def _moved(self, flow: Flow, places: Places) -> Any:
        firsts = np.cumsum([0, *(operand.size for operand in flow.operands)])
        numbered = [first + _positions(operand) for first, operand in zip(firsts, flow.operands)]
        if (moved := arrays.move(flow.primitive, numbered, flow.equation.params)) is None:
            return None
        table, found = moved[flow.output].ravel(), None
        needed = table if places.indexes else table[places.at({})]
        for first, operand in zip(firsts, flow.operands):
            if ((needed >= first) & (needed < first + operand.size)).any():
                entry = self.entry(
                    operand, places.through((table - first).clip(0, operand.size - 1))
                )
                later = found is not None and self._look_up(table >= first, places)
                found = entry if found is None else jnp.where(later, entry, found)
        return found


def _positions(flow: Flow) -> Array:
    return np.arange(flow.size).reshape(flow.shape)


def _summed(flow: Flow) -> list[Array] | None:
    """For each operand of a short sum or product, its positions as (terms, results)."""
    params = flow.equation.params
    summed, batch = params.get("dimension_numbers") or ([params["axes"]], [()])
    if (count := math.prod(flow.operands[0].shape[axis] for axis in summed[0])) > _LONGEST_SUM:
        return None
    tables = []
    for side, (operand, axes, shared) in enumerate(zip(flow.operands, summed, batch)):
        own = np.moveaxis(_positions(operand), [*axes, *shared], range(len(axes) + len(shared)))
        own = own.reshape(count, math.prod(operand.shape[axis] for axis in shared), -1)
        tables.append(own[:, :, None] if side else own[..., None])
    return [table.reshape(count, -1) for table in np.broadcast_arrays(*tables)]


def terms_of(flow: Flow) -> Iterator[Term]:
    """Batches of terms, whose total is the sum of the array's entries."""
    name, operands = flow.primitive if flow.reads & LATENT else "", flow.operands
    if name in _SUMMING or (name == "broadcast_in_dim" and flow.size == operands[0].size):
        yield from (term for operand in operands for term in terms_of(operand))
    elif name in ("add", "sub", "neg") and flow.size == 1:
        for position, operand in enumerate(operands):
            negated = name == "neg" or (name == "sub" and position)
            yield from _changed(operand, lambda _, x, sign=1 - 2 * negated: sign * x)
    elif name in ("mul", "div") and flow.size == 1 and not operands[1].reads & LATENT:
        yield from _changed(operands[0], partial(_with_factor, flow, operands[1]))
    elif name == "mul" and flow.size == 1 and not operands[0].reads & LATENT:
        yield from _changed(operands[1], partial(_with_factor, flow, operands[0]))
    elif name == "dot_general" and len(operands[0].shape) == len(operands[1].shape) == 1:
        yield operands[0].size, lambda r, at: r.entry(operands[0], at) * r.entry(operands[1], at)
    else:
        yield flow.size, lambda reader, places: reader.entry(flow, places)


def _with_factor(product: Flow, factor: Flow, reader: Reader, term: Any) -> Any:
    value = jnp.reshape(reader.value(factor), ())
    return term * value if product.primitive == "mul" else term / value


def _changed(flow: Flow, change: Callable[..., Any]) -> Iterator[Term]:
    for count, term in terms_of(flow):
        yield count, partial(lambda own, reader, places: change(reader, own(reader, places)), term)
