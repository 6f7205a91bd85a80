"""`residuals=`, as a constraint: what its region hands to a backward pass is pinned to a site.

A region that is differentiated marks its own residuals with transfers, "out" and "back", since it
cannot know whether one program will hold both passes. Where one does, the transfers give way to
pins, and `rematerialize` parks only what it cannot have for less:

    p = transfer(y, "cpu", "out")                       y is pinned to the CPU
    g * transfer(p, "home", "back")       becomes       g * y

The others stay, as in the two programs of `jax.grad(devplace.jit(f))`, unless they free nothing.
"""

from collections.abc import Collection, Sequence
from functools import partial

from devplace._core import avals
from devplace._core.errors import error
from devplace._core.operations import Kind
from devplace._core.sites import Site
from devplace._split.graph import Graph, Loop, Node, Send, Take, Value, variables
from devplace._split.memory.origins import Origins
from devplace._split.policy import Policy
from devplace._split.stacking import can_be_saved
from devplace._split.walks import readers_of, upstream, walk, without


def as_pins(graph: Graph, policy: Policy) -> tuple[Graph, dict[Value, Site]]:
    """The graph, and the site at which each of some values waits if a backward pass needs it."""
    nodes = [*walk(graph.nodes)]
    marked = [node for node in nodes if isinstance(node, Send) and node.parking]
    pins = {}
    for node in nodes:
        if site := next((tag.residuals for tag in reversed(node.tags) if tag.residuals), None):
            carries = node.carries if isinstance(node, Loop) else ()
            pins.update(dict.fromkeys((*node.outputs, *carries), policy.reach(site)))
    if not policy.holds_values:
        _refuse_to_park(nodes, pins, policy)
        return graph, {}
    # A stack's rows are paired once the transfers of the whole stack are out of the way.
    while marked and (paired := _paired(graph)):
        names: dict[Value, Value] = {}
        graph = without(graph, partial(_input_if, paired), names)
        for send in marked:
            if send.outputs[0] in paired and send.to and send.parking == "out":
                pins[names[send.outputs[0]]] = policy.reach(send.to)
    if marked:
        graph = _without_whole_fetches(_without_pointless_parks(graph))
    return graph, {
        v: site for v, site in pins.items() if can_be_saved(v) and avals.size(v.aval) > 1
    }


def _refuse_to_park(nodes: Sequence[Node], pins: dict[Value, Site], policy: Policy) -> None:
    parks: list[tuple[Node, Site]] = [
        (n, n.to) for n in nodes if isinstance(n, Send) and n.parking == "out" and n.to
    ]
    parks += [(n, pins[v]) for n in nodes if n.backward for v in n.outputs if v in pins]
    for node, site in parks:
        if policy.reach(site) != policy.home.site:
            raise error(
                "a jax.jit keeps all of its values on one device, so residuals cannot wait on"
                f" {site.name}. Put devplace.orchestrate around the call of that jit. If it is"
                " your own jax.jit, you can write devplace.jit in its place.",
                node.source,
            )


def _input_if(outputs: Collection[Value], node: Node) -> Value | None:
    return node.inputs[0] if isinstance(node, Send) and node.outputs[0] in outputs else None


def _paired(graph: Graph) -> set[Value]:
    """The outputs of the marked transfers that send a value out and bring it back."""
    origins, paired = Origins(graph), set[Value]()
    for send in walk(graph.nodes):
        if isinstance(send, Send) and send.parking == "back" and can_be_saved(send.inputs[0]):
            before = origins.of(send.inputs[0], {}, origins.path(send.outputs[0])).value
            maker = origins.makers.get(before)
            if before in paired or (isinstance(maker, Send) and maker.parking == "out"):
                paired |= {before, *send.outputs}
    return paired


def _without_pointless_parks(graph: Graph) -> Graph:
    """Park a value once, and not at all if it is alive anyway, as an argument is."""
    arguments, path = set(graph.params), Origins(graph).path
    makers, stacked, names = dict[Value, Node](), dict[Value, Value](), dict[Value, Value]()
    parked: dict[object, Value] = {}

    def is_alive_anyway(value: Value) -> bool:
        node = makers.get(value)
        if node is None:
            return value in arguments or value.literal is not None or value.table is not None
        if value in stacked:
            return is_alive_anyway(stacked[value])
        return not variables(node.inputs) if node.kind is Kind.FILL else isinstance(node, Take)

    def note_stacks(loop: Loop) -> None:
        taken = {take.outputs[0]: take.stack for take in loop.takes}
        for stack, put in loop.puts.items():
            stacked[stack] = put.row
            if put.row in taken and taken[put.row].aval == stack.aval:
                names[stack] = taken[put.row]  # A stack of the rows of its input is that input.

    def drop(node: Node) -> Value | None:
        if isinstance(node, Send) and node.parking == "out":
            (value,), (sent,) = node.inputs, node.outputs
            first = parked.setdefault((path(sent), value, node.to), sent)
            if is_alive_anyway(value) or first is not sent:
                return value if is_alive_anyway(value) else first
        if isinstance(node, Loop):
            note_stacks(node)
        makers.update(dict.fromkeys(node.outputs, node))
        return None

    return without(graph, drop, names)


def _without_whole_fetches(graph: Graph) -> Graph:
    """Leave a value where it waits if it is only sliced and sent on, as a stack of weights is."""

    def passes_on(node: Node | None) -> bool:
        return isinstance(node, Send) or (node is not None and node.kind is Kind.VIEW)

    def through(node: Node) -> Sequence[Value]:
        if isinstance(node, Send):
            return () if node.to else node.inputs[:1]
        return () if isinstance(node, Take) else node.inputs

    readers = readers_of(graph).items()
    needed = upstream(graph, (v for v, nodes in readers if not all(map(passes_on, nodes))), through)

    def drop(node: Node) -> Value | None:
        is_fetch = isinstance(node, Send) and node.parking == "back"
        return node.inputs[0] if is_fetch and node.outputs[0] not in needed else None

    return without(graph, drop, {})
