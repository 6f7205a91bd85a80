"""How much memory the host has for this process: its RAM, or its container's limit."""

import contextlib
import functools
import os
import pathlib

_LIMIT_FILES = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"
"""Where versions 2 and 1 of Linux's control groups give a limit."""


@functools.cache
def total() -> int | None:
    """In bytes, where the system says."""
    if not hasattr(os, "sysconf"):
        return None
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in _LIMIT_FILES:
        with contextlib.suppress(OSError, ValueError):  # No such file, or a limit of "max".
            limits.append(int(pathlib.Path(name).read_text()))
    return min(limits)
