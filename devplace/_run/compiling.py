"""Compiling a plan's segments side by side, with a count on the terminal if that takes long."""

import collections
import contextlib
import sys
import threading
import time
from collections.abc import Sequence

from devplace._core import cores
from devplace._run import workers
from devplace._run.executables import Executable
from devplace._split.cut.pacing import queues_copies

_PATIENCE_SECONDS = 2.0

_on_a_gpu = threading.Lock()


def compile_all(executables: Sequence[Executable], name: str) -> None:
    """Lower on this thread while others compile."""
    # Lowering a segment compiles its kernels, so by then the others should be under way.
    todo = sorted(executables, key=lambda e: (bool(e.segment.kernels), -len(e.segment.primitives)))
    todo = [e for e in todo if not e.is_ready]
    progress, lowered = _Progress(name, todo), collections.deque[Executable]()
    for_gpus = collections.deque[Executable]()

    def compile_lowered() -> None:
        # XLA tries kernels out on the GPU, in buffers of their real size. So one thread does these.
        if for_gpus and _on_a_gpu.acquire(blocking=False):
            try:
                team.drain(for_gpus, lambda executable: executable.compile())
            finally:
                _on_a_gpu.release()
        team.drain(lowered, lambda executable: executable.compile())

    try:
        with workers.Team() as team:
            for executable in todo:
                executable.lower()
                (for_gpus if queues_copies(executable.segment.site) else lowered).append(executable)
                # This thread takes a core too, until it has lowered the last.
                if len(team.unfinished) + (executable is not todo[-1]) < cores.threads():
                    team.start(compile_lowered)
                progress.show()
            while not team.wait_until(lambda: not team.unfinished, seconds=0.2):
                progress.show()
            # Some may have arrived just as the last thread gave up, or met another plan's.
            with _on_a_gpu if for_gpus else contextlib.nullcontext():
                team.drain(for_gpus, lambda executable: executable.compile())
            compile_lowered()
            progress.show()
    finally:
        progress.erase()


class _Progress:
    def __init__(self, name: str, todo: Sequence[Executable]) -> None:
        self._name, self._todo, self._start, self._is_shown = name, todo, time.monotonic(), False

    def show(self) -> None:
        seconds = time.monotonic() - self._start
        if seconds >= _PATIENCE_SECONDS and sys.stderr and sys.stderr.isatty():
            self._is_shown = True
            done, total = sum(e.is_ready for e in self._todo), len(self._todo)
            line = f"compiling {self._name[:30]!r}: {done} of {total} segments, {seconds:.0f} s"
            print(f"\rdevplace: {line}", end="", file=sys.stderr, flush=True)

    def erase(self) -> None:
        if self._is_shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
