"""Which products get the kernel for few rows, and the sizes that it is tuned by.

    f32[1,2048] @ bf16[2048,2048]      the kernel
    f32[512,2048] @ bf16[2048,2048]    XLA: arithmetic bounds it, and XLA is good at that
    f32[1,64] @ bf16[64,64]            XLA: there is too little to repay compiling a kernel

The answer follows from an equation's types and parameters alone. `benchmarks/generate.py rows`
measures both ways for each number of rows.
"""

import math
from typing import NamedTuple

from devplace._compat.types import Eqn
from devplace._kernels import linking
from devplace._kernels.dot import numbers

MOST_ROWS = 16
"""How many rows of activations each weight may meet."""

MOST_RAGGED_ROWS = 64
"""The rows of a `ragged_dot`, for which XLA multiplies every row by every group."""

FEWEST_WEIGHTS = 2**18

_SMALLEST_MATRIX = 2**13
"""A batch of smaller matrices is better done with one in each lane."""

_SHORTEST_ROW = 16

LANES = 8

STREAMS = 4
"""How many rows of the stored weights are read side by side."""

STREAMS_FOR_MANY_ROWS = 8
"""The same where the sums are in memory and there are several rows, so that stores are fewer."""

VECTORS = 4
"""How many vectors of each of those rows a tile has, at most."""

TILE_ROWS = 4
"""How many rows of activations a tile has. For more, a weight is decoded again."""

SUMS = 8
"""How many running sums a tile keeps in registers."""

TILES_AHEAD = 1
"""The weights that are asked for in advance are so many tiles of rows further on. 0 is for none."""

CACHED_BYTES = 24 * 1024
"""How much of the result a task adds to again and again. It should fit the first-level cache."""

WEIGHTS_FOR_A_TASK = 2**16
MOST_TASKS = 64
MOST_PARTS = 16
"""Sums are cut only to make up this many tasks, since each part is written out and added again."""

WEIGHTS_FOR_A_THREAD = 2**18
"""Reading this many should repay waking a thread. They count once for each tile of rows."""

PRODUCTS = frozenset({"dot_general", "ragged_dot_general"})


class Shape(NamedTuple):
    """A product as activations times weights."""

    side: int
    """Which operand the weights are."""
    weights: tuple[int, ...]
    """Their shape. For a `ragged_dot` it has one matrix for each row."""
    batch: tuple[int, ...]
    contracted: tuple[int, ...]
    order: tuple[int, ...]
    """The activations' axes: the rows, and then those that the weights have, in the same order."""
    rows: int

    @property
    def size(self) -> int:
        return math.prod(self.weights)


def shape_of(eqn: Eqn) -> Shape | None:
    shapes = [v.aval.shape for v in eqn.invars[:2]]
    if eqn.primitive.name == "dot_general":
        side = int(math.prod(shapes[1]) >= math.prod(shapes[0]))
        contracted, batch = eqn.params["dimension_numbers"]
        weights = shapes[side]
    else:
        dims = eqn.params["ragged_dot_dimension_numbers"]
        contracted, batch = dims.dot_dimension_numbers
        groups = [*dims.lhs_ragged_dimensions, *dims.rhs_group_dimensions, *contracted[0]]
        is_plain = groups == [0, 0, 1] and len(shapes[0]) == 2 and not batch[0]
        if not is_plain or eqn.params["group_offset"] is not None:
            return None
        side, batch, weights = 1, ((0,), (0,)), (shapes[0][0], *shapes[1][1:])
    other = 1 - side
    pairs = zip([*batch[side], *contracted[side]], [*batch[other], *contracted[other]], strict=True)
    shared = [theirs for _, theirs in sorted(pairs)]
    rows = [axis for axis in range(len(shapes[other])) if axis not in shared]
    count = math.prod(shapes[other][axis] for axis in rows)
    return Shape(side, weights, (*batch[side],), (*contracted[side],), (*rows, *shared), count)


def is_worth_a_kernel(eqn: Eqn) -> bool:
    if eqn.primitive.name not in PRODUCTS:
        return False
    types = [v.aval for v in (*eqn.invars[:2], *eqn.outvars)]
    if not all(isinstance(n, int) and n > 0 for aval in types for n in aval.shape):
        return False
    shape = shape_of(eqn)
    if shape is None or shape.rows > MOST_ROWS or shape.size < FEWEST_WEIGHTS:
        return False
    matrices = math.prod(shape.weights[axis] for axis in shape.batch)
    if eqn.primitive.name != "dot_general" and matrices > MOST_RAGGED_ROWS:
        return False
    last = next(n for n in reversed(shape.weights) if n > 1)
    if shape.size // matrices < _SMALLEST_MATRIX or last < _SHORTEST_ROW:
        return False
    # A precision of any other form is an algorithm, which says how to round.
    is_ordinary = isinstance(eqn.params["precision"], tuple | None)
    is_real = types[2].dtype.name in ("float32", "bfloat16", "float16")
    if not (is_ordinary and is_real and linking.is_available()):
        return False
    return all(numbers.can_read(aval.dtype) for aval in types[:2])
