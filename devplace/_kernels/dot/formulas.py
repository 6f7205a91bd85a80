"""From the steps that lead to a product's weights, to the formula for one weight.

    stack([w & 15, w >> 4], 1).reshape(2048, 2048)    ->    choice(b: w[a, n] & 15, w[a, n] >> 4)

A rule gives an entry of a step's result in terms of entries of its operands. Elementwise steps
share one rule, and each view or assembly has its own. Where no rule serves, XLA computes the value,
and the kernel reads it like a stored one. XLA also computes whatever is small beside the weights.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from devplace._compat import jaxprs
from devplace._compat.types import Eqn, Params
from devplace._core import avals, operations
from devplace._core.operations import Kind
from devplace._kernels.dot import numbers
from devplace._kernels.dot.terms import (
    Affine,
    Digit,
    Irregular,
    MustCut,
    Position,
    Term,
    constant,
    flat,
    unflat,
)
from devplace._kernels.ssa import Step, Value
from devplace._kernels.vector import BOOL, INT

SMALL = 256
"""A value that is so many times smaller than the weights is left to XLA."""
_LONGEST, DEEPEST = 256, 48

_PLAIN = Kind.VIEW, Kind.FILL, Kind.ASSEMBLY, Kind.ELEMENTWISE, Kind.SWEEP
_BYTE = np.dtype(np.uint8)

At = Sequence[Affine]


class Formula(NamedTuple):
    weight: Term
    digits: tuple[Digit, ...]
    """In the order of the weights' axes, and the highest of each axis first."""
    stored: tuple[Value, ...]
    """What the loads read."""


class _LeaveToXla(Exception):
    def __init__(self, value: Value) -> None:
        self.value = value


