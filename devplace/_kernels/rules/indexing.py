"""Rules that read or write at places that are known only when the kernel runs.

An instruction has one address for all lanes. Where each matrix has its own index, the rule goes
through the places that some lane may want, and masks the other lanes out:

    for start, wanted in each place:
        found = where(wanted, a[start], found)
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

from jax import lax

from devplace._compat.types import Eqn
from devplace._kernels import code, vector
from devplace._kernels.code import Whole
from devplace._kernels.matrix import Array, Dense, copy_into, stored
from devplace._kernels.rules.arithmetic import greater, lesser
from devplace._kernels.rules.shapes import others, settled, window
from devplace._kernels.rules.table import Call, Results, rule
from devplace._kernels.vector import BOOL, INT, Number, Vector, constant, counter, where

_Mode = lax.GatherScatterMode


def _clamped(index: Vector, choices: int) -> Vector:
    return vector.converted(lesser(greater(index, 0), choices - 1), INT)


def _corner(a: Array, shape: Sequence[int], starts: Sequence[Array]) -> list[Whole]:
    """Where a dynamic slice starts. Its indices are scalars, so all matrices share them."""
    room = (n - size for n, size in zip(a.shape, shape, strict=True))
    return [n and _clamped(i[()], n + 1).in_lane(0) for i, n in zip(starts, room, strict=True)]


@rule("dynamic_slice")
def _(call: Call) -> Results:
    (a, *starts), (shape,) = call.operands, call.shapes
    return [stored(window(a, shape, _corner(a, shape, starts)))]


@rule("dynamic_update_slice", overwrites=True)
def _(call: Call) -> Results:
    a, update, *starts = call.operands
    copy_into(update, window(a, update.shape, _corner(a, update.shape, starts)))
    return [a]


@rule("lu_pivots_to_permutation")
def _(call: Call) -> Results:
    (shape,), (pivots,) = call.shapes, call.operands
    order = stored(Array(shape, INT, lambda *at: counter(at[-1])))
    for *batch, k in code.indices(pivots.shape):
        pivot, held = pivots[(*batch, k)], order[(*batch, k)]
        for i in code.loop(shape[-1]):
            is_chosen, x = pivot.equals(counter(i)), order[(*batch, i)]
            order[(*batch, i)] = where(is_chosen, held, x)
            order[(*batch, k)] = where(is_chosen, x, order[(*batch, k)])
    return [order]


class _Windows:
    """The windows into an array that a gather reads, or that a scatter writes.

    `small` is the gather's result or the scatter's updates. Its axes in `within` run through one
    window, and its others say which.
    """

    def __init__(self, call: Call, small: Array) -> None:
        self._a, self._indices = call.operands[0], settled(call.operands[1])
        self._small, self._is_shared = small, call.shared[1]
        # The fields of both kinds of dimension numbers come in this order.
        self._within, dropped, self._indexed, *self._batching = call.params["dimension_numbers"]
        self._spanned = others(self._a, dropped, self._batching[0])
        self.shape = [small.shape[axis] for axis in self._within]
        sizes = dict(zip(self._spanned, self.shape, strict=True))
        self._choices = [self._a.shape[axis] - sizes.get(axis, 1) + 1 for axis in self._indexed]

    def each(self) -> Iterator[tuple[Sequence[Whole], Array]]:
        """Each window's position among the indices, and its part of `small`."""
        outer = others(self._small, self._within)
        for which in code.indices([self._small.shape[axis] for axis in outer]):
            corner = dict(zip(outer, which, strict=True))
            yield which, self._part(self._small, self._within, corner)

    def is_inside(self, which: Sequence[Whole]) -> Vector:
        found = constant(True, BOOL)
        for k, count in enumerate(self._choices):
            index = self._indices[(*which, k)]
            found &= (index >= 0) & (index < count)
        return found

    def places(self, which: Sequence[Whole], a: Array) -> Iterator[tuple[Array, Vector]]:
        """The places in `a` that a window may have, each with the lanes in which it does."""
        wanted = [_clamped(self._indices[(*which, k)], n) for k, n in enumerate(self._choices)]
        corner = {axis: which[at] for axis, at in zip(*self._batching, strict=True)}
        for starts, lanes in self._candidates(wanted):
            corner.update(zip(self._indexed, starts, strict=True))
            yield self._part(a, self._spanned, corner), lanes

    def _candidates(self, wanted: list[Vector]) -> Iterator[tuple[Sequence[Whole], Vector]]:
        everywhere, lanes = constant(True, BOOL), code.current().lanes
        if self._is_shared:
            yield [index.in_lane(0) for index in wanted], everywhere
        elif math.prod(self._choices) <= lanes:
            for starts in code.indices(self._choices):
                matches = (x.equals(counter(i)) for x, i in zip(wanted, starts, strict=True))
                yield starts, functools.reduce(operator.and_, matches, everywhere)
        else:
            for lane in code.repeat(0, lanes):
                is_its = vector.lane_numbers().equals(counter(lane))
                yield [index.in_lane(lane) for index in wanted], is_its

    def _part(self, a: Array, axes: Sequence[int], corner: dict[int, Whole]) -> Array:
        starts = [corner.get(axis, 0) for axis in range(len(a.shape))]

        def place(*at: Whole) -> list[Whole]:
            steps = dict(zip(axes, at, strict=True))
            return [start + steps.get(axis, 0) for axis, start in enumerate(starts)]

        return a.view(self.shape, place)


