"""How the lanes of a block share a QR iteration, though each matrix converges in its own way.

Where an entry next to the diagonal has become negligible, a matrix *splits*. Its *window* is the
last piece that is still too long, and a *sweep* chases a bulge from one end of that to the other:

    lane 0    . . [x x x x] . .
    lane 1    [x x x] . . . . .
    sweep     [- - - - - -]

The sweep covers all the windows. Outside its own a lane has no bulge, so its steps there are the
identity and change nothing. A matrix thus gets the same bits whatever is beside it.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from devplace._kernels import code
from devplace._kernels.code import Index, Whole, repeat
from devplace._kernels.matrix import Cell
from devplace._kernels.permutations import highest, lowest
from devplace._kernels.tiles import Cells
from devplace._kernels.vector import INT, Number, Vector, constant, counter, where


class Window(NamedTuple):
    """Step `k` concerns rows `k` and `k + 1`, and is in a lane's window if `low <= k < high`."""

    low: Vector
    high: Vector
    first: Index
    """The least `low`."""
    last: Index
    """The greatest `high`."""
    sweep: Index
    """How many sweeps came before."""

    def steps(self) -> Iterator[Index]:
        return repeat(self.first, self.last)

    def starts_at(self, k: Whole) -> Vector:
        return self.low.equals(counter(k))

    def holds(self, k: Whole) -> Vector:
        return (self.low <= counter(k)) & (counter(k) < self.high)


def keep(cells: Cells, condition: Vector, new: Sequence[Number]) -> None:
    """Set variables in the lanes where a condition holds."""
    cells.values = [where(condition, x, old) for x, old in zip(new, cells.values, strict=True)]


class Sweeps:
    """A loop over the sweeps of an `n` by `n` matrix, of which there are `most` at most.

    `split(k)` sets the entry between rows `k` and `k + 1` to zero where it is negligible, and says
    where. A piece needs no more sweeps if it has up to `longest` rows.
    """

    def __init__(self, n: int, most: int, split: Callable[[Whole], Vector], longest: int = 1):
        self._n, self._most, self._split, self._longest = n, most, split, longest
        self._high = Cell(constant(0, INT))

    def __iter__(self) -> Iterator[Window]:
        reach = code.Indices(1)
        reach[0] = self._n - 1
        with code.Exit() as done:
            for sweep in repeat(0, self._most):
                piece = Cell(constant(0, INT))
                ends = Cells([constant(self._n, INT), constant(0, INT)])
                for k in repeat(0, reach[0]):
                    row = counter(k + 1)
                    piece.value = where(self._split(k), row, piece.value)
                    keep(ends, piece.value + self._longest <= row, [piece.value, row])
                low, high = ends.values
                self._high.value = high
                done.unless((high > 0).any())
                reach[0] = last = highest(high)
                yield Window(low, high, lowest(low), last, sweep)

    @property
    def has_converged(self) -> Vector:
        return self._high.value.equals(0)
