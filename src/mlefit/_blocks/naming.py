"""Other names for a model's columns and parameters."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mlefit._blocks.intervals import beneath, censor
from mlefit._blocks.rules import (
    EXACT,
    NOTES,
    ROW_RULES,
    Row,
    call,
    check_nesting,
    names_of,
    rule,
    starts,
)
from mlefit._errors import ModelError, suggestion
from mlefit._model.constraints import Constraint
from mlefit._model.latent import Latent
from mlefit._model.model import Model, checked_model

Names = dict[str, str]  # old to new


def rename(model: Model, /, **names: str) -> Model:
    """The same model with other names for columns or parameters: `rename(weibull, y="time")`.

    Formulas keep the names that are written in them.
    """
    check_nesting(checked_model(model), "rename", keeps_penalty=False, keeps_yields=True)
    built = {name for design in model.designs for name in design.outputs}
    known = [name for name in names_of(model) if name not in built]
    for old, new in names.items():
        if old not in known:
            raise ModelError(
                f"{model.name} has no column or parameter {old!r}. {suggestion(old, known)}"
            )
        if not isinstance(new, str) or not new:
            raise ModelError(f"The new name for {old!r} must be text; got {new!r:.60}.")
    renamed = [names.get(name, name) for name in names_of(model)]
    for old, new in names.items():
        if renamed.count(new) > 1 or new in NOTES:
            raise ModelError(
                f"{old!r} cannot be called {new!r}: {model.name} already uses that name. "
                "Choose another, or rename both with ml.rename."
            )
    latent, how = beneath(model)
    if how is not None:
        named = {k: v for k, v in vars(how).items() if k != "side" and v in names}
        how = replace(how, **{field: names[old] for field, old in named.items()})
    return censor(_renamed(latent, names), how)


def with_response(model: Model, response: object) -> Model:
    """The model with this name for its response, if one is given."""
    if response is None or (isinstance(response, str) and response == model.response):
        return model
    if not isinstance(response, str) or "~" in response:
        raise ModelError(
            f"The argument after the model is the name of the response's column; got "
            f"{response!r:.60}. Data go to ml.fit, and formulas go by parameter, as in "
            f'ml.regression(model, "y", {next(iter(model.parameters), "mu")}="x + z").'
        )
    renamed = rename(model.replace(penalties=()), **{model.response: response})
    return renamed.replace(penalties=model.penalties)


def _renamed(model: Model, names: Names) -> Model:
    def each(columns: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(names.get(name, name) for name in columns)

    description = model.support_description
    for old, new in names.items():
        description = description.replace(repr(old), repr(new))
    rules: dict[str, Any] = {
        name: getattr(model, name) and rule(_call_renamed, model, names, name)
        for name in (*ROW_RULES, "support", "response_interval")
    }
    return model.replace(
        parameters={names.get(k, k): _reshaped(v, names) for k, v in model.parameters.items()},
        columns=each(model.columns),
        optional_columns=each(model.optional_columns),
        infinite_columns=each(model.infinite_columns),
        missing_columns=each(model.missing_columns),
        response=names.get(model.response, model.response),
        support_description=description,
        yields=each(model.yields),
        start=model.start and rule(_start, model, names),
        uncensored=model.uncensored and _renamed(model.uncensored, names),
        **rules,
    )


def _reshaped(constraint: Constraint, names: Names) -> Constraint:
    shape: tuple[Any, ...] = tuple(names.get(length, length) for length in constraint.shape)
    constraint = constraint.renamed(names) if isinstance(constraint, Latent) else constraint
    return constraint if shape == constraint.shape else constraint.with_shape(shape)


def _old_row(model: Model, names: Names, row: Row) -> Row:
    def restored(values: Row) -> Row:
        pairs = ((old, names.get(old, old)) for old in names_of(model))
        return {old: values[new] for old, new in pairs if new in values}

    kept = {name: row[name] for name in (*NOTES, "weights") if name in row}
    return kept | restored(row) | {EXACT: restored(row[EXACT] or {})}


def _call_renamed(model: Model, names: Names, name: str, *arguments: Any) -> Any:
    result = call(model, name, _old_row(model, names, arguments[-1]), *arguments[:-1])
    if isinstance(result, Mapping):
        return {names.get(key, key): value for key, value in result.items()}
    return result


def _start(model: Model, names: Names, columns: Row) -> list[Row]:
    def relabelled(label: str) -> str:
        name, bracket, entry = label.partition("[")
        return names.get(name, name) + bracket + entry

    found = starts(model, _old_row(model, names, columns))
    return [{relabelled(label): value for label, value in start.items()} for start in found]
