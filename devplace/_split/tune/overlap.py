"""Whether a plan gains by running its steps side by side.

Handing a step to another thread costs some tens of microseconds, so a plan in which nothing heavy
can overlap stays on the calling thread. Times here are by `prices.MODEST`.
"""

from collections import defaultdict
from collections.abc import Hashable

from devplace._core import prices
from devplace._split.cut.steps import Body, Repeat, Step
from devplace._split.cut.timing import lane_of, seconds

_HAND_OFF_SECONDS = 4e-5
_TRIPS_TRIED = 4


def is_slow(step: Step) -> bool:
    """Whether the calling thread should hand a step over and go on."""
    return seconds(step, prices.MODEST) >= 2 * _HAND_OFF_SECONDS


def overlaps(body: Body, trips: int = 1) -> bool:
    """Whether a body gains, by its own steps or by those of the control flow in it."""
    return any(map(overlaps_inside, body.steps)) or _gain(body, trips) > 0


def overlaps_inside(step: Step) -> bool:
    trips = min(step.length or 1, _TRIPS_TRIED) if isinstance(step, Repeat) else 1
    return any(overlaps(body, trips) for body in step.bodies)


def _gain(body: Body, trips: int) -> float:
    """The time in series, less the longer of the critical path and the busiest lane."""
    steps = [
        (step, seconds(step, prices.MODEST)) for step in body.steps if step.outputs or step.inputs
    ]
    ready: dict[int, float] = defaultdict(float)
    busy: dict[Hashable, float] = defaultdict(float)
    longest = 0.0
    for _ in range(trips):
        for step, time in steps:
            end = time + max((ready[slot] for slot in step.reads), default=0)
            ready.update(dict.fromkeys(step.outputs, end))
            busy[lane_of(step)] += time
            longest = max(longest, end)
        ready.update(zip(body.params, [ready[slot] for slot in body.results], strict=False))
    # A quick step stays on the calling thread if it can, which costs much less.
    handed_over = trips * sum(1 if is_slow(step) else 1 / 8 for step, _ in steps)
    return sum(busy.values()) - max([longest, *busy.values()]) - _HAND_OFF_SECONDS * handed_over
