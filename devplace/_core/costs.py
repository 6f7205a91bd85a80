"""Rough flop counts. They only decide what is worth a thread, so an order of magnitude will do."""

import math

from devplace._compat import lowering
from devplace._compat.types import Eqn
from devplace._core import avals

HEAVY = 1e7
"""The cost from which work is worth running beside other work: about a millisecond on a CPU."""

FLOPS_PER_BYTE = 100
"""About what a CPU computes while one byte goes to an accelerator and back."""

_EACH_SLICE = HEAVY / 25
"""What launching one slice costs."""

_WORTH_SLICING = (20 if lowering.THREADS_BATCHES_WELL else 4) * HEAVY
"""The cost from which a batch is sliced. Where JAX threads it anyway, slices gain only by the work
around it, and in a light batch launching them costs more than that."""

DECOMPOSITIONS = frozenset(
    "cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd"
    " triangular_solve tridiagonal tridiagonal_solve".split()
)


_ITERATIVE = frozenset({"eig", "eigh", "schur", "svd"})

ELEMENTWISE = frozenset(
    "abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj"
    " convert_element_type copy cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag"
    " integer_pow is_finite le log log1p logistic lt max min mul name ne neg not one_minus_square"
    " or pow real reduce_precision rem round rsqrt select_n sign sin sinh sqrt square stop_gradient"
    " sub tan tanh xor".split()
)
_FREE = frozenset({"broadcast_in_dim", "custom_jvp_call", "jit"})


def is_elementwise(primitives: frozenset[str]) -> bool:
    """Whether an operation, with all that it holds, is one that XLA would fuse into its reader."""
    return primitives - _FREE <= ELEMENTWISE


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
        each = 250 + 7 * min(shape[-2:]) if name in _ITERATIVE else 20 + 0.3 * min(shape[-2:])
        return max(avals.size(v.aval) for v in (*eqn.invars, *eqn.outvars)) * each
    if name in ("sort", "fft"):
        return 10 * written * math.log2(written + 2)
    return max(written, avals.size(first)) if name.startswith(("reduce", "arg")) else written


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
    if name not in DECOMPOSITIONS or cost < _WORTH_SLICING:
        return 1
    shape = eqn.invars[0].aval.shape
    axis = batch_axis(eqn) if all(isinstance(n, int) for n in shape) else None
    if axis is None:
        return 1
    rows, side = eqn.outvars[0].aval.shape[axis], min(shape[-2:])
    # BLAS has threads of its own for a few large matrices. For the tiniest, threads only queue for
    # the lock in its allocator.
    pays = rows >= side / 32 and (name in _ITERATIVE or side >= (32 if name == "cholesky" else 8))
    return slice_count(cost, rows) if pays else 1


def slice_count(cost: float, rows: int) -> int:
    """The count that would be fastest on unlimited cores, where only Python's part is serial."""
    return min(rows, 2 ** round(math.log2(max(cost / _EACH_SLICE, 1)) / 2)) if cost >= HEAVY else 1
