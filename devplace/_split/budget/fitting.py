"""One program on its way into a budget: the analysis once, and then a plan for any amount of room.

fitting = Fitting(program, policy, arguments, donated, movable)
layout = fitting.choose(room)     # Which families stay, by a rough count of bytes.
plan = fitting.plan(layout)       # Its own peak says whether that was too many.
"""

import copy
import dataclasses
import weakref
from collections.abc import Collection, Sequence
from typing import NamedTuple

from devplace._compat.types import Eqn, Jaxpr
from devplace._core import avals, operations, sites, survey
from devplace._core.errors import Source
from devplace._core.operations import Kind
from devplace._core.program import Program
from devplace._core.sites import HOST, Location, Site
from devplace._split import split
from devplace._split.budget.choice import Market
from devplace._split.budget.families import Families
from devplace._split.budget.heads import with_heads
from devplace._split.budget.pieces import in_pieces
from devplace._split.budget.stages import in_stages
from devplace._split.budget.thinning import thin
from devplace._split.budget.visits import Layout, Visits
from devplace._split.graph import Graph, Loop, Send, Value
from devplace._split.plan import Plan
from devplace._split.policy import LARGE_BYTES, Policy
from devplace._split.prune import prune
from devplace._split.walks import walk


@dataclasses.dataclass(frozen=True)
class Budgeted(Policy):
    """The policy under a budget. Its sizes are shares of `grain`, which is the budget or less."""

    grain: int
    trip: int
    """The most that one trip of a loop may fetch or park at once."""

    streams = True

    def keeps_constants(self, site: Site) -> bool:
        return site != self.home.site

    def opens(self, eqn: Eqn, contents: survey.Contents) -> bool:
        """A loop that fits stays XLA's, and its operands are fetched once, before it starts."""
        is_call = operations.of(eqn.primitive.name).kind is Kind.CALL
        return _footprint(eqn) > self.grain // (32 if is_call else 2)

    def refine(self, graph: Graph) -> Graph:
        return in_stages(graph, self.home.site, self.grain // 16, self.trip)


_footprints: weakref.WeakKeyDictionary[Jaxpr, int] = weakref.WeakKeyDictionary()


def _footprint(eqn: Eqn) -> int:
    """Roughly what an equation needs: its own arrays, and those of the largest step inside it."""
    bodies = survey.bodies(eqn)
    for body in bodies:
        if body not in _footprints:
            _footprints[body] = max(map(_footprint, body.eqns), default=0)
    return avals.total([*eqn.invars, *eqn.outvars]) + max(
        (_footprints[body] for body in bodies), default=0
    )


class Choice(NamedTuple):
    staying: frozenset[Value]
    held: int
    """About the most that home then holds."""
    spare: int
    """The room that is left for the first rows of stacks."""


class Fitting:
    """`movable` are the positions of the arguments whose places are to be chosen too."""

    def __init__(
        self,
        program: Program,
        policy: Budgeted,
        arguments: Sequence[Location],
        donated: Collection[int],
        movable: Collection[int],
    ) -> None:
        self._home, self._cpu = policy.home.site, sites.beside_host()
        self._arguments, self._donated, self._movable = arguments, donated, movable
        on_cpu = Location(self._cpu, True)
        assumed = [on_cpu if i in movable else at for i, at in enumerate(arguments)]
        self._draft = split.draft(program, policy, assumed, Source.here())
        graph, found, huge = self._draft.graph, self._draft.found, policy.grain // 4
        large = _least_managed(graph, policy.grain)
        graph = in_pieces(thin(graph, found, self._home, large), huge)
        self._families = families = Families(graph, found, self._home, donated, large, huge)

        # An argument that an annotation sends somewhere, or computes with there, stays put.
        placed = (n for n in walk(graph.nodes) if n.site != self._home or isinstance(n, Send))
        self._stuck = {families.of(v) for n in placed for v in n.inputs if v in families.managed}
        away = self._visits(self._layout(frozenset()))
        at_home = self._visits(self._layout(None))
        # The results that succeed no argument arrive at home, as always, if they all fit.
        given = {families.of(v) for v in graph.params}
        arriving = {families.of(v): v for v in families.results if families.of(v) not in given}
        for family, value in arriving.items():
            away.traffic[family] += value.nbytes
        self._market = Market(away, at_home, arriving, policy.grain // 6)
        fetched = (stay.value.nbytes for stays in away.stays.values() for stay in stays)
        self.margin = min(2 * max(fetched, default=0), policy.grain // 4)
        """A first guess at what the rough count leaves out, such as a layer that arrives early."""

    def _layout(self, staying: Collection[Value] | None) -> Layout:
        families, params = self._families, self._families.graph.params

        def stays(family: Value) -> bool:
            return staying is None or family in staying

        starts = {v: sites.locate(v.table).site for v in families.tables}
        for i, (value, at) in enumerate(zip(params, self._arguments, strict=True)):
            if value in families.managed and i in self._movable:
                is_home = stays(family := families.of(value)) and family not in self._stuck
                starts[value] = self._home if is_home else self._cpu
            elif value in families.managed:
                starts[value] = at.site
        pairs = families.successors.items()
        leaving = {new for new, old in pairs if starts[old] not in (self._home, HOST)}
        return Layout(stays, starts, leaving, {params[i] for i in self._donated})

    def _visits(self, layout: Layout) -> Visits:
        return Visits(self._families, layout, self._home, copy.copy(self._draft.found))

    def choose(self, room: float) -> Choice:
        staying, held = self._market.choose(room)
        has_loops = any(isinstance(node, Loop) for node in self._families.graph.nodes)
        return Choice(staying, held, max(int(room) - held, 0) if has_loops else 0)

    def plan(self, choice: Choice) -> tuple[Plan, int]:
        """The plan, and the rough count of its peak."""
        layout = self._layout(choice.staying)
        visits = self._visits(layout)
        graph, heads = with_heads(prune(visits.graph), visits.found, self._home, choice.spare)
        arguments = []
        for i, (value, at) in enumerate(zip(graph.params, self._arguments, strict=True)):
            if i in self._movable or value in layout.starts:
                site = layout.starts.get(value, self._home)
                at = Location(site, site not in (self._home, HOST))
            arguments.append(at)
        draft = self._draft._replace(graph=prune(graph) if heads else graph, found=visits.found)
        return split.finish(draft, arguments, self._donated), choice.held + heads


def _least_managed(graph: Graph, grain: int) -> int:
    """The size from which arrays are managed. The smaller arguments, together, are a small part."""
    given = sorted(v.nbytes for v in (*graph.params, *graph.free) if v.literal is None)
    most, total = max(min(LARGE_BYTES, grain // 64), 256), 0
    for size in given:
        total += size
        if total > grain // 16:
            return max(min(size, most), 256)
    return most
