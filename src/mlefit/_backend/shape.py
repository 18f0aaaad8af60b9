"""Test whether a kernel can give a likelihood more than one maximum, whatever the data.

It cannot if it is concave. Nor can it if, however the rows are weighted, a point with no slope is
always the highest: that holds for the normal and the Weibull, which are concave only in other
coordinates. Any exception needs just one more row than there are variables. So small sets of rows
are weighted to have no slope at one setting of the variables, and tried at all the others. A
predictor moves by another amount in each row, as it would with a covariate.
"""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from mlefit._backend.blocks import Block
from mlefit._backend.function import RowFunction
from mlefit._backend.passes import Runner, variables_at
from mlefit._base import Array
from mlefit._data.sparse import Matrix
from mlefit._trace.graph import DATA, Node, Unsupported, ancestry, name_of

_ROWS, _EXTREME_ROWS = 24, 4  # spread over the data, and at each end of each column
_MOST_COLUMNS = 6

# The settings' distances from the maximum, in one row's standard errors.
_NEAR, _FAR = np.geomspace(0.1, 1.2, 14), np.geomspace(2, 500, 12)
_ACROSS_ZERO = np.array([-0.8, -1.9])  # the last two go where a sign changes, whatever the errors
_LONGEST_LOG_ERROR, _LONGEST_LOG_STEP = 1.5, 6.0
_MOST_VARIABLES = 2
# Trials, and how many must have positive weights. Where those are rare, so are the exceptions.
_TRIALS = {384: 16, 8192: 100}
_LEAST_WEIGHT = 1e-6
_ROUNDING = 1e-8


@lru_cache(maxsize=64)
def _draws(variables: int, rows: int) -> tuple[Array, Array, Array]:
    """Offsets for the settings, for each trial a near setting and some rows, and a covariate."""
    random, sizes = np.random.default_rng(0), np.r_[_NEAR, _FAR]
    chosen = random.integers(rows, size=(max(_TRIALS), variables + 1))
    trials = np.c_[np.arange(len(chosen)) % len(_NEAR), chosen]
    offsets = random.normal(size=(variables, len(sizes))) * sizes
    return offsets, trials, random.uniform(0.3, 1.2, rows) * random.choice([-1, 1], rows)


@lru_cache(maxsize=256)
def _data_in(kernel: Node) -> tuple[Node, ...]:
    return tuple(node for node in ancestry([kernel]) if node.op == "leaf" and node.reads == DATA)


def kernel_data(density: RowFunction, columns: Mapping[str, Matrix]) -> list[Array]:
    """The columns that the kernel reads for itself, and not through a predictor."""
    leaves = () if density.split is None else _data_in(density.split.results[0])
    found = [(columns[name], k) for _, name, k in map(name_of, leaves[:_MOST_COLUMNS])]
    return [v.reshape(len(v), -1)[:, k] for v, k in found if isinstance(v, np.ndarray)]


