"""How long a plan takes, by the prices of its steps.

Each device, and each direction of each link, is a *lane* that does one step at a time. A step
starts when its lane is free and its inputs exist:

    link:  upload 1 | upload 2  | upload 3
    home:           | segment 1 | segment 2 | segment 3

A loop is followed for a few trips, and its further trips each take as long as the last of those.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable

from devplace._core import avals, prices
from devplace._core.prices import Speeds
from devplace._core.sites import HOST
from devplace._split.cut.steps import Body, Call, Move, Repeat, Run, Step

_TRIPS_FOLLOWED = 4


def lane_of(step: Step) -> Hashable:
    """What a step occupies: a site, one direction of the link between two, or itself."""
    if isinstance(step, Move):
        return step.transfers[0].source, step.transfers[0].destination
    return step.site if isinstance(step, Run) else step


def seconds(step: Step, speeds: Speeds) -> float:
    """The time of one step, or of a loop's or a branch's steps one after another."""
    if isinstance(step, Run):
        segment, on_cpu = step.segment, step.site.is_cpu
        return 0 if step.site.makes_views else sum(n.seconds(speeds, on_cpu) for n in segment.nodes)
    if isinstance(step, Move):
        crossing = [t for t in step.transfers if t.destination not in (None, t.source)]
        if not crossing or (step.start.is_cpu and step.end.is_cpu):
            return 0
        return speeds.crossing(avals.total(crossing), is_pinned=step.start != HOST)
    if isinstance(step, Call):
        return prices.SLOW_SECONDS
    longest = max([0, *(sum(seconds(s, speeds) for s in body.steps) for body in step.bodies)])
    if isinstance(step, Repeat):
        return max(longest, prices.SLOW_SECONDS) if step.length is None else step.length * longest
    return longest


class Timing:
    """A call as it would run. A `while` loop counts for one trip, and a branch for its slowest arm.

    `seconds` is the whole time, and `busy` has the time that each lane works.
    """

    def __init__(self, main: Body, speeds: Speeds) -> None:
        self._speeds = speeds
        self._free: dict[Hashable, float] = defaultdict(float)
        self._ready: dict[int, float] = defaultdict(float)
        self.busy = Counter[Hashable]()
        self._follow(main)

    @property
    def seconds(self) -> float:
        return max(self._free.values(), default=0.0)

    def _follow(self, body: Body, weight: int = 1) -> None:
        for step in body.steps:
            if isinstance(step, Repeat):
                self._repeat(step, weight)
            elif step.bodies:
                arm = max(step.bodies, key=lambda b: sum(seconds(s, self._speeds) for s in b.steps))
                self._follow(arm, weight)
                self._hand_on(arm.results, step.outputs)
            elif step.inputs or step.outputs:
                lane, time = lane_of(step), seconds(step, self._speeds)
                end = time + max(
                    [self._free[lane] * bool(time), *(self._ready[s] for s in step.inputs)]
                )
                self._free[lane] = max(end, self._free[lane])
                self._ready.update(dict.fromkeys(step.outputs, end))
                self.busy[lane] += weight * time  # type: ignore[assignment]

    def _repeat(self, loop: Repeat, weight: int) -> None:
        trips, values = loop.length or 1, loop.inputs
        for trip in range(followed := min(trips, _TRIPS_FOLLOWED)):
            before, others = self._free.copy(), (trips - followed) * (trip == followed - 1)
            self._hand_on(values, loop.body.params)
            self._follow(loop.body, weight * (1 + others))
            values = loop.body.results
        paces = {lane: end - before[lane] for lane, end in self._free.items() if end > before[lane]}
        rest = others * max(paces.values(), default=0)
        self._free.update({lane: self._free[lane] + rest for lane in paces})
        self._hand_on(values, loop.outputs, rest)

    def _hand_on(self, givers: tuple[int, ...], takers: tuple[int, ...], later: float = 0) -> None:
        self._ready.update(zip(takers, [self._ready[s] + later for s in givers], strict=False))
