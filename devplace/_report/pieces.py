"""The time of each source line, found by running a segment again in pieces.

XLA fuses a segment's lines, so they cannot be timed as it runs. It is cut where the line changes
and around each heavy operation, and each piece is timed alone on the very arrays that it gets:

    h = jnp.tanh(x @ w)              # Two pieces: the product, and the rest of the line.
    h, _ = lax.scan(layer, h, ws)    # One piece, with those of its first trip inside it.

Pieces that run alone lose their fusion, so they only share out the time of what holds them.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from devplace._compat import jaxprs, traces
from devplace._compat.types import Array, Eqn
from devplace._core import operations, survey
from devplace._core.errors import Line, PlacementError, Source
from devplace._core.operations import Kind
from devplace._core.program import Program
from devplace._core.sites import Location, Site
from devplace._core.tags import Tag
from devplace._report import stopwatch
from devplace._run import launch
from devplace._run.compile import deadlock
from devplace._run.compile.executables import Executable, Options, executable
from devplace._run.move import routes
from devplace._split import rows, walks
from devplace._split.cut.steps import Run, Segment
from devplace._split.flatten import flatten
from devplace._split.graph import Copy, Graph, Loop, Node, Op, Put, Role, Value, unique, variables
from devplace._split.policy import Policy

_COUNT = jax.core.ShapedArray((), np.int32)


@dataclasses.dataclass(eq=False)
class Piece:
    segment: Segment
    inside: "Piece | None"
    """The loop or branch that holds it."""
    calls: int = 1
    """How often a call of the program runs it, judging a loop by its first trip."""
    trips: int = 1
    """If it is a loop, how often each of those calls runs its body."""

    @functools.cached_property
    def main(self) -> Node:
        """The node that it is named after."""
        nodes = self.segment.nodes
        return max(nodes, key=lambda n: (not _joins(n), n.role is Role.WORK, n.contents.cost))

    @property
    def line(self) -> Line:
        return self.main.source.line

    @property
    def is_light(self) -> bool:
        return _joins(self.main)

    @property
    def operands(self) -> Sequence[Value]:
        """Its inputs, but for those that only the pieces inside it read."""
        return variables(self.main.inputs) if self.main.bodies else self.segment.inputs

    @functools.cached_property
    def names(self) -> list[str]:
        """Its heavy operation, or else its light ones, the costliest first."""
        if self.main.bodies:
            loop = "while" if getattr(self.main, "length", None) is None else "scan"
            return [loop if isinstance(self.main, Loop) else "cond"]
        ops = [n for n in self.segment.nodes if isinstance(n, Op) and n.source.line == self.line]
        heavy = [op.name for op in ops if not op.is_light]
        return heavy or [
            *dict.fromkeys(n.name for n in sorted(ops, key=lambda n: -n.contents.cost))
        ]


class Cutter:
    """Cuts the segments of one plan, each once, and holds the executables of their pieces."""

    def __init__(self, options: Options) -> None:
        self._options, self._opened = options, dict[Run, Graph]()
        self._pieces: dict[Graph, list[Piece]] = {}
        self._executables: dict[tuple[Segment, Site, tuple[int, ...]], Executable] = {}
        self._dispatch: dict[Site, float] = {}
        self.aliases: dict[Value, Value] = {}
        """For a segment's result, the value that its pieces know it by."""

    def each(
        self, step: Run, args: Sequence[Array], calls: int, scratch: int
    ) -> Iterator[tuple[Piece, list[Array]]]:
        """A segment's pieces with their operands, a loop or a branch before those inside it."""
        segment = step.segment
        if step not in self._opened:
            graph = Graph(params=segment.inputs, nodes=segment.nodes, results=segment.outputs)
            with traces.top_level(), jax.enable_x64(segment.needs_x64):
                self._opened[step] = _opened(graph, step.site, {})
            self.aliases.update(zip(segment.outputs, self._opened[step].results, strict=True))
        largest = max([scratch, *(v.nbytes for v in (*segment.inputs, *segment.outputs))])
        env = dict(zip(segment.inputs, args, strict=True))
        return self._within(self._opened[step], env, step.site, largest, None, calls)

    def _within(
        self,
        graph: Graph,
        env: dict[Value, Array],
        site: Site,
        largest: int,
        inside: Piece | None,
        calls: int,
    ) -> Iterator[tuple[Piece, list[Array]]]:
        def read(value: Value) -> Array:
            x = env.get(value, value.table if value.literal is None else value.literal)
            return routes.bring(x, value.aval, site.keeping(value.aval))

        if graph not in self._pieces:
            self._pieces[graph] = [Piece(s, inside) for s in _cut(graph, site, largest)]
        last_reader = {v: piece for piece in self._pieces[graph] for v in piece.segment.inputs}
        for piece in self._pieces[graph]:
            piece.calls, segment, node = calls, piece.segment, piece.main
            args = [*map(read, segment.inputs)]
            yield piece, args
            env.update(zip(segment.outputs, self._ready(segment, site).call(*args), strict=True))
            del args
            first: list[Any] = []
            if isinstance(node, Loop):
                piece.trips = trips = node.length or int(np.asarray(env[node.outputs[-1]]))
                index = np.int32(trips - 1 if node.reverse else 0)
                body, first = node.body, [*map(read, node.inputs), index]
            elif node.bodies:
                body, trips = node.bodies[int(np.asarray(read(node.inputs[0])))], 1
            if node.bodies and trips:
                inner = {v: env[v] for v in body.free if v in env}
                inner.update(zip(body.params, first, strict=False))
                yield from self._within(body, inner, site, largest, piece, calls * trips)
                del inner, first
            for value in (*segment.inputs, *segment.outputs):
                if last_reader.get(value, piece) is piece:
                    env.pop(value, None)

    def _ready(self, segment: Segment, site: Site, donated: tuple[int, ...] = ()) -> Executable:
        key = segment, site, donated
        if key not in self._executables:
            if site != segment.site:  # It would be in a region there, where a CPU has its kernels.
                graph = Graph(nodes=segment.nodes, results=())
                moved = walks.each_node(graph, lambda n: n.replace(site=site, obeyed=Tag(site)))
                segment = segment.replace(site=site, nodes=moved.nodes)
            step = Run(segment=segment, donated=donated)
            ready = executable(step, self._options, deadlock.kind_for(segment))
            if not ready.is_ready:
                ready.compile()
            self._executables[key] = ready
        return self._executables[key]

    def seconds(self, piece: Piece, args: Sequence[Array], site: Site) -> float:
        """For all of a piece's calls at a site. It is infinite if it cannot be compiled there."""
        segment = piece.segment
        # In a loop, XLA updates a part of an array in place.
        updated = {n.inputs[0] for n in segment.nodes if isinstance(n, Op) and _is_update(n)}
        donated = tuple(i for i, v in enumerate(segment.inputs) if v in updated and piece.calls > 1)
        try:
            call = self._ready(segment, site, donated).call
        except PlacementError as failure:
            if not isinstance(failure.__cause__, NotImplementedError):
                raise
            return math.inf
        pairs = zip(args, segment.inputs, strict=True)
        there = [routes.bring(x, v.aval, site.keeping(v.aval)) for x, v in pairs]

        def operands() -> list[Array]:
            return [launch.copied(x) if i in donated else x for i, x in enumerate(there)]

        once = stopwatch.least(call, operands)
        return piece.calls * max(once - self._dispatch_at(site), once / 20)

    def _dispatch_at(self, site: Site) -> float:
        """The time of a launch that does nothing, which a piece does not pay in its segment."""
        if site not in self._dispatch:
            zero, copy = rows.literal(0, _COUNT), Value(_COUNT)
            node = Copy(inputs=(zero,), outputs=(copy,), source=Source.here())
            segment = Segment(site=site, nodes=(node,), inputs=(), outputs=(copy,))
            self._dispatch[site] = stopwatch.least(self._ready(segment, site).call, list)
        return self._dispatch[site]


