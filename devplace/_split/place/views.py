"""Operations that only pick out or rearrange elements.

In `transfer(ws[i], "gpu")` the user means that one slice moves. Left alone, the indexing would run
at home like all unannotated work, and the whole of `ws` would go there first. So the views that
feed a transfer, or light work on the CPU, are taken where their array is kept:

    row = ws[i]                   # NumPy takes this on the host, with no copy.
    transfer(row, "gpu")          # One row crosses.
"""

from collections.abc import Iterator

from devplace._core import avals, sites
from devplace._core.sites import HOST, UNPLACED, Host, Site
from devplace._split.graph import Graph, Node, Op, Reason, Role, Send, Value
from devplace._split.place.whereabouts import Whereabouts, is_view
from devplace._split.policy import LARGE_BYTES
from devplace._split.walks import each_node, makers_of, walk


def slice_at_source(graph: Graph, kept: Whereabouts) -> Graph:
    nodes = [*walk(graph.nodes)]
    makers = makers_of(nodes)
    updates = (n for n in nodes if type(n) is Op and n.is_update)
    updated = {v for node in updates for v in node.inputs}
    chosen: dict[Node, Site] = {}
    for value, end in _taken_away(nodes, kept):
        root, chain = value, list[Op]()
        while (maker := makers.get(root)) and _passes_on(maker, kept):
            root = maker.inputs[0]
            if isinstance(maker, Op):
                chain.insert(0, maker)
        source = kept[root]
        is_array = root.literal is None and not (maker and maker.role is Role.REBUILT)
        pays = value.nbytes < root.nbytes or value.nbytes >= LARGE_BYTES
        is_there = all(node.role is Role.WORK and node.site == source for node in chain)
        if is_array and pays and source != end and not is_there:
            # A view would share the array's memory, which could then not be updated in place.
            can_view = end is not None or source == HOST
            can_view &= root not in updated or source == HOST
            site = _slicer(source, root, chain) if can_view else source
            for node in chain:
                chosen.setdefault(node, site)

    def place(node: Node) -> Node:
        site = chosen.get(node)
        return node.replace(site=site, role=Role.WORK, reason=Reason.SLICED) if site else node

    return each_node(graph, place) if chosen else graph


def _taken_away(nodes: list[Node], kept: Whereabouts) -> Iterator[tuple[Value, Site | None]]:
    """What is transferred, with its destination, and what work on the CPU reads, with None."""
    for node in nodes:
        if isinstance(node, Send) and node.site is not UNPLACED:
            yield node.inputs[0], node.site
        elif node.reason in (Reason.WAITS, Reason.FOLLOWS) and node.site.is_cpu:
            yield from ((v, None) for v in node.inputs if kept[v].is_cpu)


def _passes_on(node: Node, kept: Whereabouts) -> bool:
    """Whether a node is a view, or a transfer that moves nothing."""
    if isinstance(node, Send):
        return node.site in (UNPLACED, kept[node.inputs[0]])
    return isinstance(node, Op) and bool(node.inputs) and is_view(node, kept[node.inputs[0]])


def _slicer(source: Site, root: Value, chain: list[Op]) -> Site:
    """NumPy slices a CPU's array without copying it, but does not know XLA's `gather`."""
    if avals.is_numpy(root.aval) and all(node.name != "gather" for node in chain):
        return Host(source.devices[0]) if source.is_local_cpu else source
    return sites.beside_host() if source == HOST else source
