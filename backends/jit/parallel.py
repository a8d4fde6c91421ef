"""Runs compiles side by side. Threads are enough, since every compiler works outside Python's lock."""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

from ..errors import BackendError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def compile_each(compile_one: Callable[[_Item], _Result], items: Sequence[_Item], jobs: int | None) -> list[_Result]:
    """Shows progress on a terminal. An error or an interrupt cancels whatever has not started."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pool = ThreadPoolExecutor(jobs or min(cores, 32))
    try:
        return list(tqdm(pool.map(compile_one, items), "compiling", len(items), leave=False, disable=None))
    finally:
        pool.shutdown(cancel_futures=True)


def compile_ahead(compile_one: Callable[[_Item], object], items: Iterable[_Item], jobs: int | None = None) -> None:
    """To fill a cache. A failure is left for the call that needs that kernel to report."""

    def attempt(item: _Item) -> None:
        with contextlib.suppress(BackendError):
            compile_one(item)

    compile_each(attempt, list(dict.fromkeys(items)), jobs)
