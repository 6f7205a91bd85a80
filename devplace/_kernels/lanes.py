"""Moving a block of matrices between XLA's layout, one after another, and one in each lane.

    XLA:    a00 a01 a10 a11  b00 b01 b10 b11  c00 ...
    lanes:  a00 b00 c00 ...  a01 b01 c01 ...  a10 ...

That is a transposition. It is done in square tiles of 16 bytes a side, which every processor
shuffles well.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from devplace._kernels import code, vector
from devplace._kernels.code import Whole
from devplace._kernels.matrix import Array, Dense, flat_index, stored
from devplace._kernels.vector import BOOL, ELEMENTS, Number, Vector


def shared(base: str, shape: Sequence[int], dtype: np.dtype) -> Array:
    """An array that is the same for all matrices, read where XLA has it."""
    part = vector.real_type(dtype)

    def get(*at: Whole) -> Number:
        first = flat_index(at, shape) * dtype.itemsize
        offsets = range(0, dtype.itemsize, part.itemsize)
        scalars = [_load_scalar(code.address(base, first + k), part) for k in offsets]
        return vector.from_parts([vector.spread(x, part) for x in scalars])

    return Array(shape, dtype, get)


def load(base: str, row: Whole, shape: Sequence[int], dtype: np.dtype) -> Array:
    """The block of an array of XLA's that starts at a row."""
    block = Dense(shape, dtype)
    rows = _Rows(base, row, block)
    for first in rows.tiles():
        for k, x in enumerate(rows.read(first)):
            block.store_vector(first + k, x)
    return block


def store(base: str, row: Whole, a: Array) -> None:
    """Write a block into an array of XLA's, from a row on."""
    block = a if isinstance(a, Dense) else stored(a)
    rows = _Rows(base, row, block)
    for first in rows.tiles():
        rows.write(first, [block.load_vector(first + k) for k in range(rows.side)])


class _Rows:
    """A block's place in an array of XLA's, in which each matrix is a row of real numbers."""

    def __init__(self, base: str, row: Whole, block: Dense) -> None:
        self._part, self._count = vector.real_type(block.dtype), block.count
        self._lanes, self._element = code.current().lanes, ELEMENTS[self._part]
        self._start = code.address(base, row * self._count * self._part.itemsize)
        side = 16 // self._part.itemsize
        self.side = side if self._part != BOOL and self._count >= side else 1
        """The length of a tile's side."""

    def tiles(self) -> Iterator[Whole]:
        """Where each tile starts in a row. The last may reach back into the one before."""
        yield from code.loop(0, self._count - self.side + 1, self.side)
        if self._count % self.side:
            yield self._count - self.side

    def _pointers(self, first: Whole) -> list[str]:
        start = code.address(self._start, first * self._part.itemsize)
        stride = self._count * self._part.itemsize
        return [code.address(start, lane * stride) for lane in range(self._lanes)]

    def read(self, first: Whole) -> list[Vector]:
        kind, pointers = vector.vector_type(self._part), self._pointers(first)
        if self.side == 1:
            x = "poison"
            for lane, pointer in enumerate(pointers):
                scalar = f"{self._element} {_load_scalar(pointer, self._part)}"
                x = code.value(f"insertelement {kind} {x}, {scalar}, i64 {lane}")
            return [Vector(x, self._part)]
        short = f"<{self.side} x {self._element}>"
        pieces = [code.value(f"load {short}, ptr {pointer}, align 1") for pointer in pointers]
        return self._transposed([self._joined(pieces[k :: self.side]) for k in range(self.side)])

    def write(self, first: Whole, vectors: list[Vector]) -> None:
        pointers = self._pointers(first)
        if self.side == 1:
            for lane, pointer in enumerate(pointers):
                x = f"{self._element} {code.value(f'extractelement {vectors[0]}, i64 {lane}')}"
                if self._part == BOOL:
                    x = f"i8 {code.value(f'zext {x} to i8')}"
                code.do(f"store {x}, ptr {pointer}, align 1")
            return
        vectors = self._transposed(vectors)
        for lane, pointer in enumerate(pointers):
            k = lane % self.side
            x = self._shuffle(
                vectors[k].name, "poison", self._lanes, range(lane - k, lane - k + self.side)
            )
            code.do(f"store <{self.side} x {self._element}> {x}, ptr {pointer}, align 1")

    def _shuffle(self, x: str, y: str, length: int, picks: Sequence[int]) -> str:
        kind, mask = f"<{length} x {self._element}>", ", ".join(f"i32 {i}" for i in picks)
        return code.value(f"shufflevector {kind} {x}, {kind} {y}, <{len(picks)} x i32> <{mask}>")

    def _joined(self, pieces: list[str]) -> Vector:
        length = self.side
        while len(pieces) > 1:
            pairs = zip(pieces[::2], pieces[1::2], strict=True)
            pieces = [self._shuffle(x, y, length, range(2 * length)) for x, y in pairs]
            length *= 2
        return Vector(pieces[0], self._part)

    def _transposed(self, vectors: list[Vector]) -> list[Vector]:
        """Transpose each tile of some vectors, by interleaving their halves again and again."""
        side, half, lanes = self.side, self.side // 2, self._lanes
        low = [i - i % side + i % side // 2 + i % 2 * lanes for i in range(lanes)]
        masks = low, [i + half for i in low]
        names = [x.name for x in vectors]
        for _ in range(side.bit_length() - 1):
            pairs = zip(names[:half], names[half:], strict=True)
            names = [self._shuffle(x, y, lanes, mask) for x, y in pairs for mask in masks]
        return [Vector(name, self._part) for name in names]


def _load_scalar(pointer: str, dtype: np.dtype) -> str:
    if dtype == BOOL:  # XLA gives each a byte.
        return code.value(f"icmp ne i8 {code.value(f'load i8, ptr {pointer}')}, 0")
    return code.value(f"load {ELEMENTS[dtype]}, ptr {pointer}, align 1")
