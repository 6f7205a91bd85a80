"""The analysis of rows: the ways in which each node can be done in slices.

An operation has the alignments and reductions that the table gives it, and those of `positions`
and `windows`. A loop or a branch has a way if one cut of its arrays is consistent through its body:

    for w in ws: h = tanh(h @ w)         # By the rows of h. Its columns meet in the product.
    for w in ws: h = h - h.mean(0)       # Not by rows, since each trip needs a sum of them all.
"""

import collections
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from devplace._core import avals, liveness, operations
from devplace._core.operations import Kind
from devplace._split.graph import Branch, Loop, Node, Op, Role, Value, variables
from devplace._split.tile import positions, windows
from devplace._split.tile.cuts import INTO, SAME, Cut, Shape, Way, operands_of
from devplace._split.walks import joins, walk


class Ways:
    """The ways of some nodes, and of those inside them."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._known: dict[Node, list[Way]] = {}
        self._factors: dict[int, dict[tuple[int, int], None]] = collections.defaultdict(dict)
        """For each size of axis, the lengths and inner factors that reshapes reveal in it."""
        self.zeros = set[Value]()
        shapes = dict[tuple[Shape, Shape], None]()
        for node in walk(nodes):
            if isinstance(node, Op) and node.name == "reshape" and is_plain(node):
                old, new = node.inputs[0].aval.shape, node.outputs[0].aval.shape
                shapes |= {(old, new): None, (new, old): None}
            if isinstance(node, Op) and node.name == "broadcast_in_dim":
                self.zeros.update(node.outputs if self.is_zero(node.inputs[0]) else ())
        for old, new in [*shapes] * 2:  # The second round follows a reshape of a reshape.
            for cut in filter(None, (cut.reshaped(old, new) for cut in self._all_cuts(old))):
                self._factors[new[cut.axis]][cut.length, cut.inner] = None

    def is_zero(self, value: Value) -> bool:
        return value in self.zeros or (value.literal is not None and not value.literal.any())

    def _cuts_of(self, shape: Shape, axis: int) -> list[Cut]:
        factors = {(shape[axis], 1): None} | self._factors.get(shape[axis], {})
        return [Cut(axis, length, inner) for length, inner in factors if length > 1]

    def _all_cuts(self, shape: Shape) -> list[Cut]:
        return [cut for axis in range(len(shape)) for cut in self._cuts_of(shape, axis)]

    def of(self, node: Node) -> list[Way]:
        if node not in self._known:
            if not is_plain(node):
                self._known[node] = []
            elif isinstance(node, Op):
                by_position = positions.ways(node, self._cuts_of)
                self._known[node] = [*self._of_op(node), *by_position, *windows.ways(node)]
            else:
                self._known[node] = [*self._of_control(node)]
        return self._known[node]

    def to(self, node: Node, value: Value, cut: Cut) -> Way | None:
        """The way that gives one of a node's results in these tiles."""
        at = node.outputs.index(value)
        return next((way for way in self.of(node) if way.results[at] == cut), None)

    def _of_op(self, node: Op) -> Iterator[Way]:
        shapes = [v.aval.shape for v in (*node.inputs, *node.outputs)]
        if node.name == "reshape":
            for cut in self._all_cuts(shapes[1]) if node.eqn.params["dimensions"] is None else ():
                if source := cut.reshaped(shapes[1], shapes[0]):
                    yield Way(node, cut.length, (source,), (cut,))
            return
        join, count = INTO if node.is_update else node.operation.joins, len(node.inputs)
        for alignment in (*operations.alignments(node.eqn), *operations.reductions(node.eqn)):
            shape, axis = next(p for p in zip(shapes, alignment, strict=True) if p[1] is not None)
            for cut in self._cuts_of(shape, axis or 0):
                cuts = [None if at is None else cut._replace(axis=at) for at in alignment]
                yield Way(node, cut.length, (*cuts[:count],), (*(c or join for c in cuts[count:]),))

    def _of_control(self, node: Node) -> Iterator[Way]:
        """Each cut of the largest result, and of the largest operand, is followed through it."""
        found, spreader = set[object](), _Spreader(self, node)
        for values in filter(None, (node.outputs, variables(operands_of(node)))):
            seed = max(values, key=lambda value: value.nbytes)
            for cut in self._all_cuts(seed.aval.shape):
                way = spreader.way(seed, cut)
                if way and (way.operands, way.results) not in found:
                    found.add((way.operands, way.results))
                    yield way


def is_plain(node: Node) -> bool:
    """Whether a node only computes, and on arrays that can be sliced."""
    if not isinstance(node, Op | Loop | Branch) or node.effects:
        return False
    if not all(map(is_plain, (inner for body in node.bodies for inner in body.nodes))):
        return False
    if isinstance(node, Op) and not node.operation.repeatable:
        return False
    return all(map(_can_be_sliced, (*node.inputs, *node.outputs)))


def _can_be_sliced(value: Value) -> bool:
    aval = value.aval
    is_ordinary = (avals.is_numpy(aval) or avals.is_key(aval)) and not avals.is_meshed(aval)
    return is_ordinary and all(isinstance(n, int) and 0 < n < 2**31 for n in aval.shape)


