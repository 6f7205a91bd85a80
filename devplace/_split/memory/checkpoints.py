"""Checkpoints: the few activations that are kept when the work between them is repeated.

The chooser knows nothing of time, and would gladly make every activation again from the first. So
the forward pass is cut into *stretches*, and what is alive across a cut may not be repeated:

    h0 | u = h0 @ a; v = gelu(u) @ b; h1 = h0 + v | ...      # `u` and `v` may be, and `h1` not.

A loop's carry is such a cut already. If even one state for each trip is too much, `in_blocks` keeps
one for each block of trips, and the backward loop runs a block forward again before it undoes it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from devplace._core import avals, liveness, operations
from devplace._core.operations import Kind
from devplace._core.sites import Site
from devplace._split import rows
from devplace._split.graph import Graph, Loop, Node, Op, Put, Python, Role, Take, Value, variables
from devplace._split.place.whereabouts import Whereabouts
from devplace._split.prune import prune
from devplace._split.stacking import can_be_saved, can_be_stacked, row_of, stack_for, stacking
from devplace._split.walks import copied, inside, readers_of, walk

_PURE = operations.LIGHT | operations.named(Kind.PRODUCT, Kind.DECOMPOSITION, Kind.LOOP)
_LONGEST_CHAIN = 100


def _is_pure(node: Node) -> bool:
    return not (node.effects or isinstance(node, Python)) and node.contents.primitives <= _PURE


def repeatable(graph: Graph, home: Site, window: int, enough: float) -> dict[Value, bool]:
    """For the activations of the first stretches, whether each may be computed again.

    The heavy work of one stretch makes about `window` bytes, and that of all of them `enough`. The
    first stretches are taken since their values would be held for the longest.
    """
    found: dict[Value, bool] = {}
    for stretch, alive, nbytes in _stretches(graph, window, 1):
        if enough <= 0:
            break
        enough -= nbytes
        work = [n for n in stretch if isinstance(n, Op) and n.site == home and _is_pure(n)]
        steps = ((variables(n.inputs), n.outputs) for n in work if alive.isdisjoint(n.outputs))
        found |= dict.fromkeys(liveness.chains(steps, _LONGEST_CHAIN), True)
        found |= dict.fromkeys(alive, False)
    return found


def _stretches(
    graph: Graph, window: int, trips: int
) -> Iterator[tuple[list[Node], set[Value], int]]:
    """Each stretch of the forward pass, what is alive at its end, and its heavy results' bytes.

    A stretch ends where the fewest bytes are alive, as they are between two layers.
    """
    nodes = [n for n in graph.nodes if not (n.source.passes or isinstance(n, Put))]
    last_read = {v: i for i, node in enumerate(nodes) for v in node.reads}
    made_at: dict[Value, int] = {}
    heavy, changes = np.zeros(len(nodes), np.int64), np.zeros(len(nodes), np.int64)
    for i, node in enumerate(nodes):
        if isinstance(node, Op) and not node.is_light:
            heavy[i] = avals.total(node.outputs)
        if heavy[i] or node.bodies or not made_at.keys().isdisjoint(node.reads):
            for value in node.outputs:
                made_at[value] = i
                changes[i] += value.nbytes
                changes[last_read.get(value, i)] -= value.nbytes
    alive, made, start = changes.cumsum(), heavy.cumsum(), 0
    while start < len(nodes):
        before = made[start] - heavy[start]
        first, full = map(int, np.searchsorted(made, [before + 1, before + max(window, 1)]))
        end = int(np.searchsorted(made, made[full], "right")) if full < len(nodes) else full
        end -= int(alive[first:end][::-1].argmin()) if end < len(nodes) else 0
        outputs = (v for node in nodes[start:end] for v in node.outputs if v in made_at)
        crossing = {v for v in outputs if last_read.get(v, 0) >= end}
        yield nodes[start:end], crossing, trips * int(made[end - 1] - before)
        for node in nodes[start:end]:
            for body in node.bodies:
                yield from _stretches(body, window, trips * (getattr(node, "length", 1) or 1))
        start = end


def in_blocks(graph: Graph, kept: Whereabouts, least: int) -> Graph | None:
    """The graph, with blocks in each loop whose stacks then shrink by half and by `least` bytes.

    None if there is no such loop.
    """
    pairs: list[_Blocks] = []
    readers = readers_of(graph)

    def reader_of(stack: Value, loops: Sequence[Loop]) -> Loop | None:
        """The one loop that reads a stack, if it only takes the row of each of its trips."""
        indices = {n.index if isinstance(n, Take) else None for n in readers[stack]}
        return next((loop for loop in loops if indices == {loop.index}), None)

    def visit(graph: Graph) -> Graph:
        loops = [node for node in graph.nodes if isinstance(node, Loop) and node.length]
        replaced: dict[Node, list[Node]] = {}
        for forward in (loop for loop in loops if all(map(_is_pure, walk([loop])))):
            stacked = {stack: put.row for stack, put in forward.puts.items()}
            at_home = (s for s in stacked if kept[s] == kept.home and can_be_saved(stacked[s]))
            read_by = {stack: reader_of(stack, loops) for stack in at_home}
            backward = next(filter(None, read_by.values()), None)
            if not backward or (backward.length, not backward.reverse) != (
                forward.length,
                forward.reverse,
            ):
                continue
            stacks = {s: stacked[s] for s, loop in read_by.items() if loop is backward}
            state = [i for i, output in enumerate(forward.outputs) if output not in stacked]
            length, values = forward.length or 0, [forward.carries[i] for i in state]
            each, saved = max(avals.total(stacks.values()), 1), avals.total(values)
            size = max(round(math.sqrt(length * saved / each)), 1)
            freed = (length - size - length % size) * each - length // size * saved
            is_plain = all(map(can_be_stacked, values))
            is_free = replaced.keys().isdisjoint([forward, backward])
            if is_plain and is_free and freed >= max(least, length * each / 2):
                pairs.append(pair := _Blocks(forward, backward, stacks, state, size))
                replaced |= {forward: pair.forward, backward: pair.backward}
        return graph.having(
            new for n in graph.nodes for new in replaced.get(n) or [inside(n, visit)]
        )

    graph = visit(graph)
    return prune(graph) if pairs else None


class _Blocks:
    """The nodes that replace a `forward` and a `backward` loop, whose stacks become dead code.

    The last trips, which do not fill a block, keep their rows as before.
    """

    def __init__(
        self,
        forward: Loop,
        backward: Loop,
        stacks: Mapping[Value, Value],
        state: list[int],
        size: int,
    ) -> None:
        self._forward, self._backward, self._stacks = forward, backward, stacks
        self.forward, self.backward = list[Node](), list[Node]()
        count, rest = divmod(forward.length or 0, size)
        first, last = (rest, 0) if forward.reverse else (0, count * size)

        outer, nodes = _around(forward, count), list[Node]()
        start = _index(outer.index, size, first, forward, nodes)
        nodes.append(inner := _part(forward, outer.carries, start, size, {}))
        outer, saved = _having(outer, nodes, inner.outputs), {}
        for i in state:
            saved[i] = stack_for(outer.carries[i], outer)
            outer = stacking(outer, outer.carries[i], saved[i], self.forward)
        self.forward.append(outer)

        carries, ends = backward.inputs, outer.outputs[: len(forward.outputs)]
        if rest:
            start = rows.literal(last, forward.index.aval)
            ends, short = self._saving(ends, start, rest, self.forward)
            carries = self._undoing(carries, start, rest, short, self.backward)
        names = dict(zip(ends, forward.outputs, strict=True))
        final = self.forward.pop()
        self.forward.append(final.replace(outputs=tuple(names.get(v, v) for v in final.outputs)))

        outer, nodes, given = _around(backward, count), [], [*forward.inputs]
        start = _index(outer.index, size, first, backward, nodes)
        for i, stack in saved.items():
            nodes += row_of(stack, outer.index, forward.carries[i].aval, backward)
            given[i] = nodes[-1].outputs[0]
        _, short = self._saving(given, start, size, nodes)
        results = self._undoing(outer.carries, start, size, short, nodes)
        outer = _having(outer, nodes, results)
        self.backward.append(outer.replace(inputs=carries, outputs=backward.outputs))

    def _saving(
        self, given: Sequence[Value], start: Value, count: int, nodes: list[Node]
    ) -> tuple[tuple[Value, ...], dict[Value, Value]]:
        """Add some trips of the forward loop. Gives its outputs, and its short stacks."""
        names: dict[Value, Value] = {}
        loop, short = _part(self._forward, given, start, count, names), {}
        for stack, row in self._stacks.items():
            short[stack] = stack_for(row, loop)
            loop = stacking(loop, names.get(row, row), short[stack], nodes)
        nodes.append(loop)
        return loop.outputs[: len(given)], short

    def _undoing(
        self,
        given: Sequence[Value],
        start: Value,
        count: int,
        short: Mapping[Value, Value],
        nodes: list[Node],
    ) -> tuple[Value, ...]:
        """Add those trips of the backward loop, which read the short stacks."""
        loop = _part(self._backward, given, start, count, {})

        def reading(node: Node) -> Node:
            if not (isinstance(node, Take) and node.stack in short):
                return inside(node, lambda body: body.having(map(reading, body.nodes)))
            return rows.take(short[node.stack], loop.index, node).replace(outputs=node.outputs)

        nodes.append(reading(loop))
        return loop.outputs


def _around(loop: Loop, length: int) -> Loop:
    """A loop with the carries of another, whose body is still empty."""
    params = tuple(Value(v.aval) for v in loop.body.params)
    body = Graph(params=params, nodes=(), results=())
    return loop.again(loop.inputs, graphs=(body,), length=length, unroll=1)


def _having(loop: Loop, nodes: Sequence[Node], results: Sequence[Value]) -> Loop:
    return loop.replace(graphs=(loop.body.having(nodes, results),))


def _index(block: Value, size: int, offset: int, like: Node, nodes: list[Node]) -> Value:
    nodes += rows.nodes_of(
        lambda i: i * np.int32(size) + np.int32(offset), [block], like, role=Role.REBUILT
    )
    return nodes[-1].outputs[0]


def _part(
    loop: Loop, given: Sequence[Value], start: Value, count: int, names: dict[Value, Value]
) -> Loop:
    """A copy of a loop for some of its trips. `names` gets the copy's values."""
    return rows.some_trips(loop.again(given, graphs=(copied(loop.body, names),)), start, count)
