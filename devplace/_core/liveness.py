"""Which values a program needs, and how much memory they hold at once.

reachable([z], operands_of)                           # {x, y, z}, if z is made from y from x
held([Use([x], [y]), Use([y], [z])], size, kept=[z])  # [size(y), size(y) + size(z)]
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

V = TypeVar("V", bound=Hashable)


class Use(NamedTuple, Generic[V]):
    """One operation."""

    reads: list[V]
    writes: list[V]
    scratch: int = 0
    """The bytes that it needs only while it runs."""


def held(uses: Sequence[Use[V]], size: Callable[[V], int], kept: Iterable[V] = ()) -> list[int]:
    """The bytes held during each operation. A value is freed after its last read, unless `kept`."""
    last_read = {v: i for i, use in enumerate(uses) for v in use.reads}
    last_read.update(dict.fromkeys(kept, len(uses)))
    freed, live, found = [0] * (len(uses) + 1), 0, []
    for i, use in enumerate(uses):
        for value in use.writes:
            live += (nbytes := size(value))
            freed[last_read.get(value, i)] += nbytes
        found.append(live + use.scratch)
        live -= freed[i]
    return found


def reachable(start: Iterable[V], following: Callable[[V], Iterable[V]]) -> dict[V, None]:
    """Some things, and all that `following` leads to from them, in the order of their discovery."""
    found = dict.fromkeys(start)
    todo = [*found]
    while todo:
        for item in following(todo.pop()):
            if item not in found:
                found[item] = None
                todo.append(item)
    return found


def chains(steps: Iterable[tuple[Sequence[V], Iterable[V]]], longest: int) -> set[V]:
    """Of some steps in order, each with its reads and writes, the results of short runs of them.

    What is computed again needs all of its operands at hand at once, so long runs are broken up. A
    step that reads nothing makes a constant, and does not count.
    """
    length: dict[V, int] = {}
    for reads, writes in steps:
        chain = max((1 + length.get(value, 0) for value in reads), default=0)
        if chain <= longest:
            length.update(dict.fromkeys(writes, chain))
    return set(length)
