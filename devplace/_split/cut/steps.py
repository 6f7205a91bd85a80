"""The steps of a plan. They read and write numbered slots, each of which holds one array."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator

import jax

from devplace._compat.types import Aval, Device, Effect, Mesh
from devplace._core import avals, cores, survey
from devplace._core.errors import Source
from devplace._core.sites import Site
from devplace._core.survey import Trait
from devplace._split.graph import Node, Python, Role, Value, record

Slots = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Slot:
    """What a slot holds, and where."""

    value: Value
    site: Site


@record
class Segment:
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

    @property
    def threads(self) -> int:
        """How many threads share out its batches. That is one unless it is heavy and on a CPU."""
        return min(cores.threads(), self.contents.slices) if self.has_heavy_batch else 1

    @property
    def has_heavy_batch(self) -> bool:
        return self.site.is_local and self.site.is_cpu and self.contents.slices > 1

    @property
    def batch_size(self) -> int | None:
        """The rows, if this is the sliced part of such a segment."""
        return next((n.batch.size for n in self.nodes if n.batch and n.role is Role.WORK), None)

    @property
    def needs_x64(self) -> bool:
        is_wide = Trait.WIDE in self.contents.traits
        return (
            is_wide or jax.config.jax_enable_x64 or any(avals.is_wide(v.aval) for v in self.inputs)
        )

    @property
    def source(self) -> Source:
        """The line that stands for the segment in a message."""
        return next((n for n in self.nodes if n.role is not Role.REBUILT), self.nodes[0]).source


@record
class Transfer:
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


@record
class Step:
    inputs: Slots = ()
    outputs: Slots = ()

    @property
    def bodies(self) -> tuple["Body", ...]:
        return ()

    @functools.cached_property
    def reads(self) -> frozenset[int]:
        """The inputs, and the outer slots that nested bodies use."""
        return frozenset(self.inputs).union(*(body.free for body in self.bodies))


@record
class Body:
    params: Slots = ()
    steps: tuple[Step, ...]
    results: Slots

    @functools.cached_property
    def free(self) -> frozenset[int]:
        made = {*self.params, *(slot for step in self.steps for slot in step.outputs)}
        return frozenset(self.results).union(*(step.reads for step in self.steps)) - made


@record
class Run(Step):
    segment: Segment
    donated: tuple[int, ...] = ()
    """The positions of the inputs whose buffers the segment may overwrite."""

    @property
    def site(self) -> Site:
        return self.segment.site


@record
class Move(Step):
    transfers: tuple[Transfer, ...]


@record
class Free(Step):
    slots: Slots


@record
class Call(Step):
    """Uncompiled code."""

    node: Python

    @property
    def site(self) -> Site:
        return self.node.site


@record
class Repeat(Step):
    """A loop that the host drives, as `graph.Loop` describes."""

    body: Body
    length: int | None
    reverse: bool
    source: Source

    @property
    def bodies(self) -> tuple[Body, ...]:
        return (self.body,)


@record
class Switch(Step):
    """A branch that the host takes."""

    arms: tuple[Body, ...]
    source: Source

    @property
    def bodies(self) -> tuple[Body, ...]:
        return self.arms


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for body in step.bodies:
            yield from walk(body.steps)
