"""The parameters as one flat vector of labelled entries on the natural scale."""

import math
import pickle
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from mlefit._base import Array, Value
from mlefit._data.columns import rows_where
from mlefit._data.levels import Finder
from mlefit._data.sparse import is_sparse, most_parameters
from mlefit._data.table import Table
from mlefit._errors import DataError, ModelError, listing, suggestion
from mlefit._likelihood.labels import places_of
from mlefit._model.constraints import Axes, Constraint, Interval, Labelled
from mlefit._model.model import Model

_MOST_LATENT = 5_000_000


@dataclass(frozen=True, eq=False)
class Entries:
    """Names, shapes, labels and bounds: plain values, which outlive the model in a result."""

    shapes: Mapping[str, tuple[int, ...]]
    labels: tuple[str, ...]
    low: Array
    high: Array
    axes: Mapping[str, Axes] = field(default_factory=dict)  # known where there are data
    coefficients: tuple[str, ...] = ()  # the parameters that a table tests, and may exponentiate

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
        """The entries meant by a name, a label such as `beta[2]` or `beta[age]`, or a term."""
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
        known = list(self.labels[self.slices[name]]) if shape else list(self.shapes)
        if shape and (places := places_of(inside, self._last_axis(name))):
            rows = np.arange(len(self.labels))[self.slices[name]].reshape(-1, shape[-1])
            return rows[:, places].ravel().tolist()
        raise ModelError(f"The model has no parameter {key!r}. {suggestion(key, known)}")

    def find_all(self, keys: Any) -> list[int]:
        """The entries meant by one key or by several, in their own order."""
        each = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
        if not each or not all(isinstance(key, str) for key in each):
            raise ModelError(
                f"Expected a name or a list of names, such as {self.labels[0]!r}; got {keys!r}."
            )
        return sorted({entry for key in each for entry in self.find(key)})

    def _last_axis(self, name: str) -> list[str]:
        if name in self.axes:
            return list(map(str, self.axes[name][-1]))
        shape = self.shapes[name]
        labels = self.labels[self.slices[name]][: shape[-1]]
        return [label[len(name) + 1 : -1].split(",", len(shape) - 1)[-1] for label in labels]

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
            if shape and len(getattr(value, "axes", ())) in (1, len(shape)):
                at, shape = self._matched(key, value, role)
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

    def _matched(self, name: str, value: Any, role: str) -> tuple[list[int], tuple[int, ...]]:
        """The entries that a pandas object's labels name, in its own order, and its shape."""
        shape = self.shapes[name]
        axes = self.axes.get(name) or [range(length) for length in shape]
        stacked = value.ndim == 1 and value.index.nlevels == len(shape) > 1
        given = list(zip(*value.index)) if stacked else value.axes
        if len(given) != len(shape):
            return self.find(name), shape
        found = [_positions(f"{role} for {name!r}", name, *pair) for pair in zip(given, axes)]
        at = np.ravel_multi_index(tuple(found) if stacked else np.ix_(*found), shape).ravel()
        if len(set(at.tolist())) < len(at):
            raise ModelError(f"{role} for {name!r} repeats a label. Give each entry once.")
        return (self.slices[name].start + at).tolist(), value.shape


def _positions(what: str, name: str, given: Any, axis: Sequence[Hashable]) -> Array:
    """Where labels are along an axis. Failing that, pandas' default index means position."""
    find, labels = Finder(axis), list(given)
    bare = [str(label).removeprefix(f"{name}[").removesuffix("]") for label in labels]
    for attempt in (labels, bare):  # as `age`, or as `beta[age]`
        if None not in (found := list(map(find, attempt))):
            return np.array(found, dtype=int)
    if labels == list(range(len(axis))):
        return np.arange(len(axis))
    unknown = listing(repr(label) for label in labels if find(label) is None)
    raise ModelError(
        f"{what} has labels that the parameter does not: {unknown}. Use {listing(axis)}, or pass "
        ".to_numpy() to match by position."
    )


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
    constraints, axes = {}, {}
    for name, constraint in model.estimated.items():
        axes[name] = constraint.axes([_axis(name, length, table) for length in constraint.shape])
        shape = tuple(map(len, axes[name]))
        plain = all(type(length) is int for length in constraint.shape)
        constraints[name] = constraint if plain else constraint.with_shape(shape)
    _check_size(model, table, {name: constraint.size for name, constraint in constraints.items()})
    return constraints, _labelled(constraints, axes, _coefficients(model, constraints))


def _axis(name: str, length: int | str, table: Table) -> Sequence[Hashable]:
    if isinstance(length, Labelled):
        return length.labels
    places = range(_length(name, length, table))
    return table.labels.get(length, places) if isinstance(length, str) else places


