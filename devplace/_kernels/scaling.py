"""The copy that an iteration starts from: finite, and of a size whose powers do not overflow.

A matrix is multiplied by a power of two, which is exact. One that is not finite is replaced by
zeros, so that it holds up no other, and its results are made NaN at the end.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from devplace._kernels import vector
from devplace._kernels.code import Whole, loop
from devplace._kernels.matrix import Array, Cell
from devplace._kernels.vector import Number, Vector, constant, real_type, scales, where

_EXPONENT = 28
"""The norm is brought to about `2**28` at most, so that fourth powers fit in float32."""


class Scale(NamedTuple):
    size: Vector
    """That of the copy's largest entry."""
    inverse: Vector
    """What turns the copy back into the matrix."""
    is_finite: Vector


def epsilon(dtype: np.dtype) -> float:
    return float(np.finfo(dtype).eps)


def _entries(shape: Sequence[int], lower_only: bool) -> Iterator[tuple[Whole, Whole]]:
    return ((i, j) for i in loop(shape[0]) for j in loop(i + 1 if lower_only else shape[1]))


def scaled(a: Array, lower_only: bool = False) -> tuple[Array, Scale]:
    """The copy as a rule for its entries."""
    (m, n), real = a.shape, real_type(a.dtype)
    # As integers, magnitudes keep their order, and NaN is above infinity.
    bits = np.dtype(f"i{real.itemsize}")
    most = Cell(constant(0, bits))
    for at in _entries(a.shape, lower_only):
        for part in a[at].parts:
            most.value = most.value.intrinsic("smax", abs(part).cast("bitcast", bits))
    size = most.value.cast("bitcast", real)
    is_finite = size < math.inf
    size = where(is_finite, size, 0)
    factor, inverse = scales(size, _EXPONENT - math.ceil(math.log2(m * n) / 2))
    copy = Array(a.shape, a.dtype, lambda *at: where(is_finite, a[at] * factor, 0), computes=True)
    return copy, Scale(size * factor, inverse, is_finite)


def scale_into(a: Array, target: Array, lower_only: bool = False) -> Scale:
    copy, scale = scaled(a, lower_only)
    for at in _entries(a.shape, lower_only):
        target[at] = copy[at]
    return scale


def failure(is_good: Vector, dtype: np.dtype) -> Vector:
    """Zero for a matrix whose results are good, and otherwise NaN."""
    return where(is_good, constant(0, real_type(dtype)), math.nan)


def or_nan(x: Number, failed: Vector) -> Number:
    """Adding 0 also turns -0.0 into 0.0. That sign can depend on how long the neighbours took."""
    return vector.from_parts([part + failed for part in x.parts])


def finished(a: Array, failed: Vector, factor: Number = None) -> Array:
    """A result, times a factor if there is one."""

    def entry(*at: Whole) -> Number:
        return or_nan(a[at] if factor is None else a[at] * factor, failed)

    return Array(a.shape, a.dtype, entry, computes=True)
