"""Rules for decompositions, products, and what runs along an axis, such as a sum."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from devplace._compat.types import Eqn
from devplace._kernels import code, decompositions
from devplace._kernels.matrix import Array, Cell, Dense, copy_into, fold, sort, stored
from devplace._kernels.products import multiply
from devplace._kernels.rules.arithmetic import greater, lesser
from devplace._kernels.rules.shapes import grouped, others, settled, window
from devplace._kernels.rules.table import Call, Results, rule
from devplace._kernels.vector import INT, Number, constant, converted, counter, where

_LONGEST_SORT = 128
"""Lanes cannot branch, so a sort compares every pair."""


def _decomposed(call: Call, name: str) -> Results:
    """If the batch has more axes than the lanes run along, each lane has several matrices."""
    rank = max(len(a.shape) for a in call.operands) - 2
    batch, one = call.operands[0].shape[:rank], (1,) * rank
    if batch == one:
        results = decompositions.write(name, call.params, call.needed, call.operands)
        return [y and y.reshape(shape) for y, shape in zip(results, call.shapes, strict=False)]

    def part(a: Array, at: Sequence[code.Whole]) -> Array:
        return window(a, (*one, *a.shape[rank:]), [*at, *[0] * (len(a.shape) - rank)])

    wholes: list[Array | None] = [None] * len(call.shapes)
    for number in code.repeat(0, math.prod(batch)):
        at = [number // math.prod(batch[k + 1 :]) % size for k, size in enumerate(batch)]
        operands = [part(a, at) for a in call.operands]
        for i, y in enumerate(decompositions.write(name, call.params, call.needed, operands)):
            if y and call.needed[i]:
                wholes[i] = whole = Dense(call.shapes[i], y.dtype)
                copy_into(y.reshape((*one, *whole.shape[rank:])), part(whole, at))
    return wholes


for _name in decompositions.ALGORITHMS:
    rule(_name, kinds="fc", accepts=decompositions.is_plain)(
        functools.partial(_decomposed, name=_name)
    )


def _is_ordinary_product(eqn: Eqn) -> bool:
    # A precision of any other form is an algorithm, which says how to round.
    is_uniform = len({v.aval.dtype for v in (*eqn.invars, *eqn.outvars)}) == 1
    return is_uniform and isinstance(eqn.params["precision"], tuple | None)


@rule("dot_general", kinds="fc", accepts=_is_ordinary_product)
def _(call: Call) -> Results:
    (inner_a, inner_b), (batch_a, batch_b) = call.params["dimension_numbers"]
    a, b = map(settled, call.operands)
    a = grouped(a, batch_a, others(a, batch_a, inner_a), inner_a)
    b = grouped(b, batch_b, inner_b, others(b, batch_b, inner_b))
    return [multiply(a, b).reshape(call.shapes[0])]


def _reduced(call: Call, combine: Callable[..., Number], neutral: float | None) -> Results:
    """Without a neutral number, each row starts from its own first entry."""
    (a,), axes = call.operands, call.params["axes"]
    a = grouped(a, others(a, axes), axes)
    result = Dense(a.shape[:1], call.dtype)
    for i in code.loop(a.shape[0]):
        start = a[i, 0] if neutral is None else constant(neutral, call.dtype)
        first = int(neutral is None)
        result[i] = fold(combine, start, a.T.column(i).__getitem__, first, a.shape[1])
    return [result.reshape(call.shapes[0])]


def _accumulated(call: Call, combine: Callable[..., Number]) -> Results:
    result, axis = stored(call.operands[0]), call.params["axis"]
    rows, length = grouped(result, others(result, [axis]), [axis]), result.shape[axis]
    for i in code.loop(rows.shape[0]):
        for j in code.loop(1, length):
            at, before = (length - 1 - j, length - j) if call.params["reverse"] else (j, j - 1)
            rows[i, at] = combine(rows[i, before], rows[i, at])
    return [result]


def _place_of_best(call: Call, beats: Callable[..., Number]) -> Results:
    """As in JAX, the first of equals wins, and a NaN beats any number."""
    (a,), axes = call.operands, call.params["axes"]
    a = grouped(a, others(a, axes), axes)
    result = Dense(a.shape[:1], call.dtype)
    for i in code.loop(a.shape[0]):
        best, place = Cell(a[i, 0]), Cell(counter(0))
        for j in code.loop(1, a.shape[1]):
            x, old = a[i, j], best.value
            wins = beats(x, old) | (~x.equals(x) & old.equals(old))
            best.value, place.value = where(wins, x, old), where(wins, counter(j), place.value)
        result[i] = converted(place.value, call.dtype)
    return [result.reshape(call.shapes[0])]


_COMBINING: list[tuple[str, str, Callable[..., Number], float | None]] = [
    ("sum", "ifc", operator.add, 0),
    ("prod", "ifc", operator.mul, 1),
    ("max", "if", greater, None),
    ("min", "if", lesser, None),
    ("or", "b", operator.or_, None),
    ("and", "b", operator.and_, None),
]
for _name, _kinds, _combine, _neutral in _COMBINING:
    rule(f"reduce_{_name}", kinds=_kinds)(
        functools.partial(_reduced, combine=_combine, neutral=_neutral)
    )
    if _kinds != "b":
        rule(f"cum{_name}", kinds=_kinds)(functools.partial(_accumulated, combine=_combine))
rule("argmax", kinds="if")(functools.partial(_place_of_best, beats=operator.gt))
rule("argmin", kinds="if")(functools.partial(_place_of_best, beats=operator.lt))


def _is_short_sort(eqn: Eqn) -> bool:
    """As of a permutation, which the derivative of a solve inverts in this way."""
    keys = eqn.invars[0].aval
    is_short = keys.shape[eqn.params["dimension"]] <= _LONGEST_SORT
    return is_short and eqn.params["num_keys"] == 1 and keys.dtype == INT


@rule("sort", accepts=_is_short_sort)
def _(call: Call) -> Results:
    results, axis = [*map(stored, call.operands)], call.params["dimension"]
    keys, *rest = (grouped(a, [axis], others(a, [axis])) for a in results)
    for j in code.loop(keys.shape[1]):
        rows = [a.column(j).reshape((1, keys.shape[0])) for a in rest]
        sort(keys.column(j), rows, descending=False)
    return results
