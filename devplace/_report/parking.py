"""Keeping some of a program's arrays on the CPU, by adding transfers to its jaxpr.

Arguments, residuals and results are all parked alike. The array is sent to the CPU where it is
made, and fetched right before each use. Where a scan makes or reads it, that is done for one slice
at a time, inside the loop.
"""

import enum
import functools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jax import lax

from devplace._compat import jaxprs
from devplace._compat.types import Array, Atom, Eqn, Jaxpr
from devplace._core import avals, operations, survey
from devplace._core.errors import Line, Source
from devplace._core.primitives import placed_p, transfer_p
from devplace._core.sites import Site
from devplace._keep import replay
from devplace._split.policy import LARGE_BYTES

VIEWS = operations.named(operations.Kind.VIEW)


class Kind(enum.Enum):
    ARGUMENT = enum.auto()
    RESIDUALS = enum.auto()
    """What one line of the forward pass saves for the backward pass."""
    STACKS = enum.auto()
    """The other outputs that one scan stacks."""
    GRADIENTS = enum.auto()
    """What the backward pass of one line stacks, or hands to the code after it."""
    RESULT = enum.auto()


class Item(NamedTuple):
    """Some arrays that can be parked, named so that they can be found in another trace too."""

    kind: Kind
    where: int | Line
    """The position of an argument or a result, or else the user's line."""


def _is_large(v: Atom) -> bool:
    return not isinstance(v, jaxprs.Literal) and avals.nbytes(v.aval) >= LARGE_BYTES


def _open(eqn: Eqn) -> Jaxpr | Eqn:
    if eqn.primitive is placed_p:
        return eqn if eqn.params["program"].tag else eqn.params["program"].jaxpr
    call = jaxprs.call_body(eqn) if eqn.primitive.name in ("jit", "closed_call") else None
    return call[0] if call else eqn


