"""The implicit QR iteration on a tridiagonal or a bidiagonal matrix, until it is diagonal.

A sweep touches only the two diagonals, and records its rotations. The vectors come afterwards, from
playing the record backwards over a few columns at a time, which stay in the nearest cache. Starting
those from a permuted identity sorts the vectors for nothing.
"""

import math

import numpy as np

from devplace._kernels import code
from devplace._kernels.code import Whole, backwards, repeat, smaller
from devplace._kernels.matrix import Array, Cell, Dense, copy_into
from devplace._kernels.reductions import Band
from devplace._kernels.scaling import epsilon
from devplace._kernels.tiles import Cells, even_width, put, registers
from devplace._kernels.vector import Vector, constant, maximum, minimum, sqrt, where
from devplace._kernels.windows import Sweeps, Window, keep

_STRIP_BYTES = 24 * 1024
"""How much of the nearest cache the columns may take that the record is played over."""


def most_sweeps(n: int) -> int:
    """A value takes about two sweeps. None of the awkward matrices tried took `3 * n + 8`."""
    return 4 * n + 30


class Rotations:
    """A record of the rotations on one side of a matrix.

    Each is kept as three shears, which cost less than the rotation and stay closer to orthogonal.
    """

    def __init__(self, n: int, dtype: np.dtype) -> None:
        most = most_sweeps(n)
        self._shears = Dense((most * (n - 1), 2), dtype)
        self._firsts, self._lasts = code.Indices(most), code.Indices(most)
        self._counts = code.Indices(2)
        """Of sweeps, and of rotations."""
        self._counts[0] = self._counts[1] = 0

    def begin(self, window: Window) -> None:
        self._firsts[window.sweep], self._lasts[window.sweep] = window.first, window.last
        self._counts[0] = window.sweep + 1

    def add(self, cosine: Vector, sine: Vector) -> None:
        count = self._counts[1]
        self._shears[count, 0], self._shears[count, 1] = sine / (1 + cosine), sine
        self._counts[1] = count + 1

    def multiply(self, b: Array, target: Array) -> None:
        """Write the product of all the rotations with a square `b`."""
        n, dtype = b.shape[0], b.dtype
        fitting = _STRIP_BYTES // (n * code.current().lanes * dtype.itemsize)
        width = even_width(n, min(registers(dtype) // 2 - 1, max(fitting, 6)))
        strip = Dense((n, width), dtype)
        for start in repeat(0, n, width):
            left = smaller(start, n - width)  # The last strip reaches back into the one before.
            copy_into(b.part(strip.shape, 0, left), strip)
            self._play(strip)
            copy_into(strip, target.part(strip.shape, 0, left))

    def _play(self, strip: Array) -> None:
        """One row is carried from each rotation to the next, in registers."""
        columns, unplayed = range(strip.shape[1]), code.Indices(1)
        unplayed[0] = self._counts[1]
        for sweep in backwards(0, self._counts[0]):
            first, last = self._firsts[sweep], self._lasts[sweep]
            origin = unplayed[0] - last
            carried = [Cell(strip[last, j]) for j in columns]
            for k in backwards(first, last):
                tangent, sine = self._shears[origin + k, 0], self._shears[origin + k, 1]
                for j, cell in enumerate(carried):
                    x = strip[k, j]
                    y = cell.value + tangent * x
                    cell.value = x = x - sine * y
                    strip[k + 1, j] = y + tangent * x
            put(strip.row(first), columns, [cell.value for cell in carried])
            unplayed[0] = origin + first


def _rotation(f: Vector, g: Vector) -> tuple[Vector, Vector, Vector]:
    """The cosine and sine that turn `(f, g)` into `(r, 0)`, and `r`. The cosine is not negative."""
    square = f * f + g * g
    is_clear = square < float(np.finfo(f.dtype).tiny) / epsilon(f.dtype)
    length, is_negative = sqrt(square), f < 0
    return (
        where(is_clear, 1, abs(f) / length),
        where(is_clear, 0, where(is_negative, -g, g) / length),
        where(is_clear, f, where(is_negative, -length, length)),
    )


def _below_corner(gap: Vector, coupling: Vector) -> Vector:
    """How far Wilkinson's shift is below `c`, for the matrix `[[c + gap, coupling], [.., c]]`."""
    ratio = gap / (2 * coupling)
    root = sqrt(ratio * ratio + 1)
    return where(coupling.equals(0), 0, coupling / (ratio + where(ratio < 0, -root, root)))


def _sweeps(band: Band, size: Vector, tolerance: float) -> Sweeps:
    """An entry is measured against its neighbours, so that small values keep their digits."""
    d, e = band
    eps = epsilon(d.dtype)
    floor = (size * eps**2).squared()

    def split(k: Whole) -> Vector:
        is_small = e[k].squared() <= abs(d[k] * d[k + 1]) * (tolerance * eps) ** 2 + floor
        e[k] = where(is_small, 0, e[k])
        return is_small

    return Sweeps(d.shape[0], most_sweeps(d.shape[0]), split)


def diagonalize_tridiagonal(band: Band, size: Vector, record: Rotations | None) -> Vector:
    """Leave the eigenvalues in `band.d`, in no order. Gives whether they converged."""
    (d, e), zero = band, constant(0, size.dtype)
    sweeps = _sweeps(band, size, 0.5)
    for window in sweeps:
        corner = Cells([zero] * 3)
        for k in window.steps():
            keep(corner, window.holds(k), [d[k], e[k], d[k + 1]])
        before, coupling, end = corner.values
        below = _below_corner(before - end, coupling)

        if record:
            record.begin(window)
        carried = Cells([e[window.first - 1], zero, d[window.first], e[window.first]])
        for k in window.steps():
            (above, bulge, x, y), z, is_start = carried.values, d[k + 1], window.starts_at(k)
            cosine, sine, length = _rotation(
                where(is_start, d[k] - end + below, above), where(is_start, e[k], bulge)
            )
            q = (z - x) * sine + (y + y) * cosine
            e[k - 1], d[k] = where(is_start, 0, length), x + sine * q
            carried.values = [cosine * q - y, sine * e[k + 1], z - sine * q, cosine * e[k + 1]]
            if record:
                record.add(cosine, sine)
        e[window.last - 1], _, d[window.last], _ = carried.values
    return sweeps.has_converged


def _shift(band: Band, window: Window) -> tuple[Vector, Vector]:
    """What a bidiagonal sweep's first rotation pairs with `e[low]`, and whether it has no shift.

    A shift does no good if the window is singular to rounding, or if it vanishes beside the first
    entry. A sweep without one moves the small values to the end, and splits them off.
    """
    (d, e), zero = band, constant(0, band.d.dtype)
    top, corner = Cells([zero]), Cells([zero] * 3)
    extremes = Cells([constant(math.inf, d.dtype), zero])
    for k in window.steps():
        keep(top, window.starts_at(k), [d[k]])
        keep(corner, window.holds(k), [d[k], e[k], d[k + 1]])
        (least, most), x = extremes.values, abs(d[k])
        keep(extremes, window.holds(k), [minimum(x, least), maximum(maximum(x, abs(e[k])), most)])
    (start,), (before, coupling, end), (least, most) = top.values, corner.values, extremes.values
    below = _below_corner((before - end) * (before + end) + coupling * coupling, coupling * end)
    eps = epsilon(d.dtype)
    is_singular = minimum(least, abs(end)) <= maximum(most, abs(end)) * eps
    is_unshifted = is_singular | (end * end - below <= start * start * eps)
    shifted = ((start - end) * (start + end) + below) / start
    return where(is_unshifted, start, shifted), is_unshifted


def diagonalize_bidiagonal(band: Band, size: Vector, records: list[Rotations]) -> Vector:
    """Leave the singular values in `band.d`, with any signs. Gives whether they converged.

    The records, if there are any, are for the left and the right side.
    """
    (d, e), zero = band, constant(0, size.dtype)
    sweeps = _sweeps(band, size, 2)
    for window in sweeps:
        shifted, is_unshifted = _shift(band, window)
        for record in records:
            record.begin(window)
        carried = Cells([e[window.first - 1], zero, d[window.first], e[window.first]])
        for k in window.steps():
            (above, bulge, x, y), z, is_start = carried.values, d[k + 1], window.starts_at(k)
            c, s, length = _rotation(where(is_start, shifted, above), where(is_start, e[k], bulge))
            e[k - 1] = where(is_start, 0, length)
            # Without a shift this is zero but for rounding, which would swamp the small values.
            x, y = c * x + s * y, where(is_unshifted & ~s.equals(0), 0, c * y - s * x)
            cosine, sine, d[k] = _rotation(x, s * z)
            z, after = c * z, e[k + 1]
            carried.values = [
                cosine * y + sine * z,
                sine * after,
                cosine * z - sine * y,
                cosine * after,
            ]
            for record, rotation in zip(records, [(cosine, sine), (c, s)], strict=False):
                record.add(*rotation)
        e[window.last - 1], _, d[window.last], _ = carried.values
    return sweeps.has_converged
