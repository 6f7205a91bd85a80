"""Elementary functions of vectors, right to a few units in the last place.

The common ones reduce their argument to a short interval, and sum a Taylor series there:

    exp(x) = 2**k * (1 + r + r**2 / 2 + ...)    where x = k * log(2) + r

The rest ask the C library, one lane at a time. As in XLA, a subnormal number counts as zero.
"""

import math
from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from devplace._kernels import code, vector
from devplace._kernels.matrix import Cell
from devplace._kernels.vector import Complex, Vector, constant, maximum, minimum, sqrt, where

_LOG_2 = Fraction("0.693147180559945309417232121458176568075500134360")
_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687")

_MOST_QUARTER_BITS = 12
"""`sin` and `cos` reduce an angle themselves if its count of quarter turns has this many bits."""


def _info(x: Vector) -> np.finfo:
    return np.finfo(x.dtype)


def _bits(x: Vector) -> Vector:
    return x.cast("bitcast", np.dtype(f"i{x.dtype.itemsize}"))


def _terms(x: Vector, single: int, double: int) -> int:
    return single if x.dtype.itemsize == 4 else double


def _polynomial(x: Vector, coefficients: Iterable[float]) -> Vector:
    """The coefficients start with the constant term."""
    *others, last = coefficients
    total = constant(last, x.dtype)
    for coefficient in reversed(others):
        total = total * x + coefficient
    return total


def _clipped(x: Vector, low: float, high: float) -> Vector:
    """A NaN stays one."""
    return minimum(constant(high, x.dtype), maximum(constant(low, x.dtype), x))


def _in_last_bits(x: Vector) -> float:
    """Adding this rounds a small number to a whole one, which the sum holds in its last bits."""
    return 1.5 * 2.0 ** _info(x).nmant


def _rounded(x: Vector) -> Vector:
    return x + _in_last_bits(x) - _in_last_bits(x)


def _power_of_two(k: Vector) -> Vector:
    info = _info(k)
    exponent = _bits(k + (_in_last_bits(k) + info.maxexp - 1))
    return (exponent << info.nmant).cast("bitcast", k.dtype)


def _pieces(number: Fraction, x: Vector, count: int) -> list[float]:
    """Floats that add up to a number. All but the last are so short that multiples are exact."""
    pieces = list[float]()
    for _ in range(count - 1):
        unit = Fraction(2) ** (math.frexp(number)[1] + _MOST_QUARTER_BITS - _info(x).nmant - 1)
        pieces.append(float(round(number / unit) * unit))
        number -= Fraction(pieces[-1])
    return [*pieces, float(number)]


def _reduced(x: Vector, period: Fraction, pieces: int) -> tuple[Vector, Vector]:
    """The nearest whole number of periods, and what is left."""
    k = _rounded(x * float(1 / period))
    for piece in _pieces(period, x, pieces):
        x = x - k * piece
    return k, x


def _small_expm1(r: Vector) -> Vector:
    count = _terms(r, 7, 13)
    return r + r * r * _polynomial(r, (1 / math.factorial(n) for n in range(2, count + 1)))


def _exponential(k: Vector, r: Vector) -> Vector:
    """`2**k * exp(r)`. The power is applied in halves, since it may be out of range itself."""
    half = _rounded(k * 0.5)
    return (_small_expm1(r) + 1) * _power_of_two(half) * _power_of_two(k - half)


def exp(x: Vector) -> Vector:
    most = 1.5 * _info(x).maxexp * math.log(2)
    return _exponential(*_reduced(_clipped(x, -most, most), _LOG_2, 2))


def exp2(x: Vector) -> Vector:
    x = _clipped(x, -1.5 * _info(x).maxexp, 1.5 * _info(x).maxexp)
    k = _rounded(x)
    return _exponential(k, (x - k) * math.log(2))


def _moderate_expm1(x: Vector) -> Vector:
    k, r = _reduced(x, _LOG_2, 2)
    half = _power_of_two(k - 1)
    return where(abs(x) < _info(x).eps / 2, x, (half * _small_expm1(r) + (half - 0.5)) * 2)


def expm1(x: Vector) -> Vector:
    low, high = -_info(x).nmant - 4, _info(x).maxexp + 0.25
    return _moderate_expm1(_clipped(x, low * math.log(2), high * math.log(2)))


def tanh(x: Vector) -> Vector:
    grown = _moderate_expm1(minimum(constant(_info(x).nmant, x.dtype), abs(x) * 2))
    return (grown / (grown + 2)).intrinsic("copysign", x)


def logistic(x: Vector) -> Vector:
    return 1 / (1 + exp(-x))


