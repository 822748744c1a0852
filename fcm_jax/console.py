"""Status lines and progress: a bar on a terminal, plain lines in a pipe or a log."""

import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Self, TextIO, TypeVar

from rich import progress
from rich.console import Console

T = TypeVar("T")

SECONDS_BETWEEN_LINES = 10


def say(message: str) -> None:
    print(message, flush=True)


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr, flush=True)


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class Progress:
    """Counts up to `total`, with an estimate of the time left. Writes to stderr by default."""

    def __init__(self, label: str, total: int, done: int = 0, file: TextIO | None = None) -> None:
        self.label, self.total, self.done = label, total, done
        self._file = file or sys.stderr
        self._first, self._start = done, time.monotonic()
        self._last_line = self._start
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[status]}", markup=False),
            console=Console(file=self._file),
            disable=not self._file.isatty(),
        )
        self._task = self._bar.add_task(label, total=total, completed=done, status="")

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, count: int, note: str = "", show: bool = False) -> None:
        """`show` prints a plain line even if none is due."""
        self.done += count
        now = time.monotonic()
        left = (now - self._start) * (self.total - self.done) / max(self.done - self._first, 1)
        status = f"{self.done:,}/{self.total:,}  ETA {clock(left)}  {note}".rstrip()
        self._bar.update(self._task, total=self.total, completed=self.done, status=status)
        due = now - self._last_line >= SECONDS_BETWEEN_LINES or self.done == self.total
        if self._bar.disable and (due or show):
            self._last_line = now
            print(f"{self.label} {status}", file=self._file, flush=True)


def track(items: Iterable[T], label: str, total: int) -> Iterator[T]:
    with Progress(label, total) as bar:
        for item in items:
            bar.advance(1)
            yield item
