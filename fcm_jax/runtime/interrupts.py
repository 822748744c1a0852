"""Turn a signal or a closed pipe into a request to stop, which the loop answers after saving."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

CLOSED_PIPE = 13  # SIGPIPE's number, for which Windows has no name.


@contextmanager
def deferred_signals(catch: bool) -> Iterator[list[int]]:
    """If it may `catch` signals, collects them. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (
        _stop_signals() if catch and threading.current_thread() is threading.main_thread() else ()
    )
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _stop_signals() -> list[int]:
    numbers: list[int] = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        numbers.append(signal.SIGHUP)
    return numbers


@contextmanager
def deferred_closed_pipe(received: list[int]) -> Iterator[None]:
    """If the block prints to a closed pipe, that joins the signals in `received`."""
    try:
        yield
    except BrokenPipeError:
        received.append(CLOSED_PIPE)


def stop_as(number: int) -> NoReturn:
    """End the way that the signal would have."""
    if number == CLOSED_PIPE:
        raise BrokenPipeError("the output was closed, so the run was saved and stopped")
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
