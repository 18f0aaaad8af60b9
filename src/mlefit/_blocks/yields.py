"""A model of events from several sources, whose expected numbers are parameters."""

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._base import Array
from mlefit._blocks.rules import (
    Row,
    call,
    check_names,
    independent,
    merged,
    natural_parameters,
    needing,
    rule,
    starts,
    supported,
)
from mlefit._blocks.sums import shared_parameters
from mlefit._blocks.tails import log_between, log_sum, log_tail
from mlefit._errors import ModelError, listing
from mlefit._model.constraints import positive
from mlefit._model.model import Model
from mlefit.special._derivatives import Real, as_float

Sources = dict[str, Model]  # by the name of the yield

_MINOR = 0.1  # a source's share in a start, relative to each other's


def extended(**components: Model) -> Model:
    """Events from named sources: `extended(signal=a, background=b)`.

    It adds the parameters `signal_yield` and `background_yield`, and the log-likelihood is the
    sum over rows of log(sum of yield times density), less the sum of the yields. Each density
    must integrate to 1 over the range in which events were recorded. Parameters of one name are
    shared.
    """
    if not components:
        raise ModelError("ml.extended needs named components, as in ml.extended(signal=a).")
    models = [independent(model, "extended", keeps_penalty=True) for model in components.values()]
    sources, first = {f"{name}_yield": model for name, model in components.items()}, models[0]
    if any(model.response_interval for model in models):
        raise ModelError("ml.extended takes no censored component. For ranges, use ml.binned.")
    if len({(model.response, bool(model.discrete)) for model in models}) > 1:
        raise ModelError(
            "The components of ml.extended need one response column, and to be all discrete or "
            "all continuous. Use ml.rename, or model.replace(discrete=True)."
        )
    parameters = shared_parameters(models, "extended")
    columns = merged(*(model.columns for model in models))
    optional = merged(*(model.optional_columns for model in models))
    check_names([*sources, *parameters], columns + optional, "extended")
    known = [model.discrete for model in models if model.discrete is not None]
    limits = merged(*(model.limits for model in models))
    scalar = not any(model.multivariate for model in models)
    return Model(
        rule(_log_density, sources),
        dict.fromkeys(sources, positive()) | parameters,
        columns,
        name=f"extended({listing(components)})",
        optional_columns=tuple(name for name in optional if name not in columns),
        infinite_columns=merged(*(model.infinite_columns for model in models)),
        missing_columns=merged(*(model.missing_columns for model in models)),
        designs=merged(*(model.designs for model in models)),
        response=first.response,
        discrete=known[0] if known else None,
        multivariate=not scalar,
        start=rule(_start, sources),
        support=rule(_support, sources),
        support_description="; or else ".join(merged(m.support_description for m in models)),
        limits=tuple(end for end in limits if not all(end in model.limits for model in models)),
        log_cdf=rule(_log_tail, sources, False) if scalar else None,
        log_survival=rule(_log_tail, sources, True) if scalar else None,
        row_parameters=rule(_row_parameters, sources),
        log_membership=rule(_log_membership, sources),
        log_counts=rule(_log_counts, sources),
        yields=tuple(sources),
        penalties=tuple(penalty for model in models for penalty in model.penalties),
    )


def _log_yields(sources: Sources, row: Row) -> jax.Array:
    return jnp.log(jnp.stack([as_float(row[name]) for name in sources]))


def _log_rates(sources: Sources, row: Row) -> jax.Array:
    densities = [call(model, "log_density", needing(row)) for model in sources.values()]
    if any(map(jnp.ndim, densities)):
        raise ModelError("Each component of ml.extended must return one number for a row.")
    return _log_yields(sources, row) + jnp.stack(densities)


def _log_density(sources: Sources, row: Row) -> jax.Array:
    return log_sum(_log_rates(sources, row))


def _log_membership(sources: Sources, row: Row) -> jax.Array:
    return (rates := _log_rates(sources, row)) - log_sum(rates)


def _log_counts(sources: Sources, low: Real, high: Real, row: Row) -> jax.Array:
    masses = [log_between(model, needing(row), low, high) for model in sources.values()]
    return _log_yields(sources, row) + jnp.stack(masses)


def _log_tail(sources: Sources, upper: bool, row: Row) -> jax.Array:
    tails = [log_tail(m, needing(row), row[m.response], upper) for m in sources.values()]
    yields = _log_yields(sources, row)
    return jnp.minimum(log_sum(yields + jnp.stack(tails)) - log_sum(yields), 0.0)


def _row_parameters(sources: Sources, row: Row) -> Row:
    found = {name: row[name] for name in sources}
    for model in sources.values():
        found |= natural_parameters(model, row)
    return found


def _support(sources: Sources, columns: Row) -> Array:
    return np.any([supported(model, columns) for model in sources.values()], axis=0)


def _start(sources: Sources, columns: Row) -> list[Row]:
    """Each shape from all the events, with equal yields and then with each source a minor one."""
    shapes: Row = {}
    for model in sources.values():
        shapes |= starts(model, columns, supported(model, columns))[0]
    shares = np.where(np.eye(len(sources) + 1, len(sources), -1), _MINOR, 1.0)
    yields = (
        np.unique(shares / shares.sum(axis=1, keepdims=True), axis=0) * columns["weights"].sum()
    )
    return [shapes | dict(zip(sources, own)) for own in yields]
