"""The rules that follow from a density, for a model that was not given them."""

import jax
import jax.numpy as jnp

from mlefit._blocks.rules import Row, at_point, call, rule
from mlefit._blocks.tails import both_tails, has_tails, log_tail
from mlefit._model.model import Model
from mlefit.special._derivatives import Real
from mlefit.special._inversion import invert, open_uniform


def completed(model: Model) -> Model:
    """A model of one number in each row, with tails, quantiles and a sampler."""
    if model.joint or model.multivariate:
        return model
    whole = model.replace(quantile=model.quantile or rule(_quantile, model))
    if model.sampler is None and model.response_interval is None:
        whole = whole.replace(sampler=rule(_draw, whole))
    if has_tails(model):
        return whole
    return whole.replace(log_cdf=rule(_tail, model, False), log_survival=rule(_tail, model, True))


def _tail(model: Model, upper: bool, row: Row) -> jax.Array:
    return log_tail(model, row, row[model.response], upper)


def _quantile(model: Model, probability: Real, row: Row) -> jax.Array:
    row = at_point(model, row, 0)  # so that new data need no response

    def tails(y: jax.Array) -> tuple[jax.Array, jax.Array]:
        below, above = both_tails(model, row, y)
        return below, jnp.where(jnp.isnan(below), below, above)  # only the CDF checks the mass

    return invert(tails, probability, discrete=bool(model.discrete))


def _draw(model: Model, key: jax.Array, row: Row) -> jax.Array:
    return jnp.asarray(call(model, "quantile", row, open_uniform(key)))
