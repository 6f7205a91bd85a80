"""What a GPU's allocator holds beyond the arrays themselves, so that a peak is true of it.

XLA gives a request the smallest hole in its pool that fits, and gives it the whole hole unless that
is twice the size. Arrays that keep coming and going leave such holes:

    | layer 1, 4 MB | layer 2 |    ->    | an activation of 3 MB, which holds all 4 | layer 2 |

Which hole an array gets depends on when XLA's threads let go of others, so it cannot be foreseen.
These are allowances for the worst case. Holes that other code has left are not counted.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

from devplace._compat.types import Device, Eqn
from devplace._core import avals, operations, survey
from devplace._split.cut.steps import Segment
from devplace._split.graph import Op
from devplace._split.walks import walk

_ALIGNMENT = 256
_MOST_WASTED = 2**27
"""A hole is always split if that leaves so many bytes."""
_TAKE_SCRATCH = operations.DECOMPOSITIONS | {"fft"}


class Allocator:
    """A CPU's, which holds what it is asked for."""

    def held(self, nbytes: int, stays: bool) -> int:
        """For an array. One that `stays` is made by the call, and neither arrives nor leaves."""
        return nbytes

    def at_risk(self, nbytes: int) -> int:
        """The most by which a hole can be larger than an array that takes all of it."""
        return 0

    def gaps(self, at_risk: int) -> int:
        """For the arrays that are passing through at some moment, given their sum of that."""
        return 0

    def scratch(self, segment: Segment, temporaries: int) -> int:
        """For a launch, given the temporaries that XLA's compiler reports."""
        return temporaries


class _Pool(Allocator):
    def __init__(self, moved: Iterable[int], made: Iterable[int]) -> None:
        sizes = sorted(map(_aligned, moved), reverse=True)
        self._largest = sizes[2] if len(sizes) > 2 else 0  # Of those that keep coming and going.
        self._holes = {size for size in sizes if 16 * size > self._largest > 0}
        others = [n for n, times in Counter(map(_aligned, made)).items() if times > 2]
        rivals = {size for size in others if 2 * size > self._largest > 0}
        self._is_mixed = len(self._holes | rivals) > 1
        self._largest = max(self._largest, min(max(rivals, default=0), _MOST_WASTED))

    def at_risk(self, nbytes: int) -> int:
        return min(_aligned(nbytes), _MOST_WASTED)

    def gaps(self, at_risk: int) -> int:
        # Arrays of one size fit each other's holes, but for small arrays that settle between them.
        return max(self._largest, at_risk - (0 if self._is_mixed else self._largest))

    def held(self, nbytes: int, stays: bool) -> int:
        size = _aligned(nbytes)
        if not (stays and size):
            return size
        # It shares out a hole, or a few that have merged, with others of its size.
        lost = (
            hole % size // (hole // size) if hole > size else -size % hole for hole in self._holes
        )
        return size + min(max(lost, default=0), _MOST_WASTED)

    def scratch(self, segment: Segment, temporaries: int) -> int:
        lost = min(temporaries, self._largest, _MOST_WASTED) if self._is_mixed else 0
        return _aligned(temporaries) + lost + _of_libraries(segment)


def of(device: Device, moved: Iterable[int], made: Iterable[int]) -> Allocator:
    """A device's allocator, in a call that moves arrays of some sizes there, and makes others."""
    return Allocator() if device.device_kind == "cpu" else _Pool(moved, made)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def _of_libraries(segment: Segment) -> int:
    """cuSOLVER and cuFFT take scratch as they run, of which XLA's compiler knows nothing.

    They choose how much. It is allowed to be twice a call's operands and results.
    """
    if segment.primitives.isdisjoint(_TAKE_SCRATCH):
        return 0
    eqns = (e for node in walk(segment.nodes) if isinstance(node, Op) for e in _calls(node.eqn))
    sizes = (sum(_aligned(avals.nbytes(v.aval)) for v in (*e.invars, *e.outvars)) for e in eqns)
    return 2 * max(sizes, default=0)


def _calls(eqn: Eqn) -> Iterator[Eqn]:
    if eqn.primitive.name in _TAKE_SCRATCH:
        yield eqn
    for body in survey.bodies(eqn):
        yield from (call for inner in body.eqns for call in _calls(inner))
