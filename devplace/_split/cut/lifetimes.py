"""Free each array after its last use, and let a segment overwrite those that it owns.

y = segment(x)         y = segment(x)     # It overwrites x, if nothing else can see that.
z = move(y)      ->    free x
                       z = move(y); free y
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from devplace._core import avals
from devplace._split.cut.steps import Body, Free, Move, Run, Step, Switch
from devplace._split.graph import Value


def with_lifetimes(body: Body, owned: Collection[int] = (), spare: Collection[int] = ()) -> Body:
    """Add `Free` steps and donations. `spare` are outer slots that a branch's arm may use up."""
    local, live, backwards = body.own, set(body.results), list[Step]()
    for step in reversed([*_batch_moves(body.steps)]):
        dying = (step.reads | set(step.outputs)) - live
        usable = {slot for slot in dying if slot in owned and (slot in local or slot in spare)}
        live |= step.reads
        if dying & local:
            backwards.append(Free(slots=tuple(sorted(dying & local))))
        if isinstance(step, Run):
            step = step.replace(donated=_donations(step, usable))
        elif step.bodies:
            outer = usable if isinstance(step, Switch) else ()
            step = step.replace(bodies=tuple(with_lifetimes(b, owned, outer) for b in step.bodies))
        backwards.append(step)
    return body.having(reversed(backwards))


def _batch_moves(steps: Sequence[Step]) -> Iterator[Step]:
    """Join neighbouring moves along one route, so that their copies to the host run together."""

    def route(step: Step) -> object:
        t = step.transfers[0] if isinstance(step, Move) else None
        return (t.start, t.end, t.copy) if t and (t.copy or t.start != t.end) else step

    for _, (first, *rest) in itertools.groupby(steps, route):
        fields = ("inputs", "outputs", "transfers") if rest else ()
        parts = {name: [getattr(step, name) for step in (first, *rest)] for name in fields}
        yield first.replace(**{name: (*itertools.chain(*xs),) for name, xs in parts.items()})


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
