"""Damped Newton ascent on a batch of functions at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mlefit._base import Array
from mlefit._climb.curvature import spectrum

# Takes points and their positions in the batch; returns values, gradients and Hessians.
Evaluate = Callable[[Array, Array], tuple[Array, Array, Array]]

MAX_ITERATIONS = 5000
TOLERANCE = 1e-7  # on the remaining step, in units that make the curvature one
CAUTION = 0.1

_UNRESOLVED = 1e-12  # eigenvalues of a unit-diagonal matrix are rounding error below this
_SADDLE, _NEAR_SADDLE = -1e-6, 1e-2  # an eigenvalue, and the decrement at which to leave along it
_SLIGHT = 1e-4  # a gain, a pull or a relative step that hardly counts


class Climb(NamedTuple):
    """Where each climb ended. The derivatives may predate a last, negligible, step."""

    points: Array
    value: Array
    gradient: Array
    hessian: Array
    iterations: Array  # negative if the climb was cut short


def _usable(value: Array, gradient: Array, hessian: Array) -> Array:
    ones = np.ones(gradient.shape[1])  # a product is far quicker than a sum over a short axis
    rows = (hessian.reshape(gradient.size, len(ones)) @ ones).reshape(gradient.shape)
    return np.isfinite(value + (gradient + rows) @ ones)


def _largest(values: Array) -> Array:
    """The maximum of each row."""
    return np.maximum.reduce(values.T.copy() if len(values) > 32 else values.T)


def _local_model(
    value: Array, gradient: Array, hessian: Array, shortest: Array
) -> tuple[Array, ...]:
    """The scaled directions, with the signed curvature and the gradient's pull along each."""
    # Where the curvature vanishes, the gradient alone must set the length of a step.
    steepness = np.abs(gradient)
    least = steepness * np.maximum(shortest, steepness / (100 + 100 * np.abs(value))[:, None])
    bowl = np.negative(hessian, order="C")
    bend = bowl.reshape(len(bowl), -1)[:, :: gradient.shape[1] + 1]
    np.copyto(bend, least, where=np.abs(bend) < least)
    scale, eigenvalues, directions = spectrum(bowl)
    directions /= scale[:, :, None]
    return directions, eigenvalues, _along(gradient, directions)


def _along(gradient: Array, directions: Array) -> Array:
    return (gradient[:, None] @ directions)[:, 0]


