"""Add the transfers by which the families that live on the CPU visit home.

    y = tanh(h @ w)  ...  g * y        becomes        w1 = fetch(w); y = tanh(h @ w1); y0 = park(y)
                                                      ...  y1 = fetch(y0); g * y1

A copy at home serves the readers that follow closely, and a later reader fetches another. The pass
also keeps accounts: how long each copy lives and how many bytes cross, for each family.
"""

import dataclasses
import enum
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping

from devplace._core import sites
from devplace._core.errors import Source
from devplace._core.operations import Kind
from devplace._core.sites import HOST, Site
from devplace._split.budget.families import Families, is_light
from devplace._split.graph import Loop, Node, Op, Reason, Role, Send, Value
from devplace._split.place.follow import Found, Pull, Whereabouts
from devplace._split.walks import renamed

_PATIENCE = 1
"""A copy stays at home across this many products that do not read it."""
_UNKNOWN_TRIPS = 16


class _Side(enum.Enum):
    HOME = enum.auto()
    CPU = enum.auto()
    SOURCE = enum.auto()
    """On the CPU, as a view that is about to be fetched. `place/views.py` chooses its site."""


@dataclasses.dataclass(eq=False)
class Stay:
    """One array's time at home, in the moments of the original program."""

    value: Value
    first: int
    end: int
    used: int = 0
    """How many products had run when it was last read."""
    is_fixed: bool = False
    """Whether it serves all later readers."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where things live."""

    stays: Callable[[Value], bool]
    """Whether a family lives at home."""
    starts: Mapping[Value, Site]
    """Where each managed argument and constant is when a call starts."""
    leaving: Collection[Value]
    """The results that must end on the CPU, even if their family lives at home."""
    donated: Collection[Value]


class Visits:
    """The rewritten `graph` and its accounts. `found` learns where the new values are."""

    def __init__(self, families: Families, layout: Layout, home: Site, found: Found) -> None:
        self.families, self.layout, self.home, self.found = families, layout, home, found
        self.cpu = sites.beside_host()
        self.now = self.products = 0
        self.stays: dict[Value, list[Stay]] = defaultdict(list)
        self.traffic: dict[Value, float] = defaultdict(float)
        self.unpaid: dict[Value, float] = {}
        """The bytes of each park that nothing has read yet. If nothing does, it is dead code."""

        graph, scope, held = families.graph, _Scope(self, None, 1), list[Stay]()
        for value, site in layout.starts.items():
            if site != home:
                scope.born_away(value, site)
            elif value in layout.donated:
                scope.born_at_home(value, is_fixed=True)
            else:
                held.append(scope.born_at_home(value, is_fixed=True))
        scope.add_all(graph.nodes)
        source = graph.nodes[-1].source if graph.nodes else Source.here()
        end = Node(inputs=(), outputs=(), source=source)
        results, mine = list[Value](), set(families.results)
        for value in graph.results:
            is_away = value in mine and (value in layout.leaving or not self.lives_at_home(value))
            results.append(scope.handed_on(value, is_away, end))
        for stay in held:
            stay.end = self.now + 1
        # A result is never an argument's own buffer, so one that only passes through is held twice.
        for value, times in Counter(results).items():
            if layout.starts.get(value) == home and value not in layout.donated:
                self.stays[families.of(value)] += [Stay(value, self.now, self.now + 1)] * times
        self.graph = graph.having(scope.nodes, results)

    def lives_at_home(self, value: Value) -> bool:
        return self.layout.stays(self.families.of(value))


