"""Let an optimizer on the CPU update each layer of a scan as soon as that layer's gradient arrives.

The backward pass of a scan stacks its gradients, and the update reads the finished stack. But most
updates treat the layers independently. This pass moves such operations into the loop, where they
work on one *row* of each stack in each trip, and so run beside the trips that follow. The stack of
gradients is then never made. `updates.py` does the like for layers that are not in a loop.
"""

from collections.abc import Callable, Mapping, Sequence

from devplace._compat.types import Array
from devplace._core import avals, axes, operations
from devplace._split import rows
from devplace._split.graph import Graph, Loop, Node, Op, Role, Value, inside, recipe
from devplace._split.policy import LARGE_BYTES
from devplace._split.prune import prune

Aligned = Mapping[Op, axes.Alignment]


def fold_updates(graph: Graph) -> Graph:
    """The graph with updates in its loops. The nodes that they replace are dropped as dead code."""
    loops: list[Loop] = []

    def visit(graph: Graph) -> Graph:
        graph = graph.having(inside(n, visit) if n.is_driven else n for n in graph.nodes)
        for node in graph.nodes:
            if isinstance(node, Loop) and (gradients := _gradients(node)):
                loops.append(node)
                graph = _fold(graph, node, gradients)
        return graph

    folded = visit(graph)
    return prune(folded) if loops else graph


def _gradients(loop: Loop) -> dict[Value, Op]:
    """The stacks that a backward loop fills in on a CPU, each with the node that writes a row."""
    if not (loop.is_driven and loop.backward and loop.length):
        return {}
    makers = {v: node for node in loop.body.nodes for v in node.outputs}
    stacks = {
        stack: put
        for stack, put in zip(loop.outputs, map(makers.get, loop.body.results), strict=True)
        if isinstance(put, Op) and put.stacks and put.name == "dynamic_update_slice"
        if put.site.is_local and put.site.is_cpu
    }
    is_worthwhile = sum(stack.nbytes for stack in stacks) >= LARGE_BYTES * loop.length
    return stacks if is_worthwhile and len({put.site for put in stacks.values()}) == 1 else {}


def _fold(graph: Graph, loop: Loop, gradients: Mapping[Value, Op]) -> Graph:
    at, put = graph.nodes.index(loop), next(iter(gradients.values()))
    before, after = graph.nodes[:at], graph.nodes[at + 1 :]
    aligned = {n: a for n in after if isinstance(n, Op) and (a := _alignment(n, loop, put))}
    early, updates = _sort_out(after, loop, gradients, aligned)
    by_rows = {node.outputs[0]: node for node in aligned if node in early or node in updates}
    staying = (n for n in after if by_rows.keys().isdisjoint(n.outputs))
    used = {*graph.results, *(v for n in staying for v in (*n.reads, *n.after))}

    # Each new stack overwrites the old one that it comes from, if nothing else needs that. Else it
    # starts from zeros, as a gradient did. One that comes from gradients alone is no update.
    zeros = {v.aval: x for v, x in zip(loop.outputs, loop.inputs, strict=True) if v in gradients}
    starts, needed = dict[Value, Value](), {*used, *loop.reads}
    for new in (v for node in updates for v in node.outputs if v in used):
        stacks = _stacks_behind([new], by_rows, aligned)[1]
        old = [v for v in stacks if v not in gradients and v.literal is None]
        spare = [v for v in old if v.aval == new.aval and v not in needed and v.table is None]
        if old and (spare or new.aval in zeros):
            starts[new] = spare[0] if spare else zeros[new.aval]
            needed.add(starts[new])
    if not starts:
        return graph

    nodes, stacks = _stacks_behind([*starts], by_rows, aligned)
    body = _Body(loop, put, {stack: put.inputs[1] for stack, put in gradients.items()})
    carries = [Value(new.aval) for new in starts]
    carried = {x: c for x, c in zip(starts.values(), carries, strict=True) if x not in loop.inputs}
    for stack in stacks:
        body.read(stack, carried.get(stack, stack))
    for node in filter(nodes.__contains__, aligned):
        body.compute(node, aligned[node])
    graphs = (body.finish(carries, [*starts]),)
    sites = (*loop.sites, *[put.site] * len(starts))
    loop = loop.replace(
        inputs=(*loop.inputs, *starts.values()),
        outputs=(*loop.outputs, *starts),
        graphs=graphs,
        sites=sites,
        first_sites=sites,
    )
    first = set(recipe(loop.reads, {v: node for node in early for v in node.outputs})[0])
    rest = (n for n in after if n not in first and starts.keys().isdisjoint(n.outputs))
    return graph.having([*before, *(n for n in after if n in first), loop, *rest])


