"""Let a large batch cross the link in slices, so that some travel while kernels work on another.

Kernels on many cores are about as fast as the link, so each of three stages would take a third of
the time. Cut into slices, the stages overlap on the lanes:

    gpu: tanh; download; cpu: svd; upload; gpu: sum
    gpu: tanh, slice; (download; cpu: svd; upload) for each slice; gpu: concatenate, sum

What one such segment leaves on the CPU for another stays in slices. If the batch would have to be
cut or joined on the CPU, where that copy costs as much as it saves, nothing is sliced.
"""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jax import lax

from devplace._compat import arrays, jaxprs
from devplace._compat.types import Atom, Eqn
from devplace._core import operations, survey
from devplace._core.sites import UNPLACED, Site
from devplace._kernels import limits
from devplace._split import rows
from devplace._split.cut.steps import Segment, kernels_of
from devplace._split.graph import Batch, Node, Op, Role, Send, Value, recipe
from devplace._split.tune.batches import align

SLICE_BYTES = 16 * 2**20
"""How much a slice should move. At 30 GB/s that takes a few times as long as handing it over."""
_FEWEST_SLICES, _MOST_SLICES = 3, 8

Item = Segment | Node


class _Rowwise(NamedTuple):
    """A segment that treats the rows of one batch independently, with its calls opened."""

    nodes: list[Op]
    batches: dict[Node, Batch]
    axes: dict[Value, int]
    inputs: list[Value]
    """Those of the segment's that it reads. A solve takes more, for the sake of its derivative."""
    outputs: list[Value]
    """What stands among those nodes for each of the segment's outputs."""


def cross_in_slices(
    items: Sequence[Item],
    rebuilt: Mapping[Value, Node],
    params: Mapping[Value, Site],
    results: Mapping[Value, Site | None],
) -> list[Item]:
    """`params` says where the items' own parameters start, and `results` where each must end."""
    found = {s: rowwise for s in items if isinstance(s, Segment) and (rowwise := _rowwise(s))}
    if found:
        slicer = _Slicer(items, found, rebuilt, params, results)
        if slicer.pays():
            return [*slicer.items()]
    return list(items)


def _opened(node: Op, eqn: Eqn, inputs: Sequence[Value], nodes: list[Op]) -> list[Value]:
    """Add an equation to `nodes`, or if it is a call all that it holds. Gives its results."""
    call = jaxprs.call_body(eqn)
    if call is None:
        outputs = tuple(Value(v.aval) for v in eqn.outvars)
        summary = survey.survey_eqn(eqn)
        nodes.append(node.replace(eqn=eqn, summary=summary, inputs=(*inputs,), outputs=outputs))
        return [*outputs]
    body, given = call[0], dict(zip(map(id, eqn.invars), inputs, strict=True))
    values = {v: given[id(atom)] for v, atom in zip(body.invars, call[1], strict=True)}
    values |= {v: Value(v.aval, x) for v, x in zip(body.constvars, body.consts, strict=True)}

    def read(atom: Atom) -> Value:
        if isinstance(atom, jaxprs.Literal):
            return Value(atom.aval, literal=arrays.constant(atom.val, atom.aval))
        return values[atom]

    for inner in body.eqns:
        made = _opened(node, inner, [*map(read, inner.invars)], nodes)
        values.update(zip(inner.outvars, made, strict=True))
    return [*map(read, body.outvars)]


def _rowwise(segment: Segment) -> _Rowwise | None:
    is_large = sum(v.nbytes for v in (*segment.inputs, *segment.outputs)) >= SLICE_BYTES
    ops = [node for node in segment.nodes if isinstance(node, Op)]
    if not (is_large and segment.kernels) or segment.effects or len(ops) < len(segment.nodes):
        return None
    nodes, names = list[Op](), dict[Value, Value]()
    for node in ops:
        made = _opened(node, node.eqn, [names.get(v, v) for v in node.inputs], nodes)
        names.update(zip(node.outputs, made, strict=True))
    batches = align(nodes, [node for node in nodes if kernels_of(node)])
    axes = {v: axis for node, batch in batches.items() for v, axis in batch.axes_of(node).items()}
    outputs = [names[v] for v in segment.outputs]
    # Each slice repeats the rest, so that must be light, and have nothing to do with the batch.
    for node in (node for node in nodes if node not in batches):
        is_apart = axes.keys().isdisjoint([*node.inputs, *node.outputs])
        if not (is_apart and node.contents.primitives <= operations.LIGHT):
            return None
    is_new = len({*outputs} - {*segment.inputs}) == len(outputs)
    if not (is_new and axes.keys() >= {*outputs}):
        return None
    read = {value for node in nodes for value in node.inputs}
    return _Rowwise(nodes, batches, axes, [v for v in segment.inputs if v in read], outputs)


def _is_accelerator(site: Site | None) -> bool:
    return site is not None and site.is_local and not (site.is_cpu or site.memory)


def _with_rows(value: Value, axis: int, count: int) -> Value:
    shape = value.aval.shape
    return Value(value.aval.update(shape=(*shape[:axis], count, *shape[axis + 1 :])))