def _logarithm(x: Vector) -> tuple[Vector, Vector]:
    """`k` and `log(m)`, where `x = 2**k * m` and `m` is within a factor of `sqrt(2)` of 1."""
    info, bits = _info(x), _bits(x)
    low, one, big = (int(x.dtype.type(y).view(bits.dtype)) for y in (0.5**0.5, 1, 2**info.nmant))
    exponent = (bits - low) & -(1 << info.nmant)
    biased = (((exponent + one) >> info.nmant) | big).cast("bitcast", x.dtype)
    f = (bits - exponent).cast("bitcast", x.dtype) - 1
    # log(m) is 2 * atanh(s), and 2 * s is f - s * f, in which the first term is exact.
    s = f / (f + 2)
    z = s * s
    series = z * _polynomial(z, (2 / (2 * n + 3) for n in range(_terms(x, 4, 10))))
    return biased - (2.0**info.nmant + info.maxexp - 1), f - s * (f - series)


def _where_defined(x: Vector, logarithm: Vector) -> Vector:
    low = where(x < 0, constant(math.nan, x.dtype), -math.inf)
    return where(x < _info(x).tiny, low, where(x < math.inf, logarithm, x))


def log(x: Vector) -> Vector:
    (k, rest), (high, low) = _logarithm(x), _pieces(_LOG_2, x, 2)
    return _where_defined(x, k * high + (k * low + rest))


def log2(x: Vector) -> Vector:
    k, rest = _logarithm(x)
    return _where_defined(x, k + rest * float(1 / _LOG_2))


def log1p(x: Vector) -> Vector:
    u = x + 1
    lost = where((u > 0) & (u < 2), (x - (u - 1)) / u, 0)
    return where(u.equals(1), x, log(u) + lost)


def _sine(x: Vector, quarters: int, name: str) -> Vector:
    """The sine of an angle that is so many quarter turns further on."""
    k, r = _reduced(x, _HALF_PI, _terms(x, 4, 3))
    z, count = r * r, _terms(x, 5, 8)
    odd, even = (
        z * _polynomial(z, ((-1) ** n / math.factorial(2 * n + m) for n in range(1, count + 1)))
        for m in (1, 0)
    )
    turn = _bits(k + (_in_last_bits(k) + quarters))
    y = where((turn & 1).equals(0), where(x.equals(0), x, r + r * odd), even + 1)
    result, is_far = Cell(where((turn & 2).equals(0), y, -y)), abs(x) > 2**_MOST_QUARTER_BITS
    with code.when(is_far.any()):
        result.value = where(is_far, from_c(name, x), result.value)
    return result.value


def sin(x: Vector) -> Vector:
    return _sine(x, 0, "sin")


def cos(x: Vector) -> Vector:
    return _sine(x, 1, "cos")


def from_c(name: str, *args: Vector) -> Vector:
    """A function of the C library's, such as `atan2`, by its name for doubles."""
    function, dtype = code.current(), args[0].dtype
    name += "f" * (dtype.itemsize == 4)
    element, kind = vector.ELEMENTS[dtype], vector.vector_type(dtype)
    function.declarations[f"declare {element} @{name}({', '.join([element] * len(args))})"] = None
    result = Cell(args[0])
    for lane in map(code.written, code.repeat(0, function.lanes)):
        given = (f"{element} {code.value(f'extractelement {x}, i64 {lane}')}" for x in args)
        y = code.value(f"call {element} @{name}({', '.join(given)})")
        so_far = f"{kind} {result.value.name}"
        result.value = Vector(
            code.value(f"insertelement {so_far}, {element} {y}, i64 {lane}"), dtype
        )
    return result.value


# Complex numbers, with the answers of C99 for zeros and infinities.


def _is_infinite(z: Complex) -> Vector:
    return abs(z.real).equals(math.inf) | abs(z.imag).equals(math.inf)


def magnitude(z: Complex) -> Vector:
    scale, unscale = vector.scales(z.size())
    return where(_is_infinite(z), math.inf, sqrt((z * scale).squared()) * unscale)


def quotient(a: Complex, b: Complex) -> Complex:
    by_zero = Complex(a.real / b.real, a.imag / b.real)
    return where(b.equals(0), by_zero, where(_is_infinite(b), a * 0, a / b))


def complex_sqrt(z: Complex) -> Complex:
    scale, unscale = vector.scales(z.size())
    w = z * scale
    larger = sqrt((abs(w.real) + sqrt(w.squared())) * 0.5) * sqrt(unscale)
    larger = where(_is_infinite(z), math.inf, larger)
    smaller = where(larger.equals(0), 0, abs(z.imag) / (larger * 2))
    smaller = where(abs(z.imag).equals(math.inf), math.inf, smaller)
    is_left = z.real < 0
    imag = where(is_left, larger, smaller)
    return Complex(where(is_left, smaller, larger), where(z.imag < 0, -imag, imag))


def complex_exp(z: Complex) -> Complex:
    # In halves, since `exp` may overflow where its product with a sine does not.
    half = exp(z.real * 0.5)
    imag = where(z.imag.equals(0), z.imag, half * sin(z.imag) * half)
    return Complex(half * cos(z.imag) * half, imag)
