"""The cheapest values to keep, when others can be computed again from them.

A backward pass may need both `y = tanh(x)` and `1 - y`. Keeping `y` alone is enough. In general
this is a minimum cut between what cannot be computed again and what is needed.
"""

from collections.abc import Callable, Collection, Hashable, Iterable
from typing import TypeVar

V = TypeVar("V", bound=Hashable)

_UNCUTTABLE = 2**30
"""SciPy's capacities have 32 bits, so prices are scaled to add up to less than this."""


def cheapest(
    needed: Collection[V],
    operands: Callable[[V], Iterable[V] | None],
    price: Callable[[V], int],
) -> set[V]:
    """The set of least price from which the `needed` values can be had.

    `operands(v)` gives what `v` is computed from, or None if it must not be computed again. Of
    equally cheap sets, this is the one that leaves the least to compute.
    """
    from scipy import sparse

    # Each value is an edge from vertex 2i to 2i + 1, whose capacity is its price.
    source, sink = 0, 1
    values = list(dict.fromkeys(needed))
    vertex = {v: 2 * i for i, v in enumerate(values, 1)}
    edges = {(vertex[v] + 1, sink): _UNCUTTABLE for v in values}
    for value in values:  # The list grows meanwhile.
        found = operands(value)
        if found is None:
            edges[source, vertex[value]] = _UNCUTTABLE
        for operand in found or ():
            if operand not in vertex:
                values.append(operand)
                vertex[operand] = 2 * len(values)
            edges[vertex[operand] + 1, vertex[value]] = _UNCUTTABLE
    if not values:
        return set()
    unit = 1 + 2 * sum(map(price, values)) // _UNCUTTABLE
    edges |= {(vertex[v], vertex[v] + 1): -(-price(v) // unit) for v in values}

    size, ends = 2 * len(values) + 2, tuple(zip(*edges, strict=True))
    capacity = sparse.csr_array(([*edges.values()], ends), shape=(size, size), dtype="int32")
    spare = (capacity - sparse.csgraph.maximum_flow(capacity, source, sink).flow) > 0
    late = set(sparse.csgraph.breadth_first_order(spare.T, sink, return_predecessors=False))
    return {v for v in values if vertex[v] + 1 in late and vertex[v] not in late}
