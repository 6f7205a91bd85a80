"""The form that the passes work on: nodes in program order, nested only in control flow.

    Graph(params=(x,), nodes=(Op(sin: x -> a), Send(a -> b)), results=(b,))

All of it is frozen. A pass makes a new graph, whose values are the same objects where it can.
"""

import dataclasses
import enum
import functools
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Protocol, Self, dataclass_transform

import jax

from devplace._compat import jaxprs
from devplace._compat.types import AnyArray, Array, Aval, Effect, Eqn
from devplace._core import avals, operations, prices, survey
from devplace._core.errors import Source
from devplace._core.operations import Kind
from devplace._core.prices import Speeds
from devplace._core.sites import HOME, HOST, UNPLACED, Site
from devplace._core.tags import Tag


@dataclass_transform(eq_default=False, kw_only_default=True)
class Record:
    """A frozen dataclass that is equal to itself alone. So is each subclass."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False, kw_only=True)(cls)

    def replace(self, **changes: Any) -> Self:
        """As `dataclasses.replace`, which is too slow for passes over 100,000 nodes."""
        changed = object.__new__(type(self))
        fields = {name: vars(self)[name] for name in vars(type(self))["__dataclass_fields__"]}
        vars(changed).update(fields, **changes)
        return changed


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Value:
    """An array in the program. Most are made by a node or are a graph's parameter."""

    aval: Aval
    literal: AnyArray | None = None
    """The data of a small constant, which is compiled into the segments that read it."""
    table: AnyArray | None = None
    """The data of a constant that is placed once, and passed to the segments that read it."""
    parts: tuple["Value", ...] = ()
    """The small values that this one carries across a hop, if it is a bundle."""
    nbytes: int = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "nbytes", avals.nbytes(self.aval))

    def with_rows(self, axis: int | None, count: int) -> "Value":
        """A new value for a part of this one."""
        return Value(avals.with_rows(self.aval, axis, count))


class Role(enum.Enum):
    WORK = enum.auto()
    """What the user wrote. It runs at one site."""
    REBUILT = enum.auto()
    """Cheaper to compute than to send, like zeros: each segment that reads it has its own copy."""
    BOOKKEEPING = enum.auto()
    """What JAX adds, like the stacking of a scan's outputs. It runs where its input was made."""


class Reason(enum.Enum):
    """Why a node is at its site, in the words of `plan.explain()`."""

    HOME = "home"
    TAG = "annotated"
    FOLLOWS = "follows a transfer"
    REBUILT = "rebuilt where it is needed"
    STACKED = "stacked where it is read"
    SLICED = "sliced where it is kept"
    WAITS = "its operands wait there"
    BESIDE = "quicker beside the weights"
    WITH_INPUT = "goes with its input"
    MESH = "needs the mesh"
    BODY = "all of its body runs there"


class Node(Record):
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    source: Source
    tags: tuple[Tag, ...] = ()
    """The enclosing annotations, outermost first."""
    after: tuple[Value, ...] = ()
    """Values that must exist first though they are not read: a checkpoint's barrier."""
    backward: bool = False
    """Whether the node belongs to a backward pass."""
    role: Role = Role.WORK
    site: Site = UNPLACED
    reason: Reason = Reason.HOME
    obeyed: Tag | None = None
    """The tag that chose the site, if one did."""
    apart: bool = False
    """Whether it shares a segment only with others that say so."""
    stage: int = 0
    """Under a budget, a number that starts a new segment where it changes. 0 is for no stage."""

    @property
    def is_left_home(self) -> bool:
        """Whether it is at home for want of anything else, or by `on("home")`."""
        return self.reason is Reason.HOME or (self.obeyed is not None and self.obeyed.site is HOME)

    @property
    def is_unpinned(self) -> bool:
        """Whether no annotation names its site, though it may have followed a transfer there."""
        return self.is_left_home or self.reason is Reason.FOLLOWS

    @property
    def is_on_accelerator(self) -> bool:
        """Whether it is in a region that runs whole on a local accelerator."""
        tag, site = self.obeyed, self.site
        return tag is not None and tag.only is None and site.is_local and not site.is_cpu

    @property
    def inner_tags(self) -> tuple[Tag, ...]:
        """The annotations inside the one that it obeys. They have `only=`."""
        return self.tags[self.tags.index(self.obeyed) + 1 :] if self.obeyed else self.tags

    @property
    def why(self) -> str:
        return str(self.obeyed) if self.reason is Reason.TAG else self.reason.value

    @property
    def bodies(self) -> tuple["Graph", ...]:
        return ()

    @property
    def reads(self) -> tuple[Value, ...]:
        """The inputs, and what the bodies take from outside."""
        return self.inputs

    @property
    def input_sites(self) -> tuple[Site, ...]:
        return (self.site,) * len(self.inputs)

    @property
    def effects(self) -> frozenset[Effect]:
        return frozenset()

    @property
    def contents(self) -> survey.Contents:
        return survey.Contents()

    @property
    def is_update(self) -> bool:
        """Whether it writes a part of an array, or holds something that does."""
        return not self.contents.primitives.isdisjoint(operations.UPDATES)

    @property
    def is_driven(self) -> bool:
        """Whether Python runs the node, so that it cannot be part of a segment."""
        return False

    @property
    def kind(self) -> Kind:
        """What the table of operations calls it."""
        return Kind.OPAQUE

    @property
    def is_light(self) -> bool:
        """Whether it takes about as long as reading its operands and writing its results."""
        return False

    def seconds(self, speeds: Speeds, on_cpu: bool) -> float:
        """Its price. Light work is mostly fused, so it counts as one pass over its elements."""
        if self.is_light:
            return speeds.work(0, 4 * self.contents.cost, on_cpu)
        return speeds.work(self.contents.cost, avals.total([*self.reads, *self.outputs]), on_cpu)

    def replace(self, **changes: Any) -> Self:
        changed = object.__new__(type(self))  # A node caches nothing, so all of it can be copied.
        vars(changed).update(vars(self), **changes)
        return changed

    def again(self, inputs: Iterable[Value], **changes: Any) -> Self:
        """The same work once more, on other inputs. Its outputs are new values."""
        outputs = tuple(Value(value.aval) for value in self.outputs)
        return self.replace(inputs=(*inputs,), outputs=outputs, after=(), **changes)


