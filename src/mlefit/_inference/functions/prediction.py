"""What a fit says about each row, or about the average of some, with intervals."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlefit._backend.function import Columns, typed
from mlefit._base import Array
from mlefit._data.sparse import dense_rows
from mlefit._display.predictions import Prediction
from mlefit._display.summary import words
from mlefit._errors import DataError, ModelError, listing
from mlefit._inference.functions.averages import Averaging, averages, in_groups
from mlefit._inference.functions.delta import Delta, FreeDelta, Linearized
from mlefit._inference.functions.derived import Derived, checked_method
from mlefit._inference.functions.questions import Question
from mlefit._inference.functions.row_rules import RowRule
from mlefit._inference.functions.subjects import rows_for, subjects_of
from mlefit._inference.functions.wald_ends import figures
from mlefit._model.model import call_by_name
from mlefit._result.record import Record
from mlefit._result.wald import normal_quantile
from mlefit._verdict.solution import AT_BOUND

_MOST_PROFILES = 1000


def predict(
    fit: Record,
    whole: Record,
    data: Any,
    asked: Any,
    quantile: Any,
    level: float,
    method: str,
    groups: str,
    average: bool,
    by: Any,
) -> Prediction:
    """See `Fit.predict`. The `fit` may be one part of the `whole`."""
    likelihood = fit._live("Prediction").likelihood
    normal_quantile(level)
    method = checked_method(method, "wald", "profile")
    groups = checked_method(groups, "known", "average", what="groups")
    if isinstance(data, str):
        raise ModelError(
            f"The first argument is the data. For those fitted: predict(None, {data!r})."
        )
    question, delta = Question.of(likelihood, asked, quantile), FreeDelta(fit)
    rule = question.rule
    columns = rows_for(likelihood, rule, data, anywhere=bool(question.outcomes))
    subjects, averaging, grouped = subjects_of(likelihood, data, columns), None, None
    if average or by is not None:
        averaging = Averaging.of(question, subjects, by)
        results = averages(question, delta, columns, averaging)
    elif grouped := in_groups(question, columns, groups == "average"):
        results = grouped.linearized(delta)
    elif rule.reads:
        results = rule.linearized(delta, columns, question.extra, question.smooth)
    else:
        columns = {name: values[:1] for name, values in columns.items()}
        alone = rule.linearized(delta, columns, question.extra, question.smooth)
        results = ((k, slice(None), linear) for k, _, linear in alone)
    count = averaging.count if averaging else subjects.count
    tables = _tables(question, delta, results, count, level)
    question.check_answered({name: table[0] for name, table in tables.items()})
    if method == "profile":
        tables = _profiled(whole, question, columns, averaging, tables, level)
    if averaging and by is None:
        tables = {name: table[:, 0] for name, table in tables.items()}
    labels = {name: question.labels(name) for name in rule.shapes}
    notes = notes_on(question, averaging, fit, "Wald" if method == "wald" else "profile likelihood")
    about = (
        (averaging.groups, None, None)
        if averaging
        else (None, grouped and grouped.averaged, subjects)
    )
    given: list[Any] = [*by_figure(tables), level, labels, question.title, notes, *about]
    return Prediction(*given)


def by_figure(tables: Mapping[str, Array]) -> list[Any]:
    """For each figure along the first axis, a dict by name. A single number becomes a float."""
    count = len(next(iter(tables.values())))
    return [
        {k: t[n] if t.ndim > 1 else float(t[n]) for k, t in tables.items()} for n in range(count)
    ]


def notes_on(
    question: Question, averaging: Averaging | None, fit: Record, method: str = "Wald"
) -> tuple[str, ...]:
    notes = [f"Standard errors: delta method, {fit._estimator}", f"Intervals: {method}"]
    notes += [
        f"Problem in the fit: {words(p.kind)} ({listing(p.parameters)})" for p in fit.problems
    ]
    if any(problem.kind == AT_BOUND for problem in fit.problems):
        notes.append("The errors are for the parameters at a bound held fixed.")
    if averaging is None:
        return tuple(notes)
    weighted = ", by their weights" if averaging.weighted else ", unweighted"
    weighted *= question.likelihood.table.weights is not None
    latent = ", and over the latent values" * bool(question.rule.reading)
    return f"Averaged over {len(averaging.shares):,} rows{weighted}{latent}", *notes


def _tables(
    question: Question,
    delta: Delta,
    results: Iterable[tuple[int, slice, Linearized]],
    count: int,
    level: float,
) -> dict[str, Array]:
    """By name, the five `figures` in every row."""
    found: dict[int, Array] = {}  # in one row, if that stands for all
    for k, at, linear in results:
        if k not in found:
            found[k] = np.empty((5, 1 if at == slice(None) else count))
        own = figures(delta, linear, level, question.span(k)) if question.smooth else ()
        for target, figure in zip(found[k], own or (linear.values, *np.full(4, np.nan))):
            target[at] = figure

    def gathered(name: str) -> Array:
        places, shape = question.rule.places[name], question.rule.shapes[name]
        own = [found.pop(k) for k in range(places.start, places.stop)]
        if not math.prod(shape):
            return np.zeros((5, count, *shape))
        table = np.stack(np.broadcast_arrays(*own), axis=2) if len(own) > 1 else own[0]
        return np.broadcast_to(table.reshape(5, -1, *shape), (5, count, *shape))

    return {name: gathered(name) for name in question.rule.shapes}


def _profiled(
    fit: Record,
    question: Question,
    columns: Columns,
    averaging: Averaging | None,
    tables: Mapping[str, Array],
    level: float,
) -> dict[str, Array]:
    """The tables with the ends that `derive` gives the same quantities."""
    if question.rule.reading or not question.smooth:
        raise ModelError(
            "A prediction has a profile only if it is a smooth function of the parameters alone, "
            'with no latent values. Use method="wald".'
        )
    types, function, extra = question.likelihood.density.types, question.function, question.extra
    count = averaging.count if averaging else next(iter(columns.values())).shape[0]
    if count * len(question.results) > _MOST_PROFILES:
        raise ModelError(
            f"That would take {count * len(question.results):,} profiles; the limit is "
            f"{_MOST_PROFILES:,}. Predict for fewer rows."
        )
    rows = {k: typed(v, types[k]) for k, v in dense_rows(columns).items()}

    def predictions(parameters: Mapping[str, Any]) -> dict[str, Any]:
        found = jax.vmap(lambda row: function({**parameters, **row}, extra))(rows)
        if averaging is None:
            return dict(found)
        codes = 0 if averaging.codes is None else averaging.codes
        shares = averaging.shares * (np.arange(count)[:, None] == codes)
        return {name: jnp.tensordot(shares, values, 1) for name, values in found.items()}

    low, high = Derived.of(fit, predictions).confint(level, "profile")
    tables = {name: table.copy() for name, table in tables.items()}
    for name, table in tables.items():
        table[2], table[3] = low[name], high[name]
    return tables


def membership(fit: Record, data: Any) -> Array:
    """See `Fit.membership`."""
    likelihood, solution, _ = fit._live("Membership")
    if (log_membership := likelihood.model.log_membership) is None:
        raise ModelError(f"{fit.model_name} has no components. Use ml.mixture or ml.zero_inflated.")
    likelihood = likelihood.given_latent(solution.point, None)
    rule = RowRule(likelihood, lambda values, _: {"log": call_by_name(log_membership, values)})
    columns = rows_for(likelihood, rule, data)
    if (
        rule.reading
        and (rule.reading.locate(columns, len(columns[likelihood.model.response]))[1] < 0).any()
    ):
        raise DataError(
            "Membership depends on a row's group. Give rows of groups that were fitted."
        )
    return np.exp(rule(solution.point, columns)["log"])
