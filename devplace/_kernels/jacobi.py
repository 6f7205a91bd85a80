"""The SVD and the Hermitian eigenproblem of the tiniest matrices, by Jacobi's method.

Each step rotates two columns so that one off-diagonal entry vanishes, and a *sweep* does that for
every pair. The steps are the same for every matrix, and all of them are written out. A matrix that
has converged gets the rotation by zero, which changes nothing, until its neighbours have too.
"""

from collections.abc import Callable
from typing import NamedTuple

from devplace._kernels import code, householder
from devplace._kernels.code import loop
from devplace._kernels.matrix import Array, by_columns, identity, sort, stored
from devplace._kernels.scaling import epsilon
from devplace._kernels.tiles import inner_products, largest, rotate, sum_of_squares
from devplace._kernels.vector import BOOL, Number, Vector, constant, minimum, scales, sqrt, where

MOST_SWEEPS = 30
"""Convergence is quadratic, and takes 3 to 6 sweeps. Only rounding could go on for longer."""

Svd = tuple[Array, tuple[Array, Array] | None, Vector]
"""The falling singular values, U and V if they are wanted, and whether the method converged."""


class _Pair(NamedTuple):
    """The Hermitian matrix `[[alpha, gamma], [conj(gamma), beta]]`, and whether to rotate it."""

    alpha: Vector
    beta: Vector
    gamma: Number
    is_needed: Vector


def _rotation(pair: _Pair) -> tuple[Vector, Number, Vector]:
    """The cosine and sine that diagonalize a pair, and what they add to `beta`."""
    gap = where(pair.is_needed, (pair.beta - pair.alpha) * 0.5, 1)
    gamma = where(pair.is_needed, pair.gamma, 0)
    square = gamma.squared()
    adjacent = abs(gap) + sqrt(gap * gap + square)
    hypotenuse = sqrt(adjacent * adjacent + square)
    is_negative = gap < 0
    sine = gamma / where(is_negative, -hypotenuse, hypotenuse)
    return adjacent / hypotenuse, sine, square / where(is_negative, -adjacent, adjacent)


def _rounds(n: int) -> list[list[tuple[int, int]]]:
    """All pairs of `n` columns as a round-robin tournament: in a round no column is in two."""
    odd = n - 1 + n % 2
    rounds = []
    for r in range(odd):
        pairs = [((r + k) % odd, (r - k) % odd) for k in range(1, odd // 2 + 1)]
        pairs += [(r, odd)] * (odd < n)
        rounds.append([(min(pair), max(pair)) for pair in pairs])
    return rounds


def _sweep_until_done(
    n: int,
    examine: Callable[[int, int], _Pair],
    apply: Callable[[int, int, Vector, Number, Vector], None],
) -> None:
    """A rotation takes long to compute, so those of a round are computed side by side first."""
    with code.Exit() as done:
        for _ in code.repeat(0, MOST_SWEEPS):
            is_moving = constant(False, BOOL)
            for indices in _rounds(n):
                pairs, is_needed = [examine(p, q) for p, q in indices], constant(False, BOOL)
                for pair in pairs:
                    is_needed |= pair.is_needed
                is_moving |= is_needed
                with code.when(is_needed.any()):
                    for (p, q), rotation in zip(indices, [*map(_rotation, pairs)], strict=True):
                        apply(p, q, *rotation)
            done.unless(is_moving.any())


def eigh(a: Array, size: Vector, needs_vectors: bool) -> tuple[Array, Array | None, Vector]:
    """The rising eigenvalues and the vectors, from the lower triangle, and that they converged."""
    n, eps = a.shape[0], epsilon(a.dtype)
    negligible = (size * eps**2).squared()
    values = stored(Array((n,), size.dtype, lambda i: a[i, i].real))
    v = by_columns(identity(a.shape, a.dtype)) if needs_vectors else None

    def entry(i: int, j: int) -> Number:
        return a[i, j] if i > j else a[j, i].conj()

    def examine(p: int, q: int) -> _Pair:
        alpha, beta, gamma = values[p], values[q], entry(p, q)
        is_needed = gamma.squared() > abs(alpha * beta) * (eps / 2) ** 2 + negligible
        return _Pair(alpha, beta, gamma, is_needed)

    def apply(p: int, q: int, cosine: Vector, sine: Number, shift: Vector) -> None:
        for i in sorted(set(range(n)) - {p, q}):
            x, y = entry(i, p), entry(i, q)
            for j, z in ((p, x * cosine - y * sine.conj()), (q, y * cosine + x * sine)):
                a[max(i, j), min(i, j)] = z if i > j else z.conj()
        if v:
            rotate(v.column(p), v.column(q), cosine, sine)
        a[q, p] = where(sine.equals(0), a[q, p], 0)
        values[p] -= shift
        values[q] += shift

    _sweep_until_done(n, examine, apply)
    sort(values, [v] if v else [], descending=False)
    return values, v, constant(True, BOOL)


def svd(w: Array, size: Vector, columns: int) -> Svd:
    """Rotate the columns of `w` until they are orthogonal. U has so many, or is not wanted."""
    (m, n), eps = w.shape, epsilon(w.dtype)
    negligible = (size * eps**2).squared()
    v = by_columns(identity((n, n), w.dtype)) if columns else None

    def examine(p: int, q: int) -> _Pair:
        alpha, beta = sum_of_squares(w.column(p)), sum_of_squares(w.column(q))
        (gamma,) = inner_products(w.column(p), w, [q])
        is_needed = gamma.squared() > alpha * beta * (m * eps**2)
        return _Pair(alpha, beta, gamma, is_needed & (minimum(alpha, beta) > negligible))

    def apply(p: int, q: int, cosine: Vector, sine: Number, _: Vector) -> None:
        for matrix in (w, v) if v else (w,):
            rotate(matrix.column(p), matrix.column(q), cosine, sine)

    _sweep_until_done(n, examine, apply)
    norms = stored(Array((n,), size.dtype, lambda j: _norm(w.column(j))))
    sort(norms, [w, v] if v else [], descending=True)
    return norms, (_basis(w, columns), v) if v else None, constant(True, BOOL)


def _norm(x: Array) -> Vector:
    scale, unscale = scales(largest(x))
    return sqrt(sum_of_squares(x, scale=scale)) * unscale


def _basis(w: Array, columns: int) -> Array:
    """Unit vectors along the orthogonal columns of `w`, which fall in length.

    Dividing by the lengths would fail where one is zero. The Q of `w` is orthonormal in any case.
    """
    q = householder.q_of(w, householder.triangulate(w), columns)
    for j in loop(w.shape[1]):
        is_reversed = w[j, j].real < 0
        for i in loop(q.shape[0]):
            q[i, j] = where(is_reversed, -q[i, j], q[i, j])
    return q
