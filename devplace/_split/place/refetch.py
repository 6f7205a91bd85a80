"""A fetched value that the backward pass needs is fetched again, not kept.

JAX saves `transfer(w, "gpu")` for the backward pass like any other value, so by the end of the
forward pass every layer's weights would be on the GPU. In a scan it even stacks them there. This
pass offers the chooser the steps that fetch such values again, and `remaking.py` does the rest:

    forward loop:  v = transfer(ws[i]); stack[i] = v.T          (the stack is then dead code)
    backward loop: g @ stack[i]           becomes           g @ transfer(ws[i]).T

A second derivative has two cotangents for each layer, which it adds up much later. They cannot be
made again, so the first is parked on the CPU meanwhile.
"""

from collections.abc import Iterator, Mapping

from devplace._core import avals
from devplace._core.errors import Source
from devplace._core.sites import UNPLACED
from devplace._keep import fetches
from devplace._keep.chooser import Cost, Options
from devplace._split import rows
from devplace._split.fetched import PATIENCE, Fetched, are_few
from devplace._split.graph import Graph, Loop, Node, Op, Send, Value
from devplace._split.place import rebuild
from devplace._split.place.follow import Found, Pull, is_fetch
from devplace._split.place.origins import Instance
from devplace._split.place.remaking import Remaker, Wanted
from devplace._split.place.saving import can_be_saved
from devplace._split.policy import LARGE_BYTES, Policy
from devplace._split.prune import prune
from devplace._split.walks import walk

_ROOM_ON_CPU = 8
"""A byte that is held on the CPU counts for this many times less than one on an accelerator."""


def refetch(graph: Graph, policy: Policy, found: Found) -> Graph:
    has_moves = any(isinstance(n, Send) and n.site is not UNPLACED for n in walk(graph.nodes))
    if not (has_moves and policy.holds_values):
        return prune(graph)
    refetcher = _Refetcher(graph, policy, found)
    rewritten = refetcher.applied(graph)
    if refetcher.read_inside(rewritten) <= refetcher.read_inside(graph):
        return rewritten
    # A loop or an arm now reads a fetch in place of a residual. That fetch may be long past.
    return _Refetcher(rewritten, policy, found).applied(rewritten)


