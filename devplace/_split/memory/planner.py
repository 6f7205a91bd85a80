"""The planner's passes, in order: for a program's pins alone, or for those and a budget.

    planner = Planner(graph, policy, arguments, ...)    # The analysis, once.
    choice = planner.choose(room)                       # What stays, by the planner's own count.
    fitted = planner.apply(choice)                      # The graph with its transfers.

Under a budget there are up to three *schemes*, of which the quickest by the prices is taken: repeat
light work only, repeat products too, or also run the blocks of long loops again.
"""

import dataclasses
import functools
import math
import weakref
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from devplace._compat.types import Eqn, Jaxpr
from devplace._core import avals, operations, sites, survey
from devplace._core.operations import Kind
from devplace._core.prices import Speeds
from devplace._core.sites import HOST, UNPLACED, Site
from devplace._split.graph import Graph, Loop, Node, Send, Value
from devplace._split.memory import beside, checkpoints, pins
from devplace._split.memory.buffers import Buffers, Sizes
from devplace._split.memory.experts import by_expert
from devplace._split.memory.knapsack import Knapsack, Selection
from devplace._split.memory.rematerialize import Terms, rematerialize
from devplace._split.memory.resident import with_resident_rows
from devplace._split.memory.slice_first import parts_first
from devplace._split.memory.spill import Layout, Spill
from devplace._split.memory.stages import in_stages
from devplace._split.place.whereabouts import Whereabouts
from devplace._split.policy import LARGE_BYTES, Policy
from devplace._split.prune import prune
from devplace._split.tile.tiling import tiled
from devplace._split.tile.transient import Spilling
from devplace._split.walks import each_node, walk


def within_pins(
    graph: Graph, policy: Policy, starts: Sequence[Site], parked: Mapping[Value, Site]
) -> Graph:
    """The graph of a call with no budget. Only what its annotations have pinned leaves home."""
    home = policy.home.site
    has_moves = any(isinstance(n, Send) and n.site is not UNPLACED for n in walk(graph.nodes))
    if not (policy.holds_values and (has_moves or parked)):
        return prune(graph)
    kept = Whereabouts(graph, home, starts)
    graph = rematerialize(graph, kept, Terms(pins.streamed(graph, policy, kept), parked))
    kept = Whereabouts(graph, home, starts)
    streamed, terms = pins.streamed(graph, policy, kept), pins.terms(graph, kept)
    if home.is_cpu or not (streamed or terms):
        return graph
    buffers = Buffers(graph, kept, Sizes(LARGE_BYTES, math.inf), streamed, terms)
    buffers.keep_only([*streamed, *terms])
    given = {v: kept[v] for v in buffers.stored if v in buffers.managed}
    return prune(Spill(buffers, Layout(lambda _: False, given)).graph)


