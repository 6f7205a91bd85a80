"""Take a part of a huge array before the light work that makes that array, and not after it.

So in `scan(f, h, ws * scales)` each trip takes a row of `ws` and of `scales`, and quantised weights
cross as they are stored.
"""

import functools
from collections.abc import Callable

from jax import lax

from devplace._compat.types import Array
from devplace._core import operations
from devplace._core.axes import Alignment
from devplace._core.operations import Kind
from devplace._core.sites import Site
from devplace._split import rows
from devplace._split.graph import Graph, Node, Op, Take, Value
from devplace._split.prune import prune
from devplace._split.walks import inside, makers_of, walk

_LONGEST_CHAIN = 8

Cut = Callable[[Value, int], Value]
"""Takes the part of a value along one of its axes."""


def parts_first(graph: Graph, home: Site, huge: int) -> Graph:
    """`huge` is the size above which an array should not be at home whole."""
    nodes = [*walk(graph.nodes)]
    if all(v.nbytes <= huge for node in nodes for v in (*node.inputs, *node.outputs)):
        return graph
    return prune(_Cutter(nodes, home, huge).graph(graph))


class _Cutter:
    def __init__(self, nodes: list[Node], home: Site, huge: int) -> None:
        self._home = home
        self._huge, self._nodes = huge, list[Node]()
        self._makers = makers_of(nodes)

    def _is_free(self, node: Op) -> bool:
        return node.site == self._home and node.is_unpinned and not node.effects

    def graph(self, graph: Graph) -> Graph:
        outer, self._nodes = self._nodes, []
        for node in graph.nodes:
            is_huge = any(v.nbytes > self._huge for v in (*node.inputs, *node.outputs))
            result = self._replacement(node) if is_huge and isinstance(node, Op) else None
            if result is None:
                self._nodes.append(inside(node, self.graph))
            else:  # The last new node makes it.
                self._nodes[-1] = self._nodes[-1].replace(outputs=node.outputs)
        nodes, self._nodes = self._nodes, outer
        return graph.having(nodes)

    def _replacement(self, node: Op) -> Value | None:
        if not self._is_free(node) or node.outputs[0].aval.weak_type:
            return None
        if isinstance(node, Take):
            return self._row(node)
        if node.name not in ("dynamic_slice", "slice"):
            return None
        whole, shape = node.inputs[0], node.outputs[0].aval.shape
        axes = [axis for axis, n in enumerate(shape) if n != whole.aval.shape[axis]]
        if len(axes) != 1 or not self._alignment(whole, axes[0]) or node.eqn.params.get("strides"):
            return None

        def cut(value: Value, axis: int) -> Value:
            size, params = shape[axes[0]], node.eqn.params
            if node.name == "slice":
                start = params["start_indices"][axes[0]]
                return self._range(node, start, start + size, value, axis)
            take = functools.partial(
                lax.dynamic_slice_in_dim, slice_size=size, axis=axis, allow_negative_indices=False
            )
            index = node.inputs[1 + axes[0]]
            return self._add(node, take, value, index)

        return self._part(whole, axes[0], cut, 0)

    def _row(self, take: Take) -> Value | None:
        """The light work keeps its parameters, so it gets the row with an axis of length 1."""

        def cut(value: Value, axis: int) -> Value:
            if axis:
                one = functools.partial(
                    lax.dynamic_index_in_dim, axis=axis, allow_negative_indices=False
                )
                return self._add(take, one, value, take.index)
            self._nodes.append(row := rows.take(value, take.index, take))
            return self._add(take, lambda x: lax.reshape(x, (1, *x.shape)), *row.outputs)

        if not self._alignment(take.stack, 0):
            return None
        return self._add(take, lambda x: lax.squeeze(x, [0]), self._part(take.stack, 0, cut, 0))

    def _is_stored(self, value: Value, depth: int) -> bool:
        """Whether a value is an argument or a constant, or what light work makes of one."""
        node = self._makers.get(value)
        if node is None:
            return True
        is_light = node.is_light and depth < _LONGEST_CHAIN
        largest = max(node.inputs, key=lambda v: v.nbytes, default=None)
        return is_light and largest is not None and self._is_stored(largest, depth + 1)

    def _alignment(self, value: Value, axis: int) -> tuple[Op, Alignment] | None:
        """How to make only a part of a value, if it comes from light work on something stored."""
        node = self._makers.get(value)
        if not (isinstance(node, Op) and self._is_free(node) and len(node.outputs) == 1):
            return None
        row = node.operation
        is_plain = row.kind in (Kind.ELEMENTWISE, Kind.FILL) or row.keeps_elements
        if not (is_plain and self._is_stored(value, 0)):
            return None
        return next(((node, a) for a in operations.alignments(node.eqn) if a[-1] == axis), None)

    def _part(self, value: Value, axis: int, cut: Cut, depth: int) -> Value:
        found = self._alignment(value, axis) if depth < _LONGEST_CHAIN else None
        if found is None or all(i is None for i in found[1][:-1]):
            return cut(value, axis)
        node, alignment = found
        pairs = [*zip(node.inputs, alignment, strict=False)]
        inputs = [v if i is None else self._part(v, i, cut, depth + 1) for v, i in pairs]
        sizes = (v.aval.shape[i] for v, i in zip(inputs, alignment, strict=False) if i is not None)
        self._nodes.append(rows.on_part(node, alignment, inputs, next(sizes)))
        return self._nodes[-1].outputs[0]

    def _range(self, like: Op, start: int, stop: int, value: Value, axis: int) -> Value:
        return self._add(like, lambda x: lax.slice_in_dim(x, start, stop, axis=axis), value)

    def _add(self, like: Op, f: Callable[..., Array], *inputs: Value) -> Value:
        self._nodes += rows.nodes_of(f, inputs, like)
        return self._nodes[-1].outputs[0]
