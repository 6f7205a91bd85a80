"""What each of JAX's primitives does to one matrix of a batch, written for a kernel.

A rule sees arrays whose batch axes have length 1, so an equation's parameters hold as they are:

    dot_general f32[4096,7,64] f32[4096,64,7]   ->   a product of [1,7,64] and [1,64,7]

Most rules only return a new `Array` that reads their operands, so a chain of them becomes one loop.
An equation that has no rule, such as `tanh`, is left to XLA.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from devplace._compat.types import Eqn, Params
from devplace._kernels import code, decompositions, vector
from devplace._kernels.code import Whole
from devplace._kernels.matrix import Array, Cell, Dense, fold, sort, stored
from devplace._kernels.products import multiply
from devplace._kernels.vector import BOOL, INT, Complex, Number, constant, counter, where

_MOST_CHOICES = 64
"""Lanes cannot index, so a gather looks at every place that it could read. This many at most."""


class Call(NamedTuple):
    """One equation, for one matrix."""

    params: Params
    operands: Sequence[Array]
    shapes: Sequence[tuple[int, ...]]
    """Those of the results."""
    dtype: np.dtype
    """That of the first result."""
    needed: Sequence[bool]


Results = Sequence[Array | None]


class Rule(NamedTuple):
    write: Callable[[Call], Results]
    kinds: str
    """The kinds of operand that it takes, in NumPy's letters."""
    accepts: Callable[[Eqn], bool]


RULES: dict[str, Rule] = {}


def _rule(
    *names: str, kinds: str = "bifc", accepts: Callable[[Eqn], bool] = lambda eqn: True
) -> Callable[[Callable[[Call], Results]], None]:
    return lambda write: RULES.update(dict.fromkeys(names, Rule(write, kinds, accepts)))


def has_rule(eqn: Eqn) -> bool:
    """Whether a kernel can do this equation, with these types and parameters."""
    rule = RULES.get(eqn.primitive.name)
    if rule is None:
        return False
    for atom in (*eqn.invars, *eqn.outvars):
        dtype = getattr(atom.aval, "dtype", None)
        if not isinstance(dtype, np.dtype) or vector.real_type(dtype) not in vector.ELEMENTS:
            return False
        if not all(isinstance(n, int) and n > 0 for n in atom.aval.shape):
            return False
    return all(v.aval.dtype.kind in rule.kinds for v in eqn.invars) and rule.accepts(eqn)


def _settled(a: Array) -> Array:
    """An array that is cheap to read many times."""
    return stored(a) if a.computes else a


def _decomposed(call: Call, name: str) -> Results:
    results = decompositions.write(name, call.params, call.needed, call.operands)
    return [y and y.reshape(shape) for y, shape in zip(results, call.shapes, strict=False)]


for _name in decompositions.ALGORITHMS:
    _rule(_name, kinds="fc", accepts=decompositions.is_plain)(
        functools.partial(_decomposed, name=_name)
    )


# Products and sums.


def _as_matrices(a: Array, *groups: Sequence[int]) -> Array:
    """The array with one axis for each group of its own."""
    order = [axis for group in groups for axis in group]
    return _transposed(a, order).reshape([math.prod(a.shape[i] for i in group) for group in groups])


def _others(a: Array, *axes: Sequence[int]) -> list[int]:
    return sorted(set(range(len(a.shape))).difference(*axes))


def _is_ordinary_product(eqn: Eqn) -> bool:
    # A precision of any other form is an algorithm, which says how to round.
    is_uniform = len({v.aval.dtype for v in (*eqn.invars, *eqn.outvars)}) == 1
    return is_uniform and isinstance(eqn.params["precision"], tuple | None)


@_rule("dot_general", kinds="fc", accepts=_is_ordinary_product)
def _(call: Call) -> Results:
    (inner_a, inner_b), (batch_a, batch_b) = call.params["dimension_numbers"]
    a, b = map(_settled, call.operands)
    a = _as_matrices(a, batch_a, _others(a, batch_a, inner_a), inner_a)
    b = _as_matrices(b, batch_b, inner_b, _others(b, batch_b, inner_b))
    return [multiply(a, b).reshape(call.shapes[0])]


def _reduction(name: str, kinds: str, combine: Callable[..., Number], neutral: float) -> None:
    @_rule(name, kinds=kinds)
    def write(call: Call) -> Results:
        (a,), axes = call.operands, call.params["axes"]
        a, start = _as_matrices(a, _others(a, axes), axes), constant(neutral, call.dtype)
        result = Dense(a.shape[:1], call.dtype)
        for i in code.loop(a.shape[0]):
            result[i] = fold(combine, start, a.T.column(i).__getitem__, 0, a.shape[1])
        return [result.reshape(call.shapes[0])]


def _greater(a: Number, b: Number) -> Number:
    return a.intrinsic("maximum" if a.dtype.kind == "f" else "smax", b)


