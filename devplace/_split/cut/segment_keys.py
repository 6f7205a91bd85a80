"""A key that is equal for segments that compute the same thing, so they can share an executable.

It is made of all the fields of each node, but for those that are known to be only notes of the
planner's. So a new field can cost a compilation, but can never bring up the wrong executable.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

from devplace._core import fingerprint
from devplace._split.cut.steps import Segment, may_use_kernels
from devplace._split.graph import Op, Value
from devplace._split.walks import walk

_NOTES = {
    *("source", "tags", "after", "backward", "role", "reason", "obeyed", "apart", "stage"),
    *("site", "sites", "asked_at", "to", "transposed", "parking", "is_paced"),
    *("summary", "leader", "bytes_read"),
}
"""The fields that say how a node came to be in its segment, and that `emit` does not read."""

_WIRING = {"inputs", "outputs", "graphs", "eqn"}
"""The fields that go into the key in another form."""


@functools.cache
def _fields(kind: type) -> list[str]:
    return [f.name for f in dataclasses.fields(kind) if f.name not in _NOTES | _WIRING]


def _of_literal(value: Value) -> Hashable:
    return fingerprint.of_constant(value.literal, value.aval)


def key_of(segment: Segment, of_literal: Callable[[Value], Hashable] = _of_literal) -> Hashable:
    numbers: dict[Value, int] = {}

    def name(values: Sequence[Value]) -> Hashable:
        return tuple(
            (numbers.setdefault(v, len(numbers)), v.aval) if v.literal is None else of_literal(v)
            for v in values
        )

    parts: list[object] = [segment.site, name(segment.inputs)]
    for node in walk(segment.nodes):
        if isinstance(node, Op):
            parts.append(fingerprint.of_operation(node.eqn))
            parts.append(bool(segment.kernels) and may_use_kernels(node))
        kind: type = type(node)
        parts += [getattr(node, field) for field in _fields(kind)]
        bodies = tuple((name(b.params), len(b.nodes), name(b.results)) for b in node.bodies)
        parts.append((kind, name(node.inputs), name(node.outputs), bodies))
    return fingerprint.Fingerprint(*parts, name(segment.outputs))
