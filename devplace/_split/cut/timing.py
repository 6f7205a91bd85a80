"""How long a plan takes, by the prices of its steps.

Each device, and each direction of each link, is a *lane* that does one step at a time. A step
starts when its lane is free and the edges of `order.py` allow:

    link:  upload 1 | upload 2  | upload 3
    home:           | segment 1 | segment 2 | segment 3

A loop is followed for a few trips, and its further trips each take as long as the last of those.
"""

import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable

from devplace._core import avals, prices
from devplace._core.prices import Speeds
from devplace._split.cut import staging
from devplace._split.cut.order import Turn
from devplace._split.cut.steps import Body, Call, Move, Repeat, Run, Step, Switch
from devplace._split.cut.unrolled import Trips, Unrolled

_TRIPS_FOLLOWED = 5
_IN_SERIES = "the calling thread"


def lane_of(step: Step) -> Hashable:
    """What a step occupies: a site, one direction of the link between two, or itself."""
    if isinstance(step, Move):
        return step.transfers[0].source, step.transfers[0].destination
    return step.site if isinstance(step, Run) else step


def seconds(step: Step, speeds: Speeds, staged: int = 0) -> float:
    """The time of one step, or of a loop's or a branch's steps one after another.

    `staged` is how many bytes of an upload are not in pinned memory.
    """
    if isinstance(step, Run):
        segment, on_cpu = step.segment, step.site.is_cpu
        return 0 if step.site.makes_views else sum(n.seconds(speeds, on_cpu) for n in segment.nodes)
    if isinstance(step, Move):
        crossing = [t for t in step.transfers if t.destination not in (None, t.source)]
        if not crossing or (step.start.is_cpu and step.end.is_cpu):
            return 0
        copying = speeds.crossing(staged, is_pinned=False) - speeds.crossing(staged)
        return speeds.crossing(avals.total(crossing)) + copying
    if isinstance(step, Call):
        return prices.SLOW_SECONDS
    longest = max([0, *(sum(seconds(s, speeds) for s in body.steps) for body in step.bodies)])
    if isinstance(step, Repeat):
        return max(longest, prices.SLOW_SECONDS) if step.length is None else step.length * longest
    return longest


def _trips(loop: Repeat) -> int:
    return 1 if loop.length is None else _TRIPS_FOLLOWED


def _slowest_arm(switch: Switch) -> list[Body]:
    return [max(switch.bodies, key=lambda b: sum(seconds(s, prices.MODEST) for s in b.steps))]


class Timing:
    """A call as it would run. A `while` loop counts for one trip, and a branch for its slowest arm.

    `unroll` is `Pacing.unrolled`. `pageable` are the slots of the arguments and constants that are
    not in pinned memory.
    """

    def __init__(
        self, unroll: Callable[..., Unrolled], speeds: Speeds, pageable: Collection[int]
    ) -> None:
        call, staged = unroll(_trips, _slowest_arm), Counter[Turn]()
        for turn, transfer, origin in staging.uploads(call):
            if origin is staging.Memory.STAGED or origin in pageable:
                staged[turn] += transfer.nbytes
        self._taken: dict[Hashable, list[tuple[float, float]]] = defaultdict(list)
        self._ends: dict[Turn, float] = {}
        self._work: dict[Turn, dict[Hashable, float]] = {}
        self.seconds = 0.0
        for turn in call.turns:
            if turn in call.loops:
                self._extend(turn, call.loops[turn])
            else:
                self._run(turn, seconds(turn.step, speeds, staged[turn]))
        self.busy = self._total(call.turns)
        """The time that each lane works."""

    def _run(self, turn: Turn, time: float) -> None:
        start = max((self._ends[t] for t in turn.after), default=0.0)
        if time:
            taken = self._taken[_IN_SERIES if turn.in_series else lane_of(turn.step)]
            at = max(bisect.bisect(taken, (start,)) - 1, 0)
            while at < len(taken) and taken[at][0] < start + time:  # Look for a gap that fits.
                start, at = max(start, taken[at][1]), at + 1
            taken.insert(at, (start, start + time))
        self._ends[turn], self._work[turn] = start + time, {lane_of(turn.step): time}
        self.seconds = max(self.seconds, start + time)

    def _extend(self, ending: Turn, loop: Trips) -> None:
        """Put off the end of a loop's last trip by the time of those that were not followed."""
        last = loop.followed[-1]
        work = self._total(last)
        ends = [max((self._ends[t] for t in trip), default=0.0) for trip in loop.followed]
        pace = ends[-1] - ends[-2] if len(ends) > 1 else sum(work.values())
        rest = loop.others * max([pace, *work.values()])
        self._ends.update({turn: self._ends[turn] + rest for turn in last})
        for lane in [*work, _IN_SERIES] if ending.in_series else work:
            if taken := self._taken[lane]:
                taken[-1] = taken[-1][0], taken[-1][1] + rest
        self._ends[ending] = ends[-1] + rest
        self._work[ending] = {lane: loop.others * time for lane, time in work.items()}
        self.seconds = max(self.seconds, ends[-1] + rest)

    def _total(self, turns: list[Turn]) -> dict[Hashable, float]:
        total: dict[Hashable, float] = defaultdict(float)
        for lane, time in (pair for turn in turns for pair in self._work[turn].items()):
            total[lane] += time
        return total
