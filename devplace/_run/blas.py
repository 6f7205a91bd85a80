"""Holding BLAS to one thread while devplace's own threads use the cores.

    with blas.one_thread():   # On each thread that calls LAPACK.
        executable(rows)

MKL, and OpenBLAS on OpenMP, keep a limit for each thread, so each thread sets and lifts its own.
Other libraries have one limit for the process: the first thread to enter sets it, and the last to
leave lifts it.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator

from threadpoolctl import OpenBLASController, ThreadpoolController

_lock, _holders, _lift = threading.Lock(), set[object](), contextlib.ExitStack()


@functools.cache
def _libraries() -> tuple[ThreadpoolController, ThreadpoolController]:
    """Those whose limit is the process's, and those whose limit is a thread's."""
    import scipy.linalg  # noqa: F401  JAX uses SciPy's LAPACK, which must be loaded to be found.

    found = ThreadpoolController().select(user_api="blas")
    shared, own = list[str](), list[str]()
    for info in found.info():
        kind = info["internal_api"], info.get("threading_layer")
        is_own = kind[0] == "mkl" or kind == ("openblas", "openmp")
        (own if is_own else shared).append(info["filepath"])
    return found.select(filepath=shared), found.select(filepath=own)


@contextlib.contextmanager
def _in_control() -> Iterator[None]:
    """threadpoolctl lets only one thread change OpenBLAS's limit, and ignores the others."""
    OpenBLASController.clear_controlling_thread(force=True)
    try:
        yield
    finally:
        OpenBLASController.clear_controlling_thread()


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    me = object()
    try:
        with _lock:
            shared, own = _libraries()
            if not _holders:
                with _in_control():
                    _lift.callback(shared.limit(limits=1).restore_original_limits)
            _holders.add(me)
        with own.limit(limits=1) if own.lib_controllers else contextlib.nullcontext():
            yield
    finally:
        with _lock:
            _holders.discard(me)
            if not _holders:
                with _in_control():
                    _lift.close()
