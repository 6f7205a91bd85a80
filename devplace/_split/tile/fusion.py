"""Gather the work on transient values into loops.

The first sink that is left starts a loop, and asks for the tiles that it needs, back to kept
values. A later sink joins if it can use some of those tiles and needs nothing that is known only
when the loop has ended. Of the first sink's ways, the one that takes in the most is chosen.

    h = tanh(x @ a)
    m = h.mean(0)              # The first loop computes h and m.
    y = (h - m) @ b            # This needs all of m, so a second loop computes h again.
    g = (h - m).T @ y          # This joins the second, which has its tiles of h - m and of y.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from devplace._core import avals, liveness
from devplace._core.operations import Kind
from devplace._split.graph import Node, Value
from devplace._split.tile.cuts import Cut, Halo, Shift, Shifts, Way, count_of, extended
from devplace._split.tile.transient import MOST_SHIFTS, Transients
from devplace._split.walks import makers_of, walk

_LOOKAHEAD = 256
"""The search for a loop's next sink ends after so many values that would have to wait for the loop.
Without an end, each layer's loops would look through all the other layers."""


class Tile(NamedTuple):
    value: Value
    cut: Cut
    shifts: Shifts

    def nbytes(self, rows: int) -> float:
        """In a trip over so many rows."""
        return self.value.nbytes / self.cut.length * count_of(self.shifts, rows)

    def start_in(self, other: "Tile") -> int | None:
        """Where its rows start among those of a tile of the same value that has a wider halo."""
        *route, wide = other.shifts or [None]
        if not isinstance(wide, Halo) or wide.dilation > 1 or self.shifts == other.shifts:
            return None
        *own, narrow = extended(self.shifts, Halo(1, 0, 1, 1, self.cut.length))
        if own != route or not isinstance(narrow, Halo) or narrow.stride != wide.stride:
            return None
        start = wide.before - narrow.before
        return start if 0 <= start <= wide.reach - narrow.reach else None


class Step(NamedTuple):
    """One node's work in a trip."""

    way: Way
    shifts: Shifts = ()

    def reads(self) -> list[Tile | Value]:
        return [
            Tile(value, cut, extended(self.shifts, shift)) if cut else value
            for value, cut, shift in self.way.needs()
        ]

    def writes(self) -> list[Tile]:
        return [Tile(value, cut, self.shifts) for value, cut in self.way.cuts().items()]


@dataclasses.dataclass
class Fusion:
    """The work of one loop."""

    length: int
    steps: dict[Step, None] = dataclasses.field(default_factory=dict)
    """In program order, once it is complete."""
    taken: dict[Tile, None] = dataclasses.field(default_factory=dict)
    """The tiles that are sliced from kept values."""
    whole: dict[Value, None] = dataclasses.field(default_factory=dict)
    results: dict[Value, Step] = dataclasses.field(default_factory=dict)
    """The kept values that it makes."""
    parts: dict[Tile, tuple[Tile, int]] = dataclasses.field(default_factory=dict)
    """The tiles that are sliced from wider ones, each with that one and the row it starts at."""

    def merge(self, other: "Fusion") -> None:
        self.steps |= other.steps
        self.taken |= other.taken
        self.whole |= other.whole
        self.results |= other.results

    def share_halos(self) -> None:
        """Drop the steps whose tiles lie within others. A skip connection makes many of those."""
        if not any(step.way.has_halo for step in self.steps):
            return
        alike: dict[Way, list[Step]] = collections.defaultdict(list)
        for step in sorted(self.steps, key=lambda step: -count_of(step.shifts, 1)):
            if len(step.way.results) > 1 or not step.writes() or step in self.results.values():
                continue
            (tile,) = step.writes()
            for wide in (other.writes()[0] for other in alike[step.way]):
                if (start := tile.start_in(wide)) is not None:
                    self.parts[tile] = wide, start
                    del self.steps[step]
                    break
            else:
                alike[step.way].append(step)

    @property
    def reads(self) -> list[Value]:
        return [*self.whole, *(tile.value for tile in self.taken)]

    @property
    def sums(self) -> list[Value]:
        """The results that every trip adds to."""
        return [value for value, step in self.results.items() if value not in step.way.cuts()]

    def nbytes(self, rows: int) -> int:
        """About the most that a trip over so many rows holds. XLA never stores a broadcast."""
        seen, uses = set[Tile](), []
        for step in self.steps:
            reads = [tile for tile in step.reads() if isinstance(tile, Tile)]
            reads = [self.parts[tile][0] if tile in self.parts else tile for tile in reads]
            new = [tile for tile in reads if tile in self.taken and tile not in seen]
            seen.update(new)
            writes = [] if step.way.node.kind is Kind.FILL else step.writes()
            uses.append(liveness.Use(reads, new + writes, rows * _inner_row_bytes(step.way)))
        return max(1, *liveness.held(uses, lambda tile: math.ceil(tile.nbytes(rows))))

    def row_bytes(self) -> float:
        """What a trip holds for each of its rows, leaving halos aside."""
        return self.nbytes(self.length) / self.length