def _coefficients(model: Model, constraints: Mapping[str, Constraint]) -> list[str]:
    """Parameters that may be any numbers. Beside formulas, a lone number is a shape or the like."""
    built = {name for design in model.designs for name in design.outputs}
    designed = [k for k in constraints if built.intersection(model.parameters[k].shape)]
    designed = [k for k in designed if np.isinf(constraints[k].bounds()).all()]
    plain = (
        name
        for name, own in constraints.items()
        if type(own) is Interval and not own.logarithmic() and (own.shape or not designed)
    )
    return list(dict.fromkeys([*designed, *plain]))


def latent_shapes(model: Model, table: Table) -> dict[str, tuple[int, ...]]:
    """The shape of each latent array for these data."""
    shapes = {
        name: tuple(_length(name, length, table) for length in own.shape)
        for name, own in model.latents.items()
    }
    for name, shape in shapes.items():
        if math.prod(shape) > _MOST_LATENT:
            raise ModelError(
                f"{name!r} has {math.prod(shape):,} latent values; the limit is {_MOST_LATENT:,}. "
                "If its column holds identifiers and not codes from 0, convert it to text."
            )
    return shapes


def _labelled(
    constraints: Mapping[str, Constraint], axes: Mapping[str, Axes], coefficients: Sequence[str]
) -> Entries:
    labels: list[str] = []
    low: list[float] = []
    high: list[float] = []
    for name, constraint in constraints.items():
        places = product(*axes[name])
        labels += [f"{name}[{','.join(map(str, at))}]" if at else name for at in places]
        for ends, end in zip((low, high), constraint.bounds()):
            ends += np.full(constraint.shape, end, dtype=float).ravel().tolist()
    shapes = {name: constraint.shape for name, constraint in constraints.items()}
    return Entries(shapes, tuple(labels), np.array(low), np.array(high), axes, tuple(coefficients))


def resolve_parts(
    parts: Mapping[str, tuple[Model, Table]],
) -> tuple[dict[str, Constraint], Entries]:
    """`resolve` for several models, whose parameters of one name must be one."""
    constraints: dict[str, Constraint] = {}
    axes: dict[str, Axes] = {}
    coefficients: dict[str, None] = {}
    learnt: dict[tuple[str, str], Hashable] = {}
    for part, (model, table) in parts.items():
        own, entries = resolve(model, table)
        coefficients |= dict.fromkeys(entries.coefficients)
        for name, constraint in own.items():
            constraints.setdefault(name, constraint)
            used = (d for d in model.designs if set(d.outputs) & set(model.parameters[name].shape))
            for term, values in (item for design in used for item in design.constants.items()):
                if learnt.setdefault((name, term), found := pickle.dumps(values)) != found:
                    raise ModelError(
                        f"{name!r} is shared, but {term} learns other numbers from part {part!r} "
                        "than from an earlier one. Write the numbers in, as in I(x - 50), or "
                        "compute the columns first, from all the parts together."
                    )
            known = axes.setdefault(name, entries.axes[name])
            if list(map(list, known)) != list(map(list, entries.axes[name])):
                raise DataError(
                    f"{name!r} is shared, but in part {part!r} it has the entries "
                    f"{listing(entries.labels[entries.slices[name]])}, unlike in an earlier part. "
                    "Give the parts the same columns and levels, or rename it in one."
                )
    if (size := sum(c.size for c in constraints.values())) > (limit := most_parameters(True)):
        raise ModelError(f"The parts have {size:,} parameters in all; the limit is {limit:,}.")
    return constraints, _labelled(constraints, axes, list(coefficients))


def _check_size(model: Model, table: Table, sizes: Mapping[str, int]) -> None:
    """Coefficients of a sparse design count towards the higher limit only."""
    if sum(sizes.values()) <= most_parameters(sparse=False):
        return
    sparse: set[int | str] = set()  # the lengths, as declared, of such coefficients
    for key, values in table.columns.items():
        if is_sparse(values):
            sparse |= {key, values.shape[1]}
        elif values.ndim == 1:
            sparse.add(key)  # one entry per level
    dense = {k: n for k, n in sizes.items() if sparse.isdisjoint(model.parameters[k].shape)}
    for counted, limit in ((dense, most_parameters(False)), (sizes, most_parameters(True))):
        if sum(counted.values()) > limit:
            raise ModelError(
                f"With {max(counted, key=counted.__getitem__)!r} the model has "
                f"{sum(sizes.values()):,} parameters; the limit is {limit:,}, as a fit needs their "
                "whole Hessian. Use a smaller model."
            )


def _length(name: str, length: int | str, table: Table) -> int:
    if not isinstance(length, str):
        return int(length)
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
