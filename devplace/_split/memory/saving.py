"""New residuals: hand a value from inside a forward loop or branch to a later reader.

A loop gets one more stack for it. A branch gets one more output, which is zeros in its other arms.
A value that is parked is first sent away, so that is where its stack is.

    loop: y = tanh(h)      becomes      loop: y = tanh(h); ys[i] = y      and later      ys[i]
"""

from collections import defaultdict
from collections.abc import Mapping

from devplace._core.sites import Site
from devplace._split.graph import Control, Graph, Loop, Node, Op, Send, Value
from devplace._split.memory.origins import Origins, Path
from devplace._split.stacking import row_of, stack_for, stacking, zeros
from devplace._split.walks import inside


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
        result = value if i == arm else zeros(value, branch, nodes)
        arms.append(body.having(nodes, [*body.results, result]))
    return branch.replace(graphs=tuple(arms))
