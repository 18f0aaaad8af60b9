"""Average slopes, and contrasts with a baseline, of what a fit predicts."""

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from mlefit._backend.function import Columns
from mlefit._base import Array
from mlefit._data.columns import as_floats, densified
from mlefit._data.levels import Finder
from mlefit._data.sparse import is_sparse, same_values
from mlefit._display.predictions import Effects
from mlefit._errors import DataError, ModelError, suggestion
from mlefit._inference.functions.averages import Averaging, block_of, near, shared_by_rows
from mlefit._inference.functions.delta import Delta, FreeDelta, Jacobian
from mlefit._inference.functions.prediction import by_figure, notes_on
from mlefit._inference.functions.questions import Question
from mlefit._inference.functions.subjects import Subjects, rows_for, subjects_of
from mlefit._inference.functions.wald_ends import errors_and_df
from mlefit._model.designs import Column, Regressors, Rows
from mlefit._result.record import Record
from mlefit._result.wald import normal_quantile, p_values, wald_interval

_STEP = 1e-5  # of a variable's standard deviation
_NEAR_ZERO = 1e-3  # of a positive value, which a logarithm or a root may bend within
_JUMP = 1e3  # the ratio of the slopes on the two sides of a row


class Variable(NamedTuple):
    """Something to change: a column, or one of a matrix's. It has `levels` or else a step."""

    name: str
    values: Column
    levels: Sequence[Hashable]
    matrix: str | None = None
    step: float = 0.0
    ends: tuple[float, float] = (-np.inf, np.inf)

    @property
    def keys(self) -> list[str]:
        return [f"{self.name}[{level}]" for level in self.levels[1:]] or [self.name]

    def at_level(self, level: Hashable, count: int) -> Column:
        if self.values.kind != "category":
            return replace(self.values, values=np.full(count, level, self.values.values.dtype))
        return Column(np.zeros(count, np.intp), "category", levels=(level,))

    def beside(self, at: slice) -> tuple[Array, Array, Array]:
        """Some rows' values, between those a step to either side but within the data's range."""
        x = self.values.values[at]
        step = np.minimum(self.step, _NEAR_ZERO * x) if self.ends[0] > 0 else self.step
        return np.maximum(x - step, self.ends[0]), x, np.minimum(x + step, self.ends[1])


