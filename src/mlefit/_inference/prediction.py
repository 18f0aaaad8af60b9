"""What a fit says about each row: its parameters, quantiles and mixture membership."""

import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mlefit._base import Array, read_only
from mlefit._data.intake import read_table
from mlefit._data.selection import lookup
from mlefit._data.sparse import dense_rows
from mlefit._declare.model import Model, call_by_name
from mlefit._display.report import (
    Displayed,
    Report,
    df_column,
    estimate_header,
    estimate_rows,
    with_df,
)
from mlefit._errors import DataError, ModelError, listing, suggestion
from mlefit._inference.derived import PROBE, differs, entry_labels, undetermined
from mlefit._inference.row_rules import RowRule, required_rule
from mlefit._problem.layout import Layout
from mlefit._problem.problem import Problem
from mlefit._result.predictors import natural_slopes
from mlefit._result.record import Record
from mlefit._result.wald import normal_quantile, row_lengths, t_quantile

_CHUNK = 4096


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(Displayed):
    """Dicts by name of arrays with one row for each row of the data."""

    estimates: Mapping[str, Array]
    standard_errors: Mapping[str, Array]
    low: Mapping[str, Array]
    high: Mapping[str, Array]
    level: float
    _df: Mapping[str, Array]

    def _quantities(self) -> Iterator[tuple[str, list[Array]]]:
        """Each entry's label, with its estimates, errors, two ends and degrees of freedom."""
        parts = self.estimates, self.standard_errors, self.low, self.high, self._df
        for name, values in self.estimates.items():
            for k, label in enumerate(entry_labels(name, values.shape[1:])):
                yield label, [part[name].reshape(len(values), -1)[:, k] for part in parts]

    def _columns(self) -> dict[str, Any]:
        columns: dict[str, Any] = {"row": np.arange(len(next(iter(self.estimates.values()))))}
        for label, (*figures, df) in self._quantities():
            names = (label + suffix for suffix in ("", "_standard_error", "_low", "_high"))
            columns |= dict(zip(names, figures)) | df_column(df, f"{label}_df")
        return columns

    def _report(self) -> Report:
        count, table, shown = len(next(iter(self.estimates.values()))), [], []
        for label, (*figures, df) in self._quantities():
            table += estimate_rows([f"{label}, row {row}" for row in range(count)[:10]], *figures)
            shown.append(df[:10])
        more = [f"The first 10 of {count:,} rows are shown."] * (count > 10)
        below = [*more, "Intervals: Wald, on the scale of the link"]
        report = Report("Prediction", "", (), estimate_header(self.level), table, below)
        return with_df(report, np.concatenate(shown))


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
        if not count:
            raise DataError("The data have no rows, so there is nothing to predict.")
        return {name: values[[0] * count] for name, values in table.columns.items()}
    reader = model.replace(columns=wanted, optional_columns=(), designs=designs)
    reader = reader if set(wanted) == set(table.columns) else reader.replace(support=None)
    _, new = read_table(reader, data, levels=table.labels)
    for name, values in new.columns.items():
        labels, fitted_labels = new.labels.get(name), table.labels.get(name)
        shape = table.columns[name].shape[1:]
        if values.shape[1:] != shape or (labels and fitted_labels and labels != fitted_labels):
            raise DataError(
                f"Column {name!r} must be as it was in the fit: rows of shape {shape}"
                + (f", for {listing(fitted_labels)}." if fitted_labels else ".")
            )
    first = dense_rows(table.columns, slice(1))
    filler = {k: np.broadcast_to(v, (len(new), *v.shape[1:])) for k, v in first.items()}
    return filler | dict(new.columns)


def _row_parameters(model: Model, values: Mapping[str, Any]) -> dict[str, Any]:
    if model.row_parameters is None:
        return {name: values[name] for name in model.parameters}
    return dict(call_by_name(model.row_parameters, values))


