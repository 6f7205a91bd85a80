"""Matrix products. Each is computed in tiles, whose running sums stay in registers."""

import itertools

from devplace._kernels import code
from devplace._kernels.matrix import Array, Cell, Dense
from devplace._kernels.vector import constant

_REGISTER_BYTES = 16 * 32
"""The vector registers of AVX2, and those of NEON, hold this much in all."""


def multiply(a: Array, b: Array) -> Dense:
    """`a[s] @ b[s]` for each `s`."""
    (count, m, inner), n = a.shape, b.shape[2]
    c = Dense((count, m, n), a.dtype)
    height, width = _tile(m, n, _REGISTER_BYTES // (code.current().lanes * a.dtype.itemsize))
    for s, down, across in code.indices((count, -(-m // height), -(-n // width))):
        # The last tile reaches back into the one before, so that all have one shape.
        top, left = code.smaller(down * height, m - height), code.smaller(across * width, n - width)
        places = itertools.product(range(height), range(width))
        sums = {place: Cell(constant(0, a.dtype)) for place in places}
        for k in code.loop(inner):
            column = [a[s, top + i, k] for i in range(height)]
            row = [b[s, k, left + j] for j in range(width)]
            for (i, j), total in sums.items():
                total.value += column[i] * row[j]
        for (i, j), total in sums.items():
            c[s, top + i, left + j] = total.value
    return c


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