def _lesser(a: Number, b: Number) -> Number:
    return a.intrinsic("minimum" if a.dtype.kind == "f" else "smin", b)


_reduction("reduce_sum", "ifc", operator.add, 0)
_reduction("reduce_prod", "ifc", operator.mul, 1)
_reduction("reduce_max", "f", _greater, -math.inf)
_reduction("reduce_min", "f", _lesser, math.inf)
_reduction("reduce_or", "b", operator.or_, False)
_reduction("reduce_and", "b", operator.and_, True)


# Arithmetic.


def _mapped(call: Call, function: Callable[..., Number]) -> Results:
    shape = call.shapes[0]
    operands = [_stretched(a, shape, range(len(a.shape))) for a in call.operands]
    return [
        Array(shape, call.dtype, lambda *at: function(*(a[at] for a in operands)), computes=True)
    ]


def _keeps_type(eqn: Eqn) -> bool:
    return eqn.params.get("out_dtype") is None and eqn.params.get("accuracy") is None


_ARITHMETIC: list[tuple[str, str, Callable[..., Number]]] = [
    ("add add_any", "ifc", operator.add),
    ("sub", "ifc", operator.sub),
    ("mul", "ifc", operator.mul),
    ("neg", "ifc", operator.neg),
    ("square", "ifc", lambda x: x * x),
    ("div", "f", operator.truediv),
    ("abs", "if", abs),
    ("max", "if", _greater),
    ("min", "if", _lesser),
    ("sqrt", "f", vector.sqrt),
    ("rsqrt", "f", lambda x: 1 / vector.sqrt(x)),
    ("sign", "f", lambda x: where(x > 0, constant(1, x.dtype), where(x < 0, -1, x))),
    ("is_finite", "f", lambda x: abs(x) < math.inf),
    ("lt", "if", operator.lt),
    ("le", "if", operator.le),
    ("gt", "if", operator.gt),
    ("ge", "if", operator.ge),
    ("eq", "bifc", lambda x, y: x.equals(y)),
    ("ne", "bifc", lambda x, y: ~x.equals(y)),
    ("and", "bi", operator.and_),
    ("or", "bi", operator.or_),
    ("not", "bi", operator.invert),
    ("real", "c", lambda x: x.real),
    ("imag", "c", lambda x: x.imag),
    ("conj", "c", lambda x: x.conj()),
    ("complex", "f", Complex),
]
for _names, _kinds, _function in _ARITHMETIC:
    _rule(*_names.split(), kinds=_kinds, accepts=_keeps_type)(
        functools.partial(_mapped, function=_function)
    )


@_rule("select_n", accepts=lambda eqn: eqn.invars[0].aval.dtype == BOOL and len(eqn.invars) == 3)
def _(call: Call) -> Results:
    return _mapped(call, lambda condition, no, yes: where(condition, yes, no))


@_rule("integer_pow", kinds="f", accepts=lambda eqn: 0 < abs(eqn.params["y"]) <= 4)
def _(call: Call) -> Results:
    def power(x: Number) -> Number:
        product = functools.reduce(operator.mul, [x] * abs(call.params["y"]))
        return product if call.params["y"] > 0 else 1 / product

    return _mapped(call, power)


def _widens(eqn: Eqn) -> bool:
    old, new = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
    return old in (new, BOOL) or (new.kind in "fc" and (old.kind, new.kind) != ("c", "f"))


@_rule("convert_element_type", accepts=_widens)
def _(call: Call) -> Results:
    new = vector.real_type(call.dtype)

    def convert(x: vector.Vector) -> Number:
        if x.dtype == new:
            return x
        if x.dtype == BOOL:
            return where(x, constant(1, new), 0)
        if x.dtype.kind == "i":
            return x.cast("sitofp", new)
        return x.cast("fpext" if new.itemsize > x.dtype.itemsize else "fptrunc", new)

    return _mapped(
        call, lambda x: vector.typed(vector.from_parts([*map(convert, x.parts)]), call.dtype)
    )


# Rearranging.


def _transposed(a: Array, order: Sequence[int]) -> Array:
    if list(order) == sorted(order):
        return a
    return a.view([a.shape[axis] for axis in order], lambda *at: [at[i] for i in np.argsort(order)])


def _stretched(a: Array, shape: Sequence[int], axes: Sequence[int]) -> Array:
    """An array broadcast to a shape, in which its own axes are `axes`."""
    if math.prod(shape) == math.prod(a.shape) and list(axes) == sorted(axes):
        return a.reshape(shape)
    pairs = list(zip(axes, a.shape, strict=True))
    return _settled(a).view(shape, lambda *at: [at[axis] if n > 1 else 0 for axis, n in pairs])


