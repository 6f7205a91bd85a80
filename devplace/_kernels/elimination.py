"""Gaussian elimination: the LU and Cholesky decompositions, and triangular and tridiagonal systems.

Each entry is finished in one go: all that earlier steps owe it is taken away in a register, and it
is written once.
"""

import functools
import math
import operator

from devplace._kernels.code import Whole, backwards, loop, when
from devplace._kernels.matrix import Array, Cell, Dense, by_columns, stored, zeros
from devplace._kernels.permutations import places
from devplace._kernels.scaling import failure, finished
from devplace._kernels.tiles import Cells, less_products, put, tiles
from devplace._kernels.vector import BOOL, INT, Number, Vector, constant, counter, sqrt, where


def _by_rows(a: Array) -> Array:
    return by_columns(a.T).T


def _measure(x: Number) -> Vector:
    """LAPACK's measure of a pivot."""
    return functools.reduce(operator.add, map(abs, x.parts))


def lu(a: Array) -> tuple[Array, Array, Array]:
    """L and U in one matrix, each step's pivot row, and the order in which the rows end."""
    (m, n), a = a.shape, _by_rows(a)
    pivots, order = Dense((min(m, n),), INT), stored(Array((m,), INT, counter))
    for k in loop(min(m, n)):
        column, row = a.column(k), a.row(k)
        for i in tiles(k, m, a.dtype):
            put(column, i, less_products(column, a, column, i, loop(k)))
        pivots[k] = chosen = _pivot(column, k)
        with when((chosen > counter(k)).any()):
            for matrix in (a, order.reshape((m, 1))):
                _exchange_rows(matrix, k, chosen)
        for j in tiles(k + 1, n, a.dtype):
            put(row, j, less_products(row, a.T, row, j, loop(k)))
        pivot = where(a[k, k].equals(0), 1, a[k, k])  # Then the column is clear already.
        for below in loop(k + 1, m):
            column[below] /= pivot
    return a, pivots, order


def _pivot(column: Array, k: Whole) -> Vector:
    """The first of the largest entries from `k` on."""
    row, best = Cell(counter(k)), Cell(_measure(column[k]))
    for i in loop(k + 1, column.shape[0]):
        size = _measure(column[i])
        is_better = size > best.value
        row.value = where(is_better, counter(i), row.value)
        best.value = where(is_better, size, best.value)
    return row.value


def _exchange_rows(a: Array, k: Whole, chosen: Vector) -> None:
    for columns in tiles(0, a.shape[1], a.dtype):
        held = Cells(a[k, j] for j in columns)
        for is_chosen, i in places(chosen, k + 1, a.shape[0]):
            pairs = [*zip(held.values, [a[i, j] for j in columns], strict=True)]
            for j, (x, y) in zip(columns, pairs, strict=True):
                a[i, j] = where(is_chosen, x, y)
            held.values = [where(is_chosen, y, x) for x, y in pairs]
        put(a.row(k), columns, held.values)


def cholesky(a: Array) -> Array:
    """L, from the lower triangle. As in JAX, it is all NaN unless `a` is positive definite."""
    n, a = a.shape[0], _by_rows(a)
    is_definite = Cell(constant(True, BOOL))
    for j in loop(n):
        column = a.column(j)
        for rows in tiles(j, n, a.dtype):
            put(column, rows, less_products(column, a, a.row(j).conj(), rows, loop(j)))
        is_definite.value &= column[j].real > 0
        column[j] = root = sqrt(column[j].real)
        for i in loop(j + 1, n):
            column[i] /= root
    nan = constant(complex(math.nan, math.nan) if a.dtype.kind == "c" else math.nan, a.dtype)
    return Array(
        a.shape, a.dtype, lambda i, j: where(is_definite.value, a[i, j], nan), computes=True
    )


def solve_triangular(a: Array, b: Array, lower: bool, unit_diagonal: bool) -> Array:
    """The `x` for which `a @ x = b`. Only one triangle of `a` is read."""
    n, x = a.shape[0], Dense(b.shape, b.dtype)
    for columns in tiles(0, b.shape[1], b.dtype, may_overlap=True):
        for i in loop(n) if lower else backwards(0, n):
            earlier = loop(i) if lower else backwards(i + 1, n)
            rest = less_products(b.row(i), x.T, a.row(i), columns, earlier)
            put(x.row(i), columns, rest if unit_diagonal else [y / a[i, i] for y in rest])
    return x


def solve_tridiagonal(below: Array, diagonal: Array, above: Array, b: Array) -> Array:
    """The `x` for which `a @ x = b`, with pivoting. As in JAX, it is NaN if `a` is singular.

    Entry `i` of each diagonal is in row `i` of `a`, so `below[0]` and `above[-1]` do not count.
    """
    (n, count), zero = b.shape, constant(0, b.dtype)
    x, u = stored(zeros((n + 1, count), b.dtype)), Dense((n, 3), b.dtype)
    for j in loop(count):
        x[0, j] = b[0, j]
    carried, is_regular = Cells([diagonal[0], above[0]]), Cell(constant(True, BOOL))
    for i in loop(n - 1):
        after = where(counter(i + 1) < n - 1, above[i + 1], 0)
        rows = [*carried.values, zero], [below[i + 1], diagonal[i + 1], after]
        is_exchanged = _measure(rows[0][0]) < _measure(rows[1][0])
        first, second = (
            [where(is_exchanged, z, y) for y, z in zip(*pair, strict=True)]
            for pair in (rows, rows[::-1])
        )
        is_regular.value &= ~first[0].equals(0)
        factor = second[0] / first[0]
        put(u.row(i), range(3), first)
        carried.values = [second[k] - factor * first[k] for k in (1, 2)]
        for j in loop(count):
            y, z = x[i, j], b[i + 1, j]
            x[i, j] = kept = where(is_exchanged, z, y)
            x[i + 1, j] = where(is_exchanged, y, z) - factor * kept
    last = carried.values[0]
    for j in loop(count):
        x[n - 1, j] /= last
    for i in backwards(0, n - 1):
        for j in loop(count):
            x[i, j] = (x[i, j] - u[i, 2] * x[i + 2, j] - u[i, 1] * x[i + 1, j]) / u[i, 0]
    return finished(x.part(b.shape), failure(is_regular.value & ~last.equals(0), b.dtype))
