"""Which values are transient: the large ones, but for those that some reader needs whole.

    k = h @ wk;  s = q @ k.T;  p = softmax(s) @ v

By rows of `s`, each tile needs all of `k`. So `k` is kept, though it may be large too. In general a
node that makes a kept value from transient ones takes the way for which the least must be kept.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from devplace._core import avals
from devplace._core.operations import Kind
from devplace._split.graph import Graph, Node, Op, Value
from devplace._split.tile.cuts import Cut, Way, operands_of
from devplace._split.tile.ways import Ways
from devplace._split.walks import makers_of, upstream

MOST_SHIFTS = 3
"""How often rows may be shifted on their way to a tile. A stencil triples the tiles each time."""


@dataclasses.dataclass(frozen=True)
class Sizes:
    large: float
    """Values above this size should be transient."""
    huge: float
    """A value above this size that is away from home should cross in slices."""
    spills: bool
    """Whether huge values that are kept will be away from home too."""
    depth: float
    """The longest run of nodes that a tile is computed by, before a value is kept."""


class _Need(NamedTuple):
    """What it takes to have a value in tiles of one cut."""

    whole: frozenset[Value] = frozenset()
    """The transient or streamed values that must then be whole."""
    shifts: int = 0


class Transients:
    """The transient `values` of a graph, and the `sinks`: the nodes that loops are made for.

    `free` has the nodes that may be tiled, and `away` the values from outside that are not at home.
    """

    def __init__(
        self,
        graph: Graph,
        ways: Ways,
        free: Collection[Node],
        away: Collection[Value],
        sizes: Sizes,
    ) -> None:
        self.ways, self.sizes, self.makers = ways, sizes, makers_of(graph.nodes)
        self.values, self.away, self.free = set[Value](), set(away), set(free)
        self._needs: dict[Value, dict[Cut, _Need]] = {}
        self._chains: dict[Value, tuple[int, int]] = {}
        """The nodes that lead to a transient value in a row, and the bytes of their weights."""
        products = (n for n in graph.nodes if not n.is_light)
        self._feeding = upstream(graph, (v for n in products for v in n.reads), _light_inputs)
        for node in graph.nodes:
            self._add(node)
        self._keep(graph.results)
        self.sinks = {node for node in graph.nodes if self._is_sink(node)}

    def is_streamed(self, value: Value) -> bool:
        if value.nbytes <= self.sizes.huge or value in self.values:
            return False
        return value in self.away or (self.sizes.spills and value in self.makers)

    def ways_of(self, node: Node) -> Sequence[Way]:
        if node not in self.free:
            return ()
        ways = self.ways.of(node)
        # What updates a kept array does so in place.
        return [way for way in ways if not way.cuts()] if self._updates_kept(node) else ways

    def _updates_kept(self, node: Node) -> bool:
        is_update = node.kind is Kind.ASSEMBLY and node.is_update
        return is_update and node.inputs[0] not in self.values

    def _add(self, node: Node) -> None:
        if self._stays_with_its_operand(node):
            self.free.discard(node)
            self.away.update(node.outputs if not self.away.isdisjoint(node.inputs) else ())
        operands = operands_of(node)
        large = [v for v in node.outputs if v.nbytes > self.sizes.large]
        chains = [self._chains[v] for v in operands if v in self.values]
        if not (large or chains):
            return
        depth, weights = (max(column) for column in zip((0, 0), *chains, strict=True))
        weights += sum(v.nbytes for v in operands if v in self.away and not self.is_streamed(v))
        is_shallow = depth < self.sizes.depth and weights <= self.sizes.huge
        for way in self.ways_of(node) if large and (is_shallow or not chains) else ():
            need = self._need(way)
            for value, cut in way.cuts().items():
                if value in large:
                    self.values.add(value)
                    self._chains[value] = depth + 1, weights
                    self._needs.setdefault(value, {}).setdefault(cut, need)
        if not self.values.issuperset(node.outputs):
            self._keep(self._least_for(node))

    def _stays_with_its_operand(self, node: Node) -> bool:
        """A part of a kept array is a view of it, and an optimizer works beside its weights."""
        if not (isinstance(node, Op) and node.inputs and node.is_light):
            return False
        if node.name in ("slice", "dynamic_slice"):
            return node.inputs[0] not in self.values
        written = max(avals.size(v.aval) for v in node.outputs)
        is_beside = any(v in self.away and avals.size(v.aval) >= written for v in node.inputs)
        is_state = written > self.sizes.large // 4 and self._feeding.isdisjoint(node.outputs)
        return is_beside and is_state and node.kind is not Kind.VIEW

    def _bytes(self, values: Collection[Value]) -> int:
        return sum(v.nbytes for v in values if v in self.values or self.is_streamed(v))

    def _need(self, way: Way) -> _Need:
        whole, shifts = {v for v in way.shares() if self.is_streamed(v)}, 0
        for value, cut, shift in way.needs():
            if value not in self.values:
                whole.update([value] if not cut and self.is_streamed(value) else ())
                continue
            need = self._needs[value].get(cut) if cut else None
            count = need.shifts + bool(shift) if need else 0
            if need and count <= MOST_SHIFTS and self._bytes(need.whole) < value.nbytes:
                whole, shifts = whole | need.whole, max(shifts, count)
            else:
                whole.add(value)
        return _Need(frozenset(whole), shifts)

    def _least_for(self, node: Node) -> Collection[Value]:
        """What must be kept for a node that makes a kept value."""
        options = [(self._need(way).whole, bool(way.shares())) for way in self.ways_of(node)]
        if not options:
            return (*operands_of(node), *node.outputs)
        return min(options, key=lambda option: (self._bytes(option[0]), option[1]))[0]

    def _keep(self, values: Collection[Value]) -> None:
        todo = [*values]
        while todo:
            if (value := todo.pop()) in self.values:
                self.values.remove(value)
                todo += self._least_for(self.makers[value])

    def _is_sink(self, node: Node) -> bool:
        if self.values.issuperset(node.outputs):
            return False
        touched = (*operands_of(node), *node.outputs)
        if not self.values.isdisjoint(touched):
            return True
        # Light work on what came from the CPU runs there, and a loop streams its own operands.
        streamed = [v for v in touched if self.is_streamed(v)]
        if not streamed or node.bodies or node.kind in (Kind.VIEW, Kind.FILL):
            return False
        return not (node.is_light and self.away.issuperset(streamed)) and bool(self.ways_of(node))


def _light_inputs(node: Node) -> Sequence[Value]:
    return node.inputs if node.is_light else ()
