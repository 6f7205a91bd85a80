"""The inner loops of the decompositions. Each works on a *tile*: a few rows or columns at once.

    for columns in tiles(k + 1, n, a.dtype):            # such as [j, j + 1, ..., j + 6]
        products = inner_products(v, a, columns, k)     # seven sums, in seven registers

A tile reads what its members share only once, and gives the processor independent sums to work on.
Where a range does not fill the last tile, its last index is repeated. So a body must read all of
a tile's entries before it writes any, and then needs no second form for the remainder.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from devplace._kernels import code
from devplace._kernels.code import Index, Whole, loop, repeat, smaller
from devplace._kernels.matrix import Array, Cell
from devplace._kernels.vector import Number, Vector, constant, maximum, real_type

_REGISTER_BYTES = 16 * 32
"""The vector registers of AVX2, and those of NEON, hold this much in all."""

_RUN = 16
"""A long sum adds runs of this many terms, then runs of those, so that rounding grows slowly."""


def registers(dtype: np.dtype) -> int:
    """How many numbers of this type the processor can hold."""
    return _REGISTER_BYTES // (code.current().lanes * dtype.itemsize)


def even_width(count: int, widest: int) -> int:
    """The width that covers so many indices with few tiles and little waste."""
    if widest > 4 and count % widest and count % (widest - 1) == 0:
        return widest - 1
    return -(-count // -(-count // max(widest, 1)))


def tiles(
    start: Whole, stop: Whole, dtype: np.dtype, may_overlap: bool = False
) -> Iterator[list[Whole]]:
    """A range in tiles, for a body that holds two numbers for each index and two more.

    If doing an index twice does no harm, and the range is no shorter than a tile, the last tile
    may reach back into the one before. That makes the addresses cheaper.
    """
    width, is_exact = max(registers(dtype) // 2 - 1, 1), False
    if isinstance(start, int) and isinstance(stop, int):
        width = even_width(max(stop - start, 1), width)
        is_exact = (stop - start) % width == 0
    elif isinstance(stop, int):
        width = even_width(-(-stop // 2), width)  # Such a range is half as long on average.
    count = stop - start
    is_tiny = isinstance(count, int) and count <= 4
    for first in loop(start, stop, width) if is_tiny else repeat(start, stop, width):
        if may_overlap and not (is_exact or is_tiny):
            first, is_exact = smaller(first, stop - width), True
        others = (first + i if is_exact else smaller(first + i, stop - 1) for i in range(1, width))
        yield [*dict.fromkeys([first, *others])]


class Cells:
    """Variables that change together."""

    def __init__(self, starts: Iterable[Number]) -> None:
        self._cells = [*map(Cell, starts)]

    @property
    def values(self) -> list[Number]:
        return [cell.value for cell in self._cells]

    @values.setter
    def values(self, new: Sequence[Number]) -> None:
        for cell, x in zip(self._cells, new, strict=True):
            cell.value = x


def put(x: Array, indices: Sequence[Whole], values: Sequence[Number]) -> None:
    for i, value in zip(indices, values, strict=True):
        x[i] = value


def sums(
    terms: Callable[[Whole], list[Number]], count: int, dtype: np.dtype, start: Whole, stop: Whole
) -> list[Number]:
    """So many sums over one range."""

    def add(start: Whole, stop: Whole, step: int) -> list[Number]:
        totals = Cells([-constant(0, dtype)] * count)  # LLVM leaves out the addition of -0.0.
        for i in repeat(start, stop, step) if step > 1 else loop(start, stop):
            new = add(i, smaller(i + step, stop), step // _RUN) if step > 1 else terms(i)
            totals.values = [x + y for x, y in zip(totals.values, new, strict=True)]
        return totals.values

    step = 1
    while not isinstance(stop, Index) and stop > 2 * _RUN * step:
        step *= _RUN
    return add(start, stop, step)


def inner_products(v: Array, a: Array, columns: Sequence[Whole], start: Whole = 0) -> list[Number]:
    """Those of `v[start:]`, conjugated, with the same part of some columns."""

    def terms(i: Whole) -> list[Number]:
        x = v[i].conj()
        return [x * a[i, j] for j in columns]

    return sums(terms, len(columns), a.dtype, start, v.shape[0])


def sum_of_squares(x: Array, start: Whole = 0, scale: Vector | None = None) -> Vector:
    def terms(i: Whole) -> list[Vector]:
        return [(x[i] if scale is None else x[i] * scale).squared()]

    return sums(terms, 1, real_type(x.dtype), start, x.shape[0])[0]


def largest(x: Array, start: Whole = 0) -> Vector:
    """The size of a vector's largest entry, from some entry on. NaNs are passed over."""
    size = Cell(constant(0, real_type(x.dtype)))
    for i in loop(start, x.shape[0]):
        size.value = maximum(x[i].size(), size.value)
    return size.value


def less_products(
    y: Array, a: Array, x: Array, rows: Sequence[Whole], inner: Iterable[Whole]
) -> list[Number]:
    """Some rows of `y - a[:, inner] @ x[inner]`. The terms are taken away one by one."""
    rest = Cells(y[i] for i in rows)
    for k in inner:
        factor = x[k]
        rest.values = [z - a[i, k] * factor for i, z in zip(rows, rest.values, strict=True)]
    return rest.values


def rotate(x: Array, y: Array, cosine: Vector, sine: Number) -> None:
    """Multiply `[x, y]` from the right by `[[cosine, sine], [-conj(sine), cosine]]`."""
    for i in loop(x.shape[0]):
        a, b = x[i], y[i]
        x[i], y[i] = a * cosine - b * sine.conj(), b * cosine + a * sine
