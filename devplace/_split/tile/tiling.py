"""Tile a graph until its intermediate values fit in some room.

    tiled(graph, home, room=5_000_000)

The largest values become transient first, and then smaller ones, until those that are kept leave
half of the room to the tiles. If one row is too large for that, the loop's body is tiled in turn.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from jax import lax

from devplace._compat import jaxprs
from devplace._compat.types import Eqn
from devplace._core import avals, liveness, survey
from devplace._core.errors import Source
from devplace._core.operations import Kind
from devplace._core.sites import UNPLACED, Site
from devplace._split import rows
from devplace._split.graph import Graph, Node, Op, Reason, Send, Value
from devplace._split.prune import prune
from devplace._split.tile.fusion import Fusion, fused
from devplace._split.tile.inward import moved_inward
from devplace._split.tile.loops import Tiles, loop_for
from devplace._split.tile.repeats import Repeats
from devplace._split.tile.transient import Sizes, Spilling, Transients
from devplace._split.tile.ways import Ways, is_plain
from devplace._split.walks import inside, renamed, walk, without

CACHED_BYTES = 8 * 2**20
"""On a CPU a trip holds about this much even if there is more room, so that it stays in cache."""
_ENOUGH_ROWS = 256
"""A product with fewer rows is slow, so up to these a trip may hold three times as much."""
_LEAST_BYTES = 2048
"""No value of this size or less is worth tiling, and no trip is made to hold less."""
_WORTHWHILE = 0.8
"""A schedule that repeats more work is taken if it holds less than this share of the other's."""
_MOST_NESTED = 3
_DEPTHS = math.inf, 48, 12
_MOST_REPEATS = 8
"""If the loops would hold this many copies of each node, values are kept at a smaller depth."""


def tiled(graph: Graph, home: Site, room: float, spilling: Spilling | None = None) -> Graph:
    """The graph with loops over tiles, or the same graph if nothing in it is too large.

    With `spilling`, only huge values need be transient, which are those over a quarter of the room.
    Huge values that are kept are then read and written in slices, so that they can be on the CPU.
    """
    result = _Tiler(home, spilling, Repeats()).graph(graph, max(room, _LEAST_BYTES), 0)
    return graph if result is graph else prune(result)


def most_held(graph: Graph) -> int:
    """About the most that a graph's intermediate values take at once."""
    pairs = zip(graph.nodes, _held(graph.nodes, graph.results), strict=True)
    return max((held + max(map(most_held, n.bodies), default=0) for n, held in pairs), default=0)


class _Schedule(NamedTuple):
    items: Sequence[Node | Fusion]
    held: list[int]
    """The bytes of kept values during each item."""
    spilling: Spilling | None


