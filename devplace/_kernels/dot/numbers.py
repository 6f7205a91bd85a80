"""Numbers of any stored type in a kernel's registers, and arithmetic on them.

A register holds every real number as a float32, and every integer as an int32. Integers wrap as
their own type does. Arithmetic on narrow floats is not rounded, which XLA allows itself too.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from devplace._compat.types import Eqn
from devplace._kernels import code, rules, vector
from devplace._kernels.dot.terms import Term
from devplace._kernels.matrix import Array
from devplace._kernels.vector import BOOL, INT, Vector, where

FLOAT = np.dtype(np.float32)

_BY_WAY_OF_HALVES = {"float16", "float8_e4m3fn", "float8_e5m2"}
_FLOATS = _BY_WAY_OF_HALVES | {"float32", "bfloat16"}
_INTEGERS = {f"{sign}int{n}" for sign in ("", "u") for n in (4, 8, 16, 32)}
_SHIFTS = {"shift_left": "shl", "shift_right_logical": "lshr", "shift_right_arithmetic": "ashr"}
"""These depend on an integer's width. The other kernels' rules serve for all other arithmetic."""
_IGNORE_SIGNS = {"add", "sub", "mul", "and", "or", "not", "eq", "ne", "select_n", "xor"}


@functools.cache
def _converts_halves() -> bool:
    """For an x86 without F16C, LLVM calls a library that the process may not have."""
    from llvmlite import binding as llvm

    return llvm.get_host_cpu_features().get("f16c", True)


def can_read(dtype: Any) -> bool:
    if dtype.name in _BY_WAY_OF_HALVES:
        return _converts_halves()
    return dtype.name in _FLOATS or dtype.name in _INTEGERS or dtype == BOOL


def is_float(dtype: np.dtype) -> bool:
    return dtype.name in _FLOATS


def is_signed(dtype: np.dtype) -> bool:
    return dtype.name.startswith("int")


def bits(dtype: np.dtype) -> int:
    return 8 if dtype == BOOL else jax.dtypes.itemsize_bits(dtype)


def held_as(dtype: np.dtype) -> np.dtype:
    return BOOL if dtype == BOOL else FLOAT if is_float(dtype) else INT


def constant(data: bytes, dtype: np.dtype) -> Vector:
    return vector.constant(np.frombuffer(data, dtype).astype(held_as(dtype))[0], held_as(dtype))


def _apply(instruction: str, x: Vector, y: Vector | int) -> Vector:
    return Vector(code.value(f"{instruction} {x}, {vector.typed(y, INT).name}"), INT)


def _unsigned(x: Vector, dtype: np.dtype) -> Vector:
    return x & (2 ** bits(dtype) - 1) if bits(dtype) < 32 else x


def _signed(x: Vector, dtype: np.dtype) -> Vector:
    return _apply("ashr", _apply("shl", x, 32 - bits(dtype)), 32 - bits(dtype))


def decode(x: Vector, dtype: np.dtype) -> Vector:
    """The number whose bits are the lowest of an integer's."""
    if dtype == BOOL:
        return ~_unsigned(x, dtype).equals(0)
    if not is_float(dtype):
        return _signed(x, dtype) if is_signed(dtype) else _unsigned(x, dtype)
    if dtype.name not in _BY_WAY_OF_HALVES:
        return _apply("shl", x, 32 - bits(dtype)).cast("bitcast", FLOAT)
    short = _lanes_of("i16")
    if dtype.name != "float8_e4m3fn":
        half = code.value(f"trunc {x} to {short}")
        return _from_half(code.value(f"shl {short} {half}, splat (i16 {16 - bits(dtype)})"))
    # With one more bit of exponent it is a float16, 256 times too small. That bit starts as a copy
    # of the sign. It must be set for NaN alone, which is when the seven below it carry.
    half = code.value(f"trunc {x} to {_lanes_of('i8')}")
    half = code.value(f"sext {_lanes_of('i8')} {half} to {short}")
    half = code.value(f"shl {short} {half}, splat (i16 7)")
    carry = code.value(f"add {short} {half}, splat (i16 {0x80})")
    carry = code.value(f"and {short} {carry}, splat (i16 {0x4000})")
    return _from_half(code.value(f"xor {short} {half}, {carry}")) * 256


