"""Save a value of each of a loop's trips in a stack, and take it out again in another loop.

loop = stacking(loop, y, stack_for(y, loop), before)    # loop: ...; ys[i] = y
row_of(ys, other.index, y.aval, other)                  # ys[j]
"""

import functools

from devplace._compat import arrays
from devplace._compat.types import Aval
from devplace._core import avals
from devplace._core.codec import codec_for
from devplace._split import rows
from devplace._split.graph import Loop, Node, Op, Reason, Role, Value


def can_be_saved(value: Value) -> bool:
    aval = value.aval
    is_odd = avals.is_key(aval) or avals.is_meshed(aval) or avals.is_offloaded(aval)
    return avals.is_array(aval) and not (is_odd or avals.is_float0(aval))


def can_be_stacked(value: Value) -> bool:
    """A loop's own state may hold random keys too."""
    return can_be_saved(value) or avals.is_key(value.aval)


def stack_for(value: Value, loop: Loop) -> Value:
    return Value(value.aval.update(shape=(loop.length, *value.aval.shape), weak_type=False))


def stacking(loop: Loop, value: Value, stack: Value, before: list[Node]) -> Loop:
    """The loop, with a value of each trip in one more output. `before` gets the empty stack."""
    carry = Value(stack.aval)
    put = rows.put(carry, value, loop.index, loop, role=Role.BOOKKEEPING, reason=Reason.HOME)
    return loop.carrying([put], [(zeros(stack, loop, before), carry, put.outputs[0], stack)])


def row_of(stack: Value, index: Value, aval: Aval, like: Node) -> list[Op]:
    """The nodes that take a value of this type back out of a stack."""
    nodes: list[Op] = [rows.take(stack, index, like, role=Role.REBUILT)]
    if aval.weak_type and aval.shape == stack.aval.shape[1:]:
        cast = functools.partial(arrays.with_type, aval=aval)
        nodes += rows.nodes_of(cast, nodes[-1].outputs, like, role=Role.REBUILT)
    return nodes


def zeros(like: Value, control: Node, nodes: list[Node]) -> Value:
    """Zeros of a value's type. What makes them is added to `nodes`."""
    if not like.aval.shape:
        return rows.literal(0, like.aval)
    nodes += rows.nodes_of(codec_for(like.aval).zeros, [], control, role=Role.REBUILT)
    return nodes[-1].outputs[0]
