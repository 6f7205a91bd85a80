"""The transfers that `residuals=` adds: leave out those that free nothing.

A region parks all that it saves, since it cannot see where its inputs come from. The whole program
shows that some are alive anyway, like an argument. (`refetch.py` sees to streamed weights.)

    parked = transfer(x, "cpu")        # `x` is an argument, so both transfers are dropped,
    g * transfer(parked, "home")       # and this is `g * x`.
"""

from devplace._core.errors import error
from devplace._core.operations import Kind
from devplace._core.sites import Site
from devplace._split import rows
from devplace._split.graph import (
    Graph,
    Loop,
    Node,
    Op,
    Send,
    Value,
    each_node,
    inside,
    renamed,
    walk,
)
from devplace._split.policy import Policy


def drop_pointless(graph: Graph, policy: Policy) -> Graph:
    marked = [node for node in walk(graph.nodes) if isinstance(node, Send) and node.parking]
    if not marked:
        return graph
    for send in () if policy.holds_values else marked:
        if send.parking == "out" and send.to and policy.reach(send.to) != policy.home.site:
            raise error(
                "a jax.jit keeps all of its values on one device, so residuals cannot wait on"
                f" {send.to.name}. Put devplace.orchestrate around the call of that jit. If it is"
                " your own jax.jit, you can write devplace.jit in its place.",
                send.source,
            )
    graph = _without_whole_fetches(_Dropper(graph).graph(graph))
    return each_node(graph, lambda n: inside(n, _gathered) if isinstance(n, Loop) else n)


def _in_one_pass(first: Node, second: Node) -> bool:
    if first.backward and second.backward:
        return first.source.backward_passes == second.source.backward_passes
    return first.backward == second.backward


def _is_view(node: Node) -> bool:
    return isinstance(node, Op) and node.operation.kind is Kind.VIEW


def _is_at_hand(node: Node) -> bool:
    """Whether a node gives a value that is ready for use, and not a part of a parked one."""
    if isinstance(node, Send):
        return node.parking == "back" and not node.to
    return isinstance(node, Op) and not (_is_view(node) or rows.is_take(node))


def _computed_with(graph: Graph) -> set[Value]:
    """The values that some work reads, as opposed to their only being sliced and sent on."""
    nodes = list(walk(graph.nodes))
    found = {*graph.results, *(v for node in nodes for body in node.bodies for v in body.results)}
    for node in reversed(nodes):
        is_send = isinstance(node, Send)
        if rows.is_take(node) or (isinstance(node, Send) and node.to):
            continue
        if not (is_send or _is_view(node)) or not found.isdisjoint(node.outputs):
            found.update(node.inputs[:1] if is_send else node.inputs)
    return found


def _without_whole_fetches(graph: Graph) -> Graph:
    """Leave a value where it waits if it is only sliced and sent on, as a stack of weights is."""
    needed, names = _computed_with(graph), dict[Value, Value]()

    def visit(graph: Graph) -> Graph:
        nodes = []
        for node in graph.nodes:
            node = inside(renamed(node, names), visit)
            if isinstance(node, Send) and node.parking == "back" and node.outputs[0] not in needed:
                names[node.outputs[0]] = node.inputs[0]
            else:
                nodes.append(node)
        return graph.having(nodes, (names.get(v, v) for v in graph.results))

    return visit(graph)


def _gathered(body: Graph) -> Graph:
    """Fetch a trip's residuals at its start, and park them at its end.

    The work between is then one segment, which can run while the next trip's values travel.
    """
    read = {*body.results, *(v for n in body.nodes if not rows.is_put(n) for v in n.reads)}
    early = set[Value]()

    def rank(node: Node) -> int:
        way = node.parking if isinstance(node, Send) else None
        if rows.is_take(node) or (way == "back" and node.inputs[0] in early and not node.after):
            early.update(node.outputs)
            return 0
        if rows.is_put(node):
            return 3
        return 2 if way == "out" and node.outputs[0] not in read else 1

    return body.having(sorted(body.nodes, key=rank))


class _Dropper:
    """Removes the parks that free nothing, in one walk over the program."""

    def __init__(self, graph: Graph) -> None:
        self._arguments = set(graph.params)
        self._makers: dict[Value, Node] = {}
        self._names: dict[Value, Value] = {}
        self._stacked: dict[Value, Value] = {}

    def graph(self, graph: Graph) -> Graph:
        nodes, parked = list[Node](), dict[tuple[Value, Site | None], Value]()
        for node in graph.nodes:
            node = inside(renamed(node, self._names), self.graph)
            if isinstance(node, Send) and node.parking:
                (value,), (sent,) = node.inputs, node.outputs
                if node.parking == "back":
                    same = self._in_place_of_fetch(node)
                elif self._is_kept_anyway(value):
                    same = value
                else:
                    same = parked.setdefault((value, node.to), sent)
                if same is not sent:
                    self._names[sent] = same
                    continue
            if isinstance(node, Loop):
                self._forward_stacks(node)
            self._makers.update(dict.fromkeys(node.outputs, node))
            nodes.append(node)
        return graph.having(nodes, (self._names.get(v, v) for v in graph.results))

    def _is_kept_anyway(self, value: Value) -> bool:
        node = self._makers.get(value)
        if node is None:
            return value in self._arguments or value.literal is not None or value.table is not None
        if value in self._stacked:
            return self._is_kept_anyway(self._stacked[value])
        if isinstance(node, Op) and node.operation.kind is Kind.FILL:
            return all(v.literal is not None for v in node.inputs)
        return rows.is_take(node)

    def _in_place_of_fetch(self, send: Send) -> Value:
        """What the readers of a value that comes back should read.

        JAX also splits a region to move work out of a loop, and again under `checkpoint`. A value
        would then leave and come back within one pass, so it stays.
        """
        (value,), (fetched,) = send.inputs, send.outputs
        park = self._makers.get(value)
        if isinstance(park, Send) and park.parking == "out" and _in_one_pass(park, send):
            return park.inputs[0]
        if send.to and park and _in_one_pass(park, send) and _is_at_hand(park):
            return value  # It was computed again, or has come back already.
        # The second half of a fetch that was left out goes too.
        is_half = isinstance(park, Send) and park.parking == "back" and park.to
        return fetched if send.to or is_half else value

    def _forward_stacks(self, loop: Loop) -> None:
        """Note what a scan stacks. A stack of the slices of its input is that input."""
        for result, stack in zip(loop.body.results, loop.outputs, strict=True):
            node = self._makers.get(result)
            if not (isinstance(node, Op) and node.stacks and node.leaders):
                continue
            value, index = node.leaders[0], None
            self._stacked[stack] = value
            while (node := self._makers.get(value)) and rows.is_take(node):
                value, *indices = node.inputs
                if index := next(iter(indices), None):
                    break
            if index is loop.body.params[-1] and value.aval == stack.aval:
                self._names[stack] = value
