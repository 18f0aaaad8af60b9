"""Fit the groups of a Dask DataFrame, each where a shuffle has brought its rows together."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mlefit._api.fits import Fits
from mlefit._api.groups import NO_ROWS, Options, fit_groups, not_fitted
from mlefit._api.result import Fit
from mlefit._base import double_precision, read_only
from mlefit._data import partitions
from mlefit._data.intake import design_rows, read_rows
from mlefit._data.levels import Finder
from mlefit._data.table import Table
from mlefit._errors import DataError, import_extra
from mlefit._likelihood.entries import Entries
from mlefit._likelihood.partitioned import opened, settled, shipped
from mlefit._model.model import Model
from mlefit._trace.snapshots import snapshot


def fit_partitions(model: Model, data: Any, reading: Mapping[str, Any], options: Options) -> Fits:
    """The result of `fit_groups` on the whole frame, which is never in one memory."""
    by, dask = reading["groups"], import_extra("dask", "dask")
    if not (
        partitions.is_frame(data)
        and isinstance(by, str)
        and isinstance(reading["weights"], str | None)
    ):
        raise DataError(
            "On Dask data, fit_many needs one DataFrame, with by= and any weights= naming its "
            "columns. Add them to the frame, or call .compute()."
        )
    parts, reading = partitions.split(model, data, reading)
    model, labels, groups = settled(snapshot(model), parts, reading, with_groups=True)
    reading |= {"levels": labels, "place": " after sorting into groups"}
    run = dask.delayed(partial(_fit_part, shipped((model, reading, options))), pure=False)
    results = dask.compute(*map(run, partitions.by_group(model, data, reading)))
    entries = next(own._entries for own in results if isinstance(own, Fits))
    each = [own if isinstance(own, Fits) else _unfitted(model, entries, own) for own in results]
    found, place = [label for fits in each for label in fits.groups], Finder(groups)
    order = np.argsort(
        [len(groups) if (k := place(label)) is None else k for label in found], kind="stable"
    )

    def gathered(name: str) -> Any:
        return read_only(np.concatenate([getattr(fits, name) for fits in each])[order])

    def whole_fit(index: int) -> Fit:
        rows = data[data[by] == found[order[index]]].compute()
        return fit_groups(model, rows, reading, options, False)._fit_at(0)

    problems = [own for fits in each for own in fits.problems]
    return replace(
        each[0],
        groups=tuple(found[k] for k in order),
        problems=tuple(problems[k] for k in order),
        n_dropped=sum(fits.n_dropped for fits in each),
        _make_fit=whole_fit,
        **{name: gathered(name) for name in ("loglik", "n_observations", "_values", "_errors")},
    )


@double_precision
def _fit_part(payload: bytes, part: Any) -> Fits | Table:
    """Without a complete row there is only a table, which tells whose rows were dropped."""
    model, reading, options = opened(payload)
    columns, table = read_rows(model, part, **reading, allow_empty=True)
    if not design_rows(model, table, columns).count:
        return replace(table, source=None)
    return replace(fit_groups(model, part, reading, options, False), _make_fit=None)


def _unfitted(model: Model, entries: Entries, table: Table) -> Fits:
    count = len(table.group_levels)
    problems, blank = (
        (not_fitted(entries, NO_ROWS),) * count,
        np.full((count, len(entries.labels)), np.nan),
    )
    known = (
        model.name,
        table.group_levels,
        blank[:, 0],
        np.zeros(count, int),
        problems,
        table.dropped,
    )
    return Fits(*known, entries, blank, blank, None)
