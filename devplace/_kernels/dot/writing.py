"""The code for one task of a product: its loops, and the tile inside them.

    void block(void **arrays, char *scratch, int64 task, int64 tasks)

`arrays` holds the addresses of the activations, of what the formula loads, and of the results.
Each term is computed in the outermost loop that has all its digits, so a scale is read once for its
group, and two numbers that share a byte share its load.
"""

import functools
import itertools
import math
from collections import ChainMap, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from devplace._kernels import code, vector
from devplace._kernels.code import Index, Whole
from devplace._kernels.dot import memory, numbers, tuning
from devplace._kernels.dot.factors import factors_of
from devplace._kernels.dot.numbers import FLOAT
from devplace._kernels.dot.terms import Affine, Digit, Position, Term, flat
from devplace._kernels.dot.traversal import Loop, Tiling
from devplace._kernels.matrix import Cell
from devplace._kernels.one_block import Block
from devplace._kernels.vector import BOOL, Vector

Point = dict[Digit, int]
"""A place in a tile: how far each digit is from the tile's start."""


class _Span(NamedTuple):
    """The values that a digit has in the current tile."""

    start: Whole
    length: int


@functools.lru_cache(maxsize=256)
def write(tiling: Tiling, stored: int) -> Block:
    with code.writing(code.Function(tuning.LANES)) as function:
        _Writer(tiling, stored).task(Index({"%task": 1}))
    head = (
        "define internal void @block(ptr %arrays, ptr %scratch, i64 %task, i64 %tasks) noinline {"
    )
    lines = [*function.declarations, head, *function.entry, *function.body, "ret void\n}"]
    return Block(
        "\n".join(lines), operand_count=1 + stored, result_count=1, lanes=1, scratch_bytes=0
    )


def _entry_of(digits: Sequence[Digit]) -> Affine:
    return flat([*map(Affine.of, digits)], [d.size for d in digits])


