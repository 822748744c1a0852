"""Ordered, bounded work on threads."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from fcm_jax.runtime.process import usable_cores

T = TypeVar("T")
R = TypeVar("R")

ITEMS_PER_TASK = 16
MAX_THREADS = 16


def in_groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


def read_ahead(function: Callable[[T], R], items: Iterable[T], ahead: int) -> Iterator[R]:
    """Like `Executor.map`, which would queue every item at once and hold all the results."""
    running: deque[Future[R]] = deque()
    with ThreadPoolExecutor(min(usable_cores(), ahead, MAX_THREADS)) as pool:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > ahead:
                yield running.popleft().result()
        for task in running:
            yield task.result()


def thread_map(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`read_ahead` for many small items."""
    groups, ahead = in_groups(items, ITEMS_PER_TASK), 2 * min(usable_cores(), MAX_THREADS)
    for results in read_ahead(lambda group: list(map(function, group)), groups, ahead):
        yield from results
