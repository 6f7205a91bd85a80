"""The passes, in order. `docs/internals.md` carries one program through them."""

import contextlib
import gc
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax

from devplace._compat import jaxprs
from devplace._compat.types import Jaxpr
from devplace._core.errors import Source
from devplace._core.program import Program
from devplace._core.sites import HOST, Location, Site
from devplace._split.cut.lifetimes import with_lifetimes
from devplace._split.cut.ownership import with_fresh_results, with_owned_carries
from devplace._split.cut.schedule import schedule
from devplace._split.flatten import flatten
from devplace._split.graph import Graph, Value
from devplace._split.memory.parking import as_pins
from devplace._split.memory.planner import within_pins
from devplace._split.place.account import account
from devplace._split.place.assign import Destination, annotated, assign
from devplace._split.place.follow import Pull, Trail
from devplace._split.plan import Plan
from devplace._split.policy import Policy
from devplace._split.tile.loops import tilings_of
from devplace._split.tune.hoist import hoist


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """The passes make many objects and no cycles, so collecting meanwhile only costs time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Draft(NamedTuple):
    """A program whose annotations have been followed. A budget goes on from here several times."""

    program: Program
    policy: Policy
    source: Source
    as_written: Graph
    graph: Graph
    trails: Sequence[Trail]
    """What transfers say of each result."""
    parked: Mapping[Value, Site]
    """What `residuals=` pins."""
    written_refs: tuple[int, ...]

    @property
    def homing(self) -> set[int]:
        """The positions of the results that are brought home, wherever they are made."""
        pairs = enumerate(zip(self.trails, self.program.left_in_place, strict=False))
        return {i for i, (trail, is_left) in pairs if not (trail.pull or is_left)}

    def leaving(self, positions: Collection[int], site: Site) -> "Draft":
        """The draft, with some of its results left at a site."""
        trails = (
            Trail(site, Pull.SENT) if i in positions else t for i, t in enumerate(self.trails)
        )
        return self._replace(trails=[*trails])


@collector_paused()
def split(
    program: Program,
    policy: Policy,
    arguments: Sequence[Location],
    donated: Collection[int] = (),
    source: Source | None = None,
) -> Plan:
    """Plan a program for arguments at these locations."""
    drafted = draft(program, policy, arguments, source or Source.here())
    graph = within_pins(drafted.graph, policy, [at.site for at in arguments], drafted.parked)
    return finish(drafted._replace(graph=graph), arguments, donated)


def draft(program: Program, policy: Policy, arguments: Sequence[Location], source: Source) -> Draft:
    with jax.disable_jit(False), jax.enable_x64(program.x64):
        jaxpr, written = _purify(program.jaxpr)
        graph = flatten(program, jaxpr, policy, source)
    pinned, parked = as_pins(graph, policy)
    placed, trails = annotated(pinned, policy, arguments)
    return Draft(program, policy, source, graph, placed, trails, parked, written)


def finish(drafted: Draft, arguments: Sequence[Location], donated: Collection[int]) -> Plan:
    program, policy, source, as_written, graph, trails, _, written = drafted
    refs = [Destination(*arguments[i]) for i in written]
    wanted = _wanted(program, as_written, policy, arguments)
    graph, destinations = assign(graph, trails, policy, arguments, [*wanted, *refs])
    destinations[len(wanted) :] = refs  # A `Ref` keeps its place, whatever was written to it.
    account(as_written, graph, [d.site for d in destinations[: len(wanted)]], policy)
    early, graph = hoist(graph, policy)
    starts, ends = [at.site for at in arguments], [d.site for d in destinations]
    setup, main, slots = schedule(early, graph, starts, ends, source, policy)
    owned: Collection[int] = ()
    if policy.holds_values:
        main, owned = with_owned_carries(main, [main.params[i] for i in donated], slots)
        count = len(program.left_in_place)
        main = with_fresh_results(main, range(count - program.saved, count), slots, source)
    return Plan(
        name=program.name,
        home=policy.home,
        setup=with_lifetimes(setup),
        main=with_lifetimes(main, owned),
        slots=tuple(slots),
        destinations=tuple(destinations),
        written_refs=written,
        tilings=tilings_of([*early, *graph.nodes]),
    )


def _wanted(
    program: Program, graph: Graph, policy: Policy, arguments: Sequence[Location]
) -> list[Destination | None]:
    """Where each of the program's own results should go, or None to leave it where it is made."""
    home, tag = policy.home, program.tag
    going_home = Destination(home.site, home.committed)
    if home.site.is_mesh or not policy.holds_values:
        return [going_home] * len(program.left_in_place)
    # Host data that a region only passes on is made there, like any other of its values.
    hosted = {v for v, at in zip(graph.params, arguments, strict=True) if at.site == HOST}
    there = Destination(policy.reach(tag.site), False) if tag and tag.is_total else None
    return [
        (there if result in hosted else None) if is_left else going_home
        for result, is_left in zip(graph.results, program.left_in_place, strict=False)
    ]


def _purify(jaxpr: Jaxpr) -> tuple[Jaxpr, tuple[int, ...]]:
    """Without `Ref`s, reads and writes are ordered by data flow like everything else."""
    refs = [i for i, aval in enumerate(jaxpr.in_avals) if jaxprs.is_ref(aval)]
    count, pure = len(jaxpr.outvars), jaxprs.without_refs(jaxpr)
    changed = [v is not pure.invars[i] for i, v in zip(refs, pure.outvars[count:], strict=True)]
    written = tuple(i for i, is_changed in zip(refs, changed, strict=True) if is_changed)
    return jaxprs.without_dead_code(pure, [True] * count + changed), written
