"""Where a residual comes from.

A backward loop reads slices of the stacks that a forward loop filled in, and a backward `cond`
reads what the same arm gave before. This looks through both, to the value that the user computed.

    forward:  y = tanh(h); ys[i] = y
    backward: r = ys[j]                  # The origin of `r` is `y`, on trip `j`.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from devplace._core.sites import UNPLACED
from devplace._split.graph import Branch, Control, Graph, Loop, Op, Send, Take, Value
from devplace._split.walks import makers_of, walk

Path = tuple[tuple[Control, int], ...]
"""The loops and branches around something, outermost first, each with the number of its body."""


class Instance(NamedTuple):
    """A value as it was on one trip of each loop that has ended around it."""

    value: Value
    trips: tuple[tuple[Loop, "Instance"], ...] = ()
    """Each of those loops, with the index of the trip."""


class Origins:
    def __init__(self, graph: Graph) -> None:
        self.makers = makers_of(walk(graph.nodes))
        self._paths: dict[Value, Path] = {}
        self._index(graph, ())
        self._puts = functools.cache(lambda loop: loop.puts)

    def _index(self, graph: Graph, path: Path) -> None:
        self._paths.update(dict.fromkeys(graph.params, path))
        for node in graph.nodes:
            self._paths.update(dict.fromkeys(node.outputs, path))
            if isinstance(node, Control):
                for i, body in enumerate(node.bodies):
                    self._index(body, (*path, (node, i)))

    def path(self, value: Value) -> Path:
        return self._paths.get(value, ())

    def add_beside(self, value: Value, new: Value) -> None:
        self._paths[new] = self.path(value)

    def is_visible(self, instance: Instance, reader: Path) -> bool:
        path = self.path(instance.value)
        return not instance.trips and reader[: len(path)] == path

    def of(self, value: Value, trips: Mapping[Loop, Instance], reader: Path) -> Instance:
        """The origin of a value on some trips, for a reader that knows which arms it is in."""
        node = self.makers.get(value)
        for loop, index in trips.items():
            if value is loop.index:
                return index
        found = None
        if isinstance(node, Branch):
            found = self._of_output(node, value, trips, reader)
        elif isinstance(node, Take):
            found = self._of_row(node, trips, reader)
        elif isinstance(node, Send) and node.site is UNPLACED and not node.parking:
            found = self.of(node.inputs[0], trips, reader)  # It goes nowhere.
        if found and found.value.aval == value.aval:
            return found
        if not trips:
            return Instance(value)
        around = (c for c, _ in self.path(value) if isinstance(c, Loop) and c in trips)
        return Instance(value, tuple((loop, trips[loop]) for loop in around))

    def _of_row(self, take: Take, trips: Mapping[Loop, Instance], reader: Path) -> Instance | None:
        stack, index = (self.of(v, trips, reader) for v in take.inputs)
        loop = self.makers.get(stack.value)
        if not isinstance(loop, Loop) or not (put := self._puts(loop).get(stack.value)):
            return None
        return self.of(put.row, {**dict(stack.trips), loop: index}, reader)

    def _test_of(self, branch: Branch, trips: Mapping[Loop, Instance], reader: Path) -> Instance:
        """The origin of what selects an arm. A backward pass may cast that for itself."""
        test = self.of(branch.inputs[0], trips, reader)
        while (
            isinstance(cast := self.makers.get(test.value), Op)
            and cast.name == "convert_element_type"
        ):
            test = self.of(cast.inputs[0], dict(test.trips), reader)
        return test

    def _of_output(
        self, branch: Branch, output: Value, trips: Mapping[Loop, Instance], reader: Path
    ) -> Instance | None:
        for depth, (around, arm) in enumerate(reader):
            if not isinstance(around, Branch) or len(around.bodies) != len(branch.bodies):
                continue
            outer = reader[:depth]
            if self._test_of(around, {}, outer) == self._test_of(branch, trips, outer):
                result = branch.bodies[arm].results[branch.outputs.index(output)]
                return self.of(result, trips, reader)
        return None
