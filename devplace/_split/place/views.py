"""Operations that only pick out or rearrange elements.

In `transfer(ws[i], "gpu")` the user means that one slice moves. Left alone, the indexing would run
at home like all unannotated work, and the whole of `ws` would go there first. So the views that
feed a transfer are taken where their array is kept.
"""

from collections.abc import Mapping

from devplace._core import avals, sites
from devplace._core.codec import codec_for
from devplace._core.sites import HOST, UNPLACED, Host, Site
from devplace._split.graph import Graph, Node, Op, Reason, Role, Send, Value, each_node, walk
from devplace._split.place.follow import Whereabouts, is_view
from devplace._split.policy import LARGE_BYTES


def slice_at_source(graph: Graph, found: Mapping[Value, Whereabouts]) -> Graph:
    makers = {v: node for node in walk(graph.nodes) for v in node.outputs}
    chosen: dict[Node, Site] = {}
    for send in walk(graph.nodes):
        if not isinstance(send, Send) or send.site is UNPLACED:
            continue
        (root,), chain = send.inputs, list[Op]()
        while (maker := makers.get(root)) and _passes_on(maker, found):
            root, chain = maker.inputs[0], [maker, *chain] if isinstance(maker, Op) else chain
        source, size = found[root].site, send.inputs[0].nbytes
        is_array = root.literal is None and not (maker and maker.role is Role.REBUILT)
        pays = size < root.nbytes or size >= LARGE_BYTES
        is_there = all(node.role is Role.WORK and node.site == source for node in chain)
        if is_array and pays and source != send.site and not is_there:
            chosen.update(dict.fromkeys(chain, _slicer(source, root, chain)))

    def place(node: Node) -> Node:
        site = chosen.get(node)
        return node.replace(site=site, role=Role.WORK, reason=Reason.SLICED) if site else node

    return each_node(graph, place) if chosen else graph


def _passes_on(node: Node, found: Mapping[Value, Whereabouts]) -> bool:
    """Whether a node is a view, or a transfer that moves nothing."""
    if isinstance(node, Send):
        return node.site in (UNPLACED, found[node.inputs[0]].site)
    return isinstance(node, Op) and bool(node.inputs) and is_view(node, found[node.inputs[0]])


def _slicer(source: Site, root: Value, chain: list[Op]) -> Site:
    """NumPy slices a CPU's array without copying it, but does not know XLA's `gather`."""
    is_plain = codec_for(root.aval).data_type is root.aval and not avals.is_offloaded(root.aval)
    if is_plain and all(node.name != "gather" for node in chain):
        return Host(source.devices[0]) if source.is_local and source.is_cpu else source
    return sites.beside_host() if source == HOST else source
