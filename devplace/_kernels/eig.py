"""The eigenvalues and eigenvectors of a general matrix, from the Schur form of its balanced copy.

As in LAPACK, a vector has length 1 and a real largest entry. For a real matrix, a real value has a
real vector, and the others come in exactly conjugate pairs with the upper one first.

The order in which the iteration finds the values turns on the last bits of the input. So they are
sorted, and a decomposition that is computed again agrees with the first.
"""

import functools

import numpy as np

from devplace._kernels import balancing, code, permutations, schur
from devplace._kernels.code import Whole, backwards, larger, repeat, smaller
from devplace._kernels.matrix import Array, Cell, Dense, by_columns, workspace, zeros
from devplace._kernels.scaling import epsilon, finished, or_nan
from devplace._kernels.tiles import (
    Cells,
    largest,
    less_products,
    put,
    rotate,
    sum_of_squares,
    sums,
    tiles,
)
from devplace._kernels.vector import (
    INT,
    Complex,
    Number,
    Vector,
    constant,
    counter,
    maximum,
    real_type,
    scales,
    sqrt,
    typed,
    where,
)
from devplace._kernels.windows import keep

_TILT = 1 / 137
"""Values rise by their real parts, less this much of their imaginary parts, which breaks ties."""

_LARGE = 2.0**20
"""A vector is scaled down when an entry would pass this, as it does for a defective matrix."""


def eig(a: Array, needs_left: bool, needs_right: bool) -> tuple[Array, Array | None, Array | None]:
    """The values, the left vectors and the right vectors."""
    n, h = a.shape[0], schur.bordered(a)
    keys = balancing.isolate(h)
    d = balancing.equalize(h, keys)
    t, z, unscale, failed = schur.decompose(h, keys, needs_left or needs_right)
    values = _values(t)

    def key(i: Whole) -> Number:
        x = values[i]
        return x.real - (x.imag if a.dtype.kind == "c" else abs(x.imag)) * _TILT

    ranks = permutations.ranks(Array((n,), d.dtype, key))

    def in_order(v: Array) -> Array:
        return permutations.move_columns(v, ranks, Dense(v.shape, v.dtype))

    left = right = None
    if z and needs_right:
        right = in_order(_vectors(t, z, values, d, failed))
    if z and needs_left:
        # They are the right vectors of T*, which is upper triangular when read from its far end.
        adjoint = _reversed(_reversed(t).T).conj()
        inverse = Array((n,), d.dtype, lambda i: 1 / d[i])
        v = _vectors(adjoint, _reversed(z), _reversed(values).conj(), inverse, failed)
        left = in_order(_reversed(v))
    return finished(permutations.moved(values, ranks), failed, unscale), left, right


def _reversed(a: Array) -> Array:
    """With the last axis backwards."""
    return a.view(a.shape, lambda *at: (*at[:-1], a.shape[-1] - 1 - at[-1]))


def _values(t: Array) -> Array:
    n = t.shape[0]
    values = Dense((n,), np.result_type(t.dtype, np.complex64))
    for k in repeat(0, n):
        if t.dtype.kind == "c":
            values[k] = t[k, k]
        else:
            starts, ends = (sqrt(abs(t[i + 1, i])) * sqrt(abs(t[i, i + 1])) for i in (k, k - 1))
            values[k] = Complex(t[k, k], starts - ends)
    return values


