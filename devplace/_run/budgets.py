"""`max_bytes`: find a plan whose peak at home is within a budget, or say what budget would do.

The splitter chooses by a rough count of bytes. The plan's own peak also has XLA's temporaries and
the arrays that arrive early, so the room that the splitter is offered is corrected by it:

    room 20 GB -> peak 23 GB;  room 17 GB -> peak 19.6 GB, which is taken.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from devplace._core import avals
from devplace._core.errors import Source, error
from devplace._core.program import Program
from devplace._core.sites import Location
from devplace._core.sizes import AUTO
from devplace._format.words import short_bytes
from devplace._run import free_memory, homes
from devplace._split import describe
from devplace._split.budget.fitting import Budgeted, Choice, Fitting
from devplace._split.cut.peak import Moment
from devplace._split.cut.steps import Run
from devplace._split.plan import Plan
from devplace._split.policy import Policy
from devplace._split.split import collector_paused, split

_MOST_TRIES = 6
_GRAINS = (1, 3), (1, 6), (1, 16), (4, 64)
"""By what the budget is divided for a policy's `grain` and `trip`, in the order of the attempts."""
_CLOSE_ENOUGH = 0.94
"""A plan that uses this share of the budget is not worth improving on."""

Compilable = Callable[[Plan], Plan]


class _Outcome(NamedTuple):
    plan: Plan
    peak: Moment


