"""Share work that releases the interpreter's lock among the cores."""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, cached_property
from typing import Any, TypeVar

import jax
from threadpoolctl import ThreadpoolController

from mlefit._base import double_precision

_T = TypeVar("_T")
_USABLE = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
CORES = min(_USABLE or 1, 8)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(CORES, "mlefit")


class _SerialBlas:
    """Keeps BLAS on the calling thread.

    Its own threads spin while they wait. So on work of middling size, or on a busy machine, they
    can cost a hundred times what they save.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    @cached_property
    def _libraries(self) -> ThreadpoolController:
        return ThreadpoolController().select(user_api="blas")

    def __enter__(self) -> None:
        with self._lock:  # the setting is the whole process's
            if not self._users:
                self._limit = self._libraries.limit(limits=1)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.restore_original_limits()


serial_blas = _SerialBlas()


def on_all_cores(run: Callable[[Any], _T], jobs: Sequence[Any]) -> list[_T]:
    """The result of each job, in order. The calling thread takes a share, so Ctrl-C reaches it."""
    count = min(CORES, len(jobs))
    if count < 2:
        return [run(job) for job in jobs]
    device = jax.config.jax_default_device  # type: ignore[attr-defined]

    @double_precision
    def share(start: int) -> list[_T]:
        with jax.default_device(device):  # which JAX sets per thread
            return [run(job) for job in jobs[start::count]]

    others: dict[int, Future[list[_T]]] = {}
    with serial_blas:
        # Once the main thread has ended, Python gives no more work to others.
        with contextlib.suppress(RuntimeError):
            for start in range(1, count):
                others[start] = _pool().submit(share, start)
        shares = [others[k].result() if k in others else share(k) for k in range(count)]
    return [shares[index % count][index // count] for index in range(len(jobs))]
