"""Numbers that have one value in each lane. Arithmetic on them writes vector instructions.

    r = sqrt(x * x + y * y)          # 16 square roots, one for each matrix of the block
    c = where(r > 0, x / r, 1)       # lanes cannot branch, so they choose

`Vector` holds real numbers, integers or truth values. `Complex` is a pair of them with the same
methods, so an algorithm is written once for both.
"""

import struct
from typing import Any

import numpy as np

from devplace._kernels import code

BOOL, INT = np.dtype(bool), np.dtype(np.int32)

ELEMENTS = {
    BOOL: "i1",
    INT: "i32",
    np.dtype(np.int64): "i64",
    np.dtype(np.float32): "float",
    np.dtype(np.float64): "double",
}
"""LLVM's name for each type that a `Vector` can have."""

Number = Any
"""A `Vector`, a `Complex`, or a Python number, which takes the type of the other operand."""


def real_type(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def vector_type(dtype: np.dtype) -> str:
    return f"<{code.current().lanes} x {ELEMENTS[dtype]}>"


def _suffix(dtype: np.dtype) -> str:
    bits = 1 if dtype == BOOL else 8 * dtype.itemsize
    return f"v{code.current().lanes}{'f' if dtype.kind == 'f' else 'i'}{bits}"


def constant(x: Any, dtype: np.dtype) -> Number:
    """The same number in every lane."""
    if dtype.kind == "c":
        return Complex(
            constant(np.real(x), real_type(dtype)), constant(np.imag(x), real_type(dtype))
        )
    if dtype.kind == "f":  # LLVM spells a float of either size as a double's bits.
        text = "0x" + struct.pack(">d", float(dtype.type(x))).hex()
    else:
        text = str(int(x))
    return Vector(f"splat ({ELEMENTS[dtype]} {text})", dtype)


def spread(scalar: str, dtype: np.dtype) -> "Vector":
    """A scalar that the kernel has computed, in every lane."""
    kind, lanes = vector_type(dtype), code.current().lanes
    first = code.value(f"insertelement {kind} poison, {ELEMENTS[dtype]} {scalar}, i64 0")
    shuffle = f"shufflevector {kind} {first}, {kind} poison, <{lanes} x i32> zeroinitializer"
    return Vector(code.value(shuffle), dtype)


def counter(i: code.Whole) -> "Vector":
    """An index as an integer in every lane."""
    if isinstance(i, code.Index):
        return spread(code.value(f"trunc i64 {code.written(i)} to i32"), INT)
    return constant(i, INT)


def lane_numbers() -> "Vector":
    return Vector(f"<{', '.join(f'i32 {k}' for k in range(code.current().lanes))}>", INT)


def typed(x: Number, dtype: np.dtype) -> Number:
    """A Python number or a real vector as one of this type."""
    if isinstance(x, Vector) and dtype.kind == "c":
        return Complex(x, constant(0, x.dtype))
    return x if isinstance(x, Vector | Complex) else constant(x, dtype)


class Vector:
    def __init__(self, name: str, dtype: np.dtype) -> None:
        self.name, self.dtype = name, dtype

    def __str__(self) -> str:
        return f"{vector_type(self.dtype)} {self.name}"

    def _binary(self, other: Number, floats: str, others: str, result: Any = None) -> Number:
        if isinstance(other, Complex):
            return NotImplemented
        operation = floats if self.dtype.kind == "f" else others
        name = code.value(f"{operation} {self}, {typed(other, self.dtype).name}")
        return Vector(name, self.dtype if result is None else result)

    def intrinsic(self, name: str, *others: Number) -> "Vector":
        kind = vector_type(self.dtype)
        args = [(kind, typed(x, self.dtype).name) for x in (self, *others)]
        return Vector(code.call(f"{name}.{_suffix(self.dtype)}", kind, *args), self.dtype)

    # `contract` lets a product and a sum be one instruction, as XLA does. Nothing else is relaxed.
    def __add__(self, other: Number) -> Number:
        return self._binary(other, "fadd contract", "add")

    def __sub__(self, other: Number) -> Number:
        return self._binary(other, "fsub contract", "sub")

    def __mul__(self, other: Number) -> Number:
        return self._binary(other, "fmul contract", "mul")

    def __truediv__(self, other: Number) -> Number:
        return self._binary(other, "fdiv", "sdiv")

    def __rsub__(self, other: Number) -> Number:
        return typed(other, self.dtype) - self

    def __rtruediv__(self, other: Number) -> Number:
        return typed(other, self.dtype) / self

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Vector":
        return (
            Vector(code.value(f"fneg {self}"), self.dtype) if self.dtype.kind == "f" else 0 - self
        )

    def __abs__(self) -> "Vector":
        return self.intrinsic("fabs") if self.dtype.kind == "f" else where(self < 0, -self, self)

    def __lt__(self, other: Number) -> "Vector":
        return self._binary(other, "fcmp olt", "icmp slt", BOOL)

    def __le__(self, other: Number) -> "Vector":
        return self._binary(other, "fcmp ole", "icmp sle", BOOL)

    def __gt__(self, other: Number) -> "Vector":
        return typed(other, self.dtype) < self

    def __ge__(self, other: Number) -> "Vector":
        return typed(other, self.dtype) <= self

    def equals(self, other: Number) -> "Vector":
        return self._binary(other, "fcmp oeq", "icmp eq", BOOL)

    def __and__(self, other: Number) -> "Vector":
        return self._binary(other, "", "and")

    def __or__(self, other: Number) -> "Vector":
        return self._binary(other, "", "or")

    def __xor__(self, other: Number) -> "Vector":
        return self._binary(other, "", "xor")

    def __lshift__(self, bits: int) -> "Vector":
        return self._binary(bits, "", "shl")

    def __rshift__(self, bits: int) -> "Vector":
        """It shifts zeros in."""
        return self._binary(bits, "", "lshr")

    def __invert__(self) -> "Vector":
        return self._binary(-1, "", "xor")

    def any(self) -> str:
        """Whether this is true in some lane, as a condition for `code.when`."""
        argument = vector_type(BOOL), self.name
        return code.call(f"vector.reduce.or.{_suffix(BOOL)}", "i1", argument)

    def in_lane(self, lane: code.Whole) -> code.Index:
        """What an `INT` is in one lane."""
        scalar = code.value(f"extractelement {self}, i64 {code.written(lane)}")
        return code.index(f"sext i32 {scalar} to i64")

    def cast(self, instruction: str, dtype: np.dtype) -> "Vector":
        return Vector(code.value(f"{instruction} {self} to {vector_type(dtype)}"), dtype)

    @property
    def parts(self) -> tuple["Vector", ...]:
        return (self,)

    @property
    def real(self) -> "Vector":
        return self

    def conj(self, condition: "Vector | None" = None) -> "Vector":
        return self

    def squared(self) -> "Vector":
        """The square of the magnitude."""
        return self * self

    def size(self) -> "Vector":
        """Roughly the magnitude: the larger of the real and imaginary parts'."""
        return abs(self)


class Complex:
    def __init__(self, real: Vector, imag: Vector) -> None:
        self.real, self.imag = real, imag
        self.parts = real, imag
        self.dtype = np.result_type(real.dtype, np.complex64)

    def __add__(self, other: Number) -> "Complex":
        if isinstance(other, Complex):
            return Complex(self.real + other.real, self.imag + other.imag)
        return Complex(self.real + other, self.imag)

    def __sub__(self, other: Number) -> "Complex":
        return self + -other

    def __rsub__(self, other: Number) -> "Complex":
        return -self + other

    def __mul__(self, other: Number) -> "Complex":
        a, b = self.parts
        if isinstance(other, Complex):
            return Complex(a * other.real - b * other.imag, a * other.imag + b * other.real)
        return Complex(a * other, b * other)

    def __truediv__(self, other: Number) -> "Complex":
        if not isinstance(other, Complex):
            return Complex(self.real / other, self.imag / other)
        scale, _ = scales(other.size())  # The divisor's square must not overflow or vanish.
        other = other * scale
        return self * scale * other.conj() / other.squared()

    def __rtruediv__(self, other: Number) -> "Complex":
        return typed(other, self.dtype) / self

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Complex":
        return Complex(-self.real, -self.imag)

    def equals(self, other: Number) -> Vector:
        other = typed(other, self.dtype)
        return self.real.equals(other.real) & self.imag.equals(other.imag)

    def conj(self, condition: Vector | None = None) -> "Complex":
        """The conjugate, in the lanes where a condition holds if one is given."""
        imag = -self.imag if condition is None else where(condition, -self.imag, self.imag)
        return Complex(self.real, imag)

    def squared(self) -> Vector:
        return self.real * self.real + self.imag * self.imag

    def size(self) -> Vector:
        return maximum(abs(self.real), abs(self.imag))


def from_parts(parts: list[Vector]) -> Number:
    return Complex(*parts) if len(parts) == 2 else parts[0]


def converted(x: Number, dtype: np.dtype) -> Number:
    """A number as one of another type, by XLA's rules."""
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return ~x.equals(0)
    if "c" in (x.dtype.kind, dtype.kind):
        parts = x.parts if dtype.kind == "c" else [x.real]
        return typed(from_parts([converted(part, real_type(dtype)) for part in parts]), dtype)
    if x.dtype == BOOL:
        return where(x, constant(1, dtype), 0)
    kinds, widens = x.dtype.kind + dtype.kind, dtype.itemsize > x.dtype.itemsize
    if kinds == "fi":
        name = f"fptosi.sat.{_suffix(dtype)}.{_suffix(x.dtype)}"
        return Vector(code.call(name, vector_type(dtype), (vector_type(x.dtype), x.name)), dtype)
    casts = {"if": ("sitofp", "sitofp"), "ff": ("fptrunc", "fpext"), "ii": ("trunc", "sext")}
    return x.cast(casts[kinds][widens], dtype)


def where(condition: Vector, a: Number, b: Number) -> Number:
    dtype = np.result_type(*(x.dtype for x in (a, b) if isinstance(x, Vector | Complex)))
    pairs = zip(typed(a, dtype).parts, typed(b, dtype).parts, strict=True)
    return from_parts(
        [Vector(code.value(f"select {condition}, {x}, {y}"), x.dtype) for x, y in pairs]
    )


def sqrt(x: Vector) -> Vector:
    return x.intrinsic("sqrt")


def maximum(a: Vector, b: Number) -> Vector:
    """The larger of two numbers. If either is NaN, this gives `b`."""
    return where(a > b, a, b)


def minimum(a: Vector, b: Number) -> Vector:
    return where(a < b, a, b)


def scales(size: Vector, exponent: int = 0) -> tuple[Vector, Vector]:
    """A power of two that brings numbers of this size to about `2**exponent`, and its inverse.

    Multiplying by either is exact. Both are normal numbers, since XLA flushes smaller ones to zero.
    """
    info, bits = np.finfo(size.dtype), np.dtype(f"i{size.dtype.itemsize}")
    size = minimum(maximum(size, 2.0 ** (info.minexp + exponent)), 2.0**-info.minexp)
    power = size.cast("bitcast", bits) & -(1 << info.nmant)
    inverse = power - (exponent << info.nmant)
    # Negating the exponent's field, which is biased by that of 1.0, inverts a power of two.
    scale = 2 * int(info.dtype.type(1).view(bits)) - inverse
    return scale.cast("bitcast", size.dtype), inverse.cast("bitcast", size.dtype)