@dataclass(frozen=True, eq=False)
class Setting:
    """The columns of a rule, with the user's own from which formulas built some of them."""

    question: Question
    subjects: Subjects
    columns: Columns
    designs: Sequence[Regressors]
    read: Callable[[str], Column]

    @classmethod
    def of(cls, question: Question, data: Any, names: Sequence[str]) -> "Setting":
        likelihood, reads = question.likelihood, question.rule.reads
        columns = rows_for(likelihood, question.rule, data, anywhere=True)
        subjects, designs = subjects_of(likelihood, data, columns), likelihood.model.designs
        designs = tuple(d for d in designs if reads.intersection(d.outputs))
        known = [name for name in columns if name in reads]
        known = [name for name in known if not any(name in d.outputs for d in designs)]
        matrices = [name for name in known if columns[name].ndim > 1]
        known = [name for name in known if name not in matrices]
        known += [label for name in matrices for label in likelihood.table.labels.get(name, ())]
        known += [name for design in designs for name in design.inputs(())]
        known = [name for name in dict.fromkeys(known) if name not in shared_by_rows(question)]
        for name in [name for name in names or [""] if name not in known]:
            fault = "Name the columns whose effects you want"
            fault = f"What is predicted has no variable {name!r}" if names else fault
            raise ModelError(f"{fault}. {suggestion(name, known)}")
        formulas = cast(Sequence[Regressors], designs)  # but for groups, which are not varied
        return cls(question, subjects, columns, formulas, cache(lambda k: subjects.column(k, k)))

    def reading(self, name: str) -> list[Regressors]:
        return [design for design in self.designs if name in design.inputs(())]

    def variable(self, name: str) -> Variable:
        likelihood, matrix = self.question.likelihood, None
        labels = likelihood.table.labels
        levels: Sequence[Hashable] = ()
        if self.reading(name):
            column = self.read(name)
            levels = next(filter(None, (own.categories(name) for own in self.reading(name))), ())
        elif name in self.columns:
            kind: Any = "boolean" if name in likelihood.table.booleans else "number"
            column = Column(self.columns[name], kind)
            if name in labels:
                column, levels = Column(column.values, "category"), labels[name]
            elif likelihood.density.types[name] != "float64" and kind == "number":
                levels = np.unique(likelihood.table.columns[name]).astype(int).tolist()
        else:
            matrix = next(
                k for k, own in labels.items() if name in own and k in self.question.rule.reads
            )
            own = densified(name, self.columns[matrix][:, [labels[matrix].index(name)]])
            column = Column(own[:, 0])
        if levels or column.kind == "boolean":
            if len(levels := levels or (False, True)) < 2:
                raise DataError(f"Column {name!r} had one level in the fit, so it has no contrast.")
            return Variable(name, column, levels)
        x = as_floats(column)
        low, high = float(np.nanmin(x)), float(np.nanmax(x))
        step = _STEP * (np.nanstd(x[:: 1 + len(x) // 10_000]) or high - low or abs(low) or 1)
        ends = (low, high) if low < high else (-np.inf, np.inf)
        return Variable(name, Column(x), (), matrix, step, ends)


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
            raise DataError("The data have changed since the fit. Pass them as data=.")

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

    @cached_property
    def _here(self) -> list[Any]:
        return list(near(self.setting.question, self.delta, self.columns, self.at))

    def contrasts(self, variable: Variable) -> Array:
        totals = np.zeros((len(variable.levels), *self.shape))
        for total, level in zip(totals, variable.levels):
            column = variable.at_level(level, self.at.stop - self.at.start)
            for k, rows, linear in self._near(variable, column):
                total[k] += self.averaging.total(rows, 1.0, linear, len(self.delta.point))
        return totals[1:] - totals[0]

    def slopes(self, variable: Variable) -> Array:
        """Central differences, or beside a step in the prediction, those on its level side."""
        below, x, above = variable.beside(self.at)
        total, size = np.zeros(self.shape), len(self.delta.point)
        sides = (self._near(variable, Column(own)) for own in (below, above))
        for index, ((k, rows, before), (*_, after)) in enumerate(zip(*sides)):
            own = slice(rows.start - self.at.start, rows.stop - self.at.start)
            steep = _JUMP * _STEP * before.values[:: 1 + len(before.values) // 256].std()
            terms: list[Any] = [(before, -1.0), (after, 1.0)]
            width = above[own] - below[own]
            if (np.abs(after.values - before.values) > steep).any():
                here, back, ahead = self._here[index][2], x[own] - below[own], above[own] - x[own]
                fall, rise = np.abs(here.values - before.values), np.abs(after.values - here.values)
                uses_back = 1.0 - ((fall > steep + _JUMP * rise) & (ahead > 0))
                uses_ahead = 1.0 - ((rise > steep + _JUMP * fall) & (back > 0))
                width = back * uses_back + ahead * uses_ahead
                terms = [(before, -uses_back), (here, uses_back - uses_ahead), (after, uses_ahead)]
            for linear, factor in terms:
                total[k] += self.averaging.total(rows, factor / width, linear, size)
        return total[None]


def effects(
    fit: Record, names: Sequence[str], of: Any, data: Any, by: Any, level: float
) -> Effects:
    """See `Fit.effects`."""
    normal_quantile(level)
    question, delta = Question.of(fit._live("An effect").likelihood, of), FreeDelta(fit)
    if len(question.rule.shapes) != 1:
        raise ModelError('of= must give one quantity, such as "mean" or a parameter\'s name.')
    setting, (name,) = Setting.of(question, data, names), question.rule.shapes
    averaging = Averaging.of(question, setting.subjects, by)
    variables = [setting.variable(name) for name in dict.fromkeys(names)]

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
    errors, df = errors_and_df(
        delta, Jacobian(delta, lambda p: totals(p)[:, 0], found[:, 0], found[:, 1:])
    )
    values, df = found[:, 0], np.broadcast_to(df, errors.shape)
    ends = wald_interval(values, errors, df, level)
    keys = [key for variable in variables for key in variable.keys]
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
