"""`autoplace(max_bytes=)`: what to keep on the CPU so that a call fits on its accelerator.

Nothing is run here. Each choice is judged by the peak of its plan, which takes a compilation.
"""

import bisect
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
from jax.tree_util import keystr

from devplace._compat import arrays, jaxprs
from devplace._compat.types import Array
from devplace._core import avals, targets
from devplace._core.program import Program
from devplace._core.sites import Location, Site
from devplace._core.text import printable
from devplace._format.words import short_lines
from devplace._jit.jit import Method
from devplace._jit.orchestrate import Orchestrated
from devplace._jit.subjects import Function, Subject, trace
from devplace._jit.tracing import Call
from devplace._report.parking import Item, Kind, Parking
from devplace._run import launch
from devplace._split.cut.peak import Moment

_MOST_RECONSIDERED = 6
_MOST_NAMED = 6


class Fit(NamedTuple):
    """Some items to park, and the most that home then holds."""

    items: tuple[Item, ...]
    peak: Moment


class Budget:
    """One call, and the ways to make it hold less at home."""

    def __init__(self, call: Call, home: Site) -> None:
        self._call, self._home, self._cpu = call, home, targets.resolve("cpu")
        self._parking = Parking(call.program.jaxpr, home, self._cpu)
        self.program, self.fit = functools.cache(self._program), functools.cache(self._fit)

    def _program(self, items: tuple[Item, ...]) -> Program:
        program = self._call.program
        jaxpr = self._parking.jaxpr(items) if items else program.jaxpr
        return dataclasses.replace(program, jaxpr=jaxpr, home=Location(self._home, True))

    def _fit(self, items: tuple[Item, ...]) -> Fit:
        program, operands = self.program(items), list(self._call.args)
        for i in self.arguments(items):
            aval, sharding = program.jaxpr.in_avals[i], arrays.sharding_on(self._cpu.devices[0])
            operands[i] = jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding)
        return Fit(items, launch.plan_of(program, operands).peak_on(self._home.devices[0]))

    def search(self, max_bytes: int) -> Fit:
        """Few items that are enough, or if there are none, those that give the lowest peak.

        The largest are parked first. Then each is kept at home again, if the rest are enough.
        """
        everything = tuple(self._parking.sizes())

        def is_enough(items: tuple[Item, ...]) -> bool:
            return self.fit(items).peak.nbytes <= max_bytes

        if not is_enough(everything):
            return min(self.fit(()), self.fit(everything), key=lambda fit: fit.peak.nbytes)
        counts = range(len(everything))
        items = everything[: bisect.bisect(counts, False, key=lambda n: is_enough(everything[:n]))]
        for item in items[:-1][::-1][:_MOST_RECONSIDERED]:
            fewer = tuple(other for other in items if other != item)
            items = fewer if is_enough(fewer) else items
        return self.fit(items)

    @staticmethod
    def arguments(items: Sequence[Item]) -> list[int]:
        return sorted(i for kind, i in items if kind is Kind.ARGUMENT and isinstance(i, int))

    def applied(self, items: Sequence[Item], plain: Subject, fun: Function) -> Function:
        """`fun`, which is what `plain` wraps, with these items parked."""

        @functools.wraps(fun, updated=())
        def parked(*args: object, **kwargs: object) -> object:
            call = trace(plain.__func__ if isinstance(plain, Method) else plain, args, kwargs)
            jaxpr = Parking(call.program.jaxpr, self._home, self._cpu).jaxpr(items)
            return call.out_tree.unflatten(jaxprs.evaluate(jaxpr, *call.args))

        return parked

    def argument_names(
        self,
        items: Sequence[Item],
        fun: Function,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> list[str]:
        given: Mapping[str, object] = {"args": args, **kwargs}
        with contextlib.suppress(TypeError, ValueError):  # Not every callable has a signature.
            given = inspect.signature(fun).bind(*args, **kwargs).arguments
        names = {
            id(leaf): printable(name + keystr(path))
            for name, tree in given.items()
            for path, leaf in jax.tree.leaves_with_path(tree)
        }
        operands: Sequence[Array] = self._call.args
        return [names.get(id(operands[i]), f"array {i}") for i in self.arguments(items)]

    def to_paste(
        self, items: Sequence[Item], arguments: Sequence[str], plain: Subject
    ) -> Iterator[str]:
        """The annotations that do by hand what `applied` does."""
        if arguments:
            which = _listed(arguments)
            yield f'big = devplace.transfer(big, "cpu")  # before the call, for {which}'
            yield 'big = devplace.transfer(big, "home")  # where it is read; in a loop, its slice'
        for kind, code, place in (
            (Kind.RESIDUALS, 'with devplace.on("home", residuals="cpu"):', "around"),
            (Kind.STACKS, 'out = devplace.transfer(out, "cpu")', "on each output of the scan at"),
        ):
            for line in self.lines(items, kind):
                yield f"{code}  # {place} {short_lines([line])}"
        if lines := ["{}:{}".format(*line) for line in self._parking.lines_on_cpu(items)]:
            yield f'with devplace.on("cpu"):  # around {short_lines(lines)}'
        if positions := self._parking.parked_results(items):
            which = self._result_names(positions, plain)
            yield f'out = devplace.transfer(out, "cpu")  # before returning, for {which}'

    def _result_names(self, positions: Sequence[int], plain: Subject) -> str:
        if isinstance(plain, Orchestrated):  # The library has its own tree of results and state.
            types = (avals.describe(self._call.program.jaxpr.out_avals[i]) for i in positions)
            return f"each result or updated array of type {_listed([*dict.fromkeys(types)])}"
        tree = self._call.out_tree
        paths = jax.tree.leaves_with_path(tree.unflatten(range(tree.num_leaves)))
        return _listed([printable(f"result{keystr(paths[i][0])}") for i in positions])

    @staticmethod
    def lines(items: Sequence[Item], kind: Kind) -> list[str]:
        found = sorted(at for of, at in items if of is kind and isinstance(at, tuple))
        return [f"{file}:{number}" for file, number in found]


def _listed(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest:,} more" if rest > 0 else "")
