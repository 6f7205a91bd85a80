"""What was in force at a call, kept for the code that the call runs later or on another thread.

    with jax.default_matmul_precision("highest"), devplace.override({"cpu": "home"}):
        context = Context.of_trace()
    with context.applied(): ...    # Both hold again.

`nojit` and the worker threads use this. A custom derivative rule gets only the overrides, since
without devplace JAX would not give it the settings either.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from devplace._compat import settings
from devplace._core import overrides


class Context(NamedTuple):
    settings: settings.Settings
    renamings: overrides.Renamings

    @classmethod
    def of_trace(cls) -> "Context":
        """For code that is traced now, and runs at each call that uses this trace."""
        return cls(settings.traced(), overrides.current())

    @classmethod
    def of_thread(cls) -> "Context":
        """For work that this thread hands to another."""
        return cls(settings.of_thread(), overrides.current())

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with settings.applied(self.settings), overrides.exactly(self.renamings):
            yield
