"""`max_bytes`: find a plan whose peak at home is within a budget, or say what budget would do.

The planner chooses by its own count of bytes, and only its choice is compiled. The plan's true peak
also has XLA's temporaries and the arrays that arrive early, so the room is corrected by it:

    room 20 GB -> peak 23 GB;  room 17 GB -> peak 19.6 GB, which is taken.

If the arguments and results fit, tiling comes first, since with it nothing need cross. That is also
all that can be done when home is the CPU.

The last resort is the leanest plan at the finest grain. It does not depend on the budget, so every
budget from its peak up is met, and that peak is the budget that a refusal names.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence

from devplace._compat import jaxprs
from devplace._compat.types import Eqn, Jaxpr
from devplace._core import avals, liveness, operations, prices, sites, survey
from devplace._core.errors import Source, error
from devplace._core.liveness import Use
from devplace._core.primitives import placed_p, transfer_p
from devplace._core.program import Program
from devplace._core.sites import HOME, HOST, Location, Site
from devplace._core.sizes import AUTO
from devplace._format.progress import progress
from devplace._format.words import short_bytes, short_time
from devplace._run import homes
from devplace._run.in_tiles import InTiles, Outcome, Planned
from devplace._run.move import calibration, copies, free_memory
from devplace._split import describe, split
from devplace._split.cut import timing
from devplace._split.cut.steps import Run
from devplace._split.memory.planner import Budgeted, Call, Choice, Planner
from devplace._split.plan import Plan
from devplace._split.policy import LARGE_BYTES, Policy

_MOST_TRIES = 4
_GRAINS = (1, 3), (1, 6), (1, 16), (4, 64)
"""By what the budget is divided for a policy's `grain` and `trip`, in the order of the attempts.
Finer tiles and stages cost time, so they are tried only if coarse ones do not fit."""
_CLOSE_ENOUGH = 0.94
"""A plan that uses this share of the budget is not worth improving on."""
_CLIFF = 1.1
"""A plan this much slower than one that was just over the budget is worth one more attempt."""
_HOPELESS = 2
"""What holds this many times the budget by a rough count is not worth compiling."""
_WORTH_CROSSING = 1.15
"""A plan in which nothing crosses is taken unless it is this much slower than another."""

Compilable = Callable[[Plan], Plan]
_Planning = tuple[Planner, Callable[[int, Choice], tuple[Plan, int]]]
"""A planner, and what gives the plan and its own count for a policy's `trip` and a choice."""


