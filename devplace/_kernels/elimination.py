"""Gaussian elimination: the LU and Cholesky decompositions, and triangular systems."""

import functools
import math
import operator

from devplace._kernels.code import Whole, each, loop
from devplace._kernels.matrix import Array, Cell, Dense, dot, stored, swap
from devplace._kernels.vector import BOOL, INT, Vector, constant, counter, sqrt, where


def lu(a: Array) -> tuple[Array, Array, Array]:
    """L and U in one matrix, each step's pivot row, and the order in which the rows end."""
    (m, n), a = a.shape, stored(a)
    pivots, order = Dense((min(m, n),), INT), stored(Array((m,), INT, counter))
    for k in loop(min(m, n)):
        pivots[k] = chosen = _pivot(a.column(k), k)
        for i in loop(k + 1, m):
            is_chosen = chosen.equals(counter(i))
            swap(is_chosen, a.T.column(k), a.T.column(i))
            first, second = order[k], order[i]
            order[k], order[i] = where(is_chosen, second, first), where(is_chosen, first, second)
        pivot = where(a[k, k].equals(0), 1, a[k, k])  # Then the column is clear already.
        for i in loop(k + 1, m):
            a[i, k] = factor = a[i, k] / pivot
            for j in each(k + 1, n):
                a[i, j] -= factor * a[k, j]
    return a, pivots, order


def _pivot(column: Array, k: Whole) -> Vector:
    """The first of the largest entries from `k` on, by LAPACK's measure of a complex number."""

    def measure(i: Whole) -> Vector:
        return functools.reduce(operator.add, map(abs, column[i].parts))

    row, best = Cell(counter(k)), Cell(measure(k))
    for i in loop(k + 1, column.shape[0]):
        size = measure(i)
        is_better = size > best.value
        row.value = where(is_better, counter(i), row.value)
        best.value = where(is_better, size, best.value)
    return row.value


def cholesky(a: Array) -> Array:
    """L, from the lower triangle. As in JAX, it is all NaN unless `a` is positive definite."""
    n, a = a.shape[0], stored(a)
    is_definite = Cell(constant(True, BOOL))
    for j in loop(n):
        row = a.T.column(j)
        square = a[j, j].real - dot(row, row, stop=j).real
        is_definite.value &= square > 0
        a[j, j] = root = sqrt(square)
        for i in loop(j + 1, n):
            a[i, j] = (a[i, j] - dot(row, a.T.column(i), stop=j)) / root
    nan = constant(complex(math.nan, math.nan) if a.dtype.kind == "c" else math.nan, a.dtype)
    return Array(
        a.shape, a.dtype, lambda i, j: where(is_definite.value, a[i, j], nan), computes=True
    )


def solve_triangular(a: Array, b: Array, lower: bool, unit_diagonal: bool) -> Array:
    """The `x` for which `a @ x = b`. Only one triangle of `a` is read."""
    n, x = a.shape[0], stored(b)

    def row(step: Whole) -> Whole:
        return step if lower else n - 1 - step

    for step in loop(n):
        i = row(step)
        for earlier in loop(step):
            k = row(earlier)
            factor = a[i, k]
            for j in each(x.shape[1]):
                x[i, j] -= factor * x[k, j]
        if not unit_diagonal:
            diagonal = a[i, i]
            for j in each(x.shape[1]):
                x[i, j] /= diagonal
    return x
