"""A few plain Newton steps inside compiled code.

On a small problem each call of a program costs more than its arithmetic. So the program for the
Hessian can first be asked to climb. The solver takes over from there, and ignores a sprint that
has not converged.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

MOST_PARAMETERS, MOST_STEPS = 6, 16
_LONGEST_STEP = 2.0  # in a logarithmic coordinate


def _solve(matrix: Any, vector: Any) -> tuple[Any, Any]:
    """Gauss-Jordan elimination, which also tells whether the matrix is positive definite."""
    rows, definite = jnp.column_stack([matrix, vector]), jnp.array(True)
    for k in range(len(vector)):
        definite &= rows[k, k] > 0
        unit = rows[k] / rows[k, k]
        rows = jnp.where(
            jnp.arange(len(vector))[:, None] == k, unit, rows - rows[:, k, None] * unit
        )
    return rows[:, -1], definite


def with_sprint(run: Callable[..., Any], size: int) -> Callable[..., Any]:
    """Wrap the Hessian's program. The plan is a count of steps, then which coordinates are logs.

    The result is the program's own, then the point that it is for, then the number of
    evaluations, which is negative unless the point is converged.
    """

    def sprint(packed: Any, columns: Any, weights: Any, plan: Any) -> Any:
        def step(state: Any) -> Any:
            count, _, point, best, trial, damping = state
            found = run(packed.at[:size].set(trial), columns, weights)
            slack = 1e-14 * jnp.abs(best[0])
            better = (count == 0) | (jnp.isfinite(found.sum()) & (found[0] >= best[0] - slack))
            point, best = jnp.where(better, trial, point), jnp.where(better, found, best)
            damping = jnp.where(
                better, jnp.where(damping > 0.05, damping / 8, 0), 4 * damping + 0.25
            )
            gradient, bowl = best[1 : size + 1], -best[size + 1 :].reshape(size, size)
            move, definite = _solve(bowl + damping * jnp.diag(jnp.abs(bowl.diagonal())), gradient)
            move /= jnp.maximum(jnp.abs(move * plan[1:]).max() / _LONGEST_STEP, 1)
            done = definite & (damping == 0) & (gradient @ move < 1e-14)
            return count + 1, done, point, best, jnp.where(definite, point + move, jnp.nan), damping

        start = packed[:size]
        state = (0, False, start, jnp.zeros(1 + size + size**2), start, 0.0)
        count, done, point, best, *_ = jax.lax.while_loop(
            lambda s: (s[0] <= plan[0]) & ~s[1], step, state
        )
        return jnp.concatenate([best, point, jnp.where(done, count, -count)[None]])

    return sprint
