"""The Schur decomposition `a = Z @ T @ Z*`, by the implicit QR iteration on the Hessenberg form.

A complex matrix takes one shift at a time, and T is triangular. A real one takes two, as Francis
did, and stays real. Its T has a 2 x 2 block for each pair of complex eigenvalues, in LAPACK's form:

    [[a, b],
     [c, a]]    with b c < 0, for the values a + i sqrt(-b c) and a - i sqrt(-b c)
"""

import functools
import operator
from typing import NamedTuple

import numpy as np

from devplace._kernels import balancing, code, permutations, reductions
from devplace._kernels.code import Whole, repeat, smaller
from devplace._kernels.functions import complex_sqrt
from devplace._kernels.matrix import Array, Cell, by_columns, copy_into, zeros
from devplace._kernels.scaling import epsilon, failure, finished, scale_into
from devplace._kernels.tiles import Cells, put, rotate
from devplace._kernels.vector import (
    INT,
    Complex,
    Number,
    Vector,
    constant,
    counter,
    maximum,
    scales,
    sqrt,
    where,
)
from devplace._kernels.windows import Sweeps, Window, keep

_EXCEPTIONAL = 8
"""Each time that so many sweeps have found no value, an odd shift breaks the matrix's symmetry."""

_PATIENCE = 14, 40
"""After so many such sweeps, an entry is negligible beside its window, and beside the matrix."""


class Schur(NamedTuple):
    t: Array
    z: Array | None
    """Without it, T is right only on the diagonal and in its blocks."""
    unscale: Vector
    """What T must be multiplied by."""
    failed: Vector


def bordered(a: Array) -> Array:
    """A copy with zeros all around it, into which a bulge can reach."""
    n = a.shape[0]
    inside = by_columns(zeros((n + 2, n + 2), a.dtype)).part(a.shape, 1, 1)
    return copy_into(a, inside)


def decompose(h: Array, keys: Array, needs_z: bool) -> Schur:
    """Overwrite a `bordered` matrix with T. The keys are those of `balancing.isolate`."""
    n = h.shape[0]
    scale = scale_into(h, h)
    ranks, z = balancing.permute(h, keys), None
    if needs_z:
        ones = Array((n,), h.dtype, lambda _: constant(1, h.dtype))
        z = bordered(permutations.as_matrix(ranks, ones))
    reductions.hessenberg(h, z)
    for j in repeat(0, n - 2):
        for i in repeat(j + 2, n):
            h[i, j] = 0
    has_converged = _iterate(h, z, scale.size)
    if h.dtype.kind == "f":
        for k in repeat(0, n - 1):
            with code.when((~h[k + 1, k].equals(0)).any()):
                _standardize(h, z, k)
    return Schur(h, z, scale.inverse, failure(scale.is_finite & has_converged, h.dtype))


def schur(a: Array) -> tuple[Array, Array | None]:
    """T and Z. Scaling the rows would leave Z not unitary, so they are only permuted."""
    h = bordered(a)
    t, z, unscale, failed = decompose(h, balancing.isolate(h), needs_z=True)
    return finished(t, failed, unscale), z and finished(z, failed)


def _iterate(h: Array, z: Array | None, size: Vector) -> Vector:
    """Gives whether it converged."""
    n, eps, zero = h.shape[0], epsilon(h.dtype), constant(0, size.dtype)
    shifts = 1 if h.dtype.kind == "c" else 2
    floor = maximum(size * eps**3, float(np.finfo(h.dtype).tiny) ** 0.5 * 1024)
    idle, ends = Cell(constant(0, INT)), Cells([constant(0, INT)] * 2)
    lenient = Cell(zero)
    """What is negligible in the last sweep's window, if that has been idle for long."""

    def split(k: Whole) -> Vector:
        a, b, c, d = h[k, k], h[k, k + 1].size(), h[k + 1, k], h[k + 1, k + 1]
        is_small = c.size() <= (a.size() + d.size()) * eps
        # Ahues and Tisseur's test: dropping the entry must hardly move the eigenvalue.
        is_small &= c.size() * b <= d.size() * (a - d).size() * eps
        low, high = ends.values
        is_inside = (low <= counter(k)) & (counter(k) < high)
        is_small |= c.size() <= maximum(where(is_inside, lenient.value, 0), floor)
        h[k + 1, k] = where(is_small, 0, c)
        return is_small

    sweeps = Sweeps(n, 30 * max(n, 10), split, longest=shifts)
    for window in sweeps:
        idle.value = where(window.high.equals(ends.values[1]), idle.value + 1, 0)
        ends.values = [window.low, window.high]
        top, corner, reach = _survey(h, window, shifts)
        allowed = where(idle.value >= _PATIENCE[1], size, reach) * eps
        lenient.value = where(idle.value >= _PATIENCE[0], allowed, 0)
        is_exceptional = (idle.value > 0) & (idle.value / _EXCEPTIONAL * _EXCEPTIONAL).equals(
            idle.value
        )
        shift = _exceptional_shift(corner, window.sweep)
        start = _first_column(top, where(is_exceptional, shift, _shift(*corner[1:])))
        for k in window.steps():
            _chase(h, z, window, k, start)
    return sweeps.has_converged


def _survey(h: Array, window: Window, shifts: int) -> tuple[list[Number], list[Number], Vector]:
    """The entries at the two ends of the window, and the size of those near its diagonal."""
    zero = constant(0, h.dtype)
    top, corner, reach = Cells([zero] * (3 * shifts - 1)), Cells([zero] * 5), Cell(zero.real)
    for k in window.steps():
        a, b, c, d = h[k, k], h[k, k + 1], h[k + 1, k], h[k + 1, k + 1]
        keep(top, window.starts_at(k), [a, c] if shifts == 1 else [a, c, b, d, h[k + 2, k + 1]])
        keep(corner, window.holds(k), [h[k, k - 1], a, b, c, d])
        size = functools.reduce(maximum, [x.size() for x in (a, b, c)])
        reach.value = maximum(where(window.holds(k), size, 0), reach.value)
    return top.values, corner.values, reach.value


