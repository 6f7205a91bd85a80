"""The steps of a plan. They read and write numbered slots, each of which holds one array.

Run(inputs=(0,), outputs=(1,))     # A segment at home.
Move(inputs=(1,), outputs=(2,))    # Slot 2 holds the same value on the CPU.
Free(slots=(1,))
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator

import jax

from devplace._compat.types import Aval, Device, Effect, Eqn, Mesh
from devplace._core import avals, survey
from devplace._core.errors import Source
from devplace._core.fingerprint import Fingerprint
from devplace._core.sites import Site
from devplace._core.survey import Trait
from devplace._keep.fetches import is_fetch
from devplace._kernels import limits
from devplace._split import structure, walks
from devplace._split.graph import Loop, Node, Op, Python, Reason, Record, Role, Value

Slots = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Slot:
    """What a slot holds, and where."""

    value: Value
    site: Site

    @property
    def aval(self) -> Aval:
        return self.value.aval

    @property
    def nbytes(self) -> int:
        return self.value.nbytes


def may_use_kernels(node: Node) -> bool:
    """Whether a node is in a region, or beside its weights.

    `jit(device=...)` makes a region only inside another jit.
    """
    return node.reason is Reason.BESIDE or (node.obeyed is not None and not node.obeyed.is_home)


def _kernels_in(nodes: Iterable[Node], trips: int) -> Iterator[tuple[Node, Eqn, int]]:
    for node in nodes:
        if isinstance(node, Op) and may_use_kernels(node):
            yield from ((node, *found) for found in limits.found_in(node.eqn, trips))
        for body in node.bodies:
            each = limits.trips_for(node.length) if isinstance(node, Loop) else 1
            yield from _kernels_in(body.nodes, trips * each)


class Segment(Record):
    """Operations that are compiled together, for one site."""

    site: Site
    nodes: tuple[Node, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @property
    def device(self) -> Device | Mesh | None:
        """The `jax.Device` or `Mesh` that runs it; None where NumPy slices a NumPy array."""
        return self.site.handle

    @property
    def primitives(self) -> frozenset[str]:
        """The names of all primitives in the segment, at any depth."""
        return self.contents.primitives

    @functools.cached_property
    def contents(self) -> survey.Contents:
        return survey.combine(node.contents for node in self.nodes)

    @functools.cached_property
    def effects(self) -> frozenset[Effect]:
        return frozenset().union(*(node.effects for node in self.nodes))

    @functools.cached_property
    def on_kernels(self) -> tuple[tuple[Node, Eqn, int], ...]:
        """Its equations that are worth a vector kernel, each with its node and its trips."""
        return tuple(_kernels_in(self.nodes, 1)) if self.site.is_local_cpu else ()

    @functools.cached_property
    def kernels(self) -> tuple[Eqn, ...]:
        """The decompositions and products in it that run on vector kernels."""
        return tuple(eqn for _, eqn, _ in self.on_kernels)

    @property
    def threads(self) -> int:
        """How many threads share out the batches of its kernels."""
        work = (survey.survey_eqn(eqn).cost * trips for _, eqn, trips in self.on_kernels)
        return limits.threads_for(sum(work))

    @property
    def needs_x64(self) -> bool:
        is_wide = Trait.WIDE in self.contents.traits or any(
            avals.is_wide(v.aval) for v in self.inputs
        )
        return is_wide or jax.config.jax_enable_x64

    def key(self, of_literal: Callable[[Value], Hashable] = structure.of_literal) -> Hashable:
        """It is equal for segments that compute the same thing, which can share an executable."""
        found = structure.Structure(of_literal)
        parts = [self.site, found.of_values(self.inputs)]
        for node in walks.walk(self.nodes):
            parts += [found.of_node(node), bool(self.kernels) and may_use_kernels(node)]
        return Fingerprint(*parts, found.of_values(self.outputs))

    @property
    def source(self) -> Source:
        """The line that stands for the segment in a message."""
        return next((n for n in self.nodes if n.role is not Role.REBUILT), self.nodes[0]).source


class Transfer(Record):
    """One array's move from a site to another. With `copy` the two never share memory."""

    start: Site
    end: Site
    aval: Aval
    needed_at: Source
    copy: bool = False
    is_asked: bool = False
    """Whether the user wrote this transfer, as opposed to its being implied by a reader."""
    spec: jax.P | None = None
    """How the user asked to split the array over a mesh."""
    parts: tuple[Aval, ...] = ()
    """The small arrays that travel in this one, if it is a bundle."""

    @property
    def source(self) -> Device | Mesh | None:
        return self.start.handle

    @property
    def destination(self) -> Device | Mesh | None:
        return self.end.handle

    @property
    def nbytes(self) -> int:
        return avals.nbytes(self.aval)

    @property
    def crosses(self) -> bool:
        """Whether it goes from one device to another, or is an upload that the user wrote."""
        has_source = self.source is not None or self.is_asked
        return has_source and self.destination not in (None, self.source)


class Step(Record):
    inputs: Slots = ()
    outputs: Slots = ()
    bodies: tuple["Body", ...] = ()

    @functools.cached_property
    def reads(self) -> frozenset[int]:
        """The inputs, and the outer slots that nested bodies use."""
        return frozenset(self.inputs).union(*(body.free for body in self.bodies))


class Body(Record):
    params: Slots = ()
    steps: tuple[Step, ...]
    results: Slots

    @functools.cached_property
    def own(self) -> frozenset[int]:
        """The slots that it fills."""
        return frozenset(self.params).union(*(step.outputs for step in self.steps))

    @functools.cached_property
    def free(self) -> frozenset[int]:
        return frozenset(self.results).union(*(step.reads for step in self.steps)) - self.own

    def having(self, steps: Iterable[Step]) -> "Body":
        return self.replace(steps=tuple(steps))


class Run(Step):
    segment: Segment
    donated: tuple[int, ...] = ()
    """The positions of the inputs whose buffers the segment may overwrite."""

    @property
    def site(self) -> Site:
        return self.segment.site


class Move(Step):
    transfers: tuple[Transfer, ...]
    """They all have one route."""

    @property
    def start(self) -> Site:
        return self.transfers[0].start

    @property
    def end(self) -> Site:
        return self.transfers[0].end

    @property
    def shared(self) -> set[int]:
        """The slots that must not be overwritten, since the two ends may share memory.

        What is fetched may be. A fetch reads a NumPy view, and XLA copies a donated buffer if a
        view of it is still alive. So weights on the CPU are updated in place.
        """
        is_fetched = self.start.is_local and self.end.is_local and is_fetch(self.start, self.end)
        return {*self.outputs, *(() if is_fetched else self.inputs)}


class Free(Step):
    slots: Slots


class Call(Step):
    """Uncompiled code."""

    node: Python

    @property
    def site(self) -> Site:
        return self.node.site


class Repeat(Step):
    """A loop that the host drives, as `graph.Loop` describes."""

    length: int | None
    reverse: bool
    source: Source

    @property
    def body(self) -> Body:
        return self.bodies[0]


class Switch(Step):
    """A branch that the host takes."""

    source: Source


def runs_python(step: Step) -> bool:
    """Whether Python computes a step's outputs, which may then share memory with its inputs."""
    return isinstance(step, Call) or (isinstance(step, Run) and step.site.makes_views)


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for body in step.bodies:
            yield from walk(body.steps)


def bodies_in(main: Body) -> list[Body]:
    """A body, and all that are inside it."""
    return [main, *(body for step in walk(main.steps) for body in step.bodies)]
