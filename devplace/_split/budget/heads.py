"""Keep the first rows of a stack at home, if an outer loop makes an inner one read it many times.

while ...:                              head = fetch(ws[:10])
    for i in range(24): fetch(ws[i])    while ...:
                                            for i in range(10): head[i]
                                            for i in range(14): fetch(ws[10 + i])

Where the inner loop was Python's, each row has a fetch of its own, and the first of those move out.
"""

import functools
from collections.abc import Mapping, MutableMapping

import numpy as np
from jax import lax

from devplace._core.operations import Kind
from devplace._core.sites import Site
from devplace._split import rows
from devplace._split.graph import (
    Graph,
    Loop,
    Node,
    Op,
    Role,
    Send,
    Value,
    inside,
    recipe,
    renamed,
    walk,
)
from devplace._split.place.follow import Whereabouts


def with_heads(
    graph: Graph, found: MutableMapping[Value, Whereabouts], home: Site, room: float
) -> tuple[Graph, int]:
    """The graph with as many rows at home as there is room for, and their bytes."""
    nodes, most = list[Node](), 0
    for node in graph.nodes:
        if isinstance(node, Loop):
            splitter = _Splitter(node, found, home, room)
            node = inside(node, splitter.graph)
            nodes += splitter.before
            most = max(most, splitter.taken)
        nodes.append(node)
    return graph.having(nodes), most


class _Splitter:
    """Splits the loops inside one outer loop."""

    def __init__(
        self, outer: Loop, found: MutableMapping[Value, Whereabouts], home: Site, room: float
    ) -> None:
        self._invariant, self._found, self._home, self._room = {*outer.body.free}, found, home, room
        self.before, self.taken = list[Node](), 0

    def graph(self, graph: Graph) -> Graph:
        nodes, views = list[Node](), dict[Value, Node]()
        for node in graph.nodes:
            if isinstance(node, Op) and node.operation.kind is Kind.VIEW:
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
        names = {v: self._like(v) for step in steps for v in step.outputs}
        for step in steps:
            self.before.append(
                renamed(step, names).replace(outputs=(*map(names.get, step.outputs),))
            )
        self.before.append(renamed(node, names))
        self.taken += size
        return True

    def _halves(self, loop: Loop) -> list[Node] | None:
        body, length = loop.body, loop.length or 0
        takes = {
            node.outputs[0]: node
            for node in body.nodes
            if rows.is_take(node) and node.inputs[1:2] == body.params[-1:]
            if node.inputs[0] in self._invariant
        }
        fetches = [
            n for n in body.nodes if isinstance(n, Send) and n.is_paced and n.inputs[0] in takes
        ]
        stacks = {takes[send.inputs[0]].inputs[0]: send.inputs[0].nbytes for send in fetches}
        count = (
            int(min((self._room - self.taken) // sum(stacks.values()), length - 1)) if stacks else 0
        )
        if count < 1:
            return None
        self.taken += count * sum(stacks.values())
        heads = {stack: self._head(stack, count, loop) for stack in stacks}

        def from_head(node: Node) -> Node:
            if node not in fetches:
                return node
            take = takes[node.inputs[0]]
            return renamed(take, heads).replace(outputs=node.outputs)

        index = Value(body.params[-1].aval)
        *shift, last = rows.nodes_of(
            lambda i: i + np.int32(count), [index], loop, role=Role.REBUILT
        )
        shifted = Graph(
            params=(*loop.carries, index),
            nodes=(*shift, last.replace(outputs=body.params[-1:]), *body.nodes),
            results=body.results,
        )
        first = loop.replace(
            graphs=(self._copy(body.having(map(from_head, body.nodes))),), length=count
        )
        second = loop.replace(graphs=(shifted,), length=length - count)
        if loop.reverse:
            first, second = second, first
        between = tuple(map(self._like, loop.outputs))
        return [first.replace(outputs=between), second.replace(inputs=between)]

    def _head(self, stack: Value, count: int, like: Node) -> Value:
        (part,) = rows.nodes_of(
            functools.partial(lax.slice_in_dim, start_index=0, limit_index=count), [stack], like
        )
        head = Value(part.outputs[0].aval)
        self._found[part.outputs[0]], self._found[head] = (
            self._found[stack],
            Whereabouts(self._home),
        )
        send = Send(inputs=part.outputs, outputs=(head,), source=like.source, is_paced=True)
        self.before += [part, send.replace(site=self._home)]
        return head

    def _like(self, value: Value) -> Value:
        new = Value(value.aval)
        self._found[new] = self._found[value]
        return new

    def _copy(self, graph: Graph) -> Graph:
        """An equal graph with values of its own, since passes tell values apart by identity."""
        inner = [*walk(graph.nodes)]
        params = [
            *graph.params,
            *(v for node in inner for body in node.bodies for v in body.params),
        ]
        names = {v: self._like(v) for v in (*params, *(v for node in inner for v in node.outputs))}

        def copy(graph: Graph) -> Graph:
            nodes = (
                inside(renamed(node, names), copy).replace(
                    outputs=tuple(map(names.get, node.outputs))
                )
                for node in graph.nodes
            )
            results = tuple(names.get(v, v) for v in graph.results)
            return Graph(
                params=tuple(names[v] for v in graph.params), nodes=(*nodes,), results=results
            )

        return copy(graph)
