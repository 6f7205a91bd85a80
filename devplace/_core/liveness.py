"""The peak memory of a sequence of operations, from the sizes of what they read and write."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

V = TypeVar("V", bound=Hashable)


class Use(NamedTuple, Generic[V]):
    """One operation."""

    reads: Iterable[V]
    writes: Iterable[V]
    scratch: int = 0
    """The bytes that it needs only while it runs."""


def held(uses: Sequence[Use[V]], size: Callable[[V], int], kept: Iterable[V] = ()) -> list[int]:
    """The bytes held during each operation. A value is freed after its last read, unless `kept`."""
    last_read = {v: i for i, use in enumerate(uses) for v in use.reads}
    last_read.update(dict.fromkeys(kept, len(uses)))
    freed, live, found = Counter[int](), 0, []
    for i, use in enumerate(uses):
        for value in use.writes:
            live += size(value)
            freed[last_read.get(value, i)] += size(value)
        found.append(live + use.scratch)
        live -= freed[i]
    return found
