"""Large values that cost nothing so long as XLA sees both their making and their use.

    (values[:, :, None] - grid) ** 2        # 2,000 times the size of `values`
    .sum((0, 1))                            # XLA fuses all this, and never stores the square

A kernel that took in the first line but not the second would have to store it.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Protocol, TypeVar

from devplace._compat.types import Aval, Eqn
from devplace._core import avals, operations


class _Value(Hashable, Protocol):
    @property
    def aval(self) -> Aval: ...


class _Step(Hashable, Protocol):
    @property
    def eqn(self) -> Eqn: ...
    @property
    def inputs(self) -> Sequence[_Value]: ...
    @property
    def outputs(self) -> Sequence[_Value]: ...


S = TypeVar("S", bound=_Step)


def left_to_xla(taken: Sequence[S], readers: Callable[[S], Iterable[object]]) -> set[S]:
    """Of some steps in order, the light ones that would hand XLA more than they grew from."""
    source: dict[_Value, int] = {}
    inflated = []
    for step in taken:
        size = max((avals.size(value.aval) for value in step.outputs), default=0)
        origin = max((source.get(value, 0) for value in step.inputs), default=0)
        row = operations.of(step.eqn.primitive.name)
        is_light = row.is_light and row.kind is not operations.Kind.BRANCH
        source.update(dict.fromkeys(step.outputs, origin if is_light else size))
        if is_light and size > origin:
            inflated.append(step)
    kept: set[object] = set(taken)
    for step in reversed(inflated):
        if not kept.issuperset(readers(step)):
            kept.remove(step)
    return {step for step in inflated if step not in kept}
