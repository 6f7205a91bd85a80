"""A fetched value that the backward pass needs is fetched again, not kept.

JAX saves `transfer(w, "gpu")` for the backward pass like any other value, so by the end of the
forward pass every layer's weights would be on the GPU. In a scan it even stacks them there. This
pass points the backward pass at a fresh copy of the transfer instead.
"""

from collections.abc import Mapping, MutableMapping, Sequence

from devplace._core.sites import UNPLACED
from devplace._split.assign.follow import VIEWS, Whereabouts
from devplace._split.graph import Graph, Loop, Node, Op, Send, Value, inside, recipe, renamed, walk
from devplace._split.policy import LARGE_BYTES

Found = MutableMapping[Value, Whereabouts]

_CHEAP = VIEWS | set("add broadcast_in_dim convert_element_type lt mul neg select_n sub".split())


def refetch(graph: Graph, found: Found) -> Graph:
    return _fetch_again(_without_fetched_stacks(graph, found), found)


def _is_fetch(node: Node, found: Found) -> bool:
    is_send = isinstance(node, Send) and node.site is not UNPLACED
    return is_send and not node.site.is_cpu and found[node.inputs[0]].site.is_cpu


def _is_cheap(node: Node) -> bool:
    return isinstance(node, Send) or (isinstance(node, Op) and node.name in _CHEAP)


def _repeat(nodes: Sequence[Node], names: dict[Value, Value], found: Found) -> list[Node]:
    """Copies of some nodes for the backward pass. `names` gains their outputs."""
    copies = []
    for node in nodes:
        node, outputs = renamed(node, names), tuple(Value(v.aval) for v in node.outputs)
        found.update({new: found[old] for old, new in zip(node.outputs, outputs, strict=True)})
        names.update(zip(node.outputs, outputs, strict=True))
        copies.append(node.replace(outputs=outputs, backward=True, after=()))
    return copies


def _rename_in(graph: Graph, names: Mapping[Value, Value]) -> Graph:
    nodes = (inside(renamed(n, names), lambda body: _rename_in(body, names)) for n in graph.nodes)
    return graph.having(nodes, (names.get(v, v) for v in graph.results))


def _fetch_again(graph: Graph, found: Found) -> Graph:
    last_forward = {v: i for i, n in enumerate(graph.nodes) if not n.backward for v in n.reads}
    last_forward.update(dict.fromkeys(graph.results, len(graph.nodes)))
    fetched: dict[Value, Node] = {}  # Also what is made cheaply from one such value.
    names: dict[Value, Value] = {}
    nodes: list[Node] = []
    last_fetch = -1
    for i, node in enumerate(graph.nodes):
        node = inside(node, lambda body: _fetch_again(body, found))
        variables = [v for v in node.inputs if v.literal is None]
        if node.backward:
            # With no other fetch since its last use, keeping a value holds nothing up.
            stale = [v for v in node.reads if v in fetched and last_forward.get(v, 0) < last_fetch]
            needed = [n for n in recipe(stale, fetched)[0] if n.outputs[0] not in names]
            nodes += _repeat(needed, names, found)
            node = inside(renamed(node, names), lambda body: _rename_in(body, names))
        elif _is_fetch(node, found) and node.inputs[0].nbytes >= LARGE_BYTES:
            fetched[node.outputs[0]], last_fetch = node, i
        elif isinstance(node, Op) and _is_cheap(node) and len(variables) == 1:
            fetched.update(dict.fromkeys(node.outputs if variables[0] in fetched else (), node))
        nodes.append(node)
    return graph.having(nodes)


def _without_fetched_stacks(graph: Graph, found: Found) -> Graph:
    """Where a stack's slices are fetches, its readers make those themselves. It is then dead."""
    recipes: dict[Value, tuple[list[Node], Value]] = {}
    for loop in walk(graph.nodes):
        if isinstance(loop, Loop) and loop.length is not None:
            recipes.update(_stack_recipes(loop, found))

    def visit(graph: Graph) -> Graph:
        nodes: list[Node] = []
        slices: dict[Value, Value] = {}
        for node in graph.nodes:
            node = inside(node, visit)
            source = (
                node.inputs[0] if isinstance(node, Op) and node.stacks and node.inputs else None
            )
            if source in recipes and source and _is_take(node):
                steps, index = recipes[source]
                nodes += _repeat(steps, {index: node.inputs[1]}, found)
                slices[node.outputs[0]] = nodes[-1].outputs[0]
            elif source in slices and source:
                # A slice is taken in two steps. The second, which drops the axis, is replaced.
                made = nodes.pop()
                found[node.outputs[0]] = found[made.outputs[0]]
                nodes.append(made.replace(outputs=node.outputs))
            else:
                nodes.append(node)
        return graph.having(nodes)

    return visit(graph) if recipes else graph


def _is_take(node: Node) -> bool:
    return isinstance(node, Op) and node.name == "dynamic_slice"


def _stack_recipes(loop: Loop, found: Found) -> dict[Value, tuple[list[Node], Value]]:
    """For the stacks that need not be kept: the nodes that make a slice, and their index."""
    body, index = loop.body, loop.body.params[-1]
    cheap = {v: node for node in body.nodes if _is_cheap(node) for v in node.outputs}
    filled = {n.outputs[0]: n.leaders for n in body.nodes if isinstance(n, Op) and n.stacks}
    recipes = {}
    for result, stack in zip(body.results, loop.outputs, strict=True):
        steps, roots = recipe(filled.get(result, ()), cheap)
        is_free = set(roots) == {index} or any(_is_fetch(node, found) for node in steps)
        if steps and is_free and set(roots) <= {index, *body.free}:
            recipes[stack] = steps, index
    return recipes
