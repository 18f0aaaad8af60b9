"""What a fit says about each row: its parameters, quantiles and mixture membership."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from mlefit._base import Array, read_only
from mlefit._data.intake import lookup, read_table
from mlefit._declare.model import Model, call_by_name
from mlefit._display.report import Displayed, Report, estimate_header, estimate_rows
from mlefit._errors import DataError, ModelError, listing
from mlefit._inference.derived import undetermined
from mlefit._inference.row_rules import RowRule, required_rule
from mlefit._problem.problem import Problem
from mlefit._result.record import Record, row_lengths
from mlefit._result.wald import normal_quantile

_CHUNK = 4096


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(Displayed):
    """Dicts by name of arrays with one row for each row of the data."""

    estimates: Mapping[str, Array]
    standard_errors: Mapping[str, Array]
    low: Mapping[str, Array]
    high: Mapping[str, Array]
    level: float

    def _columns(self) -> dict[str, Any]:
        count = len(next(iter(self.estimates.values())))
        columns: dict[str, Any] = {"row": np.arange(count)}
        parts = self.estimates, self.standard_errors, self.low, self.high
        for name, values in self.estimates.items():
            for at in product(*map(range, values.shape[1:])):
                label = f"{name}[{','.join(map(str, at))}]" if at else name
                for part, suffix in zip(parts, ("", "_standard_error", "_low", "_high")):
                    columns[label + suffix] = part[name][:, *at]
        return columns

    def _report(self) -> Report:
        (_, rows), *columns = self._columns().items()
        table = []
        for start in range(0, len(columns), 4):
            labels = [f"{columns[start][0]}, row {row}" for row in rows[:10]]
            table += estimate_rows(labels, *(values for _, values in columns[start : start + 4]))
        more = [f"The first 10 of {len(rows):,} rows are shown."] * (len(rows) > 10)
        below = [*more, "Intervals: Wald, on the scale of the link"]
        return Report("Prediction", "", (), estimate_header(self.level), table, below)


def _rows_for(problem: Problem, rule: RowRule, data: Any) -> Mapping[str, Array]:
    """The fit's own columns, or those of new data with any that the rule ignores filled in."""
    model, table = problem.model, problem.table
    if model.joint:
        raise ModelError("A joint model has no rules for single rows. Use derive() instead.")
    if data is None:
        problem.need_memory("Working on the fitted rows")
        return table.columns
    designs = tuple(d for d in model.designs if rule.reads.intersection(d.outputs))
    wanted = tuple(name for name in table.columns if name in rule.reads)
    if not wanted:
        named = lookup(data)
        count = len(named[1](named[0][0]) if named else data)
        return {name: values[[0] * count] for name, values in table.columns.items()}
    reader = model.replace(columns=wanted, optional_columns=(), designs=designs)
    reader = reader if set(wanted) == set(table.columns) else reader.replace(support=None)
    _, new = read_table(reader, data, levels=table.labels)
    for name, values in new.columns.items():
        labels = new.labels.get(name), table.labels.get(name)
        if values.shape[1:] != table.columns[name].shape[1:] or (
            all(labels) and labels[0] != labels[1]
        ):
            raise DataError(
                f"Column {name!r} must be as it was in the fit: rows of shape "
                f"{table.columns[name].shape[1:]}"
                + (f", for {listing(labels[1])}." if labels[1] else ".")
            )
    filler = {k: np.broadcast_to(v[0], (len(new), *v.shape[1:])) for k, v in table.columns.items()}
    return filler | dict(new.columns)


def _row_parameters(model: Model, values: Mapping[str, Any]) -> dict[str, Any]:
    if model.row_parameters is None:
        return {name: values[name] for name in model.parameters}
    return dict(call_by_name(model.row_parameters, values))


def predict(
    fit: Record,
    data: Any,
    function: Callable[..., Any] | None,
    quantile: float | None,
    level: float,
) -> Prediction:
    """See `Fit.predict`."""
    problem, solution, root = fit._live("Prediction")
    model, z = problem.model, normal_quantile(level)
    if quantile is not None and (function is not None or not 0 < quantile < 1):
        raise ModelError(f"quantile must lie between 0 and 1, with no function; got {quantile!r}.")

    def quantities(values: dict[str, Any], probability: Any) -> Mapping[str, Any]:
        if quantile is not None:
            rule = required_rule(model, "quantile", "Predicting a quantile")
            return {"quantile": call_by_name(rule, values, probability)}
        if function is None:
            return _row_parameters(model, values)
        result = call_by_name(function, values | _row_parameters(model, values))
        return result if isinstance(result, Mapping) else {"prediction": result}

    rule, sloped = RowRule(problem, quantities), RowRule(problem, quantities, slopes=True)
    columns, extra = _rows_for(problem, rule, data), quantile or 0.0
    others = [problem.layout.free(other) for other in fit._alternatives]
    involvement = problem.layout.push(solution.point, np.eye(problem.size)) != 0
    parts = []
    for start in range(0, len(next(iter(columns.values()))), _CHUNK):
        rows = {name: values[start : start + _CHUNK] for name, values in columns.items()}
        both = sloped.flat(solution.point, rows, extra)
        values, spread = both[:, :, 0], both[:, :, 1:] @ root
        errors = row_lengths(spread)
        changes = np.reshape(
            [rule.flat(at, rows, extra) - values for at in others], (-1, values.size)
        )
        touched = ((both[:, :, 1:] != 0) @ involvement.T).reshape(values.size, -1)
        errors[undetermined(fit, touched, errors.ravel(), changes).reshape(values.shape)] = np.nan
        # Moving the coordinates along the steepest direction gives a link's own Wald interval.
        moves = z * np.nan_to_num(spread / errors[:, :, None]) @ root.T
        low, high = (
            np.transpose(
                [
                    rule.flat(solution.point + sign * move, rows, extra)[:, k]
                    for k, move in enumerate(moves.swapaxes(0, 1))
                ]
            )
            for sign in (-1, 1)
        )
        parts.append([values, errors, low + 0 * errors, high + 0 * errors])
    found = [rule.split(read_only(np.concatenate(part))) for part in zip(*parts)]
    return Prediction(found[0], found[1], found[2], found[3], level)


def membership(fit: Record, data: Any) -> Array:
    """See `Fit.membership`."""
    problem, solution, _ = fit._live("Membership")
    if (log_membership := problem.model.log_membership) is None:
        raise ModelError(f"{fit.model_name} has no components. Use ml.mixture or ml.zero_inflated.")
    rule = RowRule(problem, lambda values, _: {"log": call_by_name(log_membership, values)})
    return np.exp(rule(solution.point, _rows_for(problem, rule, data))["log"])
