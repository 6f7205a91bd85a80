"""A fetched value that the backward pass needs is fetched again, not kept.

JAX saves `transfer(w, "gpu")` for the backward pass like any other value, so by the end of the
forward pass every layer's weights would be on the GPU. In a scan it even stacks them there. This
pass points their readers at fresh copies instead. The stacks are then dead code.
"""

import functools
from collections.abc import Iterable, Iterator, MutableMapping
from typing import NamedTuple

from devplace._core.sites import UNPLACED
from devplace._split import rows
from devplace._split.graph import Control, Graph, Node, Send, Value, renamed, walk
from devplace._split.place.follow import Whereabouts
from devplace._split.place.origins import Instance, Origins, Path
from devplace._split.place.remake import Recipes, is_fetch
from devplace._split.place.saving import Saver
from devplace._split.policy import LARGE_BYTES

Found = MutableMapping[Value, Whereabouts]

_PATIENCE = 4
"""A copy serves later readers until this many times the largest fetch has arrived since its use."""


def refetch(graph: Graph, found: Found) -> Graph:
    sends = [n for n in walk(graph.nodes) if isinstance(n, Send) and n.site is not UNPLACED]
    if not sends:
        return graph
    origins = Origins(graph)
    whole = _Whole(origins, Saver(origins, found), found, {})
    return whole.saver.finished(_Rewriter(whole, (), {}).rewritten(graph), whole.originals)


class _Whole(NamedTuple):
    origins: Origins
    saver: Saver
    found: Found
    originals: dict[Node, Node]
    """What each rewritten loop or branch was before."""


class _Rewriter:
    """Rewrites one graph: the program, a loop's body or an arm."""

    def __init__(self, whole: _Whole, path: Path, names: dict[Value, Value]) -> None:
        self._whole, self._path, self._names = whole, path, names
        self._origins, self._found = whole.origins, whole.found
        self._recipes = Recipes(whole.origins, whole.found, path)
        self._nodes: list[Node] = []
        self._copies: dict[Instance, tuple[Value, int]] = {}
        self._arrived = self._largest = 0

    def rewritten(self, graph: Graph) -> Graph:
        last_use = {v: i for i, n in enumerate(graph.nodes) if not n.backward for v in n.reads}
        last_use.update(dict.fromkeys(graph.results, len(graph.nodes)))
        last_fetch, fetched = -1, self._recipes.fetched
        for i, node in enumerate(graph.nodes):
            # With no other fetch since its last use, keeping a value holds nothing up.
            busy = {v for v in node.reads if v in fetched and last_use.get(v, 0) >= last_fetch}
            reads = (v for v in node.reads if node.backward or v not in fetched)
            names = dict(self._remade((v for v in reads if v not in busy), node))
            self._nodes.append(self._reading(node, names))
            if rows.is_take(node):
                # All of a trip's fetches come first, so that its work is one segment.
                self._names.update(self._remade(node.outputs, node))
            if node.backward:
                continue
            if is_fetch(node, self._found) and node.inputs[0].nbytes >= LARGE_BYTES:
                fetched.update(node.outputs)
                last_fetch = i
            elif not fetched.isdisjoint(node.inputs):
                fetched.update(filter(self._recipes.can_repeat, node.outputs))
        return graph.having(self._nodes, (self._names.get(v, v) for v in graph.results))

    def _reading(self, node: Node, copies: dict[Value, Value]) -> Node:
        if not isinstance(node, Control):
            return renamed(renamed(node, copies), self._names) if copies or self._names else node
        names = self._names | copies
        graphs = tuple(
            _Rewriter(self._whole, (*self._path, (node, i)), {**names}).rewritten(body)
            for i, body in enumerate(node.bodies)
        )
        rewritten = renamed(node, names).replace(graphs=graphs)
        self._whole.originals[rewritten] = node
        return rewritten

    def _remade(self, values: Iterable[Value], reader: Node) -> Iterator[tuple[Value, Value]]:
        for value in values:
            if value in self._names:
                continue
            origin = self._origins.of(value, {}, self._path)
            if origin.value is value and value not in self._recipes.fetched:
                continue
            if self._recipes.is_worthwhile(origin) and reader.source.is_differentiated:
                yield value, self._make(origin, reader)

    def _make(self, instance: Instance, reader: Node) -> Value:
        """A value that holds an instance here. The nodes that it needs are added."""
        copy, used = self._copies.get(instance, (None, 0))
        if copy is None or self._arrived - used > _PATIENCE * self._largest:
            copy = self._make_anew(instance, reader)
        self._copies[instance] = copy, self._arrived
        return copy

    def _make_anew(self, instance: Instance, reader: Node) -> Value:
        make = functools.partial(self._make, reader=reader)
        if self._recipes.of(instance) is None:
            if self._recipes.is_visible(instance):
                return self._names.get(instance.value, instance.value)
            indices = {loop: make(index) for loop, index in instance.trips}
            value, nodes = self._whole.saver.load(instance.value, indices, self._path)
            self._nodes += (node.replace(backward=reader.backward) for node in nodes)
            return value
        node = self._origins.makers[instance.value]
        inputs = tuple(map(make, self._recipes.operands(instance)))
        copies = {v: Value(v.aval) for v in node.outputs}
        self._found.update({copy: self._found[v] for v, copy in copies.items()})
        if is_fetch(node, self._found):
            self._arrived += instance.value.nbytes
            self._largest = max(self._largest, instance.value.nbytes)
        for value, copy in copies.items():
            self._copies[instance._replace(value=value)] = copy, self._arrived
        self._nodes.append(
            node.replace(
                inputs=inputs, outputs=(*copies.values(),), backward=reader.backward, after=()
            )
        )
        return copies[instance.value]
