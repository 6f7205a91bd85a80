"""Lowering rules, and host callbacks without the faults of `jax.pure_callback`.

    def rule(ctx, x):
        return lower_as(lambda x: call_host(fun, [x], ctx.avals_out), ctx, [x])

Here XLA hands `fun` NumPy's view of `x`, and no JAX array is made inside the callback.
"""

import functools
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.mlir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import LoweringRuleContext, TokenSet, lower_fun, register_lowering

from devplace._compat import jaxprs, standin
from devplace._compat.jaxprs import Primitive
from devplace._compat.private import callback, dispatch, effects
from devplace._compat.types import Array, Aval, Device, Effect, Jaxpr, LoweringContext

_CALLBACK_PLATFORMS = {"cpu", "cuda", "rocm", "tpu", "oneapi"}

FUSES_ACROSS_BARRIERS = jax.__version_info__ < (0, 11)
"""Whether XLA's CPU compiler drops `optimization_barrier` before it fuses."""

BATCHES_CAN_DEADLOCK = jax.__version_info__ < (0, 11, 1)
"""Whether a batch of LAPACK calls holds one of XLA's threads while it waits for the others."""


def lower_with_devices(primitive: Any, rule: Callable[..., Any]) -> None:
    """Register a lowering rule that may ask `devices_of` its context."""
    register_lowering(primitive, rule, cacheable=False)
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def lower_as(fun: Callable[..., Sequence[Any]], ctx: Any, args: Sequence[Any]) -> Any:
    return lower_fun(fun, multiple_results=True)(ctx, *args)


_hidden_p = Primitive("hidden")
_hidden_p.multiple_results = True
_hidden_p.def_effectful_abstract_eval(lambda *_, run, avals, effs: (avals, effs))
register_lowering(_hidden_p, lambda ctx, *xs, run, **_: lower_as(run, ctx, xs), cacheable=False)


def hidden(jaxpr: Jaxpr) -> Jaxpr:
    """A jaxpr that lowers to the same program, but whose equations JAX cannot see beforehand."""
    bind = functools.partial(
        _hidden_p.bind,
        run=functools.partial(jaxprs.evaluate, jaxpr),
        avals=tuple(jaxpr.out_avals),
        effs=frozenset(jaxprs.positional_effects(jaxpr)),
    )
    return jaxprs.named_like(jaxprs.trace(bind, jaxpr.in_avals), jaxpr)


def platforms_of(ctx: LoweringContext) -> tuple[str, ...]:
    return tuple(ctx.platforms or ctx.module_context.platforms)


def devices_of(ctx: LoweringContext) -> tuple[Device, ...] | None:
    """The devices of the program being lowered; None inside `shard_map` or where it has none."""
    devices = getattr(ctx.module_context.axis_context, "device_assignment", None)
    return None if devices is None else tuple(devices)


def device_count(ctx: LoweringContext) -> int:
    """How many devices the program being lowered has. Inside `shard_map` each is alone."""
    return getattr(ctx.module_context.axis_context, "num_devices", 1)


def module_name(ctx: LoweringContext) -> str:
    """The name of the program being lowered, such as "jit_loss"."""
    return ctx.module_context.module.operation.attributes["sym_name"].value


