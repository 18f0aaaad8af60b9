"""A model in which each row comes from one of several others."""

import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._base import Array
from mlefit._blocks.components import PROPORTIONS, Group, mixture_starts
from mlefit._blocks.constraints import copies
from mlefit._blocks.intervals import beneath, censor, log_observed
from mlefit._blocks.moments import mean_of, variance_of
from mlefit._blocks.rules import (
    EXACT,
    INTERVAL,
    Row,
    call,
    check_names,
    independent,
    merged,
    natural_parameters,
    needing,
    rule,
    supported,
)
from mlefit._blocks.tails import has_tails, log_sum, log_tail
from mlefit._errors import ModelError, listing, suggestion
from mlefit._model.constraints import Constraint
from mlefit._model.latent import Latent
from mlefit._model.model import Model
from mlefit._model.vectors import simplex
from mlefit.special._derivatives import Real, as_float
from mlefit.special._inversion import invert

Groups = tuple[Group, ...]


def mixture(
    *components: Model | int, shared: str | Sequence[str] = (), order_by: str | None = None
) -> Model:
    """A mixture with weights `proportions`: `mixture(normal, 2)` or `mixture(gamma, normal)`.

    A number repeats the model before it. Copies of one model stack their parameters along a first
    axis, and are kept in increasing order so that their labels cannot swap. If there are different
    models, each parameter's name ends in the position of its component, as in `mu_1`.

    Args:
        shared: parameters that have one value, under their own name, in all components.
        order_by: the parameter that orders copies, by its first entry; by default the first.

    >>> two = ml.mixture(ml.distributions.normal, 2, shared="sigma")
    >>> ml.fit(two, [1.0, 2.0, 3.0, 21.0, 23.0]).estimates["mu"].round(3)
    array([ 2., 22.])
    """
    models, censorings = zip(*map(beneath, _listed(components)))
    for what, values in (
        ("the same censoring; censor the mixture instead", censorings),
        ("one response column; use ml.rename", [model.response for model in models]),
        (
            "to be all discrete or all continuous; mark a model of counts with "
            "model.replace(discrete=True), or use ml.hurdle for a mass at zero",
            [bool(model.discrete) for model in models],
        ),
    ):
        if len(set(values)) > 1:
            raise ModelError(f"The components of ml.mixture need {what}.")
    shared = (shared,) if isinstance(shared, str) else tuple(shared)
    return censor(_mix(_grouped(models, shared, order_by)), censorings[0])


def _listed(components: Sequence[Any]) -> list[Model]:
    models: list[Model] = []
    for previous, component in zip([None, *components], components):
        if isinstance(previous, Model) and hasattr(component, "__index__"):
            if component < 1:
                raise ModelError(f"A number of copies must be 1 or more; got {component}.")
            models += [previous] * (operator.index(component) - 1)
        else:
            models.append(independent(component, "mixture"))
    if len(models) < 2:
        raise ModelError(
            "ml.mixture needs at least two components, as in ml.mixture(model, 2) or "
            "ml.mixture(first, second)."
        )
    return models


def _grouped(models: Sequence[Model], shared: tuple[str, ...], order_by: str | None) -> Groups:
    runs = [(model, len(list(run))) for model, run in groupby(models)]
    if len(runs) > len(set(models)):
        raise ModelError("List copies of a model side by side, so that ml.mixture can order them.")
    known = merged(*(model.parameters for model in models))
    for name in shared:
        if name not in known:
            raise ModelError(f"No component has a parameter {name!r}. {suggestion(name, known)}")
    groups, position = [], 0
    for model, count in runs:
        suffix = f"_{position}" if len(runs) > 1 else ""
        own = [name for name in model.parameters if name not in shared]
        if count > 1 and not own:
            raise ModelError(f"Copies of {model.name} that share every parameter are all alike.")
        names = {name: name + suffix if name in own else name for name in model.parameters}
        leader = None if count == 1 else order_by if order_by in own else own[0]
        groups.append(Group(model, count, names, tuple(own) if count > 1 else (), leader))
        position += count
    if order_by is not None and all(group.leader != order_by for group in groups):
        known = merged(*(group.stacked for group in groups))
        raise ModelError(
            f"order_by must name a parameter that differs between copies of a model; got "
            f"{order_by!r}. {suggestion(order_by, known)}"
        )
    return tuple(groups)


def _parameters(groups: Groups) -> list[tuple[str, Constraint]]:
    declared, common = [], {}
    for group in groups:
        for name, constraint in group.model.parameters.items():
            if isinstance(constraint, Latent):
                if {name, *constraint.scales, *dict(constraint.arguments).values()} & {
                    *group.stacked
                }:
                    raise ModelError(
                        f"Copies of a model cannot each have their own latent {name!r}. Name it "
                        "and its parameters in shared=."
                    )
                constraint = constraint.renamed(group.names)
            if name in group.stacked:
                stacked = copies(constraint, group.count, increasing=name == group.leader)
                declared.append((group.names[name], stacked))
            elif group.names[name] != name:
                declared.append((group.names[name], constraint))
            elif name not in common:
                common[name] = constraint
                declared.append((name, constraint))
            elif common[name] != constraint:
                raise ModelError(f"{name!r} cannot be shared: its constraints differ.")
    return [*declared, (PROPORTIONS, simplex(sum(group.count for group in groups)))]


