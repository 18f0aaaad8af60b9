"""The latent values at given parameters: their modes and covariances, and draws of them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from mlefit._base import Array
from mlefit._errors import ModelError
from mlefit._likelihood.marginal.factors import prior_factors
from mlefit._likelihood.marginal.integral import Integral
from mlefit._likelihood.marginal.joint import Joint
from mlefit._likelihood.marginal.modes import Modes, Surface

if TYPE_CHECKING:
    from mlefit._likelihood.marginal.likelihood import MarginalLikelihood


def modes_at(
    likelihood: MarginalLikelihood, point: Array, rng: np.random.Generator | None = None
) -> Array:
    """All the latent values' conditional modes; or with `rng`, a draw from around them."""

    def job(integral: Integral, _: Any, modes: Modes) -> Array:
        own = modes.factorization.coloured(noise[integral.joint.origins])
        return np.where(modes.found, (modes.values + own)[0], np.nan)

    noise = rng.normal(size=likelihood.reading.size) if rng else np.zeros(likelihood.reading.size)
    found = np.where(likelihood.standard, noise, np.nan)
    found[likelihood.joint.origins] = np.concatenate(likelihood.marginal.at(point, job))
    return found


def posterior(likelihood: MarginalLikelihood, point: Array, reads: Array) -> tuple[Array, Array]:
    """The modes of sets of latent values, given as (values, sets), and their covariances."""
    modes, places = modes_at(likelihood, point), _places_in_joint(likelihood)[reads]
    pairs = np.array(np.broadcast_arrays(places[:, None], places))
    same = np.where(likelihood.standard[reads], reads[:, None] == reads, np.nan)
    covariances, known = np.where(places < 0, same, 0), (pairs >= 0).all(axis=0)
    covariances[known] = likelihood.marginal.covariances(
        point, modes[likelihood.joint.origins], pairs[:, known]
    )
    return modes[reads], covariances


def _places_in_joint(likelihood: MarginalLikelihood) -> Array:
    """For each of all the latent values, its position among the joint's, or -1."""
    places = np.full(likelihood.reading.size, -1)
    places[likelihood.joint.origins] = np.arange(len(likelihood.joint.origins))
    return places


def drawn_afresh(
    likelihood: MarginalLikelihood, point: Array, rng: np.random.Generator, count: int
) -> Array:
    """Rows of all the latent values, from their own distribution."""
    noise = rng.normal(size=(count, likelihood.reading.size))
    if not (factors := list(prior_factors(likelihood))):
        return noise
    whole = Joint(
        factors, np.zeros(likelihood.reading.size, int), likelihood.standard, np.zeros(0, int)
    )
    surface = Surface(whole, np.zeros((2, 0), dtype=int))
    bounds = surface.bind(point[None], likelihood.layout.fixed)
    modes = surface.modes(bounds, 0 * noise[:1])
    if not (modes.found[0] and surface.is_normal(bounds, modes)):
        raise ModelError(
            f"Only normal latent values can be simulated, and {likelihood.model.name} gives some "
            "another log_density. Transform standard normals within the density instead."
        )
    return np.concatenate([modes.values + modes.factorization.coloured(own) for own in noise])
