"""Distributions of proportions, successes and categories."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._base import Array
from mlefit._model.constraints import positive, unit_interval
from mlefit._model.model import model
from mlefit._model.vectors import simplex
from mlefit.distributions._shared import Start, is_count, moments, within
from mlefit.special._derivatives import Real, as_float, elementwise
from mlefit.special._elementary import log1mexp, log_sigmoid
from mlefit.special._gamma import log_beta, log_beta_kernel, log_rising
from mlefit.special._incomplete import Tails, beta_tails, log_odds
from mlefit.special._inversion import invert

# A regression on `p` also hands over its log-odds, as `_exact["p"]`, because 1 - p has no digits
# left once they pass 37.
Exact = dict[str, Any] | None

_SUCCESSES = "a whole number from 0 to 'trials', itself a whole number"
_BINOMIAL_DISPERSION = 1e-30
_TERMS_AT_ONCE = 32
_MOST_SUMMED_TRIALS = 1_000_000


@model(a=positive(), b=positive())
def beta(y: Real, a: Real, b: Real) -> Real:
    """A proportion with mean `a / (a + b)`."""
    possible = (y > 0) & (y < 1)
    inside = jnp.where(possible, as_float(y), 0.5)
    kernel = log_beta_kernel(as_float(a), as_float(b), log_odds(inside))
    return within(possible, kernel - jnp.log(inside) - jnp.log1p(-inside))


def _beta_start(y: Array, weights: Array) -> Start:
    mean, variance = moments(y, weights)
    total = mean * (1 - mean) / variance - 1
    return {"a": mean * total, "b": (1 - mean) * total}


def _beta_tails(y: Real, a: Real, b: Real) -> Tails:
    return beta_tails(a, b, log_odds(jnp.clip(y, 0, 1)))


beta = beta.replace(
    discrete=False,
    support=lambda y: (y > 0) & (y < 1),
    support_description="strictly between 0 and 1",
    start=_beta_start,
    mean=lambda a, b: a / (a + b),
    variance=lambda a, b: a * b / ((a + b) ** 2 * (a + b + 1)),
    sampler=lambda key, a, b: jax.random.beta(key, as_float(a), as_float(b)),
    log_cdf=lambda y, a, b: _beta_tails(y, a, b)[0],
    log_survival=lambda y, a, b: _beta_tails(y, a, b)[1],
    quantile=lambda probability, a, b: invert(
        lambda y: _beta_tails(y, a, b), probability, 0.0, 1.0
    ),
)


def _logit(p: Real, exact: Exact) -> jax.Array:
    return exact["p"] if exact and "p" in exact else log_odds(p)


def _log_sequence(y: Real, trials: Real, logit: jax.Array) -> jax.Array:
    """The log-probability of one particular order of successes and failures."""
    successes = y * jnp.where(y > 0, log_sigmoid(logit), 0.0)
    return successes + (trials - y) * jnp.where(y < trials, log_sigmoid(-logit), 0.0)


def _log_choose(trials: Real, y: Real) -> jax.Array:
    inner = -jnp.log1p(as_float(trials)) - log_beta(y + 1, trials - y + 1)
    return jnp.where((y > 0) & (y < trials), inner, 0.0)


def _is_successes(y: Any, trials: Any) -> Any:
    return is_count(y) & is_count(trials) & (y <= trials)


def _between_ends(y: Real, trials: Real, tails: Tails) -> Tails:
    below, above = jnp.where(y < trials, tails[0], 0.0), within(y < trials, tails[1])
    return within(y >= 0, below), jnp.where(y >= 0, above, 0.0)


def _success_rate(y: Array, trials: Any, weights: Array) -> Any:
    """Nudged away from 0 and 1, from which no climb could start."""
    return ((weights * y).sum() + 0.01) / ((weights * trials).sum() + 0.02)


@model(p=unit_interval())
def bernoulli(y: Real, p: Real, _exact: Exact = None) -> Real:
    """1 with probability `p`, and otherwise 0."""
    return within((y == 0) | (y == 1), _log_sequence(as_float(y), 1.0, _logit(p, _exact)))


def _bernoulli_tails(y: Real, logit: jax.Array) -> Tails:
    return _between_ends(y, 1, (log_sigmoid(-logit), log_sigmoid(logit)))


bernoulli = bernoulli.replace(
    optional_columns=(),
    discrete=True,
    support=lambda y: (y == 0) | (y == 1),
    support_description="0 or 1",
    start=lambda y, weights: {"p": _success_rate(y, 1.0, weights)},
    mean=lambda p: p,
    variance=lambda p: p * (1 - p),
    sampler=lambda key, p: as_float(jax.random.uniform(key) < p),
    log_cdf=lambda y, p, _exact=None: _bernoulli_tails(y, _logit(p, _exact))[0],
    log_survival=lambda y, p, _exact=None: _bernoulli_tails(y, _logit(p, _exact))[1],
    quantile=lambda probability, p: as_float(probability > 1 - p),
)


@model(p=unit_interval())
def binomial(y: Real, trials: Real, p: Real, _exact: Exact = None) -> Real:
    """The successes in `trials` independent trials, each with probability `p`."""
    value = _log_choose(trials, y) + _log_sequence(y, trials, _logit(p, _exact))
    return within(_is_successes(y, trials), value)


def _binomial_tails(y: Real, trials: Real, logit: jax.Array) -> Tails:
    count = jnp.floor(jnp.clip(y, 0, trials))
    above, below = beta_tails(count + 1, jnp.maximum(trials - count, 1), logit)
    return _between_ends(y, trials, (below, above))


@jax.jit  # which lets `_trace` know it by name, and its operands by position
def draw_binomial(key: jax.Array, trials: Real, p: Real, /) -> jax.Array:
    return jax.random.binomial(key, as_float(trials), as_float(p), dtype=jnp.float64)


binomial = binomial.replace(
    optional_columns=(),
    discrete=True,
    support=_is_successes,
    support_description=_SUCCESSES,
    start=lambda y, trials, weights: {"p": _success_rate(y, trials, weights)},
    mean=lambda trials, p: trials * p,
    variance=lambda trials, p: trials * p * (1 - p),
    sampler=lambda key, trials, p: draw_binomial(key, trials, p),
    log_cdf=lambda y, trials, p, _exact=None: _binomial_tails(y, trials, _logit(p, _exact))[0],
    log_survival=lambda y, trials, p, _exact=None: _binomial_tails(y, trials, _logit(p, _exact))[1],
    quantile=lambda probability, trials, p: invert(
        lambda y: _binomial_tails(y, trials, log_odds(p)), probability, 0.0, trials, discrete=True
    ),
)


def _beta_binomial_mass(y: Real, trials: Real, logit: jax.Array, dispersion: Real) -> jax.Array:
    """The binomial's log-probability, with a correction that vanishes with the dispersion."""
    counts = jnp.stack(jnp.broadcast_arrays(as_float(y), trials - y, trials), axis=-1)
    odds = jnp.exp(jnp.stack([-logit, logit, jnp.full_like(logit, -jnp.inf)], axis=-1))
    steps = as_float(dispersion)[..., None] * (1 + odds)
    rising = log_rising(jnp.where(counts > 0, steps, 0.0), counts)
    correction = rising[..., 0] + rising[..., 1] - rising[..., 2]
    return _log_choose(trials, y) + _log_sequence(y, trials, logit) + correction


