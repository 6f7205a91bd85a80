"""Which arrays wait on the CPU, and which work can be done on them there.

An array *waits* if it is on the CPU and the program fetches it, or something that light work makes
of it. Light work on such arrays runs where they are, and its results wait too:

    w = jnp.take(ws, i, axis=0).astype(bfloat16)    # On the CPU, so that one layer crosses.
    h = h @ transfer(w, "gpu")
    penalty = (ws**2).sum()                         # On the CPU, so that one scalar crosses.

`follow` carries the mark from value to value, through loops, branches and derivatives.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from devplace._core import avals
from devplace._core.operations import Kind
from devplace._core.sites import Site
from devplace._core.survey import Trait
from devplace._keep import fetches
from devplace._split.graph import Graph, Node, Op, Send, Value
from devplace._split.policy import LARGE_BYTES, Policy
from devplace._split.walks import renamed, upstream, walk

_FAR_SMALLER = 16
"""Another operand goes to a waiting array only if it is this many times smaller."""


def is_light(node: Op) -> bool:
    """Whether a node is light work, or a loop of it that is quicker than moving its arrays."""
    return fetches.is_light(node.eqn, node.contents)


def bound_for_fetches(graph: Graph, policy: Policy, by_any_work: bool = False) -> set[Value]:
    """The values from which light work alone, or any work, leads to a fetch."""

    def is_fetch(node: Node) -> bool:
        if not isinstance(node, Send) or node.transposed or node.parking:
            return False
        return fetches.is_fetch(None, node.to and policy.reach(node.to))

    def through(node: Node) -> Sequence[Value]:
        if isinstance(node, Send):
            return node.inputs[:1] if node.to is None or node.parking else ()
        if isinstance(node, Op) and (by_any_work or is_light(node)):
            return node.inputs[:1] if node.kind is Kind.VIEW else node.inputs
        return ()

    fetched = [node.inputs[0] for node in walk(graph.nodes) if is_fetch(node)]
    return upstream(graph, fetched, through) if fetched else set()


def with_fetches(
    nodes: Iterable[Node], given: Iterable[Value], waits: Callable[[Value], bool]
) -> Iterator[Node]:
    """A graph's nodes, with a fetch before each that reads a waiting value on an accelerator.

    So a layer is taken from its stack, and later fetched again, even if the work before its
    transfer is heavy, or an annotation keeps that off the CPU. Of the values from outside the
    graph, that holds for those that are `given`. Any other moves as a whole.
    """
    stored, copies = set(filter(waits, given)), dict[tuple[Value, Site], Value]()
    for node in nodes:
        is_work = isinstance(node, Op) and not node.stacks and node.kind is not Kind.VIEW
        if isinstance(node, Send):
            copies[node.inputs[0], node.site] = node.outputs[0]
        elif is_work and node.site.is_local and not node.site.is_cpu:
            far = [v for v in node.inputs if v in stored]
            for value in (v for v in far if (v, node.site) not in copies):
                yield (send := Send.of(value, node.site, node))
                copies[value, node.site] = send.outputs[0]
            node = renamed(node, {v: copies[v, node.site] for v in far}) if far else node
        stored.update(filter(waits, node.outputs))
        yield node


def can_run_there(
    node: Op, waiting: list[Value], is_bound: bool, crossing: Callable[[Value], int]
) -> bool:
    """Whether a node should run on the CPU, given those of its inputs that wait there.

    `is_bound` says that its result is fetched. `crossing` gives the bytes that would have to go to
    the CPU for another input.
    """
    if Trait.MESHED in node.contents.traits or any(avals.is_offloaded(v.aval) for v in waiting):
        return False
    largest = max(v.nbytes for v in waiting)
    brought = max((crossing(v) for v in node.inputs if v not in waiting), default=0)
    light = is_light(node)
    if is_bound and light:
        return brought <= largest
    # A product that only sums over its factors, as `vdot` does, is as light as a sum.
    is_sum = node.name == "dot_general" and node.contents.cost <= 2 * avals.size(waiting[0].aval)
    if largest < LARGE_BYTES or not (light or is_sum):
        return False
    if brought <= fetches.SCALAR_BYTES:
        return True
    # A factor for each layer comes to the weights. A batch that they are spread over does not.
    grows = max(avals.size(v.aval) for v in node.outputs) > max(avals.size(v.aval) for v in waiting)
    return _FAR_SMALLER * brought <= largest and not grows
