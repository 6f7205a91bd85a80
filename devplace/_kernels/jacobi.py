"""The SVD and the Hermitian eigenproblem, by Jacobi's method.

Each step rotates two columns so that one off-diagonal entry vanishes, and a *sweep* does that for
every pair. The steps are the same for every matrix, which is what lanes need. A matrix that has
converged gets the rotation by zero, which changes nothing, until its neighbours have too.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from devplace._kernels import code, householder, vector
from devplace._kernels.code import Whole, each, larger, lookup, loop, smaller, when
from devplace._kernels.matrix import (
    Array,
    Cell,
    Dense,
    by_columns,
    dot,
    identity,
    largest,
    sort,
    stored,
    sum_of_squares,
    total,
)
from devplace._kernels.vector import (
    BOOL,
    Number,
    Vector,
    constant,
    counter,
    minimum,
    real_type,
    scales,
    sqrt,
    where,
)

MOST_SWEEPS = 30
"""Convergence is quadratic, and takes 3 to 12 sweeps. Only rounding could go on for longer."""

_EXPONENT = 24
"""Matrices are scaled to about `2**24`, so that fourth powers fit in float32 with room below."""


class _Scaled(NamedTuple):
    matrix: Array
    unscale: Vector
    negligible: Vector
    """The square of a size that is far below rounding."""
    failure: Vector
    """NaN where the matrix is not finite, and otherwise 0. It is added to every result."""


def _scaled(a: Array) -> _Scaled:
    columns = stored(a.T)
    flat = columns.reshape((math.prod(a.shape),))
    size = largest(flat)
    failure = total(lambda i: flat[i] * 0, 0, flat.shape[0], a.dtype)
    scale, unscale = scales(size, _EXPONENT)
    for i in each(flat.shape[0]):
        flat[i] *= scale
    negligible = (size * scale * float(np.finfo(a.dtype).eps) ** 2).squared()
    return _Scaled(columns.T, unscale, negligible, functools.reduce(operator.add, failure.parts))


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


def _rotate(a: Array, p: Whole, q: Whole, cosine: Vector, sine: Number) -> None:
    for i in each(a.shape[0]):
        x, y = a[i, p], a[i, q]
        a[i, p], a[i, q] = x * cosine - y * sine.conj(), y * cosine + x * sine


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
    dtype: np.dtype,
    examine: Callable[[Whole, Whole], _Pair],
    apply: Callable[[Whole, Whole, Vector, Number, Vector], None],
) -> None:
    """A rotation takes long to compute, so those of a round are computed side by side first."""
    rounds, width = _rounds(n), n // 2
    tables = [[pair[side] for pairs in rounds for pair in pairs] for side in (0, 1)]
    rotations = [Dense((width,), kind) for kind in (real_type(dtype), dtype, real_type(dtype))]
    with code.Exit() as done:
        for _ in code.repeat(0, MOST_SWEEPS):
            is_moving = Cell(constant(False, BOOL))
            for r in loop(len(rounds)):
                is_needed = Cell(constant(False, BOOL))
                for k in loop(width):
                    pair = examine(*(lookup(table, r * width + k) for table in tables))
                    is_needed.value |= pair.is_needed
                    for memory, x in zip(rotations, _rotation(pair), strict=True):
                        memory[k] = x
                is_moving.value |= is_needed.value
                with when(is_needed.value.any()):
                    for k in loop(width):
                        p, q = (lookup(table, r * width + k) for table in tables)
                        apply(p, q, rotations[0][k], rotations[1][k], rotations[2][k])
            done.unless(is_moving.value.any())


def _fix_signs(v: Array, others: list[Array], failure: Vector) -> None:
    """Give each column of `v` the sign, or phase, that makes a weighted sum of it positive.

    The sign that the rotations leave can flip with the last bit of the input. This one does not,
    so a decomposition that is computed again agrees with the first. The weights are irregular,
    so that no vector that is likely to occur has the sum zero.
    """
    n = v.shape[0]
    weights = stored(Array((n,), v.dtype, lambda i: _weight(i, real_type(v.dtype))))
    for j in loop(n):
        tilt = dot(v.column(j), weights)
        length = sqrt(tilt.squared())
        phase = where(length > 0, tilt / length, 1)
        for a in (v, *others):
            for i in each(a.shape[0]):
                a[i, j] = _or_nan(a[i, j] * phase, failure)


def _weight(i: Whole, dtype: np.dtype) -> Vector:
    return sqrt(counter(i).cast("sitofp", dtype) + np.pi / 4)


def _or_nan(x: Number, failure: Vector) -> Number:
    """Adding 0 also turns -0.0 into 0.0. That sign can depend on how long the neighbours took."""
    return vector.from_parts([part + failure for part in x.parts])


def eigh(a: Array, lower: bool, needs_vectors: bool) -> tuple[Array | None, Array]:
    """The eigenvectors and rising eigenvalues of the matrix that one triangle of `a` defines."""
    n, eps = a.shape[0], float(np.finfo(a.dtype).eps)
    given = _hermitian(a if lower else a.T.conj())

    def entry(i: Whole, j: Whole) -> Number:
        return where(counter(i).equals(counter(j)), given[i, j].real, given[i, j])

    a, unscale, negligible, failure = _scaled(Array(a.shape, a.dtype, entry))
    # The diagonal is kept apart. What the rotations leave on that of `a` is never used.
    values = stored(Array((n,), real_type(a.dtype), lambda i: a[i, i].real))
    a = _hermitian(a)
    vectors = [by_columns(identity(a.shape, a.dtype))] if needs_vectors else []

    def examine(p: Whole, q: Whole) -> _Pair:
        alpha, beta, gamma = values[p], values[q], a[p, q]
        is_needed = gamma.squared() > abs(alpha * beta) * (eps / 2) ** 2 + negligible
        return _Pair(alpha, beta, gamma, is_needed)

    def apply(p: Whole, q: Whole, cosine: Vector, sine: Number, shift: Vector) -> None:
        gamma = a[p, q]
        for matrix in (a, *vectors):
            _rotate(matrix, p, q, cosine, sine)
        a[p, q] = where(sine.equals(0), gamma, 0)
        values[p] -= shift
        values[q] += shift

    _sweep_until_done(n, a.dtype, examine, apply)
    sort(values, vectors, descending=False)
    for v in vectors:
        _fix_signs(v, [], failure)
    results = stored(Array((n,), values.dtype, lambda i: values[i] * unscale + failure))
    return vectors[0] if vectors else None, results


def _hermitian(a: Array) -> Array:
    """The whole matrix, read from and written to the lower triangle of `a`."""

    def get(i: Whole, j: Whole) -> Number:
        return a[larger(i, j), smaller(i, j)].conj(counter(i) < counter(j))

    def put(at: tuple[Whole, ...], x: Number) -> None:
        i, j = at
        a[larger(i, j), smaller(i, j)] = x.conj(counter(i) < counter(j))

    return Array(a.shape, a.dtype, get, put)


def svd(
    a: Array, full_matrices: bool, needs_vectors: bool
) -> tuple[Array, Array | None, Array | None]:
    """The falling singular values, U, and the adjoint of V."""
    if a.shape[0] < a.shape[1]:
        values, u, vh = svd(a.T, full_matrices, needs_vectors)
        return values, vh and vh.T, u and u.T
    m, n = a.shape
    columns = m if full_matrices else n
    a, unscale, negligible, failure = _scaled(a)

    # A tall matrix has the singular values of its R, whose columns are shorter to rotate.
    is_tall = m > n + 1
    tau = householder.triangulate(a) if is_tall else None
    w = by_columns(householder.r_of(a, n)) if is_tall else a
    v = by_columns(identity((n, n), a.dtype)) if needs_vectors else None
    _orthogonalize(w, v, negligible)

    norms = stored(Array((n,), real_type(a.dtype), lambda j: _norm(w.column(j))))
    sort(norms, [w, v] if v else [], descending=True)
    values = stored(Array((n,), norms.dtype, lambda j: norms[j] * unscale + failure))
    if v is None:
        return values, None, None
    _fix_signs(v, [w], failure)
    u = _basis(w, n if is_tall else columns)
    if tau:
        u = householder.multiply_by_q(a, tau, _padded(u, m, columns))
    return values, Array(u.shape, u.dtype, lambda i, j: _or_nan(u[i, j], failure)), v.T.conj()


def _orthogonalize(w: Array, v: Array | None, negligible: Vector) -> None:
    """Rotate the columns of `w` until they are orthogonal, and those of `v` in the same way."""
    tolerance = w.shape[0] * float(np.finfo(w.dtype).eps) ** 2

    def examine(p: Whole, q: Whole) -> _Pair:
        x, y = w.column(p), w.column(q)
        alpha, beta, gamma = sum_of_squares(x), sum_of_squares(y), dot(x, y)
        is_needed = gamma.squared() > alpha * beta * tolerance
        return _Pair(alpha, beta, gamma, is_needed & (minimum(alpha, beta) > negligible))

    def apply(p: Whole, q: Whole, cosine: Vector, sine: Number, _: Vector) -> None:
        for matrix in (w, v) if v else (w,):
            _rotate(matrix, p, q, cosine, sine)

    _sweep_until_done(w.shape[1], w.dtype, examine, apply)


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
        for i in each(q.shape[0]):
            q[i, j] = where(is_reversed, -q[i, j], q[i, j])
    return q


def _padded(small: Array, rows: int, columns: int) -> Array:
    """An identity matrix with another in its top left corner."""
    large = by_columns(identity((rows, columns), small.dtype))
    for at in code.indices(small.shape):
        large[at] = small[at]
    return large
