"""Spilling: add the transfers by which the buffers that live on the CPU are parked and fetched.

    y = tanh(h @ w)  ...  g * y        becomes        w1 = fetch(w); y = tanh(h @ w1); y0 = park(y)
                                                      ...  y1 = fetch(y0); g * y1

A value is parked as soon as it is made, which is dead code if only the copy at home is ever read.
That copy serves the readers that follow closely, and a later reader fetches another. Light work
goes to the CPU if an operand is there, and its buffer has an argument that waits there.
"""

import dataclasses
import enum
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

from devplace._core import avals, sites
from devplace._core.errors import Source
from devplace._core.operations import Kind
from devplace._core.prices import DESKTOP, Speeds
from devplace._core.sites import UNPLACED, Site
from devplace._split.graph import Control, Loop, Node, Op, Reason, Role, Send, Take, Value
from devplace._split.memory.buffers import Buffers
from devplace._split.memory.knapsack import Interval, Ledger
from devplace._split.tile.loops import Tiles
from devplace._split.tile.tiling import most_held
from devplace._split.walks import renamed

_PATIENCE = 1
"""A copy stays at home across this many products that do not read it."""
_UNKNOWN_TRIPS = 16


class _Side(enum.Enum):
    HOME = enum.auto()
    CPU = enum.auto()
    SOURCE = enum.auto()
    """On the CPU, as a view that is about to be fetched. `place/views.py` chooses its site."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where things live."""

    stays: Callable[[Value], bool]
    """Whether a buffer lives at home."""
    starts: Mapping[Value, Site]
    """Where each managed argument and table is when a call starts."""
    leaving: Collection[Value] = ()
    """The results that end on the CPU."""
    donated: Collection[Value] = ()
    is_paced: bool = False
    """As `Send` has it."""


@dataclasses.dataclass(eq=False)
class _Copy:
    """A value's copy at home."""

    value: Value
    interval: Interval
    used: int
    """How many products had run when it was last read."""
    serves_all: bool
    """Whether it serves every later reader, however late."""


class Spill:
    """The rewritten `graph`, and a `ledger` of what it holds and how long it takes."""

    def __init__(self, buffers: Buffers, layout: Layout, speeds: Speeds = DESKTOP) -> None:
        self.buffers, self.layout, self.speeds, self.ledger = buffers, layout, speeds, Ledger()
        self.home, self.cpu, self.products = buffers.kept.home, sites.beside_host(), 0
        self.on_cpu: set[Value] = set()
        """The values that are arrays of the CPU device's own."""
        waiting = (buffers.of(v) for v, site in layout.starts.items() if site != self.home)
        self.drawing = {*waiting, *buffers.pinned}
        """The buffers that light work follows to the CPU."""

        graph, scope, ledger = buffers.graph, _Scope(self, None, 1), self.ledger
        at_home = [v for v, site in layout.starts.items() if site == self.home]
        copies = {value: scope.born_at_home(value, serves_all=True) for value in at_home}
        for value, site in layout.starts.items():
            if value not in copies:
                scope.born_away(value, is_on_device=site == self.cpu and value.table is None)
        scope.add_all(graph.nodes)
        source = graph.nodes[-1].source if graph.nodes else Source.here()
        end = Node(inputs=(), outputs=(), source=source, site=self.home)
        mine = set(buffers.results)
        results = [
            scope.handed_on(v, v in layout.leaving, end) if v in mine else scope.wherever(v, end)
            for v in graph.results
        ]
        for value in (value for value in at_home if value not in layout.donated):
            copies[value].interval.end = ledger.now + 1
        # A result shares its memory with no argument and no other result, so some are copies.
        for value, times in Counter(filter(mine.__contains__, graph.results)).items():
            if value not in layout.leaving:
                times -= value not in copies or value in layout.donated
                ledger.hold(buffers.of(value), times * value.nbytes, moments=1)
        self.graph = graph.having(scope.nodes, results)

    def lives_at_home(self, value: Value) -> bool:
        return self.layout.stays(self.buffers.of(value))


