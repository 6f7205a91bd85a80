"""Let a large batch cross the link in slices, so that some travel while kernels work on another.

Kernels on many cores are about as fast as the link, so each of three stages would take a third of
the time. Cut into slices, the stages overlap on the lanes:

    gpu: tanh; download; cpu: svd; upload; gpu: sum
    gpu: tanh, slice; (download; cpu: svd; upload) for each slice; gpu: concatenate, sum

What one such segment leaves on the CPU for another stays in slices. If the batch would have to be
cut or joined on the CPU, where that copy costs as much as it saves, nothing is sliced.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from jax import lax

from devplace._compat import jaxprs
from devplace._compat.types import Array, Eqn
from devplace._core import avals, operations, survey
from devplace._core.sites import UNPLACED, Site
from devplace._split import rows
from devplace._split.cut.steps import Segment, kernels_of
from devplace._split.graph import Node, Op, Role, Send, Value
from devplace._split.tune.batches import align, axes_in, part_of
from devplace._split.walks import recipe

SLICE_BYTES = 16 * 2**20
"""How much a slice should move. At 30 GB/s that takes a few times as long as handing it over."""
_FEWEST_SLICES, _MOST_SLICES = 3, 8

Item = Segment | Node


def cross_in_slices(
    items: Sequence[Item],
    rebuilt: Mapping[Value, Node],
    params: Mapping[Value, Site],
    results: Mapping[Value, Site | None],
) -> list[Item]:
    """`params` says where the items' own parameters start, and `results` where each must end."""
    found = {s: rowwise for s in items if isinstance(s, Segment) and (rowwise := _rowwise(s))}
    slicer = _Slicer(items, found, rebuilt, params, results) if found else None
    return [*(slicer.items() if slicer and slicer.pays() else items)]


def _rowwise(segment: Segment) -> Segment | None:
    """The segment with its calls opened and its batch marked, if it treats the rows independently.

    Its outputs are new values. Its inputs are only those that it reads: a solve takes more, for
    the sake of its derivative.
    """
    is_large = avals.total([*segment.inputs, *segment.outputs]) >= SLICE_BYTES
    ops = [node for node in segment.nodes if isinstance(node, Op)]
    if not (is_large and segment.kernels) or segment.effects or len(ops) < len(segment.nodes):
        return None
    nodes, names = list[Op](), dict[Value, Value]()

    def add(node: Op, eqn: Eqn, inputs: list[Value]) -> Sequence[Value]:
        if call := jaxprs.call_body(eqn, inputs):
            return rows.inline(*call, functools.partial(add, node))
        own = dict(inputs=(*inputs,), outputs=tuple(Value(v.aval) for v in eqn.outvars))
        nodes.append(node.replace(eqn=eqn, summary=survey.survey_eqn(eqn), **own))
        return nodes[-1].outputs

    for node in ops:
        made = add(node, node.eqn, [names.get(v, v) for v in node.inputs])
        names.update(zip(node.outputs, made, strict=True))
    batches = align(nodes, [node for node in nodes if kernels_of(node)])
    marked = tuple(node.replace(batch=batches.get(node)) for node in nodes)
    axes, outputs = axes_in(marked), tuple(names[v] for v in segment.outputs)
    # Each slice repeats the rest, so that must be light, and have nothing to do with the batch.
    for node in (node for node in marked if not node.batch):
        is_apart = axes.keys().isdisjoint([*node.inputs, *node.outputs])
        if not (is_apart and node.contents.primitives <= operations.LIGHT):
            return None
    if len({*outputs}.intersection(axes).difference(segment.inputs)) < len(outputs):
        return None
    read = {value for node in nodes for value in node.inputs}
    inputs = tuple(value for value in segment.inputs if value in read)
    return segment.replace(nodes=marked, inputs=inputs, outputs=outputs)


def _slice_of(rowwise: Segment, parts: dict[Value, Value], count: int) -> Segment:
    """An ordinary segment for so many rows."""
    part = part_of(rowwise, parts, count)
    return part.replace(nodes=tuple(node.replace(batch=None) for node in part.nodes))


def _decompositions(segment: Segment) -> int:
    """How many of them run on kernels."""
    return sum(eqn.primitive.name in operations.DECOMPOSITIONS for eqn in segment.kernels)


def _is_accelerator(site: Site | None) -> bool:
    return site is not None and site.is_local and not (site.is_cpu or site.memory)


