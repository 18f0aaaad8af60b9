"""The log-likelihood of independent parts, which each have a model and data of their own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import numpy as np

from mlefit._base import Array
from mlefit._errors import DataError, ModelError, listing, suggestion
from mlefit._likelihood.layout import Layout
from mlefit._likelihood.rows import RowLikelihood
from mlefit._likelihood.terms import Terms
from mlefit._model.model import Model

_T = TypeVar("_T")


@contextmanager
def in_part(name: str) -> Iterator[None]:
    """Say which part an error is about."""
    try:
        yield
    except (DataError, ModelError) as error:
        raise type(error)(f"In part {name!r}: {error}") from error.__cause__


def by_part(model: Model, option: str, value: Any) -> dict[str, Any]:
    """An option of `fit` for each part, from a dict, or from a column's name that all have."""
    names = [name for name, _ in model.parts]
    if value is None or isinstance(value, str):
        return dict.fromkeys(names, value)
    if not isinstance(value, Mapping):
        raise DataError(
            f"For {model.name}, {option} must be a dict by part, with keys among "
            f"{listing(map(repr, names))}; got {type(value).__name__}."
        )
    for key in value:
        if key not in names:
            raise DataError(f"{option} names {key!r}, which is no part. {suggestion(key, names)}")
    return {name: value.get(name) for name in names}


