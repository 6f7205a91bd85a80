"""The QR decomposition by Householder reflections, with LAPACK's choice of signs.

Reflection `k` is `1 - tau[k] v v*`. It clears column `k` below the diagonal, and `v`, whose entry
`k` is 1, is kept in the space that this frees.
"""

from devplace._kernels import vector
from devplace._kernels.code import Whole, each, loop
from devplace._kernels.matrix import (
    Array,
    Dense,
    by_columns,
    dot,
    identity,
    largest,
    sum_of_squares,
)
from devplace._kernels.vector import Complex, Number, counter, maximum, scales, sqrt, where


def triangulate(a: Array) -> Array:
    """Overwrite a matrix with R above its diagonal and the reflections below. Gives their taus."""
    m, n = a.shape
    tau = Dense((min(m, n),), a.dtype)
    for k in loop(min(m, n)):
        v = a.column(k)
        tau[k] = factor = _reflection(v, k)
        for j in loop(k + 1, n):
            _reflect(a.column(j), v, factor.conj(), k)
    return tau


def _reflection(x: Array, k: Whole) -> Number:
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
    for i in each(k + 1, x.shape[0]):
        x[i] = x[i] * scale * factor
    x[k] = where(is_clear, head, beta * unscale)
    return where(is_clear, 0, (beta - alpha) / beta)


def _reflect(x: Array, v: Array, tau: Number, k: Whole) -> None:
    w = tau * (x[k] + dot(v, x, k + 1))
    x[k] -= w
    for i in each(k + 1, x.shape[0]):
        x[i] -= v[i] * w


def multiply_by_q(a: Array, tau: Array, b: Array, is_triangular: bool = False) -> Array:
    """Overwrite `b` with `Q @ b`. If it is upper triangular, half of the work is saved."""
    count = tau.shape[0]
    for step in loop(count):
        k = count - 1 - step
        for j in loop(k if is_triangular else 0, b.shape[1]):
            _reflect(b.column(j), a.column(k), tau[k], k)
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
