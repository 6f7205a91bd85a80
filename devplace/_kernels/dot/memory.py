"""Moving vectors between registers and XLA's arrays.

The lanes hold neighbours in memory. At the end of a row only the first `width` of them have any,
and nothing beyond those is read or written.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from devplace._kernels import code, vector
from devplace._kernels.code import Whole
from devplace._kernels.dot import numbers
from devplace._kernels.vector import INT, Vector, where

LINE_BYTES = 64

MOST_SHUFFLED = 32
"""A table of up to so many entries is looked up in registers."""


def _shuffled(kind: str, x: str, picks: Sequence[int]) -> str:
    """Lanes of a vector. Those beyond its end are zeros."""
    mask = f"<{len(picks)} x i32> {_listed(picks)}"
    return code.value(f"shufflevector {kind} {x}, {kind} zeroinitializer, {mask}")


def _listed(entries: Iterable[int]) -> str:
    return f"<{', '.join(f'i32 {i}' for i in entries)}>"


def lane_numbers() -> Vector:
    return Vector(_listed(range(code.current().lanes)), INT)


def _decoded(raw: str, dtype: np.dtype) -> Vector:
    if dtype.itemsize < 4:
        kind = f"<{code.current().lanes} x i{8 * dtype.itemsize}>"
        raw = code.value(f"zext {kind} {raw} to {vector.vector_type(INT)}")
    return numbers.decode(Vector(raw, INT), dtype)


def load(base: str, first: Whole, dtype: np.dtype, width: int) -> Vector:
    kind, lanes = f"<{width} x i{8 * dtype.itemsize}>", code.current().lanes
    raw = code.value(f"load {kind}, ptr {code.address(base, first * dtype.itemsize)}, align 1")
    if width < lanes:
        raw = _shuffled(kind, raw, [min(lane, width) for lane in range(lanes)])
    return _decoded(raw, dtype)


def load_alternate(base: str, first: Whole, dtype: np.dtype) -> Vector:
    """Every other entry, in all the lanes."""
    lanes = code.current().lanes
    low, high = (load(base, first + k, dtype, lanes) for k in (0, lanes - 1))
    picks = _listed(i + (i >= lanes) for i in range(0, 2 * lanes, 2))
    return Vector(code.value(f"shufflevector {low}, {high}, <{lanes} x i32> {picks}"), low.dtype)


def load_one(base: str, place: Whole, dtype: np.dtype) -> Vector:
    """One entry, in every lane."""
    kind = f"<1 x i{8 * dtype.itemsize}>"
    raw = code.value(f"load {kind}, ptr {code.address(base, place * dtype.itemsize)}, align 1")
    count = code.current().lanes * 4 // dtype.itemsize  # To repeat it is quicker than to widen it.
    raw = f"<{count} x i{8 * dtype.itemsize}> {_shuffled(kind, raw, [0] * count)}"
    word = code.value(f"bitcast {raw} to {vector.vector_type(INT)}")
    return numbers.decode(Vector(word, INT), dtype)


def lane_of(x: Vector, lane: int) -> code.Index:
    entry = code.value(f"extractelement {x}, i64 {lane}")
    return code.index(f"zext i32 {entry} to i64")


def load_each(base: str, places: Sequence[Whole], dtype: np.dtype) -> Vector:
    element, raw = f"i{8 * dtype.itemsize}", "zeroinitializer"
    kind = f"<{code.current().lanes} x {element}>"
    for lane, place in enumerate(places):
        x = code.value(f"load {element}, ptr {code.address(base, place * dtype.itemsize)}, align 1")
        raw = code.value(f"insertelement {kind} {raw}, {element} {x}, i64 {lane}")
    return _decoded(raw, dtype)


def look_up(table: Sequence[Vector], index: Vector) -> Vector:
    """Entries of a table that is held in some vectors. LLVM makes one shuffle of each."""
    lanes, dtype = code.current().lanes, table[0].dtype
    within, kind, element = index & (lanes - 1), vector.vector_type(dtype), vector.ELEMENTS[dtype]
    picks = [code.value(f"extractelement {within}, i64 {lane}") for lane in range(lanes)]
    found = []
    for piece in table:
        x = "poison"
        for lane, pick in enumerate(picks):
            entry = code.value(f"extractelement {piece}, i32 {pick}")
            x = code.value(f"insertelement {kind} {x}, {element} {entry}, i64 {lane}")
        found.append(Vector(x, dtype))
    result = found[0]
    for k, other in enumerate(found[1:], 1):
        result = where(index > k * lanes - 1, other, result)
    return result


def store(base: str, first: Whole, x: Vector, width: int) -> None:
    part = _shuffled(vector.vector_type(x.dtype), x.name, range(width))
    code.do(f"store <{width} x float> {part}, ptr {code.address(base, first * 4)}, align 1")


def total(x: Vector) -> Vector:
    """The sum of the lanes, in the first."""
    lanes = half = code.current().lanes
    while half := half // 2:
        picks = [(lane + half) % lanes for lane in range(lanes)]
        x += Vector(_shuffled(vector.vector_type(x.dtype), x.name, picks), x.dtype)
    return x


def prefetch(base: str, place: Whole, dtype: np.dtype) -> None:
    """Ask for a line of memory. It may be past the end of the array."""
    pointer = code.address(base, place * dtype.itemsize)
    code.current().declarations["declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"] = None
    code.do(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 3, i32 1)")
