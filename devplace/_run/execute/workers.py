"""The threads that run lanes and compilations. None of them works on after its call.

    with Team() as team:
        team.start(executable.compile)
    # It has ended here, even if the block was left by an error or by Ctrl-C.

A thread that is still inside XLA when Python exits aborts the process, and an effect that it fires
late would escape `jax.effects_barrier()`.
"""

from __future__ import annotations

import atexit
import collections
import functools
import queue
import threading
from collections.abc import Callable
from typing import TypeVar

from devplace._core.context import Context

T = TypeVar("T")

Work = Callable[[], None]
_idle: list[queue.SimpleQueue[tuple[Work, Work]]] = []


def start(work: Work, then: Work) -> None:
    """Run `work` on an idle thread, or else on a new one, and `then` once that is idle again.

    Work never waits for a thread, so a callback that calls devplace again cannot deadlock.
    """
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        try:
            threading.Thread(target=_serve, args=(inbox,), name="devplace", daemon=True).start()
        except RuntimeError:
            # Python starts no thread in an exit handler, or beyond the system's limit.
            work()
            return then()
    inbox.put((work, then))


def _serve(inbox: queue.SimpleQueue[tuple[Work, Work]]) -> None:
    while True:
        work, then = inbox.get()
        work()
        del work
        _idle.append(inbox)
        then()
        del then


class Team:
    """Functions that one thread starts on others. As a context, it ends when they have.

    They run with that thread's JAX settings and overrides.

    After an error, in the block or in a function, those that have not begun are dropped. Futures
    would do the same, but they wait on a `threading.Condition`, whose lock is corrupted by Ctrl-C
    in the middle of its Python code.
    """

    def __init__(self) -> None:
        self.is_stopped = False
        self.unfinished: set[threading.Lock] = set()
        """A lock for each function, which its thread holds while it runs."""
        self._failures: list[BaseException] = []
        self._news = queue.SimpleQueue[None]()
        self._context: Context | None = None

    def __enter__(self) -> Team:
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        try:
            if failure is None:
                self.wait_until(lambda: not self.unfinished)
        finally:
            self.stop()

    def stop(self) -> None:
        """Drop the functions that have not begun, and wait for the others."""
        self.is_stopped = True
        _stopping.add(self)
        self.join()
        self._failures.clear()  # Their tracebacks hold arrays, and this team in a cycle.

    def join(self) -> None:
        """Wait for the functions that began before the team stopped."""
        for running in self.unfinished.copy():
            with running:
                pass
        _stopping.discard(self)

    def start(self, work: Work) -> None:
        self._context = self._context or Context.of_thread()
        running = threading.Lock()
        self.unfinished.add(running)
        run = functools.partial(self._run, work, self._context, running)
        start(run, functools.partial(self._end, running))

    def drain(self, todo: collections.deque[T], work: Callable[[T], None]) -> None:
        """Work through a queue that other threads share, until it is empty or the team stops."""
        while not self.is_stopped:
            try:
                item = todo.popleft()
            except IndexError:
                return
            work(item)

    def _run(self, work: Work, context: Context, running: threading.Lock) -> None:
        with running:
            try:
                if not self.is_stopped:
                    with context.applied():
                        work()
            except BaseException as failure:
                self._failures.append(failure)
                self.is_stopped = True

    def _end(self, running: threading.Lock) -> None:
        self.unfinished.discard(running)
        self.wake()

    def wake(self) -> None:
        """Have `wait_until` look at its condition again. It does so whenever a function ends."""
        if self._news.empty():
            self._news.put(None)

    def wait_until(self, is_over: Callable[[], bool]) -> None:
        """Wait, and raise a function's error."""
        while not (self._failures or is_over()):
            self._news.get()
        if self._failures:
            raise self._failures[0]


_stopping: set[Team] = set()


@atexit.register
def _join_the_rest() -> None:
    """A second Ctrl-C ends a call without its wait, so the process waits before it exits."""
    for team in _stopping.copy():
        team.join()
