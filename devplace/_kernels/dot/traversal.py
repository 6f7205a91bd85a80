"""In what order a kernel reads the weights, and how threads share them.

The loops follow the largest stored array through memory, whatever the product's axes mean. The
digit that steps from one of its entries to the next goes in the lanes. That leaves two cases:

    w[n, k]    The lanes are summed. Sums stay in registers along a few rows, and are added up last.
    w[k, n]    The lanes are results. A few rows are added into the sums, which stay in the cache.

A *tile* is what one trip of the innermost loop does, and a *task* is what a thread claims. Tasks
cut the outermost loops, so that each reads one stretch of memory. Where that cuts a sum, each part
has its own result. The cuts follow from shapes alone, so any number of threads gives the same bits.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from devplace._kernels.dot import numbers, tuning
from devplace._kernels.dot.formulas import Formula
from devplace._kernels.dot.terms import Digit, Term
from devplace._kernels.dot.tuning import Shape

_MOST_UNROLLED = 16
_FEWEST_LANES = 4


class Loop(NamedTuple):
    digit: Digit
    step: int
    """How many of the digit's values a tile has."""
    share: int
    """How many of them a task has."""

    @property
    def tasks(self) -> int:
        return -(-self.digit.size // self.share)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """All that a kernel's code depends on."""

    weight: Term
    main: Term
    """The load that reads the most."""
    loops: tuple[Loop, ...]
    """The outermost first."""
    lane: Digit
    rows: Digit
    summed: frozenset[Digit]
    ahead: tuple[Digit, int] | None
    """Along which digit, and how far, the weights are asked for in advance."""
    activations: tuple[Digit, ...]
    results: tuple[Digit, ...]
    """The axes of those two arrays. The results have one more in front, for the parts."""

    @property
    def tasks(self) -> int:
        return math.prod(loop.tasks for loop in self.loops)

    @property
    def parts(self) -> int:
        return math.prod(loop.tasks for loop in self.loops if loop.digit in self.summed)


def tiling_for(formula: Formula, shape: Shape) -> Tiling | None:
    """None if no stored array is read in runs that fill the lanes."""
    terms = [*formula.weight.walk()]
    main = max((t for t in terms if t.name == "load"), key=_bits_read, default=None)
    if main is None:
        return None
    choosing = {d for t in terms if t.name == "choice" for d in t.place.digits}
    unrolled = [d for d in formula.digits if d in choosing or d not in main.digits]
    # A digit that only picks a position, as of an expert, has no stride and goes outermost.
    moving = [d for d in formula.digits if d not in unrolled]
    moving.sort(key=lambda d: -(main.place.stride(d) or math.inf))
    if not moving or _count(unrolled) > _MOST_UNROLLED:
        return None
    lane, rows = moving[-1], Digit(-1, 1, shape.rows)
    is_looked_up = any(lane in position.term.digits for position, _ in main.place.positions)
    if main.place.stride(lane) != 1 or lane.size < _FEWEST_LANES or is_looked_up:
        return None

    summed = frozenset(d for d in formula.digits if d.axis in shape.contracted)
    inner = [*itertools.takewhile(lambda d: (d in summed) == (lane in summed), moving[::-1])][::-1]
    outer = moving[: len(moving) - len(inner)]
    steps = dict.fromkeys(moving, 1) | {d: d.size for d in unrolled}
    steps[rows] = -(-rows.size // -(-rows.size // tuning.TILE_ROWS))
    sums = max(tuning.SUMS // (steps[rows] * _count([d for d in unrolled if d not in summed])), 1)
    if lane in summed:
        streams, vectors = min(tuning.STREAMS, sums), tuning.VECTORS
    else:
        streams = tuning.STREAMS if rows.size == 1 else tuning.STREAMS_FOR_MANY_ROWS
        vectors = min(tuning.VECTORS, sums)
    # Unpacked numbers lengthen a tile, which has to fit the processor's cache of decoded code.
    vectors = min(vectors, max(2 * tuning.VECTORS // _count(unrolled), 1))
    steps[lane] = min(vectors * tuning.LANES, lane.size)
    ahead = None
    if outer:
        steps[outer[-1]] = min(streams, outer[-1].size)
        ahead = (outer[-1], steps[outer[-1]] * tuning.TILES_AHEAD) if tuning.TILES_AHEAD else None

    shares = {d: d.size for d in steps}
    if lane not in summed:
        room = tuning.CACHED_BYTES // (4 * rows.size * _count([*{*unrolled} - summed]))
        for d in reversed(inner):
            shares[d] = _share(d, steps[d], -(-d.size // max(room, 1)))
            room //= shares[d]
    wanted = min(shape.size // tuning.WEIGHTS_FOR_A_TASK, tuning.MOST_TASKS)
    for d in outer or inner:
        cuts = {d: -(-d.size // n) for d, n in shares.items()}
        most = min(wanted, tuning.MOST_PARTS) if d in summed else wanted
        shares[d] = _share(d, steps[d], max(most // math.prod(cuts.values()), 1) * cuts[d])

    def layout(digits: Sequence[Digit]) -> tuple[Digit, ...]:
        return (rows, *sorted(digits, key=lambda d: d == lane))

    return Tiling(
        formula.weight,
        main,
        tuple(Loop(d, steps[d], shares[d]) for d in (*unrolled, *outer, rows, *inner)),
        lane,
        rows,
        summed,
        ahead,
        layout([d for d in formula.digits if d in summed or d.axis in shape.batch]),
        layout([d for d in formula.digits if d not in summed]),
    )


def _count(digits: Sequence[Digit]) -> int:
    return math.prod(d.size for d in digits)


def _bits_read(load: Term) -> int:
    return _count(load.place.digits) * numbers.bits(load.dtype)


def _share(digit: Digit, step: int, tasks: int) -> int:
    """Whole tiles, for about so many tasks."""
    return min(-(-digit.size // (tasks * step)) * step, digit.size)
