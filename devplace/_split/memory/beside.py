"""Working beside the weights: a product with few rows runs on the CPU if that beats a fetch.

    fetch w3; h = tanh(h @ w3); fetch w4; h = tanh(h @ w4)    ->    both layers on the CPU

The weights that are read most, and of those the first, are given the room at home. One minimum cut
then chooses a side for all work that is free to move, by its seconds and those of the crossings. So
the small work between two products goes with them, as does a cache that only they use, and a token
crosses a few times and not at every layer. A product with many rows is not free: it stays at home
and fetches the same weights.

Work leaves home only if it is connected to a product whose weights are an argument or a table on
the CPU. The rest of the planner treats what has left as if it had been annotated.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from devplace._core import avals, liveness, operations, sides, sites
from devplace._core.operations import Kind
from devplace._core.prices import Speeds
from devplace._core.sites import HOST, UNPLACED, Site
from devplace._core.survey import Trait
from devplace._kernels.limits import trips_for
from devplace._split import weights
from devplace._split.graph import (
    Branch,
    Graph,
    Loop,
    Node,
    Op,
    Reason,
    Role,
    RowOp,
    Send,
    Take,
    Value,
)
from devplace._split.memory.buffers import Buffers
from devplace._split.memory.resident import in_two
from devplace._split.walks import copied, each_node, inside, joins, readers_of, upstream, walk

_HOME, _CPU = 0, 1
"""The vertices that stand for all that is pinned to either side."""

_MOST_TRIES = 3

_PASSES_FOR_A_COPY = 3
"""New memory is cleared, and then the array is read and written there."""

_SMALLEST_BIAS = 256
"""An argument with fewer entries is as likely to be a prompt, which is new in each call."""

_PORTABLE = frozenset(
    name
    for name in operations.LIGHT | operations.named(Kind.PRODUCT, Kind.LOOP)
    if operations.of(name).kind is not Kind.PLACEMENT and not name.startswith(("random_", "rng_"))
)
"""What gives the same on a CPU but for rounding. Some random generators do not."""


class Offer(NamedTuple):
    graph: Graph
    resident: tuple[Value, ...]
    """The weights that it counts on having at home."""
    rows: int = 0
    """The bytes of the first rows of stacks, on which it counts too."""


def _trips(graph: Graph, trips: int = 1) -> Iterator[tuple[Node, int]]:
    for node in graph.nodes:
        yield node, trips
        for body in node.bodies:
            yield from _trips(
                body, trips * (trips_for(node.length) if isinstance(node, Loop) else 1)
            )


def _is_free(node: Node, home: Site) -> bool:
    if not isinstance(node, Op) or node.site != home or node.reason is not Reason.HOME:
        return False
    is_odd = Trait.MESHED in node.contents.traits or any(
        avals.is_offloaded(v.aval) for v in (*node.inputs, *node.outputs)
    )
    return node.contents.primitives <= _PORTABLE and not (is_odd or node.effects or node.backward)


def is_worth_asking(graph: Graph, home: Site, speeds: Speeds) -> bool:
    """Whether some product could be quicker on the CPU than a fetch of its weights."""
    return any(
        speeds.work(node.contents.cost, 0, on_cpu=True) < speeds.crossing(avals.total(node.inputs))
        for node in walk(graph.nodes)
        if node.site == home and weights.operands(node)
    )


class Beside:
    """The offers for one graph. The arguments at the positions in `movable` can start anywhere.

    Those in `copyable`, and tables, can start at home as well as where they are.
    """

    def __init__(
        self,
        graph: Graph,
        buffers_of: Callable[[Graph], Buffers],
        movable: Collection[int],
        speeds: Speeds,
        copyable: Collection[int] = (),
    ) -> None:
        self._for = lambda other: Beside(other, buffers_of, movable, speeds, copyable)
        self._copyable = {graph.params[i] for i in copyable}
        self._graph, self._buffers = graph, buffers_of(graph)
        self._kept = self._buffers.kept
        self._movable, self._speeds = {self._graph.params[i] for i in movable}, speeds
        self._trips = dict(_trips(self._graph))
        self._stored = {*self._graph.params, *(v for v in self._graph.free if v.table is not None)}
        free = [node for node in self._trips if _is_free(node, self._kept.home)]
        self._unpacking = weights.Unpacking(self._graph, filter(weights.operands, free))
        self._free = self._small_enough(free)
        self._weights = self._by_worth()
        self._offer = functools.cache(self._offer_for)
        self._with_rows = functools.cache(self._with_rows_for)

    def _small_enough(self, free: Sequence[Node]) -> list[Node]:
        """On large arrays only the kernel's products are free, and light work that leads to one."""
        products = self._unpacking.sources

        def is_small(node: Node) -> bool:
            return not any(map(weights.is_matrix, (*node.inputs, *node.outputs)))

        read = [v for node in free if node in products or is_small(node) for v in node.inputs]
        leading = upstream(self._graph, read, lambda node: node.inputs if node.is_light else ())

        def is_on_the_way(node: Node) -> bool:
            written = [*filter(weights.is_matrix, node.outputs)]
            return leading.issuperset(written) or isinstance(node, RowOp)

        return [
            n for n in free if n in products or is_small(n) or (n.is_light and is_on_the_way(n))
        ]

    def _by_worth(self) -> list[Value]:
        """The weights and caches in the order in which they get room. So experts come last."""
        reads, state = defaultdict[Value, float](float), {*self._buffers.successors.values()}
        for node in self._free:
            reads.update({value: self._trips[node] for value in node.inputs if value in state})
            for value, share in self._unpacking.sources.get(node, {}).items():
                if value in self._stored and value in self._buffers.managed and value not in state:
                    reads[value] += self._trips[node] * min(share, 1)
        return sorted(reads, key=lambda value: -round(math.log2(reads[value])))

    def within(self, room: float, crowded_out: Callable[[Offer], float]) -> Offer | None:
        """The offer for some room, less the bytes of its weights that other arrays crowd out."""
        for _ in range(_MOST_TRIES):
            if not (offer := self.offer(room)) or not (excess := crowded_out(offer)):
                break
            room = avals.total(offer.resident) + offer.rows - excess
        return offer

    def offer(self, room: float) -> Offer | None:
        """The graph for so much room for weights, or None if nothing then leaves home."""
        resident, left = [], room
        for value in sorted(self._weights, key=self._is_away):
            if value.nbytes <= left or not self._is_away(value):
                resident.append(value)
                left -= value.nbytes
        if not (offer := self._offer((*resident,))):
            return None
        loops = {loop: self._row_bytes(loop, offer.resident) for loop in self._inner_loops()}
        loop = max(loops, key=lambda loop: loops[loop] * self._trips[loop], default=None)
        if not (loop and loop.length and loops[loop]):
            return offer
        count = int(min((room - avals.total(offer.resident)) / loops[loop], loop.length - 1))
        return (count > 0 and self._with_rows(offer.resident, loop, count)) or offer

    def _is_away(self, stored: Value) -> bool:
        return self._kept[stored].is_cpu

    def _offer_for(
        self, resident: tuple[Value, ...], head: Graph | None = None, count: int = 0
    ) -> Offer | None:
        """`head` is the body of a loop of `count` trips, whose rows are fetched once a call."""
        takes = (n for n in head.nodes if isinstance(n, Take)) if head else ()
        away = self._cut({*resident}, dict.fromkeys(takes, count))
        if not away:
            return None
        graph = each_node(self._graph, lambda node: self._moved(node) if node in away else node)
        read = {v for node in self._trips if node in away for v in node.inputs}
        return Offer(graph, tuple(value for value in resident if value not in read))

    # Layers in a stack.

    def _inner_loops(self) -> list[Loop]:
        return [node for node, trips in self._trips.items() if isinstance(node, Loop) and trips > 1]

    def _row_bytes(self, loop: Loop, resident: Collection[Value]) -> int:
        """What a trip takes from stacks on the CPU, if weights are among that."""
        taken = {n.stack: n.outputs[0] for n in loop.takes if n.stack in self._buffers.stored}
        taken = {v: row for v, row in taken.items() if self._is_away(v) and v not in resident}
        return 0 if taken.keys().isdisjoint(self._weights) else avals.total(taken.values())

    def _with_rows_for(self, resident: tuple[Value, ...], loop: Loop, count: int) -> Offer | None:
        """The offer if a loop's first trips have a loop of their own, and that stays at home."""
        head = copied(loop.body, {})

        def split(graph: Graph) -> Graph:
            parts = (in_two(loop, count, head) if n is loop else [n] for n in graph.nodes)
            return graph.having(inside(node, split) for nodes in parts for node in nodes)

        offer = self._for(split(self._graph))._offer_for(resident, head, count)
        at_home = {*walk(offer.graph.nodes)} if offer else set()
        if not offer or at_home.isdisjoint(n for n in head.nodes if weights.operands(n)):
            return None
        return offer._replace(rows=count * self._row_bytes(loop, resident))

    # Prices.

    def _bytes_read(self, product: Node) -> float:
        sources, matrices = self._unpacking.sources[product], weights.operands(product)
        others = [v for v in (*product.inputs, *product.outputs) if v not in matrices]
        return avals.total(others) + sum(v.nbytes * share for v, share in sources.items())

    def _priced(self, node: Node) -> Node:
        """The node with what it costs when the weights are unpacked as they are read."""
        if node in self._unpacking.sources:
            return node.replace(bytes_read=self._bytes_read(node))
        if isinstance(node, Op) and node.name in operations.UPDATES:  # A cache changes in place.
            return node.replace(bytes_read=avals.total(node.inputs[1:]))
        return node.replace(bytes_read=0) if node in self._unpacking.nodes else node

    def _moved(self, node: Node) -> Node:
        role = Role.WORK if node.role is Role.BOOKKEEPING else node.role
        return self._priced(node).replace(site=sites.beside_host(), reason=Reason.BESIDE, role=role)

    def _seconds(
        self, node: Node, resident: Collection[Value], fetches: int | None
    ) -> tuple[float, float]:
        """At home and on the CPU, each with the moves of the arguments and tables that it reads."""
        speeds, trips, priced = self._speeds, self._trips[node], self._priced(node)
        seconds = [trips * priced.seconds(speeds, on_cpu) for on_cpu in (False, True)]
        for value in self._stored.intersection(node.inputs):
            is_streamed = self._is_away(value) and value in self._buffers.managed
            if value in self._movable and (value in resident or value not in self._weights):
                continue  # It starts where it is read.
            if value in resident and (value in self._copyable or value.table is not None):
                continue  # Its copy is at home already.
            is_numpy = self._kept[value] == HOST and value.table is None
            if is_streamed and is_numpy:  # Unless it happens to be aligned, the CPU needs a copy.
                seconds[_CPU] += speeds.work(0, _PASSES_FOR_A_COPY * value.nbytes, on_cpu=True)
            if is_streamed and value not in resident:
                part = value.nbytes * min(weights.share_read(node, value), 1)
                seconds[_HOME] += (fetches or trips) * speeds.crossing(part, is_pinned=not is_numpy)
            elif value in self._buffers.managed:
                seconds[_HOME if self._is_away(value) else _CPU] += speeds.crossing(value.nbytes)
        return seconds[_HOME], seconds[_CPU]

    # The cut.

    def _cut(self, resident: Collection[Value], head: Mapping[Node, int]) -> set[Node]:
        seconds = [(0, math.inf), (math.inf, 0)]
        seconds += (self._seconds(node, resident, head.get(node)) for node in self._free)
        vertices = {node: i for i, node in enumerate(self._free, 2)}
        users, times = defaultdict[Value, set[int]](set), dict[Value, int]()

        def meet(values: Collection[Value], trips: int) -> int:
            """A new vertex, which only hands some values on."""
            seconds.append((0, 0))
            use(values, len(seconds) - 1)
            times.update({value: trips for value in values if value not in times})
            return len(seconds) - 1

        def use(values: Collection[Value], vertex: int) -> None:
            for value in values:
                users[value].add(vertex)

        for node, trips in self._trips.items():
            times.update(dict.fromkeys(node.outputs, trips))
            for values in joins(node):
                meet(values, trips * (trips_for(node.length) if isinstance(node, Loop) else 1))
            if isinstance(node, Branch) and node.reason is Reason.HOME:
                vertices[node] = meet(node.inputs, trips)
            elif isinstance(node, Send) and node.site is UNPLACED:
                meet([*node.inputs, *node.outputs], trips)
            elif not node.bodies:
                use([*node.inputs, *node.outputs], vertices.get(node, int(node.site.is_cpu)))
        for result in self._graph.results:
            old = self._buffers.successors.get(result)
            if old not in self._movable:
                use([result], _CPU if self._kept[old or result].is_cpu else _HOME)
        arrays = [
            sides.Array(users[value], trips * self._speeds.crossing(value.nbytes))
            for value, trips in times.items()
            if value not in self._stored and value.literal is None and len(users[value]) > 1
        ]
        left = self._anchored(sides.away(seconds, arrays), arrays, vertices)
        return {node for node, vertex in vertices.items() if vertex in left}

    def _anchored(
        self, is_away: Sequence[bool], arrays: Sequence[sides.Array], vertices: Mapping[Node, int]
    ) -> set[int]:
        """The vertices on the CPU that are connected there to a product beside its weights."""
        used = defaultdict[int, list[int]](list)
        for array in arrays:
            first, *rest = [i for i in array.users if is_away[i] and i != _CPU] or [_CPU]
            used[first] += rest
            for i in rest:
                used[i].append(first)
        anchors = [
            vertices[product]
            for product, sources in self._unpacking.sources.items()
            if any(value in self._stored and self._is_away(value) for value in sources)
        ]
        return set(liveness.reachable([i for i in anchors if is_away[i]], used.__getitem__))

    def ends(self, offer: Offer, starts: Sequence[Site]) -> tuple[list[Site], set[int]]:
        """Where the arguments of an offer's graph start, and which results then stay on the CPU.

        A bias goes where its readers are, unless a result could take its place in the next call.
        """
        cpu, readers, params = sites.beside_host(), readers_of(offer.graph), self._graph.params
        fed_back = {
            (v.aval.shape, v.aval.dtype) for v in self._graph.results if avals.is_array(v.aval)
        }

        def start(value: Value, site: Site) -> Site:
            if value not in self._movable or value in self._buffers.managed:
                return site
            is_there = {node and node.site for node in readers[value]} == {cpu}
            is_fixed = (
                avals.is_numpy(value.aval) and (value.aval.shape, value.aval.dtype) not in fed_back
            )
            return (
                cpu if is_there and is_fixed and avals.size(value.aval) >= _SMALLEST_BIAS else site
            )

        at = {value: start(value, site) for value, site in zip(params, starts, strict=True)}
        olds = enumerate(map(self._buffers.successors.get, self._graph.results))
        return [*at.values()], {i for i, old in olds if old and at[old] == cpu}