def _vectors(t: Array, z: Array, values: Array, d: Array, failed: Vector) -> Array:
    """The columns of `diag(d) @ z @ x`, normalized, where `x` has the eigenvectors of `t`."""
    n, dtype = t.shape[0], values.dtype
    if t.dtype.kind == "c":
        x = _substitute(t, values)
    else:
        # One complex rotation makes each block triangular, so that all lanes do the same.
        triangle = by_columns(Array(t.shape, dtype, lambda i, j: typed(t[i, j], dtype)))
        _rotate_blocks(t, [(triangle, False), (triangle.T, True)])
        x = _substitute(triangle, values)
        _rotate_blocks(t, [(x.T, False)])

    def terms(rows: list[Whole], j: Whole, k: Whole) -> list[Number]:
        factor = x[k, j]
        return [z[i, k] * factor for i in rows]

    v = workspace(t.shape, dtype)
    for j in repeat(0, n):
        column = v.column(j)
        for rows in tiles(0, n, dtype, may_overlap=True):
            products = sums(
                functools.partial(terms, rows, j), len(rows), dtype, 0, smaller(j + 2, n)
            )
            put(column, rows, [y * d[i] for i, y in zip(rows, products, strict=True)])
        length = _turn(column, values[j].imag.equals(0) if t.dtype.kind == "f" else None)
        for i in repeat(0, n):
            y = column[i] / length
            if t.dtype.kind == "f":
                y = where(values[j].imag < 0, v[i, larger(j - 1, 0)].conj(), y)
            column[i] = or_nan(y, failed)
    return v


def _rotate_blocks(t: Array, matrices: list[tuple[Array, bool]]) -> None:
    """Multiply each matrix by G, or if it is flagged by `conj(G)`. `G* @ t @ G` is triangular."""
    for k in repeat(0, t.shape[0] - 1):
        b, c = t[k, k + 1], abs(t[k + 1, k])
        is_block = c > 0
        with code.when(is_block.any()):
            cosine = sqrt(abs(b) / (abs(b) + c))
            cosine = where(is_block, where(b < 0, -cosine, cosine), 1)
            sine = Complex(constant(0, t.dtype), where(is_block, sqrt(c / (abs(b) + c)), 0))
            for a, is_conjugate in matrices:
                rotate(a.column(k), a.column(k + 1), cosine, sine.conj() if is_conjugate else sine)


def _substitute(t: Array, values: Array) -> Array:
    """The eigenvectors of the triangular matrix with these values and the upper part of `t`.

    It goes row by row, since the entries of a row do not wait for each other.
    """
    n, dtype = t.shape[0], t.dtype
    x, least = by_columns(zeros(t.shape, dtype)), float(np.finfo(dtype).tiny) ** 0.5
    for i in backwards(0, n):
        x[i, i] = 1
        for j in repeat(i + 1, n):
            (rest,) = less_products(x.row(i), x.T, t.row(i), [j], repeat(i + 1, j + 1))
            gap, smallest = values[i] - values[j], maximum(values[j].size() * epsilon(dtype), least)
            gap = where(gap.size() < smallest, smallest, gap)
            is_large = rest.size() > gap.size() * _LARGE
            shrink = Cell(constant(1, real_type(dtype)))
            with code.when(is_large.any()):
                shrink.value = where(is_large, scales(gap.size() / rest.size())[1], 1)
                for k in repeat(i + 1, j + 1):
                    x[k, j] *= shrink.value
            x[i, j] = rest * shrink.value / gap
    return x


def _turn(v: Array, is_real: Vector | None) -> Vector:
    """Scale a vector so that its largest entry is positive, and give its new length.

    Of entries that differ only by rounding the first counts, so that noise does not choose.
    """
    n, (scale, _) = v.shape[0], scales(largest(v))
    best = Cells([constant(0, scale.dtype), constant(1, v.dtype), constant(0, INT)])
    for i in repeat(0, n):
        v[i] = x = v[i] * scale
        is_larger = x.squared() > best.values[0] * (1 + 16 * epsilon(v.dtype))
        keep(best, is_larger, [x.squared(), x, counter(i)])
    _, pivot, place = best.values
    for i in repeat(0, n):
        x, is_dropped = v[i] * pivot.conj(), place.equals(counter(i))
        v[i] = where(is_dropped if is_real is None else is_dropped | is_real, x.real, x)
    return sqrt(sum_of_squares(v))
