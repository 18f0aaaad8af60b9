"""The columns whose effects can be asked for, and what kind of change each allows."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np

from mlefit._backend.function import Columns
from mlefit._data.columns import as_floats, densified, surely_finite
from mlefit._errors import DataError, ModelError, suggestion
from mlefit._inference.functions.averages import shared_by_rows
from mlefit._inference.functions.questions import Question
from mlefit._inference.functions.subjects import Subjects, rows_for, subjects_of
from mlefit._model.designs import Column, Regressors

_SAMPLE = 2000  # rows, which show a column's spread


class Variable(NamedTuple):
    """Something to change: a column, or one of a matrix's. It has `levels` or else a spread."""

    name: str
    values: Column
    levels: Sequence[Hashable]
    matrix: str | None = None
    spread: float = 0.0
    ends: tuple[float, float] = (-np.inf, np.inf)

    @property
    def keys(self) -> list[str]:
        return [f"{self.name}[{level}]" for level in self.levels[1:]] or [self.name]

    def at_level(self, level: Hashable, count: int) -> Column:
        if self.values.kind != "category":
            return replace(self.values, values=np.full(count, level, self.values.values.dtype))
        return Column(np.zeros(count, np.intp), "category", levels=(level,))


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
        shared = shared_by_rows(question)
        known = [name for name in dict.fromkeys(known) if name not in shared]
        for name in [name for name in names or [""] if name not in known]:
            fault = "Name the columns whose effects you want"
            fault = f"What is predicted has no variable {name!r}" if names else fault
            bare = [own for own in matrices if own not in likelihood.table.labels]
            hint = f" To name the columns of {bare[0]!r}, fit it as a data frame." if bare else ""
            raise ModelError(f"{fault}. {suggestion(name, known)}{hint}")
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
        if not surely_finite(x := as_floats(column)):
            raise DataError(
                f"Column {name!r} has gaps, where there is no slope. Pass data= without."
            )
        low, high, sample = float(x.min()), float(x.max()), x[:: 1 + len(x) // _SAMPLE]
        spread = np.ptp(np.quantile(sample, [0.2, 0.8])) or sample.std() or high - low or abs(low)
        ends = (low, high) if low < high else (-np.inf, np.inf)
        return Variable(name, Column(x), (), matrix, spread or 1.0, ends)
