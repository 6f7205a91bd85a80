"""Who owns which buffer: free each at its last use, donate what is safe, copy what would alias."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Collection, Sequence

from devplace._core.errors import Source
from devplace._split.graph import Value
from devplace._split.steps import (
    Body,
    Call,
    Free,
    Move,
    Repeat,
    Run,
    Slot,
    Step,
    Switch,
    Transfer,
    walk,
)


def with_fresh_results(
    body: Body, fresh: Sequence[bool], slots: list[Slot], source: Source
) -> Body:
    """Copy each result that must be `fresh` but may share memory with an input or a result."""
    steps, results = list(body.steps), list(body.results)
    checked = [i for i, is_fresh in enumerate(fresh) if is_fresh]
    for at, is_new in zip(checked, _are_new(body, [results[i] for i in checked]), strict=True):
        if not is_new:
            slot = slots[results[at]]
            copy = Transfer(
                start=slot.site,
                end=slot.site,
                aval=slot.value.aval,
                needed_at=source,
                copy=True,
            )
            steps.append(Move(inputs=(results[at],), outputs=(len(slots),), transfers=(copy,)))
            results[at] = len(slots)
            slots.append(slot)
    return dataclasses.replace(body, steps=tuple(steps), results=tuple(results))


def _are_new(body: Body, results: Sequence[int]) -> list[bool]:
    """For each result, whether its memory was allocated in this body, and for no earlier result."""
    buffers: dict[int, int] = {}
    for step in body.steps:
        if isinstance(step, Move):
            # Between CPU clients a move shares memory.
            pairs = zip(step.inputs, step.outputs, strict=True)
            buffers.update({new: buffers[old] for old, new in pairs if old in buffers})
            continue
        if isinstance(step, Call):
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


def with_lifetimes(body: Body, donatable: Collection[int] | None) -> Body:
    """Add `Free` steps and donations. `donatable` are the user's; with None nothing is donated."""
    steps = list(walk(body.steps))
    # A slot that is handed on as it is, instead of being read by a segment, has an alias.
    handed_on = Counter(body.results)
    for step in steps:
        handed_on.update(slot for inner in step.bodies for slot in inner.results)
        if isinstance(step, Move | Call | Repeat):
            handed_on.update(step.inputs)
    computed = {slot for step in steps if isinstance(step, Run) for slot in step.outputs}
    owned = computed | set(donatable or ())
    readers = Counter(slot for step in steps for slot in step.inputs)

    def own_carries(body: Body) -> None:
        local = {slot for step in body.steps for slot in step.outputs} & computed
        for step in body.steps:
            if isinstance(step, Repeat):
                inside = {slot for s in step.body.steps for slot in s.outputs} & computed
                for init, carry, result in zip(
                    step.inputs, step.body.params, step.body.results, strict=False
                ):
                    alone = handed_on[init] == readers[init] == handed_on[result] == 1
                    if alone and init in local and result in inside:
                        owned.add(carry)
            for inner in step.bodies:
                own_carries(inner)

    own_carries(body)
    return _release(body, set() if donatable is None else owned - set(handed_on))


def _release(body: Body, owned: set[int]) -> Body:
    local = {*body.params, *(slot for step in body.steps for slot in step.outputs)}
    live, backwards = set(body.results), list[Step]()
    for step in reversed(_batch_moves(body.steps)):
        dying = ((step.reads | set(step.outputs)) & local) - live
        live |= step.reads
        if dying:
            backwards.append(Free(slots=tuple(sorted(dying))))
        if isinstance(step, Run):
            step = dataclasses.replace(step, donated=_donations(step, dying & owned))
        elif isinstance(step, Repeat):
            step = dataclasses.replace(step, body=_release(step.body, owned))
        elif isinstance(step, Switch):
            step = dataclasses.replace(step, arms=tuple(_release(arm, owned) for arm in step.arms))
        backwards.append(step)
    return dataclasses.replace(body, steps=tuple(reversed(backwards)))


def _batch_moves(steps: Sequence[Step]) -> list[Step]:
    """Join neighbouring moves along one route, so that their copies to the host run together."""
    batched: list[Step] = []

    def route(step: Step) -> object:
        t = step.transfers[0] if isinstance(step, Move) else None
        return t and (t.start, t.end, t.copy)

    for shared, run in itertools.groupby(steps, route):
        if shared is None:
            batched += run
        else:
            moves = [step for step in run if isinstance(step, Move)]
            batched.append(
                Move(
                    inputs=tuple(slot for m in moves for slot in m.inputs),
                    outputs=tuple(slot for m in moves for slot in m.outputs),
                    transfers=tuple(t for m in moves for t in m.transfers),
                )
            )
    return batched


def _donations(step: Run, spare: Collection[int]) -> tuple[int, ...]:
    """The spare inputs for which there is an output of the same shape and dtype."""

    def kind(value: Value) -> object:
        return getattr(value.aval, "shape", None), getattr(value.aval, "dtype", None)

    wanted, donated = Counter(map(kind, step.segment.outputs)), []
    for i, (slot, value) in enumerate(zip(step.inputs, step.segment.inputs, strict=True)):
        if slot in spare and wanted[kind(value)] and value.nbytes:
            wanted[kind(value)] -= 1
            donated.append(i)
    return tuple(donated)
