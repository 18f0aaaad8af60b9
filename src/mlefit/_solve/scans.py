"""Look out from a maximum along each coordinate, for hills that no climb has visited."""

from itertools import compress, pairwise

import numpy as np

from mlefit._base import Array
from mlefit._climb.ascent import Peaks, ascend
from mlefit._likelihood.protocol import Likelihood
from mlefit._solve.options import Options

_MOST_COORDINATES, _MOST_PLACES = 24, 32
_ACROSS_A_RANGE = np.log(1 / np.linspace(0.97, 0.03, 24) - 1)  # logits
_BEYOND_THE_SCALES = np.array([0.7, 1.4, 2.1])  # in logs
_NEAR_THE_ENDS = np.array([-3.0, 3.0])  # logits
_LOPSIDED = 0.2  # the gap between the falls one standard error out, each about 0.5
_FAR_OUT, _FAR_IN_LOGS = 30.0, 5.0  # in standard errors, and at most
_VAGUE, _SHRUNK = 0.2, 3.5  # a standard error and a step, in logs
_VANISHING = 5.0  # in logs
_ADAPTING = 12  # iterations
_ROUGH = 3  # hills, which show that there are more between the places looked at
_FIRST_PARTS, _LATER_PARTS = 8, 3  # into which a gap between places is cut
_WELL_RESOLVED = 6  # places from one hill to the next
_MOST_TURNS, _LONGEST_SCAN, _WORTH_ANOTHER_TURN = 5, 3000, 1.05
_RELIEF = 1e-3
_MOST_HILLS, _MOST_PITS = 4, 2


def _two_sided(likelihood: Likelihood) -> Array:
    layout = likelihood.layout
    ends = np.isfinite(layout.entries.low) & np.isfinite(layout.entries.high)
    return ends[layout.owners] & (layout.owners >= 0)


def far_ends(likelihood: Likelihood, point: Array, basis: Array | None) -> Array:
    """Points with one coordinate far out, where the others have adapted.

    They lie near both ends of each bounded range. With the `basis` of a regular maximum, they also
    lie on the gentle side of each lopsided coordinate, where the profile may rise again.
    """
    bounded = np.flatnonzero(_two_sided(likelihood))[:_MOST_COORDINATES]
    places = [(k, end) for k in bounded for end in _NEAR_THE_ENDS]
    places += [] if basis is None else _gentle_sides(likelihood, point, basis)
    return _adapted(likelihood, point, places)


def far_sides(likelihood: Likelihood, point: Array, basis: Array) -> Array:
    """Like `far_ends`, on both sides of every other coordinate, the coefficients last."""
    order = np.argsort(likelihood.coefficients(), kind="stable")
    own = order[~_two_sided(likelihood)[order]][:_MOST_COORDINATES]
    reaches = zip(own, _reaches(likelihood, basis)[own])
    places = [(k, point[k] + side * reach) for k, reach in reaches for side in (-1, 1)]
    return _adapted(likelihood, point, places)


def edges(likelihood: Likelihood, point: Array, coordinates: Array, floor: float) -> Array:
    """Like `far_ends`, with one scale all but gone or one correlation all but complete.

    Only those that rise above a `floor` are kept.
    """
    alone = likelihood.layout.owners >= 0
    places = [(k, point[k] - _VANISHING) for k in np.flatnonzero(coordinates & alone).tolist()]
    tied = np.flatnonzero(coordinates & ~alone).tolist()
    places += [(k, end) for k in tied for end in _NEAR_THE_ENDS]
    if not places:
        return np.zeros((0, len(point)))
    first = _held_at(likelihood, point, places, 0)
    # A climb seldom gains more than twice what Newton's step foresees, even on an exponential.
    hopeful = compress(places, ~(first.value + first.distance**2 < floor))
    ends = _adapted(likelihood, point, list(hopeful))
    return ends[likelihood.values(ends) > floor]


def narrowed(likelihood: Likelihood, point: Array, basis: Array) -> Array:
    """Copies of a maximum with one vague scale shrunk, from which finer features can be seen."""
    scales = likelihood.layout.logarithmic & ~_two_sided(likelihood)
    vague = np.flatnonzero(scales & (np.linalg.norm(basis, axis=1) > _VAGUE))[:_MOST_HILLS]
    return point - _SHRUNK * np.eye(len(point))[vague]


def _reaches(likelihood: Likelihood, basis: Array) -> Array:
    longest = np.where(likelihood.layout.logarithmic, _FAR_IN_LOGS, np.inf)
    return np.minimum(_FAR_OUT * np.linalg.norm(basis, axis=1), longest)


def _adapted(likelihood: Likelihood, point: Array, places: list[tuple[int, float]]) -> Array:
    if not places:
        return np.zeros((0, len(point)))
    return _held_at(likelihood, point, places, _ADAPTING).points


