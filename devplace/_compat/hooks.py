"""The patches that devplace makes to JAX. The manual lists them, each with its reason.

A block is a JAX trace that has no tracers, which JAX does not expect in these places:

    with devplace.on("cpu"):
        jax.set_mesh(mesh)        # JAX would refuse, as if this were inside a jit.
        jax.jit(f).lower(x)       # No trace is told of this call, so the block would be ignored.
        _, f_vjp = jax.vjp(f, x)  # JAX records the derivative where the block cannot see it.

Each patch is made when its feature is first used, and leaves JAX's answers to other code alone.
"""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import custom_vmap

from devplace._compat import lowering, private
from devplace._compat.private import ad, core, dispatch
from devplace._compat.types import Jaxpr, Params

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


@functools.cache
def instead_of_lowering(lower_instead: Callable[[jax.stages.Traced], object | None]) -> None:
    """Let `orchestrate` answer `jax.jit(f).lower(...)` in JAX's place. It gives None to decline."""
    lower = jax.stages.Traced.lower

    @functools.wraps(lower)
    def offered(traced: jax.stages.Traced, *args: Any, **kwargs: Any) -> Any:
        # With `lowering_platforms`, as from `jax.export`, the caller needs one XLA program.
        instead = None if args or any(kwargs.values()) else lower_instead(traced)
        return lower(traced, *args, **kwargs) if instead is None else instead

    jax.stages.Traced.lower = offered  # type: ignore[method-assign, assignment]


Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]

_RULES = {jax.custom_jvp: ["jvp"], jax.custom_vjp: ["fwd", "bwd"], custom_vmap: ["vmap_rule"]}


@functools.cache
def wrap_custom_rules(choose: Callable[[], Wrap | None]) -> None:
    """At each call of a function with custom rules, ask `choose` what to wrap its rules in.

    JAX keeps those rules and calls them later, when the `override` around the call has closed. No
    trace of ours sees a call in a `jit` or a loop, so the classes themselves are patched.
    """

    def patched(call: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
        @functools.wraps(call)
        def with_wrapped_rules(function: Any, /, *args: object, **kwargs: object) -> object:
            wrap = choose()
            if wrap is None:
                return call(function, *args, **kwargs)
            own = object.__new__(type(function))  # `copy.copy` recurses in their `__getattr__`.
            rules = {name: wrap(rule) for name in names if (rule := getattr(function, name))}
            vars(own).update(vars(function), **rules)
            return call(own, *args, **kwargs)

        return with_wrapped_rules

    for kind, names in _RULES.items():
        kind.__call__ = patched(kind.__call__, names)  # type: ignore[method-assign]


@functools.cache
def ask_for_devices_only_if(primitive: Any, needs_devices: Callable[[Params], bool]) -> None:
    """Patch JAX to decide that for each equation of a primitive, and not for all of them alike.

    JAX refuses a program that has two meshes if anything in it asks for devices.
    """
    asks = dispatch.jaxpr_has_prim_requiring_devices  # It recurses through the patched name.
    dispatch.jaxpr_has_prim_requiring_devices = lambda jaxpr: (
        asks(jaxpr)
        or any(eqn.primitive is primitive and needs_devices(eqn.params) for eqn in jaxpr.eqns)
    )
    dispatch.prim_requires_devices_during_lowering.discard(primitive)
