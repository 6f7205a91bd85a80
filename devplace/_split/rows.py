"""Making nodes: from a jaxpr, for a row of a stack, or for some rows of another node's batch.

nodes_of(take_slice, [stack, i], like=loop)    # dynamic_slice, squeeze
on_part(tanh, (0, 0), [first_rows], 8)         # The same node, for f32[8,64] and not f32[256,64]
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeGuard

import jax.extend.core
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from devplace._compat import arrays, jaxprs
from devplace._compat.jaxprs import Literal
from devplace._compat.types import Array, Atom, Aval, Eqn, Jaxpr
from devplace._core import operations, survey
from devplace._core.axes import Alignment
from devplace._split.graph import Loop, Node, Op, Role, Value


def take(stack: Array, i: Array) -> Array:
    """The row, which keeps the stack's first axis with length 1."""
    sizes = (1, *stack.shape[1:])
    return lax.dynamic_slice(stack, _corner(stack, i), sizes, allow_negative_indices=False)


def put(stack: Array, row: Array, i: Array) -> Array:
    return lax.dynamic_update_slice(stack, row, _corner(stack, i), allow_negative_indices=False)


def take_slice(stack: Array, i: Array) -> Array:
    """The row without that axis, as a scan's body sees it."""
    return lax.squeeze(take(stack, i), [0])


def put_slice(stack: Array, x: Array, i: Array) -> Array:
    return put(stack, lax.expand_dims(x, [0]), i)


def _corner(stack: Array, i: Array) -> list[ArrayLike]:
    return [i, *[np.int32(0)] * (stack.ndim - 1)]


def is_take(node: Node | None) -> bool:
    """Whether a node is one of the two that take a trip's slice from a scan's input."""
    return isinstance(node, Op) and node.stacks and not node.leaders


def is_put(node: Node | None) -> TypeGuard[Op]:
    """Whether a node is one of the two that put a trip's value into a scan's output."""
    return isinstance(node, Op) and node.stacks and bool(node.leaders)


def taken_from(row: Value, makers: Mapping[Value, Node]) -> tuple[Value, Value] | None:
    """The stack and the index, if a value is a trip's slice of a scan's input."""
    squeeze = makers.get(row)
    take = makers.get(squeeze.inputs[0]) if squeeze and is_take(squeeze) else None
    is_slice = take and is_take(take) and len(take.inputs) > 1
    return (take.inputs[0], take.inputs[1]) if take and is_slice else None


def some_trips(loop: Loop, start: Value, count: int) -> Loop:
    """A loop for so many of another's trips, from the index `start` up."""
    index = Value(loop.index.aval)
    (shift,) = nodes_of(lax.add, [index, start], loop, role=Role.REBUILT)
    nodes = shift.replace(outputs=(loop.index,)), *loop.body.nodes
    body = loop.body.replace(params=(*loop.carries, index), nodes=nodes)
    return loop.replace(graphs=(body,), length=count)


def nodes_of(
    function: Callable[..., object], inputs: Sequence[Value], like: Node, **fields: Any
) -> list[Op]:
    """The nodes of a function that binds a few plain primitives. The last makes its result."""
    return traced(function, inputs, like, **fields)[0]


def traced(
    function: Callable[..., object], inputs: Sequence[Value], like: Node, **fields: Any
) -> tuple[list[Op], list[Value]]:
    """The nodes of a function, and its results.

    They have the line, the site and all else of another node, except for these `fields`.
    """
    jaxpr = jaxprs.trace(lambda *xs: jax.tree.leaves(function(*xs)), [v.aval for v in inputs])
    nodes = list[Op]()
    shared = {name: getattr(like, name) for name in vars(Node)["__dataclass_fields__"]} | fields

    def add(eqn: Eqn, inputs: Sequence[Value]) -> Sequence[Value]:
        eqn = eqn.replace(source_info=like.source.info or eqn.source_info)
        own: dict[str, Any] = dict(
            inputs=(*inputs,), outputs=tuple(Value(v.aval) for v in eqn.outvars)
        )
        nodes.append(Op(eqn=eqn, summary=survey.survey_eqn(eqn), **shared | own))
        return nodes[-1].outputs

    return nodes, inline(jaxpr, inputs, add)


def literal(data: Any, aval: Aval) -> Value:
    return Value(aval, literal=arrays.constant(data, aval))


def inline(
    jaxpr: Jaxpr,
    args: Sequence[Value],
    add: Callable[[Eqn, list[Value]], Sequence[Value]],
    constant: Callable[[Any, Aval], Value] = literal,
) -> list[Value]:
    """Go through a jaxpr with values in place of arrays. `add` gives each equation's results."""
    values = dict(zip(jaxpr.invars, args, strict=True))
    values |= {v: constant(x, v.aval) for v, x in zip(jaxpr.constvars, jaxpr.consts, strict=True)}

    def read(atoms: Sequence[Atom]) -> list[Value]:
        return [constant(v.val, v.aval) if isinstance(v, Literal) else values[v] for v in atoms]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, add(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def on_part(node: Op, alignment: Alignment, inputs: Iterable[Value], count: int) -> Op:
    """A node for so many rows of its batch, given those parts of its inputs."""
    inputs, axes = tuple(inputs), alignment[len(node.inputs) :]
    outputs = tuple(v.with_rows(axis, count) for v, axis in zip(node.outputs, axes, strict=True))
    invars, outvars = ([jaxprs.Var(v.aval) for v in values] for values in (inputs, outputs))
    params = operations.resized(node.eqn, alignment, count)
    eqn = node.eqn.replace(invars=invars, outvars=outvars, params=params)
    return node.replace(eqn=eqn, summary=survey.survey_eqn(eqn), inputs=inputs, outputs=outputs)