def _held_at(
    likelihood: Likelihood, point: Array, places: list[tuple[int, float]], steps: int
) -> Peaks:
    coordinates, values = np.transpose(places)[:, :, None]
    held = np.arange(len(point)) == coordinates
    starts = np.where(held, values, point)
    return ascend(likelihood, starts, None, held, max_iterations=steps, tolerance=1.0)


def _gentle_sides(likelihood: Likelihood, point: Array, basis: Array) -> list[tuple[int, float]]:
    own = np.flatnonzero(~_two_sided(likelihood) & ~likelihood.coefficients())[:_MOST_COORDINATES]
    moves = basis[own] @ basis.T / np.linalg.norm(basis[own], axis=1)[:, None]
    ahead, behind = likelihood.values(np.concatenate([point + moves, point - moves])).reshape(2, -1)
    far = point[own] + np.sign(ahead - behind) * _reaches(likelihood, basis)[own]
    return [(k, end) for k, end, gap in zip(own, far, ahead - behind) if abs(gap) > _LOPSIDED]


def hills(likelihood: Likelihood, options: Options, point: Array) -> Array:
    """Starts on the highest hills that lie along a coordinate from the point.

    Among many hills the deepest pits are starts too, as a change of sign may make peaks of them.
    """
    grids, starts = _grids(likelihood, options, point), [np.zeros((0, len(point)))]
    for turn in range(_MOST_TURNS + 1):
        if not grids:
            break
        lines = [_line(point, coordinate, grid) for coordinate, grid in grids.items()]
        ends = np.cumsum([len(line) for line in lines])[:-1]
        heights, rough = np.split(likelihood.values(np.concatenate(lines)), ends), {}
        for (coordinate, grid), line, height in zip(grids.items(), lines, heights):
            tops = _tops(height)
            if len(tops) >= _ROUGH and turn < _MOST_TURNS and len(grid) < _LONGEST_SCAN:
                finer = _subdivided(grid, np.sort(tops) if turn else None)
                if len(finer) > _WORTH_ANOTHER_TURN * len(grid):
                    rough[coordinate] = finer
                    continue
            starts.append(line[tops[grid[tops] != point[coordinate]][:_MOST_HILLS]])
            if len(tops) >= _ROUGH:
                pits = _tops(np.where(np.isfinite(height), -height, -np.inf))
                starts.append(line[pits[:_MOST_PITS]])
        grids = rough
    return np.concatenate(starts)


def _subdivided(grid: Array, tops: Array | None) -> Array:
    """More places everywhere, or else around tops that are too close together to be resolved."""
    parts = np.full(len(grid) - 1, _FIRST_PARTS if tops is None else 1)
    for left, right in pairwise(() if tops is None else tops.tolist()):
        if right - left < _WELL_RESOLVED:
            parts[max(left - _WELL_RESOLVED, 0) : right + _WELL_RESOLVED] = _LATER_PARTS
    steps = np.append(0, np.cumsum(parts))
    return np.interp(np.arange(steps[-1] + 1), steps, grid)


def _line(point: Array, coordinate: int, grid: Array) -> Array:
    line = point[None].repeat(len(grid), axis=0)
    line[:, coordinate] = grid
    return line


def _grids(likelihood: Likelihood, options: Options, point: Array) -> dict[int, Array]:
    """Rising places for each coordinate, with its own value among them."""
    layout, two_sided = likelihood.layout, _two_sided(likelihood)
    grids: dict[int, Array] = {}
    scanned = np.flatnonzero(~likelihood.coefficients())[:_MOST_COORDINATES]
    for piece in layout.pieces:
        at = layout.coordinates[piece.name]
        if not len(own := scanned[(scanned >= at.start) & (scanned < at.stop)]):
            continue
        pool = np.sort(options.pool(piece))
        places = [pool[np.arange(_MOST_PLACES) * (len(pool) - 1) // (_MOST_PLACES - 1)]]
        if two_sided[own[0]]:
            places = [places[0][::2], _ACROSS_A_RANGE]
        elif piece.elementwise and layout.logarithmic[own[0]]:
            places.append(pool[-1] + _BEYOND_THE_SCALES)
        for k in own.tolist():
            across = options.across(piece, point[k])
            grids[k] = np.unique(np.concatenate([*places, across, point[k, None]]))
    return grids


def _tops(heights: Array) -> Array:
    """The places of the inner local maxima, highest first. A level top counts once."""
    changes = np.diff(heights)
    steps = np.flatnonzero(np.abs(changes) > _RELIEF)
    turns = np.flatnonzero((changes[steps[:-1]] > 0) & (changes[steps[1:]] < 0))
    tops, ends = steps[turns] + 1, steps[turns + 1] + 1
    for k in np.flatnonzero(ends - tops > 1):
        tops[k] += heights[tops[k] : ends[k]].argmax()
    return tops[np.argsort(-heights[tops], kind="stable")]
