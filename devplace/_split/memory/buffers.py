"""Which large arrays live on the same side, at home or on the CPU, and which work goes with them.

    g = h.T @ d                       # A product, which runs at home.
    m2 = 0.9 * m + 0.1 * g            # Light work that leads to no product runs where its arrays
    w2 = w - m2                       # live. So g, m, m2, w and w2 are one *buffer*.

A *lazy* value is made afresh for each reader, on that reader's side. Views and casts of weights
are lazy, so a layer's row is taken where the stack is, and the cast is done after the crossing.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, TypeGuard

from devplace._core import avals, operations, sites
from devplace._core.operations import Kind
from devplace._core.sites import HOST
from devplace._core.survey import Trait
from devplace._split.graph import Graph, Loop, Node, Op, RowOp, Send, Value
from devplace._split.place.whereabouts import Whereabouts, is_view
from devplace._split.tile.loops import Tiles
from devplace._split.walks import joins, upstream, walk

_LONGEST_CHAIN = 8
"""The most operations that a lazy value takes, since each reader repeats them."""


class Sizes(NamedTuple):
    large: int
    """The size from which the planner manages an array."""
    huge: float
    """The size above which home should not hold an array whole."""


class Buffers:
    """`streamed` and `terms` are as `pins.py` gives them, and `donated` and `homing` as in `Call`.

    With `moves_fetches`, the user's fetches are lazy too, so they happen where they are read.
    """

    def __init__(
        self,
        graph: Graph,
        kept: Whereabouts,
        sizes: Sizes,
        streamed: Collection[Value],
        terms: Collection[Value],
        donated: Collection[int] = (),
        homing: Collection[int] = (),
        moves_fetches: bool = False,
    ) -> None:
        self.graph, self.kept, nodes = graph, kept, [*walk(graph.nodes)]
        self._parents: dict[Value, Value] = {}
        self.huge = sizes.huge
        self.managed = self._managed(sizes.large)
        """The large values that are at home or on the CPU."""
        self.stored = [v for v in (*graph.params, *graph.free) if v in self.managed]
        """Those of them that are arguments or tables."""
        self.lazy: dict[Value, Node] = {}
        self.bound: dict[Node, Value] = {}
        """The light nodes that may run where a value's buffer lives, each with that value."""
        self.forced: set[Node] = set()
        """Those of them that must: updates in place, and work on huge weights."""
        self.sent = {v for node in nodes if isinstance(node, Send) for v in node.outputs}
        made = (v for node in nodes if node.kind is not Kind.VIEW for v in node.outputs)
        on_cpu = {v for v in made if kept[v].is_local_cpu} - {graph.results[i] for i in homing}
        placed = self.sent | on_cpu
        self.results = [v for v in graph.results if v in self.managed and v not in placed]
        """The results that no annotation has placed."""

        fetches = (n for n in nodes if moves_fetches and n.site == kept.home and kept.is_fetch(n))
        self._fetched = {n.outputs[0] for n in fetches if n.inputs[0] in self.managed}
        self._fetched |= self.sent.intersection(terms)  # These only retrace a fetch.
        hot = self._hot(nodes)
        self._find_lazy(nodes, hot)
        for node in nodes:
            for values in joins(node):
                self._join(v for v in values if v not in self.lazy)
        self._bind(nodes, hot, terms, sizes.huge)
        self.successors = self._pair([graph.params[i] for i in donated])
        """For each result that takes an argument's place in the next call, that argument."""
        handed_on = (v for node in nodes if node.bodies for v in node.outputs if kept[v].is_cpu)
        self.pinned = {self.of(v) for v in (*streamed, *terms, *handed_on) if v in self.managed}
        """The buffers that annotations keep on the CPU."""

    def of(self, value: Value) -> Value:
        """The value that stands for a buffer."""
        parents = self._parents
        while value in parents:
            parents[value] = parents.get(parents[value], parents[value])
            value = parents[value]
        return value

    def keep_only(self, values: Iterable[Value]) -> None:
        """Stop managing all but the buffers of some values."""
        buffers = set(map(self.of, values))
        self.managed, self.results = {v for v in self.managed if self.of(v) in buffers}, []
        self.bound = {node: v for node, v in self.bound.items() if v in self.managed}
        lazy, self.lazy = self.lazy, {}
        for value, node in lazy.items():
            if node.kind is Kind.FILL or any(
                v in self.managed or v in self.lazy for v in node.inputs
            ):
                self.lazy[value] = node

    def _join(self, values: Iterable[Value]) -> None:
        roots = list(dict.fromkeys(self.of(v) for v in values if v in self.managed))
        self._parents.update(dict.fromkeys(roots[1:], *roots[:1]))

    def _is_movable(self, node: Node) -> TypeGuard[Op]:
        """Whether a node is light work that no annotation holds where it is."""
        if not (isinstance(node, Op) and node.is_light) or Trait.MESHED in node.contents.traits:
            return False
        if isinstance(node, RowOp) or (node.inputs and is_view(node, self.kept[node.inputs[0]])):
            return True
        return node.site == self.kept.home and node.is_unpinned

    def _managed(self, large: int) -> set[Value]:
        def is_managed(value: Value) -> bool:
            is_plain = avals.is_numpy(value.aval) and not avals.is_meshed(value.aval)
            is_large = is_plain and value.literal is None and value.nbytes >= large
            return is_large and self.kept[value] in places

        places = {self.kept.home, sites.beside_host(), HOST}
        managed = {*filter(is_managed, (*self.kept, *self.graph.free))}
        for loop in (node for node in walk(self.graph.nodes) if isinstance(node, Loop)):
            for carry, output in zip(loop.carries, loop.outputs, strict=True):
                (managed.add if output in managed else managed.discard)(carry)
        # A loop over tiles is one operation, as far as all but its huge arrays are concerned.
        for loop in (node for node in walk(self.graph.nodes) if isinstance(node, Tiles)):
            inner = (v for node in walk(loop.body.nodes) for v in _own_values(node))
            managed -= {v for v in (*loop.carries, *inner) if v.nbytes <= self.huge}
        return managed

    def _hot(self, nodes: Sequence[Node]) -> set[Value]:
        """The values that lead, as large arrays, to work that must run at home."""
        work = (n for n in nodes if not (n.bodies or isinstance(n, Send) or n.site.is_cpu))
        read = {v for node in work if not self._is_movable(node) for v in node.inputs}

        def through(node: Node) -> set[Value]:
            return self.managed.intersection(node.inputs if self._is_movable(node) else ())

        return self.managed & upstream(self.graph, self.managed & read, through)

    def _find_lazy(self, nodes: Sequence[Node], hot: set[Value]) -> None:
        made_there = (n for n in nodes if n.site.is_cpu and not n.bodies)
        depth = dict.fromkeys([*self.stored, *(v for n in made_there for v in n.outputs)], 0)
        handed_on = {v for node in nodes if node.bodies for v in node.outputs}
        handed_on.update(v for node in nodes if isinstance(node, Loop) for v in node.carries)
        for node in nodes:
            operands = [v for v in node.inputs if v in self.managed]
            chain = 1 + max((depth.get(v, _LONGEST_CHAIN) for v in operands), default=0)
            if not self._fetched.isdisjoint(node.outputs):
                is_lazy, chain = True, 0
            elif not self._is_movable(node):
                continue
            elif node.kind is Kind.VIEW and operands:
                whole = node.inputs[0]
                is_part = node.outputs[0].nbytes < whole.nbytes
                is_lazy = whole in depth or whole in self.lazy or self.kept[whole].is_cpu
                is_lazy |= whole in handed_on and is_part
                chain = depth.get(whole, _LONGEST_CHAIN)
            elif self.managed.isdisjoint(node.outputs) or node.is_update:
                continue
            elif node.kind is Kind.FILL:
                is_lazy = True
            else:
                is_lazy = bool(operands and chain < _LONGEST_CHAIN and hot & {*node.outputs})
            if is_lazy:
                self.lazy.update(dict.fromkeys(node.outputs, node))
                if chain < _LONGEST_CHAIN and operands:
                    depth.update(dict.fromkeys(node.outputs, chain))
                if node.kind is not Kind.FILL:
                    self._join([*operands[:1], *node.outputs])

    def _bind(
        self, nodes: Sequence[Node], hot: set[Value], terms: Collection[Value], huge: float
    ) -> None:
        """Bind updates in place, work on huge weights, and what leads from state to state."""
        cold: dict[Value, list[tuple[Node, list[Value]]]] = defaultdict(list)
        stored = set(map(self.of, self.stored))
        state = [*self.stored, *self.results]
        # An activation is not state, even if a gradient is summed from it.
        active = set(map(self.of, hot)) - set(map(self.of, state))
        activations = {v for v in self.managed if self.of(v) in active} | self._fetched
        # Nor is a row of a stack that the program made, so work never follows its own history.
        rows = {v for v, n in self.lazy.items() if n.kind is Kind.VIEW and self.of(v) not in stored}
        for node in filter(self._is_movable, nodes):
            if self.lazy.keys() & node.outputs:
                continue
            written = max((avals.size(v.aval) for v in node.outputs), default=0)
            # A smaller operand, such as the row that goes into a stack, is only brought over.
            kin = [v for v in node.inputs if v in self.managed and avals.size(v.aval) >= written]
            kin += [v for v in node.outputs if v in self.managed]
            is_update = node.name in operations.UPDATES and node.outputs[0] in self.managed
            is_huge = any(v.nbytes > huge for v in kin)
            if is_update or (is_huge and (node.kind is Kind.VIEW or self._is_stored(kin))):
                self._join(kin[:1] + kin[-1:] if is_update else kin)
                self.bound[node] = kin[-1]
                self.forced.add(node)
            elif kin and all(v in terms for v in kin):
                self._join(kin)
                self.bound[node] = kin[-1]
            elif hot.isdisjoint(node.outputs) and activations.isdisjoint(kin):
                kin = [v for v in kin if v not in rows]
                for value in kin:
                    cold[value].append((node, kin))
        members: dict[Value, list[Value]] = defaultdict(list)
        for value in cold:
            members[self.of(value)].append(value)
        buffer = {value: root for root, values in members.items() for value in values}
        todo = [*map(self.of, state)]
        while todo:
            for value in members.pop(todo.pop(), ()):
                for reader, kin in cold[value]:
                    self.bound[reader] = kin[-1]
                    self._join(kin)
                    todo += [buffer[v] for v in kin]

    def _is_stored(self, values: Iterable[Value]) -> bool:
        """Whether one of some values shares its buffer with an argument or a table."""
        return not set(map(self.of, values)).isdisjoint(map(self.of, self.stored))

    def _pair(self, donated: list[Value]) -> dict[Value, Value]:
        """A result succeeds an argument of its type: one of its buffer, or a donated one."""
        pairs, waiting = dict[Value, Value](), defaultdict[object, list[Value]](list)
        for value in filter(self.managed.__contains__, self.graph.params[::-1]):
            waiting[self.of(value), value.aval.shape, value.aval.dtype].append(value)
        for value in self.results:
            if free := waiting[self.of(value), value.aval.shape, value.aval.dtype]:
                pairs[value] = free.pop()
        taken = set(pairs.values())
        for value in donated[::-1]:
            if value in self.managed and value not in taken:
                waiting[value.aval.shape, value.aval.dtype].append(value)
        for value in self.results:
            if value not in pairs and (free := waiting[value.aval.shape, value.aval.dtype]):
                pairs[value] = free.pop()
                self._join([value, pairs[value]])
        return pairs


def _own_values(node: Node) -> tuple[Value, ...]:
    return (*node.outputs, *(v for body in node.bodies for v in body.params))
