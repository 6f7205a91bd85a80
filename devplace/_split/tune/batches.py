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
from collections.abc import Iterable, Sequence

from devplace._compat.types import Eqn
from devplace._core import avals, axes, costs, operations, survey
from devplace._core.inflation import left_to_xla
from devplace._core.sites import HOST
from devplace._core.survey import Contents
from devplace._split import rows
from devplace._split.cut.steps import Segment
from devplace._split.graph import Batch, Branch, Control, Graph, Node, Op, Role, Value, variables
from devplace._split.policy import Policy
from devplace._split.walks import inside, readers_of

_TINY_BYTES = 64


@dataclasses.dataclass(frozen=True)
class SlicingPolicy(Policy):
    """The policy for the plan of one CPU segment, whose site is the home."""

    def opens(self, eqn: Eqn, contents: Contents) -> bool:
        return eqn.primitive.name not in ("scan", "while") or contents.slices > 1

    def refine(self, graph: Graph) -> Graph:
        ops = [node for node in graph.nodes if isinstance(node, Op)]
        chosen, readers = align(ops, [n for n in ops if n.contents.slices > 1]), readers_of(graph)
        taken = [node for node in ops if node in chosen]
        for op in left_to_xla(
            taken, lambda node: (r for v in node.outputs for r in readers[v] if r)
        ):
            del chosen[op]
        sliced = {v for node, batch in chosen.items() for v in batch.axes_of(node)}
        loops = [n for n in graph.nodes if isinstance(n, Control) and n.contents.slices > 1]
        handed_in = {v for loop in loops for v in loop.reads}
        nodes, constant, site = list[Node](), set[Value](), self.home.site
        for node in graph.nodes:
            if node in loops:
                node = inside(node, self.refine).replace(
                    site=HOST, sites=(site,) * len(node.outputs)
                )
                node = node.replace(asked_at=site) if isinstance(node, Branch) else node
            elif isinstance(node, Op):
                # A slice can rebuild its own rows of a value, or the whole of a constant.
                is_constant = constant.issuperset(variables(node.inputs))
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
            size = node.outputs[0].aval.shape[alignment[-len(node.outputs)]]
            chosen[node] = Batch(size, alignment)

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


def _can_slice(node: Op) -> bool:
    is_numpy = all(avals.is_numpy(v.aval) for v in (*node.inputs, *node.outputs))
    return is_numpy and not (node.effects or node.stacks)


def axes_in(nodes: Iterable[Node]) -> dict[Value, int]:
    """The axis along which each value is cut, for the nodes that have a batch."""
    return {v: axis for n in nodes if n.batch for v, axis in n.batch.axes_of(n).items()}


def one_slice(segment: Segment) -> tuple[Segment, int, dict[Value, int]]:
    """What a single slice of a marked segment computes, its rows, and the axis of each value."""
    cut, size, count = axes_in(segment.nodes), segment.batch_size or 0, segment.contents.slices
    each = -(-size // (count if count > 1 else costs.slice_count(segment.contents.cost, size)))
    parts = {v: v.with_rows(cut[v], each) for v in segment.inputs if v in cut}
    return part_of(segment, parts, each), each, cut


def part_of(segment: Segment, parts: dict[Value, Value], count: int) -> Segment:
    """A marked segment for so many rows of its batch, given those parts of its inputs."""
    nodes = rows.in_part(segment.nodes, parts, count)
    inputs, outputs = (
        (*(parts.get(v, v) for v in vs),) for vs in (segment.inputs, segment.outputs)
    )
    return segment.replace(nodes=nodes, inputs=inputs, outputs=outputs)
