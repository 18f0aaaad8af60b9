"""Log-likelihoods that are sums: of independent parts, or of a model and a penalty."""

import inspect
from collections.abc import Iterable
from typing import Any

from mlefit._blocks.rules import check_names
from mlefit._errors import ModelError, listing, suggestion
from mlefit._model.constraints import Constraint
from mlefit._model.functions import Function
from mlefit._model.model import Model, checked_model


def combine(**parts: Model) -> Model:
    """The model of independent data sets: `combine(signal=a, control=b)`.

    Its data are a dict with the same keys. Parameters of one name are shared between the parts.

    >>> both = ml.combine(a=ml.distributions.poisson, b=ml.distributions.poisson)
    >>> round(ml.fit(both, {"a": [1, 2], "b": [6]}).estimates["mu"], 3)
    3.0
    """
    if not parts:
        raise ModelError("ml.combine needs named parts, as in ml.combine(first=a, second=b).")
    for name, part in parts.items():
        if checked_model(part).parts:
            raise ModelError(f"Part {name!r} has parts of its own. List all in one ml.combine.")
    parameters = shared_parameters(parts.values(), "combine")
    for part in parts.values():
        check_names(parameters, part.columns + part.optional_columns, "combine")
    title = f"combine({listing(parts)})"
    return Model(_no_rows, parameters, (), title, parts=tuple(parts.items()))


def _no_rows(**_: Any) -> Any:
    raise ModelError("A combined model has no density of its own. Call one of its parts.")


def shared_parameters(models: Iterable[Model], block: str) -> dict[str, Constraint]:
    """The parameters of all the models, in which one name means one parameter."""
    parameters: dict[str, Constraint] = {}
    for model in models:
        for name, constraint in model.parameters.items():
            if name in parameters and name in model.latents and block == "combine":
                raise ModelError(
                    f"The parts of ml.combine are independent, so they cannot share the latent "
                    f'{name!r}. If each has its own, change one: ml.rename(model, {name}="other").'
                )
            if parameters.setdefault(name, constraint) != constraint:
                raise ModelError(
                    f"In ml.{block}, parameters of one name are shared, but {name!r} has two "
                    f"different constraints or shapes. Declare it alike, or if they are two "
                    f'parameters, change one: ml.rename(model, {name}="other").'
                )
    return parameters


def penalized(model: Model, penalty: Function) -> Model:
    """The model with `penalty`, a `jax.numpy` function of parameters by name, added once.

    The sum is maximised, so a ridge is `lambda beta: -5 * jnp.sum(beta**2)`, and a prior or an
    outside measurement is its log-density.
    """
    known = list(checked_model(model).estimated)
    if isinstance(penalty, Model) or not callable(penalty):
        raise ModelError(
            "The penalty must be a function of parameters, such as lambda beta: -jnp.sum(beta**2); "
            f"got {penalty!r:.60}. For a model with data of its own, use ml.combine."
        )
    for name, argument in inspect.signature(penalty).parameters.items():
        optional = argument.default is not argument.empty or argument.kind is argument.VAR_KEYWORD
        if name not in known and not optional:
            raise ModelError(
                f"The penalty takes {name!r}, which is no parameter of {model.name}. "
                + suggestion(name, known)
            )
    return model.replace(name=f"penalized({model.name})", penalties=(*model.penalties, penalty))