class _Conflict(Exception):
    """The rows meet, or a value would have to be cut in two ways."""


class _Spreader:
    """Follows one cut through a loop or a branch, with and against the flow of its values."""

    def __init__(self, ways: Ways, control: Node) -> None:
        self._ways, self._control, self._nodes = ways, control, [*walk([control])]
        self._touching: dict[Value, list[tuple[Node, int]]] = collections.defaultdict(list)
        self._alike: dict[Value, list[Value]] = collections.defaultdict(list)
        """The values that control flow hands on in one place."""
        for node in self._nodes:
            for values in joins(node):
                for value in values:
                    self._alike[value] += values
            for at, value in enumerate(() if node.bodies else (*node.inputs, *node.outputs)):
                self._touching[value].append((node, at))

    def way(self, seed: Value, cut: Cut) -> Way | None:
        try:
            cuts, chosen = self._spread(seed, cut)
            shares = self._shares(chosen)
        except _Conflict:
            return None
        operands = map(cuts.get, operands_of(self._control))
        results = (cuts.get(v) or ("add" if v in shares else SAME) for v in self._control.outputs)
        return Way(self._control, cut.length, (*operands,), (*results,), inside=chosen)

    def _spread(self, seed: Value, first: Cut) -> tuple[dict[Value, Cut | None], dict[Node, Way]]:
        cuts, chosen = dict[Value, Cut | None](), dict[Node, Way]()
        todo: list[tuple[Value, Cut | None]] = [(seed, first)]
        while todo:
            value, cut = todo.pop()
            is_new = value not in cuts
            if cuts.setdefault(value, cut) != cut:
                raise _Conflict
            if not (is_new and cut):
                continue
            todo += [(other, cut) for other in self._alike.get(value, ())]
            for node, at in self._touching.get(value, ()):
                if node in chosen:
                    continue
                fitting = (w for w in self._ways.of(node) if (*w.operands, *w.results)[at] == cut)
                if not (way := next((way for way in fitting if not way.shifts), None)):
                    raise _Conflict
                chosen[node] = way
                todo += [*zip(node.inputs, way.operands, strict=True), *way.cuts().items()]
                todo += [(value, None) for value in way.shares()]
        return cuts, chosen

    def _shares(self, chosen: dict[Node, Way]) -> set[Value]:
        """The values that are a tile's share of a sum over all rows, such as a weight's gradient.

        That holds through linear work only, and only if whatever else is added to them is zero.
        """
        sums = {node for node, way in chosen.items() if way.shares() and not _is_test(node)}
        for node in sums:
            if chosen[node].results != ("add",) and node.contents.primitives != {"scatter-add"}:
                raise _Conflict

        def following(value: Value) -> list[Value]:
            readers = (node for node, at in self._touching.get(value, ()) if at < len(node.inputs))
            return [*(v for node in readers for v in node.outputs), *handed_to.get(value, ())]

        handed_to: dict[Value, list[Value]] = collections.defaultdict(list)
        addends: dict[Value, Sequence[Value]] = {}
        for node in self._nodes:
            for output, *given in joins(node):
                received = [output, given.pop()] if isinstance(node, Loop) else [output]
                addends[output] = given
                for value in given:
                    handed_to[value] += received
        shares = set(liveness.reachable((v for node in sums for v in node.outputs), following))
        for node in self._nodes:
            if isinstance(node, Branch) and not shares.isdisjoint(node.inputs):
                raise _Conflict
            if isinstance(node, Op) and not shares.isdisjoint(node.outputs):
                terms = node.inputs[: node.is_update] if node in sums else _terms(node, shares)
                if node in chosen and node not in sums:
                    raise _Conflict
                if sum(v in shares for v in terms) != sum(v in shares for v in node.inputs):
                    raise _Conflict
                addends[node.outputs[0]] = terms
        terms_of_shares = (v for share in shares for v in addends.get(share, ()))
        if not all(v in shares or self._ways.is_zero(v) for v in terms_of_shares):
            raise _Conflict
        return shares


def _is_test(node: Node) -> bool:
    """A `while_loop` under `vmap` runs until all rows are done, and a tile's until its own are."""
    return isinstance(node, Op) and node.name == "reduce_or" and node.role is Role.BOOKKEEPING


def _terms(node: Op, shares: set[Value]) -> Sequence[Value]:
    """The operands in which an operation is linear, all together."""
    if not jax.dtypes.issubdtype(node.outputs[0].aval.dtype, np.inexact):
        return ()
    if node.name in ("add", "add_any", "sub", "concatenate", "stack", "pad"):
        return node.inputs
    if node.name in ("dynamic_update_slice", "put_row"):
        return node.inputs[:2]
    if node.name in ("mul", "dot_general"):
        return [v for v in node.inputs if v in shares][:1]
    is_linear = node.name in (
        "broadcast_in_dim",
        "convert_element_type",
        "div",
        "neg",
        "reduce_sum",
    )
    return (
        node.inputs[:1] if is_linear or (node.kind is Kind.VIEW and node.name != "gather") else ()
    )
