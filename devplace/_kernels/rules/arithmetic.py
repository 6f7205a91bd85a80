"""Rules that compute each entry from the entries in the same place."""

import functools
import math
import operator
from collections.abc import Callable

from jax import lax

from devplace._compat.types import Eqn
from devplace._kernels import functions, vector
from devplace._kernels.matrix import Array
from devplace._kernels.rules.shapes import stretched
from devplace._kernels.rules.table import Call, Results, rule
from devplace._kernels.vector import BOOL, Complex, Number, Vector, constant, where


def greater(a: Vector, b: Number) -> Vector:
    return a.intrinsic("maximum" if a.dtype.kind == "f" else "smax", b)


def lesser(a: Vector, b: Number) -> Vector:
    return a.intrinsic("minimum" if a.dtype.kind == "f" else "smin", b)


def _by_kind(**forms: Callable[..., Number]) -> Callable[..., Number]:
    """A function that has a form for each kind of operand, in NumPy's letters."""
    return lambda x, *rest: forms[x.dtype.kind](x, *rest)


def _whole_quotient(x: Vector, y: Vector) -> Vector:
    """Where the processor would trap, this gives what XLA does."""
    is_zero, negates = y.equals(0), y.equals(-1)
    return where(is_zero, -1, where(negates, -x, x / where(is_zero | negates, 1, y)))


def _real_sign(x: Vector) -> Vector:
    return where(x > 0, constant(1, x.dtype), where(x < 0, -1, x))


def _complex_sign(z: Complex) -> Complex:
    return where(z.equals(0), 0, z / functions.magnitude(z))


def _choice(which: Vector, *cases: Number) -> Number:
    if which.dtype == BOOL:
        return where(which, cases[-1], cases[0])
    found = cases[0]
    for number, case in enumerate(cases[1:], 1):
        found = where(which >= number, case, found)
    return found


def _polynomial(x: Number, *coefficients: Number) -> Number:
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients))


_FROM_C = "acos acosh asin asinh atan atan2 atanh cbrt cosh erf erfc pow sinh tan".split()
BY_LANE = frozenset(_FROM_C)
"""These go one lane at a time, which is only worth it to keep a loop whole."""

_ARITHMETIC: list[tuple[str, str, Callable[..., Number]]] = [
    ("add add_any", "ifc", operator.add),
    ("sub", "ifc", operator.sub),
    ("mul", "ifc", operator.mul),
    ("neg", "ifc", operator.neg),
    ("square", "ifc", lambda x: x * x),
    ("one_minus_square", "ifc", lambda x: (1 + x) * (1 - x)),
    ("fmuladd", "f", lambda x, y, z: x * y + z),
    ("polynomial", "ifc", _polynomial),
    ("div", "ifc", _by_kind(i=_whole_quotient, f=operator.truediv, c=functions.quotient)),
    (
        "rem",
        "if",
        _by_kind(
            i=lambda x, y: x - _whole_quotient(x, y) * y,
            f=functools.partial(functions.from_c, "fmod"),
        ),
    ),
    ("abs", "ifc", _by_kind(i=abs, f=abs, c=functions.magnitude)),
    ("sign", "ifc", _by_kind(i=_real_sign, f=_real_sign, c=_complex_sign)),
    ("max", "if", greater),
    ("min", "if", lesser),
    ("clamp", "if", lambda low, x, high: lesser(greater(x, low), high)),
    ("floor", "f", lambda x: x.intrinsic("floor")),
    ("ceil", "f", lambda x: x.intrinsic("ceil")),
    ("sqrt", "fc", _by_kind(f=vector.sqrt, c=functions.complex_sqrt)),
    ("rsqrt", "f", lambda x: 1 / vector.sqrt(x)),
    ("exp", "fc", _by_kind(f=functions.exp, c=functions.complex_exp)),
    ("exp2", "f", functions.exp2),
    ("expm1", "f", functions.expm1),
    ("log", "f", functions.log),
    ("log2", "f", functions.log2),
    ("log1p", "f", functions.log1p),
    ("tanh", "f", functions.tanh),
    ("logistic", "f", functions.logistic),
    ("sin", "f", functions.sin),
    ("cos", "f", functions.cos),
    *((name, "f", functools.partial(functions.from_c, name)) for name in _FROM_C),
    ("is_finite", "f", lambda x: abs(x) < math.inf),
    ("lt", "if", operator.lt),
    ("le", "if", operator.le),
    ("gt", "if", operator.gt),
    ("ge", "if", operator.ge),
    ("eq", "bifc", lambda x, y: x.equals(y)),
    ("ne", "bifc", lambda x, y: ~x.equals(y)),
    ("and", "bi", operator.and_),
    ("or", "bi", operator.or_),
    ("xor", "bi", operator.xor),
    ("not", "bi", operator.invert),
    ("select_n", "bifc", _choice),
    ("real", "c", lambda x: x.real),
    ("imag", "c", lambda x: x.imag),
    ("conj", "c", lambda x: x.conj()),
    ("complex", "f", Complex),
]


def _mapped(call: Call, function: Callable[..., Number]) -> Results:
    shape = call.shapes[0]
    operands = [stretched(a, shape, range(len(a.shape))) for a in call.operands]
    return [
        Array(shape, call.dtype, lambda *at: function(*(a[at] for a in operands)), computes=True)
    ]


def _keeps_type(eqn: Eqn) -> bool:
    return eqn.params.get("out_dtype") is None and eqn.params.get("accuracy") is None


for _names, _kinds, _function in _ARITHMETIC:
    rule(*_names.split(), kinds=_kinds, accepts=_keeps_type)(
        functools.partial(_mapped, function=_function)
    )


@rule("round", kinds="f")
def _(call: Call) -> Results:
    is_even = call.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return _mapped(call, lambda x: x.intrinsic("roundeven" if is_even else "round"))


@rule("integer_pow", kinds="ifc")
def _(call: Call) -> Results:
    def power(x: Number) -> Number:
        product = x if call.params["y"] else constant(1, x.dtype)
        for bit in f"{abs(call.params['y']):b}"[1:]:
            product = product * product * x if bit == "1" else product * product
        return product if call.params["y"] >= 0 else 1 / product

    return _mapped(call, power)


@rule("convert_element_type")
def _(call: Call) -> Results:
    if call.operands[0].dtype == call.dtype:
        return call.operands
    return _mapped(call, lambda x: vector.converted(x, call.dtype))
