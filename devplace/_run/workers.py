"""The threads that run lanes, slices and compilations."""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import threadpoolctl

T = TypeVar("T")

_Work = tuple[Callable[[], None], Callable[[BaseException | None], None] | None]
_idle: list[queue.SimpleQueue[_Work]] = []


def start(
    work: Callable[[], None], then: Callable[[BaseException | None], None] | None = None
) -> None:
    """Run a function on an idle thread, or else on a new one. `then` gets its error, or None.

    Work never waits for a thread, so a callback that calls devplace again cannot deadlock.
    """
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="devplace", daemon=True).start()
    inbox.put((work, then))


def _serve(inbox: queue.SimpleQueue[_Work]) -> None:
    while True:
        (work, then), failure = inbox.get(), None
        try:
            work()
        except BaseException as caught:
            failure = caught
        del work
        _idle.append(inbox)
        if then:
            then(failure)
        del then, failure


class Team:
    """Functions that one thread starts on others, and waits for.

    Futures would do the same, but they wait on a `threading.Condition`, whose lock is corrupted
    by Ctrl-C in the middle of its Python code.
    """

    def __init__(self) -> None:
        self.started, self.outcomes = 0, list[BaseException | None]()
        self._news = queue.SimpleQueue[BaseException | None]()

    def start(self, work: Callable[[], None]) -> None:
        start(work, self._news.put)
        self.started += 1

    def wait(self, *, all_but: int = 0, seconds: float | None = None) -> bool:
        """Wait for the functions to end. Give False if none has for so many seconds."""
        try:
            while self.started - len(self.outcomes) > all_but:
                self.outcomes.append(self._news.get(timeout=seconds))
        except queue.Empty:
            return False
        return True

    def raise_any_error(self) -> None:
        for outcome in self.outcomes:
            if outcome is not None:
                raise outcome


def for_each(work: Callable[[T], None], items: Iterable[T], threads: int) -> None:
    """Share items out among this thread and others. An error or Ctrl-C drops those not begun."""
    todo = list(items)[::-1]

    def take() -> None:
        try:
            while True:
                try:
                    item = todo.pop()
                except IndexError:
                    return
                work(item)
        finally:
            todo.clear()

    others = Team()
    try:
        for _ in range(min(threads, len(todo)) - 1):
            others.start(take)
        take()
    finally:
        todo.clear()
        others.wait()
    others.raise_any_error()


@functools.cache
def _blas() -> threadpoolctl.ThreadpoolController:
    import scipy.linalg  # noqa: F401  JAX uses SciPy's LAPACK, which must be loaded to be found.

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


_limit_lock, _limit, _holders = threading.Lock(), contextlib.ExitStack(), set[object]()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so the first to enter sets it and the last restores it."""
    me = object()
    try:
        with _limit_lock:
            if not _holders:
                _limit.enter_context(_blas().limit(limits=1))
            _holders.add(me)
        yield
    finally:
        with _limit_lock:
            _holders.discard(me)
            if not _holders:
                _limit.close()
