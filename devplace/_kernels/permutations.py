"""Positions that differ from lane to lane, as those of a pivot or of a sorted value do.

An address is the same in all lanes. So each position that some lane wants is visited in turn, with
a mask for the lanes whose turn it is:

    for is_wanted, i in places(pivot, k + 1, n):
        found.value = where(is_wanted, x[i], found.value)
"""

from collections.abc import Iterator

from devplace._kernels import code
from devplace._kernels.code import Index, Whole, loop
from devplace._kernels.matrix import Array, Cell, Dense
from devplace._kernels.vector import (
    INT,
    Vector,
    constant,
    counter,
    lane_numbers,
    vector_type,
    where,
)


def _reduced(name: str, positions: Vector) -> Index:
    intrinsic = f"vector.reduce.{name}.v{code.current().lanes}i32"
    scalar = code.call(intrinsic, "i32", (vector_type(INT), positions.name))
    return code.index(f"sext i32 {scalar} to i64")


def lowest(positions: Vector) -> Index:
    """The least in any lane."""
    return _reduced("smin", positions)


def highest(positions: Vector) -> Index:
    return _reduced("smax", positions)


def places(positions: Vector, start: Whole, stop: int) -> Iterator[tuple[Vector, Whole]]:
    """A loop that meets each lane's position once. Any that is below `start` may be left out."""
    lanes = code.current().lanes
    if stop <= lanes:
        yield from ((positions.equals(counter(i)), i) for i in loop(start, stop))
        return
    for lane in code.repeat(0, lanes):
        yield lane_numbers().equals(counter(lane)), positions.in_lane(lane)


def ranks(keys: Array) -> Array:
    """Where each key stands when they are sorted to rise. Equal keys keep their order.

    No key may be NaN.
    """
    n = keys.shape[0]
    result = Dense((n,), INT)
    for i in loop(n):
        rank = Cell(constant(0, INT))
        for j in loop(i):
            rank.value += (keys[j] <= keys[i]).cast("zext", INT)
        for j in loop(i + 1, n):
            rank.value += (keys[j] < keys[i]).cast("zext", INT)
        result[i] = rank.value
    return result


def move_columns(source: Array, positions: Array, target: Array) -> Array:
    """`target[:, positions] = source`, for positions that are a permutation."""
    m, n = source.shape
    for j in loop(n):
        for is_here, place in places(positions[j], 0, n):
            for i in loop(m):
                target[i, place] = where(is_here, source[i, j], target[i, place])
    return target


def moved(x: Array, positions: Array) -> Array:
    """The vector that has each entry of `x` at its position."""
    shape = (1, *x.shape)
    return move_columns(x.reshape(shape), positions, Dense(shape, x.dtype)).reshape(x.shape)


def as_matrix(positions: Array, entries: Array) -> Array:
    """The matrix that has each row's one entry at that row's position, and otherwise zeros."""
    return Array(
        entries.shape * 2,
        entries.dtype,
        lambda i, j: where(positions[i].equals(counter(j)), entries[i], 0),
    )
