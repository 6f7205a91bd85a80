"""Reflections from both sides, which bring a matrix to the form that an iteration starts from.

    tridiagonal     bidiagonal      Hessenberg
    x x . .         x x . .         x x x x
    x x x .         . x x .         x x x x
    . x x x         . . x x         . x x x
    . . x x         . . . x         . . x x

As in `householder`, each reflection is kept in the space that it clears. The diagonals of the
first two forms are real, whatever the matrix is.
"""

from typing import NamedTuple

from devplace._kernels import householder
from devplace._kernels.code import Whole, loop
from devplace._kernels.matrix import Array, Dense, stored, total, zeros
from devplace._kernels.tiles import inner_products
from devplace._kernels.vector import Number, real_type


class Reflections(NamedTuple):
    """The unitary matrix that is their product."""

    columns: Array
    tau: Array
    skipped: int
    """How many of the first rows they leave alone."""

    def apply(self, b: Array) -> Array:
        """Overwrite `b` with the product."""
        (m, n), top = b.shape, self.skipped
        vectors = self.columns.part((m - top, self.tau.shape[0]), top)
        householder.multiply_by_q(vectors, self.tau, b.part((m - top, n), top))
        return b


class Band(NamedTuple):
    """A diagonal and the one next to it. That can be read at -1 and `n - 1` too, where it is 0."""

    d: Array
    e: Array


def _band(a: Array) -> Band:
    """That on and below the diagonal of a square matrix."""
    n, real = a.shape[0], real_type(a.dtype)
    d = stored(Array((n,), real, lambda i: a[i, i].real))
    e = stored(zeros((n + 1,), real)).view((n - 1,), lambda i: (i + 1,))
    for i in loop(n - 1):
        e[i] = a[i + 1, i].real
    return Band(d, e)


def tridiagonal(a: Array) -> tuple[Band, Reflections]:
    """T and Q with `a = Q @ T @ Q*`, for the Hermitian matrix that the lower triangle defines.

    A reflection `v` takes `v w* + w v*` from the matrix. That is put off until the next reflection
    is known, so that one pass both updates the matrix and multiplies it by the new `v`.
    """
    n = a.shape[0]
    tau, p = Dense((n - 1,), a.dtype), Dense((n,), a.dtype)
    v, w, new = (stored(zeros((n,), a.dtype)) for _ in range(3))

    def update(i: Whole, j: Whole, vj: Number, wj: Number) -> Number:
        a[i, j] = x = a[i, j] - v[i] * wj.conj() - w[i] * vj.conj()
        return x

    def update_and_multiply(j: Whole) -> None:
        vj, wj, factor = v[j], w[j], new[j]

        def term(i: Whole) -> Number:
            x = update(i, j, vj, wj)
            p[i] += x * factor
            return x.conj() * new[i]

        p[j] += update(j, j, vj, wj).real * factor + total(term, j + 1, n, a.dtype)

    for k in loop(n - 1):
        vk, wk = v[k], w[k]
        for i in loop(k, n):
            update(i, k, vk, wk)
        tau[k] = factor = householder.reflection(a.column(k), k + 1)
        for i in loop(k + 1, n):
            new[i], p[i] = a[i, k], 0
        new[k + 1] = 1
        for j in loop(k + 1, n):
            update_and_multiply(j)
        (overlap,) = inner_products(new, p.reshape((n, 1)), [0], k + 1)
        half = overlap.real * factor.squared() * 0.5
        for i in loop(k + 1, n):
            v[i], w[i] = new[i], p[i] * factor - new[i] * half
    update(n - 1, n - 1, v[n - 1], w[n - 1])
    return _band(a), Reflections(a, tau, 1)


def bidiagonal(a: Array) -> tuple[Band, Reflections, Reflections]:
    """B, Q and P with `a = Q @ B @ P.T`, for a matrix that is not wide. B is upper triangular."""
    n = a.shape[1]
    left, right = Dense((n,), a.dtype), Dense((n - 1,), a.dtype)
    for k in loop(n - 1):
        left[k] = householder.clear_column(a, k, k)
        right[k] = householder.clear_column(a.T, k, k + 1)
    left[n - 1] = householder.reflection(a.column(n - 1), n - 1)
    return _band(a.part((n, n)).T), Reflections(a, left, 0), Reflections(a.T, right, 1)


def hessenberg(a: Array, z: Array | None = None) -> Array:
    """Overwrite `a` with `Q* @ a @ Q`, and `z` with `z @ Q`. Gives the taus, as LAPACK has them."""
    n = a.shape[0]
    tau = Dense((n - 1,), a.dtype)
    for k in loop(n - 1):
        tau[k] = factor = householder.clear_column(a, k, k + 1)
        for b in (a, z) if z else (a,):
            householder.reflect(b.T, 0, a.column(k).conj(), factor, k + 1)
    return tau
