"""A guess, while tracing, at who will run the program: devplace, or somebody else's `jax.jit`.

devplace can leave a region's residuals on the region's device. A foreign jit cannot, so there some
are better computed again. That has to be settled before the runner is known for sure, and JAX may
reuse a trace under the other one. A wrong guess therefore costs time, and never changes a value.
"""

import contextlib
import threading
from collections.abc import Iterator

from devplace._compat import traces
from devplace._on import layers


class _Thread(threading.local):
    orchestrated = False


_thread = _Thread()


def is_orchestrated() -> bool:
    """Whether the jaxprs that are being made now are for devplace to run."""
    return _thread.orchestrated or layers.is_orchestrating()


@contextlib.contextmanager
def orchestrating() -> Iterator[None]:
    """Surround the tracing of a program that devplace will run."""
    before, _thread.orchestrated = _thread.orchestrated, True
    try:
        yield
    finally:
        _thread.orchestrated = before


def deciding() -> contextlib.AbstractContextManager[None]:
    """Surround the tracing of a program that is called next: by devplace, unless it is staged."""
    return contextlib.nullcontext() if traces.is_staging() else orchestrating()
