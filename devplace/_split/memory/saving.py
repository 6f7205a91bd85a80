"""New residuals: hand a value from inside a forward loop or branch to a later reader.

A loop gets one more stack for it. A branch gets one more output, which is zeros in its other arms.
A value that is parked is first sent away, so that is where its stack is.

    loop: y = tanh(h)      becomes      loop: y = tanh(h); ys[i] = y      and later      ys[i]
"""

import functools
from collections import defaultdict
from collections.abc import Mapping

from devplace._compat import arrays
from devplace._compat.types import Aval
from devplace._core import avals
from devplace._core.codec import codec_for
from devplace._core.sites import Site
from devplace._split import rows
from devplace._split.graph import Control, Graph, Loop, Node, Op, Reason, Role, Send, Value
from devplace._split.memory.origins import Origins, Path
from devplace._split.walks import inside


def can_be_saved(value: Value) -> bool:
    aval = value.aval
    is_odd = avals.is_key(aval) or avals.is_meshed(aval) or avals.is_offloaded(aval)
    return avals.is_array(aval) and not (is_odd or avals.is_float0(aval))


def stack_for(value: Value, loop: Loop) -> Value:
    return Value(value.aval.update(shape=(loop.length, *value.aval.shape), weak_type=False))


def stacking(loop: Loop, value: Value, stack: Value, before: list[Node]) -> Loop:
    """The loop, with a value of each trip in one more output. `before` gets the empty stack."""
    carry = Value(stack.aval)
    put = rows.put(carry, value, loop.index, loop, role=Role.BOOKKEEPING, reason=Reason.HOME)
    return loop.carrying([put], [(_zeros(stack, loop, before), carry, put.outputs[0], stack)])


def row_of(stack: Value, index: Value, aval: Aval, like: Node) -> list[Op]:
    """The nodes that take a value of this type back out of a stack."""
    nodes: list[Op] = [rows.take(stack, index, like, role=Role.REBUILT)]
    if aval.weak_type and aval.shape == stack.aval.shape[1:]:
        cast = functools.partial(arrays.with_type, aval=aval)
        nodes += rows.nodes_of(cast, nodes[-1].outputs, like, role=Role.REBUILT)
    return nodes


class Saver:
    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._added: dict[object, dict[tuple[Value, int], Value]] = defaultdict(dict)
        """The new outputs of each loop or branch, which is known by the outputs that it had."""
        self._parks: dict[Value, Send] = {}

    def park(self, value: Value, site: Site) -> Value:
        """A copy of a value that is sent to a site as soon as the value is made."""
        if value not in self._parks:
            maker = self._origins.makers.get(value) or self._origins.path(value)[-1][0]
            self._parks[value] = Send.of(value, site, maker)
            self._origins.add_beside(value, self._parks[value].outputs[0])
        return self._parks[value].outputs[0]

    def load(
        self, value: Value, trips: Mapping[Loop, Value], reader: Path
    ) -> tuple[Value, list[Op]]:
        """A value as it was on some trips, and the nodes that give it to a reader."""
        path, held, loops = self._origins.path(value), value, []
        while path != reader[: len(path)]:
            *outer, (control, arm) = path
            path, held = tuple(outer), self._output(control, arm, held)
            loops += [control] if isinstance(control, Loop) else []
        nodes: list[Op] = []
        for loop in reversed(loops):
            nodes += row_of(held, trips[loop], value.aval, loop)
            held = nodes[-1].outputs[0]
        return held, nodes

    def _output(self, control: Control, arm: int, value: Value) -> Value:
        new = Value(value.aval)
        if isinstance(control, Loop):
            for stack, put in control.puts.items():
                if put.row is value:
                    return stack
            new = stack_for(value, control)
        return self._added[control.outputs].setdefault((value, arm), new)

    def finished(self, graph: Graph) -> Graph:
        """The graph with the outputs and the parks that were asked for.

        What a loop stacks is parked at the end of its trip, so that the trip is one segment.
        """
        if not (self._added or self._parks):
            return graph
        made = [*graph.params, *(v for node in graph.nodes for v in node.outputs)]
        parks = {v: self._parks[v] for v in made if v in self._parks}
        stacked = {value for added in self._added.values() for value, _ in added}
        last = [parks.pop(v) for v in [*parks] if parks[v].outputs[0] in stacked]
        nodes: list[Node] = [parks[v] for v in graph.params if v in parks]
        for node in graph.nodes:
            node = inside(node, self.finished)
            for (value, arm), output in self._added.get(node.outputs, {}).items():
                if isinstance(node, Loop):
                    node = stacking(node, value, output, nodes)
                else:
                    node = _returning(node, value, arm).replace(outputs=(*node.outputs, output))
            nodes += [node, *(parks[v] for v in node.outputs if v in parks)]
        return graph.having([*nodes, *last])


def _returning(branch: Node, value: Value, arm: int) -> Node:
    arms = []
    for i, body in enumerate(branch.bodies):
        nodes = [*body.nodes]
        result = value if i == arm else _zeros(value, branch, nodes)
        arms.append(body.having(nodes, [*body.results, result]))
    return branch.replace(graphs=tuple(arms))


def _zeros(like: Value, control: Node, nodes: list[Node]) -> Value:
    """Zeros of a value's type. What makes them is added to `nodes`."""
    if not like.aval.shape:
        return rows.literal(0, like.aval)
    nodes += rows.nodes_of(codec_for(like.aval).zeros, [], control, role=Role.REBUILT)
    return nodes[-1].outputs[0]
