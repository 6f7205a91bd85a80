"""Products with experts that many tokens have chosen, done one expert at a time.

    einsum("td,tdf->tf", x, experts[ids])    ->    for e in the ids that occur:
                                                       y = where(ids == e, x @ experts[e], y)

As it is written, an expert is copied for each token that chose it, and a `ragged_dot` needs them
all at once. In the loop each one that is used is fetched once. It then meets every token, which
costs an accelerator less than the fetch does, up to some thousands of tokens. Casts and scales on
the way to the product are done for one expert too.
"""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from devplace._compat.types import Array
from devplace._core import fingerprint, operations
from devplace._core.axes import Alignment
from devplace._core.operations import Kind
from devplace._core.prices import Speeds
from devplace._core.sites import Site
from devplace._kernels.dot import calls, tuning
from devplace._split import rows, weights
from devplace._split.graph import Branch, Graph, Loop, Node, Op, Value
from devplace._split.prune import prune
from devplace._split.walks import inside, makers_of, recipe, walk

_DEEPEST = 24

Makers = Mapping[Value, Node]


def by_expert(graph: Graph, home: Site, speeds: Speeds) -> Graph:
    nodes = [*walk(graph.nodes)]
    makers = makers_of(n for n in nodes if isinstance(n, Op) and n.is_light and n.is_left_home)
    stored, loops = {*graph.params, *graph.free}, dict[Node, list[Node]]()
    for node in nodes:
        if isinstance(node, Op) and node.name in tuning.PRODUCTS and node.site == home:
            routing = _routing(node, makers) if node.is_left_home else None
            if routing and not stored.isdisjoint(recipe([routing.stack], makers)[1]):
                loops[node] = _Writer(node, routing, makers).nodes(speeds)

    def visit(graph: Graph) -> Graph:
        return graph.having(new for n in graph.nodes for new in loops.get(n) or [inside(n, visit)])

    return prune(visit(graph)) if loops else graph


class _Routing(NamedTuple):
    """How a product's weights are picked from a stack."""

    side: int
    stack: Value
    experts: int
    axes: dict[int, int]
    """For each axis of the weights along which the expert changes, that axis of the indices."""
    gather: Op | None
    """It has the indices. A `ragged_dot` has none."""


def _routing(product: Op, makers: Makers) -> _Routing | None:
    if product.name == "ragged_dot_general":
        stack = product.inputs[1]
        is_plain = tuning.shape_of(product.eqn) and weights.is_matrix(stack)
        return _Routing(1, stack, stack.aval.shape[0], {0: 0}, None) if is_plain else None
    side = int(product.inputs[1].nbytes >= product.inputs[0].nbytes)
    if not weights.is_matrix(operand := product.inputs[side]):
        return None
    found = {axis: _gathers(operand, axis, makers) for axis in range(operand.aval.ndim)}
    picks = {axis: pairs for axis, pairs in found.items() if pairs and operand.aval.shape[axis] > 1}
    gathers = [gather for pairs in picks.values() for gather, _ in pairs]
    if not gathers or any(len({i for _, i in pairs}) > 1 for pairs in picks.values()):
        return None
    main = max(gathers, key=lambda gather: gather.outputs[0].nbytes)
    stack, indices = main.inputs
    experts = stack.aval.shape[_stack_axis(main)]
    if math.prod(operand.aval.shape[axis] for axis in picks) != indices.aval.size:
        return None
    # A few picks are mostly of different experts, and are fetched together.
    if 2 * indices.aval.size <= experts or not all(_is_alike(g, main, makers) for g in gathers):
        return None
    return _Routing(side, stack, experts, {axis: p[0][1] for axis, p in picks.items()}, main)


def _stack_axis(gather: Op) -> int:
    return gather.eqn.params["dimension_numbers"].start_index_map[0]


def _takes_whole_rows(node: Op) -> bool:
    if node.name != "gather":
        return False
    dims, shape = node.eqn.params["dimension_numbers"], node.inputs[0].aval.shape
    row = tuple(1 if axis in dims.start_index_map else n for axis, n in enumerate(shape))
    is_plain = len(dims.start_index_map) == 1 and not dims.operand_batching_dims
    return is_plain and len(shape) > 1 and tuple(node.eqn.params["slice_sizes"]) == row


def _alignment(node: Node | None, axis: int) -> Alignment | None:
    """How a node works row by row along an axis of its one result."""
    if not isinstance(node, Op) or len(node.outputs) > 1:
        return None
    return next((a for a in operations.alignments(node.eqn) if a[-1] == axis), None)


