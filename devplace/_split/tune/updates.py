"""Let an optimizer on the CPU start on a gradient while the backward pass goes on.

A program computes all of its gradients, and only then updates anything. This pass sends the
gradients off in a few buckets as they appear, and moves each update up behind its bucket.

    g2; g1; update 1; update 2        becomes        g2; send g2; update 2; g1; send g1; update 1
"""

from collections.abc import Mapping, Sequence

from devplace._core import avals, prices
from devplace._core.sites import Site
from devplace._keep.fetches import is_fetch
from devplace._split.graph import Node, Role, Send, Value
from devplace._split.policy import LARGE_BYTES
from devplace._split.walks import makers_of, recipe

_MOST_BUCKETS = 8


def start_updates_early(nodes: Sequence[Node], rebuilt: Mapping[Value, Node]) -> Sequence[Node]:
    """The nodes in a new order, with a transfer added for each gradient that leaves early."""
    last = max((i for i, node in enumerate(nodes) if node.backward), default=0)
    updates = [node for node in nodes[last + 1 :] if _is_update(node)]
    reads = {node: recipe([*node.reads, *node.after], rebuilt)[1] for node in updates}
    wanted = {v: node.site for node in updates if node.site.is_cpu for v in reads[node]}
    departures = _buckets(nodes[: last + 1], wanted) if wanted else {}
    if len(set(departures.values())) < 2:
        return nodes

    position: dict[Node, float] = {node: i for i, node in enumerate(nodes)}
    ready = {v: position[node] for node in nodes for v in node.outputs} | departures
    makers = makers_of(nodes)
    for value, at in departures.items():
        if makers[value].site != wanted[value]:
            # Nothing reads this node's output: the updates use its copy as their own.
            send = Send.of(value, wanted[value], makers[value]).replace(backward=False)
            position[send] = at + 0.25

    # An update goes behind its last gradient, and behind the last fetch of the weight that it may
    # overwrite. What needs no gradient goes before its first reader.
    for i, node in enumerate(nodes[: last + 1]):
        if isinstance(node, Send) and is_fetch(None, node.site):
            ready[node.inputs[0]] = max(i, ready.get(node.inputs[0], 0))
    gradients = set(departures)
    for node in updates:
        position[node] = max([0, *(int(ready.get(v, 0)) for v in reads[node])]) + 0.5
        ready.update(dict.fromkeys(node.outputs, position[node]))
        gradients.update(() if gradients.isdisjoint(reads[node]) else node.outputs)
    needed_at: dict[Value, float] = {}
    for node in reversed(updates):
        if gradients.isdisjoint(node.outputs):
            latest = min(needed_at.get(v, last + 0.5) for v in node.outputs)
            position[node] = max(position[node], latest)
        for value in reads[node]:
            needed_at[value] = min(needed_at.get(value, last + 0.5), position[node])
    return sorted(position, key=position.__getitem__)


def _is_update(node: Node) -> bool:
    """Work on the CPU, or a scalar such as the learning rate."""
    is_scalar = all(v.nbytes <= 16 for v in (*node.inputs, *node.outputs))
    is_movable = not (node.effects or node.bodies or node.is_driven or node.role is Role.REBUILT)
    return is_movable and (node.site.is_cpu or is_scalar)


def _buckets(nodes: Sequence[Node], wanted: Mapping[Value, Site]) -> dict[Value, float]:
    """For each large gradient that the CPU wants, the position of the node that it leaves after."""
    large = {value for value in wanted if value.nbytes >= LARGE_BYTES}
    made = (n.outputs if n.backward and n.role is not Role.REBUILT else () for n in nodes)
    gradients = [[value for value in outputs if value in large] for outputs in made]
    share = sum(v.nbytes for found in gradients for v in found) / _MOST_BUCKETS
    departures: dict[Value, float] = {}
    bucket, work = list[Value](), 0.0
    for i, (node, found) in enumerate(zip(nodes, gradients, strict=True)):
        bucket += found
        work += node.contents.cost if node.backward and not node.site.is_cpu else 0
        is_full = prices.is_slow(work) and avals.total(bucket) >= share
        # A transfer ends a segment anyway, so a bucket that leaves there costs nothing.
        if (found and is_full) or (bucket and work and isinstance(node, Send)):
            departures.update(dict.fromkeys(bucket, i))
            bucket, work = [], 0.0
    return departures | dict.fromkeys(bucket, len(nodes) - 1)