@dataclasses.dataclass(frozen=True)
class _Tiler:
    home: Site
    spilling: Spilling | None
    repeats: Repeats

    def graph(self, graph: Graph, room: float, nesting: int) -> Graph:
        schedule = self._as_written(graph)
        if self._is_too_large(graph, schedule.held, room):
            opened = _opened(_without_idle_transfers(graph, self.home), self._is_free, {})
            if best := self._best(opened, room):
                graph, schedule = opened, best
            # Each trip then repeats work, so this comes last. With spilling, the value can stream.
            has_bodies = any(node.bodies for node in opened.nodes)
            if has_bodies and max(schedule.held) > room and not self.spilling:
                moved = moved_inward(opened, room / 4, self._is_free)
                best = self._best(moved, room) or self._as_written(moved)
                if max(best.held) < _WORTHWHILE * max(schedule.held):
                    graph, schedule = moved, best
        nodes, inner = list[Node](), _Tiler(self.home, schedule.spilling, self.repeats)
        for item, held in zip(schedule.items, schedule.held, strict=True):
            left = room if self.spilling else max(room - held, room / 8)
            if isinstance(item, Fusion):
                write = functools.partial(inner._loop, item, left, nesting)
                nodes += self.repeats.loop(item, inner.spilling, (left, nesting), write)
            elif item.bodies and not isinstance(item, Tiles):
                bodies = tuple(inner.graph(body, left, nesting) for body in item.bodies)
                nodes.append(item if bodies == item.bodies else item.replace(graphs=bodies))
            else:
                nodes.append(item)
        return graph if tuple(nodes) == graph.nodes else graph.having(nodes)

    def _as_written(self, graph: Graph) -> _Schedule:
        return _Schedule(graph.nodes, _held(graph.nodes, graph.results), self.spilling)

    def _is_too_large(self, graph: Graph, held: list[int], room: float) -> bool:
        if not self.spilling:
            return max(held, default=0) > room
        work = (n for n in graph.nodes if not (n.bodies or n.kind in (Kind.VIEW, Kind.FILL)))
        return any(v.nbytes > room / 4 for node in work for v in (*node.inputs, *node.outputs))

    def _is_free(self, node: Node) -> bool:
        """Whether a node is work at home that nothing else has a claim on."""
        inner = walk([node])
        return is_plain(node) and all(n.site == self.home and n.reason in _AT_HOME for n in inner)

    def _best(self, graph: Graph, room: float) -> _Schedule | None:
        """The schedule with the fewest transient values that fits, or else that holds the least."""
        ways, free = Ways(graph.nodes), {node for node in graph.nodes if self._is_free(node)}
        best = None
        for large in [room / 4] if self.spilling else _thresholds(graph, room):
            for depth in _DEPTHS:
                sizes = Sizes(max(large, _LEAST_BYTES), max(room / 4, _LEAST_BYTES), depth)
                transients = Transients(graph, ways, free, sizes, self.spilling)
                if items := _within(fused(graph.nodes, transients, room), len(graph.nodes)):
                    break
            if not items or not transients.sinks:
                continue
            items = _needed(items, graph.results)
            spilling = self.spilling and self.spilling._replace(stored=frozenset(transients.stored))
            found = _Schedule(items, _held(items, graph.results), spilling)
            if best is None or max(found.held) < _WORTHWHILE * max(best.held):
                best = found
            elif large < room / 64:
                break
            if max(best.held) <= room / 2:
                break
        return best

    def _loop(self, fusion: Fusion, room: float, nesting: int) -> list[Node]:
        row_bytes, shared = fusion.row_bytes(), [*fusion.whole, *fusion.sums]
        halos = max(fusion.nbytes(1) - row_bytes, 0)
        if self.spilling:  # The rest is for what stays at home, and for the tiles that cross.
            free, is_too_wide = room / 4, any(v.nbytes > room / 4 for v in shared)
        else:  # A trip's share of a sum exists beside the sum.
            share = max((v.nbytes for v in fusion.sums), default=0)
            free, is_too_wide = max(room - share, room / 8), False
        # Halos are computed again in each trip, so they should be the smaller part of it.
        is_too_wide |= halos > free / 2
        most = free = max(free - halos, free / 2)
        if self.home.is_cpu:
            enough = min(_ENOUGH_ROWS * row_bytes, 3 * CACHED_BYTES)
            most = min(free, max(CACHED_BYTES, enough, 2 * avals.total(shared), 4 * halos))
        count = _rows(fusion.length, max(most, _LEAST_BYTES) / row_bytes)
        if (row_bytes <= free and not is_too_wide) or nesting + 1 == _MOST_NESTED:
            return loop_for(fusion, count)
        # Each trip goes through all that the rows share. So where that is cut too, a square tile
        # is far quicker than a thin one, if it can be cut finely enough.
        square = _rows(fusion.length, math.sqrt(most * fusion.length / row_bytes) / 2)
        thin = self._nested(fusion, count, room, nesting + 1)
        if square < 2 * count:
            return thin
        thick = self._nested(fusion, square, room, nesting + 1)
        held = [most_held(Graph(nodes=(*nodes,), results=())) for nodes in (thick, thin)]
        return thick if held[0] <= held[1] + free else thin

    def _nested(self, fusion: Fusion, count: int, room: float, nesting: int) -> list[Node]:
        """A loop over so many rows at a time, whose body is tiled in turn."""
        nodes = loop_for(fusion, count)
        at = next(at for at, node in enumerate(nodes) if isinstance(node, Tiles))
        loop = inside(nodes[at], lambda body: self.graph(body, room, nesting))
        left_over = Graph(nodes=(*nodes[:at],), results=loop.inputs)
        return [*self.graph(left_over, room, nesting).nodes, loop, *nodes[at + 1 :]]


_AT_HOME = Reason.HOME, Reason.TAG, Reason.FOLLOWS


def _without_idle_transfers(graph: Graph, home: Site) -> Graph:
    """Drop the transfers to home of what is computed there, since no tile can pass through one."""
    made = set[Value]()

    def drop(node: Node) -> Value | None:
        if isinstance(node, Send):
            is_idle = node.site in (home, UNPLACED) and node.spec is None and node.inputs[0] in made
            return node.inputs[0] if is_idle else None
        is_new = node.kind is not Kind.VIEW or node.inputs[0] in made
        made.update(node.outputs if isinstance(node, Op) and node.site == home and is_new else ())
        return None

    return without(graph, drop, {})


