"""Ordered, bounded work on threads."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from fcm_jax.process import usable_cores

T = TypeVar("T")
R = TypeVar("R")

ITEMS_PER_TASK = 16


def in_groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


def thread_map(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `Executor.map`, which would queue every item at once and hold all the results."""
    workers = min(usable_cores(), 16)
    running: deque[Future[list[R]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for group in in_groups(items, ITEMS_PER_TASK):
            running.append(pool.submit(list, map(function, group)))
            if len(running) > 2 * workers:
                yield from running.popleft().result()
        for task in running:
            yield from task.result()
