"""JAX's decompositions as a kernel does them, and the sizes up to which that beats LAPACK.

    svd f32[4096,7,64]      a kernel
    svd f32[4096,200,200]   LAPACK: a block of such matrices does not stay in the cache

`benchmarks/kernels.py limits` measures both ways on either side of each limit.
"""

import math
from collections.abc import Callable, Sequence

from devplace._compat.types import Eqn, Params
from devplace._kernels import elimination, householder, jacobi
from devplace._kernels.matrix import Array, stored

LONGEST_SIDE = {
    "svd": (32, 24, 16),
    "eigh": (32, 16, 16),
    "qr": (32, 32, 32),
    "lu": (32, 32, 32),
    "cholesky": (32, 32, 32),
    "triangular_solve": (32, 32, 32),
}
"""The most that a matrix's shorter side may be, for numbers of 4, 8 and 16 bytes."""

_MOST_ENTRIES = 4096

Results = Sequence[Array | None]
Algorithm = Callable[..., Results]
"""Takes an equation's parameters, which of its results are needed, and its operands."""

ALGORITHMS: dict[str, Algorithm] = {}


def is_plain(eqn: Eqn) -> bool:
    """Whether it has no option that only LAPACK has. An explicit `algorithm=` asks for LAPACK's."""
    chosen = (eqn.params.get(name) for name in ("algorithm", "subset_by_index", "pivoting"))
    return not any(x is not None and x is not False for x in chosen)


def batch_rank(eqn: Eqn) -> int:
    """How many of the leading axes are the batch's."""
    return max(v.aval.ndim for v in eqn.invars) - 2


def is_small(eqn: Eqn) -> bool:
    """Whether its matrices are of a size at which a kernel wins."""
    matrix, rank = eqn.invars[0].aval, batch_rank(eqn)
    longest = LONGEST_SIDE[eqn.primitive.name][matrix.dtype.itemsize // 8]
    entries = max(math.prod(v.aval.shape[rank:]) for v in (*eqn.invars, *eqn.outvars))
    return min(matrix.shape[rank:]) <= longest and entries <= _MOST_ENTRIES


def write(name: str, params: Params, needed: Sequence[bool], operands: Sequence[Array]) -> Results:
    """The results for one matrix. The operands have batch axes of length 1, and they have none."""
    rank = max(len(a.shape) for a in operands) - 2
    return ALGORITHMS[name](params, needed, *(a.reshape(a.shape[rank:]) for a in operands))


def _algorithm(name: str) -> Callable[[Algorithm], None]:
    return lambda algorithm: ALGORITHMS.update({name: algorithm})


@_algorithm("svd")
def _(params: Params, needed: Sequence[bool], a: Array) -> Results:
    return jacobi.svd(a, params["full_matrices"], any(needed[1:]))


@_algorithm("eigh")
def _(params: Params, needed: Sequence[bool], a: Array) -> Results:
    return jacobi.eigh(a, params["lower"], needed[0])


@_algorithm("qr")
def _(params: Params, needed: Sequence[bool], a: Array) -> Results:
    return householder.qr(a, params["full_matrices"], needed[0])


@_algorithm("lu")
def _(params: Params, needed: Sequence[bool], a: Array) -> Results:
    return elimination.lu(a)


@_algorithm("cholesky")
def _(params: Params, needed: Sequence[bool], a: Array) -> Results:
    return [elimination.cholesky(a)]


@_algorithm("triangular_solve")
def _(params: Params, needed: Sequence[bool], a: Array, b: Array) -> Results:
    lower, a = params["lower"], stored(a) if a.computes else a
    a = a.conj() if params["conjugate_a"] else a
    # `x @ a = b` is `a.T @ x.T = b.T`.
    if params["transpose_a"] == params["left_side"]:
        a, lower = a.T, not lower
    if params["left_side"]:
        return [elimination.solve_triangular(a, b, lower, params["unit_diagonal"])]
    return [elimination.solve_triangular(a, b.T, lower, params["unit_diagonal"]).T]
