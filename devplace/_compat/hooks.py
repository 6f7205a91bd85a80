"""The places where JAX would mistake, miss or be slowed by a trace that has no tracers."""

import copy
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax

from devplace._compat import private, traces
from devplace._compat.private import core, pjit, pxla
from devplace._compat.types import Array, Device, Jaxpr, Params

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


@functools.cache
def dispatch_directly(
    is_native: Callable[[Device, Params, Sequence[Array]], bool],
    run_known: Callable[[Params, Sequence[Array]], object],
) -> None:
    """Let `jax.jit` itself run and cache the calls that a block would only pass to its device.

    While such a block is open, its device is part of the key of jit's C++ cache (`traces.switch`).
    So a call that is cached here costs no Python in later blocks for that device, and is never
    found outside one. Any other call is offered to `run_known`, which spares it JAX's checks.
    """
    run = pjit._run_python_pjit

    @functools.wraps(run)
    def dispatch(call: Any, args: Sequence[Array], *rest: Any, **kwargs: Any) -> Any:
        device = traces.direct_device()
        if device is None:
            return run(call, args, *rest, **kwargs)
        if is_native(device, call.params, args):
            with traces.using(traces.eval_trace, False), jax.default_device(device):
                return run(call, args, *rest, **kwargs)
        if (results := run_known(call.params, args)) is not None:
            tree, jaxpr = call.out_tree, call.params["jaxpr"]
            return tree.unflatten(results), results, tree, args, jaxpr, None, None, []
        # If other code has set the block aside, what ran at home must not be cached under its key.
        outcome = run(call, args, *rest, **kwargs)
        is_set_aside = traces.is_eager()
        return (
            [None if isinstance(x, pxla.MeshExecutable) else x for x in outcome]
            if is_set_aside
            else outcome
        )

    pjit._run_python_pjit = dispatch
