"""Save fewer residuals for the backward pass, where light work gives the rest.

What does not fit must go to the CPU and come back, which costs far more than arithmetic. The
chooser weighs the two, in loops and outside them, and `place/remaking.py` applies its answer:

    forward:   y = tanh(x); z = 1 - y      saves y and z      becomes      saves y
    backward:  g * z + g * z * y                                           z = 1 - y; ...
"""

from devplace._core import liveness
from devplace._core.sites import Site
from devplace._keep import fetches
from devplace._keep.chooser import Cost, Options
from devplace._split import rows
from devplace._split.graph import Graph, Node, Op, Value, variables
from devplace._split.place.follow import Found
from devplace._split.place.origins import Instance
from devplace._split.place.remaking import Remaker, Wanted
from devplace._split.walks import walk


def thin(graph: Graph, found: Found, home: Site, large: int) -> Graph:
    """`large` is the size from which a residual is worth any trouble."""
    if not any(node.backward for node in walk(graph.nodes)):
        return graph
    return _Thinner(graph, found, home, large).applied(graph)


class _Thinner(Remaker):
    def __init__(self, graph: Graph, found: Found, home: Site, large: int) -> None:
        super().__init__(graph, found)
        self._home, self._large = home, large
        work = (n for n in walk(graph.nodes) if isinstance(n, Op) and n.site == home)
        light = (
            (variables(n.inputs), n.outputs) for n in work if fetches.is_light(n.eqn, n.contents)
        )
        self._cheap = liveness.chains(light, fetches.LONGEST_CHAIN)

    def wanted(self, graph: Graph) -> list[Wanted]:
        return [self._residuals(node) for node in graph.nodes]

    def _residuals(self, node: Node) -> Wanted:
        """The large values of the forward pass that a node of the backward pass reads."""
        if not node.backward or rows.is_take(node) or node.site != self._home:
            return {}
        found = {v: self.origin(v, {}) for v in node.inputs if v.nbytes >= self._large}
        makers = {v: self.origins.makers.get(origin.value, node) for v, origin in found.items()}
        return {v: origin for v, origin in found.items() if origin.trips or not makers[v].backward}

    def keeping(self, instance: Instance) -> Options:
        return Options(Cost(moved=2 * instance.value.nbytes))

    def can_repeat(self, value: Value) -> bool:
        return value in self._cheap
