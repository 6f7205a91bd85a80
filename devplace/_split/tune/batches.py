"""Every core: find the part of a CPU segment that can run in slices of a batch.

LAPACK takes one matrix at a time, so a batch that is too large for a vector kernel uses one core.
The matrices are independent, and so is most of the work around them. Starting from each heavy
batch, this pass marks every neighbouring operation that treats those rows independently too. The
marked nodes then form segments of their own, in a plan within the plan, which `_run/slices.py`
runs on many threads:

    eigh f32[256,64,64], mul, reduce_sum    ->    32 slices of: eigh f32[8,64,64], mul, reduce_sum
"""

import dataclasses
from collections import defaultdict, deque
from collections.abc import Sequence

from devplace._compat.types import Eqn
from devplace._core import avals, axes, costs, operations, survey
from devplace._core.codec import codec_for
from devplace._core.inflation import left_to_xla
from devplace._core.sites import HOST
from devplace._core.survey import Contents
from devplace._split.cut.steps import Segment
from devplace._split.graph import Batch, Control, Graph, Node, Op, Role, Value, renamed
from devplace._split.policy import Policy

_TINY_BYTES = 64


@dataclasses.dataclass(frozen=True)
class SlicingPolicy(Policy):
    """The policy for the plan of one CPU segment, whose site is the home."""

    def opens(self, eqn: Eqn, contents: Contents) -> bool:
        return eqn.primitive.name not in ("scan", "while") or contents.slices > 1

    def refine(self, graph: Graph) -> Graph:
        ops = [node for node in graph.nodes if isinstance(node, Op)]
        chosen = _without_inflated(graph, align(ops, [n for n in ops if n.contents.slices > 1]))
        sliced = {v for node, batch in chosen.items() for v in batch.axes_of(node)}
        loops = [n for n in graph.nodes if isinstance(n, Control) and n.contents.slices > 1]
        handed_in = {v for loop in loops for v in loop.reads}
        nodes, constant, site = list[Node](), set[Value](), self.home.site
        for node in graph.nodes:
            if node in loops:
                node = node.replace(
                    graphs=tuple(map(self.refine, node.bodies)),
                    site=HOST,
                    sites=(site,) * len(node.outputs),
                    first_sites=(site,) * len(node.inputs),
                )
            elif isinstance(node, Op):
                # A slice can rebuild its own rows of a value, or the whole of a constant.
                is_constant = all(v.literal is not None or v in constant for v in node.inputs)
                is_small = all(v.nbytes <= _TINY_BYTES for v in node.outputs) and not node.effects
                is_whole = is_constant and sliced.isdisjoint([*node.inputs, *node.outputs])
                is_whole &= node.role is Role.REBUILT or (is_small and not survey.bodies(node.eqn))
                is_rows = node in chosen and node.name == "broadcast_in_dim"
                is_rebuilt = (is_whole or is_rows) and handed_in.isdisjoint(node.outputs)
                role = Role.REBUILT if is_rebuilt else Role.WORK
                constant.update(node.outputs if is_rebuilt and is_whole else ())
                node = node.replace(role=role, site=site, batch=chosen.get(node))
            nodes.append(node)
        return graph.having(nodes)


def align(nodes: Sequence[Op], heavy: Sequence[Op]) -> dict[Node, Batch]:
    """Spread outward from the heavy batches. Each value is cut along one axis at most."""
    neighbours: dict[Value, list[Op]] = defaultdict(list)
    for node in filter(_can_slice, nodes):
        for value in (*node.inputs, *node.outputs):
            neighbours[value].append(node)
    cut: dict[Value, int | None] = {}
    chosen: dict[Node, Batch] = {}
    reached: deque[Value] = deque()

    def offer(node: Op, alignment: axes.Alignment) -> None:
        pairs = list(zip((*node.inputs, *node.outputs), alignment, strict=True))
        fits = all(cut.get(v, a) == a and (a is None or v.literal is None) for v, a in pairs)
        if fits and node not in chosen and all(dict(pairs)[v] == a for v, a in pairs):
            reached.extend(v for v, axis in pairs if axis is not None and v not in cut)
            cut.update(pairs)
            chosen[node] = Batch(
                node.outputs[0].aval.shape[alignment[-len(node.outputs)]], alignment
            )

    for node in sorted(filter(_can_slice, heavy), key=lambda node: -node.contents.cost):
        for alignment in operations.alignments(node.eqn):
            if alignment[-1] == costs.batch_axis(node.eqn):
                offer(node, alignment)
        while reached:
            value = reached.popleft()
            for other in neighbours[value]:
                at = (*other.inputs, *other.outputs).index(value)
                for alignment in operations.alignments(other.eqn):
                    if alignment[at] == cut[value]:
                        offer(other, alignment)
    return chosen


def _without_inflated(graph: Graph, chosen: dict[Node, Batch]) -> dict[Node, Batch]:
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for value in node.reads:
            readers[value].append(node)
    taken = [node for node in graph.nodes if isinstance(node, Op) and node in chosen]
    dropped = left_to_xla(taken, lambda node: (r for v in node.outputs for r in readers[v]))
    return {node: batch for node, batch in chosen.items() if node not in dropped}


def _can_slice(node: Op) -> bool:
    types = [v.aval for v in (*node.inputs, *node.outputs)]
    codecs = map(codec_for, types)
    is_numpy = all(codec.data_type is codec.aval for codec in codecs)
    return is_numpy and not (node.effects or node.stacks or any(map(avals.is_offloaded, types)))


def one_slice(segment: Segment) -> tuple[Segment, int, dict[Value, int]]:
    """What a single slice of a marked segment computes, its rows, and the axis of each value."""
    batches = {node: node.batch for node in segment.nodes if node.batch}
    cut = {v: axis for node, batch in batches.items() for v, axis in batch.axes_of(node).items()}
    size = next(iter(batches.values())).size
    count = segment.contents.slices
    rows = -(-size // (count if count > 1 else costs.slice_count(segment.contents.cost, size)))

    def shortened(value: Value) -> Value:
        shape, axis = value.aval.shape, cut[value]
        return Value(value.aval.update(shape=(*shape[:axis], rows, *shape[axis + 1 :])))

    names, nodes = {v: shortened(v) for v in cut}, []
    for node in segment.nodes:
        changes: dict[str, object] = {"outputs": tuple(names.get(v, v) for v in node.outputs)}
        if isinstance(node, Op) and node.batch:
            changes["eqn"] = node.eqn.replace(
                params=operations.resized(node.eqn, node.batch.axes, rows)
            )
        nodes.append(renamed(node, names).replace(**changes))
    inputs, outputs = (
        tuple(names.get(v, v) for v in vs) for vs in (segment.inputs, segment.outputs)
    )
    return Segment(site=segment.site, nodes=tuple(nodes), inputs=inputs, outputs=outputs), rows, cut