def _alignment(node: Op, loop: Loop, put: Op) -> axes.Alignment | None:
    """The node's axes, if it is on the gradients' CPU and treats their rows independently."""
    types = [v.aval for v in (*node.inputs, *node.outputs)]
    is_here = node.site == put.site or node.role is Role.REBUILT
    if not is_here or len(node.outputs) != 1 or node.after or node.effects:
        return None
    if any(not avals.is_array(t) or avals.is_meshed(t) or avals.is_offloaded(t) for t in types):
        return None
    if types[-1].shape[:1] != (loop.length,) or types[-1].weak_type:
        return None
    return next((a for a in operations.alignments(node.eqn) if a[-1] == 0 and not any(a)), None)


def _sort_out(
    after: Sequence[Node], loop: Loop, gradients: Mapping[Value, Op], aligned: Aligned
) -> tuple[dict[Node, None], dict[Node, None]]:
    """Of the nodes after a loop, those that could run before it, and those that could run in it."""
    early, updates = dict[Node, None](), dict[Node, None]()
    by_rows, late = set(gradients), set(loop.outputs) - set(gradients)
    for node in after:
        is_free = isinstance(node, Op) and not (node.effects or node.after)
        if not (is_free and late.isdisjoint(node.reads)):
            late.update(node.outputs)
        elif by_rows.isdisjoint(node.reads):
            early[node] = None
        elif isinstance(node, Op) and node in aligned and by_rows.isdisjoint(_whole(node, aligned)):
            updates[node] = None
            by_rows.update(node.outputs)
        else:
            late.update(node.outputs)
    return early, updates


def _whole(node: Op, aligned: Aligned) -> list[Value]:
    """The inputs of which each row of a node's output needs all, such as a learning rate."""
    return [v for v, axis in zip(node.inputs, aligned[node], strict=False) if axis is None]


def _stacks_behind(
    values: Sequence[Value], by_rows: Mapping[Value, Op], aligned: Aligned
) -> tuple[set[Op], list[Value]]:
    """The nodes that make the rows of some values, and the stacks that they read."""
    nodes, todo = set[Op](), list(values)
    stacks: dict[Value, None] = {}
    while todo:
        node = by_rows.get(value := todo.pop())
        if node is None:
            stacks[value] = None
        elif node not in nodes:
            nodes.add(node)
            todo += [v for v, axis in zip(node.inputs, aligned[node], strict=False) if axis == 0]
    return nodes, [*stacks]


class _Body:
    """A loop's body, with work on rows added at its end. A row keeps its stack's first axis."""

    def __init__(self, loop: Loop, put: Op, rows: dict[Value, Value]) -> None:
        self._loop, self._put, self._rows = loop, put, rows
        self._nodes, self._index = list(loop.body.nodes), loop.body.params[-1]

    def read(self, stack: Value, held_in: Value) -> None:
        if stack not in self._rows:
            self._rows[stack] = self._add(self._put, rows.take, held_in, self._index)

    def compute(self, node: Op, alignment: axes.Alignment) -> None:
        def apply(*args: Array) -> Array:
            return node.eqn.primitive.bind(*args, **operations.resized(node.eqn, alignment, 1))

        pairs = zip(node.inputs, alignment, strict=False)
        inputs = (v if axis is None else self._rows[v] for v, axis in pairs)
        self._rows[node.outputs[0]] = self._add(node, apply, *inputs)

    def finish(self, carries: Sequence[Value], stacks: Sequence[Value]) -> Graph:
        """The body, which also writes the rows of some stacks into new carries."""
        # In one program with the reads of a stack, XLA would copy it whole in order to write a row.
        like = self._put.replace(apart=True)
        results = [
            self._add(like, rows.put, carry, self._rows[stack], self._index)
            for carry, stack in zip(carries, stacks, strict=True)
        ]
        return Graph(
            params=(*self._loop.carries, *carries, self._index),
            nodes=tuple(self._nodes),
            results=(*self._loop.body.results, *results),
        )

    def _add(self, like: Op, operation: Callable[..., Array], *inputs: Value) -> Value:
        """Add a node for a function that binds one primitive, at the site and line of another."""
        self._nodes += rows.nodes_of(operation, inputs, like, stacks=like.stacks)
        return self._nodes[-1].outputs[0]