class CombinedLikelihood(RowLikelihood):
    """The parts share one layout. In a sample, a part that is kept whole counts for its share.

    A part of one row, a histogram or a joint model's total cannot show its own variance. `map`
    leaves it out, and `known_information` has what its model says.
    """

    def __init__(
        self,
        model: Model,
        layout: Layout,
        parts: Mapping[str, RowLikelihood],
        terms: Terms,
        shares: Sequence[float] | None = None,
    ) -> None:
        self.model, self.layout, self.size, self.terms = model, layout, layout.size, terms
        self._parts, self.shares = parts, shares or [1.0] * len(parts)
        each = parts.values()
        self.lengths, self.n_sets = next((part.lengths, part.n_sets) for part in each)
        self.n_rows = sum(part.n_rows for part in each)
        self.n_dropped = sum(part.n_dropped for part in each)
        self.n_observations = sum(p.n_observations * s for p, s in zip(each, self.shares))
        self.n_observations = int(total) if (total := self.n_observations) % 1 == 0 else total
        self.sampling, self.weight_scale = False, 1.0
        self.on_evaluation, self.evaluations, self.differenced = lambda: None, 0, False

    def _of_one_part(self) -> NoReturn:
        raise ModelError(
            f"{self.model.name} has a data set for each of {listing(map(repr, self.parts))}, and "
            "this works on one. Name it with part=, where the call has that option."
        )

    table = density = function = property(_of_one_part)  # type: ignore[assignment]

    @property
    def parts(self) -> Mapping[str, RowLikelihood]:
        return self._parts

    def with_parts(self, change: Callable[[RowLikelihood], RowLikelihood]) -> "CombinedLikelihood":
        """The same model with each part changed, as to other rows."""
        parts = {name: change(part) for name, part in self.parts.items()}
        return CombinedLikelihood(self.model, self.layout, parts, self.terms, self.shares)

    @property
    def hessian_cost(self) -> int:
        return max(part.hessian_cost for part in self.parts.values())

    @property
    def has_scores(self) -> bool:
        return not all(part.is_one_unit for part in self.parts.values())

    @property
    def has_groups(self) -> bool:
        return any(part.has_groups for part in self.parts.values())

    has_strata = False  # type: ignore[assignment]

    def need_memory(self, purpose: str) -> None:
        for part in self.parts.values():
            part.need_memory(purpose)

    def digests(self) -> Mapping[str, str]:
        parts = sorted(self.parts.items())
        return {f"{name}.{k}": v for name, part in parts for k, v in part.digests().items()}

    def with_layout(self, layout: Layout) -> RowLikelihood:
        parts = {name: part.with_layout(layout) for name, part in self.parts.items()}
        return CombinedLikelihood(self.model, layout, parts, self.terms.with_layout(layout))

    def with_groups(self, groups: Any) -> RowLikelihood:
        parts = dict(self.parts)
        for name, labels in by_part(self.model, "cluster", groups).items():
            with in_part(name):
                if labels is not None and not parts[name].is_one_unit:
                    parts[name] = parts[name].with_groups(labels)
        return CombinedLikelihood(self.model, self.layout, parts, self.terms).all_clustered()

    def by_independent_groups(self) -> RowLikelihood:
        if not self.model.latents:
            return self
        return self.with_parts(lambda part: part.by_independent_groups()).all_clustered()

    def all_clustered(self) -> RowLikelihood:
        """Where some parts have clusters, each row of the others is one of its own."""
        if not self.has_groups:
            return self
        return self.with_parts(lambda p: p if p.has_groups or p.is_one_unit else p.rows_as_groups())

    def only(self, index: int) -> RowLikelihood:
        return self.with_parts(lambda part: part.only(index))

    def _sampled(self, choices: Sequence[Sequence[RowLikelihood]]) -> list[RowLikelihood]:
        """From each part's own samples, which end with the whole, one for each of the largest's."""
        largest, found = max(choices, key=lambda own: own[-1].n_rows), []
        for sample in largest[:-1]:
            wanted, parts, shares = sample.n_rows / largest[-1].n_rows, {}, []
            for name, own, share in zip(self.parts, choices, self.shares):
                parts[name] = next(s for s in own if s.n_rows / own[-1].n_rows >= wanted / 2)
                shares.append(share * wanted * own[-1].n_rows / parts[name].n_rows)
            terms = self.terms.scaled(wanted)
            found.append(CombinedLikelihood(self.model, self.layout, parts, terms, shares))
        return found  # type: ignore[return-value]

    def samples(self, seed: int) -> list[RowLikelihood]:
        return self._sampled([[*part.samples(seed), part] for part in self.parts.values()])

    def sketch(self) -> RowLikelihood:
        sketches = [list(dict.fromkeys([part.sketch(), part])) for part in self.parts.values()]
        return (self._sampled(sketches) or [self])[0]

    def finer(self) -> RowLikelihood | None:
        coarse = any(part.finer() for part in self.parts.values())
        return self.with_parts(lambda part: part.finer() or part) if coarse else None

    def example_rows(self) -> Mapping[str, Array]:
        each = {name: part.example_rows() for name, part in self.parts.items()}
        columns = {f"{name}.{k}": v for name, own in each.items() for k, v in own.items()}
        count = max(map(len, columns.values()))
        return {name: v[np.arange(count) * len(v) // count] for name, v in columns.items()}

    def suggested_starts(self) -> Array:
        """Where parts differ over a parameter, the one with more rows has its way."""
        parts = sorted(self.parts.values(), key=lambda part: part.n_rows)
        each = [own for part in parts if len(own := part.suggested_starts())]
        starts = np.full((max(map(len, each), default=0), self.size), np.nan)
        for own in (own[np.arange(len(starts)) % len(own)] for own in each):
            starts = np.where(np.isnan(own), starts, own)
        return starts

    def event_totals(self) -> Mapping[str, float]:
        return {k: v for part in self.parts.values() for k, v in part.event_totals().items()}

    def coefficients(self) -> Array:
        return np.all([part.coefficients() | ~part.reads() for part in self.parts.values()], axis=0)

    def has_one_maximum(self, point: Array, concave: bool = False) -> bool:
        each = (part.has_one_maximum(point, concave=True) for part in self.parts.values())
        return all(each) and self.terms.are_concave(point, self.layout)

    def score_spread(self, point: Array, basis: Array) -> Array:
        spread = self.terms.penalty(point, self.layout.fixed, basis)
        for part, share in zip(self.parts.values(), self.shares):
            spread = spread + share * part.score_spread(point, basis)
        return spread

    def penalty(self, point: Array, basis: Array | None = None) -> Any:
        return super().penalty(point, basis) + sum(
            p.penalty(point, basis) for p in self.parts.values()
        )

    def known_information(self, point: Array, basis: Array) -> Any:
        return self.terms.penalty(point, self.layout.fixed, basis) + sum(
            part.information(point, basis) if part.is_one_unit else part.penalty(point, basis)
            for part in self.parts.values()
        )

    def formula_error(self, points: Array, sets: Array | None = None) -> Array:
        return np.sum([part.formula_error(points, sets) for part in self.parts.values()], axis=0)

    def _at_fault(self, points: Array) -> tuple[str, RowLikelihood]:
        """The part that has derivatives at the fewest of the points."""

        def sound(item: tuple[str, RowLikelihood]) -> tuple[int, int]:
            value, gradient = item[1].gradients(points)
            return np.isfinite(value).sum(), np.isfinite(gradient).all(axis=1).sum()

        return min(self.parts.items(), key=sound)

    def impossible(self, points: Array) -> DataError | ModelError:
        name, part = self._at_fault(points)
        if np.isfinite(part.values(points)).all():
            return self.impossible_penalty()
        return type(error := part.impossible(points))(f"In part {name!r}: {error}")

    def explain_derivatives(self, point: Array) -> str:
        return self._at_fault(point[None])[1].explain_derivatives(point)

    def map(self, function: Callable[[RowLikelihood], _T]) -> list[_T]:
        parts = (part for part in self.parts.values() if not part.is_one_unit)
        return [result for part in parts for result in part.map(function)]

    def row_totals(self, method: str, points: Array, *rest: Array | None) -> Sequence[Array]:
        each = [part.total(method, points, *rest) for part in self.parts.values()]
        return [sum(s * own for s, own in zip(self.shares, sums)) for sums in zip(*each)]  # type: ignore[misc]

    def traced_rows(self, point: Any) -> Any:
        return sum(part.traced(point) for part in self.parts.values())
