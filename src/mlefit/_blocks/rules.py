"""How a block calls the rules of the model inside it, and offers its own.

A block writes each rule as a function of one `Row`: the columns and parameters by name, along
with these notes from the blocks outside it, each None when it does not apply.

- `_exact`: the log-odds of probabilities that a regression computed, by parameter name.
- `_needed`: whether the caller will use this value, and so asks for safe derivatives.
- `_interval`: the ends of a censored row's interval, for membership probabilities.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._base import Array
from mlefit._errors import ModelError
from mlefit._model.functions import Function, arguments_of
from mlefit._model.model import Model, call_by_name, checked_model

Row = dict[str, Any]

EXACT, NEEDED, INTERVAL = NOTES = "_exact", "_needed", "_interval"
ROW_RULES = (
    *("log_density", "sampler", "log_cdf", "log_survival", "quantile", "mean", "variance"),
    *("row_parameters", "log_membership", "log_between", "log_counts"),
)


def rule(function: Callable[..., Any], *bound: Any) -> Function:
    """A rule that is called by name, from `function(*bound, *positional, row)`."""
    return partial(_by_name, function, bound)  # unlike a closure, this can be pickled


def _by_name(
    function: Function,
    bound: tuple[Any, ...],
    /,
    *first: Any,
    _exact: Any = None,
    _needed: Any = None,
    _interval: Any = None,
    **values: Any,
) -> Any:
    return function(*bound, *first, values | dict(zip(NOTES, (_exact, _needed, _interval))))


def is_block_rule(function: Function) -> bool:
    """Whether `rule` made this function."""
    return NEEDED in arguments_of(function).names


def names_of(model: Model) -> tuple[str, ...]:
    """Every name that the model's rules may take."""
    return (*model.parameters, *model.columns, *model.optional_columns)


def call(model: Model, name: str, row: Row, *first: Any) -> Any:
    """Call one of a model's rules with its own part of the row."""
    function = getattr(model, name)
    own = (*names_of(model), *(["weights"] if name == "start" else []))
    notes = [note for note in arguments_of(function).names if note in NOTES]
    values = {key: row[key] for key in (*own, *notes) if key in row}
    if name in ("log_density", "log_cdf", "log_survival"):
        if str(getattr(function, "__module__", "")).startswith("mlefit.distributions"):
            function = _traced_once(function)
        if row.get(NEEDED) is not None and NEEDED not in notes:
            return _guarded(model, name, function, values, row[NEEDED])
    return call_by_name(function, values, *first)


@cache
def _traced_once(function: Function) -> Function:
    """A ready rule reads no variables, so one trace serves every model that is built on it."""

    def ready_rule(**values: Any) -> Any:  # a graph knows it by this name
        return call_by_name(function, values)

    jitted = jax.jit(ready_rule)
    return lambda **values: jitted(**values)


def _guarded(model: Model, name: str, function: Function, values: Row, needed: Any) -> jax.Array:
    """A rule's value, differentiated only where it is needed and the parameters can move it.

    Elsewhere, as at time zero or outside the support, a hand-written rule often has NaN
    derivatives. A `where` on the result stops those in forward mode, and one on the arguments
    stops them in reverse mode. The two evaluations share a trace, and are merged when run.
    """
    if jnp.ndim(values.get(model.response, 0)):
        return call_by_name(function, values)  # else matrices would be factorised in every row
    moving = {
        key: values[key] for key in (*model.parameters, model.response, EXACT) if key in values
    }
    evaluate = jax.jit(lambda own: call_by_name(function, values | own))
    plain = jax.lax.stop_gradient(evaluate(moving))
    live = needed & jnp.isfinite(plain) & (name == "log_density" or plain < 0)
    gated = jax.tree.map(lambda value: gate(live, value), moving)
    return jnp.where(live, evaluate(gated), jnp.where(needed, plain, -1.0))


@jax.jit
def gate(live: jax.Array, value: jax.Array) -> jax.Array:
    """The value, which passes derivatives back only where `live`. A graph skips it by name."""
    return jnp.where(live, value, jax.lax.stop_gradient(value))


def needing(row: Row, needed: Any = True) -> Row:
    """The row, for a value that will be used only where `needed` holds."""
    return row | {NEEDED: needed if row.get(NEEDED) is None else row[NEEDED] & needed}


