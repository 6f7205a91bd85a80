"""Which transfers need a move of their own.

Whatever a segment reads is moved to it anyway. So a small transfer to where its value is read can
be left to that, which lets it join a bundle or move out of a loop. Any other stays a node, and is
carried out where it stands.

    y = transfer(x, "cpu"); on("cpu")(f)(y)     becomes     on("cpu")(f)(x), if `x` is small
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from devplace._core.sites import UNPLACED, Site
from devplace._split.graph import Control, Graph, Loop, Node, Role, Send, Value
from devplace._split.policy import LARGE_BYTES, Policy
from devplace._split.walks import inside, rebuilt_values, renamed


def drop_needless(
    graph: Graph, policy: Policy, made_at: Mapping[Value, Site], result_sites: Sequence[Site]
) -> Graph:
    readers: dict[Value, set[Site]] = defaultdict(set)
    _find_readers(graph, result_sites, readers)
    rebuilt, names = rebuilt_values(graph.nodes), dict[Value, Value]()

    def is_needed(send: Send, is_invariant: bool) -> bool:
        (value,), (sent,) = send.inputs, send.outputs
        is_array = value.literal is None and value.table is None and value not in rebuilt
        if send.spec is not None:
            return True  # Only a move of its own can split it as asked.
        if send.is_paced and (is_array or value.table is not None):
            return send.site != made_at.get(value)
        if not is_array or send.site in (UNPLACED, made_at.get(value)):
            return False
        if value not in made_at and not is_invariant:
            return True  # An upload of host data is in the plan only if it was asked for.
        # A CPU has room to hold what a loop would send it on every trip.
        is_cheap = value.nbytes < LARGE_BYTES or (is_invariant and send.site.is_cpu)
        return not (is_cheap and readers[sent] <= {send.site})

    def visit(graph: Graph, around: Node | None, can_move: bool) -> Graph:
        nodes, invariant = list[Node](), set(graph.free if isinstance(around, Loop) else ())
        for node in graph.nodes:
            is_invariant = invariant.issuperset(node.inputs)
            node = renamed(node, names) if names else node
            if isinstance(node, Send) and node.spec is not None and around and not around.is_driven:
                pass  # Nothing moves in XLA's own loop, but the value is split anew.
            elif isinstance(node, Send) and not (can_move and is_needed(node, is_invariant)):
                names[node.outputs[0]] = node.inputs[0]
                continue
            inner = functools.partial(visit, around=node, can_move=can_move and node.is_driven)
            nodes.append(inside(node, inner))
        return graph.having(nodes, (names.get(v, v) for v in graph.results))

    return visit(graph, None, policy.holds_values)


def _find_readers(graph: Graph, sites: Sequence[Site], readers: dict[Value, set[Site]]) -> None:
    """Note the sites that read each value, given those where a graph's results go."""
    for value, site in zip(graph.results, sites, strict=True):
        readers[value].add(site.processor)
    for node in reversed(graph.nodes):
        if isinstance(node, Control) and node.is_driven:
            for body in node.bodies:
                _find_readers(body, node.sites, readers)
            for value, site in zip(node.inputs, node.input_sites, strict=True):
                readers[value].add(site)
            continue
        passes_on = node.role is Role.REBUILT or node.site is UNPLACED
        at = set().union(*(readers[v] for v in node.outputs)) if passes_on else {node.site}
        for value in node.reads:
            readers[value] |= at
