"""The code for one block of a group: load its operands into lanes, do its steps, store its results.

    void block(void **arrays, char *scratch, int64 row)

`arrays` holds the addresses of the operands and then of the results. The text depends neither on
the length of the batch nor on the machine, so one kernel serves all batches of its matrices.
"""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from devplace._kernels import code, lanes, rules, vector
from devplace._kernels.groups import Group, Use
from devplace._kernels.matrix import Array, Dense, stored

_DEEPEST = 12
"""An array that reads through more steps than this is stored, which keeps Python's stack short."""


class Block(NamedTuple):
    text: str
    operands: list[Use]
    result_count: int
    lanes: int
    scratch_bytes: int


def _lanes(group: Group) -> int:
    """Two registers for each number hide the wait for a division, but need twice the cache."""
    uses = [use for member in group.members for use in (*member.inputs, *member.outputs)]
    widest = max(vector.real_type(use.value.aval.dtype).itemsize for use in uses)
    largest = max(math.prod(use.shape) for use in uses if use.axes)
    return (64 if largest <= 64 else 32) // widest


def write(group: Group) -> Block:
    is_scalar = {use: use.value.constant is not None and not use.shape for use in group.takes}
    operands = [use for use in group.takes if not is_scalar[use]]
    reads = Counter([*(use for member in group.members for use in member.inputs), *group.gives])
    values: dict[Use, Array] = {}
    depth = Counter[Use]()
    row = code.Index({"%row": 1})

    def pointer(number: int) -> str:
        return code.value(f"load ptr, ptr {code.address('%arrays', 8 * number)}")

    def read(use: Use) -> Array:
        """An operand is loaded when it is first needed, so that it is fresh in the cache."""
        dtype = use.value.aval.dtype
        if use in values:
            return values[use]
        if is_scalar[use]:
            x = vector.constant(np.asarray(use.value.constant)[()], dtype)
            return Array((), dtype, lambda: x)
        if not use.axes:
            return lanes.shared(pointer(operands.index(use)), use.shape, dtype)
        values[use] = lanes.load(pointer(operands.index(use)), row, use.shape, dtype)
        return values[use]

    with code.writing(code.Function(_lanes(group))) as function:
        for step, inputs, outputs in group.members:
            function.stage += 1
            call = rules.Call(
                step.eqn.params,
                [*map(read, inputs)],
                [use.shape for use in outputs],
                step.outputs[0].aval.dtype,
                [reads[use] > 0 for use in outputs],
            )
            results = rules.RULES[step.eqn.primitive.name].write(call)
            for use, y in zip(outputs, results, strict=True):
                if y is None or not reads[use]:
                    continue
                depth[use] = 0 if isinstance(y, Dense) else 1 + max(depth[x] for x in inputs)
                if depth[use] > _DEEPEST or (y.computes and reads[use] > 1):
                    y, depth[use] = stored(y), 0
                values[use] = y
                if use in group.gives:
                    lanes.store(pointer(len(operands) + group.gives.index(use)), row, values[use])

    offsets, scratch_bytes = _lay_out(function.buffers)
    lines = [
        *function.declarations,
        "define internal void @block(ptr %arrays, ptr noalias %scratch, i64 %row) noinline {",
        *function.entry,
        *(f"{name} = getelementptr i8, ptr %scratch, i64 {at}" for name, at in offsets.items()),
        *function.body,
        "ret void\n}",
    ]
    return Block("\n".join(lines), operands, len(group.gives), function.lanes, scratch_bytes)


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
