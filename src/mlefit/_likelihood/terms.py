"""What a log-likelihood holds once, and not for each row: penalties, and the expected events."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from mlefit._backend import shape
from mlefit._backend.function import RowFunction
from mlefit._backend.rows import Rows
from mlefit._base import Array
from mlefit._data.table import Table
from mlefit._errors import ModelError
from mlefit._likelihood.density import trace_density
from mlefit._likelihood.layout import Layout
from mlefit._model.functions import Function
from mlefit._model.model import Model, call_by_name

_ONE_ROW = Table({"(once)": np.zeros(1)})
_FAR_OUT = 1e20, -1e20, 1e40, -1e40


def _total_of(function: Function, /, **values: Any) -> Any:
    del values["(once)"]
    return jnp.sum(call_by_name(function, values))


def _less_the_yields(names: tuple[str, ...], /, **values: Any) -> Any:
    return -sum(values[name] for name in names)


def _on_one_row(function: RowFunction, layout: Layout) -> Rows:
    function = RowFunction.of(function.frozen, layout.pieces, function.columns, False)
    return Rows(function, _ONE_ROW, None)


@dataclass(frozen=True)
class Terms:
    """Each is the density of one row with no data. A sample of the rows gets its `share`."""

    penalties: tuple[Rows, ...] = ()
    events: tuple[Rows, ...] = ()
    share: float = 1.0

    @classmethod
    def of(cls, model: Model, layout: Layout, share: float = 1.0) -> "Terms":
        def traced(function: Function) -> Rows:
            own = Model(function, model.estimated, ("(once)",), f"The penalty of {model.name}")
            density = trace_density(own, layout, _ONE_ROW, uses_all=False)
            return _on_one_row(RowFunction(density.frozen, (), density.columns, False), layout)

        penalties = (traced(partial(_total_of, penalty)) for penalty in model.penalties)
        events = [partial(_less_the_yields, model.yields)] * model.is_extended
        terms = cls(tuple(penalties), tuple(map(traced, events)), share)
        if terms.penalties:
            terms._check_sign(layout, model.name)
        return terms

    def __bool__(self) -> bool:
        return bool(self.penalties or self.events)

    def scaled(self, factor: float) -> "Terms":
        return replace(self, share=self.share * factor) if self else self

    def with_layout(self, layout: Layout) -> "Terms":
        kinds = self.penalties, self.events
        penalties, events = (tuple(_on_one_row(r.density, layout) for r in own) for own in kinds)
        return Terms(penalties, events, self.share)

    def added(
        self, sums: Sequence[Array], method: str, points: Array, fixed: Array, *basis: Any
    ) -> Sequence[Array]:
        """The rows' sums, as `Rows.total` gives them, with these terms."""
        for term in (*self.penalties, *self.events):
            own = term.total(method, points, fixed, None, *basis)
            sums = [total + self.share * part for total, part in zip(sums, own)]
        return sums

    def penalty(self, point: Array, fixed: Array, basis: Array | None = None) -> Any:
        """The penalties' sum at a point, or with a basis, their information along it."""
        if basis is None:
            found = (term.total("values", point[None], fixed, None)[0] for term in self.penalties)
            return self.share * sum(float(value[0]) for value in found)
        bends = (t.total("hessians", point[None], fixed, None, basis)[2] for t in self.penalties)
        return -self.share * sum(basis.T @ bend[0] for bend in bends)

    def _check_sign(self, layout: Layout, name: str) -> None:
        """Refuse a penalty that rewards large values, as a ridge without its minus sign does."""
        plain = ~layout.logarithmic * np.random.default_rng(0).uniform(1, 2, layout.size)
        far = [self.penalty(reach * plain, layout.fixed) for reach in _FAR_OUT]
        near, beyond = np.reshape(far, (2, 2))
        if (near > 0).all() and (beyond > near * _FAR_OUT[2] / _FAR_OUT[0] / 2).all():
            raise ModelError(
                f"The penalty of {name} grows without limit with the parameters. It is added to "
                "the log-likelihood, so a ridge needs a minus sign: -jnp.sum(beta**2)."
            )

    def traced(self, point: Any, fixed: Array) -> Any:
        terms = (*self.penalties, *self.events)
        return self.share * sum(term.density.traced(point, fixed, [0.0]) for term in terms)

    def are_concave(self, point: Array, layout: Layout) -> bool:
        given = point, layout.fixed, layout.logarithmic, _ONE_ROW.columns, 1, True
        return all(
            shape.has_one_maximum(t.density, *given) for t in (*self.penalties, *self.events)
        )
