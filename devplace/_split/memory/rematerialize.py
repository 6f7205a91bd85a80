"""Make a value again where it is read, if that is quicker than keeping it until then.

    forward loop:  w = transfer(ws[i]); y = tanh(h @ w); wts[i] = w.T; ys[i] = y; zs[i] = 1 - y
    backward loop: (g * ys[i] * zs[i]) @ wts[i]
    becomes        (g * ys[i] * (1 - ys[i])) @ transfer(ws[i]).T     # `wts` and `zs` are dead code.

Three kinds of value are in question:

- What stands for a fetch (`_keep/fetches.py`), once other layers have streamed by. Kept, all of the
  weights would be on the accelerator by the end of the forward pass.
- A residual that `residuals=` has pinned. If it is not made again, it is parked.
- Under a budget, any large residual at home. Keeping one is priced as its trip to the CPU and
  back, which is what it costs if `spill` finds no room for it.

The chooser weighs them all at once for each graph, and this pass points the readers at its answer.
"""

import copy
import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from devplace._core import liveness
from devplace._core.operations import Kind
from devplace._core.prices import DESKTOP, Speeds
from devplace._core.sites import UNPLACED, Site
from devplace._keep import fetches
from devplace._keep.chooser import LAST_RESORT, Options, Step, Way, choose
from devplace._keep.fetches import FREE, Makeup
from devplace._split.graph import (
    Branch,
    Control,
    Graph,
    Loop,
    Node,
    Op,
    Send,
    Take,
    Value,
    variables,
)
from devplace._split.memory.origins import Instance, Origins, Path
from devplace._split.memory.saving import Saver
from devplace._split.place.rebuild import is_count
from devplace._split.place.whereabouts import Whereabouts
from devplace._split.policy import LARGE_BYTES
from devplace._split.prune import prune
from devplace._split.stacking import can_be_saved
from devplace._split.walks import renamed, walk

_LAYER = 4
"""One layer's arrays are taken to add up to at most this many times the largest."""

_ROOM_ON_CPU = 8
"""A byte that is held on the CPU counts for this many times less than one on an accelerator."""

Wanted = dict[Value, Instance]
"""Some values that one node reads, or takes from a stack, each with its origin."""


class Terms(NamedTuple):
    """What the planner tells this pass."""

    streamed: Collection[Value]
    """The arrays that live on the CPU, so that reading one elsewhere is a fetch."""
    parked: Mapping[Value, Site]
    speeds: Speeds = DESKTOP
    large: int | None = None
    """Under a budget, the size from which a residual is worth any trouble."""
    repeatable: Mapping[Value, bool] = {}
    """Whether an activation may be computed again, where that is not just for light work."""
    huge: float = math.inf
    """A pinned residual above this size is made again if it can be, and so can be tiled."""


def rematerialize(graph: Graph, kept: Whereabouts, terms: Terms) -> Graph:
    rewriter = _Rewriter(graph, kept, terms)
    graph = prune(rewriter.saver.finished(rewriter.rewritten(graph)))
    if not rewriter.reached:
        return graph
    # A loop or an arm now reads a fetch in place of a residual. That fetch may be long past.
    kept = Whereabouts(graph, kept.home, [kept[value] for value in graph.params])
    rewriter = _Rewriter(graph, kept, Terms(terms.streamed, {}, terms.speeds))
    return prune(rewriter.saver.finished(rewriter.rewritten(graph)))


def _are_one_layer(values: Collection[Value]) -> bool:
    sizes = [v.nbytes for v in values]
    return sum(sizes) <= max(LARGE_BYTES, _LAYER * max(sizes, default=0))


