"""The likelihood ratio's distribution, from data simulated under the restricted fit."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from mlefit._base import Array
from mlefit._data.sparse import same_values
from mlefit._errors import DataError, ModelError
from mlefit._inference.resampling import resampling
from mlefit._inference.resampling.simulation import model_draws
from mlefit._likelihood.rows import RowLikelihood
from mlefit._progress import progress_bar
from mlefit._result.record import Record, Source
from mlefit._solve.batch import solve_all

_PURPOSE = "A test by simulation"


def simulated_gains(
    restricted: Record, full: Record, n: int, seed: int, progress: bool | None
) -> Array:
    """The full model's gain in each of `n` data sets, with NaN where either fit failed."""
    sources, rng = [fit._live(_PURPOSE) for fit in (restricted, full)], np.random.default_rng(seed)
    null, wide = (source.likelihood.with_parts(_row_by_row) for source in sources)
    names = {part: name for name, part in wide.parts.items()}
    shared = {part: _shared_columns(null.parts[name], part) for part, name in names.items()}
    point, gains = sources[0].solution.point, []
    draw = resampling.by_parts(null, lambda part: model_draws(part, point, rng, _PURPOSE))

    def with_drawn(drawn: RowLikelihood, part: RowLikelihood) -> RowLikelihood:
        own = drawn.parts[names[part]]
        table = part.table.take(own.table.original_rows)
        new = {name: own.table.columns[theirs] for name, theirs in shared[part].items()}
        return part.on(replace(table, columns={**table.columns, **new}), own.lengths)

    step = resampling.batch_length(resampling.numbers_per_set(wide, True), wide.size)
    with progress_bar(progress, "Simulating the null", "fits", 2 * n) as advance:
        for done in range(0, n, step):
            drawn = draw(min(step, n - done))
            beside = wide.with_parts(partial(with_drawn, drawn))
            low, high = (_heights(*own, seed, advance) for own in zip((drawn, beside), sources))
            gains.append(high - low)
    if np.isnan(found := np.concatenate(gains)).all():
        raise DataError(f"All {n:,} refits failed, so there is no p-value. Simplify the models.")
    return found


def _row_by_row(part: RowLikelihood) -> RowLikelihood:
    """Rows then tell their places in the table, as those of a drawn data set will."""
    return part.on(replace(resampling.unweighted(part, _PURPOSE), positions=None))


def _shared_columns(small: RowLikelihood, large: RowLikelihood) -> dict[str, str]:
    """The full model's columns that the restricted one has too, and so may draw, by its names."""
    ours, theirs = large.table.columns, small.table.columns
    events = [getattr(part.model.response_interval, "event", None) for part in (large, small)]
    names = {name: name for name in ours.keys() & theirs.keys()}
    names |= {large.model.response: small.model.response} | dict([events] * all(events))  # type: ignore[arg-type]
    shared = {k: name for k, name in names.items() if same_values(ours[k], theirs[name])}
    if large.model.response not in shared:
        raise ModelError(f"{_PURPOSE} needs both fits to have their rows in the same order.")
    return shared


def _heights(
    batch: RowLikelihood, source: Source, seed: int, advance: Callable[..., object]
) -> Array:
    """Each data set gets the whole search, as the real one did."""
    solution = source.solution
    hint = solution.foothold
    solutions = solve_all(batch, hint, True, seed, advance)
    failed = [k for k, own in solutions.special.items() if not own.trustworthy_value]
    solutions.value[failed] = np.nan
    return solutions.value
