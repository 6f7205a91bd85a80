"""Compiling a plan's segments side by side."""

import collections
import contextlib
import threading
from collections.abc import Sequence

from devplace._core import cores
from devplace._format.progress import progress
from devplace._run.compile.executables import Executable
from devplace._run.execute import workers
from devplace._split.cut.pacing import queues_copies

_on_a_gpu = threading.Lock()


def compile_all(executables: Sequence[Executable], name: str) -> None:
    """Lower on this thread while others compile."""
    # Lowering a segment compiles its kernels, so by then the others should be under way.
    todo = sorted(executables, key=lambda e: (bool(e.segment.kernels), -len(e.segment.primitives)))
    todo = [e for e in todo if not e.is_ready]
    lowered = collections.deque[Executable]()
    for_gpus = collections.deque[Executable]()

    def compile_one(executable: Executable) -> None:
        executable.compile()
        advance(1)

    def compile_lowered() -> None:
        # XLA tries kernels out on the GPU, in buffers of their real size. So one thread does these.
        if for_gpus and _on_a_gpu.acquire(blocking=False):
            try:
                team.drain(for_gpus, compile_one)
            finally:
                _on_a_gpu.release()
        team.drain(lowered, compile_one)

    with progress(f"compiling {name}", len(todo)) as advance, workers.Team() as team:
        for executable in todo:
            executable.lower()
            (for_gpus if queues_copies(executable.segment.site) else lowered).append(executable)
            # This thread takes a core too, until it has lowered the last.
            if len(team.unfinished) + (executable is not todo[-1]) < cores.threads():
                team.start(compile_lowered)
        team.wait_until(lambda: not team.unfinished)
        # Some may have arrived just as the last thread gave up, or met another plan's.
        with _on_a_gpu if for_gpus else contextlib.nullcontext():
            team.drain(for_gpus, compile_one)
        compile_lowered()
