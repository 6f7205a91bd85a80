"""Let an optimizer on the CPU update each layer of a scan as soon as that layer's gradient arrives.

The backward pass of a scan stacks its gradients, and the update reads the finished stack. But most
updates treat the layers independently. This pass moves such operations into the loop, where they
work on one *row* of each stack in each trip, and so run beside the trips that follow. The stack of
gradients is then never made. `updates.py` does the like for layers that are not in a loop.

    for i in reversed(range(n)): gs[i] = g        ->        for i in reversed(range(n)):
    ws = ws - 0.1 * gs                                          ws[i] = ws[i] - 0.1 * g
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

from jax import lax

from devplace._compat.types import Array
from devplace._core import avals, axes, liveness, operations
from devplace._split import rows
from devplace._split.graph import Graph, Loop, Node, Op, Put, Role, Value, variables
from devplace._split.policy import LARGE_BYTES
from devplace._split.prune import prune
from devplace._split.walks import inside, makers_of, recipe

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


def _gradients(loop: Loop) -> dict[Value, Put]:
    """The stacks that a backward loop fills in on a CPU, each with the node that writes a row."""
    if not (loop.is_driven and loop.backward and loop.length):
        return {}
    stacks = {stack: put for stack, put in loop.puts.items() if put.site.is_local_cpu}
    is_worthwhile = avals.total(stacks) >= LARGE_BYTES * loop.length
    return stacks if is_worthwhile and len({put.site for put in stacks.values()}) == 1 else {}


def _fold(graph: Graph, loop: Loop, gradients: Mapping[Value, Put]) -> Graph:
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
        stacks = [v for v in _behind([new], by_rows, aligned) if v not in by_rows]
        old = [v for v in variables(stacks) if v not in gradients]
        spare = [v for v in old if v.aval == new.aval and v not in needed and v.table is None]
        if old and (spare or new.aval in zeros):
            starts[new] = spare[0] if spare else zeros[new.aval]
            needed.add(starts[new])
    if not starts:
        return graph

    behind, carries = _behind(starts, by_rows, aligned), [Value(new.aval) for new in starts]
    carried = {x: c for x, c in zip(starts.values(), carries, strict=True) if x not in loop.inputs}
    nodes = list[Op]()

    def add(like: Op, function: Callable[..., Array], *inputs: Value) -> Value:
        nodes.extend(rows.nodes_of(function, inputs, like))
        return nodes[-1].outputs[0]

    # The body reads a row of each stack, works on the rows, and writes some into the new carries.
    # A row keeps the stack's first axis, so that operations keep their parameters.
    row_of = {
        stack: add(put, lambda row: lax.expand_dims(row, [0]), gradients[stack].row)
        for stack in gradients
    }
    for stack in (v for v in behind if v not in by_rows and v not in gradients):
        row_of[stack] = add(put, _one_row, carried.get(stack, stack), loop.index)
    for node in filter({*map(by_rows.get, behind)}.__contains__, aligned):
        pairs = zip(node.inputs, aligned[node], strict=False)
        inputs = (v if axis is None else row_of[v] for v, axis in pairs)
        nodes.append(rows.on_part(node, aligned[node], inputs, 1))
        row_of[node.outputs[0]] = nodes[-1].outputs[0]
    # In one program with the reads of a stack, XLA would copy it whole in order to write a row.
    writer, added = put.replace(apart=True), []
    for (new, start), carry in zip(starts.items(), carries, strict=True):
        added.append((start, carry, add(writer, rows.put_row, carry, row_of[new], loop.index), new))
    loop = loop.carrying(nodes, added).replace(sites=(*loop.sites, *[put.site] * len(added)))
    first = set(recipe(loop.reads, makers_of(early))[0])
    rest = (n for n in after if n not in first and starts.keys().isdisjoint(n.outputs))
    return graph.having([*before, *(n for n in after if n in first), loop, *rest])


def _one_row(stack: Array, i: Array) -> Array:
    return lax.dynamic_index_in_dim(stack, i, allow_negative_indices=False)


def _alignment(node: Op, loop: Loop, put: Op) -> axes.Alignment | None:
    """The node's axes, if it is on the gradients' CPU and treats their rows independently."""
    types = [v.aval for v in (*node.inputs, *node.outputs)]
    is_here = node.site == put.site or node.role is Role.REBUILT
    if not is_here or len(node.outputs) != 1 or node.after or node.effects:
        return None
    if any(not avals.is_numpy(aval) or avals.is_meshed(aval) for aval in types):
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
        elif (
            isinstance(node, Op)
            and node in aligned
            and by_rows.isdisjoint(_inputs(node, aligned, None))
        ):
            updates[node] = None
            by_rows.update(node.outputs)
        else:
            late.update(node.outputs)
    return early, updates


def _inputs(node: Op, aligned: Aligned, axis: int | None) -> list[Value]:
    """Those that are read by rows; or with None, those read whole, such as a learning rate."""
    return [v for v, at in zip(node.inputs, aligned[node], strict=False) if at == axis]


def _behind(values: Iterable[Value], by_rows: Mapping[Value, Op], aligned: Aligned) -> list[Value]:
    """All that the rows of some values are made from. What is not in `by_rows` is a stack."""

    def operands(value: Value) -> list[Value]:
        return _inputs(by_rows[value], aligned, 0) if value in by_rows else []

    return [*liveness.reachable(values, operands)]
