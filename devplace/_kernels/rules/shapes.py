"""Rules that rearrange arrays, or put them together."""

import math
from collections.abc import Sequence

import numpy as np

from devplace._kernels.code import Whole
from devplace._kernels.matrix import Array, Dense, copy_into, stored
from devplace._kernels.rules.table import Call, Results, rule
from devplace._kernels.vector import constant, converted, counter


def settled(a: Array) -> Array:
    """An array that is cheap to read many times."""
    return stored(a) if a.computes else a


def others(a: Array, *axes: Sequence[int]) -> list[int]:
    return sorted(set(range(len(a.shape))).difference(*axes))


def transposed(a: Array, order: Sequence[int]) -> Array:
    if list(order) == sorted(order):
        return a
    return a.view([a.shape[axis] for axis in order], lambda *at: [at[i] for i in np.argsort(order)])


def grouped(a: Array, *groups: Sequence[int]) -> Array:
    """The array with one axis for each group of its own."""
    order = [axis for group in groups for axis in group]
    return transposed(a, order).reshape([math.prod(a.shape[i] for i in group) for group in groups])


def stretched(a: Array, shape: Sequence[int], axes: Sequence[int]) -> Array:
    """An array broadcast to a shape, in which its own axes are `axes`."""
    if math.prod(shape) == math.prod(a.shape) and list(axes) == sorted(axes):
        return a.reshape(shape)
    pairs = list(zip(axes, a.shape, strict=True))
    return settled(a).view(shape, lambda *at: [at[axis] if n > 1 else 0 for axis, n in pairs])


def window(
    a: Array, shape: Sequence[int], starts: Sequence[Whole], steps: Sequence[int] | None = None
) -> Array:
    corner = [*zip(starts, steps or [1] * len(shape), strict=True)]
    return a.view(
        shape, lambda *at: [i * step + start for i, (start, step) in zip(at, corner, strict=True)]
    )


def _parts(a: Array, axis: int, shapes: Sequence[Sequence[int]]) -> list[Array]:
    """The array cut along an axis. A part may lack that axis, if it is one entry thick."""
    parts, starts = [], [0] * len(a.shape)
    for shape in shapes:
        full = shape if len(shape) == len(a.shape) else (*shape[:axis], 1, *shape[axis:])
        parts.append(window(a, full, starts).reshape(shape))
        starts[axis] += full[axis]
    return parts


@rule("copy", "name", "squeeze", "stop_gradient")
@rule("reshape", accepts=lambda eqn: eqn.params["dimensions"] is None)
def _(call: Call) -> Results:
    return [call.operands[0].reshape(call.shapes[0])]


@rule("transpose")
def _(call: Call) -> Results:
    return [transposed(call.operands[0], call.params["permutation"])]


@rule("broadcast_in_dim")
def _(call: Call) -> Results:
    return [stretched(call.operands[0], call.shapes[0], call.params["broadcast_dimensions"])]


@rule("tile")
def _(call: Call) -> Results:
    a = settled(call.operands[0])
    return [a.view(call.shapes[0], lambda *at: [i % n for i, n in zip(at, a.shape, strict=True)])]


@rule("iota")
def _(call: Call) -> Results:
    axis, dtype = call.params["dimension"], call.dtype
    return [Array(call.shapes[0], dtype, lambda *at: converted(counter(at[axis]), dtype))]


@rule("empty", "empty2")
def _(call: Call) -> Results:
    return [Array(call.shapes[0], call.dtype, lambda *at: constant(0, call.dtype))]


@rule("slice")
def _(call: Call) -> Results:
    (a,), params = call.operands, call.params
    return [window(a, call.shapes[0], params["start_indices"], params["strides"])]


@rule("rev")
def _(call: Call) -> Results:
    (a,), axes = call.operands, call.params["dimensions"]
    starts = [n - 1 if axis in axes else 0 for axis, n in enumerate(a.shape)]
    return [window(a, a.shape, starts, [-1 if start else 1 for start in starts])]


@rule("split", "unstack")
def _(call: Call) -> Results:
    return _parts(call.operands[0], call.params["axis"], call.shapes)


@rule("concatenate", "stack")
def _(call: Call) -> Results:
    result = Dense(call.shapes[0], call.dtype)
    axis = call.params["axis" if "axis" in call.params else "dimension"]
    parts = _parts(result, axis, [a.shape for a in call.operands])
    for a, part in zip(call.operands, parts, strict=True):
        copy_into(a, part)
    return [result]


@rule("pad")
def _(call: Call) -> Results:
    """A negative padding, which the derivative of a positive one has, is cut off afterwards."""
    (a, filling), padding = call.operands, call.params["padding_config"]
    cut = [(max(-low, 0), max(-high, 0)) for low, high, _ in padding]
    shape = [n + sum(ends) for n, ends in zip(call.shapes[0], cut, strict=True)]
    result = stored(stretched(filling, shape, []))
    starts, steps = [max(p[0], 0) for p in padding], [p[2] + 1 for p in padding]
    copy_into(a, window(result, a.shape, starts, steps))
    is_cut = any(map(any, cut))
    return [window(result, call.shapes[0], [low for low, _ in cut]) if is_cut else result]
