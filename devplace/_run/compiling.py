"""Compiling a plan's segments side by side, with a count on the terminal if that takes long."""

import sys
import time
from collections.abc import Sequence

from devplace._core import cores
from devplace._run import workers
from devplace._run.executables import Executable

_PATIENCE_SECONDS = 2.0


def compile_all(executables: Sequence[Executable], name: str) -> None:
    """Lower on this thread while others compile."""
    # Lowering a segment compiles its kernels, so by then the others should be under way.
    todo = sorted(executables, key=lambda e: (bool(e.segment.kernels), -len(e.segment.primitives)))
    todo = [e for e in todo if not e.is_ready]
    progress, started = _Progress(name, len(todo)), 0

    def wait(all_but: int) -> None:
        while not team.wait_until(lambda: len(team.unfinished) <= all_but, seconds=0.2):
            progress.show(started - len(team.unfinished))
        progress.show(started - len(team.unfinished))

    try:
        with workers.Team() as team:
            for executable in todo:
                executable.lower()
                wait(all_but=cores.threads() - 1)
                team.start(executable.compile)
                started += 1
            wait(all_but=0)
    finally:
        progress.erase()


class _Progress:
    def __init__(self, name: str, total: int) -> None:
        self._name, self._total, self._start, self._is_shown = name, total, time.monotonic(), False

    def show(self, done: int) -> None:
        seconds = time.monotonic() - self._start
        if seconds >= _PATIENCE_SECONDS and sys.stderr and sys.stderr.isatty():
            self._is_shown = True
            line = (
                f"compiling {self._name[:30]!r}: {done} of {self._total} segments, {seconds:.0f} s"
            )
            print(f"\rdevplace: {line}", end="", file=sys.stderr, flush=True)

    def erase(self) -> None:
        if self._is_shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
