"""The formula for one weight, in terms of the counters of the kernel's loops.

Each axis of the weights is counted by some *digits*, as a number is. An axis starts as one digit,
and is cut wherever a reshape would otherwise need a division. With scales for groups of 32 rows:

    w[k, n] * scales[k // 32, n]    ->    w[32 * a + b, n] * scales[a, n]

So every address is a sum of multiples of digits, and a `Term` knows which digits it depends on.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np


class Digit(NamedTuple):
    axis: int
    unit: int
    """How far along the axis one step of it goes."""
    size: int


@dataclasses.dataclass(frozen=True)
class Position:
    """An index that is data, such as the number of a chosen expert. It is within its size."""

    term: "Term"
    size: int


class MustCut(Exception):
    """Cut an axis at a unit, and start again."""

    def __init__(self, axis: int, unit: int) -> None:
        self.axis, self.unit = axis, unit


class Irregular(Exception):
    """No formula says what a step does."""


@dataclasses.dataclass(frozen=True)
class Affine:
    """A constant plus positive multiples of digits and positions."""

    multiples: tuple[tuple[Digit | Position, int], ...] = ()
    constant: int = 0

    @classmethod
    def of(cls, variable: Digit | Position) -> "Affine":
        return cls(((variable, 1),) if variable.size > 1 else ())

    def __add__(self, other: "Affine | int") -> "Affine":
        if not isinstance(other, Affine):
            return Affine(self.multiples, self.constant + int(other))
        total = Counter(dict(self.multiples)) + Counter(dict(other.multiples))
        return Affine((*total.items(),), self.constant + other.constant)

    def __mul__(self, factor: int) -> "Affine":
        return Affine(tuple((v, n * factor) for v, n in self.multiples), self.constant * factor)

    def __divmod__(self, divisor: int) -> tuple["Affine", "Affine"]:
        high, low = divmod(self.constant, divisor)
        quotient = Affine(tuple((v, n // divisor) for v, n in self.multiples if not n % divisor))
        rest = tuple((v, n) for v, n in self.multiples if n % divisor)
        if low + sum(n * (v.size - 1) for v, n in rest) < divisor:
            return quotient + high, Affine(rest, low)
        for v, n in rest:
            steps, is_uneven = divmod(divisor, n)
            if isinstance(v, Digit) and not is_uneven and steps < v.size and not v.size % steps:
                raise MustCut(v.axis, v.unit * steps)
        raise Irregular

    def stride(self, digit: Digit) -> int:
        return dict(self.multiples).get(digit, 0)

    @property
    def positions(self) -> list[tuple[Position, int]]:
        return [(v, n) for v, n in self.multiples if isinstance(v, Position)]

    @property
    def digits(self) -> list[Digit]:
        return [v for v, _ in self.multiples if isinstance(v, Digit)]


def flat(at: Sequence[Affine], shape: Sequence[int]) -> Affine:
    total = Affine()
    for i, size in zip(at, shape, strict=True):
        total = total * size + i
    return total


def unflat(total: Affine, shape: Sequence[int]) -> list[Affine]:
    at = []
    for size in reversed(shape):
        total, i = divmod(total, size)
        at.append(i)
    return at[::-1]


@dataclasses.dataclass(frozen=True)
class Term:
    """A number in a formula. Its name is a primitive's, with its parameters as detail, or one of:

    | Name | Value |
    |---|---|
    | `constant` | The number whose bytes are `detail` |
    | `index` | `place` itself |
    | `load` | The entry at `place` of the kernel's operand number `detail` |
    | `choice` | The operand whose number is `place` |
    | `decode` | The number whose bits are the lowest of the operand's |
    | `round` | The operand, rounded to the type |
    """

    name: str
    dtype: np.dtype
    operands: tuple["Term", ...] = ()
    detail: Any = None
    place: Affine = Affine()

    @property
    def parts(self) -> list["Term"]:
        return [*self.operands, *(position.term for position, _ in self.place.positions)]

    @functools.cached_property
    def digits(self) -> frozenset[Digit]:
        return frozenset(self.place.digits).union(*(part.digits for part in self.parts))

    @functools.cached_property
    def length(self) -> int:
        """How many terms it has when it is written out in full."""
        return 1 + sum(part.length for part in self.parts)

    @functools.cached_property
    def _hash(self) -> int:
        fields: Hashable = self.name, self.dtype, self.operands, self.detail, self.place
        return hash(fields)

    def __hash__(self) -> int:
        return self._hash

    def walk(self) -> Iterator["Term"]:
        yield self
        for part in self.parts:
            yield from part.walk()


def constant(x: Any, dtype: np.dtype) -> Term:
    return Term("constant", dtype, detail=np.asarray(x).astype(dtype).tobytes())
