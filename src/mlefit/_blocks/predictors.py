"""A model whose parameters depend on other columns, through linear predictors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._base import Array
from mlefit._blocks.constraints import Contrasts, Copies, copies
from mlefit._blocks.effects import Effects
from mlefit._blocks.formulas.design import Formula, parse
from mlefit._blocks.formulas.groups import split_random
from mlefit._blocks.intervals import inside_censoring
from mlefit._blocks.least_squares import least_squares
from mlefit._blocks.links import Link, linked
from mlefit._blocks.naming import with_response
from mlefit._blocks.rules import (
    EXACT,
    ROW_RULES,
    Row,
    call,
    check_names,
    independent,
    merged,
    natural_parameters,
    passed_on,
    rule,
    starts,
    supported,
)
from mlefit._errors import ModelError, suggestion
from mlefit._model.constraints import Constraint, Interval, Origin, real, to_free
from mlefit._model.model import Model
from mlefit._model.vectors import Simplex
from mlefit.special._derivatives import as_float


@dataclass(frozen=True)
class Predictor:
    """How one parameter is made from its coefficients and a row of a design matrix."""

    name: str
    link: Constraint  # whose free coordinates are linear in the terms
    matrix: str
    offset: str | None
    intercept: bool  # whether the matrix's first column is all ones
    effects: tuple[Effects, ...] = ()


Predictors = tuple[Predictor, ...]
Parsed = tuple[Formula, tuple[Effects, ...]]

_USUAL_SPREAD = 0.5  # of random effects, on the scale of a log or of the model's own scale


def regression(
    model: Model,
    response: str | None = None,
    /,
    *,
    links: Mapping[str, str] | None = None,
    **formulas: str,
) -> Model:
    """Give parameters formulas: `regression(normal, "height", mu="age + C(site)", sigma="age")`.

    Each such parameter keeps its name and becomes its labelled coefficients, on the scale that
    suits its constraint: as it is if real, the log if positive, the log-odds if in an interval,
    and the log-odds against the first entry if a simplex. A term `offset(...)` has its coefficient
    held at 1, and one such as `(1 + x | g)` adds random effects. `response` names the response's
    column, if not the model's own name for it. `links` gives parameters another scale: "probit",
    "cloglog", "logit", "log" or "identity".

    >>> doses = {"dose": [1, 2, 3, 4], "y": [2, 7, 13, 18], "trials": 20}
    >>> probit = ml.regression(ml.distributions.binomial, p="dose", links={"p": "probit"})
    >>> ml.fit(probit, doses).estimates["p"].round(2)
    array([-2.1 ,  0.84])
    """
    model = with_response(independent(model, "regression"), response)
    if not formulas:
        example = next(iter(model.parameters), "mu")
        raise ModelError(f'Give a parameter a formula, as in ml.regression(model, {example}="x").')
    for name in formulas:
        if name not in model.estimated:
            known = suggestion(name, list(model.estimated))
            raise ModelError(f"{model.name} has no parameter {name!r}. {known}")
    if not isinstance(links := links or {}, Mapping) or not links.keys() <= formulas.keys():
        raise ModelError(
            "links must be a dict whose keys have formulas, such as "
            f'{{"{next(iter(formulas))}": "log"}}; got {links!r}.'
        )
    parsed = {name: _parse(name, text, model.parameters[name]) for name, text in formulas.items()}
    chosen = {name: linked(name, model.parameters[name], link) for name, link in links.items()}
    return inside_censoring(model, lambda latent: _regress(latent, parsed, chosen))


def _parse(name: str, text: object, constraint: Constraint) -> Parsed:
    fixed, random = split_random(text.strip(" ~")) if isinstance(text, str) else (text, [])
    formula = parse(name, fixed)
    formula = formula.without_level() if isinstance(constraint, Origin) else formula
    return formula, tuple(Effects.of(name, term) for term in random)


def _regress(model: Model, formulas: dict[str, Parsed], chosen: Mapping[str, Constraint]) -> Model:
    built = {name for design in model.designs for name in design.outputs}
    parameters, links, designs = dict(model.parameters), [], list[Any]()
    for name, (formula, effects) in formulas.items():
        own = [formula, *(design for one in effects for design in one.designs)]
        if any(name in (*dict(u.arguments).values(), *u.scales) for u in model.latents.values()):
            raise ModelError(
                f"{name!r} describes latent values and no one row, so it takes no formula."
            )
        if built.intersection(parameters[name].shape):
            raise ModelError(f"{name!r} has a formula already. Give it one, with all the terms.")
        if any(model.response in design.inputs(()) for design in own):
            raise ModelError(
                f"The formula for {name!r} uses the response, {model.response!r}. Remove that "
                "term; if the response is another column, name it after the model."
            )
        link, parameters[name] = _coefficients(name, parameters[name], formula)
        if effects and parameters[name].shape != (formula.matrix,):
            raise ModelError(f"{name!r} has several entries, and so takes no random effects.")
        for one in effects:
            check_names(one.parameters, parameters, "regression")
            parameters |= one.parameters
        described = formula.matrix, formula.offset, formula.intercept, effects
        links.append(Predictor(name, chosen.get(name, link), *described))
        designs += own
    predictors = tuple(links)
    columns = merged(model.columns, *(design.outputs for design in designs))
    check_names(parameters, columns, "regression")
    rules: dict[str, Any] = {
        name: getattr(model, name) and rule(_call_with_values, model, predictors, name)
        for name in ROW_RULES
    }
    rules["row_parameters"] = rule(_row_parameters, model, predictors)
    return model.replace(
        name=f"regression({model.name})",
        parameters=parameters,
        columns=columns,
        designs=merged(model.designs, designs),
        start=model.start and rule(_start, model, predictors),
        uncensored=model.uncensored and _regress(model.uncensored, formulas, chosen),
        **passed_on(model, ["support", "response_interval"]),
        **rules,
    )


def _coefficients(name: str, old: Constraint, formula: Formula) -> tuple[Constraint, Constraint]:
    """The constraint that serves as the link, and the one on the coefficients."""
    if isinstance(old, Origin) and formula.intercept:  # which is then its only term
        return old, replace(old, shape=(formula.matrix,))
    if isinstance(old, Interval):
        return old, real((*old.shape, formula.matrix))
    if isinstance(old, Copies) and isinstance(old.each, Interval):
        each = real((*old.each.shape, formula.matrix))
        return old.each, copies(each, old.shape[0], old.increasing)
    if formula.offset:
        raise ModelError(f"{name!r} has entries that are tied together, so it takes no offset.")
    if isinstance(old, Simplex):
        return old, Contrasts((*old.shape, formula.matrix))
    if any(isinstance(length, str) for length in old.shape):
        raise ModelError(
            f"A formula for {name!r} needs its size in advance. Declare it with a number in "
            "place of the column's name."
        )
    return old, real((old.size, formula.matrix))


def _with_values(predictors: Predictors, row: Row) -> Row:
    """The row with each predictor's coefficients replaced by the parameter's value."""
    values, exact = {}, dict(row[EXACT] or {})
    for predictor in predictors:
        name, link = predictor.name, predictor.link
        linear = as_float(row[name]) @ as_float(row[predictor.matrix])
        linear += row[predictor.offset] if predictor.offset else 0
        for effects in predictor.effects:
            linear += effects.value(row)
        if isinstance(link, Interval):
            values[name] = replace(link, shape=linear.shape).constrain(linear)
            if link.bounds() == (0, 1):
                log_odds = link.log_odds(linear) if isinstance(link, Link) else linear
                exact |= {} if log_odds is None else {name: log_odds}
        elif isinstance(link, Simplex):
            values[name] = jax.nn.softmax(linear)
        else:
            values[name] = jnp.reshape(link.constrain(linear), link.shape)
    return row | values | {EXACT: exact}


def _call_with_values(model: Model, predictors: Predictors, name: str, *arguments: Any) -> Any:
    return call(model, name, _with_values(predictors, arguments[-1]), *arguments[:-1])


def _row_parameters(model: Model, predictors: Predictors, row: Row) -> Row:
    return natural_parameters(model, _with_values(predictors, row))


def _start(model: Model, predictors: Predictors, columns: Row) -> list[Row]:
    """The model's own starts as constant predictors, after least squares if that makes sense."""
    found = [_constant(predictors, start, columns) for start in starts(model, columns)]
    y, first = columns[model.response], next(iter(model.parameters))
    for predictor in predictors:
        # By convention the first parameter is the location, if any is.
        if predictor.name == first and y.ndim == 1 and _is_location(model, predictor):
            return [*_from_least_squares(model, predictors, predictor, columns), *found]
    return found


