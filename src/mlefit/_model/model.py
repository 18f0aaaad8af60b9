"""A log-density with the constraints on its parameters."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._errors import ModelError, suggestion
from mlefit._model.constraints import Constraint
from mlefit._model.designs import Design
from mlefit._model.functions import Function, arguments_of, make_findable
from mlefit._model.latent import Latent, Unread

# Columns of a histogram: the weight of one event, and the log-density at a perfect fit.
WORTH, SATURATED = "(worth)", "(saturated)"


@dataclass(frozen=True, eq=False)
class Model:
    """A log-density and its parameters. Make one with `model` or `joint_model`.

    The optional rules are attached with `replace`. Each is called with the parameters and
    columns that it names. `start` and `support` get whole NumPy columns; the others are
    `jax.numpy` functions of one row, like the density.

    Attributes:
        start: returns a dict of starting values, or a list of them. May name `weights`.
        support: returns true for each possible row; `support_description` says which those are.
        sampler: takes a JAX key first and draws the response, or a dict of columns.
        log_cdf, log_survival: log P(Y <= y) and log P(Y > y).
        quantile: takes a probability first.
        mean, variance: of the response.
        row_parameters: a dict of the parameters' natural values in this row, under a regression.
        log_membership: the log posterior probability of each of a mixture's components.
        response_interval: the closed interval `(low, high)` known to hold a censored row's
            response; the ends are equal in an exact row. The CDF, survival function and
            quantiles of a censored model describe the response before censoring.
        uncensored: the model beneath the censoring, with the same parameters and response.
        response: the column that those rules describe; by default `y`, or else the first.
        discrete: whether the response takes whole numbers only. It must be said where the data
            are all whole and the answer matters.
        multivariate: whether the response is a vector, so that a table of variables can be it.
        infinite_columns: columns in which an infinity is meant, such as an open interval's end.
        missing_columns: columns of numbers whose gaps mean something, and reach the density as NaN.

    The other attributes are for the building blocks to set.
    """

    log_density: Function
    parameters: Mapping[str, Constraint]
    columns: tuple[str, ...]
    name: str = "model"
    joint: bool = False
    optional_columns: tuple[str, ...] = ()
    infinite_columns: tuple[str, ...] = ()
    missing_columns: tuple[str, ...] = ()
    designs: tuple[Design, ...] = ()
    response: str = ""
    discrete: bool | None = None
    start: Function | None = None
    support: Function | None = None
    support_description: str = "in the model's support"
    sampler: Function | None = None
    log_cdf: Function | None = None
    log_survival: Function | None = None
    quantile: Function | None = None
    mean: Function | None = None
    variance: Function | None = None
    row_parameters: Function | None = None
    log_membership: Function | None = None
    response_interval: Function | None = None
    uncensored: "Model | None" = None
    multivariate: bool = False
    ranked: bool = False  # whether the response is categories, coded in their order
    parts: tuple[tuple[str, "Model"], ...] = ()
    penalties: tuple[Function, ...] = ()
    yields: tuple[str, ...] = ()
    limits: tuple[float, ...] = ()  # where the density is cut off, or only some of its sources are
    log_between: Function | None = None  # takes two ends; a quicker way than through both tails
    log_counts: Function | None = None  # takes two ends; each component's expected events there
    histogram_of: "Model | None" = None
    bin_summaries: Function | None = None  # the columns that a bin needs of its whole histogram

    def __post_init__(self) -> None:
        if not self.response and self.columns:
            object.__setattr__(self, "response", "y" if "y" in self.columns else self.columns[0])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.log_density(*args, **kwargs)

    @property
    def latents(self) -> dict[str, Latent]:
        """Those of the `parameters` that are integrated out."""
        return {name: own for name, own in self.parameters.items() if isinstance(own, Latent)}

    @property
    def estimated(self) -> dict[str, Constraint]:
        """The rest of the `parameters`."""
        return {name: own for name, own in self.parameters.items() if not isinstance(own, Latent)}

    @property
    def is_extended(self) -> bool:
        """Whether the rows are events, whose number is itself an observation."""
        return bool(self.yields) and self.histogram_of is None

    @property
    def is_penalized(self) -> bool:
        return bool(self.penalties) or any(part.penalties for _, part in self.parts)

    def replace(self, **changes: Any) -> "Model":
        """A copy with other attributes, such as a rule for starts or a sampler."""
        for option in {"infinite_columns", "missing_columns"} & changes.keys():
            given = changes[option]
            changes[option] = tuple(given) if isinstance(given, list | tuple | set) else (given,)
        model = dataclasses.replace(self, **changes)
        for name in changes.get("missing_columns", ()):
            if name not in (known := model.columns + model.optional_columns):
                raise ModelError(f"{self.name} has no column {name!r}. {suggestion(name, known)}")
        return model

    def __getstate__(self) -> dict[str, Any]:
        for name, value in vars(self).items():
            if isinstance(value, FunctionType):
                make_findable(value, Model, name)
        return vars(self)

    def __repr__(self) -> str:
        parameters, columns = ", ".join(self.parameters), ", ".join(self.columns)
        return f"<Model {self.name}: parameters {parameters}; columns {columns}>"


def call_by_name(function: Function, values: Mapping[str, Any], *first: Any) -> Any:
    """Call a model's rule with those of `values` that it names, or all if it takes `**`."""
    names, takes_any = arguments_of(function, len(first))
    if takes_any:
        return function(*first, **values)
    own = {name: values[name] for name in names if name in values}
    for value in own.values():
        if isinstance(value, Unread):
            return value.apply(function, first, own)
    return function(*first, **own)


