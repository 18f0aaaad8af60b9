"""Random numbers in NumPy, from an integer key for each row."""

from collections.abc import Callable

import numpy as np

from mlefit._base import Array

Generator = np.random.Generator

_GOLDEN_GAP = 0x9E3779B97F4A7C15
_MIXING = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_LARGEST_COUNT = 2.0**62  # that NumPy can draw; beyond it the spread is under a billionth


def subkey(keys: Array, place: int) -> Array:
    """One output of the SplitMix64 generator that each key seeds."""
    bits = np.asarray(keys).view(np.uint64) + np.uint64((2 * place + 1) * _GOLDEN_GAP % 2**64)
    for shift, factor in _MIXING:
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    return (bits ^ bits >> np.uint64(31)).view(np.int64)


def uniform(keys: Array) -> Array:
    """From 0 up to 1, in the steps of the floats from 1 to 2."""
    return (keys & 2**52 - 1) * 2.0**-52


def _gamma(rng: Generator, shape: Array) -> Array:
    return np.where(shape >= 0, rng.standard_gamma(np.abs(shape)), np.nan)


def _log_gamma(rng: Generator, shape: Array) -> Array:
    """By way of a larger shape, since draws with a small one underflow."""
    boosted = np.log(_gamma(rng, shape + 1)) - rng.standard_exponential(shape.shape) / shape
    return np.where(shape >= 0, boosted, np.nan)


def _poisson(rng: Generator, mean: Array) -> Array:
    usable = (mean >= 0) & (mean < _LARGEST_COUNT)
    counts = rng.poisson(np.where(usable, mean, 0))
    return np.where(usable, counts, np.where(mean > 0, mean, np.nan))


def _binomial(rng: Generator, trials: Array, p: Array) -> Array:
    valid = (trials >= 0) & (p >= 0) & (p <= 1)
    usable = valid & (trials < _LARGEST_COUNT)
    counts = rng.binomial(np.where(usable, trials, 0).astype(int), np.where(usable, p, 0))
    return np.where(usable, counts, np.where(valid, np.rint(trials * p), np.nan))


_LAWS: dict[str, Callable[..., Array]] = {
    "gamma": _gamma,
    "log_gamma": _log_gamma,
    "poisson": _poisson,
    "binomial": _binomial,
    "integers": lambda rng, low, high: 1.0 * rng.integers(low, np.maximum(high, low + 1)),
}


def draw(*operands: Array) -> Array:
    """From the keys, the parameters, and the law with its stream. The first key seeds all rows."""
    *given, (law, stream) = operands
    keys, *parameters = np.broadcast_arrays(*given)
    return _LAWS[law](np.random.default_rng([int(keys.flat[0]) % 2**64, stream]), *parameters)
