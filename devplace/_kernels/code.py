"""Writing a function in LLVM's text form by running Python: its loops, branches and indices.

Python runs the body of a `loop` once, and what that writes becomes the body of a machine loop:

    for i in loop(n):
        y[i] = 2 * x[i]

An `Index` is a whole number that is known only when the kernel runs, such as that `i`. It is the
same in all lanes. Short loops are written out instead, and then `i` is a plain `int`.
"""

import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

_SHORT = 4
"""Any loop of up to this many trips is written out, so that a tiny matrix stays in registers."""
_MOST_COPIES = 48
"""How many copies of one statement nested loops may make, since each must be compiled."""
CHAINS = 4
"""How many trips of a long innermost loop are written side by side."""


@dataclasses.dataclass
class Buffer:
    """Room in the kernel's scratch memory, and the first and last stages that use it."""

    nbytes: int
    first: int
    last: int


class Function:
    """The function that is being written."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.declarations: dict[str, None] = {}
        self.entry: list[str] = []
        self.body: list[str] = []
        self.buffers: dict[str, Buffer] = {}
        self.stage = 0
        """Counts the operations so far. Buffers that no stage needs together share memory."""
        self.copies = 1
        self._numbers = itertools.count()

    def name(self) -> str:
        return f"%v{next(self._numbers)}"


_current = contextvars.ContextVar[Function]("kernel")
current = _current.get


@contextlib.contextmanager
def writing(function: Function) -> Iterator[Function]:
    token = _current.set(function)
    try:
        yield function
    finally:
        _current.reset(token)


def do(instruction: str) -> None:
    current().body.append(instruction)


def value(instruction: str) -> str:
    """Write an instruction, and give the name of its result."""
    function = current()
    name = function.name()
    function.body.append(f"{name} = {instruction}")
    return name


def call(intrinsic: str, returns: str, *args: tuple[str, str]) -> str:
    """Call one of LLVM's own functions. Each argument is a type and a value."""
    types = ", ".join(kind for kind, _ in args)
    current().declarations[f"declare {returns} @llvm.{intrinsic}({types})"] = None
    return value(f"call {returns} @llvm.{intrinsic}({', '.join(map(' '.join, args))})")


def _label(name: str) -> None:
    do(f"{name[1:]}:")


class Index:
    """A constant plus multiples of some variables. Sums fold, which keeps addresses simple."""

    def __init__(self, terms: dict[str, int], constant: int = 0) -> None:
        self.terms, self.constant = terms, constant

    def __add__(self, other: "Whole") -> "Index":
        if not isinstance(other, Index):
            return Index(self.terms, self.constant + other)
        names = self.terms | other.terms
        terms = {name: self.terms.get(name, 0) + other.terms.get(name, 0) for name in names}
        return Index(terms, self.constant + other.constant)

    def __mul__(self, factor: int) -> "Index":
        return Index({name: n * factor for name, n in self.terms.items()}, self.constant * factor)

    def __sub__(self, other: "Whole") -> "Index":
        return self + other * -1

    def __rsub__(self, other: int) -> "Index":
        return self * -1 + other

    def __floordiv__(self, divisor: int) -> "Index":
        return index(f"udiv i64 {written(self)}, {divisor}")

    def __mod__(self, divisor: int) -> "Index":
        return index(f"urem i64 {written(self)}, {divisor}")

    __radd__, __rmul__ = __add__, __mul__


Whole = int | Index


def index(instruction: str) -> Index:
    return Index({value(instruction): 1})


def written(i: Whole) -> str:
    """An index as an operand of an instruction."""
    if not isinstance(i, Index):
        return str(i)
    parts = [x if n == 1 else value(f"mul nsw i64 {x}, {n}") for x, n in i.terms.items() if n]
    if i.constant or not parts:
        parts.append(str(i.constant))
    total = parts[0]
    for part in parts[1:]:
        total = value(f"add nsw i64 {total}, {part}")
    return total


def address(base: str, offset: Whole) -> str:
    """A pointer so many bytes past another."""
    if isinstance(offset, Index):
        base = value(f"getelementptr inbounds i8, ptr {base}, i64 {written(Index(offset.terms))}")
        offset = offset.constant
    return value(f"getelementptr i8, ptr {base}, i64 {offset}") if offset else base


def smaller(i: Whole, j: Whole) -> Whole:
    if isinstance(i, Index) or isinstance(j, Index):
        return Index({call("smin.i64", "i64", ("i64", written(i)), ("i64", written(j))): 1})
    return min(i, j)


