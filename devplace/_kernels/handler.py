"""A block's code as a custom call of XLA's, compiled for this machine by LLVM.

    name = handler.load("svd_f32", block, is_given=[False] * 3)
    results = handler.call(name, block, operands, outputs, rows=4096, threads=2)

XLA calls the handler on one of its threads, which asks XLA's pool for more. Each thread claims
rows from an atomic counter until there are none, and the last to finish tells XLA through a
future. Nothing waits, takes a lock, allocates or touches Python.

The layouts of XLA's records are those of version 0.3 of `xla/ffi/api/c_api.h`, which jaxlib ships.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import numpy as np
import xxhash

from devplace._compat.types import Array
from devplace._kernels import code, linking
from devplace._kernels.code import Index, address, do, index, value, when, written
from devplace._kernels.one_block import Block

_API_VERSION = 0, 3
_CLAIMS = 16
"""Into how many pieces each thread's share is cut, so that a slow thread holds up no other."""


class _Frame:
    """Offsets in `XLA_FFI_CallFrame`."""

    EXTENSION, API, CONTEXT, OPERANDS, RESULTS, ATTRIBUTES, FUTURE = 8, 16, 24, 72, 112, 160, 168
    DATA = 24
    """In an `XLA_FFI_Buffer`."""


class _Api:
    """Offsets of the functions in `XLA_FFI_Api`."""

    DESTROY_ERROR, SCHEDULE, COUNT_THREADS, CREATE_FUTURE, SET_AVAILABLE = 64, 136, 144, 152, 160


class _Job:
    """Offsets in what a call's threads share. It is an extra result, followed by their scratch."""

    NEXT_ROW, SEATS, RUNNING, ROWS, CLAIM, API, FUTURE, ARRAYS = 0, 8, 16, 64, 72, 80, 88, 96


