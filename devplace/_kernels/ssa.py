"""The form of a program from which kernels are made: steps, which read and make values.

A loop or a branch is one step, whose equation XLA can run. It also has a `Control`, which is the
form in which a kernel can take it whole.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from devplace._compat.types import AnyArray, Aval, Eqn
from devplace._core import operations
from devplace._core.operations import Kind
from devplace._kernels import limits, rules


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    aval: Aval
    constant: AnyArray | None = None
    is_pattern: bool = False
    """Whether it follows from shapes alone, as an identity matrix does. A kernel's code can then
    hold it. Any other constant is an operand, so that one kernel serves all of its values."""
    is_zero: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    eqn: Eqn
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    in_region: bool
    trips: int
    """How often the loops around it run it."""
    control: "Control | None" = None

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def kind(self) -> Kind:
        return operations.of(self.name).kind

    @functools.cached_property
    def has_rule(self) -> bool:
        return rules.has_rule(self.eqn)

    @functools.cached_property
    def is_seed(self) -> bool:
        """Whether it is worth a kernel of its own."""
        return self.in_region and limits.is_worth_a_kernel(self.eqn, self.trips)

    def walk(self) -> Iterator["Step"]:
        """Itself, and the steps of its `control` at any depth."""
        yield self
        for body in self.control.bodies if self.control else ():
            for step in body.steps:
                yield from step.walk()


class Body(NamedTuple):
    """Its steps may read any value from outside."""

    steps: Sequence[Step]
    results: Sequence[Value]


class Carry(NamedTuple):
    start: Value
    param: Value
    end: Value
    output: Value


class Stack(NamedTuple):
    whole: Value
    row: Value
    """One trip's part of it."""


@dataclasses.dataclass(frozen=True)
class Loop:
    carries: Sequence[Carry]
    steps: Sequence[Step]
    scanned: Sequence[Stack] = ()
    stacked: Sequence[Stack] = ()
    length: int | None = None
    reverse: bool = False
    test: Body | None = None
    """In place of a length. Under `vmap` it has an answer for each matrix."""

    @property
    def bodies(self) -> list[Body]:
        results = [*(c.end for c in self.carries), *(s.row for s in self.stacked)]
        return [Body(self.steps, results), *filter(None, [self.test])]

    @property
    def outputs(self) -> list[Value]:
        return [*(c.output for c in self.carries), *(s.whole for s in self.stacked)]

    @functools.cached_property
    def free(self) -> list[Value]:
        own = [*(c.param for c in self.carries), *(s.row for s in self.scanned)]
        return _free(self.bodies, own)

    @property
    def inputs(self) -> list[Value]:
        return [*(c.start for c in self.carries), *(s.whole for s in self.scanned), *self.free]

    def pruned(self, needed: set[Value]) -> "Loop":
        """The loop with no more than some of its outputs need."""
        stacked = [s for s in self.stacked if s.whole in needed]
        test = self.test and Body(live(*self.test), self.test.results)
        carries = [c for c in self.carries if c.output in needed]
        while True:
            loop = dataclasses.replace(self, carries=carries, stacked=stacked, test=test)
            loop = dataclasses.replace(loop, steps=live(*loop.bodies[0]))
            read = set(_free(loop.bodies, ()))
            wanted = [c for c in self.carries if c.param in read or c in carries]
            if wanted == carries:
                return dataclasses.replace(loop, scanned=[s for s in self.scanned if s.row in read])
            carries = wanted


@dataclasses.dataclass(frozen=True)
class Branch:
    index: Value
    bodies: Sequence[Body]
    outputs: Sequence[Value]

    @functools.cached_property
    def free(self) -> list[Value]:
        return _free(self.bodies, ())

    @property
    def inputs(self) -> list[Value]:
        return [self.index, *self.free]

    def pruned(self, needed: set[Value]) -> "Branch":
        kept = [i for i, value in enumerate(self.outputs) if value in needed]
        arms = ((steps, [results[i] for i in kept]) for steps, results in self.bodies)
        bodies = [Body(live(steps, results), results) for steps, results in arms]
        return Branch(self.index, bodies, [self.outputs[i] for i in kept])


Control = Loop | Branch


def kernel_inputs(step: Step) -> Sequence[Value]:
    """What a step reads if a kernel does it."""
    return step.control.inputs if step.control else step.inputs


def _free(bodies: Iterable[Body], params: Iterable[Value]) -> list[Value]:
    own, read = set(params), dict[Value, None]()
    for steps, results in bodies:
        own.update(value for step in steps for value in step.outputs)
        read.update(dict.fromkeys([*(v for step in steps for v in kernel_inputs(step)), *results]))
    return [value for value in read if value not in own]


def live(
    steps: Sequence[Step],
    results: Iterable[Value],
    reads: Callable[[Step], Iterable[Value]] = kernel_inputs,
) -> list[Step]:
    """The steps that some results need, each with no more in its `control` than they need."""
    needed, kept = set(results), []
    for step in reversed(steps):
        if step.eqn.effects or not needed.isdisjoint(step.outputs):
            if step.control:
                step = dataclasses.replace(step, control=step.control.pruned(needed))
            needed.update(reads(step))
            kept.append(step)
    return kept[::-1]