def _on_rows(node: Op, batch: Batch, names: Mapping[Value, Value], count: int) -> Op:
    """The node for a slice of so many rows, given the values of that slice."""
    part = rows.on_part(node, batch.axes, [names.get(v, v) for v in node.inputs], count)
    return part.replace(outputs=tuple(names[v] for v in node.outputs))


class _Slicer:
    """Slices all the row-wise segments of one list of items."""

    def __init__(
        self,
        items: Sequence[Item],
        found: dict[Segment, _Rowwise],
        rebuilt: Mapping[Value, Node],
        params: Mapping[Value, Site],
        results: Mapping[Value, Site | None],
    ) -> None:
        self._items, self._found = items, found
        self._cuts: set[tuple[Value, int | None]] = set()
        for segment, rowwise in found.items():
            inner = (*rowwise.inputs, *rowwise.outputs)
            outer = (*rowwise.inputs, *segment.outputs)
            self._cuts.update(zip(outer, map(rowwise.axes.get, inner), strict=True))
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
        self._lengths = {b.size for rowwise in found.values() for b in rowwise.batches.values()}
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
            names = {v: _with_rows(v, axis, shortest) for v, axis in rowwise.axes.items()}
            for node in rowwise.nodes:
                if node.name in operations.DECOMPOSITIONS and limits.is_worth_a_kernel(node.eqn):
                    short = _on_rows(node, rowwise.batches[node], names, shortest)
                    if not limits.is_worth_a_kernel(short.eqn):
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
                inputs = tuple(self._pieces[value, site])
                nodes = self._join(value, site, like)
                yield Segment(site=site, nodes=(*nodes,), inputs=inputs, outputs=(value,))

    def _in_slices(self, segment: Segment) -> Iterator[Item]:
        rowwise, like = self._found[segment], segment.nodes[-1]
        for value in rowwise.inputs:
            if value in self._sources and (value, None) not in self._pieces:
                site = self._sources[value]
                nodes, pieces = self._cut(value, site, like), tuple(self._pieces[value, None])
                yield Segment(site=site, nodes=(*nodes,), inputs=(value,), outputs=pieces)
        for k, (start, stop) in enumerate(self._bounds):
            names = {v: _with_rows(v, axis, stop - start) for v, axis in rowwise.axes.items()}
            names |= {v: self._pieces[v, None][k] for v in rowwise.inputs if v in self._axes}
            nodes = [
                _on_rows(n, rowwise.batches[n], names, stop - start) if n in rowwise.batches else n
                for n in rowwise.nodes
            ]
            inputs = tuple(names.get(v, v) for v in rowwise.inputs)
            outputs = tuple(names[v] for v in rowwise.outputs)
            yield Segment(site=segment.site, nodes=(*nodes,), inputs=inputs, outputs=outputs)
            for value, piece in zip(segment.outputs, outputs, strict=True):
                self._pieces.setdefault((value, None), []).append(piece)
                for site in filter(None, self._wanted[value]):
                    sent = Value(piece.aval)
                    self._pieces.setdefault((value, site), []).append(sent)
                    yield Send(inputs=(piece,), outputs=(sent,), source=like.source, site=site)

    def _joining(self, segment: Segment) -> Segment:
        """The segment, taking in slices what the CPU made in slices."""
        nodes, inputs = list[Node](), list[Value]()
        for value in segment.inputs:
            if value in self._own:
                nodes += self._join(value, segment.site, segment.nodes[0])
            inputs += self._pieces[value, segment.site] if value in self._own else [value]
        return dataclasses.replace(segment, nodes=(*nodes, *segment.nodes), inputs=(*inputs,))

    def _cutting(self, segment: Segment) -> Segment:
        """The segment, giving in slices what the CPU takes in slices."""
        nodes, outputs = [*segment.nodes], list[Value]()
        for value in segment.outputs:
            if value in self._sources:
                nodes += self._cut(value, segment.site, segment.nodes[-1])
                outputs += self._pieces[value, None]
            if value not in self._sources or self._wanted[value]:
                outputs.append(value)
        return dataclasses.replace(segment, nodes=(*nodes,), outputs=(*outputs,))

    def _cut(self, value: Value, site: Site, like: Node) -> list[Op]:
        nodes = []
        for start, stop in self._bounds:
            take = functools.partial(
                lax.slice_in_dim, start_index=start, limit_index=stop, axis=self._axes[value]
            )
            nodes += rows.nodes_of(take, [value], like, site=site, role=Role.BOOKKEEPING)
        self._pieces[value, None] = [node.outputs[0] for node in nodes]
        return nodes

    def _join(self, value: Value, site: Site, like: Node) -> list[Op]:
        (node,) = rows.nodes_of(
            lambda *pieces: lax.concatenate(pieces, self._axes[value]),
            self._pieces[value, site],
            like,
            site=site,
            role=Role.BOOKKEEPING,
        )
        return [node.replace(outputs=(value,))]
