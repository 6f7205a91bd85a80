"""Move the work on large values into the loops that read them, so that each trip can be tiled.

No tile can pass through a loop whose rows meet in every trip, as a solver's do. So its large
operands are computed again inside it:

    k = kernel(x)                      becomes      loop: v = kernel(x) @ v
    loop: v = k @ v

Its gradient has two more kinds of large value. Both are made from small values of each trip, which
are stacked in their place.

    loop: ps[i] = exp(k - v)           becomes      loop: vs[i] = v
    loop: dk += ps[i] * g; g = ...                  loop: gs[i] = g; g = ...
                                                    loop: dk += exp(kernel(x) - vs[i]) * gs[i]

The rows do not meet in that last loop, so it can be tiled whole, along with what reads `dk`.
"""

from collections.abc import Callable, Mapping, Sequence

from devplace._core import avals
from devplace._split.graph import Graph, Loop, Node, Op, Take, Value
from devplace._split.prune import prune
from devplace._split.stacking import can_be_stacked, row_of, stack_for, stacking
from devplace._split.walks import copied, inside, makers_of, recipe, renamed


def moved_inward(graph: Graph, large: float, may_repeat: Callable[[Node], bool]) -> Graph:
    """An equal graph, whose loops and branches make for themselves what is over `large` bytes."""
    nodes, row_makers = list[Node](), dict[Value, Graph]()
    for node in graph.nodes:
        node = inside(node, lambda body: _with_rows_made(body, row_makers, {}))
        if isinstance(node, Loop) and node.length:
            nodes += _distributed(node, large, may_repeat, row_makers)
        else:
            nodes.append(node)
    makers = _repeatable(nodes, large, may_repeat)

    def making_its_own(body: Graph) -> Graph:
        first, _ = recipe(body.free, makers)
        return copied(body.having([*first, *body.nodes]), {}) if first else body

    return prune(graph.having(inside(node, making_its_own) for node in nodes))


def _repeatable(
    nodes: Sequence[Node], large: float, may_repeat: Callable[[Node], bool]
) -> dict[Value, Node]:
    """The large values that can be computed again, each with its node."""
    makers = makers_of(node for node in nodes if isinstance(node, Op) and may_repeat(node))
    return {v: node for v, node in makers.items() if v.nbytes > large}


def _distributed(
    loop: Loop, large: float, may_repeat: Callable[[Node], bool], row_makers: dict[Value, Graph]
) -> list[Node]:
    """The loop with more stacks, and then a loop for each large output that those are enough for.

    A large stack gets an entry in `row_makers` too, which is a graph from an index to that row.
    """
    before, after, stacks = list[Node](), list[Node](), dict[Value, Value]()
    body, outputs, puts, trips = loop.body, [*loop.outputs], loop.puts, loop.length or 0
    local = {*loop.carries, *makers_of(body.nodes)}
    takes = makers_of(filter(may_repeat, loop.takes))
    for at, (output, carry) in enumerate(zip(loop.outputs, loop.carries, strict=True)):
        if output.nbytes <= large or loop.pinned(at):
            continue
        made = puts[output].row if output in puts else body.results[at]
        worth_stacking = min(output.nbytes / trips / 4, large)
        work, roots = recipe([made], _repeatable(body.nodes, worth_stacking, may_repeat) | takes)
        small = [v for v in roots if v in local and v is not carry]
        if trips * avals.total(small) > output.nbytes / 2 or not all(map(can_be_stacked, small)):
            continue
        others = [*body.results[:at], *body.results[at + 1 :], *small]
        if carry in recipe(others, makers_of(body.nodes))[1]:
            continue  # The loop could not do without it.
        for value in (v for v in small if v not in stacks):
            stacks[value] = stack_for(value, loop)
            loop = stacking(loop, value, stacks[value], before)
        loads, names = list[Node](), dict[Value, Value]()
        for value in small:
            loads += row_of(stacks[value], loop.index, value.aval, loop)
            names[value] = loads[-1].outputs[0]
        nodes = (*loads, *(renamed(node, names) for node in work))
        if output in puts:
            row_makers[output] = Graph(params=(loop.index,), nodes=nodes, results=(made,))
            continue
        own = copied(Graph(params=(carry, loop.index), nodes=nodes, results=(made,)), {})
        ends = dict(inputs=(loop.inputs[at],), outputs=(output,), sites=())
        after.append(loop.replace(**ends, graphs=(own,)))
        outputs[at] = Value(output.aval)
    return [*before, loop.replace(outputs=(*outputs, *stacks.values())), *after]


def _with_rows_made(
    graph: Graph, row_makers: Mapping[Value, Graph], names: dict[Value, Value]
) -> Graph:
    """The graph, computing the rows that it took from some stacks."""
    nodes = list[Node]()
    for node in graph.nodes:
        node = inside(renamed(node, names), lambda body: _with_rows_made(body, row_makers, names))
        maker = row_makers.get(node.stack) if isinstance(node, Take) else None
        if maker and maker.results[0].aval == node.outputs[0].aval:
            again = copied(maker.replace(params=()), {maker.params[0]: node.inputs[-1]})
            nodes += again.nodes
            names[node.outputs[0]] = again.results[0]
        else:
            nodes.append(node)
    return graph.having(nodes, (names.get(v, v) for v in graph.results))
