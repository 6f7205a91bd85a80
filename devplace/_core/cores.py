"""How many of the CPU's cores devplace may use."""

import os

from devplace._core.errors import error


def available() -> int:
    """The cores that this process is allowed to run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads() -> int:
    """As many as are available, or `DEVPLACE_THREADS` if that is fewer."""
    cap = os.environ.get("DEVPLACE_THREADS", "").strip()
    if cap and not (cap.isdecimal() and int(cap)):
        raise error(f"DEVPLACE_THREADS must be a positive whole number, such as 8, but is {cap!r}.")
    return min(available(), int(cap)) if cap else available()