class Op(Node):
    """One equation. It may be a call or a loop that had no reason to be opened."""

    eqn: Eqn
    summary: survey.Contents
    leader: int | None = None
    """For bookkeeping, the position of the input whose site it takes, if not all have a say."""
    bytes_read: float | None = None
    """What it reads if its types overstate that, as when a kernel unpacks weights on the way."""

    def seconds(self, speeds: Speeds, on_cpu: bool) -> float:
        if self.bytes_read is None:
            return super().seconds(speeds, on_cpu)
        return speeds.work(0 if self.is_light else self.contents.cost, self.bytes_read, on_cpu)

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def operation(self) -> operations.Operation:
        """Its row in the table of operations."""
        return operations.of(self.eqn.primitive.name)

    @property
    def kind(self) -> Kind:
        return self.operation.kind

    @property
    def effects(self) -> frozenset[Effect]:
        return frozenset(filter(jaxprs.is_observable, self.eqn.effects))

    @property
    def contents(self) -> survey.Contents:
        return self.summary

    @property
    def is_light(self) -> bool:
        return survey.is_light(self.eqn, self.summary)


class RowOp(Op):
    """What a scan does to its stacks. `rows.py` makes these, and spells them out for XLA."""

    @property
    def stack(self) -> Value:
        return self.inputs[0]

    @property
    def index(self) -> Value:
        return self.inputs[-1]


class Take(RowOp):
    """`stack[index]`: what one trip reads of a scan's input."""


class Put(RowOp):
    """`stack.at[index].set(row)`: what one trip adds to a scan's output."""

    leader: int | None = 1

    @property
    def row(self) -> Value:
        return self.inputs[1]


class Send(Node):
    """A transfer: to the site `to`, else to where a second input is, else nowhere.

    One that goes nowhere only ends the following of an earlier transfer.
    """

    to: Site | None = None
    spec: jax.P | None = None
    """How to split the value, if `to` is a mesh and the user named a sharding."""
    transposed: bool = False
    parking: Literal["out", "back"] | None = None
    """Which way it goes, if `residuals=` asked for it. Such a transfer may be left out."""
    is_paced: bool = False
    """Whether it is under a budget. It then happens just where it stands, however small it is."""

    @classmethod
    def of(cls, value: Value, site: Site, like: Node, is_paced: bool = False) -> "Send":
        """A transfer that a pass adds, on the line and in the pass of another node."""
        ends: dict[str, Any] = dict(inputs=(value,), outputs=(Value(value.aval),), site=site)
        return cls(**ends, source=like.source, backward=like.backward, is_paced=is_paced)


class Copy(Node):
    """Makes a real array of a literal or a rebuilt value."""


class Pack(Node):
    """Joins its inputs, flattened."""

    role: Role = Role.REBUILT


class Unpack(Node):
    """Undoes a `Pack`."""

    role: Role = Role.REBUILT


class Uncompiled(Protocol):
    """The function behind a `nojit` call."""

    @property
    def name(self) -> str: ...
    def captured(self) -> list[Array]: ...
    def __call__(
        self, site: Site, tags: Sequence[Tag], home: Site, args: Sequence[Array]
    ) -> Iterable[AnyArray]: ...


class Python(Node):
    """A call of uncompiled code."""

    function: Uncompiled

    @property
    def is_driven(self) -> bool:
        return True


