"""Gather the budget's transfers, so that few segments lie between them.

Each large transfer ends a segment, and XLA fuses nothing across that. So a *stage* first fetches
all that it needs, then works, and then parks:

    fetch a; use a; park x; fetch b; use b      becomes      fetch a, b; use a, use b; park x
"""

from devplace._core.sites import Site
from devplace._split.graph import Graph, Node, Op, Role, Send, Value, inside

_FETCH, _WORK, _PARK = range(3)


def in_stages(graph: Graph, home: Site, most: int, most_in_a_trip: int) -> Graph:
    """A stage moves `most` bytes each way, unless it is a whole trip of a loop."""

    def body(graph: Graph) -> Graph:
        sends = [node for node in graph.nodes if isinstance(node, Send) and node.is_paced]
        fetched = sum(node.inputs[0].nbytes for node in sends if node.site == home)
        parked = sum(node.inputs[0].nbytes for node in sends) - fetched
        return visit(graph, most_in_a_trip if max(fetched, parked) <= most_in_a_trip else most)

    def visit(graph: Graph, limit: int) -> Graph:
        nodes = [inside(node, body) if node.is_driven else node for node in graph.nodes]
        return graph.having(_ordered(nodes, home, limit))

    return visit(graph, most)


def _part_of(node: Node, home: Site) -> int | None:
    """Where in a stage a node belongs, or None if it must keep its place among all others."""
    if isinstance(node, Send):
        return (_FETCH if node.site == home else _PARK) if node.is_paced else None
    if node.effects or node.is_driven:
        return None
    if isinstance(node, Op) and (node.role is Role.REBUILT or node.site.makes_views):
        return _FETCH
    return _WORK if node.site == home else _PARK


def _ordered(nodes: list[Node], home: Site, limit: int) -> list[Node]:
    places: dict[Node, tuple[int, int]] = {}
    ready: dict[Value, tuple[int, int]] = {}
    stage, moved = 0, [0, 0, 0]
    for node in nodes:
        part = _part_of(node, home)
        earliest = max((ready.get(v, (0, 0)) for v in node.reads), default=(0, 0))
        size = node.inputs[0].nbytes if isinstance(node, Send) else 0
        if part is None:
            place, stage, moved = (stage + 1, _WORK), stage + 2, [0, 0, 0]
        elif part == _FETCH and not isinstance(node, Send):
            place = max(earliest, (stage, _FETCH))  # It costs nothing, and follows its operands.
        elif part == _PARK:
            place = stage, _PARK
            moved[part] += size
        else:
            is_full = moved[_PARK] >= limit or (size and moved[part] and moved[part] + size > limit)
            if is_full or earliest > (stage, part):
                stage, moved = stage + 1, [0, 0, 0]
            place = stage, part
            moved[part] += size
        places[node] = place
        ready.update(dict.fromkeys(node.outputs, place))
    return sorted(nodes, key=places.__getitem__)
