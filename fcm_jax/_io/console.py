"""Status lines and progress, through the logger "fcm_jax".

What the program's own logging would not show is printed, so that a notebook sees its run's progress
without any set-up. A level on the logger silences both.
"""

import errno
import io
import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Self, TextIO

from rich import progress
from rich.console import Console

SECONDS_BETWEEN_LINES = 10


LOGGER = logging.getLogger("fcm_jax")
_command_lines: list[None] = []


def say(message: str) -> None:
    _report(logging.INFO, message, sys.stdout)


def warn(message: str) -> None:
    _report(logging.WARNING, message, sys.stderr, "warning: ")


@contextmanager
def printing() -> Iterator[None]:
    """Within it, messages are printed whatever handlers there are, as the command line wants."""
    _command_lines.append(None)
    try:
        yield
    finally:
        _command_lines.pop()


def _is_printed(level: int) -> bool:
    silenced = LOGGER.disabled or level < LOGGER.level or level <= LOGGER.manager.disable
    logged = not _command_lines and LOGGER.hasHandlers() and LOGGER.isEnabledFor(level)
    return not (silenced or logged)


def _report(level: int, line: str, file: TextIO, prefix: str = "") -> None:
    if _is_printed(level):
        with _writing_to(file):
            print(prefix + line, file=file, flush=True)
    else:
        LOGGER.log(level, line)


def discard(file: TextIO) -> None:
    """Send all that is yet to be written to `file` nowhere, so that it cannot fail again."""
    with suppress(io.UnsupportedOperation), Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), file.fileno())


@contextmanager
def _writing_to(file: TextIO) -> Iterator[None]:
    """A terminal that has gone is no error. A closed pipe raises `BrokenPipeError`, once."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EIO, errno.EPIPE, errno.EINVAL):
            raise
        discard(file)
        if error.errno != errno.EIO:  # Windows reports a closed pipe as EINVAL.
            raise BrokenPipeError(*error.args) from error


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
            disable=not (self._file.isatty() and _is_printed(logging.INFO)),
        )
        self._task = self._bar.add_task(label, total=total, completed=done, status="")

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            with _writing_to(self._file):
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
            _report(logging.INFO, f"{self.label} {status}", self._file)


def track[T](items: Iterable[T], label: str, total: int) -> Iterator[T]:
    with Progress(label, total) as bar:
        for item in items:
            bar.advance(1)
            yield item
