"""Householder reflections, and the QR decomposition by them, with LAPACK's choice of signs.

Reflection `k` is `1 - tau[k] v v*`. It clears column `k` below the diagonal, and `v`, whose entry
`k` is 1, is kept in the space that this frees.
"""

from collections.abc import Sequence

from devplace._kernels import vector
from devplace._kernels.code import Whole, backwards, loop, smaller
from devplace._kernels.matrix import Array, Dense, by_columns, identity
from devplace._kernels.tiles import (
    inner_products,
    largest,
    put,
    sum_of_squares,
    tiles,
)
from devplace._kernels.vector import Complex, Number, counter, maximum, scales, sqrt, where


def reflection(x: Array, k: Whole) -> Number:
    """Turn `x[k:]` into the real number that it is reflected to, followed by `v`. Gives tau."""
    head, rest = x[k], largest(x, k + 1)
    # Each column has its own scale, so that a tiny one is as accurate as its large neighbour.
    scale, unscale = scales(maximum(head.size(), rest))
    alpha = head * scale
    below = sum_of_squares(x, k + 1, scale)
    beta = -sqrt(alpha.squared() + below).intrinsic("copysign", alpha.real)
    is_clear = rest.equals(0) & below.equals(0)  # The second is false if there is a NaN.
    if isinstance(head, Complex):
        is_clear &= head.imag.equals(0)
    factor = where(is_clear, 0, 1 / (alpha - beta))
    for i in loop(k + 1, x.shape[0]):
        x[i] = x[i] * scale * factor
    x[k] = where(is_clear, head, beta * unscale)
    return where(is_clear, 0, (beta - alpha) / beta)


def _reflect_tile(a: Array, columns: Sequence[Whole], v: Array, tau: Number, k: Whole) -> None:
    products = inner_products(v, a, columns, k + 1)
    weights = {j: tau * (a[k, j] + x) for j, x in zip(columns, products, strict=True)}
    put(a.row(k), columns, [a[k, j] - w for j, w in weights.items()])
    for i in loop(k + 1, a.shape[0]):
        x = v[i]
        put(a.row(i), columns, [a[i, j] - x * w for j, w in weights.items()])


def reflect(a: Array, start: Whole, v: Array, tau: Number, k: Whole) -> None:
    """Reflect the columns from `start` on, by a `v` that is 1 at `k` and 0 before it."""
    for columns in tiles(start, a.shape[1], a.dtype):
        _reflect_tile(a, columns, v, tau, k)


def clear_column(a: Array, j: Whole, k: Whole) -> Number:
    """Clear column `j` below row `k`, and reflect the later columns with it. Gives tau."""
    tau = reflection(a.column(j), k)
    reflect(a, j + 1, a.column(j), tau.conj(), k)
    return tau


def triangulate(a: Array) -> Array:
    """Overwrite a matrix with R above its diagonal and the reflections below. Gives their taus."""
    tau = Dense((min(a.shape),), a.dtype)
    for k in loop(min(a.shape)):
        tau[k] = clear_column(a, k, k)
    return tau


def multiply_by_q(a: Array, tau: Array, b: Array, is_triangular: bool = False) -> Array:
    """Overwrite `b` with `Q @ b`. If it is upper triangular, half of the work is saved.

    A tile of `b` stays in the nearest cache while all the reflections pass over it.
    """
    count = tau.shape[0]
    for columns in tiles(0, b.shape[1], b.dtype):
        for k in backwards(0, smaller(columns[-1] + 1, count) if is_triangular else count):
            _reflect_tile(b, columns, a.column(k), tau[k], k)
    return b


def q_of(a: Array, tau: Array, columns: int) -> Array:
    start = by_columns(identity((a.shape[0], columns), a.dtype))
    return multiply_by_q(a, tau, start, is_triangular=True)


def r_of(a: Array, rows: int) -> Array:
    zero = vector.constant(0, a.dtype)
    return Array(
        (rows, a.shape[1]), a.dtype, lambda i, j: where(counter(i) <= counter(j), a[i, j], zero)
    )


def qr(a: Array, full_matrices: bool, needs_q: bool) -> tuple[Array | None, Array]:
    inner = a.shape[0] if full_matrices else min(a.shape)
    a = by_columns(a)
    tau = triangulate(a)
    return q_of(a, tau, inner) if needs_q else None, r_of(a, inner)
