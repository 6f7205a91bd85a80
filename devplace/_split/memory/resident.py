"""Keep the first rows of a stack at home, if an outer loop makes an inner one read it many times.

while ...:                              head = fetch(ws[:10])
    for i in range(24): fetch(ws[i])    while ...:
                                            for i in range(10): head[i]
                                            for i in range(14): fetch(ws[10 + i])

Where the inner loop was Python's, each row has a fetch of its own, and the first of those move out.
"""

from collections.abc import Mapping

from jax import lax

from devplace._core.operations import Kind
from devplace._core.sites import Site
from devplace._split import rows
from devplace._split.graph import Graph, Loop, Node, Send, Value
from devplace._split.walks import copied, inside, makers_of, recipe, renamed


def with_resident_rows(graph: Graph, home: Site, room: float) -> tuple[Graph, int]:
    """The graph with as many rows at home as there is room for, and their bytes."""
    nodes, most = list[Node](), 0
    for node in graph.nodes:
        if isinstance(node, Loop):
            splitter = _Splitter(node, home, room)
            node = inside(node, splitter.graph)
            nodes += splitter.before
            most = max(most, splitter.taken)
        nodes.append(node)
    return graph.having(nodes), most


def in_two(loop: Loop, count: int, head: Graph) -> list[Node]:
    """Loops in place of one: with another body for its first indices, and its own for the rest."""
    first, rest = loop.replace(graphs=(head,), length=count), (loop.length or 0) - count
    if not rest:
        return [first]
    second = rows.some_trips(loop, rows.literal(count, loop.index.aval), rest)
    if loop.reverse:
        first, second = second, first
    between = tuple(Value(v.aval) for v in loop.outputs)
    return [first.replace(outputs=between), second.replace(inputs=between)]


class _Splitter:
    """Splits the loops inside one outer loop."""

    def __init__(self, outer: Loop, home: Site, room: float) -> None:
        self._invariant, self._home, self._room = {*outer.body.free}, home, room
        self.before, self.taken = list[Node](), 0

    def graph(self, graph: Graph) -> Graph:
        nodes, views = list[Node](), dict[Value, Node]()
        for node in graph.nodes:
            if node.kind is Kind.VIEW:
                views.update(dict.fromkeys(node.outputs, node))
            if self._hoists(node, views):
                continue
            halves = self._halves(node) if isinstance(node, Loop) and node.length else None
            nodes += halves or [inside(node, self.graph)]
        return graph.having(nodes)

    def _hoists(self, node: Node, views: Mapping[Value, Node]) -> bool:
        """Move a fetch in front of the outer loop if it is the same in each trip, and fits."""
        if not (isinstance(node, Send) and node.is_paced and node.site == self._home):
            return False
        steps, roots = recipe(node.inputs, views)
        size = node.inputs[0].nbytes
        if not self._invariant.issuperset(roots) or self.taken + size > self._room:
            return False
        moved = copied(Graph(nodes=(*steps,), results=node.inputs), {})
        self.before += [*moved.nodes, node.replace(inputs=moved.results)]
        self.taken += size
        return True

    def _halves(self, loop: Loop) -> list[Node] | None:
        body, length = loop.body, loop.length or 0
        takes = makers_of(take for take in loop.takes if take.stack in self._invariant)
        paced = (node for node in body.nodes if isinstance(node, Send) and node.is_paced)
        fetches = [send for send in paced if send.inputs[0] in takes]
        stacks = {takes[send.inputs[0]].inputs[0]: send.inputs[0].nbytes for send in fetches}
        each = sum(stacks.values())
        count = int(min((self._room - self.taken) // each, length)) if stacks else 0
        if count < 1:
            return None
        self.taken += count * each
        heads = {stack: self._head(stack, count, loop) for stack in stacks}

        def from_head(node: Node) -> Node:
            if node not in fetches:
                return node
            return renamed(takes[node.inputs[0]], heads).replace(outputs=node.outputs)

        return in_two(loop, count, copied(body.having(map(from_head, body.nodes)), {}))

    def _head(self, stack: Value, count: int, like: Node) -> Value:
        (part,) = rows.nodes_of(lambda x: lax.slice_in_dim(x, 0, count), [stack], like)
        send = Send.of(part.outputs[0], self._home, like, is_paced=True).replace(backward=False)
        self.before += [part, send]
        return send.outputs[0]
