"""The three patches that devplace makes to JAX, when the first block opens. The manual lists them.

A block is a JAX trace that has no tracers, which JAX does not expect in three places:

    with devplace.on("cpu"):
        jax.set_mesh(mesh)      # JAX would refuse, as if this were inside a jit.
        jax.jit(f).lower(x)     # No trace is told of this call, so the block would be ignored.
        _, f_vjp = jax.vjp(f, x)  # JAX records the derivative where the block cannot see it.

Outside a block, the patches leave JAX's answers as they are.
"""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

import jax

from devplace._compat import lowering, private
from devplace._compat.private import ad, core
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
def before_lowering(change: Callable[[Jaxpr], Jaxpr], has_regions: Callable[[Jaxpr], bool]) -> None:
    """Pass the jaxpr of each `jax.jit(f).lower(...)` through `change`. No trace sees that call."""
    lower = jax.stages.Traced.lower

    def with_jaxpr(traced: Any, jaxpr: Jaxpr) -> Any:
        traced = copy.copy(traced)
        traced._params, traced._lojax = dict(traced._params, jaxpr=jaxpr), None
        return traced

    @functools.wraps(lower)
    def changed(traced: Any, *args: Any, **kwargs: Any) -> Any:
        jaxpr = change(traced.jaxpr)
        if jaxpr is not traced.jaxpr:
            traced = with_jaxpr(traced, jaxpr)
        try:
            return lower(traced, *args, **kwargs)
        except ValueError as failure:
            # JAX refuses a region for asking about devices, though it can do without an answer.
            if not (str(failure).startswith("AbstractMesh cannot") and has_regions(jaxpr)):
                raise
        return lower(with_jaxpr(traced, lowering.hidden(jaxpr)), *args, **kwargs)

    jax.stages.Traced.lower = changed  # type: ignore[method-assign, assignment]


@functools.cache
def after_linearizing(change: Callable[[Jaxpr], Jaxpr]) -> None:
    """Pass the linear jaxpr that `jax.vjp` or `jax.linearize` has recorded through `change`."""
    linearize = ad.linearize

    @functools.wraps(linearize)
    def changed(*args: Any, **kwargs: Any) -> Any:
        results, zeros, jaxpr, *rest = linearize(*args, **kwargs)
        return results, zeros, change(jaxpr), *rest

    ad.linearize = changed
