"""The fastest placement for given costs. This measures nothing, and knows nothing of JAX.

Device 0 is home. An operation inside a loop that moves goes along with it, at no further cost.
Each device does one thing at a time, so operations overlap if they are on different devices and
neither needs the other's results.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence

_MOST_TRIED = 20_000
"""After this many partial placements, the search settles for the best that it has found."""


@dataclasses.dataclass(frozen=True)
class Operation:
    seconds: tuple[float, ...]
    """Its time on each device; at home, without that of the operations inside it."""
    inside: int | None = None
    """The earlier operation, a loop, that holds it."""
    after: frozenset[int] | None = None
    """The earlier operations that it must wait for; None for all of them."""


@dataclasses.dataclass(frozen=True)
class Flow:
    """An array that operations read. It reaches each device once, and home if one made it."""

    maker: int | None
    readers: tuple[int, ...]
    seconds: tuple[float, ...]
    """The cost of moving it between home and each device."""


def cost(operations: Sequence[Operation], flows: Sequence[Flow], devices: Sequence[int]) -> float:
    """The time of a placement. Given only its first few devices, a lower bound on that."""
    active: dict[int, int] = {}
    outermost: list[int] = []
    for i, operation in enumerate(operations):
        outer = operation.inside
        outermost.append(i if outer is None else outermost[outer])
        if i < len(devices) and (outer is None or active.get(outer) == 0):
            active[i] = devices[i]

    # What is inside a loop, and the moves that an operation needs, count towards its time.
    busy: dict[int, float] = defaultdict(float)
    for i, device in active.items():
        busy[outermost[i]] += operations[i].seconds[device]
    for flow in flows:
        away = [i for i in (flow.maker, *flow.readers) if i is not None and active.get(i)]
        for device, first in {active[i]: i for i in sorted(away, reverse=True)}.items():
            busy[outermost[first]] += flow.seconds[device]

    ends: dict[int, float] = {}
    free_from: dict[int, float] = defaultdict(float)
    for i, operation in enumerate(operations):
        if operation.inside is None:
            earlier = ends if operation.after is None else {outermost[j] for j in operation.after}
            ready = max((ends[j] for j in earlier), default=0.0)
            if i in active:
                ends[i] = free_from[active[i]] = max(ready, free_from[active[i]]) + busy[i]
            else:
                ends[i] = ready + min(operation.seconds)
    return max(ends.values(), default=0.0)


def choose(operations: Sequence[Operation], flows: Sequence[Flow]) -> tuple[int, ...]:
    """The device of each operation, by branch and bound. On a tie, work stays home."""
    at_home = (0,) * len(operations)
    best, least, tried = at_home, cost(operations, flows, at_home), 0

    def extend(devices: tuple[int, ...], bound: float) -> None:
        nonlocal best, least, tried
        if bound >= least or (tried > _MOST_TRIED and least < math.inf):
            return
        if len(devices) == len(operations):
            best, least = devices, bound
            return
        longer = [(*devices, d) for d in range(len(operations[len(devices)].seconds))]
        tried += len(longer)
        for next_bound, choice in sorted((cost(operations, flows, c), c) for c in longer):
            extend(choice, next_bound)

    extend((), 0.0)
    return best
