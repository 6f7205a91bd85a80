"""Where each array is kept, worked out from the sites of the nodes.

    row = ws[i]                # Kept where `ws` is, though the node that takes it has no site yet.
    w = transfer(row, "gpu")   # Kept on the GPU, so this node is a *fetch*.

A pass that changes the graph asks again, so nothing here can be out of date.
"""

from collections.abc import Sequence

from devplace._core import sites
from devplace._core.operations import Kind
from devplace._core.sites import UNPLACED, Site
from devplace._keep import fetches
from devplace._split.graph import Control, Graph, Loop, Node, Op, Put, Reason, Send, Take, Value
from devplace._split.walks import makers_of


def is_view(node: Node, whole: Site) -> bool:
    """Whether a node only picks out elements of an array, and may do so where that is kept."""
    if not (isinstance(node, Op) and node.kind is Kind.VIEW):
        return False
    is_free = node.reason is not Reason.TAG or node.is_left_home or isinstance(node, Take)
    return is_free or (node.is_on_accelerator and whole.is_cpu)


class Whereabouts(dict[Value, Site]):
    """The site of each value of a graph. Asking about any other value is an error."""

    def __init__(self, graph: Graph, home: Site, arguments: Sequence[Site]) -> None:
        self.home = home
        self.update(zip(graph.params, (site.processor for site in arguments), strict=True))
        self._add(graph)

    def __missing__(self, value: Value) -> Site:
        if value.table is not None:
            return sites.locate(value.table).site.processor
        if value.literal is None:
            raise KeyError(value)
        return self.home

    def is_fetch(self, node: Node) -> bool:
        """Whether a node takes a value from the CPU to an accelerator."""
        is_move = isinstance(node, Send) and node.site is not UNPLACED
        return is_move and fetches.is_fetch(self[node.inputs[0]], node.site)

    def _add(self, graph: Graph) -> None:
        for node in graph.nodes:
            if isinstance(node, Control):
                self._add_control(node)
                continue
            site = node.site
            if isinstance(node, Put) and node.reason is not Reason.WAITS:
                site = self[node.row]  # A stack is where its rows are.
            elif node.inputs and (site is UNPLACED or is_view(node, self[node.inputs[0]])):
                site = self[node.inputs[0]]
            self.update(dict.fromkeys(node.outputs, site))

    def _add_control(self, node: Control) -> None:
        if isinstance(node, Loop):
            self.update(dict.fromkeys(node.body.params, self.home))
            makers = makers_of(node.body.nodes)
            for i, (carry, first) in enumerate(zip(node.carries, node.inputs, strict=True)):
                maker = makers.get(node.body.results[i])
                is_work = maker and maker.site is not UNPLACED and maker.kind is not Kind.VIEW
                self[carry] = node.pinned(i) or (maker.site if maker and is_work else self[first])
        for body in node.bodies:
            self._add(body)
        for i, output in enumerate(node.outputs):
            real = {self[b.results[i]] for b in node.bodies if b.results[i] not in b.blanks}
            self[output] = node.pinned(i) or (real.pop() if len(real) == 1 else self.home)
