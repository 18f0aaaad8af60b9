"""Learn levels and transforms from partitions, as if their rows were in one table."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from mlefit._data.intake import Labels, as_ranks, design_rows, read_rows, shaping
from mlefit._data.levels import Levels, encode, first_of_each, joined
from mlefit._data.selection import GROUPS
from mlefit._data.text import check_spelling
from mlefit._errors import DataError, ModelError
from mlefit._model.designs import Evidence, Regressors
from mlefit._model.model import Model

Survey = list[Mapping[str, Evidence]]  # for each design, and last for the columns of labels


def survey(model: Model, part: Any, with_groups: bool, **reading: Any) -> Survey | None:
    """What one partition has to teach; None if it has no complete row."""
    columns, table = read_rows(model, part, {}, **reading)
    if not (rows := design_rows(model, table, columns)).count:
        return None
    names = {*shaping(model), *[GROUPS] * with_groups}
    labelling = {k: c for k, c in columns.items() if k in names and c.values.ndim == 1}
    own = {k: Evidence({k: c.take(first_of_each(k, c))}, None) for k, c in labelling.items()}
    return [*(design.evidence(columns, rows) for design in _formulas(model)), own]


def pooled(model: Model, surveys: Sequence[Survey]) -> tuple[Model, Labels, Levels]:
    """The model with its designs settled, the labels of its shapes, and those of any groups."""
    if not surveys:
        raise DataError("The data are empty: no partition has a complete row.")
    *each, own = ({k: _joined([s[k] for s in same]) for k in same[0]} for same in zip(*surveys))
    columns, labels = {name: evidence.columns[name] for name, evidence in own.items()}, {}
    groups = encode("by", columns.pop(GROUPS))[1] if GROUPS in columns else ()
    for name, column in columns.items():
        column = as_ranks(name, column) if model.ranked and name == model.response else column
        if column.kind != "category":
            raise ModelError(
                f"On Dask data the levels of column {name!r} must be text or categories. For codes "
                "from 0, give the parameter's length as a number."
            )
        labels[name] = tuple(map(str, encode(name, column)[1]))
    taught = tuple(design.taught(evidence) for design, evidence in zip(_formulas(model), each))
    return model.replace(designs=taught), labels, groups


def _formulas(model: Model) -> Sequence[Regressors]:
    return cast(Sequence[Regressors], model.designs)  # the others are for latent values


def _joined(parts: Sequence[Evidence]) -> Evidence:
    columns = {name: joined(name, [p.columns[name] for p in parts]) for name in parts[0].columns}
    for name, column in columns.items():
        check_spelling(name, () if column.declared else column.levels)
    frequencies = [part.frequencies for part in parts if part.frequencies is not None]
    return Evidence(columns, np.concatenate(frequencies) if frequencies else None)
