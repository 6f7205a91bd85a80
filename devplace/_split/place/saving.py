"""New residuals: hand a value from inside a forward loop or branch to a later reader.

A loop gets one more stack for it. A branch gets one more output, which is zeros in its other arms.
A value that is parked is first sent to the CPU, so that is where its stack is.

    loop: y = tanh(h)      becomes      loop: y = tanh(h); ys[i] = y      and later      ys[i]
"""

import functools
from collections import defaultdict
from collections.abc import Mapping

from jax import lax

from devplace._compat import arrays
from devplace._core import avals
from devplace._core.sites import Site
from devplace._split import rows
from devplace._split.graph import Control, Graph, Loop, Node, Op, Reason, Role, Send, Value
from devplace._split.place.follow import Found, Pull, Whereabouts
from devplace._split.place.origins import Origins, Path
from devplace._split.walks import inside

_TAKING = dict(role=Role.REBUILT, stacks=True)


def can_be_saved(value: Value) -> bool:
    aval = value.aval
    is_odd = avals.is_key(aval) or avals.is_meshed(aval) or avals.is_offloaded(aval)
    return avals.is_array(aval) and not is_odd


class Saver:
    def __init__(self, origins: Origins, found: Found) -> None:
        self._origins, self._found = origins, found
        self._added: dict[object, dict[tuple[Value, int], Value]] = defaultdict(dict)
        """The new outputs of each loop or branch, which is known by the outputs that it had."""
        self._parks: dict[Value, Send] = {}

    def park(self, value: Value, site: Site) -> Value:
        """A copy of a value that is sent to a site as soon as the value is made."""
        if value not in self._parks:
            self._parks[value] = Send.of(value, site, self._origins.makers[value]).replace(to=site)
            (sent,) = self._parks[value].outputs
            self._found[sent] = Whereabouts(site, Pull.COTANGENT, waits=True)
            self._origins.add_beside(value, sent)
        return self._parks[value].outputs[0]

    def load(
        self, value: Value, trips: Mapping[Loop, Value], reader: Path
    ) -> tuple[Value, list[Op]]:
        """A value as it was on some trips, and the nodes that give it to a reader."""
        path, held, indices = self._origins.path(value), value, []
        while path != reader[: len(path)]:
            *outer, (control, arm) = path
            path, held = tuple(outer), self._output(control, arm, held)
            indices += [(control, trips[control])] if isinstance(control, Loop) else []
        nodes: list[Op] = []
        for loop, index in reversed(indices):
            nodes += rows.nodes_of(rows.take_slice, [held, index], loop, **_TAKING)
            held = nodes[-1].outputs[0]
        if value.aval.weak_type and indices:
            cast = functools.partial(arrays.with_type, aval=value.aval)
            nodes += rows.nodes_of(cast, [held], indices[0][0], role=Role.REBUILT)
            held = nodes[-1].outputs[0]
        self._found.update({node.outputs[0]: self._found[value] for node in nodes})
        return held, nodes

    def _output(self, control: Control, arm: int, value: Value) -> Value:
        aval = value.aval
        if isinstance(control, Loop):
            for stack, row in self._origins.stacked(control).items():
                if row is value:
                    return stack
            aval = aval.update(shape=(control.length, *aval.shape), weak_type=False)
        output = self._added[control.outputs].setdefault((value, arm), Value(aval))
        self._found[output] = self._found[value]
        return output

    def finished(self, graph: Graph) -> Graph:
        """The graph with the outputs and the parks that were asked for."""
        if not (self._added or self._parks):
            return graph
        nodes: list[Node] = []
        for node in graph.nodes:
            node = inside(node, self.finished)
            for (value, arm), output in self._added.get(node.outputs, {}).items():
                if isinstance(node, Loop):
                    node = self._stacking(node, value, _zeros(output, node, nodes), output)
                else:
                    node = _returning(node, value, arm).replace(outputs=(*node.outputs, output))
            nodes += [node, *(self._parks[v] for v in node.outputs if v in self._parks)]
        return graph.having(nodes)

    def _stacking(self, loop: Loop, value: Value, start: Value, stack: Value) -> Loop:
        carry = Value(start.aval)
        fields = dict(role=Role.BOOKKEEPING, reason=Reason.HOME, leaders=(value,), stacks=True)
        nodes = rows.nodes_of(rows.put_slice, [carry, value, loop.index], loop, **fields)
        self._found.update({node.outputs[0]: self._found[value] for node in nodes})
        return loop.carrying(nodes, [(start, carry, nodes[-1].outputs[0], stack)])


def _returning(branch: Node, value: Value, arm: int) -> Node:
    arms = []
    for i, body in enumerate(branch.bodies):
        nodes = [*body.nodes]
        result = value if i == arm else _zeros(value, branch, nodes)
        arms.append(body.having(nodes, [*body.results, result]))
    return branch.replace(graphs=tuple(arms))


def _zeros(like: Value, control: Node, nodes: list[Node]) -> Value:
    """Zeros of a value's type. What makes them is added to `nodes`."""
    aval = like.aval
    zero = rows.literal(0, aval.update(shape=()))
    if not aval.shape:
        return zero
    fill = functools.partial(lax.broadcast, sizes=aval.shape)
    nodes += rows.nodes_of(fill, [zero], control, role=Role.REBUILT)
    return nodes[-1].outputs[0]