class Graph(Record):
    """A whole program, a loop's body or a branch's arm. It reads outer values directly."""

    params: tuple[Value, ...] = ()
    nodes: tuple[Node, ...]
    results: tuple[Value, ...]

    @functools.cached_property
    def free(self) -> tuple[Value, ...]:
        """The values that it takes from outside."""
        made = {*self.params, *(v for node in self.nodes for v in node.outputs)}
        read = [*(v for node in self.nodes for v in node.reads), *self.results]
        return unique(v for v in read if v not in made)

    @functools.cached_property
    def blanks(self) -> frozenset[Value]:
        """What is made from nothing, as an arm's results are for another arm's residuals."""
        blank = {v for v in self.results if v.literal is not None}
        for node in self.nodes:
            if node.kind is Kind.FILL and all(v in blank for v in variables(node.inputs)):
                blank.update(node.outputs)
        return frozenset(blank)

    @functools.cached_property
    def effects(self) -> frozenset[Effect]:
        return frozenset().union(*(node.effects for node in self.nodes))

    @functools.cached_property
    def contents(self) -> survey.Contents:
        return survey.combine(node.contents for node in self.nodes)

    def having(self, nodes: Iterable[Node], results: Iterable[Value] | None = None) -> "Graph":
        results = self.results if results is None else results
        return Graph(params=self.params, nodes=tuple(nodes), results=tuple(results))


class Control(Node):
    """Control flow. If its bodies span several sites, its own is `HOST`, and Python drives it."""

    graphs: tuple[Graph, ...]
    sites: tuple[Site, ...] = ()
    """Where each output waits, if it is driven. Until `settle`, this has only what is pinned."""

    def pinned(self, i: int) -> Site | None:
        """The site at which a transfer, or the planner, has the output at a position wait."""
        return self.sites[i] if i < len(self.sites) and self.sites[i] is not UNPLACED else None

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return self.graphs

    @property
    def reads(self) -> tuple[Value, ...]:
        return unique([*self.inputs, *(v for body in self.graphs for v in body.free)])

    @property
    def effects(self) -> frozenset[Effect]:
        return frozenset().union(*(body.effects for body in self.graphs))

    @property
    def contents(self) -> survey.Contents:
        return survey.combine(body.contents for body in self.graphs)

    @property
    def is_driven(self) -> bool:
        return self.site == HOST


class Loop(Control):
    """Repeats a body, whose parameters are the carries and then, if there is a `length`, the index.

    Without a length it runs while the first carry is true.
    """

    length: int | None = None
    reverse: bool = False
    unroll: int = 1

    @property
    def body(self) -> Graph:
        return self.graphs[0]

    @property
    def input_sites(self) -> tuple[Site, ...]:
        return self.sites

    @property
    def index(self) -> Value:
        return self.body.params[-1]

    @property
    def takes(self) -> list[Take]:
        """The nodes that take each trip's own rows."""
        return [n for n in self.body.nodes if isinstance(n, Take) and n.index is self.index]

    @property
    def puts(self) -> dict[Value, Put]:
        """The outputs that are stacks, each with the node that fills in a trip's row."""
        puts = {n.outputs[0]: n for n in self.body.nodes if isinstance(n, Put)}
        found = zip(self.outputs, map(puts.get, self.body.results), self.carries, strict=True)
        return {stack: put for stack, put, carry in found if put and put.stack is carry}

    def carrying(self, nodes: Iterable[Node], added: Sequence[Sequence[Value]]) -> "Loop":
        """The loop with more nodes at the end of its body, and with more carries.

        Each of `added` is a carry's first value, itself, what a trip leaves in it, and its last.
        """
        firsts, carries, results, lasts = zip(*added, strict=True)
        params, results = (*self.carries, *carries, self.index), (*self.body.results, *results)
        body = Graph(params=params, nodes=(*self.body.nodes, *nodes), results=results)
        inputs, outputs = (*self.inputs, *firsts), (*self.outputs, *lasts)
        return self.replace(inputs=inputs, outputs=outputs, graphs=(body,))

    @property
    def carries(self) -> tuple[Value, ...]:
        return self.body.params[: len(self.inputs)]

    @property
    def contents(self) -> survey.Contents:
        once, name = self.body.contents, "while" if self.length is None else "scan"
        cost = survey.flops_of_loop(once.cost, self.length)
        return dataclasses.replace(once, primitives=once.primitives | {name}, cost=cost)

    def seconds(self, speeds: Speeds, on_cpu: bool) -> float:
        trip = sum(node.seconds(speeds, on_cpu) for node in self.body.nodes)
        return max(trip, prices.SLOW_SECONDS) if self.length is None else self.length * trip


class Branch(Control):
    """Runs the body that its first input selects."""

    platforms: tuple[tuple[str, ...] | None, ...] = ()
    """For `lax.platform_dependent`, the platforms of each body, with None for any other.

    Its operands are then inputs too, and `follow` keeps the body for the site they lead to.
    """
    asked_at: Site = UNPLACED
    """The site that it had before it became driven, where its first input is made if need be."""

    @property
    def input_sites(self) -> tuple[Site, ...]:
        return (self.asked_at,)


def unique(values: Iterable[Value]) -> tuple[Value, ...]:
    return tuple(dict.fromkeys(values))


def variables(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value.literal is None]
