"""A fetched value that the backward pass needs is fetched again, not kept.

JAX saves `transfer(w, "gpu")` for the backward pass like any other value, so by the end of the
forward pass every layer's weights would be on the GPU. In a scan it even stacks them there. This
pass prices what each graph reads, asks the chooser, and points the readers at fresh copies:

    forward loop:  v = transfer(ws[i]); stack[i] = v.T          (the stack is then dead code)
    backward loop: g @ stack[i]           becomes           g @ transfer(ws[i]).T

A second derivative has two cotangents for each layer, which it adds up much later. They cannot be
made again, so the first is parked on the CPU meanwhile.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping
from typing import NamedTuple

from devplace._core import avals
from devplace._core.sites import UNPLACED, Site
from devplace._keep import fetches
from devplace._keep.chooser import LAST_RESORT, Cost, Options, Step, Way, choose
from devplace._split import rows
from devplace._split.fetched import Fetched
from devplace._split.graph import Control, Graph, Loop, Node, Op, Send, Value, recipe, renamed, walk
from devplace._split.place import rebuild
from devplace._split.place.follow import Pull, Whereabouts
from devplace._split.place.origins import Instance, Origins, Path
from devplace._split.place.saving import Saver, can_be_saved
from devplace._split.policy import LARGE_BYTES, Policy

Found = MutableMapping[Value, Whereabouts]

_PATIENCE = 4
"""A copy serves later readers until this many times the largest fetch has arrived since its use."""
_ROOM_ON_CPU = 8
"""A byte that is held on the CPU counts for this many times less than one on an accelerator."""


def refetch(graph: Graph, policy: Policy, found: Found) -> Graph:
    if not any(isinstance(n, Send) and n.site is not UNPLACED for n in walk(graph.nodes)):
        return graph
    origins, fetched = Origins(graph), Fetched(policy, lambda value: found[value].site)
    fetched.note_all(graph)
    repeatable = {v: node for v, node in origins.makers.items() if fetched[v].steps}
    returning = _returning(graph, fetched, found)
    whole = _Whole(origins, fetched, Saver(origins, found), found, returning, repeatable, {})
    return whole.saver.finished(_Rewriter(whole, (), {}, ()).rewritten(graph), whole.originals)


def _returning(graph: Graph, fetched: Fetched, found: Found) -> dict[Value, Site]:
    """The large cotangents that are combined with another and then sent back, each with its CPU."""
    sent, terms = dict[Value, Site](), dict[Value, Site]()
    for node in reversed([*walk(graph.nodes)]):
        if isinstance(node, Send) and found[node.outputs[0]].pull is Pull.RETURNED:
            sent.update({v: node.site for v in node.inputs if v.nbytes >= LARGE_BYTES})
            continue
        output = next(filter(sent.__contains__, node.outputs), None)
        if output is None or node.bodies:
            continue
        if isinstance(node, Op) and not fetches.is_light(node.eqn, node.contents):
            continue
        alike = (v for v in node.inputs if avals.size(v.aval) == avals.size(output.aval))
        parts = [v for v in alike if not (found[v].site.is_cpu or fetched[v].fetches)]
        sent.update(dict.fromkeys(parts, sent[output]))
        if rows.is_take(node):
            terms[output] = sent[output]
        elif len(parts) > 1:
            terms.update(dict.fromkeys(parts, sent[output]))
    return terms


def _are_few(values: Iterable[Value]) -> bool:
    """Whether some values can be held at once, as the weights of one layer can."""
    sizes = [v.nbytes for v in values]
    return sum(sizes) <= max(LARGE_BYTES, _PATIENCE * max(sizes, default=0))


class _Whole(NamedTuple):
    """What the rewriters of all graphs share."""

    origins: Origins
    fetched: Fetched
    saver: Saver
    found: Found
    returning: dict[Value, Site]
    repeatable: dict[Value, Node]
    originals: dict[Node, Node]
    """What each rewritten loop or branch was before."""


class _Rewriter:
    """Rewrites one graph: the program, a loop's body or an arm.

    `names` has the copies that the graphs around it made. `hoisted` has the values from outside
    that it must fetch for itself.
    """

    def __init__(
        self, whole: _Whole, path: Path, names: dict[Value, Value], hoisted: Collection[Value]
    ) -> None:
        self._whole, self._path, self._names, self._hoisted = whole, path, names, hoisted
        self._origins, self._fetched, self._found = whole.origins, whole.fetched, whole.found
        self._nodes: list[Node] = []
        self._to_park: dict[Instance, Site] = {}
        self._ways: dict[Instance, Way] = {}
        self._copies: dict[Instance, tuple[Value, int]] = {}
        self._arrived = self._largest = 0

    def rewritten(self, graph: Graph) -> Graph:
        wanted = self._wanted(graph)
        self._ways = choose((o for found in wanted for o in found.values()), self._options)
        # If they are few, all of a trip's fetches come first, so that its work is one segment.
        again = (origin.value for origin, way in self._ways.items() if way is Way.AGAIN)
        are_few = _are_few(v for v in again if self._is_fetch(self._origins.makers[v]))
        for node, origins in zip(graph.nodes, wanted, strict=True):
            taken = {v: origins.pop(v) for v in node.outputs if v in origins}
            self._nodes.append(self._reading(node, self._remade(origins, node)))
            if are_few:
                self._names |= self._remade(taken, node)
        return graph.having(self._nodes, (self._names.get(v, v) for v in graph.results))

    def _wanted(self, graph: Graph) -> list[dict[Value, Instance]]:
        """For each node, the values that it reads and that may be replaced, with their origins."""
        wanted = []
        for node, idle in zip(graph.nodes, self._idle(graph), strict=True):
            origins, inside = {}, self._hoisted_from(node)
            for value in (*node.reads, *(node.outputs if rows.is_take(node) else ())):
                if value in self._names or value in inside:
                    continue
                origin = self._origin(value, {})
                maker = self._origins.makers.get(origin.value)
                is_term = value in self._whole.returning and maker and maker.backward
                if is_term and (value in idle or origin.trips):
                    is_wanted = True
                    self._to_park[origin] = self._whole.returning[value]
                elif origin.value is not value:
                    is_wanted = self._is_residual_to_replace(origin)
                else:
                    is_wanted = value in idle
                if value in self._hoisted or (is_wanted and node.source.is_differentiated):
                    origins[value] = origin
            wanted.append(origins)
        return wanted

    def _idle(self, graph: Graph) -> Iterator[set[Value]]:
        """For each node, the large values that it reads and that have long been in the way.

        Time is counted in the bytes that have streamed by. A residual is idle after any, so the
        last layer is kept and the others are not. What a backward pass makes has more patience.
        """
        results, used_at = set(graph.results), dict[Value, int]()
        streamed = streamed_forward = largest = 0
        for node in graph.nodes:
            idle = set()
            for value in filter(used_at.__contains__, node.reads):
                if not self._origins.makers[value].backward:
                    is_idle = node.backward and streamed_forward > used_at[value]
                else:
                    is_idle = streamed - used_at[value] > _PATIENCE * largest
                if is_idle:
                    idle.add(value)
                elif node.backward == self._origins.makers[value].backward:
                    used_at[value] = streamed
            yield idle
            for value in node.outputs:
                is_term = value in self._whole.returning
                if value.nbytes >= LARGE_BYTES and (is_term or self._is_fetch(node)):
                    streamed, largest = streamed + value.nbytes, max(largest, value.nbytes)
                    streamed_forward = streamed_forward if node.backward else streamed
                if (is_term or self._fetched.is_large(value)) and value not in results:
                    used_at[value] = streamed

    def _origin(self, value: Value, trips: Mapping[Loop, Instance]) -> Instance:
        """Where a value comes from. `residuals=` need not park what can be fetched again."""
        origin = self._origins.of(value, trips, self._path)
        unparked = self._origins.unparked(origin, self._path)
        return unparked if self._fetched[unparked.value].fetches else origin

    def _is_residual_to_replace(self, origin: Instance) -> bool:
        """Whether a value from a stack or an arm is fetched, or can be had here for nothing."""
        value, makeup, at = origin.value, self._fetched[origin.value], self._found[origin.value]
        if makeup.fetches or self._origins.is_visible(origin, self._path):
            return True
        if not makeup.steps:
            return False
        if at.holds_on and at.site.is_cpu:
            return True  # It is a part of an array that waits there, or light work on one.
        if makeup.needs:
            return False
        if value.nbytes < LARGE_BYTES:
            return rebuild.is_count(value)  # The next fetch need not wait for a stack of indices.
        roots = recipe([value], self._whole.repeatable)[1]
        return all(self._origins.is_visible(Instance(root), self._path) for root in roots)

    def _is_fetch(self, node: Node) -> bool:
        if not isinstance(node, Send) or node.site is UNPLACED:
            return False
        return fetches.is_fetch(self._found[node.inputs[0]].site, node.site)

    def _hoisted_from(self, node: Node) -> set[Value]:
        """The fetches that were written in a loop's body, if there are too many to hold at once.

        When JAX differentiates a scan, it may move what is the same on each trip in front of it.
        """
        if not isinstance(node, Loop):
            return set()
        read = [v for v in node.body.free if self._fetched.is_large(v)]
        if _are_few(read):
            return set()
        bodies = {code for inner in walk(node.body.nodes) for code in inner.source.functions}
        bodies -= node.source.functions
        return {v for v in read if bodies & self._origins.makers[v].source.functions}

    def _options(self, instance: Instance) -> Options:
        """What it costs to have a value here. For a stack, that is the cost of one row."""
        value, node = instance.value, self._origins.makers.get(instance.value)
        makeup, on_cpu = self._fetched[value], self._found[value].site.is_cpu
        is_outside = node is None or self._origins.path(value) != self._path
        keep = Cost(held=value.nbytes / _ROOM_ON_CPU if on_cpu else value.nbytes)
        if not self._origins.is_visible(instance, self._path):
            keep = keep if can_be_saved(value) else LAST_RESORT
        elif is_outside and not (self._hoisted and self._fetched.is_large(value)):
            return Options(Cost())  # It is alive anyway, for all trips.
        if instance in self._to_park:
            parked = Cost(held=value.nbytes / _ROOM_ON_CPU, moved=2 * value.nbytes)
            return Options(keep, park=parked if can_be_saved(value) else None)
        if not (node and makeup.steps):
            return Options(keep)
        cost = Cost(moved=value.nbytes) if self._is_fetch(node) else Cost(flops=node.contents.cost)
        operands = [o for o in self._operands(instance) if o.value.literal is None]
        return Options(keep, Step((node, instance.trips), operands, cost))

    def _operands(self, instance: Instance) -> list[Instance]:
        node, trips = self._origins.makers[instance.value], dict(instance.trips)
        return [self._origin(v, trips) for v in node.inputs]

    def _reading(self, node: Node, copies: dict[Value, Value]) -> Node:
        """The node, reading these copies and those that serve the whole graph."""
        if not isinstance(node, Control):
            return renamed(renamed(node, copies), self._names) if copies or self._names else node
        names, hoisted = self._names | copies, self._hoisted_from(node)
        graphs = tuple(
            _Rewriter(self._whole, (*self._path, (node, i)), {**names}, hoisted).rewritten(body)
            for i, body in enumerate(node.bodies)
        )
        rewritten = renamed(node, names).replace(graphs=graphs)
        self._whole.originals[rewritten] = node
        return rewritten

    def _remade(self, origins: dict[Value, Instance], reader: Node) -> dict[Value, Value]:
        """A copy of each value, unless it is best read from the stack or the arm that has it."""
        return {
            value: self._make(origin, reader)
            for value, origin in origins.items()
            if value not in self._names
            if self._ways[origin] is not Way.KEEP or self._origins.is_visible(origin, self._path)
        }

    def _make(self, instance: Instance, reader: Node) -> Value:
        """A value that holds an instance here. The nodes that it needs are added."""
        copy, used = self._copies.get(instance, (None, 0))
        if copy is None or self._arrived - used > _PATIENCE * self._largest:
            if self._ways.get(instance) is Way.AGAIN:
                copy = self._repeat(instance, reader)
            elif self._ways.get(instance) is Way.PARK:
                copy = self._by_way_of(self._to_park[instance], instance, reader)
            else:
                copy = self._kept(instance, reader)
        self._copies[instance] = copy, self._arrived
        return copy

    def _kept(self, instance: Instance, reader: Node) -> Value:
        if self._origins.is_visible(instance, self._path):
            return self._names.get(instance.value, instance.value)
        indices = {loop: self._make(index, reader) for loop, index in instance.trips}
        value, nodes = self._whole.saver.load(instance.value, indices, self._path)
        self._add(nodes, reader)
        return value

    def _by_way_of(self, site: Site, instance: Instance, reader: Node) -> Value:
        parked = instance._replace(value=self._whole.saver.park(instance.value, site))
        there, back = self._kept(parked, reader), Value(instance.value.aval)
        self._found[back] = at = self._found[instance.value]
        send = Send(inputs=(there,), outputs=(back,), source=reader.source, site=at.site)
        self._add([send], reader)
        return back

    def _repeat(self, instance: Instance, reader: Node) -> Value:
        node = self._origins.makers[instance.value]
        inputs = tuple(self._make(operand, reader) for operand in self._operands(instance))
        copies = {v: Value(v.aval) for v in node.outputs}
        if self._is_fetch(node):
            self._arrived += instance.value.nbytes
            self._largest = max(self._largest, instance.value.nbytes)
        for value, copy in copies.items():
            self._found[copy] = self._found[value]
            self._copies[instance._replace(value=value)] = copy, self._arrived
        self._add([node.replace(inputs=inputs, outputs=(*copies.values(),), after=())], reader)
        return copies[instance.value]

    def _add(self, nodes: Iterable[Node], reader: Node) -> None:
        self._nodes += (node.replace(backward=reader.backward) for node in nodes)
