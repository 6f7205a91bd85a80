"""Keep the values that a loop parks on the CPU where they arrive, instead of stacking them.

    for i in range(n):                  for i in range(n):
        stack[i] = download(h)    ->        kept[i] = download(h)    # A Python list. No copy.

A download lands in pinned memory. Copying it into a stack would cost one pass over it, and one more
to stage it on its way back. So a stack that is only ever read a row at a time becomes a
*row list*: the same nodes, moved to the host, which holds on to each row as it comes.
"""

from collections.abc import Mapping, Sequence

from devplace._core import avals
from devplace._core.sites import Host, Site
from devplace._split.graph import Copy, Graph, Loop, Node, Op, Put, Role, Take, Value
from devplace._split.policy import LARGE_BYTES
from devplace._split.walks import each_node, makers_of, readers_of, walk


def as_row_lists(graph: Graph) -> Graph:
    nodes = [*walk(graph.nodes)]
    loops = [n for n in nodes if isinstance(n, Loop) and n.is_driven and n.length]
    if not loops:
        return graph
    makers = makers_of(nodes)
    readers = readers_of(graph)

    moved: dict[Value, Site] = {}  # The first, the updated and the final value of each row list.
    for loop in loops:
        found, is_worthwhile = dict[Value, Site](), False
        for i, site in enumerate(loop.sites):
            if site.is_local_cpu and _is_filled_by_rows(loop, i, makers, readers):
                host, stack = Host(site.devices[0]), loop.outputs[i]
                if all(_takes_a_row(node, host) for node in readers[stack]):
                    found |= dict.fromkeys((loop.inputs[i], loop.body.results[i], stack), host)
                    is_worthwhile |= stack.nbytes >= LARGE_BYTES * (loop.length or 0)
        # Small rows join the large ones, or they would need a segment of their own in each trip.
        moved |= found if is_worthwhile else {}

    def move(node: Node) -> Node:
        if moved.keys().isdisjoint(node.outputs):
            return node
        if isinstance(node, Loop):
            pairs = zip(node.outputs, node.sites, strict=True)
            return node.replace(sites=tuple(moved.get(v, site) for v, site in pairs))
        inputs = () if isinstance(node, Copy) else node.inputs  # A row list starts empty.
        return node.replace(site=moved[node.outputs[0]], inputs=inputs)

    return each_node(graph, move) if moved else graph


def _is_filled_by_rows(
    loop: Loop, i: int, makers: Mapping[Value, Node], readers: Mapping[Value, Sequence[Node | None]]
) -> bool:
    """Whether a carry is a new stack, in which each trip puts a row from another device."""
    first, carry, updated = loop.inputs[i], loop.carries[i], loop.body.results[i]
    put = makers.get(updated)
    if not (isinstance(put, Put) and readers[carry] == [put] and readers[updated] == [None]):
        return False
    if not isinstance(makers.get(first), Copy) or readers[first] != [loop]:
        return False
    maker = makers.get(put.row)
    is_made_there = isinstance(maker, Op) and (maker.site.is_cpu or maker.role is Role.REBUILT)
    return avals.is_numpy(put.row.aval) and not is_made_there


def _takes_a_row(node: Node | None, host: Site) -> bool:
    return isinstance(node, Take) and node.role is not Role.REBUILT and node.site == host