def _opened(graph: Graph, may_open: Callable[[Node], bool], names: dict[Value, Value]) -> Graph:
    """The graph with calls inlined, so that a tile can pass through them."""
    nodes: list[Node] = []

    def add(node: Node) -> None:
        node = inside(renamed(node, names), lambda body: _opened(body, may_open, names))
        if isinstance(node, Op) and node.name == "split" and node.outputs[1:] and may_open(node):
            return nodes.extend(_as_slices(node))
        is_call = isinstance(node, Op) and survey.bodies(node.eqn) and may_open(node)
        if not (
            is_call and isinstance(node, Op) and (call := jaxprs.call_body(node.eqn, node.inputs))
        ):
            return nodes.append(node)
        pairs = zip(call[0].outvars, node.outputs, strict=True)
        own = {v: output for v, output in pairs if not isinstance(v, jaxprs.Literal)}

        def inner(eqn: Eqn, inputs: Sequence[Value]) -> Sequence[Value]:
            outputs = tuple(own.get(v) or Value(v.aval) for v in eqn.outvars)
            fields = dict(
                summary=survey.survey_eqn(eqn), source=Source(eqn.source_info, node.source)
            )
            add(node.replace(eqn=eqn, inputs=(*inputs,), outputs=outputs, **fields))
            return outputs

        results = rows.inline(call[0], call[1], inner)
        passed_on = zip(node.outputs, results, strict=True)
        return names.update({old: names.get(v, v) for old, v in passed_on if old is not v})

    for node in graph.nodes:
        add(node)
    return graph.having(nodes, (names.get(v, v) for v in graph.results))


def _as_slices(split: Op) -> Iterator[Node]:
    """Each part by itself, since along the split axis each has rows of its own."""
    axis, start = split.eqn.params["axis"], 0
    for part in split.outputs:
        stop = start + part.aval.shape[axis]
        take = functools.partial(lax.slice_in_dim, start_index=start, limit_index=stop, axis=axis)
        yield from (n.replace(outputs=(part,)) for n in rows.nodes_of(take, split.inputs, split))
        start = stop


def _held(items: Sequence[Node | Fusion], results: Collection[Value]) -> list[int]:
    """The bytes of intermediate values during each item. XLA never stores a broadcast."""
    uses, results = list[liveness.Use[Value]](), set(results)
    for item in items:
        if isinstance(item, Fusion):
            made: Collection[Value] = item.results
        else:
            made = () if item.kind is Kind.FILL else item.outputs
        uses.append(liveness.Use([*item.reads], [v for v in made if v not in results]))
    return liveness.held(uses, lambda value: value.nbytes)


def _thresholds(graph: Graph, room: float) -> Iterator[float]:
    """Sizes above which values might be transient. At the first, the others may just fit."""
    sizes = sorted({v.nbytes for node in graph.nodes for v in node.outputs}, reverse=True)
    uses = [
        liveness.Use([*n.reads], [] if n.kind is Kind.FILL else [*n.outputs]) for n in graph.nodes
    ]
    last, results = math.inf, set(graph.results)

    def kept(value: Value) -> int:
        return value.nbytes if value.nbytes <= last and value not in results else 0

    for size in (*(size for size in sizes if _LEAST_BYTES < size <= room / 4), _LEAST_BYTES):
        if size > last / 2:
            continue
        last = size
        if max(liveness.held(uses, kept)) <= room or size == _LEAST_BYTES:
            yield size
        if size < room / 1024:
            return


def _within(items: Iterator[Node | Fusion], count: int) -> list[Node | Fusion] | None:
    """The items, unless their loops repeat a graph of `count` nodes too often."""
    found, steps = list[Node | Fusion](), 0
    for item in items:
        found.append(item)
        steps += len(item.steps) if isinstance(item, Fusion) else 0
        if steps > _MOST_REPEATS * (count + 20):
            return None
    return found


def _needed(items: Sequence[Node | Fusion], results: Sequence[Value]) -> list[Node | Fusion]:
    """The items without the results of loops that only those loops read."""
    needed, found = set(results), list[Node | Fusion]()
    for item in reversed(items):
        if isinstance(item, Fusion):
            # A step that updates a value needs that value to be carried.
            item.results = {v: s for v, s in item.results.items() if v in needed or v in item.sums}
        needed.update(item.reads)
        found.append(item)
    return found[::-1]


def _rows(length: int, most: float) -> int:
    """The rows of a tile: nearly `most`, and so that few are left over, or none.

    Those that are left need a second copy of the loop's body. There are two trips at least, or
    XLA would unroll the loop and share its values with the next.
    """
    top = max(1, int(min(most, length // 2)))
    counts = range(top, top // 2, -1) if top < 4096 else _near(length, top)
    return min(counts, key=lambda n: (length % n > 0, length % n / top + (top - n) / top / 4))


def _near(length: int, top: int) -> list[int]:
    fewest = -(-length // top)
    return [length // trips for trips in range(fewest, 2 * fewest + 1)[:4096]]