@model(p=unit_interval(), dispersion=positive())
def beta_binomial(y: Real, trials: Real, p: Real, dispersion: Real, _exact: Exact = None) -> Real:
    """A binomial whose probability is beta(a, b), with mean `p` and `dispersion` 1 / (a + b)."""
    possible = _is_successes(y, trials)
    count = jnp.where(possible, y, 0.0)
    return within(possible, _beta_binomial_mass(count, trials, _logit(p, _exact), dispersion))


@jax.jit
@elementwise
def _summed_tails(y: Real, trials: Real, logit: jax.Array, dispersion: Real) -> Tails:
    """Both tails term by term, since they have no closed form."""
    shape = jnp.broadcast_shapes(y.shape, trials.shape, logit.shape, dispersion.shape)
    offsets = np.arange(float(_TERMS_AT_ONCE)).reshape((-1,) + (1,) * len(shape))
    feasible = trials <= _MOST_SUMMED_TRIALS

    def add(state: tuple[Any, Any]) -> tuple[Any, Any]:
        first, totals = state
        counts = first + offsets + np.zeros(shape)
        terms = within(counts <= trials, _beta_binomial_mass(counts, trials, logit, dispersion))
        sides = jnp.stack([within(counts <= y, terms), within(counts > y, terms)], axis=1)
        terms = jnp.concatenate([totals[None], sides])
        return first + _TERMS_AT_ONCE, jax.nn.logsumexp(terms, axis=0)

    # The sums start from a finite log of zero, whose derivatives are not NaN.
    start, last = (0.0, jnp.full((2, *shape), -1e300)), jnp.where(feasible, trials, 0).max()
    _, totals = jax.lax.while_loop(lambda state: state[0] <= last, add, start)
    below, above = jnp.where(feasible, totals, jnp.nan)
    return (
        jnp.where(below < above, below, log1mexp(above)),
        jnp.where(below < above, log1mexp(below), above),
    )