class _Rewriter:
    """It rewrites the program. A copy of it rewrites each loop's body and each arm."""

    def __init__(self, graph: Graph, kept: Whereabouts, terms: Terms) -> None:
        self._kept, self._terms, self._origins = kept, terms, Origins(graph)
        self._makers, self.saver = self._origins.makers, Saver(self._origins)
        self._path: Path = ()
        self._names: dict[Value, Value] = {}
        """The copies that serve the whole graph, and those that the graphs around it made."""
        self.reached: set[Value] = set()
        """The fetched layers that a loop or an arm has come to read from outside."""
        self._makeups: dict[Value, Makeup] = {}
        nodes = [*walk(graph.nodes)]
        if terms.streamed or any(map(kept.is_fetch, nodes)):
            for node in nodes:
                self._makeups.update(zip(node.outputs, self._makeups_of(node), strict=True))
        light = (n for n in nodes if n.is_light and (terms.large or terms.parked))
        self._cheap = liveness.chains(
            ((variables(node.inputs), node.outputs) for node in light), fetches.LONGEST_CHAIN
        )

    # What stands for a fetch.

    def _makeups_of(self, node: Node) -> list[Makeup]:
        if self._kept.is_fetch(node):
            return [fetches.fetched(node.outputs[0], node.outputs[0].nbytes)]
        operands = [self._operand(v, node) for v in node.inputs]
        made = [Makeup(needs=v.nbytes) for v in node.outputs]
        if isinstance(node, Op):
            made = fetches.of_results(node.eqn, node.contents, operands)
        elif isinstance(node, Send) and operands[0].needs < made[0].needs:
            is_leaving = node.site.is_cpu and not self._kept[node.inputs[0]].is_cpu
            if not is_leaving:
                made = [operands[0]._replace(steps=operands[0].steps + 1)]
        pairs = zip(node.outputs, made, strict=True)
        return [Makeup(steps=m.steps) if self._kept[v].is_cpu else m for v, m in pairs]

    def _operand(self, value: Value, reader: Node) -> Makeup:
        if self._kept[value].is_cpu:
            is_work = isinstance(reader, Op) and reader.kind is not Kind.VIEW
            is_fetched = is_work and value in self._terms.streamed and not reader.site.is_cpu
            return fetches.fetched(value, value.nbytes) if is_fetched else self._makeup(value)
        path = self._origins.path(reader.outputs[0]) if reader.outputs else ()
        origin = self._origins.of(value, {}, path).value
        makeup, loops = self._makeup(origin), sum(isinstance(c, Loop) for c, _ in path)
        # What a loop reads from outside is held once, which is nothing beside a stack.
        is_outside = sum(isinstance(c, Loop) for c, _ in self._origins.path(value)) < loops
        return FREE if is_outside and not makeup.fetches else makeup

    def _makeup(self, value: Value) -> Makeup:
        is_carry = value not in self._makers and self._origins.path(value) and not is_count(value)
        return self._makeups.get(value, Makeup(needs=value.nbytes) if is_carry else FREE)

    def _is_a_layer(self, value: Value) -> bool:
        return self._makeup(value).largest_fetch >= LARGE_BYTES

    def _stale(self, graph: Graph) -> Iterator[set[Value]]:
        """For each node, the fetched values that it reads although others have come since.

        A forward pass reads its fetches as they were written. Once it has ended only the last of
        those is fresh. One of a backward pass stays fresh until another layer has come.
        """
        arrived = at_the_turn = largest = 0
        used_at = dict[Value, int]()
        for node in graph.nodes:
            at_the_turn = arrived if node.backward else at_the_turn
            stale = set()
            for value in filter(used_at.__contains__, node.reads):
                is_backward = self._makers[value].backward
                if used_at[value] < (arrived - _LAYER * largest if is_backward else at_the_turn):
                    stale.add(value)
                else:
                    used_at[value] = arrived
            yield stale
            for value in filter(self._is_a_layer, node.outputs):
                for fetch, nbytes in self._makeup(value).fetches:
                    if fetch is value or (fetch in node.inputs and self._kept[fetch].is_cpu):
                        arrived, largest = arrived + nbytes, max(largest, nbytes)
                used_at[value] = arrived

    def _hoisted_from(self, node: Node) -> set[Value]:
        """The fetches that were written in a loop's body, if there are too many to hold at once.

        When JAX differentiates a scan, it may move what is the same on each trip in front of it.
        """
        read = [*filter(self._is_a_layer, node.body.free)] if isinstance(node, Loop) else []
        if _are_one_layer(read):
            return set()
        bodies = {code for inner in walk(node.bodies[0].nodes) for code in inner.source.functions}
        bodies -= node.source.functions
        return {v for v in read if bodies & self._makers[v].source.functions}

    # Which values are in question, and what they cost.

    def _wanted(self, graph: Graph) -> Iterator[Wanted]:
        for node, stale in zip(graph.nodes, self._stale(graph), strict=True):
            inside, wanted = self._hoisted_from(node), {}
            for value in (*node.reads, *(node.outputs if isinstance(node, Take) else ())):
                if value in self._names or value in inside or value.literal is not None:
                    continue
                origin = self._origins.of(value, {}, self._path)
                is_fetched = value in stale if origin.value is value else self._can_be_had(origin)
                is_fetched &= node.source.is_differentiated
                if is_fetched or value in self._hoisted or self._is_residual(origin, node):
                    wanted[value] = origin
            yield wanted

    def _can_be_had(self, origin: Instance) -> bool:
        """Whether a value from a stack or an arm is fetched, or can be had here for nothing."""
        value, makeup = origin.value, self._makeup(origin.value)
        if makeup.fetches or self._origins.is_visible(origin, self._path):
            return True
        # The next fetch need not wait for a stack of indices.
        is_index = not makeup.needs and is_count(value)
        is_stored = self._kept[value].is_cpu
        return bool(makeup.steps) and (is_stored or is_index or value.nbytes >= LARGE_BYTES)

    def _is_residual(self, origin: Instance, reader: Node) -> bool:
        """Whether a later pass reads a value that is pinned, or large and under a budget."""
        value, maker = origin.value, self._makers.get(origin.value, reader)
        is_later = reader.source.passes > (0 if origin.trips else maker.source.passes)
        if not (is_later or (reader.backward and not maker.backward)):
            return False
        if value in self._terms.parked:
            is_stack = isinstance(maker, Loop) and (reader.bodies or isinstance(reader, Take))
            return not is_stack
        is_work = not (reader.bodies or isinstance(reader, Take)) and reader.site == self._kept.home
        return is_work and self._terms.large is not None and value.nbytes >= self._terms.large

    def _is_alive_anyway(self, instance: Instance) -> bool:
        """Whether a value is there for all the trips of this graph in any case."""
        value = instance.value
        is_outside = value not in self._makers or self._origins.path(value) != self._path
        is_in_the_way = self._is_a_layer(value) and bool(self._hoisted)
        return self._origins.is_visible(instance, self._path) and is_outside and not is_in_the_way

    def _park_site(self, instance: Instance) -> Site | None:
        site = self._terms.parked.get(instance.value)
        is_pointless = self._kept[instance.value] == site or self._is_alive_anyway(instance)
        return None if is_pointless or self._makeup(instance.value).fetches else site

    def _options(self, instance: Instance) -> Options:
        value, speeds = instance.value, self._terms.speeds
        if self._is_alive_anyway(instance):
            return Options(0)
        is_huge = value.nbytes > self._terms.huge and self._park_site(instance) is not None
        if is_huge or not (can_be_saved(value) or self._origins.is_visible(instance, self._path)):
            keep = LAST_RESORT
        elif self._kept[value].is_cpu:
            keep = speeds.holding(value.nbytes) / _ROOM_ON_CPU
        elif self._park_site(instance) or (self._terms.large and not self._makeup(value).fetches):
            keep = 2 * value.nbytes / speeds.link
        else:
            keep = speeds.holding(value.nbytes)
        is_cheap = value in self._cheap or self._makeup(value).steps > 0
        node, may_repeat = self._makers.get(value), self._terms.repeatable.get(value, is_cheap)
        if is_huge and isinstance(node, Op):
            may_repeat = fetches.is_repeatable(node.eqn, node.contents)
        if not (node and may_repeat):
            return Options(keep)
        if isinstance(node, Send):
            seconds = value.nbytes / speeds.link if self._kept.is_fetch(node) else 0
        else:
            seconds = node.seconds(speeds, on_cpu=False)
        operands = [o for o in self._operands(instance) if o.value.literal is None]
        return Options(keep, Step((node, instance.trips), operands, seconds))

    def _operands(self, instance: Instance) -> list[Instance]:
        node, trips = self._makers[instance.value], dict(instance.trips)
        return [self._origins.of(value, trips, self._path) for value in node.inputs]

    # Applying the answer.

    def rewritten(self, graph: Graph, hoisted: Collection[Value] = ()) -> Graph:
        self._nodes, self._copies = list[Node](), dict[Instance, tuple[Value, int]]()
        self._arrived = self._largest = 0
        self._hoisted = hoisted
        wanted = [*self._wanted(graph)]
        needed = [origin for origins in wanted for origin in origins.values()]
        self._ways = choose(needed, self._options)
        # If they are few, all of a trip's fetches come first, so that its work is one segment.
        again = (origin.value for origin, way in self._ways.items() if way is Way.AGAIN)
        come_first = _are_one_layer([v for v in again if self._kept.is_fetch(self._makers[v])])
        if come_first and self._path:  # Nor is anything fetched again that the trip has already.
            sent = (node.outputs[0] for node in graph.nodes if isinstance(node, Send))
            self._ways |= {o: Way.KEEP for o in map(Instance, sent) if o in self._ways}
        for node, origins in zip(graph.nodes, wanted, strict=True):
            taken = {v: origins.pop(v) for v in node.outputs if v in origins}
            self._nodes.append(self._reading(node, self._remade(origins, node)))
            if come_first:
                self._names |= self._remade(taken, node)
        return graph.having(self._nodes, (self._names.get(v, v) for v in graph.results))

    def _reading(self, node: Node, copies: dict[Value, Value]) -> Node:
        """The node, reading these copies and those that serve the whole graph."""
        if not isinstance(node, Control):
            return renamed(renamed(node, copies), self._names) if copies or self._names else node
        graphs = []
        for i, body in enumerate(node.bodies):
            inner = copy.copy(self)
            inner._path, inner._names = (*self._path, (node, i)), self._names | copies
            graphs.append(inner.rewritten(body, self._hoisted_from(node)))
        return renamed(node, self._names | copies).replace(graphs=tuple(graphs))

    def _remade(self, origins: Wanted, reader: Node) -> dict[Value, Value]:
        """A copy of each value. What is kept is loaded too, so that its row is taken only once."""
        return {
            value: self._make(origin, reader)
            for value, origin in origins.items()
            if not (value in self._names or self._is_for_an_arm(value, origin, reader))
        }

    def _is_for_an_arm(self, value: Value, origin: Instance, reader: Node) -> bool:
        """Whether this is a branch's output, and an arm further in may tell where it comes from."""
        if not isinstance(self._makers.get(origin.value), Branch):
            return False
        if isinstance(reader, Branch):
            return self._origins.of(value, {}, (*self._path, (reader, 0))) != origin
        return isinstance(reader, Take)

    def _make(self, instance: Instance, reader: Node) -> Value:
        """A value that holds an instance here. The nodes that it needs are added."""
        value, used = self._copies.get(instance, (None, 0))
        if value is None or self._arrived - used > _LAYER * self._largest:
            if self._ways.get(instance) is Way.AGAIN:
                value = self._repeated(instance, reader)
            elif site := self._park_site(instance):
                value = self._unparked(instance, site, reader)
            else:
                value = self._loaded(instance, reader)
        self._copies[instance] = value, self._arrived
        return value

    def _loaded(self, instance: Instance, reader: Node) -> Value:
        if self._origins.is_visible(instance, self._path):
            if self._is_a_layer(instance.value) and self._is_alive_anyway(instance):
                self.reached.add(instance.value)
            return self._names.get(instance.value, instance.value)
        indices = {loop: self._make(index, reader) for loop, index in instance.trips}
        value, nodes = self.saver.load(instance.value, indices, self._path)
        self._nodes += (node.replace(backward=reader.backward) for node in nodes)
        return value

    def _unparked(self, instance: Instance, site: Site, reader: Node) -> Value:
        parked = self._loaded(
            instance._replace(value=self.saver.park(instance.value, site)), reader
        )
        is_work = reader.site is not UNPLACED and type(reader) is Op
        return self._add(
            Send.of(parked, reader.site if is_work else self._kept[instance.value], reader), True
        )[0]

    def _repeated(self, instance: Instance, reader: Node) -> Value:
        node = self._makers[instance.value]
        inputs = [self._make(operand, reader) for operand in self._operands(instance)]
        made = self._add(node.again(inputs, backward=reader.backward), self._kept.is_fetch(node))
        for old, new in zip(node.outputs, made, strict=True):
            self._copies[instance._replace(value=old)] = new, self._arrived
        return self._copies[instance][0]

    def _add(self, node: Node, is_fetch: bool) -> tuple[Value, ...]:
        self._nodes.append(node)
        if is_fetch:
            self._arrived += node.outputs[0].nbytes
            self._largest = max(self._largest, node.outputs[0].nbytes)
        return node.outputs