class _Writer:
    def __init__(self, tiling: Tiling, stored: int) -> None:
        self._tiling, self._lane = tiling, tiling.lane
        self._activations, *self._stored, self._results = (
            code.value(f"load ptr, ptr {code.address('%arrays', 8 * i)}") for i in range(stored + 2)
        )
        self._stored.append(self._activations)
        self._activation = Term("load", FLOAT, detail=-1, place=_entry_of(tiling.activations))
        self._result = _entry_of(tiling.results)
        self._weight, self._offset, self._scale = self._factors = factors_of(tiling)
        self._firsts: dict[Digit, Whole] = {}
        self._spans: dict[Digit, _Span] = {}
        self._known = ChainMap[Hashable, Vector]()

    def task(self, number: Whole) -> None:
        tiling, part = self._tiling, Index({})
        for loop in reversed(tiling.loops):
            which: Whole = 0
            if loop.tasks > 1:
                number, which = number // loop.tasks, number % loop.tasks
            if loop.digit in tiling.summed:
                part = part * loop.tasks + which
            self._firsts[loop.digit] = which * loop.share
        size = math.prod(d.size for d in tiling.results)
        self._results = code.address(self._results, part * size * FLOAT.itemsize)

        self._nest([loop for loop in tiling.loops if loop.digit not in tiling.summed], self._clear)
        is_summed = [loop.digit in tiling.summed for loop in tiling.loops]
        count = len(is_summed) - is_summed[::-1].index(False)
        self._nest(tiling.loops[:count], lambda: self._sum(tiling.loops[count:]), hoists=True)

    # Loops.

    def _nest(self, loops: Sequence[Loop], body: Callable[[], None], hoists: bool = False) -> None:
        if not loops:
            return body()
        if hoists and loops[0].step < loops[0].digit.size:
            for term in filter(None, (self._activation, *self._factors)):
                self._hoist(term)
        for span in self._tiles(loops[0]):
            self._spans[loops[0].digit], self._known = span, self._known.new_child()
            self._nest(loops[1:], body, hoists)
            self._known = self._known.parents
        del self._spans[loops[0].digit]

    def _tiles(self, loop: Loop) -> Iterator[_Span]:
        """A loop over the task's whole tiles, and then the short one that may end the digit."""
        size, first = loop.digit.size, self._firsts[loop.digit]
        whole = size - size % loop.step
        if loop.share == loop.step and whole == size:
            yield _Span(first, loop.step)
            return
        stop = code.smaller(first + loop.share, whole)
        yield from (_Span(start, loop.step) for start in code.repeat(first, stop, loop.step))
        if whole < size:
            end = code.written(first + loop.share)
            with code.when(code.value(f"icmp sge i64 {end}, {size}")):
                yield _Span(whole, size - whole)

    def _hoist(self, term: Term) -> None:
        """Compute whatever the loops that are open settle."""
        if not any(part.name == "load" for part in term.walk()):
            return  # LLVM folds constants only where they are used.
        if term.digits <= self._spans.keys():
            for point in self._points(term.digits):
                self._value(term, point)
        else:
            for part in term.parts:
                self._hoist(part)

    def _points(self, digits: Iterable[Digit]) -> list[Point]:
        """The tile's places along some digits. Those that share a load are neighbours."""
        order = [d for d in reversed(self._spans) if d in digits]
        ranges = (
            range(0, self._spans[d].length, tuning.LANES if d == self._lane else 1) for d in order
        )
        return [dict(zip(order, at, strict=True)) for at in itertools.product(*ranges)]

    def _width(self, point: Point) -> int:
        """How many lanes have a number."""
        if self._lane not in point:
            return 1
        return min(self._spans[self._lane].length - point[self._lane], tuning.LANES)

    # Sums.

    def _clear(self) -> None:
        for point in self._points(self._tiling.results):
            zero, place = vector.constant(0, FLOAT), self._whole(self._result, point)
            memory.store(self._results, place, zero, self._width(point))

    def _sum(self, loops: Sequence[Loop]) -> None:
        """Add to a tile of the results, over the innermost loops."""
        points = self._points(self._tiling.results)

        def before(point: Point) -> Vector:
            place = self._whole(self._result, point)
            return memory.load(self._results, place, FLOAT, self._width(point))

        is_across = self._lane in self._tiling.summed
        sums = [Cell(vector.constant(0, FLOAT) if is_across else before(p)) for p in points]
        self._nest(loops, lambda: self._tile(points, sums), hoists=True)
        for point, cell in zip(points, sums, strict=True):
            total = memory.total(cell.value) + before(point) if is_across else cell.value
            memory.store(self._results, self._whole(self._result, point), total, self._width(point))

    def _tile(self, points: Sequence[Point], sums: Sequence[Cell]) -> None:
        self._prefetch()
        shared = {d for term in filter(None, (self._offset, self._scale)) for d in term.digits}
        groups = defaultdict[Hashable, list[Point]](list)
        for at in self._points(self._tiling.summed):
            groups[tuple(i for d, i in at.items() if d in shared)].append(at)
        for group in groups.values():
            # Adding -0.0 changes nothing, so LLVM leaves it out.
            totals = [vector.constant(-0.0, FLOAT) if self._scale else cell.value for cell in sums]
            if self._offset:
                for i, point in enumerate(points):
                    first, *rest = (self._value(self._activation, at | point) for at in group)
                    totals[i] += self._real(self._offset, group[0] | point) * sum(rest, first)
            for at, (i, point) in itertools.product(group, enumerate(points)):
                weight = self._real(self._weight, at | point)
                totals[i] += weight * self._value(self._activation, at | point)
            for cell, total, point in zip(sums, totals, points, strict=True):
                if self._scale:
                    total = cell.value + total * self._real(self._scale, group[0] | point)
                cell.value = total

    def _real(self, term: Term, point: Point) -> Vector:
        """A term as a float32. A lane that has no number adds nothing to a sum across the lanes."""
        x = numbers.converted(self._value(term, point), term.dtype, FLOAT)
        if self._lane in self._tiling.summed and self._width(point) < tuning.LANES:
            return vector.where(memory.lane_numbers() < self._width(point), x, 0)
        return x

    def _prefetch(self) -> None:
        """The processor sees a new row coming only after it has waited for some of it."""
        if self._tiling.ahead is None:
            return
        main, (digit, distance) = self._tiling.main, self._tiling.ahead
        for point in self._points(main.digits):
            if point[self._lane] * main.dtype.itemsize % memory.LINE_BYTES == 0:
                place = self._whole(main.place, point) + main.place.stride(digit) * distance
                memory.prefetch(self._stored[main.detail], place, main.dtype)

    # Terms.

    def _value(self, term: Term, point: Point) -> Vector:
        key = term, *(point[d] for d in sorted(term.digits))
        if key not in self._known:
            self._known[key] = self._computed(term, point)
        return self._known[key]

    def _computed(self, term: Term, point: Point) -> Vector:
        if term.name == "constant":
            return numbers.constant(term.detail, term.dtype)
        if term.name == "load":
            return self._load(term, point)
        if term.name == "choice":
            which = self._whole(term.place, point)
            return self._value(term.operands[which], point)  # type: ignore[index]
        if term.name == "index":
            first = vector.counter(self._whole(term.place, point))
            first += memory.lane_numbers() * term.place.stride(self._lane)
            return sum((self._position(p, point) * n for p, n in self._varying(term.place)), first)
        return numbers.compute(term, [self._value(x, point) for x in term.operands])

    def _varying(self, place: Affine) -> list[tuple[Position, int]]:
        """The positions that differ from lane to lane."""
        return [(p, n) for p, n in place.positions if self._lane in p.term.digits]

    def _position(self, position: Position, point: Point) -> Vector:
        index = self._value(position.term, point)
        return numbers.clamped(index, position.term.dtype, position.size)

    def _whole(self, place: Affine, point: Point) -> Whole:
        """A place in the first lane, without the positions that vary."""
        total: Whole = place.constant
        for variable, n in place.multiples:
            if isinstance(variable, Digit):
                total += (self._spans[variable].start + point[variable]) * n
            elif self._lane not in variable.term.digits:
                total += memory.lane_of(self._position(variable, point), 0) * n
        return total

    def _load(self, term: Term, point: Point) -> Vector:
        base, first, dtype = self._stored[term.detail], self._whole(term.place, point), term.dtype
        stride, varying = term.place.stride(self._lane), self._varying(term.place)
        if not varying and stride == 0:
            return memory.load_one(base, first, dtype)
        if not varying and stride == 1:
            return memory.load(base, first, dtype, self._width(point))
        if not varying and stride == 2 and self._width(point) == tuning.LANES:
            return memory.load_alternate(base, first, dtype)
        indices = [(self._position(position, point), n) for position, n in varying]
        if stride == 0 and [n for _, n in varying] == [1] and dtype != BOOL:
            size, lanes = varying[0][0].size, tuning.LANES
            if size <= memory.MOST_SHUFFLED:
                starts = range(0, size, lanes)
                table = [memory.load(base, first + k, dtype, min(size - k, lanes)) for k in starts]
                return memory.look_up(table, indices[0][0])
        places = [
            sum((memory.lane_of(x, lane) * n for x, n in indices), first + lane * stride)
            for lane in range(self._width(point))
        ]
        return memory.load_each(base, places, dtype)