def _job_bytes(block: Block) -> int:
    return -(-(_Job.ARRAYS + 8 * (block.operand_count + block.result_count)) // 64) * 64


def _pointer(base: str, *path: int) -> str:
    """Follow pointers from a record: each offset is that of the next."""
    for offset in path:
        base = value(f"load ptr, ptr {address(base, offset)}")
    return base


def _number(base: str, offset: int) -> Index:
    return index(f"load i64, ptr {address(base, offset)}")


def _set(base: str, offset: int, x: str) -> None:
    do(f"store {x}, ptr {address(base, offset)}")


def _fetch_and_add(offset: int, amount: code.Whole) -> Index:
    return index(f"atomicrmw add ptr {address('%job', offset)}, i64 {written(amount)} acq_rel")


def _holds(comparison: str, i: code.Whole, j: code.Whole) -> str:
    return value(f"icmp {comparison} i64 {written(i)}, {written(j)}")


def _local(nbytes: int) -> str:
    name = code.current().name()
    code.current().entry.append(f"{name} = alloca [{nbytes} x i8], align 8")
    return name


def _ask(api: str, function: int, *pointers: str, returns: str = "ptr") -> tuple[str, str]:
    """Call XLA, whose functions take one record. Gives the error, if any, and that record."""
    size = 16 + 8 * len(pointers)
    record = _local(size)
    for i, field in enumerate([f"i64 {size}", "ptr null", *(f"ptr {x}" for x in pointers)]):
        _set(record, 8 * i, field)
    instruction = f"call {returns} {_pointer(api, function)}(ptr {record})"
    if returns == "void":
        do(instruction)
        return "null", record
    return value(instruction), record


def _work(block: Block) -> None:
    """`@work(job)`: take a seat, with its scratch memory, and do rows until none are left."""
    seat, rows = _fetch_and_add(_Job.SEATS, 1), _number("%job", _Job.ROWS)
    scratch = address("%job", seat * block.scratch_bytes + _job_bytes(block))
    arrays, claim = address("%job", _Job.ARRAYS), _number("%job", _Job.CLAIM)
    length = written(rows)
    with code.Exit() as done:
        for _ in code.repeat(0, rows):
            first = _fetch_and_add(_Job.NEXT_ROW, claim)
            done.unless(_holds("slt", first, rows))
            for row in code.repeat(first, code.smaller(first + claim, rows), block.lanes):
                # The last block reaches back into the one before, and writes the same there.
                start = written(code.smaller(row, rows - block.lanes))
                do(f"call void @block(ptr {arrays}, ptr {scratch}, i64 {start}, i64 {length})")
    do("ret void")


def _task(block: Block) -> None:
    """`@task(job)`: one thread's part of a call that has several."""
    do("call void @work(ptr %job)")
    with when(_holds("eq", _fetch_and_add(_Job.RUNNING, -1), 1)):
        _ask(_pointer("%job", _Job.API), _Api.SET_AVAILABLE, _pointer("%job", _Job.FUTURE))
    do("ret void")


def _answer_version() -> None:
    """When a handler is registered, XLA calls it with a request for its metadata and no arrays."""
    extension = _pointer("%frame", _Frame.EXTENSION)
    with code.Exit() as no_request:
        no_request.unless(value(f"icmp ne ptr {extension}, null"))
        kind = value(f"load i32, ptr {address(extension, 8)}")
        no_request.unless(value(f"icmp eq i32 {kind}, 1"))
        metadata = _pointer(extension, 24)
        fields = {8: "i64 24", 16: "ptr null", 24: f"i32 {_API_VERSION[0]}"}
        for offset, x in (fields | {28: f"i32 {_API_VERSION[1]}", 32: "i32 0"}).items():
            _set(metadata, offset, x)
        do("ret ptr null")


def _handle(block: Block, is_given: Sequence[bool]) -> None:
    """`@handle(frame)`: set the job up, and share it out."""
    _answer_version()
    operands, results = itertools.count(), itertools.count()

    def next_array(is_operand: bool) -> str:
        field, numbers = (_Frame.OPERANDS, operands) if is_operand else (_Frame.RESULTS, results)
        return _pointer("%frame", field, 8 * next(numbers), _Frame.DATA)

    arrays = [*map(next_array, [*[True] * block.operand_count, *is_given, False])]
    job = code.call("ptrmask.p0.i64", "ptr", ("ptr", address(arrays.pop(), 63)), ("i64", "-64"))
    # XLA sorts the attributes by name.
    claim, rows, threads = (
        _number(_pointer("%frame", _Frame.ATTRIBUTES, 8 * i, 8), 0) for i in range(3)
    )
    for offset in (_Job.NEXT_ROW, _Job.SEATS):
        _set(job, offset, "i64 0")
    _set(job, _Job.ROWS, f"i64 {written(rows)}")
    _set(job, _Job.CLAIM, f"i64 {written(claim)}")
    for i, pointer in enumerate(arrays):
        _set(job, _Job.ARRAYS + 8 * i, f"ptr {pointer}")

    api, context = _pointer("%frame", _Frame.API), _pointer("%frame", _Frame.CONTEXT)
    in_pool = _local(8)
    _set(in_pool, 0, "i64 1")
    failure, _ = _ask(api, _Api.COUNT_THREADS, context, in_pool)
    with when(value(f"icmp ne ptr {failure}, null")):  # This client has no pool.
        _ask(api, _Api.DESTROY_ERROR, failure, returns="void")
    count = code.smaller(threads, _number(in_pool, 0))
    with when(_holds("sle", count, 1)):
        do(f"call void @work(ptr {job})")
        do("ret ptr null")

    future = _pointer(_ask(api, _Api.CREATE_FUTURE, "null")[1], 16)
    _set("%frame", _Frame.FUTURE, f"ptr {future}")
    _set(job, _Job.FUTURE, f"ptr {future}")
    _set(job, _Job.API, f"ptr {api}")
    _set(job, _Job.RUNNING, f"i64 {written(count)}")
    for _ in code.repeat(1, count):
        _ask(api, _Api.SCHEDULE, context, "@task", job)  # It fails only where there is no pool.
    do(f"call void @task(ptr {job})")
    do("ret ptr null")


def module(block: Block, is_given: Sequence[bool]) -> str:
    """A whole kernel in LLVM's text form. It writes each result that `is_given` to an operand."""
    parts, declarations = [block.text], dict[str, None]()
    functions: dict[str, Callable[[Block], None]] = {
        "internal void @work(ptr %job) noinline": _work,
        "internal void @task(ptr %job) noinline": _task,
        "ptr @handle(ptr %frame)": functools.partial(_handle, is_given=is_given),
    }
    for head, write in functions.items():
        with code.writing(code.Function(block.lanes)) as function:
            write(block)
        declarations |= function.declarations
        parts += [f"define {head} {{", *function.entry, *function.body, "}"]
    return "\n".join([*(d for d in declarations if d not in block.text), *parts])


def load(label: str, block: Block, is_given: Sequence[bool]) -> str:
    """Compile a kernel if it is new, and give its name. This may raise `linking.Unavailable`."""
    text = module(block, is_given)
    # The name is the same in every process, so that JAX's persistent cache finds the program.
    name = f"devplace_{label}_{xxhash.xxh3_64_hexdigest(text.encode())}"
    linking.load(name, text)
    return name


def call(
    name: str,
    block: Block,
    operands: Sequence[Array],
    outputs: Sequence[Array | jax.ShapeDtypeStruct],
    rows: int,
    threads: int,
) -> Sequence[Array]:
    """Stage a call of a kernel.

    Each of `outputs` is a result's type, or an array to overwrite. In place of such an array the
    call gives a stub, which is ready when the writing is done.
    """
    is_given = [not isinstance(y, jax.ShapeDtypeStruct) for y in outputs]
    given = [y for y in outputs if not isinstance(y, jax.ShapeDtypeStruct)]
    types = [y for y in outputs if isinstance(y, jax.ShapeDtypeStruct)]
    threads = min(threads, -(-rows // block.lanes))
    scratch = _job_bytes(block) + threads * block.scratch_bytes + 64
    types.append(jax.ShapeDtypeStruct((scratch,), np.uint8))
    claim = -(-rows // (threads * _CLAIMS * block.lanes)) * block.lanes
    numbers = {"claim": np.int64(claim), "rows": np.int64(rows), "threads": np.int64(threads)}
    *results, job = jax.ffi.ffi_call(name, types)(*operands, *given, **numbers)
    return [job[:1] if flag else results.pop(0) for flag in is_given]
