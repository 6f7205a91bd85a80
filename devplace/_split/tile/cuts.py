"""The words of tiling: how a value is cut, and how a node works on the tiles of its operands.

Cut(axis=0, length=1000)             # f32[1000,64] by rows
Cut(axis=0, length=1000, inner=8)    # f32[8000,64], once a reshape has merged 8 heads into them
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from devplace._compat.types import Array, Aval
from devplace._split.graph import Node, Op, Value

Shape = tuple[int, ...]


class Cut(NamedTuple):
    """An axis, seen as `outer * length * inner` elements. A tile has some of the `length` rows."""

    axis: int
    length: int
    inner: int = 1

    def spread(self, shape: Shape) -> Shape:
        """A shape in which the three factors of the axis are axes of their own."""
        outer = shape[self.axis] // (self.length * self.inner)
        return (*shape[: self.axis], outer, self.length, self.inner, *shape[self.axis + 1 :])

    def size(self, shape: Shape, rows: int) -> int:
        """The size of the axis in a tile of so many rows."""
        return shape[self.axis] // self.length * rows

    def reshaped(self, old: Shape, new: Shape) -> "Cut | None":
        """The same rows after a reshape, unless that splits them over two axes."""
        stride = self.inner * math.prod(old[self.axis + 1 :])
        for axis, size in enumerate(new):
            inner, left = divmod(stride, math.prod(new[axis + 1 :]))
            if inner and not left and size % (self.length * inner) == 0:
                return Cut(axis, self.length, inner)
        return None


class Shift(NamedTuple):
    """Row `j` of a result comes from row `scale * j + offset` of an operand's `length` rows."""

    scale: int
    offset: int
    length: int

    def count(self, rows: int) -> int:
        """How many of the operand's rows are read for so many of the result's."""
        return rows

    def of(self, numbers: Array) -> Array:
        """Which those are. Some may lie beyond the operand's ends."""
        return numbers * self.scale + self.offset


class Halo(NamedTuple):
    """Row `j` of a result comes from a window of `reach` places, from `stride * j - before` on.

    The operand has `length` rows, `dilation` places apart. A tile's rows must be neighbours.
    """

    stride: int
    before: int
    reach: int
    dilation: int
    length: int

    def places(self, rows: int) -> int:
        """How far the windows of so many rows extend together."""
        return self.stride * (rows - 1) + self.reach

    def count(self, rows: int) -> int:
        return -(-self.places(rows) // self.dilation)

    def of(self, numbers: Array) -> Array:
        first = -((self.before - self.stride * numbers[0]) // self.dilation)
        return first + lax.iota(numbers.dtype, self.count(len(numbers)))


Shifts = tuple[Shift | Halo, ...]
"""How a tile's rows follow from those of the trip."""


def extended(shifts: Shifts, new: Shift | Halo | None) -> Shifts:
    """Two halos in a row become one, so that paths which reach as far share their tile."""
    last = shifts[-1] if shifts else None
    if isinstance(last, Halo) and isinstance(new, Halo) and last.dilation == 1:
        stride, before = new.stride * last.stride, new.stride * last.before + new.before
        return *shifts[:-1], Halo(stride, before, new.places(last.reach), new.dilation, new.length)
    return (*shifts, new) if new else shifts


def count_of(shifts: Shifts, rows: int) -> int:
    """The rows of a tile, in a trip over so many."""
    return functools.reduce(lambda count, shift: shift.count(count), shifts, rows)


INTO = "into"
"""The join of an operation that updates its first operand. Each trip updates the last one's result.
"""
SAME = "same"
"""The join of a result that every trip computes in full, such as an inner loop's counter."""


@dataclasses.dataclass(frozen=True, eq=False)
class Way:
    """One way to do a node in slices."""

    node: Node
    length: int
    """The number of rows."""
    operands: tuple[Cut | None, ...]
    """For each of `operands_of(node)`. One that has no cut is needed whole."""
    results: tuple[Cut | str, ...]
    """For a result that has no cut, the function of `lax` that joins the trips' shares of it."""
    shifts: tuple[Shift | Halo | None, ...] = ()
    """For each operand, if its rows are not those of the results."""
    work: Callable[..., Sequence[Array]] | None = None
    """What to compute, if not the node itself. It takes the numbers of the rows, and the tiles.

    For a way with a `Halo` those numbers may lie beyond the ends. For others the nearest stand in.
    """
    inside: Mapping[Node, "Way"] = dataclasses.field(default_factory=dict)
    """For a loop or a branch, the ways of those nodes in its bodies that touch the rows."""

    @property
    def scratch(self) -> int:
        """The bytes that XLA holds for each row while it runs, besides its tiles."""
        copies = self.node.operation.scratch if isinstance(self.node, Op) else 0
        return copies and copies * max(4 * v.aval.size for v in self.node.outputs) // self.length

    @property
    def has_halo(self) -> bool:
        return any(isinstance(shift, Halo) for shift in self.shifts)

    def needs(self) -> list[tuple[Value, Cut | None, Shift | Halo | None]]:
        shifts = self.shifts or [None] * len(self.operands)
        return [*zip(operands_of(self.node), self.operands, shifts, strict=True)]

    def cuts(self) -> dict[Value, Cut]:
        """The results that come in tiles."""
        pairs = zip(self.node.outputs, self.results, strict=True)
        return {value: cut for value, cut in pairs if isinstance(cut, Cut)}

    def shares(self) -> dict[Value, str]:
        """The other results, each with its join."""
        pairs = zip(self.node.outputs, self.results, strict=True)
        return {value: join for value, join in pairs if isinstance(join, str)}


def is_narrow(aval: Aval) -> bool:
    """Whether the shares of a sum of this type are computed in float32."""
    return jnp.issubdtype(aval.dtype, jnp.floating) and aval.dtype.itemsize < 4


def operands_of(node: Node) -> tuple[Value, ...]:
    """A node's inputs, and then what its bodies take from outside."""
    if not node.bodies:
        return node.inputs
    return (*node.inputs, *dict.fromkeys(v for body in node.bodies for v in body.free))
