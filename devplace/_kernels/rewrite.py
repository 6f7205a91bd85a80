"""A program with kernels in place of its heavy batches of small matrices, at any depth.

    lu, gather, triangular_solve, triangular_solve    ->    custom call devplace_lu_f32_...

A loop or a branch that no kernel can take whole is left to XLA, and gets the same treatment inside.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from devplace._compat import arrays, jaxprs
from devplace._compat.types import Array, Jaxpr
from devplace._core.operations import Kind
from devplace._kernels import groups, handler, limits, linking, one_block, simplify
from devplace._kernels.dot import calls
from devplace._kernels.dot.calls import Product
from devplace._kernels.groups import Group
from devplace._kernels.members import Use
from devplace._kernels.one_block import Block
from devplace._kernels.ssa import Step, Value

_Item = Step | Group | Product


def _without_dead_code(items: Sequence[_Item], results: Sequence[Value]) -> list[_Item]:
    needed, live = set(results), []
    for item in reversed(items):
        if (isinstance(item, Step) and item.eqn.effects) or not needed.isdisjoint(item.outputs):
            needed.update(item.inputs)
            live.append(item)
    return live[::-1]


class Rewritten:
    """A jaxpr as a function to call under a trace that is being compiled for a CPU."""

    def __init__(self, jaxpr: Jaxpr, in_region: bool = False, trips: int = 1) -> None:
        self._jaxpr, self._params = jaxpr, [Value(aval) for aval in jaxpr.in_avals]
        steps, self._results = simplify.flatten(jaxpr, self._params, in_region, trips)
        items = calls.with_products([*groups.schedule(steps, self._results)])
        self._items = _without_dead_code(items, self._results)
        self._groups = [item for item in self._items if isinstance(item, Group)]

    def direct_results(self) -> set[int]:
        """The positions of the results that a kernel writes as they are, and nothing else reads."""
        reads = Counter([*self._results, *(v for item in self._items for v in item.inputs)])
        uses = (use for group in self._groups for use in group.gives)
        direct = {
            use.value for use in uses if one_block.layout(use) == use.axes and not use.is_share
        }
        return {i for i, v in enumerate(self._results) if v in direct and reads[v] == 1}

    def __call__(self, *args: Array, into: Mapping[int, Array] | None = None) -> list[Array]:
        """Kernels write the direct results in `into` to those arrays, and give stubs for them.

        If a kernel cannot be loaded, the program runs as it was, and gives no stubs.
        """
        env = dict(zip(self._params, args, strict=True))
        targets = {self._results[i]: target for i, target in (into or {}).items()}
        try:
            kernels = _load(self._groups, targets)
            products = {item: item.load() for item in self._items if isinstance(item, Product)}
        except linking.Unavailable:
            return jaxprs.evaluate(self._jaxpr, *args)

        def read(value: Value) -> Any:
            return env[value] if value.constant is None else value.constant

        for item in self._items:
            if isinstance(item, Group):
                results = _call_kernel(item, *kernels[item], read, targets)
            elif isinstance(item, Product):
                results = item.call(*products[item], read)
            else:
                results = _bind(item, [*map(read, item.inputs)])
            env.update(zip(item.outputs, results, strict=True))
        return [*map(read, self._results)]


def _bind(step: Step, args: list[Array]) -> list[Array]:
    eqn, params = step.eqn, step.eqn.params

    def rewritten(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(rewritten, param))
        if not jaxprs.is_jaxpr(param):
            return param
        program = Rewritten(param, step.in_region, step.trips * limits.trips_of(eqn))
        return jaxprs.trace(program.__call__, param.in_avals)

    with jaxprs.located_at(eqn), eqn.ctx.manager:
        is_placed = step.in_region or simplify.surrounds_a_region(eqn)
        may_hold = is_placed and step.kind in (Kind.LOOP, Kind.BRANCH)
        if step.in_region and calls.reads_stacks(eqn):
            return Rewritten(calls.with_stacks_whole(eqn), True, step.trips)(*args)
        if may_hold and any(limits.found_in(eqn, step.trips)):
            params = {name: rewritten(param) for name, param in params.items()}
        return jaxprs.apply(eqn.primitive, args, params)


def _load(
    wanted: Sequence[Group], targets: Mapping[Value, Array]
) -> dict[Group, tuple[str, Block]]:
    """Each group's kernel. Equal groups are written once."""
    found, known = {}, dict[Hashable, tuple[str, Block]]()
    for group in wanted:
        is_given = tuple(value in targets for value in group.outputs)
        if (key := (group.key(), is_given)) not in known:
            block, main = one_block.write(group), group.main
            dtype = jaxprs.types_in(main)[0].dtype
            label = f"{main.primitive.name.replace('-', '_')}_{dtype.kind}{8 * dtype.itemsize}"
            known[key] = handler.load(label, block, is_given), block
        found[group] = known[key]
    return found


def _call_kernel(
    group: Group,
    name: str,
    block: Block,
    read: Callable[[Value], Array],
    targets: Mapping[Value, Array],
) -> list[Array]:
    """XLA moves the batch axes of an array in which they are not side by side."""
    operands = []
    for use in one_block.operands_of(group):
        x = read(use.value)
        x = np.asarray(x, use.value.aval.dtype) if isinstance(x, int | float | complex) else x
        operands.append(jnp.moveaxis(x, use.axes, one_block.layout(use)) if use.axes else x)
    outputs: list[Array | jax.ShapeDtypeStruct] = []
    for use in group.gives:
        shape = [n for axis, n in enumerate(use.value.aval.shape) if axis not in use.axes]
        for axis, size in zip(one_block.layout(use), use.batch, strict=True):
            shape.insert(axis, size)
        shape = [*group.batch, *shape] if use.is_share else shape
        outputs.append(targets.get(use.value, jax.ShapeDtypeStruct(shape, use.value.aval.dtype)))
    rows, threads = math.prod(group.batch), limits.threads_for(group.flops)
    with jaxprs.located_at(group.main):
        results = handler.call(name, block, operands, outputs, rows, threads)
    pairs = zip(group.gives, results, strict=True)
    return [y if use.value in targets else _finished(y, use, group) for use, y in pairs]


def _finished(y: Array, use: Use, group: Group) -> Array:
    """A kernel's result as the program has it."""
    if use.is_share:
        y = y.sum(range(len(group.batch)))
    return arrays.with_type(jnp.moveaxis(y, one_block.layout(use), use.axes), use.value.aval)
