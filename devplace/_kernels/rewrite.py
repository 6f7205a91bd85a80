"""A program with kernels in place of its heavy batches of small matrices, at any depth.

    lu, gather, triangular_solve, triangular_solve    ->    custom call devplace_lu_f32_...

Calls are opened, so that work on both sides of a `jit` can share a kernel. Loops and branches get
the same treatment inside.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from devplace._compat import arrays, jaxprs
from devplace._compat.types import Array, Atom, Eqn, Jaxpr
from devplace._kernels import blocks, groups, handler, limits
from devplace._kernels.groups import Group, Step, Value

_REGION = "devplace_region"


def in_a_region(eqn: Eqn) -> Eqn:
    """The equation with a mark that lets it, and all that it holds, use kernels."""
    info = eqn.source_info
    return eqn.replace(source_info=info.replace(name_stack=info.name_stack.extend(_REGION)))


def with_kernels(function: Callable[..., Sequence[Array]], args: Sequence[Array]) -> list[Array]:
    """Call a function under a trace that is being compiled for a CPU."""
    return _evaluate(jaxprs.trace(function, [*map(jax.typeof, args)]), False, *args)


def _is_marked(eqn: Eqn) -> bool:
    return _REGION in str(eqn.source_info.name_stack)


def _flatten(
    jaxpr: Jaxpr, args: Sequence[Value], in_region: bool, steps: list[Step]
) -> list[Value]:
    """Add a jaxpr's equations to `steps`, with calls opened. Gives its results."""
    values = dict(zip(jaxpr.invars, args, strict=True))
    values |= {v: Value(v.aval, x) for v, x in zip(jaxpr.constvars, jaxpr.consts, strict=True)}

    def read(atoms: Sequence[Atom]) -> list[Value]:
        return [Value(v.aval, v.val) if isinstance(v, jaxprs.Literal) else values[v] for v in atoms]

    for eqn in jaxpr.eqns:
        is_inside, call = in_region or _is_marked(eqn), jaxprs.call_body(eqn)
        # A checkpoint's barrier would be lost, so that is treated like a loop.
        if call and is_inside and not eqn.params.get("prevent_cse"):
            outputs = _flatten(call[0], read(call[1]), is_inside, steps)
        else:
            outputs = [Value(v.aval) for v in eqn.outvars]
            steps.append(Step(eqn, tuple(read(eqn.invars)), tuple(outputs), is_inside))
        values.update(zip(eqn.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


def _without_dead_code(steps: Sequence[Step], results: Sequence[Value]) -> list[Step]:
    needed, live = set(results), []
    for step in reversed(steps):
        if step.eqn.effects or not needed.isdisjoint(step.outputs):
            needed.update(step.inputs)
            live.append(step)
    return live[::-1]


def _evaluate(jaxpr: Jaxpr, in_region: bool, *args: Array) -> list[Array]:
    params, steps = [Value(aval) for aval in jaxpr.in_avals], list[Step]()
    results = _flatten(jaxpr, params, in_region, steps)
    env = dict(zip(params, args, strict=True))

    def read(value: Value) -> Any:
        return env[value] if value.constant is None else value.constant

    for item in groups.schedule(_without_dead_code(steps, results), results):
        if isinstance(item, Group):
            env.update(_call_kernel(item, read))
        else:
            env.update(zip(item.outputs, _bind(item, [*map(read, item.inputs)]), strict=True))
    return [*map(read, results)]


def _bind(step: Step, args: list[Array]) -> list[Array]:
    def rewritten(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(rewritten, param))
        if not jaxprs.is_jaxpr(param):
            return param
        body = jaxprs.close(param)
        new = jaxprs.trace(functools.partial(_evaluate, body, step.in_region), body.in_avals)
        return new if body is param else new.jaxpr

    eqn, params = step.eqn, step.eqn.params
    with jaxprs.located_at(eqn), eqn.ctx.manager:
        if any(inner is not eqn for inner in limits.found_in(eqn)):
            params = {name: rewritten(param) for name, param in params.items()}
        return jaxprs.apply(eqn.primitive, args, params)


def _call_kernel(group: Group, read: Callable[[Value], Array]) -> dict[Value, Array]:
    """A kernel takes and gives arrays whose batch axes come first. XLA moves those that do not."""
    block, main, first = blocks.write(group), group.main, range(len(group.batch))
    operands = [
        jnp.moveaxis(read(v), axes, first) if axes else read(v) for v, axes in block.operands
    ]
    types = []
    for value, axes in block.results:
        rest = [n for axis, n in enumerate(value.aval.shape) if axis not in axes]
        types.append(jax.ShapeDtypeStruct((*group.batch, *rest), value.aval.dtype))
    dtype = main.invars[0].aval.dtype
    label = f"{main.primitive.name}_{dtype.kind}{8 * dtype.itemsize}"
    threads = limits.threads_for(group.flops)
    with jaxprs.located_at(main):
        results = handler.call(label, block, operands, types, math.prod(group.batch), threads)
    return {
        value: arrays.with_type(jnp.moveaxis(y, first, axes), value.aval)
        for (value, axes), y in zip(block.results, results, strict=True)
    }