def formula_for(
    weights: Value, shape: Sequence[int], makers: Mapping[Value, Step], chosen: Value | None = None
) -> Formula:
    """With `chosen`, the first axis of `shape` counts its entries, and each picks a matrix."""
    cuts, given = [{1, n} for n in shape], set[Value]()
    while True:
        digits = [
            Digit(axis, low, high // low)
            for axis, units in enumerate(cuts)
            for high, low in itertools.pairwise(sorted(units, reverse=True))
        ]
        at = [
            Affine(tuple((d, d.unit) for d in digits if d.axis == axis))
            for axis in range(len(shape))
        ]
        reader = _Reader(makers, given, math.prod(shape) // SMALL)
        try:
            if chosen:
                at[0] = _position(reader.entry(chosen, at[:1]), weights.aval.shape[0])
            weight = reader.entry(weights, at)
        except MustCut as cut:
            cuts[cut.axis].add(cut.unit)
        except _LeaveToXla as failure:
            cuts = [{1, n} for n in shape]
            given.add(failure.value)
        else:
            return Formula(weight, (*digits,), (*reader.stored,))


class _Reader:
    """One attempt, with the digits and the values that are left to XLA as they stand."""

    def __init__(self, makers: Mapping[Value, Step], given: set[Value], small: int) -> None:
        self._makers, self._given, self._small = makers, given, small
        self._known: dict[tuple[Value, tuple[Affine, ...]], Term] = {}
        self._depth = 0
        self.stored: dict[Value, int] = {}

    def entry(self, value: Value, at: At) -> Term:
        key = value, (*at,)
        if key not in self._known:
            self._depth += 1
            self._known[key] = self._entry(value, at)
            self._depth -= 1
        return self._known[key]

    def _entry(self, value: Value, at: At) -> Term:
        if value.constant is not None and not value.aval.shape:
            number = narrowed(np.asarray(value.constant, value.aval.dtype))
            return constant(number, number.dtype)
        step = self._makers.get(value)
        is_small = value.aval.size <= self._small and not self._is_pattern(value)
        if step is None or is_small or value in self._given or not _has_rule(step):
            return self._load(value, at)
        try:
            term = _rule_for(step)(_Entry(self, step, value, at)) if self._depth < DEEPEST else None
        except Irregular:
            term = None
        if term is None or term.length > _LONGEST:
            raise _LeaveToXla(value)
        return term

    def _is_pattern(self, value: Value, depth: int = 6) -> bool:
        """Whether a value is soon made from numbers alone, as `4 * arange(8)` is."""
        if value.constant is not None:
            return not value.aval.shape
        step = self._makers.get(value)
        if step is None or not depth or not _has_rule(step):
            return False
        return all(self._is_pattern(v, depth - 1) for v in step.inputs)

    def _load(self, value: Value, at: At) -> Term:
        number, dtype = self.stored.setdefault(value, len(self.stored)), value.aval.dtype
        place, dtype = flat(at, value.aval.shape), INT if dtype.itemsize == 8 else dtype
        if numbers.bits(dtype) >= 8:
            return Term("load", dtype, detail=number, place=place)
        place, part = divmod(place, 8 // numbers.bits(dtype))
        return _field(Term("load", _BYTE, detail=number, place=place), part, dtype)


def narrowed(x: Any) -> Any:
    """An array as the kernel reads it. One of 64 bits can only be an index."""
    if x.dtype.itemsize < 8:
        return x
    return x.clip(-(x.dtype.kind == "i"), np.iinfo(INT).max).astype(INT)


def _field(word: Term, part: Affine, dtype: np.dtype) -> Term:
    """One of the narrower numbers that an integer holds. The first is in its lowest bits."""
    shift = Term("index", word.dtype, place=part * numbers.bits(dtype))
    return Term("decode", dtype, (Term("shift_right_logical", word.dtype, (word, shift), ()),))


def _position(index: Term, choices: int) -> Affine:
    """An index that is out of range stands for the nearest that is not."""
    return Affine.of(Position(index, choices))


class _Entry(NamedTuple):
    """The entry that a rule is asked for."""

    reader: _Reader
    step: Step
    value: Value
    at: At

    @property
    def params(self) -> Params:
        return self.step.eqn.params

    @property
    def dtype(self) -> np.dtype:
        return self.value.aval.dtype

    def shape(self, operand: int = 0) -> tuple[int, ...]:
        return self.step.inputs[operand].aval.shape

    def read(self, at: At, operand: int = 0) -> Term:
        return self.reader.entry(self.step.inputs[operand], at)


_Rule = Callable[[_Entry], Term]
_RULES: dict[str, _Rule] = {}


def _rule(*names: str) -> Callable[[_Rule], None]:
    return lambda rule: _RULES.update(dict.fromkeys(names, rule))


def can_take_in(eqn: Eqn) -> bool:
    """Whether there is a rule for an equation, or for all that it calls."""
    if call := jaxprs.call_body(eqn, eqn.invars):
        return all(map(can_take_in, call[0].eqns))
    types = jaxprs.types_in(eqn)
    if eqn.primitive.name in ("dynamic_slice", "gather"):  # XLA can narrow a few indices.
        types[1:-1] = [t for t in types[1:-1] if t.size > types[-1].size // SMALL]
    is_known = eqn.primitive.name in _RULES or (
        operations.of(eqn.primitive.name).kind is Kind.ELEMENTWISE and numbers.can_compute(eqn)
    )
    return is_known and all(
        avals.is_array(t) and numbers.can_read(t.dtype) and t.size for t in types
    )


def _has_rule(step: Step) -> bool:
    """A call is still a step only if it is outside a region."""
    return step.kind in _PLAIN and can_take_in(step.eqn)


def _rule_for(step: Step) -> _Rule:
    return _RULES.get(step.name, _elementwise)


def _stretched(at: At, shape: Sequence[int]) -> At:
    return [i if n > 1 else Affine() for i, n in zip(at, shape, strict=False)]


def _elementwise(e: _Entry) -> Term:
    operands = [e.read(_stretched(e.at, e.shape(i)), i) for i in range(len(e.step.inputs))]
    return Term(e.step.eqn.primitive.name, e.dtype, (*operands,), (*e.params.items(),))


@_rule("convert_element_type")
def _(e: _Entry) -> Term:
    x, old = e.read(e.at), e.step.inputs[0].aval.dtype
    if old == e.dtype or (numbers.is_float(old) and e.dtype == np.float32):
        return x
    if numbers.is_float(e.dtype) and numbers.bits(e.dtype) < 16:
        raise Irregular
    if not numbers.is_float(old):
        return Term("convert_element_type", e.dtype, (x,))
    if not numbers.is_float(e.dtype):
        raise Irregular
    # To round what is computed, or found in a code book, would only lose time and accuracy.
    is_stored = x.name == "load" and x.place.digits and numbers.bits(old) >= 16
    return Term("round", e.dtype, (x,)) if is_stored else x


@_rule("bitcast_convert_type")
def _(e: _Entry) -> Term:
    rank = len(e.shape())
    if numbers.is_float(e.step.inputs[0].aval.dtype) or len(e.at) < rank:
        raise Irregular
    return _field(e.read(e.at[:rank]), e.at[rank] if len(e.at) > rank else Affine(), e.dtype)


@_rule("copy", "name", "reshape", "squeeze", "stop_gradient")
def _(e: _Entry) -> Term:
    if e.params.get("dimensions") and e.step.eqn.primitive.name == "reshape":
        raise Irregular
    return e.read(unflat(flat(e.at, e.value.aval.shape), e.shape()))


@_rule("transpose")
def _(e: _Entry) -> Term:
    return e.read([e.at[i] for i in np.argsort(e.params["permutation"])])


@_rule("broadcast_in_dim")
def _(e: _Entry) -> Term:
    return e.read(_stretched([e.at[i] for i in e.params["broadcast_dimensions"]], e.shape()))


@_rule("tile")
def _(e: _Entry) -> Term:
    return e.read([divmod(i, n)[1] for i, n in zip(e.at, e.shape(), strict=True)])


@_rule("iota")
def _(e: _Entry) -> Term:
    index = Term("index", INT, place=e.at[e.params["dimension"]])
    return Term("convert_element_type", e.dtype, (index,))


@_rule("slice")
def _(e: _Entry) -> Term:
    starts = e.params["start_indices"]
    steps = e.params["strides"] or [1] * len(starts)
    return e.read([i * n + start for i, n, start in zip(e.at, steps, starts, strict=True)])


@_rule("split")
def _(e: _Entry) -> Term:
    at = [*e.at]
    at[e.params["axis"]] += sum(e.params["sizes"][: e.step.outputs.index(e.value)])
    return e.read(at)


@_rule("unstack")
def _(e: _Entry) -> Term:
    at = [*e.at]
    at.insert(e.params["axis"], Affine() + e.step.outputs.index(e.value))
    return e.read(at)


@_rule("dynamic_slice")
def _(e: _Entry) -> Term:
    at = [*e.at]
    for axis, (whole, part) in enumerate(zip(e.shape(), e.value.aval.shape, strict=True)):
        if part < whole:
            at[axis] += _position(e.read([], 1 + axis), whole - part + 1)
    return e.read(at)


@_rule("gather")
def _(e: _Entry) -> Term:
    dims, sizes, shape = e.params["dimension_numbers"], e.params["slice_sizes"], e.shape()
    which = [i for axis, i in enumerate(e.at) if axis not in dims.offset_dims]
    dropped = {*dims.collapsed_slice_dims, *dims.operand_batching_dims}
    window = (e.at[axis] for axis in dims.offset_dims)
    at = [Affine() if axis in dropped else next(window) for axis in range(len(shape))]
    for axis, i in zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True):
        at[axis] = which[i]
    checks = []
    for k, axis in enumerate(dims.start_index_map):
        index, choices = e.read([*which, Affine() + k], 1), shape[axis] - sizes[axis] + 1
        at[axis] += _position(index, choices)
        index = Term("convert_element_type", INT, (index,))
        checks.append(Term("ge", BOOL, (index, constant(0, INT)), ()))
        checks.append(Term("lt", BOOL, (index, constant(choices, INT)), ()))
    if e.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP or not checks:
        return e.read(at)
    is_inside = functools.reduce(lambda a, b: Term("and", BOOL, (a, b), ()), checks)
    filling = constant(e.params["fill_value"], e.dtype)
    return Term("select_n", e.dtype, (is_inside, filling, e.read(at)), ())


def _choice(e: _Entry, which: Affine, at: At) -> Term:
    if which.positions:
        raise Irregular
    if not which.multiples:
        return e.read(at, which.constant)
    operands = tuple(e.read(at, i) for i in range(len(e.step.inputs)))
    return Term("choice", e.dtype, operands, place=which)


@_rule("concatenate")
def _(e: _Entry) -> Term:
    at, axis = [*e.at], e.params["dimension"]
    if len({v.aval.shape for v in e.step.inputs}) > 1:
        raise Irregular
    which, at[axis] = divmod(at[axis], e.shape()[axis])
    return _choice(e, which, at)


@_rule("stack")
def _(e: _Entry) -> Term:
    at = [*e.at]
    return _choice(e, at.pop(e.params["axis"]), at)