class _Slicer:
    """Slices all the row-wise segments of one list of items."""

    def __init__(
        self,
        items: Sequence[Item],
        found: dict[Segment, Segment],
        rebuilt: Mapping[Value, Node],
        params: Mapping[Value, Site],
        results: Mapping[Value, Site | None],
    ) -> None:
        self._items, self._found = items, found
        self._cuts: set[tuple[Value, int | None]] = set()
        for segment, rowwise in found.items():
            inner = (*rowwise.inputs, *rowwise.outputs)
            outer = (*rowwise.inputs, *segment.outputs)
            self._cuts.update(zip(outer, map(axes_in(rowwise.nodes).get, inner), strict=True))
        self._axes = {value: axis for value, axis in self._cuts if axis is not None}
        self._own = {value for segment in found for value in segment.outputs}
        self._results = {v: site for v, site in results.items() if v in self._axes}
        # What comes from outside a loop has no source here. It must cross once, not in each trip.
        made_at = {**params, **{v: item.site for item in items for v in item.outputs}}
        self._sources = {v: made_at.get(v, UNPLACED) for v in self._axes if v not in self._own}
        # For each value, the other sites that want it whole. A driven node counts as None.
        self._wanted: dict[Value, set[Site | None]] = defaultdict(set)
        for item in (item for item in items if item not in found):
            reads = item.inputs if isinstance(item, Segment) else recipe(item.reads, rebuilt)[1]
            for value in self._axes.keys() & reads:
                self._wanted[value].add(item.site if isinstance(item, Segment) else None)
        for value, site in self._results.items():
            self._wanted[value].add(site)
        crossing = sum(v.nbytes for v in self._axes if v in self._sources or self._wanted[v])
        count = min(crossing // SLICE_BYTES, _MOST_SLICES) or 1
        self._lengths = {
            n.batch.size for rowwise in found.values() for n in rowwise.nodes if n.batch
        }
        length = max(self._lengths)
        starts = [*range(0, length, -(-length // count)), length]
        self._bounds = [*itertools.pairwise(starts)]
        self._pieces: dict[tuple[Value, Site | None], list[Value]] = {}

    def pays(self) -> bool:
        is_one_batch = len(self._lengths) == 1 and len({s.site for s in self._found}) == 1
        has_one_axis = len(self._cuts) == len(dict(self._cuts))
        ends = [*self._sources.values(), *(s for sites in self._wanted.values() for s in sites)]
        if not (is_one_batch and has_one_axis and all(map(_is_accelerator, ends))):
            return False
        # A decomposition must go the way that the whole batch would, even in the shortest slice.
        shortest = self._bounds[-1][1] - self._bounds[-1][0]
        for rowwise in self._found.values():
            parts = {
                v: v.with_rows(self._axes[v], shortest) for v in rowwise.inputs if v in self._axes
            }
            short = _slice_of(rowwise, parts, shortest)
            if _decompositions(short) < _decompositions(rowwise):
                return False
        return len(self._bounds) >= _FEWEST_SLICES

    def items(self) -> Iterator[Item]:
        for item in self._items:
            if not isinstance(item, Segment):
                yield item
            elif item in self._found:
                yield from self._in_slices(item)
            else:
                yield self._cutting(self._joining(item))
        like = next(iter(self._found)).nodes[-1]
        for value, site in self._results.items():
            if site and value in self._own:
                join = self._join(value, site, like)
                yield Segment(site=site, nodes=(join,), inputs=join.inputs, outputs=(value,))

    def _in_slices(self, segment: Segment) -> Iterator[Item]:
        rowwise, like = self._found[segment], segment.nodes[-1]
        cut = [value for value in rowwise.inputs if value in self._axes]
        for value in (v for v in cut if v in self._sources and (v, None) not in self._pieces):
            site = self._sources[value]
            nodes, pieces = self._cut(value, site, like), tuple(self._pieces[value, None])
            yield Segment(site=site, nodes=(*nodes,), inputs=(value,), outputs=pieces)
        for k, (start, stop) in enumerate(self._bounds):
            yield (
                part := _slice_of(rowwise, {v: self._pieces[v, None][k] for v in cut}, stop - start)
            )
            for value, piece in zip(segment.outputs, part.outputs, strict=True):
                self._pieces.setdefault((value, None), []).append(piece)
                for site in filter(None, self._wanted[value]):
                    yield (send := Send.of(piece, site, like))
                    self._pieces.setdefault((value, site), []).extend(send.outputs)

    def _joining(self, segment: Segment) -> Segment:
        """The segment, taking in slices what the CPU made in slices."""
        nodes, inputs = list[Node](), list[Value]()
        for value in segment.inputs:
            if value in self._own:
                nodes.append(self._join(value, segment.site, segment.nodes[0]))
            inputs += self._pieces[value, segment.site] if value in self._own else [value]
        return segment.replace(nodes=(*nodes, *segment.nodes), inputs=(*inputs,))

    def _cutting(self, segment: Segment) -> Segment:
        """The segment, giving in slices what the CPU takes in slices."""
        nodes, outputs = [*segment.nodes], list[Value]()
        for value in segment.outputs:
            if value in self._sources:
                nodes += self._cut(value, segment.site, segment.nodes[-1])
                outputs += self._pieces[value, None]
            if value not in self._sources or self._wanted[value]:
                outputs.append(value)
        return segment.replace(nodes=(*nodes,), outputs=(*outputs,))

    def _cut(self, value: Value, site: Site, like: Node) -> list[Op]:
        def cut(x: Array) -> list[Array]:
            return [lax.slice_in_dim(x, *bounds, axis=self._axes[value]) for bounds in self._bounds]

        nodes = rows.nodes_of(cut, [value], like, site=site, role=Role.BOOKKEEPING)
        self._pieces[value, None] = [node.outputs[0] for node in nodes]
        return nodes

    def _join(self, value: Value, site: Site, like: Node) -> Op:
        axis, pieces = self._axes[value], self._pieces[value, site]
        (node,) = rows.nodes_of(lambda *xs: lax.concatenate(xs, axis), pieces, like, site=site)
        return node.replace(outputs=(value,), role=Role.BOOKKEEPING)
