"""Rough flop counts. They only decide what is worth a thread, so an order of magnitude will do."""

from devplace._compat.types import Eqn
from devplace._core import operations

HEAVY = 1e7
"""The cost from which work is worth running beside other work: about a millisecond on a CPU."""

FLOPS_PER_BYTE = 100
"""About what a CPU computes while one byte goes to an accelerator and back."""


def of_operation(eqn: Eqn) -> float:
    """The cost of an equation that holds no other."""
    return operations.of(eqn.primitive.name).flops(eqn)


def of_loop(body: float, trips: object) -> float:
    """The cost of a loop. One whose length is unknown counts as heavy."""
    return trips * (body + 100) if isinstance(trips, int) else max(body, HEAVY)
