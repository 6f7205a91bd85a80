"""Rough flop counts. They only decide what is worth a thread, so an order of magnitude will do."""

import math

from devplace._compat.types import Eqn
from devplace._core import avals

HEAVY = 1e7
"""The cost from which work is worth running beside other work: about a millisecond on a CPU."""

DECOMPOSITIONS = frozenset(
    "cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd"
    " triangular_solve tridiagonal tridiagonal_solve".split()
)


def of_operation(eqn: Eqn) -> float:
    """The cost of an equation that holds no other."""
    name = eqn.primitive.name
    written = float(sum(avals.size(v.aval) for v in eqn.outvars))
    if not eqn.invars:
        return written
    first = eqn.invars[0].aval
    shape = [n if isinstance(n, int) else 1 for n in getattr(first, "shape", ())]
    if name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        return 2 * written * math.prod(shape[d] for d in contracted)
    if name == "conv_general_dilated":
        return 2 * written * math.sqrt(avals.size(eqn.invars[1].aval))
    if name in DECOMPOSITIONS:
        return max(written, avals.size(first)) * (10 * min(shape[-2:]) + 100)
    if name in ("sort", "fft"):
        return 10 * written * math.log2(written + 2)
    return max(written, avals.size(first)) if name.startswith(("reduce", "arg")) else written


def of_loop(body: float, trips: object) -> float:
    """The cost of a loop. One whose length is unknown counts as heavy."""
    return trips * (body + 100) if isinstance(trips, int) else max(body, HEAVY)
