"""Finding the runs in a sequence, so that equal layers print as one.

runs("xababab")    # [Run(start=0, length=1, times=1), Run(start=1, length=2, times=3)]
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

_FEWEST_TIMES = 3
"""Folding a pair would save next to nothing."""
_LONGEST_BLOCK = 256


class Run(NamedTuple):
    """A block of `length` items that comes so many times in a row."""

    start: int
    length: int
    times: int

    @property
    def end(self) -> int:
        return self.start + self.length * self.times


def runs(items: Sequence[Hashable]) -> Iterator[Run]:
    """Runs that cover the sequence. Each is the longest at its start, with the shortest block."""
    numbers: dict[Hashable, int] = {}
    codes, start = [numbers.setdefault(item, len(numbers)) for item in items], 0
    while start < len(codes):
        best = Run(start, 1, 1)
        for length in range(1, min(_LONGEST_BLOCK, (len(codes) - start) // _FEWEST_TIMES) + 1):
            end = start + length
            while end < len(codes) and codes[end] == codes[end - length]:
                end += 1
            run = Run(start, length, (end - start) // length)
            if run.times >= _FEWEST_TIMES and run.end > best.end:
                best = run
        yield best
        start = best.end
