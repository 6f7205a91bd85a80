"""Large constants: telling when two are the same, and copying one."""

import math
import mmap
from collections.abc import Hashable

import numpy as np
import xxhash

_ALIGNMENT = 64


def identity(table: object) -> Hashable:
    """A key for a table's memory. JAX makes a new view of a NumPy array at each use."""
    if isinstance(table, np.ndarray):
        return table.__array_interface__["data"][0], table.shape, table.strides, table.dtype
    return id(table)


def can_change(table: object) -> bool:
    """Whether this is a NumPy array that can be written to, itself or through what it views."""
    while isinstance(table, np.ndarray | memoryview):
        if isinstance(table, np.ndarray) and table.flags.writeable:
            return True
        table = table.base if isinstance(table, np.ndarray) else table.obj
    return isinstance(table, bytearray | mmap.mmap) and not memoryview(table).readonly


def is_aligned(table: np.ndarray, dtype: np.dtype) -> bool:
    """Whether a CPU device can use a table's memory as it is."""
    return table.flags.c_contiguous and table.dtype == dtype and not table.ctypes.data % _ALIGNMENT


def copied(table: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """An aligned copy. NumPy asks for huge pages, which are much faster to fill than XLA's."""
    copy = empty(table.shape, dtype)
    copy[...] = table
    return copy


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """As `np.empty`, at an address where a CPU device can use it without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def version(table: object) -> Hashable:
    """A hash, so that a NumPy table changed in place is not mistaken for its old copy."""
    if not isinstance(table, np.ndarray):
        return None
    digest = xxhash.xxh3_128()
    pieces = np.nditer(table, ["external_loop", "buffered", "zerosize_ok", "grow_inner"])
    for piece in pieces:
        digest.update(np.ascontiguousarray(piece).view(np.uint8).data)
    return digest.digest()
