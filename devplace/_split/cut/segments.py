"""Groups to segments: what each computes, what it takes from others, and what it gives them."""

from collections import ChainMap
from collections.abc import Mapping, Sequence

from devplace._split.cut.steps import Segment
from devplace._split.graph import Node, Send, Value
from devplace._split.tune.recompute import recomputed
from devplace._split.walks import recipe


def segments(
    groups: Sequence[Sequence[Node]], rebuilt: dict[Value, Node], results: Sequence[Value]
) -> list[Segment | Node]:
    """Each group as a driven node, or as the transfers that reach its site and then a segment."""
    wanted = set(recipe(results, rebuilt)[1])
    again = recomputed(groups, rebuilt, wanted)
    items: list[Segment | Node] = []
    for group in reversed(groups):
        alone = [node for node in group if node.is_driven or isinstance(node, Send)]
        work = [node for node in group if not (node.is_driven or isinstance(node, Send))]
        makers = ChainMap(again[group[0].site], rebuilt) if again.get(group[0].site) else rebuilt
        segment = _segment(work, makers, wanted) if work else None
        if segment and segment.nodes:
            items.append(segment)
            wanted.update(segment.inputs)
        items += reversed(alone)
        wanted.update(recipe([v for node in alone for v in node.reads], rebuilt)[1])
    return items[::-1]


def _segment(group: list[Node], makers: Mapping[Value, Node], wanted: set[Value]) -> Segment:
    """`makers` has the nodes that a segment copies in, instead of taking their results."""
    outputs = tuple(v for node in group for v in node.outputs if v in wanted)
    live, recipes = set(outputs), {}
    for node in reversed(group):
        if node.effects or not live.isdisjoint(node.outputs):
            recipes[node] = recipe(node.reads, makers)
            live.update(recipes[node][1])
    members: dict[Node, None] = {}
    for node, (copied, _) in reversed(recipes.items()):
        members.update(dict.fromkeys([*copied, node]))
    made: set[Value] = set()
    inputs: dict[Value, None] = {}
    for node in members:
        inputs.update({v: None for v in node.reads if v.literal is None and v not in made})
        made.update(node.outputs)
    return Segment(site=group[0].site, nodes=tuple(members), inputs=(*inputs,), outputs=outputs)
