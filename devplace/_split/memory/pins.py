"""What a program's transfers say about where its arrays live.

    h @ transfer(ws[i], "gpu")     # `ws` is *streamed*: it lives on the CPU for the whole call.
    (ws**2).sum()                  # So the planner runs this there,
    g1 + g2                        # and parks a term of the gradient of `ws` while it waits.

These are constraints on the planner, with a budget or without one.
"""

from collections.abc import Iterable

from devplace._core import liveness
from devplace._core.operations import Kind
from devplace._core.sites import HOST
from devplace._split.graph import Graph, Loop, Node, Reason, Send, Take, Value
from devplace._split.place.follow import bound_for_fetches
from devplace._split.place.whereabouts import Whereabouts
from devplace._split.policy import LARGE_BYTES, Policy
from devplace._split.walks import makers_of, readers_of, walk


def streamed(graph: Graph, policy: Policy, kept: Whereabouts) -> set[Value]:
    """The large arrays on the CPU from which work leads to a fetch, and the views of those.

    A NumPy array counts only if that work is light. Otherwise it is as likely to be a batch.
    """
    by_any_work = bound_for_fetches(graph, policy, by_any_work=True)
    if not by_any_work:
        return set()
    by_light_work = bound_for_fetches(graph, policy)
    found = {
        value
        for value in (*graph.params, *graph.free)
        if value in (by_light_work if kept[value] == HOST else by_any_work) and kept[value].is_cpu
    }
    for node in walk(graph.nodes):
        if node.reason is Reason.WAITS or (node.kind is Kind.VIEW and node.inputs[0] in found):
            found.update(node.outputs)
    return {value for value in found if value.nbytes >= LARGE_BYTES}


def terms(graph: Graph, kept: Whereabouts) -> set[Value]:
    """The large cotangents whose only use is to become a gradient that goes back to the CPU."""
    sends = (n for n in walk(graph.nodes) if isinstance(n, Send) and n.transposed)
    leaving = [n.inputs[0] for n in sends if n.site.is_cpu and not kept[n.inputs[0]].is_cpu]
    if not leaving:
        return set()
    makers, readers = makers_of(walk(graph.nodes)), readers_of(graph)
    loops = (n for n in walk(graph.nodes) if isinstance(n, Loop))
    stacks = {stack: put.row for loop in loops for stack, put in loop.puts.items()}
    summing = set[Node]()  # The light work that has been found to make terms.

    def is_term(value: Value) -> bool:
        maker = makers.get(value)
        is_cotangent = maker is not None and maker.backward and not kept[value].is_cpu
        is_handed_on = maker is not None and maker.bodies and value not in stacks
        if isinstance(maker, Send) and not is_term(maker.inputs[0]):
            return False
        has_one_use = len(readers[value]) == 1 or summing.issuperset(readers[value])
        return is_cotangent and has_one_use and value.nbytes >= LARGE_BYTES and not is_handed_on

    def parts(value: Value) -> Iterable[Value]:
        node = makers[value]
        if value in stacks:
            return filter(is_term, [stacks[value]])
        if not (node.is_light or (isinstance(node, Send) and not kept.is_fetch(node))):
            return ()
        summing.add(node)
        whole = (v for v in node.inputs if isinstance(node, Take) or v.aval.size == value.aval.size)
        return filter(is_term, whole)

    return set(liveness.reachable(filter(is_term, leaving), parts))
