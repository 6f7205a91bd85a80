"""The SVD and the Hermitian eigenproblem: which method a matrix gets, and its vectors' signs.

    3 x 3       Jacobi's method, in registers
    64 x 64     a reduction to two diagonals, and the QR iteration on those
    2000 x 3    a QR decomposition, and then the SVD of its 3 x 3 R

The sign that a method leaves on a vector can flip with the last bit of the input. So each vector
is turned until a weighted sum of it is positive, and a decomposition that is computed again agrees
with the first.
"""

import numpy as np

from devplace._kernels import bands, jacobi, permutations, reductions, thin
from devplace._kernels.code import Whole, loop
from devplace._kernels.matrix import Array, Dense, by_columns, identity, stored, workspace
from devplace._kernels.scaling import failure, finished, or_nan, scale_into, scaled
from devplace._kernels.tiles import inner_products, put, tiles
from devplace._kernels.vector import Number, Vector, constant, counter, real_type, sqrt, where

LARGEST_FOR_JACOBI = {"svd": 4, "eigh": 4}
"""The most columns with which Jacobi's method is the faster. It does more work but waits less."""


def _phases(v: Array) -> Array:
    """The weights are irregular, so that no vector that is likely to occur has the sum zero."""
    n, real = v.shape[0], real_type(v.dtype)
    weights = stored(Array((n,), real, lambda i: sqrt(counter(i).cast("sitofp", real) + np.pi / 4)))
    phases = Dense((n,), v.dtype)
    for columns in tiles(0, n, v.dtype, may_overlap=True):
        put(phases, columns, inner_products(weights, v, columns))
    for j in loop(n):
        length = sqrt(phases[j].squared())
        phases[j] = where(length > 0, phases[j].conj() / length, 1)
    return phases


def _turned(a: Array, phases: Array, failed: Vector) -> Array:
    """Each column times its phase. Further columns, as of a full U, are left as they are."""
    n = phases.shape[0]
    if a.shape[1] > n:
        given, phases = phases, stored(Array(a.shape[1:], a.dtype, lambda _: constant(1, a.dtype)))
        for j in loop(n):
            phases[j] = given[j]
    return Array(a.shape, a.dtype, lambda i, j: or_nan(a[i, j] * phases[j], failed), computes=True)


def _ones(like: Array) -> Array:
    return Array(like.shape, like.dtype, lambda _: constant(1, like.dtype))


def _eigh_by_qr(a: Array, size: Vector, needs_vectors: bool) -> tuple[Array, Array | None, Vector]:
    band, q = reductions.tridiagonal(a)
    record = bands.Rotations(a.shape[0], size.dtype) if needs_vectors else None
    has_converged = bands.diagonalize_tridiagonal(band, size, record)
    ranks, v = permutations.ranks(band.d), None
    if record:
        v = workspace(a.shape, a.dtype)
        record.multiply(permutations.as_matrix(ranks, _ones(band.d)), v)
        q.apply(v)
    return permutations.moved(band.d, ranks), v, has_converged


def eigh(a: Array, lower: bool, needs_vectors: bool) -> tuple[Array | None, Array]:
    """The eigenvectors and rising eigenvalues of the matrix that one triangle of `a` defines."""
    given, work = a if lower else a.T.conj(), workspace(a.shape, a.dtype)

    def entry(i: Whole, j: Whole) -> Number:
        x = given[i, j]
        return where(counter(i).equals(counter(j)), x.real, x) if a.dtype.kind == "c" else x

    scale = scale_into(Array(a.shape, a.dtype, entry), work, lower_only=True)
    method = jacobi.eigh if a.shape[0] <= LARGEST_FOR_JACOBI["eigh"] else _eigh_by_qr
    values, v, has_converged = method(work, scale.size, needs_vectors)
    failed = failure(scale.is_finite & has_converged, a.dtype)
    return v and _turned(v, _phases(v), failed), finished(values, failed, scale.inverse)


def _svd_by_qr(a: Array, size: Vector, columns: int) -> jacobi.Svd:
    (m, n), real = a.shape, size.dtype
    band, q, p = reductions.bidiagonal(a)
    records = [bands.Rotations(n, real) for _ in range(2 if columns else 0)]
    has_converged = bands.diagonalize_bidiagonal(band, size, records)
    ranks = permutations.ranks(Array((n,), real, lambda i: -abs(band.d[i])))
    values = permutations.moved(Array((n,), real, lambda i: abs(band.d[i])), ranks)
    if not records:
        return values, None, has_converged
    u = by_columns(identity((m, columns), a.dtype)) if m > n else workspace((n, n), a.dtype)
    v = workspace((n, n), a.dtype)
    signs = stored(Array((n,), real, lambda i: where(band.d[i] < 0, constant(-1, real), 1)))
    records[0].multiply(permutations.as_matrix(ranks, signs), u)
    records[1].multiply(permutations.as_matrix(ranks, _ones(signs)), v)
    return values, (q.apply(u), p.apply(v).conj()), has_converged


def svd(
    a: Array, full_matrices: bool, needs_vectors: bool
) -> tuple[Array, Array | None, Array | None]:
    """The falling singular values, U, and the adjoint of V."""
    is_wide, (a, scale) = a.shape[0] < a.shape[1], scaled(a)
    a = a.T if is_wide else a
    m, n = a.shape
    is_thin = m >= thin.THIN * n and not (full_matrices and needs_vectors)
    panels = thin.Panels(a) if is_thin else None
    core = panels.r if panels else by_columns(a)

    method = jacobi.svd if n <= LARGEST_FOR_JACOBI["svd"] else _svd_by_qr
    columns = (m if full_matrices else n) if needs_vectors else 0
    values, vectors, has_converged = method(core, scale.size, columns)
    failed = failure(scale.is_finite & has_converged, a.dtype)
    values = finished(values, failed, scale.inverse)
    if vectors is None:
        return values, None, None
    phases = _phases(vectors[1])
    u, v = (_turned(x, phases, failed) for x in vectors)
    if panels:
        u = panels.q_times(u, by_rows=not is_wide)
    return (values, v.conj(), u.T) if is_wide else (values, u, v.T.conj())
