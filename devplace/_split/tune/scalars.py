"""Let segments that differ only in scalars share an executable, by passing those in.

Two hundred regions such as `x * 0.1`, `x * 0.2`, ... would otherwise be two hundred compilations.
"""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from devplace._core import avals
from devplace._split.cut.steps import Segment
from devplace._split.graph import Node, Value
from devplace._split.structure import of_literal
from devplace._split.walks import renamed

_FEWEST = 4


def share_scalars(items: list[Segment | Node]) -> list[Segment | Node]:
    segments = [item for item in items if isinstance(item, Segment) and item.site.is_local]
    if len(segments) < _FEWEST:
        return items
    alike: dict[Hashable, list[Segment]] = defaultdict(list)
    for segment in segments:
        if _scalars(segment) and not any(node.bodies for node in segment.nodes):
            alike[segment.key(_without_scalars)].append(segment)
    changed: dict[Segment | Node, Segment] = {}
    for family in (family for family in alike.values() if len(family) >= _FEWEST):
        columns = zip(*map(_scalars, family), strict=True)
        varies = [len({of_literal(v) for v in column}) > 1 for column in columns]
        for segment in family if any(varies) else ():
            chosen = [v for v, flag in zip(_scalars(segment), varies, strict=True) if flag]
            names = {v: Value(v.aval, table=np.asarray(v.literal)) for v in chosen}
            nodes = tuple(renamed(node, names) for node in segment.nodes)
            inputs = (*segment.inputs, *names.values())
            changed[segment] = segment.replace(nodes=nodes, inputs=inputs)
    return [changed.get(item, item) for item in items]


def _is_scalar(value: Value) -> bool:
    return value.literal is not None and avals.size(value.aval) == 1


def _scalars(segment: Segment) -> list[Value]:
    return [v for node in segment.nodes for v in node.inputs if _is_scalar(v)]


def _without_scalars(literal: Value) -> Hashable:
    return literal.aval if _is_scalar(literal) else of_literal(literal)
