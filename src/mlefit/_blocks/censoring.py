"""The ways to say that a response is censored."""

from mlefit._blocks.intervals import Censoring, censor
from mlefit._blocks.naming import with_response
from mlefit._blocks.rules import independent
from mlefit._blocks.tails import Limit, checked_limits
from mlefit._errors import ModelError
from mlefit._model.model import Model


def censored(
    model: Model,
    response: str | None = None,
    *,
    event: str | None = None,
    side: str = "right",
    left: Limit = None,
    right: Limit = None,
    interval: tuple[str, str] | None = None,
) -> Model:
    """A model of a response that some rows only bound. Give `event`, limits, or `interval`.

    Bounds include their ends: a count censored on the right at 5 is 5 or more.

    Args:
        model: its density is integrated, unless it has `log_cdf` or `log_survival`.
        response: the response's column, if not the model's own name for it.
        event: a column that is 1 where the response is exact and 0 where it is censored.
        side: "right" if a row with `event` 0 is at least its response, "left" if at most.
        left, right: limits, each a number or a column. A response at or beyond a limit is
            known only to be so.
        interval: the columns of lower and upper ends, equal in an exact row and infinite where
            open. The first becomes the model's response.

    >>> lives = ml.censored(ml.distributions.exponential, event="died")
    >>> round(ml.fit(lives, {"y": [2, 3, 5], "died": [1, 1, 0]}).estimates["rate"], 3)
    0.2
    """
    model = independent(model, "censored", keeps_penalty=True)
    if model.response_interval is not None:
        raise ModelError(
            f"{model.name} is censored already. Give left= and right= in one call, or describe "
            'each row with interval=("lower", "upper").'
        )
    left, right = checked_limits("censored", left=left, right=right)
    forms = [event is not None, left is not None or right is not None, interval is not None]
    if sum(forms) != 1:
        raise ModelError(
            'ml.censored needs exactly one of event="column", limits such as left=0 or '
            'right="column", and interval=("lower", "upper").'
        )
    if side not in ("left", "right") or (side == "left" and event is None):
        raise ModelError(f'side goes with event=, and is "right" or "left"; got {side!r}.')
    if event is not None and not isinstance(event, str):
        raise ModelError(
            f"event must be a column's name; got {type(event).__name__}. Put the indicator in "
            'the data, as in {"y": times, "event": seen}, and pass event="event".'
        )
    upper = None
    if interval is not None:
        named = isinstance(interval, tuple | list) and all(isinstance(n, str) for n in interval)
        if not named or len(interval) != 2 or response is not None:
            raise ModelError(
                'interval takes the names of two columns, as in interval=("lower", "upper"), '
                "and these stand in for the response."
            )
        response, upper = interval
    model = with_response(model, response)
    how = Censoring(model.response, event, side, left, right, upper)
    if model.response in how.columns:
        raise ModelError(
            f"Column {model.response!r} is the response, so it cannot also say how the response "
            "is censored. Name another column."
        )
    return censor(model, how)
