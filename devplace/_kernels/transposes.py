"""Moving a block of matrices between XLA's layout, one after another, and one in each lane.

    XLA:    a00 a01 a10 a11  b00 b01 b10 b11  c00 ...
    lanes:  a00 b00 c00 ...  a01 b01 c01 ...  a10 ...

That is a transposition. It is done in square tiles of 16 bytes a side, which every processor
shuffles well.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from devplace._kernels import code, vector
from devplace._kernels.code import Whole
from devplace._kernels.matrix import Array, Dense, flat_index, stored
from devplace._kernels.vector import BOOL, ELEMENTS, Number, Vector

_ROW, _ROWS = code.Index({"%row": 1}), "%rows"
"""The block's first matrix, and the length of the batch."""


class Place(NamedTuple):
    """An array of XLA's."""

    base: str
    layers: int
    """The size of the axes before the batch's, such as the trips of a scan."""


def load_shared(place: Place, shape: Sequence[int], dtype: np.dtype) -> Array:
    """An array that is the same for all matrices, read where XLA has it."""
    part = vector.real_type(dtype)

    def get(*at: Whole) -> Number:
        first = flat_index(at, shape) * dtype.itemsize
        offsets = range(0, dtype.itemsize, part.itemsize)
        scalars = [_load_scalar(code.address(place.base, first + k), part) for k in offsets]
        return vector.from_parts([vector.spread(x, part) for x in scalars])

    return Array(shape, dtype, get)


def store_shared(place: Place, a: Array) -> None:
    """Write an array that is the same for all matrices. The first block does so."""
    part = vector.real_type(a.dtype)
    with code.when(code.value(f"icmp eq i64 {code.written(_ROW)}, 0")):
        for at in code.indices(a.shape):
            first = flat_index(at, a.shape) * a.dtype.itemsize
            for k, x in enumerate(a[at].parts):
                _store_scalar(code.address(place.base, first + k * part.itemsize), x, 0)


def load(place: Place, shape: Sequence[int], dtype: np.dtype) -> Array:
    """The block's part of an array of XLA's."""
    block = Dense(shape, dtype)
    for start, rows in _layers(place, block):
        for first in rows.tiles():
            for k, x in enumerate(rows.read(first)):
                block.store_vector(start + first + k, x)
    return block


def store(place: Place, a: Array) -> None:
    """Write the block's part of an array of XLA's."""
    block = a if isinstance(a, Dense) else stored(a)
    for start, rows in _layers(place, block):
        for first in rows.tiles():
            rows.write(first, [block.load_vector(start + first + k) for k in range(rows.side)])


def _layers(place: Place, block: Dense) -> Iterator[tuple[Whole, "_Rows"]]:
    """For each layer, where it starts among the block's vectors, and where XLA has it."""
    count, part = block.count // place.layers, vector.real_type(block.dtype)
    for layer in code.repeat(0, place.layers) if place.layers > 1 else [0]:
        before = layer and code.index(f"mul nsw i64 {code.written(layer)}, {_ROWS}")
        start = code.address(place.base, (_ROW + before) * count * part.itemsize)
        yield layer * count, (_ShortRows if _is_short(count, part) else _Rows)(start, count, part)


def _is_short(count: int, part: np.dtype) -> bool:
    return part != BOOL and count * part.itemsize < 16


class _Rows:
    """A block's place in an array of XLA's, in which each matrix is a row of real numbers."""

    def __init__(self, start: str, count: int, part: np.dtype) -> None:
        self._start, self._count, self._part = start, count, part
        self._lanes, self._element = code.current().lanes, ELEMENTS[part]
        self.side = 1 if part == BOOL else min(count, 16 // part.itemsize)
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
        joined = (self._joined(pieces[k :: self.side], self.side) for k in range(self.side))
        return self._transposed([Vector(name, self._part) for name in joined])

    def write(self, first: Whole, vectors: list[Vector]) -> None:
        pointers = self._pointers(first)
        if self.side == 1:
            for lane, pointer in enumerate(pointers):
                _store_scalar(pointer, vectors[0], lane)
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

    def _joined(self, pieces: list[str], length: int) -> str:
        while len(pieces) > 1:
            pairs = zip(pieces[::2], pieces[1::2], strict=True)
            pieces = [self._shuffle(x, y, length, range(2 * length)) for x, y in pairs]
            length *= 2
        return pieces[0]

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


class _ShortRows(_Rows):
    """Rows that are shorter than a tile. The whole block is read as one vector, and dealt out."""

    @property
    def _whole(self) -> str:
        return f"<{self._lanes * self._count} x {self._element}>"

    def read(self, first: Whole) -> list[Vector]:
        x = code.value(f"load {self._whole}, ptr {self._start}, align 1")
        length = self._lanes * self._count
        picks = (range(k, length, self._count) for k in range(self._count))
        return [Vector(self._shuffle(x, "poison", length, some), self._part) for some in picks]

    def write(self, first: Whole, vectors: list[Vector]) -> None:
        names = [x.name for x in vectors] + ["poison"] * (self._count == 3)
        picks = [k * self._lanes + lane for lane in range(self._lanes) for k in range(self._count)]
        x = self._joined(names, self._lanes)
        x = self._shuffle(x, "poison", len(names) * self._lanes, picks)
        code.do(f"store {self._whole} {x}, ptr {self._start}, align 1")


def _store_scalar(pointer: str, x: Vector, lane: int) -> None:
    scalar = f"{ELEMENTS[x.dtype]} {code.value(f'extractelement {x}, i64 {lane}')}"
    if x.dtype == BOOL:
        scalar = f"i8 {code.value(f'zext {scalar} to i8')}"
    code.do(f"store {scalar}, ptr {pointer}, align 1")


def _load_scalar(pointer: str, dtype: np.dtype) -> str:
    if dtype == BOOL:  # XLA gives each a byte.
        return code.value(f"icmp ne i8 {code.value(f'load i8, ptr {pointer}')}, 0")
    return code.value(f"load {ELEMENTS[dtype]}, ptr {pointer}, align 1")
