"""Products with few rows in a flat program, as calls of the kernel.

    convert(w), mul, dot_general    ->    Product(h, w, scales)

A `Product` reads what is stored, so the steps that it took in are dead unless something else reads
them. XLA arranges the activations and the results, which are small.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from devplace._compat import arrays, jaxprs
from devplace._compat.types import Array, Eqn, Jaxpr
from devplace._core import cores
from devplace._kernels import handler
from devplace._kernels.dot import tuning, writing
from devplace._kernels.dot.formulas import Formula, formula_for, narrowed
from devplace._kernels.dot.terms import Digit
from devplace._kernels.dot.traversal import Tiling, tiling_for
from devplace._kernels.dot.tuning import Shape
from devplace._kernels.limits import found_in
from devplace._kernels.one_block import Block
from devplace._kernels.ssa import Step, Value

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class Product:
    step: Step
    shape: Shape
    formula: Formula
    tiling: Tiling
    chosen: Value | None
    """For a `ragged_dot`, it stands for the group of each row."""

    @property
    def inputs(self) -> list[Value]:
        stored = (value for value in self.formula.stored if value is not self.chosen)
        return [self.step.inputs[1 - self.shape.side], *self.step.inputs[2:], *stored]

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.step.outputs

    def load(self) -> tuple[str, Block]:
        stored, block = self.formula.stored, writing.write(self.tiling, len(self.formula.stored))
        return handler.load(
            f"dot_{stored[self.tiling.main.detail].aval.dtype}", block, [False]
        ), block

    def call(self, name: str, block: Block, read: Callable[[Value], Array]) -> list[Array]:
        eqn, aval = self.step.eqn, self.outputs[0].aval
        with jaxprs.located_at(eqn), jax.numpy_dtype_promotion("standard"):
            x = read(self.inputs[0])
            if self.chosen is None:
                y = self._multiply(name, block, x, [*map(read, self.formula.stored)])
            else:
                groups = groups_of(len(x), sizes := read(self.step.inputs[2]))
                stored = [groups if v is self.chosen else read(v) for v in self.formula.stored]
                y = self._multiply(name, block, x, stored).reshape(aval.shape)
                y = jnp.where(groups[:, None] < len(sizes), y, 0)
            return [arrays.with_type(y.reshape(aval.shape).astype(aval.dtype), aval)]

    def _multiply(self, name: str, block: Block, x: Array, stored: Sequence[Array]) -> Array:
        """The result in float32, and flat."""
        shape, tiling, digits = self.shape, self.tiling, self.formula.digits
        shared = [tiling.rows, *(d for d in digits if d in tiling.activations)]
        x = jnp.transpose(x, shape.order).astype(np.float32)
        operands = [_arranged(x, shared, tiling.activations), *map(narrowed, stored)]

        result = jax.ShapeDtypeStruct((tiling.parts, self.outputs[0].aval.size), np.float32)
        threads = min(threads_for(shape), tiling.tasks)
        (parts,) = handler.call(name, block, operands, [result], tiling.tasks, threads)

        batch = [d for axis in shape.batch for d in digits if d.axis == axis]
        own = [d for d in digits if d in tiling.results and d not in batch]
        order = [*batch, tiling.rows, *own] if shape.side else [*batch, *own, tiling.rows]
        return _arranged(_added(parts), tiling.results, order)


def groups_of(rows: int, sizes: Array) -> Array:
    """The group of each row of a `ragged_dot`. For a row in none, it is the number of groups."""
    ends = jnp.cumsum(sizes).astype(np.int32)
    return (lax.iota(np.int32, rows)[:, None] >= ends[None]).sum(1, dtype=np.int32)


@jax.jit
def _added(parts: Array) -> Array:
    """As an elementwise sum, which XLA fuses with what follows."""
    first, *rest = (lax.index_in_dim(parts, i, keepdims=False) for i in range(len(parts)))
    return sum(rest, first)


def _arranged(x: Array, axes: Sequence[Digit], wanted: Sequence[Digit]) -> Array:
    """Flat, since XLA's code for a short last axis is slow."""
    return x.reshape([d.size for d in axes]).transpose([axes.index(d) for d in wanted]).ravel()


def threads_for(shape: Shape) -> int:
    passes = -(-shape.rows // tuning.TILE_ROWS)
    return min(cores.threads(), max(shape.size * passes // tuning.WEIGHTS_FOR_A_THREAD, 1))


def with_products(items: Sequence[T]) -> list[T | Product]:
    """The program with a `Product` in place of each step that is worth one."""
    makers = {v: item for item in items if isinstance(item, Step) for v in item.outputs}
    return [(isinstance(item, Step) and _product(item, makers)) or item for item in items]


def _product(step: Step, makers: Mapping[Value, Step]) -> Product | None:
    if not (step.in_region and tuning.is_worth_a_kernel(step.eqn)):
        return None
    shape, chosen = tuning.shape_of(step.eqn), None
    if shape is None:
        return None
    if len(step.inputs) > 2:
        chosen = Value(jax.core.ShapedArray(shape.weights[:1], np.int32))
    for known in (makers, {}):  # Failing all else, XLA makes the whole matrix.
        formula = formula_for(step.inputs[shape.side], shape.weights, known, chosen)
        if tiling := tiling_for(formula, shape):
            return Product(step, shape, formula, tiling, chosen)
    return None


def reads_stacks(eqn: Eqn) -> bool:
    """Whether this is a scan over stacks that has such a product in it."""
    if eqn.primitive.name != "scan" or len(eqn.invars) == sum(jaxprs.scan_counts(eqn)):
        return False
    return eqn.params["length"] > 0 and any(tuning.is_worth_a_kernel(e) for e, _ in found_in(eqn))


def with_stacks_whole(scan: Eqn) -> Jaxpr:
    """A scan whose body takes its own rows, which XLA would otherwise copy out for a kernel."""
    body, length = jaxprs.close(scan.params["jaxpr"]), scan.params["length"]
    fixed, carried = jaxprs.scan_counts(scan)
    reverse = scan.params["reverse"]

    def function(*args: Array) -> list[Array]:
        def trip(state: Any, _: None) -> tuple[Any, list[Array]]:
            i, carry = state
            rows = [
                lax.dynamic_index_in_dim(x, i, keepdims=False, allow_negative_indices=False)
                for x in args[fixed + carried :]
            ]
            results = jaxprs.evaluate(body, *args[:fixed], *carry, *rows)
            return (i + np.int32(-1 if reverse else 1), results[:carried]), results[carried:]

        start = np.int32(length - 1 if reverse else 0), [*args[fixed : fixed + carried]]
        (_, last), stacked = lax.scan(trip, start, None, length, reverse, scan.params["unroll"])
        return [*last, *stacked]

    return jaxprs.trace(function, [v.aval for v in scan.invars])
