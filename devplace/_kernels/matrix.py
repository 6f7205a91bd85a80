"""Arrays inside a kernel. Each entry is a vector, which holds it for every matrix of the block.

    b = stored(Array(a.shape, a.dtype, lambda i, j: a[i, j] + a[j, i]))

An `Array` is only a rule for its entries, so a transpose or a slice costs nothing. `Dense` and
`stored` give one memory: on the stack if it is tiny, where LLVM turns it into registers, and
otherwise in the kernel's scratch memory.
"""

import copy
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from devplace._kernels import code, vector
from devplace._kernels.code import Whole
from devplace._kernels.vector import BOOL, INT, Number, Vector

_STACK_ENTRIES = 16


class Array:
    def __init__(
        self,
        shape: Sequence[int],
        dtype: np.dtype,
        get: Callable[..., Number],
        put: Callable[[tuple[Whole, ...], Number], None] | None = None,
        computes: bool = False,
    ) -> None:
        self.shape, self.dtype, self._get, self._put = tuple(shape), dtype, get, put
        self.computes = computes
        """Whether reading an entry does arithmetic, which a second read would repeat."""
        self._transpose_of: Array | None = None

    def __getitem__(self, at: Any) -> Number:
        return self._get(*at) if isinstance(at, tuple) else self._get(at)

    def __setitem__(self, at: Any, x: Number) -> None:
        if self._put is None:
            raise TypeError("this array has no memory")
        self._put(at if isinstance(at, tuple) else (at,), x)

    def view(self, shape: Sequence[int], place: Callable[..., Sequence[Whole]]) -> "Array":
        """The array whose entry at each position is this one's at `place(*position)`."""
        return Array(
            shape,
            self.dtype,
            lambda *at: self[tuple(place(*at))],
            lambda at, x: self.__setitem__(tuple(place(*at)), x),
            self.computes,
        )

    @property
    def T(self) -> "Array":
        if self._transpose_of:
            return self._transpose_of
        transpose = self.view(self.shape[::-1], lambda *at: at[::-1])
        transpose._transpose_of = self
        return transpose

    def conj(self) -> "Array":
        return Array(self.shape, self.dtype, lambda *at: self[at].conj(), computes=self.computes)

    def column(self, j: Whole) -> "Array":
        return self.view(self.shape[:1], lambda i: (i, j))

    def row(self, i: Whole) -> "Array":
        return self.view(self.shape[1:], lambda j: (i, j))

    def part(self, shape: Sequence[int], top: Whole = 0, left: Whole = 0) -> "Array":
        return self.view(shape, lambda i, j: (top + i, left + j))

    def reshape(self, shape: Sequence[int]) -> "Array":
        def place(*at: Whole) -> list[Whole]:
            moving = [i for i, size in zip(at, shape, strict=True) if size > 1]
            sizes = [size for size in self.shape if size > 1]
            if sizes != [size for size in shape if size > 1]:
                flat = flat_index(at, shape)
                moving = [flat // math.prod(sizes[k + 1 :]) % n for k, n in enumerate(sizes)]
            return [moving.pop(0) if size > 1 else 0 for size in self.shape]

        return self.view(shape, place)


def flat_index(at: Sequence[Whole], shape: Sequence[int]) -> Whole:
    flat: Whole = 0
    for i, size in zip(at, shape, strict=True):
        flat = flat * size + i
    return flat


class Dense(Array):
    """An array in memory, row by row. A complex entry is two vectors, one after the other."""

    def __init__(self, shape: Sequence[int], dtype: np.dtype) -> None:
        super().__init__(shape, dtype, self._load, self._store)
        function = code.current()
        # Processors hold a vector of truth values as integers, not as bits.
        self._part = INT if dtype == BOOL else vector.real_type(dtype)
        self._parts = 2 if dtype.kind == "c" else 1
        self._bytes, self._base = function.lanes * self._part.itemsize, function.name()
        self.count = math.prod(shape) * self._parts
        """How many vectors it holds."""
        nbytes = self.count * self._bytes
        if math.prod(shape) <= _STACK_ENTRIES:
            function.entry.append(f"{self._base} = alloca [{nbytes} x i8], align 64")
        else:
            function.buffers[self._base] = code.Buffer(nbytes, function.stage, function.stage)

    @property
    def name(self) -> str:
        """That of its memory, which its reshapes share."""
        return self._base

    def reshape(self, shape: Sequence[int]) -> "Dense":
        same = copy.copy(self)
        Array.__init__(same, shape, self.dtype, same._load, same._store)
        return same

    def _pointer(self, position: Whole) -> str:
        function = code.current()
        if self._base in function.buffers:
            function.buffers[self._base].last = function.stage
        return (
            f"ptr {code.address(self._base, position * self._bytes)}, align {min(self._bytes, 64)}"
        )

    def load_vector(self, position: Whole) -> Vector:
        kind = vector.vector_type(self._part)
        x = Vector(code.value(f"load {kind}, {self._pointer(position)}"), self._part)
        return x < 0 if self.dtype == BOOL else x

    def store_vector(self, position: Whole, x: Vector) -> None:
        x = x.cast("sext", INT) if self.dtype == BOOL else x
        # Otherwise LLVM turns a choice that is stored into a masked store, which is slow on AMD.
        stays_in_memory = self._base in code.current().buffers or isinstance(position, code.Index)
        kind = "store volatile" if stays_in_memory else "store"
        code.do(f"{kind} {x}, {self._pointer(position)}")

    def _load(self, *at: Whole) -> Number:
        first = flat_index(at, self.shape) * self._parts
        return vector.from_parts([self.load_vector(first + k) for k in range(self._parts)])

    def _store(self, at: tuple[Whole, ...], x: Number) -> None:
        first = flat_index(at, self.shape) * self._parts
        for k, part in enumerate(vector.typed(x, self.dtype).parts):
            self.store_vector(first + k, part)


class Cell:
    """A variable that a loop can change."""

    def __init__(self, start: Number) -> None:
        self._memory = Dense((), start.dtype)
        self.value = start

    @property
    def value(self) -> Number:
        return self._memory[()]

    @value.setter
    def value(self, x: Number) -> None:
        self._memory[()] = x


def stored(a: Array) -> Dense:
    """A copy in memory."""
    memory = Dense(a.shape, a.dtype)
    for at in code.entries(a.shape):
        memory[at] = a[at]
    return memory


def copy_into(source: Array, target: Array) -> Array:
    for at in code.entries(source.shape):
        target[at] = source[at]
    return target


def workspace(shape: Sequence[int], dtype: np.dtype) -> Array:
    """Memory for a matrix in which each column is contiguous.

    Columns that are a power of two apart would compete for a few lines of the cache, so the
    distance is odd.
    """
    m, n = shape
    return Dense((n, m | 1 if m > 8 else m), dtype).T.part(shape)


def by_columns(a: Array) -> Array:
    """A copy of a matrix in a `workspace`."""
    return copy_into(a.T, workspace(a.shape, a.dtype).T).T


def zeros(shape: Sequence[int], dtype: np.dtype) -> Array:
    return Array(shape, dtype, lambda *_: vector.constant(0, dtype))


def identity(shape: Sequence[int], dtype: np.dtype) -> Array:
    def entry(i: Whole, j: Whole) -> Number:
        return vector.where(
            vector.counter(i).equals(vector.counter(j)), vector.constant(1, dtype), 0
        )

    return Array(shape, dtype, entry)


def fold(
    combine: Callable[[Number, Number], Number],
    neutral: Number,
    term: Callable[[Whole], Number],
    start: Whole,
    stop: Whole,
) -> Number:
    """Combine the terms of a range. Several running results let the processor work ahead."""
    running: dict[int, Cell] = {}
    cells = [Cell(neutral) for _ in range(code.CHAINS)]
    for i, chain in code.chains(start, stop):
        cell = running[chain] = cells[chain]
        cell.value = combine(cell.value, term(i))
    return functools.reduce(combine, [cell.value for cell in running.values()] or [neutral])


def total(term: Callable[[Whole], Number], start: Whole, stop: Whole, dtype: np.dtype) -> Number:
    # Adding -0.0 changes nothing, so LLVM leaves it out. Adding 0.0 would change -0.0.
    return fold(operator.add, -vector.constant(0, dtype), term, start, stop)


def swap(condition: Vector, x: Array, y: Array) -> None:
    """Exchange two vectors in the lanes where a condition holds."""
    for i in code.each(x.shape[0]):
        a, b = x[i], y[i]
        x[i], y[i] = vector.where(condition, b, a), vector.where(condition, a, b)


def sort(values: Array, matrices: list[Array], descending: bool) -> None:
    """Sort values, and the matrices' columns with them. Equal values keep their order."""
    n = values.shape[0]
    for step in code.loop(n - 1):
        for j in code.loop(n - 1 - step):
            x, y = values[j], values[j + 1]
            is_wrong = x < y if descending else x > y
            values[j], values[j + 1] = vector.where(is_wrong, y, x), vector.where(is_wrong, x, y)
            for a in matrices:
                swap(is_wrong, a.column(j), a.column(j + 1))
