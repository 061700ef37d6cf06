"""Times contenders in turns, each in its own process, so that each has its own memory."""

import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any
from unittest.mock import patch

from twoaspect_jax.memory import HUGE_PAGES

SECONDS_A_TURN = 2.0


def peak_host_memory() -> int:
    usage = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return usage if sys.platform == "darwin" else 1024 * usage


@dataclass(frozen=True)
class Job:
    """What a contender does, once it is set up."""

    run: Callable[[], object]
    frames: int  # in one call of run
    wait: Callable[[], object] = lambda: None  # until the device has finished
    peak_memory: Callable[[], int] = peak_host_memory


@dataclass
class Contender:
    name: str
    setup: Callable[[], Job]
    huge_pages: bool = True  # as the commands have
    rates: list[float] = field(default_factory=list)  # frames/s, one a turn
    first_call_seconds: float = 0.0  # mostly compilation
    peak_memory: int = 0

    def __enter__(self) -> "Contender":
        print(f"Setting up {self.name}", file=sys.stderr)
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(self.setup, theirs))
        with patch.dict(os.environ, HUGE_PAGES if self.huge_pages else {}):
            self._process.start()
        theirs.close()
        self.first_call_seconds = self._pipe.recv()  # EOFError if the contender failed
        return self

    def take_turn(self) -> float:
        self._pipe.send(True)
        rate, self.peak_memory = self._pipe.recv()
        return rate

    def __exit__(self, *_: Any) -> None:
        self._pipe.send(False)
        self._process.join()


def run_apart[Result](work: Callable[..., Result], *arguments: Any) -> Result:
    """In a process like a command's, with huge pages."""
    context = multiprocessing.get_context("spawn")
    with patch.dict(os.environ, HUGE_PAGES), ProcessPoolExecutor(1, context) as pool:
        return pool.submit(work, *arguments).result()


def race(contenders: Sequence[Contender], rounds: int) -> None:
    for number in range(rounds):
        for contender in contenders[:: -1 if number % 2 else 1]:
            contender.rates.append(contender.take_turn())


def _serve(setup: Callable[[], Job], pipe: Connection) -> None:
    sys.stdout = sys.stderr  # standard output is for the results
    job = setup()

    def timed(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            job.run()
        job.wait()
        return time.perf_counter() - start

    first_call = timed(1)
    calls = 1
    while (seconds := timed(calls)) < SECONDS_A_TURN / 2:  # this is the warm-up too
        calls *= 2
    calls = max(round(calls * SECONDS_A_TURN / seconds), 1)
    pipe.send(first_call)
    while pipe.recv():
        pipe.send((calls * job.frames / timed(calls), job.peak_memory()))
