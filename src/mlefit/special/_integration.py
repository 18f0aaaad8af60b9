"""The log of an integral or sum, as one operation of a trace.

A graph reads the integrand out of it, and integrates adaptively in NumPy. What is written here
runs only where a graph cannot, and has the fixed effort that compiled code needs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._base import Array
from mlefit.special._derivatives import Real, as_float

Integrand = Callable[[jax.Array], jax.Array]

NEAREST, FARTHEST = 1e-290, 1e150  # distances from an end, short of where squares overflow
NEAREST_RELATIVE = 2.0**-44  # to an end's own size: closer points have few digits of distance
ESCAPED = 1e60  # a distance at which mass that still grows is taken to be infinite

_LOG_MESH = np.array([-700.0, -40, -12, -4, 0, 4, 12, 40, 350])
_HALVINGS = 96
_COUNTS = 4096  # that are summed, around the likeliest
_SCOUTS = np.unique(np.rint(np.r_[0, np.geomspace(1, 1e9, 120)]))


def chebyshev_rule(count: int) -> tuple[Array, Array, Array]:
    """Clenshaw-Curtis nodes and weights on (0, 1), and rows that give the series' last terms."""
    angles, degrees = np.linspace(np.pi, 0, count), np.arange(count)
    terms = np.linalg.inv(np.cos(np.outer(angles, degrees)))
    return (1 + np.cos(angles)) / 2, 1 / (1 - degrees[::2] ** 2) @ terms[::2], terms[-3:]


_POSITIONS, _WEIGHTS, _LAST_TERMS = chebyshev_rule(17)


@jax.jit
def witness(point: jax.Array) -> jax.Array:
    """NaN, until a check of the integrals lets the point through, for them to look closely at."""
    return jnp.full_like(point, np.nan)


def log_integral(
    log_density: Integrand, low: Real, high: Real, hints: jax.Array, seen: Real, discrete: bool
) -> jax.Array:
    """Over a range, or the whole numbers in it. NaN counts as no mass, and `seen` has some."""
    log_density = jax.jit(log_density)  # to be traced once

    @jax.jit
    def integral_of(probe: Any, low: Any, high: Any, check: Any, hints: Any) -> tuple[Any, ...]:
        """The integral, and what `_trace` reads: the integrand at `probe`."""
        found, each = log_density(probe), jax.jit(jax.vmap(log_density))
        value = (_sum if discrete else _integral)(each, low, high, check, hints)
        return value, found, discrete

    ends = as_float(low), as_float(high)
    return integral_of(np.float64(1), *ends, witness(as_float(seen)), hints)[0]


def _finite(logs: jax.Array) -> jax.Array:
    return jnp.where(logs < np.inf, logs, -np.inf)


def _total(each: Integrand, points: jax.Array, log_weights: jax.Array, size: Any) -> jax.Array:
    """Points with no mass give way to one that has some, since their derivatives may be NaN."""
    logs = _finite(jax.lax.stop_gradient(jax.lax.map(each, points)) + log_weights)
    some, best = logs > -np.inf, points.ravel()[logs.argmax()]
    logs = jax.lax.map(each, jnp.where(some, points, best)) + log_weights
    return jnp.where(
        jnp.abs(best) > ESCAPED * (1 + size), np.inf, jax.nn.logsumexp(logs, where=some)
    )


def _sum(each: Integrand, *given: Any) -> jax.Array:
    low, high, check, _ = jax.lax.stop_gradient(given)
    low, high = jnp.ceil(low), jnp.floor(high)
    scouts = jnp.clip(jnp.clip(0, low, high) + np.r_[_SCOUTS, -_SCOUTS], low, high)
    half = jnp.where(jnp.isnan(check), _COUNTS // 2, _COUNTS // 4)
    first = jnp.maximum(scouts[_finite(each(scouts)).argmax()] - half, low)
    points = first + np.arange(_COUNTS)
    inside = (points <= high) & (points < first + 2 * half)
    return _total(each, points[None], jnp.where(inside, 0.0, -np.inf)[None], jnp.abs(first))


@jax.jit
def _first_panels(low: Any, high: Any, check: Any, hints: Any) -> jax.Array:
    """Rows of an origin, a sign and two log distances, with room for the halves to come."""
    cuts = jnp.nan_to_num(jnp.append(hints, jnp.stack([check, 0.0])))
    ends = jnp.sort(jnp.append(jnp.clip(cuts, low, high), jnp.stack([low, jnp.maximum(low, high)])))
    origin, reach = jnp.append(ends[:-1], ends[1:]), jnp.tile(jnp.diff(ends / 2), 2)
    used = jnp.isfinite(origin) & (reach > 0)
    far = jnp.minimum(reach, jnp.where(jnp.isnan(check), FARTHEST, FARTHEST**0.75))
    near = jnp.minimum(jnp.maximum(jnp.abs(origin) * NEAREST_RELATIVE, NEAREST), far / 64)
    logs = jnp.clip(_LOG_MESH, jnp.log(near)[:, None], jnp.log(far)[:, None])
    sign = np.repeat([1.0, -1.0], len(ends) - 1)
    fields = jnp.broadcast_arrays(origin[:, None], sign[:, None], logs[:, :-1], logs[:, 1:])
    panels = jnp.where(used[:, None, None], jnp.stack(fields, axis=-1), 0).reshape(-1, 4)
    return jnp.pad(panels, ((0, _HALVINGS), (0, 0)))


@jax.jit
def _nodes(panels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The points, and the log of how far each moves with its position in the panel."""
    origin, sign, near, far = panels.T[:, :, None]
    logs = near + (far - near) * _POSITIONS
    return origin + sign * jnp.exp(logs), logs + jnp.log(far - near)


@jax.jit
def _log_errors(logs: jax.Array) -> jax.Array:
    top = (logs := _finite(logs)).max(axis=1)
    return _finite(top + jnp.log(jnp.abs(jnp.exp(logs - top[:, None]) @ _LAST_TERMS.T).max(axis=1)))


def _errors(each: Integrand, panels: jax.Array) -> jax.Array:
    points, stretch = _nodes(panels)
    return _log_errors(jax.lax.stop_gradient(jax.lax.map(each, points)) + stretch)


def _halve_the_worst(each: Integrand, state: Any, free: Any) -> tuple[Any, None]:
    panels, errors = state
    origin, sign, near, far = panels[worst := errors.argmax()]
    middle, places = (near + far) / 2, jnp.stack([worst, free])
    halves = jnp.array([[origin, sign, near, middle], [origin, sign, middle, far]])
    return (panels.at[places].set(halves), errors.at[places].set(_errors(each, halves))), None


def _integral(each: Integrand, low: Any, high: Any, check: Any, hints: Any) -> jax.Array:
    panels = _first_panels(*jax.lax.stop_gradient((low, high, check, hints)))
    state, free = (panels, _errors(each, panels)), np.arange(len(panels))[-_HALVINGS:]
    points, stretch = _nodes(jax.lax.scan(partial(_halve_the_worst, each), state, free)[0][0])
    ends = jnp.stack([low, high])
    ends = jnp.where(finite := jnp.isfinite(ends), ends, 0)
    value = _total(each, points, stretch + np.log(_WEIGHTS), jnp.abs(ends).max())
    # An end that moves, as under a quantile's search, takes mass with it.
    flux = jax.lax.stop_gradient(jnp.exp(_finite(each(ends) - value))) * finite * np.array([-1, 1])
    value += flux @ (ends - jax.lax.stop_gradient(ends))
    return jnp.where(jnp.isnan(low) | jnp.isnan(high), np.nan, value)