def _gathers(
    value: Value, axis: int, makers: Makers, depth: int = _DEEPEST
) -> list[tuple[Op, int]] | None:
    """The gathers whose picks lie along an axis of a value, each with that axis of its indices.

    None if anything else changes along it.
    """
    node = makers.get(value)
    alignment = _alignment(node, axis)
    if not (isinstance(node, Op) and alignment and depth):
        return None
    if _takes_whole_rows(node):
        return None if alignment[1] is None else [(node, alignment[1])]
    found = list[tuple[Op, int]]()
    for operand, own in zip(node.inputs, alignment, strict=False):
        more = [] if own is None else _gathers(operand, own, makers, depth - 1)
        if more is None:
            return None
        found += (pair for pair in more if pair not in found)
    return found


def _is_alike(gather: Op, other: Op, makers: Makers) -> bool:
    """Whether two gathers pick the same rows, as of the weights and of their scales."""

    def key(value: Value, depth: int) -> Hashable:
        node = makers.get(value)
        if value.literal is not None:
            return fingerprint.of_constant(value.literal, value.aval)
        if not (depth and isinstance(node, Op) and len(node.outputs) == 1):
            return value
        return fingerprint.of_operation(node.eqn), *(key(v, depth - 1) for v in node.inputs)

    def picks(g: Op) -> Hashable:
        return g.eqn.params["mode"], g.inputs[0].aval.shape[_stack_axis(g)], key(g.inputs[1], 6)

    return picks(gather) == picks(other)


class _Writer:
    """The nodes in place of one product.

    Axes go by labels: the number of an axis of the weights, or -1 less that of the other operand's.
    """

    def __init__(self, product: Op, routing: _Routing, makers: Makers) -> None:
        self._product, self._routing, self._makers = product, routing, makers
        self._nodes: list[Node] = []
        self._like: dict[str, Any] = {
            name: getattr(product, name) for name in ("source", "tags", "site", "reason", "obeyed")
        }
        params, side = product.eqn.params, routing.side
        self._x, self._w = product.inputs[1 - side], product.inputs[side]
        if routing.gather:
            self._contracted, self._batch = params["dimension_numbers"]
        else:
            self._contracted = params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0]
            self._batch = (0,), (0,)
        theirs, own = ((*self._contracted[i], *self._batch[i]) for i in (1 - side, side))
        shared = dict(zip(theirs, own, strict=True))
        self._x_labels = [shared.get(axis, -1 - axis) for axis in range(self._x.aval.ndim)]
        self._sizes = dict(enumerate(self._w.aval.shape))
        self._sizes |= dict(zip(self._x_labels, self._x.aval.shape, strict=True))
        free = [
            [i for i in labels if i not in own]
            for labels in (self._x_labels, range(self._w.aval.ndim))
        ]
        self._summed = [i for i in self._contracted[side] if i in routing.axes]
        self._labels = [*self._summed, *self._batch[side], *free[1 - side], *free[side]]
        """Those of the loop's result. A sum over a token's experts is left until the end."""
        dtype = product.outputs[0].aval.dtype
        is_narrow = self._summed and jnp.issubdtype(dtype, np.floating) and dtype.itemsize < 4
        self._dtype = np.dtype(np.float32) if is_narrow else dtype

    def _add(self, function: Callable[..., Array], *inputs: Value) -> Value:
        made = rows.nodes_of(function, inputs, self._product)
        self._nodes += made
        return made[-1].outputs[0] if made else inputs[0]

    def _body(self, write: Callable[[], Value], params: Sequence[Value] = ()) -> Graph:
        outer, self._nodes = self._nodes, []
        results = (write(),)
        nodes, self._nodes = self._nodes, outer
        return Graph(params=(*params,), nodes=(*nodes,), results=results)

    def nodes(self, speeds: Speeds) -> list[Node]:
        gather, experts = self._routing.gather, self._routing.experts
        ids, output = self._ids(), self._product.outputs[0]
        if gather and gather.eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            start = self._times(None)
        else:
            start = self._add(
                lambda: jnp.zeros([self._sizes[i] for i in self._labels], self._dtype)
            )
        picks, every = ids.aval.size, np.arange(experts, dtype=np.int32)
        used = self._add(lambda ids: jnp.isin(every, ids), ids)
        order = self._add(lambda used: jnp.argsort(~used).astype(np.int32), used)
        carry, index = Value(start.aval), Value(jax.core.ShapedArray((), np.int32))
        # To ask whether an expert is used takes a crossing, and keeps it from arriving early.
        saved = (1 - 1 / experts) ** picks * self._routing.stack.nbytes / experts / speeds.link

        def trip() -> Value:
            e = self._add(rows.take_row, order, index) if picks < experts else index

            def update() -> Value:
                return self._add(self._kept_where_chosen, ids, e, self._times(e), carry)

            if saved < speeds.latency and picks >= experts:
                return update()
            is_used = self._add(lambda used, e: used[e].astype(np.int32), used, e)
            arms, result = (self._body(lambda: carry), self._body(update)), Value(carry.aval)
            self._nodes.append(
                Branch(inputs=(is_used,), outputs=(result,), graphs=arms, **self._like)
            )
            return result

        body, end = self._body(trip, [carry, index]), Value(carry.aval)
        length = min(picks, experts)
        loop = Loop(inputs=(start,), outputs=(end,), graphs=(body,), length=length, **self._like)
        self._nodes.append(loop)
        self._add(lambda y: y.sum([*range(len(self._summed))]).astype(output.aval.dtype), end)
        *nodes, last = self._nodes
        return [*nodes, last.replace(outputs=(output,))]

    def _ids(self) -> Value:
        """The expert for each pick. One that is out of range stands for none."""
        gather, last = self._routing.gather, self._routing.experts - 1
        if gather is None:
            count = self._x.aval.shape[0]
            return self._add(lambda sizes: calls.groups_of(count, sizes), self._product.inputs[2])
        is_clipped = gather.eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP

        def ids(indices: Array) -> Array:
            sizes = [indices.shape[i] for i in sorted(self._routing.axes.values())]
            flat = indices.reshape(sizes).astype(np.int32)
            return flat.clip(0, last) if is_clipped else flat

        return self._add(ids, gather.inputs[1])

    def _spread(self, x: Array, labels: Sequence[int]) -> Array:
        """An array with the axes of the loop's result."""
        places = [self._labels.index(label) for label in labels]
        x = x.transpose(np.argsort(places).tolist())
        return lax.broadcast_in_dim(x, [self._sizes[i] for i in self._labels], sorted(places))

    def _kept_where_chosen(self, ids: Array, e: Array, new: Array, old: Array) -> Array:
        axes = self._routing.axes
        return lax.select(self._spread(ids == e, sorted(axes, key=axes.__getitem__)), new, old)

    def _times(self, e: Value | None) -> Value:
        """Every token times one expert, or with None times what a gather has for no expert."""
        axes, side, labels = self._routing.axes, self._routing.side, self._x_labels
        kept = [i for i in range(self._w.aval.ndim) if i not in axes]
        contracted, batch = (
            [i for i in pair[side] if i in kept] for pair in (self._contracted, self._batch)
        )
        dims = [
            ([*map(labels.index, some)], [*map(kept.index, some)]) for some in (contracted, batch)
        ]
        free = [i for i in (*labels, *kept) if i not in (*contracted, *batch)]
        precision = self._product.eqn.params["precision"]
        if isinstance(precision, tuple) and not side:
            precision = precision[::-1]

        def times(x: Array, w: Array) -> Array:
            y = lax.dot_general(
                x, lax.squeeze(w, [*axes]), (dims[0], dims[1]), precision, self._dtype
            )
            return self._spread(y, [*batch, *free])

        part = _Part(self._makers, self._add, self._nodes, e)
        w = part.picked(self._w, (*axes,)) if self._routing.gather else part.row(self._w, 0)
        return self._add(times, self._x, w)


