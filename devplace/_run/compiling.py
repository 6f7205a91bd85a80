"""Compiling a plan's segments side by side, with a count on the terminal if that takes long."""

import functools
import sys
import threading
import time
from collections.abc import Sequence
from concurrent import futures

from devplace._core import cores
from devplace._run import workers
from devplace._run.executables import Executable

_PATIENCE_SECONDS = 2.0


def compile_all(executables: Sequence[Executable], name: str) -> None:
    """Lower on this thread, which has the caller's JAX settings, while others compile."""
    todo = sorted(executables, key=lambda e: -len(e.segment.primitives))
    todo = [e for e in todo if not e.is_ready]
    turns, started = threading.Semaphore(cores.threads()), list[futures.Future[None]]()
    progress = _Progress(name, len(todo))

    def compile(executable: Executable) -> None:
        try:
            executable.compile()
        finally:
            turns.release()

    try:
        for executable in todo:
            executable.lower()
            while not turns.acquire(timeout=0.2):
                progress.show(started)
            started.append(workers.start(functools.partial(compile, executable)))
            progress.show(started)
        while futures.wait(started, 0.2).not_done:
            progress.show(started)
    finally:
        progress.erase()
    for future in started:
        future.result()


class _Progress:
    def __init__(self, name: str, total: int) -> None:
        self._name, self._total, self._start, self._is_shown = name, total, time.monotonic(), False

    def show(self, started: Sequence[futures.Future[None]]) -> None:
        seconds = time.monotonic() - self._start
        if seconds >= _PATIENCE_SECONDS and sys.stderr and sys.stderr.isatty():
            done, self._is_shown = sum(future.done() for future in started), True
            line = (
                f"compiling {self._name[:30]!r}: {done} of {self._total} segments, {seconds:.0f} s"
            )
            print(f"\rdevplace: {line}", end="", file=sys.stderr, flush=True)

    def erase(self) -> None:
        if self._is_shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
