"""Run the logic for one data set on many at once.

Each data set's job is a coroutine. When it calls a `batched` function it waits, and the calls of
all who wait for the same thing are made as one. So there is one solver, and not a second for
batches.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

import numpy as np
from greenlet import getcurrent, greenlet

from mlefit._base import Array

_P = ParamSpec("_P")
_T = TypeVar("_T")


def batched(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Marks `function(landscape, points, sets, *more, **options)`.

    The positional arguments, and the result or its parts, have an entry for each point.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        member, points, *rest = arguments
        if type(member) is not Member:
            return function(*arguments, **options)
        given = points, np.full(len(points), member.index), *rest[1:]
        shapes = tuple(
            None if part is None else np.shape(getattr(part, "points", part))[1:] for part in given
        )
        return getcurrent().parent.switch((function, shapes, *options.items()), given)

    return call


def _method(name: str) -> Callable[..., Any]:
    return batched(lambda whole, *arguments: getattr(whole, name)(*arguments))


class Member:
    """One data set of a batch, as its job sees it."""

    values, partial_values, gradients, derivatives, formula_error = map(
        _method, ("values", "partial_values", "gradients", "derivatives", "formula_error")
    )

    def __init__(self, whole: Any, index: int) -> None:
        self.whole, self.index, self.layout, self.size = whole, index, whole.layout, whole.size

    @functools.cached_property
    def _alone(self) -> Any:
        return self.whole.only(self.index)

    def sketch(self) -> Any:
        sketch = self._alone.sketch()
        return self if sketch is self._alone else sketch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._alone, name)


def _joined(parts: tuple[Any, ...]) -> Any:
    if parts[0] is None:
        return None
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else parts[0].join(parts)


def _cut(result: Any, at: slice) -> Any:
    if not isinstance(result, tuple):
        return result[at]
    return getattr(result, "_make", tuple)(part[at] for part in result)


def in_lockstep(
    whole: Any, sets: Iterable[int], job: Callable[[Any], _T]
) -> Iterator[tuple[int, _T]]:
    """What a job returns for each of some data sets, in the order in which they finish."""
    waiting: dict[Hashable, list[tuple[int, greenlet, tuple[Array, ...]]]] = defaultdict(list)
    quietly = np.errstate(all="ignore")(job)  # a coroutine does not inherit that setting
    ready = [(index, greenlet(quietly), Member(whole, index)) for index in sets]
    while ready:
        for index, coroutine, answer in ready:
            request = coroutine.switch(answer)
            if coroutine.dead:
                yield index, request
            else:
                waiting[request[0]].append((index, coroutine, request[1]))
        if not waiting:
            return
        # Serving the commonest call first lets those who are behind catch up.
        key: Any = max(waiting, key=lambda kind: len(waiting[kind]))
        calls, (function, _, *options) = waiting.pop(key), key
        result = function(whole, *map(_joined, zip(*(call[2] for call in calls))), **dict(options))
        ends = np.cumsum([len(call[2][0]) for call in calls]).tolist()
        ready = [
            (index, coroutine, _cut(result, slice(end - len(given[0]), end)))
            for (index, coroutine, given), end in zip(calls, ends)
        ]
