"""The code for one block of a group: load its operands into lanes, do its steps, store its results.

    void block(void **arrays, char *scratch, int64 row, int64 rows)

`arrays` holds the addresses of the operands and then of the results. The text depends neither on
the length of the batch nor on the machine, so one kernel serves all batches of its matrices.
"""

import math
from typing import NamedTuple

import numpy as np

from devplace._core.operations import Kind
from devplace._kernels import code, transposes, vector
from devplace._kernels.groups import Group
from devplace._kernels.matrix import Array
from devplace._kernels.members import Use, entries
from devplace._kernels.writer import Held, Scope


class Block(NamedTuple):
    text: str
    operand_count: int
    result_count: int
    lanes: int
    scratch_bytes: int


def _lanes(group: Group) -> int:
    """Two registers for each number hide the wait for a division in a decomposition.

    They need twice the cache and twice the code, and leave a product half as many registers.
    """
    inner = [m for member in group.members for m in member.walk()]
    uses = [use for member in (*group.members, *inner) for use in member.uses if use.axes]
    floats = (use.value.aval.dtype for use in uses if use.value.aval.dtype.kind in "fc")
    widest = max((vector.real_type(dtype).itemsize for dtype in floats), default=4)
    if any(use.value.aval.dtype == np.int64 for use in (*group.takes, *group.gives) if use.axes):
        widest = 8
    work = {k: sum(m.flops * m.step.trips for m in inner if m.step.kind is k) for k in Kind}
    waits = work[Kind.DECOMPOSITION] > work[Kind.PRODUCT] and entries(uses) <= 64
    return (64 if waits else 32) // widest


def operands_of(group: Group) -> list[Use]:
    """What a group takes, but for the constants that are written into its code."""
    return [u for u in group.takes if u.value.constant is None or not u.value.is_pattern]


def layout(use: Use) -> tuple[int, ...]:
    """Where the batch axes are in XLA's array as a kernel has it. They must be side by side."""
    first = min(use.axes, default=0)
    is_adjacent = use.axes == tuple(range(first, first + len(use.axes)))
    return use.axes if is_adjacent else tuple(range(len(use.axes)))


def write(group: Group) -> Block:
    operands = operands_of(group)

    def place(number: int, use: Use) -> transposes.Place:
        base = code.value(f"load ptr, ptr {code.address('%arrays', 8 * number)}")
        return transposes.Place(base, math.prod(use.shape[: layout(use)[0]]) if use.axes else 1)

    def read(use: Use) -> Held:
        """An operand is loaded when it is first needed, so that it is fresh in the cache."""
        dtype = use.value.aval.dtype
        if use not in operands:
            x = vector.constant(np.asarray(use.value.constant, dtype)[()], dtype)
            return Held(Array((), dtype, lambda: x))
        load = transposes.load if use.axes else transposes.load_shared
        return Held.of(load(place(operands.index(use), use), use.shape, dtype))

    with code.writing(code.Function(_lanes(group))) as function:
        scope = Scope(group.members, group.gives, read)
        for use in filter(group.gives.__contains__, scope.run()):
            store = transposes.store if use.varies else transposes.store_shared
            store(place(len(operands) + group.gives.index(use), use), scope.take(use).array)

    offsets, scratch_bytes = _lay_out(function.buffers)
    lines = [
        *function.declarations,
        "define internal void @block(ptr %arrays, ptr noalias %scratch, i64 %row, i64 %rows)",
        "noinline {",
        *function.entry,
        *(f"{name} = getelementptr i8, ptr %scratch, i64 {at}" for name, at in offsets.items()),
        *function.body,
        "ret void\n}",
    ]
    return Block("\n".join(lines), len(operands), len(group.gives), function.lanes, scratch_bytes)


def _lay_out(buffers: dict[str, code.Buffer]) -> tuple[dict[str, int], int]:
    """Give each buffer the lowest place that is free while it lives. Also gives the total."""
    offsets: dict[str, int] = {}
    live: list[tuple[int, int, int]] = []
    total = 0
    for name, buffer in buffers.items():
        live = sorted(taken for taken in live if taken[2] >= buffer.first)
        start, size = 0, -(-buffer.nbytes // 64) * 64
        for low, high, _ in live:
            if start + size > low:
                start = max(start, high)
        offsets[name], total = start, max(total, start + size)
        live.append((start, start + size, buffer.last))
    return offsets, total