class _Refetcher(Remaker):
    def __init__(self, graph: Graph, policy: Policy, found: Found) -> None:
        super().__init__(graph, found)
        self._fetched = Fetched(policy, lambda value: found[value].site)
        self._fetched.note_all(graph)
        self._terms = self._find_terms(graph)

    def read_inside(self, graph: Graph) -> set[tuple[Value, Source]]:
        """The large fetches that each loop or branch, known by its source, takes from outside."""
        reads = ((v, n.source) for n in walk(graph.nodes) if n.bodies for v in n.reads)
        return {(value, source) for value, source in reads if self._fetched.is_large(value)}

    def _find_terms(self, graph: Graph) -> set[Value]:
        """The large cotangents that wait for another, and go back to the CPU as part of the sum."""
        sent, terms = set[Value](), set[Value]()
        for node in reversed([*walk(graph.nodes)]):
            if isinstance(node, Send) and self.found[node.outputs[0]].pull is Pull.RETURNED:
                sent.update(v for v in node.inputs if v.nbytes >= LARGE_BYTES)
            is_light = isinstance(node, Op) and fetches.is_light(node.eqn, node.contents)
            if sent.isdisjoint(node.outputs) or not (is_light or isinstance(node, Send)):
                continue
            size = avals.size(node.outputs[0].aval)
            sent.update(alike := [v for v in node.inputs if avals.size(v.aval) == size])
            parts = [*filter(self._is_cotangent, alike)]
            if rows.is_take(node):
                terms.update(node.outputs)
            elif len(parts) > 1:
                terms.update(parts)
        return terms

    def _is_cotangent(self, value: Value) -> bool:
        maker = self.origins.makers.get(value)
        is_weight = self.found[value].site.is_cpu or self._fetched[value].fetches
        return bool(maker and maker.backward and not is_weight)

    def wanted(self, graph: Graph) -> list[Wanted]:
        self._hoisted = self._hoisted_from(self.path[-1][0]) if self.path else set()
        self._to_park, wanted = set[Instance](), list[Wanted]()
        for node, idle in zip(graph.nodes, self._idle(graph), strict=True):
            origins, inside = {}, self._hoisted_from(node)
            for value in (*node.reads, *(node.outputs if rows.is_take(node) else ())):
                if value in self.names or value in inside:
                    continue
                origin = self.origin(value, {})
                is_term = value in self._terms and self._is_cotangent(origin.value)
                if is_term and (value in idle or origin.trips):
                    is_wanted = True
                    self._to_park.add(origin)
                elif origin.value is not value:
                    is_wanted = self._is_residual_to_replace(origin)
                else:
                    is_wanted = value in idle
                if value in self._hoisted or (is_wanted and node.source.is_differentiated):
                    origins[value] = origin
            wanted.append(origins)
        return wanted

    def keeping(self, instance: Instance) -> Options:
        size, on_cpu = instance.value.nbytes, self.found[instance.value].site.is_cpu
        keep, park = Cost(held=size / _ROOM_ON_CPU if on_cpu else size), None
        if instance in self._to_park and can_be_saved(instance.value):
            park = Cost(held=size / _ROOM_ON_CPU, moved=2 * size)
        return Options(keep, park=park)

    def can_repeat(self, value: Value) -> bool:
        return value in self.origins.makers and self._fetched[value].steps > 0

    def is_alive_anyway(self, value: Value) -> bool:
        is_in_the_way = self._hoisted and self._fetched.is_large(value)
        return super().is_alive_anyway(value) and not is_in_the_way

    def origin(self, value: Value, trips: Mapping[Loop, Instance]) -> Instance:
        """`residuals=` need not park what can be fetched again."""
        origin = super().origin(value, trips)
        unparked = self.origins.unparked(origin, self.path)
        return unparked if self._fetched[unparked.value].fetches else origin

    def _idle(self, graph: Graph) -> Iterator[set[Value]]:
        """For each node, the large values that it reads and that have long been in the way.

        Time is counted in the bytes that have streamed by. A residual is idle after any, so the
        last layer is kept and the others are not. What a backward pass makes has more patience.
        """
        results, used_at = set(graph.results), dict[Value, int]()
        streamed = streamed_forward = passed = largest = 0
        for node in graph.nodes:
            if node.backward:  # From here on, all are later readers, such as a `checkpoint`'s work.
                passed = streamed_forward
            idle = set()
            for value in filter(used_at.__contains__, node.reads):
                maker = self.origins.makers[value]
                if not maker.backward:
                    is_idle = passed > used_at[value]
                else:
                    is_idle = streamed - used_at[value] > PATIENCE * largest
                if is_idle:
                    idle.add(value)
                elif node.backward == maker.backward:
                    used_at[value] = streamed
            yield idle
            for value in node.outputs:
                is_term = value in self._terms
                if value.nbytes >= LARGE_BYTES and (is_term or is_fetch(node, self.found)):
                    streamed, largest = streamed + value.nbytes, max(largest, value.nbytes)
                    streamed_forward = streamed_forward if node.backward else streamed
                if (is_term or self._fetched.is_large(value)) and value not in results:
                    used_at[value] = streamed

    def _is_residual_to_replace(self, origin: Instance) -> bool:
        """Whether a value from a stack or an arm is fetched, or can be had here for nothing."""
        value, makeup, at = origin.value, self._fetched[origin.value], self.found[origin.value]
        if makeup.fetches or self.origins.is_visible(origin, self.path):
            return True
        if not makeup.steps:
            return False
        if at.holds_on and at.site.is_cpu:
            return True  # It is a part of an array that waits there, or light work on one.
        if value.nbytes >= LARGE_BYTES:
            return True  # It is made from smaller values, which the chooser may keep instead.
        # The next fetch need not wait for a stack of indices.
        return not makeup.needs and rebuild.is_count(value)

    def _hoisted_from(self, node: Node) -> set[Value]:
        """The fetches that were written in a loop's body, if there are too many to hold at once.

        When JAX differentiates a scan, it may move what is the same on each trip in front of it.
        """
        if not isinstance(node, Loop):
            return set()
        read = [v for v in node.body.free if self._fetched.is_large(v)]
        if are_few(read):
            return set()
        bodies = {code for inner in walk(node.body.nodes) for code in inner.source.functions}
        bodies -= node.source.functions
        return {v for v in read if bodies & self.origins.makers[v].source.functions}
