"""Array types, size limits, and the numerical scope that public calls run in."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from numpy.typing import NDArray

from mlefit._errors import ModelError

Array = NDArray[Any]
Value = Any  # a float for a scalar parameter, otherwise an array

EPSILON = float(np.finfo(float).eps)
MAX_PARAMETERS = 2_000
MAX_GRID_POINTS = 4_000_000

_P = ParamSpec("_P")
_R = TypeVar("_R")

_SETTINGS: list[tuple[Any, object]] = [
    (jax.enable_x64, True),
    (jax.debug_nans, False),
    (jax.debug_infs, False),
    (jax.numpy_dtype_promotion, "standard"),
    (jax.numpy_rank_promotion, "allow"),
]

jax.config.update("jax_enable_x64", True)


def double_precision(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Run in 64-bit mode, which JAX sets per thread, and let NumPy overflow quietly.

    Searching meets infinities on purpose; every result is tested for them explicitly. So the
    user's own checks on JAX, for NaNs, mixed types and the like, are set aside meanwhile.
    """

    @functools.wraps(function)
    def scoped(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with contextlib.ExitStack() as stack:
            stack.enter_context(np.errstate(all="ignore"))
            for setting, wanted in _SETTINGS:
                if setting.value != wanted:
                    stack.enter_context(setting(wanted))
            return function(*args, **kwargs)

    return scoped


def jit(function: Callable[..., Any], hot: bool = False) -> Callable[..., Any]:
    """Compile a program that no other calls: quickly, or with care if it is `hot`."""
    options: dict[str, Any] = (
        {"xla_cpu_prefer_vector_width": 512} if hot else {"xla_backend_optimization_level": 1}
    )
    if jax.__version_info__ < (0, 12):
        # The fused reductions there get some long sums wrong, as of log1p(x) + log1p(-x).
        options["xla_cpu_experimental_ynn_fusion_type"] = ""
    if jax.__version_info__ < (0, 11) and not hot:
        options["xla_cpu_use_fusion_emitters"] = False  # halves the time to compile
    return jax.jit(function, compiler_options=options)


def row_lengths(matrix: Array) -> Array:
    """Euclidean lengths along the last axis, safe from overflow and underflow."""
    if np.size(matrix) > 256 and matrix.ndim > 1:  # `hypot` is ten times as slow
        lengths = np.sqrt(np.einsum("...k,...k->...", matrix, matrix))
        if (unsafe := ~((lengths > 1e-140) & (lengths < np.inf))).any():
            lengths[unsafe] = np.hypot.reduce(matrix[unsafe], axis=-1, initial=0.0)
        return lengths
    return np.hypot.reduce(matrix, axis=-1, initial=0.0)


def members(codes: Array) -> list[Array]:
    """The positions of each code that occurs."""
    order = np.argsort(codes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)


def read_only(array: Array) -> Array:
    """The same array, which no one can now change."""
    array.flags.writeable = False
    return array


def whole_number(value: Any, name: str, least: int, most: int = 2**63 - 1) -> int:
    """An integer argument that lies in its range."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value <= most:
        upper = f"to {most:,}" if most < 2**63 - 1 else "up"
        raise ModelError(f"{name} must be a whole number from {least} {upper}; got {value!r}.")
    return int(value)
