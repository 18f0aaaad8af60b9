"""Links other than the one that a parameter's own constraint gives."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from mlefit._base import Array
from mlefit._errors import ModelError, suggestion
from mlefit._model.constraints import Constraint, Interval
from mlefit.special._elementary import log_failure, log_normal_cdf, log_sigmoid

_LINKS = ("logit", "probit", "cloglog", "log", "identity")


@dataclass(frozen=True)
class Link(Interval):
    """Makes a parameter that is confined to an interval from a linear predictor."""

    name: str = ""

    @property
    def _span(self) -> tuple[float, float]:
        """Where a link of probabilities starts, and how far it reaches."""
        width = self.high - self.low
        return (self.low, width) if math.isfinite(width) else (0.0, 1.0)

    def _log_shares(self, linear: jax.Array) -> tuple[jax.Array, jax.Array]:
        if self.name == "cloglog":
            return log_failure(linear), -jnp.exp(linear)
        log_cdf = log_normal_cdf if self.name == "probit" else log_sigmoid
        return log_cdf(linear), log_cdf(-linear)

    def log_odds(self, linear: jax.Array) -> jax.Array | None:
        """Of a probability, with all their digits, if the link has them."""
        if self.name in ("log", "identity"):
            return None
        return jnp.subtract(*self._log_shares(linear))

    def constrain(self, free: jax.Array) -> jax.Array:
        """NaN where the link leaves the interval, which makes such a row impossible."""
        if self.name in ("log", "identity"):
            value = jnp.exp(free) if self.name == "log" else free
        else:
            value = self._span[0] + self._span[1] * jnp.exp(self._log_shares(free)[0])
        return jnp.where((value >= self.low) & (value <= self.high), value, np.nan)

    def linear(self, value: Array) -> Array:
        """Invert `constrain`."""
        if self.name in ("log", "identity"):
            return np.log(value) if self.name == "log" else value
        share = (value - self._span[0]) / self._span[1]
        if self.name == "cloglog":
            return np.log(-np.log1p(-share))
        return (scipy.special.ndtri if self.name == "probit" else scipy.special.logit)(share)


def linked(parameter: str, constraint: Constraint, name: Any) -> Constraint:
    """The link of that name, which is the constraint itself if it is the usual one."""
    if name not in _LINKS:
        raise ModelError(f"Unknown link {name!r} for {parameter!r}. {suggestion(name, _LINKS)}")
    if not isinstance(constraint, Interval):
        raise ModelError(f"{parameter!r} has entries that are tied together, so it takes no link.")
    low, high = constraint.bounds()
    usual = {(-math.inf, math.inf): "identity", (0, math.inf): "log"}.get((low, high))
    if name == ("logit" if math.isfinite(high - low) else usual):
        return constraint
    if name != "identity" and high <= 0 and (name == "log" or math.isinf(low)):
        raise ModelError(f"The {name} link cannot make {parameter!r} {constraint.describe()}.")
    return Link(low, high, constraint.shape, name)
