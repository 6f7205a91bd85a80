"""`preserve_memory`: have glibc keep freed pages, for as long as some function asks it to.

By default glibc maps each large buffer afresh and unmaps it when it is freed, so every call faults
all of its pages in again. Nothing is reused behind the allocator's back here, so a result that is
still held is never overwritten.

    held = lease(plan)    # From here on freed pages stay in the process,
    del held              # and now they go back to the system.
"""

import ctypes
import functools
import os
import platform
import re
import threading
import warnings
import weakref

from devplace._core.errors import Source
from devplace._split.plan import Plan

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = 1, -1, -3, -4

# Any `mallopt` ends glibc's tuning of its thresholds for good. These are the values where that
# tuning stops, which a process that frees large arrays reaches anyway.
_TUNED_MMAP_THRESHOLD = 32 * 2**20

_CRUMB_SIZES, _CACHED_PER_SIZE = range(24, 120, 16), 7

_lock = threading.Lock()
_current: "weakref.ref[Lease] | None" = None


class Lease:
    """While one exists the heap keeps its pages."""

    def __init__(self, libc: ctypes.CDLL) -> None:
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_MXFAST, 0)  # For `sweep`.
        weakref.finalize(self, _restore, libc)
        self._malloc, self._free = libc.malloc, libc.free
        self._malloc.argtypes, self._malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
        self._free.argtypes, self._free.restype = [ctypes.c_void_p], None

    def sweep(self) -> None:
        """Let the crumbs that aligning cut from a buffer rejoin it, so that it fits the next call.

        They wait in this thread's cache of small pieces, so that is refilled with other pieces.
        """
        for size in _CRUMB_SIZES:
            pieces = [self._malloc(size) for _ in range(2 * _CACHED_PER_SIZE)]
            for piece in reversed(pieces):
                self._free(piece)


def _restore(libc: ctypes.CDLL) -> None:
    if _current is not None and _current() is not None:
        return
    libc.mallopt(_M_MMAP_MAX, _setting("mmap_max", 65536))
    libc.mallopt(_M_TRIM_THRESHOLD, _setting("trim_threshold", 2 * _TUNED_MMAP_THRESHOLD))
    libc.mallopt(_M_MMAP_THRESHOLD, _setting("mmap_threshold", _TUNED_MMAP_THRESHOLD))
    libc.mallopt(_M_MXFAST, 16 * ctypes.sizeof(ctypes.c_size_t))
    libc.malloc_trim(0)


def _setting(name: str, default: int) -> int:
    """The value that the process was started with, in either of glibc's spellings."""
    tunable = re.search(rf"glibc\.malloc\.{name}=(\w+)", os.environ.get("GLIBC_TUNABLES", ""))
    text = tunable[1] if tunable else os.environ.get(f"MALLOC_{name.upper()}_", "")
    try:
        value = int(text, 0)
    except ValueError:
        return default
    # `mallopt` takes an int, to which ctypes would cut a larger number down in silence. glibc reads
    # -1 as the largest size there is.
    return value if value < 2**31 else -1


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] == "glibc":
        return ctypes.CDLL(None)
    message = "preserve_memory needs glibc, so here it has no effect."
    warnings.warn_explicit(message, UserWarning, *Source.here().line)
    return None


def lease(plan: Plan) -> Lease | None:
    """The lease for a plan, or None if it needs none: a GPU's allocator pools already."""
    global _current
    if not any(s.site.is_local and s.site.devices[0].device_kind == "cpu" for s in plan.segments):
        return None
    libc = _glibc()
    if libc is None:
        return None
    with _lock:
        shared = (_current and _current()) or Lease(libc)
        _current = weakref.ref(shared)
        return shared