def _inner_row_bytes(way: Way) -> int:
    """The bytes for each row within one step, which may be a loop or a branch."""
    inner = [way.inside[node] for node in walk([way.node]) if node in way.inside]
    stored = (w for w in inner if w.node.kind is not Kind.FILL)
    uses = [liveness.Use([*w.node.inputs], [*w.cuts()], w.scratch) for w in stored]
    handed_on = (v for body in way.node.bodies for v in body.results)
    held = liveness.held(uses, lambda value: value.nbytes // way.length, handed_on)
    # A loop holds each carry twice: as a trip gets it, and as it leaves it.
    carried = avals.total(way.cuts()) // way.length if way.inside else 0
    return max([way.scratch, *held]) + carried


def fused(nodes: Sequence[Node], transients: Transients, room: float) -> Iterator[Node | Fusion]:
    """The loops and the other nodes, in order. Those that make only transient values are gone."""
    order, done = {node: at for at, node in enumerate(nodes)}, set[Node]()
    waiting = makers_of(nodes)

    def pending(start: int) -> Iterator[Node]:
        return (nodes[at] for at in range(start, len(nodes)) if nodes[at] not in done)

    def settle(node: Node) -> None:
        done.add(node)
        for value in node.outputs:
            waiting.pop(value, None)

    for node in pending(0):
        settle(node)
        if node not in transients.sinks:
            yield from [] if _is_transient(node, transients) else [node]
            continue
        grown = (
            _Growth(transients, order, room).of(way, pending(order[node] + 1))
            for way in transients.ways_of(node)
        )
        fusion = min(filter(None, grown), key=lambda f: _rank(f, transients, room))
        # What the loop reads is computed before it, wherever that was written.
        early = sorted(_leading_to(fusion.reads, waiting), key=order.__getitem__)
        yield from early
        yield fusion
        for other in (*early, *(step.way.node for step in fusion.results.values())):
            settle(other)


def _is_transient(node: Node, transients: Transients) -> bool:
    return bool(node.outputs) and transients.values.issuperset(node.outputs)


def _leading_to(values: Sequence[Value], makers: dict[Value, Node]) -> set[Node]:
    found = liveness.reachable(values, lambda v: makers[v].reads if v in makers else ())
    return {makers[v] for v in found if v in makers}


def _visiting(fusion: Fusion, transients: Transients) -> int:
    """The bytes that must come home for the whole of a loop, and need not be there otherwise."""
    if not transients.spilling:
        return 0
    whole = (v for v in fusion.whole if v not in transients.spilling.resident)
    return avals.total([*whole, *fusion.sums])


def _rank(fusion: Fusion, transients: Transients, room: float) -> tuple[float, ...]:
    """Lower is better: it fits, it serves many sinks, and its trips repeat little."""
    visiting, whole = _visiting(fusion, transients), fusion.nbytes(fusion.length)
    sinks = {step.way.node for step in fusion.results.values()} & transients.sinks
    served = sum(max(v.nbytes for v in (*node.reads, *node.outputs)) for node in sinks)
    trips = whole / room
    repeated = trips * (avals.total(fusion.whole) + 3 * avals.total(fusion.sums))
    tiles = [tile for step in fusion.steps for tile in step.writes()]
    rows = max(int(fusion.length / max(trips, 1)), 1)
    written = sum(tile.nbytes(rows) for tile in tiles) * fusion.length / rows
    # A tile of an array's last axis is scattered through memory.
    scattered = sum(t.value.nbytes for t in fusion.taken if t.cut.axis or t.shifts)
    too_much = visiting if visiting > room / 2 else 0
    return too_much, -served, fusion.nbytes(1) > room / 2, written + repeated + scattered


def _can_follow(shifts: Shifts, way: Way) -> bool:
    """Whether a way can give a tile whose rows are shifted like this."""
    scales = [shift.scale for shift in shifts if isinstance(shift, Shift)]
    return len(scales) <= MOST_SHIFTS + 1 and not (way.has_halo and {*scales} - {1})


class _Growth:
    """Grows one loop."""

    def __init__(self, transients: Transients, order: dict[Node, int], room: float) -> None:
        self._transients, self._order, self._room = transients, order, room
        self._tiled: dict[Value, Step] = {}
        """The kept values that the loop has in tiles, or could have."""
        self._late = set[Value]()
        """What is known only after the loop."""
        self._late_at_join = 0

    def of(self, first: Way, later: Iterable[Node]) -> Fusion | None:
        transients, late = self._transients, self._late
        self._fusion = fusion = Fusion(first.length)
        if not (part := self._pull(Step(first))):
            return None
        fusion.merge(part[0])
        self._note(Step(first))
        for node in later:
            if len(late) > self._late_at_join + _LOOKAHEAD:
                break
            reads = node.reads
            if not late.isdisjoint(reads):
                late.update(node.outputs)
            elif node in transients.sinks:
                self._offer_sink(node)
            elif _is_transient(node, transients):
                continue  # It is computed if a sink asks for it.
            elif not self._tiled.keys().isdisjoint(reads):
                self._offer_small(node)
            elif node.bodies or node.effects or not (node in transients.free or node.is_light):
                late.update(node.outputs)
        fusion.steps = dict.fromkeys(sorted(fusion.steps, key=lambda s: self._order[s.way.node]))
        fusion.share_halos()
        return fusion

    def _ways(self, node: Node) -> Iterator[Way]:
        return (way for way in self._transients.ways_of(node) if way.length == self._fusion.length)

    def _note(self, step: Step) -> None:
        kept = (v for v in step.way.cuts() if v not in self._transients.values)
        self._tiled |= dict.fromkeys(kept, step)
        self._late.update(step.way.shares())

    def _offer_sink(self, node: Node) -> None:
        fusion, best, apart = self._fusion, None, list[Way]()
        before = _visiting(fusion, self._transients)
        for way in self._ways(node):
            part, is_shared = self._pull(Step(way)) or (None, False)
            if part is None:
                continue
            more = _visiting(part, self._transients)
            work = sum(tile.value.nbytes for step in part.steps for tile in step.writes())
            fits = not more or before + more <= self._room / 3
            if fits and is_shared and (best is None or work < best[0]):
                best = work, way, part
            apart += [way] if fits and way.cuts() else []
        if best:
            fusion.merge(best[2])
            self._note(Step(best[1]))
            self._late_at_join = len(self._late)
        elif apart:  # It joins if a later sink asks for its tiles.
            self._note(Step(apart[0]))
        else:
            self._late.update(node.outputs)

    def _offer_small(self, node: Node) -> None:
        """Work on small tiles joins the loop only if a later sink asks for its results."""
        for way in self._ways(node):
            reads = Step(way).reads()
            if way.cuts() and all(map(self._is_at_hand, reads)):
                return self._note(Step(way))
        return self._late.update(node.outputs)

    def _is_at_hand(self, read: Tile | Value) -> bool:
        value = read.value if isinstance(read, Tile) else read
        return value not in self._tiled or read in self._tiled[value].writes()

    def _pull(self, first: Step) -> tuple[Fusion, bool] | None:
        """All that a step adds to the loop, and whether it uses tiles which that already has."""
        transients, fusion = self._transients, self._fusion
        part, todo, is_shared = Fusion(fusion.length), [(first, True)], False
        while todo:
            step, is_kept = todo.pop()
            if is_kept:
                kept = (v for v in step.way.node.outputs if v not in transients.values)
                part.results |= {v: step for v in kept if v not in fusion.results}
            is_shared |= step in fusion.steps and step.way.node.kind is not Kind.FILL
            if step in fusion.steps or step in part.steps:
                continue
            part.steps[step] = None
            for read in step.reads():
                if not self._is_at_hand(read):
                    return None
                if not isinstance(read, Tile):
                    if read in transients.values:
                        return None
                    part.whole |= {} if read in fusion.whole else {read: None}
                elif read.value in self._tiled:
                    todo.append((self._tiled[read.value], True))
                elif read.value in transients.values:
                    way = transients.ways.to(transients.makers[read.value], *read[:2])
                    if way is None or not _can_follow(read.shifts, way):
                        return None
                    todo.append((Step(way, read.shifts), False))
                else:
                    is_shared |= read in fusion.taken and transients.is_streamed(read.value)
                    part.taken[read] = None
        return part, is_shared