def _lanes_of(element: str) -> str:
    return f"<{code.current().lanes} x {element}>"


def _from_half(x: str) -> Vector:
    half = code.value(f"bitcast {_lanes_of('i16')} {x} to {_lanes_of('half')}")
    return Vector(code.value(f"fpext {_lanes_of('half')} {half} to {_lanes_of('float')}"), FLOAT)


def _rounded(x: Vector, dtype: np.dtype) -> Vector:
    if dtype != jnp.bfloat16:
        half = code.value(f"fptrunc {x} to {_lanes_of('half')}")
        return _from_half(code.value(f"bitcast {_lanes_of('half')} {half} to {_lanes_of('i16')}"))
    word = x.cast("bitcast", INT)
    nearest = (word + 0x7FFF + (_apply("lshr", word, 16) & 1)) & ~0xFFFF
    return where(x.equals(x), nearest.cast("bitcast", FLOAT), math.nan)


def converted(x: Vector, old: np.dtype, new: np.dtype) -> Vector:
    """A number as one of another type. A real number can only become a float32."""
    if is_float(old):
        return x
    if old == BOOL:
        return where(x, vector.constant(1, held_as(new)), 0)
    if new == BOOL:
        return ~x.equals(0)
    if is_float(new):
        return x.cast("uitofp" if old == np.uint32 else "sitofp", FLOAT)
    return decode(x, new)


def clamped(x: Vector, dtype: np.dtype, size: int) -> Vector:
    """An index within a size."""
    return (x.intrinsic("smax", 0) if is_signed(dtype) else x).intrinsic("umin", size - 1)


def _shift(instruction: str, dtype: np.dtype, x: Vector, n: Vector) -> Vector:
    is_within = Vector(code.value(f"icmp ult {n}, splat (i32 {bits(dtype)})"), BOOL)
    if instruction == "ashr":
        return _apply("ashr", _signed(x, dtype), where(is_within, n, 31))
    return where(is_within, _apply(instruction, _unsigned(x, dtype), n), 0)


def can_compute(eqn: Eqn) -> bool:
    """Whether `compute` can do an elementwise equation, given that it can read the types."""
    name, dtypes = eqn.primitive.name, [v.aval.dtype for v in eqn.invars]
    if name in _SHIFTS:
        return True
    if any(d == np.uint32 for d in dtypes) and name not in _IGNORE_SIGNS:
        return False
    if any(is_float(d) and bits(d) < 16 for d in dtypes) and name != "select_n":
        return False  # Without its rounding, that would be another number altogether.
    rule = rules.RULES.get(name)
    return bool(rule and all(held_as(d).kind in rule.kinds for d in dtypes) and rule.accepts(eqn))


def compute(term: Term, operands: Sequence[Vector]) -> Vector:
    name, dtype = term.name, term.dtype
    if name == "decode":
        return decode(operands[0], dtype)
    if name == "round":
        return _rounded(operands[0], dtype)
    if name == "convert_element_type":
        return converted(operands[0], term.operands[0].dtype, dtype)
    if name in _SHIFTS:
        return decode(_shift(_SHIFTS[name], dtype, *operands), dtype)
    arrays = [Array((), x.dtype, functools.partial(lambda x: x, x)) for x in operands]
    call = rules.Call(
        dict(term.detail), arrays, [False] * len(arrays), [()], held_as(dtype), [True]
    )
    result: Any = rules.RULES[name].write(call)[0]
    return decode(result[()], dtype) if held_as(dtype) == INT else result[()]