@dataclasses.dataclass(frozen=True)
class Budgeted(Policy):
    """The policy under a budget. Its sizes are shares of `grain`, which is about the budget."""

    grain: int
    trip: int = 0
    """The most that one trip of a loop may fetch or park at once."""

    streams = True

    def keeps_constants(self, site: Site) -> bool:
        return site != self.home.site

    def opens(self, eqn: Eqn, contents: survey.Contents) -> bool:
        """A loop that fits stays XLA's, and its operands are fetched once, before it starts."""
        is_call = operations.of(eqn.primitive.name).kind is Kind.CALL
        return footprint(eqn) > self.grain // (32 if is_call else 2)

    def refine(self, graph: Graph) -> Graph:
        return in_stages(graph, self.home.site, self.grain // 16, self.trip)


_footprints: weakref.WeakKeyDictionary[Jaxpr, int] = weakref.WeakKeyDictionary()


def footprint(eqn: Eqn) -> int:
    """Roughly what an equation needs: its own arrays, and those of the largest step inside it."""
    bodies = survey.bodies(eqn)
    for body in bodies:
        if body not in _footprints:
            _footprints[body] = max(map(footprint, body.eqns), default=0)
    inside = max((_footprints[body] for body in bodies), default=0)
    return avals.total([*eqn.invars, *eqn.outvars]) + inside


class Call(NamedTuple):
    """What the planner must know of a call, besides its graph."""

    starts: Sequence[Site]
    """Where each argument is. A movable one is taken to be on the CPU."""
    movable: Collection[int]
    """The positions of the arguments whose places are to be chosen too."""
    donated: Collection[int]
    homing: Collection[int]
    """The positions of the results that are brought home, wherever they are made."""
    speeds: Speeds
    copyable: Collection[int] = ()
    """The arguments on the CPU that may start at home, as copies that last from call to call."""


class Choice(NamedTuple):
    staying: frozenset[Value]
    """The buffers that live at home."""
    spare: int
    """The room that is left for the first rows of stacks."""
    held: int
    """The planner's count of the most that home holds, without those rows."""
    offer: beside.Offer | None
    """The work that is done beside its weights, if any is."""


class Fitted(NamedTuple):
    graph: Graph
    starts: list[Site]
    leaving: set[int]
    """The positions of the results that end on the CPU."""
    held: int


class Planner:
    """For one call under a budget. With no `limit` it repeats light work only, and holds least."""

    def __init__(
        self,
        graph: Graph,
        policy: Budgeted,
        parked: Mapping[Value, Site],
        call: Call,
        limit: float | None,
    ) -> None:
        home, large = policy.home.site, _least_managed(graph, policy.grain)
        kept = Whereabouts(graph, home, call.starts)
        terms = Terms(pins.streamed(graph, policy, kept), parked, call.speeds, large)

        @functools.cache
        def scheme(graph: Graph) -> _Scheme:
            return _Scheme(graph, policy, call, large, limit or math.inf)

        huge, thinned = policy.grain // 4, rematerialize(graph, kept, terms)
        if any(v.nbytes > huge for v in parked):
            # A huge residual would cross in slices or not fit at all. Made again, it can be tiled.
            unparked = rematerialize(graph, kept, terms._replace(huge=huge))
            rank = _Scheme.seconds if limit else _Scheme.least
            if rank(scheme(unparked)) < rank(scheme(thinned)):
                thinned, terms = unparked, terms._replace(huge=huge)
        schemes = [scheme(thinned)]
        if limit and (spilled := schemes[0].spilled()):
            window = policy.grain // 4
            offered = checkpoints.repeatable(graph, home, window, enough=2 * spilled + window)
            if any(offered.values()):
                repeating = rematerialize(graph, kept, terms._replace(repeatable=offered))
                schemes.append(scheme(repeating))
                thinned = min(schemes, key=_Scheme.seconds).given
            if schemes[-1].spilled():
                kept = Whereabouts(thinned, home, call.starts)
                blocks = checkpoints.in_blocks(thinned, kept, least=policy.grain // 8)
                schemes += [scheme(blocks)] if blocks else []
        self._scheme = min(schemes, key=_Scheme.seconds)
        self.margin = self._scheme.margin
        """A first guess at what the count leaves out, such as a layer that arrives early."""
        self._scheme_of, self._beside = scheme, None
        if beside.is_worth_asking(graph := self._scheme.given, home, call.speeds):

            def buffers_of(graph: Graph) -> Buffers:
                kept = Whereabouts(graph, home, call.starts)
                return Buffers(graph, kept, Sizes(large, math.inf), (), (), call.donated)

            self._beside = beside.Beside(
                graph, buffers_of, call.movable, call.speeds, call.copyable
            )

    def seconds(self) -> float:
        """The price of a call, by the planner's own count."""
        return self._scheme.seconds()

    def _scheme_for(self, offer: beside.Offer | None) -> "_Scheme":
        return self._scheme_of(offer.graph) if offer else self._scheme

    def choose(self, room: float) -> Choice:
        def crowded_out(offer: beside.Offer) -> float:
            scheme = self._scheme_for(offer)
            staying, held, _ = scheme.knapsack.best(room)
            left_out = (v for v in offer.resident if scheme.buffers.of(v) not in staying)
            return avals.total(left_out) + min(max(held + offer.rows - room, 0), offer.rows)

        offer = self._beside.within(room, crowded_out) if self._beside else None
        staying, held, _ = self._scheme_for(offer).knapsack.best(room)
        has_loops = any(isinstance(node, Loop) for node in self._scheme.buffers.graph.nodes)
        return Choice(staying, max(int(room) - held, 0) if has_loops else 0, held, offer)

    def leanest(self) -> Choice:
        def leanest(offer: beside.Offer | None) -> Choice:
            staying, held, _ = self._scheme_for(offer).knapsack.leanest()
            return Choice(staying, 0, held, offer)

        offers = self._beside.offer(0) if self._beside else None, None
        return min(map(leanest, offers), key=lambda choice: choice.held)

    def apply(self, choice: Choice) -> Fitted:
        fitted = self._scheme_for(choice.offer).apply(choice)
        if not (self._beside and choice.offer):
            return fitted
        starts, leaving = self._beside.ends(choice.offer, fitted.starts)
        return fitted._replace(starts=starts, leaving=fitted.leaving | leaving)


class _Scheme:
    """A graph in which it is settled what is computed again, and the offers of its buffers."""

    def __init__(
        self, given: Graph, policy: Budgeted, call: Call, large: int, limit: float
    ) -> None:
        self.given, self._call, self._limit = given, call, limit
        self._home, self._cpu = home, cpu = policy.home.site, sites.beside_host()
        sizes = Sizes(large, policy.grain // 4)
        graph = parts_first(by_expert(given, home, call.speeds), home, policy.grain // 4)
        graph = tiled(graph, home, policy.grain, Spilling.of(graph, home, call.starts))
        kept = Whereabouts(graph, home, call.starts)

        def paced(node: Node) -> Node:
            is_plain = isinstance(node, Send) and node.spec is None and node.site in (home, cpu)
            crosses = is_plain and kept[node.inputs[0]].is_cpu != node.site.is_cpu
            return (
                node.replace(is_paced=True) if crosses and node.inputs[0].nbytes >= large else node
            )

        graph = each_node(graph, paced)
        streamed, terms = pins.streamed(graph, policy, kept), pins.terms(graph, kept)
        self.buffers = buffers = Buffers(
            graph, kept, sizes, (), terms, call.donated, call.homing, True
        )
        # An argument that an annotation sends somewhere, or computes with there, stays put.
        placed = (n for n in walk(graph.nodes) if n.site != home or isinstance(n, Send))
        read = {*streamed, *(v for node in placed for v in node.inputs)}
        self._stuck = {buffers.of(v) for v in read & buffers.managed}
        self._stored = set(map(buffers.of, buffers.stored))
        # A table may be copied too. An argument that a result succeeds is not given again.
        fixed = {graph.params[i] for i in call.copyable} - {*buffers.successors.values()}
        fixed.update(v for v in graph.free if v.table is not None)
        self._free = {*fixed, *(graph.params[i] for i in call.movable)} & {*buffers.stored}

        away, at_home = self._spill(()).ledger, self._spill(None).ledger
        # The results that succeed no argument arrive at home, as always, if they all fit.
        arriving = {buffers.of(v): v for v in buffers.results if buffers.of(v) not in self._stored}
        for buffer, value in arriving.items():
            away.seconds[buffer] += call.speeds.crossing(value.nbytes)
        largest = max((i.nbytes for found in away.intervals.values() for i in found), default=0)
        self.margin = min(2 * largest, policy.grain // 4)
        self.knapsack = Knapsack(
            away, at_home, arriving, self._stored, policy.grain // 6, call.speeds
        )
        if self.least() + self._fed_back([*arriving.values()]) > limit:
            buffers.pinned.update(arriving)
        self.knapsack.withdraw(buffers.pinned)

    def _fed_back(self, results: Sequence[Value]) -> int:
        """The bytes of the results that the next call could get in place of an argument."""
        given, made = (
            Counter((v.aval.shape, v.aval.dtype, v.nbytes) for v in values)
            for values in (self.buffers.graph.params, results)
        )
        return sum(nbytes * count for (_, _, nbytes), count in (given & made).items())

    def least(self) -> int:
        """The count of the least that home could hold."""
        return self.knapsack.leanest().held

    def _selection(self) -> Selection:
        return self.knapsack.best(self._limit - self.margin)

    def seconds(self) -> float:
        selection = self._selection()
        return selection.seconds if selection.held <= self._limit else math.inf

    def spilled(self) -> int:
        """The bytes of the activations for which there is no room."""
        return self.knapsack.nbytes_of_others({*self._selection().staying, *self._stored})

    def _spill(self, staying: Collection[Value] | None) -> Spill:
        """With some buffers at home, or all that can be."""
        buffers, call, params = self.buffers, self._call, self.buffers.graph.params

        def stays(buffer: Value) -> bool:
            return buffer not in buffers.pinned and (staying is None or buffer in staying)

        starts = {value: buffers.kept[value] for value in buffers.stored}
        for value in self._free:
            if stays(buffer := buffers.of(value)) and buffer not in self._stuck:
                starts[value] = self._home
        pairs = buffers.successors.items()
        leaving = {new for new, old in pairs if starts[old] not in (self._home, HOST)}
        leaving |= {v for v in buffers.results if not stays(buffers.of(v))}
        donated = {params[i] for i in call.donated}
        return Spill(buffers, Layout(stays, starts, leaving, donated, is_paced=True), call.speeds)

    def apply(self, choice: Choice) -> Fitted:
        spill, call, given = self._spill(choice.staying), self._call, self.buffers.graph
        graph, rows = with_resident_rows(prune(spill.graph), self._home, choice.spare)
        # An array that is too small to be managed starts at home if it can.
        small = _read_only_at(self._home, graph) if self._limit < math.inf else ()
        starts = [*call.starts]
        for i, value in enumerate(given.params):
            if i in call.movable or i in call.copyable:
                otherwise = self._home if i in call.movable or value in small else starts[i]
                starts[i] = spill.layout.starts.get(value, otherwise)
        leaving = {i for i, value in enumerate(given.results) if value in spill.layout.leaving}
        return Fitted(prune(graph) if rows else graph, starts, leaving, choice.held + rows)


def _read_only_at(home: Site, graph: Graph) -> set[Value]:
    """The values that nothing but work at home reads. A view may be taken where its array is."""
    here, elsewhere = set[Value](), set(graph.results)
    for node in walk(graph.nodes):
        (here if node.site == home and not isinstance(node, Send) else elsewhere).update(
            node.inputs
        )
        elsewhere.update(node.inputs[1:] if node.kind is Kind.VIEW else ())
    return here - elsewhere


def _least_managed(graph: Graph, grain: int) -> int:
    """The size from which arrays are managed. The smaller arguments, together, are a small part."""
    given = sorted(v.nbytes for v in (*graph.params, *graph.free) if v.literal is None)
    most, total = max(min(LARGE_BYTES, grain // 64), 256), 0
    for size in given:
        total += size
        if total > grain // 16:
            return max(min(size, most), 256)
    return most
