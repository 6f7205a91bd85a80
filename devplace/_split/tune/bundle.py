"""Send many small arrays between two segments as one, since a hop costs more than their bytes.

Five results of type `f32[3]` that one CPU segment reads cross as one `f32[15]`: their maker joins
them, and their reader takes them apart again.

    maker: ...; Pack(a, b, c, d, e)    |    one hop    |    reader: a, b, c, d, e = Unpack; ...
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from devplace._compat import lowering
from devplace._core import avals
from devplace._split.cut.steps import Segment
from devplace._split.graph import Node, Pack, Unpack, Value

_SMALL_BYTES = 4096
_FEWEST = 4
_MOST = 64
"""XLA's time to compile a join grows faster than the number of its parts."""


def bundle(items: Sequence[Segment | Node], also_read: Iterable[Value]) -> list[Segment | Node]:
    """The same segments, with such arrays joined by their maker and taken apart by their reader."""
    segments = {i: item for i, item in enumerate(items) if isinstance(item, Segment)}
    segments = {i: s for i, s in segments.items() if not (s.site.is_mesh or s.site.makes_views)}
    readers = Counter([*also_read, *(v for s in items if isinstance(s, Segment) for v in s.inputs)])
    makers = {v: i for i, segment in segments.items() for v in segment.outputs}
    routes = defaultdict(list)
    for j, segment in segments.items():
        for v in filter(makers.__contains__, segment.inputs):
            if readers[v] == 1 and _is_small(v) and segments[makers[v]].site != segment.site:
                routes[makers[v], j, v.aval.dtype].append(v)
    for (i, j, dtype), all_values in routes.items():
        if len(all_values) > _MOST and lowering.FUSES_ACROSS_BARRIERS:
            continue  # Each part would then be a kernel of its own to compile.
        for values in (all_values[k : k + _MOST] for k in range(0, len(all_values), _MOST)):
            if len(values) >= _FEWEST:
                size = sum(avals.size(v.aval) for v in values)
                whole = Value(jax.core.ShapedArray((size,), _carrier(dtype)), parts=tuple(values))
                segments[i] = _packing(segments[i], whole)
                segments[j] = _unpacking(segments[j], whole)
    return [segments.get(i, item) for i, item in enumerate(items)]


def _carrier(dtype: np.dtype) -> np.dtype:
    """XLA joins narrow floats by way of float32, which changes a NaN's bits. Integers keep them."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(f"uint{8 * dtype.itemsize}") if is_narrow else dtype


def _is_small(value: Value) -> bool:
    return 0 < value.nbytes <= _SMALL_BYTES and avals.has_whole_bytes(value.aval)


def _replaced(values: Sequence[Value], whole: Value) -> tuple[Value, ...]:
    parts = set(whole.parts)
    return (*(v for v in values if v not in parts), whole)


def _packing(segment: Segment, whole: Value) -> Segment:
    node = Pack(inputs=whole.parts, outputs=(whole,), source=segment.nodes[-1].source)
    return segment.replace(nodes=(*segment.nodes, node), outputs=_replaced(segment.outputs, whole))


def _unpacking(segment: Segment, whole: Value) -> Segment:
    node = Unpack(inputs=(whole,), outputs=whole.parts, source=segment.nodes[0].source)
    return segment.replace(nodes=(node, *segment.nodes), inputs=_replaced(segment.inputs, whole))
