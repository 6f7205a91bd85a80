"""Dead code: drop the nodes, loop carries and branch outputs that no result or effect needs.

h, ys = loop(h, zeros): h = tanh(h); ys[i] = h        becomes        h = loop(h): h = tanh(h)
return h
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress

from devplace._core import liveness
from devplace._split.graph import Control, Graph, Loop, Node, Value
from devplace._split.walks import walk


def prune(graph: Graph) -> Graph:
    needs: dict[Value | Node, list[Value | Node]] = defaultdict(list)
    todo: list[Value | Node] = [*graph.results]
    for node in walk(graph.nodes):
        _note_needs(node, needs)
        todo += [node] if node.effects else []
    live = liveness.reachable(todo, needs.__getitem__)

    def sweep(graph: Graph, used: Sequence[bool], params: Sequence[Value]) -> Graph:
        nodes = tuple(shrink(node) for node in graph.nodes if node in live)
        return Graph(params=(*params,), nodes=nodes, results=(*compress(graph.results, used),))

    def shrink(node: Node) -> Node:
        if not isinstance(node, Control):
            return node
        used = [v in live for v in node.outputs]
        outputs, sites = (*compress(node.outputs, used),), (*compress(node.sites, used),)
        node = node.replace(outputs=outputs, sites=sites)
        if not isinstance(node, Loop):
            return node.replace(graphs=tuple(sweep(arm, used, ()) for arm in node.bodies))
        body = sweep(node.body, used, [*compress(node.body.params, [*used, True])])
        inputs = (*compress(node.inputs, used),)
        return node.replace(inputs=inputs, graphs=(body,))

    return sweep(graph, [True] * len(graph.results), graph.params)


def _note_needs(node: Node, needs: dict[Value | Node, list[Value | Node]]) -> None:
    for i, output in enumerate(node.outputs):
        needs[output] += [node, *(body.results[i] for body in node.bodies)]
    if not isinstance(node, Loop):
        needs[node] += node.inputs
        return
    for first, carry, output in zip(node.inputs, node.carries, node.outputs, strict=True):
        needs[carry].append(output)
        needs[output].append(first)
    if node.length is None:
        needs[node].append(node.outputs[0])
