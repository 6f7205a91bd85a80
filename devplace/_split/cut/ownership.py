"""Which slots own their buffer, so that nothing else can see it change.

A segment's outputs are owned, unless a move, a `nojit` call or a view reads them, any of which may
share their memory. Loops and branches hand a buffer from slot to slot, and it stays owned only if
the giver has no more use for it. Where a buffer must be owned and is not, it is copied: a result
that might alias, and a large carry that a loop would otherwise copy on each trip.

    for i in range(n):                      buffer = copy(argument)
        buffer = update(buffer, i)    ->    for i in range(n): buffer = update(buffer, i)
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from devplace._core import liveness
from devplace._core.errors import Source
from devplace._split.cut.steps import (
    Body,
    Move,
    Repeat,
    Run,
    Slot,
    Step,
    Switch,
    Transfer,
    runs_python,
    walk,
)
from devplace._split.policy import LARGE_BYTES


class _Handover(NamedTuple):
    giver: int
    taker: int
    is_clean: bool
    """Whether the giver is never read again, and hands its buffer to no other slot."""
    starts_loop: bool = False


def with_owned_carries(
    body: Body, donated: Collection[int], slots: list[Slot]
) -> tuple[Body, set[int]]:
    """The body with a copy before each loop that gains by one, and the slots that are owned."""
    handovers, steps = list(_handovers(body, set())), list(walk(body.steps))
    borrowed = {*body.free, *(set(body.params) - set(donated))}
    updated: set[int] = set()
    for step in steps:
        # Between CPU clients a move shares memory, and Python may keep what it is given.
        if isinstance(step, Move):
            borrowed.update(step.shared)
        elif runs_python(step):
            borrowed.update(step.inputs, step.outputs)
        elif isinstance(step, Run):
            made = {slots[slot].aval for slot in step.outputs}
            updated.update(slot for slot in step.inputs if slots[slot].aval in made)
    updated = _spread(updated, ((h.taker, h.giver) for h in handovers))

    # Suppose that every such carry starts from a copy, and give up on those still not owned.
    starts = (h for h in handovers if h.starts_loop and h.taker in updated)
    streaming = {slot for step in steps if _streams(step) for slot in step.bodies[0].params}
    copied = {h for h in starts if h.taker in streaming or slots[h.taker].nbytes >= LARGE_BYTES}
    while True:
        rest = [h for h in handovers if h not in copied]
        unclean = {slot for h in rest if not h.is_clean for slot in (h.giver, h.taker)}
        shared = _spread(borrowed | unclean, ((h.giver, h.taker) for h in rest))
        hopeless = {h for h in copied if h.taker in shared}
        if not hopeless:
            break
        copied -= hopeless
    carries = {h.taker for h in copied if h.giver in shared or not h.is_clean}
    owned = set(range(len(slots))) - shared
    return _copy_before_loops(body, carries, slots), owned


def _streams(step: Step) -> bool:
    """Whether large arrays pass through a loop. Were even a small carry made anew in each trip, it
    would settle between them, and leave gaps that a GPU's allocator cannot use.
    """
    moves = (x for x in step.body.steps if isinstance(x, Move)) if isinstance(step, Repeat) else ()
    return any(t.nbytes >= LARGE_BYTES for move in moves for t in move.transfers)


def _spread(slots: set[int], edges: Iterable[tuple[int, int]]) -> set[int]:
    """These slots, and all that the edges lead to from them."""
    following = defaultdict(list)
    for start, end in edges:
        following[start].append(end)
    return set(liveness.reachable(slots, following.__getitem__))


def _handovers(body: Body, spare: set[int]) -> Iterator[_Handover]:
    """`spare` are the outer slots that a branch's arm is the last to read."""
    mine, live = spare | body.own, set(body.results)
    for step in reversed(body.steps):
        dying = (step.reads - live) & mine if step.bodies else set()
        live |= step.reads
        for inner in step.bodies:
            inherited = set(dying if isinstance(step, Switch) else ())
            made = inherited | inner.own
            takers = inner.params if isinstance(step, Repeat) else step.outputs
            counts = Counter(inner.results)
            for result, taker in zip(inner.results, takers, strict=False):
                yield _Handover(result, taker, result in made and counts[result] == 1)
            yield from _handovers(inner, inherited)
        if isinstance(step, Repeat):
            counts = Counter([*step.inputs, *step.body.free])
            for first, last, carry in zip(
                step.inputs, step.outputs, step.body.params, strict=False
            ):
                yield _Handover(first, carry, first in dying and counts[first] == 1, True)
                yield _Handover(carry, last, True)


def _copy_before_loops(body: Body, carries: set[int], slots: list[Slot]) -> Body:
    steps: list[Step] = []
    for step in body.steps if carries else ():
        if isinstance(step, Repeat):
            inputs = list(step.inputs)
            for i, carry in enumerate(step.body.params):
                if carry in carries:
                    steps.append(_copy(inputs[i], slots, step.source))
                    (inputs[i],) = steps[-1].outputs
            step = step.replace(inputs=tuple(inputs))
        bodies = tuple(_copy_before_loops(inner, carries, slots) for inner in step.bodies)
        steps.append(step.replace(bodies=bodies))
    return body.having(steps) if carries else body


def _copy(slot: int, slots: list[Slot], source: Source) -> Move:
    held = slots[slot]
    slots.append(held)
    copy = Transfer(start=held.site, end=held.site, aval=held.aval, needed_at=source, copy=True)
    return Move(inputs=(slot,), outputs=(len(slots) - 1,), transfers=(copy,))


def with_fresh_results(body: Body, saved: range, slots: list[Slot], source: Source) -> Body:
    """Copy each result that may share memory with an argument, a constant or another result.

    That holds in a block too, where results stay in place: the user may donate or delete any.
    Those at the positions `saved` go only to a backward pass, and are left as they are.
    """
    steps, results = list(body.steps), list(body.results)
    checked = [i for i in range(len(results)) if i not in saved]
    for at, is_new in zip(checked, _are_new(body, [results[i] for i in checked]), strict=True):
        if not is_new:
            steps.append(_copy(results[at], slots, source))
            (results[at],) = steps[-1].outputs
    return body.replace(steps=tuple(steps), results=tuple(results))


def _are_new(body: Body, results: Sequence[int]) -> list[bool]:
    """For each result, whether its memory was allocated in this body, and for no earlier result."""
    buffers: dict[int, int] = {}
    for step in body.steps:
        if isinstance(step, Move):
            # Between CPU clients a move shares memory.
            pairs = zip(step.inputs, step.outputs, strict=True)
            buffers.update({new: buffers[old] for old, new in pairs if old in buffers})
            continue
        if runs_python(step):
            continue
        columns = [_are_new(inner, inner.results) for inner in step.bodies]
        if isinstance(step, Repeat) and step.length is None:
            columns.append([False] * len(step.outputs))  # After no trips, it gives its inputs.
        buffers.update({s: s for i, s in enumerate(step.outputs) if all(c[i] for c in columns)})
    claimed: set[int | None] = {None}
    verdicts = []
    for result in results:
        verdicts.append(buffers.get(result) not in claimed)
        claimed.add(buffers.get(result))
    return verdicts
