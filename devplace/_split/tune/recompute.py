"""What a segment computes again, so that an earlier one need not keep it.

Within one program XLA fuses `1 - y` into its reader, and keeps only `y`. Across a cut it cannot,
and both would be kept until the backward pass. So at each site the cheapest set of values is kept,
and later segments there repeat the elementwise operations and transposes that give the rest.

    home: y = tanh(x); z = 1 - y    |    cpu: ...    |    home: y * z
    home: y = tanh(x)               |    cpu: ...    |    home: z = 1 - y; y * z
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from devplace._core import operations
from devplace._core.operations import Kind
from devplace._core.prices import DESKTOP
from devplace._core.sites import Site
from devplace._keep.chooser import Options, Step, Way, choose
from devplace._split.graph import Node, Op, Role, Send, Value
from devplace._split.walks import recipe

_WORTHWHILE_BYTES = 16 * 1024
_FUSED = operations.named(Kind.ELEMENTWISE, Kind.FILL, Kind.CALL) | {"transpose"}
"""What XLA would fuse into its reader."""
_LONGEST_CHAIN = 16
"""The most operations in a row that are repeated, so that the extra work stays in proportion."""


def recomputed(
    groups: Sequence[Sequence[Node]], rebuilt: Mapping[Value, Node], results: Collection[Value]
) -> dict[Site, dict[Value, Node]]:
    """For each site, the values that its segments make for themselves, with their makers."""
    makers = {v: (i, n) for i, group in enumerate(groups) for n in group for v in n.outputs}
    operands = {n: recipe(n.reads, rebuilt)[1] for group in groups for n in group}
    crossing: dict[Site, list[Value]] = defaultdict(list)
    depth: dict[Value, int] = {}
    for i, group in enumerate(groups):
        for node in group:
            here = [v for v in operands[node] if v in makers and makers[v][1].site == node.site]
            if not (node.is_driven or isinstance(node, Send)):
                crossing[node.site] += [v for v in here if makers[v][0] != i]
            chain = 1 + max((depth.get(v, 0) for v in here), default=0)
            if _is_cheap(node) and chain <= _LONGEST_CHAIN:
                depth.update(dict.fromkeys(node.outputs, chain))

    def options(site: Site, value: Value) -> Options:
        if value in results or value.nbytes < _WORTHWHILE_BYTES:
            return Options(0)  # It is alive anyway, or not worth the work.
        if value not in makers:  # On a CPU it may be an argument, or only a copy of one.
            return Options(DESKTOP.holding(value.nbytes / 2 if site.is_cpu else 0))
        node, keep = makers[value][1], DESKTOP.holding(value.nbytes)
        if value in depth and node.site == site:
            return Options(keep, Step(value, operands[node]))
        return Options(keep)

    found = {}
    for site, needed in crossing.items():
        ways = choose(needed, functools.partial(options, site))
        found[site] = {v: makers[v][1] for v, way in ways.items() if way is Way.AGAIN}
    return found


def _is_cheap(node: Node) -> bool:
    is_plain = isinstance(node, Op) and not node.effects and not node.site.makes_views
    is_light = node.contents.primitives <= _FUSED
    return is_plain and node.role is not Role.REBUILT and is_light
