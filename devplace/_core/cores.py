"""How many of the CPU's cores devplace may use.

In a container that has a quota of 4 CPUs on a machine with 64, `threads()` is 4. With
`PJRT_NPROC=2`, which limits XLA's own threads, or with `DEVPLACE_THREADS=2`, it is 2.
"""

import contextlib
import functools
import math
import os
import pathlib

from devplace._core.errors import error

_CGROUP = pathlib.Path("/sys/fs/cgroup")
_QUOTA_FILES = ("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
"""Where versions 2 and 1 of Linux's control groups give a quota, and then its period."""


@functools.cache
def available() -> int:
    """The cores that this process may run on, or its container's CPU quota if that is less."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    counts = [allowed or 1]
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # No such file, or a quota of "max".
            quota, period = (int(n) for name in names for n in (_CGROUP / name).read_text().split())
            counts += [math.ceil(quota / period)] if quota > 0 else []
    return min(counts)


def threads() -> int:
    """As many as are available, or fewer if `DEVPLACE_THREADS` or `PJRT_NPROC` says so."""
    ours, xlas = (os.environ.get(name, "").strip() for name in ("DEVPLACE_THREADS", "PJRT_NPROC"))
    if ours and not (ours.isdecimal() and int(ours)):
        raise error(
            f"DEVPLACE_THREADS must be a positive whole number, such as 8, but is {ours!r}."
        )
    caps = [max(int(cap), 1) for cap in (ours, xlas) if cap.isdecimal()]
    return min([available(), *caps])