def _window(a: Array, shape: Sequence[int], starts: Sequence[int], steps: Sequence[int]) -> Array:
    def place(*at: Whole) -> list[Whole]:
        return [i * step + start for i, start, step in zip(at, starts, steps, strict=True)]

    return a.view(shape, place)


def _copy(source: Array, into: Array) -> None:
    for at in code.indices(source.shape):
        into[at] = source[at]


@_rule("copy", "reshape", "squeeze", "stop_gradient")
def _(call: Call) -> Results:
    return [call.operands[0].reshape(call.shapes[0])]


@_rule("transpose")
def _(call: Call) -> Results:
    return [_transposed(call.operands[0], call.params["permutation"])]


@_rule("broadcast_in_dim")
def _(call: Call) -> Results:
    return [_stretched(call.operands[0], call.shapes[0], call.params["broadcast_dimensions"])]


@_rule("slice")
def _(call: Call) -> Results:
    (a,), starts = call.operands, call.params["start_indices"]
    return [_window(a, call.shapes[0], starts, call.params["strides"] or [1] * len(starts))]


@_rule("rev")
def _(call: Call) -> Results:
    (a,), axes = call.operands, call.params["dimensions"]
    starts = [n - 1 if axis in axes else 0 for axis, n in enumerate(a.shape)]
    return [_window(a, a.shape, starts, [-1 if start else 1 for start in starts])]


@_rule("concatenate")
def _(call: Call) -> Results:
    result, starts = Dense(call.shapes[0], call.dtype), [0] * len(call.shapes[0])
    for a in call.operands:
        _copy(a, _window(result, a.shape, starts, [1] * len(starts)))
        starts[call.params["dimension"]] += a.shape[call.params["dimension"]]
    return [result]


@_rule(
    "pad", accepts=lambda eqn: min(itertools.chain(*eqn.params["padding_config"]), default=0) >= 0
)
def _(call: Call) -> Results:
    (a, filling), padding = call.operands, call.params["padding_config"]
    result = stored(_stretched(filling, call.shapes[0], []))
    _copy(a, _window(result, a.shape, [p[0] for p in padding], [p[2] + 1 for p in padding]))
    return [result]


def _is_short_sort(eqn: Eqn) -> bool:
    """As of a permutation, which the derivative of a solve inverts in this way."""
    keys = eqn.invars[0].aval
    is_short = keys.shape[eqn.params["dimension"]] <= _MOST_CHOICES
    return is_short and eqn.params["num_keys"] == 1 and keys.dtype == INT


@_rule("sort", accepts=_is_short_sort)
def _(call: Call) -> Results:
    results, axis = [*map(stored, call.operands)], call.params["dimension"]
    keys, *others = (_as_matrices(a, [axis], _others(a, [axis])) for a in results)
    for j in code.loop(keys.shape[1]):
        rows = [a.column(j).reshape((1, keys.shape[0])) for a in others]
        sort(keys.column(j), rows, descending=False)
    return results


def _choices(shape: Sequence[int], params: Params) -> list[int]:
    """In how many places a gather's window can start, along each axis that it indexes."""
    axes, sizes = params["dimension_numbers"].start_index_map, params["slice_sizes"]
    return [shape[axis] - sizes[axis] + 1 for axis in axes]


def _is_small_gather(eqn: Eqn) -> bool:
    modes = (lax.GatherScatterMode.CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS)
    is_small = math.prod(_choices(eqn.invars[0].aval.shape, eqn.params)) <= _MOST_CHOICES
    return is_small and eqn.params["mode"] in modes and eqn.invars[1].aval.dtype == INT


@_rule("gather", accepts=_is_small_gather)
def _(call: Call) -> Results:
    (a, indices), dims = map(_settled, call.operands), call.params["dimension_numbers"]
    result, choices = Dense(call.shapes[0], call.dtype), _choices(a.shape, call.params)
    windows = _others(a, dims.collapsed_slice_dims, dims.operand_batching_dims)
    for at in code.indices(result.shape):
        which = [at[axis] for axis in _others(result, dims.offset_dims)]
        place: dict[int, Whole] = dict(zip(windows, [at[d] for d in dims.offset_dims], strict=True))
        for axis, d in zip(
            dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True
        ):
            place[axis] = which[d]
        wanted = [_lesser(_greater(indices[(*which, k)], 0), n - 1) for k, n in enumerate(choices)]
        found = Cell(constant(0, call.dtype))
        for starts in code.indices(choices):
            is_here, moved = constant(True, BOOL), dict(place)
            for axis, start, index in zip(dims.start_index_map, starts, wanted, strict=True):
                is_here &= index.equals(counter(start))
                moved[axis] = moved.get(axis, 0) + start
            entry = a[tuple(moved.get(axis, 0) for axis in range(len(a.shape)))]
            found.value = where(is_here, entry, found.value)
        result[at] = found.value
    return [result]