def check_discreteness_known(model: Model, response: Array, title: str = "") -> None:
    """Refuse to guess whether whole numbers are counts, where bounds and residuals depend on it."""
    if model.discrete is None and not (response > np.floor(response)).any():
        raise ModelError(
            f"Column {title or model.response!r} holds whole numbers, and the result depends on "
            f"whether {model.name} is a model of counts. Say so with "
            "model.replace(discrete=True), or discrete=False if it is continuous."
        )


def checked_model(candidate: object) -> Model:
    """The model, or an error for a bare function."""
    if not isinstance(candidate, Model):
        raise ModelError(
            f"Expected a model, got {type(candidate).__name__}. Declare the parameters of a "
            "log-density first, as in ml.model(mu=ml.real(), sigma=ml.positive())(function)."
        )
    return candidate


def _taken_by_priors(constraints: Mapping[str, Constraint]) -> set[str]:
    taken = set()
    for name, own in constraints.items():
        if isinstance(own, Latent) and own.log_density is not None:
            for argument in list(inspect.signature(own.log_density).parameters.values())[1:]:
                if argument.name not in constraints and argument.default is argument.empty:
                    raise ModelError(
                        f"The log_density of {name!r} takes {argument.name!r}, which is not "
                        f"declared. {suggestion(argument.name, list(constraints))}"
                    )
                taken.add(argument.name)
    return taken


def _declare(constraints: dict[str, Constraint], joint: bool) -> Callable[[Function], Model]:
    for name, constraint in constraints.items():
        if not isinstance(constraint, Constraint):
            raise ModelError(
                f"Parameter {name!r} needs a constraint such as ml.real() or ml.positive(), "
                f"with the brackets; got {constraint!r}."
            )

    def wrap(function: Function) -> Model:
        function = function.log_density if isinstance(function, Model) else function
        title = getattr(function, "__name__", "<lambda>").replace("<lambda>", "model")
        arguments = inspect.signature(function).parameters.values()
        if any(a.kind in (a.POSITIONAL_ONLY, a.VAR_POSITIONAL) for a in arguments):
            raise ModelError(f"{title} must take its data and parameters as named arguments.")
        named = {a.name: a for a in arguments if a.kind is not a.VAR_KEYWORD}
        elsewhere = _taken_by_priors(constraints)
        if joint and any(isinstance(own, Latent) for own in constraints.values()):
            raise ModelError(
                "A joint model takes no latent values. Use ml.model, with a column that gives "
                "each row's place in them, and put their dependence in ml.latent's log_density."
            )
        for name in constraints:
            if name not in (*named, *elsewhere) and len(named) == len(arguments):
                raise ModelError(
                    f"Parameter {name!r} is declared but is not an argument of {title}. "
                    + suggestion(name, list(named))
                )
        data = [a for name, a in named.items() if name not in constraints]
        columns = tuple(a.name for a in data if a.default is a.empty)
        if not columns:
            raise ModelError(f"{title} has no data argument. Leave one out of the declaration.")
        optional = tuple(a.name for a in data if a.default is not a.empty)
        return Model(function, constraints, columns, title, joint, optional)

    return wrap


def model(**constraints: Constraint) -> Callable[[Function], Model]:
    """Declare the log-density of one row.

    Arguments named here are parameters; the function's other arguments are data columns.

    >>> @ml.model(rate=ml.positive())
    ... def waiting(y, rate):
    ...     return jnp.log(rate) - rate * y
    >>> round(ml.fit(waiting, [1.0, 2.0, 3.0]).estimates["rate"], 3)
    0.5
    """
    return _declare(constraints, joint=False)


def joint_model(**constraints: Constraint) -> Callable[[Function], Model]:
    """Declare a log-likelihood of dependent data, such as a time series.

    The function gets whole columns, in order, and returns the contributions or their total.
    """
    return _declare(constraints, joint=True)
