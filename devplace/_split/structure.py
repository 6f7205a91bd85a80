"""Keys that are equal for nodes that compute the same thing, whichever values they compute it on.

Segments with equal keys share an executable, and a model's layers share their loops over tiles.

A key is made of all the fields of each node, but for those that are known to be only notes of the
planner's. So a new field can cost a compilation, but can never bring up the wrong executable.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable

from devplace._core import fingerprint
from devplace._split.graph import Node, Op, Value

_NOTES = {
    *("source", "tags", "after", "backward", "role", "reason", "obeyed", "apart", "stage"),
    *("site", "sites", "asked_at", "to", "transposed", "parking", "is_paced"),
    *("summary", "leader", "bytes_read", "tiling"),
}
"""The fields that say how a node came to be in its segment, and that `emit` does not read."""

_PLAIN_NOTES = _NOTES - {"source", "after", "summary"}

_WIRING = {"inputs", "outputs", "graphs", "eqn"}
"""The fields that go into the key in another form."""


@functools.cache
def _fields(kind: type) -> list[str]:
    return [f.name for f in dataclasses.fields(kind) if f.name not in _NOTES | _WIRING]


def notes_of(node: Node) -> Hashable:
    """The rest of a node's fields. Of its source, that is what later passes and messages read."""
    notes = (value for name, value in vars(node).items() if name in _PLAIN_NOTES)
    return node.source.line, node.source.is_differentiated, *notes


def of_literal(value: Value) -> Hashable:
    return fingerprint.of_constant(value.literal, value.aval)


class Structure:
    """Makes the parts of one key. It numbers the values in the order in which it meets them."""

    def __init__(self, of_literal: Callable[[Value], Hashable] = of_literal) -> None:
        self.numbers: dict[Value, int] = {}
        self._of_literal = of_literal

    def of_values(self, values: Iterable[Value]) -> Hashable:
        numbers, of_literal = self.numbers, self._of_literal
        return tuple(
            (numbers.setdefault(v, len(numbers)), v.aval) if v.literal is None else of_literal(v)
            for v in values
        )

    def of_node(self, node: Node) -> Hashable:
        """That leaves out the nodes in its bodies, which should follow it."""
        name = self.of_values
        kind: type = type(node)
        operation = fingerprint.of_operation(node.eqn) if isinstance(node, Op) else None
        bodies = tuple((name(b.params), len(b.nodes), name(b.results)) for b in node.bodies)
        fields = (getattr(node, field) for field in _fields(kind))
        return kind, operation, name(node.inputs), name(node.outputs), bodies, *fields