class _Scope:
    """Rewrites the nodes of one graph: the program, a loop's body or an arm."""

    def __init__(self, spill: Spill, outer: "_Scope | None", trips: float) -> None:
        self._spill, self._buffers, self._ledger = spill, spill.buffers, spill.ledger
        self._outer, self._trips = outer, trips
        self.nodes: list[Node] = []
        self._own: set[Value] = set()
        self._at_home: dict[Value, _Copy] = {}
        self._away: dict[Value, Value] = {}
        self._unread: set[Value] = set()
        """The values whose park nothing has read yet, and so is not yet paid for."""
        self._lazy: dict[tuple[Value, _Side], tuple[Value, int]] = {}
        self._given: dict[Value, Value] = dict(outer._given) if outer else {}
        """The copies that were brought home for all the trips of a loop over tiles."""
        self._lent: set[_Copy] = set()
        """This graph's copies that the loop or branch which is being rewritten has read."""

    # Where a value is.

    def born_at_home(self, value: Value, serves_all: bool = False) -> _Copy:
        self._own.add(value)
        return self._arrive(value, value, serves_all)

    def born_away(self, value: Value, is_on_device: bool = True) -> None:
        self._own.add(value)
        self._away[value] = value
        self._spill.on_cpu.update([value] if is_on_device else ())

    def _arrive(self, value: Value, new: Value, serves_all: bool = False) -> _Copy:
        interval = self._ledger.hold(self._buffers.of(value), value.nbytes)
        serves_all = serves_all or self._spill.lives_at_home(value)
        self._at_home[value] = _Copy(new, interval, self._spill.products, serves_all)
        return self._at_home[value]

    def _owner(self, value: Value) -> "_Scope":
        return self if value in self._own or self._outer is None else self._outer._owner(value)

    def _near(self, value: Value) -> _Copy | None:
        """The copy at home that a reader may use now."""
        owner = self._owner(value)
        if (copy := owner._at_home.get(value)) and copy.serves_all:
            owner._lent.update([copy] if owner is not self else ())
            return copy
        copy = self._at_home.get(value)
        return copy if copy and self._spill.products - copy.used <= _PATIENCE else None

    def _is_away(self, value: Value) -> bool:
        """Whether a value is best read on the CPU."""
        if value in self._given:
            return False
        if value in self._buffers.lazy:
            return any(map(self._is_away, self._buffers.lazy[value].inputs))
        if value not in self._buffers.managed or self._near(value):
            return False
        return not self._spill.lives_at_home(value)

    # Getting it to a reader.

    def _send(self, value: Value, site: Site, like: Node) -> Value:
        self.nodes.append(send := Send.of(value, site, like, self._spill.layout.is_paced))
        self._spill.on_cpu.update(send.outputs if site == self._spill.cpu else ())
        return send.outputs[0]

    def _pay(self, value: Value, nbytes: int) -> None:
        """Charge a value's buffer for a crossing in each trip of this graph."""
        seconds = self._trips * self._spill.speeds.crossing(nbytes)
        self._ledger.seconds[self._buffers.of(value)] += seconds

    def _read(self, value: Value, side: _Side, reader: Node) -> Value:
        """The copy of a value for a reader on one side."""
        if value in self._given:
            return self._given[value]
        if value in self._buffers.lazy:
            return self._remade(value, side, reader)
        if value not in self._buffers.managed:
            return value
        if side is not _Side.HOME and value in self._owner(value)._away:
            return self._parked(value)
        copy = self._near(value) or self._fetched(value, reader)
        can_overwrite = reader.is_light or bool(reader.bodies)
        copy.interval.end = max(copy.interval.end, self._ledger.now + (not can_overwrite))
        copy.used = self._spill.products
        return copy.value

    def _parked(self, value: Value) -> Value:
        owner = self._owner(value)
        if value in owner._unread:
            owner._unread.remove(value)
            owner._pay(value, value.nbytes)
        return owner._away[value]

    def _fetched(self, value: Value, reader: Node) -> _Copy:
        """A new copy at home. What lives there is fetched once, outside the loops that read it."""
        fetcher = self._owner(value) if self._spill.lives_at_home(value) else self
        fetcher._pay(value, value.nbytes)
        copy = fetcher._arrive(value, fetcher._send(self._parked(value), self._spill.home, reader))
        fetcher._lent.update([copy] if fetcher is not self else ())
        return copy

    def _is_taken_at_source(self, value: Value) -> bool:
        """Whether a lazy value is a part of what is on the CPU, so that only it need cross."""
        node = self._buffers.lazy[value]
        if node.kind is not Kind.VIEW or not self._is_away(whole := node.inputs[0]):
            return False
        # A large part of a layer's row comes with that row, whose other parts are wanted too.
        row = self._buffers.lazy.get(whole)
        is_of_a_row = isinstance(row, Take) and not isinstance(node, Take)
        return value.nbytes * (4 if is_of_a_row else 1) < whole.nbytes

    def _remade(self, value: Value, side: _Side, reader: Node) -> Value:
        """A lazy value for a reader."""
        spill, node = self._spill, self._buffers.lazy[value]
        if isinstance(node, Send):
            return self._read(node.inputs[0], side, reader)
        copy, used = self._lazy.get((value, side), (None, 0))
        if copy is None or (side is _Side.HOME and spill.products - used > _PATIENCE):
            if side is _Side.HOME and self._is_taken_at_source(value):
                copy = self._send(self._remade(value, _Side.SOURCE, reader), spill.home, reader)
                self._pay(node.inputs[0], value.nbytes)
                self._ledger.hold(self._buffers.of(node.inputs[0]), value.nbytes, moments=1)
            else:
                there = side if node.kind is Kind.VIEW or side is _Side.HOME else _Side.CPU
                for old, new in zip(node.outputs, self._repeat(node, there, reader), strict=True):
                    self._lazy[old, side] = new, spill.products
                copy = self._lazy[value, side][0]
        self._lazy[value, side] = copy, spill.products
        return copy

    def _repeat(self, node: Node, side: _Side, reader: Node) -> tuple[Value, ...]:
        # An index is only read, wherever the view is taken.
        sides = [side, *[_Side.CPU if side is _Side.SOURCE else side] * len(node.inputs)]
        inputs = [self._read(v, s, reader) for v, s in zip(node.inputs, sides, strict=False)]
        new = node.again(inputs, backward=reader.backward)
        self.nodes.append(self._on_cpu(new) if side is _Side.CPU else new)
        return new.outputs

    def _on_cpu(self, node: Node) -> Node:
        self._spill.on_cpu.update(node.outputs)
        return node.replace(site=self._spill.cpu, reason=Reason.WAITS, role=Role.WORK)

    def wherever(self, value: Value, reader: Node) -> Value:
        """A value that is handed on to a place which is not the planner's choice."""
        is_there = value in self._buffers.managed and self._buffers.kept[value].is_cpu
        is_there |= value not in self._buffers.sent and self._is_away(value)
        return self._read(value, _Side.CPU if is_there else _Side.HOME, reader)

    def handed_on(self, value: Value, is_away: bool, reader: Node) -> Value:
        """A value as a result, or as what a loop or a branch hands on."""
        spill = self._spill
        copy = self._read(value, _Side.CPU if is_away else _Side.HOME, reader)
        if not is_away or copy in spill.on_cpu or copy.literal is not None:
            return copy
        if copy not in spill.layout.starts or spill.layout.starts[copy] == spill.home:
            self._pay(value, value.nbytes)
        return self._send(copy, spill.cpu, reader)

    # Going through the nodes.

    def add_all(self, nodes: Collection[Node]) -> None:
        for node in nodes:
            self._ledger.now += 1
            if isinstance(node, Control):
                self._add_control(node)
            elif self._buffers.lazy.keys().isdisjoint(node.outputs):
                self._add(node)

    def _side_for(self, value: Value, node: Node) -> _Side:
        if node.site == self._spill.home and not isinstance(node, Send):
            return _Side.HOME
        has_copy_there = node.site.is_cpu and value in self._owner(value)._away
        if not (has_copy_there or self._is_away(value)):
            return _Side.HOME
        return _Side.SOURCE if isinstance(node, Send) else _Side.CPU

    def _goes_to_cpu(self, node: Node) -> bool:
        leader = self._buffers.bound.get(node)
        if leader is None or self._spill.lives_at_home(leader):
            return False
        is_drawn = self._buffers.of(leader) in self._spill.drawing or node.kind is Kind.VIEW
        are_there = (self._is_away(v) or self._owner(v)._away.get(v) is v for v in node.inputs)
        return node in self._buffers.forced or (is_drawn and any(are_there))

    def _add(self, node: Node) -> None:
        spill, is_moved = self._spill, self._goes_to_cpu(node)
        sides = {v: _Side.CPU if is_moved else self._side_for(v, node) for v in node.inputs}
        new = renamed(node, {v: self._read(v, side, node) for v, side in sides.items()})
        self.nodes.append(new := self._on_cpu(new) if is_moved else new)
        seconds = self._trips * new.seconds(spill.speeds, new.site.is_cpu)
        if leader := self._buffers.bound.get(node):
            self._ledger.seconds[self._buffers.of(leader)] += seconds
        elif isinstance(node, Op):
            self._ledger.work += seconds
            spill.products += node.site == spill.home and not node.is_light
        is_passed_on = node.site is UNPLACED and _Side.SOURCE in sides.values()
        if is_passed_on and node.outputs[0] in self._buffers.managed:
            self.born_away(node.outputs[0], is_on_device=False)
        else:
            self._made(node, [new.site.is_cpu] * len(node.outputs))

    def _made(self, node: Node, are_away: Sequence[bool]) -> None:
        for value, is_away in zip(node.outputs, are_away, strict=True):
            if value in self._buffers.managed and is_away:
                self.born_away(value)
            elif value in self._buffers.managed:
                self.born_at_home(value)
                if not self._spill.lives_at_home(value):
                    self._away[value] = self._send(value, self._spill.cpu, node)
                    self._unread.add(value)

    def _brought_for(self, loop: Tiles) -> dict[Value, Value]:
        """Fetch all but the huge operands of a loop over tiles, so that they cross only once."""
        whole = [v for v in loop.body.free if v.nbytes <= self._buffers.huge]
        given = {value: self._read(value, _Side.HOME, loop) for value in whole}
        self._lent.update(filter(None, (self._near(v) for v in whole if v not in self._given)))
        return given

    def _add_control(self, node: Control) -> None:
        spill, managed = self._spill, self._buffers.managed
        # What a loop over tiles builds up stays at home until the loop ends, unless it is huge.
        kept = node.carries if isinstance(node, Tiles) else node.outputs
        are_away = [v in managed and not spill.lives_at_home(v) for v in kept]
        given, start = self._brought_for(node) if isinstance(node, Tiles) else {}, self._ledger.now

        def handed_on(scope: _Scope, values: Sequence[Value]) -> list[Value]:
            return [
                scope.handed_on(v, is_away, node) if output in managed else scope.wherever(v, node)
                for v, output, is_away in zip(values, node.outputs, are_away, strict=True)
            ]

        trips, carries = self._trips, tuple[Value, ...]()
        if isinstance(node, Loop):
            inputs, carries = handed_on(self, node.inputs), node.carries
            trips *= node.length or _UNKNOWN_TRIPS
        else:
            inputs = [self._read(v, _Side.HOME, node) for v in node.inputs]
        bodies = []
        for body in node.bodies:
            scope = _Scope(spill, self, trips)
            scope._given |= given
            for carry, is_away in zip(carries, are_away, strict=False):
                if is_away:
                    scope.born_away(carry)
                elif carry in managed:
                    scope.born_at_home(carry)
            scope.add_all(body.nodes)
            self._ledger.now += 1
            results = handed_on(scope, body.results)
            bodies.append(body.having(scope.nodes, results))
        for copy in self._lent:
            copy.interval.end = max(copy.interval.end, self._ledger.now)
        self._lent.clear()
        if isinstance(node, Tiles):
            built = (v for v in node.carries if v not in managed)
            nbytes = most_held(node.body) + avals.total(built)
            self._ledger.intervals[node.index].append(Interval(nbytes, start, self._ledger.now))
        spill.products += _PATIENCE + 1
        waits = [
            spill.cpu if away else node.pinned(i) or UNPLACED for i, away in enumerate(are_away)
        ]
        self.nodes.append(node.replace(inputs=(*inputs,), graphs=(*bodies,), sites=(*waits,)))
        self._made(node, are_away)
