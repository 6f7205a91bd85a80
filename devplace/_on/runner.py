"""Who will run the program that is being traced: devplace, or somebody else's `jax.jit`.

    devplace.jit(jax.grad(f))    # A region's residuals can wait on the region's device.
    jax.jit(jax.grad(f))         # They would go home and back, so some are computed again.

That choice is made while tracing. So the runner is part of the key of JAX's caches, and a trace
that was made for one runner is never used by the other.
"""

import contextlib

import jax

from devplace._compat import traces

_orchestrated = jax.make_user_context(False)


def is_orchestrated() -> bool:
    """Whether the jaxprs that are being made now are for devplace to run."""
    return _orchestrated.value


def orchestrating() -> contextlib.AbstractContextManager[None]:
    """Surround the tracing of a program that devplace will run."""
    return _orchestrated(True)


def deciding() -> contextlib.AbstractContextManager[None]:
    """Surround the tracing of a program that is called next: by devplace, unless it is staged."""
    return contextlib.nullcontext() if traces.is_staging() else orchestrating()
