"""A program with kernels in place of its heavy batches of small matrices, at any depth.

    lu, gather, triangular_solve, triangular_solve    ->    custom call devplace_lu_f32_...

Calls are opened, so that work on both sides of a `jit` can share a kernel. Loops and branches get
the same treatment inside.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from devplace._compat import arrays, jaxprs
from devplace._compat.types import Array, Atom, Eqn, Jaxpr
from devplace._kernels import blocks, groups, handler, limits
from devplace._kernels.groups import Group, Step, Value

T = TypeVar("T", bound=Step | Group)

_REGION = "devplace_region"


def in_a_region(eqn: Eqn) -> Eqn:
    """The equation with a mark that lets it, and all that it holds, use kernels."""
    info = eqn.source_info
    return eqn.replace(source_info=info.replace(name_stack=info.name_stack.extend(_REGION)))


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
        is_inside, call = in_region or _is_marked(eqn), jaxprs.call_body(eqn, eqn.invars)
        # A checkpoint's barrier would be lost, so that is treated like a loop.
        if call and is_inside and not eqn.params.get("prevent_cse"):
            outputs = _flatten(call[0], read(call[1]), is_inside, steps)
        else:
            outputs = [Value(v.aval) for v in eqn.outvars]
            steps.append(Step(eqn, tuple(read(eqn.invars)), tuple(outputs), is_inside))
        values.update(zip(eqn.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


def _without_dead_code(steps: Sequence[T], results: Sequence[Value]) -> list[T]:
    needed, live = set(results), []
    for step in reversed(steps):
        if (isinstance(step, Step) and step.eqn.effects) or not needed.isdisjoint(step.outputs):
            needed.update(step.inputs)
            live.append(step)
    return live[::-1]


class Rewritten:
    """A jaxpr as a function to call under a trace that is being compiled for a CPU."""

    def __init__(self, jaxpr: Jaxpr, in_region: bool = False) -> None:
        self._params, steps = [Value(aval) for aval in jaxpr.in_avals], list[Step]()
        self._results = _flatten(jaxpr, self._params, in_region, steps)
        scheduled = groups.schedule(_without_dead_code(steps, self._results), self._results)
        self._items = _without_dead_code([*scheduled], self._results)

    def direct_results(self) -> set[int]:
        """The positions of the results that a kernel writes as they are, and nothing else reads."""
        reads = Counter([*self._results, *(v for item in self._items for v in item.inputs)])
        uses = (use for item in self._items if isinstance(item, Group) for use in item.gives)
        direct = {value for value, axes in uses if axes == tuple(range(len(axes)))}
        return {i for i, v in enumerate(self._results) if v in direct and reads[v] == 1}

    def __call__(self, *args: Array, into: Mapping[int, Array] | None = None) -> list[Array]:
        """Kernels write the direct results in `into` to those arrays, and give stubs for them."""
        env = dict(zip(self._params, args, strict=True))
        targets = {self._results[i]: target for i, target in (into or {}).items()}

        def read(value: Value) -> Any:
            return env[value] if value.constant is None else value.constant

        for item in self._items:
            if isinstance(item, Group):
                results = _call_kernel(item, read, targets)
            else:
                results = _bind(item, [*map(read, item.inputs)])
            env.update(zip(item.outputs, results, strict=True))
        return [*map(read, self._results)]


def _bind(step: Step, args: list[Array]) -> list[Array]:
    def rewritten(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(rewritten, param))
        if not jaxprs.is_jaxpr(param):
            return param
        body = jaxprs.close(param)
        new = jaxprs.trace(Rewritten(body, step.in_region).__call__, body.in_avals)
        return new if body is param else new.jaxpr

    eqn, params = step.eqn, step.eqn.params
    with jaxprs.located_at(eqn), eqn.ctx.manager:
        if any(inner is not eqn for inner in limits.found_in(eqn)):
            params = {name: rewritten(param) for name, param in params.items()}
        return jaxprs.apply(eqn.primitive, args, params)


def _call_kernel(
    group: Group, read: Callable[[Value], Array], targets: Mapping[Value, Array]
) -> list[Array]:
    """A kernel takes and gives arrays whose batch axes come first. XLA moves those that do not."""
    block, main, first = blocks.write(group), group.main, range(len(group.batch))
    operands = [
        jnp.moveaxis(read(v), axes, first) if axes else read(v) for v, axes in block.operands
    ]
    outputs: list[Array | jax.ShapeDtypeStruct] = []
    for value, axes in group.gives:
        rest = [n for axis, n in enumerate(value.aval.shape) if axis not in axes]
        outputs.append(
            targets.get(value, jax.ShapeDtypeStruct((*group.batch, *rest), value.aval.dtype))
        )
    dtype = main.invars[0].aval.dtype
    label = f"{main.primitive.name}_{dtype.kind}{8 * dtype.itemsize}"
    rows, threads = math.prod(group.batch), limits.threads_for(group.flops)
    with jaxprs.located_at(main):
        results = handler.call(label, block, operands, outputs, rows, threads)
    return [
        y if value in targets else arrays.with_type(jnp.moveaxis(y, first, axes), value.aval)
        for (value, axes), y in zip(group.gives, results, strict=True)
    ]