def _is_location(model: Model, predictor: Predictor) -> bool:
    return model.parameters[predictor.name] == predictor.link == real()


def _from_least_squares(
    model: Model, predictors: Predictors, location: Predictor, columns: Row
) -> list[Row]:
    y = columns[model.response]
    offset = columns[location.offset] if location.offset else 0
    coefficients = _project(location, y - offset, columns)
    residuals = columns | {model.response: y - offset - columns[location.matrix] @ coefficients}
    if not supported(model, residuals).all():
        return []  # a response that cannot be shifted has no location
    return [
        _constant(predictors, start, columns) | {location.name: coefficients}
        for start in starts(model, residuals)
    ]


def _constant(predictors: Predictors, start: Row, columns: Row) -> Row:
    """A start in which each predictor is as near as it can be to the parameter's one value."""
    names = {predictor.name for predictor in predictors}
    result = {label: v for label, v in start.items() if label.partition("[")[0] not in names}
    for predictor in predictors:
        link, value = predictor.link, np.asarray(start.get(predictor.name, np.nan), dtype=float)
        if value.ndim < len(link.shape) or not np.isfinite(value).all():
            continue
        if isinstance(link, Interval):
            free = link.linear(value) if isinstance(link, Link) else to_free(value, *link.bounds())
        elif isinstance(link, Simplex):
            free = np.log(value / value[..., :1])
        else:
            free = link.unconstrain(value)
        coefficients = np.multiply.outer(free, _unit(predictor, columns))
        if predictor.offset:
            coefficients -= _project(predictor, columns[predictor.offset], columns)
        result[predictor.name] = coefficients
        scales = [start[name] for name in ("sigma", "scale") if name in start and link == real()]
        for effects in predictor.effects:
            result |= effects.start(_USUAL_SPREAD * np.mean(scales or 1), columns)
    return result


def _unit(predictor: Predictor, columns: Row) -> Array:
    """The coefficients that bring a predictor nearest to one in every row."""
    count, width = columns[predictor.matrix].shape
    return (
        np.eye(1, width)[0] if predictor.intercept else _project(predictor, np.ones(count), columns)
    )


def _project(predictor: Predictor, target: Array, columns: Row) -> Array:
    return least_squares(columns[predictor.matrix], target, columns.get("weights"))