def _shift(a: Number, b: Number, c: Number, d: Number) -> Complex:
    """The eigenvalue of `[[a, b], [c, d]]` that is nearer to `d`."""
    half, product = (a - d) * 0.5, b * c
    square = half * half + product
    root = complex_sqrt(square) if isinstance(a, Complex) else sqrt(abs(square))
    far = half + where((half.conj() * root).real < 0, -root, root)
    near = d - where(far.size() > 0, product / far, 0)
    if isinstance(root, Complex):
        return near
    return where(square < 0, Complex(d + half, root), near)


def _exceptional_shift(corner: list[Number], sweep: Whole) -> Complex:
    """It differs each time, since any one shift leaves some matrix as it is."""
    above, _, _, c, d = corner
    size = above.size() + c.size()
    drift = counter(sweep % 7).cast("sitofp", size.dtype)
    return Complex(size * (0.75 - drift * 0.19), size * (0.66 - drift * 0.07)) + d


def _first_column(top: list[Number], shift: Complex) -> list[Number]:
    """That of `h - shift`. For a real `h`, that of its product with `h - conj(shift)`."""
    a, c, *others = top
    if not others:
        return [a - shift, c]
    b, d, below = others
    return [(a - shift).squared() + b * c, c * ((a - shift.real) + (d - shift.real)), c * below]


def _chase(h: Array, z: Array | None, window: Window, k: Whole, start: list[Number]) -> None:
    """Move the bulge from column `k - 1` to column `k`, or bring it in where the window starts."""
    n, is_start, rows = h.shape[0], window.starts_at(k), [k + i for i in range(len(start))]
    head, *rest = (where(is_start, x, h[i, k - 1]) for i, x in zip(rows, start, strict=True))
    size = functools.reduce(maximum, [x.size() for x in rest])
    is_clear = size.equals(0)
    scale, unscale = scales(maximum(head.size(), size))
    head, rest = head * scale, [x * scale for x in rest]
    norm = sqrt(functools.reduce(operator.add, [x.squared() for x in (*rest, head)]))
    beta = where(head.real < 0, norm, -norm)
    gap = head - beta
    v = [x * gap.conj() / gap.squared() if isinstance(x, Complex) else x / gap for x in rest]
    tau, v = where(is_clear, 0, -gap / beta), [where(is_clear, 0, x) for x in v]
    cleared = where(is_start | is_clear, h[k, k - 1], beta * unscale)
    put(h.column(k - 1), rows, [cleared, *[0] * len(rest)])

    def reflect(a: Array, first: Whole, last: Whole, tau: Number, v: list[Number]) -> None:
        weights = [tau, *(tau * x for x in v)]
        for j in repeat(first, last):
            old = [a[i, j] for i in rows]
            overlap = old[0]
            for x, y in zip(v, old[1:], strict=True):
                overlap += x.conj() * y
            put(a.column(j), rows, [x - w * overlap for x, w in zip(old, weights, strict=True)])

    reflect(h, k, n if z else window.last + 1, tau.conj(), v)
    v = [x.conj() for x in v]
    reflect(h.T, 0 if z else window.first, smaller(rows[-1] + 2, n), tau, v)
    if z:  # Last, so that the processor can compute the next reflection meanwhile.
        reflect(z.T, 0, n, tau, v)


def _unit(x: Vector, y: Vector, is_wanted: Vector) -> Complex:
    """The cosine and sine of a direction, or else of no rotation."""
    scale, _ = scales(maximum(abs(x), abs(y)))
    direction = Complex(x, y) * scale
    return where(is_wanted, direction / sqrt(direction.squared()), 1)


def _standardize(h: Array, z: Array | None, k: Whole) -> None:
    """Rotate the block at `k` to LAPACK's form, or to a triangle if its eigenvalues are real."""
    a, b, c, d = h[k, k], h[k, k + 1], h[k + 1, k], h[k + 1, k + 1]
    half = (a - d) * 0.5

    # If the values are complex, this angle, which is half of `double`, makes the diagonal equal.
    is_turned = (half * half + b * c < 0) & ~half.equals(0)
    double = _unit(abs(b + c), where(b + c < 0, a - d, d - a), is_turned)
    cosine = sqrt((1 + double.real) * 0.5)
    sine = double.imag / (cosine + cosine)
    mixed, mean = cosine * sine * (d - a), (a + d) * 0.5
    b, c = (cosine * cosine * x - sine * sine * y + mixed for x, y in ((b, c), (c, b)))
    a, d, half = where(is_turned, mean, a), where(is_turned, mean, d), where(is_turned, 0, half)

    # If they are real, which rounding may just have made them, turn to an eigenvector.
    square = half * half + b * c
    is_real = (square >= 0) & ~c.equals(0)
    far = half + where(half < 0, -sqrt(square), sqrt(square))
    turn = Complex(cosine, sine) * _unit(far, c, is_real)
    triangle = [d + far, b - c, 0, d - where(far.equals(0), 0, b * c / far)]
    block = [where(is_real, x, y) for x, y in zip(triangle, (a, b, c, d), strict=True)]
    for matrix in (h, h.T, z) if z else ():
        rotate(matrix.column(k), matrix.column(k + 1), turn.real, -turn.imag)
    h[k, k], h[k, k + 1], h[k + 1, k], h[k + 1, k + 1] = block