def _is_update(node: Op) -> bool:
    return node.name in operations.UPDATES and node.outputs[0].aval == node.inputs[0].aval


class _Opening(Policy):
    def opens(self, eqn: Eqn, contents: survey.Contents) -> bool:
        """A choice by platform stays whole, since it is other work on another device."""
        kind = operations.of(eqn.primitive.name).kind
        is_by_platform = eqn.params.get("branches_platforms")
        return kind in (Kind.CALL, Kind.LOOP, Kind.BRANCH) and not is_by_platform


def _opened(graph: Graph, site: Site, names: dict[Value, Value]) -> Graph:
    """The graph with its calls, loops and branches opened. A `while` loop counts its trips."""
    nodes, policy = list[Node](), _Opening(Location(site))
    for node in graph.nodes:
        node = walks.renamed(node, names)
        if isinstance(node, Op) and policy.opens(node.eqn, node.contents) and not site.is_mesh:
            with jaxprs.located_at(node.eqn), node.eqn.ctx.manager:
                types = [v.aval for v in node.inputs]
                bind = functools.partial(jaxprs.apply, node.eqn.primitive, params=node.eqn.params)
                jaxpr = jaxprs.trace(lambda *xs, bind=bind: bind(xs), types)
            inner = flatten(Program(jaxpr, node.name), jaxpr, policy, node.source)
            given = dict(zip(inner.params, node.inputs, strict=True))
            fields: dict[str, Any] = dict(site=site, reason=node.reason, obeyed=node.obeyed)
            inner = walks.without(inner, lambda _: None, given)
            nodes += walks.each_node(inner, lambda n, f=fields: _counted(n).replace(**f)).nodes  # type: ignore[misc]
            names.update(zip(node.outputs, inner.results, strict=True))
        else:
            nodes.append(_counted(walks.inside(node, lambda body: _opened(body, site, names))))
    return graph.having(nodes, (names.get(v, v) for v in graph.results))