class Parking:
    """The ways to park the arrays of one jaxpr."""

    def __init__(self, jaxpr: Jaxpr, home: Site, cpu: Site) -> None:
        self._jaxpr = replay.opened(jaxpr, _open)
        self._fetch = functools.partial(transfer_p.bind, to=home)
        self._park = functools.partial(transfer_p.bind, to=cpu)
        self._sources = [Source(eqn.source_info) for eqn in self._jaxpr.eqns]
        self._items = dict(self._find())

    def _find(self) -> Iterator[tuple[Atom, Item]]:
        """A value that could be two items is the later one."""
        jaxpr, steps = self._jaxpr, [*zip(self._jaxpr.eqns, self._sources, strict=True)]
        saved = {v for e, s in steps if s.is_backward for v in filter(_is_large, e.invars)}
        handed = {v for e, s in steps if not s.is_backward for v in filter(_is_large, e.invars)}
        yield from ((v, Item(Kind.RESULT, i)) for i, v in enumerate(jaxpr.outvars) if _is_large(v))
        for eqn, source in steps:
            stacks = eqn.outvars[jaxprs.scan_counts(eqn)[1] :] if _is_scan(eqn) else []
            for v in filter(_is_large, eqn.outvars):
                if v in saved and not source.is_backward:
                    yield v, Item(Kind.RESIDUALS, source.line)
                elif source.is_backward and (v in stacks or v in handed):
                    yield v, Item(Kind.GRADIENTS, source.line)
                elif v in stacks:
                    yield v, Item(Kind.STACKS, source.line)
        yield from ((v, Item(Kind.ARGUMENT, i)) for i, v in enumerate(jaxpr.invars) if _is_large(v))

    def sizes(self) -> dict[Item, int]:
        """All that can be parked, the largest first."""
        sizes = Counter[Item]()
        for v, item in self._items.items():
            sizes[item] += avals.nbytes(v.aval)
        return dict(sizes.most_common())

    def _follow(self, chosen: Collection[Item]) -> tuple[set[Atom], set[int]]:
        """The values that wait on the CPU, and the positions of the equations that run there.

        Those are views of parked arrays, and cheap work on them such as an optimizer's update.
        """
        parked, staying = {v for v, item in self._items.items() if item in chosen}, set()
        residuals = {v for v in parked if self._items[v].kind is Kind.RESIDUALS}
        for i, eqn in enumerate(self._jaxpr.eqns):
            name, large = eqn.primitive.name, [*filter(_is_large, eqn.invars)]
            if large and parked.issuperset(large) and residuals.isdisjoint(large):
                is_elementwise = {v.aval.shape for v in eqn.outvars} == {large[0].aval.shape}
                is_cheap = (
                    is_elementwise and operations.of(name).is_light and not survey.bodies(eqn)
                )
                if name in VIEWS or (is_cheap and not self._sources[i].is_backward):
                    parked.update(eqn.outvars)
                    staying.add(i)
        return parked, staying

    def lines_on_cpu(self, chosen: Collection[Item]) -> list[Line]:
        """Where work other than slicing stays with the parked arrays."""
        eqns, staying = self._jaxpr.eqns, self._follow(chosen)[1]
        return sorted(
            {self._sources[i].line for i in staying if eqns[i].primitive.name not in VIEWS}
        )

    def parked_results(self, chosen: Collection[Item]) -> list[int]:
        parked = self._follow(chosen)[0]
        return [i for i, v in enumerate(self._jaxpr.outvars) if _is_large(v) and v in parked]

    def jaxpr(self, chosen: Collection[Item]) -> Jaxpr:
        """The jaxpr with these items parked."""
        jaxpr, (parked, staying) = self._jaxpr, self._follow(chosen)

        def run(*args: Array) -> list[Array]:
            values, at_hand = replay.Values(jaxpr), dict[Atom, Array]()
            values.update(
                (v, self._park(x) if v in parked else x)
                for v, x in zip(jaxpr.invars, args, strict=True)
            )

            def step(i: int, eqn: Eqn, *args: Array) -> list[Array]:
                far = [not isinstance(v, jaxprs.Literal) and v in parked for v in eqn.invars]
                sent = [v in parked for v in eqn.outvars]
                if i in staying:
                    return jaxprs.apply(eqn.primitive, args, eqn.params)
                if _is_scan(eqn) and any(far + sent):
                    return self._scan(eqn, args, far, sent)
                # The forward pass goes on with what it has just made, and does not fetch that.
                near = {} if self._sources[i].is_backward else at_hand
                operands = [
                    x if not is_far else near[v] if v in near else self._fetch(x)
                    for v, x, is_far in zip(eqn.invars, args, far, strict=True)
                ]
                results = jaxprs.apply(eqn.primitive, operands, eqn.params)
                near.update(zip(eqn.outvars, results, strict=True))
                return self._parked(results, sent)

            for i, eqn in enumerate(jaxpr.eqns):
                values.run(eqn, functools.partial(step, i, eqn))
            # Without a transfer of its own, a gradient would go home as a result.
            staying_away = [_is_large(v) and v in parked for v in jaxpr.outvars]
            return self._parked(values.read(jaxpr.outvars), staying_away)

        return jaxprs.trace(run, jaxpr.in_avals)

    def _fetched(self, arrays: Sequence[Array], mask: Sequence[bool]) -> list[Array]:
        return [self._fetch(x) if flag else x for x, flag in zip(arrays, mask, strict=True)]

    def _parked(self, arrays: Sequence[Array], mask: Sequence[bool]) -> list[Array]:
        return [self._park(x) if flag else x for x, flag in zip(arrays, mask, strict=True)]

    def _scan(
        self, eqn: Eqn, args: Sequence[Array], far: Sequence[bool], sent: Sequence[bool]
    ) -> list[Array]:
        fixed, carried = jaxprs.scan_counts(eqn)
        jaxpr = replay.opened(eqn.params["jaxpr"], _open)
        # A constant of which each trip reads a part, such as `ws[i]`, stays where it is.
        indexed = {v for v, is_far in zip(jaxpr.invars[:fixed], far, strict=False) if is_far}
        indexed -= {*replay.variables(jaxpr.outvars)}
        for inner in jaxpr.eqns:
            indexed -= {*replay.variables(inner.invars[_takes_part(inner) :])}
        needed = [is_far and v not in indexed for v, is_far in zip(jaxpr.invars, far, strict=True)]
        whole = self._fetched(args[: fixed + carried], needed[: fixed + carried])

        def body(carry: list[Array], slices: list[Array]) -> tuple[list[Array], list[Array]]:
            values, slices = replay.Values(jaxpr), self._fetched(slices, far[len(whole) :])
            values.update(zip(jaxpr.invars, [*whole[:fixed], *carry, *slices], strict=True))
            for inner in jaxpr.eqns:
                values.run(inner)
                if not indexed.isdisjoint(replay.variables(inner.invars)):
                    values.update({v: self._fetch(values[v]) for v in inner.outvars})
            outputs = values.read(jaxpr.outvars)
            return outputs[:carried], self._parked(outputs[carried:], sent[carried:])

        counts = {name: eqn.params[name] for name in ("length", "reverse")}
        carry, stacks = lax.scan(body, whole[fixed:], list(args[len(whole) :]), **counts)
        return [*self._parked(carry, sent[:carried]), *stacks]


def _is_scan(eqn: Eqn) -> bool:
    return eqn.primitive.name == "scan"


def _takes_part(eqn: Eqn) -> bool:
    is_view = eqn.primitive.name in VIEWS
    return is_view and sum(avals.size(v.aval) for v in eqn.outvars) < avals.size(eqn.invars[0].aval)
