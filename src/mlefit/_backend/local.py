"""A row function's results near one point, worked out in the few variables that each one reads.

A row's linear predictor is one variable however wide its design, so nothing here takes rows times
parameters where the design is sparse.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from mlefit._backend.blocks import Block
from mlefit._backend.designs import Dense, Design
from mlefit._backend.function import Columns, RowFunction
from mlefit._backend.interpolation import interpolated
from mlefit._backend.passes import Runner
from mlefit._base import Array, row_lengths
from mlefit._trace.derivatives import Differentiator
from mlefit._trace.graph import DATA, FREE, ZERO, Node, Unsupported, ancestry, name_of, substitute
from mlefit._trace.split import Split

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_ROWS, _NUMBERS = 2**14, 2**22  # in a stretch, and in its rows times the directions
_INTERPOLATED_ROWS = 2**18
_GATHER_COST = 8  # of an entry of the covariance, in multiplications
FEWEST_SPARSE = 48  # coordinates
LEAST_LEFT = 1e-7  # of the sum that a variance cancels down from, for it to keep nine digits


class _Result:
    """One result as a function of single coordinates, predictors and fixed entries."""

    def __init__(self, node: Node, predictors: Sequence[Node], sloped: bool) -> None:
        leaves = [n for n in ancestry([node]) if n.op == "leaf" and n.reads != DATA]
        singles = [n for n in leaves if n.reads == FREE]
        linear = [n for n in leaves if n in predictors]
        held = [n for n in leaves if not n.reads & FREE]
        self.coordinates, self.fixed = ([name_of(n)[1] for n in own] for own in (singles, held))
        self.has_slopes = sloped
        self.predictors = [predictors.index(n) for n in linear]
        self.by_row, moving = bool(node.reads & DATA), [*singles, *linear]
        (slopes,) = Differentiator().jacobian([node], moving if sloped else [])
        gradient = [slopes.get(k, ZERO) for k in range(len(moving))]
        value, *gradient = substitute([node, *gradient], {}, settle=True)
        self.value = Runner((*moving, *held), [value])
        self.sloped = Runner((*moving, *held), [value, *gradient])


@lru_cache(maxsize=64)
def _results(split: Split, sloped: bool) -> list[_Result]:
    first, last = len(split.singles), len(split.singles) + len(split.predictors)
    slots = [*(split.slots[slot] for slot in split.singles), *split.slots[split.moving :]]
    meanings = dict(zip(split.variables[:first] + split.variables[last:], slots))
    nodes = substitute(split.results, meanings)
    return [_Result(node, split.variables[first:last], sloped) for node in nodes]


def is_linear(split: Split) -> bool:
    """Whether every predictor is linear in the coordinates."""
    slots = (node for predictor in split.predictors for node in split.slots[predictor.slots])
    return all(node.op == "leaf" or not node.reads & FREE for node in slots)


class Neighbourhood:
    """A point, and a root of its covariance. The function's split must be linear.

    Raises:
        Unsupported: if the results are to be `sloped`, and a graph cannot hold their slopes.
    """

    def __init__(
        self, function: RowFunction, point: Array, fixed: Array, root: Array, sloped: bool
    ) -> None:
        assert function.split is not None
        self.function, self.split, self.fixed = function, function.split, fixed
        self.point, self.root, self.results = point, root, _results(function.split, sloped)
        # A slot that is no coordinate reads an extra one, which never moves.
        self.owners = np.array(
            [name_of(n)[1] if n.op == "leaf" and n.reads == FREE else -1 for n in self.split.slots]
        )
        self.slots = function.chain.slots(point[None], fixed)
        self.padded_root = _padded(root)

    @cached_property
    def errors(self) -> Array:
        return row_lengths(self.padded_root)

    @cached_property
    def correlation(self) -> Array:
        unit = self.padded_root / np.where(self.errors > 0, self.errors, 1)[:, None]
        return unit @ unit.T

    def stretches(self, columns: Columns, count: int) -> Iterator[tuple[int, slice, "Stretch"]]:
        """Each result's index, rows and values there. One that reads no data has a single row."""
        rows_at_most = _INTERPOLATED_ROWS if self.function.has_integral else _ROWS
        step = min(rows_at_most, _NUMBERS // max(self.root.shape[1], 1))
        alone, by_row = Block((), {}, (1,)), any(result.by_row for result in self.results)
        for k, result in enumerate(self.results):
            if not result.by_row:
                yield k, slice(None), Stretch(self, result, alone)
        for start in range(0, count * by_row, step):
            at = slice(start, min(start + step, count))
            own = {name: columns[name][at] for name in self.function.read_columns}
            rows = Block(self.split.predictors, own, (at.stop - start,))
            for k, result in enumerate(self.results):
                if result.by_row:
                    yield k, at, Stretch(self, result, rows)


def sparse_slopes(
    function: RowFunction, point: Array, fixed: Array, columns: Columns, count: int
) -> "csr_array | None":
    """Each row's slopes in the coordinates, if they are mostly zero by a design, and finite."""
    split, parts = function.split, []
    if len(point) < FEWEST_SPARSE or not count or split is None or not is_linear(split):
        return None
    try:
        near = Neighbourhood(function, point, fixed, np.zeros((len(point), 0)), sloped=True)
    except Unsupported:
        return None
    for _, _, stretch in near.stretches(columns, count):
        if not stretch.is_narrow(len(point)):
            return None
        parts.append(stretch.jacobian())
    from scipy.sparse import vstack  # slow to import

    return vstack(parts, "csr") if all(np.isfinite(part.data).all() for part in parts) else None


def _padded(moves: Array) -> Array:
    return np.r_[moves, np.zeros((1, moves.shape[1]))]


class Stretch:
    """One result in some rows, with its standard errors."""

    def __init__(self, near: Neighbourhood, result: _Result, rows: Block) -> None:
        self._near, self._result, self._rows = near, result, rows
        predictors = near.split.predictors
        self._designs = [(rows.designs[k], predictors[k].slots) for k in result.predictors]
        self._held = list(near.fixed[result.fixed])
        self._variables = self._variables_at(near.point, near.slots)
        value, *self._slopes = self._run(result.sloped, self._variables)
        self.values = np.broadcast_to(value, rows.shape)

    @cached_property
    def _steepest(self) -> tuple[Array, list[Array]]:
        if not self._result.has_slopes:
            return np.full(self._rows.shape, np.nan), []
        return self._by_pairs() or self._by_directions()

    @property
    def errors(self) -> Array:
        return self._steepest[0]

    def _variables_at(self, point: Array, slots: Array) -> list[Array]:
        linear = (design.times(slots[:, at])[0] for design, at in self._designs)
        return [*point[self._result.coordinates], *linear]

    def _run(self, runner: Runner, variables: Sequence[Array]) -> Sequence[Array]:
        def run(inputs: Sequence[Array]) -> list[Array]:
            found = runner.program(*inputs, *self._held, *self._rows.data(runner.data))
            return [np.ravel(part) for part in found]

        costly = self._near.function.has_integral and not runner.data
        return interpolated(run, variables) if costly else run(variables)

    def _value(self, variables: Sequence[Array]) -> Array:
        return np.broadcast_to(self._run(self._result.value, variables)[0], self._rows.shape)

    def at(self, point: Array) -> Array:
        """The values at another point."""
        slots = self._near.function.chain.slots(point[None], self._near.fixed)
        return self._value(self._variables_at(point, slots))

    def at_each(self, points: Array, codes: Array) -> Array:
        """The values with each row at the point that its code picks."""
        slots = self._near.function.chain.slots(points, self._near.fixed)
        linear = (design.times_each(slots[:, at].take(codes, 0)) for design, at in self._designs)
        return self._value([*points.T[self._result.coordinates].take(codes, 1), *linear])

    def moved(self, distances: Array) -> Array:
        """The values some standard errors along each row's own steepest direction."""
        rates = self._steepest[1]
        return self._value([v + distances * rate for v, rate in zip(self._variables, rates)])

    def along(self, moves: Array) -> Array:
        """The slopes along each column of `moves`, as (rows, columns)."""
        return self._combined(self._loadings(_padded(moves)), moves.shape[1]).T

    def totals(self, sums: Callable[..., Array], count: int) -> Array:
        """The slopes in `count` sums over rows, of factors or of those times a matrix's rows."""
        near, singles = self._near, self._result.coordinates
        total = np.zeros((len(near.point) + 1, count))
        for coordinate, slope in zip(singles, self._slopes):
            total[coordinate] += sums(slope)
        for (design, at), slope in zip(self._designs, self._slopes[len(singles) :]):
            matrix = design.columns.T if isinstance(design, Dense) else design.matrix
            np.add.at(total, near.owners[at], sums(slope, matrix).T)
        return total[:-1].T

    def jacobian(self) -> "csr_array":
        """The slopes in the coordinates."""
        from scipy.sparse import csr_array  # slow to import

        (count,), size, terms = self._rows.shape, len(self._near.point), self._terms()
        owners, slopes = np.empty((count, len(terms)), int), np.empty((count, len(terms)))
        for place, (k, owner, entry) in enumerate(terms):
            owners[:, place], slopes[:, place] = owner, self._slopes[k] * entry
        slopes[owners < 0] = 0
        parts = slopes.ravel(), owners.clip(0).ravel(), np.arange(count + 1) * len(terms)
        return csr_array(parts, (count, size))

    def is_narrow(self, directions: int) -> bool:
        """Whether each row reads few coordinates, compared with so many directions."""
        widths = [_width(design) for design, _ in self._designs]
        read = len(self._result.coordinates) + sum(widths)
        return bool(widths) and read * _GATHER_COST <= directions

    def _terms(self) -> list[tuple[int, Any, Any]]:
        """For each coordinate that a row reads: its variable, itself, and its factor."""
        terms: list[Any] = [(k, own, 1.0) for k, own in enumerate(self._result.coordinates)]
        for k, (design, at) in enumerate(self._designs, len(terms)):
            terms += [(k, self._near.owners[at][places], x) for places, x in _entries(design)]
        return terms

    def _loadings(self, moves: Array) -> list[Array]:
        """Each variable's change along padded moves, as (columns, rows)."""
        linear = (design.times(moves[self._near.owners[at]].T) for design, at in self._designs)
        return [*moves[self._result.coordinates, :, None], *linear]

    def _combined(self, loadings: Sequence[Array], count: int) -> Array:
        total = np.zeros((count, *self._rows.shape))
        for slope, loading in zip(self._slopes, loadings):
            total += slope * loading
        return total

    def _by_directions(self) -> tuple[Array, list[Array]]:
        """The errors, and each variable's change over one of them in the steepest direction."""
        loadings = self._loadings(self._near.padded_root)
        steepest = self._combined(loadings, self._near.root.shape[1])
        errors = row_lengths(steepest.T)
        steepest /= np.where(errors > 0, errors, np.inf)
        return errors, [np.einsum("d...,d...->...", own, steepest) for own in loadings]

    def _by_pairs(self) -> tuple[Array, list[Array]] | None:
        """The same from the covariance of the few coordinates in each row, where that pays."""
        near = self._near
        if not self.is_narrow(near.root.shape[1]):
            return None
        terms = [(k, owner, entry * near.errors[owner]) for k, owner, entry in self._terms()]
        parts = [self._slopes[k] * loading for k, _, loading in terms]
        bound = sum(map(np.abs, parts), np.zeros(self._rows.shape))
        parts = [part / np.where(bound > 0, bound, 1) for part in parts]
        leans = [
            sum(near.correlation[own, other] * part for (_, other, _), part in zip(terms, parts))
            for _, own, _ in terms
        ]
        share = sum(map(np.multiply, parts, leans), np.zeros(self._rows.shape))
        if ((share < LEAST_LEFT) & (bound > 0)).any():
            return None
        rates, length = [np.zeros(self._rows.shape) for _ in self._variables], np.sqrt(share)
        for (k, _, loading), lean in zip(terms, leans):
            rates[k] += loading * lean / np.where(length > 0, length, np.inf)
        return bound * length, rates


def _width(design: Design) -> int:
    """The most entries in a row."""
    if isinstance(design, Dense):
        return len(design.columns)
    return int(np.diff(design.matrix.indptr).max())


def _entries(design: Design) -> Iterator[tuple[Array | int, Array]]:
    """The columns and values of every row's first entry, then of its second, and so on."""
    if isinstance(design, Dense):
        yield from enumerate(design.columns)
        return
    matrix = design.matrix
    for k in range(_width(design)):
        places = matrix.indptr[:-1] + k
        values = matrix.data.take(places, mode="clip") * (places < matrix.indptr[1:])
        yield matrix.indices.take(places, mode="clip"), values
