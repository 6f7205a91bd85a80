"""Apply the chooser's answer to the splitter's graph.

    forward loop:  y = tanh(x); ys[i] = y; zs[i] = 1 - y
    backward loop: g * zs[i]        becomes        g * (1 - ys[i])        # `zs` is now dead code.

`Remaker` prices the values that each graph reads, asks the chooser, and points the readers at what
it chose: a value that was kept, one that was parked, or one that is made again. A subclass only
says which values are in question, and what may be repeated. There are two: `refetch.py` for
streamed weights, and `budget/thinning.py` for activations.
"""

import copy
from collections.abc import Mapping

from devplace._core import sites
from devplace._keep.chooser import LAST_RESORT, Cost, Options, Step, Way, choose
from devplace._split.fetched import PATIENCE, are_few
from devplace._split.graph import Branch, Control, Graph, Loop, Node, Send, Value
from devplace._split.place.follow import Found, is_fetch
from devplace._split.place.origins import Instance, Origins, Path
from devplace._split.place.saving import Saver, can_be_saved
from devplace._split.prune import prune
from devplace._split.walks import renamed

Wanted = dict[Value, Instance]
"""Some values that one node reads, or takes from a stack, each with its origin."""


class Remaker:
    """It rewrites the program. A copy of it rewrites each loop's body and each arm."""

    def __init__(self, graph: Graph, found: Found) -> None:
        self.origins, self.found = Origins(graph), found
        self._saver = Saver(self.origins, found)
        self.path: Path = ()
        self.names: dict[Value, Value] = {}
        """The copies that serve the whole graph, and those that the graphs around it made."""

    def wanted(self, graph: Graph) -> list[Wanted]:
        """For each node, the values that may be replaced."""
        raise NotImplementedError

    def keeping(self, instance: Instance) -> Options:
        """What it costs to keep a value, or to park it. For a stack, that is the cost of a row."""
        raise NotImplementedError

    def can_repeat(self, value: Value) -> bool:
        raise NotImplementedError

    def is_alive_anyway(self, value: Value) -> bool:
        """Whether a value that this graph can see is there for all of its trips in any case."""
        return value not in self.origins.makers or self.origins.path(value) != self.path

    def origin(self, value: Value, trips: Mapping[Loop, Instance]) -> Instance:
        return self.origins.of(value, trips, self.path)

    def applied(self, graph: Graph) -> Graph:
        return prune(self._saver.finished(self._rewritten(graph)))

    def _rewritten(self, graph: Graph) -> Graph:
        self._nodes, self._copies = list[Node](), dict[Instance, tuple[Value, int]]()
        self._arrived = self._largest = 0
        wanted = self.wanted(graph)
        self._ways = choose((o for origins in wanted for o in origins.values()), self._options)
        # If they are few, all of a trip's fetches come first, so that its work is one segment.
        again = (origin.value for origin, way in self._ways.items() if way is Way.AGAIN)
        come_first = are_few(v for v in again if is_fetch(self.origins.makers[v], self.found))
        if come_first and self.path:  # Nor is anything fetched again that the trip has already.
            sent = (node.outputs[0] for node in graph.nodes if isinstance(node, Send))
            self._ways |= {o: Way.KEEP for o in map(Instance, sent) if o in self._ways}
        for node, origins in zip(graph.nodes, wanted, strict=True):
            taken = {v: origins.pop(v) for v in node.outputs if v in origins}
            self._nodes.append(self._reading(node, self._remade(origins, node)))
            if come_first:
                self.names |= self._remade(taken, node)
        return graph.having(self._nodes, (self.names.get(v, v) for v in graph.results))

    def _options(self, instance: Instance) -> Options:
        value, offer = instance.value, self.keeping(instance)
        if self.origins.is_visible(instance, self.path):
            if self.is_alive_anyway(value):
                return Options(Cost())
        elif not can_be_saved(value):
            offer = Options(LAST_RESORT)
        if offer.park or not self.can_repeat(value):
            return offer
        node = self.origins.makers[value]
        if is_fetch(node, self.found):
            cost = Cost(moved=value.nbytes)
        else:
            cost = Cost(flops=node.contents.cost)
        operands = [o for o in self._operands(instance) if o.value.literal is None]
        return offer._replace(again=Step((node, instance.trips), operands, cost))

    def _operands(self, instance: Instance) -> list[Instance]:
        node, trips = self.origins.makers[instance.value], dict(instance.trips)
        return [self.origin(value, trips) for value in node.inputs]

    def _reading(self, node: Node, copies: dict[Value, Value]) -> Node:
        """The node, reading these copies and those that serve the whole graph."""
        if not isinstance(node, Control):
            return renamed(renamed(node, copies), self.names) if copies or self.names else node
        graphs = []
        for i, body in enumerate(node.bodies):
            inner = copy.copy(self)
            inner.path, inner.names = (*self.path, (node, i)), self.names | copies
            graphs.append(inner._rewritten(body))
        return renamed(node, self.names | copies).replace(graphs=tuple(graphs))

    def _remade(self, origins: Wanted, reader: Node) -> dict[Value, Value]:
        """A copy of each value. What is kept is loaded too, so that its row is fetched only once.

        But a branch's output is left alone. The arm that reads it can tell where it comes from.
        """
        return {
            value: self._make(origin, reader)
            for value, origin in origins.items()
            if value not in self.names
            if not isinstance(self.origins.makers.get(origin.value), Branch)
        }

    def _make(self, instance: Instance, reader: Node) -> Value:
        """A value that holds an instance here. The nodes that it needs are added."""
        value, used = self._copies.get(instance, (None, 0))
        if value is None or self._arrived - used > PATIENCE * self._largest:
            ways = {Way.KEEP: self._kept, Way.PARK: self._parked, Way.AGAIN: self._repeated}
            value = ways[self._ways.get(instance, Way.KEEP)](instance, reader)
        self._copies[instance] = value, self._arrived
        return value

    def _kept(self, instance: Instance, reader: Node) -> Value:
        if self.origins.is_visible(instance, self.path):
            return self.names.get(instance.value, instance.value)
        indices = {loop: self._make(index, reader) for loop, index in instance.trips}
        value, nodes = self._saver.load(instance.value, indices, self.path)
        self._nodes += (node.replace(backward=reader.backward) for node in nodes)
        return value

    def _parked(self, instance: Instance, reader: Node) -> Value:
        parked = instance._replace(value=self._saver.park(instance.value, sites.beside_host()))
        at = self.found[instance.value]
        self._nodes.append(send := Send.of(self._kept(parked, reader), at.site, reader))
        self.found[send.outputs[0]] = at
        return send.outputs[0]

    def _repeated(self, instance: Instance, reader: Node) -> Value:
        node = self.origins.makers[instance.value]
        inputs = [self._make(operand, reader) for operand in self._operands(instance)]
        self._nodes.append(new := node.again(inputs, backward=reader.backward))
        if is_fetch(node, self.found):
            self._arrived += instance.value.nbytes
            self._largest = max(self._largest, instance.value.nbytes)
        for old, value in zip(node.outputs, new.outputs, strict=True):
            self.found[value] = self.found[old]
            self._copies[instance._replace(value=old)] = value, self._arrived
        return self._copies[instance][0]