def _counted(node: Node) -> Node:
    """A `while` loop with one more carry, the last, which is the count of its trips."""
    if not isinstance(node, Loop) or node.length is not None:
        return node
    count, body = Value(_COUNT), node.body
    (add,) = rows.nodes_of(lambda i: lax.add(i, np.int32(1)), [count], node, role=Role.BOOKKEEPING)
    params, results = (*body.params, count), (*body.results, *add.outputs)
    return node.replace(
        inputs=(*node.inputs, rows.literal(0, _COUNT)),
        outputs=(*node.outputs, Value(_COUNT)),
        graphs=(Graph(params=params, nodes=(*body.nodes, add), results=results),),
    )


def _joins(node: Node) -> bool:
    """Whether a node shares a piece with its neighbours on the same line."""
    return not node.bodies and (node.is_light or not isinstance(node, Op))


def _cut(graph: Graph, site: Site, largest: int) -> Iterator[Segment]:
    """A value over `largest` bytes never existed in the whole segment, so it ends no piece."""
    read = {v for node in graph.nodes for v in node.reads}
    # Alone, filling in a row of a stack would copy the stack. Its time is left to the loop.
    nodes = [n for n in graph.nodes if not (isinstance(n, Put) and read.isdisjoint(n.outputs))]
    last_read = {v: i for i, node in enumerate(nodes) for v in node.reads}
    last_read |= dict.fromkeys(graph.results, len(nodes))
    start = unbroken_until = 0
    for end, (node, after) in enumerate(zip(nodes, [*nodes[1:], None], strict=False), 1):
        fused = (v for v in node.outputs if v.nbytes > largest)
        unbroken_until = max([unbroken_until, *(last_read.get(v, 0) for v in fused)])
        if after and not (node.bodies or after.bodies):
            is_alike = (node.source.line, node.obeyed) == (after.source.line, after.obeyed)
            is_needed = node.role is Role.REBUILT or end <= unbroken_until
            if is_needed or (is_alike and _joins(node) and _joins(after)):
                continue
        made = dict.fromkeys(v for n in nodes[start:end] for v in n.outputs)
        inputs = unique(v for n in nodes[start:end] for v in variables(n.reads) if v not in made)
        outputs = tuple(v for v in made if node.bodies or last_read.get(v, end) >= end)
        yield Segment(site=site, nodes=tuple(nodes[start:end]), inputs=inputs, outputs=outputs)
        start = end


def fitted(alone: Mapping[Piece, float], total: float | None = None) -> dict[Piece, float]:
    """The times of some pieces, scaled so that none holds more time than it takes itself.

    The outermost ones are scaled to add up to a `total`, if there is one.
    """
    inner, found = _sums_inside(alone), dict[Piece, float]()
    for piece, seconds in alone.items():
        outer = piece.inside if piece.inside in alone else None
        room = min(found[outer], inner[outer]) if outer else total
        is_scaled = room is not None and 0 < inner[outer] < math.inf
        found[piece] = seconds * (room or 0) / inner[outer] if is_scaled else seconds
    return found


def own(seconds: Mapping[Piece, float]) -> dict[Piece, float]:
    """Each piece's time without that of the pieces inside it."""
    inner = _sums_inside(seconds)
    return {p: max(t - inner[p], 0) if t < math.inf else t for p, t in seconds.items()}


def _sums_inside(seconds: Mapping[Piece, float]) -> dict[Piece | None, float]:
    sums: dict[Piece | None, float] = defaultdict(float)
    for piece, time in seconds.items():
        sums[piece.inside if piece.inside in seconds else None] += time
    return sums
