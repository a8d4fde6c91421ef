"""Runs compiles side by side. Threads are enough, since every compiler works outside Python's lock."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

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