def _call(function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
    for argument in inspect.signature(function).parameters.values():
        optional = argument.default is not argument.empty or argument.kind is argument.VAR_KEYWORD
        if argument.name not in values and not optional:
            raise ModelError(
                f"The function takes {argument.name!r}, which is no parameter or column of the "
                f"model. {suggestion(argument.name, list(values))}"
            )
    return call_by_name(function, values)


def _check_request(function: Any, quantile: Any) -> None:
    if function is not None and not callable(function):
        raise ModelError(f"function must be a function of one row's values; got {function!r}.")
    if quantile is None:
        return
    if function is not None:
        raise ModelError("Predict either a function or a quantile, not both at once.")
    if not isinstance(quantile, numbers.Real) or not 0 < float(quantile) < 1:
        raise ModelError(f"quantile must be one number between 0 and 1; got {quantile!r}.")


def predict(
    fit: Record,
    data: Any,
    function: Callable[..., Any] | None,
    quantile: float | None,
    level: float,
) -> Prediction:
    """See `Fit.predict`."""
    problem = fit._live("Prediction").problem
    model = problem.model
    normal_quantile(level)
    _check_request(function, quantile)

    def quantities(values: dict[str, Any], probability: Any) -> Mapping[str, Any]:
        if quantile is not None:
            rule = required_rule(model, "quantile", "Predicting a quantile")
            return {"quantile": call_by_name(rule, values, probability)}
        if function is None:
            return _row_parameters(model, values)
        result = _call(function, values | _row_parameters(model, values))
        return result if isinstance(result, Mapping) else {"prediction": result}

    rule, point = RowRule(problem, quantities), fit._live("Prediction").solution.point
    columns, parts = _rows_for(problem, rule, data), []
    for start in range(0, next(iter(columns.values())).shape[0], _CHUNK):
        rows = {name: values[start : start + _CHUNK] for name, values in columns.items()}
        evaluate = partial(rule.flat, columns=rows, extra=quantile or 0.0)
        values, slopes = evaluate(point), rule.slopes(point, rows, quantile or 0.0)
        errors = _errors(fit, evaluate, values, slopes)
        if quantile is not None and model.discrete:
            errors[:] = np.nan
        errors, df = _with_freedom(fit, slopes, errors)
        ends = _ends(fit, evaluate, values, slopes, t_quantile(level, df), errors)
        parts.append([values, errors, *ends, df])
    found = [rule.split(read_only(np.concatenate(part))) for part in zip(*parts)]
    return Prediction(found[0], found[1], found[2], found[3], level, found[4])


def _with_freedom(fit: Record, slopes: Array, errors: Array) -> tuple[Array, Array]:
    """The errors, without the robust ones that rest on one unit, and their degrees of freedom."""
    if not fit._freedom:
        return errors, np.full(errors.shape, np.inf)
    problem, solution, _ = fit._live("Prediction")
    gradients = _in_entries(problem.layout, solution.point, slopes.reshape(errors.size, -1))
    errors = np.where(fit._freedom.unsupported(gradients).reshape(errors.shape), np.nan, errors)
    return errors, fit._df_of(gradients, errors.ravel()).reshape(errors.shape)


def _in_entries(layout: Layout, point: Array, slopes: Array) -> Array:
    """Gradients in the natural entries that have these slopes in the free coordinates."""
    gradients, own = np.zeros((len(slopes), len(layout.fixed))), layout.owners >= 0
    gradients[:, layout.owners[own]] = (slopes / natural_slopes(layout, point))[:, own]
    if layout.coupled:
        moves = layout.push(point, np.eye(layout.size)[:, ~own])
        scale = np.where(moves.any(axis=1), row_lengths(moves), np.inf)
        gradients += slopes[:, ~own] @ np.linalg.pinv(moves / scale[:, None]) / scale
    return np.nan_to_num(gradients, posinf=0, neginf=0)  # an entry at its bound has no slope


def _errors(fit: Record, evaluate: Callable[[Array], Array], values: Array, slopes: Array) -> Array:
    """Delta-method errors, or NaN where the fit leaves none or a zero would be false."""
    problem, solution, root = fit._live("Prediction")
    point, layout = solution.point, problem.layout
    errors = row_lengths(slopes @ root)
    changes = [evaluate(layout.free(other)) - values for other in fit._alternatives]
    involvement = layout.push(point, np.eye(problem.size)) != 0
    depends = ((slopes != 0) @ involvement.T).reshape(values.size, -1)
    void = undetermined(fit, depends, errors.ravel(), np.reshape(changes, (-1, values.size)))
    void = void.reshape(values.shape)
    if (flat := errors == 0).any():
        ordinary = np.where(solution.basis.any(axis=1), point, 0.1)
        for probe in (ordinary, *(point + PROBE * np.r_[root.T, -root.T])):
            void |= flat & differs(evaluate(probe), values)
    return np.where(void, np.nan, errors)


def _ends(
    fit: Record,
    evaluate: Callable[[Array], Array],
    values: Array,
    slopes: Array,
    reach: Array,
    errors: Array,
) -> tuple[Array, Array]:
    """Moving the coordinates along the steepest direction gives a link's own Wald interval."""
    _, solution, root = fit._live("Prediction")
    moves = np.nan_to_num(slopes @ root * (reach / errors)[:, :, None]) @ root.T

    def moved(share: float) -> Array:
        points = solution.point + share * moves
        return np.transpose([evaluate(points[:, k])[:, k] for k in range(values.shape[1])])

    path = np.array([moved(-1), moved(-0.5), values, moved(0.5), moved(1)])
    # A function that turns round on the way is no link, and gets the symmetric interval.
    rising = (np.diff(path, axis=0) >= -4 * np.spacing(np.abs(values))).all(axis=0)
    rising &= np.isfinite(errors)
    low = np.where(rising, path[0], values - reach * errors)
    return low, np.where(rising, path[-1], values + reach * errors)


def membership(fit: Record, data: Any) -> Array:
    """See `Fit.membership`."""
    problem, solution, _ = fit._live("Membership")
    if (log_membership := problem.model.log_membership) is None:
        raise ModelError(f"{fit.model_name} has no components. Use ml.mixture or ml.zero_inflated.")
    rule = RowRule(problem, lambda values, _: {"log": call_by_name(log_membership, values)})
    return np.exp(rule(solution.point, _rows_for(problem, rule, data))["log"])
