"""A key that is equal for segments that compute the same thing, so they can share an executable."""

from collections.abc import Callable, Hashable, Sequence

from devplace._core import fingerprint
from devplace._split.cut.steps import Segment, may_use_kernels
from devplace._split.graph import Loop, Op, Value
from devplace._split.walks import walk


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
        elif isinstance(node, Loop):
            parts.append((node.length, node.reverse, node.unroll))
        bodies = tuple((name(b.params), len(b.nodes), name(b.results)) for b in node.bodies)
        parts.append((type(node), name(node.inputs), name(node.outputs), bodies))
    return fingerprint.Fingerprint(*parts, name(segment.outputs))
