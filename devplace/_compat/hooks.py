"""The two patches that devplace makes to JAX, when the first block opens. The manual lists them.

A block is a JAX trace that has no tracers, which JAX does not expect in two places:

    with devplace.on("cpu"):
        jax.set_mesh(mesh)      # JAX would refuse, as if this were inside a jit.
        jax.jit(f).lower(x)     # No trace is told of this call, so the block would be ignored.

Outside a block, both patches leave JAX's answers as they are.
"""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

import jax

from devplace._compat import private
from devplace._compat.private import core
from devplace._compat.types import Jaxpr

_ASKING_FOR_TOP_LEVEL = ("jax._src.sharding_impls", "jax._src.pmap")


@functools.cache
def count_as_top_level(is_eager: Callable[[], bool]) -> None:
    """Have `jax.set_mesh`, `jax.sharding.get_mesh` and `pmap` act as they do outside any trace.

    They ask `core.trace_state_clean()`. So does `jax.jit`, which must go on hearing no, or it would
    skip the trace. So only their modules get a copy of `core` that has the other answer.
    """
    is_clean = core.trace_state_clean
    changed = types.ModuleType(core.__name__)
    vars(changed).update(is_clean.__globals__, trace_state_clean=lambda: is_clean() or is_eager())
    for path in _ASKING_FOR_TOP_LEVEL:
        private.Module(path).core = changed


@functools.cache
def before_lowering(change: Callable[[Jaxpr], Jaxpr]) -> None:
    """Pass the jaxpr of each `jax.jit(f).lower(...)` through `change`. No trace sees that call."""
    lower = jax.stages.Traced.lower

    @functools.wraps(lower)
    def changed(traced: Any, *args: Any, **kwargs: Any) -> Any:
        jaxpr = change(traced.jaxpr)
        if jaxpr is not traced.jaxpr:
            traced = copy.copy(traced)
            traced._params, traced._lojax = dict(traced._params, jaxpr=jaxpr), None
        return lower(traced, *args, **kwargs)

    jax.stages.Traced.lower = changed
