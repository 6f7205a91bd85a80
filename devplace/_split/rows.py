"""Reading and writing row `i` of a stack, and the nodes that do so."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.extend.core
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from devplace._compat import arrays, jaxprs
from devplace._compat.types import Array, Atom
from devplace._core import operations, survey
from devplace._core.axes import Alignment
from devplace._split.graph import Node, Op, Value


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


def is_put(node: Node | None) -> bool:
    """Whether a node is one of the two that put a trip's value into a scan's output."""
    return isinstance(node, Op) and node.stacks and bool(node.leaders)


def nodes_of(
    function: Callable[..., Array], inputs: Sequence[Value], like: Node, **fields: Any
) -> list[Op]:
    """The nodes of a function that binds a few plain primitives. The last makes its result.

    They have the line, the site and all else of another node, except for these `fields`.
    """
    jaxpr = jaxprs.trace(lambda *args: [function(*args)], [v.aval for v in inputs])
    values, nodes = dict(zip(jaxpr.invars, inputs, strict=True)), []
    shared: dict[str, Any] = {
        field.name: getattr(like, field.name) for field in dataclasses.fields(Node)
    }

    def read(atom: Atom) -> Value:
        if isinstance(atom, jaxprs.Literal):
            return Value(atom.aval, literal=arrays.constant(atom.val, atom.aval))
        return values[atom]

    for eqn in jaxpr.eqns:
        values.update({v: Value(v.aval) for v in eqn.outvars})
        eqn = eqn.replace(source_info=like.source.info or eqn.source_info)
        own: dict[str, Any] = dict(
            inputs=(*map(read, eqn.invars),), outputs=(*map(read, eqn.outvars),)
        )
        nodes.append(Op(eqn=eqn, summary=survey.survey_eqn(eqn), **(shared | own | fields)))
    return nodes


def on_part(node: Op, alignment: Alignment, inputs: Sequence[Value], count: int) -> Op:
    """A node for so many rows of its batch, given those parts of its inputs."""

    def shortened(value: Value, axis: int | None) -> Value:
        shape = [count if i == axis else n for i, n in enumerate(value.aval.shape)]
        return Value(value.aval.update(shape=tuple(shape)))

    outputs = tuple(map(shortened, node.outputs, alignment[len(inputs) :]))
    invars, outvars = ([jax.extend.core.Var(v.aval) for v in vs] for vs in (inputs, outputs))
    params = operations.resized(node.eqn, alignment, count)
    eqn = node.eqn.replace(invars=invars, outvars=outvars, params=params)
    return node.replace(eqn=eqn, summary=survey.survey_eqn(eqn), inputs=(*inputs,), outputs=outputs)
