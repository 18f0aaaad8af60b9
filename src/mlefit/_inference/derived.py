"""Functions of the parameters, with errors by the delta method."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._base import Array, Value, double_precision, read_only, whole_number
from mlefit._display.report import Displayed, Report, estimate_header, estimate_rows
from mlefit._errors import ModelError, listing, suggestion, warn
from mlefit._inference.intervals import Intervals
from mlefit._inference.profiles import Profile, profile_curve, profile_limits
from mlefit._inference.quantities import Quantities
from mlefit._problem.entries import Entries
from mlefit._problem.reuse import compiled
from mlefit._problem.tracing import explained
from mlefit._result.record import Record, row_lengths
from mlefit._result.wald import wald_interval
from mlefit._solve.solution import AT_BOUND, NO_MAXIMUM, NOT_CONVERGED, NOT_SMOOTH


@dataclass(frozen=True)
class Formula:
    """A user's function of the estimates dict, frozen as a program of the flat entries."""

    entries: Entries  # of its result
    program: Any  # its first column is the result, the rest its Jacobian

    @classmethod
    def of(cls, function: Any, parameters: Entries, values: Array) -> "Formula":
        if not callable(function):
            raise ModelError(
                "Expected a function of the estimates dict, such as "
                f"lambda p: 2 * p[{next(iter(parameters.shapes))!r}]; got {function!r}."
            )
        name = getattr(function, "__name__", "<lambda>").replace("<lambda>", "derived")
        shapes: dict[str, tuple[int, ...]] = {}

        def flat(at: Any) -> Any:
            result = function(parameters.split(at))
            named = result if isinstance(result, Mapping) else {name: result}
            parts = {str(key): jnp.asarray(part, dtype=float) for key, part in named.items()}
            shapes.update((key, part.shape) for key, part in parts.items())
            return jnp.concatenate([part.ravel() for part in parts.values()])

        def with_jacobian(frozen: Callable[..., Any]) -> Callable[..., Any]:
            return lambda at: jnp.column_stack([frozen(at), jax.jacfwd(frozen)(at)])

        try:
            program = compiled("derive", flat, [values], with_jacobian)
        except Exception as error:
            context = f"It gets a dict of {listing(parameters.shapes)}, and must return numbers."
            raise explained("The function", error, context) from error
        labels = tuple(
            f"{key}[{','.join(map(str, at))}]" if at else key
            for key, shape in shapes.items()
            for at in product(*map(range, shape))
        )
        unbounded = np.full(len(labels), np.inf)
        return cls(Entries(shapes, labels, -unbounded, unbounded), program)

    def at(self, values: Array) -> tuple[Array, Array]:
        """The flat result and its Jacobian."""
        both = np.asarray(self.program(values))
        return both[:, 0], both[:, 1:]


def undetermined(fit: Record, jacobian: Array, errors: Array, changes: Array) -> Array:
    """Which quantities the fit's problems leave without an error.

    `changes` holds how much each differs at each of the other points that fit equally well.
    """
    tainted = fit._involved_in(AT_BOUND, NO_MAXIMUM, NOT_CONVERGED, NOT_SMOOTH)
    return (jacobian[:, tainted] != 0).any(axis=1) | ~(np.abs(changes) <= 1e-2 * errors).all(axis=0)


@dataclass(frozen=True, eq=False, repr=False)
class Derived(Displayed):
    """A function of the estimates. Its attributes have the shape of what the function returns."""

    _fit: Record
    _entries: Entries
    _values: Array
    _root: Array
    _formula: Formula | None

    @classmethod
    def of(cls, fit: Record, function: Any) -> "Derived":
        formula = Formula.of(function, fit._entries, fit._values)
        values, jacobian = formula.at(fit._values)
        if not np.isfinite(values).all():
            raise ModelError(
                f"The function is {listing(values)} at the estimates. Check its domain."
            )
        jacobian = np.where(fit._fixed, 0, jacobian)
        root = jacobian @ fit._root
        changes = np.reshape(
            [formula.at(other)[0] - values for other in fit._alternatives], (-1, len(values))
        )
        root[undetermined(fit, jacobian, row_lengths(root), changes)] = np.nan
        if not root.shape[1] and fit.problems:
            root = np.full((len(values), 1), np.nan)
        return cls(fit, formula.entries, read_only(values.copy()), root, formula)

    def _shaped(self, flat: Array) -> Value:
        parts = self._entries.split(flat)
        return parts if len(parts) > 1 else next(iter(parts.values()))

    @property
    def estimate(self) -> Value:
        return self._shaped(self._values)

    @property
    def standard_error(self) -> Value:
        """NaN where the function depends on something that the fit could not determine."""
        return self._shaped(row_lengths(self._root))

    @property
    def covariance(self) -> Array:
        return self._root @ self._root.T

    @double_precision
    def confint(
        self, level: float = 0.95, method: str = "wald", *, progress: bool | None = None
    ) -> tuple[Value, Value]:
        """`(low, high)`, by "wald" or "profile". An open end is infinite."""
        if checked_method(method, "wald", "profile") == "wald":
            low, high = wald_interval(self._values, row_lengths(self._root), level)
            return self._shaped(low), self._shaped(high)
        varying = np.flatnonzero(row_lengths(self._root) != 0)
        ends = np.c_[self._values, self._values]
        ends[varying], status, _ = profile_limits(
            self._fit, self._quantities(), varying, level, progress
        )
        for index, pair in zip(varying, status):
            if "bound" in pair:
                warn(
                    f"The interval for {self._entries.labels[index]} has its {Intervals.remark(pair)}."
                )
        return self._shaped(ends[:, 0]), self._shaped(ends[:, 1])

    @double_precision
    def profile(
        self, index: int = 0, level: float = 0.95, *, points: int = 41, progress: bool | None = None
    ) -> Profile:
        """The profile likelihood of the quantity, or of the entry at a flat `index`."""
        index = whole_number(index, "index", 0, len(self._values) - 1)
        if row_lengths(self._root)[index] == 0:
            raise ModelError("This quantity depends on no free parameter, so it has no profile.")
        return profile_curve(self._fit, self._quantities(), index, level, points, progress)

    def _quantities(self) -> Quantities:
        self._fit._live("A profile")
        formula, entries = self._formula, self._entries
        assert formula is not None
        coordinates = np.full(len(self._values), -1)
        ends = entries.low, entries.high
        return Quantities(
            entries.labels,
            self._values,
            *ends,
            coordinates,
            lambda at: formula.program.__wrapped__(at)[:, 0],
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Derived, (self._fit, self._entries, self._values, self._root, None)

    def _columns(self) -> dict[str, Any]:
        errors = row_lengths(self._root)
        low, high = wald_interval(self._values, errors, 0.95)
        names = ("quantity", "estimate", "standard_error", "low", "high")
        return dict(zip(names, (self._entries.labels, self._values, errors, low, high)))

    def _report(self) -> Report:
        below = [f"Standard errors: delta method, {self._fit._estimator}", "Intervals: Wald"]
        if np.isnan(self._root).any():
            below.append(
                "A dash: the quantity depends on a parameter that has a problem in the fit."
            )
        rows = estimate_rows(*self._columns().values())
        return Report(
            f"Derived from: {self._fit.model_name}", "", (), estimate_header(), rows, below
        )


def checked_method(method: Any, *known: str, what: str = "method") -> str:
    """One of the known methods, in lower case."""
    if not isinstance(method, str) or method.lower() not in known:
        raise ModelError(f"Unknown {what} {method!r}. {suggestion(method, known)}")
    return method.lower()
