"""Plans that fit by tiling alone: the arguments and results are at home, and nothing crosses.

The tiles are sized by a rough count. XLA may hold more, so the room is corrected by the true peak:

    room 9 MB -> temporaries 12 MB;  room 6 MB -> temporaries 8 MB, which is taken.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from devplace._compat.types import Eqn
from devplace._core import avals, survey
from devplace._core.errors import Source
from devplace._core.prices import Speeds
from devplace._core.program import Program
from devplace._core.sites import Location, Site
from devplace._split import split
from devplace._split.cut.peak import Moment
from devplace._split.graph import Graph
from devplace._split.memory.planner import footprint, within_pins
from devplace._split.plan import Plan
from devplace._split.policy import Policy
from devplace._split.tile.tiling import most_held, tiled

_MOST_TRIES = 4
_HOPELESS = 2
"""What holds this many times the room by the rough count is not worth compiling."""
_LEAST_SHARE = 16
"""The leanest plan has room for this fraction of the arguments and results."""


Planned = Callable[[Sequence[Location]], Plan]
"""Gives a plan for arguments at some locations."""


class Outcome(NamedTuple):
    plan: Plan
    peak: Moment


@dataclasses.dataclass(frozen=True)
class _Opening(Policy):
    """Opens the calls and loops that are large beside the room."""

    room: float

    def keeps_constants(self, site: Site) -> bool:
        return site != self.home.site

    def opens(self, eqn: Eqn, contents: survey.Contents) -> bool:
        return footprint(eqn) > self.room / 32


class InTiles:
    """For one call. `measured` compiles a plan, for its peak."""

    def __init__(
        self,
        program: Program,
        home: Location,
        arguments: Sequence[Location],
        measured: Callable[[Planned], Outcome],
    ) -> None:
        self._program, self._home, self._arguments = program, home, arguments
        self._measured, jaxpr = measured, program.jaxpr
        donated = avals.total(jaxpr.invars[i] for i in program.donated)
        self._ends = avals.total(jaxpr.invars) + max(avals.total(jaxpr.outvars) - donated, 0)

    def within(self, limit: float) -> Outcome | None:
        """A plan within a limit, if one is found."""
        if not self._ends < limit < math.inf:
            return None
        draft = self._draft(limit - self._ends)
        tables = avals.total(v for v in draft.graph.free if v.table is not None)
        room = free = limit - self._ends - tables
        for _ in range(_MOST_TRIES if free > 0 else 0):
            graph = tiled(draft.graph, self._home.site, room)
            if graph is draft.graph:  # It fits by the count, and did not by XLA's.
                room = min(room, most_held(graph)) / 2
                continue
            if most_held(graph) > _HOPELESS * free:
                break
            found = self._finished(draft, graph)
            if found.peak.nbytes <= limit:
                self._graphs = draft.graph, graph
                return found
            room *= 0.8 * free / (found.peak.nbytes - limit + free)
        return None

    def leanest(self) -> Outcome:
        """The plan with the finest tiles that are worthwhile. It does not depend on the budget."""
        room = self._ends / _LEAST_SHARE
        draft = self._draft(room)
        return self._finished(draft, tiled(draft.graph, self._home.site, room))

    def seconds(self, speeds: Speeds) -> float:
        """The price of the plan that `within` found."""
        return _seconds(self._graphs[1], speeds)

    def slowdown(self, speeds: Speeds) -> float:
        """That price, against the price of the program as it was written."""
        plain, ours = map(functools.partial(_seconds, speeds=speeds), self._graphs)
        return ours / plain if plain else 1

    def _draft(self, room: float) -> split.Draft:
        policy, starts = _Opening(self._home, room), [at.site for at in self._arguments]
        draft = split.draft(self._program, policy, self._arguments, Source.here())
        return draft._replace(graph=within_pins(draft.graph, policy, starts, draft.parked))

    def _finished(self, draft: split.Draft, graph: Graph) -> Outcome:
        draft, donated = draft._replace(graph=graph), self._program.donated
        return self._measured(lambda arguments: split.finish(draft, arguments, donated))


def _seconds(graph: Graph, speeds: Speeds) -> float:
    return sum(node.seconds(speeds, node.site.is_cpu) for node in graph.nodes)
