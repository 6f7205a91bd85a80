"""Making nodes: from a jaxpr, for a row of a stack, or for some rows of another node's batch.

take(stack, i, like=loop)                 # A `Take`
nodes_of(lax.add, [i, start], like=loop)  # An `Op` for each equation of a function
on_part(tanh, (0, 0), [first_rows], 8)    # The same node, for f32[8,64] and not f32[256,64]
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax.extend.core
import numpy as np
from jax import lax

from devplace._compat import arrays, jaxprs
from devplace._compat.jaxprs import Literal
from devplace._compat.types import Array, Atom, Aval, Eqn, Jaxpr
from devplace._core import avals, operations, survey
from devplace._core.axes import Alignment
from devplace._split.graph import Loop, Node, Op, Put, Role, RowOp, Take, Value

R = TypeVar("R", bound=RowOp)


def take_row(stack: Array, i: Array) -> Array:
    """In plain primitives. JAX's own function may be a jit, which a kernel would not look into."""
    sizes = 1, *stack.shape[1:]
    rows = lax.dynamic_slice(stack, _corner(stack, i), sizes, allow_negative_indices=False)
    return lax.squeeze(rows, [0])


def put_row(stack: Array, row: Array, i: Array) -> Array:
    rows = lax.broadcast_to_rank(row, stack.ndim)
    return lax.dynamic_update_slice(stack, rows, _corner(stack, i), allow_negative_indices=False)


def _corner(stack: Array, i: Array) -> list[Any]:
    return [i, *[np.zeros((), i.dtype)] * (stack.ndim - 1)]


SPELLINGS: dict[type[RowOp], Callable[..., Array]] = {Take: take_row, Put: put_row}
# These are never bound. They give the nodes a name, and so a row in the table of operations.
_PRIMITIVES = {kind: jaxprs.Primitive(f.__name__) for kind, f in SPELLINGS.items()}


def take(stack: Value, index: Value, like: Node, **fields: Any) -> Take:
    return _row_op(Take, (stack, index), like, fields)


def put(stack: Value, row: Value, index: Value, like: Node, **fields: Any) -> Put:
    return _row_op(Put, (stack, row, index), like, fields)


def _row_op(kind: type[R], inputs: tuple[Value, ...], like: Node, fields: dict[str, Any]) -> R:
    last = nodes_of(SPELLINGS[kind], inputs, like, **fields)[-1]
    invars = [jaxprs.Var(v.aval) for v in inputs]
    eqn = last.eqn.replace(primitive=_PRIMITIVES[kind], invars=invars, params={})
    return kind(eqn=eqn, summary=survey.survey_eqn(eqn), **_shared(last)).replace(inputs=inputs)


def spelled_out(node: RowOp) -> list[Op]:
    """The same work, as JAX's own operations."""
    *first, last = nodes_of(SPELLINGS[type(node)], node.inputs, node)
    return [*first, last.replace(outputs=node.outputs)]


def _shared(node: Node) -> dict[str, Any]:
    return {name: getattr(node, name) for name in vars(Node)["__dataclass_fields__"]}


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
    jaxpr = trace(lambda *xs: jax.tree.leaves(function(*xs)), inputs)
    nodes, shared = list[Op](), _shared(like) | fields

    def add(eqn: Eqn, inputs: Sequence[Value]) -> Sequence[Value]:
        eqn = eqn.replace(source_info=like.source.info or eqn.source_info)
        own: dict[str, Any] = dict(
            inputs=(*inputs,), outputs=tuple(Value(v.aval) for v in eqn.outvars)
        )
        nodes.append(Op(eqn=eqn, summary=survey.survey_eqn(eqn), **shared | own))
        return nodes[-1].outputs

    return nodes, inline(jaxpr, inputs, add)


def trace(function: Callable[..., Sequence[Array]], inputs: Sequence[Value]) -> Jaxpr:
    """A function's jaxpr, on the mesh that its inputs are split over."""
    meshes = (v.aval.sharding.mesh for v in inputs if avals.is_meshed(v.aval))
    with jax.sharding.use_abstract_mesh(next(meshes, jax.sharding.get_abstract_mesh())):
        return jaxprs.trace(function, [v.aval for v in inputs])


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
