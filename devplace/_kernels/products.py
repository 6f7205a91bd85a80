"""Matrix products. Each is computed in tiles, whose running sums stay in registers."""

import itertools
from collections.abc import Iterable

from devplace._kernels import code
from devplace._kernels.matrix import Array, Dense
from devplace._kernels.tiles import Cells, registers
from devplace._kernels.vector import Complex, Number, constant

_SHORT_SUM = 8
"""A sum of up to this many terms is written out."""

_MOST_WRITTEN_OUT = 64
"""A product with more multiplications than this has a loop over its tiles."""


def multiply(a: Array, b: Array) -> Dense:
    """`a[s] @ b[s]` for each `s`."""
    (count, m, inner), n = a.shape, b.shape[2]
    c = Dense((count, m, n), a.dtype)
    height, width = _tile(m, n, registers(a.dtype))
    places = [*itertools.product(range(height), range(width))]

    def steps(count: int) -> Iterable[code.Whole]:
        is_tiny = c.count * inner <= _MOST_WRITTEN_OUT
        return range(count) if is_tiny or count == 1 else code.repeat(0, count)

    for s in steps(count):
        for down in steps(-(-m // height)):
            for across in steps(-(-n // width)):
                top, left = _start(down, height, m), _start(across, width, n)
                # LLVM leaves out the addition of -0.0.
                sums = Cells([-constant(0, a.dtype)] * len(places))
                for k in range(inner) if inner <= _SHORT_SUM else code.each(inner):
                    column = [a[s, top + i, k] for i in range(height)]
                    row = [b[s, k, left + j] for j in range(width)]
                    pairs = zip(places, sums.values, strict=True)
                    sums.values = [_plus(total, column[i], row[j]) for (i, j), total in pairs]
                for (i, j), total in zip(places, sums.values, strict=True):
                    c[s, top + i, left + j] = total
    return c


def _start(tile: code.Whole, size: int, length: int) -> code.Whole:
    """The last tile reaches back into the one before, so that all have one shape."""
    return code.smaller(tile * size, length - size) if length % size else tile * size


def _plus(total: Number, x: Number, y: Number) -> Number:
    """`total + x * y`, in an order in which each multiplication fuses with an addition."""
    if not isinstance(total, Complex):
        return total + x * y
    real, imag = total.real + x.real * y.real, total.imag + x.real * y.imag
    return Complex(real - x.imag * y.imag, imag + x.imag * y.real)


def _tile(m: int, n: int, registers: int) -> tuple[int, int]:
    """The fastest shape of tile that fits in so many vectors, with its operands."""

    def time(tile: tuple[int, int]) -> int:
        height, width = tile
        # A step is bound by its products, by its loads, or by waiting for the step before.
        step = max(height * width, height + width, registers // 2)
        return -(-m // height) * -(-n // width) * step

    tiles = itertools.product(range(1, min(m, 8) + 1), range(1, min(n, 8) + 1))
    fitting = [(h, w) for h, w in tiles if h * w + min(h, w) + 1 <= registers]
    return min(fitting, key=time, default=(1, 1))