def _has_plain_mode(eqn: Eqn) -> bool:
    if eqn.params["mode"] is _Mode.FILL_OR_DROP:
        return eqn.params.get("fill_value", 0) is not None
    return eqn.params["mode"] in (_Mode.CLIP, _Mode.PROMISE_IN_BOUNDS)


@rule("gather", accepts=_has_plain_mode)
def _(call: Call) -> Results:
    a, result = settled(call.operands[0]), Dense(call.shapes[0], call.dtype)
    windows = _Windows(call, result)
    for which, part in windows.each():
        # A tiny window stays in registers. Each lane is set by exactly one of the places.
        found = part if call.shared[1] or math.prod(part.shape) > 4 else Dense(part.shape, a.dtype)
        for place, lanes in windows.places(which, a):
            for at in code.indices(part.shape):
                found[at] = place[at] if call.shared[1] else where(lanes, place[at], found[at])
        if call.params["mode"] is _Mode.FILL_OR_DROP:
            is_inside = windows.is_inside(which)
            for at in code.indices(part.shape):
                part[at] = where(is_inside, found[at], call.params["fill_value"])
        elif found is not part:
            copy_into(found, part)
    return [result]


def _scattered(call: Call, combine: Callable[[Number, Number], Number]) -> Results:
    a, _, updates = call.operands
    windows = _Windows(call, updates if call.shared[1] else settled(updates))
    for which, part in windows.each():
        counts = call.params["mode"] is _Mode.CLIP or windows.is_inside(which)
        for place, lanes in windows.places(which, a):
            lanes &= counts
            for at in code.indices(part.shape):
                old = place[at]
                place[at] = where(lanes, combine(old, part[at]), old)
    return [a]


def _only_sets(eqn: Eqn) -> bool:
    """As opposed to `x.at[i].apply(f)`."""
    update = eqn.params["update_jaxpr"]
    return _has_plain_mode(eqn) and (update is None or [*update.outvars] == update.invars[1:])


rule("scatter", accepts=_only_sets, overwrites=True)(
    functools.partial(_scattered, combine=lambda old, new: new)
)
_COMBINING: list[tuple[str, str, Callable[..., Number]]] = [
    ("add", "ifc", operator.add),
    ("sub", "ifc", operator.sub),
    ("mul", "ifc", operator.mul),
    ("max", "if", greater),
    ("min", "if", lesser),
]
for _name, _kinds, _combine in _COMBINING:
    rule(f"scatter-{_name}", kinds=_kinds, accepts=_has_plain_mode, overwrites=True)(
        functools.partial(_scattered, combine=_combine)
    )
