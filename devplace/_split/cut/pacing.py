"""How the steps of one plan are paced: which are marks, and which run side by side on lanes.

A launch returns at once, and an upload takes its memory when it is issued. Left alone, a loop that
streams layers would have dozens of them on the GPU. So the last segments to read arriving arrays
are *marks*, and `order.py` lets uploads run only so far ahead of them. A device then holds the
layer that it is reading, and the next one.

    for turn in Pacing(plan.main, plan.slots).unrolled().turns:    # A call, without arrays.
        turn.step, turn.after, turn.behind
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from devplace._core import sites
from devplace._core.sites import Site
from devplace._split.cut import order
from devplace._split.cut.order import Traits, Turn
from devplace._split.cut.steps import (
    Body,
    Move,
    Repeat,
    Run,
    Slot,
    Step,
    bodies_in,
    walk,
)
from devplace._split.cut.unrolled import Arms, Unrolled, all_arms
from devplace._split.policy import LARGE_BYTES
from devplace._split.tune import overlap

_LEAST_IN_A_TRIP = 2048
"""XLA itself holds the host up at 32 launches, and that many trips of this size are not large."""


def queues_copies(site: Site) -> bool:
    """Whether a copy to or from a site waits for the work that is queued there, as on a GPU."""
    return bool(site.devices) and site.devices[0].device_kind != "cpu"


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


def _marks(main: Body, slots: Sequence[Slot]) -> dict[Run, int]:
    """The segments by which uploads are paced, each with the last of its inputs to arrive.

    There is one whenever a large amount has been read for the last time, and one in each trip that
    reads less. Were every reader a mark, a layer's small bias, or its first half, would keep the
    next layer's weights from arriving early.
    """
    steps = [*walk(main.steps)]
    arriving = {slot for step in steps if destination(step) for slot in step.outputs}
    for loop in (step.body for step in steps if isinstance(step, Repeat)):
        carries = zip(loop.params, loop.results, strict=False)
        arriving.update([param for param, result in carries if result in arriving])

    found: set[Run] = set()
    for body in bodies_in(main):
        unmarked, last_reader, marked = Counter[Site](), dict[Site, Run](), set[Site]()
        runs = [step for step in body.steps if isinstance(step, Run)]
        last = {slot: step for step in runs for slot in arriving.intersection(step.inputs)}
        for step in runs:
            finished = [slot for slot in step.inputs if last.get(slot) is step]
            if not finished:
                continue
            unmarked[step.site] += sum(slots[slot].nbytes for slot in finished)
            last_reader[step.site] = step
            if unmarked[step.site] >= LARGE_BYTES:
                found.add(step)
                marked.add(step.site)
                unmarked[step.site] = 0
        if body is not main:
            rest = (site for site in unmarked if site not in marked)
            found.update(last_reader[site] for site in rest if unmarked[site] >= _LEAST_IN_A_TRIP)
    return {step: max(arriving.intersection(step.inputs)) for step in found}


def _steady(loop: Repeat) -> int:
    """The trips after which a loop holds as much as it ever will."""
    return order.PREFETCH + 2


class Pacing:
    def __init__(self, main: Body, slots: Sequence[Slot]) -> None:
        self._main, self._slots = main, slots
        self.marks = _marks(main, slots)
        self._traits: dict[Step, Traits] = {}
        self._opened: dict[Step, bool] = {}

    @functools.cached_property
    def has_lanes(self) -> bool:
        """Whether a call runs its steps side by side."""
        main = self._main
        gains = any(map(self.opens, main.steps)) or overlap.overlaps(main)
        return (gains or self._copies_beside_work(main.steps)) and self._can_reorder()

    def opens(self, step: Step) -> bool:
        """Whether the steps inside a loop or a branch go to the lanes one by one."""
        if step.bodies and step not in self._opened:
            inner = (s for body in step.bodies for s in body.steps)
            gains = any(map(self.opens, inner)) or overlap.overlaps_inside(step)
            self._opened[step] = gains or self._copies_beside_work([step])
        return self._opened.get(step, False)

    def _can_reorder(self) -> bool:
        """Devices that wait for each other, in a mesh or between processes, need one order."""
        used = {slot.site for slot in self._slots}
        shared = [device for site in used if site.is_mesh for device in site.devices]
        is_local = all(sites.at(device).is_local for site in used for device in site.devices)
        return is_local and len(shared) == len(set(shared))

    def _copies_beside_work(self, steps: Sequence[Step]) -> bool:
        """Whether a large copy can overlap a launch, which on a GPU takes the lanes' order."""
        moves = (step for step in walk(steps) if isinstance(step, Move))
        large = {m for m in moves if self.traits(m).copies and self._size(m) >= LARGE_BYTES}
        if not large:
            return False
        body = Body(steps=tuple(steps), results=())
        call = Unrolled(body, self.traits, opens=lambda _: True, trips=lambda _: 2)
        needed: dict[Turn, int] = {}  # For each turn, a bit for each that it needs the end of.
        for turn in call.turns:
            needed[turn] = 1 << turn.number
            for earlier in turn.after:
                needed[turn] |= needed[earlier]
            if any(c.step in large and not needed[turn] >> c.number & 1 for c in turn.behind):
                return True
        return False

    def unrolled(self, trips: Callable[[Repeat], int] = _steady, arms: Arms = all_arms) -> Unrolled:
        """A call, with so many trips of each loop."""
        opens = self.opens if self.has_lanes else None
        return Unrolled(self._main, self.traits, opens, trips, arms)

    def traits(self, step: Step) -> Traits:
        if step not in self._traits:
            inner = [*walk([step])]
            runs = [s for s in inner if isinstance(s, Run)]
            donated = [step.inputs[i] for i in step.donated] if isinstance(step, Run) else []
            ends = (step.start.processor, step.end.processor) if isinstance(step, Move) else ()
            self._traits[step] = Traits(
                step,
                overwrites=tuple(step.reads if step.bodies else donated),
                has_effects=any(run.segment.effects for run in runs),
                fills=_devices(map(destination, inner)),
                marks=_devices(run.site for run in runs if run in self.marks),
                holds=_devices(source(s) for s in inner if self._size(s) >= LARGE_BYTES),
                writes_much=any(map(self.writes_much, runs)),
                works=_devices(run.site for run in runs) if overlap.is_slow(step) else (),
                launches=_devices(run.site for run in runs if queues_copies(run.site)),
                copies=_devices(site for site in ends if queues_copies(site)),
            )
        return self._traits[step]

    def writes_much(self, step: Run) -> bool:
        size = sum(self._slots[slot].nbytes for slot in step.outputs)
        return size >= LARGE_BYTES and not step.site.makes_views

    def _size(self, step: Step) -> int:
        slots = (*step.inputs, *step.outputs) if isinstance(step, Run) else step.inputs
        return sum(self._slots[slot].nbytes for slot in slots)


def _devices(found: Iterable[Site | None]) -> list[Site]:
    return [site for site in dict.fromkeys(found) if site and site.devices]
