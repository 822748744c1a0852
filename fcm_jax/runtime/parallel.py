"""Ordered, bounded work on threads."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from fcm_jax.runtime.process import usable_cores

ITEMS_PER_TASK = 16
MAX_THREADS = 16


def read_ahead[T, R](function: Callable[[T], R], items: Iterable[T], ahead: int) -> Iterator[R]:
    with ThreadPoolExecutor(min(usable_cores(), ahead, MAX_THREADS)) as pool:
        yield from pool.map(function, items, buffersize=ahead)


def thread_map[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`read_ahead` for many small items."""
    groups = itertools.batched(items, ITEMS_PER_TASK, strict=False)
    ahead = 2 * min(usable_cores(), MAX_THREADS)
    for results in read_ahead(lambda group: list(map(function, group)), groups, ahead):
        yield from results
