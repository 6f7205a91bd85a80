"""The words of tiling: how a value is cut, and how a node works on the tiles of its operands.

Cut(axis=0, length=1000)             # f32[1000,64] by rows
Cut(axis=0, length=1000, inner=8)    # f32[8000,64], once a reshape has merged 8 heads into them
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from devplace._compat.types import Array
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
    shifts: tuple[Shift | None, ...] = ()
    """For each operand, if its rows are not those of the results."""
    work: Callable[..., Sequence[Array]] | None = None
    """What to compute, if not the node itself. It takes the numbers of the rows, and the tiles."""
    inside: Mapping[Node, "Way"] = dataclasses.field(default_factory=dict)
    """For a loop or a branch, the ways of those nodes in its bodies that touch the rows."""

    @property
    def scratch(self) -> int:
        """The bytes that XLA holds for each row while it runs, besides its tiles."""
        copies = self.node.operation.scratch if isinstance(self.node, Op) else 0
        return copies and copies * max(4 * v.aval.size for v in self.node.outputs) // self.length

    def needs(self) -> list[tuple[Value, Cut | None, Shift | None]]:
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


def operands_of(node: Node) -> tuple[Value, ...]:
    """A node's inputs, and then what its bodies take from outside."""
    if not node.bodies:
        return node.inputs
    return (*node.inputs, *dict.fromkeys(v for body in node.bodies for v in body.free))
