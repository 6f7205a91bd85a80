"""Exact changes of basis that make a general matrix's eigenvalues less sensitive to rounding.

A row or a column that is zero but for the diagonal gives an eigenvalue away. Moving it to the end
or the start keeps that value out of the iteration, so a triangular matrix's values are exact. Then
each other row and its column are scaled by a power of two, until they have about the same norm.
"""

import functools
import operator

import numpy as np

from devplace._kernels import code, permutations
from devplace._kernels.code import Whole, backwards, loop, repeat
from devplace._kernels.matrix import Array, Cell, copy_into, stored, workspace, zeros
from devplace._kernels.tiles import Cells
from devplace._kernels.vector import (
    BOOL,
    INT,
    Vector,
    constant,
    counter,
    maximum,
    minimum,
    real_type,
    scales,
    sqrt,
    where,
)

_MOST_ROUNDS = 40
"""Of scaling. It is correct to stop at any time, and most matrices need one or two."""

_GAIN = 0.95
"""A row and its column are scaled if that brings the sum of their norms below this share."""


def _norms(a: Array, i: Whole, keys: Array, with_diagonal: bool) -> list[Vector]:
    """The 1-norms of row and column `i`, among the rows and columns that are not isolated."""
    norms = Cells([constant(0, real_type(a.dtype))] * 2)
    for j in repeat(0, a.shape[0]):
        counts = keys[j].equals(0)
        if not with_diagonal:
            counts &= ~counter(i).equals(counter(j))
        sizes = (functools.reduce(operator.add, map(abs, x.parts)) for x in (a[i, j], a[j, i]))
        norms.values = [y + where(counts, x, 0) for x, y in zip(sizes, norms.values, strict=True)]
    return norms.values


def isolate(a: Array) -> Array:
    """Keys to sort the rows by: negative for those that go first, and positive for the last."""
    n = a.shape[0]
    keys, left = stored(zeros((n,), INT)), Cell(constant(n, INT))
    with code.Exit() as done:
        for _ in repeat(0, n):
            before = left.value
            for i in backwards(0, n):
                row, column = (x.equals(0) for x in _norms(a, i, keys, with_diagonal=False))
                is_new = keys[i].equals(0) & (row | column)
                keys[i] = where(is_new, where(row, left.value, -left.value), keys[i])
                left.value = where(is_new, left.value - 1, left.value)
            done.unless((left.value < before).any())
    return keys


def equalize(a: Array, keys: Array) -> Array:
    """Overwrite `a` with `inv(D) @ a @ D`, and give the diagonal of D."""
    n, real = a.shape[0], real_type(a.dtype)
    d = stored(Array((n,), real, lambda _: constant(1, real)))
    bound = 2.0 ** (np.finfo(real).maxexp // 2 - 4)  # Scaling the vectors back must not overflow.
    with code.Exit() as done:
        for _ in repeat(0, _MOST_ROUNDS):
            is_moving = Cell(constant(False, BOOL))
            for i in repeat(0, n):
                # Counting the diagonal stops where more scaling would only spoil the vectors.
                row, column = _norms(a, i, keys, with_diagonal=True)
                wanted = d[i] * (sqrt(row) / sqrt(column * 0.5))
                _, new = scales(minimum(maximum(wanted, 1 / bound), bound))
                factor = new / d[i]
                is_better = column * factor + row / factor < (column + row) * _GAIN
                is_better &= keys[i].equals(0) & (minimum(row, column) > 0)
                is_moving.value |= is_better
                with code.when(is_better.any()):
                    factor, diagonal = where(is_better, factor, 1), a[i, i]
                    inverse = 1 / factor
                    d[i] *= factor
                    for j in repeat(0, n):
                        a[j, i] *= factor
                        a[i, j] *= inverse
                    a[i, i] = diagonal
            done.unless(is_moving.value.any())
    return d


def permute(a: Array, keys: Array) -> Array:
    """Sort the rows and the columns of `a` by their keys. Gives where each has gone."""
    ranks, is_moved = permutations.ranks(keys), Cell(constant(False, BOOL))
    for i in loop(a.shape[0]):
        is_moved.value |= ~ranks[i].equals(counter(i))
    with code.when(is_moved.value.any()):
        halfway = workspace(a.shape, a.dtype)
        for _ in repeat(0, 2):  # The columns, and after a transposition the rows.
            copy_into(permutations.move_columns(a, ranks, halfway).T, a)
    return ranks
