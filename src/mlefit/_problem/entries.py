"""The parameters as one flat vector of labelled entries on the natural scale."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from mlefit._base import MAX_PARAMETERS, Array, Value
from mlefit._data.columns import rows_where
from mlefit._data.table import Table
from mlefit._declare.constraints import Constraint
from mlefit._declare.model import Model
from mlefit._errors import DataError, ModelError, listing, suggestion


@dataclass(frozen=True, eq=False)
class Entries:
    """Names, shapes, labels and bounds: plain values, which outlive the model in a result."""

    shapes: Mapping[str, tuple[int, ...]]
    labels: tuple[str, ...]
    low: Array
    high: Array

    @cached_property
    def slices(self) -> dict[str, slice]:
        return consecutive({name: math.prod(shape) for name, shape in self.shapes.items()})

    def split(self, flat: Any) -> dict[str, Value]:
        """A dict in the declared shapes, behind any leading axes. NumPy scalars become floats."""
        parts = {
            name: flat[..., self.slices[name]].reshape(flat.shape[:-1] + shape)
            for name, shape in self.shapes.items()
        }
        if not isinstance(flat, np.ndarray):
            return parts
        return {name: part if part.ndim else part.item() for name, part in parts.items()}

    def find(self, key: object) -> list[int]:
        """The entries meant by a name, or by a label such as `beta[2]` or `beta[age]`."""
        if key in self.shapes:
            return list(range(len(self.labels))[self.slices[str(key)]])
        if key in self.labels:
            return [self.labels.index(str(key))]
        name, _, inside = str(key).removesuffix("]").partition("[")
        parts = [part.strip() for part in inside.split(",")]
        shape = self.shapes.get(name, ())
        if len(parts) == len(shape) and all(
            p.isdigit() and int(p) < n for p, n in zip(parts, shape)
        ):
            at = np.ravel_multi_index(tuple(map(int, parts)), shape)
            return [self.slices[name].start + int(at)]
        known = [self.labels[i] for i in self.find(name)] if shape else list(self.shapes)
        raise ModelError(f"The model has no parameter {key!r}. {suggestion(key, known)}")

    def find_one(self, key: object) -> int:
        """The single entry meant by a name or label."""
        found = self.find(key)
        if len(found) > 1:
            labels = listing(self.labels[i] for i in found)
            raise ModelError(f"{key!r} has several entries. Name one of {labels}.")
        return found[0]

    def read(self, values: Mapping[str, Any] | None, role: str) -> Array:
        """A flat vector from the user's dict of names or labels, NaN where nothing is given."""
        flat = np.full(len(self.labels), np.nan)
        if values is None:
            return flat
        if not hasattr(values, "items"):
            raise ModelError(
                f"{role} must be a dict from names to values, such as "
                f"{{{next(iter(self.shapes))!r}: 1.0}}; got {type(values).__name__}."
            )
        for key, value in _flattened(values):
            at, shape = self.find(key), self.shapes.get(key, ())
            try:
                numbers = np.asarray(value, dtype=float)
            except (TypeError, ValueError):
                numbers = np.array(np.nan)
            if not np.isfinite(numbers).all() or isinstance(value, str):
                raise ModelError(
                    f"{role} for {key!r} must be finite numbers; got {value!r}. "
                    f'To give single entries, use their labels, such as "{self.labels[at[0]]}".'
                )
            if numbers.shape not in ((), shape):
                raise ModelError(
                    f"{role} for {key!r} has shape {numbers.shape}; the parameter has {shape}."
                )
            flat[at] = numbers.ravel()
        return flat


def _flattened(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            for index, entry in value.items():
                inside = ",".join(map(str, index)) if isinstance(index, tuple) else index
                yield f"{key}[{inside}]", entry
        else:
            yield key, value


def consecutive(sizes: Mapping[str, int]) -> dict[str, slice]:
    """Slices of these sizes, laid end to end."""
    slices, start = {}, 0
    for name, size in sizes.items():
        slices[name] = slice(start, start + size)
        start += size
    return slices


def resolve(model: Model, table: Table) -> tuple[dict[str, Constraint], Entries]:
    """Give each constraint its shape for these data, and label the entries."""
    constraints, labels = {}, []
    low: list[float] = []
    high: list[float] = []
    total = 0
    for name, constraint in model.parameters.items():
        shape = tuple(_length(name, length, table) for length in constraint.shape)
        axes = [
            table.labels.get(declared, range(n)) for declared, n in zip(constraint.shape, shape)
        ]
        if shape != constraint.shape:
            constraint = constraint.with_shape(shape)
        total += constraint.size
        if total > MAX_PARAMETERS:
            raise ModelError(
                f"With {name!r} the model has {total:,} parameters; the limit is "
                f"{MAX_PARAMETERS:,}, as a fit needs their whole Hessian. Use a smaller model."
            )
        constraints[name] = constraint
        labels += [f"{name}[{','.join(map(str, at))}]" if at else name for at in product(*axes)]
        for ends, end in zip((low, high), constraint.bounds()):
            ends += np.full(shape, end, dtype=float).ravel().tolist()
    shapes = {name: constraint.shape for name, constraint in constraints.items()}
    return constraints, Entries(shapes, tuple(labels), np.array(low), np.array(high))


def _length(name: str, length: int | str, table: Table) -> int:
    if not isinstance(length, str):
        return length
    if length not in table.columns:
        raise ModelError(
            f"{name!r} takes its length from column {length!r}, which the model does not read. "
            + suggestion(length, list(table.columns))
        )
    values = table.columns[length]
    if values.ndim > 1:
        return values.shape[1]
    if length in table.labels:
        return len(table.labels[length])
    if len(rows := rows_where((values < 0) | (values != np.round(values)))):
        raise DataError(
            f"{name!r} has one entry per level of column {length!r}, which must then hold text "
            f"or codes 0, 1, 2, ..., unlike {table.name_rows(rows)}. If it is a design matrix, "
            "give it two dimensions."
        )
    return int(values.max()) + 1
