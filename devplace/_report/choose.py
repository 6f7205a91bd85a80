"""The fastest placement for given times. This measures nothing, and knows nothing of JAX.

Device 0 is home, and device 1 the CPU. The planner's minimum cut first chooses between those two,
as if all work ran in turn. But operations on different devices overlap if neither needs the other's
results. So single operations then go to any device, for as long as that shortens the whole.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from devplace._core import sides

CALLER = 0
"""The operation that stands for all that stays home. It has the arguments, and gets the results."""


@dataclasses.dataclass(frozen=True)
class Operation:
    seconds: tuple[float, ...]
    """Its time on each device, without that of the operations inside it."""
    inside: int | None = None
    """The earlier operation, a loop or a branch, that holds it. If that moves, this goes along."""
    after: frozenset[int] = frozenset()
    """The earlier operations that it must wait for."""


@dataclasses.dataclass(frozen=True)
class Flow:
    """Arrays that some operations make or read. Where those are apart, they cross once for each."""

    users: frozenset[int]
    seconds: tuple[float, ...]
    """For moving them between home and each device."""


def cost(
    operations: Sequence[Operation], flows: Sequence[Flow], devices: Sequence[int]
) -> tuple[float, float]:
    """When the last operation ends; and to tell ties apart, the sum of when they all do."""
    outermost: list[int] = []
    for i, operation in enumerate(operations):
        outermost.append(i if operation.inside is None else outermost[operation.inside])

    # What is inside a loop, and the moves that an operation needs, count towards its time.
    busy: dict[int, float] = defaultdict(float)
    for i, operation in enumerate(operations):
        busy[outermost[i]] += operation.seconds[devices[i]]
    for flow in flows:
        first_users = {devices[i]: i for i in sorted(flow.users, reverse=True)}
        for device, i in first_users.items() if len(first_users) > 1 else ():
            busy[outermost[i]] += flow.seconds[device]

    ends: dict[int, float] = {}
    free_from: dict[int, float] = defaultdict(float)
    for i in dict.fromkeys(outermost):
        ready = max((ends[outermost[j]] for j in operations[i].after), default=0.0)
        ends[i] = free_from[devices[i]] = max(ready, free_from[devices[i]]) + busy[i]
    return max(ends.values()), sum(ends.values())


def choose(operations: Sequence[Operation], flows: Sequence[Flow]) -> list[int]:
    """The device of each operation. On a tie, work stays where it is."""
    pairs = [(operation.seconds[0], operation.seconds[1]) for operation in operations]
    cut = sides.away(pairs, [sides.Array(flow.users, flow.seconds[1]) for flow in flows])
    best = _along(operations, [*map(int, cut)])
    while True:
        start = best
        for i, operation in enumerate(operations):
            held = {i}
            held.update(j for j, other in enumerate(operations) if other.inside in held)
            moves = (
                _along(operations, [device if j in held else d for j, d in enumerate(best)])
                for device in range(len(operation.seconds))
            )
            moved = min(moves, key=lambda devices: cost(operations, flows, devices))
            if cost(operations, flows, moved)[0] < cost(operations, flows, best)[0]:
                best = moved
        if best is start:
            return best


def _along(operations: Sequence[Operation], devices: list[int]) -> list[int]:
    for i, operation in enumerate(operations):
        if operation.inside is not None and devices[operation.inside]:
            devices[i] = devices[operation.inside]
    return devices