def _telling_rows(density: RowFunction, columns: Mapping[str, Matrix], count: int) -> Array:
    """Rows from all over, and those of a rare kind, which can make a maximum of their own."""
    parts, few = [np.arange(_ROWS) * (count - 1) // (_ROWS - 1)], min(_EXTREME_ROWS, count)
    for values in kernel_data(density, columns):
        order = values.argpartition((few - 1, count - few))
        parts += [order[:few], order[-few:]]
    return np.concatenate(parts)


def has_one_maximum(
    density: RowFunction,
    point: Array,
    fixed: Array,
    logarithmic: Array,
    columns: Mapping[str, Matrix],
    count: int,
    concave: bool,
) -> bool:
    """The test at settings around a maximum, or only its `concave` part. False if there is none."""
    split = density.split
    if split is None or (places := density.chain.places) is None:
        return False
    try:
        value_runner, slope_runner = density.value_runner, density.slope_runner
    except Unsupported:
        return False
    rows = _telling_rows(density, columns, count)
    count, columns = len(rows), {name: columns[name][rows] for name in density.read_columns}
    block = Block(split.predictors, columns, (count,))
    singles, moving = len(split.singles), len(split.singles) + len(split.predictors)
    here = variables_at(split, block, density.chain.slots(point[None], fixed))

    def evaluate(runner: Runner, variables: Array | list[Array]) -> Array:
        found = runner.program(*variables, *here[moving:], *block.data(runner.data))
        results = np.empty((len(found), len(variables[0]), count))
        for target, result in zip(results, found):
            target[:] = result
        return results

    offsets, trials, covariate = _draws(moving, count)
    slopes = evaluate(slope_runner, here[:moving])[:, 0]
    errors = np.sqrt(count / np.vecdot(slopes, slopes))
    is_log = np.zeros(split.moving + 1, dtype=bool)
    is_log[places] = logarithmic & (places >= 0)
    is_log = is_log[[*split.singles, *[-1] * len(split.predictors)]]
    errors = np.where(is_log, np.minimum(errors, _LONGEST_LOG_ERROR), errors)
    limits = np.where(is_log, _LONGEST_LOG_STEP, np.inf)[:, None]
    anchors = trials[: offsets.shape[1], 1]  # the rows whose predictors the settings start from
    centres = np.array([values[0].take(anchors, mode="clip") for values in here[:moving]])
    steps = errors[:, None] * offsets
    steps[:, -2:] = centres[:, -2:] * _ACROSS_ZERO
    settings = centres + np.minimum(np.maximum(steps, -limits), limits)
    values = evaluate(value_runner, settings[:, :, None])[0]
    if not np.isfinite(values[: len(_NEAR)]).all():  # as where the support moves
        return False
    slopes = evaluate(slope_runner, settings[:, :, None])

    moves = settings.T - settings.T[:, None]  # from each setting to each other
    # A positive parameter may make it concave on its own scale, and not in its log.
    natural = [np.where(is_log, np.expm1(moves), moves)] if is_log.any() and not concave else []
    for own in (moves, *natural):
        if _lies_below(values, values[:, None], own @ slopes.swapaxes(0, 1)):
            return True
    # With covariates inside the kernel, exceptions are too rare to be found among so few rows.
    data = [(set(x.tolist()), x) for x in block.data(_data_in(split.results[0]))]
    data = [(seen, x) for seen, x in data if len(seen) > 1]
    varied = [x for seen, x in data if seen != {0, 1}]
    if concave or not singles or moving > _MOST_VARIABLES or len(varied) > 1:
        return False
    if split.predictors:  # rows have predictors of their own, in which it must then be concave
        others = np.concatenate([settings[:singles], settings[singles:, ::-1]])
        rise = np.einsum("vs,vsr->sr", others - settings, slopes)
        if not _lies_below(evaluate(value_runner, others[:, :, None])[0], values, rise):
            return False
        rates = np.stack([np.ones(count), covariate])[:, None]
        own = np.stack([np.broadcast_to(values, (1, count)) for values in here[:moving]])
        tilted = own + (settings - centres)[:, :, None] * rates
        values, slopes = evaluate(value_runner, tilted)[0], evaluate(slope_runner, tilted) * rates
    elif varied and len(data) > 1:  # rows of one kind may be fitted closely at the others' expense
        closely = np.where(is_log[:, None], settings[:, :1] - _LONGEST_LOG_STEP, varied[0][_ROWS:])
        values = np.concatenate([values, evaluate(value_runner, closely[:, :, None])[0]])
    slopes = slopes.transpose(1, 2, 0) * errors
    for most, fewest in _TRIALS.items():
        if len(beaten := _level_points_beaten(values, slopes, trials[:most])) >= fewest:
            return not beaten.any()
    return False


def _lies_below(values: Array, base: Array, rise: Array) -> bool:
    """Whether values are under the tangent planes, where those exist."""
    margin = _ROUNDING * (1 + np.abs(base) + np.abs(rise))
    return not (values > base + rise + margin).any() and bool(np.isfinite(margin).mean() > 0.5)


def _level_points_beaten(values: Array, slopes: Array, trials: Array) -> Array:
    """For each trial that has positive weights, whether another setting is higher.

    Values are (settings, rows), and slopes have a further axis over the variables.
    """
    origins, rows = trials[:, :1], trials[:, 1:]
    size, (first, *rest) = rows.shape[1], slopes[origins, rows].transpose(2, 0, 1)
    # The weights are at right angles to the slopes in each variable.
    weights = np.cross(first, rest[0]) if rest else first[:, ::-1] * [1, -1]
    weights /= (weights @ np.ones(size))[:, None]
    chosen = np.flatnonzero((weights > _LEAST_WEIGHT) @ np.ones(size) == size)
    heights = (weights[chosen, None] @ values.T[rows[chosen]])[:, 0]
    level = heights[np.arange(len(chosen)), origins[chosen, 0], None]
    return (heights > level + _ROUNDING * (1 + np.abs(level))).any(axis=1)
