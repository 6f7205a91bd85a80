"""Which large arrays live on the same side, at home or on the CPU, and which work goes with them.

    g = h.T @ d                       # A product, which always runs at home.
    m2 = 0.9 * m + 0.1 * g            # Light work that leads to no product runs where its arrays
    w2 = w - m2                       # live. So g, m, m2, w and w2 are one *family*.

A *lazy* value is made afresh for each reader, on that reader's side. Views and casts of weights
are lazy, so a layer's row is taken where the stack is, and the cast is done after the crossing.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import TypeGuard

from devplace._core import avals, operations
from devplace._core.operations import Kind
from devplace._core.sites import Site
from devplace._split.graph import Graph, Loop, Node, Op, Reason, Send, Value, variables
from devplace._split.place.follow import Found
from devplace._split.walks import joins, upstream, walk

_LONGEST_CHAIN = 8
"""The most operations that a lazy value takes, since each reader repeats them."""


def is_light(node: Node) -> TypeGuard[Op]:
    """Whether a node is unannotated light work, which may run on either side."""
    if not isinstance(node, Op) or node.reason is not Reason.HOME or node.effects:
        return False
    return node.contents.primitives <= operations.LIGHT


class Families:
    """Arrays are managed from the size `large` on, and home should not hold a `huge` one whole."""

    def __init__(
        self,
        graph: Graph,
        found: Found,
        home: Site,
        donated: Collection[int],
        large: int,
        huge: int,
    ) -> None:
        self.graph, nodes = graph, [*walk(graph.nodes)]
        self.tables = [v for v in graph.free if v.table is not None and _is_plain(v, large)]
        given = [v for v in graph.params if _is_plain(v, large)]
        self.managed = {*given, *self.tables}
        """The large values that no annotation has placed."""
        self._manage(nodes, home, large)
        self._parents: dict[Value, Value] = {}
        self.lazy: dict[Value, Op] = {}
        self.bound: dict[Node, Value] = {}
        """The light nodes that run where a value's family lives, each with that value."""
        self.results = [v for v in graph.results if v in self.managed and not found[v].pull]

        hot = self._hot(nodes)
        self._find_lazy(nodes, hot, {*given, *self.tables})
        for node in nodes:
            for values in joins(node):
                self._join(v for v in values if v not in self.lazy)
        self._bind(nodes, hot, [*given, *self.tables, *self.results], huge)
        self.successors = self._pair(given, [graph.params[i] for i in donated])
        """For each result that takes an argument's place in the next call, that argument."""

    def of(self, value: Value) -> Value:
        """The value that stands for a family."""
        parents = self._parents
        while value in parents:
            parents[value] = parents.get(parents[value], parents[value])
            value = parents[value]
        return value

    def _join(self, values: Iterable[Value]) -> None:
        roots = list(dict.fromkeys(self.of(v) for v in values if v in self.managed))
        self._parents.update(dict.fromkeys(roots[1:], *roots[:1]))

    def _manage(self, nodes: Sequence[Node], home: Site, large: int) -> None:
        made = (n for n in nodes if n.site == home and isinstance(n, Op))
        self.managed.update(v for node in made for v in node.outputs if _is_plain(v, large))
        # What control flow hands on is managed unless an annotation placed a body's result.
        handed_on = []
        for node in (node for node in nodes if node.site == home):
            for output, *others in joins(node):
                own = (output, others[-1]) if isinstance(node, Loop) else (output,)
                self.managed.update(own if _is_plain(output, large) else ())
                handed_on.append((own, others[: len(node.bodies)]))
        for own, results in reversed(handed_on):
            if not self.managed.issuperset(variables(results)):
                self.managed.difference_update(own)

    def _hot(self, nodes: Sequence[Node]) -> set[Value]:
        """The values that lead, as large arrays, to work that must run at home."""
        heavy = (n for n in nodes if not (n.bodies or is_light(n) or isinstance(n, Send)))

        def through(node: Node) -> set[Value]:
            return self.managed.intersection(node.inputs if is_light(node) else ())

        read = self.managed.intersection(v for node in heavy for v in node.inputs)
        return self.managed & upstream(self.graph, read, through)

    def _find_lazy(self, nodes: Sequence[Node], hot: set[Value], stored: set[Value]) -> None:
        depth = dict.fromkeys(stored, 0)
        handed_on = {v for node in nodes for values in joins(node) for v in values[:1]}
        handed_on.update(v for node in nodes if isinstance(node, Loop) for v in node.carries)
        for node in filter(is_light, nodes):
            operands = [v for v in node.inputs if v in self.managed]
            chain = 1 + max((depth.get(v, _LONGEST_CHAIN) for v in operands), default=0)
            if node.kind is Kind.VIEW and operands:
                whole = node.inputs[0]
                is_part = node.outputs[0].nbytes < whole.nbytes
                is_lazy = whole in depth or whole in self.lazy or (whole in handed_on and is_part)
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

    def _bind(self, nodes: Sequence[Node], hot: set[Value], state: list[Value], huge: int) -> None:
        """Bind updates in place, work on huge arrays, and what leads from state to state."""
        cold: dict[Value, list[tuple[Node, list[Value]]]] = defaultdict(list)
        # An activation is not state, even if a gradient is summed from it.
        active = {self.of(v) for v in hot} - {self.of(v) for v in state}
        activations = {v for v in self.managed if self.of(v) in active}
        for node in filter(is_light, nodes):
            if self.lazy.keys() & node.outputs:
                continue
            written = max((avals.size(v.aval) for v in node.outputs), default=0)
            # A smaller operand, such as the row that goes into a stack, is only brought over.
            kin = [v for v in node.inputs if v in self.managed and avals.size(v.aval) >= written]
            kin += [v for v in node.outputs if v in self.managed]
            is_update = node.name in operations.UPDATES and node.outputs[0] in self.managed
            if is_update or any(v.nbytes > huge for v in kin):
                self._join(kin[:1] + kin[-1:] if is_update else kin)
                self.bound[node] = kin[-1]
            elif hot.isdisjoint(node.outputs) and activations.isdisjoint(kin):
                for value in kin:
                    cold[value].append((node, kin))
        members: dict[Value, list[Value]] = defaultdict(list)
        for value in cold:
            members[self.of(value)].append(value)
        family = {value: root for root, values in members.items() for value in values}
        todo = [self.of(value) for value in state]
        while todo:
            for value in members.pop(todo.pop(), ()):
                for reader, kin in cold[value]:
                    self.bound[reader] = kin[-1]
                    self._join(kin)
                    todo += [family[v] for v in kin]

    def _pair(self, given: list[Value], donated: list[Value]) -> dict[Value, Value]:
        """A result succeeds an argument of its type: one of its family, or a donated one."""
        pairs, waiting = dict[Value, Value](), defaultdict[object, list[Value]](list)
        for value in given[::-1]:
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


def _is_plain(value: Value, large: int) -> bool:
    return avals.is_numpy(value.aval) and value.literal is None and value.nbytes >= large
