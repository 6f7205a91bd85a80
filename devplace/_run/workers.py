"""The threads that run lanes, slices and compilations."""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import TypeVar

import threadpoolctl

T = TypeVar("T")

_idle: list["queue.SimpleQueue[_Work]"] = []
_Work = tuple[futures.Future[None], Callable[[], None]]


def start(work: Callable[[], None]) -> futures.Future[None]:
    """Run a function on an idle thread, or else on a new one.

    Work never waits for a thread, so a callback that calls devplace again cannot deadlock.
    """
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="devplace", daemon=True).start()
    inbox.put((future := futures.Future[None](), work))
    return future


def _serve(inbox: "queue.SimpleQueue[_Work]") -> None:
    while True:
        (future, work), failure = inbox.get(), None
        try:
            work()
        except BaseException as caught:
            failure = caught
        del work
        _idle.append(inbox)
        future.set_exception(failure) if failure else future.set_result(None)
        del future, failure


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

    others = [start(take) for _ in range(min(threads, len(todo)) - 1)]
    try:
        take()
    finally:
        futures.wait(others)
    for other in others:
        other.result()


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