class _Scope:
    """Rewrites the nodes of one graph: the program, a loop's body or an arm."""

    def __init__(self, visits: Visits, outer: "_Scope | None", trips: float) -> None:
        self._all, self._families, self._outer, self._trips = visits, visits.families, outer, trips
        self.nodes: list[Node] = []
        self._own: set[Value] = set()
        self._at_home: dict[Value, Stay] = {}
        self._away: dict[Value, Value] = {}
        self._lazy: dict[tuple[Value, _Side], tuple[Value, int]] = {}
        self._lent: set[Stay] = set()
        """This graph's copies that the loop or branch which is being rewritten has read."""

    def born_at_home(self, value: Value, is_fixed: bool = False) -> Stay:
        self._own.add(value)
        return self._arrive(value, value, is_fixed)

    def born_away(self, value: Value, site: Site) -> None:
        self._own.add(value)
        self._away[value] = value
        self._all.found[value] = self._all.found[value]._replace(site=site)

    def _arrive(self, value: Value, copy: Value, is_fixed: bool = False) -> Stay:
        visits = self._all
        is_fixed = is_fixed or visits.lives_at_home(value)
        self._at_home[value] = stay = Stay(copy, visits.now, visits.now, visits.products, is_fixed)
        visits.stays[self._families.of(value)].append(stay)
        return stay

    def _owner(self, value: Value) -> "_Scope":
        return self if value in self._own or self._outer is None else self._outer._owner(value)

    def _send(self, value: Value, site: Site, like: Node) -> Value:
        self.nodes.append(send := Send.of(value, site, like, is_paced=True))
        self._all.found[send.outputs[0]] = Whereabouts(site)
        return send.outputs[0]

    def _park(self, value: Value, like: Node) -> None:
        """Send a value away as soon as it is made, unless its family lives at home."""
        if not self._all.lives_at_home(value):
            self._away[value] = self._send(value, self._all.cpu, like)
            self._all.unpaid[value] = value.nbytes * self._trips

    def _near(self, value: Value) -> Stay | None:
        """The copy at home that a reader may use now."""
        owner = self._owner(value)
        stay = owner._at_home.get(value)
        if stay and stay.is_fixed:
            if owner is not self:
                owner._lent.add(stay)
            return stay
        stay = self._at_home.get(value)
        return stay if stay and self._all.products - stay.used <= _PATIENCE else None

    def _is_away(self, value: Value) -> bool:
        """Whether a value is best read on the CPU."""
        if value in self._families.lazy:
            return any(map(self._is_away, self._families.lazy[value].inputs))
        if value not in self._families.managed or self._near(value):
            return False
        return not self._all.lives_at_home(value)

    def _read(self, value: Value, side: _Side, reader: Node) -> Value:
        """The copy of a value for a reader on one side."""
        if value in self._families.lazy:
            return self._remade(value, side, reader)
        if value not in self._families.managed:
            return value
        visits, owner, family = self._all, self._owner(value), self._families.of(value)
        stay = self._near(value)
        if value in owner._away and not (stay and side is _Side.HOME):
            visits.traffic[family] += visits.unpaid.pop(value, 0)
            if side is not _Side.HOME:
                return owner._away[value]
            # What lives at home is fetched once, outside the loops that read it.
            fetcher = owner if visits.lives_at_home(value) else self
            fetcher._arrive(value, fetcher._send(owner._away[value], visits.home, reader))
            visits.traffic[family] += value.nbytes * fetcher._trips
        stay = stay or self._near(value) or owner._at_home[value]
        # Light work can overwrite its operand, and a loop its carry.
        stay.end = max(stay.end, visits.now + (not (is_light(reader) or reader.bodies)))
        stay.used = visits.products
        return stay.value

    def _is_taken_at_source(self, value: Value) -> bool:
        """Whether a lazy value is a part of what is on the CPU, so that only it need cross."""
        node = self._families.lazy[value]
        if node.kind is not Kind.VIEW or not self._is_away(whole := node.inputs[0]):
            return False
        # A large part of a layer's row comes with that row, whose other parts are wanted too.
        row = self._families.lazy.get(whole)
        is_of_a_row = row is not None and row.stacks and not node.stacks
        return value.nbytes * (4 if is_of_a_row else 1) < whole.nbytes

    def _remade(self, value: Value, side: _Side, reader: Node) -> Value:
        visits, node = self._all, self._families.lazy[value]
        copy, used = self._lazy.get((value, side), (None, 0))
        if copy is None or (side is _Side.HOME and visits.products - used > _PATIENCE):
            is_view = node.kind is Kind.VIEW
            if side is _Side.HOME and self._is_taken_at_source(value):
                copy = self._send(self._remade(value, _Side.SOURCE, reader), visits.home, reader)
                visits.traffic[self._families.of(node.inputs[0])] += value.nbytes * self._trips
                stay = Stay(copy, visits.now, visits.now + 1)
                visits.stays[self._families.of(node.inputs[0])].append(stay)
            else:
                there = side if is_view or side is _Side.HOME else _Side.CPU
                for old, new in zip(node.outputs, self._repeat(node, there, reader), strict=True):
                    self._lazy[old, side] = new, visits.products
                copy = self._lazy[value, side][0]
        self._lazy[value, side] = copy, visits.products
        return copy

    def _repeat(self, node: Op, side: _Side, reader: Node) -> tuple[Value, ...]:
        # An index is only read, wherever the view is taken.
        sides = [side, *[_Side.CPU if side is _Side.SOURCE else side] * len(node.inputs)]
        inputs = [self._read(v, s, reader) for v, s in zip(node.inputs, sides, strict=False)]
        new = node.again(inputs, backward=reader.backward)
        self.nodes.append(self._on_cpu(new) if side is _Side.CPU else new)
        if side is _Side.SOURCE:
            self._all.found.update(dict.fromkeys(new.outputs, self._all.found[new.inputs[0]]))
        return new.outputs

    def _on_cpu(self, node: Node) -> Node:
        self._all.found.update(dict.fromkeys(node.outputs, Whereabouts(self._all.cpu)))
        return node.replace(site=self._all.cpu, reason=Reason.WAITS, role=Role.WORK)

    def handed_on(self, value: Value, is_away: bool, reader: Node) -> Value:
        """A value as a result, or as what a loop or a branch hands on."""
        visits = self._all
        copy = self._read(value, _Side.CPU if is_away else _Side.HOME, reader)
        if not is_away:
            if value in self._families.managed and (stay := self._near(value)):
                stay.end = max(stay.end, visits.now + (self._outer is None))
            return copy
        if copy.literal is None and not visits.found[copy].site.is_cpu:
            copy = self._send(copy, visits.cpu, reader)
            visits.traffic[self._families.of(value)] += value.nbytes * self._trips
        if visits.found[copy].site == HOST or copy.table is not None:
            copy = self._send(copy, visits.cpu, reader)
        visits.found[copy] = Whereabouts(visits.cpu, Pull.SENT)
        return copy

    def add_all(self, nodes: Collection[Node]) -> None:
        for node in nodes:
            self._all.now += 1
            if node.bodies:
                self._add_control(node)
            elif self._families.lazy.keys().isdisjoint(node.outputs):
                self._add(node)

    def _side_for(self, value: Value, node: Node) -> _Side:
        if node.site == self._all.home and not isinstance(node, Send):
            return _Side.HOME
        has_copy_there = node.site.is_cpu and value in self._owner(value)._away
        if not (has_copy_there or self._is_away(value)):
            return _Side.HOME
        return _Side.SOURCE if isinstance(node, Send) else _Side.CPU

    def _add(self, node: Node) -> None:
        visits, leader = self._all, self._families.bound.get(node)
        is_moved = leader is not None and not visits.lives_at_home(leader)
        sides = {v: _Side.CPU if is_moved else self._side_for(v, node) for v in node.inputs}
        new = renamed(node, {v: self._read(v, side, node) for v, side in sides.items()})
        self.nodes.append(self._on_cpu(new) if is_moved else new)
        if node.site == visits.home and node.contents.cost and not is_light(node):
            visits.products += 1
        self._made(node, [is_moved] * len(node.outputs))

    def _made(self, node: Node, are_away: list[bool]) -> None:
        for value, is_away in zip(node.outputs, are_away, strict=True):
            if value in self._families.managed and is_away:
                self.born_away(value, self._all.cpu)
            elif value in self._families.managed:
                self.born_at_home(value)
                self._park(value, node)

    def _add_control(self, node: Node) -> None:
        visits, managed = self._all, self._families.managed
        are_away = [v in managed and not visits.lives_at_home(v) for v in node.outputs]

        def handed_on(scope: _Scope, values: tuple[Value, ...]) -> list[Value]:
            return [
                scope.handed_on(v, is_away, node)
                if output in managed
                else scope._read(v, scope._side_for(v, node), node)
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
            scope = _Scope(visits, self, trips)
            for carry, is_away in zip(carries, are_away, strict=False):
                if is_away:
                    scope.born_away(carry, visits.cpu)
                elif carry in managed:
                    scope.born_at_home(carry)
            scope.add_all(body.nodes)
            visits.now += 1
            results = handed_on(scope, body.results)
            bodies.append(body.having(scope.nodes, results))
        for stay in self._lent:
            stay.end = max(stay.end, visits.now)
        self._lent.clear()
        visits.products += _PATIENCE + 1
        self.nodes.append(node.replace(inputs=tuple(inputs), graphs=tuple(bodies)))
        self._made(node, are_away)
        for value, is_away in zip(node.outputs, are_away, strict=True):
            if is_away:
                visits.found[value] = Whereabouts(visits.cpu, Pull.SENT)
