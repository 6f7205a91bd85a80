"""Derivatives of work that followed a transfer.

In `sin(transfer(x, "cpu"))` the sine runs on the CPU, so its derivative should too. The backward
pass runs in reverse: the derivative comes first, and the transfer after it. So walk back from each
transposed transfer, and give its site to the operations that feed it.
"""

from devplace._core.sites import Site
from devplace._split.graph import Graph, Node, Op, Reason, Send, Value
from devplace._split.policy import Policy
from devplace._split.walks import each_node


def mirror(graph: Graph, policy: Policy) -> Graph:
    wanted: dict[Value, Site] = {}
    chosen: dict[Node, Site] = {}

    def walk_back(graph: Graph) -> None:
        for node in reversed(graph.nodes):
            if not node.backward or any(tag.is_total for tag in node.tags):
                continue
            site = next((wanted[v] for v in node.outputs if v in wanted), None)
            if isinstance(node, Send):
                site = policy.reach(node.to) if node.to and node.transposed else None
            elif site and node.reason is not Reason.TAG:
                chosen[node] = site
            for body in node.bodies:
                pairs = zip(body.results, node.outputs, strict=True)
                wanted.update({result: wanted[v] for result, v in pairs if v in wanted})
                walk_back(body)
            if site:
                # A mask may serve other derivatives too, as it does all of a batched `cond`'s arm.
                is_masked = isinstance(node, Op) and node.name == "select_n"
                wanted.update(dict.fromkeys(node.inputs[is_masked:], site))

    def place(node: Node) -> Node:
        return node.replace(site=chosen[node], reason=Reason.FOLLOWS) if node in chosen else node

    walk_back(graph)
    return each_node(graph, place) if chosen else graph
