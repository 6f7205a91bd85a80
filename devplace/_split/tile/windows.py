"""The ways of convolutions and pooling along the axes that their windows slide on.

    y[16:32] = conv(x[15:33], w)       # A tile needs a halo: some rows on either side of its own.
    dw += conv(x[15:33], dy[16:32])    # The gradient of the kernel is a sum over those tiles.

Where a halo lies beyond an end of its array, it is filled in as the padding would be.
"""

import dataclasses
import typing
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import lax

from devplace._compat import jaxprs
from devplace._compat.types import Array
from devplace._split.graph import Op
from devplace._split.tile.cuts import Cut, Halo, Way, is_narrow
from devplace._split.tile.positions import where_rows, with_item

_PADDED_WITH = {"reduce_window_sum": 0, "reduce_window_max": -np.inf, "reduce_window_min": np.inf}


def ways(node: Op) -> Iterator[Way]:
    if node.name == "conv_general_dilated":
        yield from _convolution(node)
    elif node.name in _PADDED_WITH and jnp.issubdtype(node.outputs[0].aval.dtype, jnp.floating):
        yield from _pooling(node)


def _convolution(node: Op) -> Iterator[Way]:
    """Place `stride * j + dilation * t` of the image meets the kernel's row `t` in the result's row
    `j`. So either of the two can be cut, and it is the longer one that is.
    """
    params = node.eqn.params
    shapes = [v.aval.shape for v in (*node.inputs, *node.outputs)]
    spatial = zip(*(axes[2:] for axes in params["dimension_numbers"]), strict=True)
    for at, axes in enumerate(spatial):
        length, taps, rows = (shape[axis] for shape, axis in zip(shapes, axes, strict=True))
        stride, dilation = int(params["window_strides"][at]), int(params["rhs_dilation"][at])
        before, spread = int(params["padding"][at][0]), int(params["lhs_dilation"][at])
        if max(rows, taps) == 1 or (spread > 1 and stride > 1):
            continue
        if rows >= taps:
            halo = Halo(stride, before, dilation * (taps - 1) + 1, spread, length)
            way = Way(node, rows, (Cut(axes[0], length), None), (Cut(axes[2], rows),))
        else:
            halo = Halo(dilation, before, stride * (rows - 1) + 1, spread, length)
            way = Way(node, taps, (Cut(axes[0], length), Cut(axes[1], taps)), ("add",))
        is_pointwise = halo == Halo(1, 0, 1, 1, way.length) and length == rows + taps - 1
        yield way if is_pointwise else _sliding(way, halo, at, axes[2], 0)


def _pooling(node: Op) -> Iterator[Way]:
    params, shapes = node.eqn.params, (node.inputs[0].aval.shape, node.outputs[0].aval.shape)
    for axis, (length, rows) in enumerate(zip(*shapes, strict=True)):
        reach = params["window_dilation"][axis] * (params["window_dimensions"][axis] - 1) + 1
        stride, before = params["window_strides"][axis], params["padding"][axis][0]
        if min(reach, rows) > 1 and params["base_dilation"][axis] == 1:
            way = Way(node, rows, (Cut(axis, length),), (Cut(axis, rows),))
            halo = Halo(int(stride), int(before), int(reach), 1, length)
            yield _sliding(way, halo, axis, axis, _PADDED_WITH[node.name])


def _sliding(way: Way, halo: Halo, at: int, axis: int, fill: float) -> Way:
    """The way, with a halo on its first operand. `at` is the position of that axis in the node's
    padding, and `axis` its position in the result.
    """
    node, first = typing.cast(Op, way.node), typing.cast(Cut, way.operands[0])

    def work(rows: Array, x: Array, *others: Array) -> list[Array]:
        numbers = halo.of(rows)
        is_there = (numbers >= 0) & (numbers < halo.length)
        x = where_rows(is_there, first.axis, x, jnp.array(fill, x.dtype))
        # In a dilated operand, the first row may come some places after the first window starts.
        # So a few more results are computed than are needed, for wherever that may be.
        spare, places = halo.dilation - 1, halo.dilation * (len(numbers) - 1) + 1
        padding = spare, halo.places(len(rows)) - places
        params = node.eqn.params | {"padding": with_item(node.eqn.params["padding"], at, padding)}
        if way.shares() and is_narrow(node.outputs[0].aval):
            params["preferred_element_type"] = np.dtype(np.float32)
        (y,) = jaxprs.apply(node.eqn.primitive, [x, *others], params)
        if spare:
            late = halo.dilation * numbers[0] - (halo.stride * rows[0] - halo.before)
            y = lax.dynamic_slice_in_dim(y, spare - late, y.shape[axis] - spare, axis)
        return [y]

    return dataclasses.replace(way, shifts=(halo, *[None] * (len(way.operands) - 1)), work=work)
