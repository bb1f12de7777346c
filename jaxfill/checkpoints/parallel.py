"""Reads and writes side by side, since most of their time is spent waiting for a disk or a bucket."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item], threads: int = 8) -> list[Result]:
    """After an error or a signal, work that has begun is finished and the rest is dropped."""
    items = list(items)
    if min(len(items), threads) <= 1:
        return list(map(work, items))
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)