class _Part:
    """Makes values again for one expert, with 1 along the axes on which the expert changes."""

    def __init__(
        self, makers: Makers, add: Callable[..., Value], nodes: list[Node], e: Value | None
    ) -> None:
        self._makers, self._add, self._nodes, self._e = makers, add, nodes, e
        self.picked, self.row = functools.cache(self._picked), functools.cache(self._row)

    def _picked(self, value: Value, axes: tuple[int, ...]) -> Value:
        node = self._makers.get(value)
        if not (axes and isinstance(node, Op)):
            return value
        if _takes_whole_rows(node):
            shape = [1 if axis in axes else n for axis, n in enumerate(value.aval.shape)]
            if self._e is None:
                filling = node.eqn.params["fill_value"]
                return self._add(lambda: lax.full(shape, filling, value.aval.dtype))
            return self._add(
                lambda x: x.reshape(shape), self.row(node.inputs[0], _stack_axis(node))
            )
        alignments = [_alignment(node, axis) or () for axis in axes]
        own = [tuple(a[i] for a in alignments if a[i] is not None) for i in range(len(node.inputs))]
        inputs = [*map(self.picked, node.inputs, own)]
        for alignment in alignments:
            node = rows.on_part(node, alignment, inputs, 1)
        self._nodes.append(node)
        return node.outputs[0]

    def _row(self, value: Value, axis: int, depth: int = _DEEPEST) -> Value:
        """An expert's row of a stack, taken before whatever light work was done on the stack."""
        node = self._makers.get(value)
        alignment = (
            _alignment(node, axis) if depth and node and node.kind is not Kind.SWEEP else None
        )
        if not (isinstance(node, Op) and alignment):
            return self._add(lambda x, e: _take(x, e, axis), value, self._e)
        pairs = zip(node.inputs, alignment, strict=False)
        inputs = [v if own is None else self.row(v, own, depth - 1) for v, own in pairs]
        self._nodes.append(part := rows.on_part(node, alignment, inputs, 1))
        return part.outputs[0]


def _take(x: Array, i: Array, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(x, i, 1, axis, allow_negative_indices=False)
