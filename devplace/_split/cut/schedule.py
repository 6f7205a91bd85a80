"""Groups to steps: build each segment, and move each value once to every site that reads it.

home: a = sin(x) | cpu: b = log(a) | home: a + b
Run(sin); Move(a to cpu); Run(log); Move(b to home); Run(add)
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import cast

from devplace._core.errors import Source
from devplace._core.sites import HOST, Site
from devplace._split.cut.partition import partition
from devplace._split.cut.segments import segments
from devplace._split.cut.steps import (
    Body,
    Call,
    Move,
    Repeat,
    Run,
    Segment,
    Slot,
    Slots,
    Step,
    Switch,
    Transfer,
)
from devplace._split.graph import Branch, Graph, Loop, Node, Python, Send, Value
from devplace._split.policy import Policy
from devplace._split.tune.bundle import bundle
from devplace._split.tune.row_lists import as_row_lists
from devplace._split.tune.scalars import share_scalars
from devplace._split.tune.updates import start_updates_early
from devplace._split.walks import rebuilt_values, recipe


@dataclasses.dataclass(eq=False)
class _Scope:
    """A list of steps under construction. The calls of a plan count as a loop around its body."""

    parent: "_Scope | None"
    repeats: bool
    steps: list[Step] = dataclasses.field(default_factory=list)
    slots: dict[Slot, int] = dataclasses.field(default_factory=dict)


def schedule(
    early: Sequence[Node],
    graph: Graph,
    arguments: Sequence[Site],
    destinations: Sequence[Site],
    source: Source,
    policy: Policy,
) -> tuple[Body, Body, list[Slot]]:
    """The steps that run once, whose parameters are the tables; those of a call; and the slots."""
    graph = as_row_lists(graph) if policy.holds_values else graph
    scheduler = _Scheduler([*early, *graph.nodes], policy)
    setup = scheduler.scope
    scheduler.add(early, graph.free)
    main = scheduler.body(graph, arguments, destinations, source, repeats=True)
    tables = tuple(scheduler.tables)
    once = Body(params=tables, steps=tuple(setup.steps), results=tuple(sorted(main.free)))
    return once, main, scheduler.slots


class _Scheduler:
    def __init__(self, nodes: Sequence[Node], policy: Policy) -> None:
        self._holds_values = policy.holds_values
        self._bundles = policy.holds_values and not policy.home.site.is_mesh
        self._rebuilt = rebuilt_values(nodes)
        self._origins: dict[Value, tuple[_Scope, int]] = {}
        self.scope = self._setup = _Scope(None, repeats=False)
        self.slots: list[Slot] = []
        self.tables: list[int] = []
        self._sent: set[int] = set()

    def body(
        self,
        graph: Graph,
        starts: Sequence[Site],
        ends: Sequence[Site],
        source: Source,
        repeats: bool,
    ) -> Body:
        outer = self.scope
        self.scope = scope = _Scope(outer, repeats)
        params = self._define(graph.params, starts)
        self.add(graph.nodes, graph.results)
        results = self._slots_at(graph.results, ends, source)
        self.scope = outer
        return Body(params=params, steps=tuple(scope.steps), results=results)

    def add(self, nodes: Sequence[Node], results: Sequence[Value]) -> None:
        nodes = start_updates_early(nodes, self._rebuilt) if self._holds_values else nodes
        items = segments(partition(nodes, self._rebuilt), self._rebuilt, results)
        if self._holds_values:
            items = share_scalars(items)
        if self._bundles:
            others = [v for item in items if isinstance(item, Node) for v in item.reads]
            items = bundle(items, recipe([*results, *others], self._rebuilt)[1])
        for item in items:
            if isinstance(item, Send):
                self._send(item)
            else:
                step = self._run(item) if isinstance(item, Segment) else self._driven(item)
                self.scope.steps.append(step)

    def _run(self, segment: Segment) -> Step:
        inputs = self._slots_at(segment.inputs, itertools.repeat(segment.site), segment.source)
        outputs = self._define(segment.outputs, itertools.repeat(segment.site))
        return Run(segment=segment, inputs=inputs, outputs=outputs)

    def _driven(self, node: Node) -> Step:
        source = node.source
        if isinstance(node, Loop):
            inputs = self._slots_at(node.inputs, node.sites, source)
            body = self.body(node.body, [*node.sites, HOST], node.sites, source, repeats=True)
            loop = Repeat(bodies=(body,), length=node.length, reverse=node.reverse, source=source)
            return loop.replace(inputs=inputs, outputs=self._define(node.outputs, node.sites))
        if isinstance(node, Branch):
            index = self._origin(node.inputs[0])[1]
            arms = tuple(self.body(arm, (), node.sites, source, False) for arm in node.bodies)
            outputs = self._define(node.outputs, node.sites)
            return Switch(inputs=(index,), outputs=outputs, bodies=arms, source=source)
        node = cast(Python, node)
        inputs = self._slots_at(node.inputs, node.input_sites, source)
        outputs = self._define(node.outputs, [node.site] * len(node.outputs))
        return Call(inputs=inputs, outputs=outputs, node=node)

    def _send(self, node: Send) -> None:
        """Move a value here and now. Other readers at that site may use the same copy."""
        (value,), (sent,), scope = node.inputs, node.outputs, self.scope
        there = Slot(value, node.site.keeping(value.aval))
        slot = shared = scope.slots.get(there)
        if slot is None or slot in self._sent or node.spec is not None:
            slot = self._move(self._origin(value)[1], there, scope, node.source, node)
        if shared is not None and node.spec is not None:
            scope.slots[there] = shared  # Other readers want it as it was split before.
        self._sent.add(slot)
        self._origins[sent] = scope, slot
        scope.slots[Slot(sent, there.site)] = slot

    def _allocate(self, slot: Slot, scope: _Scope) -> int:
        scope.slots[slot] = len(self.slots)
        self.slots.append(slot)
        return scope.slots[slot]

    def _define(self, values: Sequence[Value], sites: Iterable[Site]) -> Slots:
        for value, site in zip(values, sites, strict=False):
            slot = Slot(value, site.keeping(value.aval))
            self._origins[value] = self.scope, self._allocate(slot, self.scope)
        return tuple(self._origins[value][1] for value in values)

    def _origin(self, value: Value) -> tuple[_Scope, int]:
        if value not in self._origins:
            self._origins[value] = self._setup, self._allocate(Slot(value, HOST), self._setup)
            self.tables.append(self._origins[value][1])
        return self._origins[value]

    def _slots_at(self, values: Sequence[Value], sites: Iterable[Site], source: Source) -> Slots:
        pairs = zip(values, sites, strict=False)
        return tuple(self._slot_of(Slot(v, site.keeping(v.aval)), source) for v, site in pairs)

    def _slot_of(self, wanted: Slot, source: Source) -> int:
        """The slot of a value at a site. A move is made outside every loop that it can be."""
        birthplace, origin = self._origin(wanted.value)
        scope = target = self.scope
        while wanted not in scope.slots:
            if scope is birthplace or scope.parent is None:
                return self._move(origin, wanted, target, source)
            if scope.repeats:
                target = scope.parent
            scope = scope.parent
        return scope.slots[wanted]

    def _move(
        self, origin: int, wanted: Slot, scope: _Scope, source: Source, asked: Send | None = None
    ) -> int:
        slot = self._allocate(wanted, scope)
        start, parts = self.slots[origin].site, tuple(v.aval for v in wanted.value.parts)
        transfer = Transfer(
            start=start, end=wanted.site, aval=wanted.aval, needed_at=source, parts=parts
        )
        if asked:
            transfer = transfer.replace(is_asked=True, spec=asked.spec)
        scope.steps.append(Move(inputs=(origin,), outputs=(slot,), transfers=(transfer,)))
        return slot
