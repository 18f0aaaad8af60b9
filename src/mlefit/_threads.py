"""Share work that releases the interpreter's lock among the cores."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from mlefit._base import double_precision

_T = TypeVar("_T")
_CORES = min(os.cpu_count() or 1, 8)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_CORES, "mlefit")


def on_all_cores(run: Callable[[Any], _T], jobs: Sequence[Any]) -> list[_T]:
    """The result of each job, in order. The calling thread takes a share, so Ctrl-C reaches it."""
    count = min(_CORES, len(jobs))
    if count < 2:
        return [run(job) for job in jobs]

    @double_precision
    def share(start: int) -> list[_T]:
        return [run(job) for job in jobs[start::count]]

    others = [_pool().submit(share, start) for start in range(1, count)]
    shares = [share(0), *(other.result() for other in others)]
    return [shares[index % count][index // count] for index in range(len(jobs))]
