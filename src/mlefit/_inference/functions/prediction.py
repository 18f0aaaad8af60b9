"""What a fit says about each row: its parameters, quantiles and mixture membership."""

import inspect
import math
import numbers
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from mlefit._base import Array
from mlefit._data.intake import read_table
from mlefit._data.selection import lookup
from mlefit._data.sparse import dense_rows
from mlefit._display.report import (
    Displayed,
    Report,
    df_column,
    estimate_header,
    estimate_rows,
    with_df,
)
from mlefit._errors import DataError, ModelError, listing, suggestion
from mlefit._inference.functions.delta import Delta, FreeDelta, Linearized
from mlefit._inference.functions.derived import checked_method, entry_labels
from mlefit._inference.functions.group_prediction import GroupPrediction
from mlefit._inference.functions.row_rules import RowRule, no_number, required_rule
from mlefit._likelihood.marginal.likelihood import MarginalLikelihood
from mlefit._likelihood.rows import RowLikelihood
from mlefit._model.model import Model, call_by_name
from mlefit._result.record import Record
from mlefit._result.wald import normal_quantile, t_quantile


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(Displayed):
    """Dicts by name of arrays with one row for each row of the data.

    Under latent values, `averaged` says which rows are averaged over groups, not for a known one.
    """

    estimates: Mapping[str, Array]
    standard_errors: Mapping[str, Array]
    low: Mapping[str, Array]
    high: Mapping[str, Array]
    level: float
    _df: Mapping[str, Array]
    averaged: Array | None = None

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
        return columns | ({} if self.averaged is None else {"averaged": self.averaged})

    def _report(self) -> Report:
        count, table, shown = len(next(iter(self.estimates.values()))), [], []
        for label, (*figures, df) in self._quantities():
            table += estimate_rows([f"{label}, row {row}" for row in range(count)[:10]], *figures)
            shown.append(df[:10])
        more = [f"The first 10 of {count:,} rows are shown."] * (count > 10)
        if self.averaged is not None:
            kinds = {"for their own groups": ~self.averaged, "averaged over groups": self.averaged}
            more += [f"Rows {kind}: {own.sum():,}" for kind, own in kinds.items() if own.any()]
        below = [*more, "Intervals: Wald, on the scale of the link"]
        report = Report("Prediction", "", (), estimate_header(self.level), table, below)
        return with_df(report, np.concatenate(shown))


def _rows_for(likelihood: RowLikelihood, rule: RowRule, data: Any) -> Mapping[str, Array]:
    """The fit's own columns, or those of new data with any that the rule ignores filled in."""
    model, table = likelihood.model, likelihood.table
    if model.joint:
        raise ModelError("A joint model has no rules for single rows. Use derive() instead.")
    if data is None:
        likelihood.need_memory("Working on the fitted rows")
        return table.columns
    if model.histogram_of:
        raise ModelError("A binned fit predicts for its own bins only. Elsewhere, use derive().")
    designs = tuple(d for d in model.designs if rule.reads.intersection(d.outputs))
    named = lookup(data)
    absent = _absent_groups(likelihood, rule, named[0] if named else ())
    designs = tuple(d for d in designs if absent.isdisjoint(d.outputs))
    wanted = tuple(name for name in table.columns if name in rule.reads - absent)
    if not wanted:
        count = len(named[1](named[0][0]) if named else data)
        if not count:
            raise DataError("The data have no rows, so there is nothing to predict.")
        columns = {name: values[np.zeros(count, int)] for name, values in table.columns.items()}
        return _without_groups(columns, absent)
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
    return _without_groups(filler | dict(new.columns), absent)


def _absent_groups(likelihood: RowLikelihood, rule: RowRule, given: Collection[str]) -> set[str]:
    """The columns of codes for latent values that cannot be made from those given."""
    needs = {k: d.inputs(given) for d in likelihood.model.designs for k in d.outputs}
    codes = rule.reading.index_columns if rule.reading else ()
    return {name for name in codes if not set(needs.get(name, [name])) <= set(given)}


def _without_groups(columns: Mapping[str, Array], names: Collection[str]) -> Mapping[str, Array]:
    return {k: np.full_like(v, -1) if k in names else v for k, v in columns.items()}


