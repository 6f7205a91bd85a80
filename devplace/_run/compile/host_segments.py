"""Segments that run on the host: NumPy takes a slice without copying it, even of a memory map.

row = weights[i]    # A view, which goes straight to the upload.
kept[i] = h        # A reference to `h`, which stays in the pinned memory that it arrived in.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from devplace._compat import jaxprs, traces
from devplace._compat.types import AnyArray, HostArray, Params
from devplace._core import sites
from devplace._split.cut.steps import Segment
from devplace._split.graph import Copy, Op, Value


class RowList:
    """A stack as the separate arrays that are its rows. See `_split/tune/row_lists.py`."""

    def __init__(self) -> None:
        self._rows = dict[int, HostArray]()

    def put(self, row: HostArray, i: HostArray) -> "RowList":
        self._rows[int(i)] = row
        return self

    def __getitem__(self, i: int) -> HostArray:
        return self._rows[i]


def _broadcast(params: Params, x: HostArray) -> HostArray:
    new_axes = set(range(len(params["shape"]))) - set(params["broadcast_dimensions"])
    order = np.argsort(params["broadcast_dimensions"])
    return np.broadcast_to(np.expand_dims(x.transpose(order), tuple(new_axes)), params["shape"])


def _dynamic_slice(params: Params, x: HostArray, *starts: HostArray) -> HostArray:
    """As in XLA, a slice that would reach outside the array is moved back into it."""
    sizes = zip(starts, params["slice_sizes"], x.shape, strict=True)
    clamped = ((min(max(int(start), 0), whole - size), size) for start, size, whole in sizes)
    return x[tuple(slice(start, start + size) for start, size in clamped)]


def _slice(params: Params, x: HostArray) -> HostArray:
    strides = params["strides"] or [1] * x.ndim
    return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


_OPERATIONS: dict[str, Callable[..., HostArray | list[HostArray]]] = {
    "take_row": lambda params, stack, i: stack[int(i)],
    "put_row": lambda params, kept, row, i: kept.put(row, i),
    "dynamic_slice": _dynamic_slice,
    "slice": _slice,
    "broadcast_in_dim": _broadcast,
    "reshape": lambda params, x: x.transpose(params["dimensions"] or range(x.ndim)).reshape(
        params["new_sizes"]
    ),
    "rev": lambda params, x: np.flip(x, params["dimensions"]),
    "split": lambda params, x: np.split(x, np.cumsum(params["sizes"])[:-1], params["axis"]),
    "unstack": lambda params, x: list(np.moveaxis(x, params["axis"], 0)),
    "squeeze": lambda params, x: x.squeeze(params["dimensions"]),
    "transpose": lambda params, x: x.transpose(params["permutation"]),
    # The rest is the arithmetic that turns a loop's counter into an index.
    "add": lambda params, a, b: a + b,
    "sub": lambda params, a, b: a - b,
    "mul": lambda params, a, b: a * b,
    "lt": lambda params, a, b: a < b,
    "select_n": lambda params, which, *cases: np.choose(which.astype(int), cases),
    "convert_element_type": lambda params, x: x.astype(params["new_dtype"]),
}


def take_views(segment: Segment, *args: AnyArray) -> Sequence[HostArray]:
    env: dict[Value, Any] = dict(zip(segment.inputs, args, strict=True))
    for node in segment.nodes:
        if isinstance(node, Copy):
            env[node.outputs[0]] = RowList()
        elif isinstance(node, Op):
            operands = [_on_host(env.get(v, v.literal)) for v in node.inputs]
            operation = _OPERATIONS.get(node.name)
            made = operation(node.eqn.params, *operands) if operation else _by_jax(node, operands)
            env.update(zip(node.outputs, made if isinstance(made, list) else [made], strict=True))
    return [_on_host(env[v]) for v in segment.outputs]


def _on_host(x: object) -> Any:
    return x if type(x) is RowList else np.asarray(x)


def _by_jax(node: Op, operands: list[HostArray]) -> list[AnyArray]:
    """An index can also be a rebuilt constant of any other kind."""
    with traces.top_level(), jax.default_device(sites.beside_host().handle):
        return [*jaxprs.apply(node.eqn.primitive, operands, node.eqn.params)]