def is_exporting(ctx: LoweringContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export or len(platforms_of(ctx)) > 1


def is_in_shard_map(ctx: LoweringContext) -> bool:
    return bool(getattr(ctx.module_context.axis_context, "manual_axes", None))


def has_explicit_axes(ctx: LoweringContext) -> bool:
    """Whether the types of an equation's results already say how they are sharded."""
    meshes = [a.sharding.mesh for a in ctx.avals_out if isinstance(a, Aval)]
    return any(mesh.explicit_axes for mesh in meshes)


def retyped(ctx: Any, change: Callable[[Aval], Aval]) -> LoweringContext:
    """The context with other types for the same MLIR values."""
    before = [*ctx.avals_in], [*ctx.avals_out]
    after = [*map(change, ctx.avals_in)], [*map(change, ctx.avals_out)]
    if after != before:  # In place, since a rule hands back its tokens through this very object.
        ctx.avals_in, ctx.avals_out = after
    return ctx


def enclosing_primitives() -> list[str]:
    """The primitives whose lowering has led to the current one, innermost first.

    Only Python's stack tells. In MLIR, a call in between would hide what is around it.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    found = (f.f_locals.get("ctx") for f in frames if "ctx" in f.f_code.co_varnames)
    return [c.primitive.name for c in found if isinstance(c, LoweringRuleContext) and c.primitive]


def callback_obstacle(ctx: LoweringContext) -> str | None:
    """Why the program being lowered cannot call back to the host, if it cannot."""
    platforms, axes = platforms_of(ctx), ctx.module_context.axis_context
    if is_exporting(ctx):
        return "an exported program cannot hold host callbacks"
    is_stand_in = platforms[0] == standin.NAME
    if not (standin.has_callbacks() if is_stand_in else platforms[0] in _CALLBACK_PLATFORMS):
        return f"the {platforms[0]} backend has no host callbacks"
    if is_in_shard_map(ctx) and axes.manual_axes != frozenset(axes.mesh.axis_names):
        return "JAX has no host callbacks in a shard_map over only some of the mesh's axes"
    return None


_callback_p = Primitive("devplace_callback")
_callback_p.multiple_results = True
_callback_p.def_effectful_abstract_eval(lambda *_, fun, avals, effs: (avals, set(effs)))


def call_host(
    fun: Callable[..., Sequence[Any]],
    args: Sequence[Any],
    avals: Sequence[Aval],
    effs: frozenset[Effect] = frozenset(),
) -> list[Array]:
    """Stage a call of `fun` on NumPy arrays."""
    return _callback_p.bind(*args, fun=fun, avals=tuple(avals), effs=effs)


def _lower_callback(ctx: Any, *args: Any, fun: Any, avals: Any, effs: Any) -> Any:
    ordered = list(effects.ordered_effects.filter_in(effs))
    tokens = [ctx.tokens_in.get(effect) for effect in ordered]
    token = stablehlo.after_all(tokens) if len(tokens) > 1 else next(iter(tokens), None)
    # Through the module, because a stand-in backend replaces this function.
    results, token, _ = callback.emit_python_callback(
        ctx,
        fun,
        token,
        list(args),
        ctx.avals_in,
        ctx.avals_out,
        has_side_effect=bool(effs),
        returns_token=bool(ordered),
        sharding=callback._callback_op_sharding(
            ctx.module_context.axis_context, None, ctx.avals_out
        ),
    )
    if ordered:
        # XLA aborts on a program that returns one token twice, so each effect gets its own.
        others = [stablehlo.after_all([token, earlier]) for earlier in tokens[1:]]
        after = TokenSet(dict(zip(ordered, [token, *others], strict=True)))
        ctx.set_tokens_out(ctx.tokens_in.update_tokens(after))
    # Otherwise they claim to be on one device, which XLA rejects as the result of a branch.
    pairs = zip(results, ctx.avals_out, strict=True)
    return [jax.extend.mlir.lower_with_sharding_in_types(ctx, x, aval) for x, aval in pairs]


register_lowering(_callback_p, _lower_callback, cacheable=False)


def compute_on_host(fun: Callable[..., Any]) -> Callable[..., Any]:
    """JAX's own host offloading, which `devplace bench` compares with."""
    # Imported here, so that only `bench` breaks if JAX drops it. Its signature differs by version.
    compute_on = importlib.import_module("jax.experimental.compute_on").compute_on
    if "out_memory_spaces" in inspect.signature(compute_on).parameters:
        options: dict[str, Any] = {
            "compute_type": "device_host",
            "out_memory_spaces": jax.memory.Space.Device,
        }
        return compute_on(fun, **options)
    return compute_on("device_host")(fun)