def _row_parameters(model: Model, values: Mapping[str, Any]) -> dict[str, Any]:
    if model.row_parameters is None:
        return {name: values[name] for name in model.estimated}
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
    groups: str,
) -> Prediction:
    """See `Fit.predict`."""
    likelihood = fit._live("Prediction").likelihood
    model = likelihood.model
    normal_quantile(level)
    _check_request(function, quantile)
    groups = checked_method(groups, "known", "average", what="groups")
    inverse: Any = quantile and required_rule(likelihood, "quantile", "Predicting a quantile")

    def quantities(values: dict[str, Any], probability: Any) -> Mapping[str, Any]:
        if quantile is not None:
            return {"quantile": call_by_name(inverse, values, probability)}
        if function is None:
            return _row_parameters(model, values)
        result = _call(function, values | _row_parameters(model, values))
        return result if isinstance(result, Mapping) else {"prediction": result}

    rule, delta = RowRule(likelihood, quantities), FreeDelta(fit)
    columns, smooth = _rows_for(likelihood, rule, data), quantile is None or not model.discrete
    count = next(iter(columns.values())).shape[0]
    grouped = None
    if isinstance(likelihood, MarginalLikelihood) and rule.reading and rule.reading.reads.latent:
        columns = _without_groups(columns, rule.reading.index_columns * (groups == "average"))
        grouped = GroupPrediction(likelihood, rule, columns, quantile or 0.0)
        if quantile and grouped.averaged.any():
            raise ModelError(
                "The average of groups' quantiles is not the quantile of the whole population. "
                "Predict for groups that were fitted, or take quantiles of simulate()."
            )
    elif not rule.reads:
        columns = {name: values[:1] for name, values in columns.items()}
    results = (
        grouped.linearized(delta)
        if grouped
        else rule.linearized(delta, columns, quantile or 0.0, smooth)
    )
    # For each result, its five figures in every row, or in one that stands for all.
    figures: dict[int, Array] = {}
    for k, at, linear in results:
        if k not in figures:
            figures[k] = np.empty(
                (5, count if (rule.reads or grouped) and at != slice(None) else 1)
            )
        found = _figures(delta, linear, level) if smooth else (linear.values, *[np.nan] * 4)
        for target, figure in zip(figures[k], found):
            target[at] = figure

    def gathered(name: str) -> Array:
        own = [figures.pop(k) for k in range(rule.places[name].start, rule.places[name].stop)]
        if not math.prod(shape := rule.shapes[name]):
            return np.zeros((5, count, *shape))
        table = np.stack(np.broadcast_arrays(*own), axis=2) if len(own) > 1 else own[0]
        return np.broadcast_to(table.reshape(5, -1, *shape), (5, count, *shape))

    if quantile and all(np.isnan(own[0]).all() for own in figures.values()):
        raise no_number(model, "quantile")
    tables = {name: gathered(name) for name in rule.shapes}
    estimates, errors, low, high, df = ({n: t[k] for n, t in tables.items()} for k in range(5))
    return Prediction(
        estimates, errors, low, high, level, df, grouped.averaged if grouped else None
    )


def _figures(delta: Delta, linear: Linearized, level: float) -> tuple[Array | float, ...]:
    """The estimates, errors, two ends and degrees of freedom.

    Moving the coordinates along the steepest direction gives a link's own Wald interval.
    """
    values, (errors, gradients) = linear.values, delta.errors(linear)
    df = np.full(1, np.inf) if gradients is None else delta.fit._df_of(gradients, errors)
    reach = t_quantile(level, df)
    known = np.where(errors > 0, reach, 0.0)
    lower, higher = ([linear.moved(sign * known * share) for share in (0.5, 1)] for sign in (-1, 1))
    # A function that turns round on the way is no link, and gets the symmetric interval.
    rising, slack = np.isfinite(errors), -4 * np.spacing(np.abs(values))
    for before, after in pairwise([*lower[::-1], values, *higher]):
        rising &= after - before >= slack
    low = np.where(rising, lower[1], values - reach * errors)
    return values, errors, low, np.where(rising, higher[1], values + reach * errors), df


def membership(fit: Record, data: Any) -> Array:
    """See `Fit.membership`."""
    likelihood, solution, _ = fit._live("Membership")
    if (log_membership := likelihood.model.log_membership) is None:
        raise ModelError(f"{fit.model_name} has no components. Use ml.mixture or ml.zero_inflated.")
    likelihood = likelihood.given_latent(solution.point, None)
    rule = RowRule(likelihood, lambda values, _: {"log": call_by_name(log_membership, values)})
    columns = _rows_for(likelihood, rule, data)
    if (
        rule.reading
        and (rule.reading.locate(columns, len(columns[likelihood.model.response]))[1] < 0).any()
    ):
        raise DataError(
            "Membership depends on a row's group. Give rows of groups that were fitted."
        )
    return np.exp(rule(solution.point, columns)["log"])
