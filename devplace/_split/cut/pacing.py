"""How far the host may run ahead of a device. The runner obeys this, and the peak counts on it.

A launch returns at once, and an upload takes its memory when it is issued. Left alone, a loop that
streams layers would have dozens of them on the GPU. So the segments that read arriving arrays are
*marks*, and one rule holds, with lanes or without: an array is sent to a device only when all the
marks before it there have ended, except the last.

    upload 1; launch 1; upload 2; wait for 1; launch 2; upload 3; wait for 2; launch 3

So a device holds the layer that it is reading, and the next one.
"""

from collections import Counter
from collections.abc import Sequence

from devplace._core.sites import Site
from devplace._split.cut.steps import Body, Move, Repeat, Run, Slot, Step, bodies_in, walk
from devplace._split.policy import LARGE_BYTES

_LEAST_IN_A_TRIP = 2048
"""XLA itself holds the host up at 32 launches, and that many trips of this size are not large."""


def destination(step: Step) -> Site | None:
    """The site in whose own memory a move's arrays arrive, if the step is such a move."""
    if not isinstance(step, Move):
        return None
    start, end = step.start, step.end
    is_device = end.is_mesh or (end.is_local and not end.memory)
    return end if is_device and start != end else None


def source(step: Step) -> Site | None:
    """The site whose memory a step keeps in use until it has ended."""
    if isinstance(step, Move):
        start, end = step.start, step.end
        return start if start.devices and start != end else None
    return step.site if isinstance(step, Run) else None


def marks(main: Body, slots: Sequence[Slot]) -> dict[Run, int]:
    """The segments by which uploads are paced, each with the last of its inputs to arrive.

    There is one whenever a large amount has been read, and one in each trip that reads less. Were
    every reader a mark, a layer's small bias would keep its weights from arriving early.
    """
    steps = [*walk(main.steps)]
    arriving = {slot for step in steps if destination(step) for slot in step.outputs}
    for loop in (step.body for step in steps if isinstance(step, Repeat)):
        carries = zip(loop.params, loop.results, strict=False)
        arriving.update([param for param, result in carries if result in arriving])

    found: set[Run] = set()
    for body in bodies_in(main):
        unmarked, last_reader, marked = Counter[Site](), dict[Site, Run](), set[Site]()
        for step in body.steps:
            if not isinstance(step, Run) or arriving.isdisjoint(step.inputs):
                continue
            unmarked[step.site] += sum(slots[s].nbytes for s in step.inputs if s in arriving)
            last_reader[step.site] = step
            if unmarked[step.site] >= LARGE_BYTES:
                found.add(step)
                marked.add(step.site)
                unmarked[step.site] = 0
        if body is not main:
            rest = (site for site in unmarked if site not in marked)
            found.update(last_reader[site] for site in rest if unmarked[site] >= _LEAST_IN_A_TRIP)
    return {step: max(arriving.intersection(step.inputs)) for step in found}


def writes_much(step: Step, slots: Sequence[Slot]) -> bool:
    """Whether this is a segment whose results are large, so that lanes must hold it back too.

    It starts when the steps that use its device's memory have ended, up to the last such segment.
    So one layer's results can leave while the next layer runs, but those of two cannot pile up.
    """
    if not isinstance(step, Run) or step.site.makes_views:
        return False
    return sum(slots[slot].nbytes for slot in step.outputs) >= LARGE_BYTES
