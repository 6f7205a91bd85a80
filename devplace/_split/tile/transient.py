"""Which values are transient: the large ones, but for those that some reader needs whole.

    k = h @ wk;  s = q @ k.T;  p = softmax(s) @ v

By rows of `s`, each tile needs all of `k`. So `k` is kept, though it may be large too. In general a
node that makes a kept value from transient ones takes the way for which the least must be kept.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from devplace._core import avals, sites
from devplace._core.operations import Kind
from devplace._core.sites import Site
from devplace._split.graph import Graph, Node, Op, Value
from devplace._split.tile.cuts import Cut, Halo, Shift, Way, operands_of
from devplace._split.tile.ways import Ways
from devplace._split.walks import makers_of, readers_of, upstream

_PARTS = "slice", "dynamic_slice", "take_row"
MOST_SHIFTS = 3
"""How often rows may be shifted on their way to a tile. A stencil triples the tiles each time."""
_MOST_HALO = 1 / 12
"""A run of convolutions ends in a kept value once its windows span this share of an axis."""


@dataclasses.dataclass(frozen=True)
class Sizes:
    large: float
    """Values above this size should be transient."""
    huge: float
    """A kept value above this size that may be on the CPU should cross in slices."""
    depth: float
    """The longest run of nodes that a tile is computed by, before a value is kept."""


class Spilling(NamedTuple):
    """Given if kept values may be sent to the CPU afterwards."""

    stored: frozenset[Value]
    """The arguments and tables that are on the CPU, and what light work makes of them there."""
    resident: frozenset[Value]
    """Those that are at home in any case."""

    @classmethod
    def of(cls, graph: Graph, home: Site, starts: Sequence[Site]) -> "Spilling":
        """For a whole program whose arguments start at these sites."""
        given = dict(zip(graph.params, starts, strict=True))
        given |= {v: sites.locate(v.table).site for v in graph.free if v.table is not None}
        resident = frozenset(value for value, site in given.items() if site == home)
        return cls(frozenset(given) - resident, resident)


class _Need(NamedTuple):
    """What it takes to have a value in tiles of one cut."""

    whole: frozenset[Value] = frozenset()
    """The transient or streamed values that must then be whole."""
    shifts: int = 0
    halo: float = 0
    """The share of an axis that neighbouring tiles have in common, at the start of their work."""

    def through(self, shift: Shift | Halo | None) -> "_Need | None":
        """The same for a reader that shifts the rows, unless that would be too much."""
        if isinstance(shift, Halo):
            halo = self.halo + shift.count(1) / shift.length
            return self._replace(halo=halo) if halo <= _MOST_HALO or not self.halo else None
        if shift and (self.shifts == MOST_SHIFTS or (self.halo and shift.scale != 1)):
            return None
        return self._replace(shifts=self.shifts + bool(shift))


class Transients:
    """The transient `values` of a graph, and the `sinks`: the nodes that loops are made for.

    `free` has the nodes that may be tiled.
    """

    def __init__(
        self,
        graph: Graph,
        ways: Ways,
        free: Collection[Node],
        sizes: Sizes,
        spilling: Spilling | None,
    ) -> None:
        self.ways, self.sizes, self.makers = ways, sizes, makers_of(graph.nodes)
        self.values, self.free, self.spilling = set[Value](), set(free), spilling
        self.stored = set(spilling.stored if spilling else ())
        self._needs: dict[Value, dict[Cut, _Need]] = {}
        self._chains: dict[Value, tuple[int, int]] = {}
        """The nodes that lead to a transient value in a row, and the bytes of their weights."""
        if self.stored:
            self.free -= self._beside_their_weights(graph)
        for node in graph.nodes:
            self._add(node)
        self._keep(graph.results)
        self.sinks = {node for node in graph.nodes if self._is_sink(node)}

    def is_streamed(self, value: Value) -> bool:
        if not self.spilling or value.nbytes <= self.sizes.huge:
            return False
        return value not in self.values and value not in self.spilling.resident

    def _beside_their_weights(self, graph: Graph) -> set[Node]:
        """Light work from stored arrays that leads to no product, as an optimizer's does, and the
        light work that serves it alone. The planner runs that on the CPU.
        """
        products = (node for node in graph.nodes if not node.is_light)
        feeding = upstream(graph, (v for node in products for v in node.reads), _light_inputs)
        cold = [node for node in graph.nodes if node.is_light and feeding.isdisjoint(node.outputs)]
        beside, readers = set[Node](), readers_of(graph)
        for node in cold:
            written = max(avals.size(v.aval) for v in node.outputs)
            is_large = avals.total(node.outputs) > self.sizes.large
            if is_large and any(
                avals.size(v.aval) >= written for v in self.stored & {*node.inputs}
            ):
                beside.add(node)
                self.stored.update(node.outputs)
        for node in reversed(cold):
            is_serving = all(reader in beside for v in node.outputs for reader in readers[v])
            if is_serving and node.kind is not Kind.SWEEP:
                beside.add(node)
        return beside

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
        operands = operands_of(node)
        if node.bodies and any(v in self.stored and self.is_streamed(v) for v in operands):
            self.free.discard(node)  # In a loop over tiles, its weights would cross in each trip.
        if isinstance(node, Op) and node.name in _PARTS and operands[0] not in self.values:
            self.free.discard(node)  # A part of a kept array is taken where that is.
            self.stored.update(node.outputs if operands[0] in self.stored else ())
        large = [v for v in node.outputs if v.nbytes > self.sizes.large]
        chains = [self._chains[v] for v in operands if v in self.values]
        if not (large or chains):
            return
        depth, weights = (max(column) for column in zip((0, 0), *chains, strict=True))
        weights += sum(v.nbytes for v in operands if v in self.stored and not self.is_streamed(v))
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

    def _bytes(self, values: Collection[Value]) -> int:
        return sum(v.nbytes for v in values if v in self.values or self.is_streamed(v))

    def _need(self, way: Way) -> _Need:
        whole, shifts, halo = {v for v in way.shares() if self.is_streamed(v)}, 0, 0.0
        for value, cut, shift in way.needs():
            if isinstance(shift, Halo):
                halo = max(halo, shift.count(1) / shift.length)
            if value not in self.values:
                whole.update([value] if not cut and self.is_streamed(value) else ())
                continue
            need = self._needs[value].get(cut) if cut else None
            need = need and need.through(shift)
            if need and self._bytes(need.whole) < value.nbytes:
                whole |= need.whole
                shifts, halo = max(shifts, need.shifts), max(halo, need.halo)
            else:
                whole.add(value)
        return _Need(frozenset(whole), shifts, halo)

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
        return not (node.is_light and self.stored.issuperset(streamed)) and bool(self.ways_of(node))


def _light_inputs(node: Node) -> Sequence[Value]:
    return node.inputs if node.is_light else ()
