"""Turns SIGTERM and Ctrl-C into a request that a loop honours between its steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupted(KeyboardInterrupt):
    """The work was asked to stop, and has saved what it had done."""


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """A second Ctrl-C stops at once. A second SIGTERM does not: launchers pass one on twice."""
    asked = threading.Event()

    def ask(number: int, _: object) -> None:
        if asked.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        asked.set()

    in_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    earlier = {number: signal.signal(number, ask) for number in signals}
    try:
        yield asked
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