def passed_on(model: Model, names: Iterable[str]) -> dict[str, Any]:
    """Those of these rules that the model has, shielded from the names that a block adds."""
    return {name: getattr(model, name) and rule(_pass_on, model, name) for name in names}


def _pass_on(model: Model, name: str, *arguments: Any) -> Any:
    return call(model, name, arguments[-1], *arguments[:-1])


def natural_parameters(model: Model, row: Row) -> Row:
    """The parameters as they apply to this row."""
    if model.row_parameters is None:
        return {name: row[name] for name in model.estimated}
    return dict(call(model, "row_parameters", row))


def map_response(model: Model, draw: Any, change: Callable[[Any], Any]) -> Any:
    """Change the response in a sampler's result, which may be a dict of columns."""
    if isinstance(draw, Mapping):
        return {**draw, model.response: change(draw[model.response])}
    return change(draw)


def supported(model: Model, columns: Row) -> Array:
    """Which rows the model could have produced."""
    length = len(columns[model.response])
    if model.support is None:
        return np.ones(length, dtype=bool)
    possible = np.asarray(call(model, "support", columns), dtype=bool)
    return possible.all(axis=tuple(range(1, possible.ndim))) & np.ones(length, dtype=bool)


def starts(model: Model, columns: Row, rows: Array | None = None) -> list[Row]:
    """The model's starts from some of the rows; one empty start if it has none to offer."""
    columns = {name: values for name, values in columns.items() if name not in NOTES}
    columns.setdefault("weights", np.ones(len(columns[model.response])))
    if rows is not None:
        columns = {name: values[rows] for name, values in columns.items()}
    if model.start is None or not len(columns["weights"]):
        return [{}]
    found = call(model, "start", columns)
    return [dict(start) for start in ([found] if isinstance(found, Mapping) else found)] or [{}]


def independent(
    candidate: object, block: str, keeps_penalty: bool = False, keeps_yields: bool = False
) -> Model:
    """The model, or an error unless it describes one row at a time, in a way that a block keeps."""
    model = checked_model(candidate)
    if model.joint:
        raise ModelError(
            f"ml.{block} needs a model of one row, but {model.name} is a joint model. "
            "Write the same thing into its log-likelihood."
        )
    if model.latents and block in ("extended", "binned"):
        raise ModelError(f"ml.{block} takes no latent values, as it counts events one by one.")
    if model.ranked and block in ("censored", "truncated", "normalized", "binned"):
        raise ModelError(
            f"ml.{block} cannot take {model.name}, whose categories are those that occur. Merge or "
            "leave out categories in the data."
        )
    check_nesting(model, block, keeps_penalty, keeps_yields)
    return model


def check_nesting(model: Model, block: str, keeps_penalty: bool, keeps_yields: bool) -> None:
    """Refuse a model that is more than a density of its rows."""
    reasons = (
        (model.parts, "each part has rows of its own", "combine"),
        (model.histogram_of, "its rows are the bins of one histogram", "binned"),
        (model.yields and not keeps_yields, "its yields count all the events", "extended"),
        (model.penalties and not keeps_penalty, "its penalty is of no one row", "penalized"),
    )
    for applies, reason, outer in reasons:
        if applies:
            raise ModelError(
                f"ml.{block} cannot take {model.name}, as {reason}. Apply ml.{block} first, and "
                f"ml.{outer} to the result."
            )


def at_point(model: Model, row: Row, point: Any) -> Row:
    """The row with another response, still an integer if the model indexes by it."""
    kind = jnp.result_type(row.get(model.response, 0.0), 0)
    indexes = model.discrete and jnp.issubdtype(kind, jnp.integer)
    return row | {model.response: jnp.asarray(point, jnp.int64 if indexes else jnp.float64)}


def check_names(parameters: Iterable[str], columns: Iterable[str], block: str) -> None:
    """Refuse a name that would mean two things."""
    taken = list(columns)
    for name in parameters:
        if name in taken:
            raise ModelError(
                f"In ml.{block}, the name {name!r} would stand for a parameter and also for a "
                f'column or another parameter. Change one: ml.rename(model, {name}="other").'
            )
        taken.append(name)


def merged(*groups: Iterable[Any]) -> tuple[Any, ...]:
    """The items of all groups in order, each once."""
    return tuple(dict.fromkeys(item for group in groups for item in group))
