"""Gather the budget's transfers, so that few segments lie between them.

XLA fuses nothing across a transfer. So a *stage* first fetches all that it needs, then works in one
segment, and then parks:

    fetch a; use a; park x; fetch b; use b      becomes      fetch a, b; use a, use b; park x

Layers that stay at home are cut into stages in the same way. They then share their executables
with the layers that stream, and XLA's temporaries do not grow with their number.
"""

import math

from devplace._core import avals
from devplace._core.sites import Site
from devplace._split.graph import Graph, Node, Op, Put, Role, Send, Value
from devplace._split.walks import inside, renamed

_FETCH, _WORK, _PARK = range(3)
_FEW = 3
"""A trip that needs more large stages than this holds many layers, and is treated as a program."""
_MADE = 4
"""A stage also ends when its heavy work has made this many times what it may read. Within one
segment, XLA would take a product that is repeated for the first one, and keep that."""


def in_stages(graph: Graph, home: Site, most: int, most_in_a_trip: int) -> Graph:
    """A stage reads `most` bytes, and parks as many, unless it is much of a loop's trip."""

    def body(graph: Graph) -> Graph:
        sent = {(n.inputs[0], n.site) for n in graph.nodes if isinstance(n, Send) and n.is_paced}
        fetched = sum(value.nbytes for value, site in sent if site == home)
        parked = sum(value.nbytes for value, _ in sent) - fetched
        total = max(fetched, parked)
        if not 0 < total <= _FEW * most_in_a_trip:
            return visit(graph, most)
        return visit(graph, most_in_a_trip if total > most_in_a_trip else math.inf)

    def visit(graph: Graph, limit: float) -> Graph:
        stager = _Stager(graph, home, limit)
        for node in graph.nodes:
            stager.add(inside(node, body) if node.is_driven else node)
        return stager.finished()

    return visit(graph, most)


class _Stager:
    def __init__(self, graph: Graph, home: Site, limit: float) -> None:
        self._graph, self._home, self._limit = graph, home, limit
        self._places: dict[Node, tuple[int, int]] = {}
        self._ready: dict[Value, tuple[int, int]] = {}
        self._names: dict[Value, Value] = {}
        bodies = (body for node in graph.nodes for body in node.bodies)
        self._handed_on = {*graph.results, *(v for body in bodies for v in body.free)}
        """The values that are read where they cannot be renamed."""
        self._stage = 0
        self._begin()

    def _begin(self) -> None:
        self._stage += 1
        self._read: dict[Value, Value] = {}
        """What the stage reads of the graph's own operands, each with its copy at home."""
        self._read_bytes = self._parked_bytes = self._made_bytes = 0

    def _part_of(self, node: Node) -> int | None:
        """Where in a stage a node belongs, or None if it must keep its place among all others."""
        if isinstance(node, Send):
            return (_FETCH if node.site == self._home else _PARK) if node.is_paced else None
        if node.effects or node.is_driven:
            return None
        if isinstance(node, Op) and (node.role is Role.REBUILT or node.site.makes_views):
            return _FETCH
        return _WORK if node.site == self._home else _PARK

    def add(self, node: Node) -> None:
        node, part = renamed(node, self._names), self._part_of(node)
        earliest = max((self._ready.get(v, (0, 0)) for v in node.reads), default=(0, 0))
        if part is None:
            self._begin()
            place = self._stage, _WORK
            self._begin()
        elif part == _PARK:
            place = self._stage, _PARK
            self._parked_bytes += node.inputs[0].nbytes if isinstance(node, Send) else 0
        elif isinstance(node, Send):
            if node.inputs[0] in self._read and node.outputs[0] not in self._handed_on:
                self._names[node.outputs[0]] = self._read[node.inputs[0]]
                return
            place = self._enter({node.inputs[0]: node.outputs[0]}, earliest, part)
        elif part == _FETCH:
            place = max(earliest, (self._stage, _FETCH))  # It costs nothing, so it only follows.
        else:
            given = (v for v in node.reads if v not in self._ready and v.literal is None)
            place = self._enter({v: v for v in given if v not in self._read}, earliest, part)
            self._made_bytes += 0 if node.is_light else avals.total(node.outputs)
        self._places[node] = place
        self._ready.update(dict.fromkeys(node.outputs, place))

    def _enter(
        self, read: dict[Value, Value], earliest: tuple[int, int], part: int
    ) -> tuple[int, int]:
        """The place of a node that reads some more, in this stage if there is room."""
        size, limit = avals.total(read), self._limit
        # A bias does not start a stage: it goes with the weights before it.
        is_bulky = 32 * min(size, self._read_bytes) > limit
        is_full = self._parked_bytes >= limit or (is_bulky and self._read_bytes + size > limit)
        if is_full or self._made_bytes > _MADE * limit or earliest > (self._stage, part):
            self._begin()
        self._read |= read
        self._read_bytes += size
        return self._stage, part

    def finished(self) -> Graph:
        # An optimizer on the CPU gets no stage, so that `tune/updates.py` can still move it.
        nodes = []
        for node, (stage, part) in sorted(self._places.items(), key=lambda entry: entry[1]):
            is_free = part == _PARK and not isinstance(node, Put)
            nodes.append(node if is_free else node.replace(stage=3 * stage + part))
        return self._graph.having(nodes)