def _beta_binomial_tails(y: Real, trials: Real, p: Real, dispersion: Real) -> Tails:
    tails = _summed_tails(as_float(y), as_float(trials), log_odds(p), as_float(dispersion))
    return _between_ends(y, trials, tails)


def _draw_beta_binomial(key: jax.Array, trials: Real, p: Real, dispersion: Real) -> jax.Array:
    first, second = jax.random.split(key)
    total = 1 / jnp.maximum(dispersion, _BINOMIAL_DISPERSION)
    return draw_binomial(second, trials, jax.random.beta(first, p * total, (1 - p) * total))


beta_binomial = beta_binomial.replace(
    optional_columns=(),
    discrete=True,
    support=_is_successes,
    support_description=_SUCCESSES,
    start=lambda y, trials, weights: [
        {"p": _success_rate(y, trials, weights), "dispersion": dispersion}
        for dispersion in (0.01, 0.5)
    ],
    sampler=_draw_beta_binomial,
    mean=lambda trials, p: trials * p,
    variance=lambda trials, p, dispersion: (
        trials * p * (1 - p) * (1 + trials * dispersion) / (1 + dispersion)
    ),
    log_cdf=lambda y, trials, p, dispersion: _beta_binomial_tails(y, trials, p, dispersion)[0],
    log_survival=lambda y, trials, p, dispersion: _beta_binomial_tails(y, trials, p, dispersion)[1],
    quantile=lambda probability, trials, p, dispersion: invert(
        lambda y: _beta_binomial_tails(y, trials, p, dispersion), probability, 0.0, trials, True
    ),
)


@model(p=simplex("y"))
def categorical(y: Real, p: Real) -> Real:
    """Level `y` has probability `p[y]`. The column holds text, or codes 0, 1, 2, ..."""
    return _log_share(np.arange(len(p)) == y, p)


def _log_share(chosen: Real, p: Real) -> jax.Array:
    share = jnp.where(chosen, as_float(p), 0.0).sum()
    return within(chosen.any(), jnp.log(jnp.where(chosen.any(), share, 1.0)))


def _categorical_start(y: Array, weights: Array) -> Start:
    counts = np.bincount(y.astype(int), weights) + 0.01 * weights.mean()
    return {"p": counts / counts.sum()}


def _categorical_quantile(probability: Real, p: Real) -> jax.Array:
    return as_float((jnp.cumsum(as_float(p))[:-1] < probability).sum())


categorical = categorical.replace(
    discrete=True,
    support=is_count,
    support_description="text, or a code 0, 1, 2, ...",
    start=_categorical_start,
    mean=lambda p: np.arange(len(p)) @ p,
    variance=lambda p: (np.arange(len(p)) - np.arange(len(p)) @ p) ** 2 @ p,
    sampler=lambda key, p: _categorical_quantile(jax.random.uniform(key), p),
    log_cdf=lambda y, p: _log_share(np.arange(len(p)) <= y, p),
    log_survival=lambda y, p: _log_share(np.arange(len(p)) > y, p),
    quantile=_categorical_quantile,
)
