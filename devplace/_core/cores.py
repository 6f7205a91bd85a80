"""How many of the CPU's cores devplace may use.

In a container that has a quota of 4 CPUs on a machine with 64, `threads()` is 4. With
`PJRT_NPROC=2`, which limits XLA's own threads, or with `DEVPLACE_THREADS=2`, it is 2.
"""

import functools
import os

import loky

from devplace._core.errors import error


@functools.cache
def available() -> int:
    """The cores that this process may run on, or its container's CPU quota if that is less."""
    return loky.cpu_count()


def threads() -> int:
    """As many as are available, or fewer if `DEVPLACE_THREADS` or `PJRT_NPROC` says so."""
    ours, xlas = (os.environ.get(name, "").strip() for name in ("DEVPLACE_THREADS", "PJRT_NPROC"))
    if ours and not (ours.isdecimal() and int(ours)):
        raise error(
            f"DEVPLACE_THREADS must be a positive whole number, such as 8, but is {ours!r}."
        )
    caps = [max(int(cap), 1) for cap in (ours, xlas) if cap.isdecimal()]
    return min([available(), *caps])
