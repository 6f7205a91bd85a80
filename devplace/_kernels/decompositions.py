"""JAX's decompositions as a kernel does them, and the sizes up to which that beats LAPACK.

    svd f32[4096,7,64]      a kernel
    svd f32[4096,200,200]   LAPACK: a block of such matrices does not stay in the cache

`benchmarks/kernels.py limits` measures both ways on either side of each limit.
"""

import math
from collections.abc import Callable, Sequence

from devplace._compat.types import Eqn, Params
from devplace._kernels import eig, elimination, householder, reductions, schur, spectra
from devplace._kernels.matrix import Array, by_columns, stored

_DENSE = "svd eigh eig schur hessenberg householder_product qr lu cholesky triangular_solve"
LONGEST_SIDE = dict.fromkeys(_DENSE.split(), (128, 128, 96)) | {"tridiagonal_solve": (4096,) * 3}
"""The most that a matrix's shorter side may be, for numbers of 4, 8 and 16 bytes."""

MOST_ENTRIES = 128 * 128
"""The most numbers that an operand or a result may have for one matrix."""

THIN_SIDE = 32
"""With a shorter side of at most this, an `svd` may be of any length."""

_OPTIONS = "algorithm implementation perturb_singular pivoting sort_eig_vals subset_by_index"

Results = Sequence[Array | None]
Algorithm = Callable[..., Results]
"""Takes an equation's parameters, which of its results are needed, and its operands."""

ALGORITHMS: dict[str, Algorithm] = {}


def is_plain(eqn: Eqn) -> bool:
    """Whether it has no option that only LAPACK has. An explicit `algorithm=` asks for LAPACK's."""
    chosen = (eqn.params.get(name) for name in _OPTIONS.split())
    return not any(x is not None and x is not False for x in chosen)


def batch_rank(eqn: Eqn) -> int:
    """How many of the leading axes are the batch's."""
    return max(v.aval.ndim for v in eqn.invars) - 2


def is_small(eqn: Eqn) -> bool:
    """Whether its matrices are of a size at which a kernel wins."""
    name, matrix, rank = eqn.primitive.name, eqn.invars[0].aval, batch_rank(eqn)
    side = min(matrix.shape[rank:])
    entries = max(math.prod(v.aval.shape[rank:]) for v in (*eqn.invars, *eqn.outvars))
    if name == "svd" and side <= THIN_SIDE and entries == math.prod(matrix.shape[rank:]):
        return True
    return side <= LONGEST_SIDE[name][matrix.dtype.itemsize // 8] and entries <= MOST_ENTRIES


def write(name: str, params: Params, needed: Sequence[bool], operands: Sequence[Array]) -> Results:
    """The results for one matrix. The operands have batch axes of length 1, and they have none."""
    rank = max(len(a.shape) for a in operands) - 2
    return ALGORITHMS[name](params, needed, *(a.reshape(a.shape[rank:]) for a in operands))


def _algorithm(name: str) -> Callable[[Algorithm], None]:
    return lambda algorithm: ALGORITHMS.update({name: algorithm})


@_algorithm("svd")
def _(params: Params, needed: Sequence[bool], a: Array) -> Results:
    return spectra.svd(a, params["full_matrices"], any(needed[1:]))


@_algorithm("eigh")
def _(params: Params, needed: Sequence[bool], a: Array) -> Results:
    return spectra.eigh(a, params["lower"], needed[0])


@_algorithm("eig")
def _(params: Params, needed: Sequence[bool], a: Array) -> Results:
    has_left, has_right = params["compute_left_eigenvectors"], params["compute_right_eigenvectors"]
    values, left, right = eig.eig(a, has_left and needed[1], has_right and needed[-1])
    return [values, *[left] * has_left, *[right] * has_right]


@_algorithm("schur")
def _(params: Params, needed: Sequence[bool], a: Array) -> Results:
    return schur.schur(a)[: len(needed)]


@_algorithm("hessenberg")
def _(params: Params, needed: Sequence[bool], a: Array) -> Results:
    a = by_columns(a)
    return a, reductions.hessenberg(a)


@_algorithm("householder_product")
def _(params: Params, needed: Sequence[bool], a: Array, tau: Array) -> Results:
    return [householder.q_of(by_columns(a), tau, a.shape[1])]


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


@_algorithm("tridiagonal_solve")
def _(params: Params, needed: Sequence[bool], *operands: Array) -> Results:
    return [elimination.solve_tridiagonal(*operands)]
