"""Rough flop counts. They only decide what is worth a thread, so an order of magnitude will do."""

import math

from devplace._compat import lowering
from devplace._compat.types import Eqn
from devplace._core import operations

HEAVY = 1e7
"""The cost from which work is worth running beside other work: about a millisecond on a CPU."""

FLOPS_PER_BYTE = 100
"""About what a CPU computes while one byte goes to an accelerator and back."""

_EACH_SLICE = HEAVY / 25
"""What launching one slice costs."""

_WORTH_SLICING = (20 if lowering.THREADS_BATCHES_WELL else 4) * HEAVY
"""The cost from which a batch is sliced. Where JAX threads it anyway, slices gain only by the work
around it, and in a light batch launching them costs more than that."""


def of_operation(eqn: Eqn) -> float:
    """The cost of an equation that holds no other."""
    return operations.of(eqn.primitive.name).flops(eqn)


def of_loop(body: float, trips: object) -> float:
    """The cost of a loop. One whose length is unknown counts as heavy."""
    return trips * (body + 100) if isinstance(trips, int) else max(body, HEAVY)


def batch_axis(eqn: Eqn) -> int | None:
    """The longest batch axis in the results of a decomposition, if there is one."""
    shape = eqn.outvars[0].aval.shape
    return max(range(eqn.invars[0].aval.ndim - 2), key=shape.__getitem__, default=None)


def slices_of(eqn: Eqn, cost: float) -> int:
    """Into how many slices a CPU should cut an equation, in order to use all of its cores.

    A batch of products is no reason to, since XLA shares it out to its own threads.
    """
    name = eqn.primitive.name
    if name not in operations.DECOMPOSITIONS or cost < _WORTH_SLICING:
        return 1
    shape = eqn.invars[0].aval.shape
    axis = batch_axis(eqn) if all(isinstance(n, int) for n in shape) else None
    if axis is None:
        return 1
    rows, side = eqn.outvars[0].aval.shape[axis], min(shape[-2:])
    # BLAS has threads of its own for a few large matrices. For the tiniest, threads only queue for
    # the lock in its allocator.
    direct_pays = side >= 32 and not lowering.THREADS_BATCHES_WELL
    pays = rows >= side / 32 and (operations.of(name).iterative or direct_pays)
    return slice_count(cost, rows) if pays else 1


def slice_count(cost: float, rows: int) -> int:
    """The count that would be fastest on unlimited cores, where only Python's part is serial."""
    return min(rows, 2 ** round(math.log2(max(cost / _EACH_SLICE, 1)) / 2)) if cost >= HEAVY else 1
