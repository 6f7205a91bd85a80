"""Values that are cheaper to make again than to send.

`jnp.zeros((1000, 1000))` should not cross to the CPU: the segment there can make its own. Nor
should a broadcast: its operand crosses instead. Such a node has no segment of its own, and is
copied into each that reads it.

    z = 2 * jnp.ones((1000, 1000))    # Neither operation runs at home,
    on("cpu")(jnp.dot)(z, x)          # for this segment has both.
"""

from collections.abc import Sequence

from devplace._core import avals
from devplace._core.errors import Source
from devplace._core.operations import Kind
from devplace._core.sites import UNPLACED, Site
from devplace._keep.fetches import SCALAR_BYTES
from devplace._split.graph import (
    Control,
    Copy,
    Graph,
    Loop,
    Node,
    Op,
    Reason,
    Role,
    Send,
    Value,
    variables,
)
from devplace._split.policy import LARGE_BYTES
from devplace._split.walks import each_node, rebuilt_values, walk

_AS_IN_EYE = ("add", "eq", "convert_element_type")
"""What `jnp.eye` does to two `iota`s."""
_LONGEST_CHAIN = 4


def fills(graph: Graph) -> dict[Value, int]:
    """The values that any site can fill in for itself, each with the bytes that it needs for that.

    Those are broadcasts and, for a few steps, large views of them, and large results of elementwise
    work on one scalar's.
    """
    needs, steps = dict[Value, int](), dict[Value, int]()
    for node in walk(graph.nodes):
        if not isinstance(node, Op):
            continue
        row, operands = node.operation, variables(node.inputs)
        if row.kind is not Kind.FILL:
            is_plain = row.kind is Kind.ELEMENTWISE or row.keeps_elements
            if not is_plain or needs.keys().isdisjoint(operands):
                continue
        needed = sum(needs.get(v, v.nbytes) for v in operands)
        chain, output = 1 + max((steps.get(v, 0) for v in operands), default=0), node.outputs[0]
        is_cheap = (needed <= SCALAR_BYTES or row.keeps_elements) and chain <= _LONGEST_CHAIN
        if row.kind is Kind.FILL or (is_cheap and output.nbytes >= LARGE_BYTES):
            needs[output], steps[output] = needed, chain
    return needs


def choose_roles(graph: Graph) -> Graph:
    from_nothing, filled = set[Value](), fills(graph)

    def choose(node: Node) -> Node:
        needs_nothing = all(v.literal is not None or v in from_nothing for v in node.inputs)
        if isinstance(node, Loop):
            from_nothing.update(node.body.params[len(node.inputs) :])  # Any site has the index.
        elif node.reason is Reason.WAITS and any(v.nbytes >= LARGE_BYTES for v in node.inputs):
            pass  # Rebuilt beyond its fetch, it would bring its operand there, to stay.
        elif isinstance(node, Op):
            row, at_home = node.operation, node.reason is Reason.HOME
            is_filled = not filled.keys().isdisjoint(node.outputs)
            is_cheap = row.kind is Kind.FILL or (at_home and (row.keeps_elements or is_filled))
            is_free = node.is_left_home or node.is_on_accelerator
            is_index = row.counts and is_free and is_count(node.outputs[0])
            is_pattern = row.keeps_elements or node.name in _AS_IN_EYE
            if is_cheap or (needs_nothing and (is_pattern or is_index)):
                node = node.replace(role=Role.REBUILT)
            elif node.name == "add_any" and at_home:
                node = node.replace(role=Role.BOOKKEEPING)
        if needs_nothing and (node.role is Role.REBUILT or isinstance(node, Send)):
            from_nothing.update(node.outputs)
        return node

    return each_node(graph, choose)


def is_count(value: Value) -> bool:
    """Whether a value is one integer or boolean."""
    return avals.is_numpy(value.aval) and not value.aval.shape and value.aval.dtype.kind in "biu"


def materialize(graph: Graph, result_sites: Sequence[Site]) -> Graph:
    """Make real arrays of the rebuilt values and literals that Python handles.

    Those are results, and the inputs of driven nodes. No segment reads them, so none makes them.
    """
    makers = rebuilt_values(graph.nodes)

    def real(value: Value, site: Site, nodes: list[Node]) -> Value:
        maker = makers.get(value)
        if not maker and value.literal is None:
            return value
        if maker and maker.site is not UNPLACED and avals.total(maker.inputs) >= value.nbytes:
            site = maker.site  # Less crosses if it is made where its operands are.
        neighbour = maker or next(reversed(nodes), None)
        source = neighbour.source if neighbour else Source.here()
        copy = Copy(inputs=(value,), outputs=(Value(value.aval),), source=source)
        nodes.append(copy.replace(site=site.processor, role=Role.BOOKKEEPING))
        return copy.outputs[0]

    def visit(graph: Graph, result_sites: Sequence[Site]) -> Graph:
        nodes: list[Node] = []
        for node in graph.nodes:
            if node.is_driven or isinstance(node, Send):
                pairs = zip(node.inputs, node.input_sites, strict=True)
                node = node.replace(inputs=tuple(real(*pair, nodes) for pair in pairs))
                if isinstance(node, Control):
                    node = node.replace(graphs=tuple(visit(g, node.sites) for g in node.graphs))
            nodes.append(node)
        results = [real(*pair, nodes) for pair in zip(graph.results, result_sites, strict=True)]
        return graph.having(nodes, results)

    return visit(graph, result_sites)