def _mix(groups: Groups) -> Model:
    models, parameters = [group.model for group in groups], _parameters(groups)
    columns = merged(*(model.columns for model in models))
    optional = merged(*(model.optional_columns for model in models))
    check_names((name for name, _ in parameters), columns + optional, "mixture")
    tails = all(has_tails(model) for model in models)
    moments = any(model.mean for model in models)
    titles = (g.model.name + (f", {g.count}" if g.count > 1 else "") for g in groups)
    regressed = any(model.row_parameters for model in models)
    return Model(
        rule(_log_density, groups),
        dict(parameters),
        columns,
        name=f"mixture({listing(titles)})",
        optional_columns=tuple(name for name in optional if name not in columns),
        infinite_columns=merged(*(model.infinite_columns for model in models)),
        missing_columns=merged(*(model.missing_columns for model in models)),
        designs=merged(*(model.designs for model in models)),
        response=models[0].response,
        discrete=models[0].discrete,
        ranked=any(model.ranked for model in models),
        multivariate=all(model.multivariate for model in models),
        start=rule(mixture_starts, groups),
        support=rule(_support, groups) if any(model.support for model in models) else None,
        support_description=", or ".join(merged(model.support_description for model in models)),
        sampler=rule(_draw, groups) if all(model.sampler for model in models) else None,
        log_cdf=rule(_log_tail, groups, False) if tails else None,
        log_survival=rule(_log_tail, groups, True) if tails else None,
        quantile=rule(_quantile, groups) if tails else None,
        mean=rule(_mean, groups) if moments else None,
        variance=rule(_variance, groups) if moments else None,
        row_parameters=rule(_row_parameters, groups) if regressed else None,
        log_membership=rule(_log_membership, groups),
    )


def _over_copies(group: Group, row: Row, function: Callable[[Model, Row], Any]) -> Any:
    """`function(model, row)` for each copy, along a first axis."""

    def split(values: Row, stacked: bool) -> Row:
        pairs = ((old, new) for old, new in group.names.items() if new in values)
        return {
            old: as_float(values[new]) for old, new in pairs if (old in group.stacked) == stacked
        }

    def one(own: Row, own_exact: Row) -> Any:
        notes = {EXACT: split(exact, False) | own_exact}
        return function(group.model, row | split(row, False) | own | notes)

    exact = row[EXACT] or {}
    return jax.vmap(one, axis_size=group.count)(split(row, True), split(exact, True))


def _weighted(groups: Groups, row: Row, function: Callable[[Model, Row], Any]) -> jax.Array:
    """Each component's log-probability of something, times its proportion."""
    terms = _each(groups, needing(row), function)
    if terms.ndim != 1:
        raise ModelError("Each component of ml.mixture must return one number for a row.")
    proportions = as_float(row[PROPORTIONS])
    empty = proportions == 0
    return jnp.where(empty, -jnp.inf, jnp.log(jnp.where(empty, 1.0, proportions)) + terms)


def _log_density(groups: Groups, row: Row) -> jax.Array:
    return log_sum(_weighted(groups, row, lambda model, own: call(model, "log_density", own)))


def _log_membership(groups: Groups, row: Row) -> jax.Array:
    def log_likelihood(model: Model, own: Row) -> jax.Array:
        if row[INTERVAL] is None:
            return call(model, "log_density", own)
        return log_observed(model, own, *row[INTERVAL])

    terms = _weighted(groups, row, log_likelihood)
    return terms - log_sum(terms)


def _log_tail(groups: Groups, upper: bool, row: Row) -> jax.Array:
    y = row[groups[0].model.response]
    total = log_sum(_weighted(groups, row, lambda model, own: log_tail(model, own, y, upper)))
    return jnp.where(total > 0, 0.0, total)  # the proportions sum to one only to rounding


def _quantile(groups: Groups, probability: Real, row: Row) -> jax.Array:
    def tails(y: jax.Array) -> tuple[jax.Array, jax.Array]:
        at = row | {groups[0].model.response: y}
        return _log_tail(groups, False, at), _log_tail(groups, True, at)

    return invert(tails, probability, discrete=bool(groups[0].model.discrete))


def _each(groups: Groups, row: Row, function: Callable[[Model, Row], Any]) -> jax.Array:
    return jnp.concatenate([_over_copies(group, row, function) for group in groups])


def _mean(groups: Groups, row: Row) -> jax.Array:
    return as_float(row[PROPORTIONS]) @ _each(groups, row, mean_of)


def _variance(groups: Groups, row: Row) -> jax.Array:
    shares, means = as_float(row[PROPORTIONS]), _each(groups, row, mean_of)
    return shares @ (_each(groups, row, variance_of) + (means - shares @ means) ** 2)


def _draw(groups: Groups, key: jax.Array, row: Row) -> Any:
    first, second = jax.random.split(key)
    response = groups[0].model.response

    def columns(model: Model, own: Row) -> Row:
        draw = call(model, "sampler", own, second)  # one key will do, as only one draw is kept
        return dict(draw) if isinstance(draw, Mapping) else {response: draw}

    draws = [_over_copies(group, row, columns) for group in groups]
    if any(draw.keys() != draws[0].keys() for draw in draws):
        raise ModelError("The samplers of a mixture's components must draw the same columns.")
    chosen = (jnp.cumsum(as_float(row[PROPORTIONS]))[:-1] < jax.random.uniform(first)).sum()
    draw = jax.tree.map(lambda *values: jnp.concatenate(values)[chosen], *draws)
    return draw[response] if list(draw) == [response] else draw


def _row_parameters(groups: Groups, row: Row) -> Row:
    found = {}
    for group in groups:
        for name, values in _over_copies(group, row, natural_parameters).items():
            found[group.names.get(name, name)] = values if name in group.stacked else values[0]
    return found | {PROPORTIONS: row[PROPORTIONS]}


def _support(groups: Groups, columns: Row) -> Array:
    return np.any([supported(group.model, columns) for group in groups], axis=0)
