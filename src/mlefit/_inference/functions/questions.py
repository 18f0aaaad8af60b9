"""What is asked of each row: its parameters, an outcome by name, quantiles, or a function."""

import inspect
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np

from mlefit._blocks.outcomes import OUTCOMES, outcome
from mlefit._errors import ModelError, listing, suggestion, warn
from mlefit._inference.functions.formula import entry_labels
from mlefit._inference.functions.row_rules import RowRule, Rule, has_one_response, required_rule
from mlefit._inference.functions.wald_ends import ANY, Range
from mlefit._likelihood.faults import WHOLE_DENSITY
from mlefit._likelihood.rows import RowLikelihood
from mlefit._model.model import Model, call_by_name, check_discreteness_known

_MOMENTS = "mean", "sd"
_SPANS = {"sd": (0, np.inf), "hazard": (0, np.inf), "cdf": (0, 1), "survival": (0, 1)}


@dataclass(frozen=True)
class Question:
    """A rule of one row, with what is known of its results."""

    likelihood: RowLikelihood
    function: Rule
    rule: RowRule
    outcomes: tuple[str, ...]  # the results that describe the response
    quantile: float | tuple[float, ...] | None

    @classmethod
    def of(cls, likelihood: RowLikelihood, asked: Any, quantile: Any = None) -> "Question":
        model, names, function = likelihood.model, _names(asked), asked if callable(asked) else None
        quantile, inverse = _checked_quantile(quantile, asked), None
        outcomes = tuple(name for name in names if name in OUTCOMES)
        if quantile is not None:
            inverse = required_rule(likelihood, "quantile", "Predicting a quantile")
        for name in outcomes:
            _check_outcome(likelihood, name)
        scores = likelihood.table.scores(model.response) if model.ranked else ()
        several = quantile if isinstance(quantile, tuple) else None

        def quantities(values: dict[str, Any], probability: Any) -> Mapping[str, Any]:
            if inverse is not None:
                each = [call_by_name(inverse, values, p) for p in several or [probability]]
                if scores:
                    each = [jnp.asarray(scores)[jnp.asarray(code, int)] for code in each]
                return {"quantile": jnp.stack(each) if several else each[0]}
            if function is not None:
                result = _call(function, values | _row_parameters(model, values))
                return result if isinstance(result, Mapping) else {"prediction": result}
            own = {} if names and names == outcomes else _row_parameters(model, values)
            for name in set(names) - {*own, *outcomes}:
                known = suggestion(name, [*OUTCOMES, *own])
                raise ModelError(f"{model.name} has no {name!r} to predict. {known}")
            own |= {name: outcome(model, name, values, scores) for name in outcomes}
            return {name: own[name] for name in names or own}

        described = outcomes if quantile is None else ("quantile",)
        return cls(likelihood, quantities, RowRule(likelihood, quantities), described, quantile)

    @property
    def extra(self) -> float:
        """A single probability is no part of the rule, so that one trace serves for any."""
        return self.quantile if isinstance(self.quantile, float) else 0.0

    @property
    def smooth(self) -> bool:
        return self.quantile is None or not self.likelihood.model.discrete

    @cached_property
    def results(self) -> list[str]:
        """The name behind each of the rule's raveled results."""
        return [name for name, at in self.rule.places.items() for _ in range(at.start, at.stop)]

    @property
    def title(self) -> str:
        response = f" of {self.likelihood.model.response}" * bool(self.outcomes)
        return listing(self.rule.shapes) + response

    def span(self, index: int) -> Range:
        name = self.results[index]
        return _SPANS.get(name, ANY) if name in self.outcomes else ANY

    def labels(self, name: str, title: str | None = None) -> list[str]:
        """Of one result's entries."""
        likelihood, shape, title = self.likelihood, self.rule.shapes[name], title or name
        levels = likelihood.table.labels.get(likelihood.model.response, ())
        axes = likelihood.layout.entries.axes.get(name) or [
            levels if name in ("p", *_MOMENTS) else ()
        ]
        axis = self.quantile if isinstance(self.quantile, tuple) else axes[0]
        if shape != (len(axis),):
            return entry_labels(title, shape)
        return [f"{title}[{label}]" for label in axis]

    def check_answered(self, estimates: Mapping[str, Any]) -> None:
        """Refuse an outcome that has no value in any row, and warn of one that lacks some."""
        model = self.likelihood.model
        for name in self.outcomes:
            if not (absent := np.isnan(estimates[name])).any():
                continue
            message = (
                f"The {name} of {model.name} gives NaN{'' if absent.all() else ' in part'}. In "
                f"some rows, the density does not integrate to 1 over {model.response!r}"
                f"{f', heavy tails leave it no {name}' * (name in _MOMENTS)}, or a link takes a "
                f"parameter out of its range. {WHOLE_DENSITY} Censor with ml.censored."
            )
            if absent.all():
                raise ModelError(message)
            warn(message)


def _names(asked: Any) -> tuple[str, ...]:
    names = asked if isinstance(asked, list | tuple) else [asked]
    if asked is None or callable(asked):
        return ()
    if not names or not all(isinstance(name, str) for name in names):
        raise ModelError(
            f"Ask for one of {listing(map(repr, OUTCOMES))}, a parameter's name, or a function of "
            f"one row's values; got {asked!r:.60}."
        )
    return tuple(dict.fromkeys(names))


def _checked_quantile(quantile: Any, asked: Any) -> float | tuple[float, ...] | None:
    if quantile is None:
        return None
    if asked is not None:
        raise ModelError("Predict a quantile by itself, with no name or function beside it.")
    several = isinstance(quantile, Iterable) and not isinstance(quantile, str)
    several = several and getattr(quantile, "ndim", 1) > 0
    each: Sequence[Any] = list(quantile) if several else [quantile]
    if not each or not all(isinstance(p, numbers.Real) and 0 < float(p) < 1 for p in each):
        raise ModelError(f"quantile must be between 0 and 1, or a list of such; got {quantile!r}.")
    return tuple(map(float, each)) if several else float(quantile)


def _check_outcome(likelihood: RowLikelihood, name: str) -> None:
    model, table = likelihood.model, likelihood.table
    own = {"mean": model.mean, "sd": model.variance}.get(name)
    if model.joint or model.histogram_of or not (own or has_one_response(likelihood)):
        raise ModelError(
            f"The {name} needs independent rows with one response each, unlike those of "
            f"{model.name}. Predict its parameters, or use derive()."
        )
    response = table.columns[model.response]
    labelled = model.response in table.labels and response.ndim == 1
    if name in _MOMENTS and labelled and not (model.ranked and table.scores(model.response)):
        raise ModelError(
            f"Column {model.response!r} holds categories, which have no {name}. Ask for their "
            'probabilities, as "p", or in effects as of="p".'
        )
    if own is None:
        check_discreteness_known(model, response)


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
