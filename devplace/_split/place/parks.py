"""The transfers that `residuals=` adds: leave out those that free nothing.

A region parks all that it saves, since it cannot see where its inputs come from. The whole program
shows that some are alive anyway, like an argument. (`refetch.py` sees to streamed weights.)

    parked = transfer(x, "cpu")        # `x` is an argument, so both transfers are dropped,
    g * transfer(parked, "home")       # and this is `g * x`.
"""

from collections.abc import Sequence

from devplace._core.errors import error
from devplace._core.operations import Kind
from devplace._split import rows
from devplace._split.graph import Graph, Loop, Node, Op, Send, Value, variables
from devplace._split.place.origins import Origins
from devplace._split.policy import Policy
from devplace._split.walks import each_node, inside, readers_of, upstream, walk, without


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
    dropper = _Dropper(graph)
    graph = _without_whole_fetches(without(graph, dropper.drop, dropper.names))
    return each_node(graph, lambda n: inside(n, _gathered) if isinstance(n, Loop) else n)


def _in_one_pass(first: Node, second: Node) -> bool:
    if first.backward and second.backward:
        return first.source.backward_passes == second.source.backward_passes
    return first.backward == second.backward


def _is_at_hand(node: Node) -> bool:
    """Whether a node gives a value that is ready for use, and not a part of a parked one."""
    if isinstance(node, Send):
        return node.parking == "back" and not node.to
    return isinstance(node, Op) and node.kind is not Kind.VIEW


def _without_whole_fetches(graph: Graph) -> Graph:
    """Leave a value where it waits if it is only sliced and sent on, as a stack of weights is."""

    def passes_on(node: Node | None) -> bool:
        return isinstance(node, Send) or (node is not None and node.kind is Kind.VIEW)

    def through(node: Node) -> Sequence[Value]:
        if isinstance(node, Send):
            return () if node.to else node.inputs[:1]
        return () if rows.is_take(node) else node.inputs

    readers = readers_of(graph).items()
    needed = upstream(graph, (v for v, nodes in readers if not all(map(passes_on, nodes))), through)

    def drop(node: Node) -> Value | None:
        is_fetch = isinstance(node, Send) and node.parking == "back"
        return node.inputs[0] if is_fetch and node.outputs[0] not in needed else None

    return without(graph, drop, {})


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
        self.names: dict[Value, Value] = {}
        self._parked: dict[object, Value] = {}
        self._path = Origins(graph).path
        self._stacked: dict[Value, Value] = {}

    def drop(self, node: Node) -> Value | None:
        """What to read in place of a node's output, if the node can go."""
        if isinstance(node, Send) and node.parking:
            (value,), (sent,) = node.inputs, node.outputs
            if node.parking == "back":
                same = self._in_place_of_fetch(node)
            elif self._is_kept_anyway(value):
                same = value
            else:
                same = self._parked.setdefault((self._path(sent), value, node.to), sent)
            if same is not sent:
                return same
        if isinstance(node, Loop):
            self._forward_stacks(node)
        self._makers.update(dict.fromkeys(node.outputs, node))
        return None

    def _is_kept_anyway(self, value: Value) -> bool:
        node = self._makers.get(value)
        if node is None:
            return value in self._arguments or value.literal is not None or value.table is not None
        if value in self._stacked:
            return self._is_kept_anyway(self._stacked[value])
        if node.kind is Kind.FILL:
            return not variables(node.inputs)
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
            if not rows.is_put(node):
                continue
            value, index = node.leaders[0], None
            self._stacked[stack] = value
            while (node := self._makers.get(value)) and rows.is_take(node):
                value, *indices = node.inputs
                if index := next(iter(indices), None):
                    break
            if index is loop.index and value.aval == stack.aval:
                self.names[stack] = value
