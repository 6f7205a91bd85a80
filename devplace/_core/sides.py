"""Which operations run on the CPU, given what each takes on either side: a minimum cut.

An array costs its seconds once if it is used on both sides. Here neither operation gains enough to
pay for the array that they both read, but together they do. The first stands for the caller:

    away([(0, inf), (5, 1), (5, 1)], [Array(users=(0, 1, 2), seconds=6)])    # [False, True, True]

The planner asks this with priced times, and `autoplace` with measured ones.
"""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

Edges = Mapping[tuple[Hashable, Hashable], float | None]
"""The price of cutting each edge. None is for one that must not be cut, and infinity for one that
is a last resort."""

SOURCE, SINK = object(), object()
_UNCUTTABLE = 2**30
"""SciPy's capacities have 32 bits, so prices are scaled to add up to less than this."""


class Array(NamedTuple):
    users: Collection[int]
    """The positions of the operations that make it or read it."""
    seconds: float
    """For crossing between home and the CPU."""


def away(seconds: Sequence[tuple[float, float]], arrays: Iterable[Array]) -> list[bool]:
    """Whether each operation runs on the CPU, given its seconds at home and there.

    The sum of all seconds is the least that it can be. On a tie, work stays home.
    """
    edges: dict[tuple[Hashable, Hashable], float | None] = {}
    for i, (at_home, on_cpu) in enumerate(seconds):
        if at_home != on_cpu:
            edges[(SOURCE, i) if at_home < on_cpu else (i, SINK)] = abs(at_home - on_cpu)
    # A user at home draws an array's first vertex there, and one on the CPU its second.
    for k, (users, price) in enumerate(arrays):
        edges[("first", k), ("second", k)] = price
        for i in users:
            edges[i, ("first", k)] = edges[("second", k), i] = None
    found = sink_side(edges)
    return [i in found for i in range(len(seconds))]


def sink_side(edges: Edges) -> set[Hashable]:
    """The smallest side of a minimum cut that has `SINK` in it, and not `SOURCE`."""
    from scipy import sparse

    if not edges:
        return {SINK}
    prices = [price for price in edges.values() if price is not None]
    dearest = 3 * sum(filter(math.isfinite, prices)) or 1  # One last resort outweighs all else.
    scale = _UNCUTTABLE / 2 / (sum(min(price, dearest) for price in prices) or 1)
    capacities = [
        _UNCUTTABLE if price is None else math.ceil(min(price, dearest) * scale)
        for price in edges.values()
    ]
    numbers: dict[Hashable, int] = {SOURCE: 0, SINK: 1}
    pairs = [[numbers.setdefault(end, len(numbers)) for end in edge] for edge in edges]
    ends, shape = tuple(zip(*pairs, strict=True)), (len(numbers), len(numbers))
    capacity = sparse.csr_array((capacities, ends), shape=shape, dtype="int32")
    spare = (capacity - sparse.csgraph.maximum_flow(capacity, 0, 1).flow) > 0
    side = set(sparse.csgraph.breadth_first_order(spare.T, 1, return_predecessors=False))
    return {vertex for vertex, number in numbers.items() if number in side}