class Search:
    """For one program and its arguments. `compilable` lets a plan compile itself, for its peak."""

    def __init__(
        self, program: Program, arguments: Sequence[Location], compilable: Compilable
    ) -> None:
        self._program, self._arguments, self._donated = program, arguments, program.donated
        self._home, self._compilable = homes.of_call(program, arguments), compilable
        self._sizes = [*map(avals.nbytes, program.jaxpr.in_avals)]
        self._known: list[Plan] = program.memo(("plans within", self._home), list)

    def for_call(self) -> Plan:
        """The plan of a call. It may want donated arguments elsewhere, which `placing` sees to."""
        starts, donated = [at.site for at in self._arguments], self._donated
        for plan in self._known:
            if plan.starts == starts:
                return plan
        # Donated arguments stay put if some are at home, as after `place` for another shape.
        large = (i for i in donated if 64 * self._sizes[i] >= max(self._sizes))
        is_placed = any(starts[i] == self._home.site for i in large)
        return self.plan([(), donated] if is_placed else [donated])

    def _held(self, but: Collection[int] = ()) -> int:
        """The bytes of the arguments that are at home."""
        here = (i for i, at in enumerate(self._arguments) if at.site == self._home.site)
        return sum(self._sizes[i] for i in here if i not in but)

    def _limit(self) -> float:
        if self._program.options.max_bytes != AUTO:
            return float(self._program.options.max_bytes or 0)
        return free_memory.auto_budget(self._program, self._home, self._arguments)

    def plan(self, attempts: Sequence[Collection[int]]) -> Plan:
        """The first plan that fits, given the arguments that each attempt may move."""
        limit = self._limit()
        for movable in attempts:
            found = self._within(limit, movable)
            if found.peak.nbytes <= limit:
                budget = int(limit) if math.isfinite(limit) else None
                self._known.append(found.plan.with_budget(budget))
                return self._known[-1]
        raise self._refusal(limit, movable, found)

    @collector_paused()
    def _within(self, limit: float, movable: Collection[int]) -> _Outcome:
        """A plan within a limit, or failing that the one that holds the least."""
        outcomes = []
        results = sum(map(avals.nbytes, self._program.jaxpr.out_avals))
        if max(sum(self._sizes), results) <= limit or self._home.site.is_cpu:
            outcomes.append(self._measured(self._plain(movable), limit))
        # Finer pieces and stages cost time, so they are tried only if coarse ones do not fit.
        for share, trip_share in () if self._home.site.is_cpu else _GRAINS:
            if outcomes and outcomes[-1].peak.nbytes <= limit:
                break
            policy = Budgeted(self._home, int(limit) // share, int(limit) // trip_share)
            fitting = Fitting(self._program, policy, self._arguments, self._donated, movable)
            outcomes.append(self._fitted(fitting, limit, share > 1))
        return min(outcomes, key=lambda outcome: outcome.peak.nbytes)

    def _plain(self, movable: Collection[int]) -> Plan:
        at_home = Location(self._home.site)
        arguments = [at_home if i in movable else at for i, at in enumerate(self._arguments)]
        return split(self._program, Policy(self._home), arguments, self._donated)

    def _measured(self, plan: Plan, limit: float) -> _Outcome:
        """A plan with its peak. It is compiled only if it would fit without XLA's temporaries."""
        device = self._home.site.devices[0]
        peak, plan = plan.peak_on(device), self._compilable(plan)
        return _Outcome(plan, plan.peak_on(device) if peak.nbytes <= limit else peak)

    def _fitted(self, fitting: Fitting, limit: float, is_last_hope: bool) -> _Outcome:
        tried: dict[Choice, _Outcome] = {}
        best, enough, too_much = None, 0.0, math.inf
        room = max(limit - fitting.margin, 1)
        for _ in range(_MOST_TRIES):
            choice = fitting.choose(room)
            if choice in tried:
                if best or room == 1:
                    break
                room = max(room / 2, 1)
                continue
            plan, count = fitting.plan(choice)
            tried[choice] = outcome = self._measured(plan, limit)
            if outcome.peak.nbytes > limit:
                too_much = min(room, count)
            else:
                best, enough = outcome, room
                if outcome.peak.nbytes >= _CLOSE_ENOUGH * limit:
                    break
            room = max(min(min(room, count) + limit - outcome.peak.nbytes, too_much - 1), 1)
            if room <= enough:
                break
        # With no room at all, even small activations leave.
        for choice in () if best else map(fitting.choose, (1, 0) if is_last_hope else (1,)):
            if choice not in tried:
                tried[choice] = self._measured(fitting.plan(choice)[0], limit)
                if tried[choice].peak.nbytes <= limit:
                    break
        return best or min(tried.values(), key=lambda outcome: outcome.peak.nbytes)

    def _refusal(self, limit: float, movable: Collection[int], found: _Outcome) -> Exception:
        home, name, budget = self._home.site.name, self._program.name, short_bytes(int(limit))
        held = self._held(but=movable)
        if held > limit:
            return error(
                f"the arguments of {name} hold {short_bytes(held)} on {home} already, which is over"
                f" max_bytes={budget}. Move them first, with `args = f.place(*args)`."
            )
        least = found
        for _ in range(_MOST_TRIES):
            enough = _rounded_up(least.plan.peak_on(self._home.site.devices[0]).nbytes)
            least = self._within(enough, movable)
            if least.peak.nbytes <= enough:
                break
        step = found.peak.step
        what, source = "its arguments and results", Source.here()
        if isinstance(step, Run):
            what, source = ", ".join(describe.main_operations(step.segment)), step.segment.source
        fix = "Raise the budget, or use a smaller batch or devplace.chunked."
        if 4 * held > limit:
            fix += (
                f" The arguments take {short_bytes(held)} of it: `args = f.place(*args)` leaves the"
                " room that this call needs, so place for the largest of your calls."
            )
        return error(
            f"{name} does not fit in max_bytes={budget} on {home}. At {what} it holds at least"
            f" {short_bytes(found.peak.nbytes)}:\n{found.peak}\nThe least budget that was found to"
            f' do is max_bytes="{short_bytes(enough)}". {fix}',
            source,
        )


def _rounded_up(size: int) -> int:
    """To the three digits that are printed."""
    unit = 10 ** max(len(str(size)) - 3, 0)
    return -(-size // unit) * unit
