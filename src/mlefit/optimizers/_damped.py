"""Damped Newton ascent on a batch of functions at once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mlefit._base import Array

# Takes points and their positions in the batch; returns values, gradients and Hessians.
Evaluate = Callable[[Array, Array], tuple[Array, Array, Array]]

MAX_ITERATIONS = 5000
TOLERANCE = 1e-7  # on the remaining step, in units that make the curvature one
_UNRESOLVED = 1e-12  # eigenvalues of a unit-diagonal matrix are rounding error below this


class Climb(NamedTuple):
    """Where each climb ended. The derivatives may predate a last, negligible, step."""

    points: Array
    value: Array
    gradient: Array
    hessian: Array
    iterations: Array


def spectrum(matrix: Array, apart: Array | None = None) -> tuple[Array, Array, Array]:
    """The scale that makes matrices free of units, and their eigen-decompositions after it.

    Coordinates marked `apart`, which must have no cross terms, get the highest eigenvalues, so
    that they cannot mix with the others through a tie.
    """
    scale = np.sqrt(np.abs(matrix.diagonal(axis1=1, axis2=2)))
    scale[scale < 1e-140] = 1.0
    scaled = matrix / scale[:, :, None] / scale[:, None, :]
    if not np.abs(scaled).max(initial=0) < 2:
        # Far from a maximum a diagonal can vanish beside the rest of its row.
        excess = np.sqrt(np.clip(np.abs(scaled).max(axis=2), 1, 1e300))
        scale *= excess
        scaled = np.nan_to_num(
            scaled / excess[:, :, None] / excess[:, None, :], posinf=1, neginf=-1
        )
    if apart is not None:
        scaled = scaled * np.where(apart, 4 * apart.shape[1], 1)[:, :, None]
    eigenvalues, vectors = np.linalg.eigh(scaled)
    return scale, eigenvalues, vectors


def _usable(value: Array, gradient: Array, hessian: Array) -> Array:
    return np.isfinite(value + gradient.sum(axis=1) + hessian.sum(axis=(1, 2)))


def climb(
    evaluate: Evaluate,
    points: Array,
    longest: Array | float = np.inf,
    *,
    max_iterations: int = MAX_ITERATIONS,
    tolerance: float = TOLERANCE,
    damping: float = 0.0,
    caution: float = 0.1,
    leave_saddles: bool = True,
    initial: tuple[Array, Array, Array] | None = None,
) -> Climb:
    """Maximise from each point. No step moves a coordinate by more than `longest`.

    The Hessian is scaled to unit diagonal, its eigenvalues are replaced by their absolute values,
    and the step is damped as in the Levenberg-Marquardt method. The damping begins at `damping`,
    and stays above `caution` times the most negative eigenvalue.
    """
    count, size = points.shape
    value, gradient, hessian = initial or evaluate(points, np.arange(count))
    end = Climb(points.copy(), value.copy(), gradient.copy(), hessian.copy(), np.zeros(count, int))
    items = np.flatnonzero(_usable(value, gradient, hessian))
    points, value, gradient, hessian = points[items], value[items], gradient[items], hessian[items]
    dampings, growth, stretch = np.full(len(items), damping), *np.ones((2, len(items)))
    stalled = np.zeros(len(items), dtype=bool)
    diagonal = np.arange(size)

    for iteration in range(max_iterations + 1 if size else 0):
        # Where the curvature vanishes, the gradient alone must set the length of a step.
        steepness = np.abs(gradient)
        least = steepness * np.maximum(
            1 / longest, steepness / (100 + 100 * np.abs(value[:, None]))
        )
        bowl = -hessian
        bend = bowl[:, diagonal, diagonal]
        bowl[:, diagonal, diagonal] = np.where(np.abs(bend) < least, least, bend)
        scale, eigenvalues, vectors = spectrum(bowl)
        pull = ((gradient / scale)[:, None] @ vectors)[:, 0]
        curvature = np.maximum(np.abs(eigenvalues), _UNRESOLVED / 10)
        resolved = (curvature > _UNRESOLVED) | (np.abs(pull) > 1e-4)
        pull *= resolved
        decrement = (pull**2 / curvature).sum(axis=1)
        saddle = (eigenvalues[:, 0] < -1e-6) & (decrement < 1e-2) & leave_saddles
        if saddle.any():
            pull[saddle, 0] = np.copysign(np.sqrt(curvature[saddle, 0]), pull[saddle, 0])
        dampings = np.maximum(dampings, -caution * eigenvalues[:, 0] * ~saddle)
        move = pull / (curvature + dampings[:, None])
        step = (vectors @ move[:, :, None])[:, :, 0] / scale * stretch[:, None]
        overshoot = np.maximum(np.abs(step / longest).max(axis=1), 1)
        step /= overshoot[:, None]
        trial = points + step

        arrived = (decrement < tolerance**2) & ~saddle
        done = arrived | stalled | (trial == points).all(axis=1) | (iteration == max_iterations)
        if done.any():
            # The last step is too short to change the derivatives, unless they have vanished.
            finish = arrived & (np.abs(step) <= 1e-4 * np.abs(points)).all(axis=1)
            ends = np.where(finish[:, None], trial, points), value, gradient, hessian
            for stored, current in zip(end, ends):
                stored[items[done]] = current[done]
            end.iterations[items[done]] = iteration
            go = ~done
            state = (items, points, value, gradient, hessian, dampings, growth, stretch, trial)
            items, points, value, gradient, hessian, dampings, growth, stretch, trial = (
                array[go] for array in state
            )
            local = (scale, vectors, pull, curvature, resolved, decrement, move, overshoot)
            scale, vectors, pull, curvature, resolved, decrement, move, overshoot = (
                array[go] for array in local
            )
        if not len(items):
            break

        new_value, new_gradient, new_hessian = evaluate(trial, items)
        taken = move / overshoot[:, None]
        predicted = (taken * (pull - 0.5 * curvature * taken)).sum(axis=1)
        gain = new_value - value
        ratio = gain / predicted
        # Near the top, gains drown in rounding while the gradient can still be trusted.
        new_pull = ((new_gradient / scale)[:, None] @ vectors)[:, 0] * resolved
        closer = (new_pull**2 / curvature).sum(axis=1) < decrement / 4
        closer &= (predicted < 1e-4) & (gain > -1e-4)
        accepted = _usable(new_value, new_gradient, new_hessian) & ((ratio > 1e-4) | closer)
        ratio[closer] = 1.0

        # Adding the step's own mean curvature to the damping about halves it, at any condition.
        stiffness = (move * pull).sum(axis=1) / (move**2).sum(axis=1)
        eased = np.where(
            ratio > 0.25, dampings / np.where(ratio > 0.75, 5, 1.5), dampings + stiffness / 4
        )
        shortened = dampings + stiffness * (overshoot * (1 + growth) - 1)
        retry = ~accepted & (stretch > 1)
        dampings = np.where(accepted, eased, np.where(retry, dampings, shortened))
        growth = np.where(accepted | retry, 1, 2 * growth)
        # On an exponential slope Newton's steps are all of one length, so lengthen them.
        stretch = np.where(accepted & (ratio > 1.2) & (gain > 10), 2 * stretch, 1.0)
        stalled = ~closer & ~(predicted > 1e-13 + 1e-16 * np.abs(value))
        stalled |= ~np.isfinite(dampings)
        if accepted.all():
            points, value, gradient, hessian = trial, new_value, new_gradient, new_hessian
        else:
            news = (trial, new_value, new_gradient, new_hessian)
            for current, new in zip((points, value, gradient, hessian), news):
                current[accepted] = new[accepted]
    return end
