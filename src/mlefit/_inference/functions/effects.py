"""Average slopes, and contrasts with a baseline, of what a fit predicts."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._data.columns import densified
from mlefit._data.levels import Finder
from mlefit._data.sparse import is_sparse, same_values
from mlefit._display.predictions import Effects
from mlefit._errors import DataError, ModelError
from mlefit._inference.functions.averages import Averaging, block_of, near
from mlefit._inference.functions.delta import Delta, FreeDelta, Jacobian
from mlefit._inference.functions.prediction import by_figure, notes_on
from mlefit._inference.functions.questions import Question
from mlefit._inference.functions.subjects import CHANGED
from mlefit._inference.functions.variables import Setting, Variable
from mlefit._inference.functions.wald_ends import errors_and_df
from mlefit._model.designs import Column, Rows
from mlefit._result.record import Record
from mlefit._result.wald import normal_quantile, p_values, wald_interval

_STEP = 1e-5  # of a variable's spread
_SHORTEST = 1e-12  # of its value, for a step to keep four digits
_REFINEMENTS, _SHRINK = 5, 0.01
_BENT, _BROKEN = 2e-4, 0.05  # the relative change in slope across a step
_ROUNDING, _INTEGRATION = 1e-14, 1e-9  # the relative errors of a prediction
_HALVINGS, _FEW_ROWS = 12, 64
_INSTEAD = "Compare two settings with predict(average=True), or write the column as C(...)."


class _Block:
    """Some rows, as they are and as they would be with other values of a variable."""

    def __init__(self, setting: Setting, averaging: Averaging, delta: Delta, at: slice) -> None:
        self.setting, self.averaging, self.delta, self.at = setting, averaging, delta, at
        self.shape = len(setting.question.results), averaging.count, 1 + len(delta.point)
        self.columns, reads = block_of(setting.columns, at), setting.question.rule.reads
        for name, values in self.columns.items():
            if name in reads and not is_sparse(values):  # whose columns are about to be replaced
                self.columns[name] = np.asfortranarray(values)

    def check_unchanged(self, name: str) -> None:
        """A formula's inputs were read just now, and the user may have edited them."""
        built = self._built(name, self._input(name)) if self.setting.reading(name) else {}
        if not all(same_values(values, self.columns[key]) for key, values in built.items()):
            raise DataError(CHANGED)

    def _input(self, name: str) -> Column:
        return self.setting.read(name).rearranged(lambda values: values[self.at])

    def _built(self, name: str, changed: Column) -> dict[str, Any]:
        def column(key: str) -> Column:
            return changed if key == name else self._input(key)

        name_rows, first = self.setting.subjects.name_rows, self.at.start
        rows = Rows(len(changed), None, lambda own: name_rows(own + first), frozenset())
        each = (own.varied(name, column, rows, self.columns) for own in self.setting.reading(name))
        return {key: values for built in each for key, values in built.items()}

    def _near(self, variable: Variable, column: Column) -> Any:
        name, labels = variable.name, self.setting.question.likelihood.table.labels
        columns = self.columns | self._built(name, column)
        if variable.matrix:
            matrix = columns[variable.matrix] = np.array(densified(name, columns[variable.matrix]))
            matrix[:, labels[variable.matrix].index(name)] = column.values
        elif name in columns:
            code = Finder(labels[name])(column.levels[0]) if column.levels else 0
            columns[name] = column.values + float(code or 0)
        return near(self.setting.question, self.delta, columns, self.at)

    def contrasts(self, variable: Variable) -> Array:
        totals = np.zeros((len(variable.levels), *self.shape))
        for total, level in zip(totals, variable.levels):
            column = variable.at_level(level, self.at.stop - self.at.start)
            for k, rows, linear in self._near(variable, column):
                total[k] += self.averaging.total(rows, 1.0, linear, len(self.delta.point))
        return totals[1:] - totals[0]

    def slopes(self, variable: Variable) -> Array:
        """Central differences, over a shorter step in each row where the prediction bends.

        Such a row also moves just off its own value, at which the prediction may jump.
        """
        x, (low, high) = variable.values.values[self.at], variable.ends
        step = np.maximum(_STEP * variable.spread, shortest := _SHORTEST * np.abs(x))
        centre = x
        for _ in range(_REFINEMENTS):
            centre = np.maximum(np.minimum(centre, high - 2 * step), low + 2 * step)
            places = centre - step, centre, centre + step
            stencil = list(zip(*(self._near(variable, Column(own)) for own in places)))
            bends = self._bends(places, stencil)
            if not (rough := (bends > _BENT) & (step > shortest)).any():
                break
            step = np.where(rough, np.maximum(step * _SHRINK, shortest), step)
            centre = np.where(rough, x + 2 * step, centre)
        if len(rows := np.flatnonzero(bends > _BROKEN)):
            where = self.setting.subjects.name_rows(rows + self.at.start)
            raise DataError(f"There is no finite slope in {variable.name!r} in {where}. {_INSTEAD}")
        total, scales = np.zeros(self.shape), 1 / (places[2] - places[0])
        for (k, own, before), _, (*_, after) in stencil:
            scale, size = scales[self._within(own)], len(self.delta.point)
            total[k] += self.averaging.total(own, scale, after, size)
            total[k] -= self.averaging.total(own, scale, before, size)
        return total[None]

    def _within(self, rows: slice) -> slice:
        return slice(rows.start - self.at.start, rows.stop - self.at.start)

    def _bends(self, places: Sequence[Array], stencil: Sequence[Any]) -> Array:
        """How far each row's slopes on its two sides differ, as a share of its and others' own."""
        bends, (back, ahead) = np.zeros(len(places[0])), np.diff(places, axis=0)
        integrates = self.setting.question.rule.function(values_only=False).has_integral
        for (_, rows, before), (*_, here), (*_, after) in stencil:
            own = self._within(rows)
            rise = after.values - here.values
            fall = (here.values - before.values) * (ahead[own] / back[own])
            usual = np.median(np.abs(rise / ahead[own])[:: 1 + len(rise) // _FEW_ROWS])
            noise = np.abs(here.values) * (_INTEGRATION if integrates else _ROUNDING) / _BENT
            bend = np.abs(rise - fall) / (np.abs(rise + fall) + usual * ahead[own] + noise)
            np.fmax(bends[own], bend, out=bends[own])
        return bends

    def has_step(self, variable: Variable) -> bool:
        """Whether some of the change between a variable's ends outlasts halving the distance."""

        def at(place: float) -> Array:
            column = variable.at_level(place, self.at.stop - self.at.start)
            return np.concatenate([linear.values for *_, linear in self._near(variable, column)])

        ends = [(place, at(place)) for place in variable.ends]
        whole = np.abs(ends[1][1] - ends[0][1]).sum()
        for _ in range(_HALVINGS):
            middle = (place := (ends[0][0] + ends[1][0]) / 2), at(place)
            gaps = [np.abs(values - middle[1]).sum() for _, values in ends]
            ends[int(np.argmin(gaps))] = middle
        return bool(max(gaps) > whole / _HALVINGS**2)


def _switch_or_slope(setting: Setting, averaging: Averaging, delta: Delta, name: str) -> Variable:
    """A column of two numbers that the prediction steps between has two levels."""
    variable = setting.variable(name)
    x, few = variable.values.values, slice(0, min(_FEW_ROWS, setting.subjects.count))
    if variable.levels or not all(np.isin(own, variable.ends).all() for own in (x[few], x)):
        return variable
    levels = [int(end) if end.is_integer() else end for end in variable.ends]
    stepped = _Block(setting, averaging, delta, few).has_step(variable)
    return variable._replace(levels=levels) if stepped else variable


def effects(
    fit: Record, names: Sequence[str], of: Any, data: Any, by: Any, level: float
) -> Effects:
    """See `Fit.effects`."""
    normal_quantile(level)
    names = [name for own in names for name in (own if isinstance(own, list | tuple) else [own])]
    question, delta = Question.of(fit._live("An effect").likelihood, of), FreeDelta(fit)
    if len(question.rule.shapes) != 1:
        raise ModelError('of= must give one quantity, such as "mean" or a parameter\'s name.')
    setting, (name,) = Setting.of(question, data, names), question.rule.shapes
    averaging = Averaging.of(question, setting.subjects, by)
    variables = [_switch_or_slope(setting, averaging, delta, own) for own in dict.fromkeys(names)]

    def totals(point: Array) -> Array:
        def of_block(at: slice) -> Array:
            own = _Block(setting, averaging, moved, at)
            for name in names if data is None else ():
                own.check_unchanged(name)
            return np.concatenate(
                [(own.contrasts if v.levels else own.slopes)(v) for v in variables]
            )

        moved = copy.copy(delta)
        moved.point = point
        return averaging.over_blocks(question, of_block).reshape(-1, 1 + len(point))

    found = totals(delta.point)
    question.check_answered({name: found[:, 0]})
    keys = [key for variable in variables for key in variable.keys]
    for key, own in zip(keys, found.reshape(len(keys), -1)):
        if key in names and not own.any() and np.isnan(question.likelihood.layout.fixed).all():
            raise ModelError(f"The {name} changes with {key!r} only in steps. {_INSTEAD}")
    errors, df = errors_and_df(
        delta, Jacobian(delta, lambda p: totals(p)[:, 0], found[:, 0], found[:, 1:])
    )
    values, df = found[:, 0], np.broadcast_to(df, errors.shape)
    ends = wald_interval(values, errors, df, level)
    figures = np.reshape(
        [values, errors, *ends, df, p_values(values, errors, df)],
        (6, len(keys), -1, averaging.count),
    )
    shape = (averaging.count,) * (by is not None) + question.rule.shapes[name]
    tables = {
        key: own.swapaxes(1, 2).reshape(6, *shape) for key, own in zip(keys, figures.swapaxes(0, 1))
    }
    *usual, tests = by_figure(tables)
    labels = {
        key: question.labels(name, f"{key}: {name}") if question.rule.shapes[name] else [key]
        for key in keys
    }
    notes = notes_on(question, averaging, fit)
    given: list[Any] = [
        *usual,
        level,
        labels,
        question.title,
        notes,
        averaging.groups,
        None,
        None,
        tests,
    ]
    return Effects(*given)