def climb(
    evaluate: Evaluate,
    points: Array,
    longest: Array | float = np.inf,
    *,
    max_iterations: int = MAX_ITERATIONS,
    tolerance: float = TOLERANCE,
    damping: float = 0.0,
    caution: float = CAUTION,
    leave_saddles: bool = True,
    initial: tuple[Array, Array, Array] | None = None,
    pointless: Callable[[Array, Array], Array] | None = None,
) -> Climb:
    """Maximise from each point. No step moves a coordinate by more than `longest`.

    The Hessian is scaled to unit diagonal, its eigenvalues are replaced by their absolute values,
    and the step is damped as in the Levenberg-Marquardt method. The damping begins at `damping`,
    and stays above `caution` times the most negative eigenvalue. A climb is cut short if
    `pointless`, given the next points and their positions in the batch, says so.
    """
    count, size = points.shape
    value, gradient, hessian = initial or evaluate(points, np.arange(count))
    end = Climb(points.copy(), value.copy(), gradient.copy(), hessian.copy(), np.zeros(count, int))
    items = np.flatnonzero(_usable(value, gradient, hessian))
    if len(items) < count:
        points, value, gradient, hessian = (a[items] for a in (points, value, gradient, hessian))
    dampings, growth, stretch = np.full(len(items), damping), *np.ones((2, len(items)))
    stalled, shortest = np.zeros(len(items), dtype=bool), 1 / np.asarray(longest)
    ones = np.ones(size)

    for iteration in range(max_iterations + 1 if size and len(items) else 0):
        directions, curvature, pull = _local_model(value, gradient, hessian, shortest)
        lowest, resolved = curvature[:, 0], None
        if not (definite := lowest.min() > _UNRESOLVED):
            curvature = np.maximum(np.abs(curvature), _UNRESOLVED / 10)
            resolved = (curvature > _UNRESOLVED) | (np.abs(pull) > _SLIGHT)
            pull *= resolved
        decrement = (pull * pull / curvature) @ ones
        arrived = decrement < tolerance**2
        if not definite:
            saddle = (lowest < _SADDLE) & (decrement < _NEAR_SADDLE) & leave_saddles
            pull[saddle, 0] = np.copysign(np.sqrt(curvature[saddle, 0]), pull[saddle, 0])
            dampings = np.maximum(dampings, -caution * lowest * ~saddle)
            arrived &= ~saddle
        move = pull / (curvature + dampings[:, None])
        step = (directions @ move[:, :, None])[:, :, 0] * stretch[:, None]
        overshoot = np.maximum(_largest(np.abs(step * shortest)), 1)
        step /= overshoot[:, None]
        trial = points + step

        done = arrived | stalled | ((trial != points) @ ones == 0)
        cut = None if pointless is None else pointless(trial, items) & ~done
        done = done if cut is None else done | cut
        if iteration == max_iterations:
            done[:] = True
        if np.count_nonzero(done):
            # The last step is too short to change the derivatives, unless they have vanished.
            short = _largest(np.abs(step) - _SLIGHT * np.abs(points)) <= 0
            ends = np.where((arrived & short)[:, None], trial, points), value, gradient, hessian
            leaving, staying = np.flatnonzero(done), np.flatnonzero(~done)
            for stored, current in zip(end, ends):
                stored[items[leaving]] = current[leaving]
            end.iterations[items[leaving]] = iteration
            if cut is not None:
                end.iterations[items[cut]] = -1
            if not len(staying):
                break
            state: tuple[Any, ...] = (
                items,
                points,
                value,
                gradient,
                hessian,
                dampings,
                growth,
                stretch,
                trial,
            )
            items, points, value, gradient, hessian, dampings, growth, stretch, trial = (
                array.take(staying, 0) for array in state
            )
            local = (directions, pull, curvature, decrement, move, overshoot)
            directions, pull, curvature, decrement, move, overshoot = (
                array.take(staying, 0) for array in local
            )
            resolved = None if resolved is None else resolved[staying]

        news = trial, *evaluate(trial, items)
        taken = move / overshoot[:, None]
        predicted = (taken * (pull - 0.5 * curvature * taken)) @ ones
        gain = news[1] - value
        ratio = gain / predicted
        stalled = ~(predicted > 1e-13 + 1e-16 * np.abs(value))
        if np.count_nonzero(near := (predicted < _SLIGHT) & (gain > -_SLIGHT)):
            # Near the top, gains drown in rounding while the gradient can still be trusted.
            left = _along(news[2], directions) * (1 if resolved is None else resolved)
            closer = near & ((left * left / curvature) @ ones < decrement / 4)
            ratio[closer], stalled[closer] = 1.0, False
        accepted = _usable(*news[1:]) & (ratio > _SLIGHT)

        # On an exponential slope Newton's steps are all of one length, so lengthen them.
        retry, stretch = (
            stretch > 1,
            np.where(accepted & (ratio > 1.2) & (gain > 10), 2 * stretch, 1.0),
        )
        eased = dampings / np.where(ratio > 0.75, 5, 1.5)
        if np.count_nonzero(good := accepted & (ratio > 0.25)) == len(items):
            dampings, growth[:] = eased, 1
            points, value, gradient, hessian = news
            continue
        # Adding the step's own mean curvature to the damping about halves it, at any condition.
        stiffness = ((move * pull) @ ones) / ((move * move) @ ones)
        added = np.where(accepted, 0.25, np.where(retry, 0, overshoot * (1 + growth) - 1))
        dampings = np.where(good, eased, dampings + np.where(added > 0, stiffness * added, 0))
        growth = np.where(accepted | retry, 1, 2 * growth)
        stalled |= ~np.isfinite(dampings)
        rejected = np.flatnonzero(~accepted)
        for new, current in zip(news, (points, value, gradient, hessian)):
            new[rejected] = current[rejected]
        points, value, gradient, hessian = news
    return end
