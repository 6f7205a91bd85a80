"""Ways to go through a graph and to change it, which many passes share.

walk(graph.nodes)           # Every node, also those inside loops and branches.
each_node(graph, change)    # A new graph, with `change` applied to all of them.
recipe([value], makers)     # The nodes that lead to a value, and the arrays that they need.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from devplace._core import liveness
from devplace._split.graph import Graph, Loop, Node, Role, Value


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for body in node.bodies:
            yield from walk(body.nodes)


def inside(node: Node, change: Callable[[Graph], Graph]) -> Node:
    """The node with each of its bodies changed."""
    return node.replace(graphs=tuple(map(change, node.bodies))) if node.bodies else node


def each_node(graph: Graph, change: Callable[[Node], Node]) -> Graph:
    """The graph with every node changed, in program order and at any depth."""
    nodes = (inside(change(node), lambda body: each_node(body, change)) for node in graph.nodes)
    return graph.having(nodes)


def without(graph: Graph, drop: Callable[[Node], Value | None], names: dict[Value, Value]) -> Graph:
    """The graph less the nodes for which `drop` gives a value. Their readers get that instead.

    `drop` sees each node after its bodies, with the replacements so far, which are kept in `names`.
    """
    nodes = []
    for node in graph.nodes:
        node = inside(renamed(node, names), lambda body: without(body, drop, names))
        if same := drop(node):
            names[node.outputs[0]] = same
        else:
            nodes.append(node)
    return graph.having(nodes, (names.get(v, v) for v in graph.results))


def renamed(node: Node, names: Mapping[Value, Value]) -> Node:
    """The node, reading other values in place of some."""
    inputs, after = (tuple(names.get(v, v) for v in read) for read in (node.inputs, node.after))
    return node.replace(inputs=inputs, after=after)


def copied(graph: Graph, names: dict[Value, Value]) -> Graph:
    """An equal graph with the values in `names`. Those that it makes and that lacks are added."""
    names |= {v: Value(v.aval) for v in (*graph.params, *makers_of(graph.nodes)) if v not in names}
    nodes = (inside(renamed(node, names), lambda body: copied(body, names)) for node in graph.nodes)
    made = tuple(node.replace(outputs=(*map(names.get, node.outputs),)) for node in nodes)
    params, results = ((*(names.get(v, v) for v in vs),) for vs in (graph.params, graph.results))
    return Graph(params=params, nodes=made, results=results)


def makers_of(nodes: Iterable[Node]) -> dict[Value, Node]:
    return {value: node for node in nodes for value in node.outputs}


def readers_of(graph: Graph) -> dict[Value, list[Node | None]]:
    """The nodes that have each value as an input, at any depth. None is a graph that returns it."""
    readers: dict[Value, list[Node | None]] = defaultdict(list, {v: [None] for v in graph.results})
    for node in walk(graph.nodes):
        for value in node.inputs:
            readers[value].append(node)
        for value in (result for body in node.bodies for result in body.results):
            readers[value].append(None)
    return readers


def joins(node: Node) -> Iterator[tuple[Value, ...]]:
    """What a loop or a branch hands on in one place: each output, and the bodies' results for it.

    For a loop, the carry's first value and the carry itself follow.
    """
    for i, output in enumerate(node.outputs if node.bodies else ()):
        ends = (node.inputs[i], node.carries[i]) if isinstance(node, Loop) else ()
        yield output, *(body.results[i] for body in node.bodies), *ends


def upstream(
    graph: Graph, values: Iterable[Value], through: Callable[[Node], Iterable[Value]]
) -> set[Value]:
    """Some values, and those that lead to them by way of loops, branches and some other nodes.

    `through` gives the inputs of such a node that count.
    """
    sources: dict[Value, Iterable[Value]] = {}
    for node in walk(graph.nodes):
        sources.update(dict.fromkeys(node.outputs, () if node.bodies else through(node)))
        for output, *others in joins(node):
            if isinstance(node, Loop):
                *others, carry = others
                sources[carry] = others
            sources[output] = others
    return set(liveness.reachable(values, lambda value: sources.get(value, ())))


def recipe(values: Iterable[Value], makers: Mapping[Value, Node]) -> tuple[list[Node], list[Value]]:
    """How to make some values from `makers`: the nodes in order, and the arrays that they need."""
    nodes: dict[Node, None] = {}
    roots: dict[Value, None] = {}
    stack = [(value, False) for value in reversed(list(values))]
    while stack:
        value, expanded = stack.pop()
        node = makers.get(value)
        if node is None:
            if value.literal is None:
                roots[value] = None
        elif expanded:
            nodes[node] = None
        elif node not in nodes:
            stack += [(value, True), *((v, False) for v in reversed(node.inputs))]
    return list(nodes), list(roots)


def rebuilt_values(nodes: Iterable[Node]) -> dict[Value, Node]:
    return makers_of(node for node in walk(nodes) if node.role is Role.REBUILT)
