"""JAX's settings, such as `jax_default_matmul_precision`, carried to code that runs elsewhere.

JAX keeps what a `with` block sets for one thread, and only while the block is open:

    with jax.threefry_partitionable(False):
        saved = settings.traced()
    with settings.applied(saved): ...    # Later, or on another thread, it is off again.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from devplace._compat.private import config

Settings = tuple[tuple[Any, object], ...]
"""Some of JAX's options, each with a value."""


def of_thread() -> Settings:
    """All that `with` blocks have set on this thread."""
    unset = config.config_ext.unset
    return tuple((s, s.value) for s in config.config_states.values() if s.get_local() is not unset)


def traced() -> Settings:
    """The settings for which JAX traces a function anew, and the default kind of random key.

    Only these decide what a traced function computes. Any other, such as `jax_debug_nans`, can
    differ from one call to the next, so what the first call had would be out of date.
    """
    return tuple((state, state.value) for state in _in_trace_key(config.trace_context_names()))


@functools.cache
def _in_trace_key(names: tuple[str, ...]) -> list[Any]:
    # The names without the prefix are JAX's own notes on the trace that is under way.
    states = config.config_states
    names = *names, "jax_default_prng_impl"  # A trace keeps the kind that it was made with.
    return [states[name] for name in names if name in states and name.startswith("jax_")]


@contextlib.contextmanager
def applied(settings: Settings) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for state, value in settings:
            if state.value != value:
                stack.enter_context(state(value))
        yield