def larger(i: Whole, j: Whole) -> Whole:
    if isinstance(i, Index) or isinstance(j, Index):
        return Index({call("smax.i64", "i64", ("i64", written(i)), ("i64", written(j))): 1})
    return max(i, j)


class Indices:
    """A list of indices that a loop can change."""

    def __init__(self, count: int) -> None:
        self._base = current().name()
        current().entry.append(f"{self._base} = alloca [{count} x i64], align 8")

    def __getitem__(self, at: Whole) -> Index:
        return index(f"load i64, ptr {address(self._base, at * 8)}")

    def __setitem__(self, at: Whole, i: Whole) -> None:
        do(f"store i64 {written(i)}, ptr {address(self._base, at * 8)}")


def repeat(start: Whole, stop: Whole, step: int = 1) -> Iterator[Index]:
    """A machine loop, however short."""
    before, body, again, after, i, following = (current().name() for _ in range(6))
    first, end = written(start), written(stop)
    do(f"br label {before}")
    _label(before)
    do(f"br i1 {value(f'icmp slt i64 {first}, {end}')}, label {body}, label {after}")
    _label(body)
    do(f"{i} = phi i64 [{first}, {before}], [{following}, {again}]")
    yield Index({i: 1})
    do(f"br label {again}")
    _label(again)
    do(f"{following} = add nsw i64 {i}, {step}")
    do(f"br i1 {value(f'icmp slt i64 {following}, {end}')}, label {body}, label {after}")
    _label(after)


def _written_out(trips: range) -> Iterator[int]:
    function = current()
    before = function.copies
    function.copies *= max(len(trips), 1)
    yield from trips
    function.copies = before


def loop(start: Whole, stop: Whole | None = None, step: int = 1) -> Iterator[Whole]:
    """Like `range`."""
    if stop is None:
        start, stop = 0, start
    if not (isinstance(start, Index) or isinstance(stop, Index)):
        trips = range(start, stop, step)
        if len(trips) <= _SHORT and len(trips) * current().copies <= _MOST_COPIES:
            return _written_out(trips)
    return repeat(start, stop, step)


def backwards(start: Whole, stop: Whole) -> Iterator[Whole]:
    """Like `reversed(range(start, stop))`."""
    return (stop - 1 - step for step in loop(stop - start))


def chains(start: Whole, stop: Whole) -> Iterator[tuple[Whole, int]]:
    """An innermost loop, with each trip's place among those that are written side by side."""
    if isinstance(stop, Index):
        yield from ((i, 0) for i in repeat(start, stop))
        return
    rest = start
    if stop - (0 if isinstance(start, Index) else start) > 2 * CHAINS:
        rest = stop - (stop - start) % CHAINS
        for first in repeat(start, rest, CHAINS):
            yield from ((first + k, k) for k in range(CHAINS))
    if isinstance(rest, Index):
        yield from ((i, 0) for i in repeat(rest, stop))
    else:
        yield from ((i, 0) for i in range(rest, stop))


def each(start: Whole, stop: Whole | None = None) -> Iterator[Whole]:
    """Like `loop`, for an innermost one with a short body, which is worth writing out further."""
    if stop is None:
        start, stop = 0, start
    return (i for i, _ in chains(start, stop))


def indices(shape: Sequence[int]) -> Iterator[tuple[Whole, ...]]:
    """Nested loops over all the entries of an array."""
    if not shape:
        yield ()
        return
    for i in loop(shape[0]):
        yield from ((i, *rest) for rest in indices(shape[1:]))


def entries(shape: Sequence[int]) -> Iterator[tuple[Whole, ...]]:
    """Like `indices`, for a short body with no loop in it. The last axis is written out further."""
    if not shape:
        yield ()
        return
    for at in indices(shape[:-1]):
        has_room = current().copies <= _SHORT
        yield from ((*at, i) for i in (each if has_room else loop)(shape[-1]))


@contextlib.contextmanager
def when(condition: str) -> Iterator[None]:
    """Skip a block, in all lanes, unless a condition holds."""
    inside, after = current().name(), current().name()
    do(f"br i1 {condition}, label {inside}, label {after}")
    _label(inside)
    yield
    do(f"br label {after}")
    _label(after)


class Exit:
    """A place to jump to, as `break` does: the end of the `with` block."""

    def __enter__(self) -> "Exit":
        self._end = current().name()
        return self

    def unless(self, condition: str) -> None:
        onward = current().name()
        do(f"br i1 {condition}, label {onward}, label {self._end}")
        _label(onward)

    def __exit__(self, *_: object) -> None:
        do(f"br label {self._end}")
        _label(self._end)
