"""Free each array after its last use, and let a segment overwrite those that it owns.

y = segment(x)         y = segment(x)     # It overwrites x, if nothing else can see that.
z = move(y)      ->    free x
                       z = move(y); free y
"""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Collection, Sequence

from devplace._core import avals
from devplace._split.cut.steps import Body, Free, Move, Repeat, Run, Step, Switch
from devplace._split.graph import Value


def with_lifetimes(body: Body, owned: Collection[int] = (), spare: Collection[int] = ()) -> Body:
    """Add `Free` steps and donations. `spare` are outer slots that a branch's arm may use up."""
    local = {*body.params, *(slot for step in body.steps for slot in step.outputs)}
    live, backwards = set(body.results), list[Step]()
    for step in reversed(_batch_moves(body.steps)):
        dying = (step.reads | set(step.outputs)) - live
        usable = {slot for slot in dying if slot in owned and (slot in local or slot in spare)}
        live |= step.reads
        if dying & local:
            backwards.append(Free(slots=tuple(sorted(dying & local))))
        if isinstance(step, Run):
            step = dataclasses.replace(step, donated=_donations(step, usable))
        elif isinstance(step, Repeat):
            step = dataclasses.replace(step, body=with_lifetimes(step.body, owned))
        elif isinstance(step, Switch):
            arms = tuple(with_lifetimes(arm, owned, usable) for arm in step.arms)
            step = dataclasses.replace(step, arms=arms)
        backwards.append(step)
    return dataclasses.replace(body, steps=tuple(reversed(backwards)))


def _batch_moves(steps: Sequence[Step]) -> list[Step]:
    """Join neighbouring moves along one route, so that their copies to the host run together."""
    batched: list[Step] = []

    def route(step: Step) -> object:
        t = step.transfers[0] if isinstance(step, Move) else None
        return t and (step if t.start == t.end and not t.copy else (t.start, t.end, t.copy))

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
    """The spare inputs for which there is an output of the same shape and dtype.

    XLA may give a donated buffer to any output of its size, and aborts if that one is in another
    kind of memory. So an input is kept if there is such an output.
    """

    def kind(value: Value) -> object:
        return getattr(value.aval, "shape", None), getattr(value.aval, "dtype", None)

    outputs = step.segment.outputs
    memories = {(v.nbytes, avals.is_offloaded(v.aval)) for v in outputs}
    wanted, donated = Counter(map(kind, outputs)), []
    # The call's arguments have the first slots. They go first, since the caller would otherwise
    # hold them until the call ends.
    for i, slot in sorted(enumerate(step.inputs), key=lambda pair: pair[1]):
        value = step.segment.inputs[i]
        is_safe = (value.nbytes, not avals.is_offloaded(value.aval)) not in memories
        if slot in spare and wanted[kind(value)] and value.nbytes and is_safe:
            wanted[kind(value)] -= 1
            donated.append(i)
    return tuple(sorted(donated))