class Search:
    """For one program and its arguments. `compilable` lets a plan compile itself, for its peak.

    A `copyable` argument starts either at home, as a copy, or just where it is.
    """

    def __init__(
        self,
        program: Program,
        arguments: Sequence[Location],
        compilable: Compilable,
        copyable: frozenset[int],
    ) -> None:
        self._program, self._arguments, self._donated = program, arguments, program.donated
        self._home, self._compilable = homes.of_call(program, arguments), compilable
        self._device = self._home.site.devices[0]
        self._sizes = [*map(avals.nbytes, program.jaxpr.in_avals)]
        self._copyable = frozenset() if self._home.site.is_cpu else copyable
        self._known: dict[Plan, frozenset[int]] = program.memo(("plans within", self._home), dict)
        """Each plan, with the arguments whose places it has chosen."""

    def for_call(self) -> Plan:
        """The plan of a call. It may want donated arguments elsewhere, which `placing` sees to."""
        starts, donated = [at.site for at in self._arguments], self._donated
        # A small one goes where its successor will arrive, so that the next call has this plan too.
        small = {i for i in donated if self._sizes[i] < LARGE_BYTES}
        for copied in (frozenset(), self._copyable):
            for plan, chosen in self._known.copy().items():
                moved = {i for i, site in enumerate(plan.starts) if site != starts[i]} - small
                is_home = all(plan.starts[i] == self._home.site for i in moved)
                if is_home and moved <= copied and self._copyable <= chosen:
                    return plan
        # The others stay put if some are at home, as after `place` for another shape.
        large = (i for i in donated if 64 * self._sizes[i] >= max(self._sizes))
        is_placed = any(starts[i] == self._home.site for i in large)
        return self.plan([small, donated] if is_placed else [donated])

    def _held(self, but: Collection[int] = ()) -> int:
        """The bytes of the arguments that are at home."""
        here = (i for i, at in enumerate(self._arguments) if at.site == self._home.site)
        return sum(self._sizes[i] for i in here if i not in but)

    def _limit(self) -> float:
        if self._program.options.max_bytes != AUTO:
            return float(self._program.options.max_bytes or 0)
        return free_memory.auto_budget(self._program, self._home, self._arguments)

    @split.collector_paused()
    def plan(self, attempts: Sequence[Collection[int]]) -> Plan:
        """The first plan that fits, given the arguments that each attempt may move."""
        limit, targets = self._limit(), homes.targets_of(self._program) - {self._home.site}
        # What is on another accelerator that the program uses is there for a reason.
        settled = {
            i for i, at in enumerate(self._arguments) if at.site in targets and not at.site.is_cpu
        }
        for movable in (set(positions) - settled for positions in attempts):
            if self._held(but=movable) > limit:
                found = None
                continue
            with progress(f"planning {self._program.name}"):
                found = self._within(limit, movable)
            if found.peak.nbytes <= limit:
                plan = found.plan.with_budget(int(limit) if limit < math.inf else None)
                self._known[plan] = self._copyable | movable
                return plan
        raise self._refusal(limit, self._held(but=movable), found)

    def _within(self, limit: float, movable: Collection[int]) -> Outcome:
        """A plan within a limit, or failing that the one that holds the least."""
        jaxpr, measured = self._program.jaxpr, functools.partial(self._with_copies, movable, limit)
        whole = functools.cache(lambda: measured(self._whole))
        ends = max(sum(self._sizes), avals.total(jaxpr.outvars))
        least = max(ends, _least_held(jaxpr, self._home.site) / _HOPELESS)
        if least <= limit and whole().peak.nbytes <= limit:
            return whole()
        at_home = InTiles(self._program, self._home, self._at_home(movable), measured)
        tiles = at_home.within(limit)
        if self._home.site.is_cpu:
            return tiles or min(whole(), at_home.leanest(), key=lambda outcome: outcome.peak.nbytes)
        if tiles and at_home.slowdown(prices.DESKTOP) <= _WORTH_CROSSING:
            return tiles
        finest = max(_largest_step(jaxpr, self._home.site) // 2, 4096)
        grains = (
            (max(int(limit) // a, finest), max(int(limit) // b, finest // 16)) for a, b in _GRAINS
        )
        coarser, in_tiles = None, at_home.seconds(self.speeds()) if tiles else math.inf
        planning = functools.lru_cache(1)(lambda grain: self._planning(movable, grain, limit))
        for grain, trip in dict.fromkeys(grains if limit > finest else ()):
            attempt = _Attempt(self, planning(grain), trip, is_last=False)
            if tiles and in_tiles <= _WORTH_CROSSING * attempt.planner.seconds():
                break
            found = attempt.within(limit)
            if found and coarser:
                return min(coarser, found, key=lambda outcome: outcome.plan.seconds)
            # Finer stages may leave room for what these have crowded out.
            missed = attempt.nearest_miss
            if found and not (missed and found.plan.seconds > _CLIFF * missed.seconds):
                return found
            coarser = coarser or found
        if found := coarser or tiles:
            return found
        last = _Attempt(self, self._planning(movable, finest, None), finest // 16, is_last=True)
        found = last.within(limit) or last.least()
        if found.peak.nbytes > limit and ends < found.peak.nbytes:
            return min(whole(), found, key=lambda outcome: outcome.peak.nbytes)
        return found

    def _whole(self, arguments: Sequence[Location]) -> Plan:
        """The plan that the program would have with no budget."""
        return split.split(self._program, Policy(self._home), arguments, self._donated)

    def _with_copies(self, movable: Collection[int], limit: float, planned: Planned) -> Outcome:
        """A plan in which nothing streams, with copies of the arguments if there is room."""
        plan = planned(self._at_home(movable))
        if copied := self._copyable & copies.only_uploaded(plan):
            found = self.measured(planned(self._at_home({*movable, *copied})), limit)
            if found.peak.nbytes <= limit:
                return found
        return self.measured(plan)

    def _at_home(self, movable: Collection[int]) -> list[Location]:
        at_home = Location(self._home.site)
        return [at_home if i in movable else at for i, at in enumerate(self._arguments)]

    def speeds(self) -> prices.Speeds:
        return calibration.speeds_of(self._home.site, prices.given(), self._limit() - self._held())

    def measured(self, plan: Plan, limit: float = math.inf) -> Outcome:
        """A plan with its peak. It is compiled only if it would fit without XLA's temporaries."""
        peak, plan = plan.peak_on(self._device), self._compilable(plan)
        return Outcome(plan, plan.peak_on(self._device) if peak.nbytes <= limit else peak)

    def _planning(self, movable: Collection[int], grain: int, limit: float | None) -> _Planning:
        home, on_cpu = self._home.site, Location(sites.beside_host(), True)
        leaving = set(movable) - self._copyable
        assumed = [on_cpu if i in leaving else at for i, at in enumerate(self._arguments)]
        policy = Budgeted(self._home, grain)
        draft = split.draft(self._program, policy, assumed, Source.here())
        starts = [at.site for at in assumed]
        call = Call(starts, movable, self._donated, draft.homing, self.speeds(), self._copyable)
        planner = Planner(draft.graph, policy, draft.parked, call, limit)

        def plan_for(trip: int, choice: Choice) -> tuple[Plan, int]:
            graph, starts, leaving, held = planner.apply(choice)
            arguments = [Location(site, site not in (home, HOST)) for site in starts]
            done = draft._replace(graph=graph, policy=Budgeted(self._home, grain, trip))
            done = done.leaving(leaving, on_cpu.site)
            return split.finish(done, arguments, self._donated), held

        return planner, plan_for

    def _refusal(self, limit: float, held: int, least: Outcome | None) -> Exception:
        home, name, budget = self._home.site.name, self._program.name, short_bytes(int(limit))
        if least is None:
            return error(
                f"the arguments of {name} hold {short_bytes(held)} on {home} already, which is over"
                f" max_bytes={budget}. Move them first, with `args = f.place(*args)`."
            )
        step, enough = least.peak.step, _rounded_up(least.peak.nbytes)
        what, source = "its arguments and results", Source.here()
        if isinstance(step, Run):
            what, source = ", ".join(describe.main_operations(step.segment)), step.segment.source
        has_pins = bool(homes.targets_of(self._program))
        # That leaves out overlap, which takes long to work out for a plan of such small steps.
        speeds = least.plan.speeds
        seconds = sum(timing.seconds(step, speeds) for step in least.plan.main.steps)
        fix = (
            f"At that budget a call could take {short_time(seconds)}, and a larger"
            " one may be far quicker. Raise the budget, or use a smaller batch"
            f"{', or drop an annotation that keeps an array whole' * has_pins}."
        )
        if least.peak.nbytes - held <= limit:
            fix += (
                f" The arguments take {short_bytes(held)} of it: `args = f.place(*args)` leaves the"
                " room that this call needs, so place for the largest of your calls."
            )
        return error(
            f"{name} does not fit in max_bytes={budget} on {home}. At {what} it holds at least"
            f" {short_bytes(least.peak.nbytes)}:\n{least.peak}\nThe least budget that was found to"
            f' do is max_bytes="{short_bytes(enough)}". {fix}',
            source,
        )


class _Attempt:
    """The plans of one planner, with stages of one size."""

    def __init__(self, search: Search, planning: _Planning, trip: int, is_last: bool) -> None:
        self._search, self._is_last, self.planner = search, is_last, planning[0]
        self._plan_for = functools.cache(functools.partial(planning[1], trip))
        self.nearest_miss: Plan | None = None
        """The last of the planner's choices that has turned out to be over the limit."""

    def leanest(self, limit: float = math.inf) -> Outcome:
        return self._search.measured(self._plan_for(self.planner.leanest())[0], limit)

    def least(self) -> Outcome:
        """The leanest plan, or one with a little more room if that holds less. It can, since an
        operation may overwrite what was made at home, and not what was fetched for it.
        """
        lean = self.leanest()
        if all(10 * buffer.slot.nbytes < lean.peak.nbytes for buffer in lean.peak.alive):
            return lean
        roomier = self.planner.choose(1.5 * self.planner.leanest().held)
        both = lean, self._search.measured(self._plan_for(roomier)[0])
        return min(both, key=lambda outcome: outcome.peak.nbytes)

    def within(self, limit: float) -> Outcome | None:
        """The plan that uses the most of a limit, of those tried. None if none is within it."""
        planner, least = self.planner, self.planner.leanest().held
        # The count can be too high, so the leanest plan has the last word.
        if least > _HOPELESS * limit or (least > limit and self.leanest(limit).peak.nbytes > limit):
            return None
        best, room, tried = None, limit - planner.margin, set[Choice]()
        under = over = None  # The planner's count and the peak, of the nearest plan on each side.
        while len(tried) < _MOST_TRIES and (choice := planner.choose(room)) not in tried:
            tried.add(choice)
            plan, held = self._plan_for(choice)
            outcome = self._search.measured(plan, limit)
            if (peak := outcome.peak.nbytes) > limit:
                over, self.nearest_miss = (held, peak), outcome.plan
            elif not under or held >= under[0]:
                best, under = outcome, (held, peak)
            if _CLOSE_ENOUGH * limit <= peak <= limit:
                break
            room = min(room, held) + limit - peak
            if under and over:
                room = under[0] + (over[0] - under[0]) * (limit - under[1]) / (over[1] - under[1])
        if best or self._is_last:
            return best
        lean = self.leanest(limit)
        return lean if lean.peak.nbytes <= limit else None


def _is_elsewhere(eqn: Eqn, home: Site) -> bool:
    tag = eqn.params["program"].tag if eqn.primitive is placed_p else None
    return tag is not None and tag.site not in (HOME, home)


def _least_held(jaxpr: Jaxpr, home: Site) -> int:
    """The most that a program holds at once of the arrays that heavy work reads and makes."""

    @functools.cache
    def held(jaxpr: Jaxpr) -> int:
        heavy = [eqn for eqn in jaxpr.eqns if not survey.is_light(eqn, survey.survey_eqn(eqn))]
        real = {id(v): avals.nbytes(v.aval) for eqn in heavy for v in (*eqn.invars, *eqn.outvars)}
        uses = [Use([*map(id, eqn.invars)], [*map(id, eqn.outvars)]) for eqn in jaxpr.eqns]
        inner = [
            held(b) for eqn in heavy if not _is_elsewhere(eqn, home) for b in survey.bodies(eqn)
        ]
        return max([0, *inner, *liveness.held(uses, lambda variable: real.get(variable, 0))])

    return held(jaxpr)


def _largest_step(jaxpr: Jaxpr, home: Site) -> int:
    """The bytes of the largest heavy operation at home, or of a few of its rows if it has any."""

    def least(eqn: Eqn) -> int:
        types = jaxprs.types_in(eqn)
        ways = (*operations.alignments(eqn), *operations.reductions(eqn))
        lengths = (
            a.shape[i] for way in ways for a, i in zip(types, way, strict=True) if i is not None
        )
        if eqn.primitive.name == "conv_general_dilated":  # Its image is cut too, with a halo.
            lengths = (n for a in types for n in a.shape)
        share = 8 if eqn.primitive.name == "ragged_dot_general" else max(lengths, default=1) // 32
        return sum(map(avals.nbytes, types)) // max(share, 1)

    @functools.cache
    def largest(jaxpr: Jaxpr) -> int:
        found = 0
        for eqn in (eqn for eqn in jaxpr.eqns if not _is_elsewhere(eqn, home)):
            if bodies := survey.bodies(eqn):
                found = max(found, *map(largest, bodies))
            elif not (eqn.primitive is transfer_p or survey.is_light(eqn, survey.survey_eqn(eqn))):
                found = max(found, least(eqn))
        return found

    return largest(jaxpr)


def _rounded_up(size: int) -> int:
    """To the three digits that are printed."""
    unit = 10 ** max(len(str(size)) - 3, 0)
    return -(-size // unit) * unit
